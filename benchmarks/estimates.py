"""Prints each kernel's estimated time beside its measured one, and how far the two are apart over all.

    python -m benchmarks.estimates [pattern ...]

The cases are those of `benchmarks.kernels`, without the sweep unless a pattern asks for it. A time is the median device
time of several rounds. The constants in `fxfuser/lowering/timing/` are chosen to bring the ratios close to one.
"""

import argparse
import functools
import math
import re
import statistics
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.kernels import CASES, step
from benchmarks.measuring import fxfuser_backend, kernel_microseconds, machine, refuse_debugging_options
from fxfuser.inspection.report import Report

# A shorter kernel is mostly its launch, and may find its tensors in the L2 cache.
SHORTEST = 10


def compare(name, options):
    """A row for each kernel name of one case: its estimated and its measured microseconds, and its limit."""
    torch.compiler.reset()
    work, graphs = CASES[name](options.device, options.rows), []
    is_training = any(arg.requires_grad for arg in work.args)
    seeds = [torch.randn_like(result) for result in tree_leaves(work.fn(*work.args))] if is_training else []
    call = functools.partial(step, torch.compile(work.fn, backend=fxfuser_backend(graphs)), work.args, seeds)
    call()
    rounds = kernel_microseconds([call] * options.rounds, options.device, options.calls)
    estimated, limits = Counter(), {}
    for kernel in Report(graphs).kernels:
        estimated[kernel.name] += kernel.estimated_microseconds
        limits[kernel.name] = kernel.limited_by
    return [(name, k, estimated[k], statistics.median(each[k] for each in rounds), limits[k]) for k in estimated]


def spread(ratios):
    """Sums up the ratios of estimated to measured time."""
    errors = sorted(math.exp(abs(math.log(ratio))) for ratio in ratios)
    return (
        f"{len(ratios)} kernels of {SHORTEST} µs or more: estimated / measured is "
        f"{statistics.geometric_mean(ratios):.2f} in geometric mean, and runs from {min(ratios):.2f} to "
        f"{max(ratios):.2f}. Half are within a factor of {statistics.median_high(errors):.2f}, "
        f"and nine in ten within {errors[math.ceil(0.9 * len(errors)) - 1]:.2f}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["^(?!sweep)"], help="only cases that match one")
    parser.add_argument("--rows", type=int, default=16384, help="scales every case")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=5, help="in each round")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only prints the estimates")
    options = parser.parse_args()
    if not (names := [name for name in CASES if any(re.search(pattern, name) for pattern in options.patterns)]):
        parser.error("no case matches")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("measuring needs a CUDA GPU; --device cpu prints the estimates alone")
    refuse_debugging_options()
    print(f"{machine(options.device)}\n")
    print("| case | kernel | estimated µs | measured µs | ratio | limited by |\n| --- | --- | --: | --: | --: | --- |")
    ratios = []
    for case, kernel, estimated, measured, limit in (row for name in names for row in compare(name, options)):
        ratios += [estimated / measured] if measured >= SHORTEST else []
        cells = f"{measured:.1f} | {estimated / measured:.2f}" if measured else " | "
        print(f"| {case} | {kernel} | {estimated:.1f} | {cells} | {limit} |", flush=True)
    if ratios:
        print(f"\n{spread(ratios)}")


if __name__ == "__main__":
    main()
