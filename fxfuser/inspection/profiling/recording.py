"""Runs compiled graphs so that their steps can be recorded by torch's profiler."""

import contextlib
import functools
import json
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fxfuser.compiler import CompiledGraph
from fxfuser.core.torch_internals import has_storage, profiler_range, tree_leaves
from fxfuser.inspection.description import shape_text
from fxfuser.inspection.profiling.trace import MARK, STEP_BEGINS, STEP_ENDS, Event
from fxfuser.runtime.cudagraphs import replay
from fxfuser.runtime.program import Program, Step

# The profiler drops the device's events that seem to lie outside its session.
_CLOCK_SKEW_SECONDS = 0.005


class Seen(NamedTuple):
    """A tensor, as far as it can be noted without keeping it alive."""

    address: int
    bytes: int
    type: str
    is_parameter: bool = False


@dataclass
class Visit:
    """One run of a program's step, or with no `step`, the start of a whole graph."""

    program: Program
    step: Step | None
    tensors: list[Seen] = field(default_factory=list)
    """The step's results, or the graph's arguments."""
    number: int | None = None
    """The step's result, if that is a size."""


@dataclass
class Recording:
    """Some steps, as the profiler and the marks saw them."""

    device: torch.device
    events: list[Event] = field(default_factory=list)
    visits: list[Visit] = field(default_factory=list)
    """By the numbers of their marks."""
    graphs: list[list[CompiledGraph]] = field(default_factory=list)
    """Those that each step ran, in order."""
    bytes_before: list[int | None] = field(default_factory=list)
    """What was allocated as each step began. The CPU keeps no such count."""


class Recorder:
    """Stands between compiled graphs and their callers. It costs them next to nothing until it records."""

    def __init__(self) -> None:
        self.ran: list[CompiledGraph] = []
        """The graphs that have run since it was cleared. A replay of a CUDA graph goes unseen."""
        self.seconds_in_graphs = 0.0
        self._recording: Recording | None = None
        self.is_idle = False
        """Once this is set, it notes nothing."""

    def runner(self, graph: CompiledGraph) -> replay.Runner:
        plain, marked = graph.executable.run, functools.cache(lambda: graph.executable.marked(self._mark))

        def run(arguments: list[Any]) -> Any:
            if self.is_idle:
                return plain(arguments)
            self.ran.append(graph)
            if self._recording:
                with self._mark(graph.lowered.program, None) as tell:
                    tell(arguments)
                return marked()(arguments)
            start = time.perf_counter()
            results = plain(arguments)
            self.seconds_in_graphs += time.perf_counter() - start
            return results

        return run

    def device(self) -> torch.device:
        """The GPU of the first graph that has run on one, or else the CPU."""
        devices = (device for graph in self.ran for device in graph.rules.targets)
        return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))

    @contextlib.contextmanager
    def _mark(self, program: Program, step: Step | None) -> Iterator[Callable[[Any], None]]:
        recording, visit = self._recording or Recording(torch.device("cpu")), Visit(program, step)
        recording.visits.append(visit)

        def tell(result: Any) -> None:
            visit.number = result if type(result) is int else None
            visit.tensors = [_seen(value) for value in tree_leaves(result) if _has_memory(value, recording.device)]

        with profiler_range(f"{MARK}{len(recording.visits) - 1}"):
            yield tell

    @contextlib.contextmanager
    def recording(self, device: torch.device) -> Iterator[Recording]:
        """Runs the profiler, with CUDA graphs paused. The events are there once this has ended."""
        profiler, recording = torch.profiler.profile(profile_memory=True), Recording(device)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*clears events")  # That is about schedules, and this has none.
            profiler.start()
        self._recording = recording
        try:
            _settle(device)
            with replay.replays_paused():
                yield recording
            _settle(device)
        finally:
            self._recording = None
            profiler.stop()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "trace.json"
            profiler.export_chrome_trace(str(path))
            recording.events = json.loads(path.read_text("utf-8", "replace"), strict=False)["traceEvents"]

    @contextlib.contextmanager
    def step(self, recording: Recording) -> Iterator[None]:
        """Marks the ends of one step in `recording`. One that is cut short has no end, and does not count."""
        is_gpu = recording.device.type == "cuda"
        recording.bytes_before.append(torch.cuda.memory_allocated(recording.device) if is_gpu else None)
        self.ran = []
        with profiler_range(STEP_BEGINS):
            pass
        yield
        with profiler_range(STEP_ENDS):
            recording.graphs.append([*self.ran])


def _settle(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        time.sleep(_CLOCK_SKEW_SECONDS)


def _has_memory(value: Any, device: torch.device) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.device == device and has_storage(value)


def _seen(tensor: torch.Tensor) -> Seen:
    storage, type = tensor.untyped_storage(), f"{str(tensor.dtype).removeprefix('torch.')}{shape_text(tensor.shape)}"
    return Seen(storage.data_ptr(), storage.nbytes(), type, isinstance(tensor, torch.nn.Parameter))
