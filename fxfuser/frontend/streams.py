"""Finds the frames that use streams or events, which must run in eager.

Neither an ATen graph nor a kernel keeps work on its side of a wait. Dynamo's own graph will not do either: it only
marks the ops under `with stream:`, takes `query()` for a constant, and swaps `torch.cuda`'s events and streams for
generic ones, which torch 2.11 does not wait for.
"""

import torch
from torch import fx

from fxfuser.core.subgraphs import graphs_of
from fxfuser.frontend.fallbacks import Fallbacks

_DEVICE_WAITS = ("synchronize", "_cuda_synchronize", "_accelerator_synchronizeDevice")


def skip_frame_with_streams(module: fx.GraphModule, fallbacks: Fallbacks) -> None:
    """Skips the frame if its graph, or a subgraph, names a stream or an event, or waits for the device."""
    nodes = (node for part in graphs_of(module) for node in part.graph.nodes)
    if any(map(_is_about_streams, nodes)):
        fallbacks.skip_frame(
            "it uses streams or events, or synchronizes, and compiled code would not keep that order. "
            "The functions that it calls are still compiled"
        )


def _is_about_streams(node: fx.Node) -> bool:
    if isinstance(node.meta.get("example_value"), (torch.Stream, torch.Event)):
        return True
    if "stream" in node.meta.get("custom", ()):
        return True
    return node.op == "call_function" and (
        str(node.target).startswith("streams.") or getattr(node.target, "__name__", None) in _DEVICE_WAITS
    )
