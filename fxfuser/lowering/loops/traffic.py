"""Counts the distinct bytes that a kernel reads and writes in global memory."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fxfuser.core import sizes
from fxfuser.core.layout import Layout
from fxfuser.core.sizes import Size, Symbol, product, static
from fxfuser.lowering import ir
from fxfuser.lowering.ir.index import Atom, Digit, Index, Lookup, image
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.partition.graph import Node
from fxfuser.partition.regions import disjoint_union

_Access = tuple[Index, ir.Guard]
_Known = Callable[[Size], int]
_BATCH = 1 << 20


def bytes_read(nests: Sequence[LoopNest], values: Mapping[Symbol, int]) -> dict[Node, int]:
    """The bytes read of each buffer. The indices of a lookup are unknown, and are taken to be all different."""
    return _bytes(((load.buffer, (load.index, load.guard)) for s in nests for load in s.loads), values)


def bytes_written(nests: Sequence[LoopNest], values: Mapping[Symbol, int]) -> dict[Node, int]:
    return _bytes(((store.buffer, (store.index, ())) for s in nests for store in s.stores), values)


def _bytes(accesses: Iterable[tuple[Node, _Access]], values: Mapping[Symbol, int]) -> dict[Node, int]:
    known = functools.partial(sizes.evaluate, values=values)
    by_buffer: dict[Node, list[_Access]] = defaultdict(list)
    for buffer, (index, guard) in accesses:
        by_buffer[buffer].append((index, guard))
    return {
        buffer: _elements(buffer, found, known) * buffer.tensor.dtype.itemsize for buffer, found in by_buffer.items()
    }


def _elements(buffer: Node, accesses: Sequence[_Access], known: _Known) -> int:
    if buffer.tensor.batch:
        return sum(static(member.numel) for member in buffer.tensor.batch)
    shape, strides, offset = buffer.layout
    whole = Layout(tuple(map(known, shape)), tuple(map(known, strides)), known(offset)).footprint()
    direct = [access for access in accesses if not _has_lookup(*access)]
    footprints = [None if guard else image(index.resized(known)) for index, guard in direct]
    if whole in footprints and whole.is_nested:
        return static(whole.numel)
    if direct and all(footprints) and (regions := disjoint_union(frozenset(filter(None, footprints)))):
        count = sum(static(region.numel) for region in regions)
    else:
        touched = np.zeros(static(whole.span) if direct else 0, np.bool_)
        for index, guard in direct:
            _mark(touched, index, guard, known)
        count = int(touched.sum())
    looked_up = sum(_most_distinct(index, known) for index, guard in accesses if _has_lookup(index, guard))
    return min(count + looked_up, static(whole.numel)) if looked_up else count


def _has_lookup(index: Index, guard: ir.Guard) -> bool:
    """Whether data decides where an access goes, or whether it is made."""
    is_unknown = any(isinstance(value, ir.Load) for value in ir.postorder(guard))
    return is_unknown or any(isinstance(atom, Lookup) for atom in index.atoms())


def _most_distinct(index: Index, known: _Known) -> int:
    ranges = product(atom.high + 1 for atom, _ in index.terms)
    return min(known(ranges), known(product(variable.extent for variable in index.variables)))


def _mark(touched: Any, index: Index, guard: ir.Guard, known: _Known) -> None:
    variables = list(index.variables.union(*(condition.variables for condition in guard)))
    count = known(product(variable.extent for variable in variables))
    for first in range(0, count, _BATCH):
        rest, values = np.arange(first, min(first + _BATCH, count)), {}
        live = np.ones(len(rest), np.bool_)
        for variable in variables:
            rest, values[variable] = np.divmod(rest, known(variable.extent))
        for condition in ir.postorder(guard):
            if isinstance(condition, ir.InRange):
                at = evaluate(condition.index, values, known)
                live &= (at >= known(condition.start or 0)) & (condition.stop is None or at < known(condition.stop))
            elif isinstance(condition, ir.Argument):  # `in_range` of sizes alone tests that this is not negative.
                live &= known(condition.source) >= 0  # type: ignore[arg-type]
        touched[np.broadcast_to(evaluate(index, values, known), live.shape)[live]] = True


def evaluate(index: Index, values: Mapping[Any, Any], known: _Known = static) -> Any:
    """`index` at NumPy arrays of its variables and its lookups."""

    def atom_value(atom: Atom) -> Any:
        if not isinstance(atom, Digit):
            return values[atom]
        leading = evaluate(atom.of, values, known) // known(atom.unit)
        return leading if atom.base is None else leading % known(atom.base)

    return sum((atom_value(atom) * known(scale) for atom, scale in index.terms), start=known(index.constant))
