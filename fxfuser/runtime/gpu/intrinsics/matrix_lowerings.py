"""The lowerings of the primitives that load operands for the tensor cores, and multiply on them."""

import itertools
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import FRAGMENT_WIDTH, FragmentType, broadcast
from fxfuser.runtime.gpu.intrinsics.lowerings import Address, Scalar
from fxfuser.runtime.gpu.intrinsics.registers import BIT, I32, Registers
from fxfuser.runtime.gpu.intrinsics.scatter_lowerings import ScatterLowerings

# An integer that is OR-ed into the low bits of this float adds itself to the float's value.
_CARRIER = {DType.bf16: 128, DType.f16: 1024}
_AND_THEN_XOR = 0xF0 & 0xCC ^ 0xAA
_EACH_BYTE, _EACH_HALF = 0x01010101, 0x00010001


def _bits(value: float, dtype: DType) -> int:
    if dtype is DType.f16:
        return int(np.float16(value).view(np.uint16))
    return int(np.float32(value).view(np.uint32)) >> 16


def operand_list(first: int, count: int) -> str:
    """That many operands of inline PTX, as one vector."""
    return "{" + ", ".join(f"${position}" for position in range(first, first + count)) + "}"


class MatrixLowerings(ScatterLowerings):
    """Adds dequantization, asynchronous copies and `mma` to the other lowerings."""

    def _rows(self, fragment: Registers) -> list[list[ir.Value]]:
        """Each vector of a fragment, packed into 32-bit words."""
        width = fragment.type.width
        return [
            self.pack(fragment.values[k : k + width], fragment.type.dtype)
            for k in range(0, len(fragment.values), width)
        ]

    def _bytes_of(self, low: ir.Value, high: ir.Value, *choices: int) -> ir.Value:
        """Builds a word from four of the eight bytes of `low` and `high`."""
        selector = sum(choice << 4 * position for position, choice in enumerate(choices))
        return self.call("llvm.nvvm.prmt", I32, low, high, I32(selector))

    def _masked(self, word: ir.Value, mask: int, flips: int) -> ir.Value:
        return self.ptx(f"lop3.b32 $0, $1, $2, $3, {_AND_THEN_XOR};", [I32], word, I32(mask), I32(flips))[0]

    def _fma(self, pair: ir.Value, factor: float, term: float, dtype: DType) -> ir.Value:
        constants = (I32(_bits(value, dtype) * _EACH_HALF) for value in (factor, term))
        return self.ptx(f"fma.rn.{dtype}x2 $0, $1, $2, $3;", [I32], pair, *constants)[0]

    def _from_pairs(self, result: FragmentType, pairs: Sequence[ir.Value]) -> Registers:
        return Registers(result, self.unpack(pairs, result.dtype, result.unroll * result.width))

    def widen(self, result: FragmentType, quantized: Registers, name: str, zero: Scalar) -> Registers:
        dtype, bias, pairs = result.dtype, 128 if quantized.type.dtype.kind == "int" else 0, []
        carrier = _CARRIER[dtype] if dtype is DType.f16 else 0
        for word, first in itertools.product(self.pack(quantized.values, quantized.type.dtype), (0, 2)):
            # The constant comes first, or `ptxas` spends the one immediate on it and reloads the selector each time.
            sources = I32(_bits(carrier, dtype)), self.builder.xor(word, I32(bias * _EACH_BYTE))
            pair, factor = self._bytes_of(*sources, first + 4, 1, first + 5, 1), 1
            if not carrier:
                # A bf16's significand cannot hold a byte. Under a zero byte it is a subnormal: itself times 2 ** -133.
                pair, factor = self._fma(pair, 2.0**127, 0, dtype), 2**6
            pairs.append(self._fma(pair, factor, -(carrier + bias + zero.literal), dtype))
        return self._from_pairs(result, pairs)

    def widen_nibbles(
        self, result: FragmentType, quantized: Registers, name: str, zero: Scalar, first: str
    ) -> Registers:
        dtype, bias, pairs = result.dtype, 8 if quantized.type.dtype.kind == "int" else 0, []
        carrier = (_bits(_CARRIER[dtype], dtype) | bias) * _EACH_HALF
        for word in self._nibble_pairs(quantized, first == "high"):
            pair = self._masked(word, 0xF * _EACH_HALF, carrier)
            pairs.append(self._fma(pair, 1, -(_CARRIER[dtype] + bias + zero.literal), dtype))
        return self._from_pairs(result, pairs)

    def _nibble_pairs(self, quantized: Registers, is_high_first: bool) -> list[ir.Value]:
        """Words with a nibble at the bottom of each half, in the order of the results of `widen_nibbles`."""
        builder = self.builder
        if quantized.type.width > 1:
            words = self.pack(quantized.values, quantized.type.dtype)
            return [builder.lshr(word, I32(4 * (element ^ is_high_first))) for word in words for element in range(4)]
        # A multiply lays a second copy of the byte where the upper half needs it.
        factor, shift = I32(1 | 1 << (20 if is_high_first else 12)), I32(4 * is_high_first)
        return [builder.lshr(builder.mul(builder.zext(byte, I32), factor), shift) for byte in quantized.values]

    def transposed(self, result: FragmentType, fragment: Registers) -> Registers:
        if result.dtype.bits != 8 or result.unroll % 4 or result.width % 4:
            return Registers(result, [fragment.at(a, b) for b in range(result.unroll) for a in range(result.width)])
        rows = self._rows(fragment)
        columns: list[list[ir.Value]] = [[] for _ in range(result.unroll)]
        for top, word in itertools.product(range(0, len(rows), 4), range(len(rows[0]))):
            a, b, c, d = (row[word] for row in rows[top : top + 4])
            for byte in (0, 2):
                upper, lower = (self._bytes_of(*pair, byte, byte + 4, byte + 1, byte + 5) for pair in ((a, b), (c, d)))
                columns[4 * word + byte].append(self._bytes_of(upper, lower, 0, 1, 4, 5))
                columns[4 * word + byte + 1].append(self._bytes_of(upper, lower, 2, 3, 6, 7))
        return Registers(result, [v for words in columns for v in self.unpack(words, result.dtype, result.width)])

    def repeated(self, result: FragmentType, fragment: Registers, vectors: Scalar, elements: Scalar) -> Registers:
        places = itertools.product(range(result.unroll), range(result.width))
        return Registers(result, [fragment.at(v // vectors.literal, e // elements.literal) for v, e in places])

    def joined(self, result: FragmentType, fragment: Registers, count: Scalar) -> Registers:
        return Registers(result, fragment.values)

    def interleaved(self, result: FragmentType, fragment: Registers, ways: Scalar) -> Registers:
        words, pairs = self.pack(fragment.values, result.dtype), []
        places = (
            np.arange(len(fragment.values)).reshape(-1, ways.literal, FRAGMENT_WIDTH // ways.literal).swapaxes(1, 2)
        )
        for low, high in places.reshape(-1, 2).tolist():
            a, b = low % 2 * 2, high % 2 * 2 + 4
            pairs.append(self._bytes_of(words[low // 2], words[high // 2], a, a + 1, b, b + 1))
        return self._from_pairs(result, pairs)

    def copy_async(
        self,
        result: None,
        buffer: Address,
        place: Registers,
        source: Address,
        index: Registers,
        width: Scalar,
        live: Registers | None = None,
        mask: Registers | None = None,
    ) -> None:
        builder, dtype, size = self.builder, buffer.type.dtype, width.literal * buffer.type.dtype.itemsize
        shape = broadcast(dtype, FragmentType(dtype, 1, width.literal), place.type, index.type)
        reads = self._elementwise("and_", live, mask) if live and mask else live or mask
        if not source.type.aligned:
            self.store(None, buffer, place, self.load(shape, source, index, width, reads), width, mask)
            return
        # Only whole vectors can pass by the L1 cache. The rest of a line is what the next iterations read.
        opcode = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B [$0], [$1], {size}"
        origins = self._accesses(source, shape, index, width, reads)
        for origin, target in zip(origins, self._writes(buffer, shape, place, width, mask), strict=True):
            arguments = [self.resize(target.address, I32), origin.address]
            if origin.enabled is not None:
                arguments.append(builder.select(origin.enabled, I32(size), I32(0)))
            self._predicated(f"{opcode}{', $2' * (len(arguments) - 2)};", 0, target.enabled, *arguments)

    def commit_copies(self, result: None) -> None:
        self.ptx("cp.async.commit_group;", [], touches_memory=True)

    def wait_for_copies(self, result: None, pending: Scalar) -> None:
        self.ptx(f"cp.async.wait_group {pending.literal};", [], touches_memory=True)

    def load_fragments(self, result: FragmentType, buffer: Address, index: Registers, modifier: str = "") -> Registers:
        builder, words = self.builder, []
        for access in self._accesses(buffer, result, index, Scalar(FragmentType(DType.i64), [], FRAGMENT_WIDTH), None):
            # A whole warp takes part, so an access that is refused goes to the buffer's start.
            address = builder.select(BIT(1) if access.enabled is None else access.enabled, access.address, buffer.value)
            instruction = f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {operand_list(0, 4)}, [$4];"
            words += self.ptx(instruction, [I32] * 4, self.resize(address, I32), touches_memory=True)
        return self._from_pairs(result, words)

    def load_transposed_fragments(self, result: FragmentType, buffer: Address, index: Registers) -> Registers:
        return self.load_fragments(result, buffer, index, ".trans")

    def _products(
        self, sums: Registers, weights: Registers, x: Registers, positions: Registers | None = None
    ) -> Registers:
        """Emits one `mma` instruction for each 16 rows of weights, 8 rows of `x` and two words of weights."""
        dtype, width, totals = x.type.dtype, sums.type.width, list(sums.values)
        left, right = self._rows(weights), self._rows(x)
        taken = len(right[0]) // len(left[0]) * 2
        kind = "mma.sp::ordered_metadata.sync.aligned.m16n8k32" if positions else "mma.sync.aligned.m16n8k16"
        operands = [operand_list(0, 4), operand_list(4, 4), operand_list(8, taken), operand_list(8 + taken, 4)]
        for step, top, group in itertools.product(range(len(left[0]) // 2), range(0, len(left), 2), range(len(right))):
            places = [(top + row) * width + 2 * group + element for row in (0, 1) for element in (0, 1)]
            arguments = [left[top + row][2 * step + word] for word in (0, 1) for row in (0, 1)]
            arguments += [*right[group][taken * step : taken * (step + 1)], *(totals[place] for place in places)]
            arguments += self.pack(positions.values[top : top + 2], DType.i16) if positions else []
            metadata = [f"${12 + taken}", str(step)] if positions else []
            instruction = f"{kind}.row.col.f32.{dtype}.{dtype}.f32 {', '.join(operands + metadata)};"
            # All of a warp must reach it together, so it may not be moved.
            for place, total in zip(
                places, self.ptx(instruction, [ir.FloatType()] * 4, *arguments, touches_memory=True), strict=True
            ):
                totals[place] = total
        return Registers(sums.type, totals)

    def mma(self, result: FragmentType, sums: Registers, weights: Registers, x: Registers) -> Registers:
        return self._products(sums, weights, x)

    def sparse_mma(
        self, result: FragmentType, sums: Registers, kept: Registers, positions: Registers, x: Registers
    ) -> Registers:
        return self._products(sums, kept, x, positions)
