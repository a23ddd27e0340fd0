"""The lowerings of the elementwise primitives, one element at a time."""

import math

from llvmlite import ir

from fxfuser.language.dtypes import DType
from fxfuser.runtime.gpu.intrinsics.registers import BIT, I32, Assembler

_PREDICATES = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_LIBDEVICE_NAMES = {"absolute": "fabs", "power": "pow"}


def float_op(assembler: Assembler, name: str, dtype: DType, *operands: ir.Value) -> ir.Value:
    """Emits the elementwise primitive `name` on f32 or f64 elements."""
    builder, first = assembler.builder, operands[0]
    single = dtype is DType.f32

    def ptx(opcode: str, *arguments: ir.Value) -> ir.Value:
        places = ", ".join(f"${position}" for position in range(len(arguments) + 1))
        return assembler.ptx(f"{opcode}.{dtype} {places};", [first.type], *arguments)[0]

    if name in _PREDICATES:
        return (builder.fcmp_unordered if name == "ne" else builder.fcmp_ordered)(_PREDICATES[name], *operands)
    if name in ("add", "sub", "mul", "fma"):
        # The explicit rounding mode stops NVVM and ptxas from contracting a * b + c.
        return ptx(f"{name}.rn", *operands)
    if name == "neg":
        return builder.fsub(first.type(-0.0), first)
    if name in ("maximum", "minimum"):
        if single:
            return ptx(f"{name[:3]}.NaN", *operands)
        return builder.select(builder.fcmp_unordered("uno", *operands), first.type(math.nan), ptx(name[:3], *operands))
    if name == "truediv":
        return builder.fdiv(*operands)
    if name == "logaddexp":
        high, low = (float_op(assembler, extreme, dtype, *operands) for extreme in ("maximum", "minimum"))
        # The difference of equal infinities would be NaN.
        gap = builder.select(builder.fcmp_ordered("==", low, high), first.type(0), ptx("sub.rn", low, high))
        return ptx("add.rn", high, float_op(assembler, "log1p", dtype, float_op(assembler, "exp", dtype, gap)))
    if name == "fast_exp":
        if not single:
            return float_op(assembler, "exp", dtype, first)
        # The approximate instruction flushes tiny results to zero. Their square roots are far from tiny.
        root = ptx("ex2.approx.ftz", ptx("mul.rn", first, first.type(math.log2(math.e) / 2)))
        return ptx("mul.rn", root, root)
    if name == "fast_exp2":
        return ptx("ex2.approx.ftz", first) if single else float_op(assembler, "exp2", dtype, first)
    if name == "fast_sigmoid":
        if not single:
            exp = float_op(assembler, "exp", dtype, float_op(assembler, "neg", dtype, first))
            return builder.fdiv(first.type(1), ptx("add.rn", exp, first.type(1)))
        # The approximate instructions flush tiny results to zero. Working in quarters keeps clear of that.
        quarter = first.type(0.25)
        exp = ptx("ex2.approx.ftz", ptx("fma.rn", first, first.type(-math.log2(math.e)), first.type(-2)))
        return ptx("mul.rn", ptx("rcp.approx.ftz", ptx("add.rn", exp, quarter)), quarter)
    function = _LIBDEVICE_NAMES.get(name, name)
    return assembler.call(f"__nv_{function}{'f' if single else ''}", first.type, *operands)


def divide_by_few(assembler: Assembler, dividends: list[ir.Value], divisors: list[ir.Value]) -> list[ir.Value]:
    """Divides f32 elements, correctly rounded, where many share a divisor and so its reciprocal.

    One correction of `x * (1 / d)` rounds correctly (Markstein), if nothing overflows or underflows on the way.
    """
    builder, single = assembler.builder, dividends[0].type

    def op(name: str, *operands: ir.Value) -> ir.Value:
        return float_op(assembler, name, DType.f32, *operands)

    distinct = {id(divisor): divisor for divisor in divisors}
    safe = [op(test, d, single(2.0**power)) for d in distinct.values() for test, power in (("ge", -40), ("le", 40))]
    for x in dividends:
        # Without its sign, and less one, a zero wraps around to pass as large.
        magnitude = builder.sub(builder.shl(builder.bitcast(x, I32), I32(1)), I32(1))
        safe += [
            builder.icmp_unsigned(">=", magnitude, I32(127 - 80 << 24)),
            op("le", op("absolute", x), single(2.0**80)),
        ]

    def by_reciprocals() -> list[ir.Value]:
        inverses = {key: assembler.ptx("rcp.rn.f32 $0, $1;", [single], d)[0] for key, d in distinct.items()}
        quotients = []
        for x, divisor in zip(dividends, divisors, strict=True):
            guess = op("mul", x, inverses[id(divisor)])
            excess = op("fma", divisor, guess, op("neg", x))  # In this sign, it keeps that of a zero.
            quotients.append(op("fma", op("neg", excess), inverses[id(divisor)], guess))
        return quotients

    return assembler.usually(safe, by_reciprocals, lambda: list(map(builder.fdiv, dividends, divisors)))


