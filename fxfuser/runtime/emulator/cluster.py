"""What the warpgroups of a running cluster share: shared memory, mbarriers, barriers and registers."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from fxfuser.language.hopper import MBARRIER_BYTES, WARPGROUP
from fxfuser.language.kernel import Kernel, first_registers
from fxfuser.language.primitives import PointerType
from fxfuser.language.semantics import Array, numpy_type
from fxfuser.runtime.emulator.concurrent_memory import ConcurrentMemory
from fxfuser.runtime.emulator.mbarriers import Mbarrier
from fxfuser.runtime.emulator.vector_clocks import VectorClocks
from fxfuser.runtime.faults import KernelFault


@dataclass
class Meeting:
    """One use of a barrier. `answer` is that of `block_any`."""

    missing: int
    answer: bool = False


@dataclass
class MbarrierArray:
    """The value of `mbarriers`: those of each block of the cluster."""

    name: str
    type: PointerType
    by_rank: list[list[Mbarrier]]


class Cluster:
    """The blocks that run side by side. A declaration in any of them is made for all, so that peers can reach it."""

    def __init__(self, kernel: Kernel, clock: VectorClocks, first_block: int) -> None:
        clock.start_cluster(first_block)
        self.kernel, self.clock = kernel, clock
        self.blocks = np.arange(first_block, first_block + kernel.cluster)
        self.first_registers = first_registers(kernel.threads)
        self.spare_registers = [0] * kernel.cluster
        """What each block's warpgroups have given back, for each thread of one."""
        self._buffers: dict[Hashable, list[ConcurrentMemory]] = {}
        self._mbarriers: dict[Hashable, MbarrierArray] = {}
        self._dynamic: list[tuple[range, list[ConcurrentMemory] | MbarrierArray]] = []
        self._meetings: dict[Hashable, Meeting] = {}
        self._visits: list[dict[str, Array]] = [{} for _ in self.blocks]

    def _occupy(
        self, name: str, taken: range, holder: list[ConcurrentMemory] | MbarrierArray
    ) -> list[list[ConcurrentMemory]]:
        """Gives bytes of dynamic shared memory to `holder`, and returns the earlier buffers on them."""
        if taken.stop > self.kernel.dynamic_shared_bytes:
            raise KernelFault(f"the launch has only {self.kernel.dynamic_shared_bytes} bytes of dynamic shared memory")
        buffers = []
        for held, other in self._dynamic:
            if held.start < taken.stop and taken.start < held.stop:
                if isinstance(other, MbarrierArray) or isinstance(holder, MbarrierArray):
                    other_name = other.name if isinstance(other, MbarrierArray) else other[0].name
                    raise KernelFault(f"{name} overlaps {other_name}, but mbarriers need bytes of their own")
                buffers.append(other)
        self._dynamic.append((taken, holder))
        return buffers

    def buffers(
        self, name: str, site: Hashable, type: PointerType, count: int, first_byte: int | None
    ) -> list[ConcurrentMemory]:
        """A shared buffer in each block. A static one is known by its `site` in the source, any other by its bytes."""
        key = site if first_byte is None else (type, count, first_byte)
        if key not in self._buffers:
            arrays = np.zeros((len(self.blocks), count), numpy_type(type.dtype))
            made = self._buffers[key] = [ConcurrentMemory(name, type, data, count, self.clock) for data in arrays]
            for buffer in made:
                buffer.peers, buffer.first_byte = made, first_byte
            if first_byte is not None:
                for earlier in self._occupy(name, range(first_byte, first_byte + count * type.dtype.itemsize), made):
                    for old, new in zip(earlier, made, strict=True):
                        old.overlapping.append(new)
                        new.overlapping.append(old)
        return self._buffers[key]

    def mbarriers(
        self, name: str, site: Hashable, type: PointerType, count: int, arrivals: int, first_byte: int
    ) -> MbarrierArray:
        if site not in self._mbarriers:
            clock = self.clock
            by_rank = [
                [Mbarrier(f"{name}[{k}]", block, block * clock.threads + k, arrivals, clock) for k in range(count)]
                for block in map(int, self.blocks)
            ]
            made = self._mbarriers[site] = MbarrierArray(name, type, by_rank)
            self._occupy(name, range(first_byte, first_byte + count * MBARRIER_BYTES), made)
        return self._mbarriers[site]

    def join(self, primitive: str, blocks: Array) -> Meeting:
        """Brings one warpgroup to a barrier of `blocks`."""
        key = (primitive, blocks[0])
        meeting = self._meetings.setdefault(key, Meeting(len(blocks) * self.kernel.threads // WARPGROUP))
        meeting.missing -= 1
        if not meeting.missing:
            del self._meetings[key]
        return meeting

    def visit(self, rank: int, what: str, threads: Array) -> None:
        """Records that `threads` have just reached into the block of that rank, which must not have ended."""
        times = self._visits[rank].setdefault(what, np.zeros(len(self.blocks) * self.kernel.threads, np.int32))
        times[threads - self.blocks[0] * self.kernel.threads] = self.clock.now

    def check_end(self) -> None:
        """Checks that each block has waited for all that reaches its shared memory from outside."""
        clock, everyone = self.clock, self.clock.threads_of(self.blocks)
        for rank, block in enumerate(self.blocks):
            known = clock.release(clock.threads_of(self.blocks[rank : rank + 1]))
            for barrier in (barrier for array in self._mbarriers.values() for barrier in array.by_rank[rank]):
                if not clock.covers(known, np.array(barrier.agent), barrier.last_copy_at):
                    raise KernelFault(f"block {block} ends while a copy is in flight: {clock.describe(barrier.agent)}")
            for what, times in self._visits[rank].items():
                if not (is_over := clock.covers(known, everyone, times)).all():
                    peer = clock.describe(everyone[np.argmin(is_over)])
                    raise KernelFault(f"block {block} may end while a peer still {what}: {peer}")
