"""The op table's entries, and the decorator that registers them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fxfuser.core.layout import Layout
from fxfuser.language.dtypes import DType
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Number, Scalar, Unsupported, Value
from fxfuser.partition.graph import Node

aten, prims = torch.ops.aten, torch.ops.prims

# Rough instruction counts for one element. Only TRIVIAL ops are recomputed in a second kernel.
TRIVIAL, MODERATE, HEAVY = 1, 10, 30


@dataclass(frozen=True)
class Op:
    """All that lowering knows of one ATen op."""

    lower: Callable[..., Value]
    """Takes an `Element`, then the op's own arguments. Its result is rounded to the op's dtype."""
    cost: int
    shape_only: tuple[int, ...]
    """The positions of tensor arguments whose values are not read."""
    is_scan: bool
    scatters: Callable[..., Layout] | None
    """For a scatter: takes the op's arguments, and gives the layout of the elements that it sends."""

    def domain(self, node: Node) -> Layout:
        """The elements that a kernel visits to compute all of `node`."""
        return self.scatters(*node.args, **node.kwargs) if self.scatters else node.layout


class StandIn:
    """A key of the op table that takes the place of `op`, and goes by its name."""

    op: Any

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "namespace", "overloadpacket", "tags"):
            raise AttributeError(name)
        return getattr(self.op, name)

    def __str__(self) -> str:
        return str(self.op)


@dataclass(frozen=True)
class Result(StandIn):
    """One result of an op that has several, as an op of its own."""

    op: Any
    position: int

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.op(*args, **kwargs)[self.position]


OPS: dict[Any, Op] = {}

Lowering = TypeVar("Lowering", bound=Callable[..., Value])


def op(
    *overloads: Any,
    cost: int = TRIVIAL,
    shape_only: tuple[int, ...] = (),
    is_scan: bool = False,
    scatters: Callable[..., Layout] | None = None,
) -> Callable[[Lowering], Lowering]:
    """Registers a function as the way to compute one element of each of `overloads`."""

    def register(lower: Lowering) -> Lowering:
        OPS.update(dict.fromkeys(overloads, Op(lower, cost, shape_only, is_scan, scatters)))
        return lower

    return register


def is_cheap(node: Node) -> bool:
    """Whether several kernels may each compute `node`."""
    return OPS[node.target].cost == TRIVIAL and not node.updates_in_place


def fitting(value: Number, dtype: DType) -> Value:
    """`value` as `dtype`. One that overflows is `Unsupported`, so that PyTorch raises its own error."""
    if not isinstance(value, Scalar):
        return ir.number(value, dtype)
    result = ir.constant(value, dtype)
    if dtype.is_float8:  # Some have no infinity, and one has no sign.
        fits = math.isnan(value) or torch.finfo(dtype.torch).min <= value <= torch.finfo(dtype.torch).max
    elif dtype.is_float:
        fits = not math.isfinite(value) or abs(value) <= torch.finfo(dtype.torch).max
    else:
        fits = dtype is DType.boolean or (math.isfinite(value) and result.value == int(value))
    if not fits:
        raise Unsupported(f"{value} does not fit {dtype}")
    return result
