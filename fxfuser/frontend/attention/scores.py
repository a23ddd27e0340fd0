"""Splits the work on the scores into a scale, a bias and the rest, and finds out what that bias masks."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch

from fxfuser.frontend.attention.axes import Axis, extent, flat, leaves
from fxfuser.frontend.attention.calls import size_expression
from fxfuser.frontend.attention.inequalities import Facts, implies, may_hold
from fxfuser.frontend.attention.matching import FLOATS, Attention, Earlier, Operand, Side, Step
from fxfuser.frontend.attention.positions import ONE, ZERO, Case, Element, Positions, constant, pointwise, within

MASKING = -9000.0
"""A bias this low leaves a key no weight. Models use -1e4, which bfloat16 rounds up, and anything below."""

_BOUNDED, _SUMS = ("tanh", "sigmoid"), ("add", "sub")


class Mask(enum.Enum):
    """What is known of a bias."""

    NOTHING = enum.auto()
    CAUSAL = enum.auto()
    BOOLEAN = enum.auto()
    """Each element is zero, or masks."""
    BIAS = enum.auto()


class Grid:
    """A variable for each axis of the scores, and the positions of a query and a key in terms of those."""

    def __init__(self, outer: Sequence[Axis], rows: Sequence[Axis], keys: Sequence[Axis]) -> None:
        axes = leaves((*outer, *rows, *keys))
        self._variables = {axis: sympy.Symbol(f"axis{k}", integer=True) for k, axis in enumerate(axes)}
        self.facts: Facts = within(self._variables.values(), (axis.size for axis in axes))
        self.query, self.key = self.position(rows), self.position(keys)
        self.queries, self.keys = extent(rows), extent(keys)

    def position(self, axes: Sequence[Axis]) -> sympy.Expr:
        place = ZERO
        for axis in leaves(axes):
            place = place * axis.size + self._variables[axis]
        return place

    def element(self, operand: Operand, positions: Positions) -> Element:
        return positions.element(operand.value, tuple(map(self.position, operand.label)), self.facts)

    def mask_of(self, cases: Sequence[Case]) -> Mask:
        """What a bias with these cases is."""
        kept, others = [case for case in cases if _is_zero(case)], [case for case in cases if not _is_zero(case)]
        if not all(map(_masks, others)):
            return Mask.BIAS
        lag = self.query - self.key
        is_causal = all(implies(c.facts, lag) for c in kept) and all(implies(c.facts, -lag - 1) for c in others)
        return Mask.NOTHING if not others else Mask.CAUSAL if is_causal else Mask.BOOLEAN

    def leaves_a_key(self, cases: Sequence[Case]) -> bool:
        """Whether a bias with these cases is sure to mask no whole row."""
        doubtful = [case.facts for case in cases if case.value is None or _masks(case)]
        return any(
            implies(self.facts, key, self.keys - 1 - key)
            and not any(may_hold(facts | {self.key - key, key - self.key}) for facts in doubtful)
            for key in (ZERO, self.query, self.query + self.keys - self.queries, self.keys - 1)
        )


def _is_zero(case: Case) -> bool:
    return case.value is not None and constant([case]) == 0


def _masks(case: Case) -> bool:
    return (number := constant([case])) is not None and number <= MASKING


def _is_mask(cases: Sequence[Case]) -> bool:
    return all(_is_zero(case) or _masks(case) for case in cases)


def _may_mask(cases: Sequence[Case]) -> bool:
    return any(case.value is None or _masks(case) for case in cases)


class Fill(NamedTuple):
    """A boolean tensor that masks the scores, and the value of it that keeps one."""

    side: Side
    keeps: bool


@dataclass
class Work:
    """The steps as `head(scores) * scale + bias`. The bias is what `tail` makes of a score of zero."""

    head: list[Step]
    tail: list[Step]
    tail_dtype: torch.dtype
    """That of the scores before the tail."""
    scale: float
    fills: list[Fill]
    constants: dict[int, float] = field(default_factory=dict)
    """The number in each side that holds only one, such as a `full_like` of the scores."""
    mask: Mask = Mask.NOTHING
    is_additive: bool = False
    """Whether a term that is added may mask. Unlike a fill, that lets gradients through."""
    is_sparse: bool = False
    """Whether a boolean mask varies along both the queries and the keys."""
    is_wide: bool = False
    """Whether the bias has more digits than the 16 bits in which SDPA takes it."""
    is_head_a_factor: bool = False
    """Whether the head only multiplies each row by a number, so that it can be applied to the queries."""
    may_head_mask: bool = False
    may_have_nan_rows: bool = False
    may_have_level_rows: bool = False
    """Whether a finite number may mask a whole row."""


def replayed(steps: Sequence[Step], first: int, scores: Any, sides: Sequence[Any], run: Callable[..., Any]) -> Any:
    """Calls `run(step, args)` for each of `steps`. `scores` are those after `first` steps."""
    stages = {first: scores}
    for count, step in enumerate(steps, first + 1):
        args = {
            name: stages[x.steps] if isinstance(x, Earlier) else sides[x.position] if isinstance(x, Side) else x
            for name, x in step.args.items()
        }
        scores = stages[count] = run(step, args)
    return scores


def as_in_eager(step: Step, args: dict[str, Any]) -> torch.Tensor:
    """Runs a step on tensors, and rounds its result as eager does."""
    return (args["self"] if step.name == "_to_copy" else step.op(**args)).to(step.dtype)


def unrounded(step: Step, args: dict[str, Any]) -> torch.Tensor:
    """Runs a step on tensors, and leaves a float as wide as it is."""
    result = args["self"] if step.name == "_to_copy" else step.op(**args)
    if result.is_floating_point() and step.dtype.is_floating_point:
        return result
    return result.to(torch.float32 if step.dtype.is_floating_point else step.dtype)


def work_of(attention: Attention, positions: Positions) -> Work:
    return _Analysis(attention, positions).work()


class _Analysis:
    def __init__(self, attention: Attention, positions: Positions) -> None:
        self._attention = attention
        self._grid = grid = Grid(attention.outer, attention.rows, attention.keys)
        self._sides = [grid.element(x, positions) if isinstance(x, Operand) else x for x in attention.sides]

    def work(self) -> Work:
        attention, grid = self._attention, self._grid
        steps, scale, fills = attention.steps, 1.0, []
        count = len(steps)
        while count and (effect := self._effect(steps[count - 1], count - 1, scale)):
            factor, fill = effect
            scale, count = scale * factor, count - 1
            fills += [fill] if fill else []
        dtype = steps[count - 1].dtype if count else attention.score_dtype
        work = Work(steps[:count], steps[count:], dtype, scale, fills)
        zero = Element([Case(grid.facts, 0.0)], dtype)
        cases = replayed(work.tail, count, zero, self._sides, self._abstractly).cases
        work.mask = grid.mask_of(cases)
        sums = [step for step in work.tail if step.name in _SUMS]
        work.is_additive = any(_may_mask(self._added(step)) for step in sums)
        booleans = [fill.side for fill in fills]
        booleans += [x for step in sums if _is_mask(self._added(step)) for x in step.args.values()]
        numbers = {k: constant(x.cases) for k, x in enumerate(self._sides) if isinstance(x, Element)}
        work.constants = {k: number for k, number in numbers.items() if number is not None}
        rows, keys = attention.rows, attention.keys
        work.is_sparse = any(self._varies(side, rows) and self._varies(side, keys) for side in booleans)
        work.is_wide = work.mask is Mask.BIAS and self._is_wide(work.tail)
        work.is_head_a_factor = all(self._is_factor(step, k) for k, step in enumerate(work.head))
        work.may_head_mask = self._may_head_mask(work.head)
        if not grid.leaves_a_key(cases):
            work.may_have_nan_rows = any(case.value in (None, -math.inf) for case in cases)
            work.may_have_level_rows = any(c.value is None or (_masks(c) and c.value != -math.inf) for c in cases)
        return work

    def _abstractly(self, step: Step, args: dict[str, Any]) -> Element:
        return pointwise(step.op, args, self._grid.facts, step.dtype)

    def _cases(self, argument: Any) -> list[Case]:
        argument = self._sides[argument.position] if isinstance(argument, Side) else argument
        if isinstance(argument, Element):
            return argument.cases
        number = size_expression(argument) if isinstance(argument, (int, torch.SymInt)) else argument
        return [Case(self._grid.facts, number if isinstance(number, (float, sympy.Expr)) else None)]

    def _varies(self, argument: Any, axes: Sequence[Axis]) -> bool:
        side = self._attention.sides[argument.position] if isinstance(argument, Side) else None
        return isinstance(side, Operand) and not {*flat(side.label)}.isdisjoint(leaves(axes))

    def _added(self, step: Step) -> list[Case]:
        """What `step` makes of scores of zero."""
        zero = Element([Case(self._grid.facts, 0.0)], step.dtype)
        unknown = Element([Case(self._grid.facts, ZERO), Case(self._grid.facts, ONE)], torch.bool)
        stages = {name: unknown if name in ("condition", "mask") else zero for name in step.args}
        args = {name: stages[name] if isinstance(x, Earlier) else x for name, x in step.args.items()}
        return replayed([step._replace(args=args)], 0, None, self._sides, self._abstractly).cases

    def _effect(self, step: Step, count: int, later: float) -> tuple[float, Fill | None] | None:
        """What a step multiplies by and fills, unless it does more than that and add. `later` is the scale after it."""
        places = [name for name, x in step.args.items() if isinstance(x, Earlier)]
        before = self._attention.steps[count - 1].dtype if count else self._attention.score_dtype
        if len(places) != 1 or step.args[places[0]].steps != count or {before, step.dtype} - {*FLOATS}:
            return None
        is_first, alpha = places == ["self"], step.args.get("alpha", 1)
        others = [x for name, x in step.args.items() if name not in (*places, "alpha") and x is not None]
        number = constant(self._cases(others[-1])) if others and not isinstance(others[-1], str) else None
        if step.name == "_to_copy":
            return 1, None
        if step.name == "mul" or (step.name == "div" and is_first and len(others) == 1):
            is_scale = number is not None and 0 < number < math.inf
            return (number if step.name == "mul" else 1 / number, None) if is_scale and number else None
        if (step.name in ("add", "sub") and is_first) or (step.name == "add" and alpha == 1):
            return 1, None
        if number is None or not number * later <= MASKING:
            return None
        if step.name == "where" or (step.name == "masked_fill" and is_first):
            return 1, Fill(others[0], step.name == "where" and is_first)
        is_floor = step.name in ("maximum", "clamp_min") or (step.name == "clamp" and step.args.get("max") is None)
        return (1, None) if is_floor else None

    def _is_wide(self, tail: Sequence[Step]) -> bool:
        has_terms = is_wide = False
        for step in tail:
            terms = [x for name, x in step.args.items() if name != "alpha" and not isinstance(x, Earlier)]
            if step.name in _SUMS and not _is_mask(self._added(step)):
                side = self._sides[terms[0].position] if isinstance(terms[0], Side) else None
                is_narrow = getattr(side, "dtype", None) is self._attention.dtype and step.args.get("alpha", 1) == 1
                has_terms, is_wide = True, is_wide or has_terms or not is_narrow
            elif step.name in ("mul", "div"):
                is_wide = is_wide or has_terms
            is_wide = is_wide and step.dtype is not self._attention.dtype
        return is_wide

    def _is_factor(self, step: Step, count: int) -> bool:
        places = [name for name, x in step.args.items() if isinstance(x, Earlier) and x.steps == count]
        others = [x for name, x in step.args.items() if name not in places]
        is_linear = step.name in ("mul", "neg", "_to_copy") or (step.name, places, len(others)) == ("div", ["self"], 1)
        is_per_row = not any(isinstance(x, Earlier) or self._varies(x, self._attention.keys) for x in others)
        return is_linear and len(places) == 1 and is_per_row and step.dtype in FLOATS

    def _may_head_mask(self, head: Sequence[Step]) -> bool:
        may_mask = False
        for step in head:
            if step.name in (*_SUMS, "where", "masked_fill"):
                may_mask = may_mask or _may_mask(self._added(step))
            may_mask = may_mask and step.name not in _BOUNDED
        return may_mask
