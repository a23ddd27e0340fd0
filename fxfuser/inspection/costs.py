"""The table of a step's costs: a row for each partition, with its repeats added up."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

import torch

from fxfuser.core.sizes import Symbol
from fxfuser.inspection.description import GraphReport, op_name
from fxfuser.inspection.work import Work, work_of
from fxfuser.partition.graph import Kind
from fxfuser.partition.origins import UserLine, user_line

_FOREMOST = 1 << 60


class Place(NamedTuple):
    """A partition, by its number in its graph."""

    graph: GraphReport
    number: int


class Rates(NamedTuple):
    """What a GPU was measured to reach, in a microsecond: the bytes of a copy, and a large matmul's operations."""

    bytes: float | None = None
    operations: Mapping[torch.dtype, float] = {}


@dataclass(kw_only=True)
class Timing:
    """How often a partition ran in one step, and what the device did for it."""

    calls: int = 0
    microseconds: float = 0
    """Of all its calls."""
    device_kernels: dict[str, float] = field(default_factory=dict, repr=False)
    """The microseconds of each kernel, by the name that the profiler gives it."""

    def add(self, kernel: str, microseconds: float) -> None:
        self.microseconds += microseconds
        self.device_kernels[kernel] = self.device_kernels.get(kernel, 0) + microseconds


@dataclass
class Cost(Timing):
    """Equal partitions, such as one from each layer, or all calls of an op outside the graphs."""

    name: str
    kind: str
    """Such as `"our kernels"`, `"library matmuls"` or `"outside any graph"`."""
    phase: str
    """`"forward"`, `"backward"` or `"inference"`. Empty outside the graphs."""
    lines: list[UserLine]
    """The user's lines, the weightiest first."""
    share: float = 0
    """Of the step's device time."""
    of_bandwidth: float | None = None
    """Its bytes a second, over those of a copy on this GPU. None unless both were measured."""
    of_matmul_rate: float | None = None
    """Its operations a second, over those of a large matmul on this GPU. None unless both were measured."""
    tensor: str = ""
    """The type of its largest result."""
    work: Work = field(default=Work(""), repr=False)
    places: dict[Place, float] = field(default_factory=dict, repr=False)
    """Its partitions, each with its microseconds."""

    @property
    def of_limit(self) -> tuple[float, str] | None:
        """The nearer of the two limits, as a share and a name."""
        shares = ((self.of_bandwidth, "bandwidth"), (self.of_matmul_rate, "matmul rate"))
        return max(((share, name) for share, name in shares if share is not None), default=None)


def duration(microseconds: float) -> str:
    if microseconds < 1000:
        return f"{microseconds:.{0 if microseconds >= 100 else 1}f} µs"
    return f"{microseconds / 1e3:.2f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:.2f} s"


def short_line(line: UserLine | None) -> str:
    """A line of the user's, without its file's folder."""
    return str(line._replace(file=PurePath(line.file).name)) if line else ""


def phases_of(graphs: Iterable[GraphReport]) -> dict[GraphReport, str]:
    """Each graph and subgraph, with the role of the whole graph that it is part of."""
    return {part: graph.compiled.role for graph in graphs for part in graph.with_subgraphs()}


def name_of(place: Place) -> str:
    """A kernel's name, or the ops that a partition leaves to PyTorch."""
    report = place.graph.partitions[place.number]
    kernels = [report.kernel] if report.kernel else report.library_kernels
    names = [*(op.removesuffix(".default") for op in report.fallbacks), *(kernel.name for kernel in kernels)]
    first = place.graph.compiled.plan.partitions[place.number].nodes[0]
    return " + ".join(dict.fromkeys(names)) or op_name(first).removesuffix(".default")


def lines_of(place: Place) -> list[UserLine]:
    """The user's lines of a partition: those of its matmuls first, and then by the bytes that their ops compute."""
    nodes, weights = place.graph.compiled.plan.partitions[place.number].nodes, Counter[UserLine]()
    for node in nodes:
        if line := user_line(node):
            weights[line] += _FOREMOST if node.is_matmul else node.new_bytes
    return [line for line, _ in weights.most_common()]


def planned_calls(graphs: Sequence[GraphReport]) -> dict[Place, Timing]:
    """Counts the calls of each partition from the plans alone, with both branches, and a loop's body once."""
    counts = Counter(part for graph in graphs for part in graph.with_subgraphs())
    return {Place(part, k): Timing(calls=count) for part, count in counts.items() for k in range(len(part.partitions))}


def costs_of(
    graphs: Sequence[GraphReport],
    timings: Mapping[Place, Timing],
    is_measured: bool = False,
    values: Mapping[GraphReport, Mapping[Symbol, int]] = {},
    outside: Iterable[Cost] = (),
) -> list[Cost]:
    """Adds up equal partitions, the most costly first. Times are estimated unless `timings` has measured ones."""
    phases, rows = phases_of(graphs), dict[Hashable, Cost]()
    for place, timing in timings.items():
        graph, number = place
        report, nodes = graph.partitions[number], graph.compiled.plan.partitions[number].nodes
        if report.kind in ("meta", "call") and not timing.microseconds:
            continue
        lines, name = lines_of(place), name_of(place)
        types = tuple(node.type for each in nodes if each.kind is not Kind.VIEW for node in (*each.inputs, each))
        shapes = tuple(type and (type.dtype, *type.layout[:2]) for type in types)
        key = (phases[graph], name, report.kernel and report.kernel.source, shapes, *lines[:1])
        if key not in rows:
            work = work_of(graph, number, values.get(graph, {}))
            largest = max((node for node in nodes if node.type), key=lambda node: node.new_bytes, default=None)
            rows[key] = Cost(name, work.kind, phases[graph], [], tensor=str(largest.type) if largest else "", work=work)
        row = rows[key]
        row.places[place] = timing.microseconds if is_measured else timing.calls * row.work.estimated_microseconds
        row.calls += timing.calls
        row.microseconds += 0 if is_measured else row.places[place]
        for kernel, microseconds in timing.device_kernels.items():
            row.add(kernel, microseconds)
        row.lines += [line for line in lines if line not in row.lines]
    costs = sorted([*rows.values(), *outside], key=lambda row: -row.microseconds)
    total = sum(row.microseconds for row in costs)
    for row in costs:
        row.share = row.microseconds / total if total else 0
    return costs


def hold_to_rates(costs: Iterable[Cost], rates: Rates) -> None:
    """Fills in how near each measured row comes to the GPU's rates."""
    for row in (row for row in costs if row.microseconds):
        each = row.microseconds / row.calls
        if row.work.bytes and rates.bytes:
            row.of_bandwidth = row.work.bytes / each / rates.bytes
        if row.work.dtype and row.work.dtype in rates.operations:
            row.of_matmul_rate = row.work.operations / each / rates.operations[row.work.dtype]


def totals_by_kind(costs: Iterable[Cost]) -> list[Cost]:
    """A row for each kind, the most costly first."""
    totals: dict[str, Cost] = {}
    for row in costs:
        total = totals.setdefault(row.kind, Cost(row.kind, row.kind, "", []))
        total.calls += row.calls
        total.microseconds += row.microseconds
        total.share += row.share
    return sorted(totals.values(), key=lambda total: -total.microseconds)
