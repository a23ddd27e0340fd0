"""The frontend's passes, in order: those over Dynamo's graph, and those over the joint graph of training.

Each ATen graph that AOTAutograd then hands over goes through `rewrites/passes.py`.
"""

from torch import fx

from fxfuser.core.passes import Pass
from fxfuser.frontend.attention.handwritten import fuse_attention
from fxfuser.frontend.attention.layouts import densify_attention_masks
from fxfuser.frontend.attention.notes import note_attention
from fxfuser.frontend.attention.sdpa_calls import simplify_sdpa_calls
from fxfuser.frontend.collective_tracing import functionalize_collectives, pin_collectives
from fxfuser.frontend.draws import pin_draws
from fxfuser.frontend.losses import chunk_losses
from fxfuser.frontend.regions import pin_regions
from fxfuser.frontend.resampling import resample_by_axis
from fxfuser.frontend.shortcuts import skip_dropouts, skip_resampling, skip_self_assignments
from fxfuser.frontend.strides import lay_out_results
from fxfuser.frontend.subgraphs import in_each_graph, inline_checkpoints_of_control_flow
from fxfuser.frontend.workarounds import (
    check_one_hots,
    keep_addcmul_whole,
    keep_channels_last,
    keep_copies,
    keep_strides,
    mask_index_fills,
    save_what_reads_updated_arguments,
)
from fxfuser.rewrites.complex_views import cancel_complex_views
from fxfuser.rewrites.convolutions import split_convolution_biases
from fxfuser.rewrites.duplicates import merge_duplicates
from fxfuser.rewrites.layouts import choose_layouts
from fxfuser.rewrites.lookups import recompute_lookups
from fxfuser.rewrites.masks import mask_relus_by_their_operands
from fxfuser.rewrites.matmuls import pad_matmuls
from fxfuser.rewrites.pooling import narrow_pool_indices
from fxfuser.rewrites.seeds import share_seeds
from fxfuser.rewrites.views import see_through_detaches
from fxfuser.rewrites.weights import recompute_dense_weights
from fxfuser.rewrites.write_backs import mark_arguments_of_tiles

# These run before AOTAutograd traces, because its tracing is what would lose or refuse what they keep. Wrap a new one
# in `in_each_graph`, so that it reaches the bodies of `checkpoint` and other subgraphs. Those that are not
# wrapped walk the subgraphs themselves, since what they do in a body depends on the graph around it.
DYNAMO_PASSES: tuple[Pass[fx.GraphModule], ...] = (
    # First: it mistakes a call with no example value for an update, and later passes add such calls.
    Pass(keep_copies),
    # These trace the user's calls on their example values, so they come before the passes that add calls with none.
    Pass(fuse_attention),
    # Before densify_attention_masks, which would copy the masks that it drops.
    Pass(simplify_sdpa_calls),
    # Before keep_strides: the `index_fill_` that it writes keeps its strides already, and needs no second copy.
    Pass(in_each_graph(mask_index_fills)),
    # Before skip_resampling, which replaces calls that it looks for.
    Pass(in_each_graph(keep_channels_last)),
    # These each rewrite calls that no later pass looks for, so their order is free.
    Pass(in_each_graph(check_one_hots)),
    Pass(in_each_graph(densify_attention_masks)),
    Pass(in_each_graph(keep_strides)),
    Pass(in_each_graph(keep_addcmul_whole)),
    Pass(in_each_graph(functionalize_collectives)),
    Pass(in_each_graph(skip_resampling)),
    Pass(in_each_graph(skip_self_assignments)),
    Pass(skip_dropouts),
    Pass(in_each_graph(lay_out_results)),
    Pass(in_each_graph(inline_checkpoints_of_control_flow)),
    # After skip_resampling, which replaces the calls that eager does not resample along each axis.
    Pass(in_each_graph(resample_by_axis)),
    # After keep_copies: its marks have no example values. It marks the arguments of the whole graph.
    Pass(mark_arguments_of_tiles),
)

# These run on the forward and backward as one graph, because they bear on what the min cut saves.
JOINT_PASSES: tuple[Pass[fx.Graph], ...] = (
    # Before pad_matmuls, which carries a note over to the matmul that it writes.
    Pass(note_attention),
    # Its place is free. It numbers the masks while both halves are one graph, so a recomputed mask is the same.
    Pass(share_seeds),
    # Before mask_relus_by_their_operands, which looks through an alias but not through a detach.
    Pass(see_through_detaches),
    # Before merge_duplicates, as in each ATen graph.
    Pass(cancel_complex_views),
    # Before pad_matmuls, so that equal operands share one pad. It stands in for the min cut's own merging.
    Pass(merge_duplicates),
    # Before mask_relus_by_their_operands, since it takes over the mask of a ReLU before a max pooling.
    Pass(narrow_pool_indices),
    # After merge_duplicates, so that equal operands share one copy. Before pad_matmuls, whose pads keep their order.
    Pass(choose_layouts),
    # After choose_layouts: a convolution's layout decides which library runs it, and so who adds its bias.
    Pass(split_convolution_biases),
    # Before recompute_dense_weights, so that the padded copy of a weight is recomputed too.
    Pass(pad_matmuls),
    # After see_through_detaches.
    Pass(mask_relus_by_their_operands),
    # After pad_matmuls, which would not pad the matmuls of the gradients that it writes.
    Pass(chunk_losses),
    # Before save_what_reads_updated_arguments, whose marks must override these.
    Pass(recompute_dense_weights),
    Pass(recompute_lookups),
    # After every pass that adds a reader of an argument, or marks one to be recomputed.
    Pass(save_what_reads_updated_arguments),
    # Its place is free.
    Pass(pin_regions),
    # After the passes that mark nodes to be recomputed or saved, since it reads those marks.
    Pass(pin_draws),
    # Last: it reads the final marks, and gives ops a keyword argument with which they can no longer be called.
    Pass(pin_collectives),
)

# These run on a graph that has no backward, in place of JOINT_PASSES.
INFERENCE_PASSES: tuple[Pass[fx.Graph], ...] = (Pass(note_attention), Pass(chunk_losses))
