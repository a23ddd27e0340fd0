"""Finds out which tensors of an ATen graph are one rank's part of a DTensor. Only reports use this."""

from typing import Any

import torch
from torch import fx

from fxfuser.core.subgraphs import graphs_of
from fxfuser.core.torch_internals import is_of_backward, local_part, traced_from, unwrapped_place
from fxfuser.partition.graph import Logical
from fxfuser.rewrites.editing import same_shape


class ShardLabels:
    """Labels the local tensors that AOTAutograd traces with the DTensors in Dynamo's graph that they are part of."""

    def __init__(self, module: fx.GraphModule) -> None:
        graphs = (part.graph for part in graphs_of(module))
        values = {(id(graph), node.name): _value(node) for graph in graphs for node in graph.nodes}
        self._dtensors = {place: value for place, value in values.items() if local_part(value) is not None}
        self._ends = {
            "argument": [*map(_value, module.graph.find_nodes(op="placeholder"))],
            "result": [*map(_value, _results(module.graph))],
        }

    def label(self, graph: fx.Graph, is_joint: bool = False) -> None:
        """Sets `meta["logical"]` in an inference graph or a joint one."""
        if not self._dtensors:
            return
        forward = (node for node in graph.nodes if not (is_joint and is_of_backward(node)))
        last = {traced_from(node): node for node in forward if _is_tensor(node)}
        for source, dtensor in self._dtensors.items():
            if source in last:
                _label(last[source], dtensor)
        ends = [(node, node.meta.get("desc")) for node in graph.find_nodes(op="placeholder")]
        ends += zip(_results(graph), graph.output_node().meta.get("desc") or (), strict=False)
        for node, description in ends:
            if _is_tensor(node) and "logical" not in node.meta and (place := unwrapped_place(description)):
                end, position, is_gradient = place
                _label(node, self._ends[end][position], is_gradient)


def _results(graph: fx.Graph) -> list[Any]:
    results = graph.output_node().args[0]
    return list(results) if isinstance(results, (list, tuple)) else [results]


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)


def _label(node: fx.Node, dtensor: Any, is_gradient: bool = False) -> None:
    """Gives `node` the logical shape of `dtensor`, and its placements unless `node` is a gradient, which may differ."""
    local = local_part(dtensor)
    if local is not None and (is_gradient or same_shape(local, node.meta["val"])):
        shape = tuple(size if isinstance(size, int) else str(size) for size in dtensor.shape)
        node.meta["logical"] = Logical(shape, () if is_gradient else tuple(map(repr, dtensor.placements)))
