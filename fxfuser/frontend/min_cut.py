"""Splits the joint graph of training into a forward and a backward graph."""

import logging
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch import fx

from fxfuser.core.graph_text import graph_text
from fxfuser.core.passes import PassRunner
from fxfuser.core.torch_internals import also_impure, also_saving, fusible_for_min_cut, saving_symbols_from
from fxfuser.custom_ops.fast_exp import FAST_EXP
from fxfuser.frontend.collective_tracing import FORWARD_RESULTS, unpin_collectives
from fxfuser.frontend.draws import replaying_draws, tidy_replays
from fxfuser.frontend.losses import is_gradient_ahead
from fxfuser.frontend.passes import JOINT_PASSES
from fxfuser.frontend.shards import ShardLabels
from fxfuser.frontend.workarounds import marked_as_saved, read_inner_sizes
from fxfuser.rewrites.epilogue_results import save_epilogue_results

aten = torch.ops.aten
log = logging.getLogger(__name__)

# The pointwise ops of the table that torch does not tag as such.
_UNTAGGED_POINTWISE = (
    *(aten.elu_backward, aten.hardshrink_backward, aten.hardtanh_backward, aten.softplus_backward),
    *(aten.leaky_relu, aten.leaky_relu_backward, aten.softshrink_backward, aten.floor_divide),
    *(aten.fill, aten.new_full, aten.new_ones, aten.ones_like, FAST_EXP.overloadpacket),
)


def split_joint_graph(
    passes: PassRunner, shards: ShardLabels, joint: fx.GraphModule, *args: Any, **kwargs: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Runs `JOINT_PASSES`, and then torch's min cut. From `joint` on, the arguments are AOTAutograd's."""
    results = kwargs["num_fwd_outputs"]
    joint.graph.output_node().meta[FORWARD_RESULTS] = results
    shards.label(joint.graph, is_joint=True)
    passes.record("joint", "input", joint.graph, graph_text)
    passes.run("joint", JOINT_PASSES, joint.graph, graph_text)

    def more_to_save(saved: list[fx.Node], forward: list[fx.Node], backward: list[fx.Node]) -> list[fx.Node]:
        better = [] if "fuse_epilogues" in passes.disabled else save_epilogue_results(saved, forward)
        return [*better, *marked_as_saved([*saved, *better], forward, backward)]

    with (
        fusible_for_min_cut(_UNTAGGED_POINTWISE),
        saving_symbols_from(read_inner_sizes),
        also_saving(more_to_save),
        replaying_draws(),
        also_impure(is_gradient_ahead),
    ):
        forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
    unpin_collectives(forward, backward)
    tidy_replays(joint.graph, backward)
    log.info("the min cut saves for the backward: %s", list(forward.graph.output_node().args[0][results:]))
    return forward, backward
