"""The op table: how to compute one element of each ATen op that kernels can hold."""

from fxfuser.lowering.ops import (
    activations,
    bags,
    constants,
    lookups,
    matmuls,
    movement,
    pointwise,
    pooling,
    reductions,
    resampling,
    scans,
    scatters,
    sparse,
)
from fxfuser.lowering.ops.table import OPS

__all__ = [
    "OPS",
    "activations",
    "bags",
    "constants",
    "lookups",
    "matmuls",
    "movement",
    "pointwise",
    "pooling",
    "reductions",
    "resampling",
    "scans",
    "scatters",
    "sparse",
]
