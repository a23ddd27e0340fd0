"""Turns a graph's nodes into steps of a program: calls into PyTorch, and allocations."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.fx.node import map_aggregate

from fxfuser.core.layout import TensorType
from fxfuser.lowering.ops.matmuls import InKernel
from fxfuser.lowering.ops.table import Result, aten
from fxfuser.partition.graph import HostNumber, Kind, Node
from fxfuser.runtime import buffers
from fxfuser.runtime.program import Allocate, Call, Ref

# torch's own bindings take half the time of `torch.ops` to read their arguments.
_BINDINGS: dict[Any, Callable[..., Any]] = {aten.convolution.default: torch.convolution}
BINDINGS_WITH_OUT: dict[Any, Callable[..., Any]] = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.mv.default: torch.mv,
    aten.bmm.default: torch.bmm,
    aten.baddbmm.default: torch.baddbmm,
}


def refs_of(value: Any) -> Any:
    """Returns `value` with a `Ref` in place of each node."""

    def reference(item: Any) -> Any:
        item = item.node if isinstance(item, HostNumber) else item
        return Ref(item.name) if isinstance(item, Node) else item

    return map_aggregate(value, reference)


def _torchs_op(node: Node) -> Any:
    return node.target.op if isinstance(node.target, InKernel) else node.target


def call_of(node: Node) -> Call:
    """Returns the step that leaves `node` to PyTorch."""
    function = _BINDINGS.get(node.target, _torchs_op(node))
    call = Call(node.name, function, refs_of(node.args), refs_of(node.kwargs))
    if isinstance(function, Result):
        return replace(call, function=buffers.one_result, args=(function.op, function.position, *call.args))
    stands_for_a_list = node.kind is not Kind.META and node.type is not None and node.type.batch is not None
    return for_each_member(call) if stands_for_a_list else call


def for_each_member(call: Call) -> Call:
    """Returns `call`, applied to each member of the lists that it takes."""
    return replace(call, function=buffers.apply_to_each, args=(call.function, *call.args))


def allocation(name: str, type: TensorType) -> Call | Allocate:
    sizes, strides, _ = type.layout
    if type.batch:
        layouts = tuple((member.sizes, member.strides) for member in type.batch)
        return Call(name, buffers.allocate_each, (layouts, type.dtype, type.device))
    if not type.storage_offset:
        return Allocate(name, sizes, strides, type.dtype, type.device)
    return Call(name, buffers.allocate, (sizes, strides, type.storage_offset, type.dtype, type.device))


def filling_call(matmul: Node) -> Call:
    """Returns the call that writes a matmul's result into the buffer of the same name."""
    kwargs = {**refs_of(matmul.kwargs), "out": Ref(matmul.name)}
    return Call(matmul.name, BINDINGS_WITH_OUT[_torchs_op(matmul)], refs_of(matmul.args), kwargs, only_fills=True)
