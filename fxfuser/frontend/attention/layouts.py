"""Keeps the layout of a mask from sending attention to torch's unfused math path."""

import logging

import torch
import torch.nn.functional as F
from torch import fx

from fxfuser.core.torch_internals import typical_value
from fxfuser.frontend.workarounds import example_tensor

log = logging.getLogger(__name__)


def _with_dense_rows(mask: torch.Tensor, repeated: tuple[int, ...], key: torch.Tensor) -> torch.Tensor:
    """`mask` with the rank of `key` and a last stride of 1. Attention broadcasts the `repeated` dimensions."""
    for dim in repeated:
        mask = mask.narrow(dim, 0, 1)
    return mask.expand(*[1] * (key.dim() - mask.dim()), *mask.shape[:-1], key.shape[-2]).contiguous()


def densify_attention_masks(module: fx.GraphModule) -> None:
    """Copies a mask whose last stride is not 1, and gives one of three dimensions a fourth, for SDPA's fused kernels.

    The math path stores the scores, in float32. transformers passes such masks when it is compiled.
    """
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
        value, result = example_tensor(mask), example_tensor(node)
        if value is None or result is None or value.dim() < 2 or not isinstance(mask, fx.Node):
            continue
        strides = [*map(typical_value, value.stride())]
        is_fit = strides[-1] == 1 and (value.dim(), result.dim()) != (3, 4)
        if is_fit or not result.is_contiguous():  # Only the math path's result is sure to be contiguous.
            continue
        log.info("%s gets a copy of its mask, whose strides are %s", node, strides)
        # Each repeat of a mask has a gradient of its own.
        repeated = () if value.requires_grad else tuple(dim for dim, stride in enumerate(strides[:-2]) if stride == 0)
        key = node.args[1] if len(node.args) > 1 else node.kwargs["key"]
        with module.graph.inserting_before(node):
            dense = module.graph.call_function(_with_dense_rows, (mask, repeated, key))
            args = (*node.args[:3], dense, *node.args[4:]) if len(node.args) > 3 else node.args
            kwargs = {name: dense if name == "attn_mask" else given for name, given in node.kwargs.items()}
            fused = module.graph.call_function(F.scaled_dot_product_attention, args, kwargs)
        for added in (dense, fused):
            added.meta.update(node.meta, example_value=None)
        # A fused kernel's result has other strides than the one that Dynamo traced.
        with module.graph.inserting_before(node):
            restored = module.graph.call_method("contiguous", (fused,))
        restored.meta.update(node.meta)
        node.replace_all_uses_with(restored)
        module.graph.erase_node(node)
        module.recompile()
