"""The backward of `cumprod`, in time that is linear in the row."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfuser.core.torch_internals import composite_traced_as
from fxfuser.decompositions.registry import aten, widened


def linear_cumprod_backward() -> AbstractContextManager[None]:
    """Has a backward that is traced meanwhile use `_cumprod_backward`."""
    return composite_traced_as(aten.cumprod_backward.default, _cumprod_backward)


def _from_the_end(x: Tensor, dim: int) -> Tensor:
    return x.flip(dim).cumsum(dim).flip(dim)


def _cumprod_backward(gradient: Tensor, x: Tensor, dim: int, result: Tensor) -> Any:
    """Eager's formula, with masks for its branches. Torch traces one that takes a scan for each element of the row.

    Before a row's first zero, an element's gradient is the sum of the later `gradient * result`, over that element.
    The first zero gets the later terms as they would be with a one in its place, and what follows it gets nothing.
    """
    # Its own derivative would be wrong at a zero.
    if torch.is_grad_enabled() or not x.is_floating_point() or hasattr(x, "__tensor_flatten__"):
        return NotImplemented
    if x.dim() == 0 or statically_known_true(x.shape[dim] == 1):
        return gradient
    factors, is_zero = widened(x), x == 0
    zeros = is_zero.cumsum(dim, dtype=torch.int32)
    is_before, is_first = zeros == 0, (zeros == 1) & is_zero
    terms = widened(gradient) * torch.where(is_first, 1.0, factors).cumprod(dim)
    before = _from_the_end(torch.where(is_before, terms, 0.0), dim) / factors
    at_first = _from_the_end(torch.where(zeros == 1, terms, 0.0), dim)
    return torch.where(is_before, before, torch.where(is_first, at_first, 0.0)).to(x.dtype)
