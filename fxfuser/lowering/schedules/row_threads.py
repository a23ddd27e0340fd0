"""The threads that share a row, and how they combine their partial results across a warp, block, cluster or grid."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fxfuser.core.sizes import Size, quotient, typical
from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import WARP
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Accumulator, Expr, Name, Operand, all_of, as_expr, cast, load, prim
from fxfuser.lowering.codegen.render import Binding, Renderer
from fxfuser.lowering.codegen.statements import Scope, SharedBuffer
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.schedules.base import divided_up, is_last_block
from fxfuser.lowering.schedules.reducers import Reduce, Reducer, State, reduce_nothing
from fxfuser.lowering.schedules.tiling import Tiling

States = dict[Reducer, State]

# How many elements of other blocks' partial results one thread loads in an iteration.
_MOST_PARTIALS_AT_ONCE = 36


def across_warp(threads: int, stride: int = 1) -> Reduce:
    """Reduces over that many threads of a warp, which are `stride` apart."""
    strides = (stride,) if stride > 1 else ()
    return lambda kind, fragment: prim.warp_reduce(kind, fragment, threads, *strides)


def per_warp_buffer(tiling: Tiling, dtype: DType) -> SharedBuffer:
    """Room for one value from each warp of each of a block's rows."""
    return SharedBuffer("per_warp", dtype, tiling.warps_per_row * tiling.rows_per_block)


class ExchangeBuffers:
    """The shared buffers through which a row's warps, and its cluster's blocks, exchange each field of each reducer."""

    def __init__(self, tiling: Tiling, reducers: Sequence[Reducer]) -> None:
        self.tiling = tiling
        self.per_warp: dict[Reducer, list[SharedBuffer]] = {}
        self.per_block: dict[Reducer, list[SharedBuffer]] = {}
        for each in reducers:
            if tiling.warps_per_row > 1:
                self.per_warp[each] = [per_warp_buffer(tiling, each.dtype)] * len(each.fields)
            if tiling.cluster > 1:
                self.per_block[each] = [SharedBuffer("per_block", each.dtype, tiling.cluster)] * len(each.fields)

    def __iter__(self) -> Iterator[SharedBuffer]:
        for buffers in (*self.per_warp.values(), *self.per_block.values()):
            yield from buffers


