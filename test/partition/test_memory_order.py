"""Orders of steps that keep less memory alive."""

import torch
import torch.nn.functional as F

from fxfuser.compiler import plan_graph
from fxfuser.core.options import Options
from fxfuser.frontend.losses import chunk_losses
from fxfuser.partition import delaying

from support import check, trace, whole_numbers


def layers(x, *weights):
    for weight in weights:
        x = (x @ weight.to(x.dtype)).relu()
    return x


def casts_by_kernel(plan):
    return [sum("to_copy" in op.name for op in part.group.ops) for part in plan.partitions if part.group]


def test_a_weight_is_cast_just_before_its_matmul():
    graph = trace(layers, (8, 512), *[((512, 512), torch.float16)] * 3)
    early, late = (plan_graph(graph, Options(strict=True, disable=names))[0] for names in ({"delay_side_work"}, ()))
    assert casts_by_kernel(early) == [3, 0, 0, 0] and casts_by_kernel(late) == [1, 1, 1, 0]
    assert late.cost == early.cost


def test_delayed_work_still_precedes_an_update_of_its_argument(device, monkeypatch):
    def fn(x, first, second):
        late = second.float()
        second.add_(1)
        return layers(x, first) @ late

    monkeypatch.setattr(delaying, "_LEAST_BYTES", 0)
    weights = [whole_numbers(8, 8, device=device, dtype=torch.float16) for _ in range(2)]
    check(fn, whole_numbers(4, 8, device=device), *weights, fallbacks=["aten.mm.default"])


def test_no_kernel_serves_two_chunks_of_a_loss():
    def fn(x, w, labels):
        return F.cross_entropy(F.linear(x, w).float(), labels), w.float().repeat(9, 1).sort(0)[0].sum()

    graph = trace(fn, (16384, 512), (32000, 512), ((16384,), torch.long), dtype=torch.bfloat16)
    chunk_losses(graph.graph)
    plan = plan_graph(graph, Options(strict=True))[0]
    logits = {part.nodes[0] for part in plan.partitions if "chunk" in part.nodes[0].note}
    read = [len(logits & {need for op in part.nodes for need in op.needs}) for part in plan.partitions if part.group]
    # Each chunk has the epilogue of its matmul, and a kernel that picks the labels' logits.
    assert len(logits) == 4 and sum(read) == 2 * 4 and max(read) == 1
