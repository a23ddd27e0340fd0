"""The transposed-rows schedule: reductions along rows, where some loads or stores lie across them.

A block takes enough whole rows that their transposed elements fill a sector or more. It stages those accesses in
shared memory, and works through the rows a few at a time, each in registers.
"""

import functools
from dataclasses import dataclass, replace

from fxfuser.core.sizes import Size, ceil_div, common_factor, derived, quotient, typical
from fxfuser.language.kernel import REGISTERS_OF_A_MULTIPROCESSOR
from fxfuser.language.primitives import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP
from fxfuser.language.target import Target
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand
from fxfuser.lowering.codegen.render import Binding, Renderer
from fxfuser.lowering.codegen.statements import SharedBuffer, dynamic_bytes
from fxfuser.lowering.ir.index import Index, Var, axes
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.reindex import reindexed
from fxfuser.lowering.loops.vectors import Vector, accesses, choose_vector, contiguous_traffic, crossing_axis
from fxfuser.lowering.schedules.base import DEFAULT_THREADS, SMALL_WORK, Choices, counted, divided_up, next_power_of_two
from fxfuser.lowering.schedules.passes import PassBuilder, PassPlan, registers_of_passes
from fxfuser.lowering.schedules.reduction import has_scan
from fxfuser.lowering.schedules.row_threads import RowThreads
from fxfuser.lowering.schedules.staging import (
    BlockTile,
    Place,
    Staging,
    direct_accesses,
    dtype_at,
    lies_across,
    staged_itemsize,
)
from fxfuser.lowering.schedules.tiling import Fragment, Tiling

_RESIDENT_ELEMENTS = 32
_MOST_UNROLL = 8
_MOST_THREADS = 512
_REGISTER_LIMITS = (40, 48, 64, 80, 128)
# A tile should leave room for this many threads on its multiprocessor, and must leave room for a second tile.
_RESIDENT_THREADS = 768
_MOST_FRACTION = 0.45
_MOST_RUNS = 8
_SHORT_ELEMENTS = 32


