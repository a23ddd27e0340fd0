"""Times a block's training step under `thunder.jit`, with Thunder's torch and torch.compile executors and with ours.

    python -m benchmarks.thunder_executors [CASE ...] [--json FILE]

All three leave attention to Thunder's `sdpa` executor. Our results are first checked against eager's. A time is the
median of several rounds, in which the columns take turns.
"""

import argparse
import contextlib
import copy
import functools
import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.blocks import GPT2Block, LlamaBlock, build, training_step
from benchmarks.measuring import kernel_microseconds, machine, mismatches, refuse_debugging_options, wall_seconds
from benchmarks.tables import table
from fxfuser.thunder import explain

import thunder

# Block, width, heads, batch, tokens. The GPU waits for the host in the small ones.
CASES = {
    "gpt2": (GPT2Block, 768, 12, 32, 1024),
    "llama": (LlamaBlock, 2048, 32, 4, 2048),
    "gpt2_small": (GPT2Block, 768, 12, 1, 128),
    "llama_small": (LlamaBlock, 2048, 32, 1, 128),
}
EXECUTORS = {"torch": "torch", "torch.compile": "torchcompile", "fxfuser": "fxfuser"}
_SECONDS_IN_A_ROUND = 0.1
# Each case has a process of its own. For eager and for each executor, this holds a function that makes one step.
steps = {}


def prepare(name, options):
    """Compiles a case, and checks our results."""
    block, width, heads, batch, length = CASES[name]
    if options.tiny:
        width, heads, batch, length = 32, 4, 2, 8
    torch.manual_seed(0)
    model = build(block, width, heads, options.device, torch.bfloat16)
    x, seed = torch.randn(2, batch, length, width, device=options.device, dtype=torch.bfloat16).unbind()
    x = x.detach().requires_grad_()
    runs = {"eager": model}
    for label in (label for label in EXECUTORS if label not in options.without):
        runs[label] = thunder.jit(model, executors=["sdpa", EXECUTORS[label]], fxfuser_options={"strict": True})
    steps.update({label: functools.partial(training_step, model, run, x, seed) for label, run in runs.items()})

    def wider():
        wide = copy.deepcopy(model).float()
        return training_step(wide, wide, x.detach().float().requires_grad_(), seed.float())

    problems = mismatches(steps["fxfuser"](), steps["eager"](), wider)
    report = explain(runs["fxfuser"])
    if problems or report.fallbacks or not report.kernels:
        raise SystemExit(f"{name}: {'; '.join(problems) or report.summary()}")
    for step in steps.values():
        step()


def wall_milliseconds(options):
    def once(step):
        repeats = int(_SECONDS_IN_A_ROUND / wall_seconds(step, options.device, 2)) + 1
        return wall_seconds(step, options.device, repeats) * 1e3

    samples = [{label: once(step) for label, step in steps.items()} for _ in range(options.rounds)]
    return {label: statistics.median(sample[label] for sample in samples) for label in steps}


def peak_gib(step):
    """What a step needs beyond the memory that is held between steps."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - held) / 2**30


def measure(options):
    """A profiler slows every later launch in its process, so wall times come first."""
    figures = {"wall ms": wall_milliseconds(options)}
    if options.device == "cuda":
        figures["peak GiB"] = {label: peak_gib(step) for label, step in steps.items()}
        figures["kernel µs"] = dict(zip(steps, kernel_microseconds([*steps.values()], "cuda", 3), strict=True))
        figures["device ms"] = {label: times.total() / 1e3 for label, times in figures["kernel µs"].items()}
    return figures


def measure_all(names, options):
    """Cases compile side by side, and are then timed one at a time."""
    if len(names) == 1:
        prepare(names[0], options)
        return {names[0]: measure(options)}
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in names}
        for prepared in [process.submit(prepare, name, options) for name, process in processes.items()]:
            prepared.result()
        return {name: process.submit(measure, options).result() for name, process in processes.items()}


def main():
    refuse_debugging_options()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="sizes that the emulator can run")
    parser.add_argument("--without", action="append", default=[], choices=["torch", "torch.compile"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", help="also write the figures, and each kernel's time, to this file")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU, or --device cpu --tiny")

    results = measure_all(options.cases or [*CASES], options)
    print(machine(options.device))
    for title in ("wall ms", "device ms", "peak GiB") if options.device == "cuda" else ("wall ms",):
        rows = [[name, *(f"{value:.3f}" for value in figures[title].values())] for name, figures in results.items()]
        print(f"\n{table([title, *next(iter(results.values()))[title]], rows)}")
    if options.json:
        with open(options.json, "w") as file:
            json.dump(results, file, indent=2)


if __name__ == "__main__":
    main()
