"""Operand loaders: how a warp takes each kind of weight, and its rows of `x`, from shared memory to tensor cores."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from fxfuser.core.sizes import quotient
from fxfuser.custom_ops.sparse_format import FIRST_TWO_COLUMNS
from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import LINE_BYTES, QUAD, VECTOR_BYTES, WARP
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Accumulator, Expr, Literal, Operand, as_expr, cast, load, masked, prim
from fxfuser.lowering.codegen.render import Binding, Renderer
from fxfuser.lowering.ir.index import ZERO, Var
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.loops.vectors import Vector, steps_by_one
from fxfuser.lowering.schedules.configuration import Configuration
from fxfuser.lowering.schedules.matmul.multistage import BlockTile, MultistageBuffer, Swizzle, spread_over_banks
from fxfuser.lowering.schedules.matmul.problem import Plain, Problem, Quantized, Sparse
from fxfuser.lowering.schedules.matmul.quantized_values import QuantizedValues
from fxfuser.lowering.schedules.matmul.scales import ScaleLoader

MMA_ROWS = 8
"""The rows of `x` that one instruction multiplies."""
_SPARSE_STEP, _STEP = 64, 32
# In 16-bit elements.
_VECTOR, _LINE = VECTOR_BYTES // 2, LINE_BYTES // 2


class ThreadCoordinates(NamedTuple):
    """Where a thread works: in its warp, its warp in the block tile, and its block in the weight."""

    thread: Expr
    quad: Expr
    thread_in_quad: Expr
    warp_n: Operand
    warp_k: Operand
    first_n: Operand
    first_k: Operand


class OperandLoader(Protocol):
    """What the main loop needs for one kind of weight."""

    @property
    def x(self) -> BlockTile:
        """The block tile of `x`."""

    @property
    def tiles(self) -> tuple[BlockTile, ...]:
        """The weight's block tiles."""

    @property
    def columns_per_step(self) -> Mapping[Var, int]:
        """For each variable that runs along `k`, how many of the weight's columns one step of it covers."""

    @property
    def rows_per_step(self) -> Mapping[Var, int]:
        """For each variable that runs along `n`, how many of the weight's rows one step of it covers."""

    def prepare(self, b: KernelBuilder, at: ThreadCoordinates, buffers: Mapping[str, MultistageBuffer]) -> Expr:
        """Adds what comes before the main loop. Gives a thread's rows of the weight, within the block tile."""

    def index_of_x(self, b: KernelBuilder, at: ThreadCoordinates) -> Expr:
        """Where a thread's vectors lie within a tile of `x`."""

    def load_x(self, pointer: Expr, index: Expr) -> Expr:
        """Loads a thread's part of `x`, with its columns in the order that `multiply` takes."""

    def begin_iteration(self, next_start: Operand) -> None:
        """Issues loads for the next iteration, which begins at column `next_start`."""

    def multiply(self, sums: Accumulator, x: Expr, stage: Expr, start: Operand) -> None:
        """Adds to `sums` the product of `x` and one stage's tiles, which begin at column `start`."""


