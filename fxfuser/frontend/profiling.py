"""`profile`: compiles a function, and measures a step of it."""

import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd.graph import GradientEdge

from fxfuser.compiler import CompiledGraph
from fxfuser.core.options import read_options
from fxfuser.core.torch_internals import (
    autograd_number,
    is_profiler_on,
    next_autograd_number,
    no_autocast,
    tree_leaves,
)
from fxfuser.frontend.aot import compile_module
from fxfuser.frontend.explaining import compiled_afresh
from fxfuser.frontend.losses import is_worth_chunks
from fxfuser.frontend.outside_graphs import OutsideGraphs
from fxfuser.frontend.rewinding import Rewinder
from fxfuser.inspection.profiling.findings import WallTime
from fxfuser.inspection.profiling.profile import Profile
from fxfuser.inspection.profiling.recording import Recorder
from fxfuser.runtime.cudagraphs.replay import Runner, replays_paused

# The first steps record CUDA graphs, and fill the allocator's cache.
_WARM_UP_STEPS, _TIMED_STEPS, _RECORDED_STEPS = 3, 5, 3


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Compiles `fn` afresh as `explain` does, and measures where the time and the memory of a step go.

    A step is a call, and the backward of its results if they need gradients. It runs several times, but updated tensors
    and random state end as after one call. With no GPU the times are estimates. If the step runs out of memory, the
    report covers it up to there.
    """
    if is_profiler_on():
        raise RuntimeError("fxfuser.profile needs torch's profiler, which is already running")
    options = read_options()
    options = dataclasses.replace(options, cpu=options.cpu or ("pytorch" if torch.cuda.is_available() else "emulator"))
    recorder, outside, uncompiled = Recorder(), OutsideGraphs(), list[str]()
    rewinder = Rewinder([getattr(fn, "__self__", fn), *args, *kwargs.values()])

    def runner(graph: CompiledGraph) -> Runner:
        return outside.ignoring(rewinder.saving_updates(recorder.runner(graph), graph))

    def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return outside.ignoring(compile_module(module, example_inputs, options, runner, uncompiled.append))

    with compiled_afresh(fn, backend) as compiled:
        step = _Step(compiled, args, kwargs, outside)
        with replays_paused(), rewinder:  # A replay would hide its updates.
            step(is_watched=True)
        gpus = [value.device for value in tree_leaves((args, kwargs)) if getattr(value, "is_cuda", False)]
        device = recorder.device() if recorder.ran or not gpus else gpus[0]
        with rewinder.keeping_tensors():
            rewinder.rewind()
            with replays_paused(), rewinder:  # The second call may update what the first has made.
                step()
            is_timed = device.type == "cuda" and not step.failure
            wall = _wall_time(step, rewinder, recorder, device)._replace(replays=options.replays) if is_timed else None
            with recorder.recording(device) as recording:
                for _ in range(_RECORDED_STEPS if is_timed else 1):
                    rewinder.rewind()
                    with recorder.step(recording):
                        step()
    notes = [f"The step ran out of memory, and is covered only up to there: {step.failure}"] if step.failure else []
    wall = None if step.failure else wall
    return Profile(recording, wall, is_worth_chunks, (), notes, uncompiled, outside.graph_breaks, outside.ops)


class _Step:
    """Makes a call, and runs its backward unless the call does that itself, as a whole training step does."""

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], outside: OutsideGraphs
    ) -> None:
        self._call, self._outside = functools.partial(fn, *args, **kwargs), outside
        self._histories = [(x, x.grad_fn) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.grad_fn]
        self.failure: str | None = None
        """The start of the message, if it has run out of memory."""

    def __call__(self, is_watched: bool = False) -> None:
        first_node = next_autograd_number()
        try:
            with self._outside.watching() if is_watched else contextlib.nullcontext():
                results = self._call()
            if is_watched and any(tensor.grad_fn is not node for tensor, node in self._histories):
                raise RuntimeError(
                    "fxfuser.profile has called the function once, and cannot call it again: it updates in place an "
                    "argument that autograd tracks. Profile a function that clones that argument first."
                )
            if not self._outside.has_run_backward:
                _backward(results, first_node)
        except torch.OutOfMemoryError as error:
            self.failure = ". ".join(str(error).partition("\n")[0].split(". ")[:2])


def _wall_time(step: Callable[[], None], rewinder: Rewinder, recorder: Recorder, device: torch.device) -> WallTime:
    """The median of some steps, each from an idle GPU to an idle GPU. A profiler would slow them, even once ended."""
    times = []
    for _ in range(_WARM_UP_STEPS + _TIMED_STEPS):
        rewinder.rewind()
        torch.cuda.synchronize(device)
        recorder.seconds_in_graphs, start = 0, time.perf_counter()
        step()
        torch.cuda.synchronize(device)
        times.append(WallTime(1e6 * (time.perf_counter() - start), 1e6 * recorder.seconds_in_graphs))
    return statistics.median_low(times[_WARM_UP_STEPS:])


def _backward(results: Any, first_node: int) -> None:
    """Runs the backward of the losses among `results`, or if there is none, of them all. No `.grad` changes.

    It stops at the autograd nodes from before `first_node`, which belong to the caller.
    """

    def is_of_the_call(node: Any) -> bool:
        return node is not None and not hasattr(node, "variable") and autograd_number(node) >= first_node

    roots = [value for value in tree_leaves(results) if torch.is_tensor(value) and is_of_the_call(value.grad_fn)]
    roots = [root for root in roots if root.dim() == 0] or roots
    pending: list[Any] = [*{root.grad_fn for root in roots}]
    ends, seen = {}, {*pending}
    while pending:
        for source, position in pending.pop().next_functions:
            if is_of_the_call(source):
                pending += [source] if source not in seen else []
                seen.add(source)
            elif source is not None:
                ends[source, position] = GradientEdge(source, position)
    if ends:
        with no_autocast():
            torch.autograd.grad(roots, [*ends.values()], [*map(torch.ones_like, roots)], allow_unused=True)
