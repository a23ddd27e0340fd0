"""`Element`, through which an entry of the op table computes one element of its op's result."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from fxfuser.core.layout import Layout
from fxfuser.core.sizes import Size, at_most, typical
from fxfuser.language.dtypes import FROM_TORCH, DType
from fxfuser.language.primitives import COMBINERS
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Guard, Number, Unsupported, Value
from fxfuser.lowering.ir.index import Index, Lookup, Var, address, coordinates, dense, translate, walk
from fxfuser.partition.graph import Node

# A reduction this short is written out, so that it needs no schedule of its own.
_UNROLLED = 4
UNROLLED_WINDOW = 27

Running = Callable[[str, Value], Value]
"""Takes a kind of scan and its terms, and gives their combination up to the current element."""


class Source(Protocol):
    """Supplies the values of operands."""

    def read(self, tensor: Node, offset: Index, guard: Guard) -> Value:
        """The element of `tensor`'s type at `offset` in its base."""

    def lookup(self, value: Value, extent: Size) -> Lookup:
        """A checked `value` as a term of an index."""

    def stand_in(self, op: Node, row: Index, extent: Size) -> Value | None:
        """A placeholder for a reduction or scan at `row`, or None to have it expanded."""


def column(extent: Size) -> Var:
    """The variable that runs along a row. Loops of one length share it, and so share their loads."""
    return Var("col", extent)


def is_column(variable: Var) -> bool:
    return variable.name == "col"


def dtype_of(tensor: Node) -> DType:
    return FROM_TORCH[tensor.tensor.dtype]


class _Rows(NamedTuple):
    """An operand as the rows that are reduced. `starts` and `numbers` have the sizes of the result."""

    run: Layout
    """The layout of one row."""
    starts: Layout
    numbers: Layout
    """Counts the rows in the operand's memory order."""
    positions: Layout
    """Counts a row's elements with the last dimension fastest. It has the sizes of `run`."""


@functools.lru_cache(maxsize=1024)
def _rows(operand: Layout, dims: tuple[int, ...], result: Layout) -> _Rows:
    along = [dim for dim in operand.memory_order if dim in dims]
    kept = [dim for dim in range(len(operand.sizes)) if dim not in dims]
    in_result = dict(zip(kept, kept if len(result.sizes) == len(operand.sizes) else range(len(kept)), strict=True))
    kept.sort(key=lambda dim: -typical(operand.strides[dim]))

    def over_result(strides: Sequence[Size], offset: Size) -> Layout:
        by_dim = {in_result[dim]: stride for dim, stride in zip(kept, strides, strict=True)}
        return Layout(result.sizes, tuple(by_dim.get(dim, 0) for dim in range(len(result.sizes))), offset)

    lengths = tuple(operand.sizes[dim] for dim in along)
    steps = dict(zip(sorted(along), dense([operand.sizes[dim] for dim in sorted(along)]).strides, strict=True))
    return _Rows(
        Layout(lengths, tuple(operand.strides[dim] for dim in along)),
        over_result([operand.strides[dim] for dim in kept], operand.offset),
        over_result(dense([operand.sizes[dim] for dim in kept]).strides, 0),
        Layout(lengths, tuple(steps[dim] for dim in along)),
    )


