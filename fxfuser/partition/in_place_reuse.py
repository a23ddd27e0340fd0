"""Finds the operands that die in each kernel, and the results that could take their memory.

Whether the kernel's loops allow that is for lowering to say.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from fxfuser.core.liveness import last_uses
from fxfuser.core.torch_internals import is_builtin
from fxfuser.partition.graph import Graph, Kind, Node
from fxfuser.partition.plan import Partition, Plan

_LEAST_BYTES = 1 << 20


class Vacancy(NamedTuple):
    """A partition, the buffers that nothing reads after it, and its results that need a buffer."""

    partition: Partition
    dying: list[Node]
    results: list[Node]


def vacancies(plan: Plan) -> Iterator[Vacancy]:
    """The partitions in which a large buffer dies, and which make a result."""
    graph, shared = plan.graph, _shared(plan.graph)
    kept = shared | {output.storage for output in graph.returned}
    last_use = last_uses([need.storage for node in part.nodes for need in node.needs] for part in plan.partitions)
    for position, partition in enumerate(plan.partitions):
        nodes = partition.group.ops if partition.group else partition.nodes[:1]
        made = [op for op, _ in partition.group.stores] if partition.group else nodes
        operands = dict.fromkeys(need for node in nodes for need in node.needs if need not in nodes)
        dying = [n for n in operands if n not in kept and last_use[n.storage] == position and _is_free(n, graph)]
        results = [node for node in made if node not in shared and fills_its_buffer(node)]
        if dying and results:
            yield Vacancy(partition, dying, results)


def fills_its_buffer(node: Node) -> bool:
    """Whether `node` is one tensor that is traced as all of a storage."""
    type = node.type
    return bool(type and not (node.parent or type.batch or type.storage_offset)) and (
        node.layout.span == node.layout.numel
    )


def _shared(graph: Graph) -> set[Node]:
    """The buffers that an alias, or code that is not torch's, could hold on to."""
    shared = set(graph.read_as_storage)
    for node in (node for node in graph.nodes if node.target is not torch.ops.aten.sym_size.int):
        if node.kind is Kind.META or node.updates_in_place or (node.kind is Kind.ATEN and not is_builtin(node.target)):
            shared.update(tensor.storage for tensor in (node.inputs[:1] if node.updates_in_place else node.inputs))
        elif node.kind is Kind.ATEN and node.parent:
            shared.add(node.storage)
    return shared


def _is_free(buffer: Node, graph: Graph) -> bool:
    """Whether `buffer` is worth overwriting, and is not known to be someone else's."""
    if buffer.new_bytes < _LEAST_BYTES or not fills_its_buffer(buffer):
        return False
    if buffer.kind is Kind.INPUT:
        return graph.frees_arguments and buffer in graph.arguments and buffer not in graph.held
    maker = buffer.inputs[0] if buffer.kind is Kind.META and buffer.inputs else buffer
    return is_builtin(maker.target)
