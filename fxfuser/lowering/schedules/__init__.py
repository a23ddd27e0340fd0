"""Picks a schedule for each section of a group, or says why the group is no efficient kernel."""

from collections import Counter
from collections.abc import Sequence

from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.schedules.base import Schedule
from fxfuser.lowering.schedules.foreach import schedule_foreach
from fxfuser.lowering.schedules.pointwise import schedule_pointwise
from fxfuser.lowering.schedules.reduction import schedule_reduction
from fxfuser.lowering.sections import Section, build_sections, check_updates
from fxfuser.lowering.size_class import SizeClass
from fxfuser.partition.graph import Group, Node
from fxfuser.sizes import product, typical

MOST_OPS = 128
_MOST_SECTIONS = 16
_MOST_BUFFERS = 256
_MOST_ARGUMENT_BYTES = 31_000
_MOST_SHARED_BYTES = 48 << 10
# Less work than this takes about as long as a launch, so wasting it costs nothing.
SMALL_WORK = 1 << 16
_LARGE_SECTION = 1 << 22
# What a memory-bound kernel can spend on each element for free, in the op table's units of cost.
_FREE_ARITHMETIC = 32


def schedule(group: Group, sizes: SizeClass, must_accept: bool = False) -> list[Schedule]:
    """Raises `Unsupported` with the reason. Speed is no reason for a single op, nor with `must_accept`."""
    must_accept |= len(group.ops) == 1
    if len(group.ops) > MOST_OPS:
        raise Unsupported(f"a kernel of more than {MOST_OPS} ops would compile slowly")
    if len({op.tensor.device for op in group.ops}) > 1:
        raise Unsupported("the ops are on different devices")
    members = _list_length(group)
    sections = build_sections(group, sizes)
    check_updates(sections)
    buffers = {load.buffer for s in sections for load in s.loads} | {
        store.buffer for s in sections for store in s.stores
    }
    table_bytes = 8 * members * (len(buffers) + 3 * len(sections))
    if len(sections) > _MOST_SECTIONS or len(buffers) > _MOST_BUFFERS or table_bytes > _MOST_ARGUMENT_BYTES:
        raise Unsupported("the kernel would have too many loops or arguments")
    if not must_accept:
        _check_repeated_work(sections, group)
    largest = max(sections, key=lambda section: typical(section.elements))
    first = _schedule(largest, None, must_accept)
    schedules = [
        first if section is largest else _schedule(section, first.threads, must_accept) for section in sections
    ]
    if not must_accept and len({s.name for s in schedules if typical(s.section.elements) > _LARGE_SECTION}) > 1:
        raise Unsupported("large loops of unlike schedules would have to share one block size and register count")
    if sum(s.shared_bytes for s in schedules) > _MOST_SHARED_BYTES:
        raise Unsupported("its reductions would need too much shared memory")
    return schedules


def _list_length(group: Group) -> int:
    """How many members the group's lists have; zero if it works on plain tensors."""
    by_length = {len(op.tensor.batch or ()): op for op in group.ops}
    if len(by_length) > 1:
        refusal = Unsupported("a launch over a list of tensors does nothing else")
        refusal.conflict = frozenset(list(by_length.values())[:2])
        raise refusal
    return next(iter(by_length))


def _schedule(section: Section, threads: int | None, must_accept: bool) -> Schedule:
    if section.reductions:
        return schedule_reduction(section, threads, must_accept)
    return (schedule_foreach if section.stores[0].op.tensor.batch else schedule_pointwise)(section, threads)


def _check_repeated_work(sections: Sequence[Section], group: Group) -> None:
    """Inlining computes an op again wherever it is read. That must not come to dominate."""
    counts: Counter[Node] = Counter()
    members, row_lengths = set(group.ops), {}
    for section in sections:
        row_lengths.update(section.inliner.row_lengths)
        for node, offset, _ in section.evaluations:
            if node in members:
                loops = offset.variables | {section.outer} if node in row_lengths else offset.variables
                counts[node] += typical(product(variable.extent for variable in loops))
    repeats = {op: max(0, count - typical(OPS[op.target].domain(op).numel)) for op, count in counts.items()}
    for op, length in row_lengths.items():
        if repeats.get(op, 0) * typical(length) > SMALL_WORK:
            raise Unsupported(f"{op.name} is a reduction, and would be computed many times over")
    wasted = {op: count * OPS[op.target].cost for op, count in repeats.items()}
    if sum(wasted.values()) > _FREE_ARITHMETIC * max(
        SMALL_WORK, sum(typical(section.elements) for section in sections)
    ):
        raise Unsupported(f"{max(wasted, key=wasted.__getitem__).name} would be computed many times over")
