"""The `torch.compile` backend."""

import functools
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

from functorch.compile import aot_module_simplified, min_cut_rematerialization_partition
from torch import fx

from fxfuser.compiler import CompiledGraph, compile_graph
from fxfuser.dump import dump
from fxfuser.lowering.decompositions import DECOMPOSITIONS
from fxfuser.options import Options, read_options
from fxfuser.runtime.launcher import FallbackWarning, warn_once
from fxfuser.torch_internals import boxed, hidden_from_dynamo, register_backend
from fxfuser.tracing_faults import keep_copies, keep_strides, would_lose_an_update

NAME = "fxfuser"

Runner = Callable[[list[Any]], Any]


def fxfuser(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    return compile_module(module, example_inputs, read_options(mode, options), lambda graph: graph.executable.run)


def compile_module(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Options, runner: Callable[[CompiledGraph], Runner]
) -> Callable[..., Any]:
    """Splits a graph from Dynamo into ATen graphs, compiles each, and has `runner` say how it is called."""

    if would_lose_an_update(module):
        warn_once(FallbackWarning, "fxfuser leaves a graph to PyTorch: it updates a 0-d float64 CPU tensor in place")
        return module.forward
    keep_copies(module)
    keep_strides(module)

    @hidden_from_dynamo
    def compile_aten(role: str, aten_module: fx.GraphModule, example_inputs: Sequence[Any]) -> Runner:
        graph = compile_graph(aten_module, options, role)
        if options.dump:
            dump(graph, options.dump)
        # Autograd calls a backward graph from outside the frame that Dynamo was told to leave alone.
        return boxed(hidden_from_dynamo(runner(graph)) if role == "backward" else runner(graph))

    compiled = aot_module_simplified(
        module,
        example_inputs,
        fw_compiler=functools.partial(compile_aten, "forward"),
        bw_compiler=functools.partial(compile_aten, "backward"),
        inference_compiler=functools.partial(compile_aten, "inference"),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )
    return hidden_from_dynamo(compiled)


def register() -> None:
    """For a checkout that is not installed. Otherwise torch loads the entry point, and refuses a second."""
    if not entry_points(group="torch_dynamo_backends", name=NAME):
        register_backend(NAME, fxfuser)
