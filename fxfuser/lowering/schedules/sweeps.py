"""Writes a section that has reductions as sweeps along its rows.

A sweep visits each column once. It accumulates every reduction whose inputs are known, and writes
every store that is ready. A row that fits in registers needs no loop, and is loaded only once.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxfuser.lowering import ir
from fxfuser.lowering.element import identity
from fxfuser.lowering.index import Var
from fxfuser.lowering.ir import Store, Value
from fxfuser.lowering.render import Loop, Renderer, Text, typed_literal
from fxfuser.lowering.sections import Section
from fxfuser.lowering.size_class import SizeClass
from fxfuser.lowering.vectors import Lanes
from fxfuser.lowering.writer import Writer, access, call, linear
from fxfuser.runtime.dtypes import DType
from fxfuser.runtime.primitives import WARP
from fxfuser.sizes import Size, ceil_div, quotient


class Sweep(NamedTuple):
    """What a thread takes of the columns in one trip."""

    lanes: Lanes
    chunks: int


@dataclass(frozen=True)
class Tiling:
    rows: Size
    row_threads: int
    column_threads: int
    row_lanes: Lanes
    sweeps: Mapping[Var, Sweep]
    along_rows: bool
    """Whether lanes, and neighbouring threads, run along the rows and not along the columns."""
    splits: Size = 1
    """How many blocks share a row."""

    @property
    def rows_per_block(self) -> int:
        return self.row_threads * self.row_lanes.width

    @property
    def tiles(self) -> Size:
        return ceil_div(self.rows, self.rows_per_block)

    @property
    def in_warp(self) -> int:
        """How many of a row's threads are in one warp."""
        return min(self.column_threads, max(1, WARP // self.row_threads) if self.along_rows else WARP)

    @property
    def groups(self) -> int:
        """How many warps a row is spread over."""
        return self.column_threads // self.in_warp

    def column_lanes(self, column: Var) -> int:
        return 1 if self.along_rows else self.sweeps[column].lanes.width

    def step(self, column: Var) -> int:
        """The columns that a block covers in one trip."""
        return self.column_threads * self.sweeps[column].chunks * self.column_lanes(column)

    def takes_one_trip(self, column: Var, sizes: SizeClass) -> bool:
        longest = sizes.highest(column.extent)
        return longest is not None and longest <= self.step(column) * (
            self.splits if isinstance(self.splits, int) else 1
        )


def depths(section: Section) -> dict[Value, int]:
    """For each value, how many sweeps must end before it is known."""
    depth: dict[Value, int] = {}
    for value in section.values:
        depth[value] = max((depth[operand] for operand in value.operands), default=0) + isinstance(value, ir.Reduce)
    return depth


def write_reductions(writer: Writer, section: Section, tiling: Tiling, block: str, thread: str) -> None:
    _Sweeper(writer, section, tiling, block, thread).write()


def _combined(kind: str, a: str, b: str) -> str:
    return {"sum": f"{a} + {b}", "prod": f"{a} * {b}"}.get(kind) or call(f"{kind}imum", a, b)


class _Sweeper:
    def __init__(self, writer: Writer, section: Section, tiling: Tiling, block: str, thread: str) -> None:
        self.writer, self.section, self.tiling, self.thread = writer, section, tiling, thread
        self.renderer = Renderer(writer, section)
        self.depth = depths(section)
        self.tile, self.split = (block, "") if tiling.splits == 1 else ("", block)
        if tiling.splits != 1 and tiling.tiles != 1:
            tiles = writer.size(tiling.tiles, "tiles")
            self.tile = writer.assign("tile", f"{block} % {tiles}")
            self.split = writer.assign("share", f"{block} // {tiles}")
        # `slot` is the thread's first row within the block, and `member` its place among that row's threads.
        inner = tiling.row_threads if tiling.along_rows else tiling.column_threads
        fast, slow = f"{thread} % {inner}", f"{thread} // {inner}"
        slot, member = (fast, slow) if tiling.along_rows else (slow, fast)
        if tiling.row_threads == 1:
            self.slot, self.member = "", thread
        else:
            slot = linear((thread if tiling.column_threads == 1 else slot, tiling.row_lanes.width))
            self.slot = slot if slot == thread else writer.assign("slot", slot)
            self.member = writer.assign("member", member)
        first = linear((self.tile if tiling.tiles != 1 else "", tiling.rows_per_block), (self.slot, 1))
        self.row = writer.assign("row", first or f"{writer.index_dtype}(0)") if tiling.rows != 1 else ""
        self.renderer.loops[section.outer] = Loop(self.row, quotient(tiling.rows, tiling.rows_per_block) is None)
        self._leader: str | None = None

    def write(self) -> None:
        section, tiling = self.section, self.tiling
        reductions = [value for value in section.reductions if isinstance(value, ir.Reduce)]
        row_stores = [store for store in section.stores if store.variables <= {section.outer}]
        turns = {store: self.depth[store.value] for store in section.stores if store not in row_stores}
        last = max([*turns.values(), *(self.depth[reduction] - 1 for reduction in reductions)])
        turns = {store: last if store.op.updates_in_place else turn for store, turn in turns.items()}
        for turn in range(last + 1):
            for column in section.columns:
                due = [r for r in reductions if self.depth[r] == turn + 1 and r.column == column]
                stores = [store for store in turns if turns[store] == turn and column in store.variables]
                if due or stores:
                    self._sweep(column, due, stores)
        self.renderer.lanes = tiling.row_lanes
        with self._combine_shares(reductions) if tiling.splits != 1 else contextlib.nullcontext():
            if any(store.op.updates_in_place for store in row_stores):
                for store in row_stores:
                    self.renderer.variable(store.value)
                self.writer.line("barrier()  # All of a row's threads read what its leader now overwrites.")
            for store in row_stores:
                self.renderer.store(store, only=self._leading())

    def _leading(self) -> str | None:
        """The one thread of each row that writes its results."""
        if self._leader is None and self.tiling.column_threads > 1:
            self._leader = self.writer.assign("leader", f"{self.member} == 0")
        return self._leader

    def _columns(self, column: Var, start: str) -> Loop:
        tiling, chunks, width = self.tiling, self.tiling.sweeps[column].chunks, self.tiling.column_lanes(column)
        numbers = self.renderer.lane_numbers("chunks", chunks) if chunks > 1 else ""
        first = (
            (start, 1),
            (self.split, tiling.step(column)),
            (numbers, tiling.column_threads * width),
            (self.member, width),
        )
        is_padded = quotient(column.extent, tiling.step(column) * tiling.splits) is None
        return Loop(self.writer.assign("col", linear(*first)), is_padded)

    def _sweep(self, column: Var, reductions: Sequence[ir.Reduce], stores: Sequence[Store]) -> None:
        writer, renderer, tiling = self.writer, self.renderer, self.tiling
        renderer.lanes = lanes = tiling.sweeps[column].lanes
        roots = [*(reduction.body for reduction in reductions), *(store.value for store in stores)]
        pending = ir.postorder(roots, renderer.known)
        scans = [value for value in pending if isinstance(value, ir.Scan)]
        # What is the same all along a row comes first. That also keeps a division's branch clear of live vectors.
        for value in (*roots, *(operand for user in pending if column in user.variables for operand in user.operands)):
            if column not in value.variables:
                renderer.variable(value)
        if tiling.takes_one_trip(column, self.section.sizes):
            if column not in renderer.loops:
                renderer.loops[column] = self._columns(column, "")
            totals = self._trip(column, reductions, stores, dict.fromkeys(scans, ""))
        else:
            totals = [writer.assign("partial", self._start(reduction, lanes.width)) for reduction in reductions]
            carries = {scan: writer.assign("carry", typed_literal(identity("sum", scan.dtype))) for scan in scans}
            start = writer.name("start")
            stop, step = writer.size(column.extent, "columns"), writer.size(tiling.step(column) * tiling.splits, "step")
            with renderer.scope(f"for {start} in range(0, {stop}, {step}):"):
                renderer.loops[column] = self._columns(column, start)
                terms = self._trip(column, reductions, stores, carries)
                for reduction, partial, term in zip(reductions, totals, terms, strict=True):
                    writer.line(f"{partial} = {_combined(reduction.kind, partial, term)}")
        if tiling.column_lanes(column) > 1:
            totals = [call("fold_lanes", f'"{r.kind}"', total) for r, total in zip(reductions, totals, strict=True)]
        self._across_threads(reductions, totals)

    @staticmethod
    def _start(reduction: ir.Reduce, width: int) -> str:
        start = typed_literal(identity(reduction.kind, reduction.dtype))
        return call("spread", start, 1, width) if width > 1 else start

    def _trip(
        self, column: Var, reductions: Sequence[ir.Reduce], stores: Sequence[Store], carries: Mapping[ir.Scan, str]
    ) -> list[str]:
        """Writes one trip's stores, and returns each reduction's terms, folded over the chunks."""
        renderer = self.renderer
        renderer.prefetch([*(reduction.body for reduction in reductions), *(store.value for store in stores)])
        for scan, carry in carries.items():
            self._scan(scan, carry)
        terms = [self._terms(reduction.kind, reduction.body, column) for reduction in reductions]
        renderer.stores(stores)
        if self.tiling.sweeps[column].chunks == 1:
            return terms
        return [call("fold_chunks", f'"{r.kind}"', term) for r, term in zip(reductions, terms, strict=True)]

    def _terms(self, kind: str, body: Value, column: Var) -> str:
        """`body` in every chunk and lane, with the columns past the row's end made neutral."""
        renderer, (lanes, chunks) = self.renderer, self.tiling.sweeps[column]
        terms = renderer.variable(body)
        if column not in body.variables or (lanes.width > 1 and body not in lanes.varying):
            terms = call("spread", terms, chunks, lanes.width)
        if mask := renderer.mask([column], each_lane=True):
            terms = call("where", mask, terms, typed_literal(identity(kind, body.dtype)))
        return terms

    def _across_threads(self, reductions: Sequence[ir.Reduce], totals: Sequence[str]) -> None:
        """Combines the totals of a row's threads, so that each has the result."""
        writer, tiling, width = self.writer, self.tiling, self.tiling.row_lanes.width
        results = []
        for reduction, total in zip(reductions, totals, strict=True):
            if tiling.in_warp > 1:
                stride = [tiling.row_threads] * (tiling.along_rows and tiling.row_threads > 1)
                total = call("warp_reduce", f'"{reduction.kind}"', total, tiling.in_warp, *stride)
            results.append(writer.assign(f"{'warp' if tiling.groups > 1 else 'row'}_{reduction.kind}", total))
        if tiling.groups > 1 and reductions:
            tables = [self._publish(r.dtype, result) for r, result in zip(reductions, results, strict=True)]
            writer.line("barrier()")
            for k, (reduction, table) in enumerate(zip(reductions, tables, strict=True)):
                gathered = call("load", table, self._of_each_group(), *access(width, None))
                results[k] = writer.assign(
                    f"row_{reduction.kind}", call("fold_chunks", f'"{reduction.kind}"', gathered)
                )
        for reduction, result in zip(reductions, results, strict=True):
            self.renderer.known[reduction] = Text(result)

    def _group(self) -> str:
        return self.member if self.tiling.in_warp == 1 else f"{self.member} // {self.tiling.in_warp}"

    def _of_each_group(self) -> str:
        numbers = self.renderer.lane_numbers("chunks", self.tiling.groups)
        return linear((numbers, self.tiling.rows_per_block), (self.slot, 1))

    def _publish(self, dtype: DType, value: str) -> str:
        """Puts each warp's `value` into a new shared table."""
        writer, tiling = self.writer, self.tiling
        table = writer.assign("per_warp", call("shared", f'"{dtype}"', tiling.groups * tiling.rows_per_block))
        place = linear((self._group(), tiling.rows_per_block), (self.slot, 1))
        first = f"{self.member} % {tiling.in_warp} == 0" if tiling.in_warp > 1 else None
        writer.line(call("store", table, place, value, *access(tiling.row_lanes.width, first)))
        return table

    def _scan(self, scan: ir.Scan, carry: str) -> None:
        writer, tiling = self.writer, self.tiling
        terms = writer.assign("terms", self._terms("sum", scan.body, scan.column))
        own = writer.assign("own", call("fold_lanes", '"sum"', terms)) if self.renderer.lanes.width > 1 else terms
        earlier = [call("warp_prefix", own, tiling.in_warp)] + [carry] * bool(carry)
        total = call("warp_reduce", '"sum"', own, tiling.in_warp)
        if tiling.groups > 1:
            table = self._publish(scan.dtype, total)
            writer.line("barrier()")
            warps = writer.assign("warp_sums", call("load", table, self._of_each_group()))
            is_earlier = f"{self.renderer.lane_numbers('chunks', tiling.groups)} < {self._group()}"
            earlier.append(call("fold_chunks", '"sum"', call("where", is_earlier, warps, 0)))
            total = call("fold_chunks", '"sum"', warps)
        before = writer.assign("before", " + ".join(earlier))
        self.renderer.known[scan] = Text(writer.assign("cumsum", f"{before} + {call('lane_cumsum', terms)}"))
        if carry:
            writer.line(f"{carry} = {carry} + {total}")
            if tiling.groups > 1:
                writer.line("barrier()  # The next trip overwrites the shared table.")

    @contextlib.contextmanager
    def _combine_shares(self, reductions: Sequence[ir.Reduce]) -> Iterator[None]:
        """Each block files its share. The last to finish combines them, always in the same order."""
        writer, renderer, tiling = self.writer, self.renderer, self.tiling
        width, padded_rows = tiling.row_lanes.width, tiling.tiles * tiling.rows_per_block
        pitch, splits = writer.size(padded_rows, "pitch"), writer.size(tiling.splits, "splits")
        shares = (writer.scratch("shares", r.dtype, tiling.splits * padded_rows) for r in reductions)
        tables = [writer.pointer(buffer, width) for buffer in shares]
        tickets = writer.pointer(writer.scratch("tickets", DType.u32, tiling.tiles, is_tickets=True))
        place = linear((self.split, pitch), (self.row, 1))
        only = f"{self.member} == 0" if tiling.column_threads > 1 else None
        for reduction, table in zip(reductions, tables, strict=True):
            writer.line(call("store", table, place, renderer.known[reduction].code, *access(width, only)))
        writer.line("fence()")
        writer.line("barrier()")
        ticket = writer.assign("ticket", call("take_ticket", tickets, self.tile or 0, splits, f"{self.thread} == 0"))
        with renderer.scope(f"if block_any({ticket} == {writer.size(tiling.splits - 1, 'last')}):"):
            writer.line("fence()")
            totals = [writer.assign("partial", self._start(reduction, width)) for reduction in reductions]
            start = writer.name("start")
            with renderer.scope(f"for {start} in range(0, {splits}, {tiling.column_threads}):"):
                share = writer.assign("share", f"{start} + {self.member}")
                live = writer.assign("share_live", f"{share} < {splits}")
                for reduction, table, total in zip(reductions, tables, totals, strict=True):
                    term = call("load", table, linear((share, pitch), (self.row, 1)), width, live)
                    if reduction.kind != "sum":
                        term = call("where", live, term, typed_literal(identity(reduction.kind, reduction.dtype)))
                    writer.line(f"{total} = {_combined(reduction.kind, total, term)}")
            self._across_threads(reductions, totals)
            yield
