"""Keeps AOTAutograd from dropping, repeating or moving a draw from torch's generator.

It takes a random op for a pure one. So it drops a draw that nothing reads, which shifts all later numbers, and under a
memory budget it has the backward draw again, which gives gradients for other numbers than the forward used.
"""

import contextlib
import logging
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fxfuser.core.collectives import op_of
from fxfuser.core.torch_internals import (
    HigherOrderOperator,
    OpOverload,
    also_impure,
    argument_names,
    arguments_by_name,
    checkpoints_ignored_in_inference,
    fake_mode_of,
    is_of_backward,
    keep_in_backward,
    keep_in_forward,
    replaying_only,
)
from fxfuser.frontend.subgraphs import bodies_of

log = logging.getLogger(__name__)

_REPEATED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
# The key, in the `meta` of a call such as `cond`, of whether a subgraph draws. The min cut's copies have no module.
_BODY_DRAWS = "body_draws"


def is_draw(node: fx.Node) -> bool:
    """Whether an ATen node may move the generator. Attention is tagged as random even with no dropout."""
    op = op_of(node.target, node.args)
    if isinstance(op, HigherOrderOperator):
        if _BODY_DRAWS not in node.meta and node.graph.owning_module is not None:
            node.meta[_BODY_DRAWS] = any(is_draw(inner) for body in bodies_of(node) for inner in body.graph.nodes)
        return bool(node.meta.get(_BODY_DRAWS))
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    if op.namespace != "aten" or "dropout_p" not in argument_names(op):
        return True
    return bool(arguments_by_name(op, node.args, node.kwargs).get("dropout_p"))


def _is_eagers_draw(node: fx.Node) -> bool:
    """Whether eager makes this draw too. The seed of fused dropout is ours, and `share_seeds` places it."""
    return node.target is not torch.ops.fxfuser.draw_seed.default and is_draw(node)


@contextlib.contextmanager
def draws_have_effects(module: fx.GraphModule) -> Iterator[None]:
    """While AOTAutograd traces Dynamo's `module`, has it keep unused draws, and accept those under a checkpoint."""
    has_backward = module.graph.find_nodes(op="call_function", target=torch.autograd.grad)
    with also_impure(_is_eagers_draw), contextlib.nullcontext() if has_backward else checkpoints_ignored_in_inference():
        yield


def pin_draws(joint: fx.Graph) -> None:
    """Makes the min cut keep each draw in the half that made it, the forward or the backward.

    A random op under a checkpoint keeps its mark: the backward replays it from the generator's saved state, as eager
    does. The min cut cannot replay a subgraph that draws, so its results are saved.
    """
    for node in filter(_is_eagers_draw, joint.nodes):
        if is_of_backward(node):
            keep_in_backward(node)
        elif node.meta.get("recompute") not in _REPEATED or not isinstance(node.target, OpOverload):
            log.debug("%s is never recomputed: it draws random numbers", node)
            keep_in_forward(node)


def save_draws(joint: fx.Graph) -> None:
    """Has the forward save what it draws under a checkpoint. A CUDA graph cannot save and restore the generator."""
    for node in filter(_is_eagers_draw, joint.nodes):
        if not is_of_backward(node):
            keep_in_forward(node)


def replaying_draws() -> contextlib.AbstractContextManager[Any]:
    """While the min cut runs, has checkpointed draws take eager's numbers. Attention without dropout runs again."""
    return replaying_only(_is_eagers_draw)


def tidy_replays(joint: fx.Graph, backward: fx.GraphModule) -> None:
    """Drops the backward's copies of checkpointed draws that it does not read, and gives each replay a fake value."""
    draws = {node.name: node for node in joint.nodes if _is_eagers_draw(node) and not is_of_backward(node)}
    if not draws:
        return
    backward.graph.eliminate_dead_code(lambda node: node.name not in draws and node.is_impure())
    backward.recompile()
    for node in backward.graph.nodes:
        is_replay = isinstance(node.target, HigherOrderOperator) and node.target.name() == "run_with_rng_state"
        if is_replay and "val" not in node.meta and all(user.target is not operator.getitem for user in node.users):
            (state, op, *args), kwargs = fx.node.map_arg((node.args, node.kwargs), lambda n: n.meta["val"])
            with fake_mode_of(state):
                node.meta["val"] = op(*args, **kwargs)
