"""Asks the driver how large a thread-block cluster can be. A MIG slice or a green context allows less than its chip."""

import functools
import logging

from cuda.bindings import driver

from fxfuser.core.torch_internals import current_stream_handle
from fxfuser.runtime.gpu.context import InContext, result_of
from fxfuser.runtime.gpu.driver import loaded_module

log = logging.getLogger(__name__)

_SIZES = (16, 8, 4, 2)
_MOST_THREADS = 1024
# The driver compiles this itself, so that planning needs no NVVM.
_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty()\n{\n    ret;\n}\n\0"


def largest_cluster(device_index: int, block_shared_bytes: int) -> int:
    """Returns the most blocks that a cluster should have on the current stream, even if each fills a multiprocessor."""
    stream = current_stream_handle(device_index)
    with InContext(device_index):
        context = int(result_of(*driver.cuStreamGetCtx(stream)))
    return _largest_in(context, block_shared_bytes)


@functools.cache
def _largest_in(context: int, block_shared_bytes: int) -> int:
    result_of(*driver.cuCtxPushCurrent(driver.CUcontext(context)))
    try:
        function = _empty_kernel(block_shared_bytes)
        blocks = {size: size * _active_clusters(function, size, block_shared_bytes) for size in (*_SIZES, 1)}
    finally:
        result_of(*driver.cuCtxPopCurrent())
    log.info("the blocks that run at once, by the size of their clusters: %s", blocks)
    # A size that fits in only one corner of the GPU would leave the rest idle.
    return next((size for size in _SIZES if blocks[size] and 2 * blocks[size] >= blocks[1]), 1)


def _empty_kernel(shared_bytes: int) -> driver.CUfunction:
    function = result_of(*driver.cuModuleGetFunction(loaded_module(_EMPTY_KERNEL), b"empty"))
    attributes = driver.CUfunction_attribute
    for attribute, value in (
        (attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes),
        (attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
    ):
        result_of(*driver.cuFuncSetAttribute(function, attribute, value))
    return function


def _active_clusters(function: driver.CUfunction, size: int, shared_bytes: int) -> int:
    """Returns how many clusters of `size` blocks run at once in the current context."""
    shape = driver.CUlaunchAttribute()
    shape.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    shape.value.clusterDim.x, shape.value.clusterDim.y, shape.value.clusterDim.z = size, 1, 1
    launch = driver.CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = size, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = _MOST_THREADS, 1, 1
    launch.sharedMemBytes, launch.attrs, launch.numAttrs = shared_bytes, [shape], 1
    status, count = driver.cuOccupancyMaxActiveClusters(function, launch)
    return 0 if status == driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE else result_of(status, count)
