"""Activations, dropout's mask, and their backwards, by the formulas of eager's CUDA kernels."""

import math
from typing import Any

import torch

from fxfuser.custom_ops.fast_exp import FAST_EXP
from fxfuser.custom_ops.random import threshold as random_threshold
from fxfuser.language.dtypes import DType
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Number, Value, apply, where
from fxfuser.lowering.ops.element import Element
from fxfuser.lowering.ops.pointwise import clamp, operand_of
from fxfuser.lowering.ops.table import HEAVY, MODERATE, aten, op
from fxfuser.partition.graph import Node

_GELU_BETA, _GELU_KAPPA = math.sqrt(2 / math.pi), 0.044715
# The log of the normal distribution's tail beyond `x`, as a polynomial that falls for all `x > 0`. Highest power first.
_LOG_TAIL = (
    *(-1.60028722e-6, 2.30003651e-5, -1.0911331e-4, -1.41575187e-4, 4.95429368e-3),
    *(-0.0364253959, -0.318287591, -0.797886429, math.log(0.5)),
)


def _sigmoid(element: Element, value: Value) -> Value:
    """The sigmoid of `value`. A 16-bit result hides the error of the much cheaper `fast_sigmoid`."""
    return apply("fast_sigmoid", value) if element.dtype.is_half else 1 / (1 + apply("exp", -value))


@op(aten.sigmoid.default, cost=MODERATE)
def sigmoid(element: Element, x: Node) -> Value:
    return _sigmoid(element, operand_of(element, x))


@op(aten.sigmoid_backward.default)
def sigmoid_backward(element: Element, gradient: Node, result: Node) -> Value:
    y = operand_of(element, result)
    return operand_of(element, gradient) * (1 - y) * y


@op(aten.tanh_backward.default)
def tanh_backward(element: Element, gradient: Node, result: Node) -> Value:
    y = operand_of(element, result)
    return operand_of(element, gradient) * apply("fma", -y, y, 1)


@op(aten.silu.default, cost=MODERATE)
def silu(element: Element, x: Node) -> Value:
    value = operand_of(element, x)
    return value * apply("fast_sigmoid", value) if element.dtype.is_half else value / (1 + apply("exp", -value))


@op(aten.silu_backward.default, cost=MODERATE)
def silu_backward(element: Element, gradient: Node, x: Node) -> Value:
    value = operand_of(element, x)
    gate = _sigmoid(element, value)
    return operand_of(element, gradient) * gate * apply("fma", value, 1 - gate, 1)


def _gelu_tanh(value: Value) -> Value:
    return apply("tanh", _GELU_BETA * apply("fma", value * value * value, _GELU_KAPPA, value))


def _fast_gelu_gate(value: Value) -> Value:
    """`(1 + tanh(u)) / 2` of the tanh GELU, as `sigmoid(2 * u)`."""
    return apply("fast_sigmoid", value * apply("fma", value * value, 2 * _GELU_BETA * _GELU_KAPPA, 2 * _GELU_BETA))


def _fast_normal_cdf(value: Value) -> Value:
    """`(1 + erf(x / sqrt(2))) / 2` to within 1e-7, in half the instructions that `erf` takes."""
    distance, power = apply("absolute", value), ir.number(_LOG_TAIL[0], value.dtype)
    for coefficient in _LOG_TAIL[1:]:
        power = apply("fma", power, distance, coefficient)
    tail = apply("fast_exp", power)
    return where(value > 0, 1 - tail, tail)


@op(aten.gelu.default, cost=HEAVY)
def gelu(element: Element, x: Node, approximate: str = "none") -> Value:
    value = operand_of(element, x)
    if element.dtype.is_half:
        return value * (_fast_normal_cdf(value) if approximate == "none" else _fast_gelu_gate(value))
    if approximate == "none":
        return value * 0.5 * (1 + apply("erf", value * math.sqrt(0.5)))
    return 0.5 * value * (1 + _gelu_tanh(value))


