"""Gives the column schedule to pointwise work that would load the same few values for every vector.

A channels-last group norm has a mean and a deviation for each sample and channel. In a flat loop those take more loads
than the tensor itself. A thread that walks down its channels loads them once.
"""

from dataclasses import replace

from fxfuser.core.sizes import Size, ceil_div, quotient, typical
from fxfuser.language.primitives import VECTOR_BYTES
from fxfuser.language.target import Target
from fxfuser.lowering.ir.index import Index, Var, axes
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.reindex import reindexed
from fxfuser.lowering.loops.vectors import SHORTEST_AXIS, Access, Vector, accesses, choose_vector
from fxfuser.lowering.ops.element import column
from fxfuser.lowering.schedules.base import SMALL_WORK, Choices, divided_up
from fxfuser.lowering.schedules.reduction import Reduction, column_tiling

_FEWEST_REPEATS = 32
_MOST_ITERATIONS = 4
_TILE = 256
_LOADS_TO_A_STREAM = 2


def _instructions(vector: Vector, access: Access) -> int:
    """How many instructions an access takes for one vector."""
    if vector.is_vector_access(access.index, access.itemsize):
        return divided_up(vector.width * access.itemsize, VECTOR_BYTES)
    return 1 if vector.stride(access.index) == 0 else vector.width


def _widest_gap(repeated: list[Access], count: Size) -> tuple[Size, Size] | None:
    """The unit and extent of the longest digit of the loop that none of `repeated` has, but for the lowest."""
    spans = [(a.unit, a.unit * a.extent) for access in repeated for a in axes(access.index) or ()]
    gaps: list[tuple[Size, Size]] = []
    reach: Size = 1
    for low, high in [*sorted(spans, key=lambda span: typical(span[0])), (count, count)]:
        if typical(reach) >= SHORTEST_AXIS and (extent := quotient(low, reach)) is not None:
            gaps.append((reach, extent))
        reach = max(reach, high, key=typical)
    return max(gaps, key=lambda gap: typical(gap[1]), default=None)


def schedule_broadcasts(nest: LoopNest, target: Target, choices: Choices) -> Reduction | None:
    """The column schedule for the flat `nest`, or None if a flat loop serves as well."""
    count = nest.sizes.estimate(nest.elements)
    if typical(nest.elements) < SMALL_WORK or nest.scatters:
        return None
    moving = accesses(nest, nest.outer)
    repeated = [a for a in moving if a.traffic * _FEWEST_REPEATS <= count * a.itemsize and axes(a.index)]
    if not (gap := _widest_gap(repeated, nest.elements)):
        return None
    unit, extent = gap
    if typical(extent) < _FEWEST_REPEATS or (rows := quotient(nest.elements, extent)) is None:
        return None
    vector = choose_vector(nest, nest.outer)
    loads = sum(_instructions(vector, access) for access in repeated)
    streams = sum(_instructions(vector, access) for access in moving) - loads
    # With one period all through the loop, the pointwise schedule loads them once for two vectors.
    if loads <= _LOADS_TO_A_STREAM * streams * (2 if rows == unit else 1):
        return None
    row, col = Var("row", rows), column(extent)
    position = (Index.of(row) // unit * extent + Index.of(col)) * unit + Index.of(row) % unit
    columns = reindexed(nest, {nest.outer: position}, row)
    tiling = column_tiling(columns, choices, _TILE)
    each = tiling.fragments[col].unroll * tiling.row_vector.width
    iterations = max(1, min(_MOST_ITERATIONS, count // (each * target.resident_threads)))
    return Reduction(columns, "column", replace(tiling, splits=ceil_div(extent, tiling.step(col) * iterations)))
