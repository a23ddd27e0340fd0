"""Makes a kernel callable on its device."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence

import torch

from fxfuser.core.warnings import EmulatorWarning, warn_once
from fxfuser.language.kernel import Kernel, KernelBuildError
from fxfuser.runtime.emulator import EmulatedKernel
from fxfuser.runtime.gpu.compile import requirements
from fxfuser.runtime.launch_function import Built

log = logging.getLogger(__name__)


@functools.cache
def build(kernel: Kernel, device: torch.device) -> Built:
    """A callable that launches the kernel: on a GPU its cubin, and on the CPU the emulator.

    Raises `MissingRequirement` if no kernel can be built for this device.
    """
    if device.type == "cuda":
        return _load_on_gpu(kernel, device.index)
    warn_once(
        EmulatorWarning,
        "fxfuser runs CPU tensors in its emulator, which is for checking and not for speed; "
        "options={'cpu': 'pytorch'} or FXFUSER_CPU=pytorch runs them in PyTorch",
    )
    return EmulatedKernel(kernel)


def _load_on_gpu(kernel: Kernel, index: int) -> Built:
    capability = torch.cuda.get_device_capability(index)
    try:
        # The emulator needs none of the CUDA libraries.
        from fxfuser.runtime.gpu.loading import load
    except Exception:  # Each handler here names a missing requirement, or else raises the error again.
        requirements.refuse_known(capability)
        requirements.check_libraries(capability)
        raise
    try:
        requirements.check_parameters(kernel)
        start_compiling([kernel], torch.device("cuda", index))  # In a worker, a crash or a hang costs only this kernel.
        return load(kernel, index)
    except KernelBuildError:  # It says why already.
        raise
    except Exception:
        requirements.check_driver(capability, lambda trivial: load(trivial, index))
        raise


def start_compiling(kernels: Sequence[Kernel], device: torch.device) -> list[Kernel]:
    """Has the workers begin on the kernels that are not cached, and returns those. `build` reports a failure."""
    with _failing_quietly():
        from fxfuser.runtime.gpu.compile import cubins

        return cubins.start_compiling(kernels, torch.cuda.get_device_capability(device))
    return []


def compile_side_by_side(kernels: Sequence[Kernel], device: torch.device) -> None:
    """Compiles kernels in parallel, so that `build` finds them ready. It is `build` that reports a failure."""
    with _failing_quietly():
        from fxfuser.runtime.gpu.compile import cubins

        cubins.compile_together(kernels, torch.cuda.get_device_capability(device))


@contextlib.contextmanager
def _failing_quietly() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.debug("compiling ahead failed", exc_info=True)
