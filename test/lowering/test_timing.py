"""The time estimate: what it says limits a kernel, and the merges that it refuses."""

import re

import pytest
import torch
import torch.nn.functional as F

from fxfuser.compiler import plan_graph
from fxfuser.core.options import Options
from fxfuser.language.target import Target
from fxfuser.lowering.kernel import lower_kernel
from fxfuser.lowering.rules import KernelRules

from support import check, kernels_of, plan_for, plan_of, trace

BF16 = torch.bfloat16
BOTH_ESTIMATES = re.compile(r"one kernel would take about (\d+) µs, limited by \w+, and two (\d+) µs, with a cut after")


def heavy(x):
    for _ in range(8):
        x = x.sin().erf()
    return x


@pytest.mark.parametrize(
    ("fn", "shapes", "limit"),
    [
        (torch.neg, [(1 << 26,)], "bandwidth"),
        (lambda x: x.softmax(1), [(16384, 4096)], "bandwidth"),
        (heavy, [(1 << 26,)], "arithmetic"),
        (lambda x, at: x[at], [(1 << 20,), ((1 << 26,), torch.int32)], "coalescing"),
        (torch.neg, [(64,)], "occupancy"),
    ],
)
def test_an_estimate_names_what_limits_the_kernel(fn, shapes, limit):
    (kernel,) = kernels_of(fn, *shapes)
    assert kernel.estimate.limit == limit


@pytest.mark.parametrize("bandwidth", [0.9e12, 3.35e12, 4.8e12])
def test_a_copy_takes_the_time_of_its_bytes(bandwidth):
    (partition,) = plan_of(torch.neg, (1 << 26,)).partitions
    at_peak = 2 * 4 * (1 << 26) / bandwidth * 1e6
    assert at_peak < lower_kernel(partition.group, Target(bandwidth=bandwidth)).estimate.microseconds < 1.25 * at_peak


def test_a_strided_read_pays_for_whole_sectors():
    (dense,), (strided,) = (kernels_of(lambda x: -x[:, 0], (1 << 24, width)) for width in (1, 8))
    assert strided.estimate.microseconds > 4 * dense.estimate.microseconds


def position_bias(table, buckets, scores):
    """Fused, each of the batch's samples would look every element up again."""
    return scores + F.embedding(buckets, table).permute(2, 0, 1)


@pytest.mark.parametrize(("disable", "kernels"), [((), 2), (("estimate_time",), 1)])
def test_a_merge_that_is_slower_than_its_parts_is_refused(disable, kernels):
    shapes = (32, 12), ((512, 512), torch.int64), (16, 12, 512, 512)
    plan, _ = plan_graph(trace(position_bias, *shapes, dtype=BF16), Options(strict=True, disable=frozenset(disable)))
    assert sum(partition.kind == "kernel" for partition in plan.partitions) == kernels


def test_a_small_merge_stays_since_a_launch_costs_more():
    assert len(kernels_of(position_bias, (32, 12), ((32, 32), torch.int64), (16, 12, 32, 32), dtype=BF16)) == 1


def test_the_report_gives_both_estimates_of_a_cut_and_the_parts_are_right(device, monkeypatch):
    plan_for(monkeypatch, Target(largest_cluster=1, bandwidth=3.35e10, clock=1.98e7))
    table, scores = (torch.randn(shape, device=device, dtype=BF16) for shape in ((32, 12), (16, 12, 64, 64)))
    report = check(position_bias, table, torch.randint(32, (64, 64), device=device), scores, kernels=2)
    whole, parts = map(int, BOTH_ESTIMATES.search(str(report)).groups())
    assert whole > max(parts, sum(kernel.estimated_microseconds for kernel in report.kernels))
    assert "estimated at" in str(report)


@pytest.mark.parametrize(("gains", "io_bytes"), [(True, 1280), (False, 1792)])
def test_a_kernel_that_two_would_beat_replaces_only_a_slower_one(monkeypatch, gains, io_bytes):
    """Moving `y * 2` to its reader saves a store and a load, but makes a kernel that the estimate refuses."""

    def is_moved(group):
        return [op.name for op in group.ops] == ["mul", "add"]

    monkeypatch.setattr("fxfuser.lowering.rules.why_slower_than_parts", lambda group, *_: "slow" * is_moved(group))
    monkeypatch.setattr(KernelRules, "microseconds", lambda _, group: 2 + (-1 if gains else 1) * is_moved(group))
    assert plan_of(lambda x, y: (x.sin() @ x).t() + y * 2, (8, 8), (8, 8)).cost.io_bytes == io_bytes


def test_a_refused_merge_is_not_made_just_because_it_beats_a_poor_cut(monkeypatch):
    monkeypatch.setattr("fxfuser.lowering.rules.why_slower_than_parts", lambda group, *_: "slow" * (len(group.ops) > 1))
    monkeypatch.setattr(KernelRules, "microseconds", lambda *_: 1)
    assert plan_of(lambda x: x.sin().cos(), (8, 8)).cost.kernels == 2
