"""Every private torch name that fxfuser uses, so that a torch upgrade has one file to check.

Importing this module raises `ImportError` or `AttributeError` if one of them is gone, and `backend` then leaves all
graphs to PyTorch. So a name that is used only inside a function also belongs in `_require_names`, at the end.
"""

import contextlib
import inspect
import logging
import math
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from traceback import FrameSummary
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.attention
from functorch.compile import config as aot_config
from torch import fx
from torch._C._dynamo import guards
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher, suspend_functionalization
from torch._dynamo import convert_frame
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.source import ConstantSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.utils import counters
from torch._functorch import aot_autograd, partitioners
from torch._functorch._aot_autograd import (
    aot_autograd_result,
    autograd_cache,
    descriptors,
    graph_compile,
    runtime_wrappers,
    schemas,
)
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, PlainAOTOutput
from torch._guards import TracingContext, tracing
from torch._higher_order_ops import auto_functionalize
from torch._higher_order_ops.utils import redirect_to_mode
from torch._inductor import codecache
from torch._inductor.output_code import OutputCode
from torch._library import simple_registry
from torch._logging._internal import getArtifactLogger, trace_log
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch._subclasses.functional_tensor import FunctionalTensor, PythonFunctionalizeAPI
from torch.compiler._cache import CacheArtifactManager
from torch.fx import _lazy_graph_module
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, statically_known_true
from torch.fx.passes import split_module
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, _CachingTorchDispatchMode, noop_context_fn

__all__ = [
    "HigherOrderOperator",
    "OpOverload",
    "SerializableCallable",
    "TorchDispatchMode",
    "enable_python_dispatcher",
    "tree_leaves",
]

