"""How the installed torch rounds to 16-bit and 8-bit floats, which has changed between its releases."""

import functools
import math
import struct

import torch

from fxfuser.core.torch_internals import on_real_tensors
from fxfuser.language.dtypes import DType

E4M3_LIMIT = 464.0
"""Halfway from the largest e4m3 to the next step, which stands for NaN."""
E8M0_FIRST_TIE = 1.5 * 2.0**-127
"""Halfway between the two least e8m0."""


def rounded(number: float, dtype: DType) -> float:
    """What eager's cast makes of a float64."""
    return _rounded(struct.pack("d", number), dtype)


@functools.lru_cache(maxsize=1024)
def _rounded(double: bytes, dtype: DType) -> float:
    with on_real_tensors():
        return torch.tensor(struct.unpack("d", double), dtype=torch.float64, device="cpu").to(dtype.torch).item()


def e4m3_overflows_to_nan() -> bool:
    """Whether too large a number becomes NaN. Newer torches saturate, as the primitive does."""
    return math.isnan(rounded(2 * E4M3_LIMIT, DType.e4m3))


def e8m0_rounds_below_its_first_tie_down() -> bool:
    """Older torches round up all that lies above the least number, as the primitive does."""
    return rounded(0.9 * E8M0_FIRST_TIE, DType.e8m0) < E8M0_FIRST_TIE


def float64_is_rounded_once() -> bool:
    """Older torches round it to the nearest float32 first, as the primitive does."""
    return rounded(1 + 2.0**-8 + 2.0**-40, DType.bf16) > 1
