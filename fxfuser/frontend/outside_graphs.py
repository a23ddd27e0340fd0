"""Watches one call for a report: where Dynamo breaks its graph, and which ops run outside any graph."""

import contextlib
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from traceback import FrameSummary, walk_stack
from types import CodeType
from typing import Any

from fxfuser.core.torch_internals import TorchDispatchMode, is_in_backward, watching_graph_breaks, without_dispatch_mode
from fxfuser.inspection.graph_breaks import EagerOp, GraphBreak
from fxfuser.partition.origins import UserLine, innermost, is_torchs

_EXPLANATION = re.compile(r"^\s*Explanation: (.*)", re.MULTILINE)
_GENERATED = "<eval_with_key>"
_RESUMED = re.compile(r"torch_dynamo_resume_in_(\w+)_at_(\d+)")


class EagerOpsMode(TorchDispatchMode):
    """A dispatch mode that sees the ops which run in eager, and under which Dynamo still compiles."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Under any other mode, Dynamo would skip every frame.


class OutsideGraphs(EagerOpsMode):
    """Notes the graph breaks, and the ops that run in eager."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[EagerOp] = []
        self.has_run_backward = self._is_watching = False
        self._breaks: dict[UserLine | None, GraphBreak] = {}

    @property
    def graph_breaks(self) -> list[GraphBreak]:
        """One for each line. Dynamo meets a break again in each frame between the compiled function and that line."""
        return list(self._breaks.values())

    def watching_breaks(self) -> contextlib.AbstractContextManager[None]:
        return watching_graph_breaks(self._note_break)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._is_watching = True
        try:
            with self.watching_breaks(), self:
                yield
        finally:
            self._is_watching = False

    def ignoring(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """`graph`, but what it runs is not seen."""

        def run(*args: Any) -> Any:
            self.has_run_backward |= self._is_watching and is_in_backward()
            with without_dispatch_mode(self):
                return graph(*args)

        return run

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_run_backward |= is_in_backward()
        if not getattr(op, "is_view", False) and op.namespace not in ("profiler", "prim"):
            frames = ((frame.f_code.co_filename, number) for frame, number in walk_stack(sys._getframe(1)))
            users = (_line(file, number) for file, number in frames if not (is_torchs(file) or _GENERATED in file))
            self.ops.append(EagerOp(str(op), next(users, None)))
        return op(*args, **kwargs or {})

    def _note_break(self, message: str, stack: list[FrameSummary], skipped: CodeType | None) -> None:
        line = innermost([_line(frame.filename, frame.lineno or 0) for frame in stack])
        if line is None and skipped:
            line = _line(skipped.co_filename, skipped.co_firstlineno)
        found = self._breaks.setdefault(line, GraphBreak(_reason(message), line))
        if skipped and (name := _name(skipped)) not in found.skipped:
            self._breaks[line] = replace(found, skipped=(*found.skipped, name))


def _line(file: str, number: int) -> UserLine:
    return UserLine(file, number, linecache.getline(file, number).strip())


def _reason(message: str) -> str:
    """The title of Dynamo's message and its explanation, without the hints."""
    return ": ".join([message.strip().partition("\n")[0], *_EXPLANATION.findall(message)[:1]])


def _name(code: CodeType) -> str:
    resumed = _RESUMED.fullmatch(code.co_name)
    return f"{resumed[1]} after line {resumed[2]}" if resumed else code.co_qualname
