"""Reads the profiler's events, in Chrome's trace format, and ties each kernel and allocation to what caused it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

Event = Mapping[str, Any]

MARK, STEP_BEGINS, STEP_ENDS = "fxfuser mark ", "fxfuser step begins", "fxfuser step ends"
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_DEVICE_TYPES = {"cpu": 0, "cuda": 1}


class Cause(NamedTuple):
    """What the host was doing at some time."""

    time: float
    mark: int | None = None
    """The number of the innermost mark, if it was running a graph."""
    ops: tuple[str, ...] = ()
    """The ops that it was inside, outermost first."""
    call: float | None = None
    """When the first of those began."""


class DeviceEvent(NamedTuple):
    name: str
    microseconds: float
    cause: Cause


class MemoryEvent(NamedTuple):
    address: int
    bytes: int
    """Negative for a block that is freed."""
    cause: Cause


@dataclass
class StepTrace:
    """The events of one step. Times are the host's, in microseconds."""

    start: float
    end: float
    marks: dict[int, tuple[float, float]] = field(default_factory=dict)
    on_device: list[DeviceEvent] = field(default_factory=list)
    memory: list[MemoryEvent] = field(default_factory=list)

    @property
    def device_microseconds(self) -> float:
        return sum(event.microseconds for event in self.on_device)


def read_trace(events: Sequence[Event], device: torch.device) -> list[StepTrace]:
    """Splits `events` into steps, and keeps those of `device`."""
    ops = [event for event in events if event.get("cat") == "cpu_op"]
    launches = [event for event in events if event.get("cat") in _LAUNCHES]
    memory = [event for event in events if event.get("name") == "[memory]" and _is_of(event["args"], device)]
    causes = {id(event): cause for event, cause in _causes([*ops, *launches, *memory])}
    begins, ends = (sorted(op["ts"] for op in ops if op["name"] == name) for name in (STEP_BEGINS, STEP_ENDS))
    steps = [*map(StepTrace, begins, ends)]

    def steps_at(time: float) -> Iterator[StepTrace]:
        return (step for step in steps if step.start <= time <= step.end)

    for op in (op for op in ops if op["name"].startswith(MARK)):
        for step in steps_at(op["ts"]):
            step.marks[int(op["name"].removeprefix(MARK))] = op["ts"], op["ts"] + op["dur"]
    for event in sorted(memory, key=lambda event: event["ts"]):
        for step in steps_at(event["ts"]):
            step.memory.append(MemoryEvent(event["args"]["Addr"], event["args"]["Bytes"], causes[id(event)]))
    # The op is the better witness: a launch is timed by another clock, which may be off.
    by_op = {op["args"].get("External id"): causes[id(op)] for op in ops if op["args"].get("External id")}
    by_launch = {launch["args"]["correlation"]: causes[id(launch)] for launch in launches}
    on_device = (e for e in events if e.get("cat") in _ON_DEVICE and e["args"].get("device") == device.index)
    for event, microseconds in _without_overlaps(on_device):
        links = event["args"]
        cause = by_op.get(links.get("External id")) or by_launch.get(links.get("correlation")) or Cause(event["ts"])
        for step in steps_at(cause.time):
            step.on_device.append(DeviceEvent(event["name"], microseconds, cause))
    return steps


def _is_of(allocation: Mapping[str, int], device: torch.device) -> bool:
    is_alike = allocation["Device Type"] == _DEVICE_TYPES[device.type]
    return is_alike and device.index in (None, allocation["Device Id"])


def _causes(events: Iterable[Event]) -> Iterator[tuple[Event, Cause]]:
    """Finds the marks and the ops around each event of the host. An op is around itself."""
    open_ops: dict[Any, list[tuple[float, Cause]]] = defaultdict(list)
    for event in sorted(events, key=lambda event: (event["ts"], -event.get("dur", 0))):
        start, name, stack = event["ts"], event["name"], open_ops[event["tid"]]
        while stack and stack[-1][0] <= start:
            stack.pop()
        cause = stack[-1][1]._replace(time=start) if stack else Cause(start)
        if event.get("cat") == "cpu_op":
            if name.startswith(MARK):
                cause = Cause(start, int(name.removeprefix(MARK)))
            elif "::" in name and not name.startswith(("autograd::", "torch::")):  # Else it is a range, and no op.
                cause = cause._replace(ops=(*cause.ops, name), call=cause.call if cause.ops else start)
            stack.append((start + event["dur"], cause))
        yield event, cause


def _without_overlaps(events: Iterable[Event]) -> Iterator[tuple[Event, float]]:
    """Gives each moment to one event: a kernel that starts early counts only once those ahead of it have ended."""
    busy_until = -math.inf
    for event in sorted(events, key=lambda event: event["ts"]):
        start = max(event["ts"], busy_until)
        busy_until = max(start, event["ts"] + event["dur"])
        yield event, busy_until - start
