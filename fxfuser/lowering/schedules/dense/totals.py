"""Builds an epilogue's reductions: partial results for each tile, which the blocks combine at the kernel's end."""

import functools
from dataclasses import dataclass

from fxfuser.core.sizes import Size, ceil_div, typical
from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import WARP_ROWS, WARPGROUP
from fxfuser.language.primitives import VECTOR_BYTES
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Accumulator, Expr, Operand, load, prim
from fxfuser.lowering.codegen.render import Renderer
from fxfuser.lowering.codegen.statements import in_dynamic_memory
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.schedules.base import publish
from fxfuser.lowering.schedules.dense.epilogue import Totals
from fxfuser.lowering.schedules.dense.layout import CONSUMERS, TileLayout
from fxfuser.lowering.schedules.passes import RowPart, build_row_stores
from fxfuser.lowering.schedules.reducers import Reducer
from fxfuser.lowering.schedules.row_threads import ExchangeBuffers, RowThreads, across_warp, allocate_partials
from fxfuser.lowering.schedules.tiling import Tiling

# The kernel's two ticket counters.
_FINISHED, _STARTED = 0, 1
# In a cluster, racecheck misses the barriers between the producer's accesses and the consumers', so only these combine.
_COMBINING = CONSUMERS * WARPGROUP
_TOTALS_PER_THREAD = VECTOR_BYTES // 4
# How many of a block's threads can take different totals. The others take different partial results of the same.
_THREADS_ACROSS = (8, 16, 32, 64, 128)


