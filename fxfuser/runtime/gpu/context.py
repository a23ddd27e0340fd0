"""Calls the CUDA driver: in a device's context, and with its errors raised."""

import functools
from typing import Any

import torch
from cuda.bindings import driver

from fxfuser.runtime.gpu.errors import DriverError


def result_of(status: Any, *results: Any) -> Any:
    """Unpacks what a driver call returned: its result, or `DriverError` if it failed."""
    if status:
        description = driver.cuGetErrorString(status)[1].decode()
        raise DriverError(f"CUDA driver error: {description} ({status.name})", status.name)
    return results[0] if results else None


@functools.cache
def _primary_context(device_index: int) -> Any:
    torch.cuda.init()
    return result_of(*driver.cuDevicePrimaryCtxRetain(result_of(*driver.cuDeviceGet(device_index))))


class InContext:
    """Makes a device's context current in this thread, and then restores the one before."""

    def __init__(self, device_index: int) -> None:
        self.context = _primary_context(device_index)

    def __enter__(self) -> None:
        result_of(*driver.cuCtxPushCurrent(self.context))

    def __exit__(self, *error: object) -> None:
        result_of(*driver.cuCtxPopCurrent())
