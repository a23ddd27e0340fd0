"""The running state of a reduction, and how two states merge.

Two pairs of reductions would need a pass each, since the second uses the first's result: a softmax's maximum and
sum, and a mean and the variance around it. Online softmax and Welford's method take one pass for both. They keep the
second relative to the first's value so far, and correct it whenever that changes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fxfuser.language.primitives import ASSOCIATIVE
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, call, prim
from fxfuser.lowering.codegen.render import typed_literal
from fxfuser.lowering.ir.index import Index, Var
from fxfuser.lowering.ops.element import identity

State = Sequence[Expr]
"""One expression for each field of a reducer."""
Reduce = Callable[[str, Expr], Expr]
"""Takes a kind of reduction and a fragment, and reduces that along some axis: its elements, say, or a warp."""


class Field(NamedTuple):
    """One running value of a reducer. `kind` is "sum", "prod", "max" or "min"."""

    name: str
    kind: str


def reduce_nothing(kind: str, fragment: Expr) -> Expr:
    return fragment


def combined(kind: str, a: Expr | None, b: Expr) -> Expr:
    if a is None:
        return b
    if kind in ("sum", "prod"):
        return a + b if kind == "sum" else a * b
    return call(ASSOCIATIVE[kind], a, b)


class Reducer:
    """Computes one plain reduction. Its methods give the next state, and may add statements that it needs."""

    def __init__(self, *reductions: ir.Reduce) -> None:
        self.reductions, first = reductions, reductions[0]
        self.body, self.column, self.dtype = first.body, first.column, first.dtype

    @property
    def fields(self) -> Sequence[Field]:
        return [Field(self.reductions[0].kind, self.reductions[0].kind)]

    def initial(self) -> State:
        return [typed_literal(identity(field.kind, self.dtype)) for field in self.fields]

    def add(
        self, b: KernelBuilder, earlier: State | None, terms: Expr, reduce: Reduce, count: Callable[[], Expr]
    ) -> State:
        """Takes in a fragment of `body`. `count` gives the number of its live elements."""
        return self.merge(b, earlier, [terms], reduce)

    def merge(self, b: KernelBuilder, earlier: State | None, states: State, reduce: Reduce) -> State:
        """Takes in a fragment of other states."""
        kind = self.fields[0].kind
        return [combined(kind, earlier[0] if earlier else None, reduce(kind, states[0]))]

    def results(self, state: State) -> State:
        """The final value of each of `reductions`."""
        return state[: len(self.reductions)]


class OnlineSoftmax(Reducer):
    """Computes a maximum, and the sum of `exp(x - maximum)`, in one pass."""

    fields = (Field("max", "max"), Field("exp_sum", "sum"))

    def _exp(self, power: Expr) -> Expr:
        return call(self.reductions[1].body.primitive, power)  # type: ignore[attr-defined]

    def _join(self, b: KernelBuilder, earlier: State | None, peaks: Expr, sums: Expr | int, reduce: Reduce) -> State:
        peak = b.assign("peak", combined("max", earlier[0] if earlier else None, reduce("max", peaks)))
        shift = b.assign("shift", prim.where(peak.eq(-math.inf), 0.0, peak))
        terms = b.assign("weights", sums * self._exp(peaks - shift))
        rescaled = earlier[1] * self._exp(earlier[0] - shift) if earlier else None
        return [peak, b.assign("total", combined("sum", rescaled, reduce("sum", terms)))]

    def add(
        self, b: KernelBuilder, earlier: State | None, terms: Expr, reduce: Reduce, count: Callable[[], Expr]
    ) -> State:
        return self._join(b, earlier, terms, 1, reduce)

    def merge(self, b: KernelBuilder, earlier: State | None, states: State, reduce: Reduce) -> State:
        return self._join(b, earlier, states[0], states[1], reduce)

    def results(self, state: State) -> State:
        return [state[0], prim.where(state[0].eq(-math.inf), math.nan, state[1])]


class WelfordVariance(Reducer):
    """Computes a sum, and the sum of squares around the mean, in one pass."""

    fields = (Field("sum", "sum"), Field("squares", "sum"), Field("count", "sum"))

    @staticmethod
    def _recentred(b: KernelBuilder, state: State, centre: Expr) -> Expr:
        """The squares of `state`, taken around `centre` in place of its own mean."""
        total, squares, count = state
        drift = b.assign("drift", prim.fma(-count, centre, total) * prim.rsqrt(prim.maximum(count, 1.0)))
        return prim.fma(drift, drift, squares)

    def _join(
        self, b: KernelBuilder, earlier: State | None, total: Expr, count: Expr, squares: Callable[[Expr], Expr]
    ) -> State:
        total = b.assign("total", combined("sum", earlier[0] if earlier else None, total))
        count = b.assign("count", combined("sum", earlier[2] if earlier else None, count))
        # A division would take a branch and many registers. One Newton step is as exact for the mean of equal values.
        root = b.assign("root", prim.rsqrt(prim.maximum(count, 1.0)))
        guess = b.assign("guess", total * (root * root))
        centre = b.assign("centre", prim.fma(prim.fma(-count, guess, total), root * root, guess))
        before = self._recentred(b, earlier, centre) if earlier else None
        return [total, b.assign("squares", combined("sum", before, squares(centre))), count]

    def add(
        self, b: KernelBuilder, earlier: State | None, terms: Expr, reduce: Reduce, count: Callable[[], Expr]
    ) -> State:
        def squares(centre: Expr) -> Expr:
            centred = b.assign("centred", terms - centre)
            return reduce("sum", centred * centred)

        return self._join(b, earlier, reduce("sum", terms), count(), squares)

    def merge(self, b: KernelBuilder, earlier: State | None, states: State, reduce: Reduce) -> State:
        def squares(centre: Expr) -> Expr:
            return reduce("sum", self._recentred(b, states, centre))

        return self._join(b, earlier, reduce("sum", states[0]), reduce("sum", states[2]), squares)


def _first_of_pair(difference: ir.Value, column: Var) -> ir.Reduce | None:
    """The maximum or the sum of a row, if `difference` takes that maximum, or the mean, from the row's own terms."""
    if not ir.is_call(difference, "sub") or not difference.dtype.is_float:
        return None
    terms, reference = difference.operands
    peak, total = (ir.Reduce(kind, terms, column) for kind in ("max", "sum"))
    if reference is peak:
        return peak
    return total if reference is total / ir.position(Index.of(column.extent)).to(total.dtype) else None


