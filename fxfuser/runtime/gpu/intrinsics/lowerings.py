"""The lowerings of the primitives for memory, synchronization and reductions, to LLVM IR and inline PTX."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import (
    ASSOCIATIVE,
    COMPARISONS,
    ELEMENTWISE,
    LINE_BYTES,
    PHILOX,
    VECTOR_BYTES,
    WARP,
    FragmentType,
    Number,
    PointerType,
    TableType,
    broadcast,
    common_dtype,
    mailbox_words,
)
from fxfuser.language.windows import window_totals
from fxfuser.runtime.gpu.intrinsics.arithmetic import divide_by_few, float_op, integer_op, paired_op
from fxfuser.runtime.gpu.intrinsics.float8 import Float8Assembler
from fxfuser.runtime.gpu.intrinsics.registers import BIT, I32, I64, Registers, llvm_type

# Stands for the kernel's name in inline PTX, until that is known.
KERNEL_NAME = "fxfuser_this_kernel"
DYNAMIC_SHARED = "fxfuser_dynamic_shared"
_SHARED_SPACE, _GLOBAL_SPACE = 3, 1
_SHUFFLE_FROM, _SHUFFLE_UP, _SHUFFLE_DOWN, _SHUFFLE_XOR = range(4)
_WORDS = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


@dataclass(frozen=True)
class Address:
    """A pointer, as a 64-bit LLVM integer."""

    type: PointerType
    value: ir.Value
    tag: ir.Value | None = None
    """What `check_bounds` finds the bounds by: a tensor's slot, or the extent of a shared buffer."""


@dataclass(frozen=True)
class Scalar(Registers):
    """A Python number, in the type that Numba gave it."""

    literal: int = 0


@dataclass(frozen=True)
class Access:
    """The part of a fragment that one memory instruction moves: `count` elements from `position`, if `enabled`."""

    position: int
    count: int
    address: ir.Value
    enabled: ir.Value | None


