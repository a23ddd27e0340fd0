"""The kernels that serve a matmul with a dequantize prologue, and the choice among them and the library at a call."""

from dataclasses import replace

from fxfuser.language.kernel import LIBRARY, Choice, Variant
from fxfuser.language.target import Target
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.kernel import LoweredKernel, lower_kernel
from fxfuser.lowering.schedules.base import Choices
from fxfuser.lowering.schedules.configuration import Configuration, WarpgroupConfiguration
from fxfuser.lowering.schedules.matmul import candidates, warpgroup_candidates
from fxfuser.lowering.schedules.matmul.problem import read_problem, weight_of
from fxfuser.lowering.variants import Variants
from fxfuser.partition.graph import Group, Kind, Node
from fxfuser.runtime.guards import GuardBuilder, Values


def library_groups(group: Group) -> list[Group]:
    """Returns the kernels of the library route: one before the matmul, and one after unless nothing follows it."""
    matmul = group.matmul
    assert matmul is not None
    weight = weight_of(matmul).base
    before = Group(
        tuple(node for node in matmul.inlined if node.kind is Kind.COMPUTE), ((weight, (weight.footprint,)),)
    )
    stores = tuple(store for store in group.stores if store[0] is not matmul)
    after = replace(group, ops=tuple(op for op in group.ops if op is not matmul), stores=stores)
    return [before, after] if after.stores else [before]


class MatmulVariants(Variants):
    """The variants of a matmul. A symbolic number of rows gets one for each block tile that its calls need."""

    def __init__(self, group: Group, matmul: Node, target: Target, specializes: bool = True) -> None:
        self.matmul, self._problem = matmul, read_problem(matmul)
        sizes = candidates.traced_sizes(self._problem)
        general = candidates.by_rule(self._problem, sizes, target)
        # A saved program may hold it with no library route, so the general variant must take misaligned tensors.
        if isinstance(general, WarpgroupConfiguration):
            general = candidates.without_warpgroups(self._problem, sizes, target)
        super().__init__(group, target, specializes, Choices(matmul=general))

    def choose(self, call: GuardBuilder) -> Choice:
        if not self._has_few_enough_rows(call):
            return LIBRARY
        shape = self._by_rule(call)
        return LIBRARY if self._is_refused(call, shape) else self._variant(call, shape)

    def candidates(self, call: GuardBuilder) -> list[Choice]:
        usable = (shape for shape, refusal in self._configurations(call).items() if refusal is None)
        return [*(self._variant(call, shape) for shape in usable), LIBRARY]

    def refusals(self, values: Values) -> dict[str, str | None]:
        """Maps the label of each candidate to why the target cannot run it, or to None."""
        configurations = self._configurations(GuardBuilder(values))
        return {**{str(shape): refusal for shape, refusal in configurations.items()}, LIBRARY.label: None}

    def library_kernels(self, values: Values) -> list[LoweredKernel]:
        parts = (Variants(group, self.target, self._specializes) for group in library_groups(self.group))
        return [lowered for part in parts if (lowered := part.lowered(values))]

    def lowered(self, values: Values | None) -> LoweredKernel | None:
        values = self.hints if values is None else values
        if not self._serves(values):
            return None
        call = GuardBuilder(values)
        shape = self._by_rule(call)
        if self._is_refused(call, shape):
            return replace(self.general, values=values)
        lowered = lower_kernel(self.group, self.target, self._aligned_class(call), Choices(matmul=shape))
        return replace(lowered, variant=replace(lowered.variant, label=str(shape)), values=values)

    def _has_few_enough_rows(self, call: GuardBuilder) -> bool:
        """Whether our kernel is faster than the library route. With `wgmma` it is for more rows."""
        rows = self._problem.m.extent
        return call.is_below(rows, candidates.MOST_ROWS_BY_RULE + 1) or (
            call.is_below(rows, candidates.MOST_ROWS + 1)
            and warpgroup_candidates.is_available(self._problem, self.target, self._aligned_class(call))
            and candidates.repays_warpgroups(self._matmul_sizes(call))
        )

    def _matmul_sizes(self, call: GuardBuilder) -> tuple[int, int, int]:
        m, n, k = (call.exactly(loop.extent) for loop in (self._problem.m, self._problem.n, self._problem.k))
        return m, n, k

    def _aligned_class(self, call: GuardBuilder) -> SizeClass:
        return self._call_class(call).without_ceilings()

    def _by_rule(self, call: GuardBuilder) -> Configuration:
        return candidates.by_rule(self._problem, self._matmul_sizes(call), self.target, self._aligned_class(call))

    def _is_refused(self, call: GuardBuilder, shape: Configuration) -> bool:
        return candidates.refusal(self._problem, shape, self.target, self._aligned_class(call)) is not None

    def _configurations(self, call: GuardBuilder) -> dict[Configuration, str | None]:
        if not call.is_below(self._problem.m.extent, candidates.MOST_ROWS + 1):
            return {}
        return candidates.candidates(self._problem, self._matmul_sizes(call), self.target, self._aligned_class(call))

    def _variant(self, call: GuardBuilder, shape: Configuration) -> Variant:
        variant = self._alternative(self._aligned_class(call), Choices(matmul=shape))
        return replace(variant, label=str(shape))
