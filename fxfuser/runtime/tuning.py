"""Autotuning: finds the fastest of a launch's candidates that gives the right results, and remembers it."""

import functools
import json
import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from fxfuser.language.kernel import LIBRARY, Choice, Kernel, Variant
from fxfuser.runtime import buffers
from fxfuser.runtime.building import compile_side_by_side
from fxfuser.runtime.comparison import Differences, Tolerance, is_float8, pieces
from fxfuser.runtime.guards import Values
from fxfuser.runtime.launch_function import Runner
from fxfuser.runtime.program import Launch

log = logging.getLogger(__name__)

# Takes a candidate, and whether its runs are timed.
RunnerOf = Callable[[Choice, bool], Runner]

_LEAST_GAIN = 0.02
# Candidates sum in other orders. By the bytes of the coarsest float that a kernel reads or writes.
_TOLERANCE = {2: 2**-6, 4: 1e-4, 8: 1e-10}
# The share of a matmul's integer results that may be off by one, since a sum's last bit can decide how they round.
_ROUNDED_APART = 0.01


class TuningResult(NamedTuple):
    winner: int
    outcomes: list[float | str]
    """For each candidate, its milliseconds or why it was dropped."""


_results: dict[Any, TuningResult] = {}
_lock = threading.RLock()


def results_of(keys: Iterable[Hashable]) -> dict[Hashable, TuningResult]:
    """The results that this process has for any of `keys`, each that of a `TuningRun`."""
    return {key: _results[key] for key in keys if key in _results}


def remember(key: Hashable, result: TuningResult) -> None:
    """Takes a result from a saved program, unless this process has its own."""
    _results.setdefault(key, result)


class Benchmarker:
    """Compiles and times candidates on one GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.name = device, torch.cuda.get_device_name(device)
        self.is_capturing = torch.cuda.is_current_stream_capturing

    def compile(self, kernels: Sequence[Kernel]) -> None:
        compile_side_by_side(kernels, self._device)

    def times(self, runs: Sequence[Callable[[], object]], reset: Callable[[], None]) -> list[float]:
        from fxfuser.runtime.gpu.timing import median_times  # The emulator needs none of the CUDA libraries.

        return median_times(runs, reset, self._device)


def benchmarker_for(device: torch.device) -> Benchmarker | None:
    return Benchmarker(device) if device.type == "cuda" else None


class TuningRun:
    """Picks among the candidates of one launch, of which the first is the default.

    Equal launches on equal GPUs share the result, if their sizes lie between the same powers of two.
    """

    def __init__(self, launch: Launch, candidates: tuple[Choice, ...], values: Values, gpu: Benchmarker) -> None:
        self._launch, self.candidates, self._gpu = launch, candidates, gpu
        self._kernels = [candidate.kernel for candidate in candidates if isinstance(candidate, Variant)]
        magnitudes = tuple(value.bit_length() for value in values.values())
        self.key = ("tuning result", gpu.name, launch.target, candidates, magnitudes)

    @property
    def outcomes(self) -> dict[Choice, float | str]:
        """Each candidate's milliseconds, or why it was dropped. Empty until they have been timed."""
        return dict(zip(self.candidates, _results[self.key].outcomes, strict=True)) if self.key in _results else {}

    def known_winner(self) -> Choice | None:
        """Returns the winner if no timing is needed for that, as when an earlier process has left it on disk."""
        from fxfuser.runtime.gpu.compile import cache

        if len(self.candidates) == 1:
            return self.candidates[0]
        if self.key not in _results:
            if not (entry := cache.load(self.key, self._launch.target.capability)):
                return None
            _results[self.key] = TuningResult(*json.loads(entry))
        return self.candidates[_results[self.key].winner]

    def can_time(self, args: Sequence[Any]) -> bool:
        """Whether this call will do. A capture cannot be timed, and misaligned tensors would run other builds."""
        return not self._gpu.is_capturing() and buffers.are_aligned(args[: len(self._launch.tensors)])

    def winner(self, args: Sequence[Any], runner_of: RunnerOf, report: Callable[[str], None]) -> Choice:
        """Returns the winner, after checking and timing the candidates on copies of `args` if it is not known."""
        from fxfuser.runtime.gpu.compile import cache

        with _lock:
            if known := self.known_winner():
                return known
            self._gpu.compile(self._kernels)
            outcomes = self._measure(args, runner_of)
            for problem in (outcome for outcome in outcomes if isinstance(outcome, str)):
                report(f"drops a candidate for {self._kernels[0].name}: {problem}")
            times = {position: time for position, time in enumerate(outcomes) if not isinstance(time, str)}
            fastest = min(times, key=lambda position: times[position] * (1 if position else 1 - _LEAST_GAIN))
            log.info("%s: candidate %d wins, of these milliseconds: %s", self._launch.name, fastest, outcomes)
            _results[self.key] = TuningResult(fastest, outcomes)
            cache.store(self.key, self._launch.target.capability, json.dumps(_results[self.key]).encode())
            return self.candidates[fastest]

    def _measure(self, args: Sequence[Any], runner_of: RunnerOf) -> list[float | str]:
        """Times the candidates that agree with the reference: the library if that is one, or else the default."""
        expected, trial = (_Trial(self._launch, self._kernels[0], args) for _ in range(2))
        floats = [t.itemsize for t in buffers.flattened(args[: len(self._launch.tensors)]) if t.is_floating_point()]
        relative = _TOLERANCE[min(floats, default=4)]
        reference = LIBRARY if LIBRARY in self.candidates else self.candidates[0]
        expected.run_afresh(runner_of(reference, False))
        outcomes: dict[Choice, float | str] = {}
        for candidate in (candidate for candidate in self.candidates if candidate is not reference):
            try:
                trial.run_afresh(runner_of(candidate, False))
            except Exception as error:
                log.info("a candidate for %s failed", self._launch.name, exc_info=True)
                outcomes[candidate] = f"it failed with {type(error).__name__}: {error}"
                continue
            pairs = zip(trial.written, expected.written, strict=True)
            if not all(_agree(*pair, relative, _ROUNDED_APART if reference is LIBRARY else 0) for pair in pairs):
                outcomes[candidate] = f"its results differ from those of {reference.label or 'the default kernel'}"
        del expected
        sound = [candidate for candidate in self.candidates if candidate not in outcomes]
        runs = [functools.partial(runner_of(candidate, True), *trial.args) for candidate in sound]
        outcomes.update(zip(sound, self._gpu.times(runs, trial.undo_updates), strict=True))
        return [outcomes[candidate] for candidate in self.candidates]


