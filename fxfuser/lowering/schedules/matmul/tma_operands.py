"""Decides whether TMA can copy a matmul's operands, and describes them as its tensor maps do."""

import functools
from typing import NamedTuple

from fxfuser.core.layout import Layout
from fxfuser.core.sizes import quotient, typical
from fxfuser.language.primitives import VECTOR_BYTES
from fxfuser.lowering import ir
from fxfuser.lowering.ir.index import Var
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.schedules.matmul.problem import Problem, Quantized
from fxfuser.partition.graph import Node

STEP = 128
"""The columns that one iteration multiplies."""
# In `wgmma`'s operand, each thread of a quad has two of every eight columns.
_RUNS = (STEP, 64, 32, 16, 8)
_MOST_COORDINATE = 2**31 - 1


class Matrix(NamedTuple):
    """The part of a buffer that a tensor map describes."""

    buffer: Node
    layout: Layout


class TmaOperands(NamedTuple):
    """A problem's operands, for the kernel that uses TMA and `wgmma`."""

    x: Matrix
    stored: Matrix
    is_transposed: bool
    """Whether the stored rows run along `n`."""
    weights: Quantized
    run: int
    """How many neighbouring columns have the same scales and zero points."""


@functools.lru_cache(maxsize=64)
def tma_operands(problem: Problem, sizes: SizeClass) -> TmaOperands | None:
    """None unless `x` and the stored bytes are matrices with aligned rows, and scales serve whole runs of columns."""
    weights, n = problem.weights, problem.n
    if not isinstance(weights, Quantized) or weights.values.is_words or sizes.is_wide:
        return None
    stored, along = weights.values.stored, weights.values.along
    x, plain = _matrix(problem.x, problem.m, problem.k, sizes), _matrix(stored, n, along, sizes)
    matrix, run = plain or _matrix(stored, along, n, sizes), _run(problem, weights, sizes)
    return TmaOperands(x, matrix, plain is None, weights, run) if x and matrix and run else None


def _matrix(value: ir.Value, outer: Var, inner: Var, sizes: SizeClass) -> Matrix | None:
    if not isinstance(value, ir.Load) or value.operands:
        return None
    strides, offset = dict(value.index.terms), value.index.constant
    if strides.keys() != {outer, inner} or strides[inner] != 1 or typical(strides[outer]) < typical(inner.extent):
        return None
    if any(quotient(sizes.factored(n), VECTOR_BYTES // value.dtype.itemsize) is None for n in (strides[outer], offset)):
        return None
    if max(typical(outer.extent), typical(inner.extent)) > _MOST_COORDINATE:
        return None
    return Matrix(value.buffer, Layout((outer.extent, inner.extent), (strides[outer], 1), offset))


def _run(problem: Problem, weights: Quantized, sizes: SizeClass) -> int | None:
    moving = [value for value in weights.other_values if isinstance(value, ir.Indexed) and problem.k in value.variables]
    if not all(isinstance(value, ir.Load) and not value.operands for value in moving):
        return None
    nest = problem.nest(sizes, *moving)
    return next((run for run in _RUNS if not Vector(nest, problem.k, run).varying), None)
