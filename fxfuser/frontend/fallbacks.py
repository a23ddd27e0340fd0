"""Leaves a frame, a graph or a call to PyTorch, and says why: in a warning, in the log, and to `explain`."""

import copy
import functools
import logging
from collections.abc import Callable
from typing import Any, NoReturn

from torch import fx

from fxfuser.core.subgraphs import graphs_of
from fxfuser.core.torch_internals import (
    dynamo_signals,
    graphs_unwind_on_errors,
    hidden_from_dynamo,
    is_compiling_ahead_of_time,
    no_function_modes,
    skip_frame_signal,
    tree_leaves,
)
from fxfuser.core.warnings import FallbackWarning, warn_once
from fxfuser.frontend.subgraphs import restore_eager_calls
from fxfuser.inspection.dump import UnwritableFolder
from fxfuser.runtime.cudagraphs.replay import Runner

log = logging.getLogger(__name__)


class CannotCompile(Exception):
    """Compiled code could not do what this graph does. That is no internal error, so `strict` does not raise it."""


class CannotShip(RuntimeError):
    """`aot_compile` was given a graph that no saved function could run in our kernels."""


class Fallbacks:
    """The ways back to PyTorch of one graph from Dynamo. `listener` gets a line for each that is taken."""

    def __init__(self, module: fx.GraphModule, strict: bool, listener: Callable[[str], None] | None = None) -> None:
        self._module, self._strict, self._listener = module, strict, listener

    def announce(self, what: str, reason: str) -> None:
        """Says that `what`, such as "a call", runs in PyTorch."""
        self._note(what, reason)
        _warn(what, reason)

    def skip_frame(self, reason: str) -> NoReturn:
        """Has Dynamo run the whole frame in eager. This is for graphs that Dynamo itself has traced wrongly."""
        _refuse_to_ship(reason)
        self.announce("a function", reason)
        raise skip_frame_signal(f"fxfuser leaves it to PyTorch: {reason}")

    def call(self, reason: str, args: tuple[Any, ...]) -> Any:
        """Runs one call through Dynamo's graph."""
        self._note("a call", reason)
        return self._run("a call", reason, args)

    def by_choice(self, reason: str) -> Callable[..., Any]:
        """Returns Dynamo's graph as it is. The options ask for that, so there is no warning."""
        _refuse_to_ship(reason)
        self._note("a graph", reason)
        return hidden_from_dynamo(self._run_silently)

    def compiled(self, compiler: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        """Returns what `compiler` does. If that fails, returns Dynamo's graph as it was before any pass."""
        parts = graphs_of(self._module)
        originals = [copy.deepcopy(part.graph) for part in parts]
        try:
            with graphs_unwind_on_errors():
                return compiler()
        except Exception as error:
            if self._must_raise(error):
                raise
            reason = self._note_failure("a graph", error)
            _refuse_to_ship(reason)
        for part, graph in zip(parts, originals, strict=True):
            part.graph = graph
        return hidden_from_dynamo(lambda *args: self._run("a graph", reason, args))

    def compiled_backward(
        self, compiler: Callable[[], Runner], module: fx.GraphModule, instead: Callable[[Runner, str], Runner]
    ) -> Runner:
        """Returns what `compiler` does. If that fails, gives `instead` a runner of the ATen graph `module`, and why."""
        try:
            return compiler()
        except Exception as error:
            if self._must_raise(error):
                raise
            reason = self._note_failure("a backward graph", error)

        def run(arguments: list[Any]) -> Any:
            results = fx.Interpreter(module).boxed_run(arguments)  # It frees each saved tensor after its last use.
            _warn("a backward graph", reason)
            return results

        return instead(run, reason)

    def _must_raise(self, error: Exception) -> bool:
        # A warning arrives here if the caller has made it an error.
        is_not_ours = isinstance(error, (Warning, UnwritableFolder, CannotShip, *dynamo_signals()))
        return is_not_ours or (self._strict and not isinstance(error, CannotCompile))

    def _note_failure(self, what: str, error: Exception) -> str:
        reason = str(error)
        if not isinstance(error, CannotCompile):
            first_line = reason.strip().partition("\n")[0]
            reason = f"compiling it failed with {type(error).__name__}: {first_line} (TORCH_LOGS=fxfuser shows where)"
        self._note(what, reason, error)
        return reason

    @functools.cached_property
    def _eager_module(self) -> fx.GraphModule:
        """Dynamo's graph, once it has been traced for the last time."""
        restore_eager_calls(self._module)
        return self._module

    def _run_silently(self, *args: Any) -> Any:
        with no_function_modes():  # The graph already holds what they did.
            return self._eager_module(*args)

    def _run(self, what: str, reason: str, args: tuple[Any, ...]) -> Any:
        results = self._run_silently(*args)
        _warn(what, reason)  # Only now: if the program itself is wrong, eager's error says all.
        return results

    def _note(self, what: str, reason: str, error: Exception | None = None) -> None:
        log.info("%s runs in PyTorch: %s", what, reason, exc_info=error)
        if self._listener:
            self._listener(f"{what} runs in PyTorch: {reason}")


def uses_a_gpu(module: fx.GraphModule) -> bool:
    """Whether any tensor of Dynamo's graph, or of its subgraphs, is on a GPU."""
    values = [node.meta.get("example_value") for part in graphs_of(module) for node in part.graph.nodes]
    return any(getattr(value, "is_cuda", False) for value in tree_leaves(values))


def _refuse_to_ship(reason: str) -> None:
    if is_compiling_ahead_of_time():
        raise CannotShip(f"fxfuser cannot compile this function ahead of time, since it would run in PyTorch: {reason}")


def _warn(what: str, reason: str) -> None:
    warn_once(FallbackWarning, f"fxfuser leaves {what} to PyTorch: {reason}")
