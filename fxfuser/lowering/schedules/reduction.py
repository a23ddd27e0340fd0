"""The row, column and full schedules, which choose a tiling for a loop nest that has rows.

| schedule | adjacent in memory | a block takes |
| --- | --- | --- |
| row | a row's elements | one row or several short ones, in registers if they fit |
| column | the rows | a tile of rows, each thread a vector of them |
| full | the one row | a part of it |

When blocks would be too few, a row is split over several, and the last to finish combines their partial results. A
long row whose reductions are read back is held in shared memory, of a whole cluster of blocks if need be.
"""

import functools
from collections import Counter
from dataclasses import dataclass, replace

from fxfuser.core.sizes import Size, ceil_div, derived, greatest, least, quotient, typical
from fxfuser.language.primitives import PORTABLE_CLUSTER, VECTOR_BYTES, WARP
from fxfuser.language.target import Target
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand
from fxfuser.lowering.codegen.render import Renderer
from fxfuser.lowering.codegen.statements import SharedBuffer, dynamic_bytes
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.ir.index import Var
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.vectors import (
    Vector,
    accesses,
    choose_vector,
    contiguous_traffic,
    crossing_axis,
    peeled_vector,
)
from fxfuser.lowering.ops import element
from fxfuser.lowering.schedules.base import (
    DEFAULT_THREADS,
    SMALL_WORK,
    WORTH_A_LAUNCH,
    Choices,
    Role,
    counted,
    divided_up,
    next_power_of_two,
)
from fxfuser.lowering.schedules.passes import (
    PassBuilder,
    PassPlan,
    held_buffers,
    ops_that_read_back,
    passes_of,
    reads_back,
    registers_of_passes,
    row_stores,
)
from fxfuser.lowering.schedules.row_threads import RowThreads
from fxfuser.lowering.schedules.tiling import Fragment, Tiling

_MOST_THREADS = 512
_FILLS_A_GPU = 1 << 21
_SHORT_ROW_BLOCK = 128
_RESIDENT_ELEMENTS = 32
_MOST_UNROLL = 4
_HELD_UNROLL = 2
_SET_UP_ITERATIONS = 0.5
_ITERATIONS_PER_SPLIT = 8
_COLUMN_TILE = 64
_SHORTEST_PEELED = 48
_LONGEST_AFTER_TINY, _TINY_FRACTION = 1024, 32
_FEWEST_READERS = 2
_SHORT_ROW_VECTORS = 16
# A block gets through this many elements in about the time of a launch.
_QUICK_BLOCK = 1 << 15
# What a block holds of a row in shared memory, if a cluster can make it so. Several must fit on a multiprocessor.
_HELD_BYTES = 32 << 10
_MOST_HELD_FRACTION = 0.45


@dataclass(frozen=True)
class Reduction:
    """Computes a nest as reduction passes under `tiling`."""

    nest: LoopNest
    name: str
    tiling: Tiling

    @property
    def nests(self) -> tuple[LoopNest, ...]:
        return (self.nest,)

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @property
    def cluster(self) -> int:
        return self.tiling.cluster

    @property
    def blocks(self) -> Size:
        return self.tiling.block_tiles * self.tiling.splits

    @property
    def register_limits(self) -> tuple[int, ...]:
        """Limits for large nests. Without one, the assembler takes so many registers that too few blocks fit."""
        if typical(self.nest.elements) < _FILLS_A_GPU:
            return ()
        return (40, 64) if self.tiling.held else (64,)

    @functools.cached_property
    def _plan(self) -> PassPlan:
        return PassPlan(self.nest, self.tiling)

    @property
    def shared_buffers(self) -> list[SharedBuffer]:
        return self._plan.shared_buffers

    @property
    def registers(self) -> int:
        return registers_of_passes(self.nest, self.tiling)

    def describe(self) -> str:
        tiling, longest = self.tiling, self.nest.columns[0]
        text = f"{counted(tiling.rows, 'row')} of {longest.extent}, {counted(tiling.threads_per_row, 'thread')} per row"
        if tiling.splits != 1:
            text += f" in each of {tiling.splits if isinstance(tiling.splits, int) else 'several'} blocks"
            text += " of a cluster" if tiling.cluster > 1 else ""
        if tiling.splits == tiling.cluster and tiling.most_iterations(longest, self.nest.sizes) == 1:
            return f"{text}, held in registers"
        return f"{text}, held in shared memory" if tiling.held else text

    def build(self, b: KernelBuilder, block: Operand, thread: Expr) -> None:
        threads = RowThreads(Renderer(b, self.nest), self._plan.exchange, thread)
        threads.take_block(block)
        PassBuilder(self._plan, threads).build()


