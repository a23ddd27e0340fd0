"""Takes a consumer's weights from the swizzled tiles of stored bytes to `wgmma`'s operand in registers.

`x` stays in shared memory, so `wgmma` fixes the order of columns: thread `t` of a quad has columns `2 * t` and
`2 * t + 1` of every eight. A thread therefore loads just those bytes, one pair of columns at a time.
"""

from fxfuser.core.sizes import quotient
from fxfuser.language.hopper import SLAB, SWIZZLE_ROWS
from fxfuser.language.primitives import LINE_BYTES, QUAD, VECTOR_BYTES, WARP
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, cast, load, masked, prim
from fxfuser.lowering.codegen.render import Binding, Renderer
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.schedules.configuration import WarpgroupConfiguration
from fxfuser.lowering.schedules.matmul.loaders import decoded, in_column_order
from fxfuser.lowering.schedules.matmul.problem import Problem
from fxfuser.lowering.schedules.matmul.tma_operands import STEP, TmaOperands

TILE_N = LINE_BYTES
"""A block's rows of the weight. A stage is then a square of bytes, which is one box in either layout."""
# A thread's elements in each row of one `wgmma`'s operand, and their pairs.
_WIDTH = SLAB // QUAD
_PAIRS = _WIDTH // 2
_QUADS = WARP // QUAD

_Scales = dict[tuple[ir.Load, int], Expr]
"""For each load, and the first column in an iteration that it serves, a vector for each run of each row."""


