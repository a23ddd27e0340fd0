"""The emulator's implementation of the primitives for one warpgroup: roles, barriers and mbarriers."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import WARPGROUP
from fxfuser.language.primitives import WARP, FragmentType, Number, PointerType
from fxfuser.language.semantics import Array
from fxfuser.runtime.emulator.cluster import Cluster, MbarrierArray, Meeting
from fxfuser.runtime.emulator.concurrent_memory import ConcurrentMemory
from fxfuser.runtime.emulator.machine import Fragment, Operand, as_array
from fxfuser.runtime.emulator.matrices import MatrixMachine
from fxfuser.runtime.emulator.mbarriers import Mbarrier
from fxfuser.runtime.emulator.memory import NEVER, Access, Memory
from fxfuser.runtime.emulator.vector_clocks import VectorClocks
from fxfuser.runtime.faults import KernelFault, out_of_bounds

WAITING = frozenset(
    (
        *("barrier", "block_any", "cluster_barrier", "wait_for_cluster_start"),
        *("wait_for_phase", "grow_registers", "wait_until_all_taken", "wait_for_post"),
    )
)
"""The primitives that may raise `Blocked`."""


class Blocked(Exception):
    """A primitive cannot finish yet. It is run again, with the same arguments, once `is_over` holds."""

    def __init__(self, is_over: Callable[[], bool], awaited: Callable[[], str]) -> None:
        self.is_over, self.awaited = is_over, awaited


def _wait(is_over: Callable[[], bool], awaited: Callable[[], str]) -> None:
    if not is_over():
        raise Blocked(is_over, awaited)


class WarpgroupMachine(MatrixMachine):
    """Runs primitives over the threads of one warpgroup. A *lane* here is a thread's place in that warpgroup."""

    clock: VectorClocks

    def __init__(self, cluster: Cluster, rank: int, number: int) -> None:
        super().__init__(cluster.clock, cluster.blocks[rank : rank + 1], cluster.kernel.dynamic_shared_bytes)
        self._cluster, self._rank, self._number = cluster, rank, number
        self.name = f"block {self.blocks[0]}, warpgroup {number}"
        self._threads = self._threads[:, :WARPGROUP]
        self._grid_threads = self._threads.ravel() + int(self.blocks[0]) * self.clock.threads + number * WARPGROUP
        self._registers = cluster.first_registers
        self._meeting: Meeting | None = None
        self._declared: tuple[str, Hashable] = "", None

    def declare(self, name: str, site: Hashable, primitive: str, *arguments: Any) -> Any:
        """Runs `shared` or `mbarriers` for the variable `name`, at that `site` in the source."""
        self._declared = name, site
        return self.run(primitive, *arguments)

    def agreed(self, condition: Fragment | bool, text: str) -> bool:
        """The condition of an `if`."""
        if not isinstance(condition, Fragment):
            return condition
        if condition.type != FragmentType(DType.boolean) or condition.array.any() != condition.array.all():
            raise KernelFault(f"threads of {self.name} disagree on `if {text}`: use a mask")
        return bool(condition.array.all())

    def _common(self, operand: Operand, what: str) -> int:
        """An integer that all the threads must share."""
        if not isinstance(operand, Fragment):
            return int(operand)
        low, high = int(operand.array.min()), int(operand.array.max())
        if low != high:
            raise KernelFault(f"threads of {self.name} disagree on {what}: it is both {low} and {high}")
        return low

    def _groups(self, mask: Operand, *operands: Operand) -> Iterator[tuple[Array, tuple[int, ...]]]:
        """Sorts the threads of `mask` by their values of `operands`. Gives each group's threads, and those values."""
        lanes = np.flatnonzero(np.broadcast_to(as_array(mask, DType.boolean).ravel(), WARPGROUP))
        if not len(lanes):
            return
        table = np.empty((len(lanes), len(operands)), np.int64)
        for column, operand in zip(table.T, operands, strict=True):
            column[:] = operand.array.take(lanes, mode="clip") if isinstance(operand, Fragment) else operand
        is_uniform = (table == table[0]).all()
        for values in dict.fromkeys(map(tuple, table[: 1 if is_uniform else None].tolist())):
            yield self._grid_threads[lanes[(table == values).all(axis=1)]], values

    def _select(self, elements: Array, mask: Array) -> tuple[Access, Array]:
        elements, threads, live = np.broadcast_arrays(elements, self._grid_threads.reshape(1, -1, 1, 1), mask)
        return Access(elements[live], threads[live]), live

    def thread_id(self, result: FragmentType) -> Array:
        return (self._threads + self._number * WARPGROUP).astype(np.uint32)

    def warpgroup_id(self, result: FragmentType) -> Array:
        return as_array(self._number, result.dtype)

    def elect_one(self, result: FragmentType) -> Array:
        # The GPU does not say which lane it takes, so a kernel that counts on the first fails here.
        return self._threads % WARP == WARP - 1

    def uniform(self, result: Number, value: Fragment) -> int:
        return self._common(value, "a `uniform` value")

    def shrink_registers(self, result: None, count: int) -> None:
        if count > self._registers:
            raise KernelFault(f"{self.name} cannot shrink from {self._registers} registers to {count}")
        self._set_registers(count)

    def grow_registers(self, result: None, count: int) -> None:
        if count < self._registers:
            raise KernelFault(f"{self.name} cannot grow from {self._registers} registers to {count}")
        spare, rank, more = self._cluster.spare_registers, self._rank, count - self._registers
        _wait(lambda: spare[rank] >= more, lambda: f"{more} more registers, of which only {spare[rank]} are given back")
        self._set_registers(count)

    def _set_registers(self, count: int) -> None:
        self._cluster.spare_registers[self._rank] += self._registers - count
        self._registers = count

    def shared(self, result: PointerType, dtype: str, count: int, first_byte: int | None = None) -> Memory:
        return self._cluster.buffers(*self._declared, result, count, first_byte)[self._rank]

    def warp_barrier(self, result: None) -> None:
        for warp in self._grid_threads.reshape(-1, WARP):
            self.clock.synchronize(warp)

    def warpgroup_barrier(self, result: None) -> None:
        self.clock.synchronize(self._grid_threads)

    def _meet(self, blocks: Array, on_meeting: Callable[[Array], None], vote: bool = False) -> bool:
        """Waits for all the warpgroups of `blocks`, and tells whether any has voted yes."""
        primitive = self._primitive
        if self._meeting is None:
            self._meeting = self._cluster.join(primitive, blocks)
            self._meeting.answer |= vote
            if not self._meeting.missing:
                on_meeting(blocks)
        meeting = self._meeting
        _wait(lambda: not meeting.missing, lambda: f"{meeting.missing} more of the warpgroups at a {primitive}")
        self._meeting = None
        return meeting.answer

    def barrier(self, result: None) -> None:
        self._meet(self.blocks, self.clock.barrier)

    def block_any(self, result: FragmentType, condition: Fragment) -> Array:
        return as_array(self._meet(self.blocks, self.clock.barrier, bool(condition.array.any())), result.dtype)

    def wait_for_cluster_start(self, result: None) -> None:
        self._meet(self._cluster.blocks, self.clock.meet_cluster)

    def cluster_barrier(self, result: None) -> None:
        self._meet(self._cluster.blocks, self.clock.cluster_barrier)

    def send(
        self, result: None, buffer: Memory, peer: Fragment, index: Operand, value: Fragment, mask: Fragment
    ) -> None:
        assert isinstance(buffer, ConcurrentMemory)
        access, live = self._access(buffer, index, value.type.width, mask)
        ranks, values = (np.broadcast_to(fragment.array, live.shape)[live] for fragment in (peer, value))
        self.clock.peers(access.threads, ranks)
        for rank in np.unique(ranks):
            sent = ranks == rank
            buffer.peers[rank].write(Access(access.elements[sent], access.threads[sent]), values[sent])
            self._cluster.visit(rank, f"sends to {buffer.name}", access.threads[sent])

    def wait_until_all_taken(self, result: None, memory: Memory, index: Operand, mask: Fragment) -> None:
        counters = self._access(memory, index, 1, mask)[0].elements
        _wait(lambda: not memory.data[counters].any(), lambda: "the ticket of a block that may not have started")
        super().wait_until_all_taken(result, memory, index, mask)

    def wait_for_post(
        self, result: FragmentType, mailbox: Memory, index: Operand, dtype: str, width: int, mask: Fragment
    ) -> Array:
        flags = self._slots(mailbox, index, result.dtype, width, mask)[0].elements[1::2]
        _wait(lambda: bool(mailbox.data[flags].all()), lambda: f"a post to {mailbox.name}")
        return super().wait_for_post(result, mailbox, index, dtype, width, mask)

    def mbarriers(self, result: PointerType, count: int, arrivals: int, first_byte: int) -> MbarrierArray:
        barriers = self._cluster.mbarriers(*self._declared, result, count, arrivals, first_byte)
        # Thread `k` of the block makes mbarrier `k`.
        for barrier in barriers.by_rank[self._rank] if self._number == 0 else ():
            if barrier.created_at != NEVER:
                raise KernelFault(f"the mbarrier {barrier.name} is made twice")
            barrier.created_at = self.clock.tick()
        return barriers

    def _mbarrier(self, barriers: MbarrierArray, index: int, rank: int, thread: int) -> Mbarrier:
        if rank >= len(barriers.by_rank):
            raise KernelFault(f"a cluster of {len(barriers.by_rank)} has no block {rank}")
        if not 0 <= index < (count := len(barriers.by_rank[rank])):
            raise out_of_bounds(self._primitive, barriers.name, index, count, self.clock.describe(thread))
        return barriers.by_rank[rank][index]

    def arrive(
        self, result: None, barriers: MbarrierArray, index: Operand, mask: Fragment, peer: Fragment | None = None
    ) -> None:
        for threads, (slot, rank) in self._groups(mask, index, self._rank if peer is None else peer):
            self._mbarrier(barriers, slot, rank, threads[0]).arrive(threads)
            if rank != self._rank:
                self._cluster.visit(rank, f"arrives at {barriers.name}", threads)

    def expect_bytes(self, result: None, barriers: MbarrierArray, index: Operand, count: int, mask: Fragment) -> None:
        for threads, (slot,) in self._groups(mask, index):
            self._mbarrier(barriers, slot, self._rank, threads[0]).arrive(threads, count)

    def wait_for_phase(
        self, result: None, barriers: MbarrierArray, index: Operand, parity: Operand, mask: Operand = True
    ) -> None:
        waits = []
        for threads, (slot, bit) in self._groups(mask, index, parity):
            if bit not in (0, 1):
                raise KernelFault(f"a parity is 0 or 1, but {self.clock.describe(threads[0])} waits for {bit}")
            barrier = self._mbarrier(barriers, slot, self._rank, threads[0])
            waits.append((barrier, threads, barrier.passing_phase(threads, bit)))
        for barrier, _, phase in waits:
            _wait_for_mbarrier(barrier, phase)
        for barrier, threads, phase in waits:
            barrier.finish_wait(threads, phase)


def _wait_for_mbarrier(barrier: Mbarrier, phase: int) -> None:
    _wait(lambda: barrier.phase >= phase, lambda: f"phase {phase - 1} of {barrier.name}, which lacks {barrier.lacks()}")
