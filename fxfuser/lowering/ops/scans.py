"""Scans: running sums, products, extremes and log-sum-exps."""

import functools
from collections.abc import Callable
from typing import Any

from fxfuser.core.sizes import at_most
from fxfuser.language.dtypes import DType
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Unsupported, Value, where
from fxfuser.lowering.ir.index import Index
from fxfuser.lowering.ops.element import Element, Running
from fxfuser.lowering.ops.table import HEAVY, MODERATE, Result, aten, op
from fxfuser.partition.graph import Node


def _is_trivial(x: Node, dim: int) -> bool:
    return not x.layout.sizes or x.layout.sizes[dim] == 1


def _accumulate(kind: str, element: Element, x: Node, dim: int, dtype: Any = None) -> Value:
    if element.dtype is DType.boolean or (kind == "logsumexp" and not element.dtype.is_float):
        raise Unsupported(f"it is not defined for {str(element.dtype.torch).removeprefix('torch.')}")
    if _is_trivial(x, dim):
        return element.read(x)
    return element.scan(x, dim, lambda term, position, running: running(kind, term.to(element.dtype).widened()))


op(aten.cumsum.default, cost=MODERATE, is_scan=True)(functools.partial(_accumulate, "sum"))
op(aten.cumprod.default, cost=MODERATE, is_scan=True)(functools.partial(_accumulate, "prod"))
op(aten.logcumsumexp.default, cost=HEAVY, is_scan=True)(functools.partial(_accumulate, "logsumexp"))


def _latest_extreme(kind: str, term: Value, position: Index, running: Running) -> Value:
    """Twice the position of the extreme so far, plus its sign bit. The last of equals wins, and NaN beats numbers."""
    key = ir.position(position).to(DType.i32 if at_most(position.high, 2**30 - 1) else DType.i64) * 2
    wins = term.eq(running(kind, term))
    if term.dtype.is_float:
        wins |= term.ne(term)
        key += (ir.bitcast(term, DType[f"i{term.dtype.bits}"]) < 0).to(key.dtype)
    return running("max", where(wins, key, 0))


def _extreme(kind: str, term: Value, position: Index, running: Running) -> Value:
    extreme = running(kind, term)
    if not term.dtype.is_float:
        return extreme
    # Zeros of both signs are equal, so the last one gives its sign.
    is_negative = (_latest_extreme(kind, term, position, running) & 1).ne(0)
    return where(extreme.eq(0), where(is_negative, ir.constant(-0.0, term.dtype), 0.0), extreme)


def _position_of_extreme(kind: str, term: Value, position: Index, running: Running) -> Value:
    return _latest_extreme(kind, term, position, running) >> 1


def _running_extreme(formula: Callable[..., Value], kind: str, element: Element, x: Node, dim: int) -> Value:
    if _is_trivial(x, dim):
        return element.read(x) if formula is _extreme else ir.constant(0, element.dtype)
    return element.scan(x, dim, lambda term, position, running: formula(kind, term.widened(), position, running))


for _kind, _overload in {"max": aten.cummax.default, "min": aten.cummin.default}.items():
    for _position, _formula in enumerate((_extreme, _position_of_extreme)):
        op(Result(_overload, _position), cost=MODERATE, is_scan=True)(
            functools.partial(_running_extreme, _formula, _kind)
        )
