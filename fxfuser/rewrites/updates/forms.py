"""The ops that give a new version of a tensor, each with its form in place.

They are scatters, slice writes such as `select_scatter`, and torch's wrappers around custom ops and Triton kernels. The
tensor that one of them would copy and change is its *base*.
"""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from fxfuser.core.collectives import WRITTEN_NAMES, is_collective
from fxfuser.core.torch_internals import (
    HigherOrderOperator,
    OpOverload,
    argument_names,
    mutated_arguments,
    result_count,
)
from fxfuser.custom_ops.relative_view import RELATIVE_VIEW
from fxfuser.lowering.ops.movement import SCATTERED_VIEWS
from fxfuser.lowering.ops.scatters import IN_PLACE
from fxfuser.rewrites.editing import fake_call, insert, insert_traced

aten = torch.ops.aten

Path = tuple[int | str, ...]
"""The keys that pick one tensor out of a call's results."""

SLICE_WRITES = {**SCATTERED_VIEWS, aten.as_strided_scatter.default: aten.as_strided.default}
_BY_ARGUMENT, _BY_BASE, _TRITON = "auto_functionalized", "auto_functionalized_v2", "triton_kernel_wrapper_functional"


def _wrapper(node: fx.Node) -> str | None:
    return node.target.name() if isinstance(node.target, HigherOrderOperator) else None


def is_wrapped_call(node: fx.Node) -> bool:
    """Whether `node` runs a custom op or a Triton kernel on copies of the tensors that it updates."""
    if _wrapper(node) in (_BY_ARGUMENT, _BY_BASE):
        return isinstance(node.args[0], OpOverload) and not is_collective(node) and bool(bases_of(node))
    return _wrapper(node) == _TRITON


def bases_of(node: Any) -> dict[Path, fx.Node]:
    """The bases of a scatter or a wrapped call, each by the place of its new version among the results."""
    given, wrapper = node.kwargs, _wrapper(node)
    if wrapper is None:
        return {(): node.args[0]}
    if wrapper == _TRITON:
        return {(name,): given["kwargs"][name] for name in given["tensors_to_clone"]}
    updated = given["_all_bases"] if wrapper == _BY_BASE else [given[name] for name in mutated_arguments(node.args[0])]
    bases: dict[Path, fx.Node] = {}
    for k, base in enumerate(updated, start=_own_results(node)):
        bases |= {(k, j): member for j, member in enumerate(base)} if isinstance(base, list) else {(k,): base}
    return {path: base for path, base in bases.items() if base is not None}


def _own_results(call: Any) -> int:
    """How many of a wrapper's results are the custom op's. An op that returns nothing has one, None."""
    return max(1, result_count(call.args[0]))


def traced_result(node: fx.Node, path: Path) -> torch.Tensor:
    value = node.meta["val"]
    for key in path:
        value = value[key]
    return value


def picks(node: fx.Node, path: Path) -> list[fx.Node]:
    """The nodes that stand for the result at `path`."""
    found = [node]
    for key in path:
        found = [user for n in found for user in n.users if user.target is operator.getitem and user.args[1] == key]
    return found


def slice_of(write: Any, base: fx.Node, before: fx.Node) -> fx.Node:
    """Inserts the view of `base` that the slice write `write` would replace."""
    return insert_traced(before, SLICE_WRITES[write.target], base, *write.args[2:], **write.kwargs)


def traced_slice(write: Any) -> torch.Tensor:
    """The fake value of the part of its base that the slice write `write` replaces."""
    return fake_call(SLICE_WRITES[write.target], (write.args[0], *write.args[2:]), write.kwargs)


def insert_in_place(node: Any, destinations: Mapping[Path, fx.Node]) -> fx.Node:
    """Inserts the call that does the work of `node` on `destinations`, which hold the values of its bases.

    It takes over the readers of a custom op's own results.
    """
    given, wrapper = dict(node.kwargs), _wrapper(node)
    if wrapper is None:
        (destination,) = destinations.values()
        return insert(node, IN_PLACE[node.target], (destination, *node.args[1:]), destination.meta["val"], given)
    if wrapper == _TRITON:
        names = given.pop("tensors_to_clone")
        given["kwargs"] = {**given["kwargs"], **{name: destinations[name,] for name in names}}
        launch = insert(node, torch.ops.higher_order.triton_kernel_wrapper_mutation, (), None, given)
        launch.meta[WRITTEN_NAMES] = tuple(names)
        return launch
    op, count = node.args[0], _own_results(node)
    for k, name in enumerate(mutated_arguments(op), start=count):
        if wrapper == _BY_BASE:
            given[name] = _argument_from_bases(node, name, destinations)
        elif isinstance(given[name], list):
            given[name] = [destinations.get((k, j)) for j in range(len(given[name]))]
        else:
            given[name] = destinations.get((k,))
    results = node.meta["val"][:count]
    arguments = {name: given[name] for name in argument_names(op) if name in given}
    call = insert(node, op, (), results[0] if count == 1 else tuple(results), arguments)
    for k in range(count):
        for pick in picks(node, (k,)):
            pick.replace_all_uses_with(call if count == 1 else insert(node, operator.getitem, (call, k), results[k]))
    return call


def _argument_from_bases(call: fx.Node, name: str, destinations: Mapping[Path, fx.Node]) -> Any:
    """An updated argument of a custom op. The wrapper describes each as a view of one of its bases."""
    if f"_{name}_length" not in call.kwargs:
        return _view_of_base(call, f"_{name}", destinations)
    length: Any = call.kwargs[f"_{name}_length"]
    return None if length is None else [_view_of_base(call, f"_{name}_{k}", destinations) for k in range(length)]


def _view_of_base(call: Any, prefix: str, destinations: Mapping[Path, fx.Node]) -> fx.Node | None:
    def fields(*names: str) -> list[Any]:
        return [call.kwargs[f"{prefix}_{name}"] for name in names]

    (index,) = fields("base_index")
    if index is None:
        return None
    path = (_own_results(call) + index,)
    base = destinations[path]
    if f"{prefix}_slice_dim" in call.kwargs:
        return insert_traced(call, aten.slice.Tensor, base, *fields("slice_dim", "slice_start", "slice_end"))
    if f"{prefix}_storage_offset" not in call.kwargs:
        return base
    sizes, strides, offset = fields("size", "stride", "storage_offset")
    start = traced_result(call, path).storage_offset()
    distance = (offset.meta["val"] if isinstance(offset, fx.Node) else offset) - start
    if isinstance(distance, torch.SymInt):
        # The partitioner computes a view's integers from their symbols, so these two calls seldom run.
        first = insert(call, aten.sym_storage_offset.default, (base,), start)
        distance = insert(call, operator.sub, (offset, first), distance)
    return insert_traced(call, RELATIVE_VIEW, base, list(sizes), list(strides), distance)