class _Trial:
    """A launch's arguments, with a copy in place of each tensor that its kernel can write to."""

    def __init__(self, launch: Launch, kernel: Kernel, args: Sequence[Any]) -> None:
        self.args = list(args)
        self.written: list[torch.Tensor] = []
        self._fresh: list[torch.Tensor] = []
        self._updated: list[tuple[torch.Tensor, torch.Tensor]] = []
        for k, ref in enumerate(launch.tensors):
            if (pointer := kernel.parameters[k].pointer) and pointer.writable:
                copies = [self._copy(tensor, ref in launch.borrowed) for tensor in buffers.flattened([args[k]])]
                self.args[k] = copies if isinstance(args[k], list) else copies[0]

    def _copy(self, tensor: torch.Tensor, may_be_read: bool) -> torch.Tensor:
        real = tensor.as_strided((buffers.extent(tensor.shape, tensor.stride()),), (1,))
        self.written.append(copy := torch.empty_like(real))
        if may_be_read:
            self._updated.append((copy, real))
        else:
            self._fresh.append(copy)
        return copy.as_strided(tensor.shape, tensor.stride())

    def undo_updates(self) -> None:
        """Restores the updated tensors. Otherwise indices that a kernel updates would drift out of range."""
        for copy, real in self._updated:
            copy.copy_(real)

    def run_afresh(self, runner: Runner) -> None:
        for copy in self._fresh:
            buffers.poisoned(copy)
        self.undo_updates()
        runner(*self.args)


def _agree(actual: torch.Tensor, expected: torch.Tensor, relative: float, rounded_apart: float) -> bool:
    """Whether two flat results agree: floats within `relative`, and others but for a share that is one step off."""
    if not actual.is_floating_point() or is_float8(actual):
        step = Tolerance(0, 1)
        if is_float8(actual):
            limits = torch.finfo(actual.dtype)
            step, rounded_apart = Tolerance(limits.eps, limits.tiny * limits.eps), _ROUNDED_APART
        unequal = Differences(actual, expected, Tolerance()).count
        return unequal <= rounded_apart * len(actual) and not Differences(actual, expected, step).count
    for piece in pieces(len(actual)):
        # A sum that cancels to nearly zero is as uncertain as its typical neighbour.
        typical = expected[piece].abs().nan_to_num_(0, 0).mean(dtype=torch.float64).item()
        if Differences(actual[piece], expected[piece], Tolerance(relative, relative * typical)).count:
            return False
    return True
