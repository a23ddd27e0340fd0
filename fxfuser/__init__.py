"""A `torch.compile` backend that fuses FX graphs into readable numba-cuda kernels."""

import typing as _typing

import torch.distributed as _dist

from fxfuser import backend as _backend
from fxfuser import sparse
from fxfuser.core import versions as _versions
from fxfuser.core.warnings import EmulatorWarning, FallbackWarning, ModeWarning
from fxfuser.language.kernel import KernelBuildError
from fxfuser.runtime.faults import KernelFault, VerificationError

__all__ = [
    "EmulatorWarning",
    "FallbackWarning",
    "KernelBuildError",
    "KernelFault",
    "ModeWarning",
    "VerificationError",
    "explain",
    "profile",
    "sparse",
]

if _typing.TYPE_CHECKING or _backend.torch_problem is None:
    from fxfuser.frontend.explaining import explain
    from fxfuser.frontend.profiling import profile

    if _dist.is_available():
        from fxfuser import distributed

        __all__ += ["distributed"]
else:

    def explain(fn: _typing.Callable[..., _typing.Any], /, *args: _typing.Any, **kwargs: _typing.Any) -> _typing.Any:
        """Raises, since nothing can be compiled with this torch."""
        raise KernelBuildError(_backend.torch_problem)

    profile = explain


_versions.warn_if_torch_is_untested()
_backend.register()
