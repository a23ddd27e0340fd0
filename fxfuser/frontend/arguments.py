"""Finds the arguments that need care at each call: those that a graph updates, and those that it recomputes from."""

import logging
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fxfuser.core.torch_internals import (
    argument_position,
    enters_inference_mode,
    inlined_code,
    is_of_backward,
    rebuilt_results,
)
from fxfuser.rewrites.editing import storage_of
from fxfuser.rewrites.updates.memory import REBUILT
from fxfuser.rewrites.views import is_view

aten = torch.ops.aten
log = logging.getLogger(__name__)


def updated_in_callers_mode(module: fx.GraphModule, aten_module: fx.GraphModule) -> list[int]:
    """The positions of the arguments that `aten_module` updates, unless Dynamo's graph enters inference mode."""
    if any(map(enters_inference_mode, module.graph.nodes)):
        return []
    updates = aten_module.graph.find_nodes(op="call_function", target=aten.copy_.default)
    positions = (argument_position(update.args[0]) for update in updates)
    return sorted({position for position in positions if position is not None})


def mark_rebuilt_results(aten_module: fx.GraphModule) -> None:
    """Marks the results that AOTAutograd replaces by views of arguments. They need no memory of their own."""
    results: list[Any] = aten_module.graph.output_node().args[0]  # type: ignore[assignment]
    for result, is_rebuilt in zip(results, rebuilt_results(aten_module), strict=False):
        if isinstance(result, fx.Node):
            result.meta[REBUILT] = is_rebuilt and result.meta.get(REBUILT, True)  # It may be saved as well.


def saved_for_recomputing(forward: fx.GraphModule, backward: fx.GraphModule, first_saved: int) -> list[tuple[int, int]]:
    """The saved arguments from which the backward computes a value again: each one's place as argument and result."""
    tensors = (n for n in backward.graph.find_nodes(op="placeholder") if isinstance(n.meta.get("val"), torch.Tensor))
    names = {node.name for node in tensors if not all(map(is_of_backward, node.users))}
    positions = {node: k for k, node in enumerate(forward.graph.find_nodes(op="placeholder")) if node.name in names}
    results: list[fx.Node] = forward.graph.output_node().args[0]  # type: ignore[assignment]
    return [(positions[node], k) for k, node in enumerate(results) if k >= first_saved and node in positions]


def mark_held_arguments(forward: fx.GraphModule, backward: fx.GraphModule, first_saved: int) -> None:
    """Marks the backward's arguments that outlive it: gradients, and aliases of the forward's arguments and results."""
    results: list[Any] = forward.graph.output_node().args[0]  # type: ignore[assignment]
    visible = set(map(storage_of, (*forward.graph.find_nodes(op="placeholder"), *results[:first_saved])))
    private = {node.name for node in results[first_saved:] if storage_of(node) not in visible}
    for node in backward.graph.find_nodes(op="placeholder"):
        node.meta = node.meta | {"is_held": node.name not in private}  # The forward's node shares the old one.


def held_tensors(module: fx.GraphModule) -> list[tuple[str, torch.Tensor]]:
    """The named tensors of Dynamo's graph that AOTAutograd passes before its arguments, as an optimizer's state is."""
    return [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]


def may_call_set() -> bool:
    """Whether the code that Dynamo has traced for the graph being compiled names `set_`."""
    return any("set_" in code.co_names for code in inlined_code())


def save_before_set(joint: fx.Graph) -> None:
    """In a function that calls `set_`, stops the backward from computing any value again from an argument.

    Dynamo breaks the graph at `w.set_(...)`, so the graph does not show it. It raises the version of `w`, and autograd
    would refuse a saved `w` that eager does not save.
    """
    if not may_call_set():
        return
    log.info("nothing is recomputed from arguments, as the function may call `set_` on one")
    aliases = [*joint.find_nodes(op="placeholder")]
    for alias in aliases:
        for user in (user for user in alias.users if user.op == "call_function" and not is_of_backward(user)):
            if is_view(user):
                aliases.append(user)
            elif isinstance(alias.meta.get("val"), torch.Tensor):
                user.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