def may_be_paired(value: ir.Value, column: Var) -> bool:
    """Whether a one-pass reducer could stand in for `value`, which would otherwise read a reduction back."""
    return _first_of_pair(value, column) is not None


def _as_second_of_pair(reduction: ir.Reduce) -> Reducer | None:
    """The one-pass reducer for `reduction` and the reduction that it reads, if they are one of the two pairs."""
    body, column = reduction.body, reduction.column
    if reduction.kind != "sum" or not reduction.dtype.is_float or not ir.is_call(body, "exp", "fast_exp", "mul"):
        return None
    first = _first_of_pair(body.operands[0], column) if body.operands[-1] is body.operands[0] else None
    if first is None or (first.kind == "sum") != ir.is_call(body, "mul"):
        return None
    return (WelfordVariance if first.kind == "sum" else OnlineSoftmax)(first, reduction)


def reducers_of(reductions: Sequence[ir.Reduce | ir.Scan], may_pair: Callable[[ir.Reduce], bool]) -> list[Reducer]:
    """The reducers for `reductions`, which come operands first. `may_pair` says where a pass is worth saving."""
    by_first: dict[ir.Reduce, Reducer] = {}
    for reduction in (value for value in reductions if isinstance(value, ir.Reduce)):
        pair = _as_second_of_pair(reduction) if may_pair(reduction) else None
        if pair and len(by_first[pair.reductions[0]].reductions) == 1:
            by_first[pair.reductions[0]] = pair
        else:
            by_first[reduction] = Reducer(reduction)
    return list(by_first.values())


def depths(values: Mapping[ir.Value, None], reducers: Sequence[Reducer]) -> dict[ir.Value, int]:
    """How many passes must end before each of `values` is known. They come operands first."""
    bodies = {reduction: each.body for each in reducers for reduction in each.reductions}
    depth: dict[ir.Value, int] = {}
    for value in values:
        if isinstance(value, ir.Reduce):
            depth[value] = depth[bodies[value]] + 1
        else:
            depth[value] = max((depth[operand] for operand in value.operands), default=0)
    return depth
