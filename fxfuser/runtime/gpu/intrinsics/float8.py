"""Conversions between float8 and f32, with eager's bits.

From sm_89 on, one instruction converts two elements. But it drops a NaN's sign and payload, and never overflows to
infinity. So a fragment that has such an element takes the integer arithmetic that older GPUs always use.
"""

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace

from llvmlite import ir

from fxfuser.language.dtypes import DType
from fxfuser.language.float8 import E8M0_NAN, FORMATS, NAN, SIGN, WIDENED_NAN
from fxfuser.language.target import Capability
from fxfuser.runtime.gpu.intrinsics.registers import I32, Assembler, Registers

CAPABILITY: ContextVar[Capability] = ContextVar("capability")
"""That of the GPU for which a kernel is being compiled."""

_FIRST_WITH_FLOAT8 = (8, 9)
_I8, _I16, _F32 = ir.IntType(8), ir.IntType(16), ir.FloatType()
_MANTISSA_BITS, _BIAS, _MAGNITUDE, _INFINITY = 23, 127, 0x7FFFFFFF, 0x7F800000
_HALF_STEP = 1 << _MANTISSA_BITS - 1
_E5M2_ROUNDS_TO_INFINITY = 61440.0


class Float8Assembler(Assembler):
    """Adds float8 to the types that fragments convert between. It always goes through f32."""

    def convert(self, fragment: Registers, target: DType) -> Registers:
        source = fragment.type.dtype
        if source is not target and source.is_float8:
            singles = Registers(replace(fragment.type, dtype=DType.f32), _widen(self, fragment.values, source))
            return self.convert(singles, target)
        if source is not target and target.is_float8:
            codes = _narrow(self, self.convert(fragment, DType.f32).values, target)
            return Registers(replace(fragment.type, dtype=target), codes)
        return super().convert(fragment, target)


def _narrow(assembler: Assembler, singles: Sequence[ir.Value], dtype: DType) -> list[ir.Value]:
    """Rounds f32 elements to the nearest float8."""
    builder = assembler.builder
    if dtype is DType.e8m0:  # Its instruction, on sm_100, cannot round to the nearest.
        return [_nearest_exponent(builder, single) for single in singles]

    def in_software() -> list[ir.Value]:
        return [_narrow_in_software(assembler, single, dtype) for single in singles]

    def in_hardware() -> list[ir.Value]:
        found: list[ir.Value] = []
        for pair in _pairs(singles):
            (both,) = assembler.ptx(f"cvt.rn.satfinite.{dtype}x2.f32 $0, $1, $2;", [_I16], pair[-1], pair[0])
            found += assembler.unpack([builder.zext(both, I32)], dtype, len(pair))
        return found

    if CAPABILITY.get() < _FIRST_WITH_FLOAT8:
        return in_software()
    if dtype is DType.e4m3:
        return assembler.usually(_are_numbers(builder, singles), in_hardware, in_software)
    magnitudes = (assembler.call("__nv_fabsf", _F32, single) for single in singles)
    fit = [builder.fcmp_ordered("<", magnitude, _F32(_E5M2_ROUNDS_TO_INFINITY)) for magnitude in magnitudes]
    return assembler.usually(fit, in_hardware, in_software)


def _widen(assembler: Assembler, codes: Sequence[ir.Value], dtype: DType) -> list[ir.Value]:
    """Converts float8 elements to f32."""
    builder = assembler.builder
    if dtype is DType.e8m0:
        return [_power_of_two(builder, code) for code in codes]

    def in_software() -> list[ir.Value]:
        return [_widen_in_software(assembler, code, dtype) for code in codes]

    if CAPABILITY.get() < _FIRST_WITH_FLOAT8:
        return in_software()
    singles: list[ir.Value] = []
    for pair in _pairs(codes):
        both = builder.trunc(assembler.pack(pair, dtype)[0], _I16)
        halves = assembler.unpack(assembler.ptx(f"cvt.rn.f16x2.{dtype}x2 $0, $1;", [I32], both), DType.f16, len(pair))
        singles += [assembler.widen_half(half, DType.f16) for half in halves]
    return assembler.usually(_are_numbers(builder, singles), lambda: singles, in_software)


def _pairs(values: Sequence[ir.Value]) -> list[Sequence[ir.Value]]:
    return [values[start : start + 2] for start in range(0, len(values), 2)]


