"""Attention's pipeline on sm_90: a producer warpgroup loads tiles by TMA, and one or two consumers run `wgmma`."""

import contextlib
from collections.abc import Iterator

from fxfuser.core.layout import Layout
from fxfuser.language.hopper import SLAB, STORED_COLUMNS, WARPGROUP
from fxfuser.language.primitives import FRAGMENT_WIDTH, QUAD
from fxfuser.lowering.attention.pipeline import Pipeline, Step
from fxfuser.lowering.attention.tiles import Tile, Tiling
from fxfuser.lowering.attention.walk import Place, Walk, offset_in
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Accumulator, Expr, Operand, load, prim
from fxfuser.lowering.codegen.producer import CONSUMER_REGISTERS, PRODUCER_REGISTERS, elect_leader, wait_until_empty
from fxfuser.lowering.codegen.statements import Scope


class WgmmaPipeline(Pipeline):
    """A consumer's last multiplies of one step run on while it starts the next."""

    def __init__(self, b: KernelBuilder, tiling: Tiling, place: Place) -> None:
        super().__init__(b, tiling, place)
        self._consumers = tiling.multiplying_threads // WARPGROUP
        self._warpgroup = b.assign("warpgroup", prim.warpgroup_id())

    @contextlib.contextmanager
    def multiplying(self) -> Iterator[None]:
        b, shares_registers = self.b, self._consumers > 1
        b.barrier()
        with b.if_(self._warpgroup.eq(self._consumers)):
            b.comment("The producer loads the block's own tiles, and then keeps all the stages loading.")
            if shares_registers:
                b.do(prim.shrink_registers(PRODUCER_REGISTERS))
            self._produce()
        with b.else_():
            if shares_registers:
                b.do(prim.grow_registers(CONSUMER_REGISTERS))
            self._used = b.accumulator("used", prim.u32(0))
            b.do(prim.wait_for_phase(self.shared["loaded"], 0, 0))
            yield

    def _load(self, tile: Tile, buffer: Expr, start: Operand, signal: tuple[Operand, ...], *place: Expr) -> None:
        """Loads a tile from a batch, a head and a first row. The map leaves out dimensions that are broadcast."""
        (*sizes, length, size), (*strides, pitch, _), _ = tile.tensor.layout
        *outer, first = place
        kept = [dim for dim in (0, 1) if sizes[dim] != 1 and strides[dim] != 0]
        rows = (length, size), (size if length == 1 else pitch, 1)
        layout = Layout((*(sizes[dim] for dim in kept), *rows[0]), (*(strides[dim] for dim in kept), *rows[1]))
        tensor = self.b.tensor_map(tile.tensor, layout, tile.group)
        for row in range(0, tile.rows, tile.group):
            for column in range(0, tile.columns, SLAB):
                box = *(outer[dim] for dim in kept), first + row, column
                self.b.do(prim.tma_load(buffer, start + tile.corner(row, column), tensor, *signal, *box))

    def _produce(self) -> None:
        b, tiling, shared, place = self.b, self.tiling, self.shared, self.place
        is_leader = elect_leader(b, self.thread, tiling.multiplying_threads)
        b.do(prim.expect_bytes(shared["loaded"], 0, 2 * sum(t.size for t in tiling.resident.values()), is_leader))
        for tile in tiling.resident.values():
            self._load(tile, shared[f"{tile.name}_tile"], 0, (shared["loaded"], 0, is_leader), *place[:3])
        filled = b.accumulator("filled", prim.u32(0))
        with self.query_heads() as head:
            walk = Walk(b, tiling, place, head)
            with b.loop("step", 0, prim.uniform(walk.count)) as step:
                first, stage = walk.at(prim.u32(step)).first, b.assign("stage", filled % tiling.stages)
                waits = (shared["empty"], stage, filled // tiling.stages % 2 ^ 1)
                if tiling.op.owns_keys:
                    self._pass_statistics(head, first, stage, waits)
                else:
                    wait_until_empty(b, *waits)
                signal = shared["full"], stage, is_leader
                b.do(prim.expect_bytes(*signal[:2], 2 * sum(t.size for t in tiling.streams.values()), is_leader))
                for tile in tiling.streams.values():
                    where = place.batch, self.streamed_head(head), first
                    self._load(tile, shared[f"{tile.name}_tiles"], stage * tile.size, signal, *where)
                b.update(filled, filled + 1)

    def _pass_statistics(self, head: Expr, first: Expr, stage: Expr, waits: tuple[Expr, ...]) -> None:
        """Has all the producer's threads copy the queries' two numbers, whose rows TMA could not rely on to align."""
        b, tiling = self.b, self.tiling
        own = b.assign("own", self.thread % WARPGROUP)
        is_used = own < tiling.streamed if tiling.streamed < WARPGROUP else None
        live = b.assign("live", first + own < b.size(tiling.lengths[1], "length"))
        tensors = {"log_sum": tiling.x.log_sums, "delta": tiling.x.deltas}
        values = [
            b.assign(name, load(b.pointer(t), offset_in(b, t, self.place.batch, head, first + own), 1, live))
            for name, t in tensors.items()
        ]
        b.do(prim.wait_for_phase(*waits))
        for k, value in enumerate(values):
            b.store(self.shared["statistics"], (stage * 2 + k) * tiling.streamed + own, value, mask=is_used)
        b.do(prim.arrive(self.shared["full"], stage, prim.boolean(True)))

    @contextlib.contextmanager
    def steps(self, walk: Walk, head: Expr) -> Iterator[Step]:
        b, used, stages = self.b, self._used, self.tiling.stages
        with b.loop("step", 0, prim.uniform(walk.count)) as step:
            visit, stage = walk.at(prim.u32(step)), b.assign("stage", used % stages)
            b.do(prim.wait_for_phase(self.shared["full"], stage, used // stages % 2))
            self._started: dict[Expr, int] = {}
            self._calls = 0
            yield Step(stage, visit, walk.overhangs(visit))
            b.update(used, used + 1)

    def product(self, name: str, resident: Tile, streamed: Tile, stage: Expr) -> Expr:
        b, own = self.b, self._warpgroup * (SLAB * SLAB) if self._consumers > 1 else 0
        sums = b.accumulator(name, prim.spread(prim.f32(0.0), 2, streamed.rows // QUAD))
        for column in range(0, resident.columns, SLAB):
            left = self.shared[f"{resident.name}_tile"], own + resident.corner(0, column), "k"
            right = self.shared[f"{streamed.name}_tiles"], stage * streamed.size + streamed.corner(0, column), "k"
            b.update(sums, prim.wgmma(sums, *left, *right))
            self._calls += 1
        self._started[sums] = self._calls
        return sums

    def ready(self, product: Expr) -> Expr:
        assert isinstance(product, Accumulator)
        b, used = self.b, self._used
        b.update(product, prim.wait_for_wgmma(self._calls - self._started[product], product))
        if product == next(iter(self._started)):  # All that the step before has started has ended too.
            releases = used > 0 if self.tiling.op.owns_keys else self.lane.eq(0) & (used > 0)
            b.do(prim.arrive(self.shared["empty"], (used - 1) % self.tiling.stages, releases))
        return product

    def settle(self, *sums: Accumulator) -> None:
        for each in sums:
            self.b.update(each, prim.wait_for_wgmma(0, each))

    def add_weighted(self, sums: Accumulator, weights: Expr, streamed: Tile, stage: Expr) -> None:
        tiles, each = self.shared[f"{streamed.name}_tiles"], SLAB // QUAD
        for row in range(0, streamed.rows, SLAB):
            part = prim.pick(weights, *range(row // QUAD, row // QUAD + each)) if streamed.rows > SLAB else weights
            place = stage * streamed.size + streamed.corner(row, 0)
            self.b.update(sums, prim.wgmma_from_registers(sums, part, tiles, place, "n"))

    def _stage_result(self, staging: Expr, tile: Tile, result: Expr) -> None:
        b, across = self.b, tile.columns // STORED_COLUMNS
        piece = b.assign("piece", prim.unroll(2 * across))
        row = b.assign("piece_row", self.warp_row + piece // across * 8 + self.lane % 8)
        column = b.assign("piece_column", piece % across * STORED_COLUMNS + self.lane // 8 * FRAGMENT_WIDTH)
        b.barrier(Scope.WARPGROUP)
        b.do(prim.store_fragments(staging, tile.index_of(row, column), result))
        b.barrier(Scope.WARP)
