"""Counts a visit's instructions, in units of one float32 addition."""

from fxfuser.language.dtypes import DType
from fxfuser.language.target import Target
from fxfuser.lowering import ir
from fxfuser.lowering.ir.index import Digit, Index
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.timing.visits import Visit

# Comparisons, selections and integer operations have half the units, but run beside the float ones.
_OTHER = 1.5
_FLOAT32 = {
    **dict.fromkeys(("add", "sub", "mul", "fma"), 1),
    **dict.fromkeys(("neg", "absolute"), 0),
    **dict.fromkeys(("fast_exp", "fast_sigmoid", "floor", "ceil", "trunc", "rint"), 6),
    **dict.fromkeys(("sqrt", "rsqrt", "exp", "exp2"), 8),
    **dict.fromkeys(("truediv", "tanh"), 14),
    **dict.fromkeys(("expm1", "log", "log2", "log10", "log1p", "erf", "atan", "asin", "acos", "sin", "cos"), 24),
    **dict.fromkeys(("tan", "sinh", "cosh", "erfinv", "normcdfinv"), 28),
    **dict.fromkeys(("erfc", "asinh", "acosh", "atanh", "atan2", "fmod"), 48),
    "power": 70,
}
_INTEGER_DIVISION = 20
_INTEGER = dict.fromkeys(("floordiv", "mod", "div_trunc", "fmod", "power"), _INTEGER_DIVISION)
_PHILOX_WORD = 20
# A division by a known number is a multiplication and a shift, and a remainder takes two more.
_KNOWN_DIVISION = 3
_ACCESS = 4
# The GPUs with one float64 unit for two float32 ones. The others have one for 64.
_FAST_FLOAT64 = ((8, 0), (9, 0), (10, 0))
# A visit without a vector of its own is taken to have one this wide.
_USUAL_WIDTH = 4


def instructions(visit: Visit, accesses: float, target: Target) -> float:
    """The instructions for one element of `visit`, for which it makes that many `accesses` to memory."""
    vector, float64 = visit.vector, 2 if target.capability in _FAST_FLOAT64 else 64
    width = vector.width if vector else _USUAL_WIDTH
    count, digits = visit.overhead + _ACCESS * accesses, {}
    for value in visit.values:
        varies = not vector or value in vector.varying
        count += _cost(value, float64) / (1 if varies else width) / (visit.unroll if value in visit.repeated else 1)
    places = [value for value in visit.values if isinstance(value, ir.Indexed) and value not in visit.on_chip]
    for index in {place.index for place in (*places, *visit.stores)}:  # type: ignore[attr-defined]
        for atom in index.atoms():
            if isinstance(atom, Digit) and atom not in digits:
                shared = 1 if vector and _is_irregular(atom, vector) else width
                digits[atom] = _division(atom) / shared / (visit.unroll if atom in visit.repeated else 1)
    return count + sum(digits.values())


def _cost(value: ir.Value, float64: int) -> float:
    if isinstance(value, ir.Apply):
        dtype = value.dtype if value.dtype is not DType.boolean else value.operands[0].dtype
        if dtype is DType.boolean:
            return 0.25  # A comparison takes one more condition for free.
        if dtype is DType.f64:
            single = _FLOAT32.get(value.primitive, _OTHER)
            return single * float64 * (1 + (single > _OTHER))
        if dtype.is_half:
            is_paired = value.primitive in ("add", "sub", "mul") and not any(map(_is_constant, value.operands))
            return 0.5 if is_paired else _FLOAT32.get(value.primitive, _OTHER) + 2
        return (_FLOAT32 if dtype.is_float else _INTEGER).get(value.primitive, _OTHER) * (1 + (dtype.bits == 64))
    if isinstance(value, ir.Cast):
        (source,) = value.operands
        return 0 if isinstance(source, ir.Position) else 1 if source.dtype.is_float == value.dtype.is_float else 4
    if isinstance(value, ir.RandomBits):
        return _PHILOX_WORD
    return _OTHER * isinstance(value, (ir.InRange, ir.CheckedIndex))


def _is_constant(value: ir.Value) -> bool:
    return isinstance(value, ir.Constant)


def _is_irregular(digit: Digit, vector: Vector) -> bool:
    """Whether each element of a vector has to compute `digit` for itself."""
    index = Index.of(digit)
    return vector.stride(index) is None and vector.split(index) is None


def _division(digit: Digit) -> float:
    divisors = [size for size in (digit.unit, digit.base) if size not in (None, 1)]
    return sum(_INTEGER_DIVISION if not isinstance(n, int) else _KNOWN_DIVISION if n & n - 1 else 1 for n in divisors)