def _vectors_of_x(b: KernelBuilder, rows: int, first: Expr, count: int) -> tuple[Operand, Operand]:
    """A thread takes `count` vectors of every eighth row from `first` on. Gives the row and number of each."""
    if rows <= MMA_ROWS:  # Tensor cores then multiply some rows several times, and those sums are dropped.
        return first if rows == MMA_ROWS else first % rows if rows > 1 else 0, b.unroll(count)
    nth = b.assign("nth", b.unroll(rows // 8 * count))
    return b.assign("own_row", nth // count * 8 + first), nth % count


def is_transposed(stored: ir.Value, n: Var, along: Var) -> bool:
    """Whether a weight's memory runs along `n`."""
    index = stored.index if isinstance(stored, ir.Load) else ZERO
    return steps_by_one(index, n) and not steps_by_one(index, along)


def _fragments_of_x(b: KernelBuilder, at: ThreadCoordinates, tile: BlockTile, steps: int) -> Expr:
    """The index with which `load_fragments` gives that many steps of a warp's columns."""
    row, step = _vectors_of_x(b, tile.rows, at.thread % 8, steps)
    return as_expr(tile.index(row, at.warp_k + step * _STEP + at.thread % WARP // 8 * _VECTOR))


def _swizzled(name: str, value: ir.Value, outer: Var, rows: int, inner: Var, columns: int) -> BlockTile:
    """A tile of 16-bit elements that `load_fragments` can read without conflicts."""
    return BlockTile(name, value, outer, rows, inner, columns, spread_over_banks(columns, _VECTOR, 2))


def decoded(
    b: KernelBuilder, values: QuantizedValues, half: DType, stored: Expr, arranged: Callable[[Expr], Expr]
) -> Expr:
    """The quantized values that the `stored` bytes stand for. `arranged` puts the results of nibbles in order."""
    value, source, decoding = values.value, values.stored, values.decoding
    if decoding is None:
        return stored
    stored = stored if decoding.dtype is source.dtype else prim.bitcast(stored, decoding.dtype)
    if decoding.first_nibble:
        wide = arranged(prim.widen_nibbles(stored, half, decoding.zero, decoding.first_nibble))
    else:
        wide = prim.widen(stored, half, decoding.zero)
    return b.assign("quant", wide if value.dtype is half else cast(value.dtype, wide))


def in_column_order(nibbles: Expr) -> Expr:
    """Undoes the order in which `widen_nibbles` gives the results of whole words."""
    return prim.interleaved(nibbles, 4)


class QuantizedLoader:
    """Loads quantized weights. A thread takes adjacent columns: whole vectors, with one scale for each row."""

    def __init__(self, problem: Problem, weights: Quantized, sizes: SizeClass, shape: Configuration) -> None:
        self._problem, self._weights, self._shape = problem, weights, shape
        self._nest = problem.nest(sizes, weights.weight)
        values, self._width = weights.values, shape.warp_k // QUAD
        size, self._stored = values.stored.dtype.itemsize, self._width // values.columns
        """How many stored elements a thread takes of each row."""
        across, along = (values.across, shape.tile_n // values.rows), (values.along, shape.tile_k // values.columns)
        self._is_transposed = values.rows > 1 or is_transposed(values.stored, values.across, values.along)
        if self._is_transposed:
            # The threads of a quad read rows that are far apart, and would meet in the same banks.
            swizzles: tuple[Swizzle, ...] = (Swizzle(self._stored, QUAD, LINE_BYTES // QUAD // size),)
            self._w = BlockTile("w", values.stored, *along, *across, swizzles)
        else:
            swizzles = spread_over_banks(along[1], QUAD * self._stored, size)
            self._w = BlockTile("w", values.stored, *across, *along, swizzles)
        # Two quads read together, and each of their threads takes its vectors in an order of its own.
        swizzles = (Swizzle(1, 2, _VECTOR),)
        if shape.warp_k > _LINE:
            swizzles += (Swizzle(_LINE, 2, 2 * _VECTOR, is_by_column=True),)
        self.x = BlockTile("x", problem.x, problem.m, shape.tile_m, problem.k, shape.tile_k, swizzles)
        self._scales = scales = ScaleLoader(problem, weights, sizes, shape)
        self.tiles = (self._w, *scales.tiles.values())
        self.columns_per_step = {problem.k: 1, values.along: values.columns, **scales.columns_per_step}
        self.rows_per_step = {problem.n: 1, values.across: values.rows}

    def prepare(self, b: KernelBuilder, at: ThreadCoordinates, buffers: Mapping[str, MultistageBuffer]) -> Expr:
        problem, count = self._problem, self._shape.warp_n // 8
        self._b, self._buffers = b, buffers
        self._renderer = renderer = Renderer(b, self._nest, Vector(self._nest, problem.k, self._width))
        if self._is_transposed:
            first = b.assign("first_row", at.warp_n + at.quad * count)
            row = b.assign("row", first + b.unroll(count))
        else:
            row = b.assign("row", at.warp_n + b.unroll(count) * 8 + at.quad)
        self._column = column = b.assign("column", at.warp_k + at.thread_in_quad * self._width)
        values = self._weights.values
        if self._is_transposed:
            lines = b.assign("line", column // values.columns + b.unroll(self._stored))
            self._own_w = b.assign("own_w", self._w.index(lines, first // values.rows))
        else:
            self._own_w = b.assign("own_w", self._w.index(row, column // values.columns))
        unstaged = (value for value in self._weights.other_values if value not in self._scales.tiles)
        if any(problem.n in value.variables for value in unstaged):
            is_padded = buffers["w"].is_padded[values.across]
            renderer.bindings[problem.n] = Binding(b.let("n", at.first_n + row), is_padded)
        self._scales.prepare(renderer, buffers, row, column, at.first_k)
        return row

    def index_of_x(self, b: KernelBuilder, at: ThreadCoordinates) -> Expr:
        row, nth = _vectors_of_x(b, self._shape.tile_m, at.quad, self._width // _VECTOR)
        return as_expr(self.x.index(row, b.assign("own_column", self._column + nth * _VECTOR)))

    def load_x(self, pointer: Expr, index: Expr) -> Expr:
        return prim.joined(load(pointer, index, _VECTOR), self._width // _VECTOR)

    def begin_iteration(self, next_start: Operand) -> None:
        self._scales.load_next(next_start)

    def _load_stored(self, pointer: Expr, index: Expr) -> Expr:
        """A vector of bytes for each of a thread's rows. A word stands in the place of each weight that it holds."""
        values, rows = self._weights.values, self._shape.warp_n // 8
        if self._is_transposed:
            stored = prim.transposed(load(pointer, index, max(1, rows // values.rows)))
        else:
            stored = load(pointer, index, self._stored)
        return prim.repeated(stored, min(rows, values.rows), values.columns) if values.is_words else stored

    def multiply(self, sums: Accumulator, x: Expr, stage: Expr, start: Operand) -> None:
        b, renderer, k = self._b, self._renderer, self._problem.k
        (weight, values), w = self._weights, self._buffers["w"]
        is_padded = w.is_padded[values.along]
        self._scales.take(stage)
        stored = self._load_stored(w.pointer, w.at(stage, self._own_w))
        needs_mask = is_padded and weight is not values.value  # Zero bytes may give a weight that is not finite.
        # `x` follows the order in which nibbles come, unless something else differs between a vector's elements.
        is_cut = needs_mask and quotient(self._nest.sizes.factored(k.extent), self._width) is None
        others = self._weights.other_values
        has_nibbles = values.decoding is not None and values.decoding.first_nibble is not None
        is_interleaved = has_nibbles and not is_cut and renderer.vector.varying.isdisjoint(others)
        arranged = (lambda nibbles: nibbles) if is_interleaved else in_column_order
        renderer.known[values.value] = decoded(b, values, self._problem.x.dtype, b.assign("stored", stored), arranged)
        computed = (value for value in others if not isinstance(value, ir.Load) or value.operands)
        if needs_mask or any(k in value.variables for value in computed):
            renderer.bindings[k] = Binding(b.assign("k", start + self._column), is_padded)
        weights = renderer.value(weight)
        if needs_mask:
            weights = masked(renderer.mask([k], per_element=True), weights, 0)
        b.update(sums, prim.mma(sums, weights, prim.interleaved(x, 2) if is_interleaved else x))
        self._scales.advance()


class PlainLoader:
    """Loads dense weights by `ldmatrix`, which also transposes those that are stored as `[K, N]`."""

    def __init__(self, problem: Problem, weights: Plain, shape: Configuration) -> None:
        self._shape, self._steps = shape, shape.warp_k // _STEP
        self._is_transposed = is_transposed(weights.stored, problem.n, problem.k)
        across, along = (problem.n, shape.tile_n), (problem.k, shape.tile_k)
        self.x = _swizzled("x", problem.x, problem.m, shape.tile_m, *along)
        outer, inner = (along, across) if self._is_transposed else (across, along)
        self.tiles = (_swizzled("w", weights.stored, *outer, *inner),)
        self.columns_per_step, self.rows_per_step = {problem.k: 1}, {problem.n: 1}

    def prepare(self, b: KernelBuilder, at: ThreadCoordinates, buffers: Mapping[str, MultistageBuffer]) -> Expr:
        self._b, self._w, count = b, buffers["w"], self._shape.warp_n // 8
        nth, lane = b.once("nth", b.unroll(count * self._steps)), b.once("lane", at.thread % WARP)
        first, column = at.warp_n + nth // self._steps * 8, at.warp_k + nth % self._steps * _STEP
        place = (column + lane, first) if self._is_transposed else (first + lane % 8, column + lane // 8 * _VECTOR)
        self._own = b.once("own_w", self._w.tile.index(*map(b.once, ("own_row", "own_column"), place)))
        return as_expr(b.once("row", at.warp_n + b.unroll(count) * 8 + at.quad))

    def _joined(self, fragments: Expr) -> Expr:
        return prim.joined(fragments, self._steps) if self._steps > 1 else fragments

    def index_of_x(self, b: KernelBuilder, at: ThreadCoordinates) -> Expr:
        return _fragments_of_x(b, at, self.x, self._steps)

    def load_x(self, pointer: Expr, index: Expr) -> Expr:
        return self._joined(prim.load_fragments(pointer, index))

    def begin_iteration(self, next_start: Operand) -> None:
        """Does nothing, since all that this loader reads is in a multistage buffer."""

    def multiply(self, sums: Accumulator, x: Expr, stage: Expr, start: Operand) -> None:
        loading = prim.load_transposed_fragments if self._is_transposed else prim.load_fragments
        weights = self._b.assign("weights", self._joined(loading(self._w.pointer, self._w.at(stage, self._own))))
        self._b.update(sums, prim.mma(sums, weights, x))


class SparseLoader:
    """Loads 2:4 sparse weights: the kept values and their positions, as sparse tensor cores take them."""

    def __init__(self, problem: Problem, weights: Sparse, shape: Configuration) -> None:
        self._shape, self._steps, rows = shape, shape.warp_k // _SPARSE_STEP, (problem.n, shape.tile_n)
        self.x = _swizzled("x", problem.x, problem.m, shape.tile_m, problem.k, shape.tile_k)
        self.tiles = (
            _swizzled("w", weights.kept, *rows, weights.along_kept, shape.tile_k // 2),
            _swizzled("positions", weights.positions, *rows, weights.along_positions, shape.tile_k // 16),
        )
        self.columns_per_step = {problem.k: 1, weights.along_kept: 2, weights.along_positions: 16}
        self.rows_per_step = {problem.n: 1}

    def prepare(self, b: KernelBuilder, at: ThreadCoordinates, buffers: Mapping[str, MultistageBuffer]) -> Expr:
        self._b, self._buffers, (w, positions) = b, buffers, self.tiles
        groups = b.assign("groups", at.warp_n + b.unroll(self._shape.warp_n // 8) * 8)
        row, column = b.assign("row", groups + at.quad), at.warp_k // 2 + at.thread % WARP // 8 * _VECTOR
        self._own = {
            "w": b.assign("own_w", w.index(b.assign("kept_row", groups + at.thread % 8), column)),
            "positions": b.assign("own_positions", positions.index(row, at.warp_k // 16 + at.thread_in_quad)),
        }
        return row

    def index_of_x(self, b: KernelBuilder, at: ThreadCoordinates) -> Expr:
        return _fragments_of_x(b, at, self.x, 2 * self._steps)

    def load_x(self, pointer: Expr, index: Expr) -> Expr:
        return prim.joined(prim.load_fragments(pointer, index), 2 * self._steps)

    def begin_iteration(self, next_start: Operand) -> None:
        """Does nothing, since all that this loader reads is in multistage buffers."""

    def multiply(self, sums: Accumulator, x: Expr, stage: Expr, start: Operand) -> None:
        b, (w, words), each = self._b, self._buffers.values(), _SPARSE_STEP // QUAD

        def index(buffer: MultistageBuffer, step: int) -> Expr:
            own, length = self._own[buffer.tile.name], _SPARSE_STEP // self.columns_per_step[buffer.tile.inner]
            # As an XOR, a step commutes with the tile's swizzles.
            return buffer.at(stage, own ^ step * length if step else own)

        for step in range(self._steps):
            kept = b.assign("kept", prim.load_fragments(w.pointer, index(w, step)))
            positions: Expr = b.assign("positions", load(words.pointer, index(words, step)))
            if any(words.is_padded.values()):  # Zeros past the weight's end are no valid positions.
                positions = prim.where(positions.eq(0), Literal(FIRST_TWO_COLUMNS, is_hex=True), positions)
            columns = prim.pick(x, *range(step * each, (step + 1) * each)) if self._steps > 1 else x
            b.update(sums, prim.sparse_mma(sums, kept, positions, columns))


def loader_of(problem: Problem, sizes: SizeClass, shape: Configuration) -> OperandLoader:
    if isinstance(problem.weights, Plain):
        return PlainLoader(problem, problem.weights, shape)
    if isinstance(problem.weights, Sparse):
        return SparseLoader(problem, problem.weights, shape)
    return QuantizedLoader(problem, problem.weights, sizes, shape)
