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
    ceil_div,
    counted,
    next_power_of_two,
)
from fxfuser.lowering.schedules.sweeps import Sweep, Tiling, depths, write_reductions
from fxfuser.lowering.sections import Section
from fxfuser.lowering.vectors import Lanes, accesses, choose_lanes, contiguous_traffic
from fxfuser.lowering.writer import Writer
from fxfuser.partition.sizes import static
from fxfuser.runtime.primitives import WARP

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
    def blocks(self) -> int:
        return self.tiling.tiles * self.tiling.splits

    @property
    def shared_bytes(self) -> int:
        tiling = self.tiling
        slots = tiling.groups * tiling.rows_per_block * (tiling.groups > 1) * (1 + (tiling.splits > 1))
        return sum(slots * reduction.dtype.itemsize + 16 for reduction in self.section.reductions)

    def describe(self) -> str:
        tiling, longest = self.tiling, self.section.columns[0]
        shape = (
            f"{counted(tiling.rows, 'row')} of {longest.extent}, {counted(tiling.column_threads, 'thread')} to a row"
        )
        if tiling.splits > 1:
            return f"{shape} in each of {tiling.splits} blocks"
        return shape + (", held in registers" if tiling.trips(longest) == 1 else "")

    def write(self, writer: Writer, block: str, thread: str) -> None:
        write_reductions(writer, self.section, self.tiling, block, thread)


def schedule_reduction(section: Section, threads: int | None, must_accept: bool) -> Reduction:
    rows, longest = static(section.outer.extent), section.columns[0]
    has_scan = any(isinstance(value, ir.Scan) for value in section.reductions)
    full_size = accesses(section, longest)
    down_columns = not has_scan and contiguous_traffic(full_size, section.outer) > contiguous_traffic(
        full_size, longest
    )
    tiling = _column_tiling(section, threads) if down_columns else _row_tiling(section, threads, has_scan)
    work = min(rows, tiling.rows_per_block) * static(longest.extent)
    if work > _QUICK_BLOCK and tiling.tiles < 2 * MULTIPROCESSORS:
        depth = depths(section)
        is_one_pass = all(depth[value] == 1 for value in section.reductions) and not has_scan
        if is_one_pass and all(depth[s.value] == 0 or s.variables <= {section.outer} for s in section.stores):
            tiling = _split(tiling, longest, work)
        elif tiling.tiles < MULTIPROCESSORS // 2 and not must_accept:
            raise Unsupported(
                f"reading a reduction back would leave {counted(tiling.tiles, 'block')} to do all the work"
            )
    return Reduction(section, "column" if down_columns else "row" if rows > 1 else "full", tiling)


def _split(tiling: Tiling, longest: Var, work: int) -> Tiling:
    wanted = RESIDENT_THREADS // (tiling.row_threads * tiling.column_threads * tiling.tiles)
    # The last block reads every share alone, so wide tiles get fewer.
    splits = min(wanted, ceil_div(2 * work, _QUICK_BLOCK), tiling.trips(longest), _QUICK_BLOCK // tiling.rows_per_block)
    return replace(tiling, splits=max(1, splits))


def _row_tiling(section: Section, threads: int | None, has_scan: bool) -> Tiling:
    rows, longest = static(section.outer.extent), section.columns[0]
    lanes = {column: choose_lanes(section, column) for column in section.columns}
    vectors = {column: ceil_div(static(column.extent), lanes[column].width) for column in section.columns}
    most_chunks = functools.partial(_most_chunks, section, has_scan)
    per_row = next_power_of_two(ceil_div(vectors[longest], most_chunks(lanes[longest])))
    # Eight threads cover a 128-byte line; and few rows are spread thin, to fill the GPU.
    spread = max(8, min(DEFAULT_THREADS, next_power_of_two(RESIDENT_THREADS // 4 // rows)))
    per_row = max(per_row, min(spread, next_power_of_two(vectors[longest])))
    per_row = min(per_row, threads or _MOST_ROW_THREADS)
    if rows == 1:
        per_row = threads = threads or max(per_row, WARP)
    sweeps = {}
    for column, count in vectors.items():
        needed, most = ceil_div(count, per_row), most_chunks(lanes[column])
        sweeps[column] = Sweep(lanes[column], needed if needed <= most else min(most, _LOOP_CHUNKS))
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
    rows, extent = static(section.outer.extent), static(section.columns[0].extent)
    threads, lanes = threads or DEFAULT_THREADS, choose_lanes(section, section.outer)
    across = min(_COLUMN_TILE_THREADS * (1 + (lanes.width == 1)), next_power_of_two(ceil_div(rows, lanes.width)))
    column_threads = min(threads // across, next_power_of_two(ceil_div(extent, 2 * _LOOP_CHUNKS)))
    column_threads = max(column_threads, threads // max(across, next_power_of_two(ceil_div(rows, lanes.width))))
    sweeps = {c: Sweep(lanes, min(_LOOP_CHUNKS, ceil_div(static(c.extent), column_threads))) for c in section.columns}
    return Tiling(rows, threads // column_threads, column_threads, lanes, sweeps, along_rows=True)
