"""The kernels that serve matmuls of few rows or of stored weights, and the choice between them and the library."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from fxfuser.language.kernel import LIBRARY, Choice, Variant
from fxfuser.language.target import Target
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.kernel import LoweredKernel, lower_kernel
from fxfuser.lowering.schedules.base import Choices
from fxfuser.lowering.schedules.configuration import Configuration, WarpgroupConfiguration
from fxfuser.lowering.schedules.matmul import candidates
from fxfuser.lowering.schedules.matmul.problem import Plain, read_factors
from fxfuser.lowering.schedules.matmul.work import read_work
from fxfuser.lowering.variants import Variants
from fxfuser.partition.graph import Group, Kind, Node, in_program_order
from fxfuser.partition.splitting import sources_of
from fxfuser.runtime.guards import GuardBuilder, Values


class LibraryRoute(NamedTuple):
    """A group as kernels around calls of cuBLAS."""

    before: list[Group]
    calls: tuple[Node, ...]
    after: list[Group]


def _storing(op: Node, among: Collection[Node]) -> Group:
    return Group(tuple(in_program_order(sources_of([op], among))), ((op, (op.footprint,)),))


def library_route(group: Group) -> LibraryRoute:
    """Takes a group apart. Quantized matmuls that were fused with more than an epilogue get kernels of their own."""
    if group.dense_matmuls:
        return LibraryRoute([], group.dense_matmuls, [group.epilogue])
    work, x = read_work(group), read_factors(group.matmuls[0]).rows.base
    before, calls = [_storing(x, group.ops)] if work.prologue else [], []
    for matmul in group.matmuls:
        if not work.is_plain and not isinstance(work.problem.weights, Plain):
            before.append(_storing(matmul, [matmul]))
            continue
        if makers := [node for node in matmul.inlined if node.kind is Kind.COMPUTE]:
            weight = read_factors(matmul).weight
            before.append(replace(_storing(weight.base, makers), stores=((weight.base, (weight.footprint,)),)))
        calls.append(matmul)
    rest = {*group.ops} - {x, *group.matmuls}
    stores = tuple(store for store in group.stores if store[0] in rest)
    after = replace(group, ops=tuple(in_program_order(sources_of(dict(stores), rest))), stores=stores)
    return LibraryRoute(before, tuple(calls), [after] if stores else [])


class MatmulVariants(Variants):
    """The variants of a kernel with matmuls. A symbolic number of rows gets one for each block tile that calls need."""

    def __init__(self, group: Group, target: Target, specializes: bool = True) -> None:
        self._work = work = read_work(group)
        sizes = candidates.traced_sizes(work)
        general = candidates.by_rule(work, sizes, target)
        # A saved program may hold it with no library route, so the general variant must take misaligned tensors.
        if isinstance(general, WarpgroupConfiguration):
            general = candidates.without_warpgroups(work, sizes, target)
        super().__init__(group, target, specializes, Choices(matmul=general))
        self._takes_many_rows = work.is_plain and not isinstance(work.problem.weights, Plain)

    def choose(self, call: GuardBuilder) -> Choice:
        if not self._has_few_enough_rows(call):
            return LIBRARY
        shape = self._by_rule(call)
        is_slow = candidates.why_prologue_is_slow(self._work, shape, self._matmul_sizes(call), self.target)
        return LIBRARY if is_slow or self._is_refused(call, shape) else self._variant(call, shape)

    def candidates(self, call: GuardBuilder) -> list[Choice]:
        usable = (shape for shape, refusal in self._configurations(call).items() if refusal is None)
        return [*(self._variant(call, shape) for shape in usable), LIBRARY]

    def refusals(self, values: Values) -> dict[str, str | None]:
        """Maps the label of each candidate to why the target cannot run it, or to None."""
        configurations = self._configurations(GuardBuilder(values))
        return {**{str(shape): refusal for shape, refusal in configurations.items()}, LIBRARY.label: None}

    def library_work(self, values: Values) -> tuple[list[LoweredKernel], list[Node]]:
        """The kernels that the library route runs at these sizes, and the matmuls that it leaves to cuBLAS."""
        route = library_route(self.group)
        kernels, calls = list[LoweredKernel | None](), [*route.calls]
        for group in (*route.before, *route.after):
            part = (MatmulVariants if group.matmuls else Variants)(group, self.target, self._specializes)
            if isinstance(part, MatmulVariants) and part.choose(GuardBuilder(values)) is LIBRARY:
                inner = part.library_work(values)
                kernels, calls = [*kernels, *inner[0]], calls + inner[1]
            else:
                kernels.append(part.lowered(values))
        return [*filter(None, kernels)], calls

    def lowered(self, values: Values | None) -> LoweredKernel | None:
        values = self.hints if values is None else values
        if not self._serves(values):
            return None
        call = GuardBuilder(values)
        if not self._may_take(call) or self._is_refused(call, shape := self._by_rule(call)):
            return replace(self.general, values=values)
        lowered = lower_kernel(self.group, self.target, self._aligned_class(call), Choices(matmul=shape))
        return replace(lowered, variant=replace(lowered.variant, label=str(shape)), values=values)

    def _may_take(self, call: GuardBuilder) -> bool:
        most = candidates.MOST_ROWS if self._takes_many_rows else self._work.most_rows
        return call.is_below(self._work.sizes[0], most + 1)

    def _has_few_enough_rows(self, call: GuardBuilder) -> bool:
        """Whether our kernel is faster than the library route. With `wgmma` it is for more rows."""
        return self._may_take(call) and (
            call.is_below(self._work.sizes[0], candidates.MOST_ROWS_BY_RULE + 1)
            or (
                candidates.has_warpgroups(self._work, self.target, self._aligned_class(call))
                and candidates.repays_warpgroups(self._matmul_sizes(call))
            )
        )

    def _matmul_sizes(self, call: GuardBuilder) -> tuple[int, int, int]:
        m, n, k = map(call.exactly, self._work.sizes)
        return m, n, k

    def _aligned_class(self, call: GuardBuilder) -> SizeClass:
        return self._call_class(call).without_ceilings()

    def _by_rule(self, call: GuardBuilder) -> Configuration:
        return candidates.by_rule(self._work, self._matmul_sizes(call), self.target, self._aligned_class(call))

    def _is_refused(self, call: GuardBuilder, shape: Configuration) -> bool:
        return candidates.refusal(self._work, shape, self.target, self._aligned_class(call)) is not None

    def _configurations(self, call: GuardBuilder) -> dict[Configuration, str | None]:
        if not self._may_take(call):
            return {}
        return candidates.candidates(self._work, self._matmul_sizes(call), self.target, self._aligned_class(call))

    def _variant(self, call: GuardBuilder, shape: Configuration) -> Variant:
        variant = self._alternative(self._aligned_class(call), Choices(matmul=shape))
        return replace(variant, label=str(shape))
