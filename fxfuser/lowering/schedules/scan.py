"""The scan schedule, for loop nests that have scans and no reductions.

| the rows | a block takes |
| --- | --- |
| short | whole rows, in registers |
| long, and enough to fill the GPU | whole rows, in a loop that carries their totals |
| long and few | one part of its rows, and looks back at the totals of the earlier parts |

If the rows are adjacent in memory, as for `x.cumsum(0)`, a thread takes a vector of them.
"""

import functools
from dataclasses import dataclass, replace

from fxfuser.core.sizes import Size, ceil_div, quotient, typical
from fxfuser.language.primitives import VECTOR_BYTES
from fxfuser.language.target import Target
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, prim
from fxfuser.lowering.codegen.render import Binding, Renderer
from fxfuser.lowering.codegen.statements import SharedBuffer
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.ir.index import Var
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.vectors import Vector, accesses, choose_vector, contiguous_traffic
from fxfuser.lowering.schedules.base import DEFAULT_THREADS, Choices, counted, divided_up, next_power_of_two
from fxfuser.lowering.schedules.block_scan import BlockScan, directions, neutral
from fxfuser.lowering.schedules.look_back import LookBack, block_by_arrival, look_back_buffers
from fxfuser.lowering.schedules.registers import REGISTER_BYTES, live_registers
from fxfuser.lowering.schedules.row_threads import ExchangeBuffers, RowThreads, per_warp_buffer
from fxfuser.lowering.schedules.tiling import Fragment, Tiling

_LARGE_NEST = 1 << 21
# The registers that a thread gives to the terms of all its scans.
_TERM_REGISTERS = 32
_MOST_UNROLL = 8
_THREADS_IN_A_LINE = 8
# A block gets through this many iterations in about the time that looking back takes.
_QUICK_ITERATIONS = 4
_ENOUGH_BLOCKS = 2
"""For each multiprocessor."""


@dataclass(frozen=True)
class Scans:
    """Computes the `scans` of a nest, and its stores, in one pass under `tiling`."""

    nest: LoopNest
    scans: tuple[ir.Scan, ...]
    tiling: Tiling
    name = "scan"
    cluster = 1

    @property
    def nests(self) -> tuple[LoopNest, ...]:
        return (self.nest,)

    @property
    def column(self) -> Var:
        return self.nest.columns[0]

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @property
    def blocks(self) -> Size:
        return self.tiling.block_tiles * self.tiling.splits

    @property
    def is_split(self) -> bool:
        return self.tiling.splits != 1

    @property
    def is_looped(self) -> bool:
        return self.tiling.most_iterations(self.column, self.nest.sizes) != 1

    @property
    def register_limits(self) -> tuple[int, ...]:
        return (64, 80) if typical(self.nest.elements) >= _LARGE_NEST else ()

    @property
    def registers(self) -> int:
        return live_registers(self.nest, self.nest.roots, *self.tiling.fragments[self.column], self.column)

    def _per_warp(self, scan: ir.Scan) -> SharedBuffer | None:
        return per_warp_buffer(self.tiling, scan.dtype) if self.tiling.warps_per_row > 1 else None

    @property
    def shared_buffers(self) -> list[SharedBuffer]:
        own = list(filter(None, map(self._per_warp, self.scans)))
        return own + look_back_buffers(self.tiling, self.scans) if self.is_split else own

    def describe(self) -> str:
        tiling = self.tiling
        lines = counted(tiling.rows, "column" if tiling.rows_are_adjacent else "row")
        text = f"{lines} of {self.column.extent}, {counted(tiling.threads_per_row, 'thread')} for each"
        if self.is_split:
            return f"{text} in each of {tiling.splits if isinstance(tiling.splits, int) else 'several'} blocks"
        return text if self.is_looped else f"{text}, held in registers"

    def build(self, b: KernelBuilder, block: Operand, thread: Expr) -> None:
        tiling, step = self.tiling, self.tiling.step(self.column)
        renderer = Renderer(b, self.nest, tiling.fragments[self.column].vector)
        threads = RowThreads(renderer, ExchangeBuffers(tiling, ()), thread)
        threads.take_block(block_by_arrival(b, thread, self.blocks) if self.is_split else block)
        builders = {scan: BlockScan(threads, scan, self._per_warp(scan)) for scan in self.scans}
        if self.is_looped:
            width = tiling.row_vector.width
            starts = {s: prim.spread(neutral(s), 1, width) if width > 1 else neutral(s) for s in self.scans}
            carries = {scan: b.accumulator("carry", start) for scan, start in starts.items()}
            with b.loop("start", 0, b.size(self.column.extent, "columns"), step) as start, renderer.scope():
                self._take_columns(threads, start)
                for scan, builder in builders.items():
                    builder.build_in_loop(carries[scan])
                renderer.stores(self.nest.stores)
            return
        look_back = LookBack(threads) if self.is_split else None
        self._take_columns(threads, threads.split * step)
        for scan, builder in builders.items():
            builder.build(functools.partial(look_back.earlier, scan) if look_back else None)
        renderer.stores(self.nest.stores)
        if look_back:
            look_back.clear()

    def _take_columns(self, threads: RowThreads, done: Operand) -> None:
        """Binds and loads the columns that come after `done` others in the scans' direction.

        Each warp takes one stretch, so that only one total for each passes through shared memory.
        """
        b, tiling, column, step = threads.b, self.tiling, self.column, self.tiling.step(self.column)
        unroll, width, in_warp = tiling.fragments[column].unroll, tiling.column_width(column), tiling.threads_in_warp
        if self.scans[0].is_reversed and (self.is_looped or self.is_split):
            done = b.size((ceil_div(column.extent, step) - 1) * step, "last_start") - done
        if tiling.rows_are_adjacent:
            own = threads.thread_in_row * unroll + b.unroll(unroll)
        elif tiling.warps_per_row > 1 and unroll > 1:
            first = threads.warp_in_row * (in_warp * unroll * width) + threads.thread_in_row % in_warp * width
            own = first + b.unroll(unroll) * (in_warp * width)
        else:
            own = threads.thread_in_row * width + b.unroll(unroll) * (in_warp * width)
        threads.renderer.bindings[column] = Binding(b.assign("col", done + own), quotient(column.extent, step) is None)
        threads.renderer.issue_loads(self.nest.roots)


