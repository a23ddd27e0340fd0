"""The printed profile: the answer first, on one screen."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from fxfuser.inspection.costs import Cost, duration, short_line, totals_by_kind
from fxfuser.inspection.description import byte_count
from fxfuser.inspection.memory import LiveTensors
from fxfuser.inspection.profiling.findings import Findings
from fxfuser.inspection.work import OURS

_WIDTH, _NAME_WIDTH = 140, 38
_MOST_COSTS, _MOST_TENSORS, _MOST_BREAKS = 10, 3, 3


def headline(found: Findings) -> list[str]:
    """The step's time and peak memory, and what to know of them."""
    device, wait = duration(found.device_microseconds), found.wait_microseconds
    if found.wall and wait is not None:
        waiting = f"waits {duration(wait)} ({wait / found.wall.step:.0%}) for the host"
        lines = [f"step: {duration(found.wall.step)} on {found.gpu}. The GPU works for {device}, and {waiting}."]
    else:
        lines = [f"device time: {device} on {found.gpu}" if found.gpu else f"estimated device time: {device}"]
    if found.memory:
        _, during, phase = found.memory.peak
        when = "".join([f", at {during}" if during else "", f" in the {phase} graph" if phase else ""])
        lines.append(f"peak memory: {byte_count(found.memory.peak_bytes)}{when}")
    return [*lines, *found.notes]


def profile_text(found: Findings, advice: Sequence[str], fallbacks: Sequence[str], others: Sequence[str]) -> str:
    """`others` are lines on work that is in no graph."""
    time = "time" if found.gpu else "estimate"
    kinds = [[*_figures(total), total.kind] for total in totals_by_kind(found.costs)]
    costs = [[*_figures(row), *_limit(row, found), *_identity(row)] for row in found.costs[:_MOST_COSTS]]
    title = f"the {len(costs)} most costly of {len(found.costs)}"
    costs_heading = [time, "share", "calls", *(["reaches"] if found.gpu else []), "phase", title, "line"]
    tensors = [_tensors(each) for each in (found.memory.tensors if found.memory else [])[:_MOST_TENSORS]]
    left = ", ".join(f"{count} x {op.removesuffix('.default')}" for op, count in Counter(fallbacks).most_common())
    pieces = ["- " + piece.replace("\n", "\n  ") for piece in advice]
    sections = [
        headline(found),
        _table([time, "share", "calls", "kind"], kinds, 3),
        _table(costs_heading, costs, 3),
        _table(["at the peak", "count", "tensor", "line"], tensors, 2),
        [*_graph_breaks(found), *map(_cut, [f"left to PyTorch: {left or 'nothing'}", *others])],
        ["advice:", *pieces] if pieces else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _cut(text: str, width: int = _WIDTH) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


def _figures(row: Cost) -> list[str]:
    return [duration(row.microseconds), f"{row.share:.1%}", str(row.calls)]


def _limit(row: Cost, found: Findings) -> list[str]:
    return ["{:>4.0%} of {}".format(*row.of_limit) if row.of_limit else ""] if found.gpu else []


def _identity(row: Cost) -> list[str]:
    name = row.name if row.kind == OURS else f"{row.name} {row.tensor}"  # Matmuls differ only in their sizes.
    return [row.phase, _cut(name, _NAME_WIDTH), short_line(next(iter(row.lines), None))]


def _tensors(each: LiveTensors) -> list[str]:
    return [byte_count(each.bytes), str(each.count), f"{each.name} {each.type}".strip(), short_line(each.line)]


def _graph_breaks(found: Findings) -> list[str]:
    lines = [f"graph breaks: {len(found.graph_breaks) or 'none'}"]
    for each in found.graph_breaks[:_MOST_BREAKS]:
        reason = textwrap.shorten(each.reason.partition(":")[0], _WIDTH // 2)
        lines.append(_cut(f"  {short_line(each.line) or 'at an unknown line'}  ({reason})"))
    return lines


def _table(heading: list[str], rows: list[list[str]], numbers: int) -> list[str]:
    """Aligns the first `numbers` columns to the right, and the others to the left."""
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    formats = [f"{'>' if k < numbers else '<'}{width}" for k, width in enumerate(widths)]
    return [_cut("  ".join(map(format, row, formats)).rstrip()) for row in (heading, *rows)] if rows else []
