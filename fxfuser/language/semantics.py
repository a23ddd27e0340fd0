"""What conversions and elementwise primitives compute, on NumPy arrays. The emulator and constant folding use it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fxfuser.language.dtypes import DType
from fxfuser.language.float8 import E8M0_NAN, FORMATS, NAN, SIGN, WIDENED_NAN
from fxfuser.language.primitives import PHILOX

Array = np.ndarray[Any, Any]


def numpy_type(dtype: DType) -> np.dtype[Any]:
    """The NumPy type that holds `dtype`. NumPy has no bf16 or float8, so those are held as their bits."""
    if dtype is DType.boolean:
        return np.dtype(np.bool_)
    return np.dtype(f"{'uint' if dtype is DType.bf16 or dtype.is_float8 else dtype.kind}{dtype.bits}")


def convert(array: Array, source: DType, target: DType) -> Array:
    """Converts as the GPU does: narrow floats go through f32, and floats saturate on the way to integers."""
    if source is target:
        return array
    if source is DType.bf16:
        return convert((array.astype(np.uint32) << 16).view(np.float32), DType.f32, target)
    if source is DType.f16:
        return convert(array.astype(np.float32), DType.f32, target)
    if source.is_float8:
        return convert(_float8_values(source)[array], DType.f32, target)
    if target.is_float8:
        return _round_to_float8(convert(array, source, DType.f32), target)
    if target.is_half:
        single = convert(array, source, DType.f32)
        return single.astype(np.float16) if target is DType.f16 else _round_to_bf16(single)
    if source.is_float and target.is_integer:
        array = _saturate(array, target.saturated_as)
    return array.astype(numpy_type(target))


def _round_to_bf16(single: Array) -> Array:
    bits = single.view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(single), 0x7FFF, nearest_even).astype(np.uint16)


def _float8_magnitudes(dtype: DType, count: int) -> Array:
    """The numbers of the first `count` codes, as if none were set aside for infinity or NaN."""
    if dtype is DType.e8m0:
        return np.ldexp(1.0, np.arange(count) - 127)
    mantissa_bits, bias, _ = FORMATS[dtype]
    exponent, mantissa = np.divmod(np.arange(count), 1 << mantissa_bits)
    return np.ldexp(mantissa / (1 << mantissa_bits) + (exponent > 0), np.maximum(exponent, 1) - bias)


@functools.cache
def _float8_values(dtype: DType) -> Array:
    """The f32 of each of the 256 codes."""
    count = E8M0_NAN if dtype is DType.e8m0 else FORMATS[dtype].overflow + 1
    numbers = _float8_magnitudes(dtype, count).astype(np.float32)
    if dtype is DType.e5m2:
        numbers[-1] = np.inf
    bits = np.full(256, WIDENED_NAN[dtype], np.uint32)
    bits[:count] = numbers.view(np.uint32)
    if dtype is not DType.e8m0:
        bits[SIGN:] = bits[:SIGN] | 1 << 31
    return bits.view(np.float32)


def _round_to_float8(single: Array, dtype: DType) -> Array:
    """Picks the nearest code, and of two the even one. e8m0 drops the sign, and rounds ties up."""
    magnitude = np.abs(single)
    if dtype is DType.e8m0:
        # All that lies above the least number rounds away from it.
        code = np.searchsorted(1.5 * _float8_magnitudes(dtype, E8M0_NAN)[1:], magnitude, side="right") + 1
        return np.where(magnitude <= 2.0**-127, 0, code).astype(np.uint8)
    numbers = _float8_magnitudes(dtype, FORMATS[dtype].overflow + 1)
    below, above = (np.searchsorted((numbers[:-1] + numbers[1:]) / 2, magnitude, side) for side in ("left", "right"))
    code = np.where(np.isnan(single), NAN, np.where(below & 1, above, below))
    return (code | np.signbit(single) * SIGN).astype(np.uint8)


def _saturate(array: Array, target: DType) -> Array:
    """Converts floats to integers as PTX does. NaN gives zero from f32 to 32 bits, and the top bit otherwise."""
    integer = numpy_type(target)
    limits = np.iinfo(integer)
    too_high, too_low = array >= float(limits.max + 1), array <= float(limits.min)
    result = np.where(too_high | too_low | np.isnan(array), 0, array).astype(integer)
    result[too_high], result[too_low] = limits.max, limits.min
    if array.itemsize == 8 or target.bits == 64:
        result[np.isnan(array)] = limits.min or 1 << (target.bits - 1)
    return result


def _through_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Array], Array]:
    return lambda array: function(torch.from_numpy(np.array(array))).numpy()


def _extreme(choose: Callable[[Array, Array], Array], prefers_negative: bool) -> Callable[[Array, Array], Array]:
    """A maximum or minimum that orders -0 below +0, as the GPU does. NumPy picks either."""

    def extreme(a: Array, b: Array) -> Array:
        if a.dtype.kind != "f":
            return choose(a, b)
        return np.where(a == b, np.where(np.signbit(a) == prefers_negative, a, b), choose(a, b))

    return extreme


def _fma(a: Array, b: Array, c: Array) -> Array:
    if a.itemsize == 4:
        return (a.astype(np.float64) * b + c).astype(a.dtype)
    # Halves of 26 bits multiply exactly, which recovers what rounding the product lost.
    a_high, b_high = ((x.view(np.int64) + (1 << 26) & -(1 << 27)).view(np.float64) for x in (a, b))
    a_low, b_low, rounded = a - a_high, b - b_high, a * b
    lost = a_high * b_high - rounded + a_high * b_low + a_low * b_high + a_low * b_low
    is_usable = np.isfinite(lost) & (lost != 0) & (np.abs(rounded) > 1e-290)
    return np.where(is_usable, rounded.astype(np.longdouble) + c + lost, a.astype(np.longdouble) * b + c).astype(
        a.dtype
    )


def _all_ones_for_zero(divisor: Array, result: Array) -> Array:
    return np.where(divisor == 0, ~divisor.dtype.type(0), result)


def _fmod(a: Array, b: Array) -> Array:
    return np.fmod(a, b) if a.dtype.kind == "f" else _all_ones_for_zero(b, np.fmod(a, b))


def _div_trunc(a: Array, b: Array) -> Array:
    return _all_ones_for_zero(b, (a - np.fmod(a, b)) // b)


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        # C's pow exactly: NumPy takes a square root for a constant exponent of one half.
        return np.power(*(np.array(operand) for operand in np.broadcast_arrays(base, exponent)))
    result = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, result)


def philox(seed: Array, stream: int, index: Array) -> Array:
    """Philox 4x32-10: word `index % 4` of the block whose counter is `index // 4` followed by `stream`."""
    (first, second), steps, rounds = PHILOX
    low, seed, block = np.uint64(0xFFFFFFFF), seed.astype(np.uint64), index.astype(np.uint64) >> 2
    keys, words = (
        [seed & low, seed >> 32],
        [block & low, block >> 32, np.full_like(block, stream), np.zeros_like(block)],
    )
    for _ in range(rounds):
        a, b = words[0] * np.uint64(first), words[2] * np.uint64(second)
        words = [b >> 32 ^ words[1] ^ keys[0], b & low, a >> 32 ^ words[3] ^ keys[1], a & low]
        keys = [key + np.uint64(step) & low for key, step in zip(keys, steps, strict=True)]
    return np.choose((index & 3).astype(np.intp), words).astype(np.uint32)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "copysign", "absolute")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint", "invert")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "truediv": np.divide,
    "fast_exp": np.exp,
    "fast_exp2": lambda array: np.where(array < (-126 if array.itemsize == 4 else -np.inf), 0, np.exp2(array)),
    "fast_sigmoid": lambda array: (1 / (1 + np.exp(-array.astype(np.float64)))).astype(array.dtype),
    "floordiv": lambda a, b: _all_ones_for_zero(b, a // b),
    "mod": _fmod,
    "fmod": _fmod,
    "div_trunc": _div_trunc,
    "power": _power,
    "logaddexp": np.logaddexp,
    "fma": _fma,
    "and_": np.bitwise_and,
    "or_": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "maximum": _extreme(np.maximum, prefers_negative=False),
    "minimum": _extreme(np.minimum, prefers_negative=True),
    "rsqrt": lambda array: 1 / np.sqrt(array),
    "erf": _through_torch(torch.erf),
    "normcdfinv": _through_torch(torch.special.ndtri),
    "erfc": _through_torch(torch.erfc),
    "erfinv": _through_torch(torch.erfinv),
}
