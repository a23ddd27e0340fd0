"""Describes one graph for the page, as JSON values."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from fxfuser.inspection.costs import Place, lines_of
from fxfuser.inspection.description import (
    GraphReport,
    PartitionReport,
    byte_count,
    candidate_lines,
    op_name,
    shape_text,
)
from fxfuser.inspection.viewer.collapsing import find_folds
from fxfuser.partition.graph import Kind, Node
from fxfuser.partition.origins import UserLine, is_torchs, stack_of, user_line
from fxfuser.partition.plan import Partition


def describe_graph(graph: GraphReport, places: Mapping[GraphReport, int]) -> dict[str, Any]:
    """`places` has the position of each subgraph among the graphs of the page."""
    plan = graph.compiled.plan
    copies = Counter(node for partition in plan.partitions for node in partition.nodes)
    # An edge starts at the partition that stores the value, never at a clone inside another kernel.
    home: dict[Node, int] = {}
    for number, partition in enumerate(plan.partitions):
        home.update(
            dict.fromkeys((op for op, _ in partition.group.stores) if partition.group else partition.nodes, number)
        )

    def place(node: Node, reader: int | None = None) -> list[Any]:
        is_local = reader is not None and node in plan.partitions[reader].nodes
        return [reader if is_local else home.get(node), node.name]

    def describe_node(node: Node, number: int) -> dict[str, Any]:
        return {
            "name": node.name,
            "op": op_name(node),
            "type": _type(node),
            "placements": ", ".join(node.logical.placements) if node.logical else "",
            "clone": copies[node] > 1,
            "inputs": [place(source, number) for source in node.arguments],
        }

    roles = {**dict.fromkeys(plan.graph.collectives, "collective"), **dict.fromkeys(plan.graph.waits, "wait")}
    partitions = [
        {
            "nodes": [describe_node(node, number) for node in partition.nodes],
            "role": roles.get(partition.nodes[0]),
            "subgraphs": [places[subgraph] for subgraph in report.subgraphs],
            **_details(partition, report, lines_of(Place(graph, number))),
        }
        for number, (partition, report) in enumerate(zip(plan.partitions, graph.partitions, strict=True))
    ]
    shapes = [(p.kind, *((op_name(node), _type(node)) for node in p.nodes)) for p in plan.partitions]
    return {
        "role": graph.compiled.role,
        "inputs": {node.name: _type(node) for node in plan.graph.nodes if node.kind is Kind.INPUT},
        "outputs": [place(node) for node in plan.graph.returned],
        "partitions": partitions,
        "folds": find_folds(shapes, [len(partition.nodes) for partition in plan.partitions]),
    }


def _type(node: Node) -> str:
    """The node's type as text. For a shard of a DTensor, the global shape follows the local one."""
    whole = f" of {shape_text(node.logical.shape)}" if node.logical else ""
    return f"{node.type}{whole}" if node.type else ""


def _details(partition: Partition, report: PartitionReport, lines: list[UserLine]) -> dict[str, Any]:
    details: dict[str, Any] = {"kind": report.kind, "reasons": report.reasons, "lines": lines}
    # The innermost line is often a library's, and the same for every linear layer.
    stack = next((stack_of(node) for node in partition.nodes if user_line(node) in lines[:1]), [])
    details["callers"] = [line for line in reversed(stack) if not is_torchs(line.file)][1:]
    details["candidates"] = candidate_lines(report)
    if report.kernel and (lowered := report.lowered):
        buffers = zip(lowered.kernel.parameters, lowered.buffers, strict=False)
        rows = [
            (parameter.name, buffer.name, _type(buffer), lowered.reads.get(buffer, 0), lowered.writes.get(buffer, 0))
            for parameter, buffer in buffers
        ]
        rows.append(("total", "", "", report.kernel.bytes_read, report.kernel.bytes_written))
        traffic = [[*row[:3], *(byte_count(count) if count else "" for count in row[3:])] for row in rows]
        details.update(name=report.kernel.name, source=report.kernel.source, traffic=traffic)
    elif kernel := report.kernel:
        total = ["total", "", "", byte_count(kernel.bytes_read), byte_count(kernel.bytes_written)]
        details.update(name=kernel.name, source=kernel.source, traffic=[total])
    return details
