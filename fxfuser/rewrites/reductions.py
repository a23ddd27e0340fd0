"""Splits a reduction in two where its rows lie in short runs, as the groups of a channels-last group norm do."""

import logging
import math
from typing import Any, NamedTuple

import torch
from torch import fx

from fxfuser.core.torch_internals import typical_value
from fxfuser.language.primitives import SECTOR_BYTES
from fxfuser.lowering.schedules.base import WORTH_A_LAUNCH
from fxfuser.rewrites.editing import fake_call, insert, same_shape
from fxfuser.rewrites.replacing import Replacer
from fxfuser.rewrites.views import is_view

aten = torch.ops.aten
log = logging.getLogger(__name__)

_REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.var.correction, aten.amax.default, aten.amin.default)
_COPIES = (aten.clone.default, aten._to_copy.default)
_FEWEST_ELEMENTS = WORTH_A_LAUNCH
_FEWEST_RUNS = 32
_MOST_OPS_TRACED = 12


def split_reductions(graph: fx.Graph) -> None:
    """Reduces from run to run first, which reads whole cache lines, and then along the one run that is left."""
    replacer, first_steps = Replacer(graph), dict[str, fx.Node]()
    for node in [node for node in graph.nodes if node.op == "call_function" and node.target in _REDUCTIONS]:
        x, value = node.all_input_nodes[0], node.meta["val"]
        if not value.is_floating_point() or value.dtype != x.meta["val"].dtype or replacer.is_updated(x):
            continue
        if (across := _across_runs(node)) and (result := _in_two_steps(node, across, first_steps)):
            log.info("%s is split in two, since its rows lie in short runs", node)
            result.meta["val"] = value
            node.replace_all_uses_with(result)
            graph.erase_node(node)


def _in_two_steps(node: Any, across: list[int], first_steps: dict[str, fx.Node]) -> fx.Node | None:
    """Computes the reduction `node` by way of its results over the dimensions `across`."""

    def call(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return insert(node, target, args, fake_call(target, args, kwargs), kwargs)

    def shared_call(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        if (key := repr((target, args, kwargs))) not in first_steps:
            first_steps[key] = call(target, *args, **kwargs)
        return first_steps[key]

    (x, dims, *rest), dtype = node.args, node.meta["val"].dtype
    keepdim, correction = rest[0] if rest else node.kwargs.get("keepdim", False), node.kwargs.get("correction")
    count = math.prod(x.meta["val"].shape[dim] for dim in dims)
    correction = 1 if correction is None else correction
    is_known = isinstance(count, int) and isinstance(correction, (int, float)) and correction < count
    if node.target is aten.var.correction and correction != 0 and not is_known:
        return None
    wide = shared_call(aten._to_copy.default, x, dtype=torch.float32) if dtype.itemsize < 4 else x
    if node.target is not aten.var.correction:
        result = call(node.target, shared_call(node.target, wide, across, True), dims, keepdim)
    else:
        # The parts are of one size, so the variance is the mean of theirs plus that of their means.
        means = shared_call(aten.mean.dim, wide, across, True)
        variances = shared_call(node.target, wide, across, correction=0, keepdim=True)
        between = call(node.target, means, dims, correction=0, keepdim=keepdim)
        result = call(aten.add.Tensor, call(aten.mean.dim, variances, dims, keepdim), between)
        result = call(aten.mul.Tensor, result, count / (count - correction)) if correction else result
    return result if wide is x else call(aten._to_copy.default, result, dtype=dtype)


def _across_runs(reduction: Any) -> list[int]:
    """The reduced dimensions that lead from run to run, if the runs are short and many. Otherwise none."""
    x, given = reduction.args[0], reduction.args[1] if len(reduction.args) > 1 else None
    value = x.meta["val"]
    if not given or typical_value(value.numel()) < _FEWEST_ELEMENTS:
        return []
    across, (stride, itemsize), run = {dim % value.dim() for dim in given}, _adjacency(x), 1
    while (dim := _dim_with_stride(value, stride * run)) in across:
        across.remove(dim)
        run *= typical_value(value.shape[dim])
    # Two whole sectors come at nearly full speed. Runs that share sectors with their neighbours must be longer.
    shortest = SECTOR_BYTES * (4 if run * itemsize % SECTOR_BYTES else 2)
    is_short = run > 1 and run * itemsize < shortest and dim is not None
    is_many = math.prod(typical_value(value.shape[dim]) for dim in across) >= _FEWEST_RUNS
    return sorted(across) if is_short and is_many else []


def _dim_with_stride(value: torch.Tensor, stride: int) -> int | None:
    dims = (dim for dim in range(value.dim()) if typical_value(value.shape[dim]) > 1)
    return next((dim for dim in dims if typical_value(value.stride(dim)) == stride), None)


class _Adjacency(NamedTuple):
    """How a tensor that is computed on the fly lies in the one that is read for it."""

    stride: int
    """Its own stride along the elements that are adjacent there."""
    itemsize: int


def _adjacency(node: fx.Node, ops_left: int = _MOST_OPS_TRACED) -> _Adjacency:
    """Looks through views, copies and pointwise ops, since a kernel reads their operand in their place."""
    value = node.meta["val"]
    operands = [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), torch.Tensor)]
    if ops_left and operands and is_view(node):
        return _adjacency(operands[0], ops_left - 1)
    if ops_left and (node.target in _COPIES or torch.Tag.pointwise in getattr(node.target, "tags", ())):
        for operand in (each for each in operands if same_shape(each.meta["val"], value)):
            source = _adjacency(operand, ops_left - 1)
            dim = _dim_with_stride(operand.meta["val"], source.stride)
            return _Adjacency(1 if dim is None else typical_value(value.stride(dim)), source.itemsize)
    return _Adjacency(1, value.itemsize)
