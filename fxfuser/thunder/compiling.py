"""Compiles a region for the sizes and strides of one call's arguments."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fxfuser.compiler import CompiledGraph, compile_graph
from fxfuser.core.options import Options
from fxfuser.core.torch_internals import new_fake_mode, unknown_number
from fxfuser.core.warnings import FallbackWarning, warn_once
from fxfuser.decompositions import decompositions
from fxfuser.inspection.dump import dumped
from fxfuser.runtime.cudagraphs.replay import Runner
from fxfuser.runtime.overlap import UnplannedArguments
from fxfuser.thunder.tracing import DryRun, as_aot_autograd_traces, functional_graph

Function = Callable[..., Sequence[torch.Tensor]]


class Compiled(NamedTuple):
    """A region compiled for one kind of arguments."""

    run: Runner
    graph: CompiledGraph | None
    """None if the call runs in PyTorch."""


def left_to_pytorch(function: Function, reason: object) -> Runner:
    """Warns with `reason`, and returns a runner that calls `function` in eager."""
    warn_once(FallbackWarning, f"fxfuser leaves a call of a Thunder region to PyTorch: {reason}")
    return lambda arguments: function(*arguments)


def compile_call(function: Function, args: Sequence[Any], unknown: Collection[int], options: Options) -> Compiled:
    """Traces and compiles `function` for arguments like `args`.

    The numbers at the `unknown` positions become arguments of the kernels, and all other numbers become constants.
    """
    with as_aot_autograd_traces(), new_fake_mode() as mode:
        fakes = [unknown_number(mode, type(arg)) if k in unknown else _stand_in(arg) for k, arg in enumerate(args)]
        dry_run = DryRun(function, [_with_flags(fake, arg) for fake, arg in zip(fakes, args, strict=True)])
        # After an update, the functional graph would return a copy where eager returns an alias of an argument.
        aliases = {k: viewed for k, viewed in enumerate(dry_run.viewed) if viewed is not None and dry_run.updated}
        module = functional_graph(
            lambda *args: [result for k, result in enumerate(function(*args)) if k not in aliases],
            fakes,
            decompositions(options.eager_random, options.disable),
        )
    taken = _drop_unused_arguments(module) if dry_run.updated else []
    graph = compile_graph(module, options)
    run = dumped(graph.executable.run, graph, options)
    if not dry_run.updated:
        return Compiled(run, graph)
    views = [(k, viewed, _view_like(dry_run.results[k], args[viewed])) for k, viewed in aliases.items()]
    updated = dry_run.updated

    def run_with_updates(arguments: list[Any]) -> Sequence[torch.Tensor]:
        try:
            results = [*run([arguments[k] for k in taken])]
        except UnplannedArguments as reason:
            return left_to_pytorch(function, reason)(arguments)
        torch.autograd.graph.increment_version([arguments[k] for k in updated])
        for position, viewed, view in views:
            results.insert(position, view(arguments[viewed]))
        return results

    return Compiled(run_with_updates, graph)


def _stand_in(arg: Any) -> Any:
    """Returns a fake like `arg`, with a storage of its own, since the next call's arguments may lie elsewhere."""
    if not isinstance(arg, torch.Tensor):
        return arg
    return torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device=arg.device)


def _with_flags(fake: Any, arg: Any) -> Any:
    """Makes `fake` require a gradient if `arg` is a leaf that does, so that updating it raises as in eager."""
    return fake.detach().requires_grad_() if getattr(arg, "requires_grad", False) and arg.is_leaf else fake


def _drop_unused_arguments(module: fx.GraphModule) -> list[int]:
    """Removes the placeholders that nothing reads, and returns the positions of the others.

    Thunder passes along every alias of an updated tensor.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    taken = [k for k, node in enumerate(placeholders) if node.users]
    for node in placeholders:
        if not node.users:
            module.graph.erase_node(node)
    module.graph.set_codegen(fx.CodeGen())
    module.recompile()
    return taken


def _view_like(result: torch.Tensor, argument: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns a function that takes, of a real tensor, the view that `result` is of the stand-in for `argument`."""
    dtype, sizes, strides, offset = result.dtype, result.shape, result.stride(), result.storage_offset()
    if (dtype, sizes, strides, offset) == (argument.dtype, argument.shape, argument.stride(), 0):
        return lambda base: base

    def view(base: torch.Tensor) -> torch.Tensor:
        if base.dtype is not dtype:
            base = base.as_strided((0,), (1,)).view(dtype)
        return base.as_strided(sizes, strides, base.storage_offset() + offset)

    return view
