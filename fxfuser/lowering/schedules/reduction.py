"""The row, column and full schedules: how each tiles a section that has reductions.

| schedule | adjacent in memory | a block takes |
| --- | --- | --- |
| row | a row's elements | one row or several short ones, in registers if they fit |
| column | the rows | a tile of rows, each thread a vector of them |
| full | the one row | a share of it |

When blocks would be too few, each takes a share of the columns, and the last to finish combines.
"""

import functools
from dataclasses import dataclass, replace

from fxfuser.lowering import ir
from fxfuser.lowering.index import Var
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.schedules.base import (
    DEFAULT_THREADS,
    MULTIPROCESSORS,
    RESIDENT_THREADS,
    counted,
    divided_up,
    next_power_of_two,
)
from fxfuser.lowering.schedules.sweeps import Sweep, Tiling, depths, write_reductions
from fxfuser.lowering.sections import Section
from fxfuser.lowering.vectors import Lanes, accesses, choose_lanes, contiguous_traffic
from fxfuser.lowering.writer import Writer
from fxfuser.runtime.primitives import WARP
from fxfuser.sizes import Size, ceil_div, derived, greatest, least

_MOST_ROW_THREADS = 512
_SHORT_ROW_BLOCK = 128
_RESIDENT_ELEMENTS = 32
_LOOP_CHUNKS = 4
_COLUMN_TILE_THREADS = 16
# A block gets through this many elements in about the time of a launch.
_QUICK_BLOCK = 1 << 15


@dataclass(frozen=True)
class Reduction:
    section: Section
    name: str
    tiling: Tiling

    @property
    def threads(self) -> int:
        return self.tiling.row_threads * self.tiling.column_threads

    @property
    def blocks(self) -> Size:
        return self.tiling.tiles * self.tiling.splits

    @property
    def shared_bytes(self) -> int:
        tiling = self.tiling
        slots = tiling.groups * tiling.rows_per_block * (tiling.groups > 1) * (1 + (tiling.splits != 1))
        return sum(slots * reduction.dtype.itemsize + 16 for reduction in self.section.reductions)

    def describe(self) -> str:
        tiling, longest = self.tiling, self.section.columns[0]
        shape = (
            f"{counted(tiling.rows, 'row')} of {longest.extent}, {counted(tiling.column_threads, 'thread')} to a row"
        )
        if tiling.splits != 1:
            return f"{shape} in each of {tiling.splits if isinstance(tiling.splits, int) else 'several'} blocks"
        return shape + (", held in registers" if tiling.takes_one_trip(longest, self.section.sizes) else "")

    def write(self, writer: Writer, block: str, thread: str) -> None:
        write_reductions(writer, self.section, self.tiling, block, thread)


def schedule_reduction(section: Section, threads: int | None, must_accept: bool) -> Reduction:
    estimate, rows, longest = section.sizes.estimate, section.outer.extent, section.columns[0]
    has_scan = any(isinstance(value, ir.Scan) for value in section.reductions)
    full_size = accesses(section, longest)
    down_columns = not has_scan and contiguous_traffic(full_size, section.outer) > contiguous_traffic(
        full_size, longest
    )
    tiling = _column_tiling(section, threads) if down_columns else _row_tiling(section, threads, has_scan)
    work, tiles = (
        min(estimate(rows), tiling.rows_per_block) * longest.extent,
        divided_up(estimate(rows), tiling.rows_per_block),
    )
    is_long = estimate(work) > _QUICK_BLOCK
    if (is_long or section.sizes.highest(work) is None) and tiles < 2 * MULTIPROCESSORS:
        depth = depths(section)
        is_one_pass = all(depth[value] == 1 for value in section.reductions) and not has_scan
        if is_one_pass and all(depth[s.value] == 0 or s.variables <= {section.outer} for s in section.stores):
            tiling = _split(tiling, longest, work)
        elif is_long and tiles < MULTIPROCESSORS // 2 and not must_accept:
            raise Unsupported(f"reading a reduction back would leave {counted(tiles, 'block')} to do all the work")
    return Reduction(section, "column" if down_columns else "row" if rows != 1 else "full", tiling)


def _split(tiling: Tiling, longest: Var, work: Size) -> Tiling:
    wanted = derived("//", RESIDENT_THREADS // (tiling.row_threads * tiling.column_threads), tiling.tiles)
    worthwhile = least(ceil_div(work, _QUICK_BLOCK // 2), ceil_div(longest.extent, tiling.step(longest)))
    # The last block reads every share alone, so wide tiles get fewer.
    return replace(tiling, splits=greatest(1, least(wanted, _QUICK_BLOCK // tiling.rows_per_block, worthwhile)))


def _row_tiling(section: Section, threads: int | None, has_scan: bool) -> Tiling:
    estimate, rows, longest = section.sizes.estimate, section.outer.extent, section.columns[0]
    lanes = {column: choose_lanes(section, column) for column in section.columns}
    vectors = {column: divided_up(estimate(column.extent), lanes[column].width) for column in section.columns}
    most_chunks = functools.partial(_most_chunks, section, has_scan)
    per_row = next_power_of_two(divided_up(vectors[longest], most_chunks(lanes[longest])))
    # Eight threads cover a 128-byte line; and few rows are spread thin, to fill the GPU.
    spread = max(8, min(DEFAULT_THREADS, next_power_of_two(RESIDENT_THREADS // 4 // estimate(rows))))
    per_row = max(per_row, min(spread, next_power_of_two(vectors[longest])))
    per_row = min(per_row, threads or _MOST_ROW_THREADS)
    if rows == 1:
        per_row = threads = threads or max(per_row, WARP)
    sweeps = {}
    for column, count in vectors.items():
        needed, most = divided_up(count, per_row), most_chunks(lanes[column])
        fits = needed <= most and section.sizes.highest(column.extent) is not None
        sweeps[column] = Sweep(lanes[column], needed if fits else min(needed, most, _LOOP_CHUNKS))
    row_threads = (threads or max(per_row, _SHORT_ROW_BLOCK)) // per_row
    return Tiling(rows, row_threads, per_row, Lanes(section, section.outer, 1), sweeps, along_rows=False)


def _most_chunks(section: Section, has_scan: bool, lanes: Lanes) -> int:
    """What a thread can hold of a row without spilling, or crowding other blocks out."""
    if has_scan:
        return 1
    streams = [load for load in section.loads if len(load.variables) > 1 or section.outer.extent == 1]
    loaded = sum(max(2, load.dtype.itemsize) for load in streams)
    elements = _RESIDENT_ELEMENTS if loaded <= 8 else _RESIDENT_ELEMENTS // 2
    return max(1, min(8, elements // lanes.width))


def _column_tiling(section: Section, threads: int | None) -> Tiling:
    estimate, rows = section.sizes.estimate, section.outer.extent
    threads, lanes = threads or DEFAULT_THREADS, choose_lanes(section, section.outer)
    vectors = next_power_of_two(divided_up(estimate(rows), lanes.width))
    across = min(_COLUMN_TILE_THREADS * (1 + (lanes.width == 1)), vectors)
    down = next_power_of_two(divided_up(estimate(section.columns[0].extent), 2 * _LOOP_CHUNKS))
    column_threads = max(min(threads // across, down), threads // max(across, vectors))
    chunks = {column: divided_up(estimate(column.extent), column_threads) for column in section.columns}
    sweeps = {column: Sweep(lanes, min(_LOOP_CHUNKS, count)) for column, count in chunks.items()}
    return Tiling(rows, threads // column_threads, column_threads, lanes, sweeps, along_rows=True)
