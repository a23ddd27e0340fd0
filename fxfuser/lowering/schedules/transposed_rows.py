"""The transposed-rows schedule: reductions along rows, where some loads or stores lie across them.

A block takes enough whole rows that their transposed elements fill a sector or more. It stages those accesses in
shared memory, and works through the rows a few at a time, each in registers.
"""

import functools
from dataclasses import dataclass, replace

from fxfuser.core.sizes import Size, ceil_div, quotient, typical
from fxfuser.language.primitives import LINE_BYTES, VECTOR_BYTES
from fxfuser.language.target import Target
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand
from fxfuser.lowering.codegen.render import Binding, Renderer
from fxfuser.lowering.codegen.statements import SharedBuffer, dynamic_bytes
from fxfuser.lowering.ir.index import Index, Var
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

_SECTOR_BYTES = 32
_RESIDENT_ELEMENTS = 32
_MOST_UNROLL = 8
_MOST_THREADS = 512
# Of a multiprocessor's shared memory: what a tile should take at most, and what it may.
_USUAL_FRACTION, _MOST_FRACTION = 0.3, 0.6
_PREFETCHES = True


@dataclass(frozen=True)
class TransposedRows:
    """Computes `nest` in block tiles of whole rows, of which `tiling` takes a few at a time."""

    nest: LoopNest
    staging: Staging
    tiling: Tiling
    register_limits: tuple[int, ...] = (40, 64)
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
        """The passes, which leave the values of the staged stores to `build`."""
        nest, staged = self.staging.nest, self.staging.stores
        direct = tuple(store for store in nest.stores if store not in staged)
        return PassPlan(replace(nest, stores=direct, extra=tuple(store.value for store in staged)), self.tiling)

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
        direct = [value for value in nest.streams if value not in staging.loads and not value.operands]

        def take_rows(start: Expr) -> Expr:
            tile_row = b.assign("tile_row", start + threads.row_in_block)
            threads.row = b.let("row", first_row + tile_row)
            renderer.bindings[nest.outer] = Binding(threads.row, quotient(tiling.rows, staging.height) is None)
            return tile_row

        # An iteration waits for its loads, so they are all asked for at the start.
        first = 0 if staging.loads else tiling.rows_per_block
        if _PREFETCHES and first < staging.height and (prefetched := list(filter(renderer.is_plain_vector, direct))):
            with b.loop("ahead", first, staging.height, tiling.rows_per_block) as ahead, renderer.scope():
                take_rows(ahead)
                for value in prefetched:
                    renderer.prefetch(value)
        tile = BlockTile(b, staging, thread, first_row)
        tile.fill()
        if staging.loads:
            b.barrier()
        with b.loop("start", 0, staging.height, tiling.rows_per_block) as start, renderer.scope():
            tile_row = take_rows(start)
            renderer.issue_loads(direct)
            tile.read(renderer, tile_row, columns.position)
            renderer.issue_loads(value for value in nest.loads if _is_known_at_once(value) and value in nest.streams)
            passes.build()
            renderer.vector = staging.vector
            tile.write(renderer, tile_row, columns.position)
            if tiling.warps_per_row > 1:
                b.barrier(comment="The next iteration overwrites the shared buffers.")
        tile.drain()


def _is_known_at_once(value: ir.Load) -> bool:
    """Whether a load needs no reduction's result."""
    return not any(isinstance(operand, ir.Reduce) for operand in ir.postorder(value.operands))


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
    at = Index.of(row)
    renumbered = at // (unit * extent) * (unit * extent) + at % extent * unit + at // extent % unit
    return nest if unit == 1 else reindexed(nest, {row: renumbered}, row)


def _row_tiling(nest: LoopNest, vector: Vector, length: int, choices: Choices) -> Tiling | None:
    """A tiling that holds each row in registers, or None if the rows are too long."""
    vectors = divided_up(length, vector.width)
    most = choices.unroll or min(_MOST_UNROLL, _RESIDENT_ELEMENTS // vector.width)
    per_row = next_power_of_two(max(divided_up(vectors, most), min(vectors, LINE_BYTES // VECTOR_BYTES)))
    threads = choices.threads or (_MOST_THREADS if length > _MOST_THREADS else DEFAULT_THREADS)
    if per_row > threads:
        return None
    fragments = {vector.variable: Fragment(vector, divided_up(vectors, per_row))}
    one_row = Vector(nest, nest.outer, 1)
    return Tiling(nest.outer.extent, threads // per_row, per_row, one_row, fragments, rows_are_adjacent=False)


def _height(tiling: Tiling, places: list[Place], column: Var, rows: int, target: Target) -> int:
    """How many rows a block takes: a cache line of each column, or less so that more blocks fit or have work."""
    narrowest, step = min(dtype_at(place).itemsize for place in places), tiling.step(column)
    height = max(LINE_BYTES // narrowest, min(tiling.threads, tiling.threads * _RESIDENT_ELEMENTS // step))
    height, least = next_power_of_two(height), max(_SECTOR_BYTES // narrowest, tiling.rows_per_block)
    room = _USUAL_FRACTION * target.shared_bytes // (step * staged_itemsize(places))
    while height > least and height > min(room, rows // target.multiprocessors):
        height //= 2
    return max(height, least)


def schedule_transposed_rows(nest: LoopNest, target: Target, choices: Choices) -> TransposedRows | None:
    """The schedule for `nest`, or None if its accesses agree, or too few of its rows fit in shared memory."""
    if len(nest.columns) != 1 or typical(nest.elements) < SMALL_WORK or has_scan(nest) or nest.scatters:
        return None
    (column,) = nest.columns
    if (length := nest.sizes.highest(column.extent)) is None or (tiled := _with_adjacent_rows(nest)) is None:
        return None
    places: list[Place] = [*filter(_is_known_at_once, tiled.loads), *tiled.stores]
    places = [place for place in places if lies_across(place.index, tiled.outer, column)]
    vector = choose_vector(tiled, column, choices.width or VECTOR_BYTES, direct_accesses(tiled, column, places))
    if not places or (tiling := _row_tiling(tiled, vector, length, choices)) is None:
        return None
    height = _height(tiling, places, column, nest.sizes.estimate(tiling.rows), target)
    staging = Staging(
        tiled, vector, tuple(places), height, tiling.step(column), tiling.threads, _RESIDENT_ELEMENTS, is_dynamic=True
    )
    room = min(_MOST_FRACTION * target.shared_bytes, target.dynamic_shared_bytes)
    return TransposedRows(nest, staging, tiling) if dynamic_bytes(staging.buffers) <= room else None
