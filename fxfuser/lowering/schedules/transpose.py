"""The transpose schedule: pointwise work whose loads and stores disagree on the inner axis.

A block takes a tile of the two axes, and works along the one in which most of the bytes are adjacent. The other loads
and stores pass through shared memory. Reductions to one value, such as the `amax` beside a cast, go along.
"""

import functools
from collections import defaultdict
from dataclasses import dataclass, replace

from fxfuser.core.sizes import Size, ceil_div, quotient, typical
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, masked, prim
from fxfuser.lowering.codegen.render import Binding, Renderer
from fxfuser.lowering.codegen.statements import SharedBuffer
from fxfuser.lowering.ir.index import Index, Var
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.reindex import reindexed
from fxfuser.lowering.loops.vectors import (
    SHORTEST_AXIS,
    Vector,
    accesses,
    choose_vector,
    contiguous_traffic,
    crossing_axis,
)
from fxfuser.lowering.ops.element import column
from fxfuser.lowering.schedules.base import DEFAULT_THREADS, SMALL_WORK, Choices, counted, next_power_of_two
from fxfuser.lowering.schedules.passes import build_row_stores, row_stores
from fxfuser.lowering.schedules.reducers import Reducer
from fxfuser.lowering.schedules.registers import live_registers
from fxfuser.lowering.schedules.row_threads import ExchangeBuffers, RowThreads, States
from fxfuser.lowering.schedules.staging import (
    BlockTile,
    Place,
    Staging,
    direct_accesses,
    dtype_at,
    lies_across,
    staged_itemsize,
)
from fxfuser.lowering.schedules.tiling import Tiling

# What a thread takes: this many elements, or this many bytes if that is more.
_ELEMENTS = 16
_BYTES = 32
_LIMITS = (40, 64)
# The cache serves a smaller plane as well as shared memory would.
_SMALLEST_PLANE = 2048
_MOST_STAGED_BYTES = 32 << 10


