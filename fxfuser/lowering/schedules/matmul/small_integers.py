"""Converts integers that are known to be small by bit operations. The conversion instructions are much slower."""

from fxfuser.language.dtypes import DType
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Value
from fxfuser.lowering.loops.reindex import Reindexer

# A power of two whose last bit counts one, and its bits. An integer below `_LARGEST` can be put into those.
_POWERS = {DType.bf16: (128, 0x4300), DType.f16: (1024, 0x6400), DType.f32: (1 << 23, 0x4B000000)}
_LARGEST = 127


def with_cheap_conversions(formula: Value) -> Value:
    """`formula`, with the same value to the bit."""
    return _Converter({}).value(formula)


class _Converter(Reindexer):
    def rebuilt(self, value: Value) -> Value:
        is_conversion = isinstance(value, ir.Cast) and value.dtype in _POWERS and value.operands[0].dtype.is_integer
        return _converted(value.operands[0], value.dtype) if is_conversion else value


def _limits(dtype: DType) -> range:
    lowest = -(1 << dtype.bits - 1) if dtype.kind == "int" else 0
    return range(lowest, lowest + (1 << dtype.bits))


def _exact(value: Value) -> range | None:
    """What an integer op gives before it wraps around, if that is known."""
    if isinstance(value, ir.Constant):
        return range(int(value.value), int(value.value) + 1)
    if isinstance(value, ir.Cast) and value.operands[0].dtype.is_integer:
        return _bounds(value.operands[0])
    if ir.is_call(value, "and_") and (masks := [each for each in map(_bounds, value.operands) if each[0] >= 0]):
        return range(min(each[-1] for each in masks) + 1)
    if ir.is_call(value, "add", "sub"):
        a, b = map(_bounds, value.operands)
        return (
            range(a[0] + b[0], a[-1] + b[-1] + 1) if ir.is_call(value, "add") else range(a[0] - b[-1], a[-1] - b[0] + 1)
        )
    return None


def _fits(value: Value) -> bool:
    exact, limits = _exact(value), _limits(value.dtype)
    return exact is not None and exact[0] in limits and exact[-1] in limits


def _bounds(value: Value) -> range:
    """The integers that `value` can be."""
    exact = _exact(value)
    return exact if exact is not None and _fits(value) else _limits(value.dtype)


def _is_small(value: Value) -> bool:
    return max(-_bounds(value)[0], _bounds(value)[-1]) <= _LARGEST


def _converted(integer: Value, dtype: DType) -> Value:
    if isinstance(integer, ir.Constant) or not _fits(integer) or not _is_small(integer):
        return integer.to(dtype)
    if isinstance(integer, ir.Cast):
        return _converted(integer.operands[0], dtype)
    if ir.is_call(integer, "add", "sub") and all(map(_is_small, integer.operands)):
        # A zero point is then converted once for all the weights of its group.
        a, b = (_converted(operand, dtype) for operand in integer.operands)
        return a + b if ir.is_call(integer, "add") else a - b
    if _bounds(integer)[0] < 0:
        return integer.to(dtype)
    power, bits = _POWERS[dtype]
    return ir.bitcast(integer.to(dtype.unsigned) | bits, dtype) - power
