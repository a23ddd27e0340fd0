"""Calls PyTorch's fused attention, and asks beforehand whether one of its kernels would take the call."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuser.core.memory_order import memory_order
from fxfuser.core.torch_internals import TorchDispatchMode, fake_mode_of, no_function_modes, typical_value
from fxfuser.frontend.attention.settings import Settings
from fxfuser.frontend.attention.writing import laid_out

_ALIGNMENT = 8


class Problem(NamedTuple):
    """The traced sizes of one attention, and what else decides which kernels take it."""

    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    depth: int
    value_depth: int
    dtype: torch.dtype
    trains: bool
    dropout: float = 0.0
    is_causal: bool = False
    has_mask: bool = False


def is_fused_op(op: Any) -> bool:
    """Whether `op` is one of the fused kernels behind `scaled_dot_product_attention`."""
    return str(op).startswith("aten._scaled_dot_product") and "math" not in str(op)


class _Watcher(TorchDispatchMode):
    is_fused = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_fused = self.is_fused or is_fused_op(op)
        return op(*args, **(kwargs or {}))


def has_fused_kernel(problem: Problem, like: Tensor, settings: Settings) -> bool:
    """Whether torch would pick a fused kernel for `problem`, on the device of the fake tensor `like`."""
    batch, heads, key_heads, queries, keys, depth, value_depth = problem[:7]
    shapes = (heads, queries, depth), (key_heads, keys, depth), (key_heads, keys, value_depth), (1, queries, keys)
    watcher = _Watcher()
    with fake_mode_of(like), no_function_modes(), torch.inference_mode(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch warns of each kernel that refuses, if the math path is off.
        *operands, mask = (torch.empty(batch, *shape, dtype=problem.dtype, device=like.device) for shape in shapes)
        query, key, value = (operand.requires_grad_(problem.trains) for operand in operands)
        options = mask if problem.has_mask else None, problem.dropout, problem.is_causal
        try:
            with settings._replace(autocasts=()).applied(), watcher:
                F.scaled_dot_product_attention(query, key, value, *options, enable_gqa=heads != key_heads)
        except RuntimeError:
            return False
    return watcher.is_fused


def with_whole_rows(x: Tensor) -> Tensor:
    """`x`, or a copy of it unless its rows are adjacent elements that start at multiples of 16 bytes."""
    *steps, last = (*map(typical_value, x.stride()),)
    steps = [step for step, size in zip(steps, x.shape, strict=False) if typical_value(size) > 1]
    starts = (*steps, typical_value(x.storage_offset()))
    is_fit = last == 1 and all(steps) and not any(start % _ALIGNMENT for start in starts)
    return x if is_fit else x.clone(memory_format=torch.contiguous_format)


def sdpa(operands: Sequence[Tensor], bias: Tensor | None, problem: Problem, scale: float) -> Tensor:
    query, key, value = map(with_whole_rows, operands)
    mask = None if bias is None else bias.to(query.dtype).expand(*bias.shape[:-1], key.shape[2]).contiguous()
    result = F.scaled_dot_product_attention(
        *(query, key, value, mask, problem.dropout, problem.is_causal),
        scale=scale,
        enable_gqa=problem.heads != problem.key_heads,
    )
    return _WithGradientLikeIt.apply(result) if result.requires_grad else result


class _WithGradientLikeIt(torch.autograd.Function):
    """Gives the gradient of a tensor that tensor's memory order.

    Torch 2.11 keeps cuDNN's backward plans by the strides of the queries, keys and values. A later call whose gradient
    has other strides gets the first one's plan, and wrong results.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.order = memory_order(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return laid_out(gradient, ctx.order, must_copy=False)