@dataclass(frozen=True)
class TransposedRows:
    """Computes `nest` in block tiles of whole rows, of which `tiling` takes a few at a time."""

    nest: LoopNest
    staging: Staging
    tiling: Tiling
    register_limits: tuple[int, ...]
    runs: int = 1
    """A tile of short rows has this many runs of adjacent rows, and neighbouring threads take one row from each."""
    name = "transpose_row"
    cluster = 1

    @property
    def nests(self) -> tuple[LoopNest, ...]:
        return (self.nest,)

    @property
    def threads(self) -> int:
        return self.staging.threads

    @property
    def blocks(self) -> Size:
        return ceil_div(self.tiling.rows, self.staging.height)

    @functools.cached_property
    def _plan(self) -> PassPlan:
        return PassPlan(self.staging.nest, self.tiling)

    @property
    def shared_buffers(self) -> list[SharedBuffer]:
        return [*self.staging.buffers, *self._plan.shared_buffers]

    @property
    def registers(self) -> int:
        return registers_of_passes(self.staging.nest, self.tiling)

    def describe(self) -> str:
        shape = f"{counted(self.tiling.rows, 'row')} of {self.staging.vector.variable.extent}"
        threads = counted(self.tiling.threads_per_row, "thread")
        return f"{shape}, in block tiles of {self.staging.height} rows, {threads} per row"

    def build(self, b: KernelBuilder, block: Operand, thread: Expr) -> None:
        staging, tiling, nest, column = self.staging, self.tiling, self._plan.nest, self.staging.vector.variable
        renderer = Renderer(b, nest, staging.vector)
        threads = RowThreads(renderer, self._plan.exchange, thread)
        passes = PassBuilder(self._plan, threads)
        first_row = b.let("first_row", block * staging.height)
        renderer.bindings[column] = columns = passes.columns(column)
        tile = BlockTile(b, staging, thread, first_row)
        tile.fill()
        if staging.loads:
            b.barrier()
        with b.loop("start", 0, staging.height, tiling.rows_per_block) as start, renderer.scope():
            tile_row = b.assign("tile_row" if self.runs == 1 else "nth", start + threads.row_in_block)
            if self.runs > 1:
                run_length = staging.height // self.runs
                tile_row = b.assign("tile_row", tile_row % self.runs * run_length + tile_row // self.runs)
            threads.row = b.let("row", first_row + tile_row)
            renderer.bindings[nest.outer] = Binding(threads.row, quotient(tiling.rows, staging.height) is None)
            renderer.issue_loads(value for value in nest.streams if value not in staging.loads and not value.operands)
            tile.serve(renderer, tile_row, columns.position)
            passes.build()
            if tiling.warps_per_row > 1:
                b.barrier(comment="The next iteration overwrites the shared buffers.")
        tile.drain()


def _staged_places(nest: LoopNest) -> list[Place]:
    """The loads and stores that lie across the rows, but for a load that needs a reduction's result."""
    loads = (load for load in nest.loads if set(ir.postorder(load.operands)).isdisjoint(nest.reductions))
    places: list[Place] = [*loads, *nest.stores]
    return [place for place in places if lies_across(place.index, nest.outer, nest.columns[0])]


def _with_adjacent_rows(nest: LoopNest) -> LoopNest | None:
    """`nest`, with its rows in the order of the accesses that lie across them. None unless it has both kinds."""
    (column,), row = nest.columns, nest.outer
    moving = [access for access in accesses(nest, column) if row in access.index.variables]
    crossing = [(access, axis) for access in moving if (axis := crossing_axis(access.index, column))]
    crossing = [(access, axis) for access, axis in crossing if axis.variable == row]
    across, along = sum(access.traffic for access, _ in crossing), contiguous_traffic(moving, column)
    if 8 * min(across, along) <= across + along:
        return None
    _, unit, extent, _ = max(crossing, key=lambda pair: pair[0].traffic)[1]
    return _renumbered(nest, unit, extent, 1)


def _renumbered(nest: LoopNest, unit: Size, extent: Size, new_unit: int) -> LoopNest:
    """`nest`, with the digit `row // unit % extent` of its rows' numbers moved down to `new_unit`."""
    if unit == new_unit:
        return nest
    row, span = Index.of(nest.outer), unit * extent
    passed = row // (new_unit * extent) % derived("//", unit, new_unit)
    old = row // span * span + row // new_unit % extent * unit + passed * new_unit + row % new_unit
    return reindexed(nest, {nest.outer: old}, nest.outer)


def _with_runs(nest: LoopNest, run_length: int, most: int) -> tuple[LoopNest, int]:
    """Puts behind each run of adjacent rows those that continue them in memory, as a matrix's blocks of 32 do.

    Gives the nest, and how many runs now belong together.
    """
    (column,) = nest.columns
    for access in sorted(accesses(nest, column), key=lambda access: -access.need_of_vectors):
        for variable, unit, extent, stride in axes(access.index) or ():
            if (variable, stride) == (nest.outer, column.extent) and quotient(unit, run_length) is not None:
                runs = typical(common_factor(extent, most))
                renumbered = _renumbered(nest, unit, runs, run_length)
                if len(_staged_places(renumbered)) == len(_staged_places(nest)):
                    return renumbered, runs
    return nest, 1


def _row_tiling(nest: LoopNest, vector: Vector, length: int, choices: Choices) -> Tiling | None:
    """A tiling that holds each row in registers, or None if the rows are too long."""
    vectors = divided_up(length, vector.width)
    most = choices.unroll or min(_MOST_UNROLL, _RESIDENT_ELEMENTS // vector.width)
    per_row = next_power_of_two(max(divided_up(vectors, most), min(vectors, LINE_BYTES // VECTOR_BYTES)))
    # A division keeps dividends and quotients alive together, and two large blocks lack the registers for that.
    divides = any(ir.is_call(value, "truediv") and vector.variable in value.variables for value in nest.values)
    threads = choices.threads or (_MOST_THREADS if per_row >= WARP and not divides else DEFAULT_THREADS)
    if per_row > threads:
        return None
    fragments = {vector.variable: Fragment(vector, divided_up(vectors, per_row))}
    one_row = Vector(nest, nest.outer, 1)
    return Tiling(nest.outer.extent, threads // per_row, per_row, one_row, fragments, rows_are_adjacent=False)


def _height(tiling: Tiling, places: list[Place], column: Var, rows: int, target: Target) -> int:
    """How many rows a block takes: a cache line of each column, or less so that more blocks fit or have work."""
    narrowest, step = min(dtype_at(place).itemsize for place in places), tiling.step(column)
    height = next_power_of_two(
        max(LINE_BYTES // narrowest, min(tiling.threads, tiling.threads * _SHORT_ELEMENTS // step))
    )
    least = max(SECTOR_BYTES // narrowest, tiling.rows_per_block)
    room = min(_MOST_FRACTION, tiling.threads / _RESIDENT_THREADS) * target.shared_bytes
    most = min(room // (step * staged_itemsize(places)), rows // target.multiprocessors)
    while height > max(least, most):
        height //= 2
    return max(height, least)


def schedule_transposed_rows(nest: LoopNest, target: Target, choices: Choices) -> TransposedRows | None:
    """The schedule for `nest`, or None if its accesses agree, or too few of its rows fit in shared memory."""
    if len(nest.columns) != 1 or typical(nest.elements) < SMALL_WORK or has_scan(nest) or nest.scatters:
        return None
    (column,) = nest.columns
    if (length := nest.sizes.highest(column.extent)) is None or (tiled := _with_adjacent_rows(nest)) is None:
        return None
    places = _staged_places(tiled)
    vector = choose_vector(tiled, column, choices.width or VECTOR_BYTES, direct_accesses(tiled, column, places))
    if not places or (tiling := _row_tiling(tiled, vector, length, choices)) is None:
        return None
    height = _height(tiling, places, column, nest.sizes.estimate(tiling.rows), target)
    runs, run_length = 1, LINE_BYTES // min(dtype_at(place).itemsize for place in places)
    if height > run_length:
        tiled, runs = _with_runs(tiled, run_length, min(_MOST_RUNS, height // run_length))
        places, vector = _staged_places(tiled), Vector(tiled, column, vector.width)
        tiling = replace(tiling, fragments={column: tiling.fragments[column]._replace(vector=vector)})
    staging = Staging(
        tiled, vector, tuple(places), height, tiling.step(column), tiling.threads, _RESIDENT_ELEMENTS, is_dynamic=True
    )
    needed = dynamic_bytes(staging.buffers)
    if needed > min(_MOST_FRACTION * target.shared_bytes, target.dynamic_shared_bytes):
        return None
    # Fewer registers gain nothing once shared memory decides how many blocks fit.
    enough = REGISTERS_OF_A_MULTIPROCESSOR // (target.block_shared_bytes // needed + 1) // tiling.threads
    return TransposedRows(nest, staging, tiling, tuple(limit for limit in _REGISTER_LIMITS if limit > enough), runs)
