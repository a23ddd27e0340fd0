"""Advice on a step. Each piece rests on a measurement, so estimates give none on time."""

from collections.abc import Iterator

from fxfuser.core.sizes import typical
from fxfuser.inspection.costs import duration, short_line
from fxfuser.inspection.description import byte_count
from fxfuser.inspection.profiling.findings import Findings, IsWorthChunks
from fxfuser.inspection.work import ATTENTION, OURS, OUTSIDE
from fxfuser.partition.origins import user_line

# A step is host-bound if the GPU waits for this share of it. Launching is to blame if it takes as much.
_WAITING = 1 / 3
# A partition is slow if it takes this share of the step, for this long a call, and stays this far below both limits.
_NOTABLE_SHARE, _NOTABLE_MICROSECONDS, _FAR_BELOW = 0.1, 20, 0.2
_MOST_BREAKS = 3
_LOGITS_RETURNED = "its loss is not chunked: the logits are returned"


def advice_on(found: Findings, is_worth_chunks: IsWorthChunks) -> list[str]:
    on_time = [*_host(found), *_slow_partitions(found), *_graph_breaks(found)] if found.gpu else []
    return [*on_time, *_returned_logits(found, is_worth_chunks)]


def _is_host_bound(found: Findings) -> bool:
    return bool(found.wall and (found.wait_microseconds or 0) >= _WAITING * found.wall.step)


def _host(found: Findings) -> Iterator[str]:
    if not (found.wall and _is_host_bound(found)):
        return
    step, in_graphs, replays = found.wall
    bound = f"The step is host-bound: the GPU waits for {(found.wait_microseconds or 0) / step:.0%} of it."
    if in_graphs < _WAITING * step:
        if not replays or found.graph_breaks:
            outside = f"The host spends {duration(step - in_graphs)} outside the graphs"
            yield f"{bound} {outside}: look at Python code, data loading and ops in eager."
    elif replays:
        yield f"{bound} Its graphs are not replayed as CUDA graphs, and a ModeWarning has said why."
    else:
        yield f'{bound} Launching takes {duration(in_graphs)}, so try mode="reduce-overhead".'


def _slow_partitions(found: Findings) -> Iterator[str]:
    for row in found.costs:
        is_notable = row.share >= _NOTABLE_SHARE and row.microseconds >= _NOTABLE_MICROSECONDS * row.calls
        if not (is_notable and row.of_limit) or row.of_limit[0] >= _FAR_BELOW:
            continue
        graph, number = next(iter(row.places))
        report, first = graph.partitions[number], graph.compiled.plan.partitions[number].nodes[0]
        # Attention's softmax keeps it far from both limits, and arithmetic that has no rate may well be at its limit.
        is_attention = row.kind == ATTENTION or first in graph.compiled.attentions
        if is_attention or (row.work.operations and row.of_matmul_rate is None):
            continue
        line = f" at {short_line(row.lines[0])}" if row.lines else ""
        facts = f"It takes {row.share:.0%} of the device time, at {row.of_limit[0]:.0%} of the {row.of_limit[1]}."
        cause = "" if row.kind == OURS else "It is left to PyTorch, so another way to write it may fuse."
        if report.kernel and report.kernel.limited_by not in ("", "bandwidth"):
            cause = f"By its estimate it is limited by {report.kernel.limited_by}."
        yield f"{row.name} is slow{line}\n{facts} {cause}".rstrip()


def _graph_breaks(found: Findings) -> Iterator[str]:
    share = sum(row.share for row in found.costs if row.kind == OUTSIDE)
    if share >= _NOTABLE_SHARE:
        cost = f"Ops outside the graphs take {share:.0%} of the device time."
    elif _is_host_bound(found):
        cost = "Each break adds to the host's work."
    else:
        return
    for each in found.graph_breaks[:_MOST_BREAKS]:
        yield f"This line breaks the graph: {short_line(each.line) or 'an unknown line'}\n{cost}"


def _returned_logits(found: Findings, is_worth_chunks: IsWorthChunks) -> Iterator[str]:
    if not found.memory:
        return
    places = (place for row in found.costs for place in row.places)
    nodes = (node for graph, number in places for node in graph.compiled.plan.partitions[number].nodes)
    for logits in dict.fromkeys(node for node in nodes if node.note == _LOGITS_RETURNED and node.type):
        size, peak = typical(logits.layout.numel) * logits.tensor.dtype.itemsize, found.memory.peak_bytes
        tokens = typical(logits.layout.sizes[0])
        if size >= _NOTABLE_SHARE * peak and is_worth_chunks(tokens, size, logits.tensor.device):
            yield (
                f"These logits are returned, so their loss cannot be chunked: {short_line(user_line(logits))}\n"
                f"They take {byte_count(size)}, and the peak is {byte_count(peak)}. "
                "Compile a function that returns only the loss."
            )
