"""The backwards of `embedding_bag`."""

from typing import Any

import torch
from torch import Tensor

from fxfuser.decompositions.indexing import embedding_backward
from fxfuser.decompositions.registry import aten, decomposes, is_empty, widened
from fxfuser.lowering.ops.bags import MAX, MEAN, SUM


def _spread_to_members(per_bag: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """For each of `indices`, the entry of `per_bag` that belongs to its bag."""
    starts = indices.new_zeros(indices.shape[0] + 1, dtype=torch.int32)
    starts = starts.index_add(0, offsets, torch.ones_like(offsets, dtype=torch.int32))
    bags = starts[:-1].cumsum(0, dtype=torch.int32) - 1
    return per_bag.index_select(0, bags.clamp(0, per_bag.shape[0] - 1))


@decomposes(aten._embedding_bag_backward.default, floats_only=True)
def table_backward(
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    sizes: Tensor,
    rows_of_maxima: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Any:
    if sparse or torch.are_deterministic_algorithms_enabled() or is_empty(indices) or is_empty(gradient):
        return NotImplemented
    terms = widened(gradient)
    if mode != SUM:
        sizes = sizes[: gradient.shape[0]].unsqueeze(1)
    if mode == MAX:
        totals = terms.new_zeros(rows, gradient.shape[1])
        return totals.scatter_add(0, rows_of_maxima.clamp(min=0).long(), terms.where(sizes > 0, 0)).to(gradient.dtype)
    terms = _spread_to_members(terms / sizes.clamp(min=1) if mode == MEAN else terms, indices, offsets)
    terms = terms if weights is None else terms * widened(weights).unsqueeze(1)
    return embedding_backward(terms, indices, rows, padding, by_frequency).to(gradient.dtype)


@decomposes(aten._embedding_bag_per_sample_weights_backward.default, floats_only=True)
def weights_backward(
    gradient: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, mode: int, padding: int = -1
) -> Any:
    if is_empty(indices) or is_empty(gradient):
        return NotImplemented
    products = _spread_to_members(widened(gradient), indices, offsets) * widened(table).index_select(0, indices)
    return products.sum(1).where(indices != padding, 0).to(gradient.dtype)
