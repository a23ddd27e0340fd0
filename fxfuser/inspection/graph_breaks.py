"""Graph breaks and the ops that run outside any graph, as data and as text."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fxfuser.partition.origins import UserLine

_MOST_LINES = 10


@dataclass(frozen=True)
class GraphBreak:
    """A place where Dynamo stopped tracing."""

    reason: str
    """Dynamo's words, on one line."""
    line: UserLine | None
    skipped: tuple[str, ...] = ()
    """The functions that Dynamo gave up because of it. Their own ops run in eager, but their callees may compile."""


@dataclass(frozen=True)
class EagerOp:
    """One call of an op outside any graph."""

    op: str
    line: UserLine | None


def graph_break_lines(breaks: Sequence[GraphBreak]) -> list[str]:
    lines = [f"graph breaks: {len(breaks)}"] if breaks else []
    for found in breaks:
        lines += [f"  {found.line or 'at an unknown line'}", f"    - {found.reason}"]
        lines += [f"    - Dynamo skips the function {name}, whose own ops run in eager" for name in found.skipped]
    return lines


def eager_op_lines(ops: Sequence[EagerOp]) -> list[str]:
    """The totals, and then the user's lines that ran the most ops."""
    by_line: dict[UserLine | None, list[EagerOp]] = defaultdict(list)
    for op in ops:
        by_line[op.line].append(op)
    lines = [f"outside any graph: {_counted(ops)}"] if ops else []
    for line in sorted(by_line, key=lambda line: -len(by_line[line]))[:_MOST_LINES]:
        lines += [f"  {line or 'at an unknown line'}", f"    - {_counted(by_line[line])}"]
    return [*lines, f"  and {len(by_line) - _MOST_LINES} more lines"] if len(by_line) > _MOST_LINES else lines


def _counted(ops: Sequence[EagerOp]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(op.op for op in ops).most_common())
