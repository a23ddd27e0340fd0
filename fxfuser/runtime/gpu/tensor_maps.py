"""Encodes tensor maps, which a kernel takes by value."""

import ctypes
import functools
from collections.abc import Callable

from cuda.bindings import driver

from fxfuser.core.sizes import static
from fxfuser.language.hopper import TENSOR_MAP_BYTES, TensorMapType
from fxfuser.language.kernel import TensorMap
from fxfuser.runtime.gpu.context import InContext, result_of

# torch's allocator hands out the same few addresses step after step, so a launch seldom has to encode.
_REMEMBERED_ADDRESSES = 1024


@functools.lru_cache(maxsize=4096)
def encoder(type: TensorMapType, described: TensorMap, device_index: int) -> Callable[[int], bytes]:
    """Returns the function from a tensor's address to the bytes of its map. The sizes of `described` must be known."""
    itemsize, context = type.dtype.itemsize, InContext(device_index)
    arguments = (
        # The driver takes the innermost dimension first.
        [driver.cuuint64_t(static(size)) for size in reversed(described.sizes)],
        [driver.cuuint64_t(static(stride) * itemsize) for stride in reversed(described.strides[:-1])],
        [driver.cuuint32_t(size) for size in (type.columns, type.rows, *[1] * (type.rank - 2))],
        [driver.cuuint32_t(1)] * type.rank,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    # Copies only move bits, and fill with zeros.
    bits = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{type.dtype.bits}")

    @functools.lru_cache(_REMEMBERED_ADDRESSES)
    def encoded(address: int) -> bytes:
        start = address + static(described.offset) * itemsize
        with context:
            held = result_of(*driver.cuTensorMapEncodeTiled(bits, type.rank, start, *arguments))
        return ctypes.string_at(held.getPtr(), TENSOR_MAP_BYTES)

    return encoded
