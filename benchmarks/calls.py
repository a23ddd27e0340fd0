"""Checks three small calls against eager, then gives their wall time for eager, Inductor and fxfuser on one GPU.

    python -m benchmarks.calls [--json FILE]

A time is that of many calls in a row and one wait for the GPU, divided by their number: the median of several
rounds, in which the five take turns. A last row times a graph of CPU tensors, which fxfuser leaves to PyTorch.
"""

import argparse
import functools
import json
import statistics

import torch
import torch.nn.functional as F

import fxfuser
from benchmarks.measuring import machine, refuse_debugging_options, wall_seconds
from benchmarks.tables import table

CALLS_PER_ROUND = 300
COMPILERS = {
    "Inductor": {},
    "fxfuser": {"backend": "fxfuser", "options": {"strict": True}},
    "Inductor, reduce-overhead": {"mode": "reduce-overhead"},
    "fxfuser, reduce-overhead": {"backend": "fxfuser", "options": {"strict": True, "mode": "reduce-overhead"}},
}


def add_relu(x, w):
    return (x + w).relu()


def views(x, w):
    return x.t()[1:], w.view(-1)


def twenty_layers(x, w):
    for _ in range(20):
        x = F.layer_norm(x @ w, w.shape[1:]).relu()
    return x


def median_microseconds(calls, args, rounds):
    bound = {label: functools.partial(call, *args) for label, call in calls.items()}
    samples = [
        {label: wall_seconds(call, "cuda", CALLS_PER_ROUND) for label, call in bound.items()} for _ in range(rounds)
    ]
    return {label: statistics.median(sample[label] for sample in samples) * 1e6 for label in calls}


@torch.no_grad()
def measure(fn, rounds):
    torch.manual_seed(0)
    args = torch.randn(2, 64, 64, device="cuda").unbind()
    if not fxfuser.explain(fn, *args).kernels and fn is not views:
        raise SystemExit(f"{fn.__name__}: fxfuser made no kernel")
    calls = {"eager": fn}
    for label, options in COMPILERS.items():
        calls[label] = torch.compile(fn, dynamic=False, fullgraph=True, **options)
        for _ in range(4):  # Later calls replay a CUDA graph.
            torch.testing.assert_close(calls[label](*args), fn(*args), atol=1e-3, rtol=1e-3)
    return median_microseconds(calls, args, rounds)


@torch.no_grad()
def measure_on_the_cpu(rounds):
    args = torch.randn(2, 64, 64).unbind()
    calls = {"eager": twenty_layers, "fxfuser": torch.compile(twenty_layers, **COMPILERS["fxfuser"])}
    torch.testing.assert_close(calls["fxfuser"](*args), twenty_layers(*args))
    return median_microseconds(calls, args, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", help="also write the times to this file")
    args = parser.parse_args()
    refuse_debugging_options()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    results = {fn.__name__: measure(fn, args.rounds) for fn in (add_relu, views, twenty_layers)}
    results["twenty_layers on the CPU"] = measure_on_the_cpu(args.rounds)
    labels = ["eager", *COMPILERS]
    rows = [[name, *(f"{times[k]:.1f}" if k in times else "" for k in labels)] for name, times in results.items()]
    print(f"{machine('cuda')}; wall time in µs", table(["call", *labels], rows), sep="\n\n")
    if args.json:
        with open(args.json, "w") as file:
            json.dump(results, file, indent=2)


if __name__ == "__main__":
    main()
