"""Groups the axes of an attention into the batch and the heads, and finds the heads that share their keys."""

from collections.abc import Sequence
from typing import NamedTuple

from fxfuser.core.torch_internals import typical_value
from fxfuser.frontend.attention.axes import Axis, flat, leaves
from fxfuser.frontend.attention.matching import Operand


class Heads(NamedTuple):
    batch: tuple[Axis, ...]
    own: tuple[Axis, ...]
    """The axes of the heads that have their own keys."""
    sharing: tuple[Axis, ...]
    """The axes, inside those, along which the keys and values are repeated."""

    @property
    def all(self) -> tuple[Axis, ...]:
        return (*self.own, *self.sharing)

    def repeated(self) -> "Heads":
        """The same heads, each with a copy of its keys."""
        return Heads(self.batch, self.all, ())


def split_off_sharing(axes: Sequence[Axis], *operands: Operand) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """Splits `axes` after the last that one of `operands` has."""
    axes, present = leaves(axes), {axis for operand in operands for axis in flat(operand.label)}
    count = max((k + 1 for k, axis in enumerate(axes) if axis in present), default=0)
    return axes[:count], axes[count:]


def heads_of(outer: Sequence[Axis], rows: Sequence[Axis], query: Operand, key: Operand, value: Operand) -> Heads:
    """Any grouping is right. This one needs no copy of the usual layouts, before the kernel or after it."""
    own, sharing = split_off_sharing(outer, key, value)
    if len(own) == 1 and not (rows and _outwards(query, own[0]) < _outwards(query, rows[-1])):
        return Heads(own, (), sharing)
    return Heads(own[:-1], own[-1:], sharing)


def _outwards(operand: Operand, axis: Axis) -> tuple[int, int]:
    """A key that orders the axes of `operand` by their strides."""
    for stride, axes in zip(operand.value.fake.stride(), map(leaves, operand.label), strict=True):
        if axis in axes:
            return typical_value(stride), -axes.index(axis)
    return 0, 0
