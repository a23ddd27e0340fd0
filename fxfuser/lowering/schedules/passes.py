"""Computes a loop nest that has rows as reduction passes along them.

A pass visits each column once. It accumulates every reduction whose inputs are known, and makes every store whose
value is. A row that fits in registers needs no loop, and is loaded only once.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fxfuser.core.sizes import at_most, derived, quotient
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.expressions import Accumulator, Expr, Name, Operand, cast, load, masked, prim
from fxfuser.lowering.codegen.render import Binding, Renderer, typed_literal
from fxfuser.lowering.codegen.statements import Scope, SharedBuffer, in_dynamic_memory
from fxfuser.lowering.ir import Store, Value
from fxfuser.lowering.ir.index import Var
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.pieces import pieces_of_row
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.ops.element import identity, is_column
from fxfuser.lowering.schedules.base import divided_up
from fxfuser.lowering.schedules.block_scan import BlockScan, neutral
from fxfuser.lowering.schedules.reducers import Reducer, State, depths, may_be_paired, reducers_of
from fxfuser.lowering.schedules.registers import REGISTER_BYTES, live_registers
from fxfuser.lowering.schedules.row_threads import (
    ExchangeBuffers,
    RowThreads,
    States,
    last_block_tiling,
    per_warp_buffer,
)
from fxfuser.lowering.schedules.tiling import Tiling
from fxfuser.partition.graph import Node

_VECTORS_IN_A_LINE = 8
# A pass with more aliased loads has enough of them in flight, and no registers to spare.
_MOST_LOADED_EARLY = 2
_BACKWARDS = True


class Pass(NamedTuple):
    """One visit to every column of a row. `depth` passes must have ended before it starts."""

    depth: int
    column: Var
    reducers: Sequence[Reducer]
    stores: Sequence[Store]

    @property
    def roots(self) -> list[Value]:
        return [*(each.body for each in self.reducers), *(store.value for store in self.stores)]

    @property
    def values(self) -> list[Value]:
        """The values that it computes for each column."""
        return ir.postorder(self.roots, {v for v in ir.postorder(self.roots) if self.column not in v.variables})

    @property
    def loads(self) -> list[ir.Load]:
        return [value for value in self.values if isinstance(value, ir.Load)]


def row_stores(nest: LoopNest) -> list[Store]:
    """The stores that have one element for each row."""
    return [store for store in nest.stores if store.variables <= {nest.outer}]


def passes_of(nest: LoopNest, in_registers: Sequence[Var] = ()) -> list[Pass]:
    """The passes that `nest` takes, if the rows along the columns `in_registers` stay in registers."""
    reducers = reducers_of(nest.reductions, lambda reduction: reduction.column not in in_registers)
    depth, of_rows = depths(nest.values, reducers), row_stores(nest)
    ready = {store: depth[store.value] for store in nest.stores if store not in of_rows}
    last = max([*ready.values(), *(depth[each.body] for each in reducers)])
    ready = {store: last if store.op.updates_in_place else number for store, number in ready.items()}
    possible = (
        Pass(
            number,
            column,
            [each for each in reducers if depth[each.body] == number and each.column == column],
            [store for store in ready if ready[store] == number and column in store.variables],
        )
        for number in range(last + 1)
        for column in nest.columns
    )
    return [each for each in possible if each.roots]


def reads_back(nest: LoopNest) -> bool:
    """Whether some pass needs the result of another, which blocks that finish at different times cannot give."""
    depth = depths(nest.values, reducers_of(nest.reductions, lambda reduction: True))
    return any(depth[root] for each in passes_of(nest) for root in each.roots)


def ops_that_read_back(nest: LoopNest) -> frozenset[Node]:
    """A chain of ops from a reduction to a reader along its row, with which any kernel `reads_back`. May be empty."""
    column, chains = nest.columns[0], dict[Node, frozenset[Node]]()
    for op, offset, value in nest.evaluations:
        chain = next((chains[need] for need in op.needs if need in chains), frozenset())
        if column not in offset.variables:
            is_whole_row = nest.row_lengths.get(op) == column.extent  # Another kernel's rows may repeat a shorter one.
            if is_whole_row or chain:
                chains[op] = frozenset([op]) if is_whole_row else chain | {op}
        elif chain and column in value.variables and not may_be_paired(value, column):
            return chain | {op}
    return frozenset()


def registers_of_passes(nest: LoopNest, tiling: Tiling) -> int:
    """Estimates a thread's registers. A row in registers stays from pass to pass; a loop keeps its accumulators."""
    longest = nest.columns[0]
    if tiling.is_in_registers(longest, nest.sizes) and not tiling.rows_are_adjacent:
        return live_registers(nest, nest.roots, *tiling.fragments[longest])

    def of_loop(loop: Pass) -> int:
        # Twice: beside each accumulator lies the iteration's own result, until the two are merged.
        running = 2 * sum(len(each.fields) * each.dtype.itemsize for each in loop.reducers) * tiling.row_vector.width
        return running // REGISTER_BYTES + live_registers(nest, loop.roots, *tiling.fragments[loop.column], loop.column)

    return max(map(of_loop, passes_of(nest)))


