"""Gets the scales and zero points of a thread's weights to it without a wait for global memory.

Loads return in order. One that is issued among the copies would wait for them all, and leave nothing in flight.
"""

from collections.abc import Mapping

from fxfuser.core.sizes import quotient
from fxfuser.language.primitives import QUAD, WARP
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.expressions import Expr, Operand, load
from fxfuser.lowering.codegen.render import Binding, Renderer, repeats_after
from fxfuser.lowering.ir.index import Var
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.schedules.configuration import Configuration
from fxfuser.lowering.schedules.matmul.multistage import LEAST_COPY_BYTES, BlockTile, MultistageBuffer
from fxfuser.lowering.schedules.matmul.problem import Problem, Quantized
from fxfuser.lowering.schedules.matmul.quantized_values import by_groups


class ScaleLoader:
    """Loads scales and zero points.

    Those of a whole row stay in registers. Those of a group get a multistage buffer if they can be copied as vectors,
    and are otherwise loaded into registers one iteration ahead.
    """

    def __init__(self, problem: Problem, weights: Quantized, sizes: SizeClass, shape: Configuration) -> None:
        self._problem, self._shape, self._sizes = problem, shape, sizes
        self._fixed = [scale for scale in weights.side_loads if not self._moves(scale)]
        moving = [scale for scale in weights.side_loads if self._moves(scale) and not scale.operands]
        self.tiles: dict[ir.Load, BlockTile] = {}
        self.columns_per_step: dict[Var, int] = {}
        for scale in (scale for scale in moving if problem.n in scale.variables):
            self._try_a_block_tile(scale)
        self._ahead = [scale for scale in moving if scale not in self.tiles]

    def _moves(self, load: ir.Load) -> bool:
        """Whether a thread needs other values of `load` in each iteration. A table of shifts only repeats."""
        k, width = self._problem.k, self._shape.warp_k // QUAD
        atoms = [atom for atom, _ in load.index.terms if k in atom.variables]
        repeats = not load.operands and all(atom.variables == {k} and repeats_after(width, atom) for atom in atoms)
        return k in load.variables and not repeats

    def _try_a_block_tile(self, scale: ir.Load) -> None:
        shape, n, itemsize = self._shape, self._problem.n, scale.dtype.itemsize
        value, group, size = by_groups(scale, self._problem.k, shape.tile_k)
        if size < shape.warp_k // QUAD:
            return
        name, nest = f"scale{len(self.tiles) or ''}", self._problem.nest(self._sizes, value)
        lengths = {n: shape.tile_n, group: shape.tile_k // size}
        for outer, inner in ((n, group), (group, n)):
            for width in (count // itemsize for count in (16, 8, LEAST_COPY_BYTES) if count >= itemsize):
                is_whole = quotient(self._sizes.factored(inner.extent), width) is not None
                fits = width <= lengths[inner] <= width * shape.warps * WARP
                if is_whole and fits and Vector(nest, inner, width).is_vector_access(value.index, itemsize):
                    rows, columns = lengths[outer], lengths[inner]
                    self.tiles[scale] = BlockTile(name, value, outer, rows, inner, columns, widest=width)
                    self.columns_per_step[group] = size
                    return

    def prepare(
        self, renderer: Renderer, buffers: Mapping[str, MultistageBuffer], row: Expr, column: Expr, first_k: Operand
    ) -> None:
        """Adds what comes before the main loop. `row` and `column` are the thread's, within the block tile."""
        self._renderer, self._column, self._staged, b = renderer, column, {}, renderer.b
        renderer.bindings[self._problem.k] = Binding(column, is_padded=False)
        for scale in self._fixed:
            renderer.variable(scale)
        for scale, tile in self.tiles.items():
            is_transposed = tile.inner == self._problem.n
            size = self.columns_per_step[tile.outer if is_transposed else tile.inner]
            group = column // size if size < self._shape.tile_k else 0
            index = tile.index(group, row) if is_transposed else tile.index(row, group)
            self._staged[scale] = buffers[tile.name], b.assign(f"own_{tile.name}", index)
        self._bind_k("k", first_k)
        self._current = {s: b.accumulator(renderer.hint(s), renderer.expression(s)) for s in self._ahead}

    def _bind_k(self, hint: str, start: Operand) -> None:
        if self._ahead:
            k = self._renderer.b.let(hint, start + self._column)
            self._renderer.bindings[self._problem.k] = Binding(k, is_padded=True)

    def load_next(self, start: Operand) -> None:
        """Issues the loads for the next iteration, which begins at column `start`."""
        renderer = self._renderer
        self._bind_k("next_k", start)
        self._next = {s: renderer.b.assign(f"next_{renderer.hint(s)}", renderer.expression(s)) for s in self._ahead}

    def take(self, stage: Expr) -> None:
        """Makes this iteration's scales known to the renderer."""
        b, known = self._renderer.b, self._renderer.known
        known.update(self._current)
        for scale, (buffer, index) in self._staged.items():
            known[scale] = b.assign(buffer.tile.name, load(buffer.pointer, buffer.at(stage, index)))

    def advance(self) -> None:
        for scale, current in self._current.items():
            self._renderer.b.update(current, self._next[scale])
