"""Finds the storages of fake values, which is how aliases are told apart."""

from collections.abc import Iterator
from typing import Any

import torch

from fxfuser.core.torch_internals import has_storage, storage_identity


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yields the tensors of a value, at any depth of lists and tuples."""
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, torch.Tensor):
        yield value


def is_strided(value: Any) -> bool:
    """Whether `value` is a tensor whose elements lie in one storage, at strides."""
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and value.layout is torch.strided and not value.is_nested and has_storage(value)


def storages_in(value: Any) -> set[int]:
    """The identities of the storages of the strided tensors in `value`."""
    return {storage_identity(tensor) for tensor in tensors_in(value) if is_strided(tensor)}
