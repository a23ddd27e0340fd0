"""The first placement, by list scheduling: every op joins the earliest kernel that can take it.

Time is counted in slots. An even slot holds one kernel, and an odd slot the calls between two kernels. A node is
placed only behind all that it needs, so the result is acyclic with no search.
"""

import heapq
import itertools
import logging
from collections import Counter
from collections.abc import Iterable

import networkx as nx

from fxfuser.partition.demand import Demand
from fxfuser.partition.fusibility import FusibilityCache
from fxfuser.partition.graph import Graph, Kind, Node, in_program_order
from fxfuser.partition.memory import MEMORY_SLACK, LiveBytes, MemoryModel

log = logging.getLogger(__name__)

# The number of ops in a kernel's first trial.
_FIRST_TRY = 16
# After this many refused ops or deferred calls, a slot is closed.
_MOST_REFUSALS = 8


def earliest_slots(graph: Graph, demand: Demand, fusibility: FusibilityCache, memory: MemoryModel) -> dict[Node, int]:
    """The slot of each op and call, with each as early as its inputs, the rules and memory allow."""
    return _ListScheduler(graph, demand, fusibility, memory).run()


def unfused_slots(graph: Graph) -> dict[Node, int]:
    """The slot of each op and call, in program order and with each op in a kernel of its own."""
    return {node: 2 * k + (2 if node.kind is Kind.COMPUTE else 1) for k, node in enumerate(graph.predecessors)}


def _is_alike(op: Node, refused: Node) -> bool:
    """Whether `op` may be `refused` in a later iteration of an unrolled loop: the same op, at least half as large."""
    return op.target is refused.target and 2 * op.new_bytes >= refused.new_bytes


