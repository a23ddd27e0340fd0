"""Finds the two matmuls around a softmax, the pointwise work between them, and the role of each axis."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from fxfuser.core.torch_internals import OpOverload, typical_value
from fxfuser.frontend.attention.axes import (
    Axis,
    Label,
    broadcast,
    flat,
    is_rearrangement,
    label_after,
    label_before,
    label_of,
    leaves,
    reshaped,
)
from fxfuser.frontend.attention.calls import Calls, NotFused, Value
from fxfuser.frontend.attention.positions import is_pointwise

aten = torch.ops.aten

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MATMULS = ("mm", "bmm", "addmm", "baddbmm")
_FURTHEST = 64  # How many ops from a softmax a matmul is looked for.


class Operand(NamedTuple):
    """A tensor from outside the attention, with the axes of each dimension."""

    value: Value
    label: Label


class Source(NamedTuple):
    """The queries, keys or values, from before any views, copies, casts and scaling."""

    operand: Operand
    scale: float
    dtypes: frozenset[torch.dtype]
    """Every dtype that they have on their way to the matmul."""


class Earlier(NamedTuple):
    """As an argument of a step: the scores after this many steps."""

    steps: int


class Side(NamedTuple):
    """As an argument of a step: one of `Attention.sides`."""

    position: int


class Step(NamedTuple):
    """A pointwise op on the scores."""

    op: OpOverload
    args: dict[str, Any]
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__


@dataclass
class Attention:
    """`dropout(softmax(steps(query @ key))) @ value`."""

    query: Source
    key: Source
    value: Source
    outer: tuple[Axis, ...]
    """The axes of the batch and the heads."""
    rows: tuple[Axis, ...]
    keys: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    value_depth: tuple[Axis, ...]
    results: dict[fx.Node, Label]
    dtype: torch.dtype
    """That of the second matmul."""
    score_dtype: torch.dtype
    steps: list[Step]
    sides: list[Any]
    """The other operands of the steps: each an `Operand` or a symbolic number."""
    dropout: float
    calls: list[fx.Node]
    """The nodes that compute it, up to the second matmul, which is the last."""


def is_cast(value: Value) -> bool:
    """Whether `value` is its operand in another of the usual float types, on the same device."""
    if value.name != "_to_copy":
        return False
    source = value.first.fake
    return value.fake.dtype in FLOATS and source.dtype in FLOATS and source.device == value.fake.device


def _factors(matmul: Value, calls: Calls) -> list[Value]:
    return calls.operands(matmul)[-2:]


def _before(softmax: Value, calls: Calls) -> list[Value]:
    """The values that may be the scores at some stage, nearest first. The search stops at matmuls."""
    found, least = [softmax], typical_value(softmax.fake.numel())
    for value in found:
        if value.name not in _MATMULS and len(found) < _FURTHEST and (value is softmax or "softmax" not in value.name):
            operands = (x for x in value.operands if typical_value(x.fake.numel()) >= least)
            found += [x for x in dict.fromkeys(map(calls.made, operands)) if x not in found]
    return found


def _paths(start: Value, end: Value, calls: Calls, seen: frozenset[Value] = frozenset()) -> Iterator[list[Value]]:
    """The chains of values from after `start` to `end`, of which all but `end` lie inside the call of `end`."""
    for operand in calls.operands(end):
        if operand is start:
            yield [end]
        elif operand.call is end.call and operand not in seen:
            yield from ([*path, end] for path in _paths(start, operand, calls, seen | {end}))


def _next(value: Value, calls: Calls) -> Iterator[list[Value]]:
    """For each call that computes with `value`, the chain of values from it to that call's result."""
    for taker in calls.takers(value.node) if value.node and value.call else ():
        if value.call and calls.places[taker] > calls.places[value.call] and calls.tensor(taker) is not None:
            result = calls.result(taker)
            if result.node is taker and (path := next(_paths(value, result, calls), None)):
                yield path


