"""Finds what a visit asks of the caches and of memory, by following one warp's addresses."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fxfuser.core.sizes import typical
from fxfuser.language.primitives import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP
from fxfuser.language.target import Target
from fxfuser.lowering import ir
from fxfuser.lowering.ir.index import Index, Lookup, Var, image
from fxfuser.lowering.loops.traffic import evaluate
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.timing.visits import Known, Visit
from fxfuser.partition.graph import Node

# A buffer this small stays in each multiprocessor's L1 cache.
_L1_BYTES = 64 << 10
_PARTIAL_STORE = 2.2
# Data is taken to be random. Any large odd number scatters neighbours.
_SCRAMBLE = 2_654_435_761

_Place = ir.Load | ir.Store


class Demand(NamedTuple):
    """What a visit's loads of one buffer need, or its stores to one."""

    buffer: Node
    is_store: bool
    accesses: float
    """The instructions, counted for each thread."""
    lines: float
    """The requests to a multiprocessor's L1 cache, which serves one line in a cycle."""
    cache_bytes: float
    """What passes through the L2 cache, in whole sectors."""
    distinct_bytes: float
    is_random: bool


class _Access(NamedTuple):
    address: Index
    elements: int
    """How many adjacent elements one instruction moves, or zero if each element of a vector has its own."""


def demands(visit: Visit, known: Known, target: Target) -> Iterator[Demand]:
    """What `visit` needs for each buffer that it loads, and for each that it stores."""
    loads = [value for value in visit.values if isinstance(value, ir.Load) and value not in visit.on_chip]
    places: dict[tuple[Node, bool], list[_Place]] = defaultdict(list)
    accessed: list[_Place] = [*loads, *visit.stores]
    for place in accessed:
        places[place.buffer, isinstance(place, ir.Store)].append(place)
    for (buffer, is_store), found in places.items():
        itemsize, indices = buffer.tensor.dtype.itemsize, dict.fromkeys(place.index for place in found)
        is_random = any(map(_has_lookup, indices))
        spanned = known(buffer.layout.span) * itemsize
        distinct = min(spanned, sum(_spanned_bytes(index, itemsize, known) for index in indices))
        if visit.vector:
            accesses, lines, moved = _per_element(visit, visit.vector, found, itemsize)
            # The pieces of a `cat` are each loaded for only some of the elements.
            is_guarded = all(isinstance(place, ir.Load) and place.guard for place in found) and not is_random
            count = min(visit.elements, len(found) * spanned / itemsize) if is_guarded else visit.elements
            accesses, lines, moved = accesses * visit.elements, lines * count, moved * count
        else:
            moved = min(len(indices) * visit.elements * itemsize, np.inf if is_random else distinct)
            accesses, lines = moved / VECTOR_BYTES, moved / LINE_BYTES
        distinct = min(distinct, moved if is_random or distinct == spanned else 2 * moved)
        if spanned <= _L1_BYTES and not is_store:
            moved = min(moved, spanned * target.multiprocessors)
        yield Demand(buffer, is_store, accesses, lines, moved, distinct, is_random)


def _per_element(visit: Visit, vector: Vector, places: list[_Place], itemsize: int) -> tuple[float, float, float]:
    """The instructions, the lines and the L2 cache's bytes that each element needs for these accesses to a buffer."""
    accesses: dict[_Access, None] = {}
    for place in places:
        stride = vector.stride(place.index)
        if stride == 0 or place in vector.windowed or (stride == 1 and vector.is_vector_access(place.index, itemsize)):
            accesses[_Access(place.index, vector.width if stride else 1)] = None
        elif isinstance(place, ir.Load) and place in vector.picks:
            accesses.update((_Access(*piece), None) for piece in vector.picks[place].pieces)
        else:
            accesses[_Access(place.index, 0)] = None
    warp = vector.variable, vector.width, visit.threads, visit.across
    touched = [_touched(access, itemsize, *warp) for access in accesses]
    if isinstance(places[0], ir.Store):
        # The L1 cache joins what a warp loads, but each store goes on to the L2 cache, and a part of a sector slowly.
        sectors: float = sum(each.requests for each in touched)
        sectors *= _PARTIAL_STORE if sectors * SECTOR_BYTES > 2 * WARP * vector.width * itemsize * len(places) else 1
    else:
        sectors = len(frozenset().union(*(each.sectors for each in touched)))
    width = vector.width * (visit.unroll if visit.repeated.issuperset(places) else 1)
    instructions, lines = sum(each.instructions for each in touched), sum(each.lines for each in touched)
    return instructions / width, lines / WARP / width, sectors * SECTOR_BYTES / WARP / width


@functools.lru_cache(maxsize=1 << 12)
def _has_lookup(index: Index) -> bool:
    return any(isinstance(atom, Lookup) for atom in index.atoms())


_footprint = functools.lru_cache(maxsize=1 << 12)(image)


def _spanned_bytes(index: Index, itemsize: int, known: Known) -> float:
    """The bytes of all the sectors that `index` reaches, or infinity if they are no strided set."""
    if (footprint := _footprint(index)) is None:
        return np.inf
    gap = known(footprint.strides[-1]) if footprint.strides else 1
    return known(footprint.numel) * min(gap * itemsize, 2 * SECTOR_BYTES)


class _Touched(NamedTuple):
    """What one warp touches to access one vector in each thread."""

    instructions: int
    lines: int
    requests: int
    """The sectors of each instruction, added up."""
    sectors: frozenset[int]


@functools.lru_cache(maxsize=1 << 12)
def _touched(access: _Access, itemsize: int, variable: Var, width: int, threads: int, across: Var | None) -> _Touched:
    """Follows the warp that starts each loop. It takes symbolic sizes at their hints."""
    thread = np.arange(WARP).reshape(-1, 1)
    values: dict[Any, Any] = defaultdict(int)
    values[across] = thread // threads
    values[variable] = thread % threads * width + (0 if access.elements else np.arange(width))
    starts = _evaluated(access.address, values) * itemsize + thread * 0
    if access.elements:
        starts = starts + np.arange(0, access.elements * itemsize, VECTOR_BYTES)
    instructions = starts.T.tolist()
    lines = sum(len({at // LINE_BYTES for at in each}) for each in instructions)
    sectors = [{at // SECTOR_BYTES for at in each} for each in instructions]
    return _Touched(len(instructions), lines, sum(map(len, sectors)), frozenset().union(*sectors))


def _evaluated(index: Index, values: dict[Any, Any]) -> Any:
    """`index` at `values`. An index from memory is random, and one that is computed follows what it comes from."""
    for atom in index.atoms():
        if isinstance(atom, Lookup) and atom not in values:
            sources = [value for value in ir.postorder([atom.value]) if isinstance(value, ir.Indexed)]
            steps = (_evaluated(v.index, values) * (_SCRAMBLE if isinstance(v, ir.Load) else 1) for v in sources)
            values[atom] = sum(steps) % typical(atom.high + 1)
    return evaluate(index, values, typical)
