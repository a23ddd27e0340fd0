"""Runs a kernel beside its ops in eager, and says where their results differ by more than rounding explains."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fxfuser.core.torch_internals import storage_identity
from fxfuser.runtime.buffers import flattened, poisoned
from fxfuser.runtime.comparison import Differences, Tolerance, is_float8
from fxfuser.runtime.debug.rounding_noise import RoundingNoise, least_error, relative_error

log = logging.getLogger(__name__)

_NOISY_RUNS = 32
_SAMPLES = 4096


class Result(NamedTuple):
    """An argument that a launch writes to."""

    name: str
    position: int
    """Among the arguments."""
    is_new: bool = False
    """Whether nothing was in it before."""
    region: tuple[Sequence[int], Sequence[int], int] | None = None
    """The sizes, strides and offset of the part that is computed, if not all is."""
    spread: float = 0
    """As in `Stored`."""


class Disagreement(NamedTuple):
    text: str
    arguments: list[Any]
    """As they were before the kernel ran."""


@torch.no_grad()
def disagreement(
    kernel: Callable[..., object], eager: Callable[..., object], args: Sequence[Any], results: Sequence[Result]
) -> Disagreement | None:
    """Runs `kernel` on `args` and `eager` on copies, and describes the first of the `results` that differs."""
    _poison_new_results(args, results)
    before = _with_own_results(args, results)
    kernel(*args)

    def eagers(mode: contextlib.AbstractContextManager[Any]) -> list[torch.Tensor]:
        copies = _with_own_results(before, results)
        with mode:
            eager(*copies)
        return [part for result in results for part in _parts(copies, result)]

    ours = [(result, part) for result in results for part in _parts(args, result)]
    noise, plain = RoundingNoise(), contextlib.nullcontext()
    doubts = {k: _differences(ours[k][1], right, ours[k][0].spread) for k, right in enumerate(eagers(plain))}
    for run in range(_NOISY_RUNS + 1):
        doubts = {k: doubt for k, doubt in doubts.items() if doubt.count}
        if not doubts:
            return None
        try:
            possible = eagers(noise.start(run))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # Noise has made a divisor zero, say.
            log.debug("a run of eager with rounding noise failed", exc_info=True)
            continue
        for k, doubt in doubts.items():
            doubt.allow(possible[k])
    found = (Disagreement(f"{ours[k][0].name} {doubt}", before) for k, doubt in doubts.items() if doubt.count)
    return next(found, None)


def _poison_new_results(args: Sequence[Any], results: Sequence[Result]) -> None:
    """Overwrites new results, where the allocator may have left the right values. One that is an operand too stays."""
    users = Counter(storage_identity(value) for value in flattened(args) if isinstance(value, torch.Tensor))
    for tensor in flattened([args[result.position] for result in results if result.is_new]):
        if users[storage_identity(tensor)] == 1:
            poisoned(tensor)


def _with_own_results(args: Sequence[Any], results: Sequence[Result]) -> list[Any]:
    """Returns `args`, moved to copies of the storages that are written. Tensors that overlapped still do."""
    written = flattened([args[result.position] for result in results])
    storages = {storage_identity(tensor): tensor.untyped_storage() for tensor in written}
    copies = {identity: storage.clone() for identity, storage in storages.items()}

    def moved(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [*map(moved, value)]
        if not isinstance(value, torch.Tensor) or storage_identity(value) not in copies:
            return value
        layout = value.storage_offset(), value.shape, value.stride()
        return value.new_empty(0).set_(copies[storage_identity(value)], *layout)

    return moved(args)


def _parts(args: Sequence[Any], result: Result) -> list[torch.Tensor]:
    tensors = flattened([args[result.position]])
    if result.region is None:
        return tensors
    sizes, strides, offset = result.region
    return [tensor.as_strided(sizes, strides, tensor.storage_offset() + offset) for tensor in tensors]


def _differences(actual: torch.Tensor, expected: torch.Tensor, spread: float) -> Differences:
    if not actual.is_floating_point() or is_float8(actual):
        return Differences(actual, expected, Tolerance())
    relative = 2 * relative_error(actual.dtype)
    # A result that cancels to nearly zero is as uncertain as its neighbours.
    absolute = relative * _small_magnitude(expected.flatten()) + 2 * least_error(actual.dtype)
    differences = Differences(actual, expected, Tolerance(relative, absolute))
    if spread:
        sizes = expected.float().abs().nan_to_num_(0, 0)
        for sign in (1, -1):
            differences.allow((expected + sign * spread * (sizes.amax(-1, True) + sizes.mean())).to(expected.dtype))
    return differences


def _small_magnitude(values: torch.Tensor) -> float:
    """The first decile of the distinct magnitudes. A mask's huge number does not move it, however much it covers."""
    sample = values[:: len(values) // _SAMPLES | 1].abs().double()
    distinct = sample[sample.isfinite() & (sample > 0)].unique()
    return distinct[len(distinct) // 10].item() if len(distinct) else 0.0