def _are_numbers(builder: ir.IRBuilder, singles: Sequence[ir.Value]) -> list[ir.Value]:
    return [builder.fcmp_ordered("ord", pair[0], pair[-1]) for pair in _pairs(singles)]


def _least(builder: ir.IRBuilder, value: ir.Value, limit: int) -> ir.Value:
    return builder.select(builder.icmp_unsigned("<", value, I32(limit)), value, I32(limit))


def _narrow_in_software(assembler: Assembler, single: ir.Value, dtype: DType) -> ir.Value:
    builder, (mantissa_bits, bias, overflow) = assembler.builder, FORMATS[dtype]
    bits, dropped = builder.bitcast(single, I32), _MANTISSA_BITS - mantissa_bits
    magnitude = builder.and_(bits, I32(_MAGNITUDE))
    # Just under half a step rounds up what lies past the middle, and the last kept bit breaks a tie.
    is_odd = builder.and_(builder.lshr(magnitude, I32(dropped)), I32(1))
    shift = I32((1 << dropped - 1) - 1 - (_BIAS - bias << _MANTISSA_BITS))
    normal = _least(
        builder, builder.lshr(functools.reduce(builder.add, [magnitude, is_odd, shift]), I32(dropped)), overflow
    )
    # Added to a number whose last bit is worth one subnormal step, a subnormal is rounded to a count of those steps.
    carrier = _F32(2.0 ** (1 - bias + dropped))
    (carried,) = assembler.ptx("add.rn.f32 $0, $1, $2;", [_F32], builder.bitcast(magnitude, _F32), carrier)
    is_normal = builder.icmp_unsigned(">=", magnitude, I32(_BIAS + 1 - bias << _MANTISSA_BITS))
    code = builder.select(is_normal, normal, builder.bitcast(carried, I32))
    code = builder.select(builder.icmp_unsigned(">", magnitude, I32(_INFINITY)), I32(NAN), code)
    return builder.trunc(builder.or_(code, builder.and_(builder.lshr(bits, I32(24)), I32(SIGN))), _I8)


def _widen_in_software(assembler: Assembler, code: ir.Value, dtype: DType) -> ir.Value:
    builder, (mantissa_bits, bias, overflow) = assembler.builder, FORMATS[dtype]
    word = builder.zext(code, I32)
    magnitude = builder.and_(word, I32(NAN))
    if dtype is DType.e5m2:  # It is the upper byte of an f16.
        single = assembler.widen_half(builder.trunc(builder.shl(magnitude, I32(8)), _I16), DType.f16)
    else:
        # In an f32's fields it is off by the difference of the biases, also if it is subnormal.
        placed = builder.bitcast(builder.shl(magnitude, I32(_MANTISSA_BITS - mantissa_bits)), _F32)
        (single,) = assembler.ptx("mul.rn.f32 $0, $1, $2;", [_F32], placed, _F32(2.0 ** (_BIAS - bias)))
    is_nan = builder.icmp_unsigned(">", magnitude, I32(overflow))
    bits = builder.select(is_nan, I32(WIDENED_NAN[dtype]), builder.bitcast(single, I32))
    return builder.bitcast(builder.or_(bits, builder.shl(builder.and_(word, I32(SIGN)), I32(24))), _F32)


def _nearest_exponent(builder: ir.IRBuilder, single: ir.Value) -> ir.Value:
    magnitude = builder.and_(builder.bitcast(single, I32), I32(_MAGNITUDE))
    exponent = _least(builder, builder.lshr(builder.add(magnitude, I32(_HALF_STEP)), I32(_MANTISSA_BITS)), E8M0_NAN)
    # Ties round up, but for the least number, which is a subnormal in f32.
    return builder.trunc(builder.select(builder.icmp_unsigned("==", magnitude, I32(_HALF_STEP)), I32(0), exponent), _I8)


def _power_of_two(builder: ir.IRBuilder, code: ir.Value) -> ir.Value:
    word = builder.zext(code, I32)
    bits = builder.shl(word, I32(_MANTISSA_BITS))
    for special, result in ((0, _HALF_STEP), (E8M0_NAN, WIDENED_NAN[DType.e8m0])):
        bits = builder.select(builder.icmp_unsigned("==", word, I32(special)), I32(result), bits)
    return builder.bitcast(bits, _F32)
