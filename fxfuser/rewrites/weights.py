"""Keeps a sparse or quantized weight compressed between the forward and the backward."""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fxfuser.lowering.folding import may_make_a_weight
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.ops.matmuls import Folded
from fxfuser.lowering.schedules.matmul.problem import BYTES
from fxfuser.rewrites.views import is_view
from fxfuser.sparse_format import EXPAND_SPARSE

aten = torch.ops.aten

# Autocast converts a matmul's operand, and `pad_matmuls` pads it.
_COPIES = (aten._to_copy.default, aten.constant_pad_nd.default)


def recompute_dense_weights(joint: fx.Graph) -> None:
    """Left alone, the min cut saves whatever a matmul of the backward reads, however cheap it is to compute."""
    dense = joint.find_nodes(op="call_function", target=EXPAND_SPARSE)
    for node in dense:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        dense += (user for user in node.users if is_view(user) or user.target in _COPIES)
    for node in _dequantizing(joint):
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)


def _dequantizing(joint: fx.Graph) -> set[fx.Node]:
    """The ops on the way from an argument of bytes to a matmul, which need nothing but the forward's arguments."""
    given = [node for node in joint.find_nodes(op="placeholder") if not node.name.startswith("tangents")]
    from_bytes = {node for node in given if getattr(node.meta.get("val"), "dtype", None) in BYTES}
    free, found = set(given), set()
    for node in (node for node in joint.nodes if from_bytes and node.op == "call_function"):
        tensors = [source for source in node.all_input_nodes if isinstance(source.meta.get("val"), torch.Tensor)]
        if (is_view(node) or may_make_a_weight(node.target)) and free.issuperset(tensors):
            free.add(node)
            from_bytes.update([node] * (not from_bytes.isdisjoint(tensors)))
        elif Folded(node.target) in OPS:
            for tensor in tensors:
                if tensor in from_bytes and tensor.op != "placeholder" and tensor not in found:
                    found.add(tensor)
                    tensors += tensor.all_input_nodes
    return found
