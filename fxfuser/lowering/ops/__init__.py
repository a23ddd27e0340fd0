"""The op table: how to compute one element of each ATen op that kernels can hold."""

from fxfuser.lowering.ops import constants, movement, pointwise, reductions
from fxfuser.lowering.ops.table import OPS

__all__ = ["OPS", "constants", "movement", "pointwise", "reductions"]
