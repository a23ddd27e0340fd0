"""The row, column and full schedules: how each tiles a section that has rows.

| schedule | adjacent in memory | a block takes |
| --- | --- | --- |
| row | a row's elements | one row or several short ones, in registers if they fit |
| column | the rows | a tile of rows, each thread a vector of them |
| full | the one row | a share of it |

When blocks would be too few, each takes a share of the columns, and the last to finish combines. A long row
whose reductions are read back waits in shared memory, of a whole cluster of blocks if need be.
"""

from collections import Counter
from dataclasses import dataclass, replace

from fxfuser.lowering import ir
from fxfuser.lowering.index import Var
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.render import Renderer
from fxfuser.lowering.schedules.base import (
    DEFAULT_THREADS,
    SMALL_WORK,
    Choices,
    Gpu,
    Role,
    counted,
    divided_up,
    next_power_of_two,
)
from fxfuser.lowering.schedules.sweeps import Sweeper, reads_back, registers_of_sweeps, row_stores, turns
from fxfuser.lowering.schedules.team import Team
from fxfuser.lowering.schedules.tiling import Sweep, Tiling
from fxfuser.lowering.sections import Section
from fxfuser.lowering.vectors import Lanes, accesses, choose_lanes, contiguous_traffic, crossing_axis, peeled_lanes
from fxfuser.lowering.writer import Writer
from fxfuser.runtime.primitives import PORTABLE_CLUSTER, VECTOR_BYTES, WARP
from fxfuser.sizes import Size, ceil_div, derived, greatest, least, quotient, typical

_MOST_THREADS = 512
_FILLS_A_GPU = 1 << 21
_SHORT_ROW_BLOCK = 128
_RESIDENT_ELEMENTS = 32
_MOST_CHUNKS = 4
_HELD_CHUNKS = 2
_TRIPS_OF_SET_UP = 0.5
_TRIPS_OF_A_SHARE = 8
_COLUMN_TILE = 64
_SHORTEST_PEELED = 48
# A block gets through this many elements in about the time of a launch.
_QUICK_BLOCK = 1 << 15
# What a block holds of a row in shared memory, if a cluster can make it so. Several must fit on a multiprocessor.
_HELD_BYTES = 32 << 10
_MOST_HELD_SHARE = 0.45


@dataclass(frozen=True)
class Reduction:
    section: Section
    name: str
    tiling: Tiling

    @property
    def sections(self) -> tuple[Section, ...]:
        return (self.section,)

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @property
    def cluster(self) -> int:
        return self.tiling.cluster

    @property
    def blocks(self) -> Size:
        return self.tiling.tiles * self.tiling.splits

    @property
    def register_limits(self) -> tuple[int, ...]:
        """Left alone, the assembler spends registers on overlapping arithmetic, and so has fewer loads in flight."""
        if typical(self.section.elements) < _FILLS_A_GPU:
            return ()
        return (40, 64) if self.tiling.held else (64,)

    @property
    def shared_bytes(self) -> int:
        tiling, reductions = self.tiling, self.section.reductions
        slots = tiling.groups * tiling.rows_per_block * (tiling.groups > 1) * (1 + (tiling.splits != 1))
        paired = [each for turn in turns(self.section) for each in turn.accumulators if len(each.fields) > 2]
        return sum((slots + tiling.cluster) * each.dtype.itemsize + 16 for each in (*reductions, *paired))

    @property
    def registers(self) -> int:
        return registers_of_sweeps(self.section, self.tiling)

    def describe(self) -> str:
        tiling, longest = self.tiling, self.section.columns[0]
        text = f"{counted(tiling.rows, 'row')} of {longest.extent}, {counted(tiling.column_threads, 'thread')} to a row"
        if tiling.splits != 1:
            text += f" in each of {tiling.splits if isinstance(tiling.splits, int) else 'several'} blocks"
            text += " of a cluster" * (tiling.cluster > 1)
        if tiling.splits == tiling.cluster and tiling.most_trips(longest, self.section.sizes) == 1:
            return f"{text}, held in registers"
        return text + ", held in shared memory" * bool(tiling.held)

    def write(self, writer: Writer, block: str, thread: str) -> None:
        team = Team(Renderer(writer, self.section), self.tiling, thread)
        team.take_block(block)
        Sweeper(self.section, team).write()


