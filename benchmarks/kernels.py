"""Checks fxfuser against eager, then times eager, Inductor, fxfuser and the floor on one GPU.

    python -m benchmarks.kernels [pattern ...] [--json kernels.json] [--chart kernels.svg]
    python -m benchmarks.kernels --load kernels.json --chart kernels.svg     # needs no GPU

The cases are the workloads, plain and hard, and a sweep of row widths, such as sweep/softmax/bf16/4097. A time is the
device time of one call, summed over its kernels: the median of several rounds, in which the columns take turns. The
floor is one copy of as many bytes as it takes to read each input and write each output once, in each pass.
A last table sets each of our kernels' estimated time beside its measured one.

Processes compile side by side, but only one at a time runs anything on the GPU, Inductor's own tuning included.
"""

import argparse
import contextlib
import fcntl
import functools
import itertools
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.charts import draw_kernels
from benchmarks.hard_workloads import HARD_WORKLOADS
from benchmarks.measuring import fxfuser_backend, kernel_microseconds, machine, mismatches, refuse_debugging_options
from benchmarks.tables import kernel_tables
from benchmarks.workloads import DTYPES, ROW_OPS, WIDTHS, WORKLOADS, row_op
from fxfuser.core.torch_internals import backward_compiled_with_forward
from fxfuser.inspection.report import Report

POINTS = itertools.product(ROW_OPS, DTYPES, WIDTHS)
SWEEP = {"sweep/{}/{}/{}".format(*point): functools.partial(row_op, *point) for point in POINTS}
CASES = WORKLOADS | HARD_WORKLOADS | SWEEP
_BYTES_FOR_A_JOB = 4 << 30
_MOST_TRIES, _STEADY = 4, 1.04


class Compiled(Exception):
    """Ends a first call between compiling and running."""


def compile_without_running(work, backend, dynamic):
    may_run = False

    def holding_back(module, inputs):
        compiled = backend(module, inputs)

        def run(*args):
            if not may_run:
                raise Compiled
            return compiled(*args)

        return run

    fn = torch.compile(work.fn, backend=holding_back, dynamic=dynamic, fullgraph=True)
    with contextlib.suppress(Compiled), backward_compiled_with_forward():
        fn(*work.args)
    may_run = True
    return fn


def step(fn, args, seeds):
    """The results, and their gradients if there are `seeds`."""
    results = [leaf for leaf in tree_leaves(fn(*args)) if leaf is not None]
    leaves = [arg for arg in args if arg.requires_grad]
    return results, torch.autograd.grad(results, leaves, seeds) if seeds else ()


def observe(fn, args, seeds, dtype=None):
    """All that a step on copies of `args` leaves behind, by name."""
    args = [
        a.detach().to(dtype if a.is_floating_point() else None, copy=True).requires_grad_(a.requires_grad) for a in args
    ]
    results, gradients = step(fn, args, seeds)
    groups = {"result": results, "argument": args, "gradient": gradients}
    return {f"{kind} {k}": tensor.detach() for kind, group in groups.items() for k, tensor in enumerate(group)}


def floor_bytes(work, seeds, observed):
    """The backward pass reads the arguments again. A returned view costs nothing, and an update is a write."""
    after = [observed[f"argument {k}"] for k in range(len(work.args))]
    storages = {arg.untyped_storage().data_ptr() for arg in after}
    written = [tensor for tensor in observed.values() if tensor.untyped_storage().data_ptr() not in storages]
    written += [new for old, new in zip(work.args, after, strict=True) if not torch.equal(old, new)]
    read = (sum(arg.nbytes for arg in work.args) - work.unread_bytes) * (2 if seeds else 1)
    return read + sum(tensor.nbytes for tensor in (*seeds, *written)) - work.unwritten_bytes


def steadiest_rounds(calls, options):
    """Another process's work in the driver can slow the GPU for a while. Rounds that disagree are all made again."""
    tries = []
    while not tries or (len(tries) < _MOST_TRIES and tries[-1][0] > _STEADY):
        samples = kernel_microseconds([*calls.values()] * options.rounds, options.device, options.calls)
        rounds = {label: samples[k :: len(calls)] for k, label in enumerate(calls)}
        totals = [[sample.total() for sample in column] for column in rounds.values()]
        tries.append((max(max(column) / min(column) for column in totals), rounds))
    return min(tries, key=lambda attempt: attempt[0])[1]


