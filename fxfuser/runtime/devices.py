"""Describes a live device as a `Target`. Lowering gets that, and never asks the device."""

import logging

import torch

from fxfuser.language.target import Target
from fxfuser.runtime.gpu.errors import DriverError

log = logging.getLogger(__name__)


def target_of(device: torch.device) -> Target:
    """Describes `device` as its current stream can use it.

    The default target stands for the emulator, and for a GPU that is only traced.
    """
    if device.type != "cuda" or not torch.cuda.is_available():
        return Target()
    gpu = torch.cuda.get_device_properties(device)
    capability, threads = (gpu.major, gpu.minor), gpu.max_threads_per_multi_processor
    target = Target(gpu.multi_processor_count, 1, gpu.shared_memory_per_multiprocessor, capability, threads)
    # Both clocks are given in kHz, and memory moves data twice in a cycle.
    bandwidth = 2e3 * gpu.memory_clock_rate * gpu.memory_bus_width / 8
    target = target._replace(bandwidth=bandwidth, clock=1e3 * gpu.clock_rate, cache_bytes=gpu.L2_cache_size)
    if gpu.major < 9:
        return target
    try:
        from fxfuser.runtime.gpu.clusters import largest_cluster  # The emulator needs none of the CUDA libraries.

        index = torch.cuda.current_device() if device.index is None else device.index
        return target._replace(largest_cluster=largest_cluster(index, target.block_shared_bytes))
    except (ImportError, DriverError):  # If a requirement is missing, building the first kernel names it.
        log.info("planning without clusters, as the driver could not be asked about them", exc_info=True)
        return target


def memory_of(device: torch.device) -> int:
    """The bytes of memory that `device` has. An H100's stand for the emulator's, as for `target_of`."""
    is_real = device.type == "cuda" and torch.cuda.is_available()
    return torch.cuda.get_device_properties(device).total_memory if is_real else 80 << 30
