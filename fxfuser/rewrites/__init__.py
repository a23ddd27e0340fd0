"""Rewrites an ATen graph into the forms that the op table lowers. Every node keeps a fake value."""

from torch import fx

from fxfuser.rewrites.duplicates import merge_duplicates
from fxfuser.rewrites.foreach import batch_foreach_ops
from fxfuser.rewrites.matmuls import pad_matmuls, store_into_padding
from fxfuser.rewrites.overflows import check_varying_numbers
from fxfuser.rewrites.results import split_results
from fxfuser.rewrites.scatters import scatter_in_place
from fxfuser.rewrites.seeds import share_seeds
from fxfuser.rewrites.updates import inline_fill_values, narrow_updates
from fxfuser.rewrites.views import retrace_views
from fxfuser.rewrites.waits import read_through_waits, wait_before_updates
from fxfuser.rewrites.write_backs import write_back_before_tile_reductions


def rewritten(module: fx.GraphModule) -> fx.Graph:
    """A copy of `module`'s graph, whose constants are still attributes of `module`."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    retrace_views(graph)
    read_through_waits(graph)
    inline_fill_values(graph, module)
    merge_duplicates(graph)
    check_varying_numbers(graph)
    pad_matmuls(graph)
    write_back_before_tile_reductions(graph)
    narrow_updates(graph)
    scatter_in_place(graph)
    store_into_padding(graph)
    batch_foreach_ops(graph)
    split_results(graph)
    retrace_views(graph)
    wait_before_updates(graph)
    share_seeds(graph)
    return graph
