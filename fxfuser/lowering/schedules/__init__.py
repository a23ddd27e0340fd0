"""Picks a schedule for each loop nest of a group, or says why the group makes no efficient kernel."""

import contextlib
from collections import Counter
from collections.abc import Sequence

from fxfuser.core.sizes import Size, product, typical
from fxfuser.language.target import Target
from fxfuser.lowering.codegen.statements import static_bytes
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.loops.nests import LoopNest, build_nests, check_updates
from fxfuser.lowering.loops.pieces import cut_into_pieces
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.ops.table import TRIVIAL
from fxfuser.lowering.schedules.base import SMALL_WORK, WORTH_A_LAUNCH, Choices, Role, Schedule
from fxfuser.lowering.schedules.broadcasts import schedule_broadcasts
from fxfuser.lowering.schedules.dense.candidates import layouts
from fxfuser.lowering.schedules.dense.epilogue import read_epilogue
from fxfuser.lowering.schedules.dense.schedule import Dense
from fxfuser.lowering.schedules.foreach import schedule_foreach
from fxfuser.lowering.schedules.limits import check_arguments, check_registers, check_shared_memory
from fxfuser.lowering.schedules.lookups import check_lookups, in_slices
from fxfuser.lowering.schedules.matmul.candidates import (
    by_rule,
    refusal,
    starts_early,
    traced_sizes,
    why_prologue_is_slow,
)
from fxfuser.lowering.schedules.matmul.schedule import schedules_of
from fxfuser.lowering.schedules.matmul.work import read_work
from fxfuser.lowering.schedules.pointwise import as_rows, schedule_pointwise
from fxfuser.lowering.schedules.reduction import schedule_reduction
from fxfuser.lowering.schedules.row_and_column import find_pairing, schedule_row_and_column
from fxfuser.lowering.schedules.scan import schedule_scans
from fxfuser.lowering.schedules.scatter import check_contention, schedule_scatter
from fxfuser.lowering.schedules.segments import check_segments, schedule_segments
from fxfuser.lowering.schedules.transpose import schedule_transpose
from fxfuser.lowering.schedules.transposed_rows import schedule_transposed_rows
from fxfuser.lowering.schedules.window import check_window_sums, schedule_window
from fxfuser.partition.graph import Group, Node

MOST_OPS = 128
_LARGE_NEST = 1 << 22
# What a memory-bound kernel can spend on each element for free, in the op table's units of cost.
_FREE_ARITHMETIC = 32
_MOST_REPEATS = 32


def schedule(
    group: Group, target: Target, sizes: SizeClass, must_accept: bool = False, choices: Choices | None = None
) -> list[Schedule]:
    """The schedules of a group's kernel, largest first. Raises `Unsupported` with the reason if there can be none.

    A group that would merely be slow is refused too, unless it is a single op or `must_accept` is set.
    """
    must_accept |= len(group.ops) == 1
    if len(group.ops) > MOST_OPS:
        raise Unsupported(f"a kernel of more than {MOST_OPS} ops would compile slowly")
    if len({op.tensor.device for op in group.ops}) > 1:
        raise Unsupported("the ops are on different devices")
    members = _list_length(group)
    choices = choices or Choices()
    if group.dense_matmuls:
        usable = layouts(read_epilogue(group, sizes), target)
        return [Dense(next(layout for layout in usable if choices.dense in (None, layout.shape)))]
    if group.matmuls:
        return _schedule_matmuls(group, sizes, target, choices, must_accept)
    nests = build_nests(group, sizes)
    if in_pieces := cut_into_pieces(group, nests):
        with contextlib.suppress(Unsupported):  # One loop for all pieces may still fit.
            return schedule(in_pieces, target, sizes, must_accept, choices)
    check_updates(nests)
    check_segments(nests)
    check_arguments(nests, members)
    if not must_accept:
        _check_repeated_work(nests, group)
        check_contention(nests)
        check_lookups(nests)
        check_window_sums(nests)
    largest = max(nests, key=lambda nest: typical(nest.elements))
    found = (find_pairing(rows, [s for s in nests if s is not rows]) for rows in nests)
    pairing = next((p for p in found if p and p.rows.elements == largest.elements), None)
    first: Schedule | None = schedule_row_and_column(pairing, target, choices) if pairing else None
    rest = [s for s in nests if all(s is not taken for taken in (first.nests if first else [largest]))]
    first = first or _schedule(largest, target, choices, must_accept, Role.FIRST if rest else Role.ALONE)
    schedules = [first, *(_schedule(s, target, _beside(first, s), must_accept, Role.LATER) for s in rest)]
    # Sizes that are not known here may yet allow a pairing at the call.
    apart = [s for s in schedules if not pairing or all(s.nests[0] is not column for column in pairing.columns)]
    if not must_accept and len({s.name for s in apart if typical(s.nests[0].elements) > _LARGE_NEST}) > 1:
        raise Unsupported("large loops of unlike schedules would have to share one block size and register count")
    check_shared_memory(schedules)
    if not must_accept:
        check_registers(schedules)
    return schedules


