"""`FXFUSER_PROFILE`: measures a step of an unchanged script, and writes the profile to a folder."""

import atexit
import contextlib
import functools
import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxfuser.core.options import Options
from fxfuser.core.torch_internals import is_compiling_ahead_of_time, is_in_backward, is_profiler_on, tree_leaves
from fxfuser.core.warnings import warn_once
from fxfuser.frontend.aot import compile_module
from fxfuser.frontend.losses import is_worth_chunks
from fxfuser.frontend.outside_graphs import OutsideGraphs
from fxfuser.inspection.dump import UnwritableFolder, claimed_file
from fxfuser.inspection.profiling.findings import WallTime
from fxfuser.inspection.profiling.profile import Profile
from fxfuser.inspection.profiling.recording import Recorder, Recording

log = logging.getLogger(__name__)

# On a GPU. The first of the warm-up steps is the last that compiled anything.
_WARM_UP_STEPS, _TIMED_STEPS, _RECORDED_STEPS = 3, 3, 2


@functools.cache
def script_profiler() -> "ScriptProfiler | None":
    """The process's profiler, if the environment asks for one."""
    folder = os.environ.get("FXFUSER_PROFILE")
    return ScriptProfiler(Path(folder).expanduser().absolute()) if folder else None


class ScriptProfiler:
    """Finds the steps of a script from the calls of its graphs, and measures some once compiling has stopped.

    A step ends where one of its graphs is called again. A layer that is compiled on its own is called many times in a
    step, so in training the step goes on until its backward.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._recorder, self._outside = folder, Recorder(), OutsideGraphs()
        self._uncompiled: list[str] = []
        self._called: set[object] = set()
        self._awaits_backward = self._replays = False
        self._thread: int | None = None
        self._recording: Recording | None = None
        self._wall: WallTime | None = None
        self._schedule = self._steps()
        self._watching = contextlib.ExitStack()
        self._watching.enter_context(self._outside.watching_breaks())
        atexit.register(self.finish)

    def compile_module(self, module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
        """Compiles a graph from Dynamo so that its calls are seen. Measuring starts anew."""
        if self._recorder.is_idle or is_compiling_ahead_of_time():
            return compile_module(module, inputs, options)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UnwritableFolder(f"fxfuser cannot make the folder in FXFUSER_PROFILE: {error}") from error
        if self._thread in (None, threading.get_ident()):
            self._schedule.close()
            self._schedule, self._recording, self._wall = self._steps(), None, None
        self._replays |= options.replays
        compiled = compile_module(module, inputs, options, self._recorder.runner, self._uncompiled.append)

        @functools.wraps(compiled)
        def run(*args: Any) -> Any:
            if self._recorder.is_idle or not self._is_in_the_loop():
                return compiled(*args)
            self._before_call(run, args)
            results = compiled(*args)
            if nodes := _autograd_nodes(results):
                self._awaits_backward = True
                for node in nodes:
                    node.register_prehook(self._note_backward)
            return results

        return run

    def _is_in_the_loop(self) -> bool:
        """Whether a step can begin here. A profiler belongs to its thread, and a capture allows no waiting."""
        self._thread = self._thread or threading.get_ident()
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return self._thread == threading.get_ident() and not is_capturing and not is_in_backward()

    def _note_backward(self, gradients: Any) -> None:
        self._awaits_backward = False

    def _before_call(self, graph: object, args: Sequence[Any]) -> None:
        if graph in self._called and not (self._awaits_backward and _autograd_nodes(args)):
            self._called.clear()
            if not next(self._schedule, False):
                self.finish()
        self._called.add(graph)

    def _steps(self) -> Generator[bool, None, None]:
        """Starts when a step has compiled, and yields for each further step that it lets run."""
        recorder, device = self._recorder, self._recorder.device()
        is_gpu = device.type == "cuda"
        if is_gpu:
            yield from itertools.repeat(True, _WARM_UP_STEPS - 1)
            torch.cuda.synchronize(device)
            recorder.seconds_in_graphs, start = 0, time.perf_counter()
            yield from itertools.repeat(True, _TIMED_STEPS)
            torch.cuda.synchronize(device)
            seconds, scale = time.perf_counter() - start, 1e6 / _TIMED_STEPS
            self._wall = WallTime(scale * seconds, scale * recorder.seconds_in_graphs, self._replays)
        while is_profiler_on():  # The script's own.
            yield True
        with recorder.recording(device) as recording, contextlib.suppress(GeneratorExit):
            for _ in range(_RECORDED_STEPS if is_gpu else 1):
                with recorder.step(recording):
                    yield True
                self._recording = recording

    def finish(self) -> None:
        """Writes and prints the profile, once. If the script ends too soon, that has only estimates."""
        if self._recorder.is_idle:
            return
        self._recorder.is_idle = True
        self._watching.close()
        try:
            self._schedule.close()
            if self._called or self._recorder.ran or self._uncompiled:
                self._write(self._profile())
        except Exception as error:  # The script's own work matters more.
            log.info("the profile failed", exc_info=True)
            warn_once(UserWarning, f"fxfuser could not write its profile to {self._folder}: {error}")
        self._recording, self._recorder.ran = None, []

    def _profile(self) -> Profile:
        ran = [*dict.fromkeys(self._recorder.ran)]
        needed = _WARM_UP_STEPS + _TIMED_STEPS + _RECORDED_STEPS if self._recorder.device().type == "cuda" else 3
        too_soon = f"The script ended too soon, so these are estimates for each graph that ran. Give it {needed} steps."
        notes = [] if self._recording else [too_soon]
        breaks = self._outside.graph_breaks
        return Profile(self._recording, self._wall, is_worth_chunks, ran, notes, self._uncompiled, breaks)

    def _write(self, profile: Profile) -> None:
        paths = (self._folder / f"profile_{number}.txt" for number in itertools.count())
        path = claimed_file(paths, f"{profile}\n\n{profile.plan()}\n")
        profile.save(page := path.with_suffix(".html"))
        print(f"{profile}\n\nfxfuser has written this profile to {page}", file=sys.stderr)


def _autograd_nodes(values: Any) -> set[Any]:
    return {value.grad_fn for value in tree_leaves(values) if isinstance(value, torch.Tensor) and value.grad_fn}
