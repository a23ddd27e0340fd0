"""Keeps down the traffic of loops that go to rows that come from data, many times to each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fxfuser.core.sizes import product, quotient, typical
from fxfuser.language.primitives import LINE_BYTES
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.ir.index import Digit, Index, Lookup
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.reindex import reindexed

# What the L2 cache can be counted on to keep, beside the tensors that stream through it.
_CACHED_BYTES = 32 << 20
_LEAST_VISITS = 4
_SLICE_BYTES = LINE_BYTES


class _Table(NamedTuple):
    """A tensor whose rows a loop looks up. A row takes `steps` steps of the loop, each over `step_bytes`."""

    rows: int
    steps: int
    step_bytes: int


def _is_from_memory(atom: object) -> bool:
    return isinstance(atom, Lookup) and any(isinstance(value, ir.Load) for value in ir.postorder([atom.value]))


def _table(nest: LoopNest, index: Index, itemsize: int) -> _Table | None:
    lookups = [atom for atom, _ in index.terms if _is_from_memory(atom)]
    for atom, stride in index.terms if lookups else ():
        is_last_digit = isinstance(atom, Digit) and atom.of == Index.of(nest.outer) and atom.unit == 1
        if is_last_digit and isinstance(atom, Digit) and isinstance(atom.base, int) and isinstance(stride, int):
            return _Table(typical(product(lookup.high + 1 for lookup in lookups)), atom.base, abs(stride) * itemsize)
    return None


def in_slices(nest: LoopNest) -> LoopNest:
    """`nest`, reordered to finish with one slice of its tables' columns before it starts on the next.

    Rows that are looked up again and again then stay in the L2 cache, although the whole tables do not fit there.
    """
    places = [(v.index, v.dtype.itemsize) for v in nest.values if isinstance(v, (ir.Load, ir.Scattered))]
    tables = [table for place in places if (table := _table(nest, *place))]
    if not tables:
        return nest
    rows, steps, step_bytes = max(tables, key=math.prod)
    count, total = quotient(nest.outer.extent, steps), sum(map(math.prod, tables))
    if count is None or typical(count) < _LEAST_VISITS * rows:
        return nest
    width = steps
    while width % 2 == 0 and width // 2 * step_bytes >= _SLICE_BYTES and total * width > _CACHED_BYTES * steps:
        width //= 2
    if width == steps or total * width > 4 * _CACHED_BYTES * steps:
        return nest
    at = Index.of(nest.outer)
    return reindexed(
        nest, {nest.outer: at // width % count * steps + at // (width * count) * width + at % width}, nest.outer
    )


def check_lookups(nests: Sequence[LoopNest]) -> None:
    """Refuses to compute an op under a lookup, if that looks up several large tensors many times in place of one."""
    for op, offset, value in (each for nest in nests for each in nest.evaluations):
        if isinstance(value, ir.Load) or not any(map(_is_from_memory, offset.atoms())):
            continue
        size, count = typical(op.layout.numel), typical(product(variable.extent for variable in offset.variables))
        lookups = {atom for atom in offset.atoms() if isinstance(atom, Lookup)}
        loads = (v for v in ir.postorder([value], {each.value for each in lookups}) if isinstance(v, ir.Load))
        extra = sum(v.dtype.itemsize for v in loads if typical(v.buffer.layout.numel) >= size) - value.dtype.itemsize
        if count >= _LEAST_VISITS * size and count * extra > _CACHED_BYTES:
            raise Unsupported(f"{op.name} is looked up many times, and its operands are larger than its result")
