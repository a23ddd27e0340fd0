"""The report that `explain` returns, and its text."""

import html
import os
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from fxfuser.compiler import CompiledGraph
from fxfuser.inspection.costs import costs_of, duration, planned_calls
from fxfuser.inspection.description import (
    GraphReport,
    KernelReport,
    PartitionReport,
    ShardReport,
    byte_count,
    candidate_lines,
    describe,
    shape_text,
)
from fxfuser.inspection.graph_breaks import EagerOp, GraphBreak, eager_op_lines, graph_break_lines
from fxfuser.inspection.viewer import render_page
from fxfuser.inspection.viewer.overview import Overview

_OPS_WIDTH = 72
_NOTABLE_MICROSECONDS = 5


class Report:
    """The graphs of one call, in run order."""

    def __init__(
        self,
        graphs: Iterable[CompiledGraph],
        uncompiled: Iterable[str] = (),
        graph_breaks: Iterable[GraphBreak] = (),
        eager_ops: Iterable[EagerOp] = (),
    ) -> None:
        self.graph_breaks = list(graph_breaks)
        self.eager_ops = list(eager_ops)
        """The ops that ran outside any graph, in order. Views are left out."""
        self.uncompiled = list(dict.fromkeys(uncompiled))
        """A line for each reason why a whole function, graph or call runs in PyTorch."""
        order = list(graphs)
        described = {graph: describe(graph) for graph in dict.fromkeys(order)}
        self._graphs = [described[graph] for graph in order]
        self.partitions = [partition for graph in self._graphs for partition in graph.all_partitions()]
        """Those of a subgraph follow each call of it. Both branches are there, and the body of a loop once."""
        self.kernels = [kernel for partition in self.partitions for kernel in _kernels(partition)]
        self.fallbacks = [op for partition in self.partitions for op in partition.fallbacks]
        parts = [part for graph in self._graphs for part in graph.with_subgraphs()]
        self.collectives = [collective for part in parts for collective in part.collectives]
        self.shards = [shard for graph in self._graphs for shard in graph.shards]
        self.bytes_read = sum(kernel.bytes_read for kernel in self.kernels)
        self.bytes_written = sum(kernel.bytes_written for kernel in self.kernels)

    def summary(self) -> str:
        """The totals that `print(report)` ends with."""
        left = ", ".join(f"{count} x {op}" for op, count in Counter(self.fallbacks).items()) or "nothing"
        overlapped = sum(bool(collective.overlaps) for collective in self.collectives)
        collectives = f"\ncollectives: {len(self.collectives)}, of which {overlapped} with other work before the wait"
        totals = (
            f"kernel launches: {len(self.kernels)} ({len({kernel.source for kernel in self.kernels})} distinct),"
            f" reading {byte_count(self.bytes_read)} and writing {byte_count(self.bytes_written)}\n"
            f"left to PyTorch: {left}{collectives if self.collectives else ''}"
        )
        return "\n".join([totals, *self._outside_graphs()])

    def _outside_graphs(self) -> list[str]:
        return [*self.uncompiled, *eager_op_lines(self.eager_ops), *graph_break_lines(self.graph_breaks)]

    def __str__(self) -> str:
        tables = (table for number, graph in enumerate(self._graphs) for table in _tables(graph, number))
        if not self._graphs:
            return "\n".join(["no graph was compiled", *self._outside_graphs()])
        return "\n\n".join([*tables, self.summary()])

    def __repr__(self) -> str:
        return str(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page that needs no other file and no network."""
        Path(path).write_text(self._page(), encoding="utf-8")

    def _repr_html_(self) -> str:
        """The page, for a notebook. Its frame keeps its scripts and styles to itself."""
        style = "width: 100%; height: 640px; border: 1px solid #d5dae3"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self._page())}"></iframe>'

    def _page(self) -> str:
        return render_page(self._graphs, self.summary(), self._overview())

    def _overview(self) -> Overview:
        costs = costs_of(self._graphs, planned_calls(self._graphs))
        total = f"estimated device time: {duration(sum(row.microseconds for row in costs))}"
        return Overview([total, "All times are estimates. On a GPU, fxfuser.profile measures them."], costs)


def _estimates(partition: PartitionReport) -> list[str]:
    """A line for each kernel that takes much longer than a launch."""
    long = (kernel for kernel in _kernels(partition) if kernel.estimated_microseconds >= _NOTABLE_MICROSECONDS)
    return [f"estimated at {k.estimated_microseconds:.0f} µs, limited by {k.limited_by}" for k in long]


def _kernels(partition: PartitionReport) -> list[KernelReport]:
    return [partition.kernel] if partition.kernel else partition.library_kernels


def _tables(graph: GraphReport, number: int) -> list[str]:
    """The table of `graph`, and then one for each of its distinct subgraphs."""
    labels, calls = graph.labels(number), Counter(graph.with_subgraphs())
    counts = {part: f", {count} calls" if count > 1 else "" for part, count in calls.items()}
    return [f"{label} ({part.compiled.role}{counts[part]})\n{_table(part, labels)}" for part, label in labels.items()]


def _table(graph: GraphReport, labels: Mapping[GraphReport, str]) -> str:
    copies = Counter(op for partition in graph.partitions for op in partition.ops)
    lines = [f"{'#':>4}  {'kind':<6}  {'read':>10}  {'written':>10}  ops"]
    indent = " " * (len(lines[0]) - len("ops"))
    for number, partition in enumerate(graph.partitions):
        traffic = zip(*((kernel.bytes_read, kernel.bytes_written) for kernel in _kernels(partition)), strict=True)
        read, written = [byte_count(sum(counts)) for counts in traffic] or ("", "")
        ops = textwrap.wrap(", ".join(f"{op}*" if copies[op] > 1 else op for op in partition.ops), _OPS_WIDTH)
        lines.append(f"{number:>4}  {partition.kind:<6}  {read:>10}  {written:>10}  {ops[0]}")
        called = (f"{subgraph.compiled.role}: {labels[subgraph]}" for subgraph in partition.subgraphs)
        measures = (*candidate_lines(partition), *_estimates(partition))
        notes = (f"- {note}" for note in (*called, *partition.reasons, *measures))
        lines += [indent + line for line in (*ops[1:], *notes)]
    if copies and max(copies.values()) > 1:
        lines.append("      * cloned: in more than one partition")
    return "\n".join([*lines, *_shard_table(graph.shards)])


def _shard_table(shards: list[ShardReport]) -> list[str]:
    rows = [(s.name, shape_text(s.local_shape), shape_text(s.logical_shape), ", ".join(s.placements)) for s in shards]
    rows = [("shard", "local", "logical", "placements"), *rows] if rows else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [f"      {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows]
