"""Tells `explain` each attention's route. A note travels from Dynamo's graph to the ATen ops traced from it."""

import logging

import torch
from torch import fx

from fxfuser.core.subgraphs import higher_order_name, subgraphs_of
from fxfuser.core.torch_internals import is_of_backward
from fxfuser.custom_ops.decode_attention import DECODE_ATTENTION
from fxfuser.frontend.attention.library import is_fused_op
from fxfuser.frontend.subgraphs import is_control_flow

aten = torch.ops.aten
log = logging.getLogger(__name__)

BY_SDPA = "attention runs in a fused kernel of SDPA"
BY_OUR_KERNELS = "attention runs in our kernels"
UNFUSED = "attention is not fused"

_KEY = "attention"
_MATMULS = (aten.bmm.default, aten.mm.default, aten.baddbmm.default, aten.addmm.default)


def set_note(node: fx.Node, text: str) -> None:
    """Notes the route on a node of Dynamo's graph. Tracing copies `custom` to the nodes that come of it."""
    log.info("%s: %s", node, text)
    node.meta["custom"] = {**node.meta.get("custom", {}), _KEY: (id(node), text)}


def note_attention(graph: fx.Graph) -> None:
    """Puts each note on the op of the forward that multiplies by the values."""
    for body in (body for node in graph.nodes if is_control_flow(node) for body in subgraphs_of(node)):
        note_attention(body.graph)
    is_joint = any("partitioner_tag" in node.meta for node in graph.nodes)
    last = {}
    for node in graph.nodes:
        if (note := node.meta.get("custom", {}).get(_KEY)) and not (is_joint and is_of_backward(node)):
            if (
                is_fused_op(node.target)
                or node.target is DECODE_ATTENTION
                or higher_order_name(node.target) == "flex_attention"
            ):
                node.meta["note"] = note[1]
            elif node.target in _MATMULS:
                last[note] = node
    for (_, text), matmul in last.items():
        is_math = text.startswith(BY_SDPA)
        matmul.meta["note"] = f"{UNFUSED}: SDPA takes its math path, which stores the scores" if is_math else text
