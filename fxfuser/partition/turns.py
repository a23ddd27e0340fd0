"""Makes the chunks of an unrolled loop run one after another.

They do not depend on one another, and one kernel for two chunks would rank higher and need the memory of both.
"""

from dataclasses import replace

from torch import fx

from fxfuser.partition.graph import Graph, Kind, Node

STARTS_CHUNK = "starts_chunk"
"""The key, in a node's `meta`, that marks the call with which a chunk starts."""


def with_chunks_in_turn(graph: Graph, fx_graph: fx.Graph) -> Graph:
    """`graph`, in which a chunk's first call follows the last chunk's calls, and the readers of its first result."""
    names = {node.name for node in fx_graph.nodes if STARTS_CHUNK in node.meta}
    if not names:
        return graph
    follows, start = dict(graph.follows), None
    earlier: list[Node] = []
    for node in graph.predecessors:
        if node.kind is Kind.ATEN and node.name in names:
            follows[node] = (*follows.get(node, ()), *earlier)
            start, earlier = node, []
        elif start and (node.kind is Kind.ATEN or start in node.needs):
            earlier.append(node)
    return replace(graph, follows=follows)
