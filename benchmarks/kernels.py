"""Checks fxfuser against eager, then times eager, Inductor, fxfuser and a plain copy on one GPU.

    python -m benchmarks.kernels [name ...]

A time is the device time of one call, summed over its kernels: the median of several rounds, in which
the four take turns. The copy moves as many bytes as fxfuser's kernels read and write.
"""

import argparse
import json
import statistics

import torch
from torch.profiler import ProfilerActivity, profile

import fxfuser
from benchmarks.workloads import WORKLOADS

CALLS_PER_ROUND = 10


def checked(name, fn, args):
    """fxfuser's compiled function and its report, once it has given eager's results with its own kernels."""
    report = fxfuser.explain(fn, *(arg.clone() for arg in args))
    if report.fallbacks or not report.kernels:
        raise SystemExit(f"{name}: not all in fxfuser's kernels: {report.fallbacks}")
    compiled = torch.compile(fn, backend="fxfuser", dynamic=False, fullgraph=True, options={"strict": True})
    ours, eagers = ([arg.clone() for arg in args] for _ in range(2))
    torch.testing.assert_close((compiled(*ours), ours), (fn(*eagers), eagers), msg=lambda text: f"{name}: {text}")
    return compiled, report


def device_microseconds(call):
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(CALLS_PER_ROUND):
            call()
        torch.cuda.synchronize()
    on_device = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.device_time for event in on_device) / CALLS_PER_ROUND


def measure(name, rows, rounds):
    torch.manual_seed(0)
    fn, args = WORKLOADS[name]("cuda", rows)
    ours, report = checked(name, fn, args)
    inductor = torch.compile(fn, dynamic=False, fullgraph=True)
    source = torch.randint(256, ((report.bytes_read + report.bytes_written) // 2,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    calls = {
        "eager": lambda: fn(*args),
        "inductor": lambda: inductor(*args),
        "fxfuser": lambda: ours(*args),
        "copy": lambda: target.copy_(source),
    }
    for call in [*calls.values()] * 3:
        call()
    samples = [{label: device_microseconds(call) for label, call in calls.items()} for _ in range(rounds)]
    return {label: statistics.median(sample[label] for sample in samples) for label in calls}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--rows", type=int, default=16384, help="scales every workload")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", help="also write the times to this file")
    args = parser.parse_args()
    if unknown := set(args.names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; device time in µs\n")
    print("| workload | eager | Inductor | fxfuser | copy | speed / Inductor's |\n|---|--:|--:|--:|--:|--:|")
    results = {}
    for name in args.names or WORKLOADS:
        results[name] = times = measure(name, args.rows, args.rounds)
        cells = " | ".join(f"{time:.1f}" for time in times.values())
        print(f"| {name} | {cells} | {times['inductor'] / times['fxfuser']:.2f} |", flush=True)
    if args.json:
        with open(args.json, "w") as file:
            json.dump(results, file, indent=2)


if __name__ == "__main__":
    main()
