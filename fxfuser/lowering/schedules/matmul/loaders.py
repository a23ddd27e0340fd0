"""Operand loaders: how a warp takes each kind of weight, and its rows of `x`, from shared memory to tensor cores."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from fxfuser.core.sizes import quotient
from fxfuser.custom_ops.sparse_format import FIRST_TWO_COLUMNS
from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import LINE_BYTES, QUAD, VECTOR_BYTES, WARP
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Accumulator, Expr, Literal, Operand, cast, load, masked, prim
from fxfuser.lowering.codegen.render import Binding, Renderer
from fxfuser.lowering.ir.index import Var
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.schedules.configuration import Configuration
from fxfuser.lowering.schedules.matmul.multistage import BlockTile, MultistageBuffer, Swizzle, spread_over_banks
from fxfuser.lowering.schedules.matmul.problem import Problem, Quantized, Sparse
from fxfuser.lowering.schedules.matmul.quantized_values import QuantizedValues
from fxfuser.lowering.schedules.matmul.scales import ScaleLoader

_SPARSE_STEP = 64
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
    def tiles(self) -> tuple[BlockTile, ...]:
        """The block tiles that pass through shared memory."""

    @property
    def columns_per_step(self) -> Mapping[Var, int]:
        """For each variable that runs along `k`, how many of the weight's columns one step of it covers."""

    def prepare(self, b: KernelBuilder, at: ThreadCoordinates, buffers: Mapping[str, MultistageBuffer]) -> Expr:
        """Adds what comes before the main loop. Gives a thread's rows of the weight, within the block tile."""

    def begin_iteration(self, next_start: Operand) -> None:
        """Issues loads for the next iteration, which begins at column `next_start`."""

    def multiply(self, sums: Accumulator, stage: Expr, start: Operand) -> None:
        """Adds to `sums` the product of one stage's tiles, which begin at column `start`."""


