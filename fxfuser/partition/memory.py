"""The bytes that are live in each slot of a placement."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from fxfuser.partition.graph import Kind, Node
from fxfuser.partition.levels import MEMORY_SLACK
from fxfuser.partition.placement import Placement


class MemoryProfile:
    def __init__(self, placement: Placement) -> None:
        graph = placement.graph
        self._placement = placement
        self._end = max(placement.members, default=0) + 2
        self._returned = {output.storage for output in graph.returned}
        self._users: dict[Node, list[tuple[Node, Node]]] = defaultdict(list)
        for node in graph.predecessors:
            for need in node.needs:
                self._users[need.storage].append((node, need))
        counted = (node for node in graph.nodes if node.kind is not Kind.INPUT or graph.frees_arguments)
        self._spans = {node: self._span(node) for node in counted if node.new_bytes}
        self._live = np.zeros(self._end + 1, np.int64)
        for node, span in self._spans.items():
            self._live[span] += node.new_bytes
        self._limit = self.peak + MEMORY_SLACK

    @property
    def peak(self) -> int:
        return int(self._live.max())

    def _span(self, buffer: Node) -> slice:
        slots = self._placement.slots
        if buffer.kind is Kind.COMPUTE and not self._placement.stored(buffer):
            return slice(0, 0)
        makers = [user for user, _ in self._users[buffer]] if buffer.is_allocation else [buffer]
        first = min((slot for maker in makers for slot in slots[maker]), default=0)
        if buffer in self._returned:
            return slice(first, self._end + 1)
        uses = (slot for user, need in self._users[buffer] for slot in slots[user] - slots[need])
        return slice(first, max(uses, default=first) + 1)

    def _changes(self, moved: Iterable[Node]) -> dict[Node, slice]:
        buffers = {touched.storage for node in moved for touched in (node, *node.needs)}
        return {buffer: self._span(buffer) for buffer in buffers if buffer in self._spans}

    def _apply(self, changes: dict[Node, slice], live: np.ndarray) -> np.ndarray:
        for buffer, span in changes.items():
            live[self._spans[buffer]] -= buffer.new_bytes
            live[span] += buffer.new_bytes
        return live

    def allows(self, moved: Iterable[Node]) -> bool:
        """Whether the peak stays within the slack of the first placement's, now that `moved` have moved."""
        return bool(self._apply(self._changes(moved), self._live.copy()).max() <= self._limit)

    def commit(self, moved: Iterable[Node]) -> None:
        changes = self._changes(moved)
        self._apply(changes, self._live)
        self._spans.update(changes)
