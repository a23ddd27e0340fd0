"""Keeps each view's fake value on the storage of its operand, which is how the partitioner knows it for a view."""

import logging
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fxfuser.rewrites.editing import fake_call, same_storage, storage_of

aten = torch.ops.aten
log = logging.getLogger(__name__)

_PLAIN_VIEWS = (
    *(aten.slice, aten.select, aten.diagonal, aten.permute, aten.t, aten.transpose),
    *(aten.squeeze, aten.unsqueeze, aten.expand, aten.alias, aten.detach),
    *(aten.split, aten.split_with_sizes, aten.unbind),
)


def is_view(node: fx.Node) -> bool:
    """Whether `node` is a view op, or picks one result of a view op such as `split`."""
    if node.target is operator.getitem:
        return is_view(node.args[0])  # type: ignore[arg-type]
    is_view_op = getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default
    return is_view_op and isinstance(node.args[0], fx.Node)  # The backward of `z * 2j` conjugates a Python number.


def is_plain_view(view: fx.Node) -> bool:
    """Whether `view` can be taken of a tensor with any strides."""
    return getattr(view.target, "overloadpacket", None) in _PLAIN_VIEWS


def view_chain(node: Any) -> Iterator[fx.Node]:
    """Yields `node`, and then each tensor that it is a view of, back to the owner of the memory."""
    yield node
    while is_view(node):
        node = node.args[0]
        yield node


def owner_of(node: Any) -> fx.Node:
    """The node that `node` is a view of, or itself."""
    *_, owner = view_chain(node)
    return owner


def maker_of(result: Any) -> fx.Node:
    """The call that returned `result`, alone or in a list."""
    return maker_of(result.args[0]) if result.target is operator.getitem else result


def retrace_views(graph: fx.Graph) -> None:
    """Computes the fake value of each view again, if it is no longer on its operand's storage.

    Call this wherever one node has replaced another, as when equal expressions are merged.
    """
    for node in graph.nodes:
        if is_view(node) and storage_of(node.args[0]) is not None and not same_storage(node, node.args[0]):
            node.meta["val"] = fake_call(node.target, node.args, node.kwargs)


def see_through_detaches(joint: fx.Graph) -> None:
    """Turns each inner `detach` into an `alias`, so that the min cut may recompute what lies behind it.

    Autograd detaches each result that it saves, and the min cut never recomputes a `detach`.
    """
    for node in joint.find_nodes(op="call_function", target=aten.detach.default):
        if all(user.op != "output" for user in node.users):
            node.target = aten.alias.default
            log.debug("%s becomes an alias", node)
