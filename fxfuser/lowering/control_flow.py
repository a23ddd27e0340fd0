"""Lowers a call of a region, a branch or a loop to steps that run its compiled subgraphs."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from fxfuser.core.subgraphs import REGIONS, higher_order_name
from fxfuser.lowering.steps import refs_of
from fxfuser.partition.graph import Graph, Kind, Node
from fxfuser.runtime import control_flow
from fxfuser.runtime.program import Call, Program, Ref


class Body(NamedTuple):
    module: fx.GraphModule
    role: str


_LOOP = ("loop test", "loop body")
# For each op: the function that runs it, and the roles of its subgraphs.
_CALLS: dict[str | None, tuple[Callable[..., Any], tuple[str, ...]]] = {
    **dict.fromkeys(REGIONS, (control_flow.region, ("region",))),
    "cond": (control_flow.cond, ("true branch", "false branch")),
    "while_loop": (control_flow.while_loop, _LOOP),
    "while_loop_stack_output": (control_flow.stacking_while_loop, _LOOP),
    "scan": (control_flow.scan, ("scan body",)),
    "map_impl": (control_flow.scan, ("map body",)),
    "associative_scan": (control_flow.associative_scan, ("associative scan body",)),
}


def calls_of_subgraphs(graph: Graph) -> dict[Node, dict[int, Node]]:
    """The calls whose subgraphs are compiled, each with the results that `graph` uses, by their positions."""
    calls: dict[Node, dict[int, Node]] = {}
    for node in graph.nodes:
        if node.kind is Kind.ATEN and higher_order_name(node.target) in _CALLS:
            calls[node] = {}
        elif node.target is operator.getitem and node.args[0] in calls:
            calls[node.args[0]][node.args[1]] = node
    return calls


def bodies_of(call: Node) -> list[Body]:
    """The subgraphs among the arguments of `call`, in order."""
    modules = (arg.target for arg in call.args if isinstance(arg, Node) and isinstance(arg.target, fx.GraphModule))
    return [*map(Body, modules, _CALLS[higher_order_name(call.target)][1])]


def carried_count(call: Node) -> int:
    """How many of the results of a `scan` or a `map` go from one iteration to the next. The others are stacked."""
    return len(call.args[1]) if higher_order_name(call.target) == "scan" else 0


def steps_of(call: Node, results: dict[int, Node], programs: Sequence[Program]) -> list[Call]:
    """The steps for `call`, whose subgraphs have been lowered to `programs`."""
    steps: list[Call] = []

    def handed_over(operands: Sequence[Any]) -> Ref:
        """A list that the callee empties. It is a step of its own, so the caller's references end before the call."""
        steps.append(Call(f"{call.name} operands {len(steps)}", list, (tuple(refs_of(operands)),)))
        return Ref(steps[-1].result)

    name = higher_order_name(call.target)
    function, _ = _CALLS[name]
    args: list[Any]
    if name in REGIONS:
        args = [*programs, handed_over(call.args[1:])]
    elif name == "cond":
        args = [refs_of(call.args[0]), *programs, handed_over(call.args[3])]
    else:
        args = [*programs, *map(handed_over, call.args[len(programs) :])]
    if name == "map_impl":
        args.insert(1, [])
    if function is control_flow.scan:
        stacked = range(carried_count(call), max(results, default=-1) + 1)
        args.append([_slice_of(results.get(k)) for k in stacked])
    return [*steps, Call(call.name, function, tuple(args))]


def _slice_of(stack: Node | None) -> Any:
    return None if stack is None else (stack.layout.sizes[1:], stack.tensor.dtype, stack.tensor.device)
