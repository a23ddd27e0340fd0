"""The pointwise schedule: one flat loop in the order of its stores, a few vectors to a thread."""

import math
from dataclasses import dataclass

from fxfuser.core.sizes import Size, ceil_div, common_factor, derived, quotient, typical
from fxfuser.language.primitives import VECTOR_BYTES
from fxfuser.language.target import Target
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, as_expr
from fxfuser.lowering.codegen.render import Binding, Renderer, repeats_after
from fxfuser.lowering.ir.index import Digit, Index, Var
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.reindex import reindexed
from fxfuser.lowering.loops.vectors import Vector, accesses, choose_vector
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.ops.element import column
from fxfuser.lowering.schedules.base import DEFAULT_THREADS, SMALL_WORK, Choices, counted
from fxfuser.lowering.schedules.registers import live_registers
from fxfuser.lowering.schedules.scatter import widest_vector

_BYTES_IN_FLIGHT = 16
_MOST_ELEMENTS = 16
# For one thread, in the op table's units. Past it memory is no limit, and more elements only slow the compiler.
_MOST_ARITHMETIC = 2048
_PERIODIC_UNROLL = 2
_LONGEST_PERIOD = 1 << 14
_BYTES_FOR_AN_OP = 2
_FEWEST_REPEATING_OPS = 8
_SHORTEST_ROW = 256
_PLANES = 8
_LEAST_TAPS, _MOST_TAPS = 4, 80
_LEAST_ACROSS_PLANES = 1 << 20


@dataclass(frozen=True)
class Pointwise:
    """Gives each thread `unroll` vectors of a flat loop."""

    nest: LoopNest
    threads: int
    vector: Vector
    unroll: int
    period: Size = 0
    """If not zero, a thread's vectors lie a multiple of this apart, so operands with this period are loaded once."""
    interleaved: Size = 1
    """How many blocks interleave their vectors, so that those lie a whole number of periods apart."""
    name = "pointwise"
    shared_buffers = ()
    cluster = 1
    register_limits = ()

    @property
    def nests(self) -> tuple[LoopNest, ...]:
        return (self.nest,)

    @property
    def per_block(self) -> int:
        return self.threads * self.unroll * self.vector.width

    @property
    def blocks(self) -> Size:
        return ceil_div(self.nest.elements, self.per_block * self.interleaved) * self.interleaved

    @property
    def registers(self) -> int:
        return live_registers(self.nest, self.nest.roots, self.vector, self.unroll)

    def describe(self) -> str:
        return f"{counted(self.nest.elements, 'element')}, {self.unroll * self.vector.width} to a thread"

    def _bind(self, b: KernelBuilder, block: Operand, thread: Expr, length: Expr | None) -> Binding:
        """This thread's elements. Neighbouring threads take neighbouring vectors."""
        width, span = self.vector.width, self.threads * self.vector.width
        is_padded = length is not None or quotient(self.nest.elements, self.per_block * self.interleaved) is None
        start = block * self.per_block
        if not self.period:
            i = b.assign("i", start + b.unroll(self.unroll) * span + thread * width)
            return Binding(i, is_padded, stop=length, cuts_vectors=None if length is None else True)
        if self.interleaved != 1:
            group = b.size(self.interleaved, "group")
            start = block // group * group * self.per_block + block % group * span
        first = b.assign("first", start + thread * width)
        i = b.assign("i", first + b.unroll(self.unroll) * b.size(span * self.interleaved, "stride"))
        return Binding(i, is_padded, period=self.period, first=first)

    def _prepare(self, renderer: Renderer) -> None:
        """Lets a subclass compute values before the stores do."""

    def build(self, b: KernelBuilder, block: Operand, thread: Expr, length: Expr | None = None) -> None:
        """Adds its statements. A `length` takes the place of the nest's own extent."""
        nest, renderer = self.nest, Renderer(b, self.nest, self.vector)
        renderer.bindings[nest.outer] = binding = self._bind(b, block, thread, length)
        self._prepare(renderer)
        if nest.elements != 1:
            renderer.stores(nest.stores)
            return
        # The loop variable has dropped out of every index, and with it the mask.
        for store in nest.stores:
            renderer.variable(store.value)
        if any(store.op.updates_in_place for store in nest.stores):
            b.barrier()
        for store in nest.stores:
            renderer.store(store, only=as_expr(binding.position).eq(0))


