"""Norms whose channels are adjacent in memory, and those that read one layout and write the other."""

import pytest
import torch
import torch.nn.functional as F

from support import assert_schedule, check, check_calls, kernels_of, whole_numbers

LAST = torch.channels_last


@pytest.fixture
def small_reductions_are_split(monkeypatch):
    monkeypatch.setattr("fxfuser.rewrites.reductions._FEWEST_ELEMENTS", 0)


def schedules(report):
    return [kernel.name.split("_")[0] for kernel in report.kernels]


@pytest.mark.parametrize("per_group", [2, 4, 7])
def test_a_group_norm_and_its_gradients(device, per_group, small_reductions_are_split):
    def arguments(batch, side):
        x = torch.randn(batch, 8 * per_group, side, side + 1, device=device, dtype=torch.float64) + 50
        parameters = torch.randn(2, 8 * per_group, device=device, dtype=torch.float64)
        return [t.requires_grad_() for t in (x.contiguous(memory_format=LAST), *parameters)]

    calls = [arguments(2, 6), arguments(3, 9)] if per_group == 7 else [arguments(2, 6)]
    report = check_calls(lambda x, w, b: F.group_norm(x, 8, w, b), calls, dynamic=per_group == 7)
    assert "mean_dim" in str(report)


SPLIT = {
    "sum": lambda x: x.sum((0, -1)),
    "mean": lambda x: x.mean((0, 2), keepdim=True),
    "var": lambda x: x.var((0, 2)),
    "std and mean": lambda x: torch.std_mean(x, (2, 0), correction=0),
    "amax and amin": lambda x: (x.amax((0, 2)), x.amin((0, 2), keepdim=True)),
}


@pytest.mark.parametrize("name", SPLIT)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_split_reductions_keep_eagers_values(device, name, dtype, small_reductions_are_split):
    x = whole_numbers(40, 6, 5, device=device, dtype=dtype) + 100
    x[3, 1, 2], x[7, 2, 0] = torch.nan, torch.inf
    x = x.nan_to_num(torch.nan, posinf=1.0) if name == "std and mean" else x
    assert "_dim" in str(report := check(SPLIT[name], x)) or "_default" in str(report)


def group_norm(x, w, b):
    return F.silu(F.group_norm(x, 32, w, b))


def last(x):
    """A channels-last view of a tensor whose shape is [N, H, W, C]."""
    return x.permute(0, 3, 1, 2)


def passes(kernels, channels):
    """How many times the kernels move the bytes of the input."""
    return sum(sum(k.reads.values()) + sum(k.writes.values()) for k in kernels) / (8 * channels * 64 * 64 * 2)


@pytest.mark.parametrize("per_group", [2, 4, 8, 10, 20])
def test_a_large_group_norm_moves_whole_vectors_in_three_passes(per_group):
    c = 32 * per_group
    kernels = kernels_of(lambda x, w, b: group_norm(last(x), w, b), (8, 64, 64, c), (c,), (c,), dtype=torch.bfloat16)
    assert kernels[0].kernel.name.startswith("column") and passes(kernels, c) < 3.01
    assert kernels[0].schedules[0].tiling.row_vector.width == 8
    assert kernels[-1].kernel.name.startswith(("column", "pointwise"))


CHANGES = {
    "to the default layout": (lambda x, w, b: group_norm(last(x).contiguous(), w, b), (8, 64, 64, 320)),
    "to channels-last": (lambda x, w, b: group_norm(x, w, b).contiguous(memory_format=LAST), (8, 320, 64, 64)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_layout_costs_a_norm_no_further_pass(name):
    fn, shape = CHANGES[name]
    kernels = kernels_of(fn, shape, (320,), (320,), dtype=torch.bfloat16)
    assert kernels[-1].kernel.name.startswith("transpose") and passes(kernels, 320) < 3.01


def per_group(x, scale, shift):
    return (x.unflatten(2, (-1, 10)) * scale[:, None, :, None] + shift[:, None, :, None]).flatten(2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_values_of_a_sample_and_channel_are_loaded_once_for_many_positions(device, dynamic):
    def arguments(batch, positions, groups):
        return [whole_numbers(*s, device=device) for s in [(batch, positions, groups * 10), *[(batch, groups)] * 2]]

    assert_schedule(check(per_group, *arguments(3, 301, 8), dynamic=dynamic), "column")
    check_calls(per_group, [arguments(2, 300, 12), arguments(5, 2, 3)], dynamic=dynamic, graphs=None)
