"""Multistage buffers: the block tiles of an operand in shared memory, filled some iterations ahead of their use."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from fxfuser.core.sizes import Size, quotient
from fxfuser.language.primitives import LINE_BYTES, VECTOR_BYTES
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, all_of, as_expr, masked, optional, prim
from fxfuser.lowering.codegen.render import Binding, Renderer
from fxfuser.lowering.codegen.statements import SharedBuffer
from fxfuser.lowering.ir import Value
from fxfuser.lowering.ir.index import Index, Var
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.vectors import Vector

LEAST_COPY_BYTES = 4


class Swizzle(NamedTuple):
    """Reorders a row in runs of `run` elements: an index is XOR-ed with `row // every % orders * run`."""

    every: int
    orders: int
    run: int
    is_by_column: bool = False
    """Whether the column takes the row's place in that formula."""

    def mask(self, row: Operand, column: Operand) -> Operand:
        return (column if self.is_by_column else row) // self.every % self.orders * self.run


def spread_over_banks(columns: int, run: int, itemsize: int) -> tuple[Swizzle, ...]:
    """The swizzles that put the runs of `run` elements of neighbouring rows in different banks."""
    line = LINE_BYTES // itemsize
    return (Swizzle(max(1, line // columns), min(line, columns) // run, run),) if columns > run else ()


@dataclass(frozen=True)
class BlockTile:
    """What a block holds of `value` for one iteration: `rows` values of `outer` by `columns` of `inner`.

    `swizzles` keep a warp's reads in different banks. Padding would too, but then each copy of a line takes several.
    """

    name: str
    value: Value
    outer: Var
    rows: int
    inner: Var
    columns: int
    swizzles: tuple[Swizzle, ...] = ()
    widest: int = VECTOR_BYTES
    """The most elements in one copy."""

    @property
    def width(self) -> int:
        return min(self.columns, self.widest, VECTOR_BYTES // self.value.dtype.itemsize)

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def buffer(self, stages: int) -> SharedBuffer:
        return SharedBuffer(f"{self.name}_tiles", self.value.dtype, stages * self.size)

    def copied(self, nest: LoopNest) -> ir.Load | None:
        """Its value, if asynchronous copies can bring that."""
        value, vector = self.value, Vector(nest, self.inner, self.width)
        if not isinstance(value, ir.Load) or value.operands:
            return None
        has_whole_vectors = quotient(nest.sizes.factored(self.inner.extent), self.width) is not None
        return value if has_whole_vectors and vector.is_vector_access(value.index, value.dtype.itemsize) else None

    def index(self, row: Operand, column: Operand) -> Operand:
        """Where an element lies within the tile."""
        index = row * self.columns + column
        for mask in (swizzle.mask(row, column) for swizzle in self.swizzles):
            index = index if mask == 0 else index ^ mask
        return index


def _stride(index: Index, variable: Var) -> Size:
    """The stride of `index` along `variable`, or zero unless it is constant."""
    stride = dict(index.terms).get(variable, 0)
    return 0 if variable in (index - Index.of(variable) * stride).variables else stride


class TileBuffer:
    """Block tiles in shared memory, one for each stage."""

    def __init__(self, b: KernelBuilder, tile: BlockTile, buffer: SharedBuffer) -> None:
        self.tile, self.pointer = tile, b.shared(buffer)

    def at(self, stage: Expr, index: Operand) -> Expr:
        """Where the buffer holds the element at `index` of one stage's tile."""
        return stage * self.tile.size + index


class MultistageBuffer(TileBuffer):
    """One block tile for each stage of the pipeline, and this thread's part in filling them.

    `steps` gives, for both of the tile's variables, how far the whole grid moves along it at a time.
    """

    def __init__(
        self,
        b: KernelBuilder,
        nest: LoopNest,
        tile: BlockTile,
        buffer: SharedBuffer,
        steps: Mapping[Var, int],
        threads: int,
        thread: Expr,
    ) -> None:
        super().__init__(b, tile, buffer)
        self._b, self._nest = b, nest
        threads_per_row = tile.columns // tile.width
        rows_at_once = threads // threads_per_row
        # A thread copies one vector from each of the rows `_row + _further`.
        self._row = b.once(f"{tile.name}_row", thread // threads_per_row)
        self._further = b.once(f"{tile.name}_further", b.unroll(tile.rows // rows_at_once) * rows_at_once)
        self._column = b.once(
            f"{tile.name}_column", thread % threads_per_row * tile.width if threads_per_row > 1 else 0
        )
        if all(s.is_by_column or rows_at_once % (s.every * s.orders) == 0 for s in tile.swizzles):
            # Its rows are swizzled alike, so the compiler need keep only one address.
            index = self._further * tile.columns + tile.index(self._row, self._column)
        else:
            index = tile.index(self._row + self._further, self._column)
        self._index = b.once(f"{tile.name}_tile_index", index)
        self._takes_part = as_expr(self._row) < tile.rows if rows_at_once > tile.rows else None
        self.is_padded = {
            v: quotient(nest.sizes.factored(v.extent), steps[v]) is None for v in (tile.outer, tile.inner)
        }

    def _renderer(self, starts: Mapping[Var, Operand]) -> Renderer:
        b, tile = self._b, self.tile
        renderer = Renderer(b, self._nest, Vector(self._nest, tile.inner, tile.width))
        for variable, own in ((tile.outer, self._row), (tile.inner, self._column)):
            position = b.once(f"{tile.name}_{variable.name}", starts[variable] + own)
            renderer.bindings[variable] = Binding(position, self.is_padded[variable])
        return renderer

    def fill(self, stage: Expr, starts: Mapping[Var, Operand], only: Expr | None) -> None:
        """Starts to fill a stage with the tile that begins at `starts`. What lies past the operand's end is zero."""
        renderer, only = self._renderer(starts), all_of([only, self._takes_part])
        destination = self.at(stage, self._index)
        if not (value := self.tile.copied(self._nest)):
            self._compute(renderer, destination, only)
            return
        index, live = self._source(renderer, value)
        masks = optional(live) if only is None else [as_expr(True) if live is None else live, only]
        source = self._b.pointer(value.buffer, self.tile.width)
        self._b.do(prim.copy_async(self.pointer, destination, source, index, self.tile.width, *masks))

    def prefetch(self, starts: Mapping[Var, Operand], only: Expr | None) -> None:
        """Asks the L2 cache for the tile that begins at `starts`, if that is one to be copied."""
        if value := self.tile.copied(self._nest):
            index, live = self._source(self._renderer(starts), value)
            self._b.do(
                prim.prefetch(self._b.pointer(value.buffer), index, *optional(all_of([live, only, self._takes_part])))
            )

    def _bind_all_rows(self, renderer: Renderer) -> None:
        """Extends the outer variable from a thread's first row to all of its rows."""
        first = renderer.bindings[self.tile.outer]
        position = self._b.once(f"{self.tile.name}_rows", first.position + self._further)
        renderer.bindings[self.tile.outer] = replace(first, position=position)

    def _source(self, renderer: Renderer, value: ir.Load) -> tuple[Expr, Expr | None]:
        """Where this thread's vectors of the tile lie in global memory, and a mask for those that exist."""
        b, tile = self._b, self.tile
        index: Expr
        if isinstance(self._further, Expr) and (stride := _stride(value.index, tile.outer)):
            # In 64 bits nothing wraps, so the compiler can make the later rows constant offsets from the first.
            first = b.assign(f"{tile.name}_index", renderer.typed_index(value.index))
            index = prim.i64(first) + prim.i64(self._further) * b.size(stride, "stride")
            if self.is_padded[tile.outer]:
                self._bind_all_rows(renderer)
        else:
            self._bind_all_rows(renderer)
            index = renderer.typed_index(value.index)
        return index, renderer.mask(renderer.bindings, per_element=True)

    def _compute(self, renderer: Renderer, destination: Expr, only: Expr | None) -> None:
        """Fills the tile through registers. The loads get masks of their own, since `only` is just the store's."""
        value = self.tile.value
        self._bind_all_rows(renderer)
        renderer.bindings = {v: replace(binding, is_padded=True) for v, binding in renderer.bindings.items()}
        live, result = renderer.mask(renderer.bindings, per_element=True), renderer.value(value)
        if not (isinstance(value, ir.Load) and value.variables == set(renderer.bindings)):
            result = masked(live, result, 0)
        self._b.store(self.pointer, destination, result, self.tile.width, only)
