"""The subgraphs of Dynamo's graph: the bodies of `checkpoint`, `cond`, nested compile regions and their kind."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.utils.checkpoint import checkpoint

from fxfuser.core.subgraphs import CONTROL_FLOW, graphs_of, higher_order_name, subgraphs_of
from fxfuser.core.torch_internals import checkpoint_contexts_of, decomposing_only_in

log = logging.getLogger(__name__)


def in_each_graph(edit: Callable[[fx.GraphModule], None]) -> Callable[[fx.GraphModule], None]:
    """A pass that runs `edit` on a graph and on each of its subgraphs, and goes by the name of `edit`."""

    @functools.wraps(edit)
    def run(module: fx.GraphModule) -> None:
        for part in graphs_of(module):
            edit(part)

    return run


def is_control_flow(node: fx.Node) -> bool:
    """Whether `node` calls `cond` or its kind."""
    return higher_order_name(node.target) in CONTROL_FLOW


def bodies_of(call: fx.Node) -> list[fx.GraphModule]:
    """The subgraphs that `call` takes, and those inside them."""
    return [part for body in subgraphs_of(call) for part in graphs_of(body)]


def call_body(body: fx.GraphModule, *operands: Any) -> Any:
    return fx.Interpreter(body).run(*operands)  # Unlike a plain call, this keeps each op's source line.


def inline_checkpoints_of_control_flow(module: fx.GraphModule) -> None:
    """Makes a plain call of each checkpoint that holds `cond` or its kind, which torch cannot trace there."""
    for node in [n for n in module.graph.nodes if higher_order_name(n.target) == "tag_activation_checkpoint"]:
        if any(is_control_flow(inner) for body in bodies_of(node) for inner in body.graph.nodes):
            log.info("%s holds control flow, so the min cut chooses what to save of it", node)
            node.target, node.kwargs = call_body, {}
            module.recompile()


def restore_eager_calls(module: fx.GraphModule, is_traced_later: bool = False) -> None:
    """Fits Dynamo's graph to run in PyTorch. Its ops for regions and checkpoints are meant only to be traced.

    Called on real tensors, the first has no backward, and the second computes its body again with other random numbers.
    """
    for node in module.graph.nodes:
        name = higher_order_name(node.target)
        for body in subgraphs_of(node):
            restore_eager_calls(body, is_traced_later or is_control_flow(node))
        if name == "invoke_subgraph":
            node.target, node.args = _plainly, (node.args[0], *node.args[2:])
        elif name == "tag_activation_checkpoint" and not is_traced_later:
            node.target, node.kwargs = _checkpointed, {}
    module.recompile()


def _plainly(body: fx.GraphModule, *operands: Any) -> Any:
    return body(*operands)


def _checkpointed(body: fx.GraphModule, *operands: Any) -> Any:
    return checkpoint(body, *operands, use_reentrant=False, context_fn=checkpoint_contexts_of(body))


def other_subgraphs_stay_whole() -> contextlib.AbstractContextManager[Any]:
    """Keeps decompositions out of the subgraphs that run in PyTorch, where they would only add launches.

    The body of an associative scan is decomposed later, when it is traced again for many pairs at once.
    """
    return decomposing_only_in(lambda op: op.name() in CONTROL_FLOW and op.name() != "associative_scan")
