"""Planning takes work in proportion to a graph's size. These tests count that work, and time nothing."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from benchmarks import partitioner
from fxfuser.core import torch_internals
from fxfuser.lowering.rules import KernelRules
from fxfuser.partition.fusibility import FusibilityCache

from support import check_calls, plan_of


@pytest.fixture
def trials(monkeypatch):
    """The number of ops in each group that the rules are asked to schedule."""
    sizes, refusal = [], KernelRules.refusal

    def counted(rules, group):
        sizes.append(len(group.ops))
        return refusal(rules, group)

    monkeypatch.setattr(KernelRules, "refusal", counted)
    return sizes


@pytest.mark.slow
@pytest.mark.parametrize(("name", "nodes", "most_kernels"), [("recurrence_backward", 960, 7), ("growing_cat", 600, 14)])
def test_an_unrolled_loop_gets_a_few_trials_for_each_op(trials, name, nodes, most_kernels):
    plan = partitioner.plan(partitioner.GRAPHS[name](nodes))
    assert sum(trials) <= 20 * plan.cost.ops
    assert plan.cost.kernels <= most_kernels


def test_the_members_of_a_list_do_not_each_walk_the_list(monkeypatch):
    looks = []

    def storage_identity(tensor):
        looks.append(tensor)
        return torch_internals.storage_identity(tensor)

    for module in ("core.storages", "partition.aliasing"):
        monkeypatch.setattr(f"fxfuser.{module}.storage_identity", storage_identity)

    def work(tensors):
        looks.clear()
        partitioner.plan(partitioner.GRAPHS["adamw"](14 * tensors))
        plan_of(lambda x: [row.sin() for row in x.unbind()], (tensors, 8))
        return len(looks)

    assert 0 < work(40) <= 11 * work(4)


@pytest.mark.parametrize("name", ["recurrence", "growing_cat"])
def test_a_search_that_is_cut_short_gives_the_right_results(device, monkeypatch, name):
    monkeypatch.setattr(FusibilityCache, "is_over_budget", True)
    monkeypatch.setattr("fxfuser.lowering.loops.inline.MOST_EVALUATIONS", 40)  # Short loops then need several kernels.
    shapes = [(6, 5), (6, 5), (5,)] if name == "recurrence" else [(7, 5)]
    args = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    assert len(check_calls(getattr(partitioner, name), [args], dynamic=False).kernels) > 3


def test_a_network_of_batch_norms_takes_little_of_the_budget_for_trials(monkeypatch):
    """Over budget, the backward would store each norm's operands in float32, and take twice as long."""

    def fn(x, *weights):
        leaves = [weight.requires_grad_() for weight in weights]
        for weight in leaves:
            x = F.batch_norm(F.conv2d(x, weight), None, None, training=True).relu()
        return torch.autograd.grad(x.sum(), leaves)

    spent = []
    monkeypatch.setattr(FusibilityCache, "_spend", lambda cache, ops: spent.append(ops))
    weights = [(outputs, inputs, 1, 1) for inputs, outputs in itertools.pairwise(range(64, 120, 8))]
    plan = plan_of(fn, (32, 64, 56, 56), *weights, dtype=torch.bfloat16)
    assert sum(spent) < plan.cost.ops