def _vectors_of_x(b: KernelBuilder, rows: int, first: Expr, count: int) -> tuple[Expr, Operand]:
    """A thread takes `count` vectors of every eighth row from `first` on. Gives the row and number of each."""
    if rows == 8:
        return first, b.unroll(count)
    nth = b.assign("nth", b.unroll(rows // 8 * count))
    return b.assign("own_row", nth // count * 8 + first), nth % count


def decoded(
    b: KernelBuilder, values: QuantizedValues, half: DType, stored: Expr, arranged: Callable[[Expr], Expr]
) -> Expr:
    """The quantized values that the `stored` bytes stand for. `arranged` puts the results of nibbles in order."""
    value, source, _, decoding = values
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
    """Loads int8 or int4 weights. A thread takes adjacent columns: whole vectors, with one scale for each row."""

    def __init__(self, problem: Problem, weights: Quantized, sizes: SizeClass, shape: Configuration) -> None:
        self._problem, self._weights, self._shape = problem, weights, shape
        self._nest = problem.nest(sizes, weights.weight)
        values, self._width = weights.values, shape.warp_k // QUAD
        self._bytes, columns = self._width // values.per_byte, shape.tile_k // values.per_byte
        steps = dict(values.stored.index.terms) if isinstance(values.stored, ir.Load) else {}
        self._is_transposed = steps.get(problem.n) == 1 and steps.get(values.along) != 1
        if self._is_transposed:
            # The threads of a quad read rows that are far apart, and would meet in the same banks.
            swizzles: tuple[Swizzle, ...] = (Swizzle(self._bytes, QUAD, LINE_BYTES // QUAD),)
            self._w = BlockTile("w", values.stored, values.along, columns, problem.n, shape.tile_n, swizzles)
        else:
            swizzles = spread_over_banks(columns, QUAD * self._bytes, 1)
            self._w = BlockTile("w", values.stored, problem.n, shape.tile_n, values.along, columns, swizzles)
        # Two quads read together, and each of their threads takes its vectors in an order of its own.
        swizzles = (Swizzle(1, 2, _VECTOR),)
        if shape.warp_k > _LINE:
            swizzles += (Swizzle(_LINE, 2, 2 * _VECTOR, is_by_column=True),)
        self._x = BlockTile("x", problem.x, problem.m, shape.tile_m, problem.k, shape.tile_k, swizzles)
        self._scales = scales = ScaleLoader(problem, weights, sizes, shape)
        self.tiles = (self._x, self._w, *scales.tiles.values())
        self.columns_per_step = {problem.k: 1, values.along: values.per_byte, **scales.columns_per_step}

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
        byte = column // self._weights.values.per_byte
        if self._is_transposed:
            self._own_w = b.assign("own_w", self._w.index(b.assign("byte", byte + b.unroll(self._bytes)), first))
        else:
            self._own_w = b.assign("own_w", self._w.index(row, byte))
        x_row, nth = _vectors_of_x(b, self._shape.tile_m, at.quad, self._width // _VECTOR)
        self._own_x = b.assign("own_x", self._x.index(x_row, b.assign("own_column", column + nth * _VECTOR)))
        unstaged = (value for value in self._weights.other_values if value not in self._scales.tiles)
        if any(problem.n in value.variables for value in unstaged):
            renderer.bindings[problem.n] = Binding(b.let("n", at.first_n + row), buffers["w"].is_padded[problem.n])
        self._scales.prepare(renderer, buffers, row, column, at.first_k)
        return row

    def begin_iteration(self, next_start: Operand) -> None:
        self._scales.load_next(next_start)

    def multiply(self, sums: Accumulator, stage: Expr, start: Operand) -> None:
        b, renderer, k = self._b, self._renderer, self._problem.k
        (weight, values), x, w = self._weights, self._buffers["x"], self._buffers["w"]
        self._scales.take(stage)
        if self._is_transposed:
            stored = prim.transposed(load(w.pointer, w.at(stage, self._own_w), self._shape.warp_n // 8))
        else:
            stored = load(w.pointer, w.at(stage, self._own_w), self._bytes)
        needs_mask = x.is_padded[k] and weight is not values.value  # Zero bytes may give a weight that is not finite.
        # `x` follows the order in which nibbles come, unless something else differs between a vector's elements.
        is_cut = needs_mask and quotient(self._nest.sizes.factored(k.extent), self._width) is None
        others = self._weights.other_values
        is_interleaved = values.per_byte == 2 and not is_cut and renderer.vector.varying.isdisjoint(others)
        arranged = (lambda nibbles: nibbles) if is_interleaved else in_column_order
        renderer.known[values.value] = decoded(b, values, self._problem.x.dtype, b.assign("stored", stored), arranged)
        computed = (value for value in others if not isinstance(value, ir.Load) or value.operands)
        if needs_mask or any(k in value.variables for value in computed):
            renderer.bindings[k] = Binding(b.assign("k", start + self._column), x.is_padded[k])
        weights = renderer.value(weight)
        if needs_mask:
            weights = masked(renderer.mask([k], per_element=True), weights, 0)
        rows = b.assign("x", prim.joined(load(x.pointer, x.at(stage, self._own_x), _VECTOR), self._width // _VECTOR))
        b.update(sums, prim.mma(sums, weights, prim.interleaved(rows, 2) if is_interleaved else rows))
        self._scales.advance()


class SparseLoader:
    """Loads 2:4 sparse weights: the kept values and their positions, as sparse tensor cores take them."""

    def __init__(self, problem: Problem, weights: Sparse, sizes: SizeClass, shape: Configuration) -> None:
        self._shape = shape

        def tile(name: str, value: ir.Value, outer: Var, rows: int, inner: Var, columns: int) -> BlockTile:
            return BlockTile(name, value, outer, rows, inner, columns, spread_over_banks(columns, _VECTOR, 2))

        self.tiles = (
            tile("x", problem.x, problem.m, shape.tile_m, problem.k, shape.tile_k),
            tile("w", weights.kept, problem.n, shape.tile_n, weights.along_kept, shape.tile_k // 2),
            tile("positions", weights.positions, problem.n, shape.tile_n, weights.along_positions, shape.tile_k // 16),
        )
        self.columns_per_step = {problem.k: 1, weights.along_kept: 2, weights.along_positions: 16}

    def prepare(self, b: KernelBuilder, at: ThreadCoordinates, buffers: Mapping[str, MultistageBuffer]) -> Expr:
        self._b, self._buffers, (x, w, positions) = b, buffers, self.tiles
        groups = b.assign("groups", at.warp_n + b.unroll(self._shape.warp_n // 8) * 8)
        row, line = b.assign("row", groups + at.quad), b.assign("line", at.thread % 8)
        column = b.assign("line_column", at.thread % WARP // 8 * _VECTOR)
        x_row, half = _vectors_of_x(b, self._shape.tile_m, line, 2)
        self._own = {"x": b.assign("own_x", x.index(x_row, at.warp_k + half * (_SPARSE_STEP // 2) + column))}
        self._own["w"] = b.assign("own_w", w.index(b.assign("kept_row", groups + line), at.warp_k // 2 + column))
        self._own["positions"] = b.assign("own_positions", positions.index(row, at.warp_k // 16 + at.thread_in_quad))
        return row

    def begin_iteration(self, next_start: Operand) -> None:
        """Does nothing, since all that this loader reads is in multistage buffers."""

    def multiply(self, sums: Accumulator, stage: Expr, start: Operand) -> None:
        steps = self._shape.warp_k // _SPARSE_STEP
        if steps == 1:
            self._step(sums, stage, None)
            return
        with self._b.loop("step", 0, steps) as step:
            self._step(sums, stage, step)

    def _step(self, sums: Accumulator, stage: Expr, step: Expr | None) -> None:
        b, (x, w, words) = self._b, self._buffers.values()

        def index(buffer: MultistageBuffer) -> Expr:
            own, length = self._own[buffer.tile.name], _SPARSE_STEP // self.columns_per_step[buffer.tile.inner]
            # As an XOR, a step commutes with the tile's swizzles.
            return buffer.at(stage, own if step is None else own ^ step * length)

        kept = b.assign("kept", prim.load_fragments(w.pointer, index(w)))
        positions: Expr = b.assign("positions", load(words.pointer, index(words)))
        if any(words.is_padded.values()):  # Zeros past the weight's end are no valid positions.
            positions = prim.where(positions.eq(0), Literal(FIRST_TWO_COLUMNS, is_hex=True), positions)
        rows = b.assign("x", prim.joined(prim.load_fragments(x.pointer, index(x)), 2))
        b.update(sums, prim.sparse_mma(sums, kept, positions, rows))


def loader_of(problem: Problem, sizes: SizeClass, shape: Configuration) -> OperandLoader:
    if isinstance(problem.weights, Sparse):
        return SparseLoader(problem, problem.weights, sizes, shape)
    return QuantizedLoader(problem, problem.weights, sizes, shape)
