"""The matmul schedule: a block streams its rows of the weight through shared memory, and finishes their results."""

import functools
from dataclasses import dataclass, replace

from fxfuser.core.sizes import Size, ceil_div, quotient
from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import QUAD, WARP
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, cast, prim
from fxfuser.lowering.codegen.render import Binding
from fxfuser.lowering.codegen.statements import Scope, SharedBuffer, dynamic_bytes, in_dynamic_memory
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.ir.index import Index, Var
from fxfuser.lowering.ir.size_class import GENERAL, SizeClass
from fxfuser.lowering.loops.nests import LoopNest, build_nests, check_updates
from fxfuser.lowering.loops.reindex import reindexed
from fxfuser.lowering.schedules.base import is_last_block
from fxfuser.lowering.schedules.configuration import Configuration, WarpgroupConfiguration
from fxfuser.lowering.schedules.matmul.loaders import OperandLoader, ThreadCoordinates, loader_of
from fxfuser.lowering.schedules.matmul.multistage import MultistageBuffer
from fxfuser.lowering.schedules.matmul.problem import Problem, read_problem
from fxfuser.lowering.schedules.matmul.results import RESULT_WIDTH, ResultRenderer, sum_of
from fxfuser.lowering.schedules.matmul.warpgroup_kernel import WarpgroupBuilder, WarpgroupMemory
from fxfuser.partition.graph import Group, Node

_MOST_VECTORS_LOADED_EARLY = 2


def _refuse(reason: str, *conflict: Node) -> Unsupported:
    refusal = Unsupported(reason)
    refusal.conflict = frozenset(conflict)
    return refusal


def epilogue_of(group: Group, matmul: Node, sizes: SizeClass) -> LoopNest:
    """The group's stores, over the matmul's `m` and `n`. Raises `Unsupported` unless they go element by element."""
    problem = read_problem(matmul)
    operands = problem.nest(sizes, *problem.reads)
    for op in group.ops:
        if op.inlined and op is not matmul:
            raise _refuse("a kernel holds one matmul", matmul, op)
        if any(value.buffer is op for value in operands.loads):
            raise _refuse(f"every block of {matmul.name} reads {op.name}, so that must be in memory", matmul, op)
    nest, *others = build_nests(group, sizes)
    products = {value for value in nest.values if isinstance(value, ir.Product)}
    is_flat = not (others or nest.columns or nest.scatters) and nest.outer == Var("i", matmul.layout.numel)
    if not is_flat or nest.windows or products != {ir.Product(Index.of(nest.outer))}:
        raise Unsupported(f"the kernel of {matmul.name} takes only ops that follow its result element by element")
    check_updates([nest, operands])
    moved = reindexed(nest, {nest.outer: problem.position}, problem.m)
    everywhere = frozenset([problem.m, problem.n])
    return replace(moved, stores=tuple(replace(store, variables=everywhere) for store in moved.stores))


class _SharedMemory:
    """The layout of a matmul kernel's dynamic shared memory."""

    def __init__(self, loader: OperandLoader, shape: Configuration) -> None:
        self.operands = in_dynamic_memory(tile.buffer(shape.stages) for tile in loader.tiles)
        self.pitch = shape.tile_n + RESULT_WIDTH
        """The row length of `per_warp`, padded so that a warp's stores go to different banks."""
        self.per_warp = SharedBuffer("per_warp", DType.f32, shape.warps_k * shape.tile_m * self.pitch, offset=0)
        """Each warp's sums. It overlays the operands, which the main loop has done with by then."""
        self.buffers = [*self.operands, self.per_warp]
        # Another block may send its sums while this one is still in its main loop, so these overlay nothing.
        self.per_block = SharedBuffer("per_block", DType.f32, shape.tile_m * shape.tile_n, dynamic_bytes(self.buffers))
        if shape.is_cluster and shape.splits > 1:
            self.buffers.append(self.per_block)


def _shared_buffers(problem: Problem, shape: Configuration, sizes: SizeClass) -> list[SharedBuffer]:
    if isinstance(shape, WarpgroupConfiguration):
        return WarpgroupMemory(problem, shape).buffers
    return _SharedMemory(loader_of(problem, sizes, shape), shape).buffers


def shared_bytes_needed(problem: Problem, shape: Configuration, sizes: SizeClass = GENERAL) -> int:
    """The dynamic shared memory of the kernel that `shape` gives. Where `sizes` are aligned, scales take some too."""
    return dynamic_bytes(_shared_buffers(problem, shape, sizes))


