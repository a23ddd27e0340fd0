"""Attention for a few queries over a cache of keys, as one op that a generated kernel runs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuser.core.memory_order import memory_order


def _empty_result(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Its heads and its queries are in the order that those of `query` have in memory."""
    order = [*(dim for dim in memory_order(query) if dim != 3), 3]
    return torch.empty_permuted((*query.shape[:3], value.shape[3]), order, dtype=query.dtype, device=query.device)


@torch.library.custom_op("fxfuser::decode_attention", mutates_args=())
def _decode_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """SDPA of tensors with four dimensions, whose heads may share their keys."""
    result = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    return _empty_result(query, key, value, mask, scale).copy_(result)


_decode_attention.register_fake(_empty_result)
DECODE_ATTENTION = torch.ops.fxfuser.decode_attention.default
