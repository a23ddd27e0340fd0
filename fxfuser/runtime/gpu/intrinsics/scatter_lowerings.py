"""The lowerings of the primitives whose threads may hit the same place."""

from dataclasses import replace

from llvmlite import ir

from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import NO_KEY, FragmentType, broadcast, has_vector_atomics
from fxfuser.runtime.gpu.intrinsics.float8 import CAPABILITY
from fxfuser.runtime.gpu.intrinsics.lowerings import Address, Lowerings, Scalar
from fxfuser.runtime.gpu.intrinsics.registers import BIT, I32, I64, Registers

_SWAPPED_BYTES = 8


class ScatterLowerings(Lowerings):
    """Adds atomics to the other lowerings."""

    def scatter(
        self,
        result: None,
        kind: str,
        pointer: Address,
        index: Registers,
        value: Registers,
        width: Scalar | None = None,
        mask: Registers | None = None,
    ) -> None:
        dtype, adjacent = pointer.type.dtype, width.literal if width else 1
        shape = broadcast(dtype, index.type, FragmentType(dtype, 1, adjacent), (mask or index).type, value.type)
        starts = FragmentType(index.type.dtype, shape.unroll, shape.width if adjacent == 1 else 1)
        index = Registers(starts, index.broadcast(starts))
        if kind == "assign":
            self.store(None, pointer, index, value, width, mask)
            return
        values, space = value.broadcast(shape), "shared" if pointer.type.shared else "global"
        # A GPU adds floats in shared memory by a loop too, but one in which a warp's threads take turns.
        has_instruction = kind != "prod" if dtype.is_integer else kind == "sum" and not pointer.type.shared
        if has_instruction and not has_vector_atomics(kind, dtype, CAPABILITY.get()):
            pointer = replace(pointer, type=replace(pointer.type, aligned=False))
        for access in self._writes(pointer, shape, index, width, mask):
            operands = values[access.position : access.position + access.count]
            if has_instruction:
                self._predicated(
                    _reduction(space, kind, dtype, access.count), 0, access.enabled, access.address, *operands
                )
                continue
            count = min(access.count, _SWAPPED_BYTES // dtype.itemsize)
            for first in range(0, access.count, count):
                address = self.builder.add(access.address, I64(first * dtype.itemsize))
                part = Registers(FragmentType(dtype, 1, count), operands[first : first + count])
                self._compare_and_swap(space, kind, address, part, BIT(1) if access.enabled is None else access.enabled)

    def _compare_and_swap(self, space: str, kind: str, address: ir.Value, operand: Registers, live: ir.Value) -> None:
        """Combines 4 or 8 bytes into memory. A warp tries again until no other thread has got there in between."""
        builder, type, start = self.builder, operand.type, self._to_bits(operand)
        entry, attempt, done = builder.block, builder.append_basic_block("swap"), builder.append_basic_block("swapped")
        builder.cbranch(self._any_in_warp(live), attempt, done)
        builder.position_at_end(attempt)
        is_pending, bits = builder.phi(BIT), builder.phi(start.type)
        operand = self._from_bits(bits, type)
        old = self._if(is_pending, f"ld.volatile.{space}.b{start.type.width} $0, [$1];", start.type(0), address)
        new = self._to_bits(self._combine(kind, [self._from_bits(old, type), operand]))
        changes = builder.and_(is_pending, builder.icmp_unsigned("!=", new, old))
        found = self._if(changes, f"atom.{space}.cas.b{start.type.width} $0, [$1], $2, $3;", old, address, old, new)
        has_failed, again = builder.icmp_unsigned("!=", found, old), builder.append_basic_block("swap.again")
        builder.cbranch(self._any_in_warp(has_failed), again, done)
        builder.position_at_end(again)
        operand, is_kept = self._pair_up(kind, builder.select(has_failed, address, I64(-1)), operand)
        is_pending.add_incoming(live, entry)
        is_pending.add_incoming(builder.and_(has_failed, is_kept), builder.block)
        bits.add_incoming(start, entry)
        bits.add_incoming(self._to_bits(operand), builder.block)
        builder.branch(attempt)
        builder.position_at_end(done)

    def _pair_up(self, kind: str, address: ir.Value, operand: Registers) -> tuple[Registers, ir.Value]:
        """Halves the threads that contend for an address: every second one hands its operand to the one before.

        Gives a thread's new operand, and whether it still has one.
        """
        builder, dtype = self.builder, operand.type.dtype
        (rivals,) = self.ptx("match.any.sync.b64 $0, $1, -1;", [I32], address, touches_memory=True)
        earlier, later = (
            builder.and_(rivals, self.call(f"llvm.nvvm.read.ptx.sreg.lanemask.{side}", I32)) for side in ("lt", "gt")
        )
        partner, shuffle = builder.cttz(later, BIT(0)), "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        words = self.pack(operand.values, dtype)
        taken = [self.ptx(shuffle, [I32], word, partner, touches_memory=True)[0] for word in words]
        both = self._combine(kind, [operand, Registers(operand.type, self.unpack(taken, dtype, operand.type.width))])
        has_partner = Registers(FragmentType(DType.boolean), [builder.icmp_unsigned("!=", later, I32(0))])
        is_second = builder.trunc(builder.ctpop(earlier), BIT)
        return self.where(operand.type, has_partner, both, operand), builder.not_(is_second)

    def _any_in_warp(self, condition: ir.Value) -> ir.Value:
        vote = "{ .reg .pred holds; setp.ne.b32 holds, $1, 0; vote.sync.ballot.b32 $0, holds, -1; }"
        (votes,) = self.ptx(vote, [I32], self.builder.zext(condition, I32), touches_memory=True)
        return self.builder.icmp_unsigned("!=", votes, I32(0))

    def _if(self, condition: ir.Value, instruction: str, otherwise: ir.Value, *arguments: ir.Value) -> ir.Value:
        """The result of a memory instruction that runs only if `condition` holds."""
        start = f"mov.b{otherwise.type.width} $0, ${len(arguments) + 1};"
        text = f"{{ .reg .pred live; setp.ne.b32 live, ${len(arguments) + 2}, 0; {start} @live {instruction} }}"
        flag = self.builder.zext(condition, I32)
        return self.ptx(text, [otherwise.type], *arguments, otherwise, flag, touches_memory=True)[0]

    def _to_bits(self, fragment: Registers) -> ir.Value:
        words = self.pack(fragment.values, fragment.type.dtype)
        return words[0] if len(words) == 1 else self.unpack(words, DType.i64, 1)[0]

    def _from_bits(self, bits: ir.Value, type: FragmentType) -> Registers:
        words = [bits] if bits.type == I32 else self.pack([bits], DType.i64)
        return Registers(type, self.unpack(words, type.dtype, type.width))

    def claim(
        self, result: FragmentType, owners: Address, askers: Address, slot: Registers, key: Registers, mask: Registers
    ) -> Registers:
        builder, free, answers = self.builder, I32(NO_KEY), []
        places = (self._writes(buffer, key.type, slot, None, mask) for buffer in (owners, askers))
        for own, owner_at, asker_at in zip(key.values, *places, strict=True):
            owner = self._if(owner_at.enabled, "ld.volatile.shared.b32 $0, [$1];", free, owner_at.address)
            asks = builder.and_(asker_at.enabled, builder.icmp_unsigned("==", owner, free))
            asker = self._if(asks, "atom.shared.exch.b32 $0, [$1], $2;", free, asker_at.address, own)
            takes = builder.and_(builder.and_(asks, owner_at.enabled), builder.icmp_unsigned("==", asker, own))
            found = self._if(takes, "atom.shared.cas.b32 $0, [$1], $2, $3;", owner, owner_at.address, free, own)
            has_won = builder.and_(takes, builder.icmp_unsigned("==", found, free))
            is_own = builder.and_(owner_at.enabled, builder.icmp_unsigned("==", found, own))
            answers.append(builder.or_(has_won, is_own))
        return Registers(result, answers)


def _reduction(space: str, kind: str, dtype: DType, count: int) -> str:
    """The instruction that combines `count` adjacent elements into memory."""
    suffix = dtype.name.replace("i", "u" if kind == "sum" else "s")
    operation = f"red.{space}.{'add' if kind == 'sum' else kind}"
    if count == 1:
        return f"{operation}.{suffix} [$0], $1;"
    return f"{operation}.v{count}.{suffix} [$0], {{{', '.join(f'${k + 1}' for k in range(count))}}};"
