"""The key of the program cache: all that decides what a graph from Dynamo compiles to.

Torch's own key leaves out the backend and several flags, and takes over a second to digest torch, Triton and
Inductor's settings. So this asks torch only which graphs it would cache.
"""

import dataclasses
import enum
import functools
import operator
import os
import re
from collections.abc import Collection, Sequence
from types import MethodDescriptorType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import fx
from torch.utils import deterministic

from fxfuser.core.options import Options
from fxfuser.core.subgraphs import CONTROL_FLOW, graphs_of, higher_order_name
from fxfuser.core.torch_internals import (
    OpOverload,
    checkpoint_contexts_of,
    has_storage,
    is_builtin,
    is_ddp_subgraph,
    is_opaque_to_tracing,
    is_plain_fake,
    is_selective_checkpoint,
    known_of_symbols,
    local_part,
    overloads_of,
    ranks_of,
    schema_text,
    storage_identity,
    tracing_settings,
    tree_leaves,
    typical_value,
    would_torch_cache,
)
from fxfuser.frontend.arguments import held_tensors, may_call_set
from fxfuser.runtime import saving
from fxfuser.runtime.devices import memory_of, target_of
from fxfuser.runtime.names import name_of

_NUMBERS = (bool, int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)
_LITERALS = (
    *_NUMBERS,
    str,
    type(None),
    type(...),
    enum.Enum,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)
# What Dynamo leaves in a node's `meta` for AOTAutograd and for our passes, besides its value and its source lines.
_MARKS = ("custom", "recompute", "ac_graph_id", "is_wrapped", "user_cache_hash", "tensor_dict", "partitioner_tag")
# Torch's cache passes these by, as it does not look into their subgraphs. This key does.
_TRACED_BY_DYNAMO = (*CONTROL_FLOW, "autograd_function_apply")
_FOLDER_OF_A_FRAME = re.compile(r'(?<=File ")[^"\n]*' + re.escape(os.sep))
_FLAGS = (
    *("cuda.matmul.fp32_precision", "cuda.matmul.allow_fp16_accumulation"),
    *("cuda.matmul.allow_fp16_reduced_precision_reduction", "cuda.matmul.allow_bf16_reduced_precision_reduction"),
    *("cuda.flash_sdp_enabled", "cuda.mem_efficient_sdp_enabled", "cuda.cudnn_sdp_enabled", "cuda.math_sdp_enabled"),
    *("cuda.fp16_bf16_reduction_math_sdp_allowed", "cudnn.enabled", "cudnn.deterministic", "cudnn.benchmark"),
    *("cudnn.conv.fp32_precision", "mkldnn.enabled", "opt_einsum.enabled", "opt_einsum.strategy"),
)
_STATES = (
    *(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.is_anomaly_enabled, torch.get_default_dtype),
    *(torch.are_deterministic_algorithms_enabled, torch.is_deterministic_algorithms_warn_only_enabled),
    torch.is_autocast_cache_enabled,
)


class Uncacheable(Exception):
    """The key could not tell this graph from one that compiles to something else. The message says why."""


class Key(NamedTuple):
    """A digest of a graph and its arguments, and by name all else that compiling it reads."""

    graph: str
    machine: dict[str, str]
    """The releases and the GPUs."""
    settings: dict[str, str]