class RegisterLoader:
    """Loads and dequantizes one thread's weights. Making it adds what comes before the main loop.

    The scales of groups come from global memory one iteration ahead. A consumer issues no copies, so those loads wait
    for nothing else.
    """

    def __init__(
        self,
        b: KernelBuilder,
        problem: Problem,
        operands: TmaOperands,
        sizes: SizeClass,
        shape: WarpgroupConfiguration,
        thread: Expr,
        first_n: Operand,
        first_k: Operand,
    ) -> None:
        self._b, self._problem, self._operands, weights = b, problem, operands, operands.weights
        self._rows, self._runs = shape.warp_n // _QUADS, max(1, SLAB // operands.run)
        self._columns = STEP // shape.warps_k
        self._quad = b.assign("quad", thread % WARP // QUAD)
        self.thread_in_quad = b.assign("thread_in_quad", thread % QUAD)
        # Stored along `n`, a thread's rows are neighbours, so that one load takes them all.
        self._row_step, own = (1, self._quad * self._rows) if operands.is_transposed else (_QUADS, self._quad)
        self._first_row = b.assign("first_row", thread // WARP * shape.warp_n + own)
        self.row = b.assign("row", self._first_row + b.unroll(self._rows) * self._row_step)
        """The thread's rows of the weight, within the block tile."""
        self._find_bytes()
        # Zero bytes may give a weight that is not finite.
        is_cut = quotient(sizes.factored(problem.k.extent), STEP) is None
        self._needs_mask = is_cut and weights.weight is not weights.values.value
        is_padded = quotient(sizes.factored(problem.n.extent), shape.tile_n) is None
        nest = problem.nest(sizes, weights.weight)
        self._renderer, self._scale_renderer = Renderer(b, nest), Renderer(b, nest)
        if any(problem.n in v.variables and problem.k not in v.variables for v in weights.other_values):
            self._renderer.bindings[problem.n] = Binding(b.let("n", first_n + self.row), is_padded)
        for scale in (scale for scale in weights.side_loads if problem.k not in scale.variables):
            self._renderer.variable(scale)
        self._moving = [scale for scale in weights.side_loads if problem.k in scale.variables]
        if self._moving:
            self._find_runs(first_n, is_padded)
        first = self._scales_at(first_k if isinstance(first_k, Expr) else cast(b.index_dtype, first_k), "scale_k")
        self._current = {key: b.accumulator("scale", value) for key, value in first.items()}

    def _find_bytes(self) -> None:
        """Finds where a thread's bytes lie in a stage. In 64 bits nothing wraps, so `_further` is a constant offset."""
        b, first_row, per_byte = self._b, self._first_row, self._operands.weights.values.per_byte
        own_byte, apart = self.thread_in_quad * (2 // per_byte), 2 * QUAD // per_byte
        if self._operands.is_transposed:
            # The swizzle repeats after eight lines, in which a thread has two.
            nth = b.assign("nth", b.unroll(_WIDTH // per_byte))
            line = b.assign("line", own_byte + nth % 2 * (QUAD if per_byte == 2 else 1))
            self._own = b.assign("own_w", line * LINE_BYTES + (first_row ^ line * VECTOR_BYTES))
            further = nth // 2 * (SWIZZLE_ROWS * LINE_BYTES)
        else:
            nth = b.assign("nth", b.unroll(self._rows * _PAIRS))
            byte = b.assign("byte", nth % _PAIRS * apart)
            self._own = b.assign("own_w", first_row * LINE_BYTES + own_byte)
            self._piece = b.assign("piece", byte // VECTOR_BYTES)
            further = nth // _PAIRS * (_QUADS * LINE_BYTES) + byte % VECTOR_BYTES
        self._further = b.assign("further", prim.i64(further))

    def _find_runs(self, first_n: Operand, is_padded: bool) -> None:
        """Gives the scales a vector for each run of each row."""
        b = self._b
        row: Expr = self.row
        self._run_column: Operand = 0
        if self._runs > 1:
            nth = b.assign("nth_run", b.unroll(self._rows * self._runs))
            row = self._first_row + nth // self._runs * self._row_step
            self._run_column = b.assign("run_column", nth % self._runs * self._operands.run)
        self._scale_renderer.bindings[self._problem.n] = Binding(b.let("scale_n", first_n + row), is_padded)

    def _scales_at(self, start: Expr, hint: str) -> _Scales:
        """The loads of the scales for the iteration that begins at column `start`."""
        renderer, found = self._scale_renderer, _Scales()
        for column in range(0, self._columns, max(SLAB, self._operands.run)) if self._moving else ():
            k = self._b.let(hint, start + column + self._run_column)
            renderer.bindings[self._problem.k] = Binding(k, is_padded=True)
            found |= {(scale, column): renderer.expression(scale) for scale in self._moving}
        return found

    def begin_iteration(self, start: Expr) -> None:
        """Issues the loads of the scales for the iteration after the one that begins at column `start`."""
        self._start = self._b.assign("start", start) if self._needs_mask else start
        loads = self._scales_at(self._start + STEP, "next_k")
        self._next = {key: self._b.assign("next_scale", value) for key, value in loads.items()}

    def end_iteration(self) -> None:
        for key, current in self._current.items():
            self._b.update(current, self._next[key])

    def weights(self, tiles: Expr, stage_start: Expr, first_slab: Operand, nth: int) -> Expr:
        """The thread's `nth` 64 columns in this iteration. It has `first_slab` such slabs before them in its stage."""
        b, renderer, (weight, values), column = self._b, self._renderer, self._operands.weights, nth * SLAB
        with renderer.scope():
            piece = (first_slab + nth) * (SLAB // values.per_byte // VECTOR_BYTES)
            renderer.known[values.value] = self._quantized(tiles, stage_start + self._own, piece)
            for scale in self._moving:
                current: Expr = self._current[scale, column if self._operands.run < STEP else 0]
                if self._runs > 1:
                    runs = prim.spread(current, self._rows * self._runs, _WIDTH // self._runs)
                    current = b.assign("scales", prim.joined(runs, self._runs))
                renderer.known[scale] = current
            result = renderer.value(weight)
        if self._needs_mask:
            element = b.assign("element", b.vector(_WIDTH))
            k = b.assign("k", self._start + column + element // 2 * 8 + self.thread_in_quad * 2 + element % 2)
            result = masked(k < b.size(self._problem.k.extent, "k_extent"), result, 0)
        return renderer.named("weights", result)

    def _quantized(self, tiles: Expr, own: Expr, piece: Operand) -> Expr:
        b, values, half = self._b, self._operands.weights.values, self._problem.x.dtype
        if self._operands.is_transposed:
            index = prim.i64(own + piece * (VECTOR_BYTES * LINE_BYTES)) + self._further
            stored = b.assign("stored", prim.transposed(load(tiles, index, self._rows)))
            return decoded(b, values, half, stored, in_column_order)
        index = prim.i64(own + ((self._piece + piece) ^ self._quad) * VECTOR_BYTES) + self._further
        stored = b.assign("stored", load(tiles, index) if values.per_byte == 2 else _rows_of(load(tiles, index, 2)))
        return decoded(b, values, half, stored, _rows_of)


def _rows_of(pairs: Expr) -> Expr:
    return prim.joined(pairs, _PAIRS)
