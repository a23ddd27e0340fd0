"""Splits a `cat` or `stack` of more tensors than a kernel takes into joins that each fill their part of the result."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fxfuser.decompositions.registry import is_empty, kernels_can_hold
from fxfuser.join_into import JOIN_INTO
from fxfuser.lowering.ops.movement import MOST_PIECES
from fxfuser.rewrites.editing import call_before, insert, sizes_as_arguments
from fxfuser.torch_internals import memory_format_of, typical_value

aten = torch.ops.aten

# Every element tests every piece of its part. Once a part hides the time of a launch, more pieces only cost.
_ENOUGH_ELEMENTS = 1 << 23


def split_long_joins(graph: fx.Graph) -> None:
    has_gpu = any(getattr(node.meta.get("val"), "is_cuda", False) for node in graph.nodes)
    for join in [node for node in graph.nodes if node.target in (aten.cat.default, aten.stack.default)]:
        given: Any = join.args[0]
        pieces = [piece for piece in given if not is_empty(piece.meta["val"])]
        values = [node.meta["val"] for node in (join, *pieces)]
        if len(pieces) > MOST_PIECES and all(kernels_can_hold(v) and v.is_cuda == has_gpu for v in values):
            _split(join, pieces)


def _split(join: Any, pieces: Sequence[fx.Node]) -> None:
    value, stacked = join.meta["val"], join.target is aten.stack.default
    dim = (join.args[1] if len(join.args) > 1 else join.kwargs.get("dim", 0)) % value.dim()
    add = functools.partial(_added, join)

    def shape(piece: fx.Node) -> list[Any]:
        sizes = sizes_as_arguments(join, piece, piece.meta["val"].shape)
        return [*sizes[:dim], 1, *sizes[dim:]] if stacked else sizes

    parts, sizes = list(_parts(pieces)), shape(pieces[0])
    lengths = [functools.reduce(add, (shape(piece)[dim] for piece in part)) for part in parts]
    *starts, sizes[dim] = itertools.accumulate(lengths, add, initial=0)
    kind = {"dtype": value.dtype, "device": value.device, "memory_format": memory_format_of(value)}
    result = insert(join, aten.empty.memory_format, (sizes,), value, kind)
    for part, start, length in zip(parts, starts, lengths, strict=True):
        # As a call and not a view, it has a pointer of its own. So equal parts are one kernel, compiled once.
        place = call_before(join, torch.narrow, result, dim, start, length)
        place.meta["is_bookkeeping"] = True
        insert(join, JOIN_INTO, (place, part, dim, stacked), place.meta["val"])
    join.replace_all_uses_with(result)
    join.graph.erase_node(join)


def _parts(pieces: Sequence[fx.Node]) -> Iterator[list[fx.Node]]:
    part, elements = [], 0
    for piece in pieces:
        part.append(piece)
        elements += typical_value(piece.meta["val"].numel())
        if len(part) == MOST_PIECES or elements >= _ENOUGH_ELEMENTS:
            yield part
            part, elements = [], 0
    if part:
        yield part


def _added(join: fx.Node, a: Any, b: Any) -> Any:
    """The sum of two sizes, each an integer or a node."""
    total = operator.add(*(size.meta["val"] if isinstance(size, fx.Node) else size for size in (a, b)))
    return total if isinstance(total, int) else insert(join, operator.add, (a, b), total)
