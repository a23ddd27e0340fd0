"""Tidies what functionalization makes of updates in place."""

import operator
from typing import Any

import torch
from torch import fx

from fxfuser.lowering.ops.movement import SCATTERED_VIEWS
from fxfuser.rewrites.editing import fake_call, insert, same_storage

aten = torch.ops.aten


def inline_fill_values(graph: fx.Graph, module: fx.GraphModule) -> None:
    """`x[0] = 5` is traced with the 5 in a CPU tensor, which a GPU kernel could not read."""
    for fill in graph.find_nodes(op="call_function", target=aten.fill.Tensor):
        filled, value = fill.args
        if value.target is aten.lift_fresh_copy.default and value.args[0].op == "get_attr" and len(value.users) == 1:
            constant = operator.attrgetter(value.args[0].target)(module)
            if type(constant) is torch.Tensor and constant.is_cpu and constant.dtype is fill.meta["val"].dtype:
                fill.target, fill.args = aten.fill.Scalar, (filled, constant.tolist())


def narrow_updates(graph: fx.Graph) -> None:
    """Writes back only the part of an input that changed.

    `x[2:] += 1` is traced as `copy_(x, slice_scatter(x, new, ...))`, which would read and write all
    of `x`. It becomes `copy_(x[2:], new)`.
    """
    for update in graph.find_nodes(op="call_function", target=aten.copy_.default):
        whole = update.args[0]
        while scatter := _scatter_written_back(*update.args[:2]):
            old, new, *where = scatter.args
            view = SCATTERED_VIEWS[scatter.target]
            update.meta["val"] = fake_call(view, (old, *where), scatter.kwargs)
            part = insert(update, view, (old, *where), update.meta["val"], scatter.kwargs)
            update.replace_all_uses_with(whole)
            update.args = (part, new)


def _scatter_written_back(destination: Any, source: Any) -> Any:
    """The scatter that `source` shows, if all else in it is already at its place in `destination`."""
    scatter = source
    while scatter.op == "call_function" and scatter.args and same_storage(scatter, scatter.args[0]):
        scatter = scatter.args[0]
    if scatter.target not in SCATTERED_VIEWS or len(scatter.all_input_nodes) != 2:
        return None
    if not same_storage(scatter.args[0], destination):
        return None
    facts = [_geometry(node) for node in (scatter.args[0], scatter, destination, source)]
    if not all(
        isinstance(number, int) for shape, offset, count in facts for number in (*sum(shape, ()), offset, count)
    ):
        return None
    (old, old_at, count), (new, new_at, _), (target, target_at, written), (shown, shown_at, _) = facts
    is_in_place = old == new and target == shown and target_at - old_at == shown_at - new_at and count == written
    dtypes = {node.meta["val"].dtype for node in (scatter, destination, source)}
    return scatter if is_in_place and len(dtypes) == 1 else None


def _geometry(node: fx.Node) -> tuple[list[tuple[int, int]], int, int]:
    value = node.meta["val"]
    return list(zip(value.shape, value.stride(), strict=True)), value.storage_offset(), value.numel()
