"""Traces the body of a nested region by itself: to an inference graph, or through the min cut to two graphs."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from functorch.compile import aot_module_simplified
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fxfuser.core.collectives import is_collective, is_wait
from fxfuser.core.storages import is_strided
from fxfuser.core.subgraphs import graphs_of
from fxfuser.core.torch_internals import (
    HigherOrderOperator,
    OpOverload,
    is_builtin,
    result_of_tangent,
    saving_instead,
    tree_leaves,
    typical_value,
)
from fxfuser.custom_ops.regions import CALL_OPAQUE_REGION, CALL_REGION
from fxfuser.frontend.draws import is_draw
from fxfuser.rewrites.bodies import add_argument, results_of, returning
from fxfuser.rewrites.editing import fake_call, insert, storage_of
from fxfuser.rewrites.seeds import share_seeds
from fxfuser.rewrites.views import is_view, retrace_views

aten = torch.ops.aten

Split = Callable[..., tuple[fx.GraphModule, fx.GraphModule]]
Finish = Callable[[fx.GraphModule], None]
_STORAGE_READERS = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten.sym_storage_offset)


class MustInline(Exception):
    """A region cannot stay a graph of its own. The message says why."""


@dataclass(frozen=True)
class RegionGraph:
    """An ATen graph in the form that `custom_ops/regions.py` takes, and the way back to the results that it had."""

    op: HigherOrderOperator
    module: fx.GraphModule
    places: tuple[int | None, ...]
    """Where each of those results is among the operands and then the graph's results."""

    def __call__(self, *operands: Any) -> list[Any]:
        values = [*operands, *(self.op(self.module, *operands) if results_of(self.module.graph) else ())]
        return [None if place is None else values[place] for place in self.places]


@dataclass(frozen=True)
class TracedRegion:
    forward: RegionGraph
    """Takes the operands and then the seeds. Gives the results and then the saved values."""
    result_count: int
    seeds: tuple[torch.device, ...]
    """The device of each seed of fused dropout. The caller draws them, so the graph is a pure function."""
    draws: bool
    """Whether it has other random ops."""
    backward: RegionGraph | None
    """Takes the saved sizes, the saved tensors and the tangents. Gives a gradient for each operand."""
    tangents: dict[int, torch.Tensor]
    """The fake tangent of each result that has one, by that result's position."""


class _Traced(Exception):
    """Stops AOTAutograd once it has made its graphs."""


def trace_region(
    body: fx.GraphModule, operands: Sequence[Any], decompositions: dict[Any, Any], split: Split, finish: Finish
) -> TracedRegion:
    """Traces `body`, a graph of Dynamo's, on the fake `operands`. Raises `MustInline`.

    `split` cuts the joint graph, and `finish` edits a graph that has no backward.
    """
    count = len(results_of(body.graph))
    graphs: list[fx.GraphModule] = []

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse_unfit(joint, len(operands), results_of(joint.graph)[: kwargs["num_fwd_outputs"]], count)
        with saving_instead(_bases):
            graphs.extend(split(joint, *args, **kwargs))
        raise _Traced

    def infer(module: fx.GraphModule, example_inputs: Sequence[Any]) -> NoReturn:
        _refuse_unfit(module, len(operands), results_of(module.graph), count)
        finish(module)
        graphs.append(module)
        raise _Traced

    with contextlib.suppress(_Traced):
        aot_module_simplified(body, operands, infer, partition_fn=partition, decompositions=decompositions)
    forward, backward = graphs[0], graphs[1] if graphs[1:] else None
    saved = [node.meta.get("val") for node in results_of(forward.graph)[count:]]
    if not all(isinstance(value, torch.SymInt) or _is_plain(value) for value in saved):
        raise MustInline("it saves something other than strided tensors and sizes")
    if set(free_unbacked_symbols(saved + _values(results_of(forward.graph)))) - set(free_unbacked_symbols(operands)):
        raise MustInline("it gives or saves a size that comes from data")
    if backward and not all(is_strided(value) for value in _values(results_of(backward.graph))):
        raise MustInline("it gives a sparse gradient")
    seeds = _take_seeds_as_arguments(forward.graph)
    arguments = backward.graph.find_nodes(op="placeholder") if backward else []
    tangents = {k: node.meta["val"] for node in arguments if (k := result_of_tangent(node)) is not None}
    draws = any(map(is_draw, forward.graph.nodes))
    return TracedRegion(_callable(forward), count, seeds, draws, _callable(backward) if backward else None, tangents)