def held_buffers(values: Iterable[Value], tiling: Tiling, column: Var, sizes: SizeClass) -> list[SharedBuffer]:
    """The dynamic shared buffers that hold a block's part of a row, one for each of `values`."""
    count = tiling.step(column) * (tiling.most_iterations(column, sizes) or 0)
    return in_dynamic_memory(SharedBuffer("held", each.dtype, count) for each in values)


class PassPlan:
    """The passes of a nest under a tiling, and the shared buffers that they use."""

    def __init__(self, nest: LoopNest, tiling: Tiling) -> None:
        self.nest, self.tiling = nest, tiling
        self.passes = passes_of(nest, [c for c in nest.columns if tiling.is_in_registers(c, nest.sizes)])
        reducers = [reducer for each in self.passes for reducer in each.reducers]
        self.exchange = ExchangeBuffers(tiling, reducers)
        self.last_block: ExchangeBuffers | None = None
        """For rows that are split over blocks which form no cluster."""
        if reducers and tiling.splits != tiling.cluster:
            self.last_block = ExchangeBuffers(last_block_tiling(nest, tiling), reducers)

    def is_looped(self, column: Var) -> bool:
        return self.tiling.most_iterations(column, self.nest.sizes) != 1

    @functools.cached_property
    def held(self) -> dict[Value, SharedBuffer]:
        if not self.tiling.held:
            return {}
        held = dict.fromkeys(value for each in self.passes for value in each.values if value in self.tiling.held)
        return dict(zip(held, held_buffers(held, self.tiling, self.nest.columns[0], self.nest.sizes), strict=True))

    @functools.cached_property
    def scans(self) -> dict[tuple[ir.Scan, int], SharedBuffer]:
        """A buffer for each scan that spans warps, by the depth of the pass. Each loop computes its scans afresh."""
        found: dict[tuple[ir.Scan, int], SharedBuffer] = {}
        if self.tiling.warps_per_row > 1 and any(isinstance(value, ir.Scan) for value in self.nest.reductions):
            for each in self.passes:
                for scan in (value for value in each.values if isinstance(value, ir.Scan)):
                    if self.is_looped(each.column) or all(scan is not earlier for earlier, _ in found):
                        found[scan, each.depth] = per_warp_buffer(self.tiling, scan.dtype)
        return found

    @property
    def shared_buffers(self) -> list[SharedBuffer]:
        return [*self.exchange, *(self.last_block or ()), *self.held.values(), *self.scans.values()]