@dataclass(frozen=True)
class Transpose:
    """Computes `nest`, which `staging` has rewritten as planes of rows and columns."""

    nest: LoopNest
    plane: Var
    staging: Staging
    name = "transpose"
    cluster = 1

    @property
    def register_limits(self) -> tuple[int, ...]:
        return _LIMITS

    @property
    def nests(self) -> tuple[LoopNest, ...]:
        return (self.nest,)

    @property
    def threads(self) -> int:
        return self.staging.threads

    @property
    def _sides(self) -> dict[Var, int]:
        """The block tile's extent along the columns and along the rows."""
        return {self.staging.vector.variable: self.staging.length, self.staging.nest.outer: self.staging.height}

    @property
    def blocks(self) -> Size:
        across, down = (ceil_div(variable.extent, side) for variable, side in self._sides.items())
        return self.plane.extent * down * across

    @functools.cached_property
    def _reducers(self) -> list[Reducer]:
        return [Reducer(reduction) for reduction in self.nest.reductions if isinstance(reduction, ir.Reduce)]

    @functools.cached_property
    def _exchange(self) -> ExchangeBuffers:
        """For the reductions, whose one row is split over all blocks."""
        one_row = Vector(self.nest, self.nest.outer, 1)
        tiling = Tiling(1, 1, self.threads, one_row, {}, rows_are_adjacent=False, splits=self.blocks)
        return ExchangeBuffers(tiling, self._reducers)

    @property
    def shared_buffers(self) -> list[SharedBuffer]:
        # The last block exchanges a second time.
        return [*self.staging.buffers, *self._exchange, *self._exchange]

    @property
    def _unroll(self) -> int:
        return self.staging.elements // self.staging.vector.width

    @property
    def registers(self) -> int:
        return live_registers(self.staging.nest, self.staging.nest.roots, self.staging.vector, self._unroll)

    def describe(self) -> str:
        col, row = self._sides
        shape = f"{counted(self.plane.extent, 'plane')} of {row.extent} x {col.extent}"
        return f"{shape}, in block tiles of {self.staging.height} x {self.staging.length}"

    def build(self, b: KernelBuilder, block: Operand, thread: Expr) -> None:
        staging, (col, row), tiled = self.staging, self._sides, self.staging.nest
        corner: dict[Var, Operand] = {col: 0, row: 0}
        rest = block
        for variable, side in self._sides.items():
            if (count := ceil_div(variable.extent, side)) != 1:
                tiles = b.size(count, "tiles")
                corner[variable] = b.assign(f"first_{variable.name}", rest % tiles * side)
                rest //= tiles
        plane = {self.plane: Binding(b.assign("plane", rest) if self.plane.extent != 1 else 0, is_padded=False)}
        tile = BlockTile(b, staging, thread, corner[row], corner[col], plane)
        tile.fill()

        renderer, side_by_side = Renderer(b, tiled, staging.vector), staging.length // staging.vector.width
        tile_col = b.assign("tile_col", thread % side_by_side * staging.vector.width)
        lines = self.threads // side_by_side
        tile_row = b.assign("tile_row", b.unroll(self._unroll) * lines + thread // side_by_side)
        renderer.bindings |= plane
        for variable, offset in ((col, tile_col), (row, tile_row)):
            is_padded = quotient(variable.extent, self._sides[variable]) is None
            renderer.bindings[variable] = Binding(b.let(variable.name, corner[variable] + offset), is_padded)
        renderer.issue_loads(value for value in tiled.loads if set(ir.postorder([value])).isdisjoint(staging.loads))
        if staging.loads:
            b.barrier()
        tile.serve(renderer, tile_row, tile_col)
        states = self._reduce_own_elements(renderer)
        renderer.stores(tiled.stores)
        tile.drain()
        if states:
            threads = RowThreads(Renderer(b, self.nest), self._exchange, thread)
            threads.take_block(block)
            with threads.in_last_block(self.nest, threads.combine_in_warps(states), self._exchange) as last:
                build_row_stores(self.nest, last)

    def _reduce_own_elements(self, renderer: Renderer) -> States:
        states: States = {}
        for each, body in zip(self._reducers, self.staging.nest.extra, strict=True):
            each_element = prim.spread(renderer.variable(body), self._unroll, self.staging.vector.width)
            terms = masked(renderer.mask(self._sides, per_element=True), each_element, each.initial()[0])
            kind = each.fields[0].kind
            states[each] = [renderer.b.assign(kind, prim.reduce_unrolled(kind, prim.reduce_vector(kind, terms)))]
        return states


def _as_flat(nest: LoopNest) -> LoopNest | None:
    """The pointwise part of `nest`, with each reduction's term in `extra`. None unless all those give one value."""
    if not nest.columns:
        return nest
    bodies = tuple(value.body for value in nest.reductions if isinstance(value, ir.Reduce))
    stores = tuple(store for store in nest.stores if store not in row_stores(nest))
    flat = replace(nest, outer=nest.columns[0], stores=stores, extra=bodies)
    return flat if nest.outer.extent == 1 and len(nest.columns) == 1 and not flat.reductions else None


def _in_planes(flat: LoopNest) -> tuple[Var, LoopNest, Var] | None:
    """Rewrites `flat` over a plane, a row and a column, if some of its accesses lie across the others."""
    moving, crossing = accesses(flat, flat.outer), defaultdict[tuple[Size, Size], int](int)
    for access in moving:
        axis = crossing_axis(access.index, flat.outer)
        if axis and typical(axis.unit) >= SHORTEST_AXIS and typical(axis.unit * axis.extent) >= _SMALLEST_PLANE:
            crossing[axis.unit, axis.extent] += access.traffic
    if not crossing:
        return None
    unit, extent = max(crossing, key=crossing.__getitem__)
    plane = Var("plane", quotient(flat.outer.extent, unit * extent) or 1)
    if crossing[unit, extent] > contiguous_traffic(moving, flat.outer):
        fast = row = Var("row", unit)
        slow = col = column(extent)
    else:
        slow = row = Var("row", extent)
        fast = col = column(unit)
    position = (Index.of(plane) * extent + Index.of(slow)) * unit + Index.of(fast)
    return plane, reindexed(flat, {flat.outer: position}, row), col


def schedule_transpose(nest: LoopNest, choices: Choices) -> Transpose | None:
    """The schedule for `nest`, or None if it is small or all its accesses agree."""
    flat = _as_flat(nest) if not nest.scatters and typical(nest.elements) >= SMALL_WORK else None
    if flat is None or (planes := _in_planes(flat)) is None:
        return None
    (plane, tiled, col), threads = planes, choices.threads or DEFAULT_THREADS
    row = tiled.outer
    places: list[Place] = [*tiled.loads, *tiled.stores]
    if not (places := [place for place in places if lies_across(place.index, row, col)]):
        return None
    narrowest = min(dtype_at(place).itemsize for place in places)
    area = threads * (choices.unroll * 8 if choices.unroll else max(_ELEMENTS, _BYTES // narrowest))
    while area * staged_itemsize(places) > _MOST_STAGED_BYTES:
        area, places = (area // 2, places) if area > 8 * threads else (area, places[:-1])
    limits = [min(threads, next_power_of_two(nest.sizes.estimate(variable.extent))) for variable in (row, col)]
    height = min(limits[0], max(1 << (area.bit_length() - (narrowest > 1)) // 2, area // limits[1]))
    length = min(limits[1], area // height)
    if not places or height * length < 4 * threads:
        return None
    elements = height * length // threads
    vector = choose_vector(tiled, col, min(elements, length), direct_accesses(tiled, col, places))
    return Transpose(nest, plane, Staging(tiled, vector, tuple(places), height, length, threads, elements))
