"""The partitioner's model of memory: a buffer is live from the first step that touches it to the last.

`MemoryModel` says which nodes touch each buffer. `LiveBytes` applies it to an order that is still being built,
and `MemoryProfile` and `MemoryLimit` to a complete order whose steps move.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from fxfuser.partition.graph import Graph, Kind, Node

# The bytes by which a pass may raise the peak. This lets small work share launches.
MEMORY_SLACK = 16 << 20
MORE_MEMORY = "one kernel would keep more memory alive"


class MemoryModel:
    """The buffers that a graph allocates or frees, and the nodes that touch each.

    A node touches its operands and its result. An empty tensor is allocated only when its first user runs.

    With `is_asynchronous`, a wait returns its collective's buffer and keeps that collective's operands alive.
    Without, both are ordinary calls, which is how the passes before `overlap_collectives` treat them.
    """

    def __init__(self, graph: Graph, is_asynchronous: bool = False) -> None:
        waits = graph.waits if is_asynchronous else {}

        def buffer_of(tensor: Node) -> Node:
            return tensor.storage.inputs[0].storage if tensor.storage in waits else tensor.storage

        self.arguments = {node for node in graph.nodes if node.kind is Kind.INPUT}
        """The buffers that are live before the first step."""
        self.results = {buffer_of(output) for output in graph.returned}
        """The buffers that are live after the last step."""
        always_live = graph.held if graph.frees_arguments else self.arguments
        self.buffers = [node for node in graph.nodes if node.new_bytes and node not in always_live]
        self.touched: dict[Node, tuple[Node, ...]] = {}
        """For each node, the `buffers` that it touches."""
        self._touches: dict[Node, list[tuple[Node, Node]]] = defaultdict(list)
        """For each buffer, the nodes that touch it, each with the alias that it goes through."""
        counted = set(self.buffers)
        for node in graph.predecessors:
            tensors = list(node.needs) if node.is_allocation else [node, *node.needs]
            if collective := waits.get(node):
                tensors += collective.needs
            touches = [(buffer, tensor) for tensor in tensors if (buffer := buffer_of(tensor)) in counted]
            self.touched[node] = tuple(dict.fromkeys(buffer for buffer, _ in touches))
            for buffer, tensor in touches:
                self._touches[buffer].append((node, tensor))

    def steps_touching(self, buffer: Node, steps: Mapping[Node, Collection[int]]) -> list[int]:
        """The steps that read or write `buffer` in memory, given the `steps` in which each node runs.

        A kernel does not load what it computes itself. The first kernel that computes an op stores it, and only if
        it is loaded or returned.
        """
        touches = self._touches[buffer]
        if buffer.kind is not Kind.COMPUTE:
            return [step for node, _ in touches for step in steps[node]]
        loads = [step for node, alias in touches for step in steps[node] if step not in steps[alias]]
        return [min(steps[buffer]), *loads] if loads or buffer in self.results else []


class LiveBytes:
    """Counts the bytes that nodes allocate and free, as they are appended to an order."""

    def __init__(self, model: MemoryModel) -> None:
        self._model = model
        self._all_touches = self.touches(model.touched)
        self._touches_so_far: Counter[Node] = Counter()

    def append(self, node: Node) -> None:
        self._touches_so_far.update(self._model.touched[node])

    def touches(self, nodes: Iterable[Node]) -> Counter[Node]:
        """How many of `nodes` touch each buffer."""
        return Counter(buffer for node in nodes for buffer in self._model.touched[node])

    def growth(self, nodes: Iterable[Node], earlier: Counter[Node]) -> list[int]:
        """The change in live bytes after each of `nodes`, if the `earlier` touches came next, and then they did."""
        model, total, totals = self._model, 0, []
        touches: Counter[Node] = Counter()
        for node in nodes:
            for buffer in model.touched[node]:
                touches[buffer] += 1
                count = self._touches_so_far[buffer] + earlier[buffer] + touches[buffer]
                if count == 1 and buffer not in model.arguments:
                    total += buffer.new_bytes
                # A result that nothing reads needs room all the same.
                if count == self._all_touches[buffer] and buffer not in model.results and buffer is not node:
                    total -= buffer.new_bytes
            totals.append(total)
        return totals


# For some buffers, the times at which they are first touched, and one past those at which they are last touched.
Lifetimes = tuple[np.ndarray, np.ndarray]


class MemoryProfile:
    """The live bytes at each time from 0 to `end`. Their peak may rise by `slack` over that of the first `lifetimes`.

    The methods take the positions in `buffers` of those whose lifetimes change.
    """

    def __init__(
        self, model: MemoryModel, buffers: Sequence[Node], lifetimes: Lifetimes, end: int, slack: int = MEMORY_SLACK
    ) -> None:
        self._length = end + 2
        self._bytes = np.array([buffer.new_bytes for buffer in buffers], np.int64)
        self._is_argument = np.array([buffer in model.arguments for buffer in buffers], bool)
        self._is_result = np.array([buffer in model.results for buffer in buffers], bool)
        self._starts, self._stops = self._extended(slice(None), lifetimes)
        self._live = self._total(self._bytes, self._starts, self._stops)
        self._limit = self._live.max() + slack

    def allows(self, which: np.ndarray | slice, lifetimes: Lifetimes, times: slice = slice(None)) -> bool:
        """Whether memory would stay within the limit at `times`, if those buffers had these lifetimes."""
        return bool(self._live_with(which, lifetimes)[times].max() <= self._limit)

    def update(self, which: np.ndarray | slice, lifetimes: Lifetimes) -> None:
        self._live = self._live_with(which, lifetimes)
        self._starts[which], self._stops[which] = self._extended(which, lifetimes)

    def _extended(self, which: np.ndarray | slice, lifetimes: Lifetimes) -> Lifetimes:
        """`lifetimes`, with arguments live from time 0 and results to the end."""
        (starts, stops), is_argument = lifetimes, self._is_argument[which]
        stops = np.where(is_argument, np.maximum(stops, 1), stops)
        return np.where(is_argument, 0, starts), np.where(self._is_result[which], self._length - 1, stops)

    def _live_with(self, which: np.ndarray | slice, lifetimes: Lifetimes) -> np.ndarray:
        sizes = self._bytes[which]
        old = self._total(sizes, self._starts[which], self._stops[which])
        return self._live - old + self._total(sizes, *self._extended(which, lifetimes))

    def _total(self, sizes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return (np.bincount(starts, sizes, self._length) - np.bincount(stops, sizes, self._length)).cumsum()


class MemoryLimit:
    """Holds the peak to that of the first state of `steps`, plus the slack. The caller moves nodes in `steps`."""

    def __init__(self, model: MemoryModel, steps: Mapping[Node, Collection[int]], end: int) -> None:
        self._steps, self._model = steps, model
        self._positions = {buffer: position for position, buffer in enumerate(model.buffers)}
        self._profile = MemoryProfile(model, model.buffers, self._lifetimes(model.buffers), end)

    def allows(self, moved: Iterable[Node], times: slice = slice(None)) -> bool:
        """Whether memory is within the limit at `times`, now that `moved` have moved."""
        return self._profile.allows(*self._changes(moved), times)

    def commit(self, moved: Iterable[Node]) -> None:
        self._profile.update(*self._changes(moved))

    def _changes(self, moved: Iterable[Node]) -> tuple[np.ndarray, Lifetimes]:
        buffers = {buffer for node in moved for buffer in self._model.touched[node]}
        return np.array([self._positions[buffer] for buffer in buffers], np.intp), self._lifetimes(buffers)

    def _lifetimes(self, buffers: Iterable[Node]) -> Lifetimes:
        touching = [self._model.steps_touching(buffer, self._steps) for buffer in buffers]
        starts = np.array([min(steps, default=0) for steps in touching], np.intp)
        return starts, np.array([max(steps, default=-1) + 1 for steps in touching], np.intp)
