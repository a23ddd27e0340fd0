"""Checks whole models against eager, then gives device time by kind, wall time and peak memory beside Inductor's.

    python -m benchmarks.models [group or name ...] [--top 12] [--json models.json] [--chart models.svg]
    python -m benchmarks.models --load models.json --chart models.svg     # needs no GPU

The default is the group `standard`. Each model has a process of its own, and all compile at once. Only one at a time
runs anything on the GPU, Inductor's own tuning included, and nothing is timed until all have compiled. Times are
medians of rounds in which the columns take turns.
"""

import argparse
import contextlib
import fcntl
import functools
import gc
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch._dynamo.callback import CallbackTrigger, callback_handler

from benchmarks.charts import draw_models
from benchmarks.floors import floor_milliseconds
from benchmarks.measuring import (
    fxfuser_backend,
    kernel_microseconds,
    machine,
    mismatches,
    refuse_debugging_options,
    wall_seconds,
)
from benchmarks.model_tables import model_tables
from benchmarks.networks import GROUPS, NETWORKS, build
from fxfuser.core.torch_internals import backward_compiled_with_forward
from fxfuser.inspection.report import Report

_SECONDS_IN_A_ROUND = 0.1
_WARM_UP_STEPS = 3  # The last of them replays a CUDA graph.


@contextlib.contextmanager
def exclusive_unless_compiling(path):
    """A lock on a file, which is given up while Dynamo and its backend work."""
    with open(path) as file:

        def lock(operation, event):
            if event.callback_trigger is CallbackTrigger.DYNAMO:
                fcntl.flock(file, operation)

        start = callback_handler.register_start_callback(functools.partial(lock, fcntl.LOCK_UN))
        end = callback_handler.register_end_callback(functools.partial(lock, fcntl.LOCK_EX))
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            callback_handler.remove_start_callback(start)
            callback_handler.remove_end_callback(end)


