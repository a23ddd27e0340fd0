"""The few kernels that serve a group with symbolic sizes, and the choice among them at a call.

| variant | right for | made when |
| --- | --- | --- |
| specialized | sizes up to the next powers of two, aligned as the first large call's were | a large call first comes |
| aligned | any length that is so aligned | a large call misses the specialized one |
| general | everything | a call is small, or misses both |

A call that needs more blocks than a launch can have gets a general variant whose blocks work in rounds.
"""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx.node import map_aggregate

from fxfuser.core.sizes import Symbol, Symbolic, free_symbols, monomial, symbols, typical
from fxfuser.language.kernel import Choice, Kernel, Variant
from fxfuser.language.target import Target
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.ir.size_class import GENERAL, SizeClass
from fxfuser.lowering.kernel import INDEX_LIMIT, LoweredKernel, lower_kernel
from fxfuser.lowering.schedules import limits
from fxfuser.lowering.schedules.base import SMALL_WORK, Choices
from fxfuser.partition.graph import Group
from fxfuser.runtime.guards import Guard, GuardBuilder, Range, Values, evaluator, holds
from fxfuser.runtime.program import Specialization

# The multiples that are worth a variant, the best first.
_MULTIPLES = (16, 8, 4)


@dataclass
class _SpecializationCache:
    """What has been lowered for one computation on one target. Layers that do the same work share it."""

    chosen: dict[SizeClass, tuple[SizeClass, Variant]] = field(default_factory=dict)
    """For the narrowest class of a call, the class and variant that serve it."""
    kept: dict[tuple[str, bool], Kernel] = field(default_factory=dict)
    """The one specialized and the one aligned kernel, for each width of indices."""
    alternatives: dict[tuple[SizeClass, Choices], Variant] = field(default_factory=dict)
    """The variants with other launch shapes than the rules give."""


_caches: dict[Any, _SpecializationCache] = {}
_choosing = threading.Lock()


def sizes_of(group: Group) -> list[Symbolic]:
    """Returns every symbolic number in the group's layouts and arguments."""
    found: list[Any] = []
    for op in group.with_inlined:
        for node in (
            op,
            *(view for tensor in (*op.inputs, *op.numbers) for view in (*tensor.view_chain(), tensor.base)),
        ):
            found += node.layout.numbers if node.type else ()
            if node is op or node.base is not node:
                map_aggregate((node.args, node.kwargs), found.append)
    return list(dict.fromkeys(item for item in found if isinstance(item, Symbolic)))


def _precondition(group: Group, sizes: Sequence[Symbolic]) -> Guard:
    """Returns what the index algebra takes for granted: no tensor is empty, and strides keep their traced order."""
    if not sizes:
        return ()
    layouts = [tensor.layout for op in group.with_inlined for tensor in (op, *op.inputs) if tensor.type]
    layouts += [region for _, regions in group.stores for region in regions]
    extents = (size for layout in layouts for size in layout.sizes if isinstance(size, Symbolic))
    strides = (size for layout in layouts for size in layout.strides if isinstance(size, Symbolic))
    conditions = [
        *(Range(monomial(1, symbol), low=symbol.lowest) for symbol in free_symbols(*sizes)),
        *(Range(extent, low=1) for extent in extents),
        *(Range(stride, low=1) if typical(stride) > 0 else Range(stride, high=0) for stride in strides),
        *(Range(gap, low=0) for op in group.ops if not op.layout.is_nested for gap in op.layout.gaps),
    ]
    return tuple(dict.fromkeys(conditions))


def _narrowest_class(sizes: Sequence[Symbolic], call: GuardBuilder, base: SizeClass) -> SizeClass:
    """Returns the narrowest class that holds the call's sizes. Its ceilings are powers of two."""
    shifts = {symbol: {0} for symbol in symbols(*sizes)}
    for size in sizes:
        symbol = symbols(size)[0]
        if isinstance(shift := size - monomial(1, symbol), int):
            shifts[symbol].add(shift)
    ceilings: list[tuple[Symbol, int]] = []
    multiples: list[tuple[Symbol, int, int]] = []
    for symbol, known_shifts in shifts.items():
        value = monomial(1, symbol)
        if not call.is_below(value, 0):
            ceilings.append((symbol, call.power_of_two_above(value)))
        for multiple, shift in ((m, shift) for m in _MULTIPLES for shift in sorted(known_shifts)):
            if not call.is_below(value + shift, 1) and call.is_multiple(value + shift, multiple):
                multiples.append((symbol, shift, multiple))
                break
    return replace(base, ceilings=tuple(ceilings), multiples=tuple(multiples))


def class_at_hints(group: Group) -> SizeClass:
    """Returns the class of the specialized variant that a call with the traced sizes gets."""
    sizes = sizes_of(group)
    return _narrowest_class(sizes, GuardBuilder({symbol: symbol.hint for symbol in free_symbols(*sizes)}), GENERAL)


