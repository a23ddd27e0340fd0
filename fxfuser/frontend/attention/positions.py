"""Works out what a tensor holds where the graph builds it from positions and constants, at symbolic sizes too.

An element is a list of cases. That of `ones(n, n).tril()` at `[i, j]` is 1 if `i - j >= 0`, and 0 if `j - i - 1 >= 0`.
Cases cover all that can happen and may overlap: an element of a boolean argument is 0, or 1.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from fxfuser.core.torch_internals import OpOverload, no_autocast, no_function_modes, on_real_tensors
from fxfuser.frontend.attention.axes import RESHAPES, Axis, is_rearrangement, label_before
from fxfuser.frontend.attention.calls import Calls, Value, size_expression
from fxfuser.frontend.attention.inequalities import Facts, implies, may_hold

Index = tuple[sympy.Expr, ...]
ZERO, ONE = sympy.Integer(0), sympy.Integer(1)

_MOST_CASES, _DEEPEST = 48, 48
_WHOLE = (torch.int32, torch.int64)
_SUMS: dict[str, Callable[..., Any]] = {
    "add": lambda self, other, alpha=1: self + alpha * other,
    "sub": lambda self, other, alpha=1: self - alpha * other,
    "rsub": lambda self, other, alpha=1: other - alpha * self,
    "mul": lambda self, other: self * other,
    "neg": lambda self: -self,
    "_to_copy": lambda self: self,
}
# The result of each comparison if its first operand is less than its second, equal to it, and greater.
_COMPARISONS = {"lt": (1, 0, 0), "le": (1, 1, 0), "eq": (0, 1, 0), "ne": (1, 0, 1), "ge": (0, 1, 1), "gt": (0, 0, 1)}


class Case(NamedTuple):
    facts: Facts
    value: sympy.Expr | float | None
    """An expression for a whole number or a boolean, a float for a constant of that kind, and None if unknown."""


class Element(NamedTuple):
    """An element of a tensor of this dtype, and whether that has dimensions, which bears on type promotion."""

    cases: list[Case]
    dtype: torch.dtype
    has_dims: bool = True


def is_pointwise(value: Value) -> bool:
    if value.op is None or torch.Tag.nondeterministic_seeded in value.op.tags:
        return False
    return value.name in ("masked_fill", "_to_copy") or torch.Tag.pointwise in value.op.tags


def within(index: Iterable[sympy.Expr], shape: Iterable[sympy.Expr]) -> Facts:
    return frozenset(fact for i, size in zip(index, shape, strict=True) if i != 0 for fact in (i, size - 1 - i))


def any_position(size: sympy.Expr) -> sympy.Expr:
    return ZERO if size == 1 else sympy.Dummy(integer=True)


def constant(cases: Sequence[Case]) -> float | int | None:
    """The number that all of `cases` give, if there is one."""
    values = {case.value for case in cases}
    value = values.pop() if len(values) == 1 else None
    return value if isinstance(value, float) else int(value) if value is not None and value.is_Integer else None


def _unknown(facts: Facts, dtype: torch.dtype) -> list[Case]:
    return [Case(facts, ZERO), Case(facts, ONE)] if dtype is torch.bool else [Case(facts, None)]


def _tidied(cases: Iterable[Case], facts: Facts, dtype: torch.dtype) -> list[Case]:
    distinct = [*dict.fromkeys(cases)]
    if len({case.value for case in distinct}) == 1:
        return [Case(facts, distinct[0].value)]
    return distinct if 0 < len(distinct) <= _MOST_CASES else _unknown(facts, dtype)


def _combinations(groups: Iterable[list[Case]], facts: Facts) -> list[tuple[Facts, list[Any]]]:
    """Each way to pick one case from every group that is not proved impossible."""
    picks: list[tuple[Facts, list[Any]]] = [(facts, [])]
    for cases in groups:
        pairs = itertools.product(picks, cases)
        picks = [
            (known | case.facts, [*values, case.value])
            for (known, values), case in pairs
            if case.facts <= known or may_hold(known | case.facts)
        ]
    return picks


def _branches(facts: Facts, *branches: tuple[Iterable[sympy.Expr], Any]) -> list[Case]:
    cases = (Case(facts | {*more}, value) for more, value in branches)
    return [case for case in cases if may_hold(case.facts)]


def _computed(op: OpOverload, args: dict[str, Any], known: dict[str, Any], dtype: torch.dtype) -> Any:
    """Runs `op` on constants, so that it rounds and overflows as it does in eager."""
    with on_real_tensors(), no_autocast(), no_function_modes():
        given = dict(args)
        for name, value in known.items():
            number = value if isinstance(value, float) else int(value)
            wide = torch.float64 if isinstance(number, float) else torch.int64
            tensor = torch.tensor([number] if args[name].has_dims else number, dtype=wide, device="cpu")
            given[name] = tensor.to(args[name].dtype)
        result = (given["self"] if op is torch.ops.aten._to_copy.default else op(**given)).to(dtype).item()
    return result if isinstance(result, float) else None if isinstance(result, complex) else sympy.Integer(int(result))


def _applied(op: OpOverload, args: dict[str, Any], known: dict[str, Any], facts: Facts, dtype: torch.dtype) -> Any:
    """The cases of a pointwise op, given the value of each of its tensor operands."""
    name = op.overloadpacket.__name__
    if name in ("where", "masked_fill"):  # The operand that is not picked need not be known.
        ignored = ("other" if known["condition"] else "self") if name == "where" else "self" if known["mask"] else ""
        known = known | {ignored: ZERO} if ignored else known
    numbers = [x for x in (*known.values(), *args.values()) if not isinstance(x, Element)]
    if any(value is None for value in known.values()) or any(isinstance(x, torch.SymFloat) for x in numbers):
        return _unknown(facts, dtype)
    if not any(isinstance(x, torch.SymInt) or getattr(x, "free_symbols", None) for x in numbers):
        try:
            return [Case(facts, _computed(op, args, known, dtype))]
        except RuntimeError:  # As for a division by zero, in a case that may never happen.
            return _unknown(facts, dtype)
    given = {key: size_expression(x) if isinstance(x, (int, torch.SymInt)) else x for key, x in args.items()} | known
    given = {"self": given["self"]} if name == "_to_copy" else given
    is_whole = all(x.dtype in (*_WHOLE, torch.bool) for x in args.values() if isinstance(x, Element))
    if is_whole and all(isinstance(x, sympy.Expr) for x in given.values()):
        if name in _SUMS and dtype in _WHOLE:
            return [Case(facts, _SUMS[name](**given))]
        if name == "abs":
            return _branches(facts, ([given["self"]], given["self"]), ([-given["self"] - 1], -given["self"]))
        if name in _COMPARISONS:
            gap, (less, equal, greater) = given["self"] - given["other"], map(sympy.Integer, _COMPARISONS[name])
            return _branches(facts, ([-gap - 1], less), ([gap, -gap], equal), ([gap - 1], greater))
    return _unknown(facts, dtype)


def pointwise(op: OpOverload, args: dict[str, Any], facts: Facts, dtype: torch.dtype) -> Element:
    """An element of the result of `op`. Each tensor in `args` is an `Element`."""
    operands = {name: x.cases for name, x in args.items() if isinstance(x, Element)}
    cases = [
        case
        for known, values in _combinations(operands.values(), facts)
        for case in _applied(op, args, dict(zip(operands, values, strict=True)), known, dtype)
    ]
    return Element(_tidied(cases, facts, dtype), dtype)


class Positions:
    """Reads elements of the values of one graph."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self._depth = calls, 0
        self._cases = functools.cache(self._cases)  # type: ignore[method-assign]

    def element(self, value: Value, index: Index, facts: Facts) -> Element:
        """The element of `value` at `index`, which is broadcast to it, given `facts` about the index."""
        own = tuple(ZERO if size == 1 else i for size, i in zip(value.shape[::-1], index[::-1], strict=False))[::-1]
        return Element(self._cases(self._calls.made(value), own, facts), value.fake.dtype, bool(value.shape))

    def any_element(self, value: Value, facts: Facts = frozenset()) -> Element:
        index = tuple(map(any_position, value.shape))
        return self.element(value, index, facts | within(index, value.shape))

    def _cases(self, value: Value, index: Index, facts: Facts) -> list[Case]:
        if value.op is None or self._depth > _DEEPEST or value.needs_gradient:
            return _unknown(facts, value.fake.dtype)
        self._depth += 1
        cases = self._by_op(value, index, facts)
        self._depth -= 1
        return _tidied(cases or [], facts, value.fake.dtype)

    def _by_op(self, value: Value, index: Index, facts: Facts) -> list[Case] | None:
        name, args, dtype = value.name, value.args, value.fake.dtype
        if name == "full":
            return self._fill(args["fill_value"], facts, dtype)
        if name == "arange":
            start, step = args.get("start", 0), args.get("step", 1)
            if dtype in _WHOLE and isinstance(start, (int, torch.SymInt)) and isinstance(step, int):
                return [Case(facts, size_expression(start) + step * index[0])]
            return None
        if name in ("tril", "triu"):
            above = index[-1] - index[-2] - size_expression(args.get("diagonal", 0))
            inside = -above if name == "tril" else above
            kept = self.element(value.first, index, facts | {inside}).cases if may_hold(facts | {inside}) else []
            return kept + _branches(facts, ([-inside - 1], 0.0 if dtype.is_floating_point else ZERO))
        if name == "cat":
            return self._concatenated(value, index, facts)
        if name == "index":
            return self._indexed(value, index, facts)
        if name == "cumsum" and dtype in _WHOLE and index:
            term = constant(self.any_element(value.first).cases)
            return [Case(facts, term * (index[args["dim"]] + 1))] if isinstance(term, int) else None
        if (source := _source_index(value, index)) is not None:
            return self.element(value.first, source, facts | within(source, value.first.shape)).cases
        if value.op and is_pointwise(value):
            given = {key: self.element(x, index, facts) if isinstance(x, Value) else x for key, x in args.items()}
            return pointwise(value.op, given, facts, dtype).cases
        return None

    def _fill(self, number: Any, facts: Facts, dtype: torch.dtype) -> list[Case] | None:
        if not isinstance(number, (int, float, torch.SymInt)):
            return None
        is_float = isinstance(number, float)
        wide = Element([Case(facts, number if is_float else size_expression(number))], torch.int64)
        wide = wide._replace(dtype=torch.float64) if is_float else wide
        return pointwise(torch.ops.aten._to_copy.default, {"self": wide}, facts, dtype).cases

    def _concatenated(self, value: Value, index: Index, facts: Facts) -> list[Case] | None:
        cases, start, dim = [], ZERO, value.args.get("dim", 0) % len(index)
        for part in value.first:
            if len(part.shape) != len(index) or part.fake.dtype is not value.fake.dtype:
                return None
            inside = facts | {index[dim] - start, start + part.shape[dim] - 1 - index[dim]}
            if may_hold(inside):
                own = (*index[:dim], index[dim] - start, *index[dim + 1 :])
                cases += self.element(part, own, inside).cases
            start += part.shape[dim]
        return cases

    def _indexed(self, value: Value, index: Index, facts: Facts) -> list[Case] | None:
        indices, shape = value.args["indices"], value.first.shape
        if any(x is None or x.fake.dtype not in _WHOLE for x in indices):
            return None
        split = len(index) - (len(shape) - len(indices))
        cases = []
        for known, places in _combinations((self.element(x, index[:split], facts).cases for x in indices), facts):
            if None in places or not implies(known, *within(places, shape[: len(places)])):
                return None
            cases += self.element(value.first, (*places, *index[split:]), known).cases
        return cases


