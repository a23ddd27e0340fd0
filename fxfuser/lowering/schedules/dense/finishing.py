"""Builds what a consumer does before and after a tile's main loop: the bias, and the epilogue.

The epilogue is a loop over *chunks* of 16 rows and 64 columns. A warp stages a chunk of its rounded product in shared
memory, and reads it back with eight adjacent columns in each thread. So every other tensor moves in whole lines.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from fxfuser.core.sizes import quotient, static
from fxfuser.language.hopper import SLAB, STORED_COLUMNS, SWIZZLE_ROWS, WARP_ROWS
from fxfuser.language.primitives import FRAGMENT_WIDTH, QUAD, WARP
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Accumulator, Expr, Operand, all_of, as_expr, load, prim
from fxfuser.lowering.codegen.render import Binding, Renderer
from fxfuser.lowering.codegen.statements import Scope
from fxfuser.lowering.ir.index import Index
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.schedules.dense.epilogue import Read, Section
from fxfuser.lowering.schedules.dense.layout import CHUNK, WARPS, TileLayout
from fxfuser.lowering.schedules.dense.totals import Combiner

WIDTH = FRAGMENT_WIDTH
"""The adjacent columns of a chunk that one thread takes."""
_THREADS_PER_ROW = SLAB // WIDTH
_ROWS_AT_ONCE = WARP // _THREADS_PER_ROW
UNROLL = WARP_ROWS // _ROWS_AT_ONCE
# Each thread holds this many bytes of each element twice: for one chunk, and for the next.
_MOST_BYTES_AHEAD = 6


class Corner(NamedTuple):
    """The first element of a consumer's part of a tile, as u32 values."""

    batch: Expr | None
    m: Expr
    n: Expr


def streams_of(section: Section) -> list[ir.Load]:
    """The loads of other tensors that have an element for each of the result's, and move as plain vectors."""
    nest, vector = section.nest, Vector(section.nest, section.nest.outer, WIDTH)
    loads = (value for value in nest.loads if value not in section.reads and not value.operands)
    moving = (value for value in loads if len(value.variables) > 1 and nest.outer in value.variables)
    return [value for value in moving if vector.is_vector_access(value.index, value.dtype.itemsize)]


