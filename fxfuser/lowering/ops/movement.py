"""Ops that choose which element to read: joins, padding and writes into a view."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from fxfuser.core.layout import Layout
from fxfuser.core.sizes import Size, at_most, greatest, least, quotient
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Number, Unsupported, Value, in_range, where
from fxfuser.lowering.ir.index import ZERO, Index, address, coordinates, dense
from fxfuser.lowering.ops.element import Element
from fxfuser.lowering.ops.table import aten, fitting, op
from fxfuser.partition.graph import HostNumber, Node

SCATTERED_VIEWS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
# Every element tests every piece, so a join of many is better left to one copy for each.
_MOST_PIECES = 32


def _replaced(items: Sequence[Index], position: int, item: Index) -> list[Index]:
    return [item if k == position % len(items) else other for k, other in enumerate(items)]


def _join(element: Element, dim: int, pieces: Sequence[tuple[Node, Size]], stacked: bool) -> Value:
    if len(pieces) > _MOST_PIECES:
        raise Unsupported(f"it joins more than {_MOST_PIECES} tensors")
    at, dim = element.coordinates, dim % len(element.coordinates)
    choices: list[tuple[Value, Value]] = []
    start: Size = 0
    for piece, length in pieces:
        inside = in_range(at[dim], start, start + length)
        if inside is not ir.FALSE:
            # Among equal pieces a remainder is as good as a difference, and it keeps the index simple.
            is_even = None not in (quotient(start, length), quotient(element.layout.sizes[dim], length))
            along = at[dim] % length if is_even else at[dim] - start
            within = at[:dim] + at[dim + 1 :] if stacked else _replaced(at, dim, along)
            # Neighbours read the same place of each piece, so a guard would save nothing, and rule out vector loads.
            when = ir.TRUE if stacked and element.layout.strides[dim] == 1 else inside
            choices.append((inside, element.read_at(piece, within, when).to(element.dtype)))
        start += length
    value = choices.pop()[1] if choices else ir.constant(0, element.dtype)
    for inside, choice in reversed(choices):
        value = where(inside, choice, value)
    return value


@op(aten.cat.default)
def cat(element: Element, tensors: Sequence[Node], dim: int = 0) -> Value:
    return _join(element, dim, [(t, t.layout.sizes[dim]) for t in tensors if t.layout.numel != 0], stacked=False)


@op(aten.stack.default)
def stack(element: Element, tensors: Sequence[Node], dim: int = 0) -> Value:
    return _join(element, dim, [(tensor, 1) for tensor in tensors], stacked=True)


@op(aten.constant_pad_nd.default)
def constant_pad_nd(element: Element, x: Node, pad: Sequence[int], value: Number = 0) -> Value:
    sizes = x.layout.sizes
    before = [0] * (len(sizes) - len(pad) // 2) + list(reversed(pad[::2]))
    at = [coordinate - shift for coordinate, shift in zip(element.coordinates, before, strict=True)]
    inside = ir.all_of(in_range(coordinate, 0, size) for coordinate, size in zip(at, sizes, strict=True))
    return where(inside, element.read_at(x, at, inside), fitting(value, element.dtype))


@op(aten.flip.default)
def flip(element: Element, x: Node, dims: Sequence[int]) -> Value:
    at = element.coordinates
    for dim in dims if at else ():
        at = _replaced(at, dim, at[dim] * -1 + (x.layout.sizes[dim] - 1))
    return element.read_at(x, at)


@op(aten.repeat.default)
def repeat(element: Element, x: Node, repeats: Sequence[int]) -> Value:
    at = element.coordinates[len(repeats) - len(x.layout.sizes) :]
    return element.read_at(x, [coordinate % size for coordinate, size in zip(at, x.layout.sizes, strict=True)])


def _triangle(lower: bool, element: Element, x: Node, diagonal: int = 0) -> Value:
    *_, row, col = element.coordinates
    above = col - row
    kept = in_range(above, above.low, diagonal + 1) if lower else in_range(above, diagonal, above.high + 1)
    return where(kept, element.read(x), 0)


op(aten.tril.default)(functools.partial(_triangle, True))
op(aten.triu.default)(functools.partial(_triangle, False))


@op(aten.roll.default)
def roll(element: Element, x: Node, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    at, sizes = element.coordinates, x.layout.sizes
    if not dims:
        flat = dense(sizes)
        return element.read_at(x, coordinates((address(at, flat) - shifts[0]) % flat.numel, flat))
    for shift, dim in zip(shifts, dims, strict=True):
        at = _replaced(at, dim, (at[dim] - shift) % sizes[dim])
    return element.read_at(x, at)


def _start(position: Size | HostNumber | None, size: Size) -> Size:
    """A Python index, which may be negative, as a position from the front."""
    if isinstance(position, HostNumber):
        raise Unsupported("its position is not known before it runs")
    if position is None:
        return 0
    is_negative = least(1, greatest(0, -position))
    return greatest(0, position + size * is_negative)


def _overlay(element: Element, x: Node, source: Node, at: Sequence[Index], conditions: Iterable[Value]) -> Value:
    """`x`, with `source` in place of the elements at which all `conditions` hold."""
    inside = ir.all_of(conditions) if source.layout.numel != 0 else ir.FALSE
    return where(inside, element.read_at(source, at, inside).to(element.dtype), element.read(x))


@op(aten.slice_scatter.default)
def slice_scatter(
    element: Element, x: Node, source: Node, dim: int = 0, start: Size | None = None, end: Any = None, step: Size = 1
) -> Value:
    distance = element.coordinates[dim] - _start(start, x.layout.sizes[dim])
    inside = in_range(distance, 0, source.layout.sizes[dim] * step), in_range(distance % step, 0, 1)
    return _overlay(element, x, source, _replaced(element.coordinates, dim, distance // step), inside)


@op(aten.select_scatter.default)
def select_scatter(element: Element, x: Node, source: Node, dim: int, index: Size) -> Value:
    at, position = list(element.coordinates), _start(index, x.layout.sizes[dim])
    inside = in_range(at.pop(dim), position, position + 1)
    return _overlay(element, x, source, at, [inside])


@op(aten.diagonal_scatter.default)
def diagonal_scatter(element: Element, x: Node, source: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    at = element.coordinates
    row, col = at[dim1], at[dim2]
    others = [coordinate for dim, coordinate in enumerate(at) if dim not in (dim1 % len(at), dim2 % len(at))]
    return _overlay(
        element, x, source, [*others, row if offset >= 0 else col], [in_range(col - row, offset, offset + 1)]
    )


@op(aten.as_strided_scatter.default)
def as_strided_scatter(
    element: Element, x: Node, source: Node, size: Sequence[Size], stride: Sequence[Size], offset: Size | None = None
) -> Value:
    part = Layout(tuple(size), tuple(stride), 0 if offset is None else offset)
    starts_its_storage = x.layout.offset == x.tensor.storage_offset == 0
    if not (
        starts_its_storage
        and part.is_nested
        and x.layout == element.layout
        and at_most(part.offset + part.span, x.layout.span)
    ):
        raise Unsupported("it writes beyond its operand, or to one place twice")
    at, rest = [ZERO] * len(size), element.offset - part.offset
    for dim in part.memory_order:
        at[dim], rest = rest // stride[dim], rest % stride[dim]
    return _overlay(
        element, x, source, at, [*(in_range(c, 0, n) for c, n in zip(at, size, strict=True)), in_range(rest, 0, 1)]
    )