class _ListScheduler:
    """Fills the slots in order. A node is early if it runs ahead of a call that precedes it in the program.

    Early nodes may hold `MEMORY_SLACK` bytes in all, until program order catches up with them.
    """

    def __init__(self, graph: Graph, demand: Demand, fusibility: FusibilityCache, memory: MemoryModel) -> None:
        self.graph, self.demand, self.fusibility = graph, demand, fusibility
        self.slots: dict[Node, int] = {}
        self.waiting = {node: len(before) for node, before in graph.predecessors.items()}
        """For each node, how many of its predecessors are not placed yet."""
        self.ready_ops: list[tuple[int, Node]] = []
        self.ready_calls: list[tuple[int, Node]] = []
        self.unplaced = list(reversed(self.waiting))
        self.unplaced_calls = [node for node in self.unplaced if node.kind is Kind.ATEN]
        self.live = LiveBytes(memory)
        self.early: list[tuple[int, int]] = []
        """A heap of the early nodes' positions, each with the bytes that it added, net of what it freed."""
        self.early_bytes = 0
        self.last_cut = 0
        """How many ops the last kernel took before its first refusal; zero if it had none."""
        for node, count in self.waiting.items():
            if not count:
                self._make_ready(node)

    def run(self) -> dict[Node, int]:
        for slot in itertools.count(1, 2):
            self._place_calls(slot)
            if len(self.slots) == len(self.waiting):
                break
            self._place_kernel(slot + 1)
        return self.slots

    def _make_ready(self, node: Node) -> None:
        heapq.heappush(self.ready_ops if node.kind is Kind.COMPUTE else self.ready_calls, (node.position, node))

    def _place(self, node: Node, slot: int) -> None:
        self.slots[node] = slot
        self.live.append(node)
        for successor in self.graph.successors[node]:
            self.waiting[successor] -= 1
            if not self.waiting[successor]:
                self._make_ready(successor)

    def _first_position(self, stack: list[Node]) -> int:
        """The position in the program of the first node of `stack` that is not placed yet."""
        while stack and stack[-1] in self.slots:
            stack.pop()
        return stack[-1].position if stack else self.graph.nodes[-1].position + 1

    def _slack_left(self) -> int:
        reached = self._first_position(self.unplaced)
        while self.early and self.early[0][0] < reached:
            self.early_bytes -= heapq.heappop(self.early)[1]
        return MEMORY_SLACK - self.early_bytes

    def _use_slack(self, node: Node, size: int) -> None:
        self.early_bytes += size
        heapq.heappush(self.early, (node.position, size))

    def _place_calls(self, slot: int) -> None:
        deferred: list[tuple[int, Node]] = []
        while self.ready_calls and len(deferred) < _MOST_REFUSALS:
            position, call = heapq.heappop(self.ready_calls)
            if position > self._first_position(self.unplaced):
                (growth,) = self.live.growth([call], Counter())
                if growth > max(0, self._slack_left()):
                    log.debug("%s does not run early: it would keep %d more bytes alive", call, growth)
                    deferred.append((position, call))
                    continue
                self._use_slack(call, growth)
            self._place(call, slot)
        for entry in deferred:
            heapq.heappush(self.ready_calls, entry)

    def _place_kernel(self, slot: int) -> None:
        candidates, were_ready = self._candidates()
        next_call = self._first_position(self.unplaced_calls)
        due = [op for op in candidates if op.position < next_call]
        chains = self._within_slack(candidates[len(due) :], self.live.touches(due))
        accepted = self._accepted(due + in_program_order(op for chain in chains for op in chain), next_call)
        for chain in chains:
            if kept := [op for op in chain if op in accepted]:
                self._use_slack(kept[-1], max(0, chain[kept[-1]]))
        for op in accepted:
            self._place(op, slot)
        for op in were_ready:
            if op not in accepted:
                self._make_ready(op)

    def _candidates(self) -> tuple[list[Node], list[Node]]:
        """The next ops in program order that wait for no call, and the ops that this took from `ready_ops`."""
        candidates: dict[Node, None] = {}
        were_ready: list[Node] = []
        unblocked: list[tuple[int, Node]] = []
        seen: Counter[Node] = Counter()
        while len(candidates) < self.fusibility.rules.most_ops and (unblocked or self.ready_ops):
            heap = min((h for h in (unblocked, self.ready_ops) if h), key=lambda h: h[0][0])
            op = heapq.heappop(heap)[1]
            if op in self.slots:
                continue
            if heap is self.ready_ops:
                were_ready.append(op)
            if self.fusibility.has_conflict([op], candidates):
                continue
            candidates[op] = None
            # What follows an update reads it from memory, in a later kernel.
            for successor in () if op.updates_in_place else self.graph.successors[op]:
                seen[successor] += 1
                if successor.kind is Kind.COMPUTE and seen[successor] == self.waiting[successor]:
                    heapq.heappush(unblocked, (successor.position, successor))
        return list(candidates), were_ready

    def _within_slack(self, early: list[Node], due_touches: Counter[Node]) -> list[dict[Node, int]]:
        """Of each connected chain of `early` ops, the longest prefix that fits the slack, with its growth by op."""
        if not early:
            return []
        links = nx.Graph()
        links.add_nodes_from(early)
        links.add_edges_from([(op, p) for op in early for p in self.graph.predecessors[op] if p in links])
        slack, chains = self._slack_left(), []
        for component in nx.connected_components(links):
            chain = in_program_order(component)
            growth = self.live.growth(chain, due_touches)
            count = max((k + 1 for k, size in enumerate(growth) if size <= max(0, slack)), default=0)
            if count < len(chain):
                log.debug("%s does not run early: it would keep %d more bytes alive", chain[count], growth[count])
            if count:
                slack -= max(0, growth[count - 1])
                chains.append(dict(zip(chain[:count], growth, strict=False)))
        return chains

    def _accepted(self, candidates: list[Node], next_call: int) -> dict[Node, None]:
        """Takes candidates in order, leaving out each that the rules refuse and all that depend on it.

        Over the budget for trials, a refusal also leaves out the later ops that look like the refused one.
        """
        accepted: list[Node] = []
        guess, self.last_cut = self.last_cut, 0
        for _ in range(_MOST_REFUSALS):
            if self.fusibility.is_over_budget and guess and not accepted:
                count = self._prefix_near(guess, candidates)
            else:
                count = self._longest_prefix(accepted, candidates)
            accepted += candidates[:count]
            if count == len(candidates):
                break
            self.last_cut = self.last_cut or count
            log.debug("cut before %s: the kernel that starts with %s cannot take it", candidates[count], accepted[0])
            refused, rest = candidates[count], candidates[count + 1 :]
            if refused.position > next_call and len(accepted) > _FIRST_TRY:
                break  # The rest is early too, and later kernels have room for it.
            dropped = {refused}
            if self.fusibility.must_economize(len(accepted)):
                dropped.update(op for op in rest if _is_alike(op, refused))
            candidates = self._independent_of(dropped, rest)
        if self.fusibility.must_economize(len(accepted)):
            accepted = self._trimmed(accepted)
        return dict.fromkeys(accepted)

    def _trimmed(self, ops: list[Node]) -> list[Node]:
        """`ops` without those that would store more than they read, only for later kernels: a fill, for example.

        Local moves would hand them to those kernels, but over budget they leave large kernels alone.
        """
        kept = set(ops)
        for op in reversed(ops):
            is_for_later = kept.isdisjoint(self.graph.successors[op]) and not self.demand.exported[op]
            # A fill that it reads is handed on with it, and so is not loaded.
            loaded = sum(need.new_bytes for need in op.needs if need.inputs or need not in kept)
            if is_for_later and op.new_bytes > loaded:
                kept.remove(op)
        is_usable = 0 < len(kept) < len(ops) and self.fusibility.accepts(self.demand.group(kept))
        return in_program_order(kept) if is_usable else ops

    def _longest_prefix(self, accepted: list[Node], candidates: list[Node]) -> int:
        """How many of `candidates` can join `accepted`. Tries ever longer prefixes, and bisects once one is refused."""
        good, bad = 0 if accepted else min(1, len(candidates)), len(candidates) + 1
        is_bisecting = False
        while bad - good > 1:
            count = (good + bad) // 2 if is_bisecting else min(bad - 1, max(_FIRST_TRY, 8 * good))
            if (free := self._conflict_free(accepted, candidates[:count])) < count:
                bad, is_bisecting = free + 1, False
            elif self.fusibility.accepts(self.demand.group(accepted + candidates[:count])):
                good = count
            else:
                # A refusal that names a conflict says where to cut, so there is no need to bisect.
                bad, is_bisecting = count, self._conflict_free(accepted, candidates[:count]) == count
        return good

    def _prefix_near(self, guess: int, candidates: list[Node]) -> int:
        """How many of `candidates` can be a kernel, searched outwards from `guess`.

        The kernels of an unrolled loop have about one length, so this takes a few trials where bisection takes nine.
        """
        good, bad = min(1, len(candidates)), self._conflict_free([], candidates) + 1
        count, step = min(guess, bad - 1), 1
        while bad - good > 1:
            if not good < count < bad:
                count = (good + bad) // 2
            if self.fusibility.accepts(self.demand.group(candidates[:count])):
                good, count = count, count + step
            else:
                bad, count = count, count - step
            step *= 2
        return good

    def _conflict_free(self, accepted: list[Node], candidates: list[Node]) -> int:
        """How many of `candidates` can join `accepted` before they complete a known conflict."""
        members = set(accepted)
        for count, op in enumerate(candidates):
            if self.fusibility.has_conflict([op], members):
                return count
            members.add(op)
        return len(candidates)

    def _independent_of(self, refused: set[Node], candidates: Iterable[Node]) -> list[Node]:
        dropped, kept = set(refused), []
        for op in candidates:
            if op not in dropped and dropped.isdisjoint(self.graph.predecessors[op]):
                kept.append(op)
            else:
                dropped.add(op)
        return kept
