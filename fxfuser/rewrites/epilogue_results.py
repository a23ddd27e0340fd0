"""Has the forward save what an epilogue makes of a matmul's result, in place of that result."""

import logging
from collections.abc import Collection, Container, Iterable

import torch
from torch import fx

from fxfuser.core.torch_internals import typical_value
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.schedules.dense.problem import MATMULS
from fxfuser.rewrites.views import is_view

log = logging.getLogger(__name__)


def save_epilogue_results(saved: Collection[fx.Node], forward: Iterable[fx.Node]) -> list[fx.Node]:
    """The nodes to save as well, after each of which the backward has no use for one matmul's result.

    The min cut takes such a result to be in memory anyway, so it saves that and not `residual + result`. But a kernel
    with an epilogue stores only the sum, which the next layer needs, and the backward then loads one tensor less.
    """
    in_forward, better = set(forward), []
    for value in saved:
        last = value
        while is_view(last):
            last = last.args[0]  # type: ignore[assignment]
        if last.target not in MATMULS or last.meta["val"].itemsize != 2:
            continue
        matmul = last
        while follower := _only_follower(last, in_forward):
            last = follower
        if last is not matmul:
            log.info("%s is saved in place of %s", last, matmul)
            better.append(last)
    return [node for node in dict.fromkeys(better) if node not in saved]


def _only_follower(node: fx.Node, forward: Container[fx.Node]) -> fx.Node | None:
    """The one op that reads `node`, if that is pointwise, is of the same size, and is the min cut's to decide on."""
    readers = _readers(node)
    if len(readers) != 1 or (reader := readers.pop()) not in forward or "recompute" in reader.meta:
        return None
    is_pointwise = reader.target in OPS and torch.Tag.pointwise in getattr(reader.target, "tags", ())
    # The caller may update a result in place, which autograd would refuse for a saved one.
    is_returned = any(user.op == "output" for user in _readers(reader))
    return reader if is_pointwise and not is_returned and _bytes(reader) == _bytes(node) else None


def _readers(node: fx.Node) -> set[fx.Node]:
    """The nodes that read `node`, looking through its views."""
    return {reader for user in node.users for reader in (_readers(user) if is_view(user) else [user])}


def _bytes(node: fx.Node) -> int:
    return typical_value(node.meta["val"].numel()) * node.meta["val"].itemsize
