"""Lets cuBLAS add each chunk's product to the running total where that lies."""

from torch import fx

from fxfuser.custom_ops.wide_mm import WIDE_MM, WIDE_MM_INTO
from fxfuser.rewrites.editing import insert


def accumulate_in_place(graph: fx.Graph) -> None:
    """Turns a `wide_mm` that adds to a total into an update of that total. Only the next chunk reads a total."""
    for product in graph.find_nodes(op="call_function", target=WIDE_MM):
        if len(product.args) == 3 and (total := product.args[2]).target is WIDE_MM:
            insert(product, WIDE_MM_INTO, product.args, None)
            product.replace_all_uses_with(total)
            graph.erase_node(product)
