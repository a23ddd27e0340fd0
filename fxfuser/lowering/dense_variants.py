"""The kernels that serve dense matmuls with an epilogue, and the choice among them and cuBLAS at a call."""

import functools
from dataclasses import replace

from fxfuser.core.sizes import evaluate, monomial
from fxfuser.language.kernel import LIBRARY, Choice, Variant
from fxfuser.language.target import Target
from fxfuser.lowering.ir.size_class import GENERAL
from fxfuser.lowering.kernel import LoweredKernel, lower_kernel
from fxfuser.lowering.schedules.base import Choices
from fxfuser.lowering.schedules.dense.candidates import CANDIDATES, layouts
from fxfuser.lowering.schedules.dense.epilogue import read_epilogue
from fxfuser.lowering.schedules.dense.layout import TileLayout
from fxfuser.lowering.schedules.dense_configuration import DenseConfiguration
from fxfuser.lowering.timing.dense import estimate_dense, fastest_layout, library_microseconds
from fxfuser.lowering.variants import Variants
from fxfuser.partition.graph import Group, Node
from fxfuser.runtime.guards import GuardBuilder, Values


class DenseVariants(Variants):
    """One kernel serves all sizes. A call that is too small for it takes the library route."""

    def __init__(self, group: Group, target: Target, specializes: bool = True) -> None:
        self._layout = fastest_layout(read_epilogue(group, GENERAL), target)
        super().__init__(group, target, specializes, Choices(dense=self._layout.shape))

    @functools.cached_property
    def _epilogue_alone(self) -> Variants:
        return Variants(self.group.epilogue, self.target, self._specializes)

    def choose(self, call: GuardBuilder) -> Choice:
        return LIBRARY if self._is_too_small(call) else self._variant(call, self._layout.shape)

    def candidates(self, call: GuardBuilder) -> list[Choice]:
        usable = layouts(self._layout.epilogue, self.target)
        return [*(self._variant(call, layout.shape) for layout in usable), LIBRARY]

    def refusals(self, values: Values) -> dict[str, str | None]:
        """Maps the label of each candidate to why it cannot run, or to None."""
        found = {str(shape): TileLayout(self._layout.epilogue, shape, self.target).refusal for shape in CANDIDATES}
        return {**found, LIBRARY.label: None}

    def library_work(self, values: Values) -> tuple[list[LoweredKernel], list[Node]]:
        """The kernel that the library route runs at these sizes, and the matmuls that it leaves to cuBLAS."""
        return [*filter(None, [self._epilogue_alone.lowered(values)])], [*self.group.dense_matmuls]

    def lowered(self, values: Values | None) -> LoweredKernel | None:
        values = self.hints if values is None else values
        if not self._serves(values):
            return None
        sizes, shape = self._general_class(GuardBuilder(values)), self._layout.shape
        lowered = (
            self.general if sizes == GENERAL else lower_kernel(self.group, self.target, sizes, Choices(dense=shape))
        )
        return replace(lowered, variant=replace(lowered.variant, label=str(shape)), values=values)

    def _is_too_small(self, call: GuardBuilder) -> bool:
        """Whether cuBLAS and a second kernel are expected to be faster. The plan has ruled that out at the hints."""
        values = {symbol: call.power_of_two_above(monomial(1, symbol)) for symbol in self.hints}
        if all(values[symbol] >= hint for symbol, hint in self.hints.items()):
            return False
        if not self._serves(values):  # A difference of two sizes can vanish when they are rounded.
            return False
        known = functools.partial(evaluate, values=values)
        apart = sum(library_microseconds(matmul, self.target, known) for matmul in self.group.dense_matmuls)
        apart += replace(self._epilogue_alone.general, values=values).estimate.microseconds
        return apart < estimate_dense(self._layout, known).microseconds

    def _variant(self, call: GuardBuilder, shape: DenseConfiguration) -> Variant:
        sizes = self._general_class(call)
        is_general = (sizes, shape) == (GENERAL, self._layout.shape)
        variant = self.general.variant if is_general else self._alternative(sizes, Choices(dense=shape))
        return replace(variant, label=str(shape))
