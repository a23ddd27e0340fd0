"""The matmul kernel for sm_90: a producer copies by TMA, and consumers dequantize and multiply by `wgmma`."""

import contextlib
from collections.abc import Iterator

from fxfuser.core.sizes import ceil_div, quotient
from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import SLAB
from fxfuser.language.kernel import first_registers
from fxfuser.language.primitives import LINE_BYTES, QUAD, WARP
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, all_of, cast, load, prim
from fxfuser.lowering.codegen.producer import elect_leader, wait_until_empty
from fxfuser.lowering.codegen.render import Binding
from fxfuser.lowering.codegen.statements import Scope, SharedBuffer, dynamic_bytes, in_dynamic_memory
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.schedules.base import divided_up, is_last_block
from fxfuser.lowering.schedules.configuration import PAIR, WarpgroupConfiguration
from fxfuser.lowering.schedules.matmul.problem import Problem, Quantized
from fxfuser.lowering.schedules.matmul.register_loader import TILE_N, RegisterLoader
from fxfuser.lowering.schedules.matmul.results import RESULT_WIDTH, ResultRenderer, sum_of
from fxfuser.lowering.schedules.matmul.tma_operands import STEP, tma_operands

_PRODUCER_REGISTERS = 32
# With fewer than these beside those that `wgmma` holds, the assembler may serialise it.
_SPARE_REGISTERS = 56
_MOST_RESULT_VECTORS = 6
# An iteration has this many `wgmma` calls, each with its own stage of `x` and its own registers for weights.
_SLABS = STEP // SLAB


