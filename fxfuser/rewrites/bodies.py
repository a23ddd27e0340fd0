"""Fits a copy of a subgraph to the function in `runtime/control_flow.py` that calls it."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxfuser.core.torch_internals import (
    allow_size_one,
    enable_python_dispatcher,
    expression_of,
    fake_mode_of,
    new_fake_mode,
    new_size,
    separate_trace,
    typical_value,
)
from fxfuser.rewrites.editing import fake_call, insert

aten = torch.ops.aten


def results_of(graph: fx.Graph) -> list[Any]:
    """What `graph` returns, as a list. The test of a `while_loop` returns a bare value."""
    results = graph.output_node().args[0]
    return list(results) if isinstance(results, (list, tuple)) else [results]


def returning(body: fx.GraphModule, pick: Callable[[fx.Graph, list[Any]], Sequence[Any]]) -> fx.GraphModule:
    """A copy of `body` that returns `pick(graph, results)`. That may add nodes to the graph."""
    graph = fx.Graph()
    output = graph.output(graph.graph_copy(body.graph, {}))
    with graph.inserting_before(output):
        output.args = (tuple(pick(graph, results_of(graph))),)
    return fx.GraphModule(body, graph)


def with_results(body: fx.GraphModule, used: Collection[int] | None = None) -> fx.GraphModule:
    """`body`, with None in place of each result that is not at a `used` position."""
    return returning(body, lambda _, results: [r if used is None or k in used else None for k, r in enumerate(results)])


def sizes_among_results(body: fx.GraphModule) -> set[int]:
    """The positions at which `body` gives a symbolic size."""
    values = (result.meta.get("val") if isinstance(result, fx.Node) else None for result in results_of(body.graph))
    return {k for k, value in enumerate(values) if isinstance(value, torch.SymInt)}


def add_argument(graph: fx.Graph, name: str, value: Any) -> fx.Node:
    """Adds a last placeholder to `graph`, with the fake value `value`."""
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        argument = graph.placeholder(name)
    argument.target, argument.meta["val"] = argument.name, value  # FX makes only the name unique.
    return argument


def storing_slices(body: fx.GraphModule, carried: int, used: Collection[int]) -> fx.GraphModule:
    """The body of a scan, with one more argument for each `used` result after the `carried` ones.

    It stores that result there, so the kernel that computes a slice writes it straight into the stack.
    """

    def store(graph: fx.Graph, results: list[Any]) -> list[Any]:
        _split_view_copies(graph)
        for result in (results[k] for k in sorted(used) if k >= carried):
            value = result.meta["val"]
            with fake_mode_of(value):
                place = add_argument(graph, "slice_out", value.new_empty(value.shape))
            insert(graph.output_node(), aten.copy_.default, (place, result), place.meta["val"])
        return results[:carried]

    return returning(body, store)


def _split_view_copies(graph: fx.Graph) -> None:
    """Turns `select_copy` and its kind into a view and a copy. To differentiate a scan, torch puts them for views."""
    for node in [n for n in graph.nodes if torch.Tag.view_copy in getattr(n.target, "tags", ())]:
        if isinstance(node.meta["val"], torch.Tensor):
            name, overload = node.target.__name__.split(".")
            op = getattr(getattr(aten, name.removesuffix("_copy")), overload)
            view = insert(node, op, node.args, fake_call(op, node.args, node.kwargs), node.kwargs)
            node.target, node.args, node.kwargs = aten.clone.default, (view,), {}


def combining_pairs(body: fx.GraphModule, length: int, decompositions: Mapping[Any, Any]) -> fx.GraphModule:
    """The body of an associative scan, traced again for any number of pairs, with the arguments of `combine`.

    `body` is for one pair. It is pointwise and is not decomposed, so it holds no shapes.
    """
    values = [node.meta["val"] for node in body.graph.find_nodes(op="placeholder")]
    count, mode = len(results_of(body.graph)), new_fake_mode()
    # Tracing adds guards, and Dynamo could not check those on the new sizes. So all sizes are symbols of a new mode.
    symbol = functools.cache(lambda expression, hint: new_size(mode, f"size {expression}", hint))

    def size(number: Any) -> Any:
        return symbol(expression_of(number), typical_value(number)) if isinstance(number, torch.SymInt) else number

    def like(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return size(value)
        return torch.empty([*map(size, value.shape)], dtype=value.dtype, device=value.device)

    def slices(value: torch.Tensor, step: int | torch.SymInt) -> torch.Tensor:
        one = like(value)
        strides = (step * math.prod(one.shape), *one.stride())
        return torch.empty_strided((pairs, *one.shape), strides, dtype=one.dtype, device=one.device)

    def combine(_left_step: Any, _result_step: Any, *operands: Any) -> tuple[()]:
        for place, result in zip(operands[-count:], fx.Interpreter(body).run(*operands[:-count]), strict=True):
            aten.copy_.default(place, result)
        return ()

    with separate_trace(mode), mode, enable_python_dispatcher(), fx.traceback.preserve_node_meta(), torch.no_grad():
        pairs = new_size(mode, "pairs", max(length // 2, 2))
        left_step, result_step = new_size(mode, "left step", 2), new_size(mode, "result step", 3)
        lefts, rights, places = ([slices(x, step) for x in values[:count]] for step in (left_step, 2, result_step))
        shared = map(like, values[2 * count :])
        module = make_fx(combine, decompositions)(left_step, result_step, *lefts, *rights, *shared, *places)
    allow_size_one(pairs)  # Every scan has calls with one pair.
    return module
