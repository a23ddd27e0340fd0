"""Counts the bytes and the arithmetic of a partition, and estimates its time without a GPU."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from fxfuser.core.sizes import Size, Symbol, Symbolic, evaluate, free_symbols
from fxfuser.core.torch_internals import arguments_by_name
from fxfuser.custom_ops.wide_mm import WIDE_MM, WIDE_MM_INTO
from fxfuser.inspection.description import GraphReport, op_name
from fxfuser.language.target import Target
from fxfuser.lowering.schedules.dense.problem import factors
from fxfuser.lowering.timing.dense import library_microseconds
from fxfuser.lowering.timing.model import memory_microseconds
from fxfuser.partition.graph import Kind, Node

aten = torch.ops.aten

OURS, MATMULS, ATTENTION, CONVOLUTIONS = "our kernels", "library matmuls", "library attention", "convolutions"
COLLECTIVES, OTHER_CALLS, OUTSIDE = "collectives", "other library calls", "outside any graph"

_DENSE = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_LAUNCH_MICROSECONDS = 1.2
# What a multiprocessor multiplies and adds in a cycle, by the bytes of an operand's element.
_MULTIPLIES = {1: 4096, 2: 2048, 4: 128, 8: 128}


class Work(NamedTuple):
    """What one run of a partition does."""

    kind: str
    bytes: int = 0
    operations: int = 0
    """The multiplies and adds of its matmuls, convolutions or attention. Zero if they are not known."""
    dtype: torch.dtype | None = None
    """That of the matmul whose rate those operations can be held to."""
    estimated_microseconds: float = 0


def size_at(size: Size, values: Mapping[Symbol, int]) -> int:
    """Evaluates `size`, with the traced value for a symbol that is not in `values`."""
    return evaluate(size, {symbol: values.get(symbol, symbol.hint) for symbol in free_symbols(size)})


def work_of(graph: GraphReport, number: int, values: Mapping[Symbol, int]) -> Work:
    plan, report = graph.compiled.plan, graph.partitions[number]
    nodes, target = plan.partitions[number].nodes, next(iter(graph.compiled.rules.targets.values()), Target())
    if nodes[0] in plan.graph.collectives or nodes[0] in plan.graph.waits:
        return Work(COLLECTIVES)
    if report.kind in ("meta", "call"):
        return Work(OTHER_CALLS)
    counted = [(count, node) for node in nodes if (count := _operations(node, values))]
    operations, heaviest = sum(count for count, _ in counted), max(counted, key=lambda c: c[0], default=(0, None))[1]
    dtype = _operand_dtype(heaviest) if heaviest else None
    if kernel := report.kernel:
        moved = kernel.bytes_read + kernel.bytes_written
        estimate = kernel.estimated_microseconds or _least_microseconds(moved, 0, None, target)
        return Work(OURS, moved, operations, dtype, estimate)
    kind = _kind_of_call(heaviest or nodes[0], bool(operations))
    if report.library_kernels:
        calls = [node for _, node in counted] if report.fallbacks else []
        moved = sum(kernel.bytes_read + kernel.bytes_written for kernel in report.library_kernels)
        moved += sum(_bytes([call], values) for call in calls)
        estimate = sum(kernel.estimated_microseconds for kernel in report.library_kernels)
        estimate += sum(library_microseconds(call, target, lambda size: size_at(size, values)) for call in calls)
        return Work(kind if calls else OURS, moved, operations, dtype, estimate)
    moved = _bytes(nodes, values)
    if nodes[0].target in _DENSE and dtype and dtype.itemsize == 2:
        estimate = library_microseconds(nodes[0], target, lambda size: size_at(size, values))
    else:
        estimate = _least_microseconds(moved, operations, dtype, target)
    # In float32, cuDNN and attention may use the tensor cores where a matmul does not.
    is_comparable = kind == MATMULS or (dtype is not None and dtype.itemsize == 2)
    return Work(kind, moved, operations, dtype if is_comparable else None, estimate)


def _kind_of_call(node: Node, multiplies: bool) -> str:
    name = op_name(node)
    if "attention" in name:
        return ATTENTION
    if "convolution" in name:
        return CONVOLUTIONS
    return MATMULS if multiplies else OTHER_CALLS


def _bytes(nodes: Any, values: Mapping[Symbol, int]) -> int:
    """The bytes of the tensors that `nodes` take from outside, and of those that they make."""
    taken = (source for node in nodes for source in node.inputs if source not in nodes)
    tensors = (node for node in {*taken, *(node for node in nodes if node.kind is not Kind.VIEW)} if node.type)
    return sum(size_at(node.layout.footprint().numel, values) * node.tensor.dtype.itemsize for node in tensors)


def _least_microseconds(moved: int, operations: int, dtype: torch.dtype | None, target: Target) -> float:
    """The time of a launch that is limited only by memory, or only by its multiplies."""
    rate = 2 * _MULTIPLIES.get(dtype.itemsize if dtype else 4, 32) * target.multiprocessors * target.clock / 1e6
    return _LAUNCH_MICROSECONDS + max(memory_microseconds(moved, target), operations / rate)


def _operand_dtype(node: Node) -> torch.dtype:
    is_dense = node.is_matmul or node.target in _DENSE
    return (factors(node)[0] if is_dense else next(source for source in node.inputs if source.type)).tensor.dtype


def _operations(node: Node, values: Mapping[Symbol, int]) -> int:
    if not all(source.type and not source.type.batch for source in node.inputs):
        return 0
    if node.is_matmul or node.target in _DENSE:
        return 2 * size_at(node.layout.numel * factors(node)[0].layout.sizes[-1], values)
    if node.target in (WIDE_MM, WIDE_MM_INTO):
        return 2 * size_at(node.args[0].layout.numel * node.args[1].layout.sizes[-1], values)
    if node.kind is not Kind.ATEN or getattr(node.target, "overloadpacket", None) not in flop_registry:
        return 0
    return _counted_by_torch(node, values)


def _counted_by_torch(call: Node, values: Mapping[Symbol, int]) -> int:
    """Runs `call` on meta tensors under torch's counter."""

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Node):
            return size_at(value, values) if isinstance(value, Symbolic) else value
        sizes, strides = ([size_at(size, values) for size in part] for part in value.layout[:2])
        return torch.empty_strided(sizes, strides, dtype=value.tensor.dtype, device="meta")

    try:
        with FlopCounterMode(display=False) as counter:
            call.target(*map_aggregate(call.args, stand_in), **map_aggregate(call.kwargs, stand_in))
    except (RuntimeError, AssertionError):  # The op has no meta kernel, or its count depends on data.
        return 0
    is_causal = arguments_by_name(call.target, call.args, call.kwargs).get("is_causal")
    return counter.get_total_flops() // (2 if is_causal else 1)  # torch counts the masked half too.
