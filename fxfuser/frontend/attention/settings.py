"""Follows the `autocast` and `sdpa_kernel` regions of Dynamo's graph, which it enters and leaves by calls."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxfuser.core.subgraphs import subgraphs_of
from fxfuser.core.torch_internals import enters_autocast, is_in_dual_level, leaves_autocast, sdpa_backends_set_by
from fxfuser.frontend.subgraphs import is_control_flow
from fxfuser.frontend.workarounds import name_of


class Settings(NamedTuple):
    """The regions of the graph that a node is in. Those around the compiled call are in force anyway."""

    autocasts: tuple[tuple[Any, ...], ...] = ()
    """The arguments of each `torch.autocast`, outermost first."""
    backends: tuple[SDPBackend, ...] | None = None
    is_in_control_flow: bool = False
    """There torch needs the gradients of all branches, or of all iterations, to have the same strides."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for arguments in self.autocasts:
                stack.enter_context(torch.autocast(*arguments))
            if self.backends is not None:
                stack.enter_context(sdpa_kernel(list(self.backends)))
            yield


def settings_of(module: fx.GraphModule, outer: Settings | None = None) -> dict[fx.Node, Settings]:
    """The settings under which each node of `module` and of its subgraphs runs."""
    settings, current = {}, outer or Settings()
    for node in module.graph.nodes:
        if enters_autocast(node):
            current = current._replace(autocasts=(*current.autocasts, node.args))
        elif leaves_autocast(node):
            current = current._replace(autocasts=current.autocasts[:-1])
        elif (backends := sdpa_backends_set_by(node)) is not None:
            current = current._replace(backends=backends)
        settings[node] = current
        for body in subgraphs_of(node):
            inner = current._replace(is_in_control_flow=True) if is_control_flow(node) else current
            settings |= settings_of(body, inner)
    return settings


def is_sdpa_restricted(settings: Settings) -> bool:
    """Whether the user has switched off one of SDPA's kernels, inside the graph or around it."""
    flags = torch.backends.cuda
    with settings._replace(autocasts=()).applied():
        tests = (
            flags.flash_sdp_enabled,
            flags.mem_efficient_sdp_enabled,
            flags.cudnn_sdp_enabled,
            flags.math_sdp_enabled,
        )
        return not all(is_enabled() for is_enabled in tests)


def takes_derivatives(module: fx.GraphModule) -> bool:
    """Whether the graph differentiates anything itself, or runs under forward-mode AD."""
    asks = (node.target is torch.autograd.grad or name_of(node) == "_enter_dual_level" for node in module.graph.nodes)
    return is_in_dual_level() or any(asks)