def key_of(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Key:
    """The key of Dynamo's graph before any pass, which must be compiling now. Raises `Uncacheable`."""
    if is_ddp_subgraph():
        raise Uncacheable("it is one of DDP's subgraphs")
    parts = {name: part for name, part in module.named_modules() if isinstance(part, fx.GraphModule)}
    lines, sources = _arguments(module, inputs), []
    for name, part in parts.items():
        lines += [f"graph {name}", *_calls(part)]
        sources += [node.meta.get("stack_trace") or "" for node in part.graph.nodes]
    if dist.is_available() and dist.is_initialized():
        lines.append(f"rank {dist.get_rank()} of {dist.get_world_size()}")
    gpus = gpus_of(module)
    machine = saving.made_for(gpus) | {f"the model of {gpu}": _model_of(gpu) for gpu in gpus}
    settings = _settings(options, bool(gpus))
    settings["what is known of its symbolic sizes"] = _digest(known_of_symbols())
    # Errors quote these. Their folders are left out, so that a model may be built in one place and run in another.
    settings["the digest of its source lines"] = _digest([_FOLDER_OF_A_FRAME.sub("", text) for text in sources])
    return Key(_digest(lines), machine, settings)


def gpus_of(module: fx.GraphModule) -> list[torch.device]:
    """The GPUs that Dynamo's graph and its subgraphs use."""
    values = tree_leaves([node.meta.get("example_value") for part in graphs_of(module) for node in part.graph.nodes])
    return sorted({value.device for value in values if getattr(value, "is_cuda", False)}, key=str)


def _digest(lines: Sequence[str]) -> str:
    return saving.digest("\n".join(lines).encode())


def _model_of(gpu: torch.device) -> str:
    """Plans depend on a GPU's speed, and losses are chunked by its memory."""
    target = target_of(gpu)
    speed = f"{target.bandwidth / 1e9:.0f} GB/s, {target.clock / 1e6:.0f} MHz and {target.cache_bytes >> 20} MiB of L2"
    return f"one with {round(memory_of(gpu) / 2**30)} GiB at {speed}"


def _settings(options: Options, uses_gpu: bool) -> dict[str, str]:
    found: dict[str, Any] = {f"the option {name}": value for name, value in dataclasses.asdict(options).items()}
    found["the option disable"] = sorted(options.disable)
    found |= {f"torch.{state.__name__}()": state() for state in _STATES}
    for name in _FLAGS:
        flag = operator.attrgetter(name)(torch.backends)
        found[f"torch.backends.{name}"] = flag() if callable(flag) else flag
    for kind in ("cpu", "cuda"):
        found[f"autocast for {kind}"] = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    found["torch.utils.deterministic.fill_uninitialized_memory"] = deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    found["cuDNN"] = uses_gpu and torch.backends.cudnn.version()
    found["whether the function names set_"] = may_call_set()
    found |= tracing_settings()
    if name := next((name for name, value in found.items() if callable(value)), ""):
        raise Uncacheable(f"{name} is a function")
    return {name: repr(sorted(value) if isinstance(value, set) else value) for name, value in found.items()}


def _arguments(module: fx.GraphModule, inputs: Sequence[Any]) -> list[str]:
    """What AOTAutograd reads from the real arguments. Their sizes and strides come with the placeholders."""
    lines, first_on, held = [], dict[int, int](), held_tensors(module)
    for node, x in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        example: Any = node.meta.get("example_value")
        is_same = isinstance(example, torch.Tensor) and _traced_layout(example) == _traced_layout(x)
        if isinstance(x, torch.Tensor) and not is_same:
            raise Uncacheable(f"it changes the layout of its argument {node.name}")
    for position, x in enumerate([*(tensor for _, tensor in held), *inputs]):
        if not isinstance(x, torch.Tensor):
            lines.append(_literal(x))
            continue
        plain = x if (local := local_part(x)) is None else local
        sharing = first_on.setdefault(storage_identity(plain), position) if has_storage(plain) else None
        lines.append(repr((type(x).__name__, x.requires_grad, x.is_leaf, x.is_inference(), sharing)))
    return lines + [f"{name} {tensor.dtype} {tensor.device} {_traced_layout(tensor)}" for name, tensor in held]


def _traced_layout(tensor: torch.Tensor) -> list[int]:
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    return [*map(typical_value, (*tensor.shape, *tensor.stride()))] if is_strided else []


def _calls(module: fx.GraphModule) -> list[str]:
    """A line for each node. Nodes go by their positions, so equal layers with other names share a key."""
    lines, places = [], {node: f"%{k}" for k, node in enumerate(module.graph.nodes)}
    held = dict(held_tensors(module))
    if is_selective_checkpoint(module):
        if (policy := getattr(checkpoint_contexts_of(module), "cache_hash", None)) is None:
            raise Uncacheable("the `context_fn` of its checkpoint has no `cache_hash`")
        lines.append(repr(policy))
    for node in module.graph.nodes:
        arguments = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda arg: places[arg] if isinstance(arg, fx.Node) else _literal(arg)
        )
        values = [*map(_value, tree_leaves(node.meta.get("example_value")))]
        marks = [(name, node.meta[name]) for name in _MARKS if node.meta.get(name)]
        lines.append(f"{node.op} {_target(node, module, held)} {arguments} {values} {marks}")
    return lines


