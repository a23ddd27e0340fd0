"""Splits each interpolation into one op for each axis, whose backward is a gather."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fxfuser.core.torch_internals import memory_format_of
from fxfuser.custom_ops.resampling import MODES, RESAMPLE
from fxfuser.decompositions.registry import widened
from fxfuser.frontend.workarounds import example_tensor, name_of
from fxfuser.lowering.ops.resampling import LONGEST_AXIS

log = logging.getLogger(__name__)

# Each function, with the arguments that it implies.
_FUNCTIONS: dict[Any, dict[str, Any]] = {
    F.interpolate: {},
    F.upsample: {},
    F.upsample_nearest: {},
    F.upsample_bilinear: {"mode": "bilinear", "align_corners": True},
}


def _by_axis(x: Tensor, model: Tensor, mode: str, align_corners: bool, factors: Sequence[float | None]) -> Tensor:
    """Interpolates `x` to the shape and dtype of `model`, whose values are not needed."""
    result = widened(x)
    # The backward starts with the outermost axis, so its largest read moves whole vectors.
    for dim in reversed(range(2, x.dim())):
        result = RESAMPLE(result, dim, model.shape[dim], mode, align_corners, factors[dim - 2])
    return result.to(model.dtype).contiguous(memory_format=memory_format_of(x))


def _is_plain(tensor: Tensor) -> bool:
    sizes_fit = all(guard_or_false(size <= LONGEST_AXIS) for size in tensor.shape[2:])
    return tensor.is_floating_point() and not hasattr(tensor, "__tensor_flatten__") and sizes_fit


def resample_by_axis(module: fx.GraphModule) -> None:
    """Gives the readers of each `interpolate` the result of `fxfuser::resample` along each axis in turn.

    The call itself stays to check its arguments and work out the shape, and is then dropped as unused.
    """
    if any(name_of(node) == "_enter_dual_level" for node in module.graph.nodes):
        return  # Our op has no formula for forward-mode AD.
    for node in [n for n in module.graph.nodes if n.op == "call_function" and n.target in _FUNCTIONS]:
        given = _FUNCTIONS[node.target] | inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
        source, result = example_tensor(given["input"]), example_tensor(node)
        mode = given.get("mode", "nearest").removeprefix("bi").removeprefix("tri")
        if source is None or result is None or mode not in MODES or given.get("antialias"):
            continue
        factors = None if given.get("recompute_scale_factor") else given.get("scale_factor")
        factors = factors if isinstance(factors, (list, tuple)) else [factors] * (source.dim() - 2)
        if any(isinstance(factor, fx.Node) for factor in factors) or not (_is_plain(source) and _is_plain(result)):
            continue
        log.info("%s is resampled one axis at a time", node)
        settings = mode, bool(given.get("align_corners")), [factor and float(factor) for factor in factors]
        users = list(node.users)
        with module.graph.inserting_after(node):
            resampled = module.graph.call_function(_by_axis, (given["input"], node, *settings))
        resampled.meta.update(node.meta)
        for user in users:
            user.replace_input_with(node, resampled)
        module.recompile()
