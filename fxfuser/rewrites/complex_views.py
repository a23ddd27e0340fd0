"""Cancels the views that decomposed complex arithmetic leaves back to back."""

import logging

import torch
from torch import fx

from fxfuser.rewrites.replacing import Replacer
from fxfuser.rewrites.views import is_view, retrace_views

aten = torch.ops.aten
log = logging.getLogger(__name__)

_UNDOES = {aten._conj.default: aten._conj.default, aten.view_as_real.default: aten.view_as_complex.default}


def cancel_complex_views(graph: fx.Graph) -> None:
    """Replaces `z.conj().conj()` by `z`, and `view_as_real(view_as_complex(x))` by `x`.

    Left in, a conjugate would force `z` into memory, and the min cut would not recompute across either view.
    """
    views = [node for node in graph.nodes if node.target in _UNDOES and is_view(node)]
    if not views:
        return
    replacer = Replacer(graph)
    for node in views:
        inner = node.all_input_nodes[0]
        while inner.target in (aten.detach.default, aten.alias.default):
            inner = inner.all_input_nodes[0]
        if inner.target is _UNDOES[node.target] and is_view(inner):
            replacer.replace(node, inner.all_input_nodes[0])
    retrace_views(graph)
    log.info("pairs of complex views cancelled: %d", replacer.count)
