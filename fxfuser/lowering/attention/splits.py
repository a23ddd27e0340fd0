"""Lets several blocks share a tile of few queries: each takes some of the keys, and the last combines their results."""

import math
from collections.abc import Mapping

from fxfuser.core.sizes import static
from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import QUAD
from fxfuser.lowering.attention.op import Result
from fxfuser.lowering.attention.pipeline import Pipeline
from fxfuser.lowering.attention.walk import offset_in
from fxfuser.lowering.codegen.expressions import Expr, cast, load, prim
from fxfuser.lowering.schedules.base import is_last_block
from fxfuser.partition.graph import Node

_WIDTH = 4


class Splits:
    """Scratch memory in which each block leaves its rows' sums, maxima and totals. They combine in a fixed order."""

    def __init__(self, pipeline: Pipeline, outputs: Mapping[Result, Node]) -> None:
        self.pipeline, self.outputs, self.b, self.tiling = pipeline, outputs, pipeline.b, pipeline.tiling
        b, tiling = self.b, self.tiling
        self.columns, rows = tiling.streams["v"].columns, tiling.all_tiles * tiling.splits * tiling.owned
        self.sums = b.scratch("split_sums", DType.f32, rows * self.columns, _WIDTH)
        self.peaks, self.totals = (b.scratch(f"split_{name}", DType.f32, rows) for name in ("peaks", "totals"))
        self.tickets = b.scratch("tickets", DType.u32, tiling.all_tiles, is_tickets=True)
        self.length = b.size(tiling.lengths[0], "length")

    def _index(self, split: Expr | int, row: Expr) -> Expr:
        return prim.u64((self.pipeline.place.tile * self.tiling.splits + split) * self.tiling.owned + row)

    def store(self, row: Expr, sums: Expr, peak: Expr, total: Expr) -> None:
        """Stores this block's partial results. `peak` is in base 2."""
        b, pipeline = self.b, self.pipeline
        index, live = b.assign("split_row", self._index(pipeline.place.split, pipeline.rows())), row < self.length
        b.store(self.sums, index * self.columns + prim.u64(pipeline.columns(self.columns)), sums, mask=live)
        for pointer, value in ((self.peaks, peak), (self.totals, total)):
            b.store(pointer, index, value, mask=live & (pipeline.lane % QUAD).eq(0))

    def combine(self) -> None:
        b, tiling, place, thread = self.b, self.tiling, self.pipeline.place, self.pipeline.thread
        across = static(self.outputs[Result.OUTPUT].layout.sizes[-1]) // _WIDTH
        with b.if_(is_last_block(b, thread, self.tickets, place.tile, tiling.splits)):
            count = b.assign("vectors", prim.minimum(self.length - place.first, tiling.owned) * across)
            with b.loop("start", 0, prim.uniform(count), tiling.threads) as start:
                vector = b.assign("vector", prim.u32(start) + thread)
                row, column = b.assign("own_row", vector // across), b.assign("own_column", vector % across * _WIDTH)
                self._combine_vector(row, column, b.assign("live", vector < count))

    def _combine_vector(self, row: Expr, column: Expr, live: Expr) -> None:
        b, place = self.b, self.pipeline.place
        index = b.assign("split_row", self._index(prim.unroll(self.tiling.splits), row))
        peaks = b.assign("split_peak", load(self.peaks, index, 1, live))
        peak = b.assign("peak", prim.reduce_unrolled("max", peaks))
        decay = b.assign("decay", prim.fast_exp2(peaks - prim.where(peak.eq(-math.inf), 0.0, peak)))
        total = b.assign("total", prim.reduce_unrolled("sum", load(self.totals, index, 1, live) * decay))
        sums = prim.reduce_unrolled(
            "sum", load(self.sums, index * self.columns + prim.u64(column), _WIDTH, live) * decay
        )
        output = cast(self.tiling.dtype, b.assign("sums", sums) * prim.where(total.eq(0.0), 0.0, prim.f32(1.0) / total))
        for result, tensor in self.outputs.items():
            start = offset_in(b, tensor, place.batch, place.head, place.first + row)
            if result is Result.OUTPUT:
                b.store(b.pointer(tensor, _WIDTH), start + prim.u64(column), output, _WIDTH, live)
            else:
                value = peak if result is Result.PEAK else peak + prim.log2(total)
                b.store(b.pointer(tensor), start, value, mask=live & column.eq(0))
