"""Describes what each schedule does to a loop nest's elements, in the terms that the estimate needs."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from fxfuser.core.sizes import Size
from fxfuser.language.primitives import WARP
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.render import repeats_after
from fxfuser.lowering.ir.index import ZERO, Digit, Var
from fxfuser.lowering.ir.segments import SegmentReduce
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.schedules.base import Schedule, divided_up
from fxfuser.lowering.schedules.foreach import Foreach
from fxfuser.lowering.schedules.matmul.schedule import Matmul
from fxfuser.lowering.schedules.passes import passes_of, row_stores
from fxfuser.lowering.schedules.pointwise import Pointwise
from fxfuser.lowering.schedules.reduction import Reduction
from fxfuser.lowering.schedules.row_and_column import RowAndColumn
from fxfuser.lowering.schedules.scan import Scans
from fxfuser.lowering.schedules.scatter import Scatter
from fxfuser.lowering.schedules.segments import Segments
from fxfuser.lowering.schedules.tiling import Tiling
from fxfuser.lowering.schedules.window import Window

Known = Callable[[Size], int]
"""Gives the value of a size."""

# In instructions: one step of a reduction across threads, and one element's way through shared memory.
_SHUFFLE = 6
_STAGING = 5
# What a tensor core multiplies and adds in the time of one instruction for one thread.
_MULTIPLIES = 10
# The trips to memory that the last block of a split row waits for: its ticket, and then the partial results.
_LAST_BLOCK_TRIPS = 4


class Visit(NamedTuple):
    """One visit of a schedule's threads to `elements` elements, for each of which they compute `values`."""

    nest: LoopNest
    values: Collection[ir.Value]
    stores: Sequence[ir.Store]
    elements: int
    """With those past the end of a row or a tile, which are masked."""
    vector: Vector | None = None
    """What one thread takes. With None, the schedule is trusted to move all its tensors in whole lines."""
    unroll: int = 1
    """How many vectors it takes at a time."""
    threads: int = WARP
    """How many of a warp's threads take neighbouring vectors. The others are further along `across`."""
    across: Var | None = None
    on_chip: Collection[ir.Value] = ()
    """The values that an earlier visit has left in shared memory."""
    overhead: float = 0
    """The schedule's own instructions for each element."""
    trips: float = 1
    """How many times in turn a block waits for memory."""
    repeated: frozenset[object] = frozenset()
    """The values and digits that are the same for each of a thread's vectors, and so are computed once."""


@functools.singledispatch
def visits_of(schedule: Schedule, known: Known) -> list[Visit]:
    """Lists a schedule's visits. One with no entry below counts as one coalesced visit, and so is not refused."""
    return [Visit(n, n.values, n.stores, known(n.elements), overhead=_STAGING) for n in schedule.nests]


@visits_of.register
def _(schedule: Pointwise, known: Known) -> list[Visit]:
    nest, repeated = schedule.nest, set[object]()
    for value in nest.values if schedule.period else ():
        index = value.index if isinstance(value, ir.Indexed) else ZERO
        for digit in (atom for atom in index.atoms() if isinstance(atom, Digit)):
            if repeats_after(schedule.period, digit) or repeated.issuperset(atom for atom, _ in digit.of.terms):
                repeated.add(digit)
        if repeated.issuperset((*value.operands, *(atom for atom, _ in index.terms))):
            repeated.add(value)
    visit = Visit(nest, nest.values, nest.stores, known(nest.elements), schedule.vector, schedule.unroll)
    return [visit._replace(repeated=frozenset(repeated))]


@visits_of.register
def _(schedule: Scatter, known: Known) -> list[Visit]:
    nest, trips = schedule.nest, known(schedule.iterations)
    return [
        Visit(nest, nest.values, nest.stores, known(nest.elements), schedule.vector, overhead=_STAGING, trips=trips)
    ]


@visits_of.register
def _(schedule: Segments, known: Known) -> list[Visit]:
    """The segments' lengths come from data, but together they visit each member about once."""
    nest = schedule.nest
    segments = [value for value in nest.values if isinstance(value, SegmentReduce)]
    members = max(known(segment.member.extent) for segment in segments)
    starts = (value for value in ir.postorder(s.start for s in segments) if isinstance(value, ir.Load))
    each = divided_up(members, max((known(load.buffer.layout.numel) for load in starts), default=members))
    once, bodies = ir.postorder(nest.roots, set(segments)), ir.postorder(segment.body for segment in segments)
    return [
        Visit(nest, bodies, (), known(nest.elements) * each, schedule.vector, trips=2 * each / schedule.members),
        Visit(nest, once, nest.stores, known(nest.elements), schedule.vector),
    ]


