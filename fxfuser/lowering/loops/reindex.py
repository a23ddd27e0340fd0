"""Rewrites a nest over other loop variables, for schedules that visit its elements in an order of their own."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from fxfuser.lowering import ir
from fxfuser.lowering.ir import Store, Value
from fxfuser.lowering.ir.index import Atom, Digit, Index, Lookup, Var, digit, total
from fxfuser.lowering.loops.nests import LoopNest

AnyValue = TypeVar("AnyValue", bound=Value)


class Reindexer:
    """Puts the indices of `loops` in place of its variables, all at once. No reduction may run along one of them."""

    def __init__(self, loops: Mapping[Var, Index]) -> None:
        self._loops = loops
        self._values: dict[Value, Value] = {}

    def value(self, root: AnyValue) -> AnyValue:
        for value in ir.postorder([root], self._values):
            self._values[value] = self.rebuilt(type(value)(*map(self._field, value.fields)))
        return self._values[root]  # type: ignore[return-value]

    def rebuilt(self, value: Value) -> Value:
        """What takes the place of a value whose operands have been rewritten. A subclass can rewrite it further."""
        return value

    def _field(self, field: Any) -> Any:
        if isinstance(field, Value):
            return self._values[field]
        if isinstance(field, Index):
            return self.index(field)
        return tuple(map(self._field, field)) if type(field) is tuple else field

    def index(self, index: Index) -> Index:
        return total((self._atom(atom), scale) for atom, scale in index.terms) + index.constant

    def _atom(self, atom: Atom) -> Index:
        if isinstance(atom, Digit):
            return digit(self.index(atom.of), atom.unit, atom.base)
        if isinstance(atom, Lookup):
            return Index.of(Lookup(self.value(atom.value), *atom.key[1:]))
        return self._loops.get(atom, Index.of(atom))  # type: ignore[call-overload]

    def stores(self, stores: Iterable[Store]) -> tuple[Store, ...]:
        def moved(store: Store) -> Store:
            variables = frozenset().union(*(self._atom(variable).variables for variable in store.variables))
            return replace(store, value=self.value(store.value), index=self.index(store.index), variables=variables)

        return tuple(map(moved, stores))

    def evaluations(self, nest: LoopNest) -> dict[Any, Value]:
        """The evaluations of `nest` whose values have been rewritten so far."""
        found = ((node, at, value) for node, at, value in nest.evaluations if value in self._values)
        return {(node, self.index(at), self._values[value]): self._values[value] for node, at, value in found}


def reindexed(nest: LoopNest, loops: Mapping[Var, Index], outer: Var) -> LoopNest:
    reindexer = Reindexer(loops)
    stores, extra = reindexer.stores(nest.stores), tuple(map(reindexer.value, nest.extra))
    return replace(nest, outer=outer, stores=stores, extra=extra, evaluated=reindexer.evaluations(nest))
