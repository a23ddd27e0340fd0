"""Checks at each call that a Python number which varies fits its tensor's dtype, wherever eager checks that."""

import logging
import math
from typing import Any

import torch
from torch import fx

from fxfuser.core.torch_internals import argument_names, arguments_by_name
from fxfuser.language.dtypes import FROM_TORCH
from fxfuser.rewrites.editing import insert

aten = torch.ops.aten
log = logging.getLogger(__name__)

# For each op, the arguments that eager converts to the result's dtype.
_STORED = {
    **dict.fromkeys((aten.full, aten.full_like, aten.new_full), ("fill_value",)),
    **dict.fromkeys((aten.fill, aten.masked_fill, aten.constant_pad_nd, aten.scatter, aten.index_fill), ("value",)),
    aten.scalar_tensor: ("s",),
}
# The arguments that eager converts to the dtype that it computes in: float32, for 16-bit floats.
_COMPUTED_WITH = dict.fromkeys((aten.clamp, aten.clamp_min, aten.clamp_max), ("min", "max"))
# Factors are checked only for integer tensors: a check would slow an optimizer's step, and no rate overflows float32.
_FACTORS = dict.fromkeys((aten.add, aten.sub, aten.rsub, aten.index_add), ("alpha",))


def fits(number: float, dtype: torch.dtype) -> bool:
    """Whether eager converts `number` to `dtype`. A negative integer may wrap around into an unsigned type."""
    if dtype.is_floating_point:
        return not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max
    limits = torch.iinfo(dtype)
    lowest = -limits.max if limits.min == 0 and isinstance(number, int) else limits.min
    return lowest <= number <= limits.max


def check_varying_numbers(graph: fx.Graph) -> None:
    """Inserts an assertion for each symbolic number that could overflow the dtype that it is converted to.

    A constant needs none: an op with one that does not fit is left to PyTorch.
    """
    checked: set[tuple[fx.Node, torch.dtype]] = set()
    for node in list(graph.nodes):
        _narrow_loose_bounds(node)
        for number, dtype in _conversions(node):
            if (number, dtype) not in checked and _can_overflow(number.meta.get("val"), dtype):
                checked.add((number, dtype))
                log.info("each call checks that %s fits %s, for %s", number, dtype, node)
                message = f"value cannot be converted to type {dtype} without overflow"
                insert(node, aten._assert_scalar.default, (insert(node, fits, (number, dtype), True), message), None)


def _narrow_loose_bounds(node: Any) -> None:
    """Brings an integer `clamp`'s bound into its dtype's range, if no value reaches it. Torch 2.15 began to do so."""
    if getattr(node.target, "overloadpacket", None) not in _COMPUTED_WITH or torch.__version__ < "2.15":
        return
    dtype, names = node.meta["val"].dtype, argument_names(node.target)
    if dtype not in FROM_TORCH or dtype.is_floating_point:
        return
    given = arguments_by_name(node.target, node.args, node.kwargs)
    for name, narrow in (("min", torch.sym_max), ("max", torch.sym_min)):
        if isinstance(number := given.get(name), fx.Node) and _can_overflow(number.meta.get("val"), dtype):
            limit = getattr(torch.iinfo(dtype), name)
            given[name] = insert(node, narrow, (number, limit), narrow(number.meta["val"], limit))
    node.args, node.kwargs = tuple(given[name] for name in names[: len(node.args)]), {k: given[k] for k in node.kwargs}


def _conversions(node: Any) -> list[tuple[fx.Node, torch.dtype]]:
    """The symbolic numbers that `node` converts, each with the dtype that it becomes."""
    packet: Any = getattr(node.target, "overloadpacket", None)
    result = node.meta.get("val")
    names = _STORED.get(packet) or _COMPUTED_WITH.get(packet) or _FACTORS.get(packet)
    if not names or result.dtype not in FROM_TORCH or (packet in _FACTORS and result.is_floating_point()):
        return []
    dtype = result.dtype if packet in _STORED else FROM_TORCH[result.dtype].wide.torch
    given = arguments_by_name(node.target, node.args, node.kwargs)
    return [(given[name], dtype) for name in names if isinstance(given.get(name), fx.Node)]


def _can_overflow(value: Any, dtype: torch.dtype) -> bool:
    if dtype in (torch.bool, torch.float64):
        return False
    if isinstance(value, torch.SymInt):
        return not fits(torch.iinfo(torch.int64).max, dtype)
    return isinstance(value, torch.SymFloat)
