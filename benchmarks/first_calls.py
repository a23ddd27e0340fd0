"""Times a model's first step, in a new process with empty caches, and again in a second process.

    python -m benchmarks.first_calls name ... [--cores 4] [--without inductor] [--saved]

The time includes importing the compiler, whose part is given in brackets. Each process has `--cores` cores to itself,
and as many run at once as fit. With `--saved`, a third process saves the function with `aot_compile`, and a fourth
loads and runs it, with empty caches and no Numba. That time leaves the imports out.
"""

import argparse
import functools
import importlib
import logging
import multiprocessing
import os
import queue
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from statistics import geometric_mean

import torch

from benchmarks.measuring import machine, mismatches, refuse_debugging_options, wall_seconds
from benchmarks.networks import NETWORKS, build
from benchmarks.tables import LABELS, table

CACHES = ("FXFUSER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def started(name, cores, caches, options):
    """Sets a new process up, and returns its network."""
    os.sched_setaffinity(0, cores)
    os.environ.update({variable: os.path.join(caches, variable) for variable in CACHES})
    os.environ.update(FXFUSER_STRICT="1", FXFUSER_CPU="emulator")
    network = build(name, options.device, options.tiny)
    network.step(network.fn)  # Starting cuBLAS and cuDNN is no part of compiling.
    return network


def timed_step(network, compiler, make, options):
    """The seconds of importing `compiler`, and then of a step through what `make()` gives. Its result is checked."""
    start = time.perf_counter()
    module = importlib.import_module("fxfuser" if compiler == "fxfuser" else "torch._inductor.compile_fx")
    importing, results = time.perf_counter() - start, []
    if compiler == "fxfuser":
        warnings.simplefilter("error", module.FallbackWarning)
    seconds = wall_seconds(lambda: results.append(network.step(make())), options.device, 1)
    if compiler == "fxfuser":
        if not module.runtime.building.build.cache_info().currsize:
            raise RuntimeError("fxfuser built no kernel")
        ours, eagers = {"result": results[0]}, {"result": network.step(network.fn)}
        if wrong := mismatches(ours, eagers, lambda: {"result": network.widened().step(network.fn)}, 1e-2):
            raise RuntimeError(wrong[0])
    return seconds, importing


def first_step(name, cores, folder, options, compiler):
    network = started(name, cores, folder, options)
    make = functools.partial(torch.compile, network.fn, backend=compiler, mode=network.mode)
    seconds, importing = timed_step(network, compiler, make, options)
    return seconds + importing, importing


def save(name, cores, folder, options):
    network = started(name, cores, folder, options)
    importlib.import_module("fxfuser")
    torch._dynamo.config.enable_aot_compile = True
    # A warning that transformers logs would break the graph, and torch cannot save its guards on Python objects.
    torch._dynamo.config.ignore_logging_functions.add(getattr(logging.Logger, "warning_once", print))
    logging.disable(logging.ERROR)  # Torch 2.11 fails to log that setting, and says so at length.
    settings = {"mode": network.mode or "default", "guard_filter_fn": torch.compiler.keep_tensor_guards_unsafe}
    compiled = torch.compile(network.fn, backend="fxfuser", fullgraph=True, options=settings)

    def compile_and_save(*args):
        function = compiled.aot_compile((args, {}))
        function.save_compiled_function(os.path.join(folder, "saved"), external_data={"module": network.module})
        return function(*args)

    network.step(compile_and_save)


def load(name, cores, folder, options):
    sys.modules["numba"] = None
    network = started(name, cores, os.path.join(folder, "empty"), options)

    def loaded(*args):  # Torch's guards take the grad mode and the autocast in which they are loaded.
        with open(os.path.join(folder, "saved"), "rb") as file:
            return torch.compiler.load_compiled_function(file, external_data={"module": network.module})(*args)

    return timed_step(network, "fxfuser", lambda: loaded, options)[0]


def in_new_processes(lanes, options, name, compiler):
    """The times of a cold and a warm start, and then that of a saved function if it is asked for."""
    steps = [functools.partial(first_step, compiler=compiler)] * 2
    steps += [save, load] if options.saved and compiler == "fxfuser" else []
    cores, results = lanes.get(), []
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for step in steps:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    results.append(process.submit(step, name, cores, folder, options).result())
    finally:
        lanes.put(cores)
    print(name, compiler, results, file=sys.stderr, flush=True)
    return [result for result in results if result]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", metavar="name", choices=NETWORKS, help="as for benchmarks.models")
    parser.add_argument("--cores", type=int, default=4)
    parser.add_argument("--without", nargs="+", choices=["inductor"], default=[], help="a column to leave out")
    parser.add_argument("--saved", action="store_true", help="also time loading a saved function")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tests the benchmark")
    parser.add_argument("--tiny", action="store_true", help="models that the emulator can run")
    options = parser.parse_args()
    refuse_debugging_options()

    cores, lanes = sorted(os.sched_getaffinity(0)), queue.Queue()
    for k in range(max(len(cores) // options.cores, 1)):
        lanes.put(cores[k * options.cores : (k + 1) * options.cores])
    compilers = [compiler for compiler in ("inductor", "fxfuser") if compiler not in options.without]
    with ThreadPoolExecutor(lanes.qsize()) as threads:
        jobs = {n: [threads.submit(in_new_processes, lanes, options, n, c) for c in compilers] for n in options.names}
    timed = {name: [time for job in futures for time in job.result()] for name, futures in jobs.items()}
    header = ["first step, s", *(f"{LABELS[c]}, {state}" for c in compilers for state in ("cold", "warm"))]
    rows = [
        [name, *("{:.1f} ({:.1f})".format(*time) if isinstance(time, tuple) else f"{time:.2f}" for time in times)]
        for name, times in timed.items()
    ]
    print(machine(options.device), table(header + ["saved"] * options.saved, rows), sep="\n\n")
    if "inductor" in compilers:
        cold, warm = (geometric_mean(times[2 + k][0] / times[k][0] for times in timed.values()) for k in (0, 1))
        print(f"\nIn geometric mean, fxfuser takes {cold:.2f} of Inductor's time cold, and {warm:.2f} warm.")


if __name__ == "__main__":
    main()
