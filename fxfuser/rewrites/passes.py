"""The passes that bring each ATen graph into the forms that the op table lowers, in order.

A new rewrite is a function that edits an `fx.Graph`, in a file of this folder, and a line in `ATEN_PASSES`.
docs/contributing.md has an example, and the rules that a rewrite must keep.
"""

from torch import fx

from fxfuser.core.graph_text import graph_text
from fxfuser.core.passes import Pass, PassRunner
from fxfuser.rewrites.attention import generate_attention
from fxfuser.rewrites.chunking.accumulating import accumulate_in_place
from fxfuser.rewrites.complex_views import cancel_complex_views
from fxfuser.rewrites.convolutions import split_convolution_biases
from fxfuser.rewrites.duplicates import merge_duplicates
from fxfuser.rewrites.fills import inline_fill_values
from fxfuser.rewrites.foreach import batch_foreach_ops
from fxfuser.rewrites.joined_weights import split_joined_weights
from fxfuser.rewrites.layouts import choose_layouts
from fxfuser.rewrites.matmuls import pad_matmuls, store_into_padding
from fxfuser.rewrites.overflows import check_varying_numbers
from fxfuser.rewrites.reductions import split_reductions
from fxfuser.rewrites.results import split_results
from fxfuser.rewrites.seeds import share_seeds
from fxfuser.rewrites.updates import call_in_place, narrow_updates, scatter_in_place, update_in_place
from fxfuser.rewrites.views import retrace_views
from fxfuser.rewrites.waits import read_through_waits, wait_before_updates
from fxfuser.rewrites.write_backs import write_back_before_tile_reductions

ATEN_PASSES: tuple[Pass[fx.Graph], ...] = (
    # First: the others find aliases by the storages of fake values, which AOTAutograd's edits can leave stale.
    Pass(retrace_views),
    # Before merge_duplicates: it marks the waits that count as updates, and reads must not be merged across those.
    Pass(read_through_waits),
    # Before merge_duplicates: two fills with the same number then have equal arguments.
    Pass(inline_fill_values),
    # Before merge_duplicates, which then sees one view where there were several.
    Pass(cancel_complex_views),
    # Before the passes that add updates in place, since it leaves alone whatever is updated.
    Pass(merge_duplicates),
    # After merge_duplicates, though any place among the rewrites of pure ops would do.
    Pass(split_joined_weights),
    #
    # A new rewrite of pure ops goes here, where equal ops are one node. The user's own updates are in the graph.
    #
    # After the rewrites of pure ops, so that it sees their tensors. A training graph's were chosen before the min cut.
    Pass(choose_layouts),
    # After choose_layouts: a convolution's layout decides which library runs it, and so who adds its bias.
    Pass(split_convolution_biases),
    # After choose_layouts, since it decides by them.
    Pass(split_reductions),
    # After choose_layouts, since it copies an operand whose rows its kernels could not load.
    Pass(generate_attention),
    # After merge_duplicates, so that a number is checked once. Before update_in_place: it knows scatters only by
    # their out-of-place ops.
    Pass(check_varying_numbers),
    # After merge_duplicates, so that equal operands share one pad. A training graph was padded before the min cut.
    Pass(pad_matmuls),
    # Before update_in_place: it looks for the write-backs of whole arguments, and adds more of them.
    Pass(write_back_before_tile_reductions),
    # These three only pick the ops that update_in_place may rewrite.
    Pass(narrow_updates),
    Pass(scatter_in_place),
    Pass(call_in_place),
    # After write_back_before_tile_reductions, whose write-backs it cuts down to the tile.
    Pass(update_in_place),
    # Its place is free among the passes that add updates in place.
    Pass(accumulate_in_place),
    # After pad_matmuls, whose pads it replaces.
    Pass(store_into_padding),
    # After the passes that add updates in place: it moves ops, and must see each update so as not to cross one.
    Pass(batch_foreach_ops),
    # After merge_duplicates, which does not know the nodes that it makes.
    Pass(split_results),
    #
    # A new rewrite that adds updates in place goes above batch_foreach_ops. The three below must see the final graph.
    #
    # Again, since the passes above have replaced the operands of views.
    Pass(retrace_views),
    # After every pass that adds an update, and after retrace_views: it matches updates to collectives by storage.
    Pass(wait_before_updates),
    # After every pass that could add a dropout. A training graph's seeds were shared before the min cut.
    Pass(share_seeds),
)


def rewritten(module: fx.GraphModule, passes: PassRunner) -> fx.Graph:
    """A copy of `module`'s graph after `ATEN_PASSES`. Its constants are still attributes of `module`."""
    graph = fx.Graph(owning_module=module)
    graph.output(graph.graph_copy(module.graph, {}))
    passes.record("aten", "input", graph, graph_text)
    return passes.run("aten", ATEN_PASSES, graph, graph_text)
