"""The distinct bytes that a kernel reads and writes in global memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fxfuser.lowering import ir
from fxfuser.lowering.index import Atom, Digit, Index, Lookup, Var, image
from fxfuser.lowering.sections import Section
from fxfuser.partition.graph import Node
from fxfuser.partition.regions import disjoint_union
from fxfuser.partition.sizes import product, static

_Access = tuple[Index, ir.Guard]
_BATCH = 1 << 20


def bytes_read(sections: Sequence[Section]) -> dict[Node, int]:
    """Exact, but for lookups: their indices are unknown, and are taken to be all different."""
    return _bytes((load.buffer, (load.index, load.guard)) for section in sections for load in section.loads)


def bytes_written(sections: Sequence[Section]) -> dict[Node, int]:
    return _bytes((store.buffer, (store.index, ())) for section in sections for store in section.stores)


def _bytes(accesses: Iterable[tuple[Node, _Access]]) -> dict[Node, int]:
    by_buffer: dict[Node, list[_Access]] = defaultdict(list)
    for buffer, access in accesses:
        by_buffer[buffer].append(access)
    return {buffer: _elements(buffer, found) * buffer.tensor.dtype.itemsize for buffer, found in by_buffer.items()}


def _elements(buffer: Node, accesses: Sequence[_Access]) -> int:
    whole = buffer.footprint
    footprints = [None if guard else image(index) for index, guard in accesses]
    if whole in footprints and whole.is_nested:
        return static(whole.numel)
    if all(footprints) and (regions := disjoint_union(frozenset(filter(None, footprints)))):
        return sum(static(region.numel) for region in regions)
    touched, looked_up = np.zeros(static(whole.span), np.bool_), 0
    for index, guard in accesses:
        if any(isinstance(v, ir.CheckedIndex) for v in ir.postorder([ir.Load(buffer, index, guard, ir.TRUE.dtype)])):
            looked_up += _most_distinct(index)
        else:
            _mark(touched, index, guard)
    return min(int(touched.sum()) + looked_up, static(whole.numel))


def _most_distinct(index: Index) -> int:
    ranges = product(atom.high + 1 for atom, _ in index.terms)
    return min(static(ranges), static(product(variable.extent for variable in index.variables)))


def _mark(touched: Any, index: Index, guard: ir.Guard) -> None:
    variables = list(index.variables.union(*(condition.variables for condition in guard)))
    count = static(product(variable.extent for variable in variables))
    for first in range(0, count, _BATCH):
        rest, values = np.arange(first, min(first + _BATCH, count)), {}
        live = np.ones(len(rest), np.bool_)
        for variable in variables:
            rest, values[variable] = np.divmod(rest, static(variable.extent))
        for condition in ir.postorder(guard):
            if isinstance(condition, ir.InRange):
                at = evaluate(condition.index, values)
                live &= (at >= (condition.start or 0)) & (condition.stop is None or at < condition.stop)
        touched[np.broadcast_to(evaluate(index, values), live.shape)[live]] = True


def evaluate(index: Index, values: dict[Var, Any]) -> Any:
    """`index` at NumPy arrays of its variables."""

    def atom_value(atom: Atom) -> Any:
        assert not isinstance(atom, Lookup)
        if not isinstance(atom, Digit):
            return values[atom]  # type: ignore[index]
        leading = evaluate(atom.of, values) // atom.unit
        return leading if atom.base is None else leading % atom.base

    return sum((atom_value(atom) * scale for atom, scale in index.terms), start=index.constant)