@dataclass(frozen=True)
class Matmul:
    """Computes `problem` on tensor cores in the configuration `shape`, and then `epilogue` on its result."""

    problem: Problem
    epilogue: LoopNest
    shape: Configuration
    name = "matmul"
    registers = 0
    register_limits = ()

    @functools.cached_property
    def nests(self) -> tuple[LoopNest, ...]:
        return self.epilogue, self.problem.nest(self.epilogue.sizes, *self.problem.reads)

    @property
    def threads(self) -> int:
        return self.shape.threads

    @property
    def cluster(self) -> int:
        return self.shape.cluster

    @property
    def tiles_m(self) -> Size:
        return ceil_div(self.problem.m.extent, self.shape.tile_m)

    @property
    def block_tiles(self) -> Size:
        return self.shape.block_tiles(self.problem.m.extent, self.problem.n.extent)

    @property
    def blocks(self) -> Size:
        return self.block_tiles * self.shape.splits

    @property
    def shared_buffers(self) -> list[SharedBuffer]:
        return _shared_buffers(self.problem, self.shape, self.epilogue.sizes)

    def describe(self) -> str:
        return f"m = {self.problem.m.extent}, n = {self.problem.n.extent}, k = {self.problem.k.extent}; {self.shape}"

    def build(self, b: KernelBuilder, block: Operand, thread: Expr) -> None:
        if isinstance(self.shape, WarpgroupConfiguration):
            WarpgroupBuilder(self.problem, self.epilogue, self.shape, b, block, thread).build()
        else:
            _MatmulBuilder(self, b, block, thread).build()


