"""Passes a scan's totals between the blocks that share its rows, within one launch and in a fixed order.

Each block posts the total of its own columns, and then reads those of the blocks before it, one to a thread. Blocks
form groups of as many as a row has threads, and the last of each group posts the group's total too. So a block reads
the earlier blocks of its own group, and the earlier groups. Which totals it combines, and in what order, never depends
on timing, so every run gives the same bits.
"""

from collections.abc import Sequence

from fxfuser.core.sizes import Size, at_most, ceil_div
from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import mailbox_words
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Name, Operand, as_expr, prim
from fxfuser.lowering.codegen.statements import SharedBuffer
from fxfuser.lowering.schedules.base import is_last_block
from fxfuser.lowering.schedules.block_scan import neutral, totals_of_warps
from fxfuser.lowering.schedules.reducers import combined
from fxfuser.lowering.schedules.row_threads import RowThreads, per_warp_buffer
from fxfuser.lowering.schedules.tiling import Tiling

_TURN = SharedBuffer("turn", DType.u32, 1)
_CLEARED_AT_ONCE = 2


def _has_groups(tiling: Tiling) -> bool:
    return not at_most(tiling.splits, tiling.threads_per_row)


def look_back_buffers(tiling: Tiling, scans: Sequence[ir.Scan]) -> list[SharedBuffer]:
    exchanges = (tiling.warps_per_row > 1) * (1 + _has_groups(tiling))
    return [_TURN, *(per_warp_buffer(tiling, scan.dtype) for scan in scans for _ in range(exchanges))]


def block_by_arrival(b: KernelBuilder, thread: Expr, blocks: Size) -> Expr:
    """Numbers the blocks in the order that they start. One that waits for a lower number then waits for no room."""
    tickets, turn = b.scratch("arrivals", DType.u32, 1, is_tickets=True), b.shared(_TURN)
    b.store(turn, 0, prim.take_ticket(tickets, 0, b.size(blocks, "blocks"), thread.eq(0)), mask=thread.eq(0))
    b.barrier()
    return b.assign("arrival", b.as_index(prim.load(turn, 0)))


class LookBack:
    """Builds the exchanges for the scans of one block, whose `threads.split` counts in the scans' direction."""

    def __init__(self, threads: RowThreads) -> None:
        self._threads, self._b, self._tiling = threads, threads.b, threads.tiling
        self._width, self._group = self._tiling.row_vector.width, self._tiling.threads_per_row
        self._groups = ceil_div(self._tiling.splits, self._group) if _has_groups(self._tiling) else 0
        self._mailboxes: list[tuple[Name, Size]] = []

    def earlier(self, scan: ir.Scan, total: Expr) -> Expr:
        """Posts this block's `total`, and gives that of all the blocks before it."""
        b, threads, tiling, split = self._b, self._threads, self._tiling, as_expr(self._threads.split)
        words = (tiling.splits + self._groups) * tiling.rows_per_block * mailbox_words(scan.dtype)
        mailbox = b.scratch("mailbox", DType.u32, words * tiling.block_tiles, _CLEARED_AT_ONCE, is_tickets=True)
        self._mailboxes.append((mailbox, words))
        leader = threads.thread_in_row.eq(0)
        b.do(prim.post(mailbox, self._slot(split), total, self._width, leader))
        if not self._groups:
            return self._across_row(scan, self._received(scan, mailbox, threads.thread_in_row, split))
        group, first_group = b.assign("group", split // self._group), b.size(tiling.splits, "splits")
        own = self._received(scan, mailbox, group * self._group + threads.thread_in_row, split)
        with b.if_((split % self._group).eq(self._group - 1)):
            group_total = combined(scan.kind, self._across_row(scan, own), total)
            b.do(prim.post(mailbox, self._slot(group + first_group), group_total, self._width, leader))
        gathered = b.accumulator("gathered", own)
        with b.loop("start", 0, b.size(self._groups, "groups"), self._group) as start:
            of_group = self._received(scan, mailbox, threads.thread_in_row + start + first_group, group + first_group)
            b.update(gathered, combined(scan.kind, gathered, of_group))
        return self._across_row(scan, gathered)

    def _slot(self, sender: Expr) -> Expr:
        """Where a mailbox holds what a block or group posts for this thread's rows."""
        threads, tiling = self._threads, self._tiling
        first = threads.block_tile * self._b.size(tiling.splits + self._groups, "senders")
        return (first + sender) * tiling.rows_per_block + threads.row_in_block

    def _received(self, scan: ir.Scan, mailbox: Name, sender: Expr, stop: Expr) -> Expr:
        sender = as_expr(self._b.let("sender", sender))
        is_earlier = self._b.assign("is_earlier", sender < stop)
        posted = prim.wait_for_post(mailbox, self._slot(sender), scan.dtype, self._width, is_earlier)
        return self._b.assign("posted", prim.where(is_earlier, posted, neutral(scan)))

    def _across_row(self, scan: ir.Scan, value: Expr) -> Expr:
        tiling = self._tiling
        if tiling.threads_in_warp > 1:
            strides = (tiling.threads_across_rows,) if tiling.rows_are_adjacent else ()
            value = prim.warp_reduce(scan.kind, value, tiling.threads_in_warp, *strides)
        if tiling.warps_per_row > 1:
            value = prim.reduce_unrolled(
                scan.kind, totals_of_warps(self._threads, per_warp_buffer(tiling, scan.dtype), value)
            )
        return self._b.assign("of_earlier_blocks", value)

    def clear(self) -> None:
        """Has the last of the rows' blocks to finish empty their mailboxes, for the next launch."""
        b, threads, tiling = self._b, self._threads, self._tiling
        tickets = b.scratch("tickets", DType.u32, tiling.block_tiles, is_tickets=True)
        with b.if_(is_last_block(b, threads.thread, tickets, threads.block_tile, tiling.splits)):
            for mailbox, words in self._mailboxes:
                stop: Operand = b.size(words, "words")
                with b.loop("start", 0, stop, tiling.threads * _CLEARED_AT_ONCE) as start:
                    word = b.assign("word", threads.thread * _CLEARED_AT_ONCE + start)
                    b.store(mailbox, threads.block_tile * stop + word, prim.u32(0), _CLEARED_AT_ONCE, word < stop)