# These run in every compiled call, so they are torch's own functions and not wrappers. A CPU build lacks the first.
current_stream_handle: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # type: ignore[assignment]
# Takes a tuple of sizes, a tuple of strides and a dtype.
empty_on_current_gpu: Callable[..., torch.Tensor] = guards._empty_strided_cuda  # type: ignore[attr-defined]
# Takes a tensor, sizes, strides, and an offset from that tensor's.
reinterpret: Callable[..., torch.Tensor] = guards._reinterpret_tensor  # type: ignore[attr-defined]
# Held while tracing, by Dynamo too: FX patches globals, so only one thread may trace at a time.
compile_lock = convert_frame.compile_lock
set_grad_enabled: Callable[[bool], None] = torch._C._set_grad_enabled
# Unlike `record_function`, this counts as an op, so the profiler ties each kernel that is launched inside it to it.
profiler_range: Callable[[str], contextlib.AbstractContextManager[Any]] = torch._C._profiler._RecordFunctionFast
is_profiler_on: Callable[[], bool] = torch._C._autograd._profiler_enabled
next_autograd_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
is_deterministic: Callable[[], bool] = torch._C._get_deterministic_algorithms
# Older releases have the first name.
mark_dynamic_dims: Callable[[torch.Tensor, set[int]], None] = (
    getattr(runtime_wrappers, "maybe_mark_dynamic_helper", None)
    or runtime_wrappers.mark_dynamo_propagated_dynamic_indices
)


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` so that Dynamo traces neither it nor what it calls."""
    return torch.compiler.disable(function)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd to pass one list, which the callee may empty."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def backward_compiled_with_forward() -> contextlib.AbstractContextManager[Any]:
    """Makes AOTAutograd compile a backward graph with its forward, and not when it first runs."""
    return aot_config.patch(force_non_lazy_backward_lowering=True)


def without_python_layer(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the C++ function that an op's `__call__` forwards to, or any other callable as it is."""
    return function._op if type(function) is OpOverload else function


no_dispatch_modes = _disable_current_modes
is_function_mode_on = torch._C._is_torch_function_mode_enabled
no_function_overrides = torch._C.DisableTorchFunction


def is_builtin(op: Any) -> bool:
    """Whether `op` is torch's or ours, and so does only what its schema says."""
    return getattr(op, "namespace", None) in ("aten", "prims", "fxfuser") and not is_collective_op(op)


FUNCTIONAL_COLLECTIVES = ("_c10d_functional", "c10d_functional", "_c10d_functional_autograd")
_COLLECTIVES = (*FUNCTIONAL_COLLECTIVES, "c10d", "_dtensor", "symm_mem", "fxfuser")
GROUP_ARGUMENTS = ("group_name", "group", "process_group", "ranks")


def is_collective_op(op: Any) -> bool:
    """Whether `op` is torch's or ours, and takes a process group. A wait takes none."""
    is_known = isinstance(op, OpOverload) and op.namespace in _COLLECTIVES
    return is_known and any(name in GROUP_ARGUMENTS for name in argument_names(op))


def wait_op() -> OpOverload:
    """Returns the op that waits for a functional collective's result."""
    return torch.ops._c10d_functional.wait_tensor.default


def out_of_place_collective(name: str) -> OpOverload:
    """Returns the functional collective called `name`, such as `all_reduce`."""
    return getattr(torch.ops._c10d_functional, name).default


@contextlib.contextmanager
def collectives_have_effects() -> Iterator[None]:
    """Keeps FX's dead code elimination from dropping collectives.

    It would drop one whose result nothing reads or waits for, though other ranks wait for this rank's part in it.
    """
    is_in_use = torch.distributed.is_available() and torch.distributed.is_initialized()
    names = (name.partition("::") for name in (torch._C._dispatch_get_all_op_names() if is_in_use else ()))
    overloads = ((space, *name.partition(".")) for space, _, name in names if space in _COLLECTIVES)
    ops = (getattr(getattr(getattr(torch.ops, space), name), form or "default") for space, name, _, form in overloads)
    added = set(filter(is_collective_op, ops)) - fx.node._side_effectful_functions
    fx.node._side_effectful_functions |= added
    try:
        yield
    finally:
        fx.node._side_effectful_functions -= added


def is_of_backward(node: fx.Node) -> bool:
    """Whether a node of a joint graph was traced in the backward pass. Only forward nodes are sure to have a tag."""
    return node.meta.get("partitioner_tag") not in ("is_forward", "must_be_in_forward")


def keep_in_forward(node: fx.Node) -> None:
    """Pins a node of a joint graph to the forward graph.

    Otherwise the min cut copies an op with effects into the backward graph too, if its operands happen to be saved.
    """
    node.meta.update(partitioner_tag="must_be_in_forward", recompute=CheckpointPolicy.MUST_SAVE)


def share_half(node: fx.Node, model: fx.Node) -> None:
    """Counts a new node of a joint graph as traced in the same pass as `model`, the forward or the backward."""
    node.meta["partitioner_tag"] = "is_backward" if is_of_backward(model) else "is_forward"


def local_part(value: Any) -> torch.Tensor | None:
    """Returns this rank's part of a DTensor, or None for any other value."""
    return getattr(value, "_local_tensor", None) if hasattr(value, "placements") else None


def traced_from(node: fx.Node) -> tuple[int, str] | None:
    """Returns the `id` of Dynamo's graph and the name of the node in it that an ATen node came from."""
    sources = node.meta.get("from_node")
    return (sources[-1].graph_id, sources[-1].name) if sources else None


def unwrapped_place(description: Any) -> tuple[str, int, bool] | None:
    """Locates an input or output of an ATen graph that AOTAutograd took out of a tensor subclass.

    Returns `"argument"` or `"result"`, the subclass tensor's position among those, and whether this is its gradient.
    """
    if not isinstance(description, (descriptors.SubclassGetAttrAOTInput, descriptors.SubclassGetAttrAOTOutput)):
        return None
    whole: Any = description
    while isinstance(whole, type(description)):
        whole = whole.base
    plain = getattr(whole, "grad_of", None) or getattr(whole, "output", None) or whole
    if not isinstance(plain, (PlainAOTInput, PlainAOTOutput)):
        return None
    return "argument" if isinstance(plain, PlainAOTInput) else "result", plain.idx, plain is not whole


def is_ddp_subgraph() -> bool:
    """Whether the graph being compiled is a DDP subgraph.

    Under DDP, Dynamo cuts its graph at the gradient buckets, and guards nothing between the subgraphs.
    """
    context = TracingContext.try_get()
    return context is not None and context.ddp_optimizer_ctx is not None


def announce_ddp_subgraph() -> None:
    """Tells Dynamo that AOTAutograd compiled this DDP subgraph.

    Dynamo then expects a backward graph, and makes one call with fake tensors to learn the results' strides.
    AOTAutograd answers a subgraph's first call with fake tensors, whoever makes it.
    """
    counters["aot_autograd"]["total"] += 1


class WrapperWork(NamedTuple):
    """What AOTAutograd's wrapper does around a call of an inference graph."""

    updated: list[int]
    """The positions of the arguments whose version counter it increments."""
    dynamic_dims: list[tuple[int, set[int]]]
    """The dimensions of results that it marks, so that the next graph takes them as symbolic."""


def _forward_metadata() -> Any:
    """Returns AOTAutograd's `ViewAndMutationMeta` for the graph being compiled, if there is one."""
    context = TracingContext.try_get()
    return context.fw_metadata if context else None


def wrapper_work(module: fx.GraphModule, inputs: Sequence[Any]) -> WrapperWork | None:
    """Returns what AOTAutograd's wrapper does around the inference graph `module`, which must be compiling now.

    Returns None if, for Dynamo's `inputs`, the wrapper has more to do than `WrapperWork` can say.
    """
    metadata, graph = _forward_metadata(), module.graph
    taken = [node.meta.get("desc") for node in graph.find_nodes(op="placeholder")]
    given = graph.output_node().meta.get("desc")
    is_plain = (
        metadata is not None
        and taken == [PlainAOTInput(k) for k in range(len(inputs))]
        and list(given or ()) == [PlainAOTOutput(k) for k in range(len(graph.output_node().args[0]))]  # type: ignore[arg-type]
        and all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in inputs if isinstance(x, torch.Tensor))
        and not (metadata.num_mutated_inp_runtime_indices or metadata.tokens)
        and not (metadata.num_outputs_aliased and _must_rebuild_views(metadata, inputs))
        and metadata.grad_enabled_mutation is None
        # The wrapper checks that custom ops keep to their schemas.
        and all(is_builtin(n.target) for n in graph.nodes if isinstance(n.target, (OpOverload, HigherOrderOperator)))
    )
    if metadata is None or not is_plain:
        return None
    dims = [(k, output.dynamic_dims) for k, output in enumerate(metadata.output_info) if output.dynamic_dims]
    return WrapperWork(list(metadata.mutated_graph_handled_indices_seen_by_autograd), dims)


def _must_rebuild_views(metadata: Any, inputs: Sequence[Any]) -> bool:
    """Whether the views of arguments that a graph returns could differ from eager's, by a gradient or by an update."""
    is_updated = any(each.mutates_data or each.mutates_metadata for each in metadata.input_info)
    return is_updated or any(getattr(x, "requires_grad", False) for x in inputs)


def rebuilt_results(module: fx.GraphModule) -> list[bool]:
    """For each result of the graph being compiled: whether the wrapper returns a view of an argument in its place."""
    metadata, output = _forward_metadata(), module.graph.output_node()
    kinds = [info.output_type for info in metadata.output_info] if metadata else []
    aliases = [PlainAOTOutput(k) for k, kind in enumerate(kinds) if kind is schemas.OutputType.alias_of_input]
    return [description in aliases for description in output.meta.get("desc") or ()]


def is_autocast_on() -> bool:
    return torch._C._is_any_autocast_enabled()


def storage_identity(tensor: torch.Tensor) -> int:
    """Returns a number that is equal for tensors that share a storage, fake ones included."""
    return tensor.untyped_storage()._cdata


def has_storage(tensor: torch.Tensor) -> bool:
    """Whether a tensor has a storage. The wrappers that `torch.func` and batched gradients use have none."""
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are the bytes at its pointer. Autograd also passes gradients that are not."""
    return has_storage(tensor) and not (tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj())


def no_autocast() -> contextlib.AbstractContextManager[None]:
    return torch._C._DisableAutocast()


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def arguments_by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call of `op`, without those that are left to their defaults."""
    return {**dict(zip(argument_names(op), args, strict=False)), **kwargs}


def mutated_arguments(op: OpOverload) -> list[str]:
    """Returns the names of the arguments that `op` updates in place."""
    return [a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write]


def result_count(op: OpOverload) -> int:
    return len(op._schema.returns)


def expression_of(number: Any) -> Any:
    """Returns the SymPy expression behind a `SymInt`."""
    return number.node.expr


def hint_and_lower_bound(number: torch.SymInt, part: Any) -> tuple[int | None, int | None]:
    """Returns the traced value of a part of `number`'s expression, and the least value that Dynamo's guards allow."""
    shapes = number.node.shape_env
    hint, bound = part.xreplace(shapes.backed_var_to_val), shapes.bound_sympy(part).lower
    return int(hint) if hint.is_Integer else None, int(bound) if bound.is_Integer else None


def typical_value(number: int | torch.SymInt) -> int:
    """Returns the traced value, with 1024 for each size that comes from data. This adds no guard."""
    if isinstance(number, int):
        return number
    traced = number.node.expr.xreplace(number.node.shape_env.backed_var_to_val)
    return int(traced.subs(dict.fromkeys(traced.free_symbols, 1024)))


def guarded_factor(number: torch.SymInt, part: Any) -> int:
    """Returns the largest number that Dynamo's guards prove to divide a part of `number`'s expression."""
    remainders = (remainder.args for remainder in number.node.shape_env.divisible)
    return math.lcm(*(int(divisor) for dividend, divisor in remainders if dividend == part and divisor.is_Integer))


def floats_stay_numbers() -> contextlib.AbstractContextManager[Any]:
    """Keeps a changing Python float symbolic. AOTAutograd would make it a CPU tensor, or compile for each value."""
    return mock.patch.object(graph_compile, "tensorify_python_scalars", lambda *arguments: None)


def updated_views_keep_their_place() -> contextlib.AbstractContextManager[Any]:
    """Corrects how torch describes a custom op's updated argument as a view of its base.

    It would take the layout that the view had before an earlier update, and count a slice's start from the start of
    the storage and not of the base. Either way the op would update other elements.
    """
    module = auto_functionalize
    describe, base_of, as_slice = module.write_view_information_to_args, module.get_base, module.try_use_slice

    def try_use_slice(base: torch.Tensor, view: torch.Tensor) -> Any:
        return as_slice(base, view) if statically_known_true(base.storage_offset() == 0) else None

    def describe_as_traced(names: list[str], types: Any, arguments: dict[str, Any], base_indices: Any) -> None:
        bases: dict[int, Any] = {}

        def traced(view: Any) -> torch.Tensor:
            base, inner = base_of(view), view.from_functional()
            bases[id(inner)] = None if base is None else base.from_functional()
            return inner

        arguments.update({name: tree_map_only(FunctionalTensor, traced, arguments[name]) for name in names})
        with mock.patch.multiple(module, get_base=lambda view: bases.get(id(view)), try_use_slice=try_use_slice):
            describe(names, types, arguments, base_indices)

    return mock.patch.object(module, "write_view_information_to_args", describe_as_traced)


def fusible_for_min_cut(packets: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """Tells the min cut of more ops that can be fused and recomputed. It saves the operands of all others."""
    kinds = partitioners.get_default_op_list()
    kinds.fusible_ops.update(packets)
    kinds.recomputable_ops.update(packets)
    return mock.patch.object(partitioners, "get_default_op_list", lambda: kinds)


def saving_symbols_from(bind: Callable[[fx.Graph], dict[Any, fx.Node]]) -> contextlib.AbstractContextManager[Any]:
    """Lets the min cut pass the symbols that `bind` finds to the backward graph. It finds only those of arguments."""
    find = partitioners.find_symbol_binding_fx_nodes
    return mock.patch.object(partitioners, "find_symbol_binding_fx_nodes", lambda graph: bind(graph) | find(graph))


def without_torchs_cse() -> contextlib.AbstractContextManager[Any]:
    """Switches off the min cut's common subexpression elimination.

    That takes 0.0 for -0.0, and spends a second on importing all of Inductor.
    """
    return aot_config.patch(cse=False)


def graphs_printed_only_for_logs() -> contextlib.AbstractContextManager[Any]:
    """Keeps AOTAutograd from making the text of its training graphs when no log would take it."""
    logs = (getArtifactLogger(graph_compile.__name__, name) for name in ("aot_joint_graph", "aot_graphs"))
    if trace_log.handlers or any(log.isEnabledFor(logging.INFO) for log in logs):
        return contextlib.nullcontext()
    # With `create`, a torch that has renamed these is only slower.
    return mock.patch.multiple(
        graph_compile,
        create=True,
        _log_joint_graph=lambda *a, **k: None,
        _log_fw_bw_graphs=lambda *a, **k: (None, None),
    )


def is_tracing_backward() -> bool:
    """Whether the op being traced is one of AOTAutograd's backward graph, which runs only after the forward has."""
    return bool(fx.traceback.get_current_meta().get("in_grad_fn"))


def decline_saved_buffers() -> None:
    """Tells AOTAutograd, while a forward graph compiles, that the backward does not overwrite saved tensors.

    Otherwise it treats them as donated buffers, and refuses a second backward.
    """
    if metadata := _forward_metadata():
        metadata.bw_donated_idxs = []


@contextlib.contextmanager
def composite_traced_as(op: OpOverload, function: Callable[..., Any]) -> Iterator[None]:
    """Has tracing expand `op` by `function`, unless that returns `NotImplemented`. Eager calls are not affected.

    It is for an op that autograd expands before any table of decompositions sees it.
    """
    key = torch._C.DispatchKey.CompositeImplicitAutograd

    def expand(*args: Any) -> Any:
        result = function(*args)
        return op._op_dk(key, *args) if result is NotImplemented else result

    op._dispatch_cache.clear()
    try:
        with mock.patch.dict(op.py_kernels, {key: expand}):
            yield
    finally:
        op._dispatch_cache.clear()


def on_real_tensors() -> contextlib.AbstractContextManager[Any]:
    """Switches off fake tensors, tracing and every other dispatch mode."""
    return torch._C._DisableTorchDispatch()


def fake_mode_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    return tensor.fake_mode  # type: ignore[attr-defined]


def no_new_guards(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Answers questions about a fake tensor's symbols from their hints, and keeps no guard for the answers."""
    shapes = tensor.fake_mode.shape_env  # type: ignore[attr-defined]
    return shapes.suppress_guards() if shapes else contextlib.nullcontext()


def torch_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return decomposition_table.get(op)


def functional_overloads(packet: Any) -> list[OpOverload]:
    """Returns the overloads of an op that update no argument."""
    return [op for op in (getattr(packet, name) for name in packet.overloads()) if not op._schema.is_mutable]


def memory_format_of(tensor: torch.Tensor) -> torch.memory_format:
    """Returns the memory format that eager's convolutional kernels give a result for this input."""
    return suggest_memory_format(tensor)


def convolution_backend(x: torch.Tensor, weight: torch.Tensor, *settings: Any) -> str:
    """Returns the name of the code that eager runs a convolution with, such as `Cudnn` or `CudaDepthwise2d`."""
    with fake_mode_of(x), no_new_guards(x):
        return torch._C._select_conv_backend(x, weight, None, *settings).name


def parameters_and_result_count() -> tuple[list[int], int]:
    """Describes the forward graph being compiled.

    Returns the positions of the arguments whose address should not change, and the number of results that come before
    the tensors saved for the backward.
    """
    metadata = _forward_metadata()
    return (list(metadata.static_input_indices), metadata.num_forward) if metadata else ([], sys.maxsize)


def _lie_at(tensors: Sequence[Any], addresses: Sequence[int | None], positions: Sequence[int]) -> bool:
    return all(tensors[k].data_ptr() == addresses[k] for k in positions)


lie_at = getattr(torch._C, "_tensors_data_ptrs_at_indices_equal", _lie_at)  # Only builds for a GPU have it.
"""Takes three lists, and tells whether the tensors at those positions have those addresses."""


def storage_users(storage: torch.UntypedStorage) -> int:
    """Returns the reference count of `storage`, which rises by one with each tensor over it."""
    return torch._C._storage_Use_Count(storage._cdata)


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def forget_cublas_workspaces() -> None:
    """Frees cuBLAS's workspaces, so that each stream's next matmul allocates a new one."""
    torch._C._cuda_clearCublasWorkspaces()


def keep_gpu_busy(cycles: int) -> None:
    """Launches a kernel that spins for this many clock cycles."""
    torch.cuda._sleep(cycles)


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """The dict in which `module` keeps its own buffers."""
    return module._buffers


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def autograd_number(node: Any) -> int:
    """The place of an autograd node among those that its thread has made. A leaf's accumulator has none."""
    return node._sequence_nr()


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def tensors_like(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Returns a test, in C++, that tensors have these types, dispatch keys, dtypes, devices, sizes and strides.

    The test also fails if one tensor is given twice.
    """
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def new_fake_mode() -> FakeTensorMode:
    """Returns a fake tensor mode that never runs a real kernel to learn a result's layout."""
    return FakeTensorMode(allow_fallback_kernels=False, shape_env=ShapeEnv(), static_shapes=True)


def unknown_number(mode: FakeTensorMode, kind: type) -> torch.SymInt | torch.SymFloat | torch.SymBool:
    """Returns an unbacked symbol of type `kind`. Code that asks for its value raises `GuardOnDataDependentSymNode`."""
    shapes: Any = mode.shape_env
    with shapes.ignore_fresh_unbacked_symbols():
        return getattr(shapes, f"create_unbacked_sym{kind.__name__}")()


def new_size(mode: FakeTensorMode, name: str, traced_value: int) -> torch.SymInt:
    """Returns a symbolic size that may be any number from zero up."""
    shapes: Any = mode.shape_env
    symbol = shapes.create_symbol(
        traced_value, ConstantSource(name), DimDynamic.DYNAMIC, do_not_specialize_zero_one=True
    )
    return shapes.create_symintnode(symbol, hint=traced_value)


def allow_size_one(size: torch.SymInt) -> None:
    """Lowers the bound of the symbol `size` to 1. Tracing raises it to 2 when it asks whether the size broadcasts."""
    ranges = size.node.shape_env.var_to_range
    bounds = ranges[size.node.expr]
    ranges[size.node.expr] = type(bounds)(1, bounds.upper)


def group_named(name: Any) -> Any:
    """Returns the process group that a functional collective names."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def symmetric_memory() -> Any:
    """Imports torch's symmetric memory module, which only tile reductions need."""
    import torch.distributed._symmetric_memory as module

    return module


def is_symmetric(tensor: torch.Tensor) -> bool:
    """Whether a tensor's memory is from `symmetric_memory().empty`, under the backend with a barrier for peers."""
    if not tensor.is_cuda or tensor.untyped_storage().resizable():
        return False
    module = symmetric_memory()
    if module.get_backend(tensor.device) != "CUDA":
        return False
    if hasattr(module, "is_symm_mem_tensor"):
        return module.is_symm_mem_tensor(tensor)
    # Torch 2.11 lacks that function. There a rendezvous returns None for ordinary memory, and for symmetric memory it
    # goes on to look up the group, which fails.
    try:
        return module.rendezvous(tensor, "no group of this name") is not None
    except RuntimeError:
        return True


def splits_into_lazy_graph_modules() -> bool:
    """Whether this torch's `split_module` makes modules that generate their code at the first call."""
    return hasattr(split_module, "_make_graph_module")


def no_lazy_graph_modules() -> Any:
    """Makes graph modules generate their code at once. The result is a context manager, or a decorator."""
    return _lazy_graph_module._use_lazy_graph_module(False)


def lazy_graph_module(root: torch.nn.Module, graph: fx.Graph) -> fx.GraphModule:
    """Returns a graph module that generates its code at the first call. Most are only planned, and never called."""
    return _lazy_graph_module._LazyGraphModule(root, graph)


def dynamo_signals() -> tuple[type[Exception], ...]:
    """The exceptions with which a backend tells Dynamo to trace again, to skip the frame, or to break the graph."""
    exc = torch._dynamo.exc
    return (exc.RestartAnalysis, exc.SkipFrame, *exc.exceptions_allowed_to_be_fallback)


def skip_frame_signal(reason: str) -> Exception:
    """Raised by a backend, it makes Dynamo run the frame in eager from now on. The frame's callees still compile."""
    # Dynamo has weak references to the frame's streams and events. In torch 2.11, CUDA's do not clear those when they
    # die, and the next compilation would crash as it drops them.
    torch._dynamo.graph_bytecode_inputs.reset_user_object_tracking()
    return torch._dynamo.exc.SkipFrame(reason)


def inlined_code() -> list[Any]:
    """While a backend runs: the code objects that Dynamo traced for this graph."""
    context = TracingContext.try_get()
    return list(context.traced_code) if context else []


def is_in_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def guard_on_dual_level() -> None:
    """While a backend runs. Dynamo will trace the frame again if forward-mode AD is switched on or off."""
    torch._dynamo.guards.install_guard(torch._dynamo.variables.DualLevelContextManager._guards_singleton)


def backward_traced_without_autocast() -> contextlib.AbstractContextManager[Any]:
    """By default AOTAutograd traces the backward under the forward's autocast. Any other setting is the user's."""
    is_default = aot_config.backward_pass_autocast == "same_as_forward"
    return aot_config.patch(backward_pass_autocast="off") if is_default else contextlib.nullcontext()


@contextlib.contextmanager
def no_function_modes() -> Iterator[None]:
    """Unlike `no_function_overrides`, this leaves the `__torch_function__` of subclasses on."""
    with contextlib.ExitStack() as stack:
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether the dispatcher supplies part of a tensor's values: a sign, a conjugate, zeros, or a subclass's own."""
    if tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
        return True
    return type(tensor) is not torch.Tensor and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_zero_tensor(value: Any) -> bool:
    """Whether `value` is one of autograd's tensors of zeros, which have no memory."""
    return isinstance(value, torch.Tensor) and value._is_zerotensor()


def enters_inference_mode(node: fx.Node) -> bool | None:
    """Of a node of Dynamo's graph: the mode that it enters, or None if it enters none."""
    return bool(node.args[0]) if node.target is torch.autograd.grad_mode._enter_inference_mode else None


def argument_position(node: fx.Node) -> int | None:
    """Of a placeholder of an ATen graph: which of Dynamo's arguments it is, or is the base or a part of."""
    description = node.meta.get("desc")
    while inner := getattr(description, "base", None) or getattr(description, "base_of", None):
        description = inner
    return description.idx if isinstance(description, PlainAOTInput) else None


def graphs_unwind_on_errors() -> contextlib.AbstractContextManager[Any]:
    """Makes a graph whose tracing fails leave the contexts that it has entered, as a `with` statement would.

    Dynamo's graph enters and leaves one by two separate calls. Left open, it would outlast the compilation.
    """
    run, functorch = fx.Interpreter.run, torch._C._functorch

    def run_and_unwind(self: fx.Interpreter, *args: Any, **kwargs: Any) -> Any:
        depth = functorch.get_dynamic_layer_stack_depth()
        try:
            return run(self, *args, **kwargs)
        except Exception:
            if any(getattr(node.target, "__name__", None) == "_enter_dual_level" for node in self.graph.nodes):
                with contextlib.suppress(RuntimeError):  # The level may not be open. Nothing else can tell.
                    torch._C._exit_dual_level(level=0)
            functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
            for value in reversed(self.env.values()):  # A context stays here until its last use, which leaves it.
                if isinstance(value, (torch.autocast, torch._C._InferenceMode)):
                    value.__exit__(None, None, None)
            raise

    return mock.patch.object(fx.Interpreter, "run", run_and_unwind)


def enters_autocast(node: fx.Node) -> bool:
    """Of a node of Dynamo's graph: whether it starts an autocast region, which may also switch autocast off."""
    return node.target is torch.amp.autocast_mode._enter_autocast


def leaves_autocast(node: fx.Node) -> bool:
    """Of a node of Dynamo's graph: whether it ends an autocast region."""
    return node.target is torch.amp.autocast_mode._exit_autocast


def sdpa_backends_set_by(node: fx.Node) -> tuple[Any, ...] | None:
    """Of a node of Dynamo's graph that enters or leaves `sdpa_kernel`: the backends that it leaves enabled."""
    if node.target is not torch.nn.attention._sdpa_kernel:
        return None
    return tuple(torch.nn.attention._backend_from_string(*backend.args) for backend in node.args[0])  # type: ignore[union-attr]


def is_plain_fake(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a fake tensor, and no subclass around one."""
    return type(tensor) is FakeTensor and not tensor.is_nested


def constant_of(tensor: torch.Tensor) -> Any:
    """Returns the number in a fake tensor that was made from one Python number, or else None."""
    real = getattr(tensor, "constant", None)
    with on_real_tensors():
        return real.item() if real is not None and real.numel() == 1 else None


def symbolic_size(expression: Any, like: torch.Tensor) -> int | torch.SymInt:
    """Returns the size that a SymPy expression in the symbols of the fake tensor `like` stands for."""
    if expression.is_Integer:
        return int(expression)
    shapes = like.fake_mode.shape_env  # type: ignore[attr-defined]
    hint = expression.xreplace(shapes.backed_var_to_val)
    return shapes.create_symintnode(expression, hint=int(hint) if hint.is_Integer else None)


def keep_in_backward(node: fx.Node) -> None:
    """Left alone, the min cut may move a backward op that reads no gradient into the forward graph."""
    node.meta.update(partitioner_tag="must_be_in_backward")


def also_impure(has_effect: Callable[[fx.Node], bool]) -> contextlib.AbstractContextManager[Any]:
    """Makes FX's dead code elimination keep the nodes that `has_effect` picks."""
    is_impure = fx.Node.is_impure
    return mock.patch.object(fx.Node, "is_impure", lambda node, *a, **k: is_impure(node, *a, **k) or has_effect(node))


def also_saving(more: Callable[..., list[fx.Node]]) -> contextlib.AbstractContextManager[Any]:
    """Saves `more(saved, forward, backward)` beside the min cut's choice. All three are nodes of the joint graph."""
    choose = partitioners.choose_saved_values_set

    def choose_more(joint: fx.Graph, nodes: Any, *args: Any, **kwargs: Any) -> list[fx.Node]:
        saved = choose(joint, nodes, *args, **kwargs)
        return [*saved, *more(saved, nodes.required_fw_nodes, nodes.required_bw_nodes)]

    return mock.patch.object(partitioners, "choose_saved_values_set", choose_more)


@contextlib.contextmanager
def replaying_only(is_draw: Callable[[fx.Node], bool]) -> Iterator[None]:
    """Has the min cut replay only true draws under a checkpoint, and those from the default generator.

    Left alone, it replays each op that is tagged as random, and on a GPU gives each its own copy of the generator.
    """
    add_replays = partitioners.functionalize_rng_ops

    def add_needed_replays(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        for node in joint.graph.nodes:
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not is_draw(node):
                node.meta.pop("recompute", None)  # The cut is made by now.
        return add_replays(joint, *args, **kwargs)

    with (
        aot_config.patch(graphsafe_rng_functionalization=False),
        mock.patch.object(partitioners, "functionalize_rng_ops", add_needed_replays),
    ):
        yield


def checkpoints_ignored_in_inference() -> contextlib.AbstractContextManager[Any]:
    """For a graph with no backward inside it. From torch 2.13 on, a random op under a checkpoint there is an error."""
    return aot_config.patch(remat_using_tags_for_fwd_loss_bwd_graph=False)


def register_subgraph_call(op: HigherOrderOperator) -> None:
    """Has torch trace `op(graph, *operands)` as one node, and never look inside `graph`.

    That must be functional, and give sizes and plain tensors with memory of their own. A model's regions have hundreds
    of results, so this makes and wraps them directly: torch's general helpers dispatch several ops for each.
    """
    op.py_impl(torch._C.DispatchKey.CompositeExplicitAutograd)(lambda graph, *operands: graph(*operands))
    op.py_autograd_impl(lambda graph, *operands: graph(*operands))
    redirect_to_mode(op, _CachingTorchDispatchMode)

    @op.py_functionalize_impl
    def functionalize(context: Any, graph: fx.GraphModule, *operands: Any) -> Any:
        operands = context.unwrap_tensors(operands)
        with context.redispatch_to_next():
            results = op(graph, *operands)
            if not isinstance(context, PythonFunctionalizeAPI) or any(getattr(x, "requires_grad", 0) for x in results):
                return context.wrap_tensors(results)
            return tuple(
                FunctionalTensor(torch._to_functional_tensor(x), context.mode) if isinstance(x, torch.Tensor) else x
                for x in results
            )

    @op.py_impl(FakeTensorMode)
    def fake(mode: FakeTensorMode, graph: fx.GraphModule, *operands: Any) -> Any:
        results: Any = graph.graph.output_node().args[0]
        return _fakes_like(mode, [result.meta["val"] for result in results])

    @op.py_impl(proxy_tensor.ProxyTorchDispatchMode)
    def record(mode: Any, graph: fx.GraphModule, *operands: Any) -> Any:
        tracer = mode.tracer
        if graph not in tracer.root.children():
            tracer.root.register_module(tracer.get_fresh_qualname("region_graph_"), graph)
        call = tracer.create_proxy("call_function", op, (graph, *map(tracer.unwrap_proxy, operands)), {}, name="region")
        results = op(graph, *operands)
        picks = [call[k] for k in range(len(results))]
        proxy_tensor.track_tensor_tree(results, picks, constant=None, tracer=tracer)
        call.node.meta["val"] = tuple(pick.node.meta["val"] for pick in picks)
        return results


def _fakes_like(mode: FakeTensorMode, values: Sequence[Any]) -> tuple[Any, ...]:
    """Returns a new fake tensor with the layout of each tensor in `values`, and any other value as it is."""

    def empty(x: torch.Tensor) -> FakeTensor:
        with in_kernel_invocation_manager(mode):
            meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        return FakeTensor(mode, meta, x.device)

    with mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext():
        return tuple(empty(value) if isinstance(value, torch.Tensor) else value for value in values)


def traced_value(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns the fake tensor behind a plain tensor that AOTAutograd is tracing. None for a subclass, or a real one."""
    inner = torch._from_functional_tensor(tensor.elem) if type(tensor) is FunctionalTensor else None
    return inner if type(inner) is FakeTensor else None


@contextlib.contextmanager
def separate_trace(mode: Any) -> Iterator[None]:
    """Sets aside the trace in progress, if any, so that another can run on tensors of the fake mode `mode`."""
    with (
        _disable_current_modes(),
        suspend_functionalization(),
        tracing(TracingContext(mode)),
        mock.patch.object(fx.traceback, "current_meta", {}),
    ):
        yield


def result_of_tangent(placeholder: fx.Node) -> int | None:
    """Of a placeholder of a joint or backward graph: the position of the result whose gradient it is, if it is one."""
    description = placeholder.meta.get("desc")
    return description.output.idx if isinstance(description, descriptors.TangentAOTInput) else None  # type: ignore[attr-defined]


def saving_instead(change: Callable[[list[fx.Node]], list[fx.Node]]) -> contextlib.AbstractContextManager[Any]:
    """Saves `change(saved)` in place of the min cut's choice."""
    choose = partitioners.choose_saved_values_set
    return mock.patch.object(partitioners, "choose_saved_values_set", lambda *a, **k: change(choose(*a, **k)))


def decomposing_only_in(is_picked: Callable[[HigherOrderOperator], bool]) -> contextlib.AbstractContextManager[Any]:
    """Has the subgraphs of all other higher-order ops traced with no decompositions."""
    dispatch = HigherOrderOperator.dispatch

    def dispatch_whole(op: HigherOrderOperator, /, *args: Any, **kwargs: Any) -> Any:
        if is_picked(op) or not isinstance(_get_current_dispatch_mode(), proxy_tensor.ProxyTorchDispatchMode):
            return dispatch(op, *args, **kwargs)
        with mock.patch.object(proxy_tensor, "maybe_handle_decomp", lambda *arguments: NotImplemented):
            return dispatch(op, *args, **kwargs)

    return mock.patch.object(HigherOrderOperator, "dispatch", dispatch_whole)


def is_selective_checkpoint(body: fx.GraphModule) -> bool:
    """Whether `body`, of Dynamo's graph, is that of a checkpoint whose policy picks the ops to save."""
    return "_checkpoint_context_fn" in body.meta


def checkpoint_contexts_of(body: fx.GraphModule) -> Callable[[], Any]:
    """The `context_fn` of the checkpoint whose body, in Dynamo's graph, is `body`."""
    return body.meta.get("_checkpoint_context_fn", noop_context_fn)


def is_backward_traced_again() -> bool:
    """Whether compiled autograd is on, under which Dynamo traces each backward graph."""
    return torch._dynamo.config.compiled_autograd or torch._dynamo.compiled_autograd.compiled_autograd_enabled


@contextlib.contextmanager
def watching_graph_breaks(listener: Callable[[str, list[FrameSummary], CodeType | None], None]) -> Iterator[None]:
    """Tells `listener` of each graph break: Dynamo's message, the user's stack, and the code of a skipped frame."""
    log_break, compile_frame = InstructionTranslatorBase.log_graph_break, convert_frame._compile

    def log_and_tell(translator: Any, code_options: Any, reason: str, exc: Any) -> None:
        listener(str(exc.msg), getattr(exc, "real_stack", None) or TracingContext.extract_stack(), None)
        log_break(translator, code_options, reason, exc)

    def compile_or_tell(code: CodeType, *args: Any, **kwargs: Any) -> Any:
        try:
            return compile_frame(code, *args, **kwargs)
        except Exception as error:
            listener(str(getattr(error, "msg", error)), getattr(error, "real_stack", None) or [], code)
            raise

    with (
        mock.patch.object(InstructionTranslatorBase, "log_graph_break", log_and_tell),
        mock.patch.object(convert_frame, "_compile", compile_or_tell),
    ):
        yield


def without_dispatch_mode(mode: TorchDispatchMode) -> contextlib.AbstractContextManager[Any]:
    """Switches off `mode`, if it is the innermost dispatch mode."""
    return _pop_mode_temporarily() if _get_current_dispatch_mode() is mode else contextlib.nullcontext()


def without_alias_analysis() -> contextlib.AbstractContextManager[Any]:
    """Switches off the mode under which AOTAutograd's wrapper makes a graph's first call, to check its custom ops."""
    is_on = isinstance(_get_current_dispatch_mode(), runtime_wrappers._AnalyzeCustomOpInputOutputMode)
    return _pop_mode_temporarily() if is_on else contextlib.nullcontext()


def is_cache_enabled() -> bool:
    """Whether torch's switches leave AOTAutograd's cache on."""
    return autograd_cache.should_use_local_autograd_cache() and torch._inductor.config.fx_graph_cache


def would_torch_cache(node: fx.Node) -> bool:
    """Whether a node of Dynamo's graph is all that it seems. An arbitrary function may change under its name."""
    if enters_autocast(node) or leaves_autocast(node) or node.target is torch.autograd.function.FunctionCtx:
        return True
    try:
        autograd_cache.check_node_safe(node)
    except (autograd_cache.BypassAOTAutogradCache, AttributeError):  # The second is for a target with no module.
        return False
    return True


def cache_folder(key: str) -> Path:
    """The folder of AOTAutograd's cache for the entries of `key`. It may not exist."""
    return Path(autograd_cache.AOTAutogradCache._get_tmp_dir_for_key(key))


def write_cache_entry(key: str, content: bytes) -> Path:
    """Adds a file to AOTAutograd's cache, as `load_cache_artifacts` would. It appears whole or not at all."""
    autograd_cache.AOTAutogradCache._write_to_local_cache(key, content)
    return cache_folder(key) / codecache.sha256_hash(content)


def record_cache_artifact(key: str, content: bytes, outdated: bytes | None) -> None:
    """Offers an entry to `save_cache_artifacts`, in place of an `outdated` one.

    It goes as one of AOTAutograd's own, so that a process can load it before fxfuser is imported.
    """
    kind, manager = autograd_cache.AOTAutogradCacheArtifact, CacheArtifactManager
    if outdated and (old := kind(key, outdated)) in manager._new_cache_artifacts.get(kind.type(), ()):
        manager._new_cache_artifacts[kind.type()].remove(old)
        manager._seen_artifacts.discard(old)
    manager.record_artifact(kind.type(), key, content)


def ops_defined_quickly() -> contextlib.AbstractContextManager[Any]:
    """Keeps `custom_op` from searching all modules for its caller's, which with transformers loaded takes 10 ms."""
    search = inspect.getmodule

    def getmodule(value: Any, *others: Any) -> Any:
        return sys.modules.get(value.f_globals.get("__name__")) if inspect.isframe(value) else search(value, *others)  # type: ignore[arg-type]

    return mock.patch.object(inspect, "getmodule", getmodule)


def when_dynamo_starts(action: Callable[[], None]) -> None:
    """Has Dynamo call `action` before it traces a frame, for any backend, until Dynamo is reset."""
    torch._dynamo.on_compile_start(lambda details: action())


def count_cache_hit() -> None:
    counters["aot_autograd"]["autograd_cache_hit"] += 1


def is_compiling_ahead_of_time() -> bool:
    """Whether it is `aot_compile` that has called the backend. Nothing else sets this."""
    return aot_config.bypass_autograd_cache_key and aot_config.force_autograd_cache


def tracing_settings() -> dict[str, Any]:
    """Torch's private settings that AOTAutograd, its min cut or fake tensors read, by name."""
    inductor, shapes = torch._inductor.config, _shapes()
    found = {f"{c.__name__}.{k}": v for c in (aot_config, symbolic_config) for k, v in c.save_config_portable().items()}
    return {
        **{name: value for name, value in found.items() if "autograd_cache" not in name},
        "torch.compiler.config.cache_key_tag": torch.compiler.config.cache_key_tag,
        "torch._inductor.config.enable_auto_functionalized_v2": inductor.enable_auto_functionalized_v2,
        "torch._inductor.config.unsafe_marked_cacheable_functions": inductor.unsafe_marked_cacheable_functions,
        "the order of SDPA's backends": torch._C._get_sdp_priority_order(),
        "compiled autograd": is_backward_traced_again(),
        "forward-mode AD": is_in_dual_level(),
        "the depth of torch.func's transforms": torch._C._functorch.get_dynamic_layer_stack_depth(),
        "view replay": torch._C._is_view_replay_enabled(),
        "the settings of symbolic shapes": shapes.settings,
    }


def overloads_of(target: Any) -> list[OpOverload]:
    """The ops that a call of `target` may reach directly: itself, those of a packet, or none."""
    if isinstance(target, OpOverloadPacket):
        return [getattr(target, name) for name in target.overloads()]
    return [target] if isinstance(target, OpOverload) else []


def schema_text(op: OpOverload) -> str:
    return str(op._schema)


def is_opaque_to_tracing(op: OpOverload) -> bool:
    """Whether AOTAutograd records a call of `op` as it is. It traces through a composite op, or a `triton_op`."""
    keys = torch._C.DispatchKey
    rules = simple_registry.singleton.find(op._name).torch_dispatch_rules._data
    traced = (keys.CompositeImplicitAutograd, keys.Functionalize, keys.AutocastCPU, keys.AutocastCUDA)
    return not (rules or op.py_kernels or any(map(op.has_kernel_for_dispatch_key, traced)))


def ranks_of(mesh: Any) -> list[Any]:
    """The ranks of a `DeviceMesh`, as nested lists."""
    with _disable_current_modes():
        return mesh.mesh.tolist()


def _shapes() -> Any:
    return TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]


def known_of_symbols() -> list[str]:
    """While a backend runs: the guards, ranges and assertions of Dynamo's symbols, but not their traced values."""
    shapes = _shapes()
    asserts = (each.expr for group in shapes.deferred_runtime_asserts.values() for each in group)
    facts = [*(guard.expr for guard in shapes.guards), *asserts, *shapes.var_to_range.items()]
    return sorted(map(str, facts))


class ShapeGuards:
    """While a backend runs: the guards that it adds on Dynamo's symbols, for another process to add them too.

    Torch's own cache keeps those on integer arguments, and would lose one on a Python float that varies.
    """

    def __init__(self) -> None:
        shapes = _shapes()
        self._count, self._ranges = len(shapes.guards), dict(shapes.var_to_range)
        self._on_aliases = len(TracingContext.get().guards_context.aotautograd_guards)

    def added(self) -> bytes:
        """The guards that were added since this was made. Raises `TypeError` if they cannot be saved."""
        shapes = _shapes()
        if len(TracingContext.get().guards_context.aotautograd_guards) > self._on_aliases:
            raise TypeError("it has guards on which of its arguments overlap")
        conditions = [guard.expr for guard in shapes.guards[self._count :]]
        for symbol in self._ranges.keys() & shapes.backed_var_to_val.keys():
            old, new = self._ranges[symbol], shapes.var_to_range[symbol]
            conditions += [symbol >= new.lower] if new.lower != old.lower else []
            conditions += [symbol <= new.upper] if new.upper != old.upper else []
        return pickle.dumps(conditions)

    @staticmethod
    def hold(guards: bytes) -> bool:
        """Whether saved guards hold for this call. One on a symbol that this process lacks does not."""
        values = _shapes().backed_var_to_val
        return all(str(condition.xreplace(values)) == "True" for condition in pickle.loads(guards))

    @staticmethod
    def install(guards: bytes) -> None:
        for condition in pickle.loads(guards):
            _shapes().evaluate_expr(condition)


class _Graph(OutputCode):
    """Stands for one of our graphs in AOTAutograd's cache entry, which is saved without it."""

    def __init__(self, run: Callable[[list[Any]], Any] | None = None) -> None:
        self.run, self._boxed_call = run, True

    def __call__(self, inputs: Any) -> Any:
        return self.run(inputs)  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Graph, ()

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *arguments: Any, **settings: Any) -> None:
        pass


@contextlib.contextmanager
def saving_the_wrapper(keep: Callable[[bytes | Exception], None]) -> Iterator[None]:
    """Has AOTAutograd make the cache entry of its wrapper, and give `keep` the pickle or why there is none.

    Its cache is neither read nor written, and it computes no key. Compilers may return plain functions.
    """
    cache, has_autocast = autograd_cache.AOTAutogradCache, is_autocast_on()
    make_entry = cache.make_entry

    def make_entry_without_graphs(compiled_fw_func: Any, compiled_bw_func: Any, *args: Any, **kwargs: Any) -> Any:
        return make_entry(_Graph(), compiled_bw_func and _Graph(), *args, **kwargs)

    def save(key: str, entry: Any, remote: bool) -> None:
        try:
            with _disable_current_modes():
                keep(pickle.dumps((entry, has_autocast)))
        except Exception as error:  # It holds the metadata of tensor subclasses, which can be anything.
            keep(error)

    with (
        aot_config.patch(force_autograd_cache=True, bundled_autograd_cache=True, autograd_cache_normalize_inputs=False),
        mock.patch.object(aot_autograd, "should_use_local_autograd_cache", lambda: True),
        mock.patch.object(autograd_cache, "autograd_cache_key", lambda *a, **k: ("fxfuser", [])),
        mock.patch.object(graph_compile, "serialize_graph_module", lambda module: None),  # It would clear each `meta`.
        mock.patch.multiple(
            cache,
            _lookup=lambda *a, **k: None,
            generate_guards_expression=lambda *a, **k: None,
            make_entry=make_entry_without_graphs,
            save=save,
        ),
    ):
        yield


def loaded_wrapper(
    saved: bytes, graphs: Sequence[Callable[[list[Any]], Any]], backward: fx.GraphModule | None
) -> Callable[..., Any]:
    """Returns the wrapper that `saving_the_wrapper` kept, around an inference graph or a forward and its backward."""
    entry, has_autocast = pickle.loads(saved)
    for half, run in zip((entry.compiled_fw, entry.compiled_bw), graphs, strict=False):
        half.result.run = run
    if backward is not None:  # Compiled autograd traces it.
        entry.serialized_bw_module = SimpleNamespace(deserialize=lambda: backward)
    # The wrapper switches autocast off around a call only if it is on now.
    with torch.autocast("cpu") if has_autocast else contextlib.nullcontext():
        return aot_autograd_result.deserialize_bundled_cache_entry(entry)


def _require(owner: Any, *names: str) -> None:
    """Raises `AttributeError` if `owner` lacks one of `names`."""
    for name in names:
        getattr(owner, name)


def _require_fields(cls: type, *names: str) -> None:
    """Like `_require`, for instances of `cls`. A field counts if one of the class's methods mentions it."""
    methods = [inspect.unwrap(value) for value in vars(cls).values() if isinstance(value, FunctionType | staticmethod)]
    known = {name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names}
    _require(cls, *(name for name in names if name not in known))


def _require_names() -> None:
    """Looks up the names that the functions above use, so that a missing one shows at import, not in a call."""
    _require(torch, "_foreach_copy_", "_from_functional_tensor", "_to_functional_tensor")
    _require(torch._C, "_DisableAutocast", "_dispatch_get_all_op_names", "_has_storage", "_is_any_autocast_enabled")
    _require(torch._C, "_current_graph_task_id", "_select_conv_backend", "_storage_Use_Count")
    _require_fields(torch.nn.Module, "_buffers")
    _require(torch._C._functorch, "is_functorch_wrapped_tensor")
    _require(torch.Tensor, "_is_zerotensor", "_version")
    _require(torch.UntypedStorage, "_cdata")
    _require(torch.autograd.graph.Node, "_sequence_nr")
    _require(torch._C, "_DisableTorchDispatch")
    _require(torch.ops.aten.add.Tensor, "_op", "_schema", "_op_dk", "_dispatch_cache", "py_kernels")
    _require(torch._C, "_InferenceMode", "_exit_dual_level", "_len_torch_function_stack")
    _require(torch._C._functorch, "get_dynamic_layer_stack_depth", "pop_dynamic_layer_stack_and_undo_to_depth")
    _require(torch._dynamo.exc, "RestartAnalysis", "SkipFrame", "exceptions_allowed_to_be_fallback")
    _require(torch._dynamo.graph_bytecode_inputs, "reset_user_object_tracking")
    _require(torch._dynamo.guards, "install_guard")
    _require(torch._dynamo.variables.DualLevelContextManager, "_guards_singleton")
    _require(torch.amp.autocast_mode, "_enter_autocast", "_exit_autocast")
    _require(torch.nn.attention, "_backend_from_string", "_sdpa_kernel")
    _require(torch.autograd.forward_ad, "_current_level")
    _require(torch.autograd.grad_mode, "_enter_inference_mode")
    _require(torch.overrides, "_pop_mode_temporarily")
    _require(auto_functionalize, "get_base", "try_use_slice", "write_view_information_to_args")
    _require(FunctionalTensor, "from_functional")
    _require(guards, "TensorGuards")
    _require(convert_frame, "_compile")
    _require(InstructionTranslatorBase, "log_graph_break")
    _require(fx.node, "_side_effectful_functions")
    _require(fx.traceback, "current_meta", "get_current_meta")
    _require(proxy_tensor, "ProxyTorchDispatchMode", "maybe_handle_decomp", "track_tensor_tree")
    _require(torch._dynamo.compiled_autograd, "compiled_autograd_enabled")
    _require(_lazy_graph_module, "_LazyGraphModule", "_use_lazy_graph_module")
    _require(aot_config, "backward_pass_autocast", "cse", "force_non_lazy_backward_lowering", "patch")
    _require(aot_config, "graphsafe_rng_functionalization", "remat_using_tags_for_fwd_loss_bwd_graph")
    _require(descriptors, "SubclassGetAttrAOTInput", "SubclassGetAttrAOTOutput", "TangentAOTInput")
    _require(graph_compile, "tensorify_python_scalars")
    _require(partitioners, "choose_saved_values_set", "find_symbol_binding_fx_nodes", "get_default_op_list")
    _require(partitioners, "functionalize_rng_ops")
    _require(runtime_wrappers, "_AnalyzeCustomOpInputOutputMode")
    _require(DimDynamic, "DYNAMIC")
    _require(CheckpointPolicy, "MUST_SAVE")
    _require(TracingContext, "extract_stack", "try_get")
    _require(ShapeEnv, "bound_sympy", "create_symbol", "create_symintnode", "ignore_fresh_unbacked_symbols")
    _require(ShapeEnv, "create_unbacked_symbool", "create_unbacked_symfloat", "create_unbacked_symint")
    _require(ShapeEnv, "suppress_guards")
    _require_fields(ShapeEnv, "backed_var_to_val", "divisible", "var_to_range")
    _require_fields(FakeTensor, "constant", "fake_mode")
    _require_fields(PythonFunctionalizeAPI, "mode")
    _require_fields(TracingContext, "ddp_optimizer_ctx", "fw_metadata", "traced_code")
    _require_fields(partitioners.OpTypes, "fusible_ops", "recomputable_ops")
    _require(schemas.OutputType, "alias_of_input")
    _require_fields(schemas.OutputAliasInfo, "dynamic_dims", "output_type")
    _require_fields(
        schemas.ViewAndMutationMeta,
        *("bw_donated_idxs", "grad_enabled_mutation", "mutated_graph_handled_indices_seen_by_autograd", "num_forward"),
        *("num_mutated_inp_runtime_indices", "num_outputs_aliased", "output_info", "static_input_indices", "tokens"),
    )
    _require(aot_autograd, "should_use_local_autograd_cache")
    _require(aot_autograd_result, "deserialize_bundled_cache_entry")
    _require(aot_config, "autograd_cache_normalize_inputs", "bundled_autograd_cache", "save_config_portable")
    _require(aot_config, "bypass_autograd_cache_key", "force_autograd_cache")
    _require(autograd_cache, "AOTAutogradCacheArtifact", "BypassAOTAutogradCache", "autograd_cache_key")
    _require(autograd_cache, "check_node_safe", "should_use_local_autograd_cache")
    _require(autograd_cache.AOTAutogradCache, "_get_tmp_dir_for_key", "_lookup", "_write_to_local_cache")
    _require(autograd_cache.AOTAutogradCache, "generate_guards_expression", "make_entry", "save")
    _require(CacheArtifactManager, "_new_cache_artifacts", "_seen_artifacts", "record_artifact")
    _require(codecache, "sha256_hash")
    _require(torch._dynamo, "on_compile_start")
    _require(graph_compile, "serialize_graph_module")
    _require(simple_registry, "singleton")
    _require(torch.ops.aten.add.Tensor, "_name", "has_kernel_for_dispatch_key")
    _require(torch._C, "_get_sdp_priority_order", "_is_view_replay_enabled")
    _require(torch._inductor.config, "enable_auto_functionalized_v2", "unsafe_marked_cacheable_functions")
    _require(torch._inductor.config, "fx_graph_cache")
    _require_fields(simple_registry.GenericTorchDispatchRuleHolder, "_data")
    _require_fields(ShapeEnv, "deferred_runtime_asserts", "guards", "settings")
    if torch.backends.cuda.is_built():
        _require(torch._C, "_cuda_clearCublasWorkspaces", "_cuda_getCurrentRawStream")
        _require(torch.cuda, "_sleep")
    if torch.distributed.is_available():
        _require(torch.distributed.distributed_c10d, "_resolve_process_group")
        _require(torch.ops._c10d_functional, "wait_tensor")


_require_names()
