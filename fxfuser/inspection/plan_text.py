"""A plan as text that changes only when the plan does.

Node names, no-op views and the spelling of a reshape differ between torch versions, so none appears.
"""

from collections import Counter

from fxfuser.core.layout import Layout
from fxfuser.inspection.description import GraphReport, op_name
from fxfuser.lowering.ir.index import dense
from fxfuser.partition.graph import Kind, Node
from fxfuser.partition.plan import Partition

_SPELLINGS = {"_unsafe_view": "view", "_reshape_alias": "view", "lift_fresh_copy": "clone"}


def stable_text(graphs: list[GraphReport]) -> str:
    return "\n".join(_Printer(part).text() for graph in graphs for part in dict.fromkeys(graph.with_subgraphs()))


def _addressing(layout: Layout) -> Layout:
    """A dimension of one element may have any stride."""
    pairs = zip(layout.sizes, layout.strides, strict=True)
    return layout._replace(strides=tuple(stride if size != 1 else 0 for size, stride in pairs))


def _shown(node: Node) -> Node:
    """The node that stands for `node`: itself, or the tensor that it is just another name for."""
    while node.kind is Kind.VIEW and node.parent:
        parent = node.parent if node.parent.type else _shown(node.parent)
        is_same = node.type and parent.type and node.type.dtype == parent.type.dtype
        if node.type and not (is_same and _addressing(node.layout) == _addressing(parent.layout)):
            break
        node = parent
    return node


def _op(node: Node) -> str:
    producer = node.parent if node.kind is Kind.VIEW and node.parent and not node.parent.type else node
    name = op_name(producer).removeprefix("aten.").rsplit(".", 1)[0]
    return _SPELLINGS.get(name, name)


def _describe(node: Node) -> str:
    if node.type is None:
        return ""
    sizes, strides, offset = _addressing(node.layout)
    steps = "" if strides == _addressing(dense(sizes)).strides else f" strides {list(strides)}"
    return f": {node.type}{steps}{f' offset {offset}' if offset else ''}"


class _Printer:
    def __init__(self, graph: GraphReport) -> None:
        self.graph, self.plan = graph, graph.compiled.plan
        self.copies = Counter(node for partition in self.plan.partitions for node in partition.nodes)
        self.names: dict[Node, str] = {}
        self.counts: Counter[str] = Counter()

    def name(self, node: Node) -> str:
        node = _shown(node)
        if node not in self.names:
            prefix = "in" if node.kind is Kind.INPUT else "t"
            self.names[node] = f"{prefix}{self.counts[prefix]}"
            self.counts[prefix] += 1
        return self.names[node]

    def text(self) -> str:
        body = []
        for partition, report in zip(self.plan.partitions, self.graph.partitions, strict=True):
            kernel = report.kernel
            traffic = f" (reads {kernel.bytes_read} B, writes {kernel.bytes_written} B)" if kernel else ""
            if lines := [self.line(node, partition) for node in partition.nodes if _shown(node) is node]:
                body += [f"{report.kind}{traffic}", *lines]
        body.append(f"return {', '.join(map(self.name, self.plan.graph.returned))}".rstrip())
        inputs = [f"  {name}{_describe(node)}" for node, name in self.names.items() if node.kind is Kind.INPUT]
        return "\n".join([f"{self.graph.compiled.role} graph", *inputs, *body])

    def line(self, node: Node, partition: Partition) -> str:
        operands = ", ".join(map(self.name, node.arguments))
        regions = dict(partition.group.stores).get(node) if partition.group else None
        notes = ["cloned"] * (self.copies[node] > 1)
        if regions:
            notes.append("stored" if regions == (node.footprint,) else "stored in part")
        return f"  {self.name(node)} = {_op(node)}({operands}){_describe(node)}{''.join(f', {note}' for note in notes)}"
