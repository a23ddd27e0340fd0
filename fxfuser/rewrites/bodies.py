"""Fits a copy of a subgraph to the function in `runtime/control_flow.py` that calls it."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxfuser.core.torch_internals import (
    allow_size_one,
    enable_python_dispatcher,
    expression_of,
    fake_mode_of,
    lazy_graph_module,
    new_fake_mode,
    new_size,
    separate_trace,
    tree_leaves,
    typical_value,
)
from fxfuser.rewrites.editing import fake_call, insert
from fxfuser.rewrites.views import is_view

aten = torch.ops.aten

# The elements that unused results may add, as a share of those that the calls' matmuls and other heavy ops write.
_SPARE_WORK = 0.02
_LIGHT = (operator.getitem, aten._to_copy.default, torch.ops.prims.convert_element_type.default)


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
    return lazy_graph_module(body, graph)


def with_results(body: fx.GraphModule, used: Collection[int] | None = None) -> fx.GraphModule:
    """`body`, with None in place of each result that is not at a `used` position."""
    return returning(body, lambda _, results: [r if used is None or k in used else None for k, r in enumerate(results)])


def shared_results(body: fx.GraphModule, uses: Sequence[Collection[int]]) -> list[frozenset[int]]:
    """The results to compute for each call of the region `body`, given the positions of those that each uses.

    Each distinct set is planned and compiled. So calls that use few get those of all calls, if that adds little work.
    """
    results = results_of(body.graph)
    # Tracing takes a size from the first call that gives it, and that is no reason for a graph of its own.
    sizes = {k for k, result in enumerate(results) if isinstance(result.meta.get("val"), torch.SymInt)}
    wanted = [frozenset({*used, *sizes}) for used in uses]
    counts, widest = Counter(wanted), frozenset().union(*wanted)
    if len(counts) == 1 or widest not in counts:
        return wanted
    needs = {used: _ancestors(results[k] for k in used) for used in counts}
    budget = _SPARE_WORK * len(uses) * sum(_elements(node) for node in needs[widest] if not _is_light(node))
    given = {used: used for used in counts}
    for used in (used for used in counts if used != widest):
        spare = needs[widest] - needs[used]
        # Fused, the ops of a spare result are about one pass over the largest tensor that they touch.
        largest = max((_elements(tensor) for node in spare for tensor in (node, *node.all_input_nodes)), default=0)
        cost = counts[used] * len(widest - used) * largest
        if all(map(_is_light, spare)) and cost <= budget:
            given[used], budget = widest, budget - cost
    return [given[used] for used in wanted]


def _ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """`nodes`, and all that they are computed from."""
    seen = set(pending := [*nodes])
    while pending:
        fresh = set(pending.pop().all_input_nodes) - seen
        seen |= fresh
        pending += fresh
    return seen


def _is_light(node: fx.Node) -> bool:
    """Whether `node` is at most a pass over its operands, unlike a matmul or a scatter."""
    if node.op != "call_function" or node.target in _LIGHT or is_view(node):
        return True
    tags = getattr(node.target, "tags", ())
    return isinstance(node.meta.get("val"), torch.SymInt) or torch.Tag.pointwise in tags or torch.Tag.reduction in tags


def _elements(node: fx.Node) -> int:
    return sum(typical_value(x.numel()) for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))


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
