"""The kernel for a few queries. Each warp takes keys of its own, straight from global memory into registers.

The queries of all the heads that share their keys are the rows of one operand of `mma`. A block's warps combine their
partial results in shared memory, and the last of a head's blocks to finish combines those of all.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from fxfuser.core.sizes import Size, ceil_div, quotient, static, typical
from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import WARP_ROWS
from fxfuser.language.primitives import FRAGMENT_WIDTH, PORTABLE_CLUSTER, QUAD, WARP
from fxfuser.language.target import Target
from fxfuser.lowering.attention.splits import WIDTH, Partial, combined, normalized
from fxfuser.lowering.attention.walk import offset_in
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, all_of, cast, load, prim
from fxfuser.lowering.codegen.statements import Scope, SharedBuffer, in_dynamic_memory
from fxfuser.lowering.ops.element import dtype_of
from fxfuser.lowering.schedules.base import counted, divided_up, is_last_block
from fxfuser.partition.graph import Node

# The columns that one load of a quad covers, and one of a warp's eight quads.
_QUAD_COLUMNS, _WARP_COLUMNS = QUAD * FRAGMENT_WIDTH, WARP // QUAD * FRAGMENT_WIDTH
# The elements of keys and values that a warp loads at a time. They take 64 registers of each thread.
_IN_FLIGHT = 4096
_LEAST_KEYS, _MOST_KEYS = 16, 32
_WARPS, _MOST_SPLITS, _WARPS_TO_A_MULTIPROCESSOR = 4, 32, 8
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class DecodeTiling:
    """How the kernel divides a call of `decode_attention`."""

    target: Target
    query: Node
    key: Node
    value: Node
    mask: Node | None
    scale: float

    @property
    def group(self) -> int:
        """How many heads of queries share one of keys."""
        return typical(self.query.layout.sizes[1]) // typical(self.key.layout.sizes[1])

    @property
    def rows(self) -> int:
        """The queries that share a head of keys."""
        return self.group * static(self.query.layout.sizes[2])

    @property
    def block_rows(self) -> int:
        return min(self.rows, WARP_ROWS)

    @property
    def depths(self) -> tuple[int, int]:
        """The head sizes of the keys and of the values."""
        return static(self.key.layout.sizes[3]), static(self.value.layout.sizes[3])

    @property
    def length(self) -> Size:
        return self.key.layout.sizes[2]

    @property
    def warp_keys(self) -> int:
        """The keys that a warp takes at a time."""
        return _MOST_KEYS if _MOST_KEYS * sum(self.depths) <= _IN_FLIGHT else _LEAST_KEYS

    @property
    def _wanted_warps(self) -> int:
        """How many warps should share a tile: enough to fill the GPU, if each then has keys."""
        filling = max(1, _WARPS_TO_A_MULTIPROCESSOR * self.target.multiprocessors // typical(self.tiles))
        return min(filling, divided_up(self.length, self.warp_keys)) if isinstance(self.length, int) else filling

    @property
    def _most_splits(self) -> int:
        """A cluster combines its results in half the time that global memory takes."""
        return self.target.largest_cluster if self.target.largest_cluster >= PORTABLE_CLUSTER else _MOST_SPLITS

    @property
    def warps(self) -> int:
        """Twice the usual number, if that needs no splits, or if the splits alone would be too few."""
        wanted = self._wanted_warps
        return 2 * _WARPS if _WARPS < wanted <= 2 * _WARPS or wanted > _WARPS * self._most_splits else _WARPS

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def tiles(self) -> Size:
        """The tiles of queries, in all heads."""
        batch, heads = self.key.layout.sizes[:2]
        return batch * heads * divided_up(self.rows, WARP_ROWS)

    @functools.cached_property
    def splits(self) -> int:
        """How many blocks share a tile. They take its keys in turn, so each gets some of a cache's filled part."""
        most = min(self._most_splits, divided_up(self._wanted_warps, self.warps))
        steps = divided_up(self.length, self.warps * self.warp_keys) if isinstance(self.length, int) else most
        return divided_up(steps, divided_up(steps, most))

    @property
    def cluster(self) -> int:
        """The blocks that share a tile, if they can form a cluster."""
        return self.splits if self.splits <= self.target.largest_cluster else 1

    @property
    def pitch(self) -> int:
        """The length of a row of sums in shared memory. It is padded, so that a warp's stores go to different banks."""
        return divided_up(self.depths[1], _WARP_COLUMNS) * _WARP_COLUMNS + WIDTH

    @functools.cached_property
    def buffers(self) -> list[SharedBuffer]:
        """The fields of each warp's `Partial`, and in a cluster then those of each block's."""
        owners = {"warp": self.warps} | ({"block": self.cluster} if self.cluster > 1 else {})
        return in_dynamic_memory(
            SharedBuffer(f"{owner}_{name}", DType.f32, count * self.block_rows * length)
            for owner, count in owners.items()
            for name, length in zip(Partial._fields, (1, 1, self.pitch), strict=True)
        )

    def __str__(self) -> str:
        split = f", split over {self.splits} blocks" if self.splits > 1 else ""
        return (
            f"{counted(self.block_rows, 'row')} of queries to a block, {self.warp_keys} keys to a warp at a time{split}"
        )


