"""Decides whether a graph can be replayed as a CUDA graph, and how its arguments and results get in and out."""

import logging
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fxfuser.compiler import CompiledGraph, LoweredGraph
from fxfuser.core.subgraphs import ATTENTION, REGIONS, higher_order_name, subgraphs_of
from fxfuser.core.torch_internals import (
    HigherOrderOperator,
    OpOverload,
    arguments_by_name,
    is_collective_op,
    mutated_arguments,
    parameters_and_result_count,
    tree_leaves,
)
from fxfuser.lowering.attention.op import AttentionOp
from fxfuser.rewrites.editing import storage_of
from fxfuser.rewrites.updates.forms import is_triton_launch
from fxfuser.runtime.cudagraphs.recording import ReplayPlan
from fxfuser.runtime.cudagraphs.replay import say_why_not_replayed

aten = torch.ops.aten
log = logging.getLogger(__name__)

_ITEM = aten._local_scalar_dense.default
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
# These run their subgraphs without asking the GPU what to do next.
_FIXED_CONTROL_FLOW = (*REGIONS, "scan", "map_impl", "associative_scan")
_SHARED_WITH_OTHERS = ("_c10d_functional", "c10d_functional", "_dtensor", "symm_mem", "streams")
# These keep their dropout seed on the host unless they are captured. A replayed backward could not follow both ways.
_SEEDED_ON_THE_HOST = (
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_efficient_attention_backward,
    aten._efficient_attention_forward,
    aten._efficient_attention_backward,
)


class ReplayPlanner:
    """Plans the replays of one compilation: an inference graph, or a forward graph and then its backward."""

    def __init__(self, is_guarded: bool) -> None:
        self._is_guarded = is_guarded
        self._saved_in_place: set[str] = set()
        """The saved tensors that stay at their address while one recording of the forward graph replays."""

    def plan(self, graph: CompiledGraph, module: fx.GraphModule) -> ReplayPlan | None:
        """How to replay `graph`, if that is safe and pays. Call this while AOTAutograd compiles `module`."""
        if reason := "`verify` must wait for each kernel" if graph.options.verify else _obstacle_to(graph, module):
            log.info("the %s graph runs without CUDA graphs: %s", graph.role, reason)
            say_why_not_replayed(reason)
            return None
        plan = self._plan(graph, module)
        launches = sum(partition.kind != "meta" for partition in graph.plan.partitions)
        if launches <= 1 and not graph.subgraphs:  # A replay is itself a launch, and its results are copied.
            log.info("the %s graph runs without CUDA graphs: it has at most one launch", graph.role)
            return None
        log.info("the %s graph will be replayed as a CUDA graph, in place of %d launches", graph.role, launches)
        return plan

    def _plan(self, graph: CompiledGraph, module: fx.GraphModule) -> ReplayPlan:
        placeholders, results = module.graph.find_nodes(op="placeholder"), _results(module)
        tensors = {k: node for k, node in enumerate(placeholders) if storage_of(node) and not _is_boxed_number(node)}
        if graph.role == "backward":
            parameters, visible = [k for k in tensors if tensors[k].name in self._saved_in_place], len(results)
        else:
            parameters, visible = parameters_and_result_count()
        updated = {storage_of(copy.args[0]) for copy in module.graph.nodes if copy.target is aten.copy_.default}
        read_whole = {node.storage for node in graph.plan.graph.read_as_storage}
        addressed = [k for k in tensors if graph.plan.graph.arguments[k] in read_whole]
        steady = [k for k in tensors if k in parameters or k in addressed or storage_of(tensors[k]) in updated]
        positions = {node: k for k, node in enumerate(graph.plan.graph.arguments)}
        aliases = tuple(positions.get(getattr(result, "storage", None)) for result in graph.plan.graph.outputs)  # type: ignore[arg-type]
        if graph.role == "forward":
            self._note_saved(results, visible, [tensors[k] for k in tensors if k not in steady])
        numbers = [k for k, node in enumerate(placeholders) if k not in tensors and node.users]
        floats = [k for k in numbers if not isinstance(placeholders[k].meta["val"], (int, torch.SymInt))]
        is_guarded = self._is_guarded and graph.role != "backward"
        return ReplayPlan(
            device=next(iter(_devices(module)), torch.device("cpu")),
            integers=tuple(k for k in numbers if k not in floats),
            floats=tuple(floats),
            steady=tuple(steady),
            loose=tuple(k for k in tensors if k not in steady),
            unguarded=tuple(k for k in tensors if not (is_guarded and _has_fixed_layout(tensors[k].meta["val"]))),
            addressed=tuple(addressed),
            aliases=aliases,
            first_saved=min(visible, len(results)) if graph.role == "forward" else len(results),
            check=graph.lowered.check_arguments,
        )

    def _note_saved(self, results: list[Any], visible: int, loose: Collection[fx.Node]) -> None:
        """Remembers which saved tensors keep their address: those that alias no visible result or copied argument."""
        moving = {storage_of(node) for node in (*results[:visible], *loose)}
        self._saved_in_place = {node.name for node in results[visible:] if storage_of(node) not in {None, *moving}}


