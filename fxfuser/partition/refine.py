"""Lowers a placement's cost by local moves: fewer kernels first, then less I/O, then fewer ops.

All avoidable I/O comes from a buffer that two kernels touch. A move starts at such a buffer and
shifts work across that cut. This may expose another buffer, so the move goes on through it for a
few steps, and is then undone back to its cheapest accepted state.
"""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from fxfuser.partition.fusibility import FusibilityCache
from fxfuser.partition.graph import Kind, Node, in_program_order
from fxfuser.partition.memory import MemoryLimit, MemoryModel
from fxfuser.partition.placement import Placement

log = logging.getLogger(__name__)

# The steps of one move.
_MOST_STEPS = 12
# The other nodes that one step may take along to keep the order.
_MOST_DRAGGED = 24
# The cheapest states of one move that are checked against the rules.
_MOST_CHECKS = 4
# The following kernels that a kernel tries to merge with.
_NEIGHBOURS = 2
# A move goes through a buffer that is this many times smaller than another only after that one.
_NEGLIGIBLE = 64

# Shifts work on one buffer between an earlier and a later slot, and says whether it could.
_Step = Callable[[Node, int, int], bool]


def refined(placement: Placement, fusibility: FusibilityCache, memory: MemoryModel) -> Placement:
    """`placement` after its local moves. It is edited in place, and may not be the one that is returned.

    A kernel that gains no op is seldom refused, so its check is deferred to the end. If a deferred check fails,
    the moves are made again from the start, with every check.
    """
    first_slots = {node: slot for slot, members in placement.members.items() for node in members}
    refiner = _Refiner(placement, fusibility, memory, defers_checks=True)
    refiner.run()
    if all(fusibility.is_sound(placement.group(slot)) for slot in refiner.deferred if placement.members[slot]):
        return placement
    log.debug("a deferred check failed, so the moves are made again with every check")
    placement = Placement(placement.graph, placement.demand, first_slots)
    _Refiner(placement, fusibility, memory, defers_checks=False).run()
    return placement


