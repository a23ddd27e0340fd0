"""Has each block compute its rows of `x`, such as a norm's result, into shared memory while its first weights load."""

from fxfuser.core.sizes import ceil_div, quotient, static
from fxfuser.language.primitives import FRAGMENT_WIDTH
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, masked
from fxfuser.lowering.codegen.render import Binding, Renderer
from fxfuser.lowering.codegen.statements import SharedBuffer, in_dynamic_memory
from fxfuser.lowering.ir.index import Var
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.ops.element import column
from fxfuser.lowering.schedules.base import divided_up
from fxfuser.lowering.schedules.configuration import Configuration
from fxfuser.lowering.schedules.matmul.multistage import BlockTile
from fxfuser.lowering.schedules.passes import RowPart
from fxfuser.lowering.schedules.reducers import depths, reducers_of
from fxfuser.lowering.schedules.row_threads import ExchangeBuffers, RowThreads
from fxfuser.lowering.schedules.tiling import Fragment, Tiling


class ProloguePlan:
    """A block's threads divide its rows among them, and hold those in registers.

    `x` is laid out as a multistage buffer with a stage for every iteration of every split.
    """

    def __init__(self, nest: LoopNest, k: Var, shape: Configuration) -> None:
        self.nest, self.column = nest, column(k.extent)
        self.stages = static(ceil_div(k.extent, shape.tile_k * shape.splits)) * shape.splits
        self.length, threads = self.stages * shape.tile_k, shape.threads // shape.tile_m
        fragment = Fragment(
            Vector(nest, self.column, FRAGMENT_WIDTH), divided_up(self.length, threads * FRAGMENT_WIDTH)
        )
        rows = Vector(nest, nest.outer, 1)
        self.tiling = Tiling(nest.outer.extent, shape.tile_m, threads, rows, {self.column: fragment}, False)
        self.reducers = reducers_of(nest.reductions, lambda reduction: False)
        self.exchange = ExchangeBuffers(self.tiling, self.reducers)

    def place(self, start: int) -> list[SharedBuffer]:
        """Puts the buffers through which warps reduce in dynamic shared memory, from that byte on."""
        placed = in_dynamic_memory(self.exchange, start)
        each = iter(placed)
        self.exchange.per_warp = {key: [next(each) for _ in old] for key, old in self.exchange.per_warp.items()}
        return placed


class PrologueBuilder:
    """Issues the prologue's loads when it is made. Loads return in order, so that must come before the weights'."""

    def __init__(self, plan: ProloguePlan, b: KernelBuilder, thread: Expr, first_m: Operand) -> None:
        nest, tiling, (vector, unroll) = plan.nest, plan.tiling, plan.tiling.fragments[plan.column]
        self._plan, self._renderer = plan, Renderer(b, nest, vector)
        self._threads = threads = RowThreads(self._renderer, plan.exchange, thread)
        own = b.unroll(unroll) * tiling.threads_per_row + threads.thread_in_row
        self._col = b.assign("col", own * FRAGMENT_WIDTH)
        is_padded = quotient(nest.outer.extent, tiling.rows_per_block) is None
        self._renderer.bindings = {
            nest.outer: Binding(b.let("row", first_m + threads.row_in_block), is_padded),
            plan.column: Binding(self._col, tiling.step(plan.column) != plan.column.extent),
        }
        self._renderer.issue_loads(nest.roots)

    def finish(self, tile: BlockTile, buffer: Expr) -> None:
        """Computes `x`, and stores it. What lies past the end of a row is zero."""
        plan, renderer, col = self._plan, self._renderer, self._col
        b, (x,), part = renderer.b, plan.nest.roots, RowPart(renderer, plan.column, *plan.tiling.fragments[plan.column])
        depth = depths(plan.nest.values, plan.reducers)
        for number in sorted({depth[each.body] for each in plan.reducers}):
            self._threads.combine({r: part.accumulate(r, None) for r in plan.reducers if depth[r.body] == number})
        value = masked(renderer.mask([plan.column], per_element=True), renderer.value(x), 0)
        index = col // tile.columns * tile.size + tile.index(self._threads.row_in_block, col % tile.columns)
        fits = col < plan.length if plan.tiling.step(plan.column) > plan.length else None
        b.store(buffer, b.assign("x_index", index), value, FRAGMENT_WIDTH, fits)
