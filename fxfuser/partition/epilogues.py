"""Moves a dense matmul into one kernel with the ops that follow it, where that is estimated to be faster.

Until this pass a matmul is a call, and the ops behind it are in a later kernel. The pass cuts that kernel in two. The
first part joins the matmul as its epilogue, and the rest, if any, stays where it was.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from fxfuser.core.layout import Layout
from fxfuser.core.sizes import typical
from fxfuser.partition.demand import Demand
from fxfuser.partition.fusibility import FusibilityCache
from fxfuser.partition.graph import Graph, Group, Kind, Node, in_program_order
from fxfuser.partition.memory import MORE_MEMORY, MemoryLimit, MemoryModel
from fxfuser.partition.placement import Cost
from fxfuser.partition.splitting import split_after
from fxfuser.partition.timeline import Order, Step, nodes_of

log = logging.getLogger(__name__)

NOTHING_TO_FUSE = "no op that follows it could be its epilogue and save a trip through memory"
# Our main loop and the library's differ by about this share, either way, so an estimate must gain more.
_LEAST_SHARE = 0.03
# In microseconds. Less is not worth a kernel that takes seconds to compile.
_LEAST_GAIN = 3
_MOST_STORES_TRIED = 8
# Each fusion changes what the others would gain, so a kernel that reads many matmuls compares a few at a time.
_MOST_COMPARED = 12

# Steps run in the order of these. One that is put right behind another has its key, and then a falling number.
_Key = tuple[int, ...]
# Memory is held to its limit at the steps that a fused kernel is moved past. Its own tensors are all needed at once.
_OTHER_STEPS = slice(0, None, 2)


def _time(key: _Key) -> int:
    """A step's time in the model of memory. That of a fused kernel is odd."""
    return 2 * key[0] + (len(key) > 1)


class _Fusion(NamedTuple):
    """A kernel with matmuls that would run at `key`, and what would be left of the kernel that it takes ops from."""

    key: _Key
    fused: Group
    rest: Group | None
    together: float
    apart: float
    """The microseconds of both, and those of the steps that they replace."""
    least_gain: float

    @property
    def gain(self) -> float:
        return self.apart - self.together


def with_epilogues(
    order: Order, graph: Graph, demand: Demand, fusibility: FusibilityCache, memory: MemoryModel
) -> Order:
    """`order` with its matmuls fused, and the reason for each that stays a call."""
    return _Fuser(order, graph, demand, fusibility).run(memory)


