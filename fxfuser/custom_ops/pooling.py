"""The two ops that stand for the indices of max pooling in training, with their meaning in plain PyTorch.

A window's elements are numbered with the last dimension fastest. Its *offset* is the number of its maximum, or the
window's size if it passes no gradient on. Each list of settings has one entry for each pooled dimension.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

aten = torch.ops.aten

MAX_POOLS = {2: aten.max_pool2d_with_indices.default, 3: aten.max_pool3d_with_indices.default}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _offset_dtype(width: Sequence[int]) -> torch.dtype:
    return next(d for d in (torch.uint8, torch.int16, torch.int32) if math.prod(width) <= torch.iinfo(d).max)


def _starts(pooled: Tensor, dim: int, stride: int, padding: int) -> Tensor:
    """Where each window starts along `dim`, which counts from the end."""
    starts = torch.arange(pooled.size(dim), device=pooled.device) * stride - padding
    return starts.view(-1, *[1] * (-1 - dim))


@torch.library.custom_op("fxfuser::max_pool_offsets", mutates_args=())
def _max_pool_offsets(
    x: Tensor,
    width: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil: bool,
    rectified: bool,
) -> Tensor:
    """The offset of each window. With `rectified`, one whose maximum is zero or less passes no gradient on."""
    peaks, positions = MAX_POOLS[len(width)](x, width, stride, padding, dilation, ceil)
    offsets, unit = torch.zeros_like(positions), 1
    for dim in range(-1, -1 - len(width), -1):
        distance = positions % x.size(dim) - _starts(peaks, dim, stride[dim], padding[dim])
        offsets += distance // dilation[dim] * unit
        positions, unit = positions // x.size(dim), unit * width[dim]
    return (offsets.masked_fill_(peaks <= 0, unit) if rectified else offsets).to(_offset_dtype(width))


@_max_pool_offsets.register_fake
def _(x: Tensor, width: Sequence[int], *settings: object) -> Tensor:
    return torch.empty_like(MAX_POOLS[len(width)](x, width, *settings[:4])[1], dtype=_offset_dtype(width))


def _empty_gradient(gradient: Tensor, offsets: Tensor, size: Sequence[int], *settings: object) -> Tensor:
    """The result of `max_pool_gradient`, which is channels-last if the offsets are."""
    is_channels_last = offsets.dim() == len(size) + 2 and offsets.stride(-1) != 1
    layout = _CHANNELS_LAST[offsets.dim()] if is_channels_last else torch.contiguous_format
    shape = (*offsets.shape[: -len(size)], *size)
    return torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=layout)


@torch.library.custom_op("fxfuser::max_pool_gradient", mutates_args=())
def _max_pool_gradient(
    gradient: Tensor,
    offsets: Tensor,
    size: Sequence[int],
    width: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """The gradient of max pooling's input, whose pooled dimensions have `size`."""
    rank, passes = len(size), offsets < math.prod(width)
    rest, positions, unit = offsets.long(), torch.zeros_like(offsets, dtype=torch.int64), 1
    for dim in range(-1, -1 - rank, -1):
        positions += (_starts(offsets, dim, stride[dim], padding[dim]) + rest % width[dim] * dilation[dim]) * unit
        rest, unit = rest // width[dim], unit * size[dim]
    shares = gradient.to(torch.promote_types(gradient.dtype, torch.float32)).where(passes, 0).flatten(-rank)
    total = shares.new_zeros(*shares.shape[:-1], unit).scatter_add_(-1, (positions * passes).flatten(-rank), shares)
    return _empty_gradient(gradient, offsets, size).copy_(total.unflatten(-1, size))


_max_pool_gradient.register_fake(_empty_gradient)
MAX_POOL_OFFSETS = torch.ops.fxfuser.max_pool_offsets.default
MAX_POOL_GRADIENT = torch.ops.fxfuser.max_pool_gradient.default
