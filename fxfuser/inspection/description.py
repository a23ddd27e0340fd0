"""Describes one compiled graph as plain values, for reports, plan text and the plan page."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from torch import fx

from fxfuser.compiler import CompiledGraph, LoweredGraph
from fxfuser.core.collectives import op_of
from fxfuser.core.sizes import Size, evaluate
from fxfuser.core.subgraphs import higher_order_name
from fxfuser.language.kernel import LIBRARY, Choice, Variant
from fxfuser.lowering.attention.launch import LoweredAttention
from fxfuser.lowering.dense_variants import DenseVariants
from fxfuser.lowering.kernel import LoweredKernel
from fxfuser.lowering.matmul_variants import MatmulVariants
from fxfuser.partition.cuts import find_cuts
from fxfuser.partition.graph import Kind, Node
from fxfuser.partition.plan import Partition, Plan
from fxfuser.runtime.launcher import Launcher
from fxfuser.runtime.program import Launch


@dataclass(frozen=True)
class KernelReport:
    name: str
    source: str
    bytes_read: int
    bytes_written: int
    estimated_microseconds: float = 0
    """Its expected time on the GPU that it was planned for."""
    limited_by: str = ""
    """`"bandwidth"`, `"coalescing"`, `"arithmetic"` or `"occupancy"`."""


@dataclass(frozen=True)
class CandidateReport:
    """One way to run a matmul with a quantized or sparse weight."""

    name: str
    is_chosen: bool
    microseconds: float | None = None
    """None unless it was timed."""
    refusal: str | None = None


@dataclass(frozen=True)
class PartitionReport:
    kind: str
    """`"meta"`, `"kernel"`, `"aten"`, or `"call"` for a region, a branch or a loop."""
    ops: list[str]
    """The names of its graph nodes. A clone goes by its original's name."""
    kernel: KernelReport | None = None
    fallbacks: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    """Why it is not fused with the partitions before it."""
    lowered: LoweredKernel | None = field(default=None, repr=False, compare=False)
    candidates: list[CandidateReport] = field(default_factory=list)
    library_kernels: list[KernelReport] = field(default_factory=list)
    """On a matmul's library route, those that run before and after cuBLAS."""
    subgraphs: list["GraphReport"] = field(default_factory=list, repr=False)
    """What a call runs."""


@dataclass(frozen=True)
class CollectiveReport:
    op: str
    partition: PartitionReport = field(repr=False)
    waits: list[PartitionReport] = field(repr=False)
    overlaps: list[PartitionReport] = field(repr=False)
    """The kernels and ATen calls that run before its first wait."""


@dataclass(frozen=True)
class ShardReport:
    """A tensor that is this rank's part of a DTensor. A symbolic size is given as text."""

    name: str
    local_shape: tuple[int | str, ...]
    logical_shape: tuple[int | str, ...]
    placements: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class GraphReport:
    compiled: LoweredGraph
    partitions: list[PartitionReport]
    collectives: list[CollectiveReport]
    shards: list[ShardReport]

    def with_subgraphs(self) -> Iterator["GraphReport"]:
        """This graph and then its subgraphs at any depth, each as often as a partition calls it."""
        yield self
        for partition in self.partitions:
            for subgraph in partition.subgraphs:
                yield from subgraph.with_subgraphs()

    def all_partitions(self) -> Iterator[PartitionReport]:
        """Its partitions in run order, with those of the subgraphs after each call."""
        for partition in self.partitions:
            yield partition
            for subgraph in partition.subgraphs:
                yield from subgraph.all_partitions()

    def labels(self, number: int) -> dict["GraphReport", str]:
        """Names this graph `graph 2`, given 2, and its distinct subgraphs `graph 2.1`, `graph 2.2` and so on."""
        distinct = dict.fromkeys(self.with_subgraphs())
        return {graph: f"graph {number}.{k}" if k else f"graph {number}" for k, graph in enumerate(distinct)}


def op_name(node: Node) -> str:
    """Returns a name such as `aten.mm.default`. A target that is no ATen op goes by its own name."""
    return str(node.target) if hasattr(node.target, "overloadpacket") else getattr(node.target, "__name__", node.name)


