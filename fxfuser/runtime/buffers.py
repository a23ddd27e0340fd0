"""The tensors that a program makes for its kernels."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from fxfuser.core.torch_internals import (
    current_stream_handle,
    empty_on_current_gpu,
    is_lazy,
    reinterpret,
    storage_users,
)
from fxfuser.language.primitives import VECTOR_BYTES

_tickets: dict[tuple[torch.device, int, int, int], torch.Tensor] = {}
_captured_tickets: ContextVar[dict[Any, torch.Tensor] | None] = ContextVar("captured tickets", default=None)


def extent(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 0 if 0 in sizes else sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)) + 1


def flattened(arguments: Sequence[Any]) -> list[Any]:
    """A launch's arguments, with the members of each table in its place."""
    return [
        item for argument in arguments for item in (argument if isinstance(argument, (list, tuple)) else [argument])
    ]


def are_aligned(arguments: Sequence[Any]) -> bool:
    return not any(tensor.data_ptr() % VECTOR_BYTES for tensor in flattened(arguments))


def allocate(
    sizes: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if offset:
        storage = torch.empty(offset + extent(sizes, strides), dtype=dtype, device=device)
        tensor = storage.as_strided(sizes, strides, offset)
    else:
        tensor = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    return poisoned(tensor) if device.type == "cpu" else tensor


def aligned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or a copy with the same strides if it does not start at a multiple of 16 bytes."""
    if are_aligned([tensor]):
        return tensor
    memory = tensor.as_strided((extent(tensor.shape, tensor.stride()),), (1,)).clone()
    return memory.as_strided(tensor.shape, tensor.stride())


def reuse_if_unshared(operand: torch.Tensor, sizes: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """A buffer on the memory of the dense `operand`, or a new one if anything but `operand` can see that memory.

    For a saved tensor, that may be a graph that is retained, a hook's copy of the reference, or a CUDA graph.
    """
    is_unshared = _holders(operand) == _SOLE_HOLDER
    storage = operand.untyped_storage()
    # A storage that cannot be resized is borrowed from another library or process.
    if is_unshared and storage.resizable() and storage.nbytes() == operand.nbytes:
        return reinterpret(operand, sizes, strides, 0)
    return allocate(sizes, strides, 0, operand.dtype, operand.device)


def _holders(tensor: torch.Tensor) -> tuple[int, int]:
    """Counts the tensors on a tensor's storage, and Python's references to that storage itself."""
    storage = tensor.untyped_storage()
    return storage_users(storage), sys.getrefcount(storage)


_SOLE_HOLDER = _holders(torch.empty(1, device="cpu"))


def poisoned(tensor: torch.Tensor) -> torch.Tensor:
    """Fills `tensor` with NaN or an odd number, so that old contents cannot pass for a result that was not written."""
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 113)


def scratch(length: int, dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """Returns the quickest function that allocates this much scratch memory."""
    if device.type == "cuda" and torch.cuda.device_count() == 1:
        return functools.partial(empty_on_current_gpu, (length,), (1,), dtype)
    return functools.partial(torch.empty, length, dtype=dtype, device=device)


def allocate_each(
    layouts: Sequence[tuple[Sequence[int], Sequence[int]]], dtype: torch.dtype, device: torch.device
) -> list[torch.Tensor]:
    return [allocate(sizes, strides, 0, dtype, device) for sizes, strides in layouts]


def apply_to_each(op: Callable[..., torch.Tensor], /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """Applies `op` to each member of the arguments that are lists."""
    count = next(len(arg) for arg in args if isinstance(arg, list))
    return [op(*(arg[k] if isinstance(arg, list) else arg for arg in args), **kwargs) for k in range(count)]


def one_result(op: Callable[..., Sequence[torch.Tensor]], position: int, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    return op(*args, **kwargs)[position]


def tensor_on(
    memory: torch.Tensor, dtype: torch.dtype, sizes: Sequence[int], strides: Sequence[int], offset: int
) -> torch.Tensor:
    return memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), offset, sizes, strides)


def tickets(count: int, which: int, device: torch.device) -> torch.Tensor:
    """Returns zeroed counters. A kernel leaves them zero, so the launches of one stream can share them."""
    is_plain = device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
    kept = _tickets if is_plain else _captured_tickets.get()
    if kept is None:
        return torch.zeros(count, dtype=torch.int32, device=device)
    count = 1 << (count - 1).bit_length()
    key = (device, current_stream_handle(device.index), count, which)
    if key not in kept:
        kept[key] = torch.zeros(count, dtype=torch.int32, device=device)
    return kept[key]


def forget_tickets() -> None:
    """Drops the shared counters, which a kernel that made a bad access may not have left at zero."""
    _tickets.clear()


@contextlib.contextmanager
def tickets_of_one_capture() -> Iterator[None]:
    """Lets the launches of one CUDA graph share their counters, so that the graph zeroes them only once."""
    token = _captured_tickets.set({})
    try:
        yield
    finally:
        _captured_tickets.reset(token)


def as_traced(
    tensor: torch.Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, name: str
) -> torch.Tensor:
    """Returns `tensor` with its values in memory, in its traced layout, or else a copy that has them so.

    A few ATen ops give other strides than they trace with. A custom op or a hook may give a lazily negated tensor.
    """
    if tensor.dtype is not dtype or tensor.shape != sizes:
        raise RuntimeError(f"{name} was traced as {dtype}{list(sizes)}, but is {tensor.dtype}{list(tensor.shape)}")
    actual = tensor.stride()
    is_laid_out = actual == strides or all(n < 2 or a == b for n, a, b in zip(sizes, actual, strides, strict=True))
    if (is_laid_out and not is_lazy(tensor)) or 0 in sizes:
        return tensor
    distinct = tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]
    copy = torch.empty_strided(distinct.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(distinct)
    return copy.as_strided(tensor.shape, strides)
