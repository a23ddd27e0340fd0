"""Sorts the ops of a kernel with matmuls into a prologue, sections, and other work beside them."""

import functools
from dataclasses import dataclass, replace

from fxfuser.core.sizes import Size, typical
from fxfuser.language.primitives import FRAGMENT_WIDTH
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.ir.size_class import GENERAL, SizeClass
from fxfuser.lowering.loops.inline import Inliner
from fxfuser.lowering.loops.nests import LoopNest, build_nests
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.ops.element import column
from fxfuser.lowering.schedules.base import SMALL_WORK, next_power_of_two
from fxfuser.lowering.schedules.matmul.problem import Problem, read_factors
from fxfuser.lowering.schedules.matmul.sections import Section, piece_of, products_of, sections_of
from fxfuser.partition.graph import Group, Node
from fxfuser.partition.splitting import sources_of

FEW_ROWS = 16
"""Up to here a matmul waits for memory, and has time to spare for a prologue."""
# The elements of `x` that a block can compute while its first weights are on their way, and their cost in all.
_MOST_IN_A_PROLOGUE, _MOST_PROLOGUE_COST = 1 << 15, 1 << 20
_COST_OF_A_GATHER = 64
# Other work gets blocks that are made for a matmul, of which few fit on the GPU.
_MOST_BESIDE = 4 * SMALL_WORK


@dataclass(frozen=True)
class Work:
    """All that one kernel with matmuls does. They have the same `x`."""

    sections: tuple[Section, ...]
    prologue: LoopNest | None
    """Computes `x` as its one root, unless that is in memory."""
    beside: tuple[LoopNest, ...]
    """The stores that need no product."""
    is_plain: bool
    """Whether it is one matmul, and ops that follow it element by element. Only that is for more than a few rows."""

    @property
    def problem(self) -> Problem:
        """The first, which stands for all: they share `m`, `k` and their kind of weight."""
        return self.sections[0].problems[0]

    @property
    def sizes(self) -> tuple[Size, Size, Size]:
        """The rows of `x`, those of all the weights, and the columns of both."""
        rows = sum(problem.n.extent for section in self.sections for problem in section.problems)
        return self.problem.m.extent, rows, self.problem.k.extent

    @property
    def most_rows(self) -> int:
        """The most rows of `x` for which it should be one kernel, unless it is plain. That is a power of two."""
        return (
            min(FEW_ROWS, _MOST_IN_A_PROLOGUE // next_power_of_two(typical(self.sizes[2])))
            if self.prologue
            else FEW_ROWS
        )


def _refuse(reason: str, *conflict: Node) -> Unsupported:
    refusal = Unsupported(reason)
    refusal.conflict = frozenset(conflict)
    return refusal


def _check_siblings(group: Group) -> None:
    first, members = group.matmuls[0], set(group.ops)
    x = read_factors(first).rows
    for matmul in group.matmuls:
        if read_factors(matmul).rows != x or matmul.tensor.dtype != first.tensor.dtype:
            raise _refuse(f"{first.name} and {matmul.name} do not multiply the same rows", first, matmul)
        if matmul is not first and typical(x.starts.numel) > FEW_ROWS:
            raise _refuse(f"only matmuls of up to {FEW_ROWS} rows share a kernel", first, matmul)
        weight_needs = {tensor.base for node in matmul.inlined for tensor in node.inputs} - {*matmul.inlined}
        for op in members & (weight_needs | ({x.base} if typical(x.starts.numel) > FEW_ROWS else set())):
            raise _refuse(f"every block of {matmul.name} reads {op.name}, so that must be in memory", matmul, op)


def _prologue(group: Group, problem: Problem, sizes: SizeClass) -> LoopNest | None:
    matmul = group.matmuls[0]
    factors, m, length = read_factors(matmul), problem.m, problem.k.extent
    if (base := factors.rows.base) not in group.ops:
        return None
    too_much = f"{base.name} is too much work for every block of {matmul.name} to repeat"
    if not isinstance(length, int) or base.tensor.dtype != factors.x.tensor.dtype:
        raise _refuse(f"every block of {matmul.name} reads {base.name}, so that must be in memory", matmul, base)
    if (elements := next_power_of_two(typical(m.extent)) * next_power_of_two(length)) > _MOST_IN_A_PROLOGUE:
        raise _refuse(too_much, matmul, base)
    inliner = Inliner(frozenset(group.ops))
    x = inliner.evaluate(base, factors.rows.offset(m, column(length)))
    nest = LoopNest(m, (), inliner.values, inliner.row_lengths, sizes, (x,))
    is_along_rows = all(isinstance(each, ir.Reduce) and each.column == column(length) for each in nest.reductions)
    if nest.windows or not is_along_rows or products_of(nest):
        raise Unsupported(f"a prologue of {matmul.name} can only reduce along the rows that it multiplies")
    costs = (
        OPS[op.target].cost for op, at, _ in nest.evaluations if op in group.ops and column(length) in at.variables
    )
    vector = Vector(nest, column(length), FRAGMENT_WIDTH)
    gathers = sum(vector.stride(load.index) not in (0, 1) for load in nest.loads)
    if elements * (sum(costs) + gathers * _COST_OF_A_GATHER) > _MOST_PROLOGUE_COST:
        raise Unsupported(too_much)
    return nest


@functools.lru_cache(maxsize=64)
def read_work(group: Group, sizes: SizeClass = GENERAL) -> Work:
    """Raises `Unsupported` with the reason unless one kernel can do all of `group`."""
    _check_siblings(group)
    first, members = group.matmuls[0], set(group.ops)
    following = {op for op in group.ops if any(source.is_matmul for source in sources_of([op], members))}
    pieces = [
        piece_of(group, op, region, sizes)
        for op, regions in group.stores
        if op in following
        for region in ([OPS[op.target].domain(op)] if OPS[op.target].scatters else regions)
    ]
    for flat in (piece.flat for piece in pieces if piece.flat.row_lengths or piece.flat.windows):
        reason = f"the kernel of {first.name} takes only ops that follow its result element by element"
        reduction = next((op for op in flat.row_lengths if op in following), None)
        sources = sources_of([reduction], members) if reduction else set()
        raise _refuse(reason, *(op for op in sources if op is reduction or op.is_matmul))
    sections, unrelated = sections_of(group, pieces)
    if not sections:
        raise Unsupported(f"nothing that the kernel stores needs {first.name}")
    others = replace(group, stores=tuple(store for store in group.stores if store[0] not in following))
    beside = (*build_nests(others, sizes), *(piece.flat for piece in unrelated))
    prologue = _prologue(group, sections[0].problems[0], sizes)
    is_plain = len(group.matmuls) == 1 and not (beside or prologue or sections[0].epilogue.scatters)
    work = Work(tuple(sections), prologue, beside, is_plain and all(piece.is_in_order for piece in pieces))
    if not work.is_plain and typical(work.problem.m.extent) > FEW_ROWS:
        raise Unsupported(f"the kernel of {first.name} takes only ops that follow its result element by element")
    if sum(typical(nest.elements) for nest in beside) > _MOST_BESIDE:
        raise Unsupported(f"the blocks of {first.name} are too large for so much other work")
    return work