def check_and_time(work, compiled, options):
    is_training = any(arg.requires_grad for arg in work.args)
    seeds = [torch.randn_like(result) for result in tree_leaves(work.fn(*work.args))] if is_training else []
    expected = observe(work.fn, work.args, seeds)
    wider = functools.cache(lambda: observe(work.fn, work.args, seeds, torch.float64))
    problems = {label: mismatches(observe(fn, work.args, seeds), expected, wider) for label, fn in compiled.items()}

    moved = floor_bytes(work, seeds, expected)
    source = torch.randint(256, (moved // 2,), dtype=torch.uint8, device=options.device)
    functions = {"eager": work.fn, **compiled}
    calls = {label: functools.partial(step, fn, work.args, seeds) for label, fn in functions.items()}
    calls["floor"] = functools.partial(torch.empty_like(source).copy_, source)
    for call in calls.values():
        call()
    rounds = steadiest_rounds(calls, options)
    return {
        "microseconds": {label: round(statistics.median(s.total() for s in r), 2) for label, r in rounds.items()},
        "kernels": {label: {name: round(t, 2) for name, t in rounds[label][-1].items()} for label in compiled},
        "floor_bytes": moved,
        "inductor_differs": problems.pop("inductor", []),
        "wrong": [f"{label}: {problem}" for label, found in problems.items() for problem in found],
    }


def measure(name, options, gpu):
    torch.compiler.reset()
    torch.manual_seed(0)
    with gpu():
        work = CASES[name](options.device, options.rows)
    graphs = {"fxfuser": [], "dynamic": []}
    backends = {"inductor": torch._dynamo.lookup_backend("inductor")} | {k: fxfuser_backend(graphs[k]) for k in graphs}
    labels = [label for label in backends if label not in options.without and (label != "dynamic" or name in WORKLOADS)]
    compiled = {label: compile_without_running(work, backends[label], label == "dynamic") for label in labels}
    with gpu():
        result = check_and_time(work, compiled, options)
    reports = {label: Report(graphs[label]) for label in graphs if label in labels}
    for report in reports.values():
        if report.fallbacks or not report.kernels:
            result["wrong"].append(f"not all in fxfuser's kernels: {report.fallbacks}")
    result["estimates"] = Counter()
    for kernel in reports["fxfuser"].kernels:
        result["estimates"][kernel.name] += round(kernel.estimated_microseconds, 2)
    return result


@contextlib.contextmanager
def exclusive(path, device):
    """A lock on a file, which a process that crashes gives up."""
    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
        torch.get_device_module(device).synchronize()
        torch.cuda.empty_cache()


def serve(parent, options, lock_path):
    """Measures the cases that it is sent. It ends after a failure, which may have spoilt its CUDA context."""
    # What is slow only the first time should not keep the others from the GPU.
    x = torch.randn(64, 64, device=options.device, requires_grad=True)
    tensors = observe(torch.sin, [x], [x.detach()])
    mismatches(tensors, tensors, None)
    kernel_microseconds([x.detach().sin], options.device, 1)
    parent.send(None)
    for name in iter(parent.recv, None):
        try:
            parent.send(measure(name, options, functools.partial(exclusive, lock_path, options.device)))
        except Exception:
            parent.send({"wrong": [traceback.format_exc(limit=-4)]})
            return


def measure_all(names, options):
    """Each name with its result, as they finish."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Each job would start a process for each core.
    context, waiting, busy = multiprocessing.get_context("spawn"), list(names), {}

    def start_job():
        near, far = context.Pipe()
        context.Process(target=serve, args=(far, options, lock.name)).start()
        busy[near] = None

    with tempfile.NamedTemporaryFile() as lock:
        for _ in range(min(options.jobs, len(names))):
            start_job()
        while busy:
            for job in multiprocessing.connection.wait(busy):
                name = busy.pop(job)
                try:
                    result = job.recv()
                except EOFError:
                    if name is None:
                        raise SystemExit("a job could not start") from None
                    result = {"wrong": ["its process died"]}
                if name is None or "microseconds" in result:
                    job.send(waiting[0] if waiting else None)
                    busy.update({job: waiting.pop(0)} if waiting else {})
                elif waiting:
                    start_job()
                if name:
                    yield name, result


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "patterns", nargs="*", metavar="pattern", help="only cases that match one; a regular expression"
    )
    parser.add_argument("--rows", type=int, default=16384, help="scales every case")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--calls", type=int, default=10, help="in each round")
    parser.add_argument(
        "--without", nargs="+", choices=["inductor", "dynamic"], default=[], help="columns to leave out"
    )
    parser.add_argument(
        "--jobs", type=int, help="processes; by default as many as the cores and the GPU's memory allow"
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tests the benchmark")
    parser.add_argument("--json", type=Path, help="write the results here, after each case")
    parser.add_argument("--chart", type=Path, help="draw them here, as SVG or PNG")
    parser.add_argument("--load", type=Path, help="show the results in this file, and measure nothing")
    options = parser.parse_args()
    options.names = [name for name in CASES if any(re.search(p, name) for p in options.patterns or [""])]
    if not options.names:
        parser.error(f"no case matches; the workloads are {', '.join(WORKLOADS | HARD_WORKLOADS)}")
    if options.device == "cuda" and not options.load:
        if not torch.cuda.is_available():
            parser.error("this benchmark needs a CUDA GPU")
        room = torch.cuda.get_device_properties().total_memory // _BYTES_FOR_A_JOB - 3
        options.jobs = options.jobs or max(1, min(len(os.sched_getaffinity(0)), room))
    options.jobs = options.jobs or 1
    return options


def main():
    options = parse()
    if options.load:
        results = json.loads(options.load.read_text())
    else:
        refuse_debugging_options()
        results, done, start = {"machine": machine(options.device), "rows": options.rows}, {}, time.monotonic()
        for name, result in measure_all(options.names, options):
            done[name] = result
            results["cases"] = {name: done[name] for name in options.names if name in done}
            seen = result.get("microseconds", ""), *result["wrong"]
            print(f"{time.monotonic() - start:4.0f} s {len(done)}/{len(options.names)}", name, *seen, file=sys.stderr)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    print(kernel_tables(results))
    if options.chart:
        draw_kernels(results, options.chart)
    return int(any(case["wrong"] for case in results["cases"].values()))


if __name__ == "__main__":
    sys.exit(main())
