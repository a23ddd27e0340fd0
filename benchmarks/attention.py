"""Checks `flex_attention`, forward and backward, against eager, then times its kernels beside Inductor's on one GPU.

    python -m benchmarks.attention [mask or row ...] [--without mma] [--json attention.json]
    python -m benchmarks.attention --load attention.json     # needs no GPU

A row is named by its mask, head size and length. Each has 16,384 tokens and a width of 1,024, in bfloat16. A time is
the device time of one call, summed over its kernels: the median of several rounds, in which the columns take turns.
Eager stores all the scores, so results are checked on the first head of the first sequence.
"""

import argparse
import functools
import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.jobs import gpu_lock, log, measure_all, most_jobs, tune_inductor_alone
from benchmarks.kernels import compile_without_running, observe
from benchmarks.measuring import fxfuser_backend, kernel_microseconds, machine, mismatches, refuse_debugging_options
from benchmarks.tables import table

TOKENS, WIDTH = 16384, 1024
MASKS = ["causal", "window", "alibi", "documents", "prefix", "soft_cap"]
TITLES = {"fxfuser": "fxfuser", "inductor": "Inductor", "mma": "fxfuser on `mma.sync`", "cudnn": "cuDNN"}
PASSES = ("forward", "backward")
_BYTES_FOR_A_JOB = 3 << 30

_prepared = {}


class Row(NamedTuple):
    mask: str
    size: int
    length: int

    def __str__(self):
        return f"{self.mask}_{self.size}x{self.length}"

    def flops(self, direction):
        """Of causal attention."""
        return (2 if direction == "forward" else 5) * TOKENS * WIDTH * self.length


_LENGTHS = {"causal": (1024, 4096, 16384), "window": (4096, 16384), "documents": (4096, 16384)}
ROWS = [
    Row(mask, size, length)
    for k, mask in enumerate(MASKS)
    for n, length in enumerate(_LENGTHS.get(mask, (2048, 8192)))
    for size in ((64, 128) if mask == "causal" else [(64, 128)[(k + n) % 2]])
]


