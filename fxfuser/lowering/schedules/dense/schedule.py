"""The dense matmul schedule: persistent blocks, in which a producer loads tiles by TMA and two consumers multiply."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from fxfuser.core.sizes import Size, quotient
from fxfuser.language.hopper import SLAB, WARPGROUP
from fxfuser.language.kernel import first_registers
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, as_expr, cast, prim
from fxfuser.lowering.codegen.producer import CONSUMER_REGISTERS, PRODUCER_REGISTERS, elect_leader, wait_until_empty
from fxfuser.lowering.codegen.statements import Scope, SharedBuffer
from fxfuser.lowering.ir.index import Index, Var, address
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.schedules.dense.finishing import Corner, Finisher
from fxfuser.lowering.schedules.dense.layout import THREADS, TileLayout
from fxfuser.lowering.schedules.dense.problem import Matrix
from fxfuser.lowering.schedules.dense.totals import TotalsPlan
from fxfuser.lowering.schedules.dense_configuration import CONSUMERS

_FIRST_REGISTERS = first_registers(THREADS)
# Tiles are taken down a band of this many rows before the next columns, so that both operands stay in the L2 cache.
_BAND_ROWS = 2048


@dataclass(frozen=True)
class Dense:
    """Computes dense matmuls on `wgmma`, and their epilogue, as `layout` divides them."""

    layout: TileLayout
    name = "wgmma"
    threads = THREADS
    registers = 0
    register_limits = ()

    @functools.cached_property
    def totals(self) -> TotalsPlan | None:
        return TotalsPlan(self.layout) if self.layout.epilogue.totals else None

    @functools.cached_property
    def nests(self) -> tuple[LoopNest, ...]:
        """The epilogue's nests, and last one that stands for what the matmuls themselves load and store."""
        epilogue, problem = self.layout.epilogue, self.layout.epilogue.problem

        def element(matrix: Matrix, *loops: Var) -> ir.Load:
            place = [problem.batch, *(loops if matrix.is_k_major else loops[::-1])][-len(matrix.layout.sizes) :]
            return ir.Load(matrix.buffer, address([*map(Index.of, place)], matrix.layout), (), self.layout.dtype)

        loads = [element(problem.left, problem.m, problem.k)]
        for panel in problem.panels:
            loads += [element(panel.right, problem.n, problem.k), *filter(None, [panel.bias])]
        results = (element(problem.panels[k].result, problem.m, problem.n) for k in epilogue.stored)
        stores = tuple(ir.Store(each.buffer, each.buffer, each.index, each, each.variables) for each in results)
        own = LoopNest(problem.m, stores, {}, {}, epilogue.sizes, tuple(loads))
        return *(section.nest for section in epilogue.sections), *(t.nest for t in [epilogue.totals] if t), own

    @property
    def cluster(self) -> int:
        return self.layout.shape.cluster

    @property
    def blocks(self) -> Size:
        return self.layout.blocks

    @property
    def shared_buffers(self) -> list[SharedBuffer]:
        return [*self.layout.buffers.values(), *(self.totals.exchange if self.totals else ())]

    def describe(self) -> str:
        layout, problem = self.layout, self.layout.epilogue.problem
        sizes = (f"{v.name} = {v.extent}" for v in (problem.batch, problem.m, problem.n, problem.k) if v.extent != 1)
        return f"{', '.join(sizes)}; {layout.shape}, {layout.stages} stages"

    def build(self, b: KernelBuilder, block: Operand, thread: Expr) -> None:
        _DenseBuilder(self, b, block, thread).build()


class _Stage(NamedTuple):
    """A place in the multistage buffers, and the parity of the phase in which it is filled this time."""

    number: Expr
    phase: Expr


