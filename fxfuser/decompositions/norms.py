"""Layer, RMS, group and batch norm, and their backwards."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuser.core.torch_internals import memory_format_of
from fxfuser.decompositions.registry import along, aten, decomposes, is_empty, laid_out, widened

Dims = list[int]


def _centre(x: Tensor, dims: Dims) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, the mean, and the biased variance."""
    wide = widened(x)
    mean = wide.mean(dims, keepdim=True)
    return wide - mean, mean, wide.var(dims, correction=0, keepdim=True)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None and bias is not None:
        return torch.addcmul(bias, x, weight)
    return x * weight if weight is not None else x if bias is None else x + bias


def _input_gradient(gradient: Tensor, normed: Tensor, rstd: Tensor, dims: Dims, is_centred: bool = True) -> Tensor:
    """The gradient of a norm's input, from that of `normed`: the input at unit variance over `dims`."""
    rest = gradient - normed * (gradient * normed).mean(dims, keepdim=True)
    return (rest - gradient.mean(dims, keepdim=True) if is_centred else rest) * rstd


def _total(x: Tensor, dims: Dims, dtype: torch.dtype) -> Tensor:
    return (x.sum(dims) if dims else x.clone()).to(dtype).contiguous()


def _accepts(x: Tensor, *parameters: Tensor | None) -> bool:
    """Whether to decompose a norm with these operands. Eager allows float32 beside a 16-bit `x` only on a CPU."""
    allowed = (x.dtype, widened(x).dtype) if x.is_cpu else (x.dtype,)
    return not is_empty(x) and all(p is None or p.dtype in allowed for p in parameters)


