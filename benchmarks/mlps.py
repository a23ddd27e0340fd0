"""Checks matmuls and the ops after them against eager and float64, then times them on one GPU.

    python -m benchmarks.mlps [group or row ...] [--without tuned] [--json mlps.json]
    python -m benchmarks.mlps --load mlps.json     # needs no GPU

The group `layers` is one layer and its activation, named by M x N x K; `saved` also returns the matmuls' own results.
The group `mlps` is an MLP's forward and backward, named by tokens x width x hidden size. A time is the device time of
one call, summed over its kernels: the median of several rounds, in which the columns take turns.

Processes first compile all rows side by side, and only one at a time runs anything on the GPU, Inductor's own tuning
included. The column `tuned`, which is Inductor's max-autotune, takes by far the longest to compile.

A script can add a column. Each process imports the script, so only the call of `main` goes behind the guard:

    mlps.COLUMNS["mine"] = mlps.Column("my kernel", ["layers"], lambda work, options: my_function)
    if __name__ == "__main__":
        sys.exit(mlps.main())
"""

import argparse
import functools
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.jobs import gpu_lock, log, measure_all, most_jobs, tune_inductor_alone
from benchmarks.kernels import compile_without_running, observe, step
from benchmarks.measuring import fxfuser_backend, kernel_microseconds, machine, mismatches, refuse_debugging_options
from benchmarks.tables import table

TUNING = "max-autotune-no-cudagraphs"
_BYTES_FOR_A_JOB = 4 << 30
_SHRINKING_ON_A_CPU = 64

_prepared = {}
"""In a job's process: for each of its rows, the work, and each column's function."""


class Row(NamedTuple):
    group: str
    activation: str
    tokens: int
    width: int
    hidden: int
    form: str = ""
    """Empty, or one of `saved`, `fp16` and `symbolic`."""

    def __str__(self):
        sizes = (self.hidden, self.width) if self.group == "layers" else (self.width, self.hidden)
        kind = "_".join(filter(None, ["mlp" * (self.group == "mlps"), self.activation, self.form]))
        return "{}_{}x{}x{}".format(kind, self.tokens, *sizes)


_LAYERS = [("tanh_gelu", 8192, 768, 3072), ("tanh_gelu", 32768, 1152, 4608)]
_LAYERS += [("swiglu", 8192, 2048, 8192), ("swiglu", 6144, 1024, 3072)]
_MLPS = [
    ("tanh_gelu", 8192, 768, 3072),
    ("gelu", 12608, 768, 3072, "fp16"),
    ("gelu", 4099, 1024, 4096),
    ("tanh_gelu", 32768, 1152, 4608),
    ("gelu", 16384, 2048, 8192),
    ("tanh_gelu", 2048, 4096, 16384),
    ("swiglu", 32768, 768, 2048),
    ("swiglu", 6144, 1024, 3072, "symbolic"),
    ("swiglu", 8191, 2048, 5632),
    ("swiglu", 4096, 4096, 14336),
]
ROWS = [Row("layers", *layer, form) for layer in _LAYERS for form in ("", "saved")]
ROWS += [Row("mlps", *mlp) for mlp in _MLPS]
GROUPS = ["layers", "mlps"]


