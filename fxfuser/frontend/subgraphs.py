"""The subgraphs of Dynamo's graph: the bodies of `checkpoint`, `cond`, nested compile regions and their kind."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

from torch import fx

from fxfuser.core.subgraphs import CONTROL_FLOW, graphs_of, higher_order_name, subgraphs_of
from fxfuser.core.torch_internals import decomposing_only_in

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


def other_subgraphs_stay_whole() -> contextlib.AbstractContextManager[Any]:
    """Keeps decompositions out of the subgraphs that run in PyTorch, where they would only add launches.

    The body of an associative scan is decomposed later, when it is traced again for many pairs at once.
    """
    return decomposing_only_in(lambda op: op.name() in CONTROL_FLOW and op.name() != "associative_scan")