class _Vector(NamedTuple):
    """A thread's vector of the result, within its block's tile."""

    row: Expr
    column: Expr
    live: Expr | None


class DecodeBuilder:
    """Builds the kernel's statements."""

    def __init__(self, b: KernelBuilder, tiling: DecodeTiling, result: Node) -> None:
        self.b, self.tiling, self.result = b, tiling, result
        self.thread, block = b.assign("thread", prim.thread_id()), b.assign("block", prim.block_id())
        self.warp = b.assign("warp", self.thread // WARP)
        self.quad = b.assign("quad", self.thread % WARP // QUAD)
        self.thread_in_quad = b.assign("thread_in_quad", self.thread % QUAD)
        self.split = b.assign("split", block % tiling.splits) if tiling.splits > 1 else 0
        self.tile = b.assign("tile", block // tiling.splits)
        tiles, heads = divided_up(tiling.rows, WARP_ROWS), b.size(tiling.key.layout.sizes[1], "heads")
        self.first_row = b.assign("first_row", self.tile % tiles * WARP_ROWS) if tiles > 1 else 0
        self.head, self.batch = (
            b.assign("head", self.tile // tiles % heads),
            b.assign("batch", self.tile // tiles // heads),
        )
        self.step = tiling.splits * tiling.warps * tiling.warp_keys
        self.length = b.size(tiling.length, "length")

    def build(self, starts_early: bool) -> None:
        b, tiling = self.b, self.tiling
        if tiling.cluster > 1:
            b.barrier(Scope.CLUSTER_START)
        if starts_early:
            b.do(prim.wait_for_previous_kernel())
        self.row = b.assign("row", prim.unroll(2) * 8 + self.quad)
        shared = [*map(b.shared, tiling.buffers)]
        per_warp = Partial(*shared[:3])
        self._store_per_warp(per_warp, *self._attend())
        b.barrier()

        def of_block(at: _Vector) -> Partial:
            return self._combined(per_warp, prim.unroll(tiling.warps) * tiling.block_rows + at.row, tiling.pitch, at)

        if tiling.splits == 1:
            with self._vectors() as at:
                self._finish(of_block(at), at)
        elif tiling.cluster > 1:
            self._finish_in_cluster(of_block, Partial(*shared[3:]))
        else:
            self._finish_in_last_block(of_block)

    def _offset_of_row(self, tensor: Node, row: Expr) -> Operand:
        """Where one of the block's rows starts in a tensor that has a row for each head and query."""
        queries, number = static(self.tiling.query.layout.sizes[2]), self.first_row + row
        head = self.head * self.tiling.group + number // queries if self.tiling.group > 1 else self.head
        return offset_in(self.b, tensor, self.batch, head, number % queries)

    def _has_row(self, row: Expr) -> Expr | None:
        return self.first_row + row < self.tiling.rows if self.tiling.rows % WARP_ROWS else None

    def _has_key(self, key: Expr) -> Expr | None:
        return key < self.length if quotient(self.tiling.length, self.step) is None else None

    def _load_rows(
        self, name: str, tensor: Node, count: int, place: Callable[[Expr], tuple[Operand, Expr | None]]
    ) -> Expr:
        """Loads `count` rows for each quad as an operand of `mma`. `place` gives the offset of a row, and its mask."""
        b, depth = self.b, self.tiling.depths[0]
        steps = divided_up(depth, _QUAD_COLUMNS)
        nth = b.assign("nth", prim.unroll(count * steps))
        column = b.assign("column", nth % steps * _QUAD_COLUMNS + self.thread_in_quad * FRAGMENT_WIDTH)
        offset, live = place(b.assign(f"{name}_row", nth // steps * 8 + self.quad))
        live = all_of([live, column < depth if depth % _QUAD_COLUMNS else None])
        loaded = load(b.pointer(tensor, FRAGMENT_WIDTH), offset + prim.u64(column), FRAGMENT_WIDTH, live)
        return b.assign(name, prim.joined(loaded, steps))

    def _own_keys(self, element: Expr) -> Expr:
        """Of a warp's keys, those whose scores `mma` gives to this thread."""
        return element // 2 * 8 + self.thread_in_quad * 2 + element % 2

    def _bias(self, start: Expr) -> Expr | None:
        """What is added to a thread's scores from that key on: minus infinity where there is none to attend to."""
        b, mask = self.b, self.tiling.mask
        if mask is None and self._has_key(start) is None:
            return None
        key = b.assign("key", start + self._own_keys(prim.vector(self.tiling.warp_keys // QUAD)))
        if mask is None:
            return prim.where(key < self.length, prim.f32(0.0), -math.inf)
        (*sizes, length), (*strides, stride), _ = mask.layout
        has_rows = any(size != 1 and step != 0 for size, step in zip(sizes[1:], strides[1:], strict=True))
        has_row = self._has_row(self.row) if has_rows else None
        live = b.assign("live", key < self.length if has_row is None else (key < self.length) & has_row)
        offset = self._offset_of_row(mask, self.row) + prim.u64(key) * (0 if length == 1 else b.size(stride, "stride"))
        value = b.assign("mask_value", load(b.pointer(mask), offset, 1, live))
        if dtype_of(mask) is DType.boolean:
            return prim.where(value, prim.f32(0.0), -math.inf)
        return prim.where(live, prim.f32(value), -math.inf)

    def _load_values(self, start: Expr, is_seen: Expr | None) -> list[Expr]:
        """For each 64 columns, a quad takes eight of them, at the keys whose scores its threads have."""
        b, tiling, found = self.b, self.tiling, list[Expr]()
        key = b.assign("value_row", start + self._own_keys(prim.unroll(tiling.warp_keys // QUAD)))
        offset = b.let("value_offset", offset_in(b, tiling.value, self.batch, self.head, key))
        for first in range(0, tiling.depths[1], _WARP_COLUMNS):
            column = first + self.quad * FRAGMENT_WIDTH
            has_column = column < tiling.depths[1] if first + _WARP_COLUMNS > tiling.depths[1] else None
            live, pointer = all_of([is_seen, self._has_key(key), has_column]), b.pointer(tiling.value, FRAGMENT_WIDTH)
            found.append(b.assign("values", load(pointer, offset + prim.u64(column), FRAGMENT_WIDTH, live)))
        return found

    def _attend(self) -> tuple[Expr, Expr, list[Expr]]:
        """An online softmax over this warp's keys. Gives its maxima, its totals, and its sums for each 64 columns."""
        b, tiling, x = self.b, self.tiling, self.tiling
        first = b.assign("first", (self.split * tiling.warps + self.warp) * tiling.warp_keys)
        first_bias = self._bias(first)
        next_bias = None if first_bias is None else b.accumulator("next_bias", first_bias)
        count = divided_up(tiling.block_rows, 8)
        queries = self._load_rows(
            "queries", x.query, count, lambda r: (self._offset_of_row(x.query, r), self._has_row(r))
        )
        queries = prim.spread(queries, 2, 1) if count == 1 else queries
        peak = b.accumulator("peak", prim.spread(prim.f32(-math.inf), 2, 1))
        total = b.accumulator("total", prim.spread(prim.f32(0.0), 2, 1))
        slabs = range(divided_up(tiling.depths[1], _WARP_COLUMNS))
        sums = [b.accumulator("sums", prim.spread(prim.f32(0.0), 2, _WARP_COLUMNS // QUAD)) for _ in slabs]
        with b.loop("done", 0, self.length, self.step) as done:
            start, bias, is_seen = b.assign("start", first + done), None, None
            if next_bias is not None:
                bias = b.assign("bias", next_bias)
            if bias is not None and tiling.mask:
                most = prim.reduce_unrolled("max", prim.reduce_vector("max", bias))
                is_seen = b.assign("is_seen", prim.warp_reduce("max", most, WARP).ne(-math.inf))

            def place_of_key(row: Expr) -> tuple[Operand, Expr | None]:
                offset = offset_in(b, x.key, self.batch, self.head, start + row)
                return offset, all_of([is_seen, self._has_key(start + row)])

            keys = self._load_rows("keys", x.key, tiling.warp_keys // 8, place_of_key)
            # Larger heads leave no registers for the values until the keys have been used.
            values = self._load_values(start, is_seen) if tiling.warp_keys * sum(x.depths) <= _IN_FLIGHT else None
            if next_bias is not None and ceil_div(tiling.length, self.step) != 1:
                b.update(next_bias, self._bias(start + self.step))  # type: ignore[arg-type]
            product = prim.mma(prim.spread(prim.f32(0.0), 2, tiling.warp_keys // QUAD), queries, keys)
            scores = b.assign("scores", product * tiling.scale if bias is None else product * tiling.scale + bias)
            values = values or self._load_values(start, is_seen)
            highest = b.assign(
                "highest", prim.maximum(peak, prim.warp_reduce("max", prim.reduce_vector("max", scores), QUAD))
            )
            shift = b.assign("shift", prim.where(highest.eq(-math.inf), 0.0, highest))
            weights = b.assign("weights", prim.fast_exp2((scores - shift) * _LOG2_E))
            decay = b.assign("decay", prim.fast_exp2((peak - shift) * _LOG2_E))
            b.update(peak, highest)
            b.update(total, total * decay + prim.reduce_vector("sum", weights))
            rounded = b.assign("rounded", cast(dtype_of(x.query), weights))
            for own, columns in zip(sums, values, strict=True):
                b.update(own, prim.mma(own * decay, rounded, prim.transposed(columns)))
        return peak, b.assign("row_total", prim.warp_reduce("sum", total, QUAD)), [*sums]

    def _store_per_warp(self, per_warp: Partial, peak: Expr, total: Expr, sums: list[Expr]) -> None:
        b, rows = self.b, self.tiling.block_rows
        index, has_row = b.assign("warp_row", self.warp * rows + self.row), b.assign("has_row", self.row < rows)
        is_leader = b.assign("is_leader", has_row & self.thread_in_quad.eq(0))
        b.store(per_warp.peak, index, peak, mask=is_leader)
        b.store(per_warp.total, index, total, mask=is_leader)
        width = _WARP_COLUMNS // QUAD
        for k, own in enumerate(sums):  # A thread has adjacent columns, of which `mma` takes two runs in turn.
            start = index * self.tiling.pitch + k * _WARP_COLUMNS + self.thread_in_quad * width
            b.store(per_warp.sums, start, prim.pick(own, *range(0, width, 2), *range(1, width, 2)), width, has_row)

    @contextmanager
    def _vectors(self) -> Iterator[_Vector]:
        """Opens a loop in which the block's threads take each vector of its tile of the result."""
        b, across = self.b, self.tiling.depths[1] // WIDTH
        count = self.tiling.block_rows * across
        with b.loop("start", 0, count, self.tiling.threads) as start:
            vector = b.assign("vector", self.thread + start)
            row, column = b.assign("out_row", vector // across), b.assign("out_column", vector % across * WIDTH)
            yield _Vector(row, column, b.assign("live", vector < count) if count % self.tiling.threads else None)

    def _combined(self, pointers: Partial, rows: Expr, pitch: int, at: _Vector) -> Partial:
        """Combines the partial results in `rows`, of which a thread has one for each warp or block."""
        rows = self.b.assign("rows", rows)
        peaks, totals = (load(pointer, rows, 1, at.live) for pointer in pointers[:2])
        return combined(
            self.b, Partial(peaks, totals, load(pointers.sums, rows * pitch + at.column, WIDTH, at.live)), _LOG2_E
        )

    def _finish(self, whole: Partial, at: _Vector) -> None:
        b, live = self.b, all_of([at.live, self._has_row(at.row) if self.tiling.rows > WARP_ROWS else None])
        index = self._offset_of_row(self.result, at.row) + prim.u64(at.column)
        b.store(b.pointer(self.result, WIDTH), index, cast(dtype_of(self.result), normalized(whole)), WIDTH, live)

    def _finish_in_cluster(self, of_block: Callable[[_Vector], Partial], per_block: Partial) -> None:
        b, tiling, first = self.b, self.tiling, prim.u32(0)
        with self._vectors() as at:
            own, index = of_block(at), b.assign("block_row", self.split * tiling.block_rows + at.row)
            live = prim.boolean(True) if at.live is None else at.live
            is_first = b.assign("is_first", live & at.column.eq(0))
            b.do(prim.send(per_block.peak, first, index, own.peak, is_first))
            b.do(prim.send(per_block.total, first, index, own.total, is_first))
            b.do(prim.send(per_block.sums, first, index * tiling.pitch + at.column, own.sums, live))
        b.barrier(Scope.CLUSTER)
        with b.if_(first.eq(self.split)), self._vectors() as at:
            each = prim.unroll(tiling.splits) * tiling.block_rows + at.row
            self._finish(self._combined(per_block, each, tiling.pitch, at), at)

    def _finish_in_last_block(self, of_block: Callable[[_Vector], Partial]) -> None:
        b, tiling, (rows, depth) = self.b, self.tiling, (self.tiling.block_rows, self.tiling.depths[1])
        count = tiling.tiles * tiling.splits * rows
        peaks, totals = (b.scratch(f"split_{name}", DType.f32, count) for name in Partial._fields[:2])
        scratch = Partial(peaks, totals, b.scratch("split_sums", DType.f32, count * depth, WIDTH))
        tickets = b.scratch("tickets", DType.u32, tiling.tiles, is_tickets=True)
        with self._vectors() as at:
            own, index = (
                of_block(at),
                b.assign("split_row", prim.u64(self.tile * tiling.splits + self.split) * rows + prim.u64(at.row)),
            )
            is_first = b.assign("is_first", at.column.eq(0) if at.live is None else at.live & at.column.eq(0))
            b.store(scratch.peak, index, own.peak, mask=is_first)
            b.store(scratch.total, index, own.total, mask=is_first)
            b.store(scratch.sums, index * depth + prim.u64(at.column), own.sums, WIDTH, at.live)
        with b.if_(is_last_block(b, self.thread, tickets, self.tile, tiling.splits)), self._vectors() as at:
            each = prim.u64(self.tile * tiling.splits + prim.unroll(tiling.splits)) * rows + prim.u64(at.row)
            self._finish(self._combined(scratch, each, depth, at._replace(column=prim.u64(at.column))), at)