def _after(softmax: Value, result: Value, calls: Calls) -> list[Value] | None:
    """The chain from `softmax` to the result of a call that multiplies the probabilities by a matrix."""
    chains = [[softmax, *([] if result is softmax else next(_paths(softmax, result, calls)))]]
    for chain in chains:
        for path in _next(chain[-1], calls) if len(chains) < _FURTHEST else ():
            if any(value.name in _MATMULS for value in path):
                return chain + path
            if all(is_pointwise(x) or x.name == "native_dropout" or is_rearrangement(x) for x in path):
                chains.append(chain + path)
    return None


class Candidate(NamedTuple):
    """A softmax between matmuls."""

    before: list[Value]
    after: list[Value]
    last: fx.Node
    """The call of the second matmul."""


def candidate_at(call: fx.Node, calls: Calls) -> Candidate | None:
    """Looks for a softmax in `call`, and for a matmul on each side of it."""
    result = softmax = calls.result(call)
    while softmax.name != "_softmax" and softmax.call is call and len(softmax.operands) == 1:
        softmax = softmax.operands[0]
    after = _after(softmax, result, calls) if softmax.name == "_softmax" and softmax.call is call else None
    before = _before(softmax, calls) if after else []
    if after and after[-1].call and any(value.name in _MATMULS for value in before):
        return Candidate(before, after, after[-1].call)
    return None


def match(candidate: Candidate, calls: Calls) -> Attention:
    """Raises `NotFused` unless a fused kernel could compute all that the program sees of `candidate`."""
    refusals = []
    for matmul in (value for value in candidate.before if value.name in _MATMULS):  # One may make a bias.
        try:
            return _Matcher(candidate, matmul, calls).attention()
        except NotFused as reason:
            refusals.append(reason)
    raise refusals[0]


def source_of(
    value: Value, label: Label, reader: fx.Node, calls: Calls, only_views: bool = False, scales: bool = False
) -> Source:
    """Goes back through views, copies and casts, and through factors if it `scales`, while `reader` can read them."""
    scale, dtypes, best = 1.0, {value.fake.dtype}, None
    while True:
        if calls.can_read(value, reader):
            best = Source(Operand(value, label), scale, frozenset(dtypes))
        factor = value.args.get("other") if scales and value.name in ("mul", "div") and len(value.args) == 2 else None
        is_scaled = isinstance(factor, (int, float)) and 0 < factor < math.inf and value.first.fake.dtype in FLOATS
        is_view = value.name == "expand" or is_rearrangement(value)
        if not (is_view or is_scaled or (is_cast(value) and not only_views)):
            break
        operand = calls.made(value.first)
        if operand.needs_gradient != value.needs_gradient:
            break
        try:
            label = label_before(value, label)
        except NotFused:
            break
        if is_scaled and factor:
            scale *= factor if value.name == "mul" else 1 / factor
        value = operand
        dtypes.add(value.fake.dtype)
    if best is None:
        raise NotFused("one of its operands is updated in place before the second matmul")
    return best


def results_of(value: Value, label: Label, calls: Calls) -> dict[fx.Node, Label]:
    """The nodes that a fused result replaces: that of `value`, and a copy that only views of it lead to.

    Models copy the result to merge its heads, and fused kernels write it in that order already.
    """
    assert value.node
    node, results = value.node, {value.node: label}
    while len(node.users) == 1 and calls.tensor(user := next(iter(node.users))) is not None:
        result = calls.result(user)
        path = next(_paths(calls.seen_by(node, user), result, calls), None) if result.node is user else None
        if not path or not all(map(is_rearrangement, path)) or result.needs_gradient != value.needs_gradient:
            break
        try:
            label = functools.reduce(lambda label, step: label_after(step, label), path, label)
        except NotFused:
            break
        if any(step.name == "clone" for step in path):
            return results | {user: label}
        node = user
    return results


def _had_gradient(value: Value, calls: Calls) -> bool:
    """Whether an operand of the call that made `value` needs a gradient."""
    operands = calls.operands(value)
    return any(_had_gradient(x, calls) if x.node is None else x.needs_gradient for x in operands)


