"""The partitioner's passes: what disabling each changes, and what they show in snapshots and in the log."""

import logging
import unittest

import pytest
import torch
import torch.nn.functional as F

from fxfuser.compiler import kernel_rules
from fxfuser.core.passes import PassRunner
from fxfuser.partition import partition
from fxfuser.partition.cuts import find_cuts
from fxfuser.rewrites.passes import rewritten

from support import check, check_calls, trace

c10d = torch.ops._c10d_functional


@pytest.fixture
def disable(monkeypatch):
    """Has the backend partition with those passes disabled."""
    return lambda *names: monkeypatch.setenv("FXFUSER_DISABLE", ",".join(names))


def planned(fn, *shapes, **runner):
    module = trace(fn, *shapes)
    rules = kernel_rules(module)
    return partition(rewritten(module, PassRunner()), module, rules, passes=PassRunner(**runner)), rules


def kernels(plan):
    return [[op.name for op in part.group.ops] for part in plan.partitions if part.group]


def around_a_matmul(x, y):
    return (x.sin() @ x).t() + y * 2


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def update_lists(x, y):
    torch._foreach_add_([x, y], torch._foreach_mul(torch._foreach_sin([y, x]), 2))


UNFUSED = {
    "around a matmul": around_a_matmul,
    "reductions and views": lambda x, y: (x + y.t()).softmax(1)[1:].sum(0),
    "scatter": lambda x, y: x.index_add(0, y.argmax(1), y * 2) + 1,
    "swap": swap,
    "lists": update_lists,
}


@pytest.mark.parametrize("name", UNFUSED)
def test_without_fusion_each_op_is_a_kernel(device, disable, name):
    disable("fuse_ops")
    report = check(UNFUSED[name], *(torch.randn(8, 8, device=device) for _ in range(2)), fallbacks=None)
    (graph,) = report._graphs
    found = kernels(graph.compiled.plan)
    assert len(found) == len(report.kernels) > 1 and all(len(ops) == 1 for ops in found)


def test_without_fusion_gradients_are_right_at_symbolic_sizes(device, disable):
    disable("fuse_ops")
    calls = [[torch.randn(rows, 6, device=device, requires_grad=True)] for rows in (4, 5)]
    report = check_calls(lambda x: F.layer_norm(x, (6,)).tanh(), calls)
    assert [max(map(len, kernels(graph.compiled.plan))) for graph in report._graphs] == [1, 1]


def test_without_refinement_an_op_stays_in_its_earliest_kernel(device, disable):
    args = [torch.randn(8, 8, device=device) for _ in range(2)]
    refined = check(around_a_matmul, *args, kernels=2, fallbacks=["aten.mm.default"])
    disable("refine_partitions")
    plain = check(around_a_matmul, *args, kernels=2, fallbacks=["aten.mm.default"])
    assert plain.bytes_written - refined.bytes_written == args[1].nbytes  # `y * 2` goes through memory.


def test_a_cut_names_the_disabled_pass_that_made_it():
    plan, rules = planned(lambda x: x.sin().cos(), (8,), disabled={"fuse_ops"})
    assert [cut.reason for cut in find_cuts(plan, rules)] == ["fuse_ops is disabled"]


@pytest.fixture
def one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.group.WORLD.group_name
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("disabled", "order"),
    [
        ([], ["all_reduce", "mm", "wait_tensor", "add"]),
        (["overlap_collectives"], ["all_reduce", "wait_tensor", "mm", "add"]),
        (["fuse_ops"], ["all_reduce", "mm", "wait_tensor", "add"]),
    ],
)
def test_work_runs_before_a_wait_unless_overlap_is_disabled(disable, one_rank, disabled, order):
    def fn(x, w):
        return c10d.wait_tensor(c10d.all_reduce(x, "sum", one_rank)) + x @ w

    disable(*disabled)
    (graph,) = check(fn, torch.randn(8, 8), torch.randn(8, 8), kernels=1, fallbacks=None)._graphs
    assert [part.ops[0] for part in graph.compiled.plan.partitions if part.kind != "meta"] == order


def test_each_pass_leaves_a_readable_snapshot():
    snapshots = []
    planned(around_a_matmul, (8, 8), (8, 8), snapshots=snapshots)
    texts = {snapshot.name: snapshot.text for snapshot in snapshots}
    names = "analyze_graph fuse_ops refine_partitions delay_side_work order_steps overlap_collectives"
    assert " ".join(texts) == f"{names} fuse_epilogues place_views"
    assert "view    t: float32[8, 8] of mm\ncompute mul: float32[8, 8] from " in texts["analyze_graph"]
    assert texts["fuse_ops"].splitlines() == [
        "kernels 2, I/O 1792 B, ops 3",
        "   0  kernel sin, mul -> sin, mul",
        "   1  aten   mm",
        "   2  kernel add -> add",
    ]
    assert texts["place_views"].splitlines() == [
        "kernels 2, I/O 1280 B, ops 3",
        "   0  kernel sin",
        "   1  aten   mm",
        "   2  meta   t",
        "   3  kernel mul, add",
    ]


def test_cuts_and_moves_are_logged():
    with unittest.TestCase().assertLogs("fxfuser.partition", logging.DEBUG) as logs:
        planned(around_a_matmul, (8, 8), (8, 8))
        planned(lambda x: x.sum(1).sum(0), (4096, 4096))
    messages = [record.getMessage() for record in logs.records]
    assert "accepted a recompute of [mul]: now kernels 2, I/O 1280 B, ops 3" in messages
    assert "(sum_1, sum_2) cannot be one kernel: sum_1 is a reduction, and is read across its rows" in messages
    assert "cut before sum_2: the kernel that starts with sum_1 cannot take it" in messages
