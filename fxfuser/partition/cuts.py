"""Says why partitions were not fused."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fxfuser.partition.demand import Demand
from fxfuser.partition.graph import Kind, Node, Rules
from fxfuser.partition.plan import Plan


class Cut(NamedTuple):
    """Why two kernels are not one. `earlier` and `later` are their positions in the plan."""

    earlier: int
    later: int
    reason: str


def find_cuts(plan: Plan, rules: Rules) -> list[Cut]:
    """The cuts between kernels that follow one another, and between each kernel and those whose results it reads.

    An ATen call is a cut in itself; its node holds the reason.
    """
    kernels = {k: partition.group for k, partition in enumerate(plan.partitions) if partition.group}
    writer = {op: k for k, group in kernels.items() for op, _ in group.stores}
    pairs = set(itertools.pairwise(kernels))
    for k, group in kernels.items():
        pairs |= {(writer[n], k) for op in group.ops for n in op.needs if n in writer and n not in group.ops}
    demand = Demand(plan.graph, rules)

    def reason(earlier: int, later: int) -> str:
        if blocker := next(_between(plan, earlier, later), None):
            return f"{blocker.name} must run between them"
        if collective := plan.set_apart.get(kernels[later]) or plan.set_apart.get(kernels[earlier]):
            return f"apart, one of them overlaps {collective.name}"
        if matmuls := kernels[later].dense_matmuls:
            return f"the kernel of {matmuls[0].name} takes only ops that follow it"
        if matmuls := kernels[earlier].dense_matmuls:
            return f"the kernel of {matmuls[0].name} has the epilogue that is estimated to gain most"
        ops = {*kernels[earlier].ops, *kernels[later].ops}
        if update := next(
            (p for op in ops for p in plan.graph.predecessors[op] if p in ops and p.updates_in_place), None
        ):
            return f"{update.name} must update its tensor before that is read again"
        refusal = rules.refusal(demand.group(ops))
        return refusal.reason if refusal else plan.why_unmerged

    return [Cut(earlier, later, reason(earlier, later)) for earlier, later in sorted(pairs)]


def _between(plan: Plan, earlier: int, later: int) -> Iterator[Node]:
    """Nodes on a path from one partition to the other, ATen calls first."""
    predecessors, partitions = plan.graph.predecessors, plan.partitions
    middle = [node for partition in partitions[earlier + 1 : later] for node in partition.nodes if node in predecessors]
    downstream = set(partitions[earlier].nodes)
    for node in middle:
        if not downstream.isdisjoint(predecessors[node]):
            downstream.add(node)
    upstream = {before for node in partitions[later].nodes for before in predecessors.get(node, ())}
    for node in reversed(middle):
        if node in upstream:
            upstream.update(predecessors[node])
    ends = {*partitions[earlier].nodes, *partitions[later].nodes}
    on_path = [node for node in middle if node in downstream and node in upstream and node not in ends]
    yield from sorted(on_path, key=lambda node: node.kind is not Kind.ATEN)
