"""What one graph from Dynamo has compiled to, in a form that can be called, saved, and called again once loaded."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fxfuser.core.options import Options
from fxfuser.core.torch_internals import WrapperWork, loaded_wrapper
from fxfuser.core.warnings import Message, warn_once
from fxfuser.frontend.fallbacks import Fallbacks
from fxfuser.frontend.wrappers import (
    Backward,
    as_backward,
    as_forward,
    as_inference,
    with_eager_fallback,
    with_true_conjugates,
)
from fxfuser.lowering.launches import Specializer
from fxfuser.runtime import products, saving
from fxfuser.runtime.cudagraphs.recording import ReplayPlan
from fxfuser.runtime.cudagraphs.replay import Replayer, Runner
from fxfuser.runtime.dispatch import Dispatcher
from fxfuser.runtime.executable import Executable
from fxfuser.runtime.program import Program, launches_of


class Wrapping(NamedTuple):
    """What must be known of an ATen graph to call its program."""

    has_complex: bool = False
    replay: ReplayPlan | None = None
    recomputed_from: Sequence[tuple[int, int]] = ()
    backward: Backward | None = None


@dataclass
class Calling:
    """What must be known of Dynamo's graph to call the ATen graphs that came of it."""

    must_be_dense: Sequence[int] = ()
    updated: Sequence[int] = ()
    work: WrapperWork | None = None
    """If calls skip AOTAutograd's wrapper, what that would do."""
    wrapper: bytes | None = None
    """Otherwise, torch's own saved form of it."""
    warnings: list[Message] = field(default_factory=list)
    """Those that compiling gave."""


class _Graph(NamedTuple):
    wrapping: Wrapping
    executable: Executable
    specializer: Specializer | None


class _SavedGraph(NamedTuple):
    wrapping: Wrapping
    program: Program
    specializer: Specializer | None
    products: products.Products


class Compilation:
    """An inference graph, or a forward graph and its backward, with all that stands between them and their caller."""

    def __init__(self, options: Options, fallbacks: Fallbacks, calling: Calling | None = None) -> None:
        self.options, self.calling, self.fallbacks = options, calling or Calling(), fallbacks
        self.on_change: Callable[[], None] | None = None
        """If it is set before graphs are added, it follows each call that leaves something new to save."""
        self.obstacle: str | None = None
        """Why it cannot be saved."""
        self._graphs: list[_Graph] = []
        self._runners: list[Runner] = []

    def add(self, wrapping: Wrapping, run: Runner, executable: Executable, specializer: Specializer | None) -> Runner:
        """Adds a graph, which `run` calls, and returns the function that AOTAutograd's wrapper is to call."""
        if wrapping.has_complex:
            run = with_true_conjugates(run)
        if wrapping.replay:
            run = Replayer(run, wrapping.replay, self.options.check_bounds)
        if self.on_change:
            run = _telling_of_changes(run, executable.dispatcher, self.on_change)
        run = as_forward(run, wrapping.recomputed_from)
        if wrapping.backward:
            run = as_backward(run, wrapping.backward, self.fallbacks)
        self._graphs.append(_Graph(wrapping, executable, specializer))
        self._runners.append(run)
        return run

    def function(self, wrapped: Callable[..., Any] | None = None, held: Sequence[Any] = ()) -> Callable[..., Any]:
        """The function that takes the arguments of Dynamo's graph.

        `wrapped` is AOTAutograd's. Without it the saved one is used, which must be given the graph's `held` tensors.
        """
        calling = self.calling
        if calling.work:
            wrapped = as_inference(self._runners[0], calling.work)
        elif wrapped is None:
            assert calling.wrapper is not None
            backward = self._graphs[-1].wrapping.backward
            wrapped = loaded_wrapper(calling.wrapper, self._runners, backward.module if backward else None)
            wrapped = functools.partial(wrapped, *held)
        return with_eager_fallback(wrapped, self.fallbacks, calling.must_be_dense, calling.updated)

    def pickled(self, stands_alone: bool) -> bytes:
        """Saves the graphs with all that their calls have made. Raises `TypeError` if they have no saved form.

        One that `stands_alone` has a cubin for all that it can run, and never goes back to lowering.
        """
        stocks = [graph.executable.dispatcher.take_stock() for graph in self._graphs]  # Also if saving fails.
        if self.obstacle:
            raise TypeError(f"fxfuser cannot save this program: {self.obstacle}")
        graphs = []
        for (wrapping, executable, specializer), used in zip(self._graphs, stocks, strict=True):
            program = executable.program
            if stands_alone:
                used.update(products.binaries_of(program, self.options))
            may_grow = self.options.tunes or any(each.symbols or not each.general for each in launches_of(program))
            hook = specializer if may_grow and not stands_alone else None
            graphs.append(_SavedGraph(wrapping, program, hook, products.gathered(used, must_compile=stands_alone)))
        calling = replace(self.calling, wrapper=None) if self.calling.work else self.calling
        return saving.pickled((self.options, calling, graphs))

    @classmethod
    def unpickled(
        cls, data: bytes, fallbacks: Fallbacks, on_change: Callable[["Compilation"], None] | None = None
    ) -> "Compilation":
        """Returns the compilation that was `pickled`, and gives its warnings again."""
        options, calling, graphs = saving.unpickled(data)
        compilation = cls(options, fallbacks, calling)
        compilation.on_change = (lambda: on_change(compilation)) if on_change else None
        for wrapping, program, specializer, made in graphs:
            products.restore(made)
            executable = Executable(program, options, Dispatcher(specializer and specializer.specialize, made))
            compilation.add(wrapping, executable.run, executable, specializer)
        for message in calling.warnings:
            warn_once(*message)
        return compilation


def _telling_of_changes(run: Runner, dispatcher: Dispatcher, on_change: Callable[[], None]) -> Runner:
    def run_and_tell(arguments: list[Any]) -> Any:
        results = run(arguments)
        if dispatcher.has_changed:
            on_change()
        return results

    return run_and_tell