class _DenseBuilder:
    """Builds the two roles of one kernel. Its counters are u32 even where its indices are wider."""

    def __init__(self, schedule: Dense, b: KernelBuilder, block: Operand, thread: Expr) -> None:
        self.b, self.layout, self.totals, self.block, self.thread = b, schedule.layout, schedule.totals, block, thread
        self.problem, self.shape = self.layout.epilogue.problem, self.layout.shape
        self.shared = {name: b.shared(buffer) for name, buffer in self.layout.buffers.items()}
        cluster, own = self.shape.cluster, b.as_u32(block) if isinstance(block, Expr) else prim.u32(block)
        self.first_tile = b.let("cluster", own // cluster) if cluster > 1 else own
        self.rank = b.assign("rank", own % cluster) if cluster > 1 else 0
        self.tiles, self.clusters = b.size(self.layout.tiles, "tiles"), b.size(self.layout.clusters, "clusters")
        self.steps = b.size(self.layout.steps, "steps")

    def build(self) -> None:
        b, scope = self.b, Scope.of_cluster(self.shape.cluster)
        combiner = self.totals.begin(b, self.thread) if self.totals else None
        warpgroup = b.assign("warpgroup", prim.warpgroup_id())
        b.barrier(scope)
        with b.if_(warpgroup.eq(CONSUMERS)):
            b.comment("The producer: one thread keeps all the stages loading.")
            b.do(prim.shrink_registers(PRODUCER_REGISTERS))
            self._produce()
            if combiner:
                b.barrier(comment="Until the consumers are done, they may yet ask for these registers.")
                b.do(prim.grow_registers(_FIRST_REGISTERS))
        with b.else_():
            turns = "takes every other tile, and finishes it while the other multiplies"
            b.comment(f"A consumer {turns if self.shape.is_ping_pong else 'takes half the rows of each tile'}.")
            b.do(prim.grow_registers(CONSUMER_REGISTERS))
            self._consume(warpgroup, Finisher(b, self.layout, self.shared["staging"], self.thread, combiner))
            if combiner:
                b.do(prim.shrink_registers(_FIRST_REGISTERS))
                b.barrier()
        if self.shape.cluster > 1:
            b.barrier(scope, "The other block may still release stages here.")
        if combiner:
            combiner.finish(self.block)

    def _corner(self, counter: Expr, own_rows: Operand = 0) -> Corner:
        """Where the block's part of a tile starts."""
        b, layout, rows = self.b, self.layout, self.shape.tile_m * self.shape.cluster
        tile, batch = b.assign("number", prim.u32(counter)), None
        down, across, band_rows = b.size(layout.tiles_down, "tiles_down"), layout.tiles_across, _BAND_ROWS // rows
        if self.problem.batch.extent != 1:
            each = b.size(layout.tiles_down * across, "tiles_each")
            batch, tile = b.assign("batch", tile // each), b.assign("number", tile % each)
        height: Operand = down
        top: Operand = 0
        if not isinstance(down, int) or down > band_rows:
            top = b.assign("band", tile // (band_rows * across) * band_rows)
            is_even = quotient(layout.tiles_down, band_rows) is not None
            height = band_rows if is_even else b.assign("height", prim.minimum(down - top, band_rows))
            tile = b.assign("in_band", tile % (band_rows * across))
        first_m = b.assign("first_m", (top + tile % height) * rows + self.rank * self.shape.tile_m + own_rows)
        return Corner(batch, first_m, b.assign("first_n", tile // height * layout.panel_width))

    def _stage(self, count: Expr) -> _Stage:
        b, stages = self.b, self.layout.stages
        return _Stage(b.assign("stage", count % stages), b.assign("phase", count // stages % 2))

    def _produce(self) -> None:
        b, shape, layout, full = self.b, self.shape, self.layout, self.shared["full"]
        is_leader = elect_leader(b, self.thread, CONSUMERS * WARPGROUP)
        loaded = b.accumulator("loaded", prim.u32(0))
        with b.loop("tile", prim.uniform(self.first_tile), self.tiles, self.clusters) as tile:
            corner = self._corner(tile)
            with b.loop("step", 0, self.steps) as step:
                stage, first_k = self._stage(loaded), b.assign("first_k", prim.u32(step) * SLAB)
                wait_until_empty(b, self.shared["empty"], stage.number, stage.phase ^ 1)
                b.do(prim.expect_bytes(full, stage.number, layout.stage_bytes, is_leader))
                load = functools.partial(self._load, corner.batch, first_k, (full, stage.number, is_leader))
                load(self.problem.left, "a_tiles", stage.number * (shape.tile_m * SLAB), corner.m, shape.tile_m, 1)
                for k, panel in enumerate(self.problem.panels):
                    place = stage.number * (shape.tile_n * SLAB) + k * layout.panel_width * SLAB
                    load(panel.right, "b_tiles", place, corner.n, layout.panel_width, shape.cluster)
                b.update(loaded, loaded + 1)

    def _load(
        self,
        batch: Expr | None,
        first_k: Expr,
        signal: tuple[Expr, ...],
        matrix: Matrix,
        tiles: str,
        place: Expr,
        first: Expr,
        count: int,
        blocks: int,
    ) -> None:
        """Loads `count` rows or columns of an operand. Each of `blocks` loads a share of every box for them all."""
        rows = (count if matrix.is_k_major else SLAB) // blocks
        tensor, share = self.b.tensor_map(matrix.buffer, matrix.layout, rows), self.rank if blocks > 1 else 0
        outer = [as_expr(batch)] if batch is not None and len(matrix.layout.sizes) == 3 else []
        for start in [0] if matrix.is_k_major else range(0, count, SLAB):
            box = (first + share * rows, first_k) if matrix.is_k_major else (first_k + share * rows, first + start)
            copy = (self.shared[tiles], place + start * SLAB + share * (rows * SLAB), tensor, *signal, *outer, *box)
            self.b.do(prim.tma_multicast(blocks, *copy) if blocks > 1 else prim.tma_load(*copy))

    def _consume(self, consumer: Expr, finisher: Finisher) -> None:
        b, shape, shared = self.b, self.shape, self.shared
        own_rows: Operand = 0 if shape.is_ping_pong else b.assign("own_rows", consumer * (shape.slabs * SLAB))
        first = self.first_tile + consumer * self.clusters if shape.is_ping_pong else self.first_tile
        stride = b.size(self.layout.clusters * (CONSUMERS // shape.consumers_per_tile), "stride")
        used = b.accumulator("used", consumer * self.steps if shape.is_ping_pong else prim.u32(0))
        turns = b.accumulator("turns", consumer + 1) if shape.is_ping_pong else None
        lane = finisher.lane
        releases = b.assign("releases", lane < shape.cluster)

        def release(mask: Expr) -> None:
            peer = [lane] if shape.cluster > 1 else []
            b.do(prim.arrive(shared["empty"], (used - 1) % self.layout.stages, mask, *peer))

        with b.loop("tile", prim.uniform(first), self.tiles, stride) as tile:
            corner = self._corner(tile, own_rows)
            sums = b.accumulator("sums", finisher.initial_sums(corner))
            if turns is not None:
                b.do(prim.wait_for_phase(shared["turn"], consumer, turns % 2))
            with b.loop("step", 0, self.steps) as step:
                stage = self._stage(used)
                b.do(prim.wait_for_phase(shared["full"], *stage))
                b.update(sums, self._multiplied(sums, stage.number, own_rows))
                b.do(prim.wait_for_wgmma(1), "The stage before this one is free now.")
                release(releases & (prim.u32(step) > 0))
                b.update(used, used + 1)
            if turns is not None:
                b.do(prim.arrive(shared["turn"], consumer ^ 1, lane.eq(0)))
                b.update(turns, turns + 1)
            done = b.assign("done", prim.wait_for_wgmma(0, sums))
            release(releases)
            if shape.is_ping_pong:
                b.update(used, used + self.steps)
            finisher.finish(b.assign("product", cast(self.layout.dtype, done)), corner)
        if self.layout.epilogue.stored:
            b.do(prim.wait_for_tma_stores(0))

    def _multiplied(self, sums: Expr, stage: Expr, own_rows: Operand) -> Expr:
        shape, problem = self.shape, self.problem
        a = self.shared["a_tiles"], stage * (shape.tile_m * SLAB) + own_rows * SLAB
        b = self.shared["b_tiles"], stage * (shape.tile_n * SLAB)
        majors = "k" if problem.left.is_k_major else "m", "k" if problem.panels[0].right.is_k_major else "n"
        return prim.wgmma(sums, *a, majors[0], *b, majors[1])
