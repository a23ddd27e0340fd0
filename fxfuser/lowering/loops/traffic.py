"""Counts the distinct bytes that a kernel reads and writes in global memory."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fxfuser.core import sizes
from fxfuser.core.layout import Layout
from fxfuser.core.sizes import Size, Symbol, product, static
from fxfuser.lowering import ir
from fxfuser.lowering.ir.index import ZERO, Atom, Digit, Index, Lookup, Var, image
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
        count = int(np.count_nonzero(touched))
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
    """Sets the elements that an access reaches. Only the digits that it divides or tests are enumerated."""
    conditions = ir.postorder(guard)
    # `in_range` of sizes alone tests that its argument is not negative.
    if any(isinstance(c, ir.Argument) and known(c.source) < 0 for c in conditions):  # type: ignore[arg-type]
        return
    ranges = [_coarsest(condition, known) for condition in conditions if isinstance(condition, ir.InRange)]
    index, *tested = _in_digits([index.resized(known), *(at for at, _, _ in ranges)])
    divided = (atom.of for atom, _ in index.terms if isinstance(atom, Digit))
    bound = {variable for part in (*divided, *tested) for variable in part.variables}
    free = [(atom, static(scale)) for atom, scale in index.terms if isinstance(atom, Var) and atom not in bound]
    shape, strides = [static(atom.extent) for atom, _ in free], [abs(scale) for _, scale in free]
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    from_each = as_strided(touched, (max(0, len(touched) - reach), *shape), (1, *strides))
    values: dict[Any, Any] = {atom: static(atom.extent) - 1 if scale < 0 else 0 for atom, scale in free}
    count = static(product(variable.extent for variable in bound))
    for first in range(0, count, _BATCH):
        rest = np.arange(first, min(first + _BATCH, count))
        live = np.ones(len(rest), np.bool_)
        for variable in bound:
            rest, values[variable] = np.divmod(rest, static(variable.extent))
        for (_, start, stop), tested_index in zip(ranges, tested, strict=True):
            at = evaluate(tested_index, values)
            live &= (at >= start) & (at < stop)
        from_each[np.broadcast_to(evaluate(index, values), live.shape)[live]] = True


def _coarsest(condition: ir.InRange, known: _Known) -> tuple[Index, int, float]:
    """The index, start and stop of `condition`, without the low digits that cannot change its outcome."""
    index, start, stop = condition.index.resized(known), known(condition.start or 0), known(condition.stop or 0)
    is_unsigned = all(static(scale) >= 0 for scale in (index.constant, *(scale for _, scale in index.terms)))
    unit = max(1, math.gcd(start, stop) * is_unsigned)
    return index // unit, start // unit, math.inf if condition.stop is None else stop // unit


def _in_digits(indices: list[Index]) -> list[Index]:
    """`indices`, with each variable split into one for each of its digits. Their sizes must be known."""
    cuts: dict[Var, set[int]] = {variable: {1} for index in indices for variable in index.variables}
    for digit in (atom for index in indices for atom in index.atoms() if isinstance(atom, Digit)):
        for variable in (v for v in digit.variables if (v, 1) in digit.of.terms):
            cuts[variable] |= {static(digit.unit), static(digit.unit * (digit.base or 1))}
    sums = {}
    for variable, found in cuts.items():
        high, terms = static(variable.extent), []
        for unit in sorted(found, reverse=True):
            if high % unit == 0:
                terms.append(Index.of(Var(f"{variable.name} / {unit}", high // unit)) * unit)
                high = unit
        sums[variable] = sum(terms, start=ZERO)
    return [index.substitute(sums) for index in indices]


def evaluate(index: Index, values: Mapping[Any, Any], known: _Known = static) -> Any:
    """`index` at NumPy arrays of its variables and its lookups."""

    def atom_value(atom: Atom) -> Any:
        if not isinstance(atom, Digit):
            return values[atom]
        leading = evaluate(atom.of, values, known) // known(atom.unit)
        return leading if atom.base is None else leading % known(atom.base)

    return sum((atom_value(atom) * known(scale) for atom, scale in index.terms), start=known(index.constant))
