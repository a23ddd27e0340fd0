"""Checks matmuls with int8, int4 and 2:4 sparse weights against eager, then times them on one GPU.

    python -m benchmarks.matmuls [--kinds int8 2:4] [--rows 1 16 4096] [--shapes 8192x8192] [--json matmuls.json]
    python -m benchmarks.matmuls --load matmuls.json     # needs no GPU

Activations are bfloat16, and a shape is the weight's N x K. A time is the device time of one call, summed over its
kernels: the median of several rounds, in which the contenders take turns. Calls rotate among copies of the weight
that fill the L2 cache several times over. Up to 16 rows, fxfuser must leave nothing to PyTorch.

Processes first compile all cases side by side. Once all are idle, they time their cases one at a time.
"""

import argparse
import functools
import itertools
import json
import statistics
import sys
import types
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.jobs import log, measure_all, most_jobs, tune_inductor_alone
from benchmarks.kernels import compile_without_running
from benchmarks.matmul_tables import FEW_ROWS, LABELS, matmul_tables
from benchmarks.measuring import fxfuser_backend, kernel_microseconds, machine, mismatches, refuse_debugging_options
from benchmarks.quantized import GROUP, KINDS
from fxfuser.inspection.report import Report

SHAPES = [(8192, 8192), (4096, 14336), (14336, 4096)]
ROWS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096]
OURS = ("fxfuser", "dynamic")
_CACHES_OF_WEIGHTS = 4
_MOST_COPIES = 256
_BYTES_FOR_A_JOB = 6 << 30

_prepared = {}
"""In a job's process: for each of its cases, the compiled functions, fxfuser's graphs and the others' refusals."""


class Case(NamedTuple):
    kind: str
    n: int
    k: int
    rows: int

    def __str__(self):
        return f"{self.kind} {self.n}x{self.k}, {self.rows} rows"

    def contenders(self, options):
        applies = {
            "dynamic": options.dynamic and self.rows > 1,  # Dynamo never takes a size of one as symbolic.
            "eager": self.rows > FEW_ROWS,
            "inductor": self.kind == "int8" and self.rows in options.inductor_rows,
            "cusparselt": self.kind == "2:4",
        }
        return [label for label in LABELS if applies.get(label, True) and label not in options.without]

    def operands(self, device):
        torch.manual_seed(0)
        layer = KINDS[self.kind](self.n, self.k, device)
        return torch.randn(self.rows, self.k, dtype=torch.bfloat16, device=device), layer


def weights_of(label, layer):
    """A new copy of what that contender reads."""
    if label == "cusparselt":
        return (torch.sparse.to_sparse_semi_structured(layer.dense),)
    return tuple(tensor.clone() for tensor in ((layer.dense,) if label == "cublas" else layer.stored))


def compiled_by_fxfuser(x, layer, graphs, options, is_dynamic):
    """If it tunes, it does so in its first call, which is left until the GPU is free."""
    if is_dynamic:
        x = x.new_zeros(options.dynamic, x.shape[1])
        torch._dynamo.maybe_mark_dynamic(x, 0)
    work = types.SimpleNamespace(fn=layer.fn, args=(x, *layer.stored))
    return compile_without_running(work, fxfuser_backend(graphs, options.mode), dynamic=False)


def prepare(case, options):
    warnings.filterwarnings("ignore", "The PyTorch API of SparseSemiStructuredTensor")
    x, layer = case.operands(options.device)
    functions, graphs, refusals = _prepared[case] = {}, {label: [] for label in OURS}, {}
    for label in case.contenders(options):
        if label in OURS:
            fn = compiled_by_fxfuser(x, layer, graphs[label], options, label == "dynamic")
        elif label == "inductor":
            tune_inductor_alone()
            fn = torch.compile(layer.fn, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True)
        else:
            fn = layer.fn if label == "eager" else F.linear
        try:
            if label not in OURS or options.mode == "default":
                fn(x, *weights_of(label, layer))
            functions[label] = fn
        except Exception as error:
            if label not in ("inductor", "cusparselt"):
                raise
            refusals[label] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    layer.fn(x.float(), *widened(layer.stored))  # Loading the check's kernels is slow too.


def widened(tensors):
    return [tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors]