def schedule_pointwise(nest: LoopNest, target: Target, choices: Choices) -> Pointwise:
    arithmetic = sum(OPS[node.target].cost for node, _, value in nest.evaluations if not isinstance(value, ir.Load))
    affordable, count = max(1, _MOST_ARITHMETIC // max(1, arithmetic)), nest.sizes.estimate(nest.outer.extent)
    vector = choose_vector(
        nest, nest.outer, min(affordable, widest_vector(nest, target), choices.width or VECTOR_BYTES)
    )
    streams = [a for a in accesses(nest, nest.outer)[: len(nest.loads)] if a.traffic * 4 > count * a.itemsize]
    in_flight, threads = (
        max(1, sum(access.itemsize for access in streams)) * vector.width,
        choices.threads or DEFAULT_THREADS,
    )
    # More loads in flight hide latency, once there are enough threads to fill the GPU.
    most = max(1, min(affordable, count // target.resident_threads) // vector.width)
    if choices == Choices(choices.threads) and (across := _across_planes(nest, vector, threads)):
        return across
    # A scatter counts each element, also where all its operands repeat.
    if not nest.scatters and (period := _period(nest, vector, in_flight // vector.width)):
        unroll, span = choices.unroll or min(_PERIODIC_UNROLL, 1 << most.bit_length() - 1), threads * vector.width
        shared = math.gcd(span, typical(common_factor(nest.sizes.factored(period), span)))
        if unroll > 1:
            return Pointwise(nest, threads, vector, unroll, period, derived("//", period, shared))
    unroll = 1
    while in_flight * unroll < _BYTES_IN_FLIGHT and 2 * unroll <= min(most, _MOST_ELEMENTS // vector.width):
        unroll *= 2
    return Pointwise(nest, threads, vector, choices.unroll or unroll)


def _across_planes(nest: LoopNest, vector: Vector, threads: int) -> Pointwise | None:
    """Gives each thread one place in several planes, if each element of a vector would need divisions of its own.

    So it is for pooling over planes of odd width. The thread then finds its taps in a plane only once.
    """
    irregular = [load for load in nest.loads if vector.stride(load.index) is None and load not in vector.picks]
    count, unroll = nest.outer.extent, _PLANES if len(irregular) * _PLANES <= _MOST_TAPS else _PLANES // 2
    if len(irregular) < _LEAST_TAPS or nest.scatters or not isinstance(count, int) or count < _LEAST_ACROSS_PLANES:
        return None
    periods = {typical(digit.unit * digit.base) for digit in _digits(nest) if digit.base is not None}
    for period in sorted(periods, reverse=True):
        found = Pointwise(
            nest, threads, Vector(nest, nest.outer, 1), unroll, period, period // math.gcd(threads, period)
        )
        if typical(found.blocks) * found.per_block < 1.2 * count:
            return found
    return None


def _digits(nest: LoopNest) -> list[Digit]:
    indices = (value.index for value in nest.values if isinstance(value, ir.Indexed))
    atoms = dict.fromkeys(atom for index in indices for atom in index.atoms())
    return [atom for atom in atoms if isinstance(atom, Digit) and atom.of == Index.of(nest.outer)]


def _period(nest: LoopNest, vector: Vector, stream_bytes: int) -> Size:
    """The period with which some operands or arithmetic repeat, if they cost more than the other loads. Or zero."""

    def repeating_bytes(period: Size) -> int:
        loads = (load for load in nest.loads if load in vector.varying and not load.operands)
        repeating = (load for load in loads if all(repeats_after(period, atom) for atom, _ in load.index.terms))
        return sum(load.dtype.itemsize for load in repeating) + _BYTES_FOR_AN_OP * _repeating_ops(nest, vector, period)

    periods = [digit.unit * digit.base for digit in _digits(nest) if digit.base is not None]
    short = [period for period in periods if (nest.sizes.highest(period) or math.inf) <= _LONGEST_PERIOD]
    best = max(short, key=repeating_bytes, default=0)
    return best if best and repeating_bytes(best) > stream_bytes else 0


def _repeating_ops(nest: LoopNest, vector: Vector, period: Size) -> int:
    """How many ops each element spends on its position alone, as for an interpolation's weights. Few count as none."""
    repeating: set[ir.Value] = set()
    for value in nest.values:
        terms = value.index.terms if isinstance(value, ir.Indexed) else ()
        is_periodic = all(repeats_after(period, atom) for atom, _ in terms) and repeating.issuperset(value.operands)
        if is_periodic and not isinstance(value, ir.Load):
            repeating.add(value)
    count = sum(value in vector.varying if vector.width > 1 else bool(value.variables) for value in repeating)
    return count if count >= _FEWEST_REPEATING_OPS else 0


def as_rows(nest: LoopNest) -> LoopNest | None:
    """`nest` as a loop over rows, if a flat loop's vectors would straddle their ends. Otherwise None."""
    count, sizes = nest.outer.extent, nest.sizes
    if typical(count) < SMALL_WORK or nest.scatters:
        return None
    lengths = (digit.base if digit.unit == 1 else digit.unit for digit in _digits(nest))
    length = min(filter(None, lengths), key=typical, default=None)
    if length is None or typical(length) < _SHORTEST_ROW or quotient(sizes.factored(length), 4) is not None:
        return None
    if (rows := quotient(count, length)) is None:
        return None
    row = Var("row", rows)
    return reindexed(nest, {nest.outer: Index.of(row) * length + Index.of(column(length))}, row)
