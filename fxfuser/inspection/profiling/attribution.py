"""Finds the partition of each step of a program, and adds up what the device did for each partition."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fxfuser.core.sizes import Symbol
from fxfuser.inspection.costs import Cost, Place, Timing, phases_of
from fxfuser.inspection.description import GraphReport
from fxfuser.inspection.graph_breaks import EagerOp
from fxfuser.inspection.profiling.recording import Visit
from fxfuser.inspection.profiling.trace import Cause, StepTrace
from fxfuser.inspection.work import OUTSIDE
from fxfuser.partition.graph import Node
from fxfuser.partition.origins import UserLine
from fxfuser.runtime.program import Launch


class Origin(NamedTuple):
    """Where a step of a program comes from."""

    place: Place
    phase: str
    node: Node | None
    """The node that the step makes, if it makes one."""


class Attribution:
    """One recorded step, in terms of the plans of its `graphs`."""

    def __init__(
        self, trace: StepTrace, visits: Sequence[Visit], graphs: Iterable[GraphReport], eager_ops: Iterable[EagerOp]
    ) -> None:
        phases = phases_of(graphs)
        self.trace, self.visits = trace, {mark: visits[mark] for mark in sorted(trace.marks)}
        known = {key: origin for graph, phase in phases.items() for key, origin in _origins(graph, phase).items()}
        self.origins = {mark: known[id(visit.step)] for mark, visit in self.visits.items() if id(visit.step) in known}
        """By the number of a mark."""
        self._eager_lines: dict[str, Counter[UserLine]] = defaultdict(Counter)
        for op in eager_ops:
            self._eager_lines["::".join(op.op.split(".")[:2])].update(filter(None, [op.line]))

    def origin_of(self, cause: Cause) -> Origin | None:
        return None if cause.mark is None else self.origins.get(cause.mark)

    def eager_op_of(self, cause: Cause) -> tuple[str, list[UserLine]]:
        """The name of the op outside the graphs that `cause` lies in, and the lines that call such an op."""
        lines = next((self._eager_lines[op] for op in cause.ops if op in self._eager_lines), Counter())
        name = cause.ops[0].replace("::", ".") if cause.ops else "not in a PyTorch op"
        return name, [line for line, _ in lines.most_common()]

    def timings(self) -> dict[Place, Timing]:
        """Those of the partitions that ran."""
        timings: dict[Place, Timing] = defaultdict(Timing)
        runs = Counter((origin.place, id(self.visits[mark].step)) for mark, origin in self.origins.items())
        for (place, _), count in runs.items():
            timings[place].calls = max(timings[place].calls, count)
        for event in self.trace.on_device:
            if origin := self.origin_of(event.cause):
                timings[origin.place].add(event.name, event.microseconds)
        return dict(timings)

    def outside_graphs(self) -> list[Cost]:
        """A row for each op that used the device outside the graphs."""
        rows: dict[str, Cost] = {}
        calls: dict[str, set[float]] = defaultdict(set)
        for event in (event for event in self.trace.on_device if not self.origin_of(event.cause)):
            name, lines = self.eager_op_of(event.cause)
            row = rows.setdefault(name, Cost(name, OUTSIDE, "", lines))
            calls[name].add(event.cause.call or event.cause.time)
            row.calls = len(calls[name])
            row.add(event.name, event.microseconds)
        return [*rows.values()]

    def sizes(self) -> dict[GraphReport, dict[Symbol, int]]:
        """The latest value of each graph's symbolic sizes."""
        sizes: dict[GraphReport, dict[Symbol, int]] = defaultdict(dict)
        for mark, origin in self.origins.items():
            visit = self.visits[mark]
            if isinstance(symbol := getattr(visit.step, "result", None), Symbol) and visit.number is not None:
                sizes[origin.place.graph][symbol] = visit.number
        return sizes

    def launches(self) -> set[int]:
        """The marks in which a kernel of ours was launched."""
        ours = (mark for mark, ((graph, number), _, _) in self.origins.items() if graph.partitions[number].kernel)
        return {mark for mark in ours if isinstance(self.visits[mark].step, Launch)}

    def lost_launches(self) -> int:
        """How many of our launches have no event on the device."""
        return len(self.launches() - {event.cause.mark for event in self.trace.on_device})


def _origins(graph: GraphReport, phase: str) -> dict[int, Origin]:
    """The origin of each step of a graph's program, by its `id`. A check or a size goes with the next partition."""
    compiled = graph.compiled
    launches = {launch: partition for partition, launch in compiled.lowered.launches.items()}
    numbers = {id(partition): number for number, partition in enumerate(compiled.plan.partitions)}
    made: dict[object, tuple[int, Node | None]] = {launch: (numbers[id(p)], None) for launch, p in launches.items()}
    for number, partition in enumerate(compiled.plan.partitions):
        nodes = [op for op, _ in partition.group.stores] if partition.group else partition.nodes
        made |= {node.name: (number, node) for node in nodes}
        if attention := compiled.attentions.get(partition.nodes[0]):
            made[attention.launch] = number, None
    origins, following = {}, len(compiled.plan.partitions) - 1
    for step in reversed(compiled.lowered.program.steps if compiled.plan.partitions else ()):
        following, node = made.get(step if isinstance(step, Launch) else step.result, (following, None))
        origins[id(step)] = Origin(Place(graph, following), phase, node)
    return origins
