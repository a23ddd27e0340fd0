"""The report that `profile` returns."""

from collections.abc import Iterable, Sequence

import torch

from fxfuser.compiler import CompiledGraph
from fxfuser.inspection.costs import costs_of, hold_to_rates, planned_calls
from fxfuser.inspection.graph_breaks import EagerOp, GraphBreak, eager_op_lines
from fxfuser.inspection.profiling import rates
from fxfuser.inspection.profiling.advice import advice_on
from fxfuser.inspection.profiling.allocations import memory_of_step
from fxfuser.inspection.profiling.attribution import Attribution
from fxfuser.inspection.profiling.findings import Findings, IsWorthChunks, WallTime
from fxfuser.inspection.profiling.recording import Recording
from fxfuser.inspection.profiling.text import headline, profile_text
from fxfuser.inspection.profiling.trace import StepTrace, read_trace
from fxfuser.inspection.report import Report
from fxfuser.inspection.viewer.overview import Overview

_ON_THE_CPU = "No GPU ran this step, so times are estimates for an H100, and memory is that of the CPU's tensors."
_NO_EVENTS = "The profiler saw no work on the GPU, so times are estimates. Another tool may be using CUPTI."
_WITHOUT_REPLAY = "The step was timed with CUDA graphs. Partitions and memory are from a step without them."
_CHECKED = "verify or check_bounds is on, so times and memory include their checks."


class Profile(Report):
    """A report with the time and the memory of one step.

    Of the recorded steps it takes the one with the median device time. With no recording it has only estimates, for
    the graphs that `ran`.
    """

    def __init__(
        self,
        recording: Recording | None,
        wall: WallTime | None,
        is_worth_chunks: IsWorthChunks,
        ran: Sequence[CompiledGraph] = (),
        notes: Iterable[str] = (),
        uncompiled: Iterable[str] = (),
        graph_breaks: Iterable[GraphBreak] = (),
        eager_ops: Iterable[EagerOp] = (),
    ) -> None:
        traces = read_trace(recording.events, recording.device) if recording else []
        order = sorted(range(len(traces)), key=lambda k: (traces[k].device_microseconds, k))
        chosen = order[len(order) // 2] if order else 0
        ran = recording.graphs[chosen] if recording and traces else ran
        super().__init__(ran, uncompiled, graph_breaks, eager_ops)
        found = self._found = Findings([], None, wall, None, self.graph_breaks, [*notes])
        if recording and traces:
            self._measure(recording, traces[chosen], recording.bytes_before[chosen])
        else:
            found.costs = costs_of(self._graphs, planned_calls(self._graphs))
        if any(graph.options.verify or graph.options.check_bounds for graph in ran):
            found.notes.append(_CHECKED)
        self.is_measured = found.gpu is not None
        """Whether the times come from a GPU. Otherwise they are estimates."""
        self.costs, self.memory = found.costs, found.memory
        self.device_microseconds, self.wait_microseconds = found.device_microseconds, found.wait_microseconds
        self.advice = advice_on(found, is_worth_chunks)

    def _measure(self, recording: Recording, trace: StepTrace, bytes_before: int | None) -> None:
        found, device = self._found, recording.device
        step = Attribution(trace, recording.visits, self._graphs, self.eager_ops)
        found.costs = costs_of(self._graphs, step.timings(), bool(trace.on_device), step.sizes(), step.outside_graphs())
        if device.type == "cpu":
            emulated = step.launches()  # What the emulator allocates, a GPU would keep in registers.
            trace.memory = [event for event in trace.memory if event.cause.mark not in emulated]
        found.memory = memory_of_step(step, bytes_before)
        if not trace.on_device:
            found.notes.append(_NO_EVENTS if device.type == "cuda" else _ON_THE_CPU)
            return
        found.gpu = torch.cuda.get_device_name(device)
        hold_to_rates(found.costs, rates.measure_rates(device, (row.work.dtype for row in found.costs)))
        if lost := step.lost_launches():
            found.notes.append(f"The profiler lost {lost} of our launches, so the device time is too low.")
        if found.wall and found.wall.replays:
            found.notes.append(_WITHOUT_REPLAY)

    def __str__(self) -> str:
        others = [*self.uncompiled, *eager_op_lines(self.eager_ops)[:1]]
        return profile_text(self._found, self.advice, self.fallbacks, others)

    def plan(self) -> str:
        """What `explain` prints."""
        return super().__str__()

    def _overview(self) -> Overview:
        return Overview(headline(self._found), self.costs, self.is_measured, self.advice, self.memory)
