"""Merges equal expressions, such as the attention mask that each layer of a model makes anew."""

from collections.abc import Hashable

from torch import fx

from fxfuser.lowering.ops import OPS
from fxfuser.rewrites.editing import storage_of
from fxfuser.rewrites.views import is_view
from fxfuser.torch_internals import OpOverload, mutated_arguments


def merge_duplicates(graph: fx.Graph) -> None:
    """Only views and ops of the table, which are known to be pure. Each returned tensor keeps its own memory."""
    updates = (node for node in graph.nodes if isinstance(node.target, OpOverload) and mutated_arguments(node.target))
    updated = {storage_of(update) for update in updates} - {None}
    returned = set(map(storage_of, graph.output_node().all_input_nodes))
    first: dict[Hashable, fx.Node] = {}
    for node in graph.nodes:
        value = node.meta.get("val")
        if node.op != "call_function" or not (node.target in OPS or is_view(node)):
            continue
        if updated and not updated.isdisjoint(map(storage_of, (node, *node.all_input_nodes))):
            continue
        # As text, 0.0 differs from -0.0, and 1 from 1.0.
        twin = first.setdefault((node.target, repr((node.args, node.kwargs)), getattr(value, "dtype", None)), node)
        if twin is not node and storage_of(node) not in returned:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)
