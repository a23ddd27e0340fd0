"""Says which convolutions are faster channels-last, and takes their biases out of the library's calls."""

import logging
import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from fxfuser.core.torch_internals import convolution_backend, no_new_guards, typical_value
from fxfuser.lowering.ops import OPS
from fxfuser.rewrites.editing import insert_call
from fxfuser.rewrites.views import is_view, retrace_views

aten = torch.ops.aten
log = logging.getLogger(__name__)

FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default
_HALVES = (torch.float16, torch.bfloat16)
# From this size on, a kernel writes its result over a dead operand.
_OVERWRITTEN_BYTES = 1 << 20


class Settings(NamedTuple):
    """The arguments that a convolution and its backward share, in their order."""

    stride: list[Any]
    padding: list[Any]
    dilation: list[Any]
    transposed: bool
    output_padding: list[Any]
    groups: Any

    def in_two_dimensions(self) -> "Settings":
        """The settings of a 1-D convolution, for operands with a height of one."""
        stride, padding, dilation, transposed, output_padding, groups = self
        return Settings([1, *stride], [0, *padding], [1, *dilation], transposed, [0, *output_padding], groups)


def is_convolution(node: fx.Node) -> bool:
    return node.target is FORWARD or node.target is BACKWARD


def operands_of(convolution: fx.Node) -> list[Any]:
    """The operands that have a layout: the result's gradient in a backward, then the input, then the weight."""
    return list(convolution.args[: 2 if convolution.target is FORWARD else 3])


def settings_of(convolution: fx.Node) -> Settings:
    given: Any = convolution.args[3:9] if convolution.target is FORWARD else convolution.args[4:10]
    return Settings(*given)


def is_faster_channels_last(convolution: fx.Node) -> bool:
    """Whether the library runs a convolution faster on channels-last tensors. docs/layouts.md has the rule."""
    x = operands_of(convolution)[-2].meta["val"]
    if not torch.backends.cudnn.enabled:
        return False
    allows_tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return x.dtype in _HALVES or (x.dtype is torch.float32 and allows_tf32)


def split_convolution_biases(graph: fx.Graph) -> None:
    """Makes a convolution's bias an `add`, and its gradient a `sum`, which fuse with their neighbours.

    Beside cuDNN, eager runs just those two ops, so the rounding is the same.
    """
    for convolution in graph.find_nodes(op="call_function", target=FORWARD):
        if convolution.args[2] is not None and _adds_bias_afterwards(convolution) and _add_is_no_loss(convolution):
            log.info("the bias of %s becomes an op of its own", convolution)
            with no_new_guards(convolution.meta["val"]):
                _split_bias(convolution)
    for backward in graph.find_nodes(op="call_function", target=BACKWARD):
        picks = [user for user in backward.users if user.target is operator.getitem and user.args[1] == 2]
        if picks and backward.args[-1][2] and picks[0].meta["val"].dtype is backward.args[0].meta["val"].dtype:
            log.info("the bias gradient of %s becomes an op of its own", backward)
            _split_bias_gradient(backward, picks)
    retrace_views(graph)


def _adds_bias_afterwards(convolution: fx.Node) -> bool:
    """Whether the library rounds to the result's dtype first, and adds the bias in a pass of its own."""
    x, weight, bias, *settings = list[Any](fx.node.map_arg(convolution.args, lambda node: node.meta["val"]))
    if not x.is_floating_point() or bias.dtype is not x.dtype:
        return False
    if x.is_cpu:  # A CPU's library adds it to the accumulator, which is wider only for 16-bit floats.
        return x.dtype not in _HALVES
    return convolution_backend(x, weight, *settings).startswith("Cudnn")


def _add_is_no_loss(convolution: fx.Node) -> bool:
    """Whether our `add` shares a kernel, or else works in place, as the library's does."""
    aliases, is_returned = [convolution], False
    for user in (user for alias in aliases for user in alias.users):
        if is_view(user):
            aliases.append(user)
        elif user.target in OPS:
            return True
        is_returned |= user.op == "output"
    value = convolution.meta["val"]
    return not is_returned and typical_value(value.numel()) * value.itemsize >= _OVERWRITTEN_BYTES


def _split_bias(convolution: fx.Node) -> None:
    x, weight, bias, *settings = convolution.args
    product = insert_call(convolution, FORWARD, x, weight, None, *settings)
    per_channel = insert_call(convolution, aten.view.default, bias, [-1, *[1] * (product.meta["val"].dim() - 2)])
    total = insert_call(convolution, aten.add.Tensor, product, per_channel)
    total.meta["val"] = convolution.meta["val"]
    convolution.replace_all_uses_with(total)
    convolution.graph.erase_node(convolution)


def _split_bias_gradient(backward: fx.Node, picks: list[fx.Node]) -> None:
    gradient, *_, wanted = list[Any](backward.args)
    total = insert_call(backward, aten.sum.dim_IntList, gradient, [0, *range(2, gradient.meta["val"].dim())])
    for pick in picks:
        pick.replace_all_uses_with(total)
        backward.graph.erase_node(pick)
    backward.args = (*backward.args[:-1], [*wanted[:2], False])
    backward.meta["val"] = (*backward.meta["val"][:2], None)
    if not backward.users:
        backward.graph.erase_node(backward)