def schedule_scans(nest: LoopNest, target: Target, choices: Choices) -> Scans | None:
    """The schedule for `nest`, or None unless it has scans alone, and each of its stores runs along them."""
    scans = tuple(value for value in nest.reductions if isinstance(value, ir.Scan))
    if not scans or len(scans) < len(nest.reductions) or len(nest.columns) > 1:
        return None
    column, estimate = nest.columns[0], nest.sizes.estimate
    if any(column not in store.variables for store in nest.stores):
        return None
    full_size = accesses(nest, column)
    is_down_columns = contiguous_traffic(full_size, nest.outer) > contiguous_traffic(full_size, column)
    tiling = _tiling(nest, scans, is_down_columns and all(nest.outer in s.variables for s in scans), target, choices)
    if len(directions(scans)) > 1 and not tiling.is_in_registers(column, nest.sizes):
        raise Unsupported("scans in opposite directions share a kernel only if their rows fit in registers")
    is_long = estimate(column.extent) > _QUICK_ITERATIONS * tiling.step(column)
    is_few = divided_up(estimate(tiling.rows), tiling.rows_per_block) < _ENOUGH_BLOCKS * target.multiprocessors
    if is_long and is_few:
        tiling = replace(tiling, splits=ceil_div(column.extent, tiling.step(column)))
    return Scans(nest, scans, tiling)


def _tiling(nest: LoopNest, scans: tuple[ir.Scan, ...], down_columns: bool, target: Target, choices: Choices) -> Tiling:
    column, estimate, threads = nest.columns[0], nest.sizes.estimate, choices.threads or DEFAULT_THREADS
    vector = choose_vector(nest, nest.outer if down_columns else column, choices.width or VECTOR_BYTES)
    registers = vector.width * sum(divided_up(scan.dtype.itemsize, REGISTER_BYTES) for scan in scans)
    most_unroll = choices.unroll or min(_MOST_UNROLL, 1 << max(1, _TERM_REGISTERS // registers).bit_length() - 1)
    row_vector = vector if down_columns else Vector(nest, nest.outer, 1)
    rows = divided_up(estimate(nest.outer.extent), row_vector.width)
    vectors = divided_up(estimate(column.extent), 1 if down_columns else vector.width)
    to_cover, to_fill = divided_up(vectors, most_unroll), divided_up(target.resident_threads // 4, rows)
    if down_columns:  # The fewer threads share a column, the less they exchange.
        per_row = min(
            threads // min(_THREADS_IN_A_LINE, next_power_of_two(rows)), next_power_of_two(min(to_cover, to_fill))
        )
    else:
        per_row = min(threads, next_power_of_two(max(to_cover, min(vectors, max(_THREADS_IN_A_LINE, to_fill)))))
    if nest.outer.extent == 1:
        per_row = threads
    fragments = {column: Fragment(vector, min(most_unroll, divided_up(vectors, per_row)))}
    return Tiling(nest.outer.extent, threads // per_row, per_row, row_vector, fragments, down_columns)
