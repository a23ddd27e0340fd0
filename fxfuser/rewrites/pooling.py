"""Has max pooling save a byte for each window, where autograd saves an int64 index and the whole input."""

import logging
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from fxfuser.custom_ops.pooling import MAX_POOL_GRADIENT, MAX_POOL_OFFSETS, MAX_POOLS
from fxfuser.rewrites.editing import insert_call, insert_sizes, same_shape_and_strides
from fxfuser.rewrites.views import retrace_views

aten = torch.ops.aten
log = logging.getLogger(__name__)

_BACKWARDS = {2: aten.max_pool2d_with_indices_backward.default, 3: aten.max_pool3d_with_indices_backward.default}
_ERASED = (operator.getitem, aten.relu.default, *MAX_POOLS.values(), *_BACKWARDS.values())
# The backward visits every window that covers an element. Past this many, it is faster to pool one axis at a time.
_MOST_COVERING = 16


class _Windows(NamedTuple):
    """The settings of a pooling, each with an entry for every pooled dimension."""

    width: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]

    def stages(self) -> list["_Windows"]:
        """Poolings that give the same in turn. The last axis goes first, so that the first of equals still wins."""
        spans = ((width - 1) * dilation + 1 for width, dilation in zip(self.width, self.dilation, strict=True))
        if math.prod(-(-span // stride) for span, stride in zip(spans, self.stride, strict=True)) <= _MOST_COVERING:
            return [self]
        return [self._along(dim) for dim in reversed(range(len(self.width))) if self._along(dim) != self._along(None)]

    def _along(self, dim: int | None) -> "_Windows":
        pairs = zip(self, (1, 1, 0, 1), strict=True)
        return _Windows(*([n if k == dim else neutral for k, n in enumerate(setting)] for setting, neutral in pairs))


def narrow_pool_indices(joint: fx.Graph) -> None:
    """Replaces the indices that only a max pooling's backward reads by each maximum's offset in its window.

    After a ReLU, the offsets also hold that ReLU's mask, since a window's gradient goes to its maximum alone.
    """
    for rank, target in _BACKWARDS.items():
        for backward in joint.find_nodes(op="call_function", target=target):
            indices = _unaliased(backward.args[-1])
            is_picked = indices.target is operator.getitem and indices.args[0].target is MAX_POOLS[rank]
            if is_picked and _readers(indices) == [backward]:
                _narrow(indices.args[0], backward, rank)
    retrace_views(joint)


def _narrow(forward: Any, backward: Any, rank: int) -> None:
    gradient, _, width, stride, padding, dilation, ceil, _ = backward.args
    settings = ([each] if isinstance(each, int) else list(each) for each in (width, stride or width, padding, dilation))
    stages = _Windows(*(each * (rank // len(each)) for each in settings)).stages()
    x, mask = forward.args[0], _relu_mask(backward, forward.args[0])
    peaks = [pick for pick in forward.users if pick.args[1] == 0]
    added: list[fx.Node] = []

    def call(beside: fx.Node, target: Any, *args: Any, **kwargs: Any) -> Any:
        added.append(insert_call(beside, target, *args, **kwargs))
        return added[-1]

    # A maximum commutes with a ReLU, which then has fewer elements to work on.
    moves_relu = mask is not None and set(_readers(x)) == {forward, backward, mask}
    pooled, saved = x.args[0] if moves_relu else x, []
    for stage in stages:
        offsets = call(forward, MAX_POOL_OFFSETS, pooled, *stage, ceil, mask is not None and stage is stages[-1])
        saved.append((offsets, insert_sizes(forward, pooled, pooled.meta["val"].shape)[-rank:], *stage))
        pooled = call(forward, operator.getitem, call(forward, MAX_POOLS[rank], pooled, *stage, ceil), 0)
    pooled = call(forward, aten.relu.default, pooled) if moves_relu else pooled

    dtype = gradient.meta["val"].dtype
    wide = torch.promote_types(dtype, torch.float32) if len(stages) > 1 else dtype  # Only the total is rounded.
    gradient = call(backward, aten._to_copy.default, gradient, dtype=wide) if wide != dtype else gradient
    for arguments in reversed(saved):
        gradient = call(backward, MAX_POOL_GRADIENT, gradient, *arguments)
    gradient = call(backward, aten._to_copy.default, gradient, dtype=dtype) if wide != dtype else gradient

    replaced = {**dict.fromkeys(peaks, pooled), mask or backward: gradient}
    if all(same_shape_and_strides(old.meta["val"], new.meta["val"]) for old, new in replaced.items()):
        log.info("%s saves offsets in its windows%s", forward, ", and the mask of its ReLU in them" if mask else "")
        for old, new in replaced.items():
            old.replace_all_uses_with(new)
        _erase_if_unused(mask or backward, *peaks)
    _erase_if_unused(*reversed(added))


def _relu_mask(backward: fx.Node, x: Any) -> Any:
    """The backward of the ReLU that gives `x`, if it is the only reader of `backward`."""
    mask: Any = next(iter(backward.users), None)
    is_mask = len(backward.users) == 1 and mask.target is aten.threshold_backward.default and mask.args[2] == 0
    return mask if is_mask and x.target is aten.relu.default and _unaliased(mask.args[1]) is x else None


def _is_alias(node: fx.Node) -> bool:
    return node.target in (aten.alias.default, aten.detach.default)


def _unaliased(node: Any) -> Any:
    return _unaliased(node.args[0]) if _is_alias(node) else node


def _readers(node: fx.Node) -> list[fx.Node]:
    """The users of `node` and of its aliases."""
    return [reader for user in node.users for reader in (_readers(user) if _is_alias(user) else [user])]


def _erase_if_unused(*nodes: fx.Node) -> None:
    """Erases each of `nodes` that has no user, and then likewise the parts of a pooling or its ReLU that fed it."""
    for node in nodes:
        if not node.users and node.all_input_nodes:
            operands = node.all_input_nodes
            node.graph.erase_node(node)
            _erase_if_unused(*(operand for operand in operands if _is_alias(operand) or operand.target in _ERASED))
