"""Registration for the op table."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fxfuser.lowering import ir
from fxfuser.lowering.ir import Scalar, Unsupported, Value
from fxfuser.runtime.dtypes import DType

aten = torch.ops.aten

# Rough instruction counts for one element. Only TRIVIAL ops are recomputed in a second kernel.
TRIVIAL, MODERATE, HEAVY = 1, 10, 30


@dataclass(frozen=True)
class Op:
    lower: Callable[..., Value]
    """Takes an `Element`, then the op's own arguments. Its result is rounded to the op's dtype."""
    cost: int
    shape_only: tuple[int, ...]
    """The positions of tensor arguments whose values are not read."""
    is_scan: bool


OPS: dict[Any, Op] = {}

Lowering = TypeVar("Lowering", bound=Callable[..., Value])


def op(
    *overloads: Any, cost: int = TRIVIAL, shape_only: tuple[int, ...] = (), is_scan: bool = False
) -> Callable[[Lowering], Lowering]:
    def register(lower: Lowering) -> Lowering:
        OPS.update(dict.fromkeys(overloads, Op(lower, cost, shape_only, is_scan)))
        return lower

    return register


def fitting(value: Scalar, dtype: DType) -> Value:
    """A constant that eager converts with an overflow check. PyTorch is left to raise its own error."""
    result = ir.constant(value, dtype)
    if dtype.is_float:
        fits = not math.isfinite(value) or abs(value) <= torch.finfo(dtype.torch).max
    else:
        fits = dtype is DType.boolean or (math.isfinite(value) and result.value == int(value))
    if not fits:
        raise Unsupported(f"{value} does not fit {dtype}")
    return result
