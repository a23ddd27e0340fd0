"""The element types that kernels compute with.

Compile workers import this module and never torch, so `DType.torch` and `FROM_TORCH` import it at their first use.
"""

import enum
import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import dtype as TorchDType


class DType(enum.Enum):
    """An element type. Its name is also the primitive that converts to it.

    No primitive does arithmetic on the kind "float8". It is only moved, selected and converted.
    """

    boolean = ("bool", 8, "bool")
    u8 = ("uint", 8, "uint8")
    u16 = ("uint", 16, "uint16")
    u32 = ("uint", 32, "uint32")
    u64 = ("uint", 64, "uint64")
    i8 = ("int", 8, "int8")
    i16 = ("int", 16, "int16")
    i32 = ("int", 32, "int32")
    i64 = ("int", 64, "int64")
    e4m3 = ("float8", 8, "float8_e4m3fn")
    e5m2 = ("float8", 8, "float8_e5m2")
    e8m0 = ("float8", 8, "float8_e8m0fnu")
    f16 = ("float", 16, "float16")
    bf16 = ("float", 16, "bfloat16")
    f32 = ("float", 32, "float32")
    f64 = ("float", 64, "float64")

    __hash__ = object.__hash__  # Enum's own hash runs in Python, and dtypes key hot tables.

    def __init__(self, kind: str, bits: int, torch_name: str) -> None:
        self.kind = kind
        self.bits = bits
        self.itemsize = bits // 8
        self._torch_name = torch_name
        self.is_float = kind in ("float", "float8")
        self.is_float8 = kind == "float8"
        self.is_integer = kind in ("int", "uint")
        self.is_half = self.is_float and bits == 16

    def __repr__(self) -> str:
        return self.name

    def __str__(self) -> str:
        return self.name

    @functools.cached_property
    def torch(self) -> "TorchDType":
        import torch

        return getattr(torch, self._torch_name)

    @property
    def wide(self) -> "DType":
        """The type that arithmetic runs in: narrow floats compute in 32 bits, as in eager."""
        return DType.f32 if self.is_half or self.is_float8 else self

    @property
    def unsigned(self) -> "DType":
        """The unsigned integer of the same width."""
        return DType[f"u{self.bits}"]

    @property
    def saturated_as(self) -> "DType":
        """The integer that eager on CUDA clamps a float to, before it wraps the result into this one."""
        if self is DType.u8:
            return DType.i64
        return self if self.bits >= 32 else DType.i32 if self.kind == "int" else DType.u32


if TYPE_CHECKING:
    FROM_TORCH: dict[TorchDType, DType]
else:

    @functools.cache
    def __getattr__(name: str) -> "dict[TorchDType, DType]":
        if name != "FROM_TORCH":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return {dtype.torch: dtype for dtype in DType}
