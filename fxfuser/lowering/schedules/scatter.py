"""The scatter schedule, which combines the elements that go to one place before they reach global memory.

Atomics on one cache line run one after another, so a popular place would hold up the whole GPU. An element can be
stopped at two levels on its way there:

- A thread walks down one column of several rows, and keeps a total for as long as the place stays the same.
- A block keeps totals in shared memory: of all the destination if that is small, and else of the places that repeat.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from fxfuser.core.sizes import Size, ceil_div, least, product, quotient, typical
from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import COMBINERS, NO_KEY, VECTOR_BYTES, WARP, has_vector_atomics
from fxfuser.language.target import Target
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Call, Expr, Literal, Operand, load, prim, width_and_mask
from fxfuser.lowering.codegen.render import Binding, Renderer, typed_literal
from fxfuser.lowering.codegen.statements import SharedBuffer
from fxfuser.lowering.ir import Store, Unsupported
from fxfuser.lowering.ir.index import Digit, Index
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.ops.element import identity
from fxfuser.lowering.schedules.base import Choices, counted, divided_up
from fxfuser.lowering.schedules.reducers import combined
from fxfuser.lowering.schedules.registers import live_registers

_THREADS = 512
_UNROLL = 2
_MOST_ITERATIONS = 32
_FEWEST_ELEMENTS = 1 << 12
# For each thread of a block: the slots of a cache, and the bytes of a destination that is kept whole.
_SLOTS = 2
_WHOLE_BYTES = 64
# Keeps a thread's padded positions within 32 bits.
_WIDEST_BAND = 1 << 18
_PLACE_LIMIT = 2**31
# With this many atomics on each element of the destination, they take longer than a kernel of their own would.
_CONTENDED = 512
_NOWHERE = Literal(NO_KEY, is_hex=True)


def _kind(store: Store) -> str | None:
    """How a store combines with what is in memory; None if it does not."""
    value = store.value
    return value.kind if isinstance(value, ir.Scattered) and value.kind in COMBINERS else None


@dataclass(frozen=True)
class _BlockTotals:
    """A block's totals for one scatter: `slots` vectors. Unless they hold the whole destination, they are a cache."""

    store: Store
    kind: str
    width: int
    slots: int
    is_whole: bool

    @functools.cached_property
    def buffers(self) -> tuple[SharedBuffer, ...]:
        tags = () if self.is_whole else (SharedBuffer(name, DType.u32, self.slots) for name in ("owners", "askers"))
        return SharedBuffer("totals", self.store.value.dtype, self.slots * self.width), *tags

    @property
    def start(self) -> Expr:
        """The value that changes no total. For a sum of floats that is -0.0."""
        dtype = self.store.value.dtype
        return typed_literal(ir.constant(-0.0, dtype) if self.kind == "sum" else identity(self.kind, dtype))


