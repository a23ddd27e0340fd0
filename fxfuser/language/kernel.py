"""A generated kernel: its source, and how it is launched."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fxfuser.core.sizes import Size, Symbol, evaluate
from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import TENSOR_MAP_BYTES, TensorMapType
from fxfuser.language.primitives import Number, PointerType, TableType

MOST_PARAMETER_BYTES = 32_764
REGISTERS_OF_A_MULTIPROCESSOR = 1 << 16


def first_registers(threads: int) -> int:
    """The registers with which each thread of a kernel with warpgroups starts."""
    return REGISTERS_OF_A_MULTIPROCESSOR // threads // 8 * 8


@dataclass(frozen=True)
class Parameter:
    name: str
    type: PointerType | Number | TableType | TensorMapType

    @property
    def pointer(self) -> PointerType | None:
        """The type of the pointer that this is, or of those in its table."""
        held = self.type.entry if isinstance(self.type, TableType) else self.type
        return held if isinstance(held, PointerType) else None

    @property
    def words(self) -> int:
        """Of 8 bytes each."""
        if isinstance(self.type, TensorMapType):
            return TENSOR_MAP_BYTES // 8
        return self.type.length if isinstance(self.type, TableType) else 1


@dataclass(frozen=True)
class Kernel:
    """`source` defines one function, `name`, over the primitives. Equal kernels share a binary.

    Parameters that hold pointers come before the others, and tensor maps after them all.
    """

    name: str
    source: str
    parameters: tuple[Parameter, ...]
    threads: int
    cluster: int = 1
    """How many neighbouring blocks form a thread-block cluster."""
    dynamic_shared_bytes: int = 0
    register_limits: tuple[int, ...] = ()
    """For each thread, rising. The first that needs no spills applies, so that more blocks fit on the GPU."""
    checks_bounds: bool = False
    """The emulator always does."""
    has_warpgroups: bool = False
    """Whether it may use the primitives of `hopper.py`. It then runs only on sm_90, one block to a multiprocessor."""
    starts_early: bool = False
    """Whether it may start while the kernel ahead of it runs. Each block must then `wait_for_previous_kernel`."""


class Scratch(NamedTuple):
    """Global memory for one launch. Tickets start at zero, and the kernel leaves them so."""

    name: str
    dtype: DType
    length: Size
    is_tickets: bool = False


@dataclass(frozen=True)
class TensorMap:
    """The strided part of a kernel's tensor that a tensor map describes, in elements. The last stride is one."""

    tensor: int
    """The position of that tensor's pointer among the parameters."""
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    def at(self, values: Mapping[Symbol, int]) -> "TensorMap":
        """This map with the values of its symbols. A kernel is called with it in this form."""
        sizes, strides = (tuple(evaluate(n, values) for n in numbers) for numbers in (self.sizes, self.strides))
        return TensorMap(self.tensor, sizes, strides, evaluate(self.offset, values))


@dataclass(frozen=True)
class Variant:
    """A kernel with its launch. It takes the launch's tensors, `scratch`, the launch's numbers, `sizes` and `maps`."""

    kernel: Kernel
    blocks: Size
    scratch: tuple[Scratch, ...] = ()
    sizes: tuple[Size | tuple[int, ...], ...] = ()
    label: str = ""
    """What tells it from its launch's other candidates, where `explain` lists those."""
    maps: tuple[TensorMap, ...] = ()


class Library(NamedTuple):
    """In place of a matmul's kernel: one that makes its weight, cuBLAS, and one for what follows."""

    label: str = "the library route"


LIBRARY = Library()
Choice = Variant | Library


class KernelBuildError(RuntimeError):
    """A kernel could not be generated, compiled or loaded."""


class MissingRequirement(KernelBuildError):
    """No kernel can be built on this machine. The message is the same for all, and says what to install."""