def _statistics_type(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """The dtype in which eager returns a norm's mean and inverse deviation."""
    return next((p.dtype for p in parameters if p is not None), x.dtype) if x.is_cpu else widened(x).dtype


@decomposes(aten.native_layer_norm.default, floats_only=True)
def layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if not _accepts(x, weight, bias):
        return NotImplemented
    centred, mean, variance = _centre(x, list(range(-len(shape), 0)))
    rstd, statistics = torch.rsqrt(variance + eps), _statistics_type(x, weight, bias)
    result = _affine(centred * rstd, weight, bias)
    return result.to(x.dtype).contiguous(), mean.to(statistics).contiguous(), rstd.to(statistics).contiguous()


def _row_norm_backward(
    gradient: Tensor,
    x: Tensor,
    rank: int,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of input and weight for a layer norm, or for an RMS norm if `mean` is None."""
    outer, dims = list(range(x.dim() - rank)), list(range(-rank, 0))
    normed = (widened(x) if mean is None else widened(x) - mean) * rstd
    of_normed = _affine(widened(gradient), weight, None)
    of_x = (
        _input_gradient(of_normed, normed, rstd, dims, mean is not None).to(x.dtype).contiguous() if wanted[0] else None
    )
    return of_x, _total(widened(gradient) * normed, outer, weight.dtype) if wanted[1] and weight is not None else None


@decomposes(aten.native_layer_norm_backward.default, floats_only=True)
def layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> Any:
    if is_empty(x):
        return NotImplemented
    outer = list(range(x.dim() - len(shape)))
    of_bias = _total(widened(gradient), outer, bias.dtype) if wanted[2] and bias is not None else None
    return (*_row_norm_backward(gradient, x, len(shape), mean, rstd, weight, wanted), of_bias)


@decomposes(aten._fused_rms_norm.default, floats_only=True)
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Any:
    if is_empty(x):
        return NotImplemented
    wide = widened(x)
    mean_square = (wide * wide).mean(list(range(-len(shape), 0)), keepdim=True)
    rstd = torch.rsqrt(mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps))
    return _affine(wide * rstd, weight, None).to(x.dtype).contiguous(), rstd.contiguous()


@decomposes(aten._fused_rms_norm_backward.default, floats_only=True)
def rms_norm_backward(
    gradient: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, weight: Tensor | None, wanted: Sequence[bool]
) -> Any:
    return NotImplemented if is_empty(x) else _row_norm_backward(gradient, x, len(shape), None, rstd, weight, wanted)


def _grouped(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, x.shape[1] // groups))


def _per_channel(parameter: Tensor | None, x: Tensor) -> Tensor | None:
    return None if parameter is None else along(parameter, 1, x.dim())


def _like_input(value: Tensor, x: Tensor) -> Tensor:
    return value.to(x.dtype).contiguous(memory_format=memory_format_of(x))


@decomposes(aten.native_group_norm.default, floats_only=True)
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    if not _accepts(x, weight, bias):
        return NotImplemented
    centred, mean, variance = _centre(_grouped(x, groups), list(range(2, x.dim() + 1)))
    rstd = torch.rsqrt(variance + eps)
    result = _affine((centred * rstd).flatten(1, 2), _per_channel(weight, x), _per_channel(bias, x))
    dtype = _statistics_type(x, weight, bias) if x.is_cpu else x.dtype
    return _like_input(result, x), *(value.reshape(batch, groups).to(dtype).contiguous() for value in (mean, rstd))


@decomposes(aten.native_group_norm_backward.default, floats_only=True)
def group_norm_backward(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    if is_empty(x):
        return NotImplemented
    mean, rstd = (widened(value).reshape(batch, groups, *[1] * (x.dim() - 1)) for value in (mean, rstd))
    normed, wide = (_grouped(widened(x), groups) - mean) * rstd, widened(gradient)
    terms, space = [wide * normed.flatten(1, 2), wide], list(range(2, x.dim()))
    if space and any(wanted[1:]):
        # All three gradients follow from each sample's sums over each channel, which one read gives.
        terms = [term.sum(space, keepdim=True) for term in terms]

    def weighted(value: Tensor) -> Tensor:
        return _grouped(_affine(value, _per_channel(weight, x), None), groups)

    within, count = list(range(2, x.dim() + 1)), math.prod(normed.shape[2:])
    slope, shift = (weighted(term).sum(within, keepdim=True) / count for term in terms)
    of_x = ((weighted(wide) - normed * slope - shift) * rstd).flatten(1, 2)
    dtype = x.dtype if weight is None else weight.dtype
    gradients = _like_input(of_x, x), *(_total(term, [0, *space], dtype) for term in terms)
    return tuple(value if is_wanted else None for value, is_wanted in zip(gradients, wanted, strict=True))


@decomposes(aten._native_batch_norm_legit_functional.default, floats_only=True)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """Gives the result, the mean and inverse deviation that it used, and the new running statistics."""
    others, wide = [0, *range(2, x.dim())], widened(x)
    running = [statistic for statistic in (running_mean, running_var) if statistic is not None]
    if is_empty(x) or len(running) == 1 or not (training or running):
        return NotImplemented
    if training:
        mean, variance = wide.mean(others), wide.var(others, correction=0)
        count = math.prod(x.shape[dim] for dim in others)
        seen = mean, variance * count / (count - 1)
        running = [
            ((1 - momentum) * widened(old) + momentum * new).to(old.dtype)
            for old, new in zip(running, seen, strict=False)
        ]
    else:
        mean, variance = map(widened, running)
        running = [statistic.clone() for statistic in running]
    rstd, dtype = torch.rsqrt(variance + eps), _statistics_type(x, weight, bias, running_mean)
    # The backward has the same two expressions, so `merge_duplicates` leaves one of each.
    centred, scale = wide - along(mean, 1, x.dim()), _per_channel(_affine(rstd, weight, None), x)
    result = _affine(centred, scale, _per_channel(bias, x))
    # CUDA's own kernel keeps any order of strides. For cuDNN, torch has already copied `x` to a format that it takes.
    result = _like_input(result, x) if x.is_cpu else laid_out(result, x, x.dtype)
    saved = (
        v.to(dtype, copy=not training) if training or not x.is_cpu else v.new_empty(0, dtype=dtype)
        for v in (mean, rstd)
    )
    return result, *saved, *running


def _without_running(results: Any) -> Any:
    return results if results is NotImplemented else results[:3]


@decomposes(aten._native_batch_norm_legit.no_stats, floats_only=True)
def _untracked(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> Any:
    return _without_running(batch_norm(x, weight, bias, None, None, training, momentum, eps))


@decomposes(aten._native_batch_norm_legit_no_training.default, floats_only=True)
def _frozen(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, momentum: float, eps: float
) -> Any:
    return _without_running(batch_norm(x, weight, bias, mean, var, False, momentum, eps))


@decomposes(aten._batch_norm_with_update_functional.default, floats_only=True)
def _with_update(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, momentum: float, eps: float
) -> Any:
    """Batch norm in training, with an empty tensor as its fourth result, which is cuDNN's workspace."""
    results = batch_norm(x, weight, bias, mean, var, True, momentum, eps)
    return results if results is NotImplemented else (*results[:3], x.new_empty(0, dtype=torch.uint8), *results[3:])


@decomposes(aten.batch_norm_backward.default, floats_only=True)
def _backward_with_workspace(*arguments: Any) -> Any:
    return batch_norm_backward(*arguments[:-1])


@decomposes(aten.native_batch_norm_backward.default, floats_only=True)
def batch_norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    saved_mean: Tensor | None,
    saved_rstd: Tensor | None,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Any:
    mean, spread = (saved_mean, saved_rstd) if training else (running_mean, running_var)
    if is_empty(x) or mean is None or spread is None:
        return NotImplemented
    others, rank, wide = [0, *range(2, x.dim())], x.dim(), widened(gradient)
    rstd = widened(spread) if training else torch.rsqrt(widened(spread) + eps)
    centred, count = widened(x) - along(mean, 1, rank), math.prod(x.shape[dim] for dim in others)
    of_bias, of_weight = wide.sum(others), (wide * centred).sum(others) * rstd
    if training:
        wide = wide - along(of_bias / count, 1, rank) - centred * along(of_weight * rstd / count, 1, rank)
    dtype = x.dtype if weight is None else weight.dtype
    gradients = (
        _like_input(wide * along(_affine(rstd, weight, None), 1, rank), x),
        of_weight.to(dtype),
        of_bias.to(dtype),
    )
    return tuple(value if is_wanted else None for value, is_wanted in zip(gradients, wanted, strict=True))


@decomposes(aten.cudnn_batch_norm_backward.default, floats_only=True)
def _cudnn_backward(x: Tensor, gradient: Tensor, weight: Tensor, *rest: Any) -> Any:
    running_mean, running_var, saved_mean, saved_rstd, eps, _ = rest
    return batch_norm_backward(
        gradient, x, weight, running_mean, running_var, saved_mean, saved_rstd, True, eps, [True] * 3
    )