def has_scan(nest: LoopNest) -> bool:
    return any(isinstance(value, ir.Scan) for value in nest.reductions)


def runs_down_columns(nest: LoopNest) -> bool:
    """Whether most traffic is contiguous from row to row, and not along a row."""
    full_size = accesses(nest, nest.columns[0])
    across, along = (contiguous_traffic(full_size, variable) for variable in (nest.outer, nest.columns[0]))
    return across > along and not has_scan(nest)


def schedule_reduction(nest: LoopNest, target: Target, choices: Choices, must_accept: bool, role: Role) -> Reduction:
    estimate, rows, longest = nest.sizes.estimate, nest.outer.extent, nest.columns[0]
    down_columns = runs_down_columns(nest)
    tiling = column_tiling(nest, choices) if down_columns else row_tiling(nest, target, choices)
    work = min(estimate(rows), tiling.rows_per_block) * longest.extent
    tiles, is_long = divided_up(estimate(rows), tiling.rows_per_block), estimate(work) > _QUICK_BLOCK
    if nest.reductions and not must_accept and typical(nest.elements) >= _FILLS_A_GPU:
        _check_coalescing(nest, nest.outer if down_columns else longest)
    if nest.reductions and not must_accept:
        _check_proportions(nest)
        _check_neighbouring_rows(nest, down_columns)
    if not nest.reductions:
        if not row_stores(nest) and len(nest.columns) == 1:
            iterations = _ITERATIONS_PER_SPLIT if estimate(nest.elements) > _ITERATIONS_PER_SPLIT * _FILLS_A_GPU else 1
            tiling = replace(tiling, splits=ceil_div(longest.extent, tiling.step(longest) * iterations))
    elif has_scan(nest) or reads_back(nest):
        if any(
            isinstance(v, ir.Scan) and v.is_reversed and not tiling.is_in_registers(v.column, nest.sizes)
            for v in nest.reductions
        ):
            raise Unsupported("a reversed scan shares a kernel with a reduction only if its rows fit in registers")
        if role is not Role.LATER and not down_columns and not has_scan(nest) and len(nest.columns) == 1:
            tiling = _held_tiling(nest, tiling, target, choices, role is Role.ALONE)
        blocks = tiles * tiling.cluster
        if estimate(work) > _QUICK_BLOCK * tiling.cluster and blocks < target.multiprocessors // 2 and not must_accept:
            refusal = Unsupported(f"reading a reduction back would leave {counted(blocks, 'block')} to do all the work")
            refusal.conflict = frozenset() if has_scan(nest) else ops_that_read_back(nest)
            raise refusal
    elif (is_long or nest.sizes.highest(work) is None) and tiles < 2 * target.multiprocessors:
        tiling = _split(tiling, target, longest, work)
    return Reduction(nest, "column" if down_columns else "row" if rows != 1 else "full", tiling)


def _check_coalescing(nest: LoopNest, inner: Var) -> None:
    """Refuses a reduction over transposed operands. A transpose kernel before it takes a fraction of the time."""
    full_size = accesses(nest, nest.columns[0])
    if 4 * sum(a.traffic for a in full_size if crossing_axis(a.index, inner)) > sum(a.traffic for a in full_size):
        raise Unsupported("a reduction would read or write a transposed tensor element by element")


