"""Finds the pieces of a `cat` or of padding, so that each can have a loop of its own.

In one loop, each element tests every piece and has a masked load for each. The loop of a piece only copies.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fxfuser.core.layout import Layout
from fxfuser.core.sizes import Size, at_most, product, quotient, typical
from fxfuser.lowering import ir
from fxfuser.lowering.ir.index import Axis, Index, Var, axes, walk
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.partition.graph import Group, Node

_FEWEST_ELEMENTS = 1 << 20
# With no more masked loads than this, and known widths, one loop keeps up with memory.
_MOST_MASKED_LOADS = 3
# Memory is slower at shorter runs that different blocks write at different times.
_SHORTEST_RUN_BYTES = 256


def cut_into_pieces(group: Group, nests: Sequence[LoopNest]) -> Group | None:
    """`group`, with a region for each piece of its large pointwise stores. None if no store gains by that."""
    stores = dict(group.stores)
    for nest in nests:
        if nest.columns or nest.scatters or typical(nest.elements) < _FEWEST_ELEMENTS:
            continue
        if not any(load.guard for load in nest.loads):
            continue
        loads = {store: _large_loads(store, nest) for store in nest.stores}
        # A tensor that two pieces or two stores read would come from memory twice.
        readers = {(load.buffer, load.guard[:1], store) for store in loads for load in loads[store]}
        counts = Counter(buffer for buffer, _, _ in readers)
        for store in (s for s in loads if not s.op.updates_in_place and all(counts[v.buffer] == 1 for v in loads[s])):
            stores[store.op] = tuple(
                part
                for region in stores[store.op]
                for part in (_cut(region, loads[store], store.op) if _is_stored(region, store, nest) else [region])
            )
    return None if stores == dict(group.stores) else replace(group, stores=tuple(stores.items()))


def _is_stored(region: Layout, store: ir.Store, nest: LoopNest) -> bool:
    return region.numel == nest.elements and walk(Index.of(nest.outer), region) == store.index


def _large_loads(store: ir.Store, nest: LoopNest) -> list[ir.Load]:
    """The loads for `store` of tensors that the cache may not keep."""
    loads = (value for value in ir.postorder([store.value]) if isinstance(value, ir.Load))
    return [load for load in loads if 64 * typical(load.buffer.layout.numel) >= typical(nest.elements)]


def _cut(region: Layout, loads: Sequence[ir.Load], op: Node) -> list[Layout]:
    """The parts of `region` in which the outermost guards of `loads` do not change, or else `region` alone."""
    guards = [load.guard[0] for load in loads if load.guard]
    tests = [test for test in guards if isinstance(test, ir.InRange)]
    if len({test.index for test in tests}) != 1 or len(digits := axes(tests[0].index) or ()) != 1:
        return [region]
    (digit,) = digits
    if digit.stride != 1 or (len(guards) <= _MOST_MASKED_LOADS and isinstance(digit.extent, int)):
        return [region]
    bounds = (bound for test in tests for bound in (test.start, test.stop) if bound is not None)
    cuts = sorted(dict.fromkeys([0, *bounds, digit.extent]), key=typical)
    ranges = list(itertools.pairwise(cuts))
    shortest = min(typical((stop - start) * digit.unit) for start, stop in ranges) * op.tensor.dtype.itemsize
    if shortest < _SHORTEST_RUN_BYTES or not all(at_most(start + 1, stop) for start, stop in ranges):
        return [region]
    return [part for start, stop in ranges if (part := narrowed(region, digit, start, stop))] or [region]


def narrowed(region: Layout, digit: Axis, start: Size, stop: Size) -> Layout | None:
    """The part of `region` in which a digit of its elements' numbers lies in a range, if one dimension holds that."""
    sizes, strides, offset = region
    for dim, stride in enumerate(strides):
        inner = product(sizes[dim + 1 :])
        low, high = quotient(digit.unit, inner), quotient(inner * sizes[dim], digit.unit * digit.extent)
        if low is not None and high is not None:
            return Layout(
                (*sizes[:dim], high, (stop - start) * low, *sizes[dim + 1 :]),
                (*strides[:dim], stride * low * digit.extent, stride, *strides[dim + 1 :]),
                offset + start * low * stride,
            ).footprint()
    return None


class Piece(NamedTuple):
    """What a row holds from column `start` to the next piece's."""

    start: int
    value: ir.Value


def pieces_of_row(value: ir.Value, column: Var) -> list[Piece]:
    """The pieces of a `cat` along `column`, as far as their widths are known. Any other value is one piece."""
    pieces, start = [], 0
    while ir.is_call(value, "where") and isinstance(test := value.operands[0], ir.InRange):
        if test.index != Index.of(column) or (test.start or 0) != start or not isinstance(test.stop, int):
            break
        pieces.append(Piece(start, value.operands[1]))
        start, value = test.stop, value.operands[2]
    return [*pieces, Piece(start, value)]
