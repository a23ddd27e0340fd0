"""Reductions."""

import functools
from collections.abc import Sequence
from typing import Any

from fxfuser.core.sizes import at_most, product
from fxfuser.language.dtypes import DType
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Number, Scalar, Unsupported, Value, where
from fxfuser.lowering.ir.index import Index
from fxfuser.lowering.ops.element import Element, dtype_of, identity
from fxfuser.lowering.ops.table import MODERATE, aten, op
from fxfuser.partition.graph import Node

Dims = int | Sequence[int] | None

_LOW_WORD = 0xFFFFFFFF
_FREE_BITS = {DType.bf16: 16, DType.f16: 13, DType.i16: 16, DType.i8: 23, DType.u8: 23}


def _dims(x: Node, dim: Dims) -> list[int]:
    """The dimensions to reduce. If none are given, that is all of them."""
    rank = len(x.layout.sizes)
    given = [dim] if isinstance(dim, int) else dim or range(rank)
    return [d % rank for d in given] if rank else []


def _reduce(kind: str, element: Element, x: Node, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    if element.dtype is DType.boolean:
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    return element.reduce(kind, x, _dims(x, dim), element.dtype)


for _kind, _overloads in {
    "sum": (aten.sum.default, aten.sum.dim_IntList),
    "prod": (aten.prod.default, aten.prod.dim_int),
    "max": (aten.amax.default, aten.max.default),
    "min": (aten.amin.default, aten.min.default),
}.items():
    op(*_overloads, cost=MODERATE)(functools.partial(_reduce, _kind))


def _test(kind: str, element: Element, x: Node, dim: Dims = None, keepdim: bool = False) -> Value:
    """Computes `any` or `all`. Unlike other reductions, these take an empty list to mean no dimensions."""
    return element.reduce(kind, x, [] if dim in ([], ()) else _dims(x, dim), DType.boolean)


op(aten.any.default, aten.any.dim, aten.any.dims, cost=MODERATE)(functools.partial(_test, "max"))
op(aten.all.default, aten.all.dim, aten.all.dims, cost=MODERATE)(functools.partial(_test, "min"))


@op(aten.mean.default, aten.mean.dim, cost=MODERATE)
def mean(element: Element, x: Node, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    total = _reduce("sum", element, x, dim)
    # A true division makes the mean of equal values that value, so that their norm is zero.
    return total / _count(x, dim).to(total.dtype)


def _count(x: Node, dim: Dims) -> Value:
    return ir.position(Index.of(product(x.layout.sizes[d] for d in _dims(x, dim))))


@op(aten.var.correction, cost=MODERATE)
def var(element: Element, x: Node, dim: Dims = None, correction: Number | None = None, keepdim: bool = False) -> Value:
    """Computes the variance from squares around the mean, so that a large common offset cancels nothing."""
    if not dtype_of(x).is_float:
        raise Unsupported("it is defined only for floats")
    centre = mean(element, x, dim)

    def square(value: Value, position: Index) -> Value:
        return (value.widened() - centre) * (value.widened() - centre)

    squares, count = element.reduce("sum", x, _dims(x, dim), centre.dtype, square), _count(x, dim).to(centre.dtype)
    correction = 1 if correction is None else correction
    if correction == 0 or count is ir.constant(0, count.dtype):
        return squares / count
    if isinstance(count, ir.Constant) and isinstance(correction, Scalar):
        return squares / max(0, count.value - correction)
    return squares / ir.apply("maximum", count - correction, 0)


def _position_of_extreme(kind: str, element: Element, x: Node, dim: int | None = None, keepdim: bool = False) -> Value:
    """Computes `argmax` or `argmin`. The first of equals wins, and NaN beats every number."""
    dims, dtype = _dims(x, dim), dtype_of(x)
    length = product(x.layout.sizes[d] for d in dims)
    if dtype.bits == 64 or dtype is DType.u32 or not at_most(length, _LOW_WORD):
        extreme = element.reduce(kind, x, dims, dtype)

        def position_if_extreme(value: Value, position: Index) -> Value:
            wins = value.widened().eq(extreme) | value.ne(value)
            return where(wins, ir.position(position), identity("min", DType.i64))

        return element.reduce("min", x, dims, DType.i64, position_if_extreme)

    # A narrow type leaves the low bits of its rank free, and one word compares in a quarter of the instructions.
    free = _FREE_BITS.get(dtype, 0)
    is_narrow = free > 0 and at_most(length, 1 << free)
    low_bits = (1 << free) - 1 if is_narrow else _LOW_WORD

    def rank_and_position(value: Value, position: Index) -> Value:
        """Packs a value's rank and its position into one integer, so that a single pass finds the winner."""
        rank = value.to(DType.i32) << free if is_narrow else value.to(DType.i32)
        if dtype.is_float:
            bits = ir.bitcast(value.widened() + 0.0, DType.i32)  # Zeros of both signs tie.
            rank = where(bits < 0, bits ^ 0x7FFFFFFF, bits)
        rank = rank if kind == "max" else ~rank
        rank = where(value.ne(value), 0x7FFFFFFF, rank) if dtype.is_float else rank
        if is_narrow:
            return (rank | low_bits) ^ ir.position(position).to(DType.i32)
        return rank.to(DType.i64) << 32 | (_LOW_WORD - ir.position(position))

    return ~element.reduce("max", x, dims, DType.i32 if is_narrow else DType.i64, rank_and_position) & low_bits


op(aten.argmax.default, cost=MODERATE)(functools.partial(_position_of_extreme, "max"))
op(aten.argmin.default, cost=MODERATE)(functools.partial(_position_of_extreme, "min"))
