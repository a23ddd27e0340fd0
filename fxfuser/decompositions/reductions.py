"""Softmax, variance, and reductions with several results."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fxfuser.decompositions.registry import aten, decomposes, is_empty, widened


def _shifted(x: Tensor, dim: int) -> Tensor:
    wide = widened(x)
    return wide if is_empty(x) else wide - wide.amax(dim, keepdim=True)


@decomposes(aten._softmax.default, floats_only=True)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    exp = _shifted(x, dim).exp()
    total = exp.sum(dim, keepdim=True)
    if x.itemsize == 2 and not half_to_float:
        return (exp * total.reciprocal()).to(x.dtype).contiguous()
    return (exp / total).contiguous()


@decomposes(aten._log_softmax.default, floats_only=True)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = _shifted(x, dim)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return (result if half_to_float else result.to(x.dtype)).contiguous()


@decomposes(aten._softmax_backward_data.default, floats_only=True)
def softmax_backward(gradient: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    terms = widened(gradient) * widened(result)
    return torch.addcmul(terms, widened(result), -terms.sum(dim, keepdim=True)).to(dtype).contiguous()


@decomposes(aten._log_softmax_backward_data.default, floats_only=True)
def log_softmax_backward(gradient: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    gradient = widened(gradient)
    return (gradient - widened(result).exp() * gradient.sum(dim, keepdim=True)).to(dtype).contiguous()


def _spread(
    finish: Callable[[Tensor], Tensor],
    with_mean: bool,
    x: Tensor,
    dim: Sequence[int] | None = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> Any:
    dims, wide = list(dim or range(x.dim())), widened(x)
    count = math.prod(x.shape[d] for d in dims) if x.dim() else 1
    freedom = count - (1 if correction is None else correction)
    mean = wide.mean(dims, keepdim=True)
    centred = wide - mean
    squares = (centred * centred).sum(dims, keepdim=keepdim)
    result = finish(squares / (0 if guard_or_false(freedom < 0) else freedom)).to(x.dtype)
    return (result, mean.reshape(result.shape).to(x.dtype)) if with_mean else result


for _name, _finish in {"var": lambda variance: variance, "std": torch.sqrt}.items():
    for _suffix in ("", "_mean"):
        _overload = getattr(aten, _name + _suffix).correction
        decomposes(_overload, floats_only=True)(functools.partial(_spread, _finish, bool(_suffix)))


def _extreme(locate: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The value is read back from its position, which keeps the sign of a zero."""
    positions = locate(x, dim, keepdim=True)
    values = x.gather(dim, positions)
    return (values, positions) if keepdim else (values.squeeze(dim), positions.squeeze(dim))


decomposes(aten.max.dim)(functools.partial(_extreme, torch.argmax))
decomposes(aten.min.dim)(functools.partial(_extreme, torch.argmin))