def _schedule_matmuls(
    group: Group, sizes: SizeClass, target: Target, choices: Choices, must_accept: bool
) -> list[Schedule]:
    work = read_work(group, sizes)
    shape = choices.matmul or by_rule(work, traced_sizes(work), target, sizes)
    if not must_accept and (reason := refusal(work, shape, target, sizes)):
        raise Unsupported(f"even in the smallest configuration {reason}")
    if not must_accept and (reason := why_prologue_is_slow(work, shape, traced_sizes(work), target)):
        raise Unsupported(f"{group.matmuls[0].name} takes its rows from memory, since {reason}")
    found: list[Schedule] = [*schedules_of(work, shape, starts_early(work, shape, target))]
    nests = [nest for each in found for nest in each.nests]
    check_segments(nests, is_flat=False)
    check_segments(work.beside)
    check_updates([*nests, *work.beside])
    check_arguments([*(each.nests[0] for each in found), *found[0].nests[1:], *work.beside], 0)
    found += (_schedule(nest, target, Choices(shape.threads), must_accept, Role.LATER) for nest in work.beside)
    if any(static_bytes(each.shared_buffers) for each in found):
        raise Unsupported("a matmul leaves no shared memory for the other work")
    return found


def _list_length(group: Group) -> int:
    """How many members the group's lists have; zero if it works on plain tensors."""
    by_length = {len(op.tensor.batch or ()): op for op in group.ops}
    if len(by_length) > 1:
        error = Unsupported("a launch over a list of tensors does nothing else")
        error.conflict = frozenset(list(by_length.values())[:2])
        raise error
    return next(iter(by_length))


def _beside(first: Schedule, nest: LoopNest) -> Choices:
    """The choices for a nest that shares the launch of `first`. A small reduction must not raise its registers."""
    is_minor = 16 * typical(nest.elements) <= typical(first.nests[0].elements) >= _LARGE_NEST
    return Choices(first.threads, unroll=2 if is_minor and nest.reductions else None)


def _schedule(nest: LoopNest, target: Target, choices: Choices, must_accept: bool, role: Role) -> Schedule:
    """The first schedule that suits `nest`. A new schedule for single nests gets its line here."""
    if nest.windows:
        return schedule_window(nest, target, choices, role)
    if nest.stores[0].op.tensor.batch:
        return schedule_foreach(nest, target, choices)
    if scans := schedule_scans(nest, target, choices):
        return scans
    nest = in_slices(nest)
    if segments := schedule_segments(nest, choices):
        return segments
    if transpose := schedule_transpose(nest, choices):
        return transpose
    if nest.columns:
        staged = schedule_transposed_rows(nest, target, choices) if role is not Role.LATER else None
        return staged or schedule_reduction(nest, target, choices, must_accept, role)
    if scatter := schedule_scatter(nest, target, choices):
        return scatter
    if columns := schedule_broadcasts(nest, target, choices):
        return columns
    if rows := as_rows(nest):
        return schedule_reduction(rows, target, choices, must_accept, role)
    return schedule_pointwise(nest, target, choices)


def _check_repeated_work(nests: Sequence[LoopNest], group: Group) -> None:
    """Refuses a group whose work is mostly repeated, since inlining computes an op again wherever it is read."""
    counts: Counter[Node] = Counter()
    members = set(group.ops)
    row_lengths: dict[Node, Size] = {}
    for nest in nests:
        row_lengths.update(nest.row_lengths)
        for node, offset, _ in nest.evaluations:
            if node in members and not nest.windows:
                if OPS[node.target].is_scan and offset.variables <= {nest.outer}:
                    continue  # One element of each row comes from the scan that serves the others.
                loops = offset.variables | {nest.outer} if node in row_lengths else offset.variables
                counts[node] += typical(product(variable.extent for variable in loops))
    repeats = {op: max(0, count - typical(OPS[op.target].domain(op).numel)) for op, count in counts.items()}
    for op, length in row_lengths.items():
        if repeats.get(op, 0) * typical(length) > SMALL_WORK:
            raise Unsupported(f"{op.name} is a reduction, and would be computed many times over")
    for op in (op for op, count in repeats.items() if count > WORTH_A_LAUNCH and OPS[op.target].cost > TRIVIAL):
        # A short reduction is written out, with a load for each of its terms.
        elements = typical(op.layout.numel)
        if repeats[op] > _MOST_REPEATS * elements and any(typical(x.layout.numel) > elements for x in op.operands[:1]):
            raise Unsupported(f"{op.name} is a reduction, and would be computed many times over")
    wasted = {op: count * OPS[op.target].cost for op, count in repeats.items()}
    if sum(wasted.values()) > _FREE_ARITHMETIC * max(SMALL_WORK, sum(typical(nest.elements) for nest in nests)):
        raise Unsupported(f"{max(wasted, key=wasted.__getitem__).name} would be computed many times over")
