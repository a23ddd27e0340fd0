"""Runs kernel source on CPU tensors with NumPy, and checks each access that it makes."""

from fxfuser.runtime.emulator.interpreter import EmulatedKernel, record_traffic
from fxfuser.runtime.emulator.memory import KernelFault

__all__ = ["EmulatedKernel", "KernelFault", "record_traffic"]
