"""Gives each store of a group its loops, and gathers the stores that share work into loop nests.

Without reductions, a nest is a flat loop over `i`. With them it is a loop over `row`, and within a row one loop over
`col` for each row length. Unrelated nests run in different blocks of one launch.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fxfuser.core.layout import Layout
from fxfuser.core.sizes import Size, product, quotient, typical
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Store, Unsupported, Value
from fxfuser.lowering.ir.index import ZERO, Index, Var, axes, coordinates, image, total, walk
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.loops.inline import Inliner, RowMarker
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.ops.element import column, is_column
from fxfuser.partition.graph import Group, Node
from fxfuser.partition.regions import disjoint_union

_FEWEST_REORDERED = 1 << 16
# Along shorter axes a store would be neither contiguous nor tiled, and scattered stores cost more than a second read.
_SHORTEST_REORDERED = 48


@dataclass(frozen=True)
class LoopNest:
    """Stores that share their loops, with all the values that they need."""

    outer: Var
    """The outer loop's variable: `i`, or `row`."""
    stores: tuple[Store, ...]
    evaluated: Mapping[tuple[Node, Index, Any], Value]
    """The value of each op and buffer at each offset. Some may belong to other nests."""
    row_lengths: Mapping[Node, Size]
    sizes: SizeClass
    extra: tuple[Value, ...] = ()
    """Values that its schedule needs, besides those that it stores."""

    @property
    def roots(self) -> tuple[Value, ...]:
        return (*(store.value for store in self.stores), *self.extra)

    @functools.cached_property
    def values(self) -> dict[Value, None]:
        """Every value, operands first."""
        return dict.fromkeys(ir.postorder(self.roots))

    @functools.cached_property
    def evaluations(self) -> list[tuple[Node, Index, Value]]:
        """Each op that is computed and each buffer that is loaded, with the offset and the value."""
        return [(node, at, value) for (node, at, _), value in self.evaluated.items() if value in self.values]

    @functools.cached_property
    def reductions(self) -> list[ir.Reduce | ir.Scan]:
        return [value for value in self.values if isinstance(value, (ir.Reduce, ir.Scan))]

    @functools.cached_property
    def windows(self) -> list[ir.Windowed]:
        return [value for value in self.values if isinstance(value, ir.Windowed)]

    @functools.cached_property
    def loads(self) -> list[ir.Load]:
        return [value for value in self.values if isinstance(value, ir.Load)]

    @functools.cached_property
    def streams(self) -> list[ir.Load]:
        """The loads that move along both the rows and the columns."""
        return [load for load in self.loads if len(load.variables) > 1 or self.outer.extent == 1]

    @functools.cached_property
    def columns(self) -> list[Var]:
        """The variables of the loops along a row, longest first."""
        used = {reduction.column for reduction in self.reductions}.union(*(store.variables for store in self.stores))
        return sorted(filter(is_column, used), key=lambda variable: (-typical(variable.extent), str(variable.extent)))

    @property
    def scatters(self) -> bool:
        return any(isinstance(store.value, ir.Scattered) for store in self.stores)

    @property
    def elements(self) -> Size:
        return self.outer.extent * (self.columns[0].extent if self.columns else 1)


def build_nests(group: Group, sizes: SizeClass) -> list[LoopNest]:
    return _Builder(group, sizes).build()


def flat_nest(group: Group, op: Node, region: Layout, sizes: SizeClass) -> LoopNest:
    """The store of one region as a flat loop. A reduction in it is only marked, and is among its `row_lengths`."""
    i = Var("i", region.numel)
    return _Builder(group, sizes).nest(op, region, Index.of(i), i)


@dataclass(frozen=True)
class _Target:
    """A region to store, and what it looks like as a flat loop with reductions left unexpanded."""

    op: Node
    region: Layout
    flat: LoopNest