def has_scan(section: Section) -> bool:
    return any(isinstance(value, ir.Scan) for value in section.reductions)


def runs_down_columns(section: Section) -> bool:
    full_size = accesses(section, section.columns[0])
    across, along = (contiguous_traffic(full_size, variable) for variable in (section.outer, section.columns[0]))
    return across > along and not has_scan(section)


def schedule_reduction(section: Section, gpu: Gpu, choices: Choices, must_accept: bool, role: Role) -> Reduction:
    estimate, rows, longest = section.sizes.estimate, section.outer.extent, section.columns[0]
    down_columns = runs_down_columns(section)
    tiling = _column_tiling(section, choices) if down_columns else row_tiling(section, gpu, choices)
    work = min(estimate(rows), tiling.rows_per_block) * longest.extent
    tiles, is_long = divided_up(estimate(rows), tiling.rows_per_block), estimate(work) > _QUICK_BLOCK
    if section.reductions and not must_accept and typical(section.elements) >= _FILLS_A_GPU:
        _check_coalescing(section, section.outer if down_columns else longest)
    if not section.reductions:
        if not row_stores(section) and len(section.columns) == 1:
            trips = _TRIPS_OF_A_SHARE if estimate(section.elements) > _TRIPS_OF_A_SHARE * _FILLS_A_GPU else 1
            tiling = replace(tiling, splits=ceil_div(longest.extent, tiling.step(longest) * trips))
    elif has_scan(section) or reads_back(section):
        if role is not Role.LATER and not down_columns and not has_scan(section) and len(section.columns) == 1:
            tiling = _held_tiling(section, tiling, gpu, choices, role is Role.ALONE)
        blocks = tiles * tiling.cluster
        if estimate(work) > _QUICK_BLOCK * tiling.cluster and blocks < gpu.multiprocessors // 2 and not must_accept:
            raise Unsupported(f"reading a reduction back would leave {counted(blocks, 'block')} to do all the work")
    elif (is_long or section.sizes.highest(work) is None) and tiles < 2 * gpu.multiprocessors:
        tiling = _split(tiling, gpu, longest, work)
    return Reduction(section, "column" if down_columns else "row" if rows != 1 else "full", tiling)


def _check_coalescing(section: Section, inner: Var) -> None:
    """A kernel of its own transposes an operand in a fraction of the time that reading it across takes."""
    full_size = accesses(section, section.columns[0])
    if 4 * sum(a.traffic for a in full_size if crossing_axis(a.index, inner)) > sum(a.traffic for a in full_size):
        raise Unsupported("a reduction would read or write a transposed tensor element by element")


