"""Picks the fastest of a launch's candidate kernels that gives the default's results, and remembers it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxfuser.runtime import buffers
from fxfuser.runtime.kernel import Kernel, Variant
from fxfuser.runtime.launch_function import Runner
from fxfuser.runtime.program import Launch
from fxfuser.sizes import Symbol

# Takes a candidate, and whether its runs are timed.
RunnerOf = Callable[[Variant, bool], Runner]

_LEAST_GAIN = 0.02
_REMEMBERED_LAUNCHES = 4096
_COMPARED_AT_ONCE = 1 << 24
# Candidates sum in other orders. By the bytes of the coarsest float that a kernel reads or writes.
_TOLERANCE = {2: 2**-6, 4: 1e-4, 8: 1e-10}

_candidates: dict[Any, tuple[Variant, ...]] = {}
_winners: dict[Any, int] = {}
_lock = threading.RLock()


class Gpu:
    """All that tuning asks of a device. Imports wait, since the emulator needs none of the CUDA libraries."""

    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self._device, self.capability = device, (properties.major, properties.minor)
        self.name = f"{properties.name} with {properties.multi_processor_count} multiprocessors"
        self.is_capturing = torch.cuda.is_current_stream_capturing

    def compile(self, kernels: Sequence[Kernel]) -> None:
        from fxfuser.runtime.gpu.cubins import compile_together

        compile_together(kernels, self.capability)

    def times(self, runs: Sequence[Callable[[], object]], reset: Callable[[], None]) -> list[float]:
        from fxfuser.runtime.gpu.timing import median_times

        return median_times(runs, reset, self._device)


def gpu_of(device: torch.device) -> Gpu | None:
    return Gpu(device) if device.type == "cuda" else None


class Contest:
    """Among the candidates for one launch at some sizes. Equal launches, at sizes within a factor of two, share it."""

    def __init__(self, launch: Launch, default: Variant, values: Mapping[Symbol, int], gpu: Gpu) -> None:
        self._launch, self._gpu, same_work = launch, gpu, (default, *values.items())
        with _lock:
            if same_work not in _candidates:
                if len(_candidates) >= _REMEMBERED_LAUNCHES:
                    _candidates.clear()
                others = (variant for variant in launch.candidates(values) if variant != default)
                _candidates[same_work] = (default, *others)
            self.candidates = _candidates[same_work]
        self._key = ("winner", gpu.name, self.candidates, tuple(value.bit_length() for value in values.values()))

    def known_winner(self) -> Variant | None:
        from fxfuser.runtime.gpu import cache

        if len(self.candidates) == 1:
            return self.candidates[0]
        if self._key not in _winners:
            entry = cache.load(self._key, self._gpu.capability) or b""
            if not (entry.isdigit() and int(entry) < len(self.candidates)):
                return None
            _winners[self._key] = int(entry)
        return self.candidates[_winners[self._key]]

    def can_run(self, args: Sequence[Any]) -> bool:
        """A capture cannot be timed, and misaligned tensors would run other builds."""
        return not self._gpu.is_capturing() and buffers.are_aligned(args[: len(self._launch.tensors)])

    def winner(self, args: Sequence[Any], runner_of: RunnerOf, report: Callable[[str], None]) -> Variant:
        from fxfuser.runtime.gpu import cache

        with _lock:
            if known := self.known_winner():
                return known
            with contextlib.suppress(Exception):  # A kernel that fails here fails again below, and is reported.
                self._gpu.compile([variant.kernel for variant in self.candidates])
            times = self._times(args, runner_of, report)
            fastest = min(times, key=times.__getitem__)
            _winners[self._key] = position = fastest if times[fastest] < times[0] * (1 - _LEAST_GAIN) else 0
            cache.store(self._key, self._gpu.capability, str(position).encode())
            return self.candidates[position]

    def _times(self, args: Sequence[Any], runner_of: RunnerOf, report: Callable[[str], None]) -> dict[int, float]:
        kernel = self.candidates[0].kernel
        expected, trial = (_Trial(self._launch, kernel, args) for _ in range(2))
        floats = [t.itemsize for t in buffers.flattened(args[: len(self._launch.tensors)]) if t.is_floating_point()]
        tolerance = _TOLERANCE[min(floats, default=4)]
        expected.run_afresh(runner_of(self.candidates[0], False))
        runners = {0: runner_of(self.candidates[0], True)}
        for position, variant in enumerate(self.candidates[1:], 1):
            try:
                trial.run_afresh(runner_of(variant, False))
            except Exception as error:
                report(f"drops a candidate for {kernel.name}, which failed with {type(error).__name__}: {error}")
                continue
            if all(_agree(*pair, tolerance) for pair in zip(trial.written, expected.written, strict=True)):
                runners[position] = runner_of(variant, True)
            else:
                report(f"drops a candidate for {kernel.name}, whose results differ from the default kernel's")
        del expected
        runs = [functools.partial(runner, *trial.args) for runner in runners.values()]
        return dict(zip(runners, self._gpu.times(runs, trial.undo_updates), strict=True))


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
        """Before each run, or a tensor of indices that is updated would drift out of range."""
        for copy, real in self._updated:
            copy.copy_(real)

    def run_afresh(self, runner: Runner) -> None:
        for copy in self._fresh:
            buffers.poisoned(copy)
        self.undo_updates()
        runner(*self.args)


def _agree(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    if not actual.is_floating_point():
        return torch.equal(actual, expected)
    for ours, theirs in zip(actual.split(_COMPARED_AT_ONCE), expected.split(_COMPARED_AT_ONCE), strict=True):
        # A sum that cancels to nearly zero is as uncertain as its typical neighbour.
        typical = theirs.abs().nan_to_num_(0, 0).mean(dtype=torch.float64).item()
        if not torch.allclose(ours, theirs, tolerance, tolerance * typical, equal_nan=True):
            return False
    return True
