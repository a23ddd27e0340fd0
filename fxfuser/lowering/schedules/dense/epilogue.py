"""Reads the ops that follow a dense matmul as work on each element `(m, n)` of its result.

They are lowered as if the result were in memory. Each load of it must then stay within the few columns that a warp
holds, and becomes a read of shared memory.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fxfuser.core.layout import Layout
from fxfuser.core.sizes import quotient, static
from fxfuser.language.hopper import SLAB
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Store, Unsupported, Value
from fxfuser.lowering.ir.index import Index, Lookup, Var
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.loops.nests import LoopNest, build_nests, check_updates, matching_position
from fxfuser.lowering.loops.reindex import Reindexer
from fxfuser.lowering.loops.traffic import evaluate
from fxfuser.lowering.schedules.dense.problem import ALIGNMENT, Problem, columns_of, read_problem
from fxfuser.lowering.schedules.limits import check_arguments
from fxfuser.lowering.schedules.matmul.problem import PLAIN_VALUES
from fxfuser.lowering.schedules.passes import row_stores
from fxfuser.lowering.schedules.reducers import Reducer, depths, reducers_of
from fxfuser.partition.graph import Group, Node

# How many neighbouring columns a warp can hold at a time. A rotary embedding needs those of a whole head.
_SPANS = (SLAB, 2 * SLAB)
_MOST_SECTIONS = 3
_MOST_PIECES = 4
_MOST_REDUCERS = 3
# The check of an index from data calls a function, and `ptxas` would serialise `wgmma` for that.
_ELEMENTWISE = (*PLAIN_VALUES, ir.RandomBits)
_NOT_ELEMENTWISE = "an epilogue takes only ops that follow the matmul's result element by element, and reductions"


class Read(NamedTuple):
    """Where a load finds its element of the product: in the same row, at `column` of a panel."""

    panel: int
    column: Index
    span: int
    """The element and its reader lie in the same run of this many columns."""


@dataclass(frozen=True)
class Section:
    """The work on the columns from `start` on, as many as `nest.outer` has. Most epilogues have one for them all."""

    start: int
    nest: LoopNest
    reads: Mapping[ir.Load, Read]


@dataclass(frozen=True)
class Totals:
    """Reductions along every row of the result, or down every column. Each block tile adds partial results."""

    runs_down: bool
    nest: LoopNest
    """The stores of what comes from the finished reductions, over one variable."""
    bodies: Mapping[Reducer, Value]
    """The term of each, as a function of `m` and `n`."""


@dataclass(frozen=True)
class Epilogue:
    """All that a group does with the products of `problem`."""

    problem: Problem
    sections: tuple[Section, ...]
    totals: Totals | None
    stored: tuple[int, ...]
    """The panels that are themselves stored."""
    sizes: SizeClass

    @property
    def span(self) -> int:
        return max((read.span for section in self.sections for read in section.reads.values()), default=SLAB)

    def is_read_where_stored(self, buffer: Node, op: Node) -> bool:
        """Whether each element of `buffer` is loaded only by the thread that then stores the same element of `op`."""
        stores = [(s, store.index) for s in self.sections for store in s.nest.stores if store.op is op]
        loads = [(s, load.index) for s in self.sections for load in s.nest.loads if load.buffer is buffer]
        return len(stores) == 1 and all(s is stores[0][0] and index == stores[0][1] for s, index in loads)


@functools.lru_cache(maxsize=64)
def read_epilogue(group: Group, sizes: SizeClass) -> Epilogue:
    """The epilogue of a group that holds dense matmuls. Raises `Unsupported` with the reason if it makes none."""
    matmuls = group.dense_matmuls
    problem = read_problem(matmuls)
    nests = build_nests(_in_pieces(group.epilogue, problem), sizes)
    check_updates(nests)
    check_arguments(nests, 0)
    operands = {tensor.storage for matmul in matmuls for tensor in matmul.inputs}
    if any(op.tensor.batch or (op.updates_in_place and op.storage in operands) for op in group.epilogue.ops):
        raise Unsupported("an epilogue can neither update its matmul's operands, nor work on a list of tensors")
    try:
        return _Reader(problem, group, sizes).read(nests)
    except Unsupported:
        if len(matmuls) == 1:
            with contextlib.suppress(Unsupported):  # The two halves of one result may meet.
                return _Reader(read_problem(matmuls, parts=2), group, sizes).read(nests)
        raise


def _in_pieces(group: Group, problem: Problem) -> Group:
    """`group`, with a region for each piece of a store that joins several results of the matmul's shape."""
    rows, columns, stores = problem.rows, static(problem.n.extent), []
    for op, regions in group.stores:
        count = quotient(op.layout.numel, rows * columns)
        is_whole = regions == (Layout((op.layout.numel,), (1,)),) and not op.updates_in_place
        if is_whole and isinstance(count, int) and 1 < count <= _MOST_PIECES:
            regions = tuple(Layout((rows, columns), (count * columns, 1), k * columns) for k in range(count))
        stores.append((op, regions))
    return replace(group, stores=tuple(stores))


