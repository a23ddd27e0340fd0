"""Interpolation along one axis: nearest, linear and cubic, with the arithmetic of eager's CUDA kernels.

A backward visits the outputs that can have read each element, so it needs no atomics and its bits never vary.
"""

import functools
import math
import operator
from dataclasses import dataclass
from fractions import Fraction

from fxfuser.core.sizes import Size, ceil_div, greatest
from fxfuser.custom_ops.resampling import RESAMPLE, RESAMPLE_BACKWARD
from fxfuser.language.dtypes import DType
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Value, apply, in_range, where
from fxfuser.lowering.ir.index import Index
from fxfuser.lowering.ops.element import Element
from fxfuser.lowering.ops.table import MODERATE, op
from fxfuser.partition.graph import Node

LONGEST_AXIS = 1 << 21
"""Along a longer axis, float32 can misplace an output by a whole element, and the backward would overlook it."""

# An input `i` is read by the outputs whose source lies in `[i - before, i + after)`.
_REACH = {"nearest": (0, 1), "nearest-exact": (0, 1), "linear": (1, 1), "cubic": (2, 2)}
_CUBIC_SLOPE = -0.75
_LARGEST_DENOMINATOR = 64


def _as_i32(at: Index) -> Value:
    return ir.position(at).to(DType.i32)


@dataclass(frozen=True)
class _Axis:
    """How `outputs` elements are made from `inputs`."""

    inputs: Size
    outputs: Size
    mode: str
    align_corners: bool
    factor: float | None

    def _scale(self, dtype: DType) -> Value:
        """The distance between two outputs, in inputs."""
        if self.factor and not self.align_corners:
            return ir.constant(1 / self.factor, dtype)
        outputs, inputs = self._ratio()
        if self.align_corners:
            outputs, inputs = greatest(outputs, 1), self.inputs - 1
        if isinstance(inputs, int) and isinstance(outputs, int):
            return ir.constant(inputs / outputs, dtype)
        return ir.number(inputs, dtype) / ir.number(outputs, dtype)

    def _ratio(self) -> tuple[Size, Size]:
        """How many outputs go with how many inputs, by their counts alone."""
        return (self.outputs - 1, greatest(self.inputs - 1, 1)) if self.align_corners else (self.outputs, self.inputs)

    def taps(self, output: Index, dtype: DType) -> list[tuple[Value, Value | None]]:
        """The inputs that an output reads, each with its weight unless that is one."""
        last = ir.number(self.inputs - 1, DType.i32)
        if self.mode.startswith("nearest"):
            at = _as_i32(output).to(DType.f32)
            source = (at + 0.5 if self.mode == "nearest-exact" else at) * self._scale(DType.f32)
            return [(apply("minimum", source.to(DType.i32), last), None)]
        at, scale = _as_i32(output).to(dtype), self._scale(dtype)
        source = scale * at if self.align_corners else apply("fma", scale, at + 0.5, -0.5)
        if self.mode == "linear":
            source = where(source < 0, 0, source)
            left = source.to(DType.i32)
            part = source - left.to(dtype)
            return [(left, 1 - part), (apply("minimum", left + 1, last), part)]
        floor = apply("floor", source)
        part, left = source - floor, floor.to(DType.i32)
        weights = (_far(part + 1), _near(part), _near(1 - part), _far(1 - part + 1))
        return [(apply("maximum", apply("minimum", left + k, last), 0), w) for k, w in enumerate(weights, -1)]

    def readers(self, at: Index) -> tuple[Index, Size]:
        """The first output that can read the input `at`, and how many from there on can. Some may not exist."""
        (before, after), (outputs, inputs), drift = _REACH[self.mode], self._ratio(), 0
        count = ceil_div((before + after) * outputs, inputs)
        if self.factor and not self.align_corners:
            count = math.ceil((before + after) * Fraction(self.factor))
            if Fraction(self.factor).denominator <= _LARGEST_DENOMINATOR:
                outputs, inputs = self.factor.as_integer_ratio()
            else:  # The count of outputs was rounded down, so by the counts an output lies up to one too early.
                drift = 1
        margin = 1  # For the rounding of a source. A scale that is a power of two has none.
        if isinstance(outputs, int) and isinstance(inputs, int) and self.inputs != 1:
            outputs, inputs = Fraction(outputs, inputs).as_integer_ratio()
            margin = int(drift or (outputs * inputs).bit_count() != 1)
        # In halves of an element: where the centres of an output and of an input count as lying.
        is_centred = not self.align_corners and self.mode != "nearest"
        output_centre, input_centre = int(is_centred), int(is_centred and self.mode != "nearest-exact")
        lowest = (at * 2 + (input_centre - 2 * before)) * outputs - output_centre * inputs
        return (lowest + (2 * inputs - 1)) // (2 * inputs) - margin, count + 2 * margin + drift


def _near(distance: Value) -> Value:
    """The cubic weight of an input up to one element away."""
    return ((_CUBIC_SLOPE + 2) * distance - (_CUBIC_SLOPE + 3)) * distance * distance + 1


def _far(distance: Value) -> Value:
    """The cubic weight of an input from one to two elements away."""
    return ((_CUBIC_SLOPE * distance - 5 * _CUBIC_SLOPE) * distance + 8 * _CUBIC_SLOPE) * distance - 4 * _CUBIC_SLOPE


def _beside(element: Element, dim: int, at: Index) -> list[Index]:
    return [at if axis == dim else own for axis, own in enumerate(element.coordinates)]


@op(RESAMPLE, cost=MODERATE)
def resample(element: Element, x: Node, dim: int, size: Size, mode: str, align: bool, factor: float | None) -> Value:
    axis = _Axis(x.layout.sizes[dim], element.layout.sizes[dim], mode, align, factor)
    terms = []
    for source, weight in axis.taps(element.coordinates[dim], element.dtype.wide):
        value = element.read_at(x, _beside(element, dim, element.lookup(source, axis.inputs)))
        terms.append(value if weight is None else weight * value.widened())
    return functools.reduce(operator.add, terms)


@op(RESAMPLE_BACKWARD, cost=MODERATE)
def resample_backward(
    element: Element, gradient: Node, dim: int, size: Size, mode: str, align: bool, factor: float | None
) -> Value:
    axis, dtype = _Axis(element.layout.sizes[dim], gradient.layout.sizes[dim], mode, align, factor), element.dtype.wide
    own, (first, count) = _as_i32(element.coordinates[dim]), axis.readers(element.coordinates[dim])

    def share(reader: Element, step: Index) -> Value:
        output = first + step
        exists = in_range(output, 0, axis.outputs)
        value = reader.read_at(gradient, _beside(element, dim, output), exists).widened()
        taps = [(source.eq(own), weight) for source, weight in axis.taps(output, dtype)]
        if weights := [where(is_own, weight, 0) for is_own, weight in taps if weight is not None]:
            value *= functools.reduce(operator.add, weights)
        return where(exists & functools.reduce(operator.or_, (is_own for is_own, _ in taps)), value, 0)

    return element.reduce_window("sum", count, share, dtype)
