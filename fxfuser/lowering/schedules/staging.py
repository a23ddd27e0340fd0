"""Passes the accesses that lie across the rows through a block tile in shared memory.

A schedule works along the rows, and finds each staged load in the tile, row after row. To fill the tile, neighbouring
threads take neighbouring rows. Each loads a vector of rows from a few adjacent columns, and transposes that in its
registers. So global and shared memory both move whole vectors. A staged store goes the same way back.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxfuser.core.sizes import quotient
from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import LINE_BYTES, VECTOR_BYTES
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, as_expr, load, prim
from fxfuser.lowering.codegen.render import Binding, Renderer
from fxfuser.lowering.codegen.statements import SharedBuffer, in_dynamic_memory
from fxfuser.lowering.ir.index import Index, Var
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.vectors import Access, Vector, accesses, choose_vector, crossing_axis
from fxfuser.lowering.schedules.base import divided_up

Place = ir.Load | ir.Store

_BANK_BYTES = 4


def dtype_at(place: Place) -> DType:
    return place.dtype if isinstance(place, ir.Load) else place.value.dtype


def lies_across(index: Index, row: Var, column: Var) -> bool:
    """Whether `index` takes long strides along a row, and steps by one from row to row."""
    axis = crossing_axis(index, column)
    return axis is not None and (axis.variable, axis.unit) == (row, 1)


def direct_accesses(nest: LoopNest, column: Var, staged: Sequence[Place]) -> list[Access]:
    """The accesses along `column` that do not pass through shared memory."""
    indices = {place.index for place in staged}
    return [access for access in accesses(nest, column) if access.index not in indices]


def buffer_numbers(places: Sequence[Place]) -> tuple[list[DType], dict[Place, int]]:
    """The dtype of each buffer that `places` need, and each place's buffer. The loads come first.

    A store takes over a load's buffer, since one thread reads an element there and then writes it.
    """
    dtypes: list[DType] = []
    numbers: dict[Place, int] = {}
    free: list[int] = []
    for place in places:
        number = next((k for k in free if dtypes[k] is dtype_at(place) and isinstance(place, ir.Store)), len(dtypes))
        numbers[place] = number
        if number in free:
            free.remove(number)
        else:
            dtypes.append(dtype_at(place))
            free += [number] if isinstance(place, ir.Load) else []
    return dtypes, numbers


def staged_itemsize(places: Sequence[Place]) -> int:
    """The bytes of shared memory that one element of the tile takes."""
    return sum(dtype.itemsize for dtype in buffer_numbers(places)[0])


@dataclass(frozen=True)
class Staging:
    """A block tile of `height` rows and `length` columns, for the loads and stores in `places`."""

    nest: LoopNest
    vector: Vector
    """The vector in which the schedule works along a row."""
    places: tuple[Place, ...]
    height: int
    length: int
    threads: int
    elements: int
    """The most that a thread transposes at a time."""
    is_dynamic: bool = False

    @property
    def loads(self) -> list[ir.Load]:
        return [place for place in self.places if isinstance(place, ir.Load)]

    @property
    def stores(self) -> list[ir.Store]:
        return [place for place in self.places if isinstance(place, ir.Store)]

    @functools.cached_property
    def down(self) -> Vector:
        """The adjacent rows that a thread takes. It leaves room for enough columns to fill a bank."""
        moving = [Access(p.index, dtype_at(p).itemsize, 1, isinstance(p, ir.Store)) for p in self.places]
        columns = divided_up(_BANK_BYTES, min(access.itemsize for access in moving))
        return choose_vector(self.nest, self.nest.outer, min(self.height, self.elements // columns), moving)

    @property
    def threads_down(self) -> int:
        return self.height // self.down.width

    @property
    def columns_per_thread(self) -> int:
        """As many as fit a vector; fewer if the threads then cover the tile with no mask."""
        sizes = [dtype_at(place).itemsize for place in self.places]
        most = math.gcd(self.length, min(self.elements // self.down.width, VECTOR_BYTES // max(sizes)))
        each, rest = divmod(self.length, self.threads // self.threads_down)
        even = math.gcd(each, most)
        return even if not rest and even * min(sizes) >= _BANK_BYTES else most

    def pitch(self, dtype: DType) -> int:
        """How many elements one thread's rows take. Padding puts those of its neighbours in other banks."""
        widest = max(self.vector.width, self.columns_per_thread, LINE_BYTES // self.threads_down // dtype.itemsize)
        slot = max(widest, _BANK_BYTES // dtype.itemsize)
        return (divided_up(self.down.width * self.length, slot) | 1) * slot

    @functools.cached_property
    def buffers(self) -> list[SharedBuffer]:
        dtypes = buffer_numbers(self.places)[0]
        buffers = [SharedBuffer("block_tile", dtype, self.threads_down * self.pitch(dtype)) for dtype in dtypes]
        return in_dynamic_memory(buffers) if self.is_dynamic else buffers


class _Across(NamedTuple):
    """Where a thread stands while it moves elements between global memory and the tile."""

    renderer: Renderer
    indices: Mapping[DType, Expr]
    live: Expr | None


class BlockTile:
    """Builds the statements of a `Staging`, for the tile that starts at `first_row` and `first_col`.

    The schedule puts a barrier between `fill` and `serve`. `outer` binds any other variables of the nest.
    """

    def __init__(
        self,
        b: KernelBuilder,
        staging: Staging,
        thread: Expr,
        first_row: Operand,
        first_col: Operand = 0,
        outer: Mapping[Var, Binding] | None = None,
    ) -> None:
        self.b, self.staging, self.thread = b, staging, thread
        self.first_row, self.first_col, self.outer = first_row, first_col, outer or {}
        pointers = [b.shared(buffer) for buffer in staging.buffers]
        self._pointers = {place: pointers[number] for place, number in buffer_numbers(staging.places)[1].items()}

    def fill(self) -> None:
        """Brings the staged loads into the tile."""
        if loads := self.staging.loads:
            with self._across(loads, self.thread) as (renderer, indices, live):
                renderer.issue_loads(loads)
                for value in loads:
                    rows = prim.transposed(renderer.variable(value))
                    self.b.store(
                        self._pointers[value], indices[value.dtype], rows, self.staging.columns_per_thread, live
                    )

    def serve(self, renderer: Renderer, tile_row: Operand, tile_col: Operand) -> None:
        """Has `renderer` take the staged loads from these places in the tile, and leave the staged stores there."""
        staging, rows = self.staging, self.staging.down.width
        for place, pointer in self._pointers.items():
            padding = staging.pitch(dtype_at(place)) - rows * staging.length
            first = tile_row * staging.length + (tile_row // rows * padding if padding else 0)
            index = renderer.named("tile_index", as_expr(first + tile_col))
            if isinstance(place, ir.Load):
                vectors = load(pointer, index, staging.vector.width)
                renderer.known[place] = renderer.named(renderer.hint(place), vectors)
            else:
                renderer.staged[place] = pointer, index

    def drain(self) -> None:
        """Waits for the block, and then takes the staged stores from the tile to global memory."""
        if stores := self.staging.stores:
            self.b.barrier()
            # In the order of `fill`, the compiler would keep each of its addresses in a register until here.
            thread = self.b.assign("mirrored", self.staging.threads - 1 - self.thread) if self.staging.loads else None
            with self._across(stores, self.thread if thread is None else thread) as (renderer, indices, live):
                for store in stores:
                    rows = load(self._pointers[store], indices[dtype_at(store)], self.staging.columns_per_thread, live)
                    renderer.known[store.value] = self.b.assign("columns", prim.transposed(rows))
                    renderer.store(store)

    @contextlib.contextmanager
    def _across(self, places: Sequence[Place], thread: Expr) -> Iterator[_Across]:
        """Lays neighbouring threads down the tile's columns, in a loop if they cannot cover it at once."""
        b, staging, renderer = self.b, self.staging, Renderer(self.b, self.staging.nest, self.staging.down)
        row, column, rows = staging.nest.outer, staging.vector.variable, staging.down.width
        step = staging.threads // staging.threads_down * staging.columns_per_thread
        group = b.assign("row_group", thread % staging.threads_down)
        is_padded = quotient(row.extent, staging.height) is None
        renderer.bindings = {**self.outer, row: Binding(b.let("row", self.first_row + group * rows), is_padded)}
        with b.loop("start", 0, staging.length, step) if step < staging.length else contextlib.nullcontext(0) as start:
            tile_col = b.assign("tile_col", start + thread // staging.threads_down * staging.columns_per_thread)
            live = b.assign("in_tile", tile_col < staging.length) if staging.length % step else None
            col = b.let("col", self.first_col + tile_col + b.unroll(staging.columns_per_thread))
            renderer.bindings[column] = Binding(col, quotient(column.extent, math.lcm(step, staging.length)) is None)
            indices = {
                dtype: b.assign("tile_index", group * staging.pitch(dtype) + b.unroll(rows) * staging.length + tile_col)
                for dtype in dict.fromkeys(map(dtype_at, places))
            }
            yield _Across(renderer, indices, live)