def byte_count(count: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count} B"


def describe(graph: CompiledGraph) -> GraphReport:
    return _describe(graph, graph.executable.launchers, {})


def _describe(
    graph: LoweredGraph, launchers: Mapping[Launch, Launcher], described: dict[LoweredGraph, GraphReport]
) -> GraphReport:
    reports = []
    for partition in graph.plan.partitions:
        if subgraphs := graph.subgraphs.get(partition.nodes[0]):
            called = [described.get(subgraph) or _describe(subgraph, launchers, described) for subgraph in subgraphs]
            reports.append(PartitionReport("call", partition.ops, subgraphs=called))
        elif attention := graph.attentions.get(partition.nodes[0]):
            reports.append(_attention(attention, partition, launchers[attention.launch]))
        else:
            reports.append(_partition(graph, partition, launchers))
    for partition, report in zip(graph.plan.partitions, reports, strict=True):
        report.reasons.extend(node.note for node in partition.nodes if node.note and node.kind is not Kind.VIEW)
    for cut in find_cuts(graph.plan, graph.rules):
        reports[cut.later].reasons.append(f"cut from {cut.earlier}: {cut.reason}")
    nodes = (node for node in graph.plan.graph.nodes if node.type)
    shards = [ShardReport(n.name, tuple(map(_size, n.layout.sizes)), *n.logical) for n in nodes if n.logical]
    described[graph] = GraphReport(graph, reports, _collectives(graph.plan, reports), shards)
    return described[graph]


def _size(size: Size) -> int | str:
    return size if isinstance(size, int) else str(size)