def _check_neighbouring_rows(nest: LoopNest, down_columns: bool) -> None:
    """Refuses to reduce several interleaved rows in each thread, as a short reduction of a column reduction would."""
    rows_read = Counter(op for op, _, _ in nest.evaluations if op in nest.row_lengths)
    for op, count in rows_read.items():
        along = element.column(nest.row_lengths[op])
        if count > 1 and count * typical(nest.outer.extent * along.extent) >= WORTH_A_LAUNCH:
            moving = accesses(nest, along)
            if 2 * contiguous_traffic(moving, nest.outer if down_columns else along) < sum(a.traffic for a in moving):
                raise Unsupported(f"{op.name} is a reduction, and several of its rows would be read element by element")


def _check_proportions(nest: LoopNest) -> None:
    """Refuses to tie a large pointwise loop to the few rows of a tiny reduction, whose own launch costs less."""
    length, reduced = typical(nest.columns[0].extent), max(typical(each.column.extent) for each in nest.reductions)
    if length >= max(_LONGEST_AFTER_TINY, _TINY_FRACTION * reduced) and typical(nest.elements) >= WORTH_A_LAUNCH:
        raise Unsupported("a large loop would have to keep to the rows of a tiny reduction")


def _split(tiling: Tiling, target: Target, longest: Var, work: Size) -> Tiling:
    """`tiling`, with each row split over enough blocks to fill the GPU."""
    wanted = derived("//", target.resident_threads // 2 // tiling.threads, tiling.block_tiles)
    worthwhile = least(ceil_div(work, _QUICK_BLOCK // 2), ceil_div(longest.extent, tiling.step(longest)))
    # The last block reads all partial results alone, so wide block tiles get fewer splits.
    return replace(tiling, splits=greatest(1, least(wanted, _QUICK_BLOCK // tiling.rows_per_block, worthwhile)))


def _row_vector(nest: LoopNest, column: Var, choices: Choices) -> Vector:
    """The vector along a row. Peeling doubles the code, so it is for large nests with narrow or cut vectors."""
    vector, sizes = choose_vector(nest, column, choices.width or VECTOR_BYTES), nest.sizes
    is_large = typical(nest.elements) >= SMALL_WORK and typical(column.extent) >= _SHORTEST_PEELED
    if not is_large or has_scan(nest) or len(nest.columns) > 1:
        return vector
    if vector.width >= 4 and quotient(sizes.factored(column.extent), vector.width) is not None:
        return vector
    peeled = peeled_vector(nest, column, choices.width)
    return peeled if peeled and (peeled.width > vector.width or vector.width > 2) else vector


def _with_windows(nest: LoopNest, vector: Vector, choices: Choices) -> Vector:
    """`vector`, with windows for its misaligned loads. Only a loop has the registers for them."""
    peeled = peeled_vector(nest, vector.variable, choices.width, has_windows=True) if vector.anchor else None
    return peeled or vector


def row_tiling(nest: LoopNest, target: Target, choices: Choices) -> Tiling:
    estimate, rows, longest, threads = nest.sizes.estimate, nest.outer.extent, nest.columns[0], choices.threads
    vector = {column: _row_vector(nest, column, choices) for column in nest.columns}
    counts = {column: _vectors(estimate(column.extent), vector[column]) for column in nest.columns}
    most_unroll = {column: _most_unroll(nest, vector[column], choices) for column in nest.columns}
    per_row = next_power_of_two(divided_up(counts[longest], most_unroll[longest]))
    # Eight threads cover a 128-byte line; and few rows are spread thin, to fill the GPU.
    is_only_read = nest.reductions and len(row_stores(nest)) == len(nest.stores) and vector[longest].width >= 4
    fewest = _FEWEST_READERS if is_only_read and counts[longest] <= _SHORT_ROW_VECTORS else 8
    spread = max(fewest, min(DEFAULT_THREADS, next_power_of_two(target.resident_threads // 4 // estimate(rows))))
    per_row = max(per_row, min(spread, next_power_of_two(counts[longest])))
    # Few large blocks of many registers fit at once. That matters only if there are rows enough to fill the GPU.
    is_plenty = estimate(rows) * _SHORT_ROW_BLOCK >= target.resident_threads
    is_full = most_unroll[longest] * _with_windows(nest, vector[longest], choices).width >= _RESIDENT_ELEMENTS
    if per_row > (threads or (_SHORT_ROW_BLOCK if is_plenty and is_full else _MOST_THREADS)) or not nest.reductions:
        per_row = min(per_row, threads or (_SHORT_ROW_BLOCK if is_plenty else DEFAULT_THREADS))
    if rows == 1:
        per_row = threads = threads or max(per_row, WARP)
    fragments = {}
    for column, count in counts.items():
        needed, most = divided_up(count, per_row), most_unroll[column]
        if needed <= most and nest.sizes.highest(column.extent) is not None:
            fragments[column] = Fragment(vector[column], needed)
            continue
        looped = _with_windows(nest, vector[column], choices)
        most = min(most, choices.unroll or _HELD_UNROLL) if looped.windowed else most
        fragments[column] = Fragment(looped, min(needed, most))
    threads_across_rows = (threads or max(per_row, _SHORT_ROW_BLOCK)) // per_row
    return Tiling(rows, threads_across_rows, per_row, Vector(nest, nest.outer, 1), fragments, rows_are_adjacent=False)


def _vectors(length: int, vector: Vector) -> int:
    """How many vectors a row of `length` has. The edges of a peeled row do not count."""
    return divided_up(length, vector.width) if vector.anchor is None else max(1, length // vector.width)


def _most_unroll(nest: LoopNest, vector: Vector, choices: Choices) -> int:
    """How many vectors of a row a thread can hold without spilling, or crowding other blocks out."""
    if has_scan(nest):
        return 1
    loaded = sum(max(2, load.dtype.itemsize) for load in nest.streams)
    elements = _RESIDENT_ELEMENTS if loaded <= 8 else _RESIDENT_ELEMENTS // 2
    most = (_MOST_UNROLL if nest.reductions else _HELD_UNROLL) * (1 + (vector.width < 4))
    return choices.unroll or max(1, min(most, elements // vector.width))


def _values_to_hold(nest: LoopNest, vector: Vector) -> tuple[ir.Value, ...]:
    """The loads that several passes make along a row, without the indices that only lead to them.

    A `cat` is held as one value, in place of the loads of its pieces.
    """
    if nest.sizes.highest(vector.variable.extent) is None:
        return ()
    visits = Counter(value for each in passes_of(nest) for value in each.values)
    again = [load for load in nest.streams if visits[load] > 1 and (load in vector.varying or vector.width == 1)]
    guards = {condition for load in again for condition in load.guard}
    joins = [v for v in visits if visits[v] > 1 and ir.is_call(v, "where") and v.operands[0] in guards]
    joins = [v for v in joins if v in vector.varying and set(ir.postorder([v])).isdisjoint(nest.reductions)]
    inner = set(ir.postorder(operand for value in (*again, *joins) for operand in value.operands))
    return tuple(value for value in nest.values if (value in again or value in joins) and value not in inner)


def _least_padded(threads: int, iterations_alone: int) -> int:
    """The block size, from `threads` to 1.5 times that, whose iterations run least far past a row's end."""
    options = range(threads, min(threads * 3 // 2, _MOST_THREADS) + 1, WARP)
    return min(options, key=lambda n: n * (divided_up(iterations_alone, n) + _SET_UP_ITERATIONS))


def _held_tiling(nest: LoopNest, tiling: Tiling, target: Target, choices: Choices, is_alone: bool) -> Tiling:
    """A tiling that keeps a row on the chip between its passes, so that it is read from memory once."""
    column, sizes = nest.columns[0], nest.sizes
    if tiling.threads_across_rows > 1 or tiling.is_in_registers(column, sizes):
        return tiling
    vector, length = tiling.fragments[column].vector, sizes.estimate(column.extent)
    held, room = _values_to_hold(nest, vector), target.shared_bytes * _MOST_HELD_FRACTION
    itemsize = sum(load.dtype.itemsize for load in held)
    cluster = next_power_of_two(divided_up(length * itemsize, _HELD_BYTES))
    # Twice as much is the lesser cost where it saves having a cluster, or a very large one.
    cluster //= 2 if cluster == 2 or cluster > PORTABLE_CLUSTER else 1
    # A few rows are spread further, to fill the GPU.
    to_fill = min(
        PORTABLE_CLUSTER, target.multiprocessors // sizes.estimate(tiling.rows), length // tiling.step(column)
    )
    is_just_too_long = room < length * itemsize <= 4 * _HELD_BYTES and to_fill < 2
    if is_just_too_long and is_alone and choices == Choices() and all(load.dtype.itemsize >= 4 for load in held):
        # With so little arithmetic to a byte, one block keeps a multiprocessor busy, and the L2 cache keeps its row.
        choices = Choices(threads=2 * _MOST_THREADS, cluster=1)
    cluster = min(target.largest_cluster, choices.cluster or max(cluster, next_power_of_two(to_fill)))
    block_bytes, vectors = length * itemsize // cluster, divided_up(_vectors(length, vector), cluster)
    is_light = to_fill < 2 and 0 < block_bytes <= (_HELD_BYTES if vector.anchor is not None else _HELD_BYTES // 3)
    threads = _SHORT_ROW_BLOCK if is_light else DEFAULT_THREADS * (1 + (block_bytes > 1.5 * _HELD_BYTES))
    most_unroll = choices.unroll or max(_HELD_UNROLL, (16 if cluster == 1 else 8) // vector.width)
    threads = choices.threads or (_least_padded(threads, divided_up(vectors, most_unroll)) if is_alone else threads)
    each = divided_up(vectors, threads)
    fragments = {column: Fragment(vector, divided_up(each, divided_up(each, most_unroll)))}
    tiling = replace(tiling, threads_per_row=threads, fragments=fragments, splits=cluster, cluster=cluster)
    is_looped = (tiling.most_iterations(column, sizes) or 1) > 1
    fits = dynamic_bytes(held_buffers(held, tiling, column, sizes)) <= room
    return replace(tiling, held=held) if is_looped and fits else tiling


def column_tiling(nest: LoopNest, choices: Choices, tile: int | None = None) -> Tiling:
    estimate, rows, most_unroll = nest.sizes.estimate, nest.outer.extent, choices.unroll or _MOST_UNROLL
    threads, vector = (
        choices.threads or DEFAULT_THREADS,
        choose_vector(nest, nest.outer, choices.width or VECTOR_BYTES),
    )
    vectors = next_power_of_two(divided_up(estimate(rows), vector.width))
    across = min(max(8, (tile or _COLUMN_TILE) // vector.width // (1 + (vector.width == 1))), vectors)
    down = next_power_of_two(divided_up(estimate(nest.columns[0].extent), 2 * _MOST_UNROLL))
    threads_per_row = max(min(threads // across, down), threads // max(across, vectors))
    unroll = {column: divided_up(estimate(column.extent), threads_per_row) for column in nest.columns}
    fragments = {column: Fragment(vector, min(most_unroll, count)) for column, count in unroll.items()}
    return Tiling(rows, threads // threads_per_row, threads_per_row, vector, fragments, rows_are_adjacent=True)
