"""Launches a kernel that checks its bounds, waits for it, and raises the bad access that it has recorded."""

import ast
import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver

from fxfuser.core.torch_internals import current_stream_handle
from fxfuser.language.hopper import TensorMapType
from fxfuser.language.kernel import MOST_PARAMETER_BYTES, Kernel
from fxfuser.language.primitives import TableType
from fxfuser.runtime import buffers, faults
from fxfuser.runtime.gpu.access_record import FIRST_EXTENT, SHARED_SLOT, Problem, Record, first_slots
from fxfuser.runtime.gpu.context import InContext, result_of
from fxfuser.runtime.gpu.driver import LoadedKernel, new_stream
from fxfuser.runtime.tensor_maps import check_tensor_map

_EMPTY = [0] * len(Record._fields)
_alarms: dict[int, int] = {}
"""The address of each device's alarm, once a launch has been captured there."""
_captured: dict[int, list[tuple[int, Kernel, faults.Explainer]]] = defaultdict(list)
"""Each device's launches that a CUDA graph may replay, with the addresses of their records."""


class _Memory:
    """Device memory for the checks. It bypasses torch's allocator and any stream capture, so that neither changes."""

    def __init__(self, device_index: int) -> None:
        self._context, self._stream = InContext(device_index), new_stream(device_index)

    @contextlib.contextmanager
    def _unnoticed(self) -> Iterator[None]:
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self._context:
            before = result_of(*driver.cuThreadExchangeStreamCaptureMode(relaxed))
            try:
                yield
            finally:
                driver.cuThreadExchangeStreamCaptureMode(before)

    def holding(self, words: Sequence[int]) -> int:
        """Allocates memory that holds `words`. It is never freed, since a CUDA graph may read it at any later time."""
        with self._unnoticed():
            address = int(result_of(*driver.cuMemAlloc(8 * len(words))))
        self.write(address, words)
        return address

    def write(self, address: int, words: Sequence[int]) -> None:
        array = np.array(words, np.int64)
        with self._unnoticed():
            result_of(*driver.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self._stream))
            result_of(*driver.cuStreamSynchronize(self._stream))

    def take(self, address: int, count: int, stream: int) -> list[int] | None:
        """Waits for `stream`, and then reads and clears `count` words. Returns None if the first is zero."""
        array = np.zeros(count, np.int64)
        with self._unnoticed():
            result_of(*driver.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, stream))
            result_of(*driver.cuStreamSynchronize(stream))
        if not array[0]:
            return None
        self.write(address, [0] * count)
        return array.tolist()


_memory_of = functools.cache(_Memory)


@functools.cache
def _workspace(device_index: int, thread: int) -> int:
    """The address of a host thread's memory for checks. It waits for each launch, so the next can reuse that."""
    return _memory_of(device_index).holding([0] * (FIRST_EXTENT + MOST_PARAMETER_BYTES // 8))


class CheckedKernel:
    """A loaded kernel that checks its bounds. Outside a capture, a call waits for it and raises what it found."""

    def __init__(self, kernel: Kernel, device_index: int) -> None:
        self._kernel, self._device_index, self._loaded = kernel, device_index, LoadedKernel(kernel, device_index)

    def __call__(
        self,
        blocks: int,
        tensors: Sequence[Any],
        numbers: Sequence[Any] = (),
        explained: faults.Explainer = faults.unexplained,
    ) -> None:
        device, memory = self._device_index, _memory_of(self._device_index)
        for parameter, argument in zip(self._kernel.parameters[len(tensors) :], numbers, strict=True):
            if isinstance(parameter.type, TensorMapType):
                try:
                    check_tensor_map(parameter.name, parameter.type, argument, tensors[argument.tensor])
                except faults.KernelFault as error:
                    raise explained(error) from None
        extents = [buffers.extent(tensor.shape, tensor.stride()) for tensor in buffers.flattened(tensors)]
        with torch.cuda.device(device):
            is_captured = torch.cuda.is_current_stream_capturing()
        if is_captured:
            alarm = _alarms.get(device) or _alarms.setdefault(device, memory.holding([0]))
            checks = memory.holding([*_EMPTY, alarm, *extents])
            _captured[device].append((checks, self._kernel, explained))
            self._loaded(blocks, tensors, [*numbers, checks])
            return
        raise_bad_access_of_graphs(device)
        checks = _workspace(device, threading.get_ident())
        memory.write(checks, [*_EMPTY, checks, *extents])  # Its record is its own alarm.
        self._loaded(blocks, tensors, [*numbers, checks])
        if words := memory.take(checks, len(_EMPTY), current_stream_handle(device)):
            buffers.forget_tickets()
            raise explained(_error(self._kernel, Record(*words)))


def raise_bad_access_of_graphs(device_index: int) -> None:
    """Raises the first bad access in a replayed CUDA graph. If any graph has checks, it waits for the stream."""
    memory, stream = _memory_of(device_index), current_stream_handle(device_index)
    if device_index not in _alarms or not memory.take(_alarms[device_index], 1, stream):
        return
    torch.cuda.synchronize(device_index)  # A replay on another stream may still be writing its record.
    errors = [
        explained(_error(kernel, Record(*words)))
        for checks, kernel, explained in _captured[device_index][:]
        if (words := memory.take(checks, len(_EMPTY), stream))
    ]
    if errors:
        raise faults.add_lines(errors[0], "This happened in the replay of a CUDA graph.")


def _error(kernel: Kernel, record: Record) -> Exception:
    calls = (node for node in ast.walk(ast.parse(kernel.source)) if isinstance(node, ast.Call))
    call = next(node for node in calls if (node.lineno, node.col_offset) == (record.line, record.column))
    primitive, thread = ast.unparse(call.func), faults.thread_name(record.block, record.thread)
    positions = {"copy_async": 0 if record.slot == SHARED_SLOT else 2, "wgmma_from_registers": 2}
    pointer = call.args[(positions | dict.fromkeys(("scatter", "tma_multicast", "wgmma"), 1)).get(primitive, 0)]
    tensor = _tensor_name(kernel, ast.unparse(pointer), record.slot)
    error: Exception
    if record.problem == Problem.BAD_INDEX:
        error = faults.bad_index(record.element, record.limit, thread)
    elif record.problem == Problem.NO_SUCH_BLOCK:
        error = faults.KernelFault(
            f"a cluster of {record.limit} has no block {record.element}, to which {thread} sends"
        )
    elif record.problem == Problem.MISALIGNED:
        error = faults.bad_access(f"misaligned {record.limit}-byte access to", tensor, record.element, thread)
    else:
        error = faults.out_of_bounds(primitive, tensor, record.element, record.limit, thread)
    return faults.add_statement(error, kernel, record.line)


def _tensor_name(kernel: Kernel, variable: str, slot: int) -> str:
    """The name of a pointer in an error: its variable, or its place in the table that it was taken from."""
    for parameter, first in zip(kernel.parameters, first_slots(kernel), strict=False):
        if isinstance(parameter.type, TableType) and f"{variable} = entry({parameter.name}," in kernel.source:
            return f"{parameter.name}[{slot - first}]"
    return variable