def shape_text(shape: Iterable[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _collectives(plan: Plan, reports: list[PartitionReport]) -> list[CollectiveReport]:
    """Describes the collectives, and notes in `reports` which collective and wait belong together."""
    graph, found = plan.graph, []
    places = {partition.nodes[0]: k for k, partition in enumerate(plan.partitions) if partition.kind == "aten"}
    messages = {places[call] for call in (*graph.collectives, *graph.waits)}
    for wait, collective in graph.waits.items():
        awaited = f"the collective in {places[collective]}" if collective else wait.inputs[0].name
        reports[places[wait]].reasons[:] = [f"waits for {awaited}"]
    for collective, waits in graph.collectives.items():
        op, start = str(op_of(collective.target, collective.args)), places[collective]
        ends = sorted(places[wait] for wait in waits)
        during = [k for k in range(start, min(ends, default=start)) if reports[k].kind != "meta" and k not in messages]
        notes = [f"collective: {op}", *[f"waited for in {k}" for k in ends[:1]]]
        if during:
            notes.append(f"overlaps {', '.join(map(str, during))}")
        reports[start].reasons[:] = ["; ".join(notes)]
        found.append(CollectiveReport(op, reports[start], [reports[k] for k in ends], [reports[k] for k in during]))
    for partition, report in zip(plan.partitions, reports, strict=True):
        if partition.group and (collective := plan.set_apart.get(partition.group)):
            report.reasons.insert(0, f"has a launch of its own, to overlap the collective in {places[collective]}")
    return found


def _why_not_lowered(plan: Plan, call: Node) -> str:
    if not (higher_order_name(call.target) and any(isinstance(node.target, fx.GraphModule) for node in call.inputs)):
        return plan.why_called(call)
    wrapped = higher_order_name(call.args[0])  # Functionalization wraps an op that updates its operands.
    cause = f"this {wrapped} updates an operand" if wrapped else f"only {op_name(call)} itself can run them"
    return f"its subgraphs run in PyTorch as they were written, since {cause}"


def _partition(graph: LoweredGraph, partition: Partition, launchers: Mapping[Launch, Launcher]) -> PartitionReport:
    if partition.kind == "meta":
        return PartitionReport("meta", partition.ops)
    if partition.kind == "aten":
        call = partition.nodes[0]
        reason = f"not lowered: {_why_not_lowered(graph.plan, call)}"
        return PartitionReport("aten", partition.ops, None, [op_name(call)], [reason])
    launch = graph.lowered.launches[partition]
    launcher, variants = launchers[launch], graph.lowered.specializer.variants_of(launch)
    lowered = variants.lowered(launcher.latest_values) if variants and not launcher.failure else None
    if lowered is None:
        left = [op_name(node) for node in partition.nodes if node.kind is not Kind.VIEW]
        reason = (
            f"its kernel could not be built: {launcher.failure}"
            if launcher.failure or not variants
            else "a tensor is empty in this call, or has its strides in another order"
        )
        return PartitionReport("aten", partition.ops, None, left, [reason])
    choice, candidates = launcher.tuned_variant or lowered.variant, []
    if isinstance(variants, (MatmulVariants, DenseVariants)):
        choice = launcher.tuned_variant or variants.specialize(lowered.values, with_candidates=False).choice
        outcomes = launcher.tuning_run.outcomes if launcher.tuning_run else {}
        candidates = _candidates(variants.refusals(lowered.values), choice, outcomes)
        if choice is LIBRARY:
            parts, calls = variants.library_work(lowered.values)
            how, why = "kernels of ours do the rest", "it has too many rows for one kernel to win"
            if isinstance(variants, DenseVariants):
                how, why = "a kernel of ours finishes its result", "this call is too small for one kernel to win"
            how = f"{how}, and cuBLAS multiplies" if calls else "it runs as several kernels"
            left, reason = [*map(op_name, calls)], f"{how}: {'no kernel was faster' if outcomes else why}"
            return PartitionReport(
                "aten", partition.ops, None, left, [reason], None, candidates, [*map(_kernel, parts)]
            )
    assert isinstance(choice, Variant)
    lowered = replace(lowered, variant=choice)
    return PartitionReport("kernel", partition.ops, _kernel(lowered), lowered=lowered, candidates=candidates)


def _attention(attention: LoweredAttention, partition: Partition, launcher: Launcher) -> PartitionReport:
    if launcher.failure:
        reason = f"its kernel could not be built: {launcher.failure}"
        return PartitionReport("aten", partition.ops, None, [op_name(partition.nodes[0])], [reason])
    values = launcher.latest_values or {symbol: symbol.hint for symbol in attention.launch.symbols}
    read, written = (
        sum(evaluate(tensor.footprint.numel, values) * tensor.tensor.dtype.itemsize for tensor in {*tensors})
        for tensors in (attention.read, attention.written)
    )
    kernel, instructions = attention.kernel, "wgmma" if attention.kernel.has_warpgroups else "mma.sync"
    route = f"attention in a generated kernel, on {instructions}: {attention.tiling}"
    return PartitionReport(
        "kernel", partition.ops, KernelReport(kernel.name, kernel.source, read, written), [], [route]
    )


def _kernel(lowered: LoweredKernel) -> KernelReport:
    kernel, estimate = lowered.kernel, lowered.estimate
    read, written = sum(lowered.reads.values()), sum(lowered.writes.values())
    return KernelReport(kernel.name, kernel.source, read, written, estimate.microseconds, estimate.limit)


def _candidates(
    refusals: Mapping[str, str | None], chosen: Choice, outcomes: Mapping[Choice, float | str]
) -> list[CandidateReport]:
    """Lists a matmul's candidates, the fastest first and the refused last."""
    results = {chosen.label: None, **refusals, **{choice.label: outcome for choice, outcome in outcomes.items()}}
    reports = (
        CandidateReport(name, name == chosen.label, *((1000 * v, None) if isinstance(v, float) else (None, v)))
        for name, v in results.items()
        if v is not None or not outcomes
    )
    return sorted(reports, key=lambda report: (report.refusal is not None, report.microseconds or 0))


def candidate_lines(partition: PartitionReport) -> list[str]:
    """Returns a line for each candidate once they have been timed, and until then one for the rule's choice."""
    candidates = partition.candidates
    if not any(candidate.microseconds for candidate in candidates):
        usable = sum(candidate.refusal is None for candidate in candidates)
        return [f"by rule, of {usable} candidates: {c.name}" for c in candidates if c.is_chosen and usable > 1]
    return [
        f"refused: {c.name}: {c.refusal}"
        if c.refusal
        else f"{c.microseconds:.1f} µs: {c.name}{' (chosen)' if c.is_chosen else ''}"
        for c in candidates
    ]
