"""Runs kernel source on CPU tensors with NumPy, and checks each access that it makes."""

from fxfuser.runtime.emulator.interpreter import EmulatedKernel, record_traffic

__all__ = ["EmulatedKernel", "record_traffic"]
