"""A plan's steps in an order that can change, within what they need of one another and a bound on memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from fxfuser.partition.graph import Graph, Group, Kind, Node, in_program_order
from fxfuser.partition.placement import Placement

# A kernel or a call.
Step = Group | Node


def steps_of(placement: Placement) -> list[Step]:
    steps: list[Step] = []
    for slot in sorted(slot for slot, members in placement.members.items() if members):
        steps += in_program_order(placement.members[slot]) if slot % 2 else [placement.group(slot)]
    return steps


def _nodes(step: Step) -> tuple[Node, ...]:
    return step.ops if isinstance(step, Group) else (step,)


class Timeline:
    """Steps go by their number in `steps`. No move raises the peak by more than `slack` bytes over the first order."""

    def __init__(self, graph: Graph, steps: Sequence[Step], slack: int) -> None:
        self.order = list(range(len(steps)))
        self.homes: dict[Node, list[int]] = defaultdict(list)
        for number, step in enumerate(steps):
            for node in _nodes(step):
                self.homes[node].append(number)
        self._needs = [self._needs_of(graph, number, step) for number, step in enumerate(steps)]
        self._buffers = _Buffers(graph, steps)
        self._limit = self._buffers.peak(self.order) + slack

    def _needs_of(self, graph: Graph, number: int, step: Step) -> set[int]:
        needs = set()
        for node in _nodes(step):
            for earlier in graph.predecessors[node]:
                # A value is there after its first computation; an update must wait for every one.
                if earlier in graph.follows.get(node, ()):
                    needs.update(self.homes[earlier])
                elif number not in self.homes[earlier]:
                    needs.add(self.homes[earlier][0])
        return needs - {number}

    def position(self, call: Node) -> int:
        return self.order.index(self.homes[call][0])

    def advance(self, call: Node, fences: Iterable[Node]) -> None:
        """Moves `call`, and what leads to it, ahead of other work: as far as the last of `fences` that it needs."""
        stops, end = {self.homes[fence][0] for fence in fences}, self.position(call) + 1
        needed, start = {self.order[end - 1]}, end
        while start and not (self.order[start - 1] in needed and self.order[start - 1] in stops and start < end):
            start -= 1
            if self.order[start] in needed:
                needed |= self._needs[self.order[start]]
        while start < end - 1 and not self._sorts(start, end, needed, is_first=True):
            start = (start + end) // 2

    def delay(self, call: Node, with_readers: bool) -> None:
        """Moves `call` behind other work: to its first reader, or together with its readers behind all the rest."""
        start, end = self.position(call), len(self.order)
        dependent = {self.order[start]}
        for position in range(start + 1, end):
            if not dependent.isdisjoint(self._needs[self.order[position]]):
                if not with_readers:
                    end = position
                    break
                dependent.add(self.order[position])
        while start < end - 1 and not self._sorts(start, end, dependent, is_first=False):
            end = (start + end) // 2

    def _sorts(self, start: int, end: int, chosen: set[int], is_first: bool) -> bool:
        """Puts the `chosen` steps first or last in that stretch, if memory allows."""
        stretch = sorted(self.order[start:end], key=lambda number: (number in chosen) != is_first)
        order = [*self.order[:start], *stretch, *self.order[end:]]
        is_allowed = order == self.order or self._buffers.peak(order) <= self._limit
        if is_allowed:
            self.order = order
        return is_allowed


class _Buffers:
    """Each is live from the first step that touches it to the last. A wait touches its collective's operands."""

    def __init__(self, graph: Graph, steps: Sequence[Step]) -> None:
        def owner(tensor: Node) -> Node:
            return tensor.storage.inputs[0].storage if tensor.storage in graph.waits else tensor.storage

        first, last = len(steps), len(steps) + 1
        users: dict[Node, list[int]] = defaultdict(list)
        for number, step in enumerate(steps):
            if isinstance(step, Group):
                loaded = [need for op in step.ops for need in op.needs if need not in step.ops]
                touched = [*loaded, *(op for op, _ in step.stores)]
            else:
                collective = graph.waits.get(step)
                touched = [] if step.is_allocation else [step, *step.needs, *(collective.needs if collective else ())]
            for tensor in touched:
                users[owner(tensor)].append(number)
        for output in graph.returned:
            users[owner(output)].append(last)
        for argument in [buffer for buffer in users if buffer.kind is Kind.INPUT]:
            users[argument] += [first] if graph.frees_arguments else [first, last]
        self._bytes = np.array([buffer.new_bytes for buffer in users])
        self._users = np.concatenate([*users.values()])
        self._starts = np.cumsum([0, *map(len, users.values())])[:-1]

    def peak(self, order: list[int]) -> int:
        positions = np.append(np.argsort(order), [0, len(order)])[self._users]
        born, dead = np.minimum.reduceat(positions, self._starts), np.maximum.reduceat(positions, self._starts) + 1
        changes = np.bincount(born, self._bytes, len(order) + 2) - np.bincount(dead, self._bytes, len(order) + 2)
        return int(changes.cumsum().max())
