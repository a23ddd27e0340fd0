"""The lowerings of the primitives of sm_90a: warpgroup roles, mbarriers, TMA copies and `wgmma`."""

from collections.abc import Callable, Sequence

from llvmlite import ir

from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import MBARRIER_BYTES, SLAB, TILE_ALIGNMENT, WARPGROUP, WGMMA_DEPTH, TensorMapType
from fxfuser.language.primitives import FRAGMENT_WIDTH, LINE_BYTES, QUAD, FragmentType, PointerType, broadcast
from fxfuser.runtime.gpu.intrinsics.lowerings import DYNAMIC_SHARED, KERNEL_NAME, Address, Scalar
from fxfuser.runtime.gpu.intrinsics.matrix_lowerings import MatrixLowerings, operand_list
from fxfuser.runtime.gpu.intrinsics.registers import BIT, I32, I64, Registers

_WORD = FragmentType(DType.u32)
_SLAB_BYTES = SLAB * LINE_BYTES
# A matrix descriptor counts in units of 16 bytes. Its low word has the address, and from bit 16 the distance between
# the tiles of a run. Its high word has the distance between groups of eight rows, and the 128-byte swizzle.
_DESCRIPTOR_LOW = _SLAB_BYTES // 16 << 16
_DESCRIPTOR_HIGH = TILE_ALIGNMENT // 16 | 1 << 30
# In a cluster, an address also holds its block's rank.
_OWN_SHARED_BYTES = 1 << 18

# For a block of 64 rows and a step along k, the words of one instruction's operand.
_Operand = Callable[[int, int], list[ir.Value]]


