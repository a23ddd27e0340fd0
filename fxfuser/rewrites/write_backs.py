"""Lets a tile reduction read an updated argument in the argument's own memory, which may be symmetric.

Functionalization gives each version of an updated argument a buffer of its own, and copies only the last one back.
Here the versions that tile reductions read, and those that only add a tile, are written back as they are made.
"""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fxfuser.core.torch_internals import has_storage, storage_identity
from fxfuser.lowering.ops.movement import SCATTERED_VIEWS
from fxfuser.rewrites.editing import erase_update, insert, insert_traced, same_shape_and_strides, same_storage
from fxfuser.rewrites.views import is_plain_view, is_view, view_chain

aten = torch.ops.aten
log = logging.getLogger(__name__)

# How many arguments of `fxfuser::tile_reduce` precede `marks` and `versions`.
_SHARED_ARGUMENTS = 5


def _tile_reductions(graph: fx.Graph) -> list[Any]:
    """The calls of `fxfuser::tile_reduce`. The op is missing where torch was built without `torch.distributed`."""
    packet = getattr(torch.ops.fxfuser, "tile_reduce", None)
    return list(graph.find_nodes(op="call_function", target=packet.default)) if packet else []


def mark_arguments_of_tiles(module: fx.GraphModule) -> None:
    """In Dynamo's graph, passes to each tile reduction the arguments that hold its tiles.

    `marks` names each argument as the graph got it, and `versions` has its value at the call. After tracing, nothing
    else tells `torch.mm(a, b, out=x)` from a product that has no place in `x`.
    """

    def storage(node: fx.Node) -> int | None:
        value = node.meta.get("example_value")
        is_plain = isinstance(value, torch.Tensor) and value.layout is torch.strided and has_storage(value)
        return storage_identity(value) if is_plain else None  # type: ignore[arg-type]

    graph = module.graph
    for call in _tile_reductions(graph):
        storages = set(map(storage, call.args[0])) - {None}
        placeholders = graph.find_nodes(op="placeholder")
        holders = [node for node in placeholders if storage(node) in storages]
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            holders = [graph.call_method("detach", (node,)) for node in holders]
            marks = [graph.call_function(torch.ops.fxfuser.mark_argument.default, (node,)) for node in holders]
        call.args = (*call.args[:_SHARED_ARGUMENTS], marks, holders)
        module.recompile()


def write_back_before_tile_reductions(graph: fx.Graph) -> None:
    """Writes an updated argument back before a tile reduction reads it, and removes the marks from the calls."""
    calls = _tile_reductions(graph)
    if not calls:
        return
    read: dict[fx.Node, list[fx.Node]] = {}
    for call in calls:
        marks, versions = call.args[_SHARED_ARGUMENTS:]
        call.args = (*call.args[:_SHARED_ARGUMENTS], [], [])
        for mark, version in zip(marks, versions, strict=True):
            *_, argument = view_chain(mark.args[0])
            if whole := _whole(version, argument):
                read.setdefault(argument, []).append(whole)
    for last in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if last.args[0].op == "placeholder":
            _write_back_early(last, read.get(last.args[0], []), calls)


def _is_laid_out_as(node: fx.Node, argument: fx.Node) -> bool:
    a, b = node.meta["val"], argument.meta["val"]
    is_alike = isinstance(a, torch.Tensor) and a.dtype == b.dtype and same_shape_and_strides(a, b)
    return is_alike and statically_known_true(a.storage_offset() == b.storage_offset())


def _whole(view: fx.Node, argument: fx.Node) -> fx.Node | None:
    """The version of `argument` that `view` is taken from. If `argument` has gaps, its versions are dense."""
    wanted = argument.meta["val"]
    tensors = [node for node in view_chain(view) if isinstance(node.meta["val"], torch.Tensor)]
    alike = [node for node in tensors if _is_laid_out_as(node, argument)]
    shaped = (node for node in tensors if _has_shape_and_dtype(node.meta["val"], wanted))
    aliases = (node for node in shaped if node.target not in (aten.detach.default, aten.alias.default))
    return alike[-1] if alike else next(aliases, None)


def _has_shape_and_dtype(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and a.dim() == b.dim() and statically_known_true(sym_eq(a.shape, b.shape))


def _history(version: fx.Node | None, argument: fx.Node) -> Iterator[fx.Node]:
    """`version`, and those before it from which it differs by a slice."""
    while version is not None and not same_storage(version, argument):
        yield version
        *_, maker = view_chain(version)
        version = _whole(maker.args[0], argument) if maker.target in SCATTERED_VIEWS else None  # type: ignore[arg-type]


def _write_back_early(last: Any, read: list[fx.Node], calls: list[fx.Node]) -> None:
    """Writes back the versions in `read` where they are made, and has later nodes read the argument itself.

    `last` is the argument's write-back at the end of the graph, and `calls` are the tile reductions.
    """
    argument, final = last.args[:2]
    versions = {version for newest in (*read, final) for version in _history(newest, argument)}
    if final not in read:
        versions.discard(final)
    for version in [node for node in last.graph.nodes if node in versions]:
        later = list(_between(version, last))
        if any(_reads(node, argument) for node in later):
            log.info("%s is not written back to %s early: the old values are read later", version, argument)
            continue
        log.info("%s is written back to %s at once, for a tile reduction", version, argument)
        insert(version.next, aten.copy_.default, (argument, version), argument.meta["val"])
        is_alike = _is_laid_out_as(version, argument)
        for user in (node for node in later if not is_view(node) and (is_alike or node in calls)):
            for operand in user.all_input_nodes:
                chain = list(view_chain(operand))
                views = chain[: chain.index(version)] if version in chain else None
                if views is not None and (is_alike or all(map(is_plain_view, views))):
                    user.replace_input_with(operand, _views_of(argument, views, user))
        if version is final:
            erase_update(last)


def _between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    node = first.next
    while node is not last:
        yield node
        node = node.next


def _reads(node: fx.Node, argument: fx.Node) -> bool:
    """Whether `node` needs the elements of `argument`, and not just its sizes."""
    holds_tensors = not isinstance(node.meta.get("val"), (int, torch.SymInt))
    return holds_tensors and not is_view(node) and any(_lies_in(n, argument) for n in node.all_input_nodes)


def _lies_in(node: fx.Node, argument: fx.Node) -> bool:
    """Whether `node` views `argument`.

    Another argument on its storage does not count: AOTAutograd would have merged the two if they shared an element.
    """
    *_, base = view_chain(node)
    return base is argument or (base.op != "placeholder" and same_storage(base, argument))


def _views_of(base: fx.Node, views: list[fx.Node], before: fx.Node) -> fx.Node:
    """Takes the chain of `views` again, of `base`."""
    for view in reversed(views):
        base = insert_traced(before, view.target, base, *view.args[1:], **view.kwargs)
    return base
