"""Compares a kernel's result with a reference, for `verify` and for autotuning."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

# Temporaries are made for one piece at a time, so that a result that fills the GPU can still be compared.
_PIECE = 1 << 24


class Tolerance(NamedTuple):
    """An element may be off by `relative` times its magnitude, plus `absolute`."""

    relative: float = 0.0
    absolute: float = 0.0


def is_float8(tensor: torch.Tensor) -> bool:
    """Whether `tensor` holds float8, which like an integer is only ever rounded to, and never computed in."""
    return tensor.is_floating_point() and tensor.itemsize == 1


def pieces(length: int) -> Iterator[slice]:
    return (slice(start, start + _PIECE) for start in range(0, length or 1, _PIECE))


class Differences:
    """The elements of a result that lie outside the range of the references, by more than the tolerance.

    NaN equals NaN, and an infinity equals only itself.
    """

    def __init__(self, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> None:
        self._shape, self._tolerance = actual.shape, tolerance
        ours, theirs = _comparable(actual), _comparable(expected)
        found = (self._outside(ours[p], theirs[p], theirs[p]).nonzero()[:, 0] + p.start for p in pieces(len(ours)))
        self._places = torch.cat([*found])
        self._ours, self._theirs = ours[self._places], theirs[self._places]
        self._low = self._high = self._theirs

    @property
    def count(self) -> int:
        return len(self._places)

    def allow(self, possible: torch.Tensor) -> None:
        """Takes `possible` as one more reference."""
        values = _comparable(possible)[self._places]
        low, high = torch.fmin(self._low, values), torch.fmax(self._high, values)
        remain = self._outside(self._ours, low, high) & ~(self._ours.isnan() & values.isnan())
        kept = (tensor[remain] for tensor in (self._places, self._ours, self._theirs, low, high))
        self._places, self._ours, self._theirs, self._low, self._high = kept

    def _outside(self, ours: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
        relative, absolute = self._tolerance
        if not ours.is_floating_point():
            if not absolute:
                return (ours < low) | (ours > high)
            return (low.long() - ours.long() > absolute) | (ours.long() - high.long() > absolute)
        ours = ours.to(torch.promote_types(ours.dtype, torch.float32))
        slack = ours.abs().nan_to_num_(0, 0) * relative + absolute
        return ~(((ours + slack >= low) & (ours - slack <= high)) | (ours.isnan() & low.isnan()))

    def __str__(self) -> str:
        worst = (self._ours.double() - self._theirs.double()).abs().nan_to_num(torch.inf).argmax()
        place = [int(coordinate) for coordinate in torch.unravel_index(self._places[worst], self._shape)]
        return (
            f"differs in {self.count} of {self._shape.numel()} elements, most at {place}:"
            f" it is {self._ours[worst].item()}, and eager gives {self._theirs[worst].item()}"
        )


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    """Flattens `tensor`, in a dtype that torch can order."""
    if is_float8(tensor):
        return tensor.flatten().float()
    return tensor.flatten().long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor.flatten()