class Subject:
    """One model under eager and each compiler, in a process of its own."""

    def compile(self, name, options, lock_path):
        self.name, self.options, self.graphs = name, options, []
        # Loading cuBLAS and cuDNN should not keep the others from the GPU.
        tiny = build(name, options.device, tiny=True)
        tiny.step(tiny.fn)
        del tiny
        self.network = network = build(name, options.device, options.tiny)
        settings = {
            "fxfuser": {"backend": fxfuser_backend(self.graphs, network.mode)},
            "inductor": {"mode": network.mode},
        }
        self.runs = {c: torch.compile(network.fn, **settings[c]) for c in settings if c not in options.without}
        self.kept_bytes = {"eager": self._allocated()}
        for compiler, run in self.runs.items():
            before = self._allocated()
            with exclusive_unless_compiling(lock_path), backward_compiled_with_forward():
                wall_seconds(functools.partial(network.step, run), options.device, _WARM_UP_STEPS)
                self.kept_bytes[compiler] = self.kept_bytes["eager"] + self._allocated() - before
                torch.cuda.empty_cache()
        self.runs["eager"] = network.fn

    def _allocated(self):
        self.network.module.zero_grad()
        gc.collect()  # Tracing leaves cycles that hold tensors of the first call.
        return torch.cuda.memory_allocated() if self.options.device == "cuda" else 0

    def _peak_gib(self, label):
        """The weights, what this column keeps between steps, and the most that a step adds."""
        before = self._allocated()
        torch.cuda.reset_peak_memory_stats()
        self.network.step(self.runs[label])
        return (self.kept_bytes[label] + torch.cuda.max_memory_allocated() - before) / 2**30

    def _problems(self):
        @functools.cache
        def wider():
            torch.cuda.empty_cache()
            network = build(self.name, self.options.device, self.options.tiny).widened()
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                return network.observe(network.fn)

        # fxfuser is first, so that it cannot find a cache that another has already updated.
        observed = {label: self.network.observe(run) for label, run in self.runs.items()}
        expected = observed.pop("eager")
        # A loss is known no better than one rounding in the dtype that its model computes in.
        rounding = torch.finfo(self.network.dtype).eps / 2
        return {compiler: mismatches(tensors, expected, wider, rounding) for compiler, tensors in observed.items()}

    def measure(self):
        device, rounds = self.options.device, self.options.rounds
        result = {"problems": self._problems()}
        steps = {label: functools.partial(self.network.step, run) for label, run in self.runs.items()}
        repeats = {label: int(_SECONDS_IN_A_ROUND / wall_seconds(step, device, 1)) + 1 for label, step in steps.items()}
        samples = [{k: wall_seconds(steps[k], device, repeats[k]) for k in steps} for _ in range(rounds)]
        result["wall_ms"] = {label: statistics.median(sample[label] for sample in samples) * 1e3 for label in steps}
        if device == "cuda":
            result["peak_gib"] = {label: self._peak_gib(label) for label in steps}
        # Last, since a profiler slows every later launch.
        profiles = kernel_microseconds([*steps.values()] * rounds, device, 1)
        result["kernel_us"] = {}
        for k, label in enumerate(steps):
            middle = sorted(profiles[k :: len(steps)], key=lambda profile: profile.total())[rounds // 2]
            result["kernel_us"][label] = {kernel: round(time, 1) for kernel, time in middle.most_common()}
        if device == "cuda":
            result["floor_ms"] = floor_milliseconds(self.network)
        report = Report(self.graphs)
        result["launches"] = sum(partition.kind != "meta" for partition in report.partitions)
        result["our_kernels"] = sorted({kernel.name for kernel in report.kernels})
        result["left_to_pytorch"] = sorted(set(report.fallbacks))
        if not report.kernels:
            result["problems"]["fxfuser"].append("it made no kernel")
        return result

    def release(self):
        """Gives the GPU's memory to the models that are yet to be checked."""
        vars(self).clear()
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


_subject = Subject()


def _serve(method, *args):
    return getattr(_subject, method)(*args)


def measure_all(options):
    """Each name with its result, in turn."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Each model would start a process for each core.
    processes = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in options.names}
    with tempfile.NamedTemporaryFile() as lock:
        compiling = {name: processes[name].submit(_serve, "compile", name, options, lock.name) for name in processes}
        errors = {name: future.exception() for name, future in compiling.items()}
    for name, process in processes.items():
        error = errors[name] or (measured := process.submit(_serve, "measure")).exception()
        process.submit(_serve, "release").exception()  # Its exit could stall the driver while the next is timed.
        yield name, {"problems": {"fxfuser": [f"it raised {error.__cause__ or error}"]}} if error else measured.result()


def parse():
    groups = "\n".join(f"{group}: {', '.join(names)}" for group, names in GROUPS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=groups, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="name", default=["standard"], help="a group or a model, as below")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--top", type=int, default=0, help="also list this many kernels of each compiler, by time")
    parser.add_argument("--without", nargs="+", choices=["inductor"], default=[], help="a column to leave out")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tests the benchmark")
    parser.add_argument("--tiny", action="store_true", help="models that the emulator can run")
    parser.add_argument("--json", type=Path, help="write the results here, after each model")
    parser.add_argument("--chart", type=Path, help="draw them here, as SVG or PNG")
    parser.add_argument("--load", type=Path, help="show the results in this file, and measure nothing")
    options = parser.parse_args()
    options.names = list(dict.fromkeys(member for name in options.names for member in GROUPS.get(name, [name])))
    if unknown := set(options.names) - set(NETWORKS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    if options.device == "cuda" and not options.load and not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    return options


def main():
    options = parse()
    if options.load:
        results = json.loads(options.load.read_text())
    else:
        refuse_debugging_options()
        results, start = {"machine": machine(options.device), "models": {}}, time.monotonic()
        for name, result in measure_all(options):
            results["models"][name] = result
            print(f"{time.monotonic() - start:4.0f} s", name, *result["problems"]["fxfuser"][:1], file=sys.stderr)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    print(model_tables(results, options.top), flush=True)
    if options.chart:
        draw_models(results, options.chart)
    return int(any(model["problems"]["fxfuser"] for model in results["models"].values()))


if __name__ == "__main__":
    sys.exit(main())
