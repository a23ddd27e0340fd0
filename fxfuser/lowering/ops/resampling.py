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


def _as(at: Index, dtype: DType) -> Value:
    """A position along the axis as a number. Converting from 32 bits is much faster than from 64."""
    return ir.position(at).to(DType.i32).to(dtype)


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

    def source(self, output: Value) -> Value:
        """Where an output lies among the inputs. Both are floats."""
        scale = self._scale(output.dtype)
        if self.mode == "nearest" or self.align_corners:
            return scale * output
        if self.mode == "nearest-exact":
            return scale * (output + 0.5)
        source = apply("fma", scale, output + 0.5, -0.5)
        return apply("maximum", source, 0) if self.mode == "linear" else source

    def taps(self, source: Value) -> list[tuple[Value, Value | None]]:
        """The inputs around `source`, each with its weight unless that is one."""
        last = ir.number(self.inputs - 1, DType.i32)
        if self.mode == "cubic":
            floor = apply("floor", source)
            part, left = source - floor, floor.to(DType.i32)
            weights = (_far(part + 1), _near(part), _near(1 - part), _far(1 - part + 1))
            return [(apply("maximum", apply("minimum", left + k, last), 0), w) for k, w in enumerate(weights, -1)]
        left = source.to(DType.i32)
        if self.mode == "linear":
            part = source - left.to(source.dtype)
            return [(left, 1 - part), (apply("minimum", left + 1, last), part)]
        return [(apply("minimum", left, last), None)]

    def weighted(self, value: Value, source: Value, at: Index) -> Value:
        """`value` times the weight that the input `at` has around `source`; zero if it is not among the taps."""
        if self.mode == "linear":  # The same as below, in half the instructions.
            distance = apply("minimum", source, self.inputs - 1) - _as(at, source.dtype)
            weight = 1 - apply("absolute", distance)
            return where(weight > 0, value * weight, 0)
        taps = [(tap.eq(_as(at, DType.i32)), weight) for tap, weight in self.taps(source)]
        if weights := [where(is_own, weight, 0) for is_own, weight in taps if weight is not None]:
            value *= functools.reduce(operator.add, weights)
        return where(functools.reduce(operator.or_, (is_own for is_own, _ in taps)), value, 0)

    def source_dtype(self, dtype: DType) -> DType:
        return DType.f32 if self.mode.startswith("nearest") else dtype.wide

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
    for tap, weight in axis.taps(axis.source(_as(element.coordinates[dim], axis.source_dtype(element.dtype)))):
        value = element.read_at(x, _beside(element, dim, element.lookup(tap, axis.inputs)))
        terms.append(value if weight is None else weight * value.widened())
    return functools.reduce(operator.add, terms)


@op(RESAMPLE_BACKWARD, cost=MODERATE)
def resample_backward(
    element: Element, gradient: Node, dim: int, size: Size, mode: str, align: bool, factor: float | None
) -> Value:
    axis = _Axis(element.layout.sizes[dim], gradient.layout.sizes[dim], mode, align, factor)
    own, dtype = element.coordinates[dim], axis.source_dtype(element.dtype)
    first, count = axis.readers(own)

    def share(reader: Element, step: Index) -> Value:
        exists = in_range(first + step, 0, axis.outputs)
        value = reader.read_at(gradient, _beside(element, dim, first + step), exists).widened()
        return where(exists, axis.weighted(value, axis.source(_as(first, dtype) + _as(step, dtype)), own), 0)

    return element.reduce_window("sum", count, share, element.dtype.wide)
