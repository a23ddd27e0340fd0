"""Ops that make a tensor from numbers alone."""

import functools
from typing import Any

from fxfuser.lowering import ir
from fxfuser.lowering.element import Element
from fxfuser.lowering.ir import Scalar, Value
from fxfuser.lowering.ops.table import aten, fitting, op
from fxfuser.partition.graph import Node
from fxfuser.runtime.dtypes import DType


@op(aten.full.default, aten.scalar_tensor.default)
@op(aten.full_like.default, aten.new_full.default, aten.fill.Scalar, aten.fill.Tensor, shape_only=(0,))
def full(element: Element, *arguments: Any, **options: Any) -> Value:
    value = arguments[-1]
    return element.read(value) if isinstance(value, Node) else fitting(value, element.dtype)


def _filled(value: int, element: Element, *shape: Any, **options: Any) -> Value:
    return ir.constant(value, element.dtype)


for _value, _name in enumerate(("zeros", "ones")):
    op(getattr(aten, _name).default)(functools.partial(_filled, _value))
    _like = (getattr(aten, f"{_name}_like").default, getattr(aten, f"new_{_name}").default)
    op(*_like, shape_only=(0,))(functools.partial(_filled, _value))


@op(aten.arange.start, aten.arange.start_step)
def arange(element: Element, start: Scalar, end: Scalar, step: Scalar = 1, **options: Any) -> Value:
    (count,) = element.coordinates
    if element.dtype.is_float:
        dtype = DType.f64 if element.dtype is DType.f64 else DType.f32
        return ir.apply("fma", ir.position(count).to(dtype), step, start)
    return ir.position(count * int(step) + int(start))


@op(aten.arange.default)
def arange_from_zero(element: Element, end: Scalar, **options: Any) -> Value:
    return ir.position(element.coordinates[0])
