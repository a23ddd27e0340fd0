"""Builds a launch's kernel for its device, and falls back to PyTorch if that fails."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from fxfuser.runtime.emulator import EmulatedKernel
from fxfuser.runtime.kernel import Kernel, KernelBuildError
from fxfuser.runtime.primitives import VECTOR_BYTES
from fxfuser.runtime.program import Launch

Runner = Callable[[Sequence[torch.Tensor]], object]


class EmulatorWarning(UserWarning):
    """CPU tensors are running in the emulator."""


class FallbackWarning(UserWarning):
    """Ops that should have been in a kernel run in PyTorch."""


@functools.cache
def warn_once(category: type[Warning], message: str) -> None:
    warnings.warn_explicit(message, category, "fxfuser", 0)  # No line of the user's is at fault.


@functools.cache
def _build(kernel: Kernel, device: torch.device) -> Runner:
    if device.type == "cuda":
        # Numba takes a second to import, and the emulator does not need it.
        from fxfuser.runtime.gpu.driver import LoadedKernel

        return LoadedKernel(kernel, device.index)
    warn_once(EmulatorWarning, "fxfuser runs CPU tensors in its emulator, which is for checking and not for speed")
    return EmulatedKernel(kernel)


class Launcher:
    """Holds a kernel as planned and, once a pointer turns up misaligned, a variant that allows for it."""

    def __init__(self, launch: Launch, strict: bool, make_fallback: Callable[[], Runner]) -> None:
        self._launch, self._strict, self._make_fallback = launch, strict, make_fallback
        parameters = launch.kernel.parameters if launch.kernel else ()
        self._checked = [k for k, p in enumerate(parameters) if p.type.aligned and launch.args[k] in launch.borrowed]
        self.failure: str | None = None
        """Why the ops run in PyTorch, if they do."""
        self._aligned = self._runner(launch.kernel)

    @functools.cached_property
    def _unaligned(self) -> Runner:
        kernel = self._launch.kernel
        assert kernel is not None
        parameters = list(kernel.parameters)
        for k in self._checked:
            parameters[k] = replace(parameters[k], type=replace(parameters[k].type, aligned=False))
        return self._runner(replace(kernel, parameters=tuple(parameters)))

    def _runner(self, kernel: Kernel | None) -> Runner:
        try:
            if kernel is None:
                raise self._launch.failure or KernelBuildError("there is no kernel")
            run, count = _build(kernel, self._launch.device), len(kernel.parameters)
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
            problem = f"fxfuser could not build {kernel.name if kernel else 'a kernel'}"
            if self._strict:
                raise KernelBuildError(f"{problem}: {self.failure}") from error
            warn_once(FallbackWarning, f"fxfuser could not build a kernel, so its ops run in PyTorch. {self.failure}")
            return self._make_fallback()
        return run if count == len(self._launch.args) else lambda tensors: run(tensors[:count])

    def __call__(self, *tensors: torch.Tensor) -> None:
        for k in self._checked:
            if tensors[k].data_ptr() % VECTOR_BYTES:
                self._unaligned(tensors)
                return
        self._aligned(tensors)