class WarpgroupMemory:
    """The layout of the kernel's dynamic shared memory."""

    def __init__(self, problem: Problem, shape: WarpgroupConfiguration) -> None:
        assert isinstance(problem.weights, Quantized)
        self.x_size, self.w_size = shape.tile_m * SLAB, shape.tile_n * LINE_BYTES
        x = SharedBuffer("x_tiles", problem.x.dtype, shape.x_stages * self.x_size)
        w = SharedBuffer("w_tiles", problem.weights.values.stored.dtype, shape.stages * self.w_size)
        self.x, self.w = in_dynamic_memory([x, w])
        self.pitch = shape.tile_n + RESULT_WIDTH
        """The row length of `sums`, padded so that a warp's stores go to different banks."""
        own = SharedBuffer("own_sums", DType.f32, shape.warps_k * shape.tile_m * self.pitch)
        received = SharedBuffer("peers_sums", DType.f32, shape.tile_m // PAIR * shape.tile_n)
        self.sums = in_dynamic_memory([own, received] if shape.is_cluster else [own])
        """They overlay the operands, which the main loop has done with by then."""
        barriers = [
            SharedBuffer("x_full", DType.u64, shape.x_stages, arrivals=1),
            SharedBuffer("x_empty", DType.u64, shape.x_stages, arrivals=shape.warps // shape.warps_k),
            SharedBuffer("w_full", DType.u64, shape.stages, arrivals=1),
            SharedBuffer("w_empty", DType.u64, shape.stages, arrivals=shape.warps),
            SharedBuffer("multiplied", DType.u64, 1, arrivals=shape.warps),
        ]
        self.barriers = in_dynamic_memory(barriers, dynamic_bytes([self.w, *self.sums]))
        self.buffers = [self.x, self.w, *self.sums, *self.barriers]


class WarpgroupBuilder:
    """Builds the statements of one kernel: its producer, its consumers, its split-K, and its epilogue."""

    def __init__(
        self,
        problem: Problem,
        epilogue: LoopNest,
        shape: WarpgroupConfiguration,
        b: KernelBuilder,
        block: Operand,
        thread: Expr,
    ) -> None:
        self.problem, self.shape, self.sizes, self.b, self.thread = problem, shape, epilogue.sizes, b, thread
        self.block_tiles = shape.block_tiles(problem.m.extent, problem.n.extent)
        operands = tma_operands(self.problem, self.sizes)
        assert operands is not None
        self.operands, self.memory = operands, WarpgroupMemory(self.problem, self.shape)
        self.steps_in_stage = self.shape.tile_k // STEP
        self.results = ResultRenderer(b, self.problem, epilogue)
        self._place_block(block)

    def _place_block(self, block: Operand) -> None:
        """Finds the block's tile, and its part of K. Neighbours take the same weights, which the L2 cache then has."""
        b, shape = self.b, self.shape
        self.rank: Operand = b.assign("rank", block % PAIR) if shape.cluster > 1 else 0
        tiles_m = b.size(ceil_div(self.problem.m.extent, shape.tile_m), "tiles")
        self.split: Operand = b.assign("split", block % shape.splits) if shape.splits > 1 else 0
        self.block_tile = b.let("block_tile", block // shape.splits) if self.block_tiles != 1 else 0
        self.first_m = b.let("first_m", self.block_tile % tiles_m * shape.tile_m) if tiles_m != 1 else 0
        self.first_n = b.let("first_n", self.block_tile // tiles_m * shape.tile_n)
        total = ceil_div(self.problem.k.extent, STEP)
        most = ceil_div(self.problem.k.extent, shape.tile_k * shape.splits) * self.steps_in_stage
        self.steps: Operand = b.size(total if shape.splits == 1 else most, "steps")
        self.first_k: Operand = 0
        self.is_split_unevenly = shape.splits > 1 and most * shape.splits != total
        if shape.splits > 1:
            first = b.assign("first_step", self.split * self.steps)
            self.first_k = b.assign("first_k", first * STEP)
            if self.is_split_unevenly:
                end = b.size(total, "all_steps")
                self.steps = b.assign("steps", prim.minimum(first + self.steps, end) - prim.minimum(first, end))

    def build(self) -> None:
        b, shape, memory = self.b, self.shape, self.memory
        self.x_tiles, self.w_tiles, self.own_sums = map(b.shared, (memory.x, memory.w, memory.sums[0]))
        self.x_full, self.x_empty, self.w_full, self.w_empty, self.multiplied = map(b.shared, memory.barriers)
        b.barrier()
        consumers = shape.consumers
        even = first_registers(shape.threads)
        # A register holds one sum, or two weights.
        is_uneven = (shape.tile_m + STEP // shape.warps_k // 2) * shape.warp_n // WARP + _SPARE_REGISTERS > even
        warpgroup = b.assign("warpgroup", b.as_index(prim.warpgroup_id()))
        with b.if_(warpgroup.eq(consumers)):
            if is_uneven:
                b.do(prim.shrink_registers(_PRODUCER_REGISTERS))
            self._produce()
            if is_uneven:
                # Any earlier, it could take back the registers that the consumers are still waiting for.
                b.do(prim.wait_for_phase(self.multiplied, 0, 0))
                b.do(prim.grow_registers(even))
        with b.else_():
            if is_uneven:
                b.do(prim.grow_registers((even + (even - _PRODUCER_REGISTERS) // consumers) // 8 * 8))
            self._consume(b.assign("turn", warpgroup // (consumers // shape.warps_k)) if shape.warps_k > 1 else 0)
            if is_uneven:
                b.do(prim.shrink_registers(even))
        self._finish()

    def _stop(self, for_each_step: int = 1) -> Operand:
        """The end of a loop over the block's part of K."""
        stop = self.steps * for_each_step
        return prim.uniform(stop) if self.is_split_unevenly else stop

    def _stage(self, name: str, count: Expr, stages: int) -> tuple[Expr, Expr]:
        """The stage that is filled after `count` others, and the parity of its mbarriers' phase."""
        return self.b.assign(f"{name}_stage", count % stages), self.b.assign(f"{name}_parity", count // stages % 2)

    def _produce(self) -> None:
        """Copies 64 columns of `x` in each iteration, and a stage of the weight whenever those begin one."""
        b, shape, operands, memory = self.b, self.shape, self.operands, self.memory
        x_map, w_map = b.tensor_map(*operands.x, shape.tile_m), b.tensor_map(*operands.stored, TILE_N)
        is_leader = elect_leader(b, self.thread, shape.warps * WARP)
        with b.loop("counter", 0, self._stop(_SLABS)) as counter:
            slab = b.assign("slab", cast(b.index_dtype, counter))
            start, slabs_in_stage = b.assign("start", self.first_k + slab * SLAB), shape.tile_k // SLAB
            with b.if_((slab % slabs_in_stage).eq(0)):
                stage = self._emptied_stage("w", self.w_empty, slab // slabs_in_stage, shape.stages)
                b.do(prim.expect_bytes(self.w_full, stage, memory.w_size, is_leader))
                place = [self.first_n, start // operands.weights.values.per_byte]
                copy = self.w_tiles, stage * memory.w_size, w_map, self.w_full, stage, is_leader
                b.do(prim.tma_load(*copy, *(reversed(place) if operands.is_transposed else place)))
            stage = self._emptied_stage("x", self.x_empty, slab, shape.x_stages)
            b.do(prim.expect_bytes(self.x_full, stage, memory.x_size * self.problem.x.dtype.itemsize, is_leader))
            copy = self.x_tiles, stage * memory.x_size, x_map, self.x_full, stage, is_leader
            b.do(prim.tma_load(*copy, self.first_m, start))

    def _emptied_stage(self, name: str, empty: Expr, count: Expr, stages: int) -> Expr:
        """Waits for the next stage to fill."""
        stage, parity = self._stage(name, count, stages)
        wait_until_empty(self.b, empty, stage, parity ^ 1)
        return stage

    def _consume(self, turn: Operand) -> None:
        """Dequantizes and multiplies all columns; or, where consumers take turns, 64 of each iteration's."""
        b, shape, memory, slabs = self.b, self.shape, self.memory, _SLABS // self.shape.warps_k
        thread = b.assign("along_n", self.thread % (shape.warps // shape.warps_k * WARP)) if slabs == 1 else self.thread
        first_k = b.let("own_k", self.first_k + turn * SLAB)
        loader = RegisterLoader(b, self.problem, self.operands, self.sizes, shape, thread, self.first_n, first_k)
        is_first = b.assign("is_first_in_warp", (thread % WARP).eq(0))
        zeros = prim.spread(prim.f32(0), shape.warp_n // 8, shape.tile_m // QUAD)
        # If the loop may be empty, the zeros could move to that path, and the assembler would serialise `wgmma`.
        sums = b.accumulator("sums", zeros if isinstance(self.steps, int) else prim.wait_for_wgmma(0, zeros))
        with b.loop("counter", 0, self._stop()) as counter:
            step = b.assign("step", cast(b.index_dtype, counter))
            loader.begin_iteration(first_k + step * STEP)
            w_stage, w_parity = self._stage("w", step // self.steps_in_stage, shape.stages)
            part = b.assign("part", step % self.steps_in_stage) if self.steps_in_stage > 1 else 0
            b.do(prim.wait_for_phase(self.w_full, w_stage, w_parity))
            for nth in range(slabs):
                weights = loader.weights(self.w_tiles, w_stage * memory.w_size, part * _SLABS + turn, nth)
                slab = b.assign("slab", step * _SLABS + turn + nth)
                x_stage, x_parity = self._stage("x", slab, shape.x_stages)
                b.do(prim.wait_for_phase(self.x_full, x_stage, x_parity))
                b.update(sums, prim.wgmma_from_registers(sums, weights, self.x_tiles, x_stage * memory.x_size, "k"))
                if nth == slabs - 1:
                    is_last = part.eq(self.steps_in_stage - 1) if isinstance(part, Expr) else None
                    b.barrier(Scope.WARP)
                    b.do(prim.arrive(self.w_empty, w_stage, all_of([is_first, is_last])))
                b.do(prim.wait_for_wgmma(slabs - 1))
                if slabs == 1:
                    b.do(prim.arrive(self.x_empty, x_stage, is_first))
                else:
                    previous = (slab + (shape.x_stages - 1)) % shape.x_stages
                    b.do(prim.arrive(self.x_empty, previous, is_first if nth else is_first & (slab > 0)))
            loader.end_iteration()
        total = b.assign("total", prim.wait_for_wgmma(0, sums))
        b.barrier(Scope.WARP)
        b.do(prim.arrive(self.multiplied, 0, is_first))
        b.do(prim.wait_for_phase(self.multiplied, 0, 0), "The sums overwrite the operands.")
        element = b.assign("element", prim.vector(shape.tile_m // QUAD))
        first = b.assign(
            "first_sum", prim.i64((turn * shape.tile_m + loader.thread_in_quad * 2) * memory.pitch + loader.row)
        )
        b.store(self.own_sums, first + prim.i64((element // 2 * 8 + element % 2) * memory.pitch), total)

    def _finish(self) -> None:
        """Has all threads add up the splits and run the epilogue. Each block of a pair takes half the rows of `x`."""
        b, shape, problem, results = self.b, self.shape, self.problem, self.results
        across, pair = shape.tile_n // RESULT_WIDTH, PAIR if shape.is_cluster else 1
        self.rows, self.at_once = shape.tile_m // pair, self.shape.threads // across
        self.first_row = b.assign("own_rows", self.rank * self.rows) if shape.is_cluster else 0
        self.column = b.assign("result_column", self.thread % across * RESULT_WIDTH)
        is_padded = quotient(self.sizes.factored(problem.n.extent), shape.tile_n) is None
        results.bindings[problem.n] = Binding(b.let("result_n", self.first_n + self.column), is_padded)
        results.load_early()
        # In a pair, the peer's sums overwrite operands too.
        b.barrier(Scope.of_cluster(self.shape.cluster))
        if shape.is_cluster:
            self._exchange_halves()
        if shape.splits == pair:
            with self._result_rows() as (row, only):
                self._store_results(row, self._block_total(row, only), only)
        else:
            self._finish_in_last_block(shape.splits // pair)

    @contextlib.contextmanager
    def _result_rows(self) -> Iterator[tuple[Expr, Expr | None]]:
        """Goes through the block's rows of results, some at a time. Gives a thread's rows, and which of them exist."""
        b, at_once = self.b, self.at_once
        trips = divided_up(self.rows, at_once * _MOST_RESULT_VECTORS)
        count = divided_up(self.rows, at_once * trips)
        own = b.unroll(count) * at_once + self.thread // (self.shape.threads // at_once)
        loop = b.loop("done", 0, self.rows, count * at_once) if trips > 1 else contextlib.nullcontext(0)
        with loop as done, self.results.scope():
            row = b.assign("result_row", own + done)
            yield row, b.assign("has_result", row < self.rows) if self.rows % (count * at_once) else None

    def _exchange_halves(self) -> None:
        b = self.b
        self.peers_sums, peer = b.shared(self.memory.sums[1]), b.assign("peer", self.rank ^ 1)
        with self._result_rows() as (row, only):
            sums = self._own_total(peer * self.rows + row, only)
            mask = prim.boolean(True) if only is None else only
            b.do(prim.send(self.peers_sums, b.as_u32(peer), row * self.shape.tile_n + self.column, sums, mask))
        b.barrier(Scope.CLUSTER)

    def _own_total(self, row: Expr, only: Expr | None) -> Expr:
        """The sums of this block's consumers, in these rows of its tile."""
        pitch, shape = self.memory.pitch, self.shape
        index = self.b.assign("sum_index", row * pitch + self.column)
        return sum_of(self.b, self.own_sums, index, shape.warps_k, shape.tile_m * pitch, only)

    def _block_total(self, row: Expr, only: Expr | None) -> Expr:
        """The sums of the block, or of its pair."""
        total = self._own_total(self.first_row + row, only)
        if not self.shape.is_cluster:
            return total
        peers = load(self.peers_sums, row * self.shape.tile_n + self.column, RESULT_WIDTH, only)
        return self.b.assign("pairs_total", total + peers)

    def _finish_in_last_block(self, parts: int) -> None:
        """Has each block store its partial result in global memory, and the last of `parts` add them up."""
        b, shape, size = self.b, self.shape, self.rows * self.shape.tile_n
        partials = b.scratch("partials", DType.f32, self.block_tiles * shape.splits * size, RESULT_WIDTH)
        tickets = b.scratch("tickets", DType.u32, self.block_tiles * (shape.splits // parts), is_tickets=True)
        team = b.let("team", self.block_tile * shape.cluster + self.rank)
        first = b.assign("first_partial", team * (parts * size) + self.column)
        with self._result_rows() as (row, only):
            index = first + self.split // (shape.splits // parts) * size + row * shape.tile_n
            b.store(partials, index, self._block_total(row, only), RESULT_WIDTH, only)
        with b.if_(is_last_block(b, self.thread, tickets, team, parts)), self._result_rows() as (row, only):
            index = b.assign("partial_index", first + row * shape.tile_n)
            self._store_results(row, sum_of(b, partials, index, parts, size, only), only)

    def _store_results(self, row: Expr, total: Expr, only: Expr | None) -> None:
        m = self.problem.m
        is_padded = only is not None or quotient(self.sizes.factored(m.extent), self.shape.tile_m) is None
        self.results.bindings[m] = Binding(self.b.let("result_m", self.first_m + self.first_row + row), is_padded)
        self.results.finish({self.problem.product: total}, only)
