"""The higher-order ops whose subgraphs are compiled, and the subgraphs of a graph."""

import operator
from typing import Any

from torch import fx

from fxfuser.core.torch_internals import HigherOrderOperator

REGIONS = ("call_region", "call_opaque_region")
ATTENTION = ("flex_attention", "flex_attention_backward")
CONTROL_FLOW = ("cond", "while_loop", "while_loop_stack_output", "map_impl", "scan", "associative_scan")


def higher_order_name(target: Any) -> str | None:
    """The name of a higher-order op, such as `cond`. None for any other target."""
    return target.name() if isinstance(target, HigherOrderOperator) else None


def graphs_of(module: fx.GraphModule) -> list[fx.GraphModule]:
    """`module` and its subgraphs at any depth, each once."""
    return [part for part in module.modules() if isinstance(part, fx.GraphModule)]


def called_graphs_of(module: fx.GraphModule) -> list[fx.GraphModule]:
    """As `graphs_of`, without those that no node calls. Dynamo leaves one behind when it merges equal regions."""
    bodies = dict.fromkeys(body for node in module.graph.nodes for body in subgraphs_of(node))
    return [*dict.fromkeys([module, *(part for body in bodies for part in called_graphs_of(body))])]


def subgraphs_of(call: fx.Node) -> list[fx.GraphModule]:
    """The subgraphs that `call` takes."""
    names = (str(node.target) for node in call.all_input_nodes if node.op == "get_attr")
    attributes = (operator.attrgetter(name)(call.graph.owning_module) for name in names)
    return [body for body in attributes if isinstance(body, fx.GraphModule)]