class _Reader:
    """Moves a group's loop nests onto the loops of `problem`."""

    def __init__(self, problem: Problem, group: Group, sizes: SizeClass) -> None:
        self.problem, self.group, self.sizes = problem, group, sizes
        self.pitch, self.width = columns_of(problem.panels[0].matmul), static(problem.n.extent)
        self.stores: dict[tuple[int, Var], list[Store]] = defaultdict(list)
        self.evaluated: dict[tuple[Node, Index, object], Value] = {}
        self.totals: Totals | None = None

    def read(self, nests: Sequence[LoopNest]) -> Epilogue:
        for nest in nests:
            if nest.columns:
                self._add_reductions(nest)
            else:
                self._add_stores(nest)
        if len(self.stores) > _MOST_SECTIONS:
            raise Unsupported(f"an epilogue works on at most {_MOST_SECTIONS} ranges of columns")
        sections, bodies = [], tuple(self.totals.bodies.values()) if self.totals else ()
        for (start, n), stores in self.stores.items():
            nest = LoopNest(n, tuple(stores), self.evaluated, {}, self.sizes, bodies if n == self.problem.n else ())
            if not all(isinstance(value, _ELEMENTWISE) for value in nest.values):
                raise Unsupported(_NOT_ELEMENTWISE)
            reads = {load: self._read_of(load, start, n) for load in self._products(nest.roots)}
            sections.append(Section(start, nest, reads))
        # Stores that shared a loop may now be at different elements of the result, and so in different threads.
        check_updates([section.nest for section in sections])
        stored = (k for k, panel in enumerate(self.problem.panels) if panel.matmul in dict(self.group.stores))
        return Epilogue(self.problem, tuple(sections), self.totals, tuple(stored), self.sizes)

    def _products(self, roots: Iterable[Value]) -> list[ir.Load]:
        """The loads of the matmuls' results that `roots` need."""
        matmuls = self.group.dense_matmuls
        return [value for value in ir.postorder(roots) if isinstance(value, ir.Load) and value.buffer in matmuls]

    def _add_stores(self, nest: LoopNest) -> None:
        """Adds each store of a flat loop to the section of the columns that it reads, or else that another reads."""
        width = quotient(nest.outer.extent, self.problem.rows)
        loads = [self._products([store.value]) for store in nest.stores]
        if not isinstance(width, int) or width % ALIGNMENT or not any(loads):
            raise Unsupported(_NOT_ELEMENTWISE)
        n = Var("n", width)
        for store, own in zip(nest.stores, loads, strict=True):
            start, position = next(self._positions(own or next(filter(None, loads)), nest.outer, n))
            if start % ALIGNMENT or start + width > self.width:
                raise Unsupported(_NOT_ELEMENTWISE)
            self._move([store], nest, Reindexer({nest.outer: position}), start, n)

    def _positions(self, loads: Sequence[ir.Load], i: Var, n: Var) -> Iterator[tuple[int, Index]]:
        """A store's first column, and its `i` at each element: as a load of the result has them, or else in order."""
        row = self.problem.row
        for load in (load for load in loads if not load.guard and isinstance(load.index.low, int)):
            place = row * self.pitch + Index.of(n) + load.index.low
            if position := matching_position(load.index, place, i, n):
                yield static(load.index.low) % self.width, position
        lows = [load.index.low for load in loads if isinstance(load.index.low, int) and load.index.low >= 0]
        yield min(lows, default=0) % self.width * (n != self.problem.n), row * n.extent + Index.of(n)

    def _move(self, stores: Sequence[Store], nest: LoopNest, loops: Reindexer, start: int, n: Var) -> None:
        everywhere = frozenset([self.problem.m, n])
        self.stores[start, n] += (replace(store, variables=everywhere) for store in loops.stores(stores))
        self.evaluated |= loops.evaluations(nest)

    def _add_reductions(self, nest: LoopNest) -> None:
        """Adds a nest whose rows are those of the result, or its columns."""
        problem, reducers = self.problem, reducers_of(nest.reductions, lambda _: True)
        depth, finished = depths(nest.values, reducers), row_stores(nest)
        full_size = [store for store in nest.stores if store not in finished]
        roots = [*(each.body for each in reducers), *(store.value for store in full_size)]
        if any(depth[root] for root in roots):
            raise Unsupported("an epilogue cannot read a reduction back, since a block has only a part of each row")
        after = ir.postorder((store.value for store in finished), set(nest.reductions))
        is_plain = all(isinstance(v, PLAIN_VALUES) and getattr(v, "buffer", None) not in self.group.ops for v in after)
        is_plain &= not any(store.op.updates_in_place for store in nest.stores)
        if not is_plain or len(nest.columns) > 1 or not all(isinstance(v, ir.Reduce) for v in nest.reductions):
            raise Unsupported(_NOT_ELEMENTWISE)
        runs_down, loops = self._orientation(nest, roots)
        bodies = {each: loops.value(each.body) for each in reducers}
        self._move(full_size, nest, loops, 0, problem.n)
        totals = Totals(runs_down, replace(nest, stores=tuple(finished)), bodies)
        if earlier := self.totals:
            if earlier.runs_down != runs_down:
                raise Unsupported("an epilogue reduces its rows or its columns, and not both")
            joined = replace(totals.nest, stores=earlier.nest.stores + totals.nest.stores)
            totals = Totals(runs_down, joined, {**earlier.bodies, **bodies})
        if len(totals.bodies) > _MOST_REDUCERS or any(each.dtype.itemsize != 4 for each in reducers):
            raise Unsupported(f"an epilogue takes at most {_MOST_REDUCERS} reductions, of 32 bits each")
        self.totals = totals

    def _orientation(self, nest: LoopNest, roots: Sequence[Value]) -> tuple[bool, Reindexer]:
        """Whether the reductions of `nest` run down the result's columns, and how its loops become `m` and `n`."""
        m, n, loads = self.problem.m, self.problem.n, self._products(roots)
        for runs_down, (outer, inner) in ((False, (m, n)), (True, (n, m))):
            if loads and (outer.extent, inner.extent) == (nest.outer.extent, nest.columns[0].extent):
                loops = Reindexer({nest.outer: Index.of(outer), nest.columns[0]: Index.of(inner)})
                with contextlib.suppress(Unsupported):
                    for load in loads:
                        self._read_of(loops.value(load), 0, n)
                    return runs_down, loops
        raise Unsupported("an epilogue reduces only whole rows or whole columns of one matrix")

    def _read_of(self, load: ir.Load, start: int, n: Var) -> Read:
        """Finds the element that `load` reads, by trying every column of its section."""
        column, own = load.index - self.problem.row * self.pitch, np.arange(static(n.extent))
        if _is_of_columns(column, n):
            live = np.ones(len(own), np.bool_)
            for test in (test for test in load.guard if isinstance(test, ir.InRange) and _is_of_columns(test.index, n)):
                at, (low, high) = evaluate(test.index, {n: own}), (test.start or 0, test.stop or np.inf)
                live &= (at >= low) & (at < high) if isinstance(low, int) and isinstance(high, (int, float)) else True
            read, readers = np.broadcast_to(evaluate(column, {n: own}), own.shape)[live], own[live] + start
            for (k, panel), span in ((panel, span) for span in _SPANS for panel in enumerate(self.problem.panels)):
                within = read - panel.start
                is_near = (within // span == readers // span) & (within < self.width)
                if panel.matmul is load.buffer and is_near.all():
                    return Read(k, column - panel.start, span)
        raise Unsupported(f"an epilogue reads only its own row of the result, within runs of {_SPANS[-1]} columns")


def _is_of_columns(index: Index, n: Var) -> bool:
    """Whether `index` is a known function of `n` alone."""
    if index.variables - {n} or any(isinstance(atom, Lookup) for atom in index.atoms()):
        return False
    sizes: list[object] = []
    index.resized(lambda size: sizes.append(size) or size)  # type: ignore[func-returns-value]
    return all(isinstance(size, int) for size in sizes)
