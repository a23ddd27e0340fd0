"""Turns what a kernel's schedules ask of each part of the GPU into a time."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from fxfuser.core.sizes import typical
from fxfuser.language.kernel import REGISTERS_OF_A_MULTIPROCESSOR
from fxfuser.language.primitives import SECTOR_BYTES, WARP
from fxfuser.language.target import Target
from fxfuser.lowering.codegen.statements import dynamic_bytes, static_bytes
from fxfuser.lowering.schedules.base import Schedule, divided_up
from fxfuser.lowering.schedules.registers import ADDRESS_REGISTERS
from fxfuser.lowering.timing.accesses import Demand, demands
from fxfuser.lowering.timing.instructions import instructions
from fxfuser.lowering.timing.visits import Known, Visit, visits_of
from fxfuser.partition.graph import Node

LAUNCH = 0.7
"""The microseconds that a kernel takes if it does nothing."""
_TRIP = 0.55
"""The microseconds that a warp waits for memory."""
# The shares of the peak rates that kernels reach.
_OF_BANDWIDTH = 0.93
_OF_CLOCK = 0.88
# What one multiprocessor does in a cycle, and how many schedulers it has for that.
_INSTRUCTIONS = 128
_CACHE_BYTES = 21
_SCHEDULERS = 4
# The share of the L2 cache that keeps data for a second use.
_OF_CACHE = 0.5
# For indices, masks and addresses, which a schedule's count leaves out.
_OTHER_REGISTERS = 12
_MOST_BLOCKS = 32
# A thread with more loads than this issues them in turns, and keeps the addresses of those that wait.
_LOADS_IN_A_TRIP = 24
# Limits are joined as a norm, which lies between their sum and their peak. This is its order when warps are plenty.
_FULL_OVERLAP = 3.5


class Estimate(NamedTuple):
    """A kernel's time on the device, and what it would be if each of three limits were the only one. All are in µs."""

    microseconds: float
    bandwidth: float
    """For the bytes that pass to and from memory."""
    coalescing: float
    """For the lines and sectors that its accesses ask of the caches."""
    arithmetic: float

    @property
    def at_full_occupancy(self) -> float:
        """Its time if there were always enough warps to hide the waits for memory."""
        return LAUNCH + joined(_FULL_OVERLAP, max(self.bandwidth, self.coalescing), self.arithmetic)

    @property
    def limit(self) -> str:
        """What holds it back most: `"bandwidth"`, `"coalescing"`, `"arithmetic"` or `"occupancy"`."""
        if self.microseconds > 1.4 * self.at_full_occupancy:
            return "occupancy"
        # Every byte from memory passes through the caches too, which is no fault of coalescing.
        limits = {"bandwidth": self.bandwidth, "coalescing": self.coalescing / 1.25, "arithmetic": self.arithmetic}
        return max(limits, key=limits.__getitem__)


def memory_microseconds(byte_count: float, target: Target) -> float:
    """The least time in which a kernel moves that many bytes."""
    return byte_count / (target.bandwidth * _OF_BANDWIDTH) * 1e6


def instruction_microseconds(count: float, target: Target) -> float:
    """The least time in which the whole GPU runs that many instructions, counted for each thread."""
    return count / (_INSTRUCTIONS * target.multiprocessors * target.clock * _OF_CLOCK) * 1e6


