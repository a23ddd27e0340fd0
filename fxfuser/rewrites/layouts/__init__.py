"""Chooses the layouts of inner tensors for the graph as a whole. docs/layouts.md describes the result.

`reads.py` finds who reads each tensor and along which dimensions, `choosing.py` picks the memory orders, and
`applying.py` edits the graph.
"""

from torch import fx

from fxfuser.rewrites.layouts.applying import apply_orders
from fxfuser.rewrites.layouts.choosing import best_orders
from fxfuser.rewrites.layouts.reads import Reads

_IS_DONE = "has_chosen_layout"


def choose_layouts(graph: fx.Graph) -> None:
    """Runs convolutions channels-last where they gain from it, and lays other tensors out to be transposed least.

    In training this comes before the min cut, so a tensor is saved in the layout that both passes want.
    """
    if any(node.meta.get(_IS_DONE) for node in graph.nodes):  # It is one half of a joint graph.
        return
    reads = Reads(graph)
    apply_orders(graph, reads, best_orders(reads))
    for node in graph.nodes:
        node.meta[_IS_DONE] = True
