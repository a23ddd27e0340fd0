"""The partitioner's result, and the placing of views around and inside kernels."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from fxfuser.partition.graph import Graph, Group, Kind, Node, in_program_order
from fxfuser.partition.placement import Cost
from fxfuser.partition.timeline import Order


@dataclass(frozen=True)
class Partition:
    """One kernel, one ATen call with the `getitem`s of its results, or a run of calls that move no data."""

    kind: Literal["meta", "kernel", "aten"]
    nodes: tuple[Node, ...]
    """In run order. A node in several partitions is cloned: a view, or a recomputed op."""
    group: Group | None = None

    @property
    def ops(self) -> list[str]:
        return [node.name for node in self.nodes]


@dataclass(frozen=True)
class Plan:
    """A graph's partitions in run order."""

    graph: Graph
    partitions: tuple[Partition, ...]
    cost: Cost
    set_apart: Mapping[Group, Node]
    """The kernels that have a launch of their own only so as to overlap a collective, each with that collective."""
    why_unmerged: str
    """The reason for a cut between two kernels that the rules would accept as one."""
    why_library: Mapping[Node, str]
    """Why each dense matmul that is a call has no epilogue."""

    def why_called(self, call: Node) -> str:
        """Why an ATen node is left to PyTorch."""
        return f"it stays with cuBLAS: {self.why_library[call]}" if call in self.why_library else call.reason


def assemble(graph: Graph, order: Order, why_unmerged: str) -> Plan:
    """Makes partitions of the steps in `order`. Views and empty tensors go just before their first user."""
    partitions: list[Partition] = []
    meta: list[Node] = []
    in_meta: set[Node] = set()

    def add_meta(nodes: Iterable[Node]) -> None:
        fresh = in_program_order(set(nodes) - in_meta)
        meta.extend(fresh)
        in_meta.update(fresh)

    def add(partition: Partition | None) -> None:
        partitions.extend(filter(None, [Partition("meta", tuple(meta)) if meta else None, partition]))
        meta.clear()

    for step in order.steps:
        if isinstance(step, Group):
            leading, inner = _split_views(step)
            numbers = _views(number for op in step.ops for number in op.numbers)
            add_meta(leading | numbers | _allocations(tensor for op in step.ops for tensor in op.inputs))
            add(Partition("kernel", tuple(in_program_order({*step.with_inlined, *inner})), step))
        elif not step.is_allocation:
            add_meta(_views(step.inputs) | _allocations(step.inputs))
            if step.kind is Kind.ATEN:
                add(Partition("aten", (step,)))
            elif (
                step.target is operator.getitem
                and step.args[0].kind is Kind.ATEN
                and partitions[-1].nodes[0] is step.args[0]
            ):
                partitions[-1] = Partition("aten", (*partitions[-1].nodes, step))
            else:
                add_meta([step])
    add_meta(_views(graph.returned) | _allocations(graph.returned))
    add(None)
    return Plan(graph, tuple(partitions), order.cost, order.set_apart, why_unmerged, order.why_library)


def _views(tensors: Iterable[Node]) -> set[Node]:
    return {view for tensor in tensors for view in tensor.view_chain()}


def _allocations(tensors: Iterable[Node]) -> set[Node]:
    return {tensor.base for tensor in tensors if tensor.base.is_allocation}


def _split_views(group: Group) -> tuple[set[Node], set[Node]]:
    """The views that lead from each buffer up to its first fork, and the rest, which the kernel clones."""
    by_base: dict[Node, list[Node]] = defaultdict(list)
    for op in group.ops:
        for tensor in op.inputs:
            by_base[tensor.base].append(tensor)
    computed = set(group.ops)
    leading: set[Node] = set()
    for base, tensors in by_base.items():
        if base not in computed:
            leading |= set.intersection(*(set(tensor.view_chain()) for tensor in tensors))
    return leading, _views(tensor for tensors in by_base.values() for tensor in tensors) - leading