@visits_of.register
def _(schedule: Scans, known: Known) -> list[Visit]:
    nest, tiling, column = schedule.nest, schedule.tiling, schedule.column
    visit = _along(nest, tiling, column, nest.values, nest.stores, known)
    steps = 2 + _SHUFFLE * math.log2(tiling.threads_per_row) * tiling.threads_per_row / tiling.step(column)
    return [visit._replace(overhead=steps * len(schedule.scans), trips=visit.trips + 2 * schedule.is_split)]


@visits_of.register
def _(schedule: Foreach, known: Known) -> list[Visit]:
    return visits_of(schedule.body, known)


@visits_of.register
def _(schedule: Reduction, known: Known) -> list[Visit]:
    return _row_visits(schedule.nest, schedule.tiling, known)


@visits_of.register
def _(schedule: RowAndColumn, known: Known) -> list[Visit]:
    along, tiling = schedule.pairing.along, schedule.tiling
    rounds = divided_up(known(tiling.block_tiles), schedule.blocks)
    *_, rows = visits = _row_visits(along, tiling, known)
    # Later rows are prefetched, so a block waits only for the L2 cache.
    return [*(visit._replace(trips=rounds / 2) for visit in visits[:-1]), rows._replace(trips=2 * _LAST_BLOCK_TRIPS)]


@visits_of.register
def _(schedule: Window, known: Known) -> list[Visit]:
    nest, blocks, threads = schedule.flat, known(schedule.blocks), schedule.threads
    steps = [divided_up(stage.items, threads) * threads * stage.reads * blocks for stage in schedule.stages]
    terms = ir.postorder(each.body for each in nest.windows)
    overhead = 3 * _STAGING * len(nest.windows)
    return [
        Visit(nest, terms, (), steps[0], overhead=overhead * sum(steps[:-1]) / steps[0], trips=len(steps)),
        Visit(nest, ir.postorder(nest.roots, set(nest.windows)), nest.stores, steps[-1], overhead=overhead, trips=0),
    ]


@visits_of.register
def _(schedule: Matmul, known: Known) -> list[Visit]:
    (epilogue, operands, *prologue), shape, k = schedule.nests, schedule.shape, known(schedule.problem.k.extent)
    tiles, iterations = known(schedule.block_tiles), divided_up(k, shape.tile_k * shape.splits)
    # Each block expands its tile of the weight, and multiplies it by its rows of the other operand.
    work = (shape.tile_m / _MULTIPLIES + 2) * len(schedule.section.problems)
    return [
        Visit(operands, operands.loads, (), tiles * shape.tile_n * k, overhead=work, trips=iterations / shape.stages),
        Visit(epilogue, epilogue.values, epilogue.stores, tiles * shape.tile_m * shape.tile_n),
        *(Visit(nest, nest.values, (), tiles * shape.tile_m * k, trips=0) for nest in prologue),
    ]


def _row_visits(nest: LoopNest, tiling: Tiling, known: Known) -> list[Visit]:
    """A visit for each pass along the rows, and a last one for what is done once for each row."""
    in_registers = [column for column in nest.columns if tiling.is_in_registers(column, nest.sizes)]
    passes, visits = passes_of(nest, in_registers), []
    rows, splits = known(tiling.block_tiles) * tiling.rows_per_block, known(tiling.splits)
    seen: set[ir.Value] = set()
    for each in passes:
        values = [value for value in each.values if each.column not in in_registers or value not in seen]
        on_chip = seen.intersection(tiling.held)
        visit = _along(nest, tiling, each.column, values, each.stores, known)
        is_loading = any(isinstance(value, ir.Load) and value not in on_chip for value in values)
        trips = visit.trips * is_loading + (tiling.cluster > 1) + (tiling.warps_per_row > 1) / 4
        overhead = sum(len(reducer.fields) ** 1.5 for reducer in each.reducers)
        visits.append(visit._replace(on_chip=on_chip, overhead=overhead, trips=trips))
        seen.update(values)
    threads = tiling.threads_per_row
    combining = _SHUFFLE * math.log2(threads) * sum(len(r.fields) for each in passes for r in each.reducers)
    once = [value for value in nest.values if value not in seen]
    trips = _LAST_BLOCK_TRIPS * (splits != tiling.cluster and bool(nest.reductions))
    last = Visit(nest, once, row_stores(nest), rows * threads * splits, overhead=combining, trips=trips)
    return [*visits, last]


def _along(
    nest: LoopNest, tiling: Tiling, column: Var, values: Collection[ir.Value], stores: Sequence[ir.Store], known: Known
) -> Visit:
    """A visit to every column of every row under `tiling`."""
    step, (vector, unroll) = tiling.step(column) * known(tiling.splits), tiling.fragments[column]
    iterations = divided_up(known(column.extent), step)
    elements = known(tiling.block_tiles) * tiling.rows_per_block * iterations * step
    threads, across = (
        (tiling.threads_across_rows, column) if tiling.rows_are_adjacent else (tiling.threads_per_row, nest.outer)
    )
    return Visit(nest, values, stores, elements, vector, unroll, min(WARP, threads), across, trips=iterations)
