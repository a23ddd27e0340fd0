"""Follows the allocator through one step, and names the tensors that are alive at its peak."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from fxfuser.inspection.costs import lines_of, name_of
from fxfuser.inspection.memory import LiveTensors, Memory, Sample
from fxfuser.inspection.profiling.attribution import Attribution, Origin
from fxfuser.inspection.profiling.recording import Seen
from fxfuser.inspection.profiling.trace import Cause, MemoryEvent
from fxfuser.partition.graph import Kind
from fxfuser.partition.origins import user_line

BEFORE = "before the step"


@dataclass
class _Block:
    bytes: int
    born: float
    """The position of its sample, as `died` is."""
    unnamed: LiveTensors
    died: float = math.inf
    names: list[tuple[float, LiveTensors]] = field(default_factory=list)
    """Each tensor that has lain in it, from some time on. A dead buffer's memory often serves the next."""

    def tensor_at(self, time: float) -> LiveTensors:
        begun = [tensor for start, tensor in self.names if start <= time] or [tensor for _, tensor in self.names[:1]]
        return replace(begun[-1] if begun else self.unnamed, bytes=self.bytes)


def memory_of_step(step: Attribution, bytes_before: int | None) -> Memory:
    """With no `bytes_before`, the arguments of the graphs stand for all that was allocated before the step."""
    events, blocks = step.trace.memory, _blocks(step)
    if bytes_before is None:
        bytes_before = sum(block.bytes for block in blocks if not block.born)
    totals = itertools.accumulate((event.bytes for event in events), initial=bytes_before)
    labels = [("the start", ""), *(_running(step, event.cause) for event in events)]
    samples = [Sample(total, *label) for total, label in zip(totals, labels, strict=True)]
    peak = max(range(len(samples)), key=lambda k: samples[k].bytes)
    time = events[peak - 1].cause.time if peak else step.trace.start
    alive = [block.tensor_at(time) for block in blocks if block.born <= peak < block.died]
    if (rest := samples[peak].bytes - sum(tensor.bytes for tensor in alive)) > 0:
        alive.append(LiveTensors("other memory, such as an optimizer's state", phase=BEFORE, bytes=rest))
    while len(samples) > peak + 1 and not samples[-1].phase and samples[-1].bytes <= samples[-2].bytes:
        samples.pop()  # The caller drops the results.
    return Memory(samples, samples[peak], _added_up(alive))


def _running(step: Attribution, cause: Cause) -> tuple[str, str]:
    if origin := step.origin_of(cause):
        return name_of(origin.place), origin.phase
    return (step.eager_op_of(cause)[0] if cause.ops else ""), ""


def _blocks(step: Attribution) -> list[_Block]:
    """Replays the allocator's events, and between them the marks, which say what lies at an address."""
    happenings: list[tuple[float, int, MemoryEvent | None]] = [
        *((event.cause.time, position, event) for position, event in enumerate(step.trace.memory, 1)),
        *((end, mark, None) for mark, (_, end) in step.trace.marks.items()),
    ]
    blocks, live = [], dict[int, _Block]()
    for _, number, event in sorted(happenings, key=lambda happening: happening[0]):
        if event and event.bytes > 0:
            blocks.append(_Block(event.bytes, number, _unnamed(step, event.cause)))
            live[event.address] = blocks[-1]
        elif event and event.address in live:
            live.pop(event.address).died = number
        elif not event:
            for seen in step.visits[number].tensors:
                if seen.address in live:
                    _name(live[seen.address], seen, step, number)
                elif step.visits[number].step is None:  # A graph's argument that the step has not allocated.
                    name = "parameters" if seen.is_parameter else "inputs and buffers"
                    blocks.append(_Block(seen.bytes, 0, LiveTensors(name, phase=BEFORE)))
                    live[seen.address] = blocks[-1]
    return blocks


def _name(block: _Block, seen: Seen, step: Attribution, mark: int) -> None:
    """Notes that the tensor `seen` lay in `block` when `mark` ended."""
    origin = step.origins.get(mark)
    if not block.born:
        return
    if origin is None:
        block.unnamed = replace(block.unnamed, type=block.unnamed.type or seen.type)
    elif _owns_memory(origin) or (block.unnamed.place == origin.place and not block.names):
        line = (origin.node and user_line(origin.node)) or next(iter(lines_of(origin.place)), None)
        name = origin.node.name if origin.node else name_of(origin.place)
        tensor = LiveTensors(name, seen.type, origin.phase, line, place=origin.place)
        block.names.append((step.trace.marks[mark][0], tensor))


def _owns_memory(origin: Origin) -> bool:
    """Whether a step's result is a new tensor, and not an alias, or what a subgraph made."""
    node, (graph, number) = origin.node, origin.place
    is_new = node is not None and node.kind in (Kind.COMPUTE, Kind.ATEN) and node.parent is None
    return is_new and graph.partitions[number].kind != "call"


def _unnamed(step: Attribution, cause: Cause) -> LiveTensors:
    if origin := step.origin_of(cause):
        line = next(iter(lines_of(origin.place)), None)
        return LiveTensors(f"scratch of {name_of(origin.place)}", "", origin.phase, line, place=origin.place)
    name, lines = step.eager_op_of(cause)
    return LiveTensors(f"made by {name}" if cause.ops else "made outside any op", line=next(iter(lines), None))


def _added_up(tensors: Iterable[LiveTensors]) -> list[LiveTensors]:
    groups: dict[object, LiveTensors] = {}
    for tensor in tensors:
        key = (tensor.name.rstrip("0123456789_"), tensor.type, tensor.phase, tensor.line)
        first = groups.get(key)
        groups[key] = replace(first, count=first.count + 1, bytes=first.bytes + tensor.bytes) if first else tensor
    return sorted(groups.values(), key=lambda group: -group.bytes)