class _Builder:
    def __init__(self, group: Group, sizes: SizeClass) -> None:
        self.group, self.ops, self.sizes = group, frozenset(group.ops), sizes
        self.inliners: dict[Var, Inliner] = {}

    def build(self) -> list[LoopNest]:
        by_rows: list[LoopNest] = []
        loose: list[_Target] = []
        for op, regions in self.group.stores:
            for region in [OPS[op.target].domain(op)] if OPS[op.target].scatters else regions:
                i = Var("i", region.numel)
                flat = self.nest(op, region, Index.of(i), i)
                # A walk for each store is needed only once a reduction has turned up.
                markers = [v for v in flat.values if isinstance(v, RowMarker)] if flat.row_lengths else []
                if markers:
                    _join(self._around_rows(_Target(op, region, flat), markers), by_rows)
                else:
                    loose.append(_Target(op, region, flat))
        flat_stores: dict[Var, list[Store]] = defaultdict(list)
        for target in loose:
            if not any(self._adopt(target, by_rows, k) for k in range(len(by_rows))):
                earlier = flat_stores[target.flat.outer]
                earlier += self._in_order_of(earlier, target)
        return by_rows + [self._of_stores(i, *stores) for i, stores in flat_stores.items()]

    def _of_stores(self, outer: Var, *stores: Store) -> LoopNest:
        return LoopNest(outer, stores, self.inliners[outer].values, self.inliners[outer].row_lengths, self.sizes)

    def nest(self, op: Node, region: Layout, position: Index, outer: Var) -> LoopNest:
        if outer not in self.inliners:
            self.inliners[outer] = Inliner(self.ops, mark_rows=outer.name == "i")
        offset, inliner = walk(position, region), self.inliners[outer]
        place = op.parent if op.updates_in_place and op.parent else op
        value = inliner.evaluate(op, offset)
        index = value.index if isinstance(value, ir.Scattered) else offset + place.layout.offset
        return self._of_stores(outer, Store(op, place.base, index, value, position.variables))

    def _around_rows(self, target: _Target, markers: list[RowMarker]) -> LoopNest:
        """Splits the store's loop into the digits that pick a reduction's row, and the rest."""
        count = target.region.numel
        row_axes = [axes(marker.row) for marker in markers]
        spans = [(a.unit, a.unit * a.extent) for found in row_axes for a in found or ()]
        cuts = sorted(dict.fromkeys([count, *itertools.chain(*spans), 1]), key=typical, reverse=True)
        ratios = [quotient(high, low) for high, low in itertools.pairwise(cuts)]
        if None in row_axes or None in ratios or (cuts[0], cuts[-1]) != (count, 1):
            spans, cuts, ratios = [(1, count)], list(dict.fromkeys([count, 1])), [count]
        digits = list(zip(filter(None, ratios), cuts[1:], strict=False))
        outer = list(dict.fromkeys(d for low, high in spans for d in digits[cuts.index(high) : cuts.index(low)]))
        inner = [digit for digit in digits if digit not in outer]
        across, along = (Layout(tuple(d[0] for d in part), tuple(d[1] for d in part)) for part in (outer, inner))
        row = Var("row", across.numel)
        position = walk(Index.of(row), across) + walk(Index.of(column(along.numel)), along)
        return self.nest(target.op, target.region, position, row)

    def _adopt(self, target: _Target, nests: list[LoopNest], which: int) -> bool:
        """Moves a pointwise store into a nest that already walks one of its tensors, element for element."""
        if target.flat.windows:
            return False
        nest = nests[which]
        if position := next(_matching_positions(target.flat, nest), None):
            adopted = self.nest(target.op, target.region, position, nest.outer)
            nests[which] = replace(nest, stores=nest.stores + adopted.stores)
        return position is not None

    def _in_order_of(self, earlier: list[Store], target: _Target) -> tuple[Store, ...]:
        """The store of `target`, in the order of the `earlier` ones if it reads a large tensor of theirs in another.

        So `y, y.t().contiguous()` come from one read.
        """
        flat, i = target.flat, target.flat.outer
        if not earlier or flat.scatters or typical(i.extent) < _FEWEST_REORDERED:
            return flat.stores
        nest, position = self._of_stores(i, *earlier), None
        for position in _matching_positions(flat, nest):
            if position == Index.of(i):
                return flat.stores
        innermost = [axis for axis in axes(position or ZERO) or () if 1 in (axis.unit, axis.stride)]
        if position is None or nest.scatters or any(typical(axis.extent) < _SHORTEST_REORDERED for axis in innermost):
            return flat.stores
        return self.nest(target.op, target.region, position, i).stores


def _matching_positions(flat: LoopNest, nest: LoopNest) -> Iterator[Index]:
    """For each tensor that both walk whole, the position in `flat` at which it meets `nest`. Later ops come first."""
    walked: dict[Node, list[Index]] = defaultdict(list)
    for node, offset, _ in nest.evaluations:
        walked[node].append(offset)
    for node, own, _ in reversed(flat.evaluations):
        yield from filter(None, (matching_position(own, at, flat.outer, nest.outer) for at in walked.get(node, ())))


def matching_position(own: Index, theirs: Index, i: Var, row: Var) -> Index | None:
    """The `i` at which `own` equals `theirs`, if both visit the same elements once each."""
    footprint, own_axes = image(own), axes(own)
    if footprint is None or own_axes is None or footprint != image(theirs) or not footprint.is_nested:
        return None
    loops = theirs.variables | {row}
    if not footprint.numel == i.extent == product(variable.extent for variable in loops):
        return None
    if any(typical(axis.stride) < 0 for axis in own_axes):
        return None
    layout = Layout(tuple(axis.extent for axis in own_axes), tuple(axis.stride for axis in own_axes), own.constant)
    return total(zip(coordinates(theirs, layout), (axis.unit for axis in own_axes), strict=True)) if own_axes else ZERO


def _join(new: LoopNest, nests: list[LoopNest]) -> None:
    """Adds `new`, merged with every nest that has one of its reductions or full-size loads."""
    shared = [*new.reductions, *new.streams]
    related = [s for s in nests if s.outer == new.outer and any(value in s.values for value in shared)]
    nests[:] = [nest for nest in nests if nest not in related]
    nests.append(replace(new, stores=tuple(store for s in (*related, new) for store in s.stores)))


def check_updates(nests: list[LoopNest]) -> None:
    """Refuses an update in place unless each old element is read only by the thread that overwrites it."""
    for nest in nests:
        for store in nest.stores:
            if not store.op.updates_in_place:
                continue
            written = set(store.buffer.storages)
            for other, load in ((s, load) for s in nests for load in s.loads):
                is_own = other is nest and (load.buffer, load.index) == (store.buffer, store.index)
                is_own = is_own and not isinstance(store.value, ir.Scattered)
                if not written.isdisjoint(load.buffer.storages) and not is_own and not _apart(load, store):
                    raise Unsupported(f"another thread still reads what {store.op.name} overwrites")


def _apart(load: ir.Load, store: Store) -> bool:
    read, written = image(load.index), image(store.index)
    if load.buffer is not store.buffer or read is None or written is None or read == written:
        return False
    union = disjoint_union(frozenset([read, written]))
    return union is not None and sum(region.numel for region in union) == read.numel + written.numel