def _values(nodes: Sequence[Any]) -> list[Any]:
    return tree_leaves([node.meta["val"] for node in nodes if isinstance(node, fx.Node)])


def _is_plain(value: Any) -> bool:
    return is_strided(value) and not (value.is_neg() or value.is_conj() or value.is_quantized)


def _refuse_unfit(module: fx.GraphModule, operand_count: int, results: list[Any], result_count: int) -> None:
    """Raises `MustInline` unless the region is a function of its operands' values, with results of their own."""
    arguments = [node for node in module.graph.find_nodes(op="placeholder") if result_of_tangent(node) is None]
    if len(arguments) != operand_count or len(results) != result_count:
        raise MustInline("it updates an operand, has an effect, or returns several views of one tensor")
    if not all(isinstance(node, fx.Node) and _is_plain(node.meta.get("val")) for node in results):
        raise MustInline("it returns something other than strided tensors")
    if any(
        typical_value(x.numel()) * x.itemsize < typical_value(x.untyped_storage().nbytes()) for x in _values(results)
    ):
        raise MustInline("it returns a part of a tensor, whose rest its caller could read with `as_strided`")
    given = set(map(storage_of, arguments)) - {None}
    if len(set(map(storage_of, results)) - given) < len(results):
        raise MustInline("a result shares its memory with an operand or another result")
    for node in (node for part in graphs_of(module) for node in part.graph.nodes):
        if is_collective(node) or is_wait(node.target):
            raise MustInline("it works with other ranks")
        if getattr(node.target, "overloadpacket", None) in _STORAGE_READERS and storage_of(node.args[0]) in given:
            raise MustInline("it depends on where an operand lies in its storage")


def _bases(saved: Collection[fx.Node]) -> list[fx.Node]:
    """Replaces each saved view by its base and the sizes that it is taken with. The backward takes the view again."""
    bases: list[fx.Node] = []
    for node in saved:
        while is_view(node):
            node, *sizes = node.all_input_nodes
            bases += sizes
        bases.append(node)
    return list(dict.fromkeys(bases))


def _take_seeds_as_arguments(graph: fx.Graph) -> tuple[torch.device, ...]:
    share_seeds(graph)
    draws = graph.find_nodes(op="call_function", target=torch.ops.fxfuser.draw_seed.default)
    for draw in draws:
        draw.replace_all_uses_with(add_argument(graph, "seed", draw.meta["val"]))
        graph.erase_node(draw)
    return tuple(draw.meta["val"].device for draw in draws)


def _callable(module: fx.GraphModule) -> RegionGraph:
    """Leaves out each result that is an operand or an earlier result, and copies one that is lazy or shares memory."""
    places: list[int | None] = []

    def distinct(graph: fx.Graph, results: list[Any]) -> list[fx.Node]:
        retrace_views(graph)
        arguments = graph.find_nodes(op="placeholder")
        known, storages = {node: k for k, node in enumerate(arguments)}, set(map(storage_of, arguments))
        kept: list[fx.Node] = []
        for node in dict.fromkeys(node for node in results if node is not None and node not in known):
            known[node] = len(arguments) + len(kept)
            if storage_of(node) is not None and (storage_of(node) in storages or not _is_plain(node.meta["val"])):
                copy = fake_call(aten.clone.default, (node,), {})
                node = insert(graph.output_node(), aten.clone.default, (node,), copy)
            storages.add(storage_of(node))
            kept.append(node)
        places.extend(map(known.get, results))
        return kept

    module = returning(module, distinct)
    ops = (node for node in module.graph.nodes if isinstance(node.target, (OpOverload, HigherOrderOperator)))
    is_pure = all(is_builtin(node.target) and not is_draw(node) for node in ops)
    return RegionGraph(CALL_REGION if is_pure else CALL_OPAQUE_REGION, module, tuple(places))
