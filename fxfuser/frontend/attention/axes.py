"""Follows the axes of a tensor through views that permute, merge and split its dimensions.

A label gives the axes that make up each dimension, outermost first. `[B * H, L, S]` may be `((b, h), (l,), (s,))`.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import sympy

from fxfuser.frontend.attention.calls import NotFused, Value

RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze", "alias", "clone"}
_PERMUTES = {"permute", "transpose", "t"}


@dataclass(eq=False)
class Axis:
    """A factor of a dimension. Once any view has split it, it stands for its `parts` in every label."""

    size: sympy.Expr
    parts: tuple["Axis", ...] = ()


Label = tuple[tuple[Axis, ...], ...]


def leaves(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The axes with their splits applied, and without those of size 1."""
    return tuple(leaf for axis in axes if axis.size != 1 for leaf in (leaves(axis.parts) if axis.parts else (axis,)))


def flat(label: Label) -> tuple[Axis, ...]:
    return leaves(axis for dim in label for axis in dim)


def extent(axes: Iterable[Axis]) -> sympy.Expr:
    return sympy.expand(math.prod((axis.size for axis in axes), start=sympy.Integer(1)))


def label_of(value: Value) -> Label:
    """A label with a new axis for each dimension."""
    return tuple((Axis(size),) for size in value.shape)


def _quotient(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
    ratio = a / b if (a / b).is_integer else sympy.cancel(a / b)
    return ratio if ratio.is_integer else None


def reshaped(label: Label, shape: Sequence[sympy.Expr]) -> Label:
    """The label after a reshape, which may split axes."""
    pending, result = list(flat(label)), []
    for size in shape:
        dim = []
        while size != 1:
            axis = pending.pop(0) if pending and size != 0 else None
            if axis and (rest := _quotient(size, axis.size)) is not None:
                dim.append(axis)
                size = rest
            elif axis and (inner := _quotient(axis.size, size)) is not None:
                axis.parts = Axis(size), Axis(inner)
                pending[:0] = axis.parts
            else:
                raise NotFused("a reshape mixes its axes")
        result.append(tuple(dim))
    return tuple(result)


def broadcast(label: Label, shape: Sequence[sympy.Expr]) -> Label:
    """The label of an operand of this shape that is broadcast to `label`."""
    return tuple(() if size == 1 else dim for size, dim in zip(shape, label[len(label) - len(shape) :], strict=True))


def _order(value: Value) -> list[int]:
    rank = value.fake.dim()
    if value.name == "permute":
        return [dim % rank for dim in value.args["dims"]]
    order = list(range(rank))
    if rank > 1:
        a, b = value.args.get("dim0", 0), value.args.get("dim1", 1)
        order[a], order[b] = order[b], order[a]
    return order


def is_rearrangement(value: Value) -> bool:
    """Whether `value` has just the elements of its operand, each once."""
    if value.name in ("expand", "slice"):
        return [size for size in value.shape if size != 1] == [size for size in value.first.shape if size != 1]
    return value.name in RESHAPES | _PERMUTES and value.fake.dtype is value.first.fake.dtype


def label_after(value: Value, label: Label) -> Label:
    """The label of a rearrangement, from that of its operand."""
    return tuple(label[dim] for dim in _order(value)) if value.name in _PERMUTES else reshaped(label, value.shape)


def label_before(value: Value, label: Label) -> Label:
    """The label of the operand of a rearrangement or an `expand`."""
    if value.name in _PERMUTES:
        return tuple(label[_order(value).index(dim)] for dim in range(len(label)))
    return broadcast(label, value.first.shape) if value.name == "expand" else reshaped(label, value.first.shape)
