"""Passes over Dynamo's graph that take eager's shortcuts, where torch's tracing does the whole work and so differs."""

import inspect
import logging
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from fxfuser.core.storages import storages_in
from fxfuser.core.torch_internals import memory_format_of
from fxfuser.frontend.subgraphs import bodies_of, graphs_of, is_control_flow
from fxfuser.frontend.workarounds import example_tensor, name_of

aten = torch.ops.aten
log = logging.getLogger(__name__)

_DROPOUTS = (torch.nn.functional.dropout, torch.dropout, aten.dropout, aten.dropout.default)
_AUGMENTED = (
    *(operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ifloordiv, operator.imod, operator.ipow),
    *(operator.iand, operator.ior, operator.ixor, operator.ilshift, operator.irshift),
)
# The interpolations that CUDA does as a copy if no size changes, by mode and by op. Nearest ones do so only in 2-D.
_COPYING = {"linear", "bilinear", "trilinear", "bicubic"}
_NEAREST = {"nearest": "upsample_nearest2d", "nearest-exact": "_upsample_nearest_exact2d"}
_MODES = {op: mode for mode, op in _NEAREST.items()} | {
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear",
    "upsample_trilinear3d": "trilinear",
    "upsample_bicubic2d": "bicubic",
    "upsample_nearest": "nearest",
    "upsample_bilinear": "bilinear",
    "upsample": "nearest",
    "interpolate": "nearest",
}


def _example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


def _storages(nodes: Any) -> set[int]:
    return storages_in([*map(example_tensor, nodes)])


def skip_dropouts(module: fx.GraphModule) -> None:
    """Replaces an inactive dropout by its operand, and one that drops everything by a product with zero.

    Torch traces the first as a copy, which an update of the result would not reach. It traces the second as zeros,
    where eager gives NaN for NaN and infinity. The other forms of dropout are traced through eager's own code.
    """
    # The body of a `cond` or its kind may neither return an operand nor return one tensor twice.
    calls = (node for part in graphs_of(module) for node in part.graph.nodes if is_control_flow(node))
    closed = {body for call in calls for body in bodies_of(call)}
    for part in graphs_of(module):
        ends = [*part.graph.find_nodes(op="placeholder"), *part.graph.output_node().all_input_nodes]
        unaliased = _storages(ends) if part in closed else set()
        for node in [n for n in part.graph.nodes if n.op == "call_function" and n.target in _DROPOUTS]:
            given = dict(zip(("input", "p", "training", "inplace"), node.args, strict=False)) | node.kwargs
            x, p = given["input"], _example(given.get("p", 0.5))
            if given.get("inplace") or isinstance(p, Tensor):
                continue
            if not _example(given.get("training", given.get("train", True))) or guard_or_false(p == 0):
                if not unaliased & _storages([x]):
                    log.info("%s is inactive, and gives its operand", node)
                    node.replace_all_uses_with(x)
                    part.graph.erase_node(node)
                    part.recompile()
            elif guard_or_false(p == 1):
                log.info("%s drops everything, and becomes a product with zero", node)
                node.target, node.args, node.kwargs = torch.mul, (x, 0), {}
                part.recompile()


def skip_self_assignments(module: fx.GraphModule) -> None:
    """Drops the assignment that ends `x[1:] += 1`. It copies a view to itself, which eager skips.

    Traced, it is a second scatter around the first, and all of `x` would be written back.
    """
    for node in module.graph.find_nodes(op="call_function", target=operator.setitem):
        x, index, update = node.args
        view = update.args[0] if isinstance(update, fx.Node) and update.target in _AUGMENTED else None
        is_same_place = isinstance(view, fx.Node) and view.target is operator.getitem and view.args == (x, index)
        if is_same_place and _storages([x]) & _storages([update]) and not node.users:
            log.info("%s is dropped: it assigns a view to itself", node)
            module.graph.erase_node(node)
            module.recompile()


class _NearestAlongOneAxis(torch.autograd.Function):
    """A 2-D nearest interpolation that keeps the size of `axis`, although its scale factor is not 1.

    Eager leaves that axis alone. Its backward is PyTorch's own kernel, which on a GPU does resample that axis.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, name: str, size: Sequence[int], scales: Sequence[float], axis: int) -> Tensor:
        return getattr(aten, name).default(x, size, *(1.0 if k == axis else scale for k, scale in enumerate(scales)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, ctx.op_name, ctx.size, ctx.scales, _ = inputs
        ctx.shape = x.shape

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        backward = getattr(aten, f"{ctx.op_name}_backward").default
        return backward(gradient, ctx.size, ctx.shape, *ctx.scales), None, None, None, None


def _nearest_along_one_axis(x: Tensor, name: str, size: Any, scales: Sequence[float], axis: int) -> Tensor:
    size = size or [torch.sym_int(length * scale) for length, scale in zip(x.shape[2:], scales, strict=True)]
    return _NearestAlongOneAxis.apply(x, name, size, scales, axis)


def _interpolation(node: fx.Node) -> tuple[Any, str | None, Any, list[Any]]:
    """The input, mode, size and scale factors of a call. An antialiased one has no mode, as it runs in PyTorch."""
    mode = _MODES[name_of(node).partition(".")[0]]
    if inspect.isfunction(node.target):
        given = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
        scales = None if given.get("recompute_scale_factor") else given.get("scale_factor")
        scales = scales if isinstance(scales, (list, tuple)) else [scales] * 3
        return given.get("input"), None if given.get("antialias") else given.get("mode", mode), None, list(scales)
    names = ("input", "output_size", *["align_corners"] * (mode in _COPYING), "scales_d", "scales_h", "scales_w")
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    scales = [value for name, value in given.items() if name.startswith("scale")]
    scales = scales[0] if scales and isinstance(scales[0], (list, tuple)) else scales
    return given.get("input", given.get("self")), mode, given.get("output_size"), list(scales)


def skip_resampling(module: fx.GraphModule) -> None:
    """Leaves alone the axes of an interpolation that keep their size, where eager's CUDA kernels do.

    Torch traces each axis as resampled by its scale factor, so 4 elements at a factor of 1.2 become 4 others.
    """
    for node in [n for n in module.graph.nodes if n.op == "call_function" and name_of(n).partition(".")[0] in _MODES]:
        x, mode, size, scales = _interpolation(node)
        source, result = example_tensor(x), example_tensor(node)
        if source is None or result is None or not (mode in _COPYING or (mode in _NEAREST and source.dim() == 4)):
            continue
        is_scaled = any(scale is not None for scale in scales)
        is_true = guard_or_false if is_scaled else statically_known_true
        is_kept = [is_true(old == new) for old, new in zip(source.shape[2:], result.shape[2:], strict=True)]
        if all(is_kept):
            log.info("%s becomes a copy: it changes no size", node)
            node.op, node.target, node.args = "call_method", "to", (x, result.dtype)
            node.kwargs = {"copy": True, "memory_format": memory_format_of(source)}
        elif mode in _NEAREST and any(is_kept) and [*scales, None, None][is_kept.index(True)] not in (None, 1):
            log.info("%s leaves alone the axis that keeps its size", node)
            arguments = (x, _NEAREST[mode], size, [*scales, None][:2], is_kept.index(True))
            node.target, node.args, node.kwargs = _nearest_along_one_axis, arguments, {}
        else:
            continue
        module.recompile()
