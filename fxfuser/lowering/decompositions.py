"""Composite ops, written as ops of the table so that the partitioner can cut between their parts.

Each gives eager's strides and dtypes, and rounds only its results. Where a size is symbolic the
parts would run in PyTorch one by one, so the op is left whole.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuser.lowering.strides import RESTRIDED

aten = torch.ops.aten

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = dict(RESTRIDED)


def _decomposes(overload: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(decompose: Callable[..., Any]) -> Callable[..., Any]:
        def if_lowerable(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            is_static = all(isinstance(size, int) for size in (*x.shape, *x.stride()))
            if not (is_static and x.is_floating_point() and x.itemsize > 1 and x.numel() and x.dim()):
                return NotImplemented
            return decompose(x, *args, **kwargs)

        DECOMPOSITIONS[overload] = if_lowerable
        return decompose

    return register


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.itemsize == 2 else x


@_decomposes(aten.native_layer_norm.default)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    parameters = [parameter for parameter in (weight, bias) if parameter is not None]
    is_mixed = any(parameter.dtype != x.dtype for parameter in parameters)
    if (
        is_mixed
        or tuple(x.shape[x.dim() - len(shape) :]) != tuple(shape)
        or any(p.shape != tuple(shape) for p in parameters)
    ):
        return NotImplemented
    dims, wide = list(range(-len(shape), 0)), _widened(x)
    mean = wide.mean(dims, keepdim=True)
    centred = wide - mean
    rstd = torch.rsqrt((centred * centred).mean(dims, keepdim=True) + eps)
    result = centred * rstd
    if weight is not None and bias is not None:
        result = torch.addcmul(bias, result, weight)
    elif weight is not None:
        result = result * weight
    elif bias is not None:
        result = result + bias
    statistics = wide.dtype if x.is_cuda else x.dtype
    return result.to(x.dtype).contiguous(), mean.to(statistics).contiguous(), rstd.to(statistics).contiguous()


def _shifted(x: Tensor, dim: int) -> Tensor:
    wide = _widened(x)
    return wide - wide.amax(dim, keepdim=True)


@_decomposes(aten._softmax.default)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    exp = _shifted(x, dim).exp()
    total = exp.sum(dim, keepdim=True)
    if x.itemsize == 2 and not half_to_float:
        return (exp * total.reciprocal()).to(x.dtype).contiguous()
    return (exp / total).contiguous()


@_decomposes(aten._log_softmax.default)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = _shifted(x, dim)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return (result if half_to_float else result.to(x.dtype)).contiguous()


def _variance(
    finish: Callable[[Tensor], Tensor],
    x: Tensor,
    dim: Sequence[int] | None = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> Tensor:
    dims, wide = list(dim or range(x.dim())), _widened(x)
    mean = wide.mean(dims, keepdim=True)
    freedom = x.numel() // mean.numel() - (1 if correction is None else correction)
    if freedom <= 0:
        return NotImplemented
    centred = wide - mean
    return finish((centred * centred).sum(dims, keepdim=keepdim) / freedom).to(x.dtype)


_decomposes(aten.var.correction)(functools.partial(_variance, lambda variance: variance))
_decomposes(aten.std.correction)(functools.partial(_variance, torch.sqrt))
