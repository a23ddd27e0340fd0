"""Fragments as lists of LLVM values, and the instructions that convert between their types."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from llvmlite import ir

from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import FragmentType

BIT, I32, I64 = (ir.IntType(bits) for bits in (1, 32, 64))
_CONSTRAINTS = {"i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}


def llvm_type(dtype: DType) -> ir.Type:
    """The LLVM type that holds `dtype`. Narrow floats are held as their bits, since NVVM's LLVM has no bfloat."""
    if dtype is DType.boolean:
        return BIT
    if dtype.is_float and dtype.bits >= 32:
        return ir.FloatType() if dtype is DType.f32 else ir.DoubleType()
    return ir.IntType(dtype.bits)


@dataclass(frozen=True)
class Registers:
    """One thread's fragment as LLVM values, vector after vector."""

    type: FragmentType
    values: Sequence[ir.Value]

    def at(self, vector: int, element: int) -> ir.Value:
        """The value at a position in any shape that this fragment broadcasts to."""
        return self.values[vector % self.type.unroll * self.type.width + element % self.type.width]

    def broadcast(self, shape: FragmentType) -> list[ir.Value]:
        return [self.at(vector, element) for vector in range(shape.unroll) for element in range(shape.width)]

    def map(self, dtype: DType, function: Callable[[ir.Value], ir.Value]) -> "Registers":
        return Registers(replace(self.type, dtype=dtype), [function(value) for value in self.values])


class Assembler:
    """Emits calls, inline PTX and conversions through an LLVM builder."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Calls an NVVM intrinsic or a libdevice function."""
        module = self.builder.module
        function = module.globals.get(name)
        if function is None:
            function = ir.Function(module, ir.FunctionType(result, [a.type for a in arguments]), name)
        return self.builder.call(function, arguments)

    def ptx(
        self, text: str, results: Sequence[ir.Type], *arguments: ir.Value, touches_memory: bool = False
    ) -> list[ir.Value]:
        """Emits inline PTX. Its operands `$0`, `$1`, ... are the results, then the arguments."""
        constraints = [f"={_CONSTRAINTS[str(result)]}" for result in results]
        constraints += [_CONSTRAINTS[str(argument.type)] for argument in arguments]
        if touches_memory:
            constraints.append("~{memory}")
        returned = ir.LiteralStructType(results) if len(results) > 1 else results[0] if results else ir.VoidType()
        signature = ir.FunctionType(returned, [argument.type for argument in arguments])
        call = self.builder.asm(signature, text, ",".join(constraints), arguments, side_effect=touches_memory)
        if len(results) == 1:
            return [call]
        return [self.builder.extract_value(call, position) for position in range(len(results))]

    def usually(
        self, conditions: Sequence[ir.Value], quick: Callable[[], list[ir.Value]], general: Callable[[], list[ir.Value]]
    ) -> list[ir.Value]:
        """The values that `quick` emits, if all of `conditions` hold, as is likely; or else those of `general`."""
        builder, arms = self.builder, []
        with builder.if_else(functools.reduce(builder.and_, conditions), likely=True) as branches:
            for branch, emit in zip(branches, (quick, general), strict=True):
                with branch:
                    arms.append((emit(), builder.block))
        merged = [builder.phi(value.type) for value in arms[0][0]]
        for values, block in arms:
            for phi, value in zip(merged, values, strict=True):
                phi.add_incoming(value, block)
        return merged

    def resize(self, value: ir.Value, target: ir.IntType, signed: bool = False) -> ir.Value:
        if value.type.width > target.width:
            return self.builder.trunc(value, target)
        return self.builder.sext(value, target) if signed else self.builder.zext(value, target)

    def pack(self, values: Sequence[ir.Value], dtype: DType) -> list[ir.Value]:
        """Packs adjacent elements into the 32-bit words that hold them in memory."""
        builder = self.builder
        if dtype.is_float:
            values = [builder.bitcast(value, ir.IntType(dtype.bits)) for value in values]
        if dtype.bits == 64:
            return [builder.trunc(half, I32) for value in values for half in (value, builder.lshr(value, I64(32)))]
        words: list[ir.Value] = []
        for position, value in enumerate(values):
            shift = position * dtype.bits % 32
            bits = builder.zext(value, I32)
            words.append(builder.or_(words.pop(), builder.shl(bits, I32(shift))) if shift else bits)
        return words

    def unpack(self, words: Sequence[ir.Value], dtype: DType, count: int) -> list[ir.Value]:
        """Takes the first `count` elements out of 32-bit words."""
        builder = self.builder
        if dtype.bits == 64:
            wide = [builder.zext(word, I64) for word in words]
            values = [builder.or_(wide[2 * k], builder.shl(wide[2 * k + 1], I64(32))) for k in range(count)]
        else:
            places = [divmod(position * dtype.bits, 32) for position in range(count)]
            shifted = [builder.lshr(words[word], I32(shift)) if shift else words[word] for word, shift in places]
            values = [builder.trunc(value, ir.IntType(dtype.bits)) for value in shifted]
        if dtype is DType.boolean:
            return [builder.icmp_unsigned("!=", value, value.type(0)) for value in values]
        return [builder.bitcast(value, llvm_type(dtype)) for value in values]

    def convert(self, fragment: Registers, target: DType) -> Registers:
        """Converts between types. 16-bit floats always go through f32."""
        source = fragment.type.dtype
        if source is target:
            return fragment
        if source.is_half:
            return self.convert(fragment.map(DType.f32, lambda value: self.widen_half(value, source)), target)
        if target.is_half:
            return self._round(self.convert(fragment, DType.f32), target)
        return fragment.map(target, lambda value: self._convert(value, source, target))

    def widen_half(self, value: ir.Value, source: DType) -> ir.Value:
        if source is DType.f16:
            return self.ptx("cvt.f32.f16 $0, $1;", [ir.FloatType()], value)[0]
        return self.builder.bitcast(self.builder.shl(self.builder.zext(value, I32), I32(16)), ir.FloatType())

    def _round(self, fragment: Registers, target: DType) -> Registers:
        # The paired conversion rounds two values for the price of one.
        halves: list[ir.Value] = []
        for start in range(0, len(fragment.values), 2):
            pair = fragment.values[start : start + 2]
            word = self.ptx(f"cvt.rn.{target}x2.f32 $0, $1, $2;", [I32], pair[-1], pair[0])
            halves += self.unpack(word, target, len(pair))
        return Registers(replace(fragment.type, dtype=target), halves)

    def _convert(self, value: ir.Value, source: DType, target: DType) -> ir.Value:
        builder, result = self.builder, llvm_type(target)
        if target is DType.boolean:
            return (builder.fcmp_unordered if source.is_float else builder.icmp_unsigned)("!=", value, value.type(0))
        if source.is_float and target.is_float:
            return builder.fpext(value, result) if target.bits > source.bits else builder.fptrunc(value, result)
        if target.is_float:
            return builder.sitofp(value, result) if source.kind == "int" else builder.uitofp(value, result)
        if source.is_float:
            # LLVM leaves an out-of-range conversion undefined; PTX saturates, as eager's kernels do.
            through = target.saturated_as
            opcode = f"cvt.rzi.{'s' if through.kind == 'int' else 'u'}{through.bits}.{source} $0, $1;"
            value = self.ptx(opcode, [llvm_type(through)], value)[0]
        return self.resize(value, result, signed=source.kind == "int")
