"""Sends attention with a few queries, as a step of decoding has, to the kernel that splits its keys over the GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxfuser.core.options import Options
from fxfuser.core.torch_internals import no_autocast
from fxfuser.custom_ops.decode_attention import DECODE_ATTENTION
from fxfuser.frontend.attention import generated
from fxfuser.frontend.attention.calls import NotFused
from fxfuser.frontend.attention.library import Problem

REASON = "it has few queries, so blocks split its keys, skip those that are masked, and read each once for its heads"
_MOST_QUERIES, _LEAST_KEYS = 16, 128


def is_decoding(
    problem: Problem, lengths: Sequence[Any], device: torch.device, module: fx.GraphModule, options: Options
) -> bool:
    """Whether that kernel takes `problem`. `lengths` are those of its queries and keys, which may be symbolic."""
    queries, keys = lengths
    has_few_queries = isinstance(queries, int) and queries <= _MOST_QUERIES
    if not has_few_queries or (isinstance(keys, int) and keys < _LEAST_KEYS) or 0 in problem[:7]:
        return False
    if problem.trains or problem.is_causal or "decode_attention" in options.disable:
        return False
    try:
        generated.check_generated(problem, device, module, options)
    except NotFused:
        return False
    return True


def decode(operands: Sequence[Tensor], mask: Tensor | None, scale: float) -> Tensor:
    """`mask` has four dimensions or none, and is boolean or is added to the scores."""
    mask = mask.view(1, 1, 1, 1) if mask is not None and not mask.dim() else mask
    with no_autocast():
        return DECODE_ATTENTION(*generated.with_fixed_heads(operands), mask, scale)
