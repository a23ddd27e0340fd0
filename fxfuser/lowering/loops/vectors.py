"""Finds the accesses that can move a vector of adjacent elements at once, and chooses how wide it is."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxfuser.core.sizes import Size, ceil_div, product, quotient, typical
from fxfuser.language.primitives import VECTOR_BYTES
from fxfuser.lowering import ir
from fxfuser.lowering.ir.index import Axis, Digit, Index, Lookup, Var, axes, image
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.picks import Pick, find_picks, within_vector
from fxfuser.lowering.ops.element import dtype_of

# The cache makes up for a shorter stride, and a tiled transpose gains nothing along a shorter axis.
SHORTEST_AXIS = 8
ELEMENT = "element"
"""The name of the variable that runs along one vector."""


class Step(NamedTuple):
    """How an index moves through a vector: from `first`, by `stride` for each element. No stride means irregularly."""

    first: Index
    stride: Size | None

    def is_multiple_of(self, count: int) -> bool:
        return None not in (
            quotient(scale, count) for scale in (self.first.constant, *(s for _, s in self.first.terms))
        )


@functools.lru_cache(maxsize=1 << 14)
def _step(index: Index, variable: Var, width: int, sizes: SizeClass) -> Step:
    if sizes.multiples:
        first, stride = _step(
            index.resized(sizes.factored), Var(variable.name, sizes.factored(variable.extent)), width, SizeClass()
        )
        if stride is None or isinstance(stride, int):
            return Step(first, stride)
    vector, within = Var("vector", ceil_div(variable.extent, width)), Var(ELEMENT, width)
    split = index.substitute({variable: Index.of(vector) * width + Index.of(within)})
    stride = dict(split.terms).get(within, 0)
    first = split - Index.of(within) * stride
    return Step(first, None if within in first.variables else stride)


@functools.lru_cache(maxsize=1 << 12)
def _peeled_step(index: Index, variable: Var, anchor: Index, sizes: SizeClass) -> Step:
    """The step of `index` in a peeled row, whose vectors start wherever `anchor + variable` is aligned."""
    stride = dict(index.terms).get(variable, 0)
    rest = index - Index.of(variable) * stride
    return Step((rest - anchor).resized(sizes.factored), None if variable in rest.variables else stride)


class Vector:
    """The vector that each thread takes: `width` consecutive values of the loop variable `variable`.

    The first value is a multiple of `width`. With an `anchor`, the sum of the two is instead.
    """

    def __init__(
        self, nest: LoopNest, variable: Var, width: int, anchor: Index | None = None, has_windows: bool = False
    ) -> None:
        self.variable, self.width, self.anchor, self._sizes = variable, width, anchor, nest.sizes
        self.varying: set[ir.Value] = set()
        """The values that differ between a vector's elements."""
        for value in nest.values if width > 1 else ():
            if self._varies(value):
                self.varying.add(value)
        written = {store.buffer for store in nest.stores}
        self._read_only = [load for load in nest.loads if load.buffer not in written]
        self.windowed = {load for load in self._read_only if has_windows and self._is_misaligned(load)}
        """The loads whose elements are adjacent but misaligned, as a norm's weights are beside rows of odd width."""

    @functools.cached_property
    def picks(self) -> dict[ir.Load, Pick]:
        """The loads that are no vector accesses, but whose elements lie at known places in aligned vectors."""
        if self.anchor is not None or quotient(self.variable.extent, self.width) is None:
            return {}
        loads = [load for load in self._read_only if load in self.varying and self.varying.isdisjoint(load.operands)]
        aligned = [load for load in loads if self.is_vector_access(load.index, load.dtype.itemsize)]
        near = (load for load in loads if abs(typical(self.stride(load.index) or 0)) < SHORTEST_AXIS)
        return find_picks((load for load in near if load not in aligned), aligned, self.variable, self.width)

    def _is_misaligned(self, load: ir.Load) -> bool:
        size = load.dtype.itemsize
        is_plain = not load.operands and self.stride(load.index) == 1 and 4 <= size * self.width <= VECTOR_BYTES
        return is_plain and not self.is_vector_access(load.index, size)

    def _varies(self, value: ir.Value) -> bool:
        if isinstance(value, ir.Reduce):
            return self.variable.name == "row"
        if self.variable not in value.variables:
            return False
        if isinstance(value, ir.Scan) or not self.varying.isdisjoint(value.operands):
            return True
        if isinstance(value, ir.InRange) and self.is_vector(value.index, self.width):
            return None in (quotient(self._sizes.factored(n), self.width) for n in (value.start, value.stop) if n)
        return isinstance(value, ir.Indexed) and self.stride(value.index) != 0

    def stride(self, index: Index) -> Size | None:
        """How far `index` moves from one element to the next, or None if that varies."""
        if any(isinstance(atom, Lookup) and atom.value in self.varying for atom in index.atoms()):
            return None
        return self._step(index).stride

    def split(self, index: Index) -> Index | None:
        """`index` as terms of the vector plus terms of its `ELEMENT`, which are constants. None if it is not."""
        if self.anchor is not None or any(isinstance(atom, Lookup) for atom in index.atoms()):
            return None
        element = Var(ELEMENT, self.width)
        split = within_vector(index, self.variable, self.width, Index.of(element))
        return split if all(element not in a.variables or len(a.variables) == 1 for a, _ in split.terms) else None

    def _step(self, index: Index) -> Step:
        if self.anchor is None:
            return _step(index, self.variable, self.width, self._sizes)
        return _peeled_step(index, self.variable, self.anchor, self._sizes)

    def is_vector(self, index: Index, alignment: int) -> bool:
        """Whether `index` picks adjacent elements, and the first lies at a multiple of `alignment`."""
        return self.stride(index) == 1 and self._step(index).is_multiple_of(alignment)

    def is_vector_access(self, index: Index, itemsize: int) -> bool:
        return self.is_vector(index, min(self.width, VECTOR_BYTES // itemsize))


@dataclass(frozen=True)
class Access:
    """A load or store, as the choice of a vector weighs it."""

    index: Index
    itemsize: int
    traffic: int
    """About how many bytes it brings from memory."""
    is_store: bool = False

    @property
    def need_of_vectors(self) -> int:
        """Its traffic, with stores weighted more: the L1 cache joins scalar loads, but not scalar stores."""
        return self.traffic * (4 if self.is_store else 1)


def accesses(nest: LoopNest, variable: Var) -> list[Access]:
    """The loads and stores that move along `variable`."""
    places = [(load.index, load.dtype.itemsize, False) for load in nest.loads]
    places += [(store.index, dtype_of(store.buffer).itemsize, True) for store in nest.stores]
    moving = (place for place in places if variable in place[0].variables)
    return [Access(at, size, size * nest.sizes.estimate(_elements(at)), is_store) for at, size, is_store in moving]


def _elements(index: Index) -> Size:
    footprint = image(index)
    return footprint.numel if footprint else product(variable.extent for variable in index.variables)


def steps_by_one(index: Index, variable: Var) -> bool:
    """Whether neighbours along `variable` are neighbours in memory."""
    units = (atom for atom, scale in index.terms if scale in (1, -1))
    return any(a == variable or (isinstance(a, Digit) and a.unit == 1 and steps_by_one(a.of, variable)) for a in units)


def contiguous_traffic(accesses: Iterable[Access], variable: Var) -> int:
    return sum(access.traffic for access in accesses if steps_by_one(access.index, variable))


def crossing_axis(index: Index, variable: Var) -> Axis | None:
    """The digit in which `index` steps by one, if it takes long strides where `variable` steps by one."""
    digits = axes(index) or ()
    if any(a.variable == variable and a.unit == 1 and abs(typical(a.stride)) >= SHORTEST_AXIS for a in digits):
        return next((axis for axis in digits if axis.stride == 1 and typical(axis.extent) >= SHORTEST_AXIS), None)
    return None


def _widest(moving: Sequence[Access]) -> int:
    """The width of a 16-byte vector of the type that has most traffic."""
    by_size: Counter[int] = Counter()
    for access in moving:
        by_size[access.itemsize] += access.traffic
    width = VECTOR_BYTES // max(by_size, key=lambda size: (by_size[size], -size), default=VECTOR_BYTES)
    # Wider types take several accesses a thread, and more than two of them coalesce badly.
    return min(width, 2 * VECTOR_BYTES // max((s for s in by_size if 8 * by_size[s] > by_size.total()), default=1))


def _scalar_accesses(vector: Vector, moving: Sequence[Access]) -> list[Access]:
    found = [a for a in moving if vector.stride(a.index) != 0 and not vector.is_vector_access(a.index, a.itemsize)]
    picked = {load.index for load in vector.picks} if found else ()
    return [access for access in found if access.is_store or access.index not in picked]


def _serves(vector: Vector, moving: Sequence[Access]) -> bool:
    unserved = sum(access.need_of_vectors for access in _scalar_accesses(vector, moving))
    return 2 * unserved <= sum(access.need_of_vectors for access in moving)


def choose_vector(
    nest: LoopNest, variable: Var, most: int = VECTOR_BYTES, moving: Sequence[Access] | None = None
) -> Vector:
    """The widest vector that keeps most traffic aligned. By default, `moving` is every access along `variable`."""
    moving = accesses(nest, variable) if moving is None else moving
    width = _widest(moving)
    while width > 1:
        if width <= min(most, nest.sizes.estimate(variable.extent)):
            vector = Vector(nest, variable, width)
            if _serves(vector, moving):
                return vector
        width //= 2
    return Vector(nest, variable, 1)


def peeled_vector(nest: LoopNest, column: Var, most: int | None, has_windows: bool = False) -> Vector | None:
    """A vector that starts where a row's heaviest access is first aligned; None unless most traffic is too."""
    moving = accesses(nest, column)
    starts = ((access.index - Index.of(column), access) for access in moving)
    plain = [
        (s, a) for s, a in starts if all(column not in t.variables and not isinstance(t, Lookup) for t in s.atoms())
    ]
    if not plain:
        return None
    anchor = max(plain, key=lambda pair: pair[1].need_of_vectors)[0]
    vector = Vector(nest, column, min(_widest(moving), most or VECTOR_BYTES), anchor, has_windows)
    if most is None and vector.width > 4 and len(_scalar_accesses(vector, moving)) - len(vector.windowed) > 1:
        # A warp's scalar load passes through as many cache lines as its vectors span.
        vector = Vector(nest, column, 4, anchor, has_windows)
    return vector if vector.width > 1 and _serves(vector, moving) else None
