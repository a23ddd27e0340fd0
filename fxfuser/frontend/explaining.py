"""`explain`: compiles and runs a function once, and reports on every graph of that call."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fxfuser.compiler import CompiledGraph
from fxfuser.core.options import read_options
from fxfuser.frontend.aot import compile_module
from fxfuser.frontend.outside_graphs import OutsideGraphs
from fxfuser.inspection.report import Report
from fxfuser.runtime.cudagraphs.replay import Runner


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles `fn` afresh for these arguments, calls it once, and returns what was compiled.

    It also finds the graph breaks, and the ops that ran in no graph.
    Backward graphs are covered without being run. Options come from the environment. This resets
    Dynamo, so other compiled functions are traced again at their next call.
    """
    uncompiled: list[str] = []
    outside = OutsideGraphs()
    graphs = graphs_of_call(fn, args, kwargs, uncompiled.append, outside)
    return Report(graphs, uncompiled, outside.graph_breaks, outside.ops)


def graphs_of_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    on_fallback: Callable[[str], None] | None = None,
    outside: OutsideGraphs | None = None,
) -> list[CompiledGraph]:
    """The graphs that one call of `fn` runs, in order, and then the backward graphs that it did not run.

    `outside` is told of all that the call does outside those graphs.
    """
    options = read_options(None, {"cpu": "emulator"}).without_replay()  # A replay would bypass `logged`.
    ran: list[CompiledGraph] = []
    backward_of: dict[CompiledGraph, CompiledGraph] = {}

    def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        by_role: dict[str, CompiledGraph] = {}

        def logged(graph: CompiledGraph) -> Runner:
            by_role[graph.role] = graph
            if graph.role == "backward":
                backward_of[by_role["forward"]] = graph

            def run(arguments: list[Any]) -> Any:
                ran.append(graph)
                return graph.executable.run(arguments)

            return outside.ignoring(run) if outside else run  # Autograd calls a backward graph from outside.

        compiled = compile_module(module, example_inputs, options, logged, on_fallback)
        return outside.ignoring(compiled) if outside else compiled

    with compiled_afresh(fn, backend) as compiled, outside.watching() if outside else contextlib.nullcontext():
        compiled(*args, **kwargs)
    owed = [backward_of[graph] for graph in reversed(ran) if graph in backward_of]
    for graph in ran:
        if graph in owed:
            owed.remove(graph)
    for graph in owed:
        graph.executable.finish_building()
    return ran + owed


@contextlib.contextmanager
def compiled_afresh(fn: Callable[..., Any], backend: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Gives `fn` under `torch.compile`, for known sizes. Dynamo is reset before and after."""
    if not callable(fn):
        raise TypeError(f"expected a function or a module to compile, got {type(fn).__name__}")
    # Dynamo keeps compiled code, and a count of recompiles, on each function that it has seen.
    torch.compiler.reset()
    try:
        yield torch.compile(fn, backend=backend, dynamic=False)
    finally:
        torch.compiler.reset()