class Finisher:
    """Builds one consumer's work on its tiles, apart from the main loop."""

    def __init__(
        self, b: KernelBuilder, layout: TileLayout, staging: Expr, thread: Expr, combiner: Combiner | None
    ) -> None:
        self.b, self.layout, self.staging, self.combiner = b, layout, staging, combiner
        self.epilogue, self.problem = layout.epilogue, layout.epilogue.problem
        self.slabs, self.columns = layout.shape.slabs, layout.panel_width // SLAB
        self.lane = b.assign("lane", b.as_u32(thread) % WARP)
        self.is_elected = b.assign("is_elected", prim.elect_one())
        warp = b.assign("warp", b.as_u32(thread) // WARP)
        self.warp_row = b.assign("warp_row", warp % WARPS * WARP_ROWS)
        self.own = b.assign("own_staging", warp * (layout.chunks_per_warp * CHUNK))
        self.whole = next((s for s in self.epilogue.sections if s.nest.outer == self.problem.n), None)
        self.streams = streams_of(self.whole) if self.whole else []

    def _renderer(self, nest: LoopNest, width: int, corner: Corner, m: Expr, n: Expr, name: str = "") -> Renderer:
        """A renderer for `nest` at these rows and columns."""
        b, problem, layout = self.b, self.problem, self.layout
        renderer, factored = Renderer(b, nest, Vector(nest, nest.outer, width)), nest.sizes.factored
        used = frozenset().union(*(value.variables for value in nest.values))
        if corner.batch is not None:
            renderer.bindings[problem.batch] = Binding(b.as_index(corner.batch), False)
        if problem.m in used:
            is_padded = quotient(factored(problem.m.extent), layout.shape.tile_m * layout.shape.cluster) is None
            renderer.bindings[problem.m] = Binding(b.assign(f"{name}m", b.as_index(m)), is_padded)
        is_padded = nest.outer != problem.n or quotient(problem.n.extent, layout.panel_width) is None
        renderer.bindings[nest.outer] = Binding(b.assign(f"{name}n", b.as_index(n)), is_padded)
        return renderer

    def initial_sums(self, corner: Corner) -> Expr:
        """Zeros, or the bias in the layout of the sums. It is so added in float32, and loaded while the tile waits."""
        b, problem, width = self.b, self.problem, self.layout.panel_width
        pairs, biases = self.layout.shape.tile_n // 8, [panel.bias for panel in problem.panels]
        if not any(biases):
            return prim.spread(prim.f32(0.0), 2 * self.slabs, 2 * pairs)
        nest = LoopNest(problem.n, (), {}, {}, self.epilogue.sizes, tuple(filter(None, biases)))
        count = pairs * (2 * self.slabs if any(problem.m in bias.variables for bias in nest.loads) else 1)
        pair = b.assign("pair", prim.unroll(count))
        row = corner.m + self.warp_row + pair // (2 * pairs) * SLAB + pair // pairs % 2 * 8 + self.lane // QUAD
        column = corner.n + (pair if 8 * count == width else pair % (width // 8)) * 8 + self.lane % QUAD * 2
        renderer = self._renderer(nest, 2, corner, row, column, "bias_")
        is_first = b.assign("is_first", pair % pairs < width // 8) if len(biases) > 1 else None
        parts = (
            prim.f32(renderer.load(bias, bias.variables, only) if bias else 0.0)
            for bias, only in zip(biases, [None] if is_first is None else [is_first, ~is_first], strict=True)
        )
        start = b.assign("bias", next(parts) if is_first is None else prim.where(is_first, *parts))
        return prim.spread(prim.joined(prim.spread(start, count, 2), pairs), 2 * self.slabs, 2 * pairs)

    def _chunk_place(self, chunk: Expr) -> tuple[Operand, Operand]:
        """The slab of a chunk, and its number along that slab. Those that a reduction joins follow one another."""
        if 1 in (self.slabs, self.columns):
            return (0, chunk) if self.slabs == 1 else (chunk, 0)
        if self.combiner and self.combiner.runs_down:
            return chunk % self.slabs, chunk // self.slabs
        return chunk // self.columns, chunk % self.columns

    def _at_chunk(self, section: Section, corner: Corner, slab: Operand, column: Operand, name: str = "") -> Renderer:
        m = corner.m + slab * SLAB + self.warp_row + self.row
        return self._renderer(
            section.nest, WIDTH, corner, m, corner.n + column * SLAB + self.column - section.start, name
        )

    @contextlib.contextmanager
    def _chunks(self, corner: Corner) -> Iterator[Expr]:
        """Opens the loop over a tile's chunks, and gives a chunk's number. Reductions add an outer loop."""
        b, combiner, count = self.b, self.combiner, self.slabs * self.columns
        if combiner is None:
            with b.loop("chunk", 0, count) as counter:
                yield b.assign("number", prim.u32(counter))
            return
        joined = self.slabs if combiner.runs_down else self.columns
        with b.loop("start", 0, count, joined) as start:
            combiner.start(UNROLL, WIDTH)
            with b.loop("chunk", start, start + joined) as counter:
                yield b.assign("number", prim.u32(counter))
            line = prim.u32(start) // joined * SLAB
            if combiner.runs_down:
                part = corner.m // (self.slabs * WARP_ROWS) + self.warp_row // WARP_ROWS
                combiner.store(part, corner.n + line + self.column, self.lane, _ROWS_AT_ONCE, _THREADS_PER_ROW)
            else:
                rows = corner.m + line + self.warp_row + self.row
                combiner.store(corner.n // self.layout.panel_width, rows, self.lane, _THREADS_PER_ROW, 1)

    def finish(self, product: Expr, corner: Corner) -> None:
        """Builds the epilogue of one tile."""
        b, lane = self.b, self.lane
        self.row = b.assign("row", prim.unroll(UNROLL) * _ROWS_AT_ONCE + lane // _THREADS_PER_ROW)
        self.column = b.assign("column", lane % _THREADS_PER_ROW * WIDTH)
        ahead = self._first_loads(corner)
        with self._chunks(corner) as chunk:
            slab, column = (b.let(*named) for named in zip(("slab", "along"), self._chunk_place(chunk), strict=True))
            known = self._next_loads(ahead, corner, chunk)
            self._stage(product, slab, column)
            self._store_products(corner, slab, column)
            for section in self.epilogue.sections:
                with self._within(section, corner.n + column * SLAB):
                    renderer = self._at_chunk(section, corner, slab, column)
                    renderer.known.update(known if section is self.whole else {})
                    self._build_section(section, renderer)

    def _first_loads(self, corner: Corner) -> dict[ir.Load, Accumulator]:
        """Loads the first chunk of the large tensors. Each later one is loaded while the one before is computed."""
        taken, early = 0, []
        for value in self.streams if self.slabs * self.columns > 1 else ():
            taken += value.dtype.itemsize
            early += [value] * (taken <= _MOST_BYTES_AHEAD)
        if not early or self.whole is None:
            return {}
        renderer = self._at_chunk(self.whole, corner, 0, 0, "top_")
        return {
            value: self.b.accumulator(f"next_{renderer.hint(value)}", renderer.expression(value)) for value in early
        }

    def _next_loads(self, ahead: dict[ir.Load, Accumulator], corner: Corner, chunk: Expr) -> dict[ir.Load, Expr]:
        """Gives this chunk's loaded values, and starts the loads of the next."""
        if not ahead or self.whole is None:
            return {}
        b = self.b
        current = {value: b.assign(held.identifier.removeprefix("next_"), held) for value, held in ahead.items()}
        following = b.assign("following", chunk + 1)
        exists = b.assign("has_more", following < self.slabs * self.columns)
        renderer = self._at_chunk(self.whole, corner, *self._chunk_place(following), "next_")
        for value, held in ahead.items():
            b.update(held, renderer.load(value, value.variables, exists))
        return {**current}

    def _staged(self, panel: Operand, row: Expr, column: Expr) -> Expr:
        """The index of an element in this warp's swizzled tiles. `column` counts within the span."""
        span = self.epilogue.span
        tile = panel * (span // SLAB * CHUNK) + (column // SLAB * CHUNK if span > SLAB else 0)
        within = column % SLAB if span > SLAB else column
        return self.own + tile + row * SLAB + (within ^ row % SWIZZLE_ROWS * WIDTH)

    def _stage(self, product: Expr, slab: Operand, column: Operand) -> None:
        """Stores this chunk of the product. Registers cannot be indexed, so the stores of all others are masked off."""
        b, lane, span, width = self.b, self.lane, self.epilogue.span, self.layout.panel_width
        across = self.layout.shape.tile_n // STORED_COLUMNS
        piece = b.assign("piece", prim.unroll(2 * self.slabs * across))
        first = b.assign("piece_n", piece % across * STORED_COLUMNS)
        has_panels = len(self.problem.panels) > 1
        is_due = all_of(
            [
                (piece // (2 * across)).eq(slab) if self.slabs > 1 else None,
                ((first % width if has_panels else first) // span).eq(column // (span // SLAB))
                if width > span
                else None,
            ]
        )
        row = b.assign("piece_row", piece // across % 2 * 8 + lane % 8)
        index = self._staged(first // width if has_panels else 0, row, first % span + lane // 8 * WIDTH)
        if self.epilogue.stored:
            b.do(prim.wait_for_tma_stores(0))
        b.barrier(Scope.WARP)
        b.do(
            prim.store_fragments(self.staging, b.assign("place", index), product, *([] if is_due is None else [is_due]))
        )
        if self.epilogue.stored:
            b.do(prim.fence_async_proxy())
        b.barrier(Scope.WARP)

    def _store_products(self, corner: Corner, slab: Operand, column: Operand) -> None:
        """Has TMA store the products that are needed in memory, straight from where they are staged."""
        b, tiles = self.b, self.epilogue.span // SLAB
        for k in self.epilogue.stored:
            result = self.problem.panels[k].result
            tile = self.own + k * tiles * CHUNK + (column % tiles * CHUNK if tiles > 1 else 0)
            outer = [] if corner.batch is None else [corner.batch]
            box = *outer, corner.m + slab * SLAB + self.warp_row, corner.n + column * SLAB
            tensor = b.tensor_map(result.buffer, result.layout, WARP_ROWS)
            b.do(prim.tma_store(self.staging, tile, tensor, self.is_elected, *box))

    def _within(self, section: Section, first: Expr) -> contextlib.AbstractContextManager[None]:
        """Opens a branch for the chunks that have some of a section's columns, unless all have."""
        if section is self.whole:
            return contextlib.nullcontext()
        stop = section.start + static(section.nest.outer.extent)
        return self.b.if_((first + SLAB > section.start) & (first < stop))

    def _read(self, renderer: Renderer, value: ir.Load, read: Read, start: int) -> Expr:
        b, span = self.b, self.epilogue.span
        column: Expr
        if read.column == Index.of(renderer.vector.variable) + start and span == SLAB:
            column, width, bounding = self.column, WIDTH, []
        else:
            index, width = renderer.address(read.column % span, value.dtype)
            column = as_expr(b.let("staged_column", b.as_u32(index)))
            bounding = [renderer.vector.variable]  # Past the last column, that index could be anything.
        live = renderer.mask(bounding, value in renderer.vector.varying, value.guard)
        return load(self.staging, self._staged(read.panel, self.row, column), width, live)

    def _build_section(self, section: Section, renderer: Renderer) -> None:
        for value, read in section.reads.items():
            name = value.buffer.target.overloadpacket.__name__
            renderer.known[value] = self.b.assign(name, self._read(renderer, value, read, section.start))
        renderer.issue_loads(section.nest.roots)
        if self.combiner and section is self.whole:
            self.combiner.add(renderer, UNROLL)
        renderer.stores(section.nest.stores)