class Work:
    """A row's function and its random arguments."""

    def __init__(self, row):
        torch.manual_seed(0)
        heads, length = WIDTH // row.size, row.length
        shape = TOKENS // length, length, heads, row.size
        *self.args, seed = (torch.randn(shape, dtype=torch.bfloat16, device="cuda").transpose(1, 2) for _ in range(4))
        self.args, self.seeds = [arg.requires_grad_() for arg in self.args], [seed.contiguous()]
        slopes = 2 ** torch.linspace(-1, -8, heads, device="cuda")
        documents = (torch.rand(length, device="cuda") < 1 / 1024).cumsum(0).int()
        keeps = {
            "window": lambda b, h, i, j: (j <= i) & (i - j < 1024),
            "documents": lambda b, h, i, j: (j <= i) & (documents[i] == documents[j]),
            "prefix": lambda b, h, i, j: (j <= i) | (j < length // 4 + 40),
        }.get(row.mask, lambda b, h, i, j: j <= i)
        self.mask = create_block_mask(keeps, None, None, length, length)
        self.score = {
            "alibi": lambda s, b, h, i, j: s + slopes[h] * (j - i),
            "soft_cap": lambda s, b, h, i, j: 30 * torch.tanh(s / 30),
        }.get(row.mask)

    def fn(self, q, k, v):
        return flex_attention(q, k, v, self.score, self.mask)


def by_cudnn(q, k, v):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def compiled(label, work):
    if label == "inductor":
        tune_inductor_alone()
        return compile_without_running(work, torch._dynamo.lookup_backend("inductor"), dynamic=False)
    with mock.patch("fxfuser.lowering.attention.tiles.Tiling.has_warpgroups", label == "fxfuser"):
        return compile_without_running(work, fxfuser_backend([]), dynamic=False)


def prepare(row, options):
    with gpu_lock.held():
        work = Work(row)
        torch.cuda.empty_cache()
    labels = [label for label in TITLES if label not in options.without and (label != "cudnn" or row.mask == "causal")]
    functions = {label: by_cudnn if label == "cudnn" else compiled(label, work) for label in labels}
    for fn in functions.values():
        with gpu_lock.held():
            observe(fn, work.args, work.seeds)
            torch.cuda.empty_cache()
    _prepared[row] = work, functions


def measure(row, options):
    work, functions = _prepared.pop(row)

    def first_head(tensors):
        return [tensor[:1, :1] for tensor in tensors]

    reference = functools.partial(observe, work.fn, first_head(work.args), first_head(work.seeds))
    expected, wider, wrong, calls = reference(), functools.cache(lambda: reference(torch.float32)), [], []
    for label, fn in functions.items():
        found = observe(fn, work.args, work.seeds)
        problems = mismatches(dict(zip(found, first_head(found.values()), strict=True)), expected, wider)
        wrong += [f"{TITLES[label]}: {problem}" for problem in problems]
        forward = functools.partial(fn, *work.args)
        calls += [forward, lambda forward=forward: torch.autograd.grad(forward(), work.args, work.seeds)]
    samples = kernel_microseconds(calls * (1 + options.rounds), "cuda", options.calls)[len(calls) :]
    torch.cuda.empty_cache()
    times = [statistics.median(s.total() for s in samples[k :: len(calls)]) for k in range(len(calls))]
    pairs = zip(functions, times[::2], times[1::2], strict=True)
    return {
        "microseconds": {label: {"forward": first, "backward": both - first} for label, first, both in pairs},
        "kernels": {label: dict(samples[2 * k + 1]) for k, label in enumerate(functions)},
        "wrong": wrong,
    }


def attention_tables(results):
    timed = {Row(*row["row"]): row["microseconds"] for row in results["rows"] if "microseconds" in row}
    labels = [label for label in ("fxfuser", "mma") if all({label, "inductor"} <= row.keys() for row in timed.values())]

    def speeds(times):
        return [times["inductor"][way] / times[label][way] for label in labels for way in PASSES]

    def both(values, digits=0):
        return " / ".join(f"{value:.{digits}f}" for value in values)

    def rates(row, times):
        return both(row.flops(way) / times[way] / 1e6 for way in PASSES)

    def cells(values):
        return [both(values[k : k + 2], 2) for k in range(0, len(values), 2)]

    lines = []
    for row, times in timed.items():
        own = [both(times[label].values()) if label in times else "" for label in ("fxfuser", "inductor")]
        peers = [rates(row, times[label]) if "cudnn" in times else "" for label in ("fxfuser", "cudnn")]
        lines.append([str(row), *own, *cells(speeds(times)), *peers])
    means = [*map(statistics.geometric_mean, zip(*map(speeds, timed.values()), strict=True))]
    header = ["forward / backward", "fxfuser, µs", "Inductor, µs", *(f"speed of {TITLES[label]}" for label in labels)]
    rows = [*lines, ["geometric mean", "", "", *cells(means), "", ""]]
    wrong = [f"WRONG: {Row(*row['row'])}: {text}" for row in results["rows"] for text in row["wrong"]]
    return "\n\n".join([results["machine"], table([*header, "our TFLOP/s", "cuDNN's"], rows), *wrong])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", metavar="name", default=MASKS, help=f"a mask, or one of {', '.join(map(str, ROWS))}")
    add("--without", nargs="+", choices=[*TITLES][1:], default=[])
    add("--rounds", type=int, default=3)
    add("--calls", type=int, default=3, help="in each round")
    add("--json", type=Path, help="write the results here, after each row")
    add("--load", type=Path, help="show the results in this file, and measure nothing")
    options = parser.parse_args()
    if unknown := set(options.names) - {*MASKS, *map(str, ROWS)}:
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    if options.load:
        results = json.loads(options.load.read_text())
    elif not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    else:
        refuse_debugging_options()
        options.device, options.jobs = "cuda", most_jobs("cuda", _BYTES_FOR_A_JOB)
        results = {"machine": machine("cuda"), "rows": []}
        rows = [row for row in ROWS if {row.mask, str(row)} & set(options.names)]
        for row, result in measure_all(rows, prepare, measure, options, lambda row: row.size > 64):
            results["rows"].append({"row": row} | result)
            log(f"{row}:", *(result[key] for key in ("microseconds", "wrong") if result.get(key)))
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    print(attention_tables(results))
    return int(any(row["wrong"] for row in results["rows"]))


if __name__ == "__main__":
    sys.exit(main())