class RowPart(NamedTuple):
    """The columns that one renderer covers: all of them, or a row's whole vectors, or the edges that those leave."""

    renderer: Renderer
    column: Var
    vector: Vector
    unroll: int

    def reduce(self, kind: str, terms: Expr, neutral: Expr) -> Expr:
        """Reduces a thread's fragment along the columns, without those past the row's end."""
        mask = self.renderer.mask([self.column], per_element=True)
        if mask is not None and mask != self.renderer.mask([self.column], per_element=False):
            terms, mask = prim.where(mask, terms, neutral), None
        if self.vector.width > 1 and self.vector.variable == self.column:
            terms = prim.reduce_vector(kind, terms)
        terms = masked(mask, terms, neutral)
        return prim.reduce_unrolled(kind, terms) if self.unroll > 1 else terms

    def terms(self, body: Value) -> Expr:
        """`body` at every element of a thread's fragment."""
        terms = self.renderer.variable(body)
        if self.column not in body.variables or (self.vector.width > 1 and body not in self.vector.varying):
            return prim.spread(terms, self.unroll, self.vector.width)
        return terms

    def accumulate(self, reducer: Reducer, earlier: State | None, body: Value | None = None) -> State:
        """Takes this fragment into `earlier`. `body` is the reducer's term, if that has been moved to other loops."""

        def reduce(kind: str, terms: Expr) -> Expr:
            return self.reduce(kind, terms, typed_literal(identity(kind, reducer.dtype)))

        def count() -> Expr:
            width = self.vector.width if self.vector.variable == self.column else 1
            if self.renderer.mask([self.column], per_element=True) is not None:
                return reduce("sum", prim.spread(cast(reducer.dtype, 1.0), self.unroll, width))
            return cast(reducer.dtype, float(self.unroll * width))

        return reducer.add(self.renderer.b, earlier, self.terms(body or reducer.body), reduce, count)