@op(aten.gelu_backward.default, cost=HEAVY)
def gelu_backward(element: Element, gradient: Node, x: Node, approximate: str = "none") -> Value:
    value = operand_of(element, x)
    if element.dtype.is_half and approximate == "none":
        density = apply("fast_exp", apply("fma", value * value, -0.5, -math.log(2 * math.pi) / 2))
        slope = apply("fma", value, density, _fast_normal_cdf(value))
    elif element.dtype.is_half:
        gate, inner = _fast_gelu_gate(value), apply("fma", value * value, 6 * _GELU_BETA * _GELU_KAPPA, 2 * _GELU_BETA)
        slope = apply("fma", value * apply("fma", -gate, gate, gate), inner, gate)
    elif approximate == "none":
        density = apply("exp", -0.5 * value * value) * (1 / math.sqrt(2 * math.pi))
        slope = apply("fma", value, density, 0.5 * (1 + apply("erf", value * math.sqrt(0.5))))
    else:
        tanh, inner = _gelu_tanh(value), _GELU_BETA * apply("fma", value * value, 3 * _GELU_KAPPA, 1)
        slope = apply("fma", 0.5 * value * apply("fma", -tanh, tanh, 1), inner, 0.5 * (1 + tanh))
    return operand_of(element, gradient) * slope


@op(aten.hardtanh.default)
def hardtanh(element: Element, x: Node, min_val: Number = -1, max_val: Number = 1) -> Value:
    return clamp(element, x, min_val, max_val)


@op(aten.hardtanh_backward.default)
def hardtanh_backward(element: Element, gradient: Node, x: Node, low: Number, high: Number) -> Value:
    value = operand_of(element, x)
    return where((value <= low) | (value >= high), 0, element.read(gradient))


@op(aten.leaky_relu.default)
def leaky_relu(element: Element, x: Node, negative_slope: Number = 0.01) -> Value:
    value = operand_of(element, x)
    return where(value > 0, value, value * negative_slope)


@op(aten.leaky_relu_backward.default)
def leaky_relu_backward(element: Element, gradient: Node, x: Node, negative_slope: Number, is_result: bool) -> Value:
    incoming = operand_of(element, gradient)
    return where(operand_of(element, x) > 0, incoming, incoming * negative_slope)


@op(aten.threshold.default)
def threshold(element: Element, x: Node, limit: Number, replacement: Number) -> Value:
    value = element.read(x)
    return where(value <= limit, replacement, value)


@op(aten.threshold_backward.default)
def threshold_backward(element: Element, gradient: Node, x: Node, limit: Number) -> Value:
    return where(element.read(x) <= limit, 0, element.read(gradient))


@op(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def shrink_backward(element: Element, gradient: Node, x: Node, limit: Number) -> Value:
    return where(apply("absolute", element.read(x)) <= limit, 0, element.read(gradient))


@op(aten.elu.default, cost=HEAVY)
def elu(element: Element, x: Node, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Value:
    value = operand_of(element, x)
    return where(value > 0, value * scale, apply("expm1", value * input_scale) * (operand_of(element, alpha) * scale))


@op(aten.elu_backward.default, cost=MODERATE)
def elu_backward(
    element: Element, gradient: Node, alpha: Number, scale: Number, input_scale: Number, is_result: bool, x: Node
) -> Value:
    incoming, value, depth = operand_of(element, gradient), operand_of(element, x), operand_of(element, alpha) * scale
    slope = value + depth if is_result else depth * apply("exp", value * input_scale)
    return where(value <= 0, incoming * input_scale * slope, incoming * scale)


@op(aten.softplus.default, cost=HEAVY)
def softplus(element: Element, x: Node, beta: Number = 1, limit: Number = 20) -> Value:
    value = operand_of(element, x)
    return where(value * beta > limit, value, apply("log1p", apply("exp", value * beta)) / beta)


@op(aten.softplus_backward.default, cost=MODERATE)
def softplus_backward(element: Element, gradient: Node, x: Node, beta: Number, limit: Number) -> Value:
    incoming, scaled = operand_of(element, gradient), operand_of(element, x) * beta
    return where(scaled > limit, incoming, incoming * apply("exp", scaled) / (apply("exp", scaled) + 1))


@op(FAST_EXP, cost=MODERATE)
def fast_exp(element: Element, x: Node) -> Value:
    return apply("fast_exp", operand_of(element, x))


@op(torch.ops.fxfuser.keep_mask.default, cost=HEAVY)
def keep_mask(element: Element, seed: Node, stream: int, size: Any, stride: Any, keep: float) -> Value:
    return ir.RandomBits(element.read(seed, DType.i64), stream, element.offset) < random_threshold(keep)


@op(aten.native_dropout_backward.default)
def dropout_backward(element: Element, gradient: Node, mask: Node, scale: Number) -> Value:
    return operand_of(element, gradient) * operand_of(element, mask) * scale
