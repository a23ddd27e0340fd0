"""A generated kernel: its source and how it is launched."""

from dataclasses import dataclass

from fxfuser.runtime.primitives import PointerType


@dataclass(frozen=True)
class Parameter:
    name: str
    type: PointerType


@dataclass(frozen=True)
class Kernel:
    """`source` defines one function, `name`, over the primitives. Equal kernels share a binary."""

    name: str
    source: str
    parameters: tuple[Parameter, ...]
    blocks: int
    threads: int


class KernelBuildError(RuntimeError):
    """A kernel could not be generated, compiled or loaded."""
