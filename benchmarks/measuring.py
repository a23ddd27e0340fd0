"""What the benchmarks share: the check of results, and the clocks."""

import itertools
import math
import os
import time
from collections import Counter, defaultdict
from statistics import fmean

import torch
from torch.profiler import ProfilerActivity, profile

# The relative tolerances of torch.testing.assert_close.
RTOL = {torch.float16: 1e-3, torch.bfloat16: 1.6e-2, torch.float32: 1.3e-6}
# The profiler drops events that seem to lie outside its session.
_CLOCK_SKEW = 0.005


def refuse_debugging_options():
    """This reads the environment itself, because importing fxfuser is part of a first call."""
    for variable in ("FXFUSER_CHECK_BOUNDS", "FXFUSER_VERIFY"):
        if os.environ.get(variable, "").lower() not in ("", "0", "false", "off"):
            raise SystemExit(f"{variable} is set, and the times would be those of its checks. Unset it.")


def fxfuser_backend(graphs, mode=None, disable=()):
    """The strict backend. It appends what it compiles to `graphs`, so that a fallback cannot go unseen."""
    # Importing a compiler is part of its first call.
    from fxfuser.core.options import read_options
    from fxfuser.frontend.aot import compile_module

    options = read_options(mode, {"strict": True} | ({"disable": disable} if disable else {}))
    return lambda module, inputs: compile_module(
        module, inputs, options, lambda g: graphs.append(g) or g.executable.run
    )


def norm(tensor, order=2):
    return torch.linalg.vector_norm(tensor, order, dtype=torch.promote_types(tensor.dtype, torch.float32)).item()


def mismatches(actual, expected, wider, scalar_rtol=0.0):
    """What is wrong with the named tensors `actual`, beside eager's. `wider()` gives eager's in a wider dtype.

    A tensor is right if each element is within `assert_close`'s tolerance, whose absolute part shrinks for small
    values. Sums that cancel depend on their order, so it is also right if it is as near to the wider result as that
    tolerance or twice eager's error, both in its worst element and as a whole. Eager's error in a single number is a
    single draw, which can be near zero by chance, so a scalar also gets `scalar_rtol`.
    """
    problems, exact = [], None
    for name, eagers in expected.items():
        ours = actual.get(name)
        if ours is None or (ours.shape, ours.dtype) != (eagers.shape, eagers.dtype):
            problems.append(f"{name} is missing, or has another shape or dtype")
        elif eagers.dtype not in RTOL:
            problems += [f"{name} differs in {count} elements"] if (count := (ours != eagers).sum().item()) else []
        else:
            rtol, atol = RTOL[eagers.dtype], 1e-5 * min(1, norm(eagers) / eagers.numel() ** 0.5)
            rtol = rtol if eagers.dim() else max(rtol, scalar_rtol)
            if not torch.allclose(ours.float(), eagers.float(), rtol, atol):
                exact = exact or wider()
                for order in (2, torch.inf):
                    error, eagers_error = (norm(t - exact[name], order) for t in (ours, eagers))
                    if not error <= max(2 * eagers_error, rtol * norm(exact[name], order)):
                        problems.append(f"{name} is off by {error:.3g} (norm {order}), and eager by {eagers_error:.3g}")
                        break
    return problems


def wall_seconds(call, device, repeats):
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def kernel_microseconds(calls, device, repeats):
    """For each of `calls`, its device time by kernel name. A CPU has no such clock, and gives wall time."""
    if device == "cpu":
        return [Counter(wall=wall_seconds(call, device, repeats) * 1e6) for call in calls]
    # One session serves all, since each takes long to start. A kernel that no call uses marks where a call ends.
    marker = torch.zeros(1, dtype=torch.int16, device=device)
    for _ in range(3):  # The profiler can lose events.
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            time.sleep(_CLOCK_SKEW)
            for call in calls:
                for _ in range(repeats):
                    call()
                marker.bitwise_not_()
            torch.cuda.synchronize()
            time.sleep(_CLOCK_SKEW)
        events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        spans = sorted((event.time_range.start, event.time_range.end, event.name) for event in events)
        parts = times_between_markers(without_overlaps(spans), repeats)
        if len(parts) == len(calls) and all(parts):
            return parts
    raise RuntimeError(f"the profiler saw {len(parts)} of {len(calls)} calls")


def without_overlaps(spans):
    """Each kernel's name and time. One that starts before those ahead of it have ended counts only from then on."""
    ends = itertools.accumulate((end for _, end, _ in spans), max, initial=-math.inf)
    return [(name, max(0, end - max(start, busy))) for (start, end, name), busy in zip(spans, ends, strict=False)]


def times_between_markers(events, repeats):
    """A kernel counts as often as one call launches it, so an event that was lost does not shorten the time.

    The last event is a marker.
    """
    parts, seen = [], defaultdict(list)
    for name, microseconds in events:
        if name == events[-1][0]:
            parts.append(+Counter({name: fmean(times) * round(len(times) / repeats) for name, times in seen.items()}))
            seen.clear()
        else:
            seen[name].append(microseconds)
    return parts


def machine(device):
    return f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}"