def last_block_tiling(nest: LoopNest, tiling: Tiling) -> Tiling:
    """The tiling in which the last block combines partial results: as few rows to a thread as will cover its tile."""
    if tiling.row_vector.width == 1 or tiling.warps_per_row == 1:
        return tiling
    across = min(tiling.threads, tiling.rows_per_block)
    vector = Vector(nest, nest.outer, tiling.rows_per_block // across)
    return replace(tiling, threads_across_rows=across, threads_per_row=tiling.threads // across, row_vector=vector)


@dataclass(frozen=True)
class Partials:
    """Global scratch memory in which each of `count` blocks leaves its partial results, `pitch` elements apart."""

    pointers: dict[Reducer, Sequence[Name]]
    """One for each field."""
    count: Size
    pitch: Operand


def allocate_partials(b: KernelBuilder, reducers: Sequence[Reducer], count: Size, pitch: Size, width: int) -> Partials:
    pointers: dict[Reducer, Sequence[Name]] = {
        each: [b.scratch("partials", each.dtype, count * pitch, width) for _ in each.fields] for each in reducers
    }
    return Partials(pointers, count, b.size(pitch, "pitch"))


class RowThreads:
    """A thread's place in a `Tiling`, and the statements by which the threads of a row combine their results."""

    def __init__(self, renderer: Renderer, buffers: ExchangeBuffers, thread: Expr) -> None:
        self.renderer, self.b, self.thread = renderer, renderer.b, thread
        self.buffers, self.tiling = buffers, buffers.tiling
        self.row: Operand = 0
        self.block_tile: Operand = 0
        self.split: Operand = 0
        """Which of the blocks that share its rows this one is."""
        self.row_in_block: Operand = 0
        self.thread_in_row = thread
        self.takes_part: Expr | None = None
        """A mask for the threads of the tiling, if the block has more. The others only pass its barriers."""
        tiling = self.tiling
        if tiling.threads_across_rows > 1:
            if tiling.rows_are_adjacent:
                across, along = thread % tiling.threads_across_rows, thread // tiling.threads_across_rows
            else:
                across, along = thread // tiling.threads_per_row, thread % tiling.threads_per_row
            across = thread if tiling.threads_per_row == 1 else across
            self.row_in_block = self.b.let("row_in_block", across * tiling.row_vector.width)
            self.thread_in_row = self.b.assign("thread_in_row", along)

    def take_block(self, block: Operand) -> None:
        """Finds the block's tile of rows and its split of the columns. Neighbouring blocks read adjacent memory."""
        b, tiling = self.b, self.tiling
        if tiling.splits == 1:
            self.block_tile = block
        elif tiling.block_tiles == 1:
            self.split = block
        elif tiling.rows_are_adjacent:
            tiles = b.size(tiling.block_tiles, "tiles")
            self.block_tile, self.split = b.assign("block_tile", block % tiles), b.assign("split", block // tiles)
        else:
            splits = b.size(tiling.splits, "splits")
            self.block_tile, self.split = b.assign("block_tile", block // splits), b.assign("split", block % splits)
        self.take_rows(self.block_tile)

    def take_rows(self, block_tile: Operand) -> None:
        """Binds the nest's row variable to this thread's rows of a block tile."""
        b, tiling = self.b, self.tiling
        if tiling.rows != 1:
            first = block_tile * tiling.rows_per_block + self.row_in_block
            self.row = b.assign("row", first if isinstance(first, Expr) else cast(b.index_dtype, first))
        is_padded = quotient(tiling.rows, tiling.rows_per_block) is None
        self.renderer.bindings[tiling.row_vector.variable] = Binding(self.row, is_padded)

    def leader(self) -> Expr | None:
        """A mask for the one thread of each row that stores its results, or None if a row has only one."""
        is_first_thread = self.thread_in_row.eq(0) if self.tiling.threads_per_row > 1 else None
        is_first_block = as_expr(self.split).eq(0) if self.tiling.cluster > 1 else None
        is_leader = all_of([is_first_thread, is_first_block])
        return None if is_leader is None else self.renderer.named("leader", is_leader)

    @property
    def warp_in_row(self) -> Expr:
        return self.thread_in_row // self.tiling.threads_in_warp

    def accumulators(self, reducer: Reducer, is_count_per_row: bool = False) -> list[Accumulator]:
        """Defines an accumulator for each field of `reducer`, with one element for each of the thread's rows."""
        width, found = self.tiling.row_vector.width, []
        for field, value in zip(reducer.fields, reducer.initial(), strict=True):
            is_per_row = width > 1 and (field.name != "count" or is_count_per_row)
            found.append(
                self.b.accumulator(f"partial_{field.name}", prim.spread(value, 1, width) if is_per_row else value)
            )
        return found

    def update(self, accumulators: Sequence[Accumulator], state: State) -> None:
        for accumulator, value in zip(accumulators, state, strict=True):
            self.b.update(accumulator, value)

    def named(self, prefix: str, reducer: Reducer, state: State) -> State:
        """`state`, with each field in a variable."""
        pairs = zip(reducer.fields, state, strict=True)
        return [as_expr(self.b.let(f"{prefix}_{field.name}", value)) for field, value in pairs]

    def _merged(self, prefix: str, reducer: Reducer, state: State, reduce: Reduce) -> State:
        state = self.named("own", reducer, state) if len(state) > 1 else state
        return self.named(prefix, reducer, reducer.merge(self.b, None, state, reduce))

    def combine_in_warps(self, states: States) -> States:
        """Merges the states of those of a row's threads that share a warp."""
        tiling = self.tiling
        prefix = "warp" if tiling.warps_per_row > 1 else "row"
        if tiling.threads_in_warp == 1:
            return {each: self.named(prefix, each, state) for each, state in states.items()}
        reduce = across_warp(tiling.threads_in_warp, tiling.threads_across_rows if tiling.rows_are_adjacent else 1)
        return {each: self._merged(prefix, each, state, reduce) for each, state in states.items()}

    def combine(self, states: States) -> None:
        """Merges the states of all a row's threads, in its block or cluster, and makes the results known to each."""
        states = self.combine_in_warps(states)
        if states and self.tiling.warps_per_row > 1:
            states = self._combine_across_warps(states, self)
        if states and self.tiling.cluster > 1:
            states = self._combine_across_cluster(states)
        for each, state in states.items():
            for reduction, result in zip(each.reductions, each.results(state), strict=True):
                self.renderer.known[reduction] = self.renderer.named(f"row_{reduction.kind}", result)

    def store_per_warp(self, buffer: SharedBuffer, value: Expr) -> Name:
        """Allocates a `per_warp_buffer`, and stores each warp's `value` in it."""
        tiling, pointer = self.tiling, self.b.shared(buffer)
        is_first = (self.thread_in_row % tiling.threads_in_warp).eq(0) if tiling.threads_in_warp > 1 else None
        index = self.warp_in_row * tiling.rows_per_block + self.row_in_block
        self.b.store(pointer, index, value, tiling.row_vector.width, all_of([is_first, self.takes_part]))
        return pointer

    def index_of_each_warp(self, row_in_block: Operand) -> Operand:
        """Where a `per_warp_buffer` holds the values of all the warps of one row."""
        return self.b.unroll(self.tiling.warps_per_row) * self.tiling.rows_per_block + row_in_block

    def _combine_across_warps(self, states: States, reader: "RowThreads") -> States:
        """Merges through shared memory. Each thread gets the results of the rows that it has in `reader`."""
        tiling, warps, merged = self.tiling, self.tiling.warps_per_row, {}
        pointers = {
            each: list(map(self.store_per_warp, self.buffers.per_warp[each], state)) for each, state in states.items()
        }
        self.b.barrier()
        for each, fields in pointers.items():
            index = self.index_of_each_warp(reader.row_in_block)
            reduce: Reduce = prim.reduce_unrolled
            if len(fields) > 1 and not tiling.rows_are_adjacent and WARP % warps == 0:
                # Each thread then rescales one warp's state, and not all of them.
                index = self.thread_in_row % warps * tiling.rows_per_block + self.row_in_block
                reduce = across_warp(warps)
            loaded = [load(pointer, index, reader.tiling.row_vector.width, self.takes_part) for pointer in fields]
            merged[each] = self._merged("block" if tiling.splits != 1 else "row", each, loaded, reduce)
        return merged

    def _combine_across_cluster(self, states: States) -> States:
        """Each block sends its state to the shared memory of all, and merges what it receives."""
        b, blocks, received = self.b, self.tiling.cluster, {}
        is_sender = self.renderer.named("sender", self.thread < blocks)
        for each, state in states.items():
            pointers = [b.shared(buffer) for buffer in self.buffers.per_block[each]]
            for pointer, value in zip(pointers, state, strict=True):
                b.do(prim.send(pointer, b.as_u32(self.thread), self.split, value, is_sender))
            received[each] = [load(pointer, self.thread % blocks) for pointer in pointers]
        b.barrier(Scope.CLUSTER)
        return {each: self._merged("row", each, state, across_warp(blocks)) for each, state in received.items()}

    @contextlib.contextmanager
    def in_last_block(self, nest: LoopNest, states: States, buffers: ExchangeBuffers) -> Iterator["RowThreads"]:
        """Opens a branch for the last of a row's blocks to finish, which has combined the partial results of all.

        `states` are those of each warp, and `buffers` those of the `last_block_tiling`.
        """
        b, tiling, last = self.b, self.tiling, self
        if buffers.tiling is not tiling:
            last = RowThreads(Renderer(b, nest, buffers.tiling.row_vector), buffers, self.thread)
            last.take_rows(self.block_tile)
        if tiling.warps_per_row > 1:
            states = self._combine_across_warps(states, last)
        width, pitch = last.tiling.row_vector.width, tiling.block_tiles * tiling.rows_per_block
        partials = allocate_partials(b, list(states), tiling.splits, pitch, width)
        tickets = b.scratch("tickets", DType.u32, tiling.block_tiles, is_tickets=True)
        for each, state in states.items():
            for pointer, value in zip(partials.pointers[each], state, strict=True):
                b.store(pointer, self.split * partials.pitch + last.row, value, width, last.leader())
        with b.if_(is_last_block(b, self.thread, tickets, self.block_tile, tiling.splits)), last.renderer.scope():
            last.buffers = buffers  # Even with the same tiling, its first buffers are already in use.
            last.combine_partials(partials)
            yield last

    def combine_partials(self, partials: Partials) -> None:
        """Combines all blocks' partial results for this block's rows, always in the same order."""
        b, threads, width = self.b, self.tiling.threads_per_row, self.tiling.row_vector.width
        states = {each: self.accumulators(each, is_count_per_row=True) for each in partials.pointers}
        most = max(1, _MOST_PARTIALS_AT_ONCE // (width * max(map(len, states.values()))))
        unroll, count = min(most, divided_up(typical(partials.count), threads)), b.size(partials.count, "splits")
        with b.loop("start", 0, count, threads * unroll) as start, self.renderer.scope():
            split = b.assign("split", start + b.unroll(unroll) * threads + self.thread_in_row)
            live = b.assign("split_live", split < count)
            index = b.assign("partial_index", split * partials.pitch + self.row)
            loaded = {each: self._load_partial(each, partials, index, live) for each in states}
            reduce = prim.reduce_unrolled if unroll > 1 else reduce_nothing
            for each, state in states.items():
                self.update(state, each.merge(b, state, loaded[each], reduce))
        self.combine(dict(states))

    def _load_partial(self, reducer: Reducer, partials: Partials, index: Expr, live: Expr) -> State:
        state = []
        for field, pointer, neutral in zip(reducer.fields, partials.pointers[reducer], reducer.initial(), strict=True):
            value = load(pointer, index, self.tiling.row_vector.width, live)
            # A masked-off load gives zero, which only a sum can take as it is.
            value = value if field.kind == "sum" else prim.where(live, value, neutral)
            state.append(self.b.assign(f"split_{field.name}", value))
        return state