class _Refiner:
    """Tries moves at each buffer of a work list. An accepted move puts the buffers around it back on the list."""

    def __init__(
        self, placement: Placement, fusibility: FusibilityCache, memory: MemoryModel, defers_checks: bool
    ) -> None:
        self.placement, self.graph = placement, placement.graph
        self.fusibility, self.rules = fusibility, fusibility.rules
        self.memory = MemoryLimit(memory, placement.slots, max(placement.members, default=0) + 2)
        self.pending = deque(in_program_order(placement.demand.readers))
        self.queued = set(self.pending)
        self.defers_checks = defers_checks
        self.deferred: set[int] = set()
        """The slots of the kernels that changed without a check."""
        self.refused: set[int] = set()
        """The slots of the kernels that the rules have refused in some move."""

    def run(self) -> None:
        self._merge_kernels()
        while self.pending:
            buffer = self.pending.popleft()
            self.queued.remove(buffer)
            for early, late in itertools.pairwise(self._touching(buffer)):
                for step in (self.recompute, self.sink, self.hoist):
                    if self._is_open(early if step == self.hoist else late) and self._crosses(buffer, early, late):
                        self._try(step.__name__, self._chain(step, buffer, early, late))

    def _is_open(self, slot: int) -> bool:
        """Whether to try moving work into that kernel. Over budget, it must be small and not yet refused."""
        if self.fusibility.is_over_budget and slot in self.refused:
            return False
        return not self.fusibility.must_economize(len(self.placement.members[slot]))

    def _touching(self, buffer: Node, among: Iterable[int] | None = None) -> list[int]:
        """The slots of the kernels that load `buffer`, and of the one that stores it for them."""
        placement = self.placement
        slots = [s for s in (placement.readers[buffer] if among is None else among) if placement.loads(buffer, s)]
        if slots and buffer.kind is Kind.COMPUTE:
            slots.append(min(placement.slots[buffer]))
        return sorted(slots)

    def _crosses(self, buffer: Node, early: int, late: int) -> bool:
        return {early, late} <= set(self._touching(buffer, (early, late)))

    def _merge_kernels(self) -> None:
        members = self.placement.members
        kernels = sorted(slot for slot in members if slot % 2 == 0)
        for position, slot in enumerate(kernels):
            for other in kernels[position + 1 : position + 1 + _NEIGHBOURS]:
                for source, target in ((slot, other), (other, slot)):
                    sizes = len(members[source]), len(members[target])
                    if all(sizes) and sum(sizes) <= self.rules.most_ops:
                        self._try("merge", self._whole_kernel(source, target))

    def _whole_kernel(self, source: int, target: int) -> Iterator[None]:
        if self._move(in_program_order(self.placement.members[source]), source, target):
            yield

    def _try(self, name: str, states: Iterator[None]) -> None:
        """Keeps the cheapest accepted state of a move, if it lowers the cost. `states` yields after each step."""
        placement = self.placement
        start = placement.cost
        better = sorted((placement.cost, len(placement.journal)) for _ in states if placement.cost < start)
        journal = list(placement.journal)
        for _, length in better[:_MOST_CHECKS]:
            placement.undo(length)
            for change in journal[len(placement.journal) : length]:
                placement.toggle(*change)
            moved = dict.fromkeys(node for node, _ in placement.journal)
            if self._is_accepted(moved):
                log.debug("accepted a %s of %s: now %s", name, [*moved], placement.cost)
                self.memory.commit(moved)
                placement.journal.clear()
                self._revisit(moved)
                return
        placement.undo()

    def _revisit(self, moved: Iterable[Node]) -> None:
        """Puts the buffers around `moved` back on the work list. Over budget, each buffer is visited only once."""
        if not self.fusibility.is_over_budget:
            nearby = {buffer for node in moved for buffer in (node, *node.needs)} - self.queued
            self.pending += in_program_order(nearby)
            self.queued |= nearby

    def _is_accepted(self, moved: dict[Node, None]) -> bool:
        placement, rules = self.placement, self.rules
        if any(len(placement.slots[node]) > 1 and not rules.is_cheap(node) for node in moved):
            return False
        if not placement.is_ordered(moved):
            return False
        if not self.memory.allows(moved):
            log.debug("%s stay in place: moving them would raise the peak of memory", [*moved])
            return False
        # A kernel changes when its ops do, and also when another starts or stops reading one of them.
        stores = {min(placement.slots[n]) for node in moved for n in (node, *node.needs) if n.kind is Kind.COMPUTE}
        changed = slots = stores | {slot for _, slot in placement.journal if slot % 2 == 0}
        if self.defers_checks:
            grown = {slot for node, slot in placement.journal if node in placement.members[slot]}
            self.deferred |= slots - grown
            slots = slots & grown
        by_size = sorted((s for s in slots if placement.members[s]), key=lambda s: -len(placement.members[s]))
        refused = next((slot for slot in by_size if not self.fusibility.accepts(placement.group(slot))), None)
        if refused is None:
            return True
        # A kernel that two would beat may still beat the one that it replaces.
        if all(self.fusibility.is_sound(placement.group(slot)) for slot in by_size) and self._saves_time(changed):
            return True
        self.refused.add(refused)
        return False

    def _saves_time(self, slots: set[int]) -> bool:
        """Whether the move keeps the number of kernels, and those in `slots` are estimated to get faster."""
        placement, journal = self.placement, list(self.placement.journal)

        def microseconds() -> float:
            return sum(self.fusibility.microseconds(placement.group(s)) for s in slots if placement.members[s])

        placement.undo()
        kernels, before = placement.cost.kernels, microseconds()
        for change in journal:
            placement.toggle(*change)
        return placement.cost.kernels == kernels and microseconds() < before

    def _chain(self, step: _Step, buffer: Node, early: int, late: int) -> Iterator[None]:
        """Applies `step` to `buffer`, and then to each buffer that this exposes. Yields after each step."""
        placement = self.placement
        exposed = {buffer}
        tried: set[Node] = set()
        for _ in range(_MOST_STEPS):
            if step == self.recompute:
                crossing = [b for b in exposed - tried if b.kind is Kind.COMPUTE and placement.loads(b, late)]
            else:
                crossing = [b for b in exposed - tried if self._crosses(b, early, late)]
            if not crossing:
                return
            # A norm's statistics are not worth a step, and moving their reductions would get the whole move refused.
            largest = max(b.new_bytes for b in crossing)
            crossing = [b for b in crossing if b.new_bytes * _NEGLIGIBLE >= largest]
            # Work that moves later is followed by what feeds it; work that moves earlier, by what it feeds.
            buffer = in_program_order(crossing)[0 if step == self.hoist else -1]
            tried.add(buffer)
            length = len(placement.journal)
            if step(buffer, early, late):
                exposed.update(b for node, _ in placement.journal[length:] for b in (node, *node.needs))
                yield

    def recompute(self, buffer: Node, early: int, late: int) -> bool:
        """Has the later kernel compute the buffer itself."""
        placement = self.placement
        stays = any(slot != late for slot in placement.readers[buffer]) or placement.demand.exported[buffer]
        if (stays and not self.rules.is_cheap(buffer)) or self._cannot_join([buffer], late):
            return False
        placement.toggle(buffer, late)
        self._drop_unneeded([buffer])
        return True

    def sink(self, buffer: Node, early: int, late: int) -> bool:
        """Moves the earlier kernel's work on the buffer to the later kernel."""
        ops = [buffer] if early in self.placement.slots[buffer] else self.placement.readers[buffer][early]
        return self._move(in_program_order(ops), early, late)

    def hoist(self, buffer: Node, early: int, late: int) -> bool:
        """Moves the later kernel's work on the buffer to the earlier kernel."""
        return self._move(in_program_order(self.placement.readers[buffer][late]), late, early)

    def _move(self, ops: list[Node], source: int, target: int) -> bool:
        """Moves `ops`, and with them whatever would otherwise be out of order."""
        placement, later = self.placement, target > source
        neighbours = self.graph.successors if later else self.graph.predecessors
        moves = {(op, source): target for op in ops}
        queue = list(moves)
        for node, old in queue:
            for neighbour in neighbours[node]:
                slot, slots = moves[node, old], placement.slots[neighbour]
                if (neighbour.kind is Kind.COMPUTE) != (slot % 2 == 0):
                    slot += 1 if later else -1
                stale = [s for s in slots if s < slot] if later else [s for s in [min(slots)] if s > slot]
                if stale and (abs(slot - target) > 1 or len(moves) > len(ops) + _MOST_DRAGGED):
                    return False
                queue += [(neighbour, s) for s in stale if (neighbour, s) not in moves]
                moves.update({(neighbour, s): slot for s in stale})
        if self._cannot_join([node for node, _ in moves if node.kind is Kind.COMPUTE], target):
            return False
        for (node, old), new in moves.items():
            if new not in placement.slots[node]:
                placement.toggle(node, new)
            placement.toggle(node, old)
        self._drop_unneeded([n for node, _ in moves for n in (node, *node.needs)])
        return True

    def _cannot_join(self, joining: list[Node], slot: int) -> bool:
        """Whether the kernel in `slot` is sure to be refused with `joining`, as far as is known without a trial."""
        members = self.placement.members[slot]
        return len({*joining, *members}) > self.rules.most_ops or self.fusibility.has_conflict(joining, members)

    def _drop_unneeded(self, nodes: list[Node]) -> None:
        """Removes the copies of `nodes` that nothing reads any more, and then those of their operands."""
        placement = self.placement
        while nodes:
            node = nodes.pop()
            if node.kind is Kind.COMPUTE:
                for slot in sorted(placement.slots[node], reverse=True):
                    if not placement.is_needed(node, slot):
                        placement.toggle(node, slot)
                        nodes += node.needs