def _results(module: fx.GraphModule) -> list[Any]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def _has_fixed_layout(tensor: torch.Tensor) -> bool:
    return all(isinstance(number, int) for number in (*tensor.shape, *tensor.stride()))


def _is_boxed_number(node: fx.Node) -> bool:
    """Whether `node` is a Python float that Dynamo passes as a CPU tensor, because it may change.

    With `dynamic=True` that is every `eps` of a model.
    """
    value: Any = node.meta.get("val")
    is_read = [_reads_as_number(user, node) for user in node.users if user.op != "output"]
    return node.op == "placeholder" and bool(storage_of(node) and value.is_cpu and value.dim() == 0 and all(is_read))


def _reads_as_number(user: fx.Node, tensor: fx.Node) -> bool:
    if higher_order_name(user.target) not in REGIONS:
        return user.target is _ITEM
    arguments = subgraphs_of(user)[0].graph.find_nodes(op="placeholder")
    return all(
        _is_boxed_number(inner) for inner, outer in zip(arguments, user.args[1:], strict=True) if outer is tensor
    )


def _devices(module: fx.GraphModule) -> set[torch.device]:
    values = tree_leaves([node.meta.get("val") for node in module.graph.nodes if not _is_boxed_number(node)])
    return {value.device for value in values if isinstance(value, torch.Tensor) and not value.is_meta}


def can_record_on(device: torch.device) -> bool:
    return device.type == "cuda"


def _obstacle_to(graph: CompiledGraph, module: fx.GraphModule) -> str | None:
    if _has_unfused_attention(graph):
        return "flex_attention runs Python at each call"
    return _obstacle(module, graph.role)


def _has_unfused_attention(graph: LoweredGraph) -> bool:
    calls = (node for node in graph.plan.graph.nodes if node not in graph.attentions)
    if any(isinstance(call.target, AttentionOp) or higher_order_name(call.target) in ATTENTION for call in calls):
        return True
    return any(_has_unfused_attention(each) for subgraphs in graph.subgraphs.values() for each in subgraphs)


def _obstacle(module: fx.GraphModule, role: str) -> str | None:
    """The reason why a replay would not do what a call does, if there is one."""
    devices = _devices(module)
    if not all(map(can_record_on, devices)):
        return "it holds a CPU tensor"
    if len(devices) > 1:
        return "it uses several GPUs"
    for node in module.graph.nodes:
        value, op = node.meta.get("val"), node.target
        if node.op == "placeholder" and node.users and not (storage_of(node) or isinstance(value, _NUMBERS)):
            kind = f"{value.layout} tensor" if isinstance(value, torch.Tensor) else type(value).__name__
            return f"it takes a {kind}, and not only strided tensors and numbers"
        if op is _ITEM and _is_boxed_number(node.args[0]):
            continue
        if higher_order_name(op) in ATTENTION:
            continue
        if is_triton_launch(node):
            continue  # The first call of each kind runs plainly, and so compiles and tunes the kernel.
        if higher_order_name(op) in _FIXED_CONTROL_FLOW:
            if reason := _obstacle(subgraphs_of(node)[0], role):
                return reason
        elif isinstance(op, HigherOrderOperator):
            if not op.name().startswith("auto_functionalized"):
                return f"{op.name()} runs Python at each call"
            op = node.args[0]
        elif isinstance(op, OpOverload) and mutated_arguments(op) and op is not aten.copy_.default:
            return f"{op} changes a tensor itself, and not just its values"
        if isinstance(op, OpOverload) and (reason := _why_unsafe(op, node, role)):
            return f"{op} {reason}"
    return None


def _why_unsafe(op: OpOverload, node: fx.Node, role: str) -> str | None:
    """The reason why a call of `op` cannot be replayed, if there is one."""
    tensors = [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]
    if torch.Tag.data_dependent_output in op.tags or free_unbacked_symbols(tensors):
        return "brings a size or a value from the GPU to the host"
    if torch.Tag.cudagraph_unsafe in op.tags:
        return "is tagged cudagraph_unsafe"
    if op.namespace in _SHARED_WITH_OTHERS or is_collective_op(op):
        return "works with other processes or streams"
    given = arguments_by_name(op, node.args, node.kwargs)
    if op.overloadpacket in _SEEDED_ON_THE_HOST and role != "inference" and given.get("dropout_p"):
        return "keeps its dropout seed on the host"
    return None
