"""Scans the columns that a block holds: within each thread, then each warp, and then across the warps."""

import functools
from collections.abc import Callable, Sequence

from fxfuser.lowering import ir
from fxfuser.lowering.codegen.expressions import Accumulator, Expr, as_expr, load, masked, prim
from fxfuser.lowering.codegen.render import typed_literal
from fxfuser.lowering.codegen.statements import SharedBuffer
from fxfuser.lowering.ops.element import identity
from fxfuser.lowering.schedules.reducers import combined
from fxfuser.lowering.schedules.row_threads import RowThreads

_NAMES = {"sum": "cumsum", "prod": "cumprod", "max": "cummax", "min": "cummin", "logsumexp": "logcumsumexp"}


def neutral(scan: ir.Scan) -> Expr:
    return typed_literal(identity(scan.kind, scan.dtype))


def directions(scans: Sequence[ir.Scan]) -> set[bool]:
    return {scan.is_reversed for scan in scans}


class BlockScan:
    """Builds one scan over the columns that the renderer of `threads` is bound to.

    Each warp must hold one stretch of columns. Down columns so must each thread, and along a row the warp's threads
    take turns by vectors. `per_warp` is needed if a row spans warps.
    """

    def __init__(self, threads: RowThreads, scan: ir.Scan, per_warp: SharedBuffer | None) -> None:
        self._threads, self._scan, self._per_warp = threads, scan, per_warp
        self._b, self._tiling, self._kind = threads.b, threads.tiling, scan.kind
        self._vector, self._unroll = self._tiling.fragments[scan.column]
        self._step = (-1,) if scan.is_reversed else ()

    def build(self, earlier: Callable[[Expr], Expr] | None = None) -> None:
        """Makes the scan's value known. `earlier` takes the total of these columns, and gives that of all before."""
        b, kind, down_columns = self._b, self._kind, self._tiling.rows_are_adjacent
        terms = self._terms()
        # A thread's adjacent columns are its vectors when the scan runs down columns, and else each vector's elements.
        run = self._unroll if down_columns else self._vector.width
        reduce = prim.reduce_unrolled if down_columns else prim.reduce_vector
        in_warp, totals = self._across_warp(b.assign("own", reduce(kind, terms)) if run > 1 else terms)
        has_runs = self._unroll > 1 and not down_columns
        before_warp, total = self._across_warps(prim.reduce_unrolled(kind, totals) if has_runs else totals)
        start = self._joined(earlier(b.assign("total", total)) if earlier else None, before_warp)
        if has_runs:
            start = prim.prefix_unrolled(kind, totals, neutral(self._scan) if start is None else start, *self._step)
        start = self._joined(start, in_warp)
        before = neutral(self._scan) if start is None else b.assign("before", start)
        if run == 1:
            result = combined(kind, before, terms)
        elif down_columns:
            result = combined(kind, prim.prefix_unrolled(kind, terms, before, *self._step), terms)
        else:
            result = prim.scan_vector(kind, terms, before, *self._step)
        self._threads.renderer.known[self._scan] = b.assign(_NAMES[kind], result)

    def build_in_loop(self, carry: Accumulator) -> None:
        """Like `build`, for one iteration of a loop. `carry` holds the total of the earlier ones."""

        def earlier(total: Expr) -> Expr:
            carried = self._b.assign("carried", carry)
            self._b.update(carry, combined(self._kind, carried, total))
            return carried

        self.build(earlier)
        if self._per_warp:
            self._b.barrier(comment="The next iteration overwrites the shared buffer.")

    def _joined(self, *parts: Expr | None) -> Expr | None:
        present = [part for part in parts if part is not None]
        return functools.reduce(functools.partial(combined, self._kind), present) if present else None

    def _terms(self) -> Expr:
        scan, renderer, width = self._scan, self._threads.renderer, self._vector.width
        terms = renderer.variable(scan.body)
        if scan.column not in scan.body.variables or (width > 1 and scan.body not in self._vector.varying):
            terms = prim.spread(terms, self._unroll, width)
        # What lies past a row's end can reach its elements only in reverse.
        live = renderer.mask([scan.column], per_element=True) if scan.is_reversed else None
        return as_expr(self._b.let("terms", masked(live, terms, neutral(scan))))

    def _across_warp(self, own: Expr) -> tuple[Expr | None, Expr]:
        """The total of the warp's earlier threads, if there can be any, and that of all its threads in this row."""
        b, tiling, count = self._b, self._tiling, self._tiling.threads_in_warp
        if count == 1:
            return None, own
        stride, lane = tiling.threads_across_rows if tiling.rows_are_adjacent else 1, b.as_u32(self._threads.thread)
        last = lane | (count - 1) * stride
        first, previous = last ^ (count - 1) * stride, lane - stride
        if self._scan.is_reversed:
            first, last, previous, stride = last, first, lane + stride, -stride
        up_to = b.assign("up_to", prim.warp_scan(self._kind, own, count, *((stride,) if stride != 1 else ())))
        earlier = prim.where(lane.eq(first), neutral(self._scan), prim.from_lane(up_to, previous))
        return b.assign("in_warp", earlier), b.assign("warp_total", prim.from_lane(up_to, last))

    def _across_warps(self, warp_total: Expr) -> tuple[Expr | None, Expr]:
        """The total of the row's earlier warps, if there can be any, and that of all."""
        if self._per_warp is None:
            return None, warp_total
        threads, totals = self._threads, totals_of_warps(self._threads, self._per_warp, warp_total)
        warps = as_expr(self._b.unroll(self._tiling.warps_per_row))
        is_earlier = warps > threads.warp_in_row if self._scan.is_reversed else warps < threads.warp_in_row
        earlier = prim.reduce_unrolled(self._kind, prim.where(is_earlier, totals, neutral(self._scan)))
        return self._b.assign("before_warp", earlier), prim.reduce_unrolled(self._kind, totals)


def totals_of_warps(threads: RowThreads, buffer: SharedBuffer, own: Expr) -> Expr:
    """Exchanges each warp's value through `buffer`. Gives those of all the row's warps, one to a vector."""
    pointer = threads.store_per_warp(buffer, own)
    threads.b.barrier()
    index = threads.index_of_each_warp(threads.row_in_block)
    return threads.b.assign("warp_totals", load(pointer, index, threads.tiling.row_vector.width))
