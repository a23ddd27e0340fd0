"""Gives a row whose keys are all masked the result and the gradients that attention written by hand gives it.

Minus infinity makes such a row NaN. A finite number absorbs the scores, and leaves the row level: each key has the
same weight. A fused kernel gives zero for the first, and overflows or loses the row's sum in the second.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuser.frontend.attention.scores import MASKING, Work

# A row's greatest bias is subtracted from here down. The scores are absorbed where the floats are this far apart.
_SHIFTED, _ABSORBING_STEP = -1000, 32


class MaskedRows(NamedTuple):
    """Each is a boolean for each row, or None if there can be no such row."""

    nan: Tensor | None = None
    level: Tensor | None = None
    filled: Tensor | None = None
    """The rows in which fills mask every key, so that no gradient reaches the scores. None stands for all of them."""

    def levelled(self, x: Tensor) -> Tensor:
        """The queries or the scores `x`, with zeros in the level rows, through which gradients pass as in eager."""
        if self.level is None:
            return x
        zero = 0 if self.filled is None else torch.where(self.filled, 0, x - x.detach())
        return torch.where(self.level, zero, x)


def without_masked_rows(bias: Tensor, work: Work, sides: Sequence[Any]) -> tuple[Tensor, MaskedRows]:
    """A bias that gives the same weights, and in which each row has a key. Also finds the rows that had none."""
    if not (work.may_have_nan_rows or work.may_have_level_rows):
        return bias, MaskedRows()
    peak = bias.amax(-1, keepdim=True)
    is_nan, is_level, is_filled = peak == -math.inf, peak <= MASKING, None
    if work.is_additive:
        is_kept = torch.full_like(peak, bool(work.fills), dtype=torch.bool)
        for side, keeps in work.fills:
            is_kept = is_kept & (sides[side.position] if keeps else ~sides[side.position])
        is_filled = ~is_kept.any(-1, keepdim=True) if work.fills else is_kept
        rounded = itertools.dropwhile(lambda step: step.name not in ("add", "sub"), work.tail)
        coarsest = max(torch.finfo(step.dtype).eps for step in rounded)
        is_level = is_filled | (peak <= -_ABSORBING_STEP / coarsest)
    shifted = torch.where(is_nan, 0, bias - torch.where(peak < _SHIFTED, peak, 0))
    level = is_level & ~is_nan if work.may_have_level_rows else None
    return shifted, MaskedRows(is_nan if work.may_have_nan_rows else None, level, is_filled)


def with_nan_rows(result: Tensor, value: Tensor, rows: MaskedRows) -> Tensor:
    """`result` with NaN in the rows that minus infinity masks."""
    if rows.nan is None:
        return result
    return _NanRows.apply(result, value, rows.nan, rows.nan if rows.filled is None else rows.nan & rows.filled)


def with_gradient_of_level_rows(result: Tensor, operands: Sequence[Tensor], rows: Tensor, scale: float) -> Tensor:
    """`result`, with the gradient that the keys would have got from `rows`, had their queries not been zeroed."""
    return _LevelRows.apply(result, *operands, rows, scale)


def _by_key_head(x: Tensor, heads: int) -> Tensor:
    """Puts the rows of the heads that share their keys one after another."""
    return x.unflatten(1, (heads, -1)).flatten(2, 3)


class _NanRows(torch.autograd.Function):
    """A weight of NaN reaches the gradient of every value. It reaches the queries and keys only in unfilled rows."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, value: Tensor, is_nan: Tensor, is_filled: Tensor) -> Tensor:
        ctx.save_for_backward(is_nan, is_filled)
        ctx.value_shape = value.shape
        return _where(is_nan, math.nan, result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        is_nan, is_filled = ctx.saved_tensors
        has_nan = _by_key_head(is_nan.any(2, keepdim=True).expand(*gradient.shape[:2], 1, 1), ctx.value_shape[1])
        of_value = torch.where(has_nan.any(2, keepdim=True), math.nan, 0).to(gradient.dtype).expand(ctx.value_shape)
        return _where(is_filled, 0, _where(is_nan, math.nan, gradient)), of_value, None, None


def _where(condition: Tensor, number: float, x: Tensor) -> Tensor:
    """`torch.where`, with the strides of `x`. Left alone, those of `condition` would come first."""
    return torch.empty_like(x).copy_(torch.where(condition, number, x))


class _LevelRows(torch.autograd.Function):
    """With equal weights, a row's scores have the gradient `(value - mean value) @ gradient / keys`.

    So its share of the keys' gradient takes two thin matmuls, and no tensor of the scores' size.
    """

    @staticmethod
    def forward(ctx: Any, result: Tensor, query: Tensor, key: Tensor, value: Tensor, rows: Tensor, scale: float) -> Any:
        ctx.save_for_backward(query, value, rows)
        ctx.scale = scale
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        query, value, rows = ctx.saved_tensors
        of_rows, queries = (_by_key_head(torch.where(rows, x, 0), value.shape[1]) for x in (gradient, query))
        of_key = (value - value.mean(2, keepdim=True)) @ (of_rows.mT @ queries)
        return gradient, None, of_key * ctx.scale / value.shape[2], None, None, None
