"""The `torch.compile` backend, which runs graphs in PyTorch if torch lacks a name that the compiler needs."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any

import torch
from torch import fx

from fxfuser.core.garbage import no_full_collections
from fxfuser.core.versions import TESTED
from fxfuser.core.warnings import FallbackWarning, warn_once
from fxfuser.language.kernel import MissingRequirement

with no_full_collections():
    # Torch documents this name for backends. It is not in `torch_internals`, whose import is the one that may fail.
    from torch._dynamo import register_backend

    from fxfuser.core.options import read_options

NAME = "fxfuser"

log = logging.getLogger(__name__)


def _is_missing_from_torch(error: ImportError | AttributeError) -> bool:
    """Whether the name that could not be found was looked up in torch, and not in fxfuser or another package."""
    if isinstance(error, ImportError):
        module = error.name
    elif isinstance(error.obj, ModuleType):
        module = error.obj.__name__
    else:
        module = (error.obj if isinstance(error.obj, type) else type(error.obj)).__module__
    return (module or "").partition(".")[0] in ("torch", "functorch")


torch_problem: str | None = None
"""Says which name the compiler needs and this torch lacks. None if the compiler was imported."""

try:
    with no_full_collections():
        from fxfuser.core.torch_internals import ops_defined_quickly

        with ops_defined_quickly():
            from fxfuser.frontend.aot import compile_module, start_workers_early
            from fxfuser.frontend.script_profiling import script_profiler
except (ImportError, AttributeError) as error:
    if not _is_missing_from_torch(error):
        raise
    log.info("the compiler cannot be imported", exc_info=True)
    torch_problem = (
        f"torch {torch.__version__} lacks a name that fxfuser needs ({error}). "
        f"Upgrade fxfuser, or install a tested torch: {TESTED['torch']}."
    )


def fxfuser(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles one graph from Dynamo. `mode`, `options` and the unused label `name` come from `torch.compile`."""
    chosen = read_options(mode, options)
    if chosen.cpu is None and torch.cuda.is_available():
        chosen = dataclasses.replace(chosen, cpu="pytorch")
    if torch_problem is None:
        profiler = script_profiler()
        return (profiler.compile_module if profiler else compile_module)(module, example_inputs, chosen)
    if chosen.strict:
        raise MissingRequirement(torch_problem)
    warn_once(FallbackWarning, f"fxfuser leaves every graph to PyTorch: {torch_problem}")
    return module.forward


def register() -> None:
    """Registers the backend, unless fxfuser is installed: torch then loads the entry point, and refuses a second."""
    if not entry_points(group="torch_dynamo_backends", name=NAME):
        register_backend(fxfuser, name=NAME)
    if torch_problem is None:
        start_workers_early()
        script_profiler()  # Dynamo meets its first graph break before it first calls the backend.
