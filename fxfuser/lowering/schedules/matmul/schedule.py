"""The matmul schedule: a block streams its rows of the weights through shared memory, and finishes their results."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fxfuser.core.sizes import Size, ceil_div, quotient
from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import QUAD, WARP
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, cast, prim
from fxfuser.lowering.codegen.render import Binding
from fxfuser.lowering.codegen.statements import Scope, SharedBuffer, dynamic_bytes, in_dynamic_memory
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.ir.index import Var
from fxfuser.lowering.ir.size_class import GENERAL, SizeClass
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.schedules.base import is_last_block, next_power_of_two
from fxfuser.lowering.schedules.configuration import Configuration, WarpgroupConfiguration
from fxfuser.lowering.schedules.matmul.loaders import MMA_ROWS, ThreadCoordinates, loader_of
from fxfuser.lowering.schedules.matmul.multistage import BlockTile, MultistageBuffer, TileBuffer
from fxfuser.lowering.schedules.matmul.problem import Problem
from fxfuser.lowering.schedules.matmul.prologue import PrologueBuilder, ProloguePlan
from fxfuser.lowering.schedules.matmul.results import RESULT_WIDTH, ResultRenderer, sum_of
from fxfuser.lowering.schedules.matmul.sections import Section
from fxfuser.lowering.schedules.matmul.warpgroup_kernel import WarpgroupBuilder, WarpgroupMemory
from fxfuser.lowering.schedules.matmul.work import Work

_MOST_VECTORS_LOADED_EARLY = 2
_LEAST_ROWS_OF_A_WARP = 16


class _SharedMemory:
    """The layout of a section's dynamic shared memory, with the loaders whose tiles it holds."""

    def __init__(self, schedule: "Matmul", sizes: SizeClass) -> None:
        shape, problems = schedule.shape, schedule.section.problems
        self.loaders = [loader_of(problem, sizes, shape) for problem in problems]
        first, iterations = self.loaders[0], schedule.iterations
        if any((type(loader), loader.x) != (type(first), first.x) for loader in self.loaders):
            raise Unsupported("weights whose products meet must be stored in the same way")
        self.stages = min(shape.stages, iterations) if isinstance(iterations, int) else shape.stages
        self.prologue = ProloguePlan(schedule.prologue, problems[0].k, shape) if schedule.prologue else None
        tiles = (tile.buffer(self.stages) for loader in self.loaders for tile in loader.tiles)
        self.x, *self.weights = in_dynamic_memory([first.x.buffer((self.prologue or self).stages), *tiles])
        self.buffers = [self.x, *self.weights]
        self.buffers += self.prologue.place(dynamic_bytes(self.buffers)) if self.prologue else ()
        self.pitch = len(problems) * shape.tile_n + RESULT_WIDTH
        """The row length of `per_warp`, padded so that a warp's stores go to different banks."""
        self.per_warp = SharedBuffer("per_warp", DType.f32, shape.warps_k * shape.tile_m * self.pitch, offset=0)
        """Each warp's sums. It overlays the operands, which the main loop has done with by then."""
        self.buffers.append(self.per_warp)
        # Another block may send its sums while this one is still in its main loop, so these overlay nothing.
        count = len(problems) * shape.tile_m * shape.tile_n
        self.per_block = SharedBuffer("per_block", DType.f32, count, dynamic_bytes(self.buffers))
        if shape.is_cluster and shape.splits > 1:
            self.buffers.append(self.per_block)