class _MatmulBuilder:
    """Builds the statements of one matmul kernel: its pipelined main loop, its split-K, and its epilogue."""

    def __init__(self, schedule: Matmul, b: KernelBuilder, block: Operand, thread: Expr) -> None:
        self.schedule, self.b, self.thread = schedule, b, thread
        self.problem, self.shape, self.sizes = schedule.problem, schedule.shape, schedule.epilogue.sizes
        shape = self.shape
        self.loader = loader_of(self.problem, self.sizes, shape)
        self.memory = _SharedMemory(self.loader, shape)
        self.split = b.assign("split", block % shape.splits) if shape.splits > 1 else 0
        self.block_tile = b.let("block_tile", block // shape.splits) if schedule.block_tiles != 1 else 0
        # Neighbouring blocks take the same weights, so that all but the first find them in the L2 cache.
        tiles_m = b.size(schedule.tiles_m, "tiles")
        self.first_m = b.assign("first_m", self.block_tile % tiles_m * shape.tile_m) if schedule.tiles_m != 1 else 0
        self.first_n = b.let("first_n", self.block_tile // tiles_m * shape.tile_n)
        self.iterations = ceil_div(self.problem.k.extent, shape.tile_k * shape.splits)
        self.first_k: Operand = 0
        if shape.splits > 1:
            self.first_k = b.assign("first_k", self.split * b.size(self.iterations * shape.tile_k, "span"))
        self.results = ResultRenderer(b, self.problem, schedule.epilogue)

    def build(self) -> None:
        b, shape, loader = self.b, self.shape, self.loader
        count, ahead = b.size(self.iterations, "iterations"), shape.stages - 1
        buffers = self._multistage_buffers()
        with b.loop("early", 0, ahead) as early:
            stage = b.assign("stage", cast(b.index_dtype, early))
            is_sure = isinstance(count, int) and count >= ahead
            self._fill(buffers, stage, stage, None if is_sure else b.assign("has_more", stage < count))
        at = self._thread_coordinates()
        row = loader.prepare(b, at, buffers)
        self._prepare_results()
        sums = b.accumulator("sums", prim.spread(prim.f32(0), shape.warp_n // 8, shape.tile_m // QUAD))
        if shape.is_cluster:
            b.barrier(Scope.CLUSTER_START)
        with b.loop("iteration", 0, count) as counter:
            iteration = cast(b.index_dtype, counter)
            loader.begin_iteration(self._start(iteration + 1))
            b.do(prim.wait_for_copies(ahead - 1))
            b.barrier()
            loader.multiply(sums, b.assign("stage", iteration % shape.stages), self._start(iteration))
            # Last and without a branch, so that its address arithmetic fills the gaps between the multiplies.
            later = b.assign("ahead", iteration + ahead)
            has_more = b.assign("has_more", later < count)
            self._fill(buffers, later, b.assign("stage", later % shape.stages), has_more)
        total = self._block_total(sums, at, row)
        if shape.splits == 1:
            self.results.finish(total, self.only)
        elif shape.is_cluster:
            self._finish_in_cluster(total)
        else:
            self._finish_in_last_block(total)

    def _multistage_buffers(self) -> dict[str, MultistageBuffer]:
        shape, nest, threads = self.shape, self.schedule.nests[1], self.schedule.threads
        steps = {variable: shape.tile_k * shape.splits // n for variable, n in self.loader.columns_per_step.items()}
        steps |= {self.problem.m: shape.tile_m, self.problem.n: shape.tile_n}
        return {
            tile.name: MultistageBuffer(self.b, nest, tile, buffer, steps, threads, self.thread)
            for tile, buffer in zip(self.loader.tiles, self.memory.operands, strict=True)
        }

    def _start(self, iteration: Expr) -> Expr:
        """The first column that this block takes in an iteration."""
        return self.first_k + iteration * self.shape.tile_k

    def _fill(self, buffers: dict[str, MultistageBuffer], iteration: Expr, stage: Expr, only: Expr | None) -> None:
        """Starts the copies of one iteration's block tiles into a stage, as one group."""
        start = self.b.assign("start", self._start(iteration))
        starts: dict[Var, Operand] = {variable: start // n for variable, n in self.loader.columns_per_step.items()}
        for buffer in buffers.values():
            buffer.fill(stage, {**starts, self.problem.m: self.first_m, self.problem.n: self.first_n}, only)
        self.b.do(prim.commit_copies())

    def _thread_coordinates(self) -> ThreadCoordinates:
        b, shape, thread = self.b, self.shape, self.thread
        quad, thread_in_quad = b.assign("quad", thread % WARP // QUAD), b.assign("thread_in_quad", thread % QUAD)
        self.warp_along_k = b.assign("warp_along_k", thread // WARP % shape.warps_k) if shape.warps_k > 1 else 0
        warp_n = thread // (WARP * shape.warps_k) * shape.warp_n if shape.warps > shape.warps_k else 0
        warp_k = self.warp_along_k * shape.warp_k
        return ThreadCoordinates(thread, quad, thread_in_quad, warp_n, warp_k, self.first_n, self.first_k)

    def _prepare_results(self) -> None:
        """Spreads the block tile of results over the threads, in vectors along `n`."""
        b, shape, problem, renderer = self.b, self.shape, self.problem, self.results
        across = shape.tile_n // RESULT_WIDTH
        at_once = self.schedule.threads // across
        self.row = b.assign("result_row", b.unroll(shape.tile_m // at_once) * at_once + self.thread // across)
        self.column = b.assign("result_column", self.thread % across * RESULT_WIDTH)
        self.only: Expr | None = b.assign("has_result", self.row < shape.tile_m) if at_once > shape.tile_m else None
        for variable, first, own, step in (
            (problem.m, self.first_m, self.row, shape.tile_m),
            (problem.n, self.first_n, self.column, shape.tile_n),
        ):
            is_padded = quotient(self.sizes.factored(variable.extent), step) is None
            is_padded |= variable == problem.m and self.only is not None
            renderer.bindings[variable] = Binding(b.let(f"result_{variable.name}", first + own), is_padded)
        # After the last iteration, nothing would hide the wait for these.
        if shape.tile_m <= at_once * _MOST_VECTORS_LOADED_EARLY:
            renderer.load_early()

    def _block_total(self, sums: Expr, at: ThreadCoordinates, row: Expr) -> Expr:
        """Adds up the warps' sums through shared memory, and gives each thread its vectors of results."""
        b, shape, pitch = self.b, self.shape, self.memory.pitch
        b.barrier()
        per_warp = b.shared(self.memory.per_warp)
        element = b.assign("element", b.vector(shape.tile_m // QUAD))
        first_row = self.warp_along_k * shape.tile_m
        x_row = b.assign("x_row", first_row + element // 2 * 8 + at.thread_in_quad * 2 + element % 2)
        b.store(per_warp, x_row * pitch + row, sums)
        b.barrier()
        index = b.assign("sum_index", self.row * pitch + self.column)
        return sum_of(b, per_warp, index, shape.warps_k, shape.tile_m * pitch, self.only)

    def _finish_in_cluster(self, total: Expr) -> None:
        """Has each block of the cluster receive, add up and store one part of the tile's columns."""
        b, shape, columns = self.b, self.shape, self.shape.tile_n // self.shape.splits
        per_block, size = b.shared(self.memory.per_block), shape.tile_m * columns
        owner = b.assign("owner", self.column // columns)
        index = b.assign("partial_index", self.row * columns + self.column % columns)
        mask = prim.boolean(True) if self.only is None else self.only
        b.do(prim.send(per_block, b.as_u32(owner), index + self.split * size, total, mask))
        b.barrier(Scope.CLUSTER)
        is_own = owner.eq(self.split)
        self.only = b.assign("is_own", is_own if self.only is None else is_own & self.only)
        self.results.finish(sum_of(b, per_block, index, shape.splits, size, self.only), self.only)

    def _finish_in_last_block(self, total: Expr) -> None:
        """Has each block store its partial result in global memory, and the last to finish add them up."""
        b, shape, size = self.b, self.shape, self.shape.tile_m * self.shape.tile_n
        partials = b.scratch("partials", DType.f32, self.schedule.blocks * size, RESULT_WIDTH)
        tickets = b.scratch("tickets", DType.u32, self.schedule.block_tiles, is_tickets=True)
        first = self.block_tile * (shape.splits * size)
        index = b.assign("partial_index", first + self.row * shape.tile_n + self.column)
        b.store(partials, index + self.split * size, total, RESULT_WIDTH, self.only)
        with b.if_(is_last_block(b, self.thread, tickets, self.block_tile, shape.splits)), self.results.scope():
            self.results.finish(sum_of(b, partials, index, shape.splits, size, self.only), self.only)
