"""`embedding_bag`: each bag is a loop whose bounds come from the offsets."""

import functools
from collections.abc import Callable
from typing import Any

from fxfuser.language.dtypes import DType
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Unsupported, Value, in_range, where
from fxfuser.lowering.ir.index import Index, Var
from fxfuser.lowering.ir.segments import SegmentReduce
from fxfuser.lowering.ops.element import Element, identity
from fxfuser.lowering.ops.table import HEAVY, Result, aten, op
from fxfuser.partition.graph import Node

SUM, MEAN, MAX = range(3)


class _Bag:
    """The bag of one element of a result. The arguments are the op's own."""

    def __init__(
        self,
        element: Element,
        table: Node,
        indices: Node,
        offsets: Node,
        by_frequency: bool = False,
        mode: int = SUM,
        sparse: bool = False,
        weights: Node | None = None,
        has_last_offset: bool = False,
        padding: int = -1,
    ) -> None:
        self.element, self.table, self.indices = element, table, indices
        self.mode, self.weights, self.padding = mode, weights, padding
        if len(indices.layout.sizes) != 1 or (count := indices.layout.numel) == 0:
            raise Unsupported("its indices are empty, or not a list")
        self.member, bag = Var("member", count), element.coordinates[0]

        def offset(at: Index, is_given: Value, otherwise: ir.Number) -> Value:
            return where(is_given, element.read_at(offsets, [at], is_given).to(DType.i64), otherwise)

        def checked(value: Value) -> Value:
            return ir.CheckedIndex(value, count + 1, element.guard)

        # As in eager's CUDA kernel, the first bag starts at the first index, and the last ends with the last.
        self.start = checked(offset(bag, in_range(bag, 1, offsets.layout.numel), 0))
        stop = checked(offset(bag + 1, in_range(bag, 0, offsets.layout.numel - int(has_last_offset) - 1), count))
        self.length = where(ir.all_of(element.guard), checked(stop - self.start), 0)

    def _reduce(self, kind: str, term: Callable[[Element, Index], Value]) -> Value:
        """Combines `term` of each member that is not padding."""
        element, member = self.element, Index.of(self.member)
        reader = Element(element.source, element.op, element.offset, (), element.layout)  # `length` has the guard.
        body = reader.with_checks(term(reader, member))
        if self.padding != -1:
            body = where(self._index(reader, member).ne(self.padding), body, identity(kind, body.dtype))
        return SegmentReduce(kind, body, self.member, self.start, self.length)

    def _index(self, reader: Element, member: Index) -> Value:
        return reader.read_at(self.indices, [member]).to(DType.i64)

    def _entry(self, reader: Element, member: Index) -> Value:
        row = reader.lookup(self._index(reader, member), self.table.layout.sizes[0])
        value = reader.read_at(self.table, [row, self.element.coordinates[1]]).widened()
        return value if self.weights is None else value * reader.read_at(self.weights, [member]).to(value.dtype)

    def size(self) -> Value:
        """How many of its members are not padding."""
        return self.length if self.padding == -1 else self._reduce("sum", lambda *_: ir.constant(1, DType.i64))

    def _at(self, member: Value, read: Callable[[Element, Index], Value], otherwise: int) -> Value:
        """What `read` gives for a member whose position has been computed; `otherwise` if the bag is empty."""
        element, exists = self.element, self.size() > 0
        reader = Element(element.source, element.op, element.offset, (*element.guard, exists), element.layout)
        return where(exists, read(reader, reader.lookup(member, self.member.extent)), otherwise)

    def _first(self) -> Value:
        return self.start if self.padding == -1 else self._reduce("min", lambda _, member: ir.position(member))

    def _peak(self) -> Value:
        """The greatest entry that is a number."""

        def number(reader: Element, member: Index) -> Value:
            entry = self._entry(reader, member)
            return where(entry.eq(entry), entry, identity("max", entry.dtype))

        return self._reduce("max", number)

    def output(self) -> Value:
        if self.mode == MAX:  # Eager starts from the first entry and takes any greater one, so only that NaN stays.
            first = self._at(self._first(), self._entry, 0)
            return where(first.ne(first) | self.size().eq(0), first, self._peak())
        total = self._reduce("sum", self._entry)
        return total / ir.apply("maximum", self.size(), 1).to(total.dtype) if self.mode == MEAN else total

    def row_of_maximum(self) -> Value:
        """The index of the first member that has the output's value; -1 if the bag is empty."""
        if self.mode != MAX:
            raise Unsupported("only a maximum comes from one row")
        peak, first = self._peak(), self._at(self._first(), self._entry, 0)

        def position_if_peak(reader: Element, member: Index) -> Value:
            return where(self._entry(reader, member).eq(peak), ir.position(member), identity("min", DType.i64))

        winner = where(first.ne(first), self._first(), self._reduce("min", position_if_peak))
        return self._at(winner, self._index, -1)


def _lower(result: Callable[[_Bag], Value], *arguments: Any) -> Value:
    return result(_Bag(*arguments))


# The second result, each member's bag, is only for PyTorch's own backward.
for _overload in (aten._embedding_bag.default, aten._embedding_bag_forward_only.default):
    op(Result(_overload, 0), cost=HEAVY)(functools.partial(_lower, _Bag.output))
    op(Result(_overload, 2), cost=HEAVY)(functools.partial(_lower, _Bag.size))
    op(Result(_overload, 3), cost=HEAVY)(functools.partial(_lower, _Bag.row_of_maximum))
