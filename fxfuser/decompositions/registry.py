"""Registration of decompositions, and the helpers that they share.

Each gives eager's strides and dtypes, and rounds only its results. It returns `NotImplemented` to leave an op whole.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true
from torch.fx.node import map_aggregate

from fxfuser.language.dtypes import FROM_TORCH

aten = torch.ops.aten
log = logging.getLogger(__name__)

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}

Decomposition = TypeVar("Decomposition", bound=Callable[..., Any])


def _has_arithmetic(dtype: torch.dtype) -> bool:
    return dtype in FROM_TORCH and not FROM_TORCH[dtype].is_float8


def _kernels_can_hold(argument: Any) -> bool:
    if isinstance(argument, Tensor):
        return _has_arithmetic(argument.dtype) and argument.layout is torch.strided and not argument.is_nested
    return _has_arithmetic(argument) if isinstance(argument, torch.dtype) else not isinstance(argument, complex)


def decomposes(*overloads: Any, floats_only: bool = False) -> Callable[[Decomposition], Decomposition]:
    """Registers a function as the decomposition of `overloads`, for arguments that kernels support.

    With `floats_only`, the first argument must be a float tensor. PyTorch is left to refuse any other.
    """

    def register(decompose: Decomposition) -> Decomposition:
        def if_lowerable(overload: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_supported: list[bool] = []
            map_aggregate((args, kwargs), lambda argument: is_supported.append(_kernels_can_hold(argument)))
            if not all(is_supported) or (floats_only and not args[0].is_floating_point()):
                log.debug("%s is not decomposed: an argument's dtype or layout is not supported", overload)
                return NotImplemented
            try:
                return decompose(*args, **kwargs)
            except GuardOnDataDependentSymNode:
                log.debug("%s is not decomposed: that would branch on a size from data", overload, exc_info=True)
                return NotImplemented

        DECOMPOSITIONS.update({overload: functools.partial(if_lowerable, overload) for overload in overloads})
        return decompose

    return register


def is_empty(x: Tensor) -> bool:
    """Whether `x` is known to have no elements. This adds no guard."""
    return any(statically_known_true(size == 0) for size in x.shape)


def widened(x: Tensor) -> Tensor:
    """`x` in float32, if it is a 16-bit float."""
    return x.float() if x.is_floating_point() and x.itemsize == 2 else x


def laid_out(value: Tensor, model: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`value` in the strides that `empty_like(model)` has. The copy fuses, and `model` is never read."""
    wanted = torch.empty_like(model, dtype=dtype or value.dtype)
    pairs = zip(wanted.stride(), value.stride(), strict=True)
    if wanted.shape == value.shape and all(statically_known_true(a == b) for a, b in pairs):
        return value.to(wanted.dtype)
    return aten.copy.default(wanted, value)


def checked(indices: Tensor, size: int) -> Tensor:
    """`indices`, by way of a lookup that fails unless they lie in `[0, size)`. In a kernel only the check is left."""
    return torch.arange(size, device=indices.device).index_select(0, indices.flatten()).view(indices.shape)


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """`vector`, shaped to broadcast along one dimension of `rank`."""
    return vector.reshape(-1, *[1] * (rank - 1 - dim))
