"""Keeps a packed weight packed between the forward and the backward."""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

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
