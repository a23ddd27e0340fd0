"""Turns what a collective's wait protects into edges of the graph, so that the partitioner may move the wait.

A wait returns its own operand, but is traced as making a new tensor. And a collective goes on reading its operands, and
writing its result, until its wait.
"""

import logging
import operator
from collections import defaultdict

import torch
from torch import fx

from fxfuser.core.collectives import is_asynchronous, is_wait, received, written_operands
from fxfuser.core.torch_internals import is_builtin, wait_op
from fxfuser.rewrites.editing import fake_call, insert, same_shape_and_strides, storage_of
from fxfuser.rewrites.views import is_view, maker_of, owner_of, retrace_views

log = logging.getLogger(__name__)


def read_through_waits(graph: fx.Graph) -> None:
    """Makes each reader of a collective's result read it through its wait.

    Such a result is marked `in_flight`, and afterwards only views, waits and the caller take it directly. The wait for
    an argument or a receive's buffer counts as an update of that tensor. Any other wait does nothing, and is removed.
    """
    if not any(is_wait(node.target) or is_asynchronous(node.target) for node in graph.nodes):
        return
    filled = _replace_receives(graph)
    for wait in [node for node in graph.nodes if is_wait(node.target)]:
        (operand,) = wait.all_input_nodes
        owner = owner_of(operand)
        if owner.op != "call_function" or storage_of(owner) in filled:
            wait.meta["completes_operand"] = True
            _bypass(wait, operand)
        elif is_builtin(maker_of(owner).target) or is_wait(owner.target):
            log.debug("%s is removed: %s is not in flight", wait, operand)
            _bypass(wait, operand)
            graph.erase_node(wait)
        else:
            owner.meta["in_flight"] = True
    retrace_views(graph)
    for collective in [node for node in graph.nodes if is_asynchronous(node.target)]:
        for result in _results(collective):
            result.meta["in_flight"] = not written_operands(collective)
    _route_readers(graph)
    retrace_views(graph)


def wait_before_updates(graph: fx.Graph) -> None:
    """Moves or adds a wait for each collective before any of its operands is updated."""
    readers: dict[int | None, list[fx.Node]] = defaultdict(list)
    waited: set[int | None] = set()
    for node in list(graph.nodes):
        if is_wait(node.target):
            waited.add(storage_of(node.args[0]))
            continue
        for collective in (c for operand in written_operands(node) for c in readers.pop(storage_of(operand), ())):
            for result in (result for result in _results(collective) if storage_of(result) not in waited):
                waited.add(storage_of(result))
                log.info("%s is waited for before %s updates its operand", collective, node)
                _wait_before(node, result)
        if is_asynchronous(node.target):
            for operand in node.all_input_nodes:
                readers[storage_of(operand)].append(node)


def _results(collective: fx.Node) -> list[fx.Node]:
    is_list = isinstance(collective.meta["val"], (list, tuple))
    return [user for user in collective.users if user.target is operator.getitem] if is_list else [collective]


def _replace_receives(graph: fx.Graph) -> set[int | None]:
    """Gives a receive's readers its buffer in place of its result. Returns the storages that collectives fill."""
    filled: set[int | None] = set()
    for node in [node for node in graph.nodes if is_asynchronous(node.target)]:
        filled.update(map(storage_of, written_operands(node)))
        buffers = received(node)
        for result in _results(node):
            if buffer := buffers.get(0 if result is node else result.args[1]):  # type: ignore[arg-type]
                result.replace_all_uses_with(buffer)
    return filled


def _bypass(wait: fx.Node, operand: fx.Node) -> None:
    """Gives the readers of `wait` its operand; or a copy, if they were traced for other strides."""
    if not same_shape_and_strides(wait.meta["val"], operand.meta["val"]):
        copy = insert(wait.next, torch.ops.aten.clone.default, (operand,), wait.meta["val"])
        wait.replace_all_uses_with(copy)
    else:
        wait.replace_all_uses_with(operand)


def _wait_before(reader: fx.Node, tensor: fx.Node) -> fx.Node:
    """The wait for `tensor`, moved or inserted so that it precedes `reader`."""
    wait = next((user for user in tensor.users if is_wait(user.target)), None)
    if wait is None:
        return insert(reader, wait_op(), (tensor,), fake_call(wait_op(), (tensor,), {}))
    if reader < wait:
        reader.prepend(wait)
    return wait


def _route_readers(graph: fx.Graph) -> None:
    """Puts a wait between each tensor in flight and the nodes that read its elements."""
    for node in list(graph.nodes):
        if is_view(node) or is_wait(node.target) or isinstance(node.meta.get("val"), (int, torch.SymInt)):
            continue
        for operand in node.all_input_nodes:
            is_awaited = any(is_wait(user.target) for user in operand.users) if node.op == "output" else True
            if owner_of(operand).meta.get("in_flight") and is_awaited:
                node.replace_input_with(operand, _wait_before(node, operand))
