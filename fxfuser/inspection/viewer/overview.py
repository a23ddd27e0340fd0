"""Describes the table of costs and the memory for the page, as JSON values."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fxfuser.inspection.costs import Cost, duration, totals_by_kind
from fxfuser.inspection.description import GraphReport, byte_count
from fxfuser.inspection.memory import LiveTensors, Memory


class Overview(NamedTuple):
    """What the page shows beside the graphs."""

    headline: Sequence[str]
    costs: Sequence[Cost]
    is_measured: bool = False
    advice: Sequence[str] = ()
    memory: Memory | None = None


def describe_overview(overview: Overview, positions: Mapping[GraphReport, int]) -> dict[str, Any]:
    """`positions` has the place of each graph among those of the page."""
    return {
        "headline": overview.headline,
        "isMeasured": overview.is_measured,
        "advice": overview.advice,
        "kinds": [_cost(total, positions) for total in totals_by_kind(overview.costs)],
        "costs": [_cost(row, positions) for row in overview.costs],
        "memory": overview.memory and _memory(overview.memory, positions),
    }


def _cost(row: Cost, positions: Mapping[GraphReport, int]) -> dict[str, Any]:
    return {
        **{name: getattr(row, name) for name in ("name", "kind", "phase", "lines", "calls", "share", "tensor")},
        "microseconds": row.microseconds,
        "time": duration(row.microseconds),
        "bandwidth": row.of_bandwidth,
        "matmulRate": row.of_matmul_rate,
        "deviceKernels": [[duration(time), name] for name, time in row.device_kernels.items()],
        "places": [[positions[graph], number, time, duration(time)] for (graph, number), time in row.places.items()],
    }


def _memory(memory: Memory, positions: Mapping[GraphReport, int]) -> dict[str, Any]:
    def describe(each: LiveTensors) -> dict[str, Any]:
        return {
            **{name: getattr(each, name) for name in ("name", "type", "phase", "count", "bytes")},
            "size": byte_count(each.bytes),
            "lines": [each.line] if each.line else [],
            "places": [[positions[each.place.graph], each.place.number]] if each.place else [],
        }

    samples = [[*sample, byte_count(sample.bytes)] for sample in memory.samples]
    return {"samples": samples, "peak": memory.samples.index(memory.peak), "tensors": [*map(describe, memory.tensors)]}
