"""Checks two small calls against eager, then gives their wall time for eager, Inductor and fxfuser on one GPU.

    python -m benchmarks.calls [--json FILE]

A time is that of many calls in a row and one wait for the GPU, divided by their number: the median of several
rounds, in which the five take turns.
"""

import argparse
import json
import statistics
import time

import torch
import torch.nn.functional as F

import fxfuser

CALLS_PER_ROUND = 300
COMPILERS = {
    "Inductor": {},
    "fxfuser": {"backend": "fxfuser", "options": {"strict": True}},
    "Inductor, reduce-overhead": {"mode": "reduce-overhead"},
    "fxfuser, reduce-overhead": {"backend": "fxfuser", "options": {"strict": True, "mode": "reduce-overhead"}},
}


def add_relu(x, w):
    return (x + w).relu()


def twenty_layers(x, w):
    for _ in range(20):
        x = F.layer_norm(x @ w, w.shape[1:]).relu()
    return x


def wall_microseconds(fn, args):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS_PER_ROUND):
        fn(*args)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / CALLS_PER_ROUND * 1e6


@torch.no_grad()
def measure(fn, rounds):
    torch.manual_seed(0)
    args = torch.randn(2, 64, 64, device="cuda").unbind()
    if not fxfuser.explain(fn, *args).kernels:
        raise SystemExit(f"{fn.__name__}: fxfuser made no kernel")
    calls = {"eager": fn}
    for label, options in COMPILERS.items():
        calls[label] = torch.compile(fn, dynamic=False, fullgraph=True, **options)
        for _ in range(4):  # Later calls replay a CUDA graph.
            torch.testing.assert_close(calls[label](*args), fn(*args), atol=1e-3, rtol=1e-3)
    samples = [{label: wall_microseconds(call, args) for label, call in calls.items()} for _ in range(rounds)]
    return {label: statistics.median(sample[label] for sample in samples) for label in calls}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", help="also write the times to this file")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; wall time in µs\n")
    print(f"| call | eager | {' | '.join(COMPILERS)} |\n|---|{'--:|' * (len(COMPILERS) + 1)}")
    results = {}
    for fn in (add_relu, twenty_layers):
        results[fn.__name__] = times = measure(fn, args.rounds)
        print(f"| {fn.__name__} | {' | '.join(f'{time:.1f}' for time in times.values())} |", flush=True)
    if args.json:
        with open(args.json, "w") as file:
            json.dump(results, file, indent=2)


if __name__ == "__main__":
    main()
