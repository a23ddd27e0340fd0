"""Refuses a group that is expected to be slower than its two parts, for the best of a few cuts."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from fxfuser.core.sizes import typical
from fxfuser.language.target import Target
from fxfuser.lowering import ir
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.ops.table import is_cheap
from fxfuser.lowering.schedules import schedule
from fxfuser.lowering.schedules.base import SMALL_WORK, Schedule
from fxfuser.lowering.timing.accesses import demands
from fxfuser.lowering.timing.model import LAUNCH, Estimate, estimate, instruction_microseconds, memory_microseconds
from fxfuser.lowering.timing.visits import Visit, visits_of
from fxfuser.partition.graph import Group, Node, in_program_order
from fxfuser.partition.splitting import sources_of, split_after

# A cut must gain this factor, since estimates are inexact, and these microseconds, since the host makes a launch more.
_LEAST_FACTOR = 1.15
_LEAST_GAIN = 4
# The most instructions that a unit of cost in the op table stands for, with the loads and roundings around it.
_PER_UNIT_OF_COST = 3


def why_slower_than_parts(group: Group, schedules: Sequence[Schedule], target: Target) -> str | None:
    """Gives both estimates if `group`, whose kernel has `schedules`, is better cut in two. Otherwise None."""
    nests = [nest for each in schedules for nest in each.nests]
    visited = max(typical(nest.elements) for nest in nests)
    if len(group.ops) == 1 or group.matmuls or visited <= SMALL_WORK:
        return None
    whole = estimate(schedules, target)
    to_beat = min(whole.microseconds / _LEAST_FACTOR, whole.microseconds - _LEAST_GAIN)
    if to_beat <= LAUNCH + _least_microseconds(group, visited, target):
        return None
    for stored in map(frozenset, _cuts(group, schedules, whole, to_beat, target)):
        parts = [*filter(None, split_after(group, stored, is_cheap))]
        if len(parts) == 2 and sum(_least_microseconds(part, visited, target) for part in parts) < to_beat:
            apart = sum(microseconds_of(part, target, nests[0].sizes) for part in parts)
            if apart < to_beat:
                return (
                    f"one kernel would take about {whole.microseconds:.0f} µs, limited by {whole.limit}, "
                    f"and two {apart:.0f} µs, with a cut after {in_program_order(stored)[-1].name}"
                )
    return None


def microseconds_of(group: Group, target: Target, sizes: SizeClass) -> float:
    """The estimated time of `group` as one kernel, or infinity if it cannot be one."""
    try:
        return estimate(schedule(group, target, sizes, must_accept=True), target).microseconds
    except ir.Unsupported:
        return float("inf")


def _least_microseconds(group: Group, visited: int, target: Target) -> float:
    """The time of a kernel that moves each tensor once. A lookup reads no more elements than a loop has `visited`."""
    members, read = set(group.ops), Counter[Node]()
    for tensor in (tensor for op in group.ops for tensor in op.operands if tensor.base not in members):
        elements = min(typical(tensor.footprint.numel), visited)
        read[tensor.base] = max(read[tensor.base], elements * tensor.tensor.dtype.itemsize)
    stores = ((op, regions) for op, regions in group.stores if not OPS[op.target].scatters)
    written = sum(typical(region.numel) * op.tensor.dtype.itemsize for op, regions in stores for region in regions)
    return LAUNCH + memory_microseconds(read.total() + written, target)


def _cuts(
    group: Group, schedules: Sequence[Schedule], whole: Estimate, to_beat: float, target: Target
) -> Iterator[Collection[Node]]:
    """Sets of ops that a first kernel could store. Each would cure one cause, and is given only if that could do."""
    visits = [visit for each in schedules for visit in visits_of(each, typical)]
    is_starved = whole.at_full_occupancy < to_beat or sum(typical(s.blocks) for s in schedules) < target.multiprocessors
    if whole.bandwidth < to_beat:
        yield _most_repeated(group, visits, whole.microseconds - to_beat, target)
    if is_starved or whole.coalescing > 1.5 * whole.bandwidth:
        yield _least_coalesced(group, visits, target)
    if is_starved:
        # Alone, a reduction can be split over all the multiprocessors.
        read = {need for op in group.ops for need in op.needs}
        yield [op for visit in visits for op in visit.nest.row_lengths if op in read]
        # Unlike loops get launch shapes of their own, and fewer results need fewer registers.
        stored = [op for op, _ in group.stores]
        yield [store.op for store in visits[0].nest.stores] if len(schedules) > 1 else stored[: len(stored) // 2]


def _most_repeated(group: Group, visits: Sequence[Visit], least_gain: float, target: Target) -> list[Node]:
    """The op whose storing would save the most repeated arithmetic beyond the time of its bytes, if that is enough."""
    computed = Counter[Node]()
    for visit in visits:
        values, vector = set(visit.values), visit.vector
        for op, _, value in visit.nest.evaluations:
            if value in values and not isinstance(value, ir.Load):
                computed[op] += visit.elements // (vector.width if vector and value not in vector.varying else 1)
    wasted = {op: max(0, computed[op] - typical(op.layout.numel)) * OPS[op.target].cost for op in group.ops}

    def gain(op: Node) -> float:
        saved = sum(wasted[source] for source in sources_of([op], wasted.keys()))
        return instruction_microseconds(_PER_UNIT_OF_COST * saved, target) - memory_microseconds(
            2 * op.new_bytes, target
        )

    best = max((op for op in group.ops if wasted[op] and not OPS[op.target].scatters), key=gain, default=None)
    return [best] if best and gain(best) > least_gain else []


def _least_coalesced(group: Group, visits: Sequence[Visit], target: Target) -> list[Node]:
    """The ops that access the buffer whose accesses touch the most lines. For a store, those that it follows."""
    worst = max((demand for visit in visits for demand in demands(visit, typical, target)), key=lambda d: d.lines)
    if worst.is_store:
        return [need for need in worst.buffer.needs if need in group.ops]
    return [op for op in group.ops if worst.buffer in op.needs]