class _Fuser:
    def __init__(self, order: Order, graph: Graph, demand: Demand, fusibility: FusibilityCache) -> None:
        self.order, self.graph, self.demand = order, graph, demand
        self.fusibility, self.rules = fusibility, fusibility.rules
        self.steps: dict[_Key, Step] = {}
        self.keys: dict[Node, set[_Key]] = defaultdict(set)
        self.times: dict[Node, list[int]] = defaultdict(list)
        self._replace({}, {(position,): step for position, step in enumerate(order.steps)})
        calls = (step for step in order.steps if isinstance(step, Node) and self.rules.is_dense_matmul(step))
        self.reasons = {matmul: self._why_it_stays(matmul) or NOTHING_TO_FUSE for matmul in calls}
        self.open = {matmul for matmul, reason in self.reasons.items() if reason == NOTHING_TO_FUSE}
        """The matmuls that could still take an epilogue."""
        self.cost, self._serial = order.cost, itertools.count(0, -1)
        self._returned = {output.storage for output in graph.returned}

    def _why_it_stays(self, matmul: Node) -> str | None:
        if reason := self.rules.why_no_epilogue(matmul):
            return reason
        if matmul in self.graph.updated:
            return "its result is updated in place"
        is_known = all(self.graph.can_evaluate(tensor.layout) for tensor in (matmul, *matmul.inputs))
        return None if is_known else "one of its sizes is not known before the graph runs"

    def _replace(self, old: Mapping[_Key, Step], new: Mapping[_Key, Step]) -> None:
        for key in old:
            for node in nodes_of(self.steps.pop(key)):
                self.keys[node].remove(key)
                self.times[node].remove(_time(key))
        for key, step in new.items():
            self.steps[key] = step
            for node in nodes_of(step):
                self.keys[node].add(key)
                self.times[node].append(_time(key))

    def run(self, memory: MemoryModel) -> Order:
        if self.open:
            limit = MemoryLimit(memory, self.times, 2 * len(self.steps))
            for key in [*self.steps]:
                choices = self._choices(self.steps.get(key))
                for start in range(0, len(choices), _MOST_COMPARED):
                    while self._fuse_best(choices[start : start + _MOST_COMPARED], key, limit):
                        pass
        steps = [self.steps[key] for key in sorted(self.steps)]
        return self.order._replace(steps=steps, cost=self.cost, why_library=self.reasons)

    def _choices(self, kernel: Step | None) -> list[tuple[Node, ...]]:
        """The matmuls that could take ops of `kernel`, the last first: each alone, and with those that it may meet."""
        if not isinstance(kernel, Group) or kernel in self.order.set_apart or kernel.matmuls:
            return []
        read = in_program_order({need for op in kernel.ops for need in op.needs} & self.open)
        meeting, choices = {*_sources_among(read, kernel).values()}, list[tuple[Node, ...]]()
        for k, last in enumerate(read):
            pairs = [(other, last) for other in read[:k] if self.rules.can_share_a_kernel((other, last))]
            choices += [(last,), *(pair for pair in pairs if pair is pairs[-1] or frozenset(pair) in meeting)]
        return choices[::-1]

    def _fuse_best(self, choices: Sequence[Sequence[Node]], key: _Key, limit: MemoryLimit) -> bool:
        """Makes the fusion with ops of the kernel at `key` that gains most, and says whether there was one."""
        if not isinstance(kernel := self.steps.get(key), Group):
            return False
        found = [each for some in choices if self.open.issuperset(some) for each in self._fusions(some, kernel, key)]
        best, reasons = None, dict[Node, str]()
        # Of equal gains the later matmul's comes first. An earlier one would have to wait for it.
        for each in sorted(found, key=lambda each: -each.gain):
            apart = f"cuBLAS with a kernel of ours {each.apart:.0f} µs"
            why = f"the work would take about {each.together:.0f} µs, and {apart}"
            if each.gain > each.least_gain and best:
                why = f"it would gain no more than {best.fused.dense_matmuls[0].name}, which takes those ops"
            elif each.gain > each.least_gain:
                best, why = each if self._try(each, kernel, key, limit) else None, MORE_MEMORY
            for matmul in self.open.intersection(each.fused.dense_matmuls):
                reasons.setdefault(matmul, f"with {each.fused.epilogue.ops[-1].name} as its epilogue, {why}")
        self.reasons |= {matmul: reason for matmul, reason in reasons.items() if matmul in self.open}
        return best is not None

    def _fusions(self, matmuls: Sequence[Node], kernel: Group, key: _Key) -> Iterator[_Fusion]:
        """The ways to give `matmuls` an epilogue: all the results that it can store, without and with reductions."""
        sources = _sources_among(matmuls, kernel)
        stored = [op for op, _ in kernel.stores if sources[op]]
        if not any(len(sources[op]) == len(matmuls) for op in stored):
            return
        if whole := self._fusion(matmuls, stored, kernel, key):
            yield whole
        is_reduced = {op: 4 * typical(op.layout.numel) <= typical(matmuls[0].layout.numel) for op in kernel.ops}
        # A later kernel can load a statistic, where it would otherwise make a pass along its rows for it.
        statistics = [op for op in kernel.ops if sources[op] and is_reduced[op] and not self.rules.is_cheap(op)]
        full_size = [op for op in stored if not is_reduced[op]]
        taken: list[Node] = []
        for ops in (full_size, in_program_order({*statistics, *stored} - {*full_size})):
            best = None
            for op in ops[:_MOST_STORES_TRIED] if not whole or ops is full_size else ():
                if more := self._fusion(matmuls, [*taken, op], kernel, key):
                    best = more
                    taken.append(op)
            if best and any(len(sources[op]) == len(matmuls) for op in taken):
                yield best

    def _fusion(self, matmuls: Sequence[Node], stored: Collection[Node], kernel: Group, key: _Key) -> _Fusion | None:
        """The fusion whose epilogue computes `stored`, or None if there can be none."""
        epilogue, rest = split_after(kernel, stored, self.rules.is_cheap)
        if epilogue is None or (place := self._place(matmuls, epilogue, rest, key)) is None:
            return None
        needed = [matmul for matmul in matmuls if self._is_needed(matmul, epilogue, rest, key)]
        stores = (*((matmul, (matmul.footprint,)) for matmul in needed), *epilogue.stores)
        fused = Group(tuple(in_program_order([*matmuls, *epilogue.ops])), stores)
        # Most hopeless cuts end here, with no trial. A little more traffic is allowed, for statistics.
        calls = Group(tuple(matmuls), tuple((matmul, (matmul.footprint,)) for matmul in matmuls))
        if self._io_bytes(fused, rest) > self._io_bytes(calls, kernel) + matmuls[0].new_bytes // 8:
            return None
        if not self.fusibility.accepts(fused) or (rest and not self.fusibility.is_sound(rest)):
            return None
        library = sum(map(self.rules.library_microseconds, matmuls))
        together = sum(self.fusibility.microseconds(group) for group in (fused, rest) if group)
        apart = library + self.fusibility.microseconds(kernel)
        return _Fusion(place, fused, rest, together, apart, max(_LEAST_GAIN, _LEAST_SHARE * library))

    def _is_needed(self, matmul: Node, epilogue: Group, rest: Group | None, key: _Key) -> bool:
        """Whether anything but `epilogue` reads the result of `matmul`."""
        readers = (node for node in self.graph.successors[matmul] if matmul in node.needs)
        elsewhere = (n not in epilogue.ops or self.keys[n] != {key} or (rest and n in rest.ops) for n in readers)
        return matmul in self._returned or any(elsewhere)

    def _place(self, matmuls: Sequence[Node], epilogue: Group, rest: Group | None, key: _Key) -> _Key | None:
        """The key of the last step that the fused kernel must follow, or None if something else needs it earlier."""
        graph, own = self.graph, [min(self.keys[matmul]) for matmul in matmuls]
        last = max(own)
        for op in epilogue.ops:
            for earlier in graph.predecessors[op]:
                if earlier in graph.follows.get(op, ()):
                    # An update must wait for every copy of a reader of the old value.
                    if earlier in matmuls or (rest and earlier in rest.ops):
                        return None
                    last = max([last, *self.keys[earlier] - {key}])
                elif earlier not in epilogue.ops:
                    last = max(last, self._in_memory_from(earlier))
        later = (at for matmul in matmuls for node in graph.successors[matmul] for at in self.keys[node])
        # Behind a wait, a matmul would no longer overlap that collective.
        waits = (at for wait in graph.waits for at in self.keys[wait] if at > min(own))
        return last if all(at > last for at in itertools.chain(later, waits)) and last < key else None

    def _in_memory_from(self, node: Node) -> _Key:
        """The key of the step that stores `node`. An epilogue with a copy of it may have moved ahead of that."""
        keys = sorted(self.keys[node])
        storing = (at for at in keys if isinstance(step := self.steps[at], Group) and node in dict(step.stores))
        return next(storing, keys[0])

    def _try(self, fusion: _Fusion, kernel: Group, key: _Key, limit: MemoryLimit) -> bool:
        """Puts `fusion` in place of its matmuls and `kernel`, and says whether memory allowed that."""
        matmuls = fusion.fused.dense_matmuls
        old: dict[_Key, Step] = {key: kernel, **{min(self.keys[matmul]): matmul for matmul in matmuls}}
        new = {(*fusion.key, next(self._serial)): fusion.fused} | ({key: fusion.rest} if fusion.rest else {})
        self._replace(old, new)
        if not limit.allows(moved := (*matmuls, *kernel.ops), _OTHER_STEPS):
            self._replace(new, old)
            return False
        limit.commit(moved)
        log.debug("%s become one kernel, to gain about %.0f µs", fusion.fused.ops, fusion.gain)
        for matmul in matmuls:
            self.open.remove(matmul)
            del self.reasons[matmul]
        self.cost = Cost(
            self.cost.kernels + bool(fusion.rest),
            self.cost.io_bytes + self._io_bytes(fusion.fused, fusion.rest) - self._io_bytes(kernel),
            self.cost.ops + len(fusion.fused.ops) + len(fusion.rest.ops if fusion.rest else ()) - len(kernel.ops),
        )
        return True

    def _io_bytes(self, *groups: Group | None) -> int:
        demand, total = self.demand, 0
        for group in filter(None, groups):
            footprints: dict[Node, set[Layout]] = defaultdict(set)
            for op in group.ops:
                reads = demand.reads[op] if op.kind is Kind.COMPUTE else {t.base: {t.footprint} for t in op.inputs}
                for base in reads.keys() - group.ops:
                    footprints[base].update(reads[base])
            total += sum(demand.bytes_read(base, frozenset(parts)) for base, parts in footprints.items())
            total += sum(demand.bytes_written(op, frozenset(regions)) for op, regions in group.stores)
        return total


def _sources_among(matmuls: Collection[Node], kernel: Group) -> dict[Node, frozenset[Node]]:
    """For each op of `kernel`, those of `matmuls` that it is computed from."""
    sources = {matmul: frozenset([matmul]) for matmul in matmuls}
    for op in kernel.ops:
        sources[op] = frozenset().union(*(sources.get(need, ()) for need in op.needs))
    return sources