class Element:
    """The element of `op` at `offset`. It is needed only where all of `guard` holds.

    `layout` is the op's own; for a scatter, that of the elements that it sends.
    """

    def __init__(self, source: Source, op: Node, offset: Index, guard: Guard, layout: Layout) -> None:
        self.source, self.op, self.offset, self.guard = source, op, offset, guard
        self.dtype, self.layout = dtype_of(op), layout
        self._checks: list[ir.CheckedIndex] = []

    @functools.cached_property
    def coordinates(self) -> list[Index]:
        return coordinates(self.offset, self.layout)

    def _guarded(self, condition: Value) -> Guard:
        return self.guard if condition is ir.TRUE or condition in self.guard else (*self.guard, condition)

    def read(self, operand: Node | Number, dtype: DType | None = None, dims: Sequence[int] | None = None) -> Value:
        """The matching element of `operand` as `dtype` (by default the result's), by broadcasting.

        `dims` names the result's dimension for each of the operand's, if they are not the last ones.
        """
        dtype = dtype or self.dtype
        if not isinstance(operand, Node):
            return ir.number(operand, dtype)
        sizes, strides, start = operand.layout
        if dims is None and (sizes, strides) == self.layout[:2]:
            return self.source.read(operand, self.offset + (start - self.layout.offset), self.guard).to(dtype)
        rank = len(self.layout.sizes)
        aligned: list[Size] = [0] * rank
        for dim, size, stride in zip(dims or range(rank - len(sizes), rank), sizes, strides, strict=True):
            if size != 1:
                if typical(size) == 1 and size != self.layout.sizes[dim]:
                    raise Unsupported("it is not known whether a symbolic size of one broadcasts")
                aligned[dim] = stride
        offset = translate(self.offset, self.layout, Layout(self.layout.sizes, tuple(aligned), start))
        return self.source.read(operand, offset, self.guard).to(dtype)

    def read_at(self, operand: Node, at: Sequence[Index], when: Value = ir.TRUE) -> Value:
        """An element by its coordinates, which need to be valid only where `when` holds."""
        if when is ir.FALSE:
            return ir.constant(0, dtype_of(operand))
        return self.source.read(operand, address(at, operand.layout), self._guarded(when))

    def lookup(self, value: Value, size: Size, wraps: bool = False) -> Index:
        """A coordinate that comes from data. Out of range, it fails the launch, as in eager."""
        if size == 0:
            raise Unsupported("it indexes an empty dimension")
        value = plain = value.to(DType.i64)
        while isinstance(plain, ir.Cast) and plain.dtype in (DType.i32, DType.i64):
            (plain,) = plain.operands
        is_exact = plain is value or typical(size) < 1 << 31  # A position may have gone through 32 bits.
        if isinstance(plain, ir.Position) and is_exact and at_most(plain.index.high + 1, size):
            return plain.index
        if wraps:
            value = ir.where(value < 0, value + size, value)
        self._checks.append(ir.CheckedIndex(value, size, self.guard))
        return Index.of(self.source.lookup(self._checks[-1], size))

    def with_checks(self, value: Value) -> Value:
        """`value`, made to depend on each index of this op that no address holds.

        The algebra drops an index into a dimension of size one or stride zero, or into a constant.
        """
        if not self._checks:
            return value
        reached = set(ir.postorder([value]))
        valid = ir.all_of(check < check.size for check in self._checks if check not in reached)
        if isinstance(value, ir.Scattered):
            return ir.Scattered(value.kind, value.index, ir.where(valid, value.value, 0))
        return ir.where(valid, value, 0)

    def scatter(self, kind: str, destination: Node, at: Sequence[Index], value: Value) -> Value:
        """Sends `value` to an element of `destination`. `kind` is "assign", or how it combines with what is there."""
        return ir.Scattered(kind, address(at, destination.layout), value.to(self.dtype))

    def reduce(
        self,
        kind: str,
        operand: Node,
        dims: Sequence[int],
        dtype: DType,
        key: Callable[[Value, Index], Value] | None = None,
    ) -> Value:
        """Combines `operand`, converted to `dtype`, along `dims`. 16-bit floats accumulate in f32.

        With a `key`, it combines that function of each element and its position, which must give `dtype`.
        """
        rows = _rows(operand.layout, tuple(dims), self.layout)
        start = self._locate(rows)[0]

        def term(element: Element, position: Index) -> Value:
            value = self.source.read(operand, start + walk(position, rows.run), element.guard)
            return key(value, walk(position, rows.positions)) if key else value.to(dtype).widened()

        return self._reduce(kind, rows, rows.run.numel, term, dtype.wide, _UNROLLED)

    def reduce_window(self, kind: str, count: Size, term: Callable[["Element", Index], Value], dtype: DType) -> Value:
        """Reduces `count` terms that belong to this element alone. `term` must read through the element it is given."""
        return self._reduce(kind, _rows(self.layout, (), self.layout), count, term, dtype, UNROLLED_WINDOW)

    def _reduce(
        self,
        kind: str,
        rows: _Rows,
        extent: Size,
        term: Callable[["Element", Index], Value],
        dtype: DType,
        unrolled: int,
    ) -> Value:
        if extent == 0:
            return identity(kind, dtype)
        if isinstance(extent, int) and extent <= unrolled:
            terms = [term(self, Index.of(position)) for position in range(extent)]
            first = terms[0] + 0 if kind == "sum" and dtype.is_float else terms[0]  # A sum is never -0.0.
            return functools.reduce(functools.partial(ir.apply, COMBINERS[kind]), terms[1:], first)
        row = self._locate(rows)[1]
        if stand_in := self.source.stand_in(self.op, row, extent):
            return stand_in.to(dtype)
        whole_row = Element(self.source, self.op, self.offset, self._row_guard(row, rows), self.layout)
        return ir.reduced(kind, term(whole_row, Index.of(column(extent))), column(extent))

    def scan(self, operand: Node, dim: int, formula: Callable[[Value, Index, Running], Value]) -> Value:
        """This element of a scan along `dim`. `formula` takes an element of `operand`, its position, and `Running`."""
        dim %= len(self.layout.sizes)
        extent, rows = self.layout.sizes[dim], _rows(operand.layout, (dim,), self.layout)
        start, row = self._locate(rows)
        if stand_in := self.source.stand_in(self.op, row, extent):
            return stand_in.to(self.dtype.wide)
        variable, position = column(extent), self.coordinates[dim]
        along = Index.of(variable)
        is_reversed = position == along * -1 + (extent - 1)
        if position.terms and position != along and not is_reversed:
            raise Unsupported(f"{self.op.name} is a scan, and is read out of order")
        visited = position if position.terms else along
        term = self.source.read(operand, start + visited * operand.layout.strides[dim], self._row_guard(row, rows))
        value = formula(term, visited, lambda kind, body: ir.Scan(kind, body, variable, is_reversed))
        if position.terms:
            return value
        # One element of each row, such as its last, is taken from the scan itself, so that it has the same bits.
        is_wanted = ir.in_range(along, position.constant, position.constant + 1)
        return ir.Reduce("max", ir.where(is_wanted, value, identity("max", value.dtype)), variable)

    def _locate(self, rows: _Rows) -> tuple[Index, Index]:
        """Where this element's row starts in the operand, and the row's number."""
        return translate(self.offset, self.layout, rows.starts), translate(self.offset, self.layout, rows.numbers)

    def _row_guard(self, row: Index, rows: _Rows) -> Guard:
        """The part of the guard that holds for a whole row. A row is reduced once for all its columns."""
        guard = tuple(condition for condition in self.guard if not any(map(is_column, condition.variables)))
        is_valid = len(guard) == len(self.guard) or (at_most(0, row.low) and at_most(row.high + 1, rows.numbers.span))
        if any(map(is_column, row.variables)):
            raise ir.ReadAcrossRows(f"{self.op.name} is a reduction, and is read across its rows")
        if not is_valid:
            raise Unsupported(f"{self.op.name} is a reduction, and is read under a condition on the column")
        return guard


def identity(kind: str, dtype: DType) -> Value:
    """The value that a reduction of this kind starts from."""
    if kind in ("sum", "prod"):
        return ir.constant(int(kind == "prod"), dtype)
    if dtype.is_float:
        return ir.constant(float("inf") if kind == "min" else float("-inf"), dtype)
    lowest = -(1 << (dtype.bits - 1)) if dtype.kind == "int" else 0
    return ir.constant(lowest - (kind == "min"), dtype)