def estimate(schedules: Sequence[Schedule], target: Target, known: Known = typical) -> Estimate:
    """Estimates the kernel that `schedules` make. `known` gives each size, by default the one that was traced.

    All tensors are taken to start in memory, and indices that come from data to be evenly spread.
    """
    works = [_Work(schedule, target, known) for schedule in schedules]
    resident, tally = _resident_blocks(works, target), _Tally(target)
    for work in works:
        tally.add(work, min(1, resident / work.blocks))
    blocks, trips = [work.blocks for work in works], [work.trips for work in works]
    # The multiprocessor with the most blocks ends last.
    total, most = sum(blocks), divided_up(sum(blocks), target.multiprocessors)
    cycles = target.clock * _OF_CLOCK * total / most / 1e6
    bandwidth = memory_microseconds(tally.memory_bytes, target)
    coalescing = max(tally.lines, tally.cache_bytes / _CACHE_BYTES) / cycles
    arithmetic = tally.instructions / _INSTRUCTIONS / cycles
    # Blocks run in waves, and each waits for its trips to memory in turn. Only other warps can work meanwhile.
    waiting = _TRIP * max(*trips, sum(map(operator.mul, blocks, trips)) / total * divided_up(total, resident))
    warps = min(most, resident // target.multiprocessors) * schedules[0].threads / WARP / _SCHEDULERS
    total_time = joined(min(_FULL_OVERLAP, 1 + warps / 3), max(bandwidth, coalescing), arithmetic, waiting)
    return Estimate(LAUNCH + total_time, bandwidth, coalescing, arithmetic)


def joined(order: float, *limits: float) -> float:
    """The time under several limits at once, as their norm of this order."""
    return sum(limit**order for limit in limits) ** (1 / order)


class _Work:
    """One schedule's visits, each with what it asks of memory."""

    def __init__(self, schedule: Schedule, target: Target, known: Known) -> None:
        self.schedule, self.blocks = schedule, known(schedule.blocks)
        self.visits = [(visit, list(demands(visit, known, target))) for visit in visits_of(schedule, known)]
        loads = [_loads_at_a_time(*each) for each in self.visits]
        self.trips = sum(v.trips * max(1, n / _LOADS_IN_A_TRIP) for (v, _), n in zip(self.visits, loads, strict=True))
        self.registers = (
            schedule.registers + _OTHER_REGISTERS + ADDRESS_REGISTERS * max(loads) * (max(loads) > _LOADS_IN_A_TRIP)
        )


def _loads_at_a_time(visit: Visit, found: Sequence[Demand]) -> float:
    """The load instructions of one thread in one iteration."""
    elements = visit.unroll * visit.vector.width if visit.vector else 0
    return sum(demand.accesses for demand in found if not demand.is_store) / visit.elements * elements


class _Tally:
    """Adds up what a kernel asks of each part of the GPU."""

    def __init__(self, target: Target) -> None:
        self._target, self._room = target, target.cache_bytes * _OF_CACHE
        self.memory_bytes = self.cache_bytes = self.lines = self.instructions = 0.0
        self._read: dict[Node, float] = {}
        """The bytes of each buffer that have been read so far."""

    def add(self, work: _Work, share_at_once: float) -> None:
        """Adds one schedule, of whose blocks `share_at_once` run at a time."""
        are_rows_cached = False
        for visit, found in work.visits:
            accesses = sum(demand.accesses for demand in found) / visit.elements
            self.instructions += visit.elements * instructions(visit, accesses, self._target)
            for demand in found:
                self.memory_bytes += self._from_memory(demand, are_rows_cached)
                self.cache_bytes += demand.cache_bytes
                self.lines += demand.lines
            # A later pass finds its rows in the L2 cache, if that holds those of all the blocks that run at once.
            are_rows_cached = are_rows_cached or sum(d.distinct_bytes for d in found) * share_at_once < self._room

    def _from_memory(self, demand: Demand, are_rows_cached: bool) -> float:
        moved = demand.distinct_bytes
        if demand.is_random:
            # What misses the L2 cache comes in pairs of sectors. If it is to be changed, it goes back as well.
            missed = (demand.cache_bytes - moved) * max(0, 1 - self._room / moved)
            is_scattered = demand.cache_bytes < 2 * SECTOR_BYTES * demand.lines
            return (moved + missed) * (1 + (is_scattered or demand.is_store))
        if demand.is_store:
            return moved
        earlier = self._read.get(demand.buffer, 0)
        self._read[demand.buffer] = max(earlier, moved)
        return max(0, moved - earlier) if are_rows_cached or moved < self._room else moved


def _resident_blocks(works: Sequence[_Work], target: Target) -> int:
    """How many of a kernel's blocks the GPU holds at once."""
    first, buffers = works[0].schedule, [buffer for work in works for buffer in work.schedule.shared_buffers]
    registers = round(max(work.registers for work in works))
    each = min(
        _MOST_BLOCKS,
        target.threads // first.threads,
        REGISTERS_OF_A_MULTIPROCESSOR // (registers * first.threads),
        target.shared_bytes // (static_bytes(buffers) + dynamic_bytes(buffers) + 1024),
    )
    return max(1, each) * target.multiprocessors
