"""Makes a kernel callable on its device."""

import functools

import torch

from fxfuser.runtime.emulator import EmulatedKernel
from fxfuser.runtime.kernel import Kernel
from fxfuser.runtime.launch_function import Built
from fxfuser.runtime.notices import EmulatorWarning, warn_once


@functools.cache
def build(kernel: Kernel, device: torch.device) -> Built:
    if device.type == "cuda":
        # The emulator needs none of the CUDA libraries.
        from fxfuser.runtime.gpu.driver import load

        return load(kernel, device.index)
    warn_once(EmulatorWarning, "fxfuser runs CPU tensors in its emulator, which is for checking and not for speed")
    return EmulatedKernel(kernel)
