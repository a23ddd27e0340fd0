"""Ops that choose which element to read: lookups, joins, padding and writes into a view."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from fxfuser.lowering import ir
from fxfuser.lowering.element import Element
from fxfuser.lowering.index import ZERO, Index
from fxfuser.lowering.ir import Scalar, Unsupported, Value, in_range, where
from fxfuser.lowering.ops.table import MODERATE, aten, fitting, op
from fxfuser.partition.graph import Node
from fxfuser.partition.layout import Layout
from fxfuser.partition.sizes import Size, quotient, static
from fxfuser.partition.updates import SCATTERED_VIEWS
from fxfuser.runtime.dtypes import DType

# Every element tests every piece, so a join of many is better left to one copy for each.
_MOST_PIECES = 32


def _replaced(items: Sequence[Index], position: int, item: Index) -> list[Index]:
    return [item if k == position % len(items) else other for k, other in enumerate(items)]


def _indices(element: Element, indices: Node, dims: Sequence[int] | None = None) -> Value:
    if indices.tensor.dtype not in (torch.int64, torch.int32):
        raise Unsupported("its indices are a mask, or not integers")
    return element.read(indices, DType.i64, dims)


@op(aten.embedding.default, cost=MODERATE)
def embedding(element: Element, weight: Node, indices: Node, *training_options: Any) -> Value:
    row = _indices(element, indices, range(len(indices.layout.sizes)))
    return element.read_at(weight, [element.lookup(row, weight.layout.sizes[0]), element.coordinates[-1]])


@op(aten.index.Tensor, cost=MODERATE)
def index(element: Element, x: Node, indices: Sequence[Node | None]) -> Value:
    indexed = {dim: tensor for dim, tensor in enumerate(indices) if tensor is not None}
    rank = max(len(tensor.layout.sizes) for tensor in indexed.values())
    # The index tensors broadcast to `rank` dimensions. These lead the result, unless the indexed ones adjoin.
    first = min(indexed) if max(indexed) - min(indexed) == len(indexed) - 1 else 0
    sliced = iter(element.coordinates[:first] + element.coordinates[first + rank :])

    def coordinate(dim: int, size: Size) -> Index:
        if dim not in indexed:
            return next(sliced)
        dims = range(first + rank - len(indexed[dim].layout.sizes), first + rank)
        return element.lookup(_indices(element, indexed[dim], dims), size, wraps=True)

    return element.read_at(x, [coordinate(dim, size) for dim, size in enumerate(x.layout.sizes)])


def _along(element: Element, x: Node, dim: int, position: Value) -> Value:
    if not x.layout.sizes or not element.layout.sizes:
        raise Unsupported("it indexes a scalar")
    return element.read_at(x, _replaced(element.coordinates, dim, element.lookup(position, x.layout.sizes[dim])))


@op(aten.gather.default, cost=MODERATE)
def gather(element: Element, x: Node, dim: int, indices: Node, sparse_grad: bool = False) -> Value:
    return _along(element, x, dim, _indices(element, indices))


@op(aten.index_select.default, cost=MODERATE)
def index_select(element: Element, x: Node, dim: int, indices: Node) -> Value:
    if not x.layout.sizes:
        raise Unsupported("it indexes a scalar")
    return _along(element, x, dim, _indices(element, indices, [dim] * len(indices.layout.sizes)))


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
            choices.append((inside, element.read_at(piece, within, inside).to(element.dtype)))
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


def _all(conditions: Sequence[Value]) -> Value:
    return functools.reduce(operator.and_, conditions, ir.TRUE)


@op(aten.constant_pad_nd.default)
def constant_pad_nd(element: Element, x: Node, pad: Sequence[int], value: Scalar = 0) -> Value:
    sizes = x.layout.sizes
    before = [0] * (len(sizes) - len(pad) // 2) + list(reversed(pad[::2]))
    at = [coordinate - shift for coordinate, shift in zip(element.coordinates, before, strict=True)]
    inside = _all([in_range(coordinate, 0, size) for coordinate, size in zip(at, sizes, strict=True)])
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


@functools.lru_cache(maxsize=1024)
def _view_of(layout: Layout, view: Any, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> Layout:
    sizes, strides = ([static(size) for size in part] for part in (layout.sizes, layout.strides))
    result = view(torch.empty_strided(sizes, strides, device="meta"), *args, **dict(kwargs))
    return Layout(tuple(result.shape), result.stride(), result.storage_offset())


def _scatter(view: Any, element: Element, x: Node, source: Node, *args: Any, **kwargs: Any) -> Value:
    """`x`, with `source` in place of one of its views."""
    part = _view_of(element.layout, view, args, tuple(kwargs.items()))
    if part.numel == 0:
        return element.read(x)
    at, rest = [ZERO] * len(part.sizes), element.offset - part.offset
    for dim in part.memory_order:
        at[dim], rest = rest // part.strides[dim], rest % part.strides[dim]
    inside = _all([*(in_range(c, 0, size) for c, size in zip(at, part.sizes, strict=True)), in_range(rest, 0, 1)])
    if not part.is_nested or source.layout.sizes != part.sizes:
        raise Unsupported("its source does not match the view")
    return where(inside, element.read_at(source, at, inside).to(element.dtype), element.read(x))


for _overload, _view in SCATTERED_VIEWS.items():
    op(_overload)(functools.partial(_scatter, _view))
