"""Checks that TMA can use a tensor map, and that it stays inside its tensor. TMA keeps each copy inside the map."""

import torch

from fxfuser.core.sizes import static
from fxfuser.language.hopper import MOST_BOX_ROWS, TensorMapType
from fxfuser.language.kernel import TensorMap
from fxfuser.language.primitives import VECTOR_BYTES
from fxfuser.runtime.buffers import extent
from fxfuser.runtime.faults import KernelFault


def check_tensor_map(name: str, type: TensorMapType, described: TensorMap, tensor: torch.Tensor) -> None:
    """Raises `KernelFault` unless `described`, whose sizes are known, is a valid map of `tensor`."""
    sizes, strides = ([*map(static, numbers)] for numbers in (described.sizes, described.strides))
    offset, itemsize = static(described.offset), type.dtype.itemsize
    if not (len(sizes) == len(strides) == type.rank > 1 and strides[-1] == 1 and 0 < type.rows <= MOST_BOX_ROWS):
        raise KernelFault(f"the tensor map {name} has sizes {sizes} and strides {strides}, which do not fit {type}")
    steps = (tensor.data_ptr() + offset * itemsize, *(stride * itemsize for stride in strides[:-1]))
    if any(step % VECTOR_BYTES for step in steps):
        raise KernelFault(f"the tensor map {name} has rows that do not start at multiples of {VECTOR_BYTES} bytes")
    last, room = offset + extent(sizes, strides) - 1, extent(tensor.shape, tensor.stride())
    if offset < 0 or min(*sizes, *strides) < 1 or last >= room:
        raise KernelFault(f"out of bounds: the tensor map {name} covers elements {offset} to {last} of {room}")
