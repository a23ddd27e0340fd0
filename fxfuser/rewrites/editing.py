"""Helpers for editing an ATen graph and comparing its fake values."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils.checkpoint import CheckpointPolicy

from fxfuser.core.torch_internals import fake_mode_of, storage_identity


def insert(
    before: fx.Node, target: Any, args: tuple[Any, ...], value: Any, kwargs: Mapping[str, Any] | None = None
) -> fx.Node:
    """Inserts a call in front of `before`, with that node's source lines and the fake value `value`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, dict(kwargs or {}))
    node.meta.update(val=value, stack_trace=before.meta.get("stack_trace"))
    return node


def insert_call(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Inserts a call that belongs where `before` does: forward or backward, and in its checkpointed region."""
    node = insert_traced(before, target, *args, **kwargs)
    node.meta = {key: item for key, item in before.meta.items() if key not in ("tensor_meta", "note")} | node.meta
    if "recompute" in node.meta and target is not before.target:
        node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
    return node


def insert_sizes(before: fx.Node, tensor: fx.Node, shape: torch.Size) -> list[Any]:
    """`shape` as arguments of a call. Its symbolic sizes are read from `tensor`."""
    size = torch.ops.aten.sym_size.int
    return [n if isinstance(n, int) else insert_call(before, size, tensor, dim) for dim, n in enumerate(shape)]


def fake_call(target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Calls `target` on the fake values of its arguments, of which at least one is a tensor."""
    values: list[Any] = []

    def value(node: fx.Node) -> Any:
        values.append(node.meta["val"])
        return values[-1]

    fake_args, fake_kwargs = fx.node.map_arg((args, dict(kwargs)), value)
    tensor = next(
        t for v in values for t in (v if isinstance(v, (list, tuple)) else [v]) if isinstance(t, torch.Tensor)
    )
    with fake_mode_of(tensor):
        return target(*fake_args, **fake_kwargs)


def insert_traced(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Like `insert`, with the fake value that the call gives."""
    return insert(before, target, args, fake_call(target, args, kwargs), kwargs)


def storage_of(node: Any) -> int | None:
    """The identity of the storage of a node's value (of the first, for a list). None unless that is strided."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    value = value[0] if isinstance(value, (list, tuple)) and value else value
    return storage_identity(value) if isinstance(value, torch.Tensor) and value.layout is torch.strided else None


def same_storage(a: Any, b: Any) -> bool:
    """Whether the values of two nodes are aliases."""
    return storage_of(a) is not None and storage_of(a) == storage_of(b)


def same_shape(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the shapes are equal for all values of their symbols. This adds no guard."""
    return a.dim() == b.dim() and statically_known_true(sym_eq(a.shape, b.shape))


def same_shape_and_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether shapes and strides are equal for all values of their symbols. This adds no guard."""
    return a.dim() == b.dim() and statically_known_true(sym_eq((*a.shape, *a.stride()), (*b.shape, *b.stride())))


def erase_update(update: Any) -> None:
    """Removes a `copy_`, and gives its readers its destination."""
    update.replace_all_uses_with(update.args[0])
    update.graph.erase_node(update)