def paired_op(assembler: Assembler, name: str, dtype: DType, a: list[ir.Value], b: list[ir.Value]) -> list[ir.Value]:
    """Adds, subtracts or multiplies 16-bit floats two at a time, with the bits that going through f32 gives."""
    one, sign = 0x3C00 if dtype is DType.f16 else 0x3F80, 0x8000
    words = []
    for x, y in zip(assembler.pack(a, dtype), assembler.pack(b, dtype), strict=True):
        # Before sm_90, bf16 has no paired instruction but fma.
        third = I32({"add": one, "sub": sign | one, "mul": sign}[name] * 0x10001)
        operands = (x, y, third) if name == "mul" else (y, third, x)
        words += assembler.ptx(f"fma.rn.{dtype}x2 $0, $1, $2, $3;", [I32], *operands)
    return assembler.unpack(words, dtype, len(a))


def integer_op(assembler: Assembler, name: str, dtype: DType, *operands: ir.Value) -> ir.Value:
    """Emits the elementwise primitive `name` on integer or boolean elements."""
    builder, signed = assembler.builder, dtype.kind == "int"
    compare = builder.icmp_signed if signed else builder.icmp_unsigned
    a, b = operands[0], operands[-1]
    if name in _PREDICATES:
        return compare(_PREDICATES[name], a, b)
    if name in ("add", "sub", "mul", "and_", "or_", "xor", "neg"):
        return getattr(builder, name)(*operands)
    if name == "invert":
        return builder.xor(a, BIT(1)) if dtype is DType.boolean else builder.not_(a)
    if name == "absolute":
        return builder.select(compare("<", a, a.type(0)), builder.neg(a), a)
    if name in ("maximum", "minimum"):
        return builder.select(compare(">" if name == "maximum" else "<", a, b), a, b)
    if name in ("lshift", "rshift"):
        return _shift(builder, name, signed, a, b)
    if name == "power":
        return _power(builder, signed, a, b)
    return _divide(builder, name in ("mod", "fmod"), signed, a, b)


def _shift(builder: ir.IRBuilder, name: str, signed: bool, value: ir.Value, by: ir.Value) -> ir.Value:
    """Shifts left or right. A negative shift, or one by the width or more, moves every bit out."""
    last = value.type(value.type.width - 1)
    too_far = builder.icmp_unsigned(">", by, last)
    by = builder.select(too_far, last, by)
    if name == "rshift" and signed:
        return builder.ashr(value, by)
    return builder.select(too_far, value.type(0), (builder.shl if name == "lshift" else builder.lshr)(value, by))


def _divide(builder: ir.IRBuilder, remainder: bool, signed: bool, a: ir.Value, b: ir.Value) -> ir.Value:
    """A quotient or remainder in which `x / 0` gives all ones and `MIN / -1` wraps. LLVM leaves both undefined."""
    all_ones, one = a.type(-1), a.type(1)
    by_zero = builder.icmp_unsigned("==", b, b.type(0))
    divisor = builder.select(by_zero, one, b)
    if not signed:
        return builder.select(by_zero, all_ones, (builder.urem if remainder else builder.udiv)(a, divisor))
    negates = builder.icmp_signed("==", b, all_ones)
    divisor = builder.select(negates, one, divisor)
    result = (
        builder.srem(a, divisor) if remainder else builder.select(negates, builder.neg(a), builder.sdiv(a, divisor))
    )
    return builder.select(by_zero, all_ones, result)


def _power(builder: ir.IRBuilder, signed: bool, base: ir.Value, exponent: ir.Value) -> ir.Value:
    """An integer power, by repeated squaring. A negative power is zero unless the base is 1 or -1."""
    zero, one = base.type(0), base.type(1)
    entry, loop = builder.block, builder.append_basic_block("power")
    builder.branch(loop)
    builder.position_at_end(loop)
    result, square, bits = (builder.phi(base.type) for _ in range(3))
    product = builder.select(builder.trunc(bits, BIT), builder.mul(result, square), result)
    remaining = builder.lshr(bits, one)
    steps = ((result, one, product), (square, base, builder.mul(square, square)), (bits, exponent, remaining))
    for variable, first, following in steps:
        variable.add_incoming(first, entry)
        variable.add_incoming(following, loop)
    done = builder.append_basic_block("power.done")
    builder.cbranch(builder.icmp_unsigned("!=", remaining, zero), loop, done)
    builder.position_at_end(done)
    if not signed:
        return product
    is_unit = builder.or_(*(builder.icmp_signed("==", base, unit) for unit in (one, base.type(-1))))
    return builder.select(builder.or_(is_unit, builder.icmp_signed(">=", exponent, zero)), product, zero)
