"""The layouts of the float8 types that have a sign and a mantissa. `e8m0` is only a float32's exponent."""

from typing import NamedTuple

from fxfuser.language.dtypes import DType

SIGN, NAN = 0x80, 0x7F
E8M0_NAN = 0xFF
WIDENED_NAN = {DType.e4m3: 0x7FF00000, DType.e5m2: 0x7FFFFFFF, DType.e8m0: 0x7F800001}
"""The bits, but for the sign, of the float32 that eager on CUDA makes of a NaN."""


class Format(NamedTuple):
    """How a float8 type divides its seven bits of magnitude."""

    mantissa_bits: int
    bias: int
    overflow: int
    """The bits of a magnitude that is too large: the largest number in e4m3, and infinity in e5m2."""


FORMATS = {DType.e4m3: Format(3, 7, 0x7E), DType.e5m2: Format(2, 15, 0x7C)}
