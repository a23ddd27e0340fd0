"""Lets several blocks share a tile of few queries: each takes some of the keys, and the last combines their results."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from fxfuser.core.sizes import static
from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import QUAD
from fxfuser.lowering.attention.op import Result
from fxfuser.lowering.attention.pipeline import Pipeline
from fxfuser.lowering.attention.walk import offset_in
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, cast, load, prim
from fxfuser.lowering.schedules.base import is_last_block
from fxfuser.partition.graph import Node

WIDTH = 4
"""The elements of a result that a thread combines at a time."""


class Partial(NamedTuple):
    """An online softmax's state over some keys: the highest score, the total weight, and the weighted values."""

    peak: Expr
    total: Expr
    sums: Expr


def combined(b: KernelBuilder, parts: Partial, to_base_two: float = 1) -> Partial:
    """Merges the states that a thread has in its vectors, first to last. The factor takes a score to base 2."""
    peaks, totals, sums = (b.assign(f"each_{name}", part) for name, part in zip(Partial._fields, parts, strict=True))
    peak = b.assign("peak", prim.reduce_unrolled("max", peaks))
    decay = b.assign("decay", prim.fast_exp2((peaks - prim.where(peak.eq(-math.inf), 0.0, peak)) * to_base_two))
    total = b.assign("total", prim.reduce_unrolled("sum", totals * decay))
    return Partial(peak, total, b.assign("sums", prim.reduce_unrolled("sum", sums * decay)))


def normalized(whole: Partial) -> Expr:
    """The result of a state over all keys. A row that is wholly masked gives zero."""
    return whole.sums * prim.where(whole.total.eq(0.0), 0.0, prim.f32(1.0) / whole.total)


class Splits:
    """Scratch memory in which each block leaves its rows' sums, maxima and totals. They combine in a fixed order."""

    def __init__(self, pipeline: Pipeline, outputs: Mapping[Result, Node]) -> None:
        self.pipeline, self.outputs, self.b, self.tiling = pipeline, outputs, pipeline.b, pipeline.tiling
        b, tiling = self.b, self.tiling
        self.columns, rows = tiling.streams["v"].columns, tiling.all_tiles * tiling.splits * tiling.owned
        self.sums = b.scratch("split_sums", DType.f32, rows * self.columns, WIDTH)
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
        across = static(self.outputs[Result.OUTPUT].layout.sizes[-1]) // WIDTH
        with b.if_(is_last_block(b, thread, self.tickets, place.tile, tiling.splits)):
            count = b.assign("vectors", prim.minimum(self.length - place.first, tiling.owned) * across)
            with b.loop("start", 0, prim.uniform(count), tiling.threads) as start:
                vector = b.assign("vector", prim.u32(start) + thread)
                row, column = b.assign("own_row", vector // across), b.assign("own_column", vector % across * WIDTH)
                self._combine_vector(row, column, b.assign("live", vector < count))

    def _combine_vector(self, row: Expr, column: Expr, live: Expr) -> None:
        b, place = self.b, self.pipeline.place
        index = b.assign("split_row", self._index(prim.unroll(self.tiling.splits), row))
        sums = load(self.sums, index * self.columns + prim.u64(column), WIDTH, live)
        whole = combined(b, Partial(load(self.peaks, index, 1, live), load(self.totals, index, 1, live), sums))
        output = cast(self.tiling.dtype, normalized(whole))
        for result, tensor in self.outputs.items():
            start = offset_in(b, tensor, place.batch, place.head, place.first + row)
            if result is Result.OUTPUT:
                b.store(b.pointer(tensor, WIDTH), start + prim.u64(column), output, WIDTH, live)
            else:
                value = whole.peak if result is Result.PEAK else whole.peak + prim.log2(whole.total)
                b.store(b.pointer(tensor), start, value, mask=live & column.eq(0))
