"""Keeps a sparse or quantized weight compressed between the forward and the backward."""

import logging
from collections.abc import Iterable
from typing import cast

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fxfuser.custom_ops.sparse_format import EXPAND_SPARSE
from fxfuser.lowering.matmul_routing import may_make_a_weight
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.ops.matmuls import InKernel
from fxfuser.lowering.schedules.matmul.problem import HALVES, may_be_stored
from fxfuser.rewrites.views import is_view

aten = torch.ops.aten
log = logging.getLogger(__name__)

# Autocast converts a matmul's operand, and `pad_matmuls` pads it.
_COPIES = (aten._to_copy.default, aten.constant_pad_nd.default)


def recompute_dense_weights(joint: fx.Graph) -> None:
    """Marks the ops that expand or dequantize a weight to be recomputed in the backward.

    Left alone, the min cut saves whatever a matmul of the backward reads, however cheap it is to compute.
    """
    sparse = _with_views_and_copies(joint.find_nodes(op="call_function", target=EXPAND_SPARSE))
    for node in sparse:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    quantized = _with_views_and_copies(_dequantizing(joint))
    for node in quantized:
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
    if sparse or quantized:
        log.info("these make dense weights, and are not saved for the backward: %s", sorted(sparse + quantized))


def _with_views_and_copies(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """`nodes`, and all that views, conversions and pads make of them."""
    found = list(nodes)
    seen = set(found)
    for node in found:
        users = [user for user in node.users if user not in seen and (is_view(user) or user.target in _COPIES)]
        found += users
        seen.update(users)
    return found


def _dequantizing(joint: fx.Graph) -> set[fx.Node]:
    """The ops that make a 16-bit matmul's weight in the forward, from an argument of bytes and other arguments.

    Bytes on the left are more likely a batch of inputs, which its owner may overwrite before the backward.
    """
    given = joint.find_nodes(op="placeholder")
    backward = {node for node in given if node.name.startswith("tangents")}
    from_bytes = {node for node in given if _dtype(node) and may_be_stored(node.meta["val"])}
    free, found = set(given) - backward, set()
    for node in (node for node in joint.nodes if from_bytes and node.op == "call_function"):
        tensors = [source for source in node.all_input_nodes if _dtype(source)]
        if not backward.isdisjoint(tensors):
            backward.add(node)
        elif (is_view(node) or may_make_a_weight(node.target)) and free.issuperset(tensors):
            free.add(node)
            if not from_bytes.isdisjoint(tensors):
                from_bytes.add(node)
        elif InKernel(node.target) in OPS and _dtype(node) in HALVES:
            makers = [cast(fx.Node, node.args[-1])]
            for maker in makers:
                if maker in from_bytes and maker.op != "placeholder" and maker not in found:
                    found.add(maker)
                    makers += maker.all_input_nodes
    return found


def _dtype(node: fx.Node) -> torch.dtype | None:
    return value.dtype if isinstance(value := node.meta.get("val"), torch.Tensor) else None
