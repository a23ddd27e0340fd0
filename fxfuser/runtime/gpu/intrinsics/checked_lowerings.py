"""The lowerings under `check_bounds`. Every access passes through `_accesses`, so that is where it is checked."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llvmlite import ir

from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import TILE_ALIGNMENT
from fxfuser.language.kernel import Kernel
from fxfuser.language.primitives import FragmentType, PointerType, TableType
from fxfuser.runtime.gpu.access_record import ALARM_ADDRESS, FIRST_EXTENT, SHARED_SLOT, Problem, Record, first_slots
from fxfuser.runtime.gpu.intrinsics.hopper_lowerings import HopperLowerings
from fxfuser.runtime.gpu.intrinsics.lowerings import Access, Address, Scalar
from fxfuser.runtime.gpu.intrinsics.registers import BIT, I32, I64, Registers


class CheckedLowerings(HopperLowerings):
    """Lowers, with bounds checks, the call at `line` and `column` of `kernel`, whose last argument is `checks`."""

    def __init__(self, builder: ir.IRBuilder, kernel: Kernel, checks: ir.Value, line: int, column: int) -> None:
        super().__init__(builder)
        self._kernel, self._checks, self._line, self._column = kernel, checks, line, column

    def _word(self, position: ir.Value) -> ir.Value:
        address = self.builder.add(self._checks, self.builder.mul(position, I64(8)))
        return self.ptx("ld.global.ca.u64 $0, [$1];", [I64], address)[0]

    def _report(
        self, is_refused: ir.Value, problem: ir.Value, slot: ir.Value, index: ir.Value, limit: ir.Value
    ) -> None:
        """Records a bad access and sets the alarm if `is_refused`, unless the launch has recorded one before."""
        builder, word = self.builder, FragmentType(DType.u32)
        with builder.if_then(is_refused, likely=False):
            (before,) = self.ptx("atom.global.exch.b64 $0, [$1], 1;", [I64], self._checks, touches_memory=True)
            block, thread = (
                builder.zext(fragment.values[0], I64) for fragment in (self.block_id(word), self.thread_id(word))
            )
            fields = Record(I64(1), I64(self._line), I64(self._column), problem, slot, index, limit, block, thread)[1:]
            stores = " ".join(f"st.global.b64 [$0 + {8 * k}], ${k};" for k in range(1, len(fields) + 1))
            with builder.if_then(builder.icmp_unsigned("==", before, I64(0))):
                self.ptx(stores, [], self._checks, *fields, touches_memory=True)
                self.ptx("st.global.b64 [$0], 1;", [], self._word(I64(ALARM_ADDRESS)), touches_memory=True)

    def _may_write(self) -> ir.Value:
        """A flag of each thread, which a bad index clears: that index goes on as zero, and must not be written to."""
        function = self.builder.function
        if not hasattr(function, "fxfuser_may_write"):
            start = ir.IRBuilder()
            start.position_at_start(function.entry_basic_block)
            function.fxfuser_may_write = start.alloca(BIT)
            start.store(BIT(1), function.fxfuser_may_write)
            if self.builder.block is function.entry_basic_block:
                self.builder.position_at_end(self.builder.block)
        return function.fxfuser_may_write

    def _kept_below(self, problem: Problem, indices: list[ir.Value], live: list[ir.Value], limit: ir.Value) -> list:
        """Reports a live index that is not below `limit`, and returns `indices` with zero for each such."""
        builder, may_write = self.builder, self._may_write()
        is_refused, culprit, kept = BIT(0), I64(0), []
        for index, is_live in zip(indices, live, strict=True):
            is_outside = builder.and_(is_live, builder.icmp_unsigned(">=", index, limit))
            is_refused, culprit = builder.or_(is_refused, is_outside), builder.select(is_outside, index, culprit)
            kept.append(builder.select(is_outside, I64(0), index))
        self._report(is_refused, I64(int(problem)), I64(0), culprit, limit)
        builder.store(builder.and_(builder.load(may_write), builder.not_(is_refused)), may_write)
        return kept

    def _accesses(
        self, pointer: Address, shape: FragmentType, index: Registers, width: Scalar | None, mask: Registers | None
    ) -> Iterator[Access]:
        builder, itemsize = self.builder, pointer.type.dtype.itemsize
        assert pointer.tag is not None, "a pointer has lost its bounds"
        extent = pointer.tag if pointer.type.shared else self._word(builder.add(pointer.tag, I64(FIRST_EXTENT)))
        is_refused, culprit, wanted_alignment, allowed = BIT(0), I64(0), I64(0), []
        for access in super()._accesses(pointer, shape, index, width, mask):
            first = builder.ashr(builder.sub(access.address, pointer.value), I64(itemsize.bit_length() - 1))
            is_bad, size = builder.icmp_unsigned(">=", first, extent), I64(0)
            if access.count > 1:
                # Of a vector that starts inside, the first element outside is the one to name.
                overhangs = builder.icmp_unsigned(">", builder.add(first, I64(access.count)), extent)
                skew = builder.and_(access.address, I64(access.count * itemsize - 1))
                is_outside, is_skewed = builder.or_(is_bad, overhangs), builder.icmp_unsigned("!=", skew, I64(0))
                first = builder.select(builder.and_(overhangs, builder.not_(is_bad)), extent, first)
                is_bad = builder.or_(is_outside, is_skewed)
                size = builder.select(is_outside, size, I64(access.count * itemsize))
            is_live = BIT(1) if access.enabled is None else access.enabled
            is_first = builder.and_(builder.and_(is_live, is_bad), builder.not_(is_refused))
            culprit = builder.select(is_first, first, culprit)
            wanted_alignment = builder.select(is_first, size, wanted_alignment)
            is_refused = builder.or_(is_refused, is_first)
            allowed.append(replace(access, enabled=builder.and_(is_live, builder.not_(is_bad))))
        is_skewed = builder.icmp_unsigned("!=", wanted_alignment, I64(0))
        problem = builder.select(is_skewed, I64(int(Problem.MISALIGNED)), I64(int(Problem.OUTSIDE)))
        slot = I64(SHARED_SLOT) if pointer.type.shared else pointer.tag
        self._report(is_refused, problem, slot, culprit, builder.select(is_skewed, wanted_alignment, extent))
        return iter(allowed)

    def _writes(self, pointer: Address, *place: Any) -> Iterator[Access]:
        for access in self._accesses(pointer, *place):
            may_write = BIT(1) if pointer.type.shared else self.builder.load(self._may_write())
            yield replace(access, enabled=self.builder.and_(access.enabled, may_write))

    def shared(self, result: PointerType, dtype: str, count: Scalar, first_byte: Scalar | None = None) -> Address:
        extent = count.literal
        if first_byte is not None:
            room = max(0, self._kernel.dynamic_shared_bytes - first_byte.literal)
            extent = min(extent, room // result.dtype.itemsize)
        # The move hides that the address is constant. NVVM takes exponential time to fold the checks of one that is.
        (address,) = self.ptx("mov.b64 $0, $1;", [I64], super().shared(result, dtype, count, first_byte).value)
        return Address(result, address, I64(extent))

    def entry(self, result: FragmentType | PointerType, table: TableType, position: Registers) -> Registers | Address:
        wide = self.convert(position, DType.i64).values[0]
        (kept,) = self._kept_below(Problem.OUTSIDE, [wide], [BIT(1)], I64(table.length))
        found = super().entry(result, table, Registers(position.type, [self.builder.trunc(kept, I32)]))
        if isinstance(found, Address):
            return replace(found, tag=self.builder.add(kept, I64(first_slots(self._kernel)[table.position])))
        return found

    def check_index(
        self, result: FragmentType, index: Registers, size: Scalar, mask: Registers | None = None
    ) -> Registers:
        indices, limit = index.broadcast(result), self.convert(size, DType.i64).values[0]
        live = mask.broadcast(result) if mask else [BIT(1)] * len(indices)
        return Registers(result, self._kept_below(Problem.BAD_INDEX, indices, live, limit))

    def send(
        self, result: None, buffer: Address, peer: Registers, index: Registers, value: Registers, mask: Registers
    ) -> None:
        super().send(result, buffer, peer, index, value, self._to_a_peer(peer, mask))

    def arrive(
        self, result: None, barriers: Address, index: Registers, mask: Registers, peer: Registers | None = None
    ) -> None:
        super().arrive(result, barriers, index, self._to_a_peer(peer, mask) if peer else mask, peer)

    def _to_a_peer(self, peer: Registers, mask: Registers) -> Registers:
        """Reports a live thread whose `peer` is not in the cluster, and returns `mask` without such threads."""
        rank, blocks = self.convert(peer, DType.i64).values[0], I64(self._kernel.cluster)
        exists = self.builder.icmp_unsigned("<", rank, blocks)
        is_refused = self.builder.and_(functools.reduce(self.builder.or_, mask.values), self.builder.not_(exists))
        self._report(is_refused, I64(int(Problem.NO_SUCH_BLOCK)), I64(0), rank, blocks)
        return mask.map(DType.boolean, lambda live: self.builder.and_(live, exists))

    def _tile(
        self, buffer: Address, index: Registers, nbytes: int, mask: Registers | None
    ) -> tuple[ir.Value, ir.Value | None]:
        builder, first = self.builder, self.convert(index, DType.i64)
        address, enabled = super()._tile(buffer, first, nbytes, mask)
        last = first.map(DType.i64, lambda at: builder.add(at, I64(nbytes // buffer.type.dtype.itemsize - 1)))
        _, enabled = self._element(buffer, last, Registers(FragmentType(DType.boolean), [enabled]))
        is_skewed = builder.icmp_unsigned("!=", builder.and_(address, I32(TILE_ALIGNMENT - 1)), I32(0))
        problem = I64(int(Problem.MISALIGNED))
        self._report(builder.and_(enabled, is_skewed), problem, I64(SHARED_SLOT), first.values[0], I64(TILE_ALIGNMENT))
        return address, builder.and_(enabled, builder.not_(is_skewed))

    def _wait(self, address: ir.Value, parity: ir.Value, enabled: ir.Value) -> None:
        """Gives up after a bad access, as `_may_wait` has others do: a copy that was refused never ends its phase."""
        test = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @done bra over;"
        alarm = "ld.relaxed.gpu.global.u64 alarm, [$3]; setp.ne.u64 done, alarm, 0; @!done bra again;"
        text = f"{{ .reg .pred done; .reg .u64 alarm; setp.eq.b32 done, $2, 0; @done bra over; again: {test} {alarm}"
        arguments = address, parity, self.builder.zext(enabled, I32), self._checks
        self.ptx(f"{text} over: }}", [], *arguments, touches_memory=True)

    def _may_wait(self) -> ir.Value:
        """False after a bad access, since a ticket may then never be taken, or a post never be made."""
        (is_set,) = self.ptx("ld.relaxed.gpu.global.u64 $0, [$1];", [I64], self._checks, touches_memory=True)
        return self.builder.icmp_unsigned("==", is_set, I64(0))

    def _tickets_out(self, pointer: Address, index: Registers, mask: Registers) -> ir.Value:
        return self.builder.select(self._may_wait(), super()._tickets_out(pointer, index, mask), I32(0))
