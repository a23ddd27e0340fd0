"""Moves the ops that follow matmuls onto the loops `m` and `n`, so that each row of a weight is read only once.

A *section* is an epilogue with the products that one of its elements needs. For `silu(gate) * up` those are row `n` of
both weights. A rotary embedding is cut into the two halves of a head, which then need the same two rows of one weight.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fxfuser.core.layout import Layout
from fxfuser.core.sizes import Size, at_most, quotient, typical
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.ir.index import Axis, Digit, Index, Var, axes, total, walk
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.loops.nests import LoopNest, flat_nest
from fxfuser.lowering.loops.pieces import narrowed
from fxfuser.lowering.loops.reindex import reindexed
from fxfuser.lowering.schedules.matmul.problem import Problem, read_factors, read_problem
from fxfuser.partition.graph import Group, Node

_MOST_PRODUCTS, _MOST_CUTS = 4, 8


class Section(NamedTuple):
    """Stores, and a problem for each product that they read. All have the same variables."""

    problems: tuple[Problem, ...]
    epilogue: LoopNest


class Piece(NamedTuple):
    """A region of a result as a flat loop, and over `m` and `n` if each element needs only row `m` of `x`."""

    op: Node
    region: Layout
    flat: LoopNest
    moved: LoopNest | None

    @property
    def is_in_order(self) -> bool:
        """Whether it visits one whole product, in the order of its memory."""
        return [(p.index, p.matmul.layout.numel) for p in products_of(self.flat)] == [
            (Index.of(self.flat.outer), self.region.numel)
        ]


class _Cut(NamedTuple):
    """Parts the elements in which a digit of their numbers is below `bound` from the others."""

    unit: Size
    extent: Size
    bound: Size


def products_of(nest: LoopNest) -> list[ir.Product]:
    return [value for value in nest.values if isinstance(value, ir.Product)]


def piece_of(group: Group, op: Node, region: Layout, sizes: SizeClass) -> Piece:
    flat = flat_nest(group, op, region, sizes)
    return Piece(op, region, flat, _over_rows(flat) if products_of(flat) else None)


def _over_rows(flat: LoopNest) -> LoopNest | None:
    """`flat` with the digits that pick a row of `x` as `m`, and the other digits as `n`."""
    first, i = products_of(flat)[0], flat.outer
    factors = read_factors(first.matmul)
    row, m = factors.place(first.index)[0], Var("m", factors.rows.starts.numel)
    if (digits := axes(row)) is None or row.constant != 0 or row.high != m.high:
        return None
    ends = [1, *(end for a in sorted(digits, key=lambda a: typical(a.unit)) for end in (a.unit, a.unit * a.extent))]
    gaps = [(quotient(high, low), low) for low, high in zip(ends[::2], [*ends[1::2], i.extent], strict=True)][::-1]
    if any(extent is None for extent, _ in gaps):
        return None
    others = Layout(*map(tuple, zip(*gaps, strict=True)))  # type: ignore[arg-type]
    n = Var("n", others.numel)
    position = total((Index.of(m) // a.stride % a.extent, a.unit) for a in digits) + walk(Index.of(n), others)
    moved = reindexed(flat, {i: position}, n)
    for product in products_of(moved):
        own = read_factors(product.matmul)
        at, column = own.place(product.index)
        is_inside = at_most(0, column.low) and at_most(column.high + 1, own.matrix.sizes[0])
        if (
            at != Index.of(m)
            or not is_inside
            or any(atom.variables - {n} or product.operands for atom in column.atoms())
        ):
            return None
    return replace(moved, stores=tuple(replace(store, variables=frozenset([m, n])) for store in moved.stores))


def _merged(pieces: Sequence[Piece]) -> list[LoopNest]:
    """The pieces that are over `m` and `n`, with those that share a product in one nest."""
    nests: list[LoopNest] = []
    for new in filter(None, (piece.moved for piece in pieces)):
        related = [s for s in nests if s.outer == new.outer and not s.values.keys().isdisjoint(products_of(new))]
        stores = tuple(store for nest in (*related, new) for store in nest.stores)
        evaluated = {key: value for nest in (*related, new) for key, value in nest.evaluated.items()}
        nests = [
            *(s for s in nests if all(s is not r for r in related)),
            replace(new, stores=stores, evaluated=evaluated),
        ]
    return nests


def _products_made(pieces: Sequence[Piece], rows: Size) -> tuple[int, int]:
    """How many products the pieces need in all, and how many pieces are not yet over `m` and `n`."""
    stuck = [piece.flat for piece in pieces if piece.moved is None and products_of(piece.flat)]
    counts = [len(products_of(nest)) * nest.outer.extent * rows for nest in _merged(pieces)]
    return typical(sum(counts) + sum(len(products_of(nest)) * nest.outer.extent for nest in stuck)), len(stuck)


def _cuts(piece: Piece) -> Iterator[_Cut]:
    """Where a `cat` changes its operand, the middle of each run that is taken apart, and the ends of what is read."""
    for value in (value for value in piece.flat.values if isinstance(value, (ir.InRange, ir.Product, ir.Position))):
        if isinstance(value, ir.InRange) and len(digits := axes(value.index) or ()) == 1 and digits[0].stride == 1:
            bounds = (bound - value.index.constant for bound in (value.start, value.stop) if bound)
            yield from (_Cut(digits[0].unit, digits[0].extent, bound) for bound in bounds)
        runs = [(atom.unit, atom.base) for atom in value.index.atoms() if isinstance(atom, Digit) and atom.base]
        yield from (_Cut(unit, extent, half) for unit, extent in runs if (half := quotient(extent, 2)))
        if isinstance(value, ir.Product):
            factors = read_factors(value.matmul)
            columns = factors.place(value.index)[1]
            yield from (_Cut(1, factors.matrix.sizes[0], end) for end in (columns.low, columns.high + 1))


def _cut_in_two(group: Group, piece: Piece, cut: _Cut) -> list[Piece]:
    digit, ranges = Axis(piece.flat.outer, cut.unit, cut.extent, 1), ((0, cut.bound), (cut.bound, cut.extent))
    if not all(at_most(start + 1, stop) for start, stop in ranges):
        return [piece]
    regions = [region for start, stop in ranges if (region := narrowed(piece.region, digit, start, stop))]
    return [piece_of(group, piece.op, region, piece.flat.sizes) for region in regions] or [piece]


def sections_of(group: Group, pieces: list[Piece]) -> tuple[list[Section], list[Piece]]:
    """The sections that store `pieces`, and the parts of those that turn out to need no product.

    Raises `Unsupported` unless the pieces can be cut so that the weights are read once.
    """
    rows = read_factors(group.matmuls[0]).rows.starts.numel
    goal = typical(sum(matmul.layout.numel for matmul in group.matmuls))
    for _ in range(_MOST_CUTS):
        made, stuck = now = _products_made(pieces, rows)
        if made <= goal and not stuck:
            break
        cuts = dict.fromkeys(cut for piece in pieces for cut in _cuts(piece))
        for k, piece in enumerate(pieces):
            options = ([*pieces[:k], *_cut_in_two(group, piece, cut), *pieces[k + 1 :]] for cut in cuts)
            best = min(options, key=lambda each: _products_made(each, rows), default=pieces)
            if _products_made(best, rows) < now:
                pieces = best
                break
        else:
            break
    (made, stuck), nests = _products_made(pieces, rows), _merged(pieces)
    if made > goal or stuck or any(len(products_of(nest)) > _MOST_PRODUCTS for nest in nests):
        name = group.matmuls[0].name
        raise Unsupported(f"the kernel of {name} would have to read rows of a weight twice for the ops that follow")

    def problem(product: ir.Product, n: Var) -> Problem:
        column = read_factors(product.matmul).place(product.index)[1]
        return replace(read_problem(product.matmul, n, column), product=product)

    sections = [Section(tuple(problem(product, nest.outer) for product in products_of(nest)), nest) for nest in nests]
    return sections, [piece for piece in pieces if piece.moved is None]