def _launch_shapes(kernel: Kernel) -> list[Choices]:
    """Returns the launch shapes that autotuning tries beside that of `kernel`."""
    shapes = [Choices(threads, unroll) for threads in (128, 256, 512) for unroll in (1, 2, 4, 8)]
    clusters = [kernel.cluster // 2, kernel.cluster * 2] if kernel.cluster > 1 else []
    return [*shapes, Choices(width=4), *(Choices(t, cluster=c) for c in clusters for t in (256, 512))]


class Variants:
    """Lowers the variants of one group as calls need them. Unless it `specializes`, all get the general one.

    `choose` and `candidates` learn a call's sizes through a `GuardBuilder`, which so ends up with their guard.
    """

    def __init__(self, group: Group, target: Target, specializes: bool = True, choices: Choices | None = None) -> None:
        self.group, self.target, self._specializes = group, target, specializes
        self._sizes = sizes_of(group)
        self.general = lower_kernel(group, target, GENERAL, choices)
        self.precondition = _precondition(group, self._sizes)
        self.hints = {symbol: symbol.hint for symbol in free_symbols(*self._sizes)}

    @property
    def general_specialization(self) -> Specialization:
        """The general variant, guarded by the limits of its indices and of its grid."""
        variant, bounds = self.general.variant, self.general.index_bounds
        is_wide = any(isinstance(bound, int) and bound >= INDEX_LIMIT for bound in bounds)
        conditions = [] if is_wide else [Range(bound, high=INDEX_LIMIT - 1) for bound in bounds]
        conditions.append(Range(variant.blocks, high=limits.MOST_BLOCKS))
        return Specialization(tuple(each for each in conditions if isinstance(each.size, Symbolic)), variant)

    def specialize(self, values: Values, with_candidates: bool) -> Specialization:
        """Returns what to run at these sizes, which must meet the precondition, and a guard for that choice."""
        call = GuardBuilder(values)
        choice = self.choose(call)
        candidates = dict.fromkeys([choice, *self.candidates(call)]) if with_candidates else ()
        return Specialization(call.guard, choice, tuple(candidates))

    def choose(self, call: GuardBuilder) -> Choice:
        return self._choice(call)[1]

    def candidates(self, call: GuardBuilder) -> list[Choice]:
        """Returns what `choose` gives, and then other launch shapes for the same work. Small work has no others."""
        size_class, variant = self._choice(call)
        found = {variant.kernel: variant}
        if not self._is_small(call):
            for choices in _launch_shapes(variant.kernel):
                with contextlib.suppress(Unsupported):
                    other = self._alternative(size_class, choices)
                    if _fits_grid(other, call):
                        found.setdefault(other.kernel, other)
        return list(found.values())

    def lowered(self, values: Values | None) -> LoweredKernel | None:
        """Returns the kernel of a call, to report on; None if the precondition fails. No `values` means the hints."""
        if not self._sizes:
            return self.general
        if values is None:
            return replace(self.general, values=self.hints)
        if not self._serves(values):
            return None
        size_class, _ = self._choice(GuardBuilder(values))
        return replace(lower_kernel(self.group, self.target, size_class), values=values)

    def _serves(self, values: Values) -> bool:
        return holds(self.precondition, evaluator(values))

    @property
    def _cache(self) -> _SpecializationCache:
        return _caches.setdefault((self.target, self.general.variant, frozenset(self._sizes)), _SpecializationCache())

    def _alternative(self, size_class: SizeClass, choices: Choices) -> Variant:
        alternatives = self._cache.alternatives
        if (size_class, choices) not in alternatives:
            alternatives[size_class, choices] = lower_kernel(self.group, self.target, size_class, choices).variant
        return alternatives[size_class, choices]

    def _is_small(self, call: GuardBuilder) -> bool:
        return all(call.is_below(nest.elements, SMALL_WORK) for nest in self.general.nests)

    def _general_class(self, call: GuardBuilder) -> SizeClass:
        return replace(GENERAL, is_wide=not all(call.is_below(n, INDEX_LIMIT) for n in self.general.index_bounds))

    def _call_class(self, call: GuardBuilder) -> SizeClass:
        return _narrowest_class(self._sizes if self._specializes else (), call, self._general_class(call))

    def _choice(self, call: GuardBuilder) -> tuple[SizeClass, Variant]:
        if not self._sizes:
            return GENERAL, self.general.variant
        size_class, variant = self._fastest(call)
        if _fits_grid(variant, call):
            return size_class, variant
        unlimited = replace(GENERAL, is_wide=True, exceeds_grid=True)
        return unlimited, lower_kernel(self.group, self.target, unlimited).variant

    def _fastest(self, call: GuardBuilder) -> tuple[SizeClass, Variant]:
        general = self._general_class(call)
        if not general.is_wide and self._is_small(call):
            return general, self.general.variant
        narrowest = self._call_class(call)
        with _choosing:
            chosen = self._cache.chosen
            if narrowest not in chosen:
                chosen[narrowest] = self._first_affordable(narrowest, general)
            return chosen[narrowest]

    def _first_affordable(self, narrowest: SizeClass, general: SizeClass) -> tuple[SizeClass, Variant]:
        """Tries the specialized and then the aligned variant. A new kernel is kept only if it is the first such."""
        kept = self._cache.kept
        last = lower_kernel(self.group, self.target, general).variant if general.is_wide else self.general.variant
        for kind, size_class in (("specialized", narrowest), ("aligned", narrowest.without_ceilings())):
            try:
                variant = lower_kernel(self.group, self.target, size_class).variant
            except Unsupported:
                continue
            is_known = variant.kernel in (last.kernel, *kept.values())
            if is_known or kept.setdefault((kind, general.is_wide), variant.kernel) is variant.kernel:
                return size_class, variant
        return general, last


def _fits_grid(variant: Variant, call: GuardBuilder) -> bool:
    return call.is_below(variant.blocks, limits.MOST_BLOCKS + 1)
