"""Loads a kernel's cubin, and launches it on torch's current stream."""

import ctypes
import itertools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from fxfuser.core.torch_internals import current_stream_handle
from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import TENSOR_MAP_BYTES, TensorMapType
from fxfuser.language.kernel import Kernel, Parameter, TensorMap
from fxfuser.language.primitives import PORTABLE_CLUSTER, Number
from fxfuser.runtime.buffers import flattened
from fxfuser.runtime.gpu.compile.cubins import cubin_of
from fxfuser.runtime.gpu.context import InContext, result_of
from fxfuser.runtime.gpu.tensor_maps import encoder


def new_stream(device_index: int) -> int:
    """Creates a stream that does not synchronize with the default one, and returns its handle."""
    with InContext(device_index):
        return int(result_of(*driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)))


def restart_capture(device_index: int, stream: int) -> None:
    """Throws away what `stream` has captured, spoilt or not, and begins an empty capture."""
    with InContext(device_index):
        status, graph = driver.cuStreamEndCapture(stream)
        if not status:
            driver.cuGraphDestroy(graph)
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        result_of(*driver.cuStreamBeginCapture(stream, mode))


def _early_launch(kernel: Kernel) -> Any:
    """The configuration of a programmatic dependent launch, but for its blocks and its stream."""
    attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = config.numAttrs = 1
    config.blockDimX, config.sharedMemBytes, config.attrs = kernel.threads, kernel.dynamic_shared_bytes, [attribute]
    return config


class _Arguments(threading.local):
    """A kernel's packed arguments. Each thread has its own, since the driver reads them with the GIL released."""

    def __init__(self, lengths: Sequence[int], kernel: Kernel) -> None:
        """Makes room for parameters of `lengths` 8-byte words each."""
        self.early_launch = _early_launch(kernel) if kernel.starts_early else None
        *starts, total = itertools.accumulate(lengths, initial=0)
        values = (ctypes.c_uint64 * total)()
        self.pointers = (ctypes.c_void_p * len(starts))(*(ctypes.addressof(values) + 8 * k for k in starts))
        self.packed = values, ctypes.addressof(self.pointers)


def _raise_limits(function: Any, kernel: Kernel) -> None:
    attributes = driver.CUfunction_attribute
    if kernel.dynamic_shared_bytes:
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        result_of(*driver.cuFuncSetAttribute(function, limit, kernel.dynamic_shared_bytes))
    if kernel.cluster > PORTABLE_CLUSTER:
        result_of(
            *driver.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        )


def loaded_module(cubin: bytes) -> Any:
    status, *module = driver.cuModuleLoadData(cubin)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        torch.cuda.empty_cache()  # After a call that ran out, torch's allocator holds all that there is.
        status, *module = driver.cuModuleLoadData(cubin)
    return result_of(status, *module)


def _format(parameter: Parameter) -> str:
    """The parameter's code for `struct`."""
    if isinstance(parameter.type, TensorMapType):
        return f"{TENSOR_MAP_BYTES}s"
    is_float = isinstance(parameter.type, Number) and parameter.type.dtype.is_float
    return "d" if is_float else f"{parameter.words}q"


class LoadedKernel:
    """A kernel that is loaded on one GPU. Calling it launches it."""

    def __init__(self, kernel: Kernel, device_index: int) -> None:
        cubin = cubin_of(kernel, torch.cuda.get_device_capability(device_index))
        self._context = InContext(device_index)
        with self._context:
            module = loaded_module(cubin)
            self._function = result_of(*driver.cuModuleGetFunction(module, kernel.name.encode()))
            _raise_limits(self._function, kernel)
        parameters = list(kernel.parameters)
        if kernel.checks_bounds:
            parameters.append(Parameter("checks", Number(DType.i64)))
        lengths = [parameter.words for parameter in parameters]
        self._pack = struct.Struct("".join(map(_format, parameters))).pack_into
        self._map_types = [p.type for p in parameters if isinstance(p.type, TensorMapType)]
        self._arguments = _Arguments(lengths, kernel)
        self._threads, self._shared, self._device_index = kernel.threads, kernel.dynamic_shared_bytes, device_index

    def __call__(self, blocks: int, tensors: Sequence[Any], numbers: Sequence[Any] = ()) -> None:
        pointers = [tensor.data_ptr() for tensor in flattened(tensors)]
        encoders = iter(self.encoders([number for number in numbers if isinstance(number, TensorMap)]))
        words = (next(encoders)(tensors[n.tensor].data_ptr()) if isinstance(n, TensorMap) else n for n in numbers)
        self._pack(self._arguments.packed[0], 0, *pointers, *flattened([*words]))
        self._launch_in_context(blocks)

    def encoders(self, maps: Sequence[TensorMap]) -> list[Callable[[int], bytes]]:
        """For each of the kernel's tensor maps, the function from its tensor's address to its argument."""
        return [encoder(type, each, self._device_index) for type, each in zip(self._map_types, maps, strict=True)]

    def _launch_in_context(self, blocks: int) -> None:
        """Launches in the plain way, which is right for a kernel that could start early too."""
        stream, address = current_stream_handle(self._device_index), self._arguments.packed[1]
        shape = (blocks, 1, 1, self._threads, 1, 1, self._shared)
        with self._context:
            result_of(*driver.cuLaunchKernel(self._function, *shape, stream, address, 0))

    def inlined(self, words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
        """Statements that launch `blocks` blocks with these expressions as arguments, and the names that they use."""
        lines = ["values, address = this_thread.packed", f"pack(values, 0, {', '.join(words)})"]
        call = "launch_kernel(function, blocks, 1, 1, threads, 1, 1, shared, stream_of(device), address, 0)"
        if is_early := self._arguments.early_launch is not None:
            lines += [
                "config = this_thread.early_launch",
                "config.gridDimX, config.hStream = blocks, stream_of(device)",
            ]
            call = "launch_kernel(config, function, address, 0)"
        # An error means that nothing was launched. The usual cause: this thread has another device's context, or none.
        lines += [f"if {call}[0]:", "    launch_in_context(blocks)"]
        return lines, {
            "this_thread": self._arguments,
            "pack": self._pack,
            "launch_kernel": driver.cuLaunchKernelEx if is_early else driver.cuLaunchKernel,
            "function": self._function,
            "threads": self._threads,
            "shared": self._shared,
            "stream_of": current_stream_handle,
            "device": self._device_index,
            "launch_in_context": self._launch_in_context,
        }
