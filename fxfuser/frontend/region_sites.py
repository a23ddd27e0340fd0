"""Finds the calls of nested regions in Dynamo's graph: which repeat one another, and what each one's caller needs."""

import functools
import operator
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from fxfuser.core.subgraphs import higher_order_name, subgraphs_of
from fxfuser.core.torch_internals import is_selective_checkpoint, tree_leaves

Uses = tuple[tuple[int, bool], ...]
"""The positions of the results that a caller uses, each with whether a gradient can come back to it."""

_LITERALS = (int, float, complex, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


class Site(NamedTuple):
    """A call of a region."""

    node: fx.Node
    body: fx.GraphModule
    """The graph to trace for it. That may be an equal one of another call, which has more gradients."""
    is_checkpointed: bool
    obstacle: str | None
    """Why it is inlined, if Dynamo's graph shows that already."""


def sites_of(module: fx.GraphModule) -> list[Site]:
    """The calls of regions at any depth."""
    sites = [*_walk(module, set())]
    calls, form = Counter(site.body for site in sites), functools.cache(_form)
    # Dynamo makes another body for a model's first layer if its input needs no gradient.
    shared = {body: body for body in calls}
    for body in (body for body, count in calls.items() if count == 1):
        wider = (other for other, _ in calls.most_common() if other is not body and shared[other] is other)
        shared[body] = next((o for o in wider if form(o) == form(body) and _trained(body) <= _trained(o)), body)
    for body, other in shared.items():
        shared[body] = shared[other]
    calls = Counter(shared[site.body] for site in sites)
    sites.sort(key=lambda site: (site.obstacle is not None, site.is_checkpointed))  # A node goes by its worst site.
    once = "it is called only once, and its ops can fuse with their neighbours"
    return [
        site._replace(body=shared[site.body], obstacle=once if calls[shared[site.body]] == 1 else site.obstacle)
        for site in {site.node: site for site in sites}.values()
    ]


def _walk(
    module: fx.GraphModule, seen: set[Hashable], is_checkpointed: bool = False, obstacle: str | None = None
) -> Iterator[Site]:
    """The calls inside a repeated region come once, as that is traced once."""
    for node in module.graph.nodes:
        name = higher_order_name(node.target)
        for body in subgraphs_of(node) if name else ():
            if name == "invoke_subgraph":
                yield Site(node, body, is_checkpointed, obstacle)
                if (body, is_checkpointed, obstacle) not in seen:
                    seen.add((body, is_checkpointed, obstacle))
                    yield from _walk(body, seen, is_checkpointed, obstacle)
            elif name == "tag_activation_checkpoint":
                policy = "a checkpoint's policy must see its ops" if is_selective_checkpoint(body) else None
                yield from _walk(body, seen, True, obstacle or policy)
            else:
                yield from _walk(body, seen, is_checkpointed, f"it is inside {name}, which torch traces as a whole")


def examples_of(body: fx.GraphModule) -> list[Any]:
    """The operands that Dynamo traced `body` with."""
    return [node.meta.get("example_value") for node in body.graph.find_nodes(op="placeholder")]


def _trained(body: fx.GraphModule) -> set[int]:
    """The positions of the operands that need gradients."""
    results = (node.meta.get("example_value") for node in body.graph.output_node().all_input_nodes)
    if not any(getattr(result, "requires_grad", False) for result in results):
        return set()
    return {k for k, example in enumerate(examples_of(body)) if getattr(example, "requires_grad", False)}


def layout_of(operand: Any) -> Hashable:
    """What tracing depends on, apart from gradients. Symbolic sizes go by their text."""
    if not isinstance(operand, torch.Tensor):
        return str(operand)
    return (
        str((operand.shape, operand.stride() if operand.layout is torch.strided else ())),
        operand.dtype,
        operand.device,
    )


def _form(body: fx.GraphModule) -> Hashable:
    """A key that is equal for bodies that make the same calls on operands of the same layouts."""
    places = {node: k for k, node in enumerate(body.graph.nodes)}

    def text(value: Any) -> str:
        if isinstance(value, fx.Node):
            return f"node {places[value]}"
        return repr(value) if isinstance(value, _LITERALS) else f"object {id(value)}"

    def call(node: fx.Node) -> Hashable:
        if node.op == "get_attr":
            return text(operator.attrgetter(str(node.target))(body))
        return node.op, text(node.target), repr(fx.node.map_aggregate((node.args, node.kwargs), text))

    return *map(layout_of, examples_of(body)), *(call(node) for node in places if node.op != "placeholder")


def uses_of(call: fx.Node) -> Uses:
    picks = [user for user in call.users if user.target is operator.getitem and user.users]
    uses = {pick.args[1]: False for pick in picks} | {pick.args[1]: True for pick in picks if _gets_gradient(pick)}
    return tuple(sorted(uses.items()))  # type: ignore[arg-type]


def _gets_gradient(start: fx.Node) -> bool:
    """Whether a chain of tensors that require a gradient may lead from `start` out of its graph."""
    pending, seen = [start], {start}
    while pending:
        node = pending.pop()
        values = tree_leaves(node.meta.get("example_value"))
        if all(value is None for value in values):  # The output, an update in place, or a call that a pass added.
            return True
        if any(getattr(value, "requires_grad", False) for value in values):
            pending += node.users.keys() - seen
            seen.update(node.users)
    return False