class HopperLowerings(MatrixLowerings):
    """Adds the primitives of `language/hopper.py` to the other lowerings."""

    def _word_of(self, value: Registers) -> ir.Value:
        return self.convert(value, DType.u32).values[0]

    def _from_first_lane(self, value: ir.Value) -> ir.Value:
        """Shows the assembler that a warp shares `value`, so that it can keep it in a uniform register."""
        return self.ptx("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", [I32], value, touches_memory=True)[0]

    def warpgroup_id(self, result: FragmentType) -> Registers:
        number = self.builder.udiv(self.thread_id(result).values[0], I32(WARPGROUP))
        return Registers(result, [self._from_first_lane(number)])

    def elect_one(self, result: FragmentType) -> Registers:
        text = "{ .reg .pred is_elected; elect.sync _|is_elected, -1; selp.b32 $0, 1, 0, is_elected; }"
        (word,) = self.ptx(text, [I32], touches_memory=True)
        return Registers(result, [self.builder.icmp_unsigned("!=", word, I32(0))])

    def shrink_registers(self, result: None, count: Scalar) -> None:
        self.ptx(f"setmaxnreg.dec.sync.aligned.u32 {count.literal};", [], touches_memory=True)

    def grow_registers(self, result: None, count: Scalar) -> None:
        self.ptx(f"setmaxnreg.inc.sync.aligned.u32 {count.literal};", [], touches_memory=True)

    def warp_barrier(self, result: None) -> None:
        self.ptx("bar.warp.sync -1;", [], touches_memory=True)

    def warpgroup_barrier(self, result: None) -> None:
        number = self.builder.add(self.warpgroup_id(_WORD).values[0], I32(1))  # The block's own barrier is number 0.
        self.ptx(f"bar.sync $0, {WARPGROUP};", [], number, touches_memory=True)

    def _element(self, buffer: Address, index: Registers, mask: Registers | None) -> tuple[ir.Value, ir.Value | None]:
        """The 32-bit address of an element of shared memory, and whether this thread may use it."""
        (access,) = self._accesses(buffer, _WORD, index, None, mask)
        return self.resize(access.address, I32), access.enabled

    def _tile(
        self, buffer: Address, index: Registers, nbytes: int, mask: Registers | None
    ) -> tuple[ir.Value, ir.Value | None]:
        """The address of a swizzled tile of `nbytes`, and whether this thread may use it."""
        if memory := self.builder.module.globals.get(DYNAMIC_SHARED):
            memory.align = TILE_ALIGNMENT
        return self._element(buffer, index, mask)

    def mbarriers(self, result: PointerType, count: Scalar, arrivals: Scalar, first_byte: Scalar) -> Address:
        barriers, thread = self.shared(result, result.dtype.name, count, first_byte), self.thread_id(_WORD)
        # With a thread for each, the assembler makes a loop that has a fence for each.
        places = range(0, count.literal * MBARRIER_BYTES, MBARRIER_BYTES)
        text = " ".join(f"mbarrier.init.shared::cta.b64 [$0+{place}], {arrivals.literal};" for place in places)
        with self.builder.if_then(self.builder.icmp_unsigned("==", thread.values[0], I32(0))):
            self.ptx(text, [], self.resize(barriers.value, I32), touches_memory=True)
        self.ptx("fence.mbarrier_init.release.cluster;", [], touches_memory=True)
        return barriers

    def arrive(
        self, result: None, barriers: Address, index: Registers, mask: Registers, peer: Registers | None = None
    ) -> None:
        address, enabled = self._element(barriers, index, mask)
        if peer is not None:
            # A masked-off thread may name a block that does not exist.
            rank = self.builder.select(enabled, peer.values[0], I32(0))
            (address,) = self.ptx("mapa.shared::cluster.u32 $0, $1, $2;", [I32], address, rank)
        self._predicated(f"mbarrier.arrive.shared::{'cluster' if peer else 'cta'}.b64 _, [$0];", 0, enabled, address)

    def expect_bytes(self, result: None, barriers: Address, index: Registers, count: Scalar, mask: Registers) -> None:
        address, enabled = self._element(barriers, index, mask)
        self._predicated(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {count.literal};", 0, enabled, address)

    def wait_for_phase(
        self, result: None, barriers: Address, index: Registers, parity: Registers, mask: Registers | None = None
    ) -> None:
        address, enabled = self._element(barriers, index, mask)
        self._wait(address, self._word_of(parity), BIT(1) if enabled is None else enabled)

    def _wait(self, address: ir.Value, parity: ir.Value, enabled: ir.Value) -> None:
        # One statement, since a loop in LLVM would end the block that holds a `wgmma`'s registers in place.
        loop = "again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra again;"
        skip = "setp.eq.b32 done, $2, 0; @done bra over;"
        arguments = address, parity, self.builder.zext(enabled, I32)
        self.ptx(f"{{ .reg .pred done; {skip} {loop} over: }}", [], *arguments, touches_memory=True)

    def _box(self, tensor: TensorMapType, coordinates: Sequence[Registers], first: int) -> tuple[str, list[ir.Value]]:
        """The text and the values of a copy's operand for a box, whose first value is number `first`."""
        place = f"mov.u64 $0, {KERNEL_NAME}_param_{tensor.position}; cvta.param.u64 $0, $0;"
        values = [*self.ptx(place, [I64]), *map(self._word_of, reversed(coordinates))]
        return f"[${first}, {operand_list(first + 1, tensor.rank)}]", values

    def tma_load(
        self,
        result: None,
        buffer: Address,
        index: Registers,
        tensor: TensorMapType,
        barriers: Address,
        slot: Registers,
        mask: Registers,
        *coordinates: Registers,
        blocks: int = 1,
    ) -> None:
        tile, enabled = self._tile(buffer, index, tensor.rows * LINE_BYTES, mask)
        barrier, enabled = self._element(barriers, slot, Registers(mask.type, [enabled]))
        box, values = self._box(tensor, coordinates, 2)
        opcode = f"cp.async.bulk.tensor.{tensor.rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        if blocks == 1:
            self._predicated(f"{opcode} [$0], {box}, [$1];", 0, enabled, tile, barrier, *values)
            return
        instruction = f"{opcode}.multicast::cluster [$0], {box}, [$1], ${2 + len(values)};"
        self._predicated(instruction, 0, enabled, tile, barrier, *values, ir.IntType(16)((1 << blocks) - 1))

    def tma_multicast(self, result: None, blocks: Scalar, *arguments: object) -> None:
        self.tma_load(result, *arguments, blocks=blocks.literal)  # type: ignore[arg-type]

    def tma_store(
        self,
        result: None,
        buffer: Address,
        index: Registers,
        tensor: TensorMapType,
        mask: Registers,
        *coordinates: Registers,
    ) -> None:
        tile, enabled = self._tile(buffer, index, tensor.rows * LINE_BYTES, mask)
        box, values = self._box(tensor, coordinates, 1)
        copy = f"cp.async.bulk.tensor.{tensor.rank}d.global.shared::cta.bulk_group {box}, [$0];"
        self._predicated(f"{copy} @live cp.async.bulk.commit_group;", 0, enabled, tile, *values)

    def wait_for_tma_stores(self, result: None, pending: Scalar) -> None:
        self.ptx(f"cp.async.bulk.wait_group.read {pending.literal};", [], touches_memory=True)

    def fence_async_proxy(self, result: None) -> None:
        self.ptx("fence.proxy.async.shared::cta;", [], touches_memory=True)

    def store_fragments(
        self, result: None, buffer: Address, index: Registers, value: Registers, mask: Registers | None = None
    ) -> None:
        builder, dtype = self.builder, value.type.dtype
        shape = broadcast(dtype, FragmentType(dtype, 1, FRAGMENT_WIDTH), index.type, (mask or index).type)
        instruction = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operand_list(1, 4)};"
        width = Scalar(FragmentType(DType.i64), [], FRAGMENT_WIDTH)
        for vector, access in enumerate(self._accesses(buffer, shape, index, width, mask)):
            address, is_live = access.address, mask.at(vector, 0) if mask else None
            if access.enabled is not is_live:  # A whole warp takes part, so a refused access goes to the start.
                address = builder.select(access.enabled, address, buffer.value)
            words = self.pack(value.values[access.position : access.position + FRAGMENT_WIDTH], dtype)
            self._predicated(instruction, 0, is_live, self.resize(address, I32), *words)

    def _descriptors(self, buffer: Address, index: Registers, major: str, rows: int) -> _Operand:
        builder, nbytes = self.builder, rows * LINE_BYTES if major == "k" else -(-rows // SLAB) * _SLAB_BYTES
        address, enabled = self._tile(buffer, index, nbytes, None)
        if enabled is not None:
            address = builder.select(enabled, address, I32(0))
        units = builder.lshr(builder.and_(address, I32(_OWN_SHARED_BYTES - 1)), I32(4))
        step_bytes = WGMMA_DEPTH * (buffer.type.dtype.itemsize if major == "k" else LINE_BYTES)

        def descriptor(block: int, step: int) -> list[ir.Value]:
            low = builder.add(units, I32(_DESCRIPTOR_LOW + (block * _SLAB_BYTES + step * step_bytes) // 16))
            return self.ptx(f"mov.b64 $0, {{$1, {_DESCRIPTOR_HIGH}}};", [I64], low)

        return descriptor

    def _tied(self, text: str, sums: Sequence[ir.Value], *arguments: ir.Value) -> list[ir.Value]:
        """Emits inline PTX that updates `sums` in place. A copy of a register in flight would serialise `wgmma`."""
        kinds = ("l" if argument.type == I64 else "r" for argument in arguments)
        constraints = [*["=f"] * len(sums), *kinds, *map(str, range(len(sums))), "~{memory}"]
        values = [*arguments, *sums]
        signature = ir.FunctionType(ir.LiteralStructType([ir.FloatType()] * len(sums)), [v.type for v in values])
        call = self.builder.asm(signature, text, ",".join(constraints), values, side_effect=True)
        return [self.builder.extract_value(call, position) for position in range(len(sums))]

    def _multiplied(
        self, sums: Registers, a: _Operand, b: _Operand, dtype: DType, steps: int, transposes: Sequence[bool]
    ) -> Registers:
        """Emits one group of `wgmma` instructions: for each block of 64 rows, one for each of `steps` along k."""
        width, blocks = sums.type.width, range(sums.type.unroll // 2)
        # The instruction has its registers in the order of their columns, with the two rows of each pair together.
        order = [row * width + pair + element for pair in range(0, width, 2) for row in (0, 1) for element in (0, 1)]
        opcode = f"wgmma.mma_async.sync.aligned.m{SLAB}n{QUAD * width}k{WGMMA_DEPTH}.f32.{dtype}.{dtype}"
        flags, totals, count = ", ".join(map(str, (1, 1, 1, *map(int, transposes)))), list(sums.values), len(order)
        operands = [[(a(block, step), b(0, step)) for step in range(steps)] for block in blocks]
        for block in blocks:
            # One statement for all the steps keeps the LLVM module small.
            lines, arguments = ["wgmma.fence.sync.aligned;"] * (block == 0), list[ir.Value]()
            for left, right in operands[block]:
                first = count + len(arguments)
                text = operand_list(first, len(left)) if len(left) > 1 else f"${first}"
                lines.append(f"{opcode} {operand_list(0, count)}, {text}, ${first + len(left)}, {flags};")
                arguments += left + right
            lines += ["wgmma.commit_group.sync.aligned;"] * (block == blocks[-1])
            places = [block * count + place for place in order]
            updated = self._tied(" ".join(lines), [totals[place] for place in places], *arguments)
            for place, total in zip(places, updated, strict=True):
                totals[place] = total
        return Registers(sums.type, totals)

    def wgmma(
        self,
        result: FragmentType,
        sums: Registers,
        a: Address,
        a_index: Registers,
        a_major: str,
        b: Address,
        b_index: Registers,
        b_major: str,
    ) -> Registers:
        left = self._descriptors(a, a_index, a_major, result.unroll // 2 * SLAB)
        right = self._descriptors(b, b_index, b_major, QUAD * result.width)
        return self._multiplied(sums, left, right, b.type.dtype, SLAB // WGMMA_DEPTH, (a_major != "k", b_major != "k"))

    def wgmma_from_registers(
        self, result: FragmentType, sums: Registers, a: Registers, b: Address, b_index: Registers, b_major: str
    ) -> Registers:
        rows, right = self._rows(a), self._descriptors(b, b_index, b_major, QUAD * result.width)

        def left(block: int, step: int) -> list[ir.Value]:
            return [rows[2 * block + row][2 * step + word] for word in (0, 1) for row in (0, 1)]

        return self._multiplied(sums, left, right, b.type.dtype, len(rows[0]) // 2, (b_major != "k",))

    def wait_for_wgmma(
        self, result: FragmentType | None, pending: Scalar, sums: Registers | None = None
    ) -> Registers | None:
        instruction = f"wgmma.wait_group.sync.aligned {pending.literal};"
        if sums is None:
            self.ptx(instruction, [], touches_memory=True)
            return None
        return Registers(sums.type, self._tied(instruction, sums.values))