class Lowerings(Float8Assembler):
    """Lowers each primitive in the method of its name, which takes the result's type and then the arguments."""

    def emit(self, name: str, result: Any, arguments: Sequence[Any]) -> Registers | Address | None:
        if name in ELEMENTWISE:
            return self._elementwise(name, *arguments)
        if name in DType.__members__:
            return self.convert(arguments[0], DType[name])
        return getattr(self, name)(result, *arguments)

    def _elementwise(self, name: str, *operands: Registers) -> Registers:
        dtype = common_dtype(*(operand.type for operand in operands if not isinstance(operand, Scalar)))
        shape = broadcast(DType.boolean if name in COMPARISONS else dtype.wide, *(o.type for o in operands))
        if dtype.is_half and name in ("add", "sub", "mul") and not any(isinstance(o, Scalar) for o in operands):
            halves = paired_op(self, name, dtype, *(operand.broadcast(shape) for operand in operands))
            return Registers(replace(shape, dtype=dtype), halves)
        columns = [self.convert(operand, dtype.wide).broadcast(shape) for operand in operands]
        scalar_op = float_op if dtype.is_float else integer_op
        if name == "truediv" and dtype.wide is DType.f32 and len(columns[0]) >= 4 * len(operands[1].values):
            wide = Registers(shape, divide_by_few(self, *columns))
        else:
            wide = Registers(shape, [scalar_op(self, name, dtype.wide, *row) for row in zip(*columns, strict=True)])
        return wide if name in COMPARISONS else self.convert(wide, dtype)

    def thread_id(self, result: FragmentType) -> Registers:
        return Registers(result, [self.call("llvm.nvvm.read.ptx.sreg.tid.x", I32)])

    def block_id(self, result: FragmentType) -> Registers:
        return Registers(result, [self.call("llvm.nvvm.read.ptx.sreg.ctaid.x", I32)])

    def vector(self, result: FragmentType, count: Scalar) -> Registers:
        return Registers(result, [I32(position) for position in range(count.literal)])

    unroll = vector

    def spread(self, result: FragmentType, value: Registers, *shape: Scalar) -> Registers:
        return Registers(result, value.broadcast(result))

    def window(self, result: FragmentType, low: Registers, high: Registers, start: Registers) -> Registers:
        builder, dtype, count = self.builder, result.dtype, result.width
        bits = builder.mul(builder.and_(self.convert(start, DType.u32).values[0], I32(count - 1)), I32(dtype.bits))
        values: list[ir.Value] = []
        for first in range(0, len(low.values), count):
            words = self.pack([*low.values[first : first + count], *high.values[first : first + count]], dtype)
            # Registers cannot be indexed, so they move by each bit of the distance in turn.
            for step in (1 << bit for bit in reversed(range(len(words).bit_length() - 2))):
                moves = builder.icmp_unsigned("!=", builder.and_(bits, I32(32 * step)), I32(0))
                words = [builder.select(moves, *pair) for pair in zip(words[step:], words, strict=False)]
            if dtype.bits < 32:
                pairs = itertools.pairwise(words)
                words = [self.ptx("shf.r.wrap.b32 $0, $1, $2, $3;", [I32], *pair, bits)[0] for pair in pairs]
            values += self.unpack(words, dtype, count)
        return Registers(result, values)

    def pick(self, result: FragmentType, *arguments: Registers) -> Registers:
        pieces = [piece for piece in arguments if not isinstance(piece, Scalar)]
        places = [(piece, element) for piece in pieces for element in range(piece.type.width)]
        picked = [places[position.literal] for position in arguments if isinstance(position, Scalar)]
        return Registers(result, [piece.at(vector, k) for vector in range(result.unroll) for piece, k in picked])

    def where(self, result: FragmentType, condition: Registers, *choices: Registers) -> Registers:
        columns = [
            fragment.broadcast(result) for fragment in (condition, *(self.convert(c, result.dtype) for c in choices))
        ]
        return Registers(result, [self.builder.select(*row) for row in zip(*columns, strict=True)])

    def bitcast(self, result: FragmentType, value: Registers, dtype: str) -> Registers:
        return value.map(result.dtype, lambda bits: self.builder.bitcast(bits, llvm_type(result.dtype)))

    def _accesses(
        self, pointer: Address, shape: FragmentType, index: Registers, width: Scalar | None, mask: Registers | None
    ) -> Iterator[Access]:
        """Splits a load or store into its instructions. Every memory access gets its addresses here."""
        builder, itemsize = self.builder, pointer.type.dtype.itemsize
        adjacent = width.literal if width else 1
        count = pointer.type.vector_bytes(adjacent) // itemsize
        offsets = self.convert(index, DType.i64)
        for vector, element in itertools.product(range(shape.unroll), range(0, shape.width, count)):
            start = builder.add(pointer.value, builder.mul(offsets.at(vector, element), I64(itemsize)))
            address = builder.add(start, I64(element % adjacent * itemsize))
            position = vector * shape.width + element
            if mask is None or mask.type.width == 1 or count == 1:
                yield Access(position, count, address, mask.at(vector, element) if mask else None)
                continue
            # A vector that the mask cuts through moves one element at a time.
            live = [mask.at(vector, element + step) for step in range(count)]
            whole = functools.reduce(builder.and_, live)
            yield Access(position, count, address, whole)
            cut = builder.xor(whole, BIT(1))
            for step in range(count):
                yield Access(
                    position + step, 1, builder.add(address, I64(step * itemsize)), builder.and_(live[step], cut)
                )

    def _writes(self, pointer: Address, *place: Any) -> Iterator[Access]:
        """The accesses of a write, which the bounds check holds back after a bad index."""
        return self._accesses(pointer, *place)

    def _predicated(
        self, instruction: str, results: int, enabled: ir.Value | None, *arguments: ir.Value
    ) -> list[ir.Value]:
        """Runs a memory instruction if `enabled`; its 32-bit results are zero otherwise."""
        if enabled is not None:
            zeroes = "".join(f"mov.b32 ${position}, 0; " for position in range(results))
            test = f".reg .pred live; setp.ne.b32 live, ${results + len(arguments)}, 0;"
            instruction = f"{{ {test} {zeroes}@live {instruction} }}"
            arguments = (*arguments, self.builder.zext(enabled, I32))
        return self.ptx(instruction, [I32] * results, *arguments, touches_memory=True)

    def load(
        self,
        result: FragmentType,
        pointer: Address,
        index: Registers,
        width: Scalar | None = None,
        mask: Registers | None = None,
    ) -> Registers:
        space = _load_space(pointer.type)
        values: dict[int, ir.Value] = {}
        for access in self._accesses(pointer, result, index, width, mask):
            size = access.count * result.dtype.itemsize
            words = max(1, size // 4)
            instruction = f"ld.{space}.{_WORDS[size]} {_operands(0, words)}, [${words}];"
            loaded = self._predicated(instruction, words, access.enabled, access.address)
            for position, value in enumerate(self.unpack(loaded, result.dtype, access.count), access.position):
                earlier = values.get(position)
                values[position] = value if earlier is None else self.builder.select(access.enabled, value, earlier)
        return Registers(result, list(values.values()))

    def prefetch(self, result: None, pointer: Address, index: Registers, mask: Registers | None = None) -> None:
        for access in self._accesses(pointer, broadcast(DType.u8, index.type, (mask or index).type), index, None, mask):
            self._predicated("prefetch.global.L2 [$0];", 0, access.enabled, access.address)

    def store(
        self,
        result: None,
        pointer: Address,
        index: Registers,
        value: Registers,
        width: Scalar | None = None,
        mask: Registers | None = None,
    ) -> None:
        dtype = pointer.type.dtype
        shape = broadcast(
            dtype, index.type, FragmentType(dtype, 1, width.literal if width else 1), (mask or index).type
        )
        values = self.convert(value, dtype).broadcast(shape)
        space = "shared" if pointer.type.shared else "global"
        for access in self._writes(pointer, shape, index, width, mask):
            words = self.pack(values[access.position : access.position + access.count], dtype)
            instruction = f"st.{space}.{_WORDS[access.count * dtype.itemsize]} [$0], {_operands(1, len(words))};"
            self._predicated(instruction, 0, access.enabled, access.address, *words)

    def entry(self, result: FragmentType | PointerType, table: TableType, position: Registers) -> Registers | Address:
        # Indexing the parameter in LLVM would first copy all of it to each thread's local memory.
        place = f"mov.u64 place, {KERNEL_NAME}_param_{table.position}; mad.wide.u32 place, $1, 8, place;"
        (word,) = self.ptx(f"{{ .reg .u64 place; {place} ld.param.u64 $0, [place]; }}", [I64], position.values[0])
        return Address(result, word) if isinstance(result, PointerType) else Registers(result, [word])

    def random_bits(
        self, result: FragmentType, seed: Registers, stream: Scalar, index: Registers, width: Scalar | None = None
    ) -> Registers:
        builder, offsets, adjacent = self.builder, self.convert(index, DType.i64), width.literal if width else 1
        words: list[ir.Value] = []
        for vector, element in itertools.product(range(result.unroll), range(0, result.width, min(adjacent, 4))):
            start = builder.add(offsets.at(vector, element), I64(element % adjacent))
            block = self._philox(seed.values[0], stream.literal, builder.lshr(start, I64(2)))
            for bit in (2, 1)[: {1: 2, 2: 1}.get(adjacent, 0)]:
                is_upper = builder.icmp_unsigned("!=", builder.and_(start, I64(bit)), I64(0))
                block = [builder.select(is_upper, *pair) for pair in zip(block[bit:], block[:bit], strict=True)]
            words += block
        return Registers(result, words)

    def _philox(self, seed: ir.Value, stream: int, counter: ir.Value) -> list[ir.Value]:
        builder, (multipliers, steps, rounds) = self.builder, PHILOX
        keys, words = self.pack([seed], DType.i64), [*self.pack([counter], DType.i64), I32(stream), I32(0)]
        for _ in range(rounds):
            products = (builder.mul(builder.zext(w, I64), I64(m)) for w, m in zip(words[::2], multipliers, strict=True))
            a_low, a_high, b_low, b_high = self.pack(list(products), DType.i64)
            mixed = (
                builder.xor(builder.xor(h, w), k) for h, w, k in zip((b_high, a_high), words[1::2], keys, strict=True)
            )
            words = [next(mixed), b_low, next(mixed), a_low]
            keys = [builder.add(key, I32(step)) for key, step in zip(keys, steps, strict=True)]
        return words

    def check_index(
        self, result: FragmentType, index: Registers, size: Scalar, mask: Registers | None = None
    ) -> Registers:
        builder, values = self.builder, index.broadcast(result)
        limit = self.convert(size, DType.i64).values[0]
        outside = [builder.icmp_unsigned(">=", value, limit) for value in values]
        if mask is not None:
            outside = [builder.and_(*pair) for pair in zip(outside, mask.broadcast(result), strict=True)]
        with builder.if_then(functools.reduce(builder.or_, outside), likely=False):
            message = self._string("index out of range; FXFUSER_CHECK_BOUNDS=1 names the line")
            origin = self._string("fxfuser")
            self.call("__assertfail", ir.VoidType(), message, origin, I32(0), origin, I64(1))
            # Otherwise the assembler keeps every live value across that call, at the cost of many registers.
            self.ptx("trap;", [], touches_memory=True)
        return Registers(result, values)

    def _variable(self, contents: ir.Constant, space: int) -> ir.GlobalVariable:
        module = self.builder.module
        variable = ir.GlobalVariable(module, contents.type, module.get_unique_name("fxfuser_data"), addrspace=space)
        variable.linkage, variable.align, variable.initializer = "internal", VECTOR_BYTES, contents
        return variable

    def _string(self, text: str) -> ir.Value:
        data, byte = bytearray(text.encode() + b"\0"), ir.IntType(8)
        variable = self._variable(ir.ArrayType(byte, len(data))(data), _GLOBAL_SPACE)
        first = self.builder.bitcast(variable, byte.as_pointer(_GLOBAL_SPACE))
        return self.builder.addrspacecast(first, byte.as_pointer())

    def shared(self, result: PointerType, dtype: str, count: Scalar, first_byte: Scalar | None = None) -> Address:
        if first_byte is not None:
            module, name = self.builder.module, DYNAMIC_SHARED
            if name not in module.globals:
                ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), 0), name, _SHARED_SPACE).align = LINE_BYTES
            start = self.builder.ptrtoint(module.globals[name], I64)
            return Address(result, self.builder.add(start, I64(first_byte.literal)))
        contents = ir.ArrayType(ir.IntType(8), count.literal * result.dtype.itemsize)(ir.Undefined)
        return Address(result, self.builder.ptrtoint(self._variable(contents, _SHARED_SPACE), I64))

    def barrier(self, result: None) -> None:
        self.call("llvm.nvvm.barrier0", ir.VoidType())

    def wait_for_previous_kernel(self, result: None) -> None:
        self.ptx("griddepcontrol.wait; griddepcontrol.launch_dependents;", [], touches_memory=True)

    def wait_for_cluster_start(self, result: None) -> None:
        self.ptx("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;", [], touches_memory=True)

    def cluster_barrier(self, result: None) -> None:
        self.ptx("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;", [], touches_memory=True)

    def send(
        self, result: None, buffer: Address, peer: Registers, index: Registers, value: Registers, mask: Registers
    ) -> None:
        dtype, width = value.type.dtype, Scalar(FragmentType(DType.i64), [], value.type.width)
        for access in self._accesses(buffer, value.type, index, width, mask):
            # A masked-off thread may name a block that does not exist.
            rank = self.builder.select(access.enabled, peer.values[0], I32(0))
            (remote,) = self.ptx("mapa.shared::cluster.u32 $0, $1, $2;", [I32], self.resize(access.address, I32), rank)
            words = self.pack(value.values[access.position : access.position + access.count], dtype)
            instruction = (
                f"st.shared::cluster.{_WORDS[access.count * dtype.itemsize]} [$0], {_operands(1, len(words))};"
            )
            self._predicated(instruction, 0, access.enabled, remote, *words)

    def block_any(self, result: FragmentType, condition: Registers) -> Registers:
        votes = self.call("llvm.nvvm.barrier0.or", I32, self.builder.zext(condition.values[0], I32))
        return Registers(result, [self.builder.icmp_unsigned("!=", votes, I32(0))])

    def fence(self, result: None, mask: Registers) -> None:
        self._predicated("fence.acq_rel.gpu;", 0, mask.values[0])

    def take_ticket(
        self, result: FragmentType, pointer: Address, index: Registers, tickets: Scalar, mask: Registers
    ) -> Registers:
        (access,) = self._accesses(pointer, result, index, None, mask)
        last = self.builder.sub(self.convert(tickets, DType.u32).values[0], I32(1))
        return Registers(
            result, self._predicated("atom.global.inc.u32 $0, [$1], $2;", 1, access.enabled, access.address, last)
        )

    def _tickets_out(self, pointer: Address, index: Registers, mask: Registers) -> ir.Value:
        (access,) = self._accesses(pointer, FragmentType(DType.u32), index, None, mask)
        return self._predicated("ld.relaxed.gpu.global.u32 $0, [$1];", 1, access.enabled, access.address)[0]

    def all_taken(self, result: FragmentType, pointer: Address, index: Registers, mask: Registers) -> Registers:
        is_zero = self.builder.icmp_unsigned("==", self._tickets_out(pointer, index, mask), I32(0))
        return Registers(result, [self.builder.and_(is_zero, mask.values[0])])

    def wait_until_all_taken(self, result: None, pointer: Address, index: Registers, mask: Registers) -> None:
        builder = self.builder
        waiting, done = builder.append_basic_block("wait"), builder.append_basic_block("wait.done")
        builder.branch(waiting)
        builder.position_at_end(waiting)
        builder.cbranch(builder.icmp_unsigned("!=", self._tickets_out(pointer, index, mask), I32(0)), waiting, done)
        builder.position_at_end(done)

    def _combine(self, kind: str, fragments: Sequence[Registers]) -> Registers:
        return functools.reduce(functools.partial(self._elementwise, ASSOCIATIVE[kind]), fragments)

    def reduce_unrolled(self, result: FragmentType, kind: str, value: Registers) -> Registers:
        return self._combine(kind, _each_vector(value))

    def reduce_windows(
        self, result: FragmentType, kind: str, value: Registers, width: Scalar, stride: Scalar
    ) -> Registers:
        combine = functools.partial(self._elementwise, ASSOCIATIVE[kind])
        totals = window_totals(_each_vector(value), combine, width.literal, stride.literal)
        return Registers(result, [element for total in totals for element in total.values])

    def reduce_vector(self, result: FragmentType, kind: str, value: Registers) -> Registers:
        return self._combine(kind, _each_element(value))

    def _shuffle(self, mode: int, fragment: Registers, distance: int | ir.Value) -> Registers:
        operand = I32(distance) if isinstance(distance, int) else distance
        dtype, returned = fragment.type.dtype, ir.LiteralStructType([I32, BIT])
        edge = I32(0 if mode == _SHUFFLE_UP else WARP - 1)
        calls = [
            self.call("llvm.nvvm.shfl.sync.i32", returned, I32(-1), I32(mode), word, operand, edge)
            for word in self.pack(fragment.values, dtype)
        ]
        words = [self.builder.extract_value(call, 0) for call in calls]
        return Registers(fragment.type, self.unpack(words, dtype, len(fragment.values)))

    def warp_reduce(
        self, result: FragmentType, kind: str, value: Registers, threads: Scalar, stride: Scalar | None = None
    ) -> Registers:
        for step in range(threads.literal.bit_length() - 1):
            value = self._combine(
                kind, [value, self._shuffle(_SHUFFLE_XOR, value, (stride.literal if stride else 1) << step)]
            )
        return value

    def uniform(self, result: Number, value: Registers) -> Registers:
        return self.convert(value, result.dtype)

    def most_in_warp(self, result: Number, count: Registers) -> Registers:
        return self.convert(self.warp_reduce(count.type, "max", count, Scalar(count.type, [], WARP)), result.dtype)

    def _running(self, kind: str, parts: Sequence[Registers], start: Registers, step: Scalar | None) -> list[Registers]:
        """`start`, and then its combination with each more of `parts`, in the direction of `step`."""
        combine = functools.partial(self._elementwise, ASSOCIATIVE[kind])
        return list(itertools.accumulate(parts[:: step.literal if step else 1], combine, initial=start))

    def scan_vector(
        self, result: FragmentType, kind: str, value: Registers, start: Registers, step: Scalar | None = None
    ) -> Registers:
        totals = self._running(kind, _each_element(value), start, step)[1:][:: step.literal if step else 1]
        return Registers(result, [total.values[vector] for vector in range(result.unroll) for total in totals])

    def prefix_unrolled(
        self, result: FragmentType, kind: str, value: Registers, start: Registers, step: Scalar | None = None
    ) -> Registers:
        totals = self._running(kind, _each_vector(value), start, step)[:-1][:: step.literal if step else 1]
        return Registers(
            result, [element for total in totals for element in total.broadcast(replace(result, unroll=1))]
        )

    def warp_scan(
        self, result: FragmentType, kind: str, value: Registers, threads: Scalar, stride: Scalar | None = None
    ) -> Registers:
        builder, apart = self.builder, stride.literal if stride else 1
        thread = self.thread_id(FragmentType(DType.u32)).values[0]
        place = builder.and_(thread if apart > 0 else builder.not_(thread), I32((threads.literal - 1) * abs(apart)))
        for step in range(threads.literal.bit_length() - 1):
            exists = builder.icmp_unsigned(">=", place, I32(abs(apart) << step))
            earlier = self._shuffle(_SHUFFLE_UP if apart > 0 else _SHUFFLE_DOWN, value, abs(apart) << step)
            joined = self._combine(kind, [earlier, value])
            value = self.where(result, Registers(FragmentType(DType.boolean), [exists]), joined, value)
        return value

    def from_lane(self, result: FragmentType, value: Registers, lane: Registers) -> Registers:
        return self._shuffle(_SHUFFLE_FROM, value, lane.values[0])

    def _slots(self, mailbox: Address, index: Registers, words: int, width: int, mask: Registers) -> list[Access]:
        """The accesses of a mailbox's elements, each of 32 bits and their flag."""
        first = self.builder.mul(self.convert(index, DType.i64).values[0], I64(words))
        starts = [self.builder.add(first, I64(word)) for word in range(0, words * width, 2)]
        places, pair = Registers(FragmentType(DType.i64, len(starts)), starts), Scalar(FragmentType(DType.i64), [], 2)
        return list(self._accesses(mailbox, FragmentType(DType.u32, len(starts), 2), places, pair, mask))

    def post(
        self, result: None, mailbox: Address, index: Registers, value: Registers, width: Scalar, mask: Registers
    ) -> None:
        dtype = value.type.dtype
        words = [word for element in value.values for word in self.pack([element], dtype)]
        for access, word in zip(
            self._slots(mailbox, index, mailbox_words(dtype), width.literal, mask), words, strict=True
        ):
            flagged = self.builder.or_(self.builder.zext(word, I64), I64(1 << 32))
            self._predicated("st.relaxed.gpu.global.b64 [$0], $1;", 0, access.enabled, access.address, flagged)

    def _may_wait(self) -> ir.Value:
        """Whether other blocks can be relied on to do what a thread waits for."""
        return BIT(1)

    def wait_for_post(
        self, result: FragmentType, mailbox: Address, index: Registers, dtype: str, width: Scalar, mask: Registers
    ) -> Registers:
        builder, each = self.builder, mailbox_words(result.dtype) // 2
        slots = self._slots(mailbox, index, 2 * each, width.literal, mask)
        waiting, done = builder.append_basic_block("wait"), builder.append_basic_block("wait.done")
        builder.branch(waiting)
        builder.position_at_end(waiting)
        read = "{ .reg .b64 slot; mov.b64 slot, 0x100000000; .reg .pred live; setp.ne.b32 live, $2, 0; "
        read += "@live ld.relaxed.gpu.global.b64 slot, [$1]; mov.b64 $0, slot; }"
        found = [self.ptx(read, [I64], s.address, builder.zext(s.enabled, I32), touches_memory=True)[0] for s in slots]
        flags = builder.lshr(functools.reduce(builder.and_, found), I64(32))
        builder.cbranch(builder.and_(builder.icmp_unsigned("==", flags, I64(0)), self._may_wait()), waiting, done)
        builder.position_at_end(done)
        words = [builder.trunc(slot, I32) for slot in found]
        return Registers(
            result, [self.unpack(words[k : k + each], result.dtype, 1)[0] for k in range(0, len(words), each)]
        )


def _load_space(pointer: PointerType) -> str:
    """The state space and cache operator of a load."""
    if pointer.shared:
        return "shared"
    if pointer.writable:
        return "global.cg"  # What another block may have written must bypass L1.
    # `nc` lets the assembler move a load past any store, so it is only for memory that the kernel never writes.
    return "global" if pointer.aliased else "global.nc"


def _operands(first: int, count: int) -> str:
    names = ", ".join(f"${position}" for position in range(first, first + count))
    return names if count == 1 else f"{{{names}}}"


def _each_vector(fragment: Registers) -> list[Registers]:
    """Splits a fragment into its vectors."""
    one, width = replace(fragment.type, unroll=1), fragment.type.width
    return [Registers(one, fragment.values[start : start + width]) for start in range(0, len(fragment.values), width)]


def _each_element(fragment: Registers) -> list[Registers]:
    """Splits a fragment into one for each position in its vectors."""
    column = FragmentType(fragment.type.dtype, fragment.type.unroll, 1)
    return [
        Registers(column, fragment.values[element :: fragment.type.width]) for element in range(fragment.type.width)
    ]
