"""Keeps each view's fake value on the storage of its operand, which is how the partitioner knows it for a view."""

import operator

import torch
from torch import fx

from fxfuser.rewrites.editing import fake_call, same_storage, storage_of


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])  # type: ignore[arg-type]
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def retrace_views(graph: fx.Graph) -> None:
    """Needed wherever one node has replaced another, as when AOTAutograd merges equal expressions."""
    for node in graph.nodes:
        if is_view(node) and storage_of(node.args[0]) is not None and not same_storage(node, node.args[0]):
            node.meta["val"] = fake_call(node.target, node.args, node.kwargs)


def see_through_detaches(joint: fx.Graph) -> None:
    """Autograd detaches each result that it saves, and the min cut would never compute a `detach` again."""
    for node in joint.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        if all(user.op != "output" for user in node.users):
            node.target = torch.ops.aten.alias.default