def schedules_of(work: Work, shape: Configuration, starts_early: bool = False) -> Iterator["Matmul"]:
    """A schedule for each section. A block divides its `shape.tile_n` rows of weights among the section's problems."""
    for section in work.sections:
        least = _LEAST_ROWS_OF_A_WARP * shape.warps // shape.warps_k
        tile_n = max(least, shape.tile_n // next_power_of_two(len(section.problems)))
        own = shape if len(section.problems) == 1 else replace(shape, tile_n=tile_n)
        yield Matmul(section, work.prologue, own, starts_early)


def shared_bytes_needed(work: Work, shape: Configuration, sizes: SizeClass = GENERAL) -> int:
    """The dynamic shared memory of the kernel that `shape` gives. Where `sizes` are aligned, scales take some too."""
    return max(dynamic_bytes(schedule.buffers_at(sizes)) for schedule in schedules_of(work, shape))


@dataclass(frozen=True)
class Matmul:
    """Computes a section's products on tensor cores in the configuration `shape`, and then its epilogue."""

    section: Section
    prologue: LoopNest | None
    shape: Configuration
    starts_early: bool
    """Whether its blocks ask for their first weights before the kernel ahead of them has ended."""
    name = "matmul"
    registers = 0
    register_limits = ()

    @property
    def problem(self) -> Problem:
        return self.section.problems[0]

    @functools.cached_property
    def nests(self) -> tuple[LoopNest, ...]:
        """The epilogue, the operands that come from memory, and the prologue if there is one."""
        epilogue, reads = self.section.epilogue, [value for each in self.section.problems for value in each.reads]
        operands = self.problem.nest(epilogue.sizes, *(() if self.prologue else [self.problem.x]), *reads)
        return epilogue, operands, *filter(None, [self.prologue])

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
    def iterations(self) -> Size:
        return ceil_div(self.problem.k.extent, self.shape.tile_k * self.shape.splits)

    def buffers_at(self, sizes: SizeClass) -> list[SharedBuffer]:
        if isinstance(self.shape, WarpgroupConfiguration):
            return WarpgroupMemory(self.problem, self.shape).buffers
        return _SharedMemory(self, sizes).buffers

    @functools.cached_property
    def shared_buffers(self) -> list[SharedBuffer]:
        return self.buffers_at(self.section.epilogue.sizes)

    def describe(self) -> str:
        problem, count = self.problem, len(self.section.problems)
        rows = f"{count} x {problem.n.extent}" if count > 1 else problem.n.extent
        return f"m = {problem.m.extent}, n = {rows}, k = {problem.k.extent}; {self.shape}"

    def build(self, b: KernelBuilder, block: Operand, thread: Expr) -> None:
        if isinstance(self.shape, WarpgroupConfiguration):
            WarpgroupBuilder(self.problem, self.section.epilogue, self.shape, b, block, thread).build()
        else:
            _MatmulBuilder(self, b, block, thread).build()


class _MatmulBuilder:
    """Builds the statements of one section: its prologue, its pipelined main loop, its split-K, and its epilogue."""

    def __init__(self, schedule: Matmul, b: KernelBuilder, block: Operand, thread: Expr) -> None:
        self.schedule, self.b, self.thread = schedule, b, thread
        self.problem, self.shape, self.sizes = schedule.problem, schedule.shape, schedule.section.epilogue.sizes
        shape, self.memory = self.shape, _SharedMemory(schedule, self.sizes)
        self.loaders = self.memory.loaders
        self.columns_per_step = {v: n for loader in self.loaders for v, n in loader.columns_per_step.items()}
        self.rows_per_step = {v: n for loader in self.loaders for v, n in loader.rows_per_step.items()}
        self.split = b.assign("split", block % shape.splits) if shape.splits > 1 else 0
        self.block_tile = b.let("block_tile", block // shape.splits) if schedule.block_tiles != 1 else 0
        # Neighbouring blocks take the same weights, so that all but the first find them in the L2 cache.
        tiles_m = b.size(schedule.tiles_m, "tiles")
        self.first_m = b.assign("first_m", self.block_tile % tiles_m * shape.tile_m) if schedule.tiles_m != 1 else 0
        self.first_n = b.let("first_n", self.block_tile // tiles_m * shape.tile_n)
        self.first_k: Operand = 0
        if shape.splits > 1:
            self.first_k = b.assign("first_k", self.split * b.size(schedule.iterations * shape.tile_k, "span"))
        self.count = b.size(schedule.iterations, "iterations")
        self.ahead = min(shape.stages - 1, self.memory.stages)
        """How many iterations' copies are in flight."""
        self.results = ResultRenderer(b, self.problem, schedule.section.epilogue)

    def build(self) -> None:
        b, shape, memory, placed = self.b, self.shape, self.memory, iter(self.memory.weights)
        weights = [{tile.name: self._buffer(tile, next(placed)) for tile in loader.tiles} for loader in self.loaders]
        copied = [buffer for buffers in weights for buffer in buffers.values()]
        if self.schedule.starts_early:
            self._start_early(copied)
        if memory.prologue:
            x, prologue = (
                TileBuffer(b, self.loaders[0].x, memory.x),
                PrologueBuilder(memory.prologue, b, self.thread, self.first_m),
            )
        else:
            x = self._buffer(self.loaders[0].x, memory.x)
            copied.insert(0, x)
        with b.loop("early", 0, self.ahead) as early:
            stage = b.assign("stage", cast(b.index_dtype, early))
            self._fill(copied, stage, stage, self._exists(stage))
        if memory.prologue:
            prologue.finish(x.tile, x.pointer)
        at = self._thread_coordinates()
        rows = [loader.prepare(b, at, buffers) for loader, buffers in zip(self.loaders, weights, strict=True)]
        own_x = b.assign("own_x", self.loaders[0].index_of_x(b, at))
        self._prepare_results()
        totals = self._block_totals(self._main_loop(copied, x, own_x), at, rows)
        if shape.splits == 1:
            self._finish(totals)
        elif shape.is_cluster:
            self._finish_in_cluster(totals)
        else:
            self._finish_in_last_block(totals)

    def _buffer(self, tile: BlockTile, buffer: SharedBuffer) -> MultistageBuffer:
        shape = self.shape
        steps = {variable: shape.tile_k * shape.splits // n for variable, n in self.columns_per_step.items()}
        steps |= {self.problem.m: shape.tile_m} | {v: shape.tile_n // n for v, n in self.rows_per_step.items()}
        return MultistageBuffer(self.b, self.schedule.nests[1], tile, buffer, steps, shape.threads, self.thread)

    def _start_early(self, weights: Sequence[MultistageBuffer]) -> None:
        """Only a prefetch is safe so early: the kernel ahead may yet write what it brings, and the cache follows."""
        with self.b.loop("soon", 0, self.ahead) as soon:
            iteration = cast(self.b.index_dtype, soon)
            starts, exists = self._starts(iteration), self._exists(iteration)
            for buffer in weights:
                buffer.prefetch(starts, exists)
        self.b.do(prim.wait_for_previous_kernel())

    def _exists(self, early: Expr) -> Expr | None:
        """A mask for one of the first `ahead` iterations, if a call may have fewer."""
        return None if isinstance(self.count, int) else self.b.assign("has_more", early < self.count)

    def _main_loop(self, copied: Sequence[MultistageBuffer], x: TileBuffer, own_x: Expr) -> list[Expr]:
        """Gives a thread's sums for each problem."""
        b, shape, stages = self.b, self.shape, self.memory.stages
        zeros = prim.spread(prim.f32(0), shape.warp_n // 8, max(shape.tile_m, MMA_ROWS) // QUAD)
        sums = [b.accumulator("sums", zeros) for _ in self.loaders]
        if shape.is_cluster:
            b.barrier(Scope.CLUSTER_START)
        with b.loop("iteration", 0, self.count) as counter:
            iteration = cast(b.index_dtype, counter)
            for loader in self.loaders:
                loader.begin_iteration(self._start(iteration + 1))
            b.do(prim.wait_for_copies(self.ahead - 1))
            b.barrier()
            stage = b.assign("stage", iteration % stages)
            place = self.split * self.count + iteration if self.memory.prologue else stage
            rows = b.assign("x", self.loaders[0].load_x(x.pointer, x.at(place, own_x)))
            for loader, own in zip(self.loaders, sums, strict=True):
                loader.multiply(own, rows, stage, self._start(iteration))
            if isinstance(self.count, int) and self.count == self.ahead:
                b.do(prim.commit_copies(), "An empty group, since all the copies have started.")
            else:
                # Last and without a branch, so that its address arithmetic fills the gaps between the multiplies.
                later = b.assign("ahead", iteration + self.ahead)
                has_more = b.assign("has_more", later < self.count)
                self._fill(copied, later, b.assign("stage", later % stages), has_more)
        return [*sums]

    def _start(self, iteration: Expr) -> Expr:
        """The first column that this block takes in an iteration."""
        return self.first_k + iteration * self.shape.tile_k

    def _starts(self, iteration: Expr) -> dict[Var, Operand]:
        """Where the block tiles of an iteration begin."""
        start = self.b.assign("start", self._start(iteration))
        starts: dict[Var, Operand] = {variable: start // n for variable, n in self.columns_per_step.items()}
        return starts | {self.problem.m: self.first_m} | {v: self.first_n // n for v, n in self.rows_per_step.items()}

    def _fill(self, buffers: Sequence[MultistageBuffer], iteration: Expr, stage: Expr, only: Expr | None) -> None:
        """Starts the copies of one iteration's block tiles into a stage, as one group."""
        starts = self._starts(iteration)
        for buffer in buffers:
            buffer.fill(stage, starts, only)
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

    def _block_totals(self, sums: Sequence[Expr], at: ThreadCoordinates, rows: Sequence[Expr]) -> list[Expr]:
        """Adds up the warps' sums through shared memory, and gives each thread its vectors of each product."""
        b, shape, pitch = self.b, self.shape, self.memory.pitch
        b.barrier()
        per_warp = b.shared(self.memory.per_warp)
        element = b.assign("element", b.vector(max(shape.tile_m, MMA_ROWS) // QUAD))
        x_row = b.assign("x_row", element // 2 * 8 + at.thread_in_quad * 2 + element % 2)
        start = b.assign("sums_start", (self.warp_along_k * shape.tile_m + x_row) * pitch)
        exists = b.assign("exists", x_row < shape.tile_m) if shape.tile_m < MMA_ROWS else None
        for k, (own, row) in enumerate(zip(sums, rows, strict=True)):
            b.store(per_warp, start + k * shape.tile_n + row, own, mask=exists)
        b.barrier()
        index = b.assign("sum_index", self.row * pitch + self.column)
        starts = (index + k * shape.tile_n for k in range(len(sums)))
        return [sum_of(b, per_warp, first, shape.warps_k, shape.tile_m * pitch, self.only) for first in starts]

    def _finish(self, totals: Sequence[Expr]) -> None:
        products = (problem.product for problem in self.schedule.section.problems)
        self.results.finish(dict(zip(products, totals, strict=True)), self.only)

    def _finish_in_cluster(self, totals: Sequence[Expr]) -> None:
        """Has each block of the cluster receive, add up and store one part of the tile's columns."""
        b, shape, columns = self.b, self.shape, self.shape.tile_n // self.shape.splits
        per_block, size = b.shared(self.memory.per_block), shape.tile_m * columns
        owner = b.assign("owner", self.column // columns)
        index = b.assign("partial_index", self.row * columns + self.column % columns)
        starts = [index + k * shape.splits * size for k in range(len(totals))]
        mask = prim.boolean(True) if self.only is None else self.only
        for start, total in zip(starts, totals, strict=True):
            b.do(prim.send(per_block, b.as_u32(owner), start + self.split * size, total, mask))
        b.barrier(Scope.CLUSTER)
        is_own = owner.eq(self.split)
        self.only = b.assign("is_own", is_own if self.only is None else is_own & self.only)
        self._finish([sum_of(b, per_block, start, shape.splits, size, self.only) for start in starts])

    def _finish_in_last_block(self, totals: Sequence[Expr]) -> None:
        """Has each block store its partial results in global memory, and the last to finish add them up."""
        b, shape, size = self.b, self.shape, self.shape.tile_m * self.shape.tile_n
        partials = b.scratch("partials", DType.f32, self.schedule.blocks * len(totals) * size, RESULT_WIDTH)
        tickets = b.scratch("tickets", DType.u32, self.schedule.block_tiles, is_tickets=True)
        first = self.block_tile * (len(totals) * shape.splits * size)
        index = b.assign("partial_index", first + self.row * shape.tile_n + self.column)
        starts = [index + k * shape.splits * size for k in range(len(totals))]
        for start, total in zip(starts, totals, strict=True):
            b.store(partials, start + self.split * size, total, RESULT_WIDTH, self.only)
        with b.if_(is_last_block(b, self.thread, tickets, self.block_tile, shape.splits)), self.results.scope():
            self._finish([sum_of(b, partials, start, shape.splits, size, self.only) for start in starts])