class _Matcher:
    """Labels the values from one matmul before a softmax to the matmul after it."""

    def __init__(self, candidate: Candidate, matmul: Value, calls: Calls) -> None:
        self._candidate, self._matmul, self._calls = candidate, matmul, calls
        self._labels = {matmul: label_of(matmul)}
        self._stages = {matmul: Earlier(0)}
        self._steps: list[Step] = []
        self._sides: list[Any] = []
        self._unrelated: set[Value] = set()

    def attention(self) -> Attention:
        calls, first, after, last = self._calls, self._matmul, self._candidate.after, self._candidate.last
        self._add_terms(first)
        scores = calls.made(after[0].first)
        self._follow(scores)
        label = self._labels[after[0]] = self._labels[scores]
        summed = label[after[0].args["dim"]] if label else ()
        place = next(k for k, value in enumerate(after) if value.name in _MATMULS)
        second, dropout = after[place], self._follow_probabilities(after[:place])
        value, value_label, value_depth = self._second_operand(second, after[place - 1], summed)
        for earlier, later in itertools.pairwise(after[place:]):
            if not is_rearrangement(later):
                raise NotFused(f"the call of its second matmul goes on with {later.op}")
            self._labels[later] = label_after(later, self._labels[earlier])
        nodes = self._private_calls()

        *batch, down, across = self._labels[first]
        depth = (Axis(_factors(first, calls)[0].shape[-1]),)
        left, right = zip(_factors(first, calls), ((*batch, down, depth), (*batch, depth, across)), strict=True)
        if {*leaves(summed)} == {*leaves(across)}:
            query, key, rows = left, right, down
        elif {*leaves(summed)} == {*leaves(down)}:
            query, key, rows = right, left, across
        else:
            raise NotFused("its softmax is not along the keys")
        sources = [source_of(*each, last, calls, scales=True) for each in (query, key)]
        sources.append(source_of(value, value_label, last, calls))
        results = results_of(after[-1], self._labels[after[-1]], calls)
        own_rows = self._own_rows(leaves(rows), sources[2].operand.label)
        outer = tuple(axis for axis in (*flat(tuple(batch)), *leaves(rows)) if axis not in own_rows)
        return Attention(
            query=sources[0],
            key=sources[1],
            value=sources[2],
            outer=outer,
            rows=own_rows,
            keys=leaves(summed),
            depth=leaves(depth),
            value_depth=leaves(value_depth),
            results=results,
            dtype=second.fake.dtype,
            score_dtype=first.fake.dtype,
            steps=self._steps,
            sides=self._sides,
            dropout=dropout,
            calls=nodes,
        )

    def _own_rows(self, rows: tuple[Axis, ...], value_label: Label) -> tuple[Axis, ...]:
        """Leaves out the axes that are heads: a matmul counts the heads that share their keys among its rows."""
        rows = tuple(axis for axis in rows if axis not in flat(value_label))
        masks = [flat(side.label) for side in self._sides if isinstance(side, Operand)]
        while len(rows) > 1 and any(rows[0] not in mask and rows[-1] in mask for mask in masks):
            rows = rows[1:]
        return rows

    def _side(self, argument: Any, label: Label) -> Any:
        if isinstance(argument, Value):
            value = self._calls.made(argument)
            if value in self._stages:
                return self._stages[value]
            argument = Operand(value, broadcast(label, value.shape))
        elif not isinstance(argument, (torch.SymInt, torch.SymFloat)):
            return argument
        self._sides.append(argument)
        return Side(len(self._sides) - 1)

    def _add_step(self, op: OpOverload, args: dict[str, Any], value: Value) -> None:
        given = {name: self._side(argument, self._labels[value]) for name, argument in args.items()}
        self._steps.append(Step(op, given, value.fake.dtype))
        self._stages[value] = Earlier(len(self._steps))

    def _add_terms(self, matmul: Value) -> None:
        """Writes the scale and the bias of `baddbmm` as steps."""
        if matmul.name in ("addmm", "baddbmm"):
            self._add_step(aten.mul.Tensor, {"self": matmul, "other": matmul.args.get("alpha", 1)}, matmul)
            beta = matmul.args.get("beta", 1)
            if not isinstance(beta, (int, float)):
                raise NotFused("the factor of its bias varies")
            if beta:
                self._add_step(aten.add.Tensor, {"self": matmul, "other": matmul.first, "alpha": beta}, matmul)

    def _follow(self, value: Value) -> bool:
        """Whether `value` comes from the scores. If so, it is labelled, and has its steps."""
        if value in self._labels or value in self._unrelated or value not in self._candidate.before:
            return value in self._labels
        operands = [] if value.name in _MATMULS else [x for x in self._calls.operands(value) if self._follow(x)]
        if not operands:
            self._unrelated.add(value)
            return False
        if is_rearrangement(value):
            self._labels[value] = label_after(value, self._labels[operands[0]])
            self._stages[value] = self._stages[operands[0]]
            return True
        if not value.op or not is_pointwise(value) or value.fake.device != operands[0].fake.device:
            raise NotFused(f"its scores go through {value.op}, which is not pointwise")
        if any([n for n in x.shape if n != 1] != [n for n in value.shape if n != 1] for x in operands):
            raise NotFused("its scores are broadcast")
        if len({flat(self._labels[x]) for x in operands}) > 1:
            raise NotFused("its scores meet a transpose of themselves")
        self._labels[value] = reshaped(self._labels[operands[0]], value.shape)
        self._add_step(value.op, {"self": value.first} if value.name == "_to_copy" else value.args, value)
        return True

    def _follow_probabilities(self, chain: list[Value]) -> float:
        """Labels the values after the softmax, and returns the probability of dropping one."""
        kept = 1.0
        for earlier, value in itertools.pairwise(chain):
            label = self._labels[earlier]
            if value.name == "native_dropout":
                kept *= 1 if value.args["train"] is False else 1 - value.args["p"]
            elif is_rearrangement(value):
                label = label_after(value, label)
            elif not is_cast(value):
                raise NotFused(f"its probabilities go through {value.op}")
            self._labels[value] = label
        return round(1 - kept, 12)

    def _second_operand(self, matmul: Value, weights: Value, summed: tuple[Axis, ...]) -> tuple[Value, Label, Any]:
        """Labels the second matmul. Returns the values, their label, and the axis of their head size."""
        left, right = _factors(matmul, self._calls)
        if matmul.name not in ("mm", "bmm"):
            raise NotFused("its second matmul adds a term")
        if left in self._labels and right in self._labels:
            raise NotFused("its scores or probabilities are used elsewhere")
        *batch, down, across = self._labels[weights]
        if {*leaves(across if weights is left else down)} != {*leaves(summed)}:
            raise NotFused("its softmax is not along the keys")
        depth = (Axis(matmul.shape[-1 if weights is left else -2]),)
        self._labels[matmul] = (*batch, down, depth) if weights is left else (*batch, depth, across)
        return (right, (*batch, across, depth), depth) if weights is left else (left, (*batch, depth, down), depth)

    def _private_calls(self) -> list[fx.Node]:
        """The calls that make the scores and the probabilities, if nothing else sees those."""
        calls, last = self._calls, self._candidate.last
        own = {value.call for value in self._labels if value.call}
        inner = [value for value in self._labels if value.node and value.node is not last]
        floats = (x for x in inner if x.fake.is_floating_point() and not x.needs_gradient)
        if self._candidate.after[-1].needs_gradient and any(_had_gradient(x, calls) for x in floats):
            raise NotFused("a part of it runs without gradients")
        for value in inner:
            assert value.node
            kind = "probabilities" if value in self._candidate.after else "scores"
            for taker in calls.takers(value.node):
                if taker.op == "output":
                    raise NotFused(f"its {kind} are returned")
                if taker not in own and calls.is_alias(taker, value.node):
                    own.add(taker)
                elif taker not in own and calls.reads(taker, value.node):
                    raise NotFused(f"its {kind} are used elsewhere")
        return [*sorted(own - {last}, key=calls.places.__getitem__), last]