class Work:
    """A row's function and its random arguments.

    Those are x; two weights, or a weight and a bias; and in an MLP, the last weight and any bias.
    """

    def __init__(self, row, device):
        self.row, self.is_gated, self.is_training = row, row.activation == "swiglu", row.group == "mlps"
        tokens, width, hidden = (size // (_SHRINKING_ON_A_CPU if device == "cpu" else 1) for size in row[2:5])
        shapes = [(hidden, width), (hidden, width) if self.is_gated else (hidden,)]
        if self.is_training:
            shapes += [(width, hidden)] if self.is_gated else [(width, hidden), (width,)]
        torch.manual_seed(0)
        random = functools.partial(
            torch.randn, dtype=torch.half if row.form == "fp16" else torch.bfloat16, device=device
        )
        parameters = [random(shape) / (shape[1] ** 0.5 if len(shape) == 2 else 1) for shape in shapes]
        self.args = [tensor.requires_grad_(self.is_training) for tensor in (random(tokens, width), *parameters)]
        self.seeds = [random(tokens, width)] if self.is_training else []
        if row.form == "symbolic":
            torch._dynamo.mark_dynamic(self.args[0], 0)

    def matmuls(self, x, *parameters):
        return [F.linear(x, weight) for weight in parameters if weight.dim() == 2]

    def fn(self, x, first, second, *last):
        if self.is_gated:
            products = F.linear(x, first), F.linear(x, second)
            hidden = F.silu(products[0]) * products[1]
        else:
            products = (F.linear(x, first, second),)
            hidden = F.gelu(products[0], approximate="tanh" if self.row.activation == "tanh_gelu" else "none")
        if last:
            return F.linear(hidden, *last)
        return (hidden, *products) if self.row.form == "saved" else hidden


class Column(NamedTuple):
    title: str
    groups: list[str]
    make: Callable
    """Takes a `Work` and the options, and gives a function of `work.args`, or None to leave the row out."""


def by_fxfuser(work, options, disable=()):
    return compile_without_running(work, fxfuser_backend([], options.mode, disable), dynamic=False)


def by_inductor(work, options, mode="default"):
    tune_inductor_alone()
    patches = torch._inductor.list_mode_options(mode)
    backend = functools.partial(torch._dynamo.lookup_backend("inductor"), config_patches=patches)
    return compile_without_running(work, backend, dynamic=False)


COLUMNS = {
    "cublas": Column("cuBLAS alone", ["layers"], lambda work, options: work.matmuls),
    "fxfuser": Column("fxfuser", GROUPS, by_fxfuser),
    "disabled": Column("pass disabled", GROUPS, functools.partial(by_fxfuser, disable=["fuse_epilogues"])),
    "inductor": Column("Inductor", GROUPS, by_inductor),
    "tuned": Column("Inductor max-autotune", ["mlps"], functools.partial(by_inductor, mode=TUNING)),
}
OURS = ("fxfuser", "disabled")


def prepare(row, options):
    with gpu_lock.held():
        work = Work(row, options.device)
    functions, failures = {}, {}
    for label, column in COLUMNS.items():
        try:
            if row.group in column.groups and label not in options.without and (fn := column.make(work, options)):
                with gpu_lock.held():
                    step(fn, work.args, work.seeds)
                    torch.cuda.empty_cache()
                functions[label] = fn
        except Exception as error:
            if label == "fxfuser":
                raise
            failures[label] = [f"it raised {type(error).__name__}: {str(error).strip()[:500]}"]
    _prepared[row] = work, functions, failures


def check(work, functions):
    expected = observe(work.fn, work.args, work.seeds)
    wider = functools.cache(lambda: observe(work.fn, work.args, work.seeds, torch.float64))
    checked = {label: fn for label, fn in functions.items() if label != "cublas"}
    return {label: mismatches(observe(fn, work.args, work.seeds), expected, wider) for label, fn in checked.items()}


def measure(row, options):
    work, functions, failures = _prepared.pop(row)
    with torch.compiler.set_stance("fail_on_recompile"):
        problems = failures | check(work, functions)
        calls = [functools.partial(step, fn, work.args, work.seeds) for fn in functions.values()]
        # The first round warms up.
        samples = kernel_microseconds(calls * (1 + options.rounds), options.device, options.calls)[len(calls) :]
    torch.cuda.empty_cache()
    rounds = {label: samples[k :: len(calls)] for k, label in enumerate(functions)}
    middles = {label: sorted(r, key=lambda sample: sample.total())[len(r) // 2] for label, r in rounds.items()}
    found = [(label, f"{COLUMNS[label].title}: {problem}") for label in problems for problem in problems[label]]
    return {
        "microseconds": {label: round(statistics.median(s.total() for s in r), 2) for label, r in rounds.items()},
        "rounds": {label: [round(sample.total(), 2) for sample in r] for label, r in rounds.items()},
        "kernels": {label: {name: round(t, 2) for name, t in sample.items()} for label, sample in middles.items()},
        "notes": [text for label, text in found if label not in OURS],
        "wrong": [text for label, text in found if label in OURS],
    }


def _table(group, rows, titles):
    times = {name: row["microseconds"] for name, row in rows.items()}
    labels = [label for label in titles if any(label in row for row in times.values())]
    # A mean over fewer rows could not be compared.
    complete = [label for label in labels if all(label in row for row in times.values())]
    means = {label: statistics.geometric_mean(row[label] for row in times.values()) for label in complete}

    def cell(row, label):
        if label not in row:
            return ""
        return f"{row[label]:.1f}" + ("" if label == "fxfuser" else f" ({row[label] / row['fxfuser']:.2f})")

    fused = [sum(kernel.startswith("wgmma_") for kernel in row["kernels"]["fxfuser"]) for row in rows.values()]
    lines = zip([*times.items(), ("geometric mean", means)], [*fused, ""], strict=True)
    cells = [[name, *(cell(row, label) for label in labels), count] for (name, row), count in lines]
    return table([group, *map(titles.get, labels), "`wgmma_` kernels"], cells)


def mlp_tables(results):
    rows = results["rows"]
    heading = (
        f"{results['machine']}, fxfuser in mode {results['mode']}. Device time in µs. "
        "In brackets is how many times as fast fxfuser is."
    )
    timed = {name: row for name, row in rows.items() if "microseconds" in row}
    groups = {group: {name: row for name, row in timed.items() if row["group"] == group} for group in GROUPS}
    notes = [
        f"{prefix}{name}: {text}"
        for key, prefix in (("notes", ""), ("wrong", "WRONG: "))
        for name, row in rows.items()
        for text in row.get(key, ())
    ]
    return "\n\n".join([heading, *(_table(g, groups[g], results["columns"]) for g in groups if groups[g]), *notes])


def parse():
    names = "\n".join(f"{group}: {', '.join(str(row) for row in ROWS if row.group == group)}" for group in GROUPS)
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=names, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="name", default=GROUPS, help="a group or a row, as below")
    add("--without", nargs="+", choices=[label for label in COLUMNS if label != "fxfuser"], default=[])
    add("--mode", choices=["default", TUNING], default="default", help="fxfuser's")
    add("--rounds", type=int, default=5)
    add("--calls", type=int, default=5, help="in each round")
    add("--jobs", type=int, help="processes; by default as many as the cores and the GPU's memory allow")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tests the benchmark, at tiny sizes")
    add("--json", type=Path, help="write the results here, after each row")
    add("--load", type=Path, help="show the results in this file, and measure nothing")
    options = parser.parse_args()
    if unknown := set(options.names) - {*GROUPS, *map(str, ROWS)}:
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    if min(options.rounds, options.calls) < 1:
        parser.error("rounds and calls must be positive")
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
        rows = [row for row in ROWS if {row.group, str(row)} & set(options.names)]
        titles = {label: column.title for label, column in COLUMNS.items()}
        results = {"machine": machine(options.device), "mode": options.mode, "columns": titles, "rows": {}}
        for row, result in measure_all(rows, prepare, measure, options, lambda row: row.group == "mlps"):
            results["rows"][str(row)] = row._asdict() | result
            log(f"{row}:", *(result[key] for key in ("microseconds", "notes", "wrong") if result.get(key)))
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    print(mlp_tables(results))
    return int(any(row["wrong"] for row in results["rows"].values()))


if __name__ == "__main__":
    sys.exit(main())
