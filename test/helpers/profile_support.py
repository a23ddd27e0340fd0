"""A made-up GPU under `profile`: the CPU's real recording, with kernels of given times added to it."""

import itertools

import torch

import fxfuser
from fxfuser.frontend import profiling, replay_planning
from fxfuser.inspection.costs import Rates
from fxfuser.inspection.profiling import rates
from fxfuser.inspection.profiling.profile import Profile
from fxfuser.inspection.profiling.recording import Recorder
from fxfuser.inspection.profiling.trace import MARK
from fxfuser.runtime.cudagraphs import replay
from fxfuser.runtime.program import Launch

from replay_support import StandIn

LIBRARY_OPS = ("aten::mm", "aten::addmm", "aten::sort")


def profile_on_a_made_up_gpu(monkeypatch, fn, *args, times, wall=None, bandwidth=1e3, matmul_rate=1e4):
    """`times` gives the microseconds of a kernel or of a library op, by its name, or None if its event is lost."""

    def with_kernels(recording, _, *rest):
        clock = itertools.count(0, 1e6)
        for op in [event for event in recording.events if event.get("cat") == "cpu_op"]:
            step = recording.visits[int(op["name"].removeprefix(MARK))].step if MARK in op["name"] else None
            name = step.name if isinstance(step, Launch) else op["name"] if op["name"] in LIBRARY_OPS else None
            if name and (microseconds := times(name)):
                links = {"External id": op["args"]["External id"], "device": None}
                kernel = {"cat": "kernel", "name": name, "ts": next(clock), "dur": microseconds, "args": links}
                recording.events.append(kernel)
        return Profile(recording, wall, *rest)

    monkeypatch.setattr(profiling, "Profile", with_kernels)
    monkeypatch.setattr(rates, "measure_rates", lambda *_: Rates(bandwidth, {torch.float32: matmul_rate}))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a made-up GPU")
    return fxfuser.profile(fn, *args)


def first_screen(report):
    return "\n".join(str(report).splitlines()[:40])


def take_the_cpu_for_a_gpu(monkeypatch):
    """Has steps warmed up, timed and replayed as on a GPU. The profiler then sees no kernel."""
    monkeypatch.setattr(Recorder, "device", lambda self: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    monkeypatch.setattr(replay, "recorder_on", lambda device: StandIn())
    monkeypatch.setattr(replay_planning, "can_record_on", lambda device: True)
