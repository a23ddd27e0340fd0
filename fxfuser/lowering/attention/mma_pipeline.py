"""Attention's pipeline on other GPUs than sm_90: all threads copy tiles with `cp.async`, and multiply with `mma`."""

import contextlib
from collections.abc import Iterator

from fxfuser.language.primitives import FRAGMENT_WIDTH, QUAD
from fxfuser.lowering.attention.pipeline import THREADS_PER_ROW, Pipeline, Step
from fxfuser.lowering.attention.tiles import Tile
from fxfuser.lowering.attention.walk import Walk, offset_in
from fxfuser.lowering.codegen.expressions import Accumulator, Expr, Operand, all_of, optional, prim

# One `ldmatrix` loads eight rows of this many columns, or that many rows of eight columns.
_DEPTH = QUAD * FRAGMENT_WIDTH


class MmaPipeline(Pipeline):
    """There are two stages. Each step starts the copies of the next one, and then multiplies its own."""

    @contextlib.contextmanager
    def multiplying(self) -> Iterator[None]:
        for tile in self.tiling.resident.values():
            self._copy(tile, self.shared[f"{tile.name}_tile"], 0, None, *self.place[:3])
        yield

    def _copy(
        self, tile: Tile, buffer: Expr, start: Operand, only: Expr | None, batch: Expr, head: Expr, first: Expr
    ) -> None:
        b, at_once = self.b, self.tiling.threads // THREADS_PER_ROW
        down, width = tile.rows // at_once, THREADS_PER_ROW * FRAGMENT_WIDTH
        piece = b.assign("piece", prim.unroll(down * tile.columns // width))
        row = b.assign(f"{tile.name}_row", piece % down * at_once + self.thread // THREADS_PER_ROW)
        column = b.assign(f"{tile.name}_column", piece // down * width + self.thread % THREADS_PER_ROW * FRAGMENT_WIDTH)
        index = offset_in(b, tile.tensor, batch, head, first + row) + prim.u64(column)
        live = self.within(tile.tensor, first + row, column, tile.columns)
        source = b.pointer(tile.tensor, FRAGMENT_WIDTH)
        b.do(
            prim.copy_async(
                buffer, start + tile.index_of(row, column), source, index, FRAGMENT_WIDTH, *optional(live, only)
            )
        )

    def _fill(self, walk: Walk, head: Expr, step: Expr) -> None:
        b, tiling, batch = self.b, self.tiling, self.place.batch
        exists, stage = b.assign("exists", step < walk.count), b.assign("free_stage", step % tiling.stages)
        first = walk.at(step, exists).first
        for tile in tiling.streams.values():
            buffer = self.shared[f"{tile.name}_tiles"]
            self._copy(tile, buffer, stage * tile.size, exists, batch, self.streamed_head(head), first)
        for k, tensor in enumerate([tiling.x.log_sums, tiling.x.deltas] * tiling.op.owns_keys):
            place, own = (stage * 2 + k) * tiling.streamed + self.thread, first + self.thread
            masks = own < b.size(tiling.lengths[1], "length"), all_of([exists, self.thread < tiling.streamed])
            source = b.pointer(tensor), offset_in(b, tensor, batch, head, own)
            b.do(prim.copy_async(self.shared["statistics"], place, *source, 1, *optional(*masks)))
        b.do(prim.commit_copies())

    @contextlib.contextmanager
    def steps(self, walk: Walk, head: Expr) -> Iterator[Step]:
        b = self.b
        self._fill(walk, head, prim.u32(0))
        with b.loop("step", 0, prim.uniform(walk.count)) as counter:
            step = b.assign("number", prim.u32(counter))
            b.do(prim.wait_for_copies(0))
            b.barrier()
            self._fill(walk, head, b.assign("following", step + 1))
            visit = walk.at(step)
            yield Step(b.assign("stage", step % self.tiling.stages), visit, walk.overhangs(visit))
        b.do(prim.wait_for_copies(0))
        b.barrier()

    def product(self, name: str, resident: Tile, streamed: Tile, stage: Expr) -> Expr:
        b, row = self.b, self.lane % 8
        sums = b.accumulator(name, prim.spread(prim.f32(0.0), 2, streamed.rows // QUAD))
        own = b.assign("own_row", self.warp_row + prim.unroll(2) * 8 + row)
        other = b.assign("other_row", prim.unroll(streamed.rows // 8) * 8 + row)
        for first in range(0, resident.columns, _DEPTH):
            column = b.assign("depth", first + self.lane // 8 * FRAGMENT_WIDTH)
            left = prim.load_fragments(self.shared[f"{resident.name}_tile"], resident.index_of(own, column))
            place = stage * streamed.size + streamed.index_of(other, column)
            b.update(sums, prim.mma(sums, left, prim.load_fragments(self.shared[f"{streamed.name}_tiles"], place)))
        return sums

    def add_weighted(self, sums: Accumulator, weights: Expr, streamed: Tile, stage: Expr) -> None:
        b, tiles = self.b, self.shared[f"{streamed.name}_tiles"]
        column = b.assign("across", prim.unroll(streamed.columns // 8) * 8)
        for first in range(0, streamed.rows, _DEPTH):
            part = prim.pick(weights, *range(first // QUAD, first // QUAD + FRAGMENT_WIDTH))
            place = stage * streamed.size + streamed.index_of(first + self.lane, column)
            b.update(sums, prim.mma(sums, part, prim.load_transposed_fragments(tiles, place)))

    def _stage_result(self, staging: Expr, tile: Tile, result: Expr) -> None:
        b = self.b
        b.barrier()
        row, column = b.assign("own_row", self.rows()), b.assign("own_column", self.columns(tile.columns))
        b.store(staging, tile.index_of(row, column), result)
        b.barrier()