@dataclass(frozen=True)
class TotalsPlan:
    """How many partial results each total has, and how the blocks share the work of combining them."""

    layout: TileLayout

    @property
    def totals(self) -> Totals:
        assert self.layout.epilogue.totals is not None
        return self.layout.epilogue.totals

    @property
    def _padded_rows(self) -> Size:
        return self.layout.tiles_down * self.layout.shape.tile_m * self.layout.shape.cluster

    @property
    def parts(self) -> Size:
        """A column has a partial result from each warp of each tile, and a row one from each tile."""
        if not self.totals.runs_down:
            return self.layout.tiles_across
        shape = self.layout.shape
        return self.layout.tiles_down * (shape.tile_m * shape.cluster // (shape.slabs * WARP_ROWS))

    @property
    def pitch(self) -> Size:
        """The totals, with room for those past the end of the last tile and of the last block that combines."""
        layout, step = self.layout, self.tiling.rows_per_block
        made = layout.tiles_across * layout.panel_width if self.totals.runs_down else self._padded_rows
        return ceil_div(made, step) * step

    @functools.cached_property
    def tiling(self) -> Tiling:
        nest = self.totals.nest
        each = typical(nest.outer.extent) / typical(self.layout.blocks) / _TOTALS_PER_THREAD
        across = next((count for count in _THREADS_ACROSS if count >= each), _THREADS_ACROSS[-1])
        vector = Vector(nest, nest.outer, _TOTALS_PER_THREAD)
        return Tiling(nest.outer.extent, across, _COMBINING // across, vector, {}, rows_are_adjacent=True)

    @functools.cached_property
    def exchange(self) -> ExchangeBuffers:
        """These overlay the operands' stages, which are free by then."""
        buffers = ExchangeBuffers(self.tiling, [*self.totals.bodies])
        placed = iter(in_dynamic_memory(buffers))
        buffers.per_warp = {each: [next(placed) for _ in fields] for each, fields in buffers.per_warp.items()}
        return buffers

    def begin(self, b: KernelBuilder, thread: Expr) -> "Combiner":
        return Combiner(self, b, thread)


class Combiner:
    """Builds the statements of `plan`. The order of every sum is fixed, whichever block computes it."""

    def __init__(self, plan: TotalsPlan, b: KernelBuilder, thread: Expr) -> None:
        self.plan, self.b, self.thread, self.runs_down = plan, b, thread, plan.totals.runs_down
        self.blocks = b.size(plan.layout.blocks, "blocks")
        self.tickets = b.scratch("tickets", DType.u32, 2, is_tickets=True)
        self.partials = allocate_partials(b, [*plan.totals.bodies], plan.parts, plan.pitch, VECTOR_BYTES)
        self._states: dict[Reducer, list[Accumulator]] = {}
        b.do(prim.take_ticket(self.tickets, _STARTED, self.blocks, thread.eq(0)), "To tell when all have started.")

    def start(self, unroll: int, width: int) -> None:
        """Starts the partial results for a thread's `unroll` rows, or for its `width` columns."""
        self._shape = (1, width) if self.runs_down else (unroll, 1)
        for each in self.plan.totals.bodies:
            self._states[each] = [
                self.b.accumulator(f"partial_{field.name}", prim.spread(value, *self._shape))
                for field, value in zip(each.fields, each.initial(), strict=True)
            ]

    def add(self, renderer: Renderer, unroll: int) -> None:
        """Takes in one chunk."""
        problem = self.plan.layout.epilogue.problem
        along = (problem.m, renderer.vector, unroll) if self.runs_down else (problem.n, renderer.vector, 1)
        for each, body in self.plan.totals.bodies.items():
            state = RowPart(renderer, *along).accumulate(each, self._states[each], body)
            for accumulator, value in zip(self._states[each], state, strict=True):
                self.b.update(accumulator, value)

    def store(self, part: Expr, position: Expr, lane: Expr, threads: int, stride: int) -> None:
        """Merges the states of `threads` lanes that are `stride` apart, and stores them as partial result `part`."""
        b = self.b
        index = b.assign("partial_index", b.as_index(part) * self.partials.pitch + b.as_index(position))
        is_first = b.assign("is_first", (lane // stride % threads).eq(0))
        for each, state in self._states.items():
            merged = each.merge(b, None, state, across_warp(threads, stride))
            for pointer, value in zip(self.partials.pointers[each], merged, strict=True):
                b.store(pointer, index, value, self._shape[1], is_first)

    def finish(self, block: Operand) -> None:
        """Has each block combine its share of the totals, once all have stored their partial results.

        A block may wait for the others only if all have started. If not, it leaves its share to the last to finish.
        """
        b, thread, plan, is_leader = self.b, self.thread, self.plan, self.thread.eq(0)
        own = block if isinstance(block, Expr) else b.as_index(prim.u32(block))
        left_over = b.scratch("left_over", DType.boolean, plan.layout.blocks)
        b.comment("The blocks add up the partial results. One that cannot wait leaves its share to the last.")
        stays = b.assign("stays", prim.block_any(prim.all_taken(self.tickets, _STARTED, is_leader)))
        b.store(left_over, own, ~stays, mask=is_leader)
        is_last = b.assign("is_last", prim.block_any(publish(b, thread, self.tickets, _FINISHED, plan.layout.blocks)))
        with b.if_(stays | is_last):
            b.do(prim.wait_until_all_taken(self.tickets, _FINISHED, is_leader))
            b.do(prim.fence(is_leader))
            b.barrier()
            helps = b.assign("helps", prim.block_any(load(left_over, thread, mask=is_last & (thread < self.blocks))))
            first, step = prim.where(helps, 0, own), prim.where(helps, 1, prim.u32(self.blocks))
            tiles = b.size(plan.tiling.block_tiles, "shares")
            threads = RowThreads(Renderer(b, plan.totals.nest, plan.tiling.row_vector), plan.exchange, thread)
            threads.takes_part = b.assign("is_consumer", thread < _COMBINING)
            with b.loop("share", prim.uniform(first), tiles, prim.uniform(step)) as share:
                owner = b.assign("owner", b.as_index(prim.u32(share)) % self.blocks)
                with b.if_(owner.eq(own) | load(left_over, owner)):
                    threads.take_rows(share)
                    threads.combine_partials(self.partials)
                    build_row_stores(plan.totals.nest, threads)
                    b.barrier()