class PassBuilder:
    """Builds the statements of a `PassPlan`, for the rows that `threads` have taken."""

    def __init__(self, plan: PassPlan, threads: RowThreads) -> None:
        self.plan, self.nest, self.tiling = plan, plan.nest, plan.tiling
        self.threads, self.b, self.renderer = threads, threads.b, threads.renderer
        # A peeled row has whole vectors from `_head` to `_tail`, and `_edges` on either side.
        self._edges: RowPart | None = None
        self._head: Operand = 0
        self._tail: Expr | None = None
        self._held: dict[Value, Name] = {}

    def build(self) -> None:
        plan, threads = self.plan, self.threads
        if self.tiling.cluster > 1:
            self.b.barrier(Scope.CLUSTER_START)
        unfinished: States = {}
        for each in plan.passes:
            if plan.last_block:
                unfinished |= threads.combine_in_warps(self._pass(each))
            else:
                threads.combine(self._pass(each))
        self.renderer.vector = self.tiling.row_vector
        if plan.last_block:
            with threads.in_last_block(self.nest, unfinished, plan.last_block) as last:
                build_row_stores(self.nest, last)
        else:
            build_row_stores(self.nest, threads)

    def columns(self, column: Var, start: Operand = 0) -> Binding:
        """This thread's columns, in the iteration that begins at `start`."""
        b, tiling, threads = self.b, self.tiling, self.threads
        unroll, width, step = tiling.fragments[column].unroll, tiling.column_width(column), tiling.step(column)
        first = self._head + start + threads.split * step
        col = b.assign(
            "col", first + b.unroll(unroll) * (tiling.threads_per_row * width) + threads.thread_in_row * width
        )
        if self._tail is not None:
            return Binding(col, is_padded=True, stop=self._tail, cuts_vectors=False, head=self._head)
        return Binding(col, is_padded=quotient(column.extent, step * tiling.splits) is None)

    def _pass(self, current: Pass) -> States:
        """Builds one pass, and gives each thread's states at its end."""
        renderer, column, roots = self.renderer, current.column, current.roots
        part = RowPart(renderer, column, *self.tiling.fragments[column])
        renderer.vector, is_looped = part.vector, self.plan.is_looped(column)
        if part.vector.anchor is not None and self._edges is None:
            self._peel(column)
        if not is_looped and column not in renderer.bindings:
            renderer.bindings[column] = self.columns(column)
            renderer.issue_loads(roots)
        # What is the same all along a row is computed once: outside the loop, and for the edges too.
        pending = ir.postorder(roots, renderer.known)
        operands = [operand for user in pending if column in user.variables for operand in user.operands]
        for value in (*roots, *operands):
            if column not in value.variables:
                renderer.variable(value)
        scans = [value for value in pending if isinstance(value, ir.Scan)]
        if self._edges:
            edges = self._edges.renderer
            edges.known.update(
                (k, v) for k, v in renderer.known.items() if not any(map(is_column, getattr(k, "variables", ())))
            )
            edges.issue_loads(roots)
        if is_looped:
            states = self._loop(current, part, scans)
        else:
            states = self._iteration(current, part, {}, dict.fromkeys(scans))
        if not self._edges:
            return states
        states = {each: self.threads.named("partial", each, state) for each, state in states.items()}
        return self._iteration(current, self._edges, states, {})

    def _peel(self, column: Var) -> None:
        """Finds where a row's aligned vectors start and end. The few elements on either side get a thread each."""
        b, tiling, vector = self.b, self.tiling, self.tiling.fragments[column].vector
        assert vector.anchor is not None
        width, extent = vector.width, b.size(column.extent, "columns")
        # A window reads into the vectors on either side, which must still be in the row.
        margin = width if vector.windowed else 0
        # Starting on a cache line saves the L2 cache a fifth of its requests, where threads are there to spare.
        has_spare = tiling.threads_per_row >= _VECTORS_IN_A_LINE * width + 3 * width
        line = width * (_VECTORS_IN_A_LINE if has_spare and not tiling.is_in_registers(column, self.nest.sizes) else 1)
        head = (0 - self.renderer.typed_index(vector.anchor + margin)) % line + margin
        is_ample = at_most(line + 2 * margin + width, column.extent)
        self._head = head = b.assign("head", head if is_ample else prim.minimum(head, extent))
        tail = extent - (extent - head) % width
        if margin and not is_ample:
            tail = prim.maximum(tail, head + margin)
        self._tail = b.assign("tail", tail - margin)
        self._edges = self._edge_part(column, head, self._tail, line + width - 2 + 2 * margin)

    def _edge_part(self, column: Var, head: Expr, tail: Expr, most_elements: int) -> RowPart:
        b, threads, count = self.b, self.threads, self.tiling.threads_per_row
        unroll = divided_up(most_elements, count)
        nth = self.renderer.named(
            "nth", threads.split * (count * unroll) + b.unroll(unroll) * count + threads.thread_in_row
        )
        edge = b.assign("edge", prim.where(nth < head, nth, nth - head + tail))
        renderer = Renderer(b, self.nest, Vector(self.nest, column, 1))
        renderer.bindings = {**self.renderer.bindings, column: Binding(edge, is_padded=True)}
        return RowPart(renderer, column, renderer.vector, unroll)

    def _loop(self, current: Pass, part: RowPart, scans: Sequence[ir.Scan]) -> States:
        b, renderer, tiling, column, width = self.b, self.renderer, self.tiling, current.column, part.vector.width
        states = {each: self.threads.accumulators(each) for each in current.reducers}
        carries = {scan: b.accumulator("carry", neutral(scan)) for scan in scans}
        held = [value for value in current.values if value in self.plan.held]
        first_read = [value for value in held if value not in self._held]
        self._held |= {value: b.shared(self.plan.held[value]) for value in first_read}
        first_read = [value for value in first_read if not self._hold_piece_by_piece(value, part)]
        # No whole vector starts among a peeled row's last few columns.
        stop = b.size(column.extent if self._tail is None else column.extent - (width - 1), "columns")
        step = b.size(tiling.step(column) * tiling.splits, "step")
        if prefetched := [v for v in first_read if isinstance(v, ir.Load) and renderer.is_plain_vector(v)]:
            with b.loop("ahead", step, stop, step) as ahead, renderer.scope():
                renderer.bindings[column] = self.columns(column, ahead)
                for stream in prefetched:
                    renderer.prefetch(stream)
        # The assembler moves other loads ahead of an earlier iteration's stores, but cannot know that these may move.
        aliased = [v for v in current.loads if b.is_aliased(v.buffer) and column in v.variables and not v.operands]
        early = [v for v in aliased if v not in held] if current.stores and len(aliased) <= _MOST_LOADED_EARLY else []
        carried = {v: b.accumulator(f"next_{renderer.hint(v)}", self._load_from(v, part, 0)) for v in early}
        with self._starts(current, stop, step) as start, renderer.scope():
            for stream, register in carried.items():
                renderer.known[stream] = b.assign(renderer.hint(stream), register)
                b.update(register, self._load_from(stream, part, start + step))
            renderer.bindings[column] = self.columns(column, start)
            index = self._held_index(part, start) if held else 0
            for value in held:
                if value not in first_read:
                    renderer.known[value] = renderer.named(renderer.hint(value), load(self._held[value], index, width))
            renderer.issue_loads(current.roots)
            for value in first_read:
                b.store(self._held[value], index, renderer.variable(value), width)
            for each, state in self._iteration(current, part, states, carries).items():
                self.threads.update(states[each], state)
        del renderer.bindings[column]
        return dict(states)

    @contextlib.contextmanager
    def _starts(self, current: Pass, stop: Operand, step: Operand) -> Iterator[Expr]:
        """Opens a pass's loop. A column reduction that only reads runs backwards.

        The L2 cache still has the end of what the kernel before it wrote, and keeps the start for the one after it.
        """
        b, tiling = self.b, self.tiling
        if not (_BACKWARDS and tiling.rows_are_adjacent and len(self.plan.passes) == 1 and not current.stores):
            with b.loop("start", 0, stop, step) as start:
                yield start
            return
        stride = tiling.step(current.column) * tiling.splits
        last = b.size(derived("//", current.column.extent - 1, stride) * stride, "last_start")
        with b.loop("done", 0, stop, step) as done:
            yield b.assign("start", cast(b.index_dtype, last) - done)

    def _hold_piece_by_piece(self, value: Value, part: RowPart) -> bool:
        """Brings a `cat` into its held buffer with a few statements for each piece, if its vectors are whole."""
        b, width, threads = self.b, part.vector.width, self.tiling.threads
        pieces, end = pieces_of_row(value, part.column), self.plan.held[value].count
        if len(pieces) < 2 or self.tiling.cluster > 1 or self._edges or any(piece.start % width for piece in pieces):
            return False
        for piece, stop in zip(pieces, [*(piece.start for piece in pieces[1:]), end], strict=True):
            unroll, renderer = divided_up(stop - piece.start, threads * width), Renderer(b, self.nest, part.vector)
            col = b.assign("col", piece.start + b.unroll(unroll) * (threads * width) + self.threads.thread * width)
            is_padded = not at_most(piece.start + unroll * threads * width, part.column.extent)
            renderer.bindings = {**self.renderer.bindings, part.column: Binding(col, is_padded)}
            b.store(self._held[value], col, renderer.value(piece.value), width, col < stop)
        b.barrier(comment="The passes divide the columns among the threads in another way.")
        return True

    def _load_from(self, value: ir.Load, part: RowPart, start: Operand) -> Expr:
        """Loads `value` for the iteration that begins at `start`, which may lie past the row's end."""
        renderer = Renderer(self.b, self.nest, part.vector)
        columns = replace(self.columns(part.column, start), is_padded=True)
        renderer.bindings = {**self.renderer.bindings, part.column: columns}
        return renderer.expression(value)

    def _held_index(self, part: RowPart, start: Expr) -> Expr:
        """Where a thread keeps its vectors in a held buffer. It reads back only its own, so it needs no barrier."""
        b, tiling, width = self.b, self.tiling, part.vector.width
        first = start // tiling.cluster + b.unroll(part.unroll) * (tiling.threads * width)
        return b.assign("held_index", first + self.threads.thread * width)

    def _iteration(
        self,
        current: Pass,
        part: RowPart,
        earlier: Mapping[Reducer, State],
        carries: Mapping[ir.Scan, Accumulator | None],
    ) -> States:
        part.renderer.issue_loads(current.roots)
        for scan, carry in carries.items():
            self._scan(current, scan, carry)
        states = {each: part.accumulate(each, earlier.get(each)) for each in current.reducers}
        part.renderer.stores(current.stores)
        return states

    def _scan(self, current: Pass, scan: ir.Scan, carry: Accumulator | None) -> None:
        builder = BlockScan(self.threads, scan, self.plan.scans.get((scan, current.depth)))
        if carry is None:
            builder.build()
        else:
            builder.build_in_loop(carry)


def build_row_stores(nest: LoopNest, threads: RowThreads) -> None:
    """Has each row's leader store the results that have one element for the row."""
    stores, renderer = row_stores(nest), threads.renderer
    if any(store.op.updates_in_place and not isinstance(store.value, ir.Scattered) for store in stores):
        for store in stores:
            renderer.variable(store.value)
        scope = Scope.of_cluster(threads.tiling.cluster)
        threads.b.barrier(scope, "All of a row's threads read what its leader now overwrites.")
    for store in stores:
        renderer.store(store, only=threads.leader())
