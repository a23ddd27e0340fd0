"""A `torch.compile` backend that fuses FX graphs into readable numba-cuda kernels."""

from fxfuser import backend as _backend
from fxfuser.explaining import explain
from fxfuser.runtime.kernel import KernelBuildError
from fxfuser.runtime.notices import EmulatorWarning, FallbackWarning, ModeWarning

__all__ = ["EmulatorWarning", "FallbackWarning", "KernelBuildError", "ModeWarning", "explain"]

_backend.register()