def _target(node: fx.Node, module: fx.GraphModule, held: Collection[str]) -> str:
    if node.op == "placeholder":
        return ""
    is_torchs = higher_order_name(node.target) in _TRACED_BY_DYNAMO or isinstance(node.target, MethodDescriptorType)
    if not (is_torchs or would_torch_cache(node)):
        raise Uncacheable(f"it calls {getattr(node.target, '__name__', node.target)}, which torch does not cache")
    if node.op in ("get_attr", "call_module"):
        if node.target not in held and not isinstance(operator.attrgetter(str(node.target))(module), fx.GraphModule):
            raise Uncacheable(f"it holds {node.target} as a constant")
    elif node.op == "call_function":
        results = tree_leaves(node.meta.get("example_value"))
        return _function(node.target, any(getattr(result, "requires_grad", False) for result in results))
    return str(node.target)


def _function(target: Any, has_gradient: bool) -> str:
    """A user's op may change under its name, so it is taken only if none of its code is traced into the program."""
    ops = overloads_of(target)
    for op in (op for op in ops if not (is_builtin(op) or op.namespace.startswith(("_c10d", "c10d", "_dtensor")))):
        if has_gradient or not is_opaque_to_tracing(op):
            raise Uncacheable(f"the Python code of {op}, or of its backward, would be traced into the program")
    return repr([_signature(op) for op in ops]) + str(target) if ops else _name(target)


def _signature(op: OpOverload) -> str:
    return "" if op.namespace == "aten" else f"{op!r} {op.tags} {schema_text(op)}"


@functools.cache
def _name(function: Any) -> str:
    try:
        return name_of(function)
    except TypeError as error:
        raise Uncacheable(str(error)) from error


def _literal(value: Any) -> str:
    if isinstance(value, _LITERALS):
        return repr(value)
    if type(value).__module__.startswith("torch.distributed."):
        if isinstance(value, dist.DeviceMesh):
            groups = [group.group_name for group in value.get_all_groups()]
            return repr((value.device_type, ranks_of(value), value.mesh_dim_names, groups))
        if hasattr(value, "is_shard"):
            return repr(value)
    if callable(value) and not isinstance(value, torch.nn.Module):
        return _function(value, has_gradient=True)
    raise Uncacheable(f"it takes a {type(value).__name__}")


def _value(value: Any) -> str:
    """The traced value of a node. For a user's op, that is all that its fake implementation has to say."""
    if not isinstance(value, torch.Tensor):
        return str(value) if isinstance(value, _NUMBERS) else _literal(value) if _is_mesh(value) else ""
    if (local := local_part(value)) is not None:
        return f"{value.shape} {value.stride()} {value.placements} {_literal(value.device_mesh)} {_value(local)}"  # type: ignore[attr-defined]
    if not is_plain_fake(value):
        raise Uncacheable(f"the Python code of {type(value).__name__} would be traced into the program")
    layout = (value.stride(), value.storage_offset()) if value.layout is torch.strided else value.layout
    return (
        f"{value.dtype} {value.device} {value.shape} {layout} {value.requires_grad} {value.is_conj()} {value.is_neg()}"
    )


def _is_mesh(value: Any) -> bool:
    return dist.is_available() and isinstance(value, dist.DeviceMesh)
