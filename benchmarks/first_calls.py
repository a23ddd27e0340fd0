"""Times a model's first step, in a new process with empty caches, and again in a second process.

    python -m benchmarks.first_calls name ... [--cores 4] [--without inductor]

The time includes importing the compiler, whose part is given in brackets. Each process has `--cores` cores to itself,
and as many run at once as fit.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import queue
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch

from benchmarks.measuring import machine, refuse_debugging_options, wall_seconds
from benchmarks.networks import NETWORKS, build
from benchmarks.tables import LABELS, table

CACHES = ("FXFUSER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def first_step(name, compiler, cores, folder, options):
    """The seconds that it takes, and those of the import alone. This runs in the new process."""
    os.sched_setaffinity(0, cores)
    os.environ.update({variable: os.path.join(folder, variable) for variable in CACHES})
    network = build(name, options.device, options.tiny)
    network.step(network.fn)  # Starting cuBLAS and cuDNN is no part of compiling.
    start = time.perf_counter()
    module = importlib.import_module("fxfuser" if compiler == "fxfuser" else "torch._inductor.compile_fx")
    importing = time.perf_counter() - start
    if compiler == "fxfuser":
        os.environ.update(FXFUSER_STRICT="1", FXFUSER_CPU="emulator")
        warnings.simplefilter("error", module.FallbackWarning)
    compiled = torch.compile(network.fn, backend=compiler, mode=network.mode)
    wall_seconds(functools.partial(network.step, compiled), options.device, 1)
    seconds = time.perf_counter() - start
    if compiler == "fxfuser" and not module.runtime.building.build.cache_info().currsize:
        raise RuntimeError(f"fxfuser built no kernel of {name}")
    return seconds, importing


def cold_and_warm(lanes, options, name, compiler):
    cores, seconds = lanes.get(), []
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for _ in range(2):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    seconds.append(process.submit(first_step, name, compiler, cores, folder, options).result())
    finally:
        lanes.put(cores)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", metavar="name", choices=NETWORKS, help="as for benchmarks.models")
    parser.add_argument("--cores", type=int, default=4)
    parser.add_argument("--without", nargs="+", choices=["inductor"], default=[], help="a column to leave out")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tests the benchmark")
    parser.add_argument("--tiny", action="store_true", help="models that the emulator can run")
    options = parser.parse_args()
    refuse_debugging_options()

    cores, lanes = sorted(os.sched_getaffinity(0)), queue.Queue()
    for k in range(max(len(cores) // options.cores, 1)):
        lanes.put(cores[k * options.cores : (k + 1) * options.cores])
    compilers = [compiler for compiler in ("inductor", "fxfuser") if compiler not in options.without]
    with ThreadPoolExecutor(lanes.qsize()) as threads:
        timed = {n: [threads.submit(cold_and_warm, lanes, options, n, c) for c in compilers] for n in options.names}
    rows = [
        [n, *("{:.1f} ({:.1f})".format(*s) for each in futures for s in each.result())] for n, futures in timed.items()
    ]
    header = ["first step, s", *(f"{LABELS[c]}, {state}" for c in compilers for state in ("cold", "warm"))]
    print(machine(options.device), table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
