"""Checks that a call's arguments lie in memory as the program expects, where Dynamo has no guard for that."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fxfuser.core.torch_internals import lie_at
from fxfuser.runtime.buffers import extent

# Of each tensor: its bytes (None if they vary), whether it is updated, and its traced storage.
Facts = Sequence[tuple[int | None, bool, int]]


class UnplannedArguments(Exception):
    """The arguments are not as traced. It is raised before the program has done anything, so eager can take over."""


def refuse_gaps(tensor: torch.Tensor) -> None:
    if tensor.storage_offset() or extent(tensor.shape, tensor.stride()) != tensor.numel():
        raise UnplannedArguments("at symbolic sizes, it returns a view of an updated argument that is itself a slice")


def refuse_offsets(tensors: Sequence[torch.Tensor], offsets: Sequence[int]) -> None:
    if any(tensor.storage_offset() != offset for tensor, offset in zip(tensors, offsets, strict=True)):
        raise UnplannedArguments("it addresses an argument's storage, in which that argument has moved")


def refuse_strides(tensor: torch.Tensor, strides: Sequence[int]) -> None:
    if any(size > 1 and a != b for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        raise UnplannedArguments("it updates an argument that has other strides than were traced")


class _Accepted(NamedTuple):
    """Where the tensors of the last call that was checked in full lay."""

    addresses: list[int]
    still: list[int]
    moving: list[int]
    """The tensors that are only read, and whose address or size has been seen to change."""
    starts: list[int]
    ends: list[int]
    """Of the updated tensors, in order. Each end is the furthest so far."""


class OverlapCheck:
    """A function that refuses tensors of which an updated one overlaps another.

    A model's weights and caches stay where they are, so most calls need to look only at its few inputs.
    """

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._has_fixed_sizes = all(size is not None for size, is_updated, _ in facts if is_updated)
        self._accepted: _Accepted | None = None

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        last = self._accepted
        if last and lie_at(tensors, last.addresses, last.still):
            for k in last.moving:
                start = tensors[k].data_ptr()
                before = bisect.bisect_left(last.starts, start + _nbytes(tensors[k], self.facts[k][0]))
                if before and last.ends[before - 1] > start:
                    break
            else:
                return
        starts = [*map(torch.Tensor.data_ptr, tensors)]
        _refuse_overlap(tensors, starts, self.facts)
        self._accepted = self._accepting(starts, last) if self._has_fixed_sizes else None

    def _accepting(self, addresses: list[int], last: _Accepted | None) -> _Accepted:
        moved = {*last.moving, *(k for k in last.still if last.addresses[k] != addresses[k])} if last else set()
        facts = [*enumerate(self.facts)]
        moving = {k for k, (size, is_updated, _) in facts if not is_updated and (size is None or k in moved)}
        ranges = sorted(
            (addresses[k], addresses[k] + size) for k, (size, is_updated, _) in facts if is_updated and size
        )
        ends = [*itertools.accumulate((end for _, end in ranges), max)]
        return _Accepted(addresses, [k for k, _ in facts if k not in moving], [*moving], [s for s, _ in ranges], ends)


def _nbytes(tensor: torch.Tensor, known: int | None) -> int:
    return extent(tensor.shape, tensor.stride()) * tensor.itemsize if known is None else known


def check_some(check: OverlapCheck, positions: Sequence[int], arguments: Sequence[Any]) -> None:
    """Makes a program's check, given all the program's arguments."""
    check([arguments[k] for k in positions])


def _refuse_overlap(tensors: Sequence[torch.Tensor], starts: list[int], facts: Facts) -> None:
    """Sweeps the tensors by address. Those traced on one storage are known to be apart, even if they interleave."""
    open_ranges: list[tuple[int, bool, int]] = []
    for start, position in sorted(zip(starts, range(len(starts)), strict=True)):
        size, is_updated, storage = facts[position]
        size = _nbytes(tensors[position], size)
        if not (start and size):
            continue
        open_ranges = [entry for entry in open_ranges if entry[0] > start]
        if open_ranges and any((is_updated or updated) and storage != other for _, updated, other in open_ranges):
            raise UnplannedArguments("it updates an argument that overlaps another")
        open_ranges.append((start + size, is_updated, storage))
