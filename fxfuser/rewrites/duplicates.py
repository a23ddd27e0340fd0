"""Merges equal expressions, such as the attention mask that each layer of a model makes anew."""

import logging
from collections.abc import Hashable

import torch
from torch import fx

from fxfuser.core.torch_internals import OpOverload
from fxfuser.lowering.ops import OPS
from fxfuser.rewrites.replacing import Replacer
from fxfuser.rewrites.views import retrace_views

log = logging.getLogger(__name__)

_UNREPEATABLE = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def merge_duplicates(graph: fx.Graph) -> None:
    """Eliminates common subexpressions: equal pure calls become one node.

    A tensor that is returned or updated keeps its own memory and its own readers, since the caller may update it.
    """
    replacer = Replacer(graph)
    first: dict[Hashable, fx.Node] = {}
    for node in filter(is_pure, graph.nodes):
        if replacer.must_stay(node) or any(map(replacer.is_updated, node.all_input_nodes)):
            continue
        # As text, 0.0 differs from -0.0, and 1 from 1.0.
        arguments, dtype = repr((node.args, node.kwargs)), getattr(node.meta["val"], "dtype", None)
        twin = first.setdefault((node.target, arguments, dtype, node.meta.get("recompute")), node)
        if twin is not node:
            log.debug("%s is a duplicate of %s", node, twin)
            replacer.replace(node, twin)
    if replacer.count:
        log.info("duplicate nodes merged: %d", replacer.count)
    retrace_views(graph)


def is_pure(node: fx.Node) -> bool:
    """Whether `node` is known to depend on its arguments alone. Nothing is known of a user's own ops."""
    if node.op != "call_function" or node.meta.get("val") is None or node.meta.get("unbacked_bindings"):
        return False
    if not isinstance(node.target, OpOverload):
        return node.target.__module__ == "_operator"
    is_known = node.target in OPS or (node.target.namespace == "aten" and "empty" not in node.target.name())
    return is_known and _UNREPEATABLE.isdisjoint(node.target.tags)
