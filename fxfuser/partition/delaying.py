"""Moves work that needs only arguments, such as the cast of a weight, to the last kernel before it is read.

Fusion puts each op in the earliest kernel that can take it, and so may keep `MEMORY_SLACK` bytes alive for nothing.
"""

import logging
from collections.abc import Iterator

import networkx as nx

from fxfuser.partition.fusibility import FusibilityCache
from fxfuser.partition.graph import Kind, Node, in_program_order
from fxfuser.partition.memory import MemoryModel
from fxfuser.partition.placement import Placement

log = logging.getLogger(__name__)

_LEAST_BYTES = 1 << 18
# The kernels in front of the first reader that are asked to take the work.
_MOST_TRIES = 2


def move_side_work_later(placement: Placement, fusibility: FusibilityCache, memory: MemoryModel) -> None:
    """Edits `placement`, at no higher cost."""
    kernels = sorted(slot for slot, members in placement.members.items() if members and slot % 2 == 0)
    freed = set(memory.buffers)
    for slot in kernels:
        for ops in [*_side_work(placement, slot, freed, memory.results)]:
            readers = (user for op in ops for user in placement.graph.successors[op] if user not in ops)
            first_read = min((min(placement.slots[user]) for user in readers), default=slot)
            later = [other for other in kernels if slot < other < first_read and placement.members[other]]
            if any(_try_moving(placement, fusibility, ops, slot, other) for other in later[: -_MOST_TRIES - 1 : -1]):
                log.debug("%s are delayed, to keep less memory alive", ops)


def _side_work(placement: Placement, slot: int, freed: set[Node], results: set[Node]) -> Iterator[list[Node]]:
    """The connected parts of a kernel that store much, free nothing, and make nothing that is returned."""
    members = placement.members[slot]
    links = nx.Graph()
    links.add_nodes_from(in_program_order(members))
    links.add_edges_from((op, need) for op in members for need in op.needs if need in members)
    for part in nx.connected_components(links):
        loaded = {need for op in part for need in op.needs} - part
        is_free = all(need.kind is Kind.INPUT and need not in freed for need in loaded)
        is_private = not any(op.updates_in_place or op in results or len(placement.slots[op]) > 1 for op in part)
        if is_free and is_private and sum(op.new_bytes for op in part if placement.stored(op)) >= _LEAST_BYTES:
            yield in_program_order(part)


def _try_moving(placement: Placement, fusibility: FusibilityCache, ops: list[Node], source: int, target: int) -> bool:
    cost = placement.cost
    for op in ops:
        placement.toggle(op, target)
        placement.toggle(op, source)
    changed = (slot for slot in (target, source) if placement.members[slot])
    is_good = placement.cost <= cost and placement.is_ordered(ops)
    if not (is_good and all(fusibility.accepts(placement.group(slot)) for slot in changed)):
        placement.undo()
        return False
    placement.journal.clear()
    return True
