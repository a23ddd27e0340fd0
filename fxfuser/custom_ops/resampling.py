"""Interpolation along one axis, and its backward, as ops of their own.

Torch traces `interpolate` as indexing, whose backward is a scatter. These keep what lets the backward be a gather.
"""

from typing import Any

import torch
from torch import Tensor

from fxfuser.core.torch_internals import memory_format_of

aten = torch.ops.aten

# PyTorch's forward and backward for each mode. It has no cubic one for rows, which then go as images of one row.
MODES = {
    "nearest": (aten.upsample_nearest1d, aten.upsample_nearest1d_backward),
    "nearest-exact": (aten._upsample_nearest_exact1d, aten._upsample_nearest_exact1d_backward),
    "linear": (aten.upsample_linear1d, aten.upsample_linear1d_backward),
    "cubic": (aten.upsample_bicubic2d, aten.upsample_bicubic2d_backward),
}


def _empty_result(x: Tensor, dim: int, size: int, *settings: Any) -> Tensor:
    shape = [size if axis == dim else length for axis, length in enumerate(x.shape)]
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format_of(x))


def _in_pytorch(
    is_forward: bool, x: Tensor, dim: int, size: int, mode: str, align_corners: bool, factor: float | None
) -> Tensor:
    result, height = _empty_result(x, dim, size), [1] * (mode == "cubic")
    rows = x.movedim(dim, -1).reshape(-1, 1, *height, x.shape[dim])
    settings = [*([] if mode.startswith("nearest") else [align_corners]), *[None] * len(height), factor]
    forward, backward = MODES[mode]
    if is_forward:
        rows = forward.default(rows, [*height, size], *settings)
    else:
        rows = backward.default(rows, rows.shape[2:], [*rows.shape[:-1], size], *settings)
    result.movedim(dim, -1).copy_(rows.view(result.movedim(dim, -1).shape))
    return result


@torch.library.custom_op("fxfuser::resample", mutates_args=())
def _resample(x: Tensor, dim: int, size: int, mode: str, align_corners: bool, factor: float | None) -> Tensor:
    """Interpolates `x` to `size` elements along `dim`. A scale `factor`, if given, decides where they lie."""
    return _in_pytorch(True, x, dim, size, mode, align_corners, factor)


@torch.library.custom_op("fxfuser::resample_backward", mutates_args=())
def _resample_backward(
    gradient: Tensor, dim: int, size: int, mode: str, align_corners: bool, factor: float | None
) -> Tensor:
    """The gradient of the operand of `resample`, which had `size` elements along `dim`."""
    return _in_pytorch(False, gradient, dim, size, mode, align_corners, factor)


def _save_settings(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, dim, _, *settings = inputs
    ctx.settings = (dim, x.shape[dim], *settings)


_resample.register_fake(_empty_result)
_resample_backward.register_fake(_empty_result)
_resample.register_autograd(
    lambda ctx, gradient: (_resample_backward(gradient, *ctx.settings), *[None] * 5), setup_context=_save_settings
)
RESAMPLE, RESAMPLE_BACKWARD = torch.ops.fxfuser.resample.default, torch.ops.fxfuser.resample_backward.default