def _split(tiling: Tiling, gpu: Gpu, longest: Var, work: Size) -> Tiling:
    wanted = derived("//", gpu.resident_threads // 2 // tiling.threads, tiling.tiles)
    worthwhile = least(ceil_div(work, _QUICK_BLOCK // 2), ceil_div(longest.extent, tiling.step(longest)))
    # The last block reads every share alone, so wide tiles get fewer.
    return replace(tiling, splits=greatest(1, least(wanted, _QUICK_BLOCK // tiling.rows_per_block, worthwhile)))


def _row_lanes(section: Section, column: Var, choices: Choices) -> Lanes:
    """Peeling writes each sweep twice, so it is only for large sections whose vectors would be narrow or cut."""
    lanes, sizes = choose_lanes(section, column, choices.width or VECTOR_BYTES), section.sizes
    is_large = typical(section.elements) >= SMALL_WORK and typical(column.extent) >= _SHORTEST_PEELED
    if not is_large or has_scan(section) or len(section.columns) > 1:
        return lanes
    if lanes.width >= 4 and quotient(sizes.factored(column.extent), lanes.width) is not None:
        return lanes
    peeled = peeled_lanes(section, column, choices.width)
    return peeled if peeled and (peeled.width > lanes.width or lanes.width > 2) else lanes


def _with_windows(section: Section, lanes: Lanes, choices: Choices) -> Lanes:
    """Windows take more registers than a thread that holds its part of a row has left."""
    peeled = peeled_lanes(section, lanes.variable, choices.width, has_windows=True) if lanes.anchor else None
    return peeled or lanes


def row_tiling(section: Section, gpu: Gpu, choices: Choices) -> Tiling:
    estimate, rows, longest, threads = section.sizes.estimate, section.outer.extent, section.columns[0], choices.threads
    lanes = {column: _row_lanes(section, column, choices) for column in section.columns}
    vectors = {column: _vectors(estimate(column.extent), lanes[column]) for column in section.columns}
    most_chunks = {column: _most_chunks(section, lanes[column], choices) for column in section.columns}
    per_row = next_power_of_two(divided_up(vectors[longest], most_chunks[longest]))
    # Eight threads cover a 128-byte line; and few rows are spread thin, to fill the GPU.
    spread = max(8, min(DEFAULT_THREADS, next_power_of_two(gpu.resident_threads // 4 // estimate(rows))))
    per_row = max(per_row, min(spread, next_power_of_two(vectors[longest])))
    # Few large blocks of many registers fit at once. That matters only if there are rows enough to fill the GPU.
    is_plenty = estimate(rows) * _SHORT_ROW_BLOCK >= gpu.resident_threads
    is_full = most_chunks[longest] * _with_windows(section, lanes[longest], choices).width >= _RESIDENT_ELEMENTS
    if per_row > (threads or (_SHORT_ROW_BLOCK if is_plenty and is_full else _MOST_THREADS)) or not section.reductions:
        per_row = min(per_row, threads or (_SHORT_ROW_BLOCK if is_plenty else DEFAULT_THREADS))
    if rows == 1:
        per_row = threads = threads or max(per_row, WARP)
    sweeps = {}
    for column, count in vectors.items():
        needed, most = divided_up(count, per_row), most_chunks[column]
        if needed <= most and section.sizes.highest(column.extent) is not None:
            sweeps[column] = Sweep(lanes[column], needed)
            continue
        looped = _with_windows(section, lanes[column], choices)
        most = min(most, choices.chunks or _HELD_CHUNKS) if looped.windowed else most
        sweeps[column] = Sweep(looped, min(needed, most))
    row_threads = (threads or max(per_row, _SHORT_ROW_BLOCK)) // per_row
    return Tiling(rows, row_threads, per_row, Lanes(section, section.outer, 1), sweeps, along_rows=False)


def _vectors(length: int, lanes: Lanes) -> int:
    return divided_up(length, lanes.width) if lanes.anchor is None else max(1, length // lanes.width)


def _most_chunks(section: Section, lanes: Lanes, choices: Choices) -> int:
    """What a thread can hold of a row without spilling, or crowding other blocks out."""
    if has_scan(section):
        return 1
    loaded = sum(max(2, load.dtype.itemsize) for load in section.streams)
    elements = _RESIDENT_ELEMENTS if loaded <= 8 else _RESIDENT_ELEMENTS // 2
    most = (_MOST_CHUNKS if section.reductions else _HELD_CHUNKS) * (1 + (lanes.width < 4))
    return choices.chunks or max(1, min(most, elements // lanes.width))


def _loads_to_hold(section: Section, lanes: Lanes) -> tuple[ir.Load, ...]:
    """What several sweeps read of a row, without the indices that only lead to it."""
    if section.sizes.highest(lanes.variable.extent) is None:
        return ()
    visits = Counter(load for turn in turns(section) for load in turn.loads)
    again = [load for load in section.streams if visits[load] > 1 and (load in lanes.varying or lanes.width == 1)]
    indices = ir.postorder(operand for load in again for operand in load.operands)
    return tuple(load for load in again if load not in indices)


def _least_padded(threads: int, trips_alone: int) -> int:
    """A trip that is mostly past a row's end costs as much as a full one. Up to half as many warps again avoid it."""
    options = range(threads, min(threads * 3 // 2, _MOST_THREADS) + 1, WARP)
    return min(options, key=lambda n: n * (divided_up(trips_alone, n) + _TRIPS_OF_SET_UP))


def _held_tiling(section: Section, tiling: Tiling, gpu: Gpu, choices: Choices, is_alone: bool) -> Tiling:
    """For rows that several sweeps visit: keeps them on the chip, so that they are read once."""
    column, sizes = section.columns[0], section.sizes
    if tiling.row_threads > 1 or tiling.is_in_registers(column, sizes):
        return tiling
    lanes, length = tiling.sweeps[column].lanes, sizes.estimate(column.extent)
    held, room = _loads_to_hold(section, lanes), gpu.shared_bytes * _MOST_HELD_SHARE
    itemsize = sum(load.dtype.itemsize for load in held)
    cluster = next_power_of_two(divided_up(length * itemsize, _HELD_BYTES))
    # Twice as much is the lesser cost where it saves having a cluster, or a very large one.
    cluster //= 2 if cluster == 2 or cluster > PORTABLE_CLUSTER else 1
    # A few rows are spread further, to fill the GPU.
    to_fill = min(PORTABLE_CLUSTER, gpu.multiprocessors // sizes.estimate(tiling.rows), length // tiling.step(column))
    is_just_too_long = room < length * itemsize <= 4 * _HELD_BYTES and to_fill < 2
    if is_just_too_long and is_alone and choices == Choices() and all(load.dtype.itemsize >= 4 for load in held):
        # With so little arithmetic to a byte, one block keeps a multiprocessor busy, and the L2 cache keeps its row.
        choices = Choices(threads=2 * _MOST_THREADS, cluster=1)
    cluster = min(gpu.largest_cluster, choices.cluster or max(cluster, next_power_of_two(to_fill)))
    share, vectors = length * itemsize // cluster, divided_up(_vectors(length, lanes), cluster)
    is_light = to_fill < 2 and 0 < share <= (_HELD_BYTES if lanes.anchor is not None else _HELD_BYTES // 3)
    threads = _SHORT_ROW_BLOCK if is_light else DEFAULT_THREADS * (1 + (share > 1.5 * _HELD_BYTES))
    most_chunks = choices.chunks or max(_HELD_CHUNKS, (16 if cluster == 1 else 8) // lanes.width)
    threads = choices.threads or (_least_padded(threads, divided_up(vectors, most_chunks)) if is_alone else threads)
    each = divided_up(vectors, threads)
    sweeps = {column: Sweep(lanes, divided_up(each, divided_up(each, most_chunks)))}
    tiling = replace(tiling, column_threads=threads, sweeps=sweeps, splits=cluster, cluster=cluster)
    trips = tiling.most_trips(column, sizes) or 1
    return replace(tiling, held=held) if trips > 1 and trips * tiling.step(column) * itemsize <= room else tiling


def _column_tiling(section: Section, choices: Choices) -> Tiling:
    estimate, rows, most_chunks = section.sizes.estimate, section.outer.extent, choices.chunks or _MOST_CHUNKS
    threads, lanes = (
        choices.threads or DEFAULT_THREADS,
        choose_lanes(section, section.outer, choices.width or VECTOR_BYTES),
    )
    vectors = next_power_of_two(divided_up(estimate(rows), lanes.width))
    across = min(max(8, _COLUMN_TILE // lanes.width // (1 + (lanes.width == 1))), vectors)
    down = next_power_of_two(divided_up(estimate(section.columns[0].extent), 2 * _MOST_CHUNKS))
    column_threads = max(min(threads // across, down), threads // max(across, vectors))
    chunks = {column: divided_up(estimate(column.extent), column_threads) for column in section.columns}
    sweeps = {column: Sweep(lanes, min(most_chunks, count)) for column, count in chunks.items()}
    return Tiling(rows, threads // column_threads, column_threads, lanes, sweeps, along_rows=True)
