"""Reports a launch that goes wrong, in the terms of the user's program."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from fxfuser.core.sizes import Symbol, evaluate
from fxfuser.core.warnings import FallbackWarning, ModeWarning, warn_once
from fxfuser.language.kernel import Kernel, Variant
from fxfuser.runtime.debug.reproducer import Reproducer
from fxfuser.runtime.debug.verifying import Result, disagreement
from fxfuser.runtime.faults import VerificationError, add_lines
from fxfuser.runtime.launch_function import Runner
from fxfuser.runtime.program import Launch

_MOST_LINES = 8
CANNOT_BUILD = "fxfuser could not build a kernel, so its ops run in PyTorch."

_scripts: dict[str, str] = {}
"""Where the reproducer of each failure is. One serves all the kernels that fail alike."""


def _from(lines: Iterable[str]) -> list[str]:
    distinct = [f"from {line}" for line in dict.fromkeys(lines)]
    if len(distinct) <= _MOST_LINES:
        return distinct
    return [*distinct[:_MOST_LINES], f"and {len(distinct) - _MOST_LINES} more lines"]


def explained(launch: Launch, kernel: Kernel, fault: Exception) -> Exception:
    """Adds to a bad access the tensor and the user's lines that it concerns. In scratch memory that is all of them."""
    origins = launch.provenance
    if isinstance(fault, IndexError):
        return add_lines(fault, *_from(origins.indexing_lines))
    for parameter, origin in zip(kernel.parameters, origins.tensors, strict=False):
        if parameter.name == getattr(fault, "tensor", None):
            return add_lines(fault, f"{parameter.name} is {origin.description}", *_from(origin.lines))
    return add_lines(fault, *_from(origins.lines.values()))


def _results(launch: Launch, values: Mapping[Symbol, int]) -> list[Result]:
    def at_these_sizes(sizes: Sequence[Any]) -> tuple[int, ...]:
        return tuple(evaluate(size, values) for size in sizes)

    return [
        Result(
            store.name,
            launch.args.index(store.buffer),
            store.buffer.name == store.name,
            store.region and (*map(at_these_sizes, store.region[:2]), evaluate(store.region[2], values)),  # type: ignore[arg-type]
            store.spread,
        )
        for store in launch.stores
    ]


def verified(launch: Launch, variant: Variant, values: Mapping[Symbol, int], run: Runner, eager: Runner) -> Runner:
    """Wraps `run`, so that it raises `VerificationError` when its results differ from those of `eager`."""
    results = _results(launch, values)

    def run_verified(*args: Any) -> None:
        if launch.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            warn_once(ModeWarning, "fxfuser cannot verify the kernels that are captured in a CUDA graph")
            run(*args)
        elif found := disagreement(run, eager, args, results):
            lines = _from(launch.provenance.lines.values())
            problem = "\n  ".join([f"the kernel {variant.kernel.name} disagrees with eager: {found.text}", *lines])
            script = Reproducer(launch, variant, values, found.arguments, results, keeps_values=True).written(problem)
            raise VerificationError(f"{problem}\n{script}")

    return run_verified


def reporting_failure(
    launch: Launch, variant: Variant | None, values: Mapping[Symbol, int], failure: str, fallback: Runner
) -> Runner:
    """Wraps `fallback`, so that it warns at its first call. The reproducer needs that call's layouts."""
    is_reported = False

    def run(*args: Any) -> object:
        nonlocal is_reported
        if not is_reported:
            if failure not in _scripts:
                reproducer = Reproducer(launch, variant, values, args, _results(launch, values), keeps_values=False)
                _scripts[failure] = reproducer.written(failure)
            warn_once(FallbackWarning, f"{CANNOT_BUILD} {failure}\n{_scripts[failure]}")
            is_reported = True
        return fallback(*args)

    return run
