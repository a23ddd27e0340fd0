"""Finds the autocast regions that torch's tracing would lose."""

from torch import fx

from fxfuser.core.subgraphs import graphs_of
from fxfuser.core.torch_internals import enters_autocast, is_autocast_on
from fxfuser.frontend.fallbacks import CannotCompile
from fxfuser.frontend.subgraphs import bodies_of, is_control_flow


def refuse_autocast_in_control_flow(module: fx.GraphModule) -> None:
    """Raises `CannotCompile` if the body of a `torch.cond` or a loop has an autocast region inside another.

    AOTAutograd traces a body several times. After the first its region is gone, and the outer autocast casts its ops.
    """
    nodes = [node for part in graphs_of(module) for node in part.graph.nodes]
    inner = {node for call in filter(is_control_flow, nodes) for body in bodies_of(call) for node in body.graph.nodes}
    regions = set(filter(enters_autocast, nodes))
    if regions & inner and (is_autocast_on() or regions - inner):
        raise CannotCompile("under autocast, torch would lose an autocast region in the body of a `cond` or a loop")