def copies_to_rotate(weight_bytes, cache_bytes):
    return min(_MOST_COPIES, 1 + -(-_CACHES_OF_WEIGHTS * cache_bytes // weight_bytes))


def rotating(label, fn, x, layer):
    """A call that reads the next copy of the weight. Flushing the cache would leave it full of lines to write back."""
    read = layer.dense.nbytes if label == "cublas" else sum(tensor.nbytes for tensor in layer.stored)
    count = copies_to_rotate(read, torch.cuda.get_device_properties().L2_cache_size if x.is_cuda else 0)
    copies = itertools.cycle([weights_of(label, layer) for _ in range(count)])
    return lambda: fn(x, *next(copies))


def route(graphs):
    report = Report(graphs)
    return ("library" if report.fallbacks or not report.kernels else "kernel"), report.fallbacks


def measure(case, options):
    functions, graphs, refusals = _prepared.pop(case)
    x, layer = case.operands(options.device)
    calls = {label: rotating(label, fn, x, layer) for label, fn in functions.items()}
    expected = {"the result": layer.fn(x, *layer.stored)}
    wider = functools.cache(lambda: {"the result": layer.fn(x.float(), *widened(layer.stored))})
    problems = {label: mismatches({"the result": call()}, expected, wider) for label, call in calls.items()}
    samples = kernel_microseconds([*calls.values()] * options.rounds, options.device, options.calls)
    rounds = {label: samples[k :: len(calls)] for k, label in enumerate(calls)}
    routes = {}
    for label in (label for label in OURS if label in calls):
        routes[label], left = route(graphs[label][-1:])
        if len(graphs[label]) != 1:
            problems[label].append(f"it was compiled {len(graphs[label])} times")
        if case.rows <= FEW_ROWS and routes[label] != "kernel" and (label, options.mode) == ("fxfuser", "default"):
            problems[label].append(f"it left to PyTorch {', '.join(left)}")
    found = [(label, f"{LABELS[label]}: {problem}") for label in problems for problem in problems[label]]
    return {
        "microseconds": {label: round(statistics.median(s.total() for s in r), 2) for label, r in rounds.items()},
        "kernels": {label: {name: round(t, 2) for name, t in r[-1].items()} for label, r in rounds.items()},
        "routes": routes,
        "notes": [f"{LABELS[label]} refuses: {reason}" for label, reason in refusals.items()]
        + [text for label, text in found if label not in OURS],
        "wrong": [text for label, text in found if label in OURS],
    }


def shape(text):
    n, k = map(int, text.split("x"))
    if n < 1 or k < 1 or k % GROUP:
        raise argparse.ArgumentTypeError(f"N must be positive, and K a positive multiple of {GROUP}")
    return n, k


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--kinds", nargs="+", choices=KINDS, default=[*KINDS])
    add("--rows", nargs="+", type=int, default=ROWS)
    add("--shapes", nargs="+", type=shape, default=SHAPES, metavar="NxK")
    add("--without", nargs="+", choices=[label for label in LABELS if label not in OURS], default=[])
    add("--inductor-rows", nargs="+", type=int, default=[m for m in ROWS if m <= FEW_ROWS], help="it compiles slowly")
    add("--mode", choices=["default", "max-autotune-no-cudagraphs"], default="default", help="fxfuser's")
    add("--dynamic", type=int, nargs="?", const=8, metavar="ROWS", help="also time symbolic rows, traced at so many")
    add("--rounds", type=int, default=3)
    add("--calls", type=int, default=10, help="in each round")
    add("--jobs", type=int, help="processes; by default as many as the cores and the GPU's memory allow")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tests the benchmark")
    add("--json", type=Path, help="write the results here, after each case")
    add("--load", type=Path, help="show the results in this file, and measure nothing")
    options = parser.parse_args()
    if min(*options.rows, options.rounds, options.calls) < 1 or options.dynamic in (0, 1):
        parser.error("rows, rounds and calls must be positive, and symbolic rows are traced at two or more")
    if options.device == "cuda" and not options.load and not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    return options


def main():
    options = parse()
    if options.load:
        results = json.loads(options.load.read_text())
    else:
        refuse_debugging_options()
        options.jobs = options.jobs or most_jobs(options.device, _BYTES_FOR_A_JOB)
        points = itertools.product(options.rows, options.kinds, options.shapes)
        cases = list(dict.fromkeys(Case(kind, *size, rows) for rows, kind, size in points))
        results = {"machine": machine(options.device), "mode": options.mode, "cases": []}
        for case, result in measure_all(
            cases, prepare, measure, options, lambda c: "inductor" in c.contenders(options)
        ):
            results["cases"].append(case._asdict() | result)
            log(f"{case}:", *(result[key] for key in ("microseconds", "routes", "notes", "wrong") if result.get(key)))
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    print(matmul_tables(results))
    return int(any(case["wrong"] for case in results["cases"]))


if __name__ == "__main__":
    sys.exit(main())
