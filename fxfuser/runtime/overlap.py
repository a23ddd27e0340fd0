"""Notices arguments that share memory with one that a program updates."""

from collections.abc import Sequence

import torch

from fxfuser.runtime.buffers import extent


class ArgumentsOverlap(Exception):
    """Raised before the program has done anything. It was planned for arguments that do not overlap."""


def refuse_overlap(tensors: Sequence[torch.Tensor], facts: Sequence[tuple[int | None, bool, int]]) -> None:
    """`facts` has each tensor's bytes (None if they vary), whether it is updated, and its traced storage.

    Tensors that were traced on one storage are known to be apart, even where they interleave.
    """
    open_ranges: list[tuple[int, bool, int]] = []
    for start, position in sorted((tensor.data_ptr(), position) for position, tensor in enumerate(tensors)):
        size, is_updated, storage = facts[position]
        tensor = tensors[position]
        size = extent(tensor.shape, tensor.stride()) * tensor.itemsize if size is None else size
        if not (start and size):
            continue
        open_ranges = [entry for entry in open_ranges if entry[0] > start]
        if open_ranges and any((is_updated or updated) and storage != other for _, updated, other in open_ranges):
            raise ArgumentsOverlap
        open_ranges.append((start + size, is_updated, storage))
