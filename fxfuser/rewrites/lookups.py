"""Keeps the result of a lookup from being saved for the backward, where its operands are much smaller."""

import logging

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fxfuser.core.torch_internals import typical_value
from fxfuser.lowering.ops import OPS
from fxfuser.rewrites.views import is_view

aten = torch.ops.aten
log = logging.getLogger(__name__)

_LOOKUPS = (aten.index.Tensor, aten.index_select.default, aten.embedding.default, aten.gather.default)
_LEAST_GROWTH = 2


def recompute_lookups(joint: fx.Graph) -> None:
    """Marks a lookup such as `nodes[edges]` to be done again inside the backward's kernels that read it.

    Left alone, the min cut can save its result, and each row with it as many times as it was looked up.
    """
    for lookup in (node for target in _LOOKUPS for node in joint.find_nodes(op="call_function", target=target)):
        copies = [lookup]
        for copy in copies:
            copies += filter(is_view, copy.users)
        readers = [user for copy in copies for user in copy.users if _is_backward(user) and user not in copies]
        is_fusible = bool(readers) and all(reader.target in OPS for reader in readers)
        grows = _bytes(lookup) >= _LEAST_GROWTH * sum(map(_bytes, lookup.all_input_nodes))
        if is_fusible and grows and not _is_backward(lookup):
            log.info("%s is looked up again in the backward", lookup)
            for copy in copies:
                copy.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)


def _is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def _bytes(node: fx.Node) -> int:
    value = node.meta.get("val")
    return typical_value(value.numel()) * value.itemsize if isinstance(value, torch.Tensor) else 0
