"""Lists a plan's kernels and calls in order, and reorders them within their dependencies and a limit on memory."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fxfuser.partition.graph import Graph, Group, Node, in_program_order
from fxfuser.partition.memory import Lifetimes, MemoryModel, MemoryProfile
from fxfuser.partition.placement import Cost, Placement

# A kernel or a call.
Step = Group | Node


class Order(NamedTuple):
    """The kernels and calls of a plan in run order, without its views."""

    steps: list[Step]
    cost: Cost
    set_apart: Mapping[Group, Node]
    """The kernels that were split from another, each with a collective that it overlaps."""
    why_library: Mapping[Node, str] = {}
    """Why each dense matmul that is still a call has no epilogue."""


def order_of(placement: Placement) -> Order:
    steps: list[Step] = []
    for slot in sorted(slot for slot, members in placement.members.items() if members):
        steps += in_program_order(placement.members[slot]) if slot % 2 else [placement.group(slot)]
    return Order(steps, placement.cost, {})


def nodes_of(step: Step) -> tuple[Node, ...]:
    return step.ops if isinstance(step, Group) else (step,)


class Timeline:
    """An order of `steps` in which calls can be moved. `order` holds each step's index in `steps`.

    No move raises the peak of memory by more than `slack` bytes over that of the first order.
    """

    def __init__(self, graph: Graph, steps: Sequence[Step], memory: MemoryModel, slack: int) -> None:
        self.order = list(range(len(steps)))
        self._steps_of: dict[Node, list[int]] = defaultdict(list)
        for number, step in enumerate(steps):
            for node in nodes_of(step):
                self._steps_of[node].append(number)
        self._needs = [self._needs_of(graph, number, step) for number, step in enumerate(steps)]
        self._lifetimes = lifetimes = _Lifetimes(memory, self._steps_of, len(steps))
        self._profile = MemoryProfile(memory, lifetimes.buffers, lifetimes.in_order(self.order), len(steps), slack)

    def _needs_of(self, graph: Graph, number: int, step: Step) -> set[int]:
        needs = set()
        for node in nodes_of(step):
            for earlier in graph.predecessors[node]:
                # A value exists after its first computation, but an update must wait for every copy of a reader.
                if earlier in graph.follows.get(node, ()):
                    needs.update(self._steps_of[earlier])
                elif number not in self._steps_of[earlier]:
                    needs.add(self._steps_of[earlier][0])
        return needs - {number}

    def _position(self, call: Node) -> int:
        return self.order.index(self._steps_of[call][0])

    def advance(self, call: Node, fences: Iterable[Node]) -> None:
        """Moves `call`, and what leads to it, ahead of other work: as far as the last of `fences` that it needs."""
        stops, end = {self._steps_of[fence][0] for fence in fences}, self._position(call) + 1
        needed, start = {self.order[end - 1]}, end
        while start and not (self.order[start - 1] in needed and self.order[start - 1] in stops and start < end):
            start -= 1
            if self.order[start] in needed:
                needed |= self._needs[self.order[start]]
        while start < end - 1 and not self._try_gathering(start, end, needed, is_first=True):
            start = (start + end) // 2

    def delay(self, call: Node, with_readers: bool) -> None:
        """Moves `call` behind other work: to its first reader, or together with its readers behind all the rest."""
        start, end = self._position(call), len(self.order)
        dependent = {self.order[start]}
        for position in range(start + 1, end):
            if not dependent.isdisjoint(self._needs[self.order[position]]):
                if not with_readers:
                    end = position
                    break
                dependent.add(self.order[position])
        while start < end - 1 and not self._try_gathering(start, end, dependent, is_first=False):
            end = (start + end) // 2

    def _try_gathering(self, start: int, end: int, chosen: set[int], is_first: bool) -> bool:
        """Puts the `chosen` steps first or last between `start` and `end`, and says whether memory allowed it."""
        stretch = sorted(self.order[start:end], key=lambda number: (number in chosen) != is_first)
        order = [*self.order[:start], *stretch, *self.order[end:]]
        is_allowed = order == self.order or self._profile.allows(slice(None), self._lifetimes.in_order(order))
        if is_allowed:
            self.order = order
        return is_allowed


class _Lifetimes:
    """The buffers that some step touches or that are returned, and their lifetimes in any order of the steps."""

    def __init__(self, memory: MemoryModel, steps_of_node: Mapping[Node, list[int]], count: int) -> None:
        # An empty tensor is allocated with its first user, so its own step touches nothing.
        steps = {node: [] if node.is_allocation else numbers for node, numbers in steps_of_node.items()}
        touching: dict[Node, list[int]] = {}
        for buffer in memory.buffers:
            if numbers := memory.steps_touching(buffer, steps):
                touching[buffer] = numbers
            elif buffer in memory.results:
                touching[buffer] = [count]
        self.buffers = list(touching)
        self._steps = np.array([number for numbers in touching.values() for number in numbers], np.intp)
        self._offsets = np.cumsum([0, *map(len, touching.values())])[:-1]

    def in_order(self, order: list[int]) -> Lifetimes:
        times = np.append(np.argsort(order), len(order))[self._steps]
        return np.minimum.reduceat(times, self._offsets), np.maximum.reduceat(times, self._offsets) + 1