def _source_index(value: Value, index: Index) -> Index | None:
    """Where an op that only moves elements takes this one from. A dimension that it cannot tell gets a new variable."""
    name, args = value.name, value.args
    if name in ("expand", "detach", "lift_fresh"):
        return tuple(ZERO if n == 1 else i for n, i in zip(value.first.shape[::-1], index[::-1], strict=False))[::-1]
    if name == "repeat":
        dims = zip(value.first.shape[::-1], value.shape[::-1], index[::-1], strict=False)
        return tuple(i if old == new else any_position(old) for old, new, i in dims)[::-1]
    if name in ("slice", "select"):
        dim = args.get("dim", 0) % len(value.first.shape)
        start = size_expression(args.get("start", args.get("index")) or 0)
        if not start.is_nonnegative:
            start = start + value.first.shape[dim]
            if not (start.is_nonnegative and (start - value.first.shape[dim]).is_negative):
                return None
        if name == "select":
            return (*index[:dim], start, *index[dim:])
        return (*index[:dim], start + size_expression(args.get("step", 1)) * index[dim], *index[dim + 1 :])
    if not value.operands or not is_rearrangement(value):
        return None
    if name in RESHAPES and [n for n in value.shape if n != 1] != [n for n in value.first.shape if n != 1]:
        return tuple(map(any_position, value.first.shape))
    places = {Axis(size): i for size, i in zip(value.shape, index, strict=True)}
    return tuple(places[dim[0]] if dim else ZERO for dim in label_before(value, tuple((axis,) for axis in places)))
