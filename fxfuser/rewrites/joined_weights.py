"""Multiplies by each weight of a `cat` in turn, so that the joined weight is never made."""

import itertools
import logging
from collections.abc import Iterator
from typing import cast

import torch
from torch import fx

from fxfuser.core.torch_internals import typical_value
from fxfuser.lowering.matmul_routing import LEAST_DENSE_WEIGHT, may_make_a_weight
from fxfuser.lowering.schedules.matmul.candidates import MOST_ROWS
from fxfuser.lowering.schedules.matmul.problem import HALVES, STORED
from fxfuser.lowering.schedules.matmul.work import FEW_ROWS
from fxfuser.rewrites.editing import insert_call
from fxfuser.rewrites.views import is_view, view_chain

aten = torch.ops.aten
log = logging.getLogger(__name__)

_MOST_STEPS = 32


def split_joined_weights(graph: fx.Graph) -> None:
    """Makes `x @ cat(weights).T` a `cat` of matmuls by slices of that weight, which then are siblings in one kernel.

    Any slices would give the same values. Lowering finds that each of these lies within one of the weights.
    """
    for matmul in [node for node in graph.nodes if node.target in (aten.mm.default, aten.addmm.default)]:
        result, (*bias, x, weight) = matmul.meta["val"], cast(tuple[fx.Node, ...], matmul.args)
        if result.dtype not in HALVES or not isinstance(result.shape[1], int):
            continue
        if widths := next(filter(None, (_widths(cat, dim, matmul) for cat, dim in _cats(weight))), None):
            log.info("%s is split into matmuls of %s columns", matmul, widths)
            parts = []
            for span in itertools.pairwise(itertools.accumulate(widths, initial=0)):
                *own_bias, own_weight = (_columns(matmul, tensor, *span) for tensor in (*bias, weight))
                parts.append(insert_call(matmul, matmul.target, *own_bias, x, own_weight, **matmul.kwargs))
            matmul.replace_all_uses_with(insert_call(matmul, aten.cat.default, parts, 1))
            graph.erase_node(matmul)


def _columns(matmul: fx.Node, tensor: fx.Node, start: int, stop: int) -> fx.Node:
    """Those columns of the weight or of the bias, which may be broadcast."""
    is_broadcast = typical_value(tensor.meta["val"].shape[-1]) == 1 if tensor.meta["val"].dim() else True
    return tensor if is_broadcast else insert_call(matmul, aten.slice.Tensor, tensor, -1, start, stop)


def _cats(weight: fx.Node) -> Iterator[tuple[fx.Node, int]]:
    """The nearest `cat`s that `weight` is made from, each with the dimension in which it should have the columns."""
    pending = [(weight, -1)]
    for node, dim in itertools.islice(pending, _MOST_STEPS):
        if node.target is aten.cat.default:
            yield node, dim
        if is_view(node) or may_make_a_weight(node.target):
            is_turned = node.target is aten.t.default or (
                node.target is aten.permute.default and node.args[1] == [1, 0]
            )
            tensors = (source for source in node.all_input_nodes if isinstance(source.meta.get("val"), torch.Tensor))
            pending += [(source, -1 - dim if is_turned else dim) for source in tensors]


def _widths(cat: fx.Node, dim: int, matmul: fx.Node) -> list[int] | None:
    """The result's columns that come from each operand of `cat`, if our kernel would take their matmuls."""
    joined, (rows, columns), pieces = cat.meta["val"], matmul.meta["val"].shape, cat.args[0]
    assert isinstance(pieces, list)
    values, along = [piece.meta["val"] for piece in pieces], cat.args[1] if len(cat.args) > 1 else 0
    is_stored = joined.dtype in STORED
    are_given = all([*view_chain(piece)][-1].op in ("placeholder", "get_attr") for piece in pieces)
    if not are_given or joined.dim() != 2 or along not in (dim % 2, dim % 2 - 2):
        return None
    if not all(value.dim() == 2 and all(isinstance(n, int) and n for n in value.shape) for value in values):
        return None
    if typical_value(rows) > (MOST_ROWS if is_stored else FEW_ROWS) or columns % joined.shape[dim]:
        return None
    if not is_stored and min(value.numel() for value in values) < LEAST_DENSE_WEIGHT:
        return None
    return [value.shape[dim] * columns // joined.shape[dim] for value in values]
