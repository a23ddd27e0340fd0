"""What follows a matmul's main loop: adding up partial results, and the epilogue."""

from collections.abc import Mapping

from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, load
from fxfuser.lowering.codegen.render import Renderer
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.schedules.matmul.problem import Problem

RESULT_WIDTH = 4


def sum_of(b: KernelBuilder, pointer: Expr, index: Expr, count: int, distance: int, only: Expr | None) -> Expr:
    """Adds up `count` partial results that lie `distance` apart, in order, so that every run has the same bits."""

    def partial(number: Operand) -> Expr:
        return load(pointer, index + number * distance, RESULT_WIDTH, only)

    if count <= 2:
        return b.assign("total", partial(0) if count == 1 else partial(0) + partial(1))
    total = b.accumulator("total", partial(0))
    with b.loop("other", 1, count) as other:
        b.update(total, total + partial(other))
    return total


class ResultRenderer(Renderer):
    """Renders a matmul's epilogue, in vectors along `n`."""

    def __init__(self, b: KernelBuilder, problem: Problem, epilogue: LoopNest) -> None:
        super().__init__(b, epilogue, Vector(epilogue, problem.n, RESULT_WIDTH))
        self._problem, self._epilogue = problem, epilogue
        written = {storage for store in epilogue.stores for storage in store.buffer.storages}
        self._overwritten = [value for value in epilogue.loads if not written.isdisjoint(value.buffer.storages)]

    def load_early(self) -> None:
        """Issues the loads that need only the variables bound so far, so that the main loop hides their wait."""
        for value in self._epilogue.loads:
            if not value.operands and value not in self._overwritten and value.variables <= self.bindings.keys():
                self.variable(value)

    def finish(self, totals: Mapping[ir.Product, Expr], only: Expr | None) -> None:
        """Builds the epilogue, with `totals` as the products, in the threads where `only` holds."""
        problem = self._problem
        self.known.update(totals)
        # Only the thread that updates an element may read it, though others can have the same address.
        for value in self._overwritten:
            self.known[value] = self.named(self.hint(value), self.load(value, (problem.m, problem.n), only))
        self.stores(self._epilogue.stores, only)