class _ScatterBuilder:
    """Builds the statements that take one scatter's elements through both levels."""

    def __init__(self, b: KernelBuilder, plan: _BlockTotals, thread: Expr, threads: int, unroll: int) -> None:
        self.b, self.plan, self.threads = b, plan, threads
        self.out = b.pointer(plan.store.buffer, plan.width)
        self.totals, *self.tags = map(b.shared, plan.buffers)
        self.thread = b.as_u32(thread)
        self.held_place = b.accumulator("held_place", prim.spread(prim.u32(_NOWHERE), unroll, 1))
        self.held = b.accumulator("held", prim.spread(plan.start, unroll, plan.width))

    def _scatter(self, pointer: Expr, place: Expr, value: Expr, mask: Expr) -> Call:
        return prim.scatter(self.plan.kind, pointer, place, value, *width_and_mask(self.plan.width, mask))

    def clear(self) -> None:
        b, plan = self.b, self.plan
        with b.loop("start", 0, plan.slots, self.threads) as start:
            slot = b.assign("slot", start + self.thread)
            exists = b.assign("exists", slot < plan.slots)
            b.store(self.totals, slot * plan.width, plan.start, plan.width, exists)
            for tags in self.tags:
                b.store(tags, slot, prim.u32(_NOWHERE), 1, exists)

    def take(self, place: Expr, value: Expr) -> None:
        """Adds `value` to the thread's total, or passes that on and starts another."""
        b, plan, held, held_place = self.b, self.plan, self.held, self.held_place
        is_same = b.assign("is_same", place.eq(held_place))
        leaves = b.assign("leaves", ~is_same & held_place.ne(_NOWHERE))
        if plan.is_whole:
            b.do(self._scatter(self.totals, held_place, held, leaves))
        else:
            slot = b.assign("slot", held_place // plan.width % plan.slots)
            is_cached = b.assign("is_cached", prim.claim(*self.tags, slot, held_place, leaves))
            b.do(self._scatter(self.out, held_place, held, leaves & ~is_cached))
            b.do(self._scatter(self.totals, slot * plan.width, held, is_cached))
        b.update(held, prim.where(is_same, combined(plan.kind, held, value), value))
        b.update(held_place, place)

    def flush(self) -> None:
        """Sends the block's totals to global memory, but for those that nothing has reached."""
        b, plan = self.b, self.plan
        with b.loop("start", 0, plan.slots, self.threads) as start:
            slot = b.assign("slot", start + self.thread)
            exists = b.assign("exists", slot < plan.slots)
            total = b.assign("total", load(self.totals, slot * plan.width, plan.width, exists))
            if plan.is_whole:
                bits = plan.store.value.dtype.unsigned
                differs = prim.bitcast(total, bits).ne(prim.bitcast(plan.start, bits))
                place = slot * plan.width
                is_used = prim.reduce_vector("max", differs) if plan.width > 1 else differs
            else:
                place = b.assign("place", load(self.tags[0], slot, 1, exists))
                is_used = place.ne(_NOWHERE)
            b.do(self._scatter(self.out, place, total, exists & b.assign("is_used", is_used)))


@dataclass(frozen=True)
class Scatter:
    """Cuts a flat loop into bands of whole rows. A thread takes the same vector of several neighbouring bands."""

    nest: LoopNest
    threads: int
    vector: Vector
    unroll: int
    """How many runs of bands a thread walks at once, each with a total of its own."""
    band: Size
    """The vectors in a band."""
    iterations: Size
    """The bands in a run."""
    totals: tuple[_BlockTotals, ...]
    name = "scatter"
    cluster = 1
    register_limits = (32, 40, 64)

    @property
    def nests(self) -> tuple[LoopNest, ...]:
        return (self.nest,)

    @property
    def _run(self) -> Size:
        """The elements in a run of bands."""
        return self.iterations * self.band * self.vector.width

    @property
    def blocks(self) -> Size:
        return ceil_div(ceil_div(self.nest.elements, self._run * self.unroll) * self.band, self.threads)

    @property
    def shared_buffers(self) -> list[SharedBuffer]:
        return [buffer for totals in self.totals for buffer in totals.buffers]

    @property
    def registers(self) -> int:
        held = sum(1 + self.vector.width * each.store.value.dtype.itemsize // 4 for each in self.totals)
        return live_registers(self.nest, self.nest.roots, self.vector, self.unroll) + self.unroll * held

    def describe(self) -> str:
        kept = "all places" if all(totals.is_whole for totals in self.totals) else "the places that repeat"
        return f"{counted(self.nest.elements, 'element')}; a block keeps totals of {kept}"

    def build(self, b: KernelBuilder, block: Operand, thread: Expr) -> None:
        nest, renderer, width = self.nest, Renderer(b, self.nest, self.vector), self.vector.width
        scatters = [_ScatterBuilder(b, totals, thread, self.threads, self.unroll) for totals in self.totals]
        for scatter in scatters:
            scatter.clear()
        b.barrier()
        band, run, step = b.size(self.band, "band"), b.size(self._run, "run"), b.size(self.band * width, "step")
        number = b.assign("number", block * self.threads + thread)
        first = b.assign("first", (number // band * self.unroll + b.unroll(self.unroll)) * run + number % band * width)
        stop = b.assign("stop", prim.minimum(first + run, b.size(nest.elements, "elements")))
        b.comment("The last iteration has no elements, and passes on what the threads still hold.")
        with b.loop("start", 0, b.size(self._run + 1, "end"), step) as start, renderer.scope():
            i = b.assign("i", first + start)
            renderer.bindings[nest.outer] = Binding(i, is_padded=True, stop=stop, cuts_vectors=False)
            renderer.issue_loads(nest.roots)
            for scatter in scatters:
                store = scatter.plan.store
                renderer.value(store.value)
                value, live = renderer.variable(store.value), renderer.mask([nest.outer], per_element=False)
                place = prim.where(live, b.as_u32(renderer.typed_index(store.index)), _NOWHERE)
                scatter.take(b.assign("place", place), value)
            renderer.stores(store for store in nest.stores if not _kind(store))
        b.barrier()
        for scatter in scatters:
            scatter.flush()


def schedule_scatter(nest: LoopNest, target: Target, choices: Choices) -> Scatter | None:
    """The schedule of a flat loop with scatters that combine. None if it has none, or is too short to gain."""
    sizes, stores = nest.sizes, [(store, kind) for store in nest.stores if (kind := _kind(store))]
    if not stores or sizes.estimate(nest.elements) < _FEWEST_ELEMENTS:
        return None
    # A place is held in 32 bits. Without `is_wide`, a call checks that symbolic ones fit.
    highs = [store.index.high for store, _ in stores]
    if any(high >= _PLACE_LIMIT if isinstance(high, int) else sizes.is_wide for high in highs):
        return None
    vector, threads = _vector(nest, stores, target, choices), choices.threads or _THREADS
    unroll = choices.unroll or _UNROLL * (1 + (vector.width == 1))
    row = ceil_div(_row_length(nest, stores[0][0].index), vector.width)
    band = least(row * divided_up(WARP, max(1, typical(row))), _WIDEST_BAND)
    # As few blocks as keep memory busy, since each sends its own totals.
    wanted = ceil_div(nest.elements, vector.width * unroll * target.resident_threads // 2)
    iterations = least(wanted, ceil_div(nest.elements, band * vector.width * unroll), _MOST_ITERATIONS)
    totals = tuple(_block_totals(nest, *each, vector.width, max(1, threads // len(stores))) for each in stores)
    return Scatter(nest, threads, vector, unroll, band, iterations, totals)


def _vector(nest: LoopNest, stores: Sequence[tuple[Store, str]], target: Target, choices: Choices) -> Vector:
    """The widest vector that one atomic takes. Failing that a single element, so that a warp's places adjoin."""
    if all(has_vector_atomics(kind, store.value.dtype, target.capability) for store, kind in stores):
        widest = min(VECTOR_BYTES // DType.f32.itemsize, choices.width or VECTOR_BYTES)
        for width in (width for width in (4, 2) if width <= widest):
            vector = Vector(nest, nest.outer, width)
            is_even = quotient(nest.sizes.factored(nest.elements), width) is not None
            if is_even and all(vector.is_vector(store.index, width) for store, _ in stores):
                return vector
    return Vector(nest, nest.outer, 1)


def _row_length(nest: LoopNest, index: Index) -> Size:
    """After how many elements of the loop the part of `index` that does not come from data repeats."""
    digits = (atom for atom, _ in index.terms if isinstance(atom, Digit) and atom.of == Index.of(nest.outer))
    length: Size = 1
    for digit in sorted(digits, key=lambda digit: typical(digit.unit)):
        if digit.unit == length and digit.base is not None:
            length *= digit.base
    return length


def _block_totals(nest: LoopNest, store: Store, kind: str, width: int, threads: int) -> _BlockTotals:
    """The totals of a scatter that gets as much shared memory as `threads` threads have."""
    extent = nest.sizes.highest(store.index.high + 1)
    if extent is not None and extent * store.value.dtype.itemsize <= threads * _WHOLE_BYTES:
        return _BlockTotals(store, kind, width, divided_up(extent, width), is_whole=True)
    # An odd count spreads places that lie a power of two apart.
    return _BlockTotals(store, kind, width, threads * _SLOTS - 1, is_whole=False)


def check_contention(nests: Sequence[LoopNest]) -> None:
    """Refuses a reduction that scatters many elements to few places. Its threads would each send their own."""
    for store in (store for nest in nests if nest.columns for store in nest.stores if _kind(store)):
        sent = typical(product(variable.extent for variable in store.variables))
        places = typical(product(atom.high + 1 for atom, _ in store.index.terms))
        if sent >= max(_FEWEST_ELEMENTS, _CONTENDED * places):
            raise Unsupported(
                f"{store.op.name} sends many elements to few places, which a reduction cannot add up first"
            )
