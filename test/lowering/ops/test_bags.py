"""`embedding_bag`, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

from fxfuser.runtime.gpu.compile.pipeline import compile_kernel

from support import assert_schedule, check, check_calls, kernels_of, run_compiled, whole_numbers

MODES = ["sum", "mean", "max"]


def bags(device, lengths=(3, 0, 11, 1, 0, 6, 0), width=12, dtype=torch.float32, index_dtype=torch.int64):
    """A table, indices, and offsets that end with the count of indices."""
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0).to(index_dtype)
    indices = torch.randint(5, (sum(lengths),), device=device, dtype=index_dtype)
    return whole_numbers(5, width, device=device, dtype=dtype).requires_grad_(), indices, offsets


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2, "include_last_offset": True}], ids=["plain", "padded"])
def test_ragged_bags_at_symbolic_sizes(device, mode, options):
    def fn(table, indices, offsets):
        return F.embedding_bag(indices, table, offsets, mode=mode, **options)

    # With a `padding_idx`, torch traces again for another shape of the table.
    calls = [bags(device), bags(device, (40, 2, 0, 9), 12 if options else 13)]
    calls[0][1][14] = 2  # A bag of nothing but padding.
    check_calls(fn, calls)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_weights_for_each_member(device, dtype):
    def fn(table, indices, offsets, weights):
        return F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights * 2, padding_idx=1)

    weights = whole_numbers(21, device=device, dtype=dtype).requires_grad_()
    check_calls(fn, [(*bags(device, dtype=dtype, index_dtype=torch.int32), weights)], dynamic=False)


@pytest.mark.parametrize(("mode", "shape", "width"), [("sum", (6, 5), 1), ("mean", (1, 9), 1), ("max", (70, 3), 6)])
def test_bags_as_the_rows_of_a_matrix(device, mode, shape, width):
    calls = [(bags(device, width=width)[0], torch.randint(5, shape, device=device))]
    check_calls(lambda table, indices: F.embedding_bag(indices, table, mode=mode), calls, dynamic=False)


def test_gradients_scaled_by_frequency(device):
    table, indices, offsets = bags(device)
    result, report = run_compiled(lambda t: F.embedding_bag(indices, t, offsets, None, 2, True, "sum"), table)
    # Eager's CPU kernel miscounts. Each row's gradient is the mean of the ones that reach it.
    expected = torch.zeros_like(table).index_fill(0, indices, 1)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), table)[0], expected)
    assert not report.fallbacks


def test_sixteen_bit_bags_are_rounded_once(device):
    table, indices = torch.ones(5, 16, device=device, dtype=torch.bfloat16), torch.randint(5, (2, 1000), device=device)
    result, report = run_compiled(lambda t, i: F.embedding_bag(i, t, mode="sum"), table, indices)
    assert (result == 1000).all() and not report.fallbacks


def test_a_maximum_keeps_only_a_nan_that_comes_first(device):
    table = torch.tensor([[torch.nan], [1.0], [-torch.inf], [1.0]], device=device, requires_grad=True)
    indices = torch.tensor([[0, 1, 2], [2, 0, 1], [2, 0, 2], [3, 1, 1]], device=device)
    check_calls(lambda t, i: F.embedding_bag(i, t, mode="max"), [(table, indices)], dynamic=False)


def test_bags_fuse_with_what_follows(device):
    def fn(table, indices, offsets):
        both = [F.embedding_bag(indices, table, offsets, mode=mode) for mode in ("sum", "max")]
        return torch.cat([both[0].relu(), both[1] + 1], 1)

    table, indices, offsets = bags(device)
    assert_schedule(check(fn, table.detach(), indices, offsets), "segments")


def test_bags_beside_other_reductions(device):
    def fn(table, indices, offsets, scores):
        inner = F.embedding_bag(indices, table.softmax(1), offsets, mode="sum", per_sample_weights=scores.softmax(0))
        return F.embedding_bag(indices, inner, offsets).softmax(1)

    check_calls(fn, [(*bags(device), torch.randn(21, device=device))], dynamic=False)


@pytest.mark.parametrize("needs", ["sparse", "deterministic"])
def test_a_backward_that_pytorch_runs_gets_its_own_forward(device, needs):
    table, indices, offsets = bags(device)

    def fn(table):
        return F.embedding_bag(indices, table, offsets, sparse=needs == "sparse") * 2

    torch.use_deterministic_algorithms(needs == "deterministic")
    try:
        result, report = run_compiled(fn, table)
        ours, eagers = (torch.autograd.grad(each.sum(), table)[0] for each in (result, fn(table)))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(ours, eagers)
    assert report.fallbacks == ["aten._embedding_bag.default"] and "segments" not in str(report.kernels[0].source)


@pytest.mark.parametrize(("which", "bad"), [(1, 5), (1, -1), (2, 22), (2, -1), (2, 2)], ids=str)
def test_a_bad_index_or_offset_is_reported(device, which, bad):
    arguments = [each.detach() for each in bags(device)]
    arguments[which][3] = bad
    compiled = torch.compile(
        lambda t, i, o: F.embedding_bag(i, t, o), backend="fxfuser", options={"check_bounds": True}
    )
    with pytest.raises(IndexError, match="out of range"):
        compiled(*arguments)


def test_a_loop_whose_end_comes_from_data_assembles():
    shapes = (1000, 64), ((9000,), torch.int64), ((300,), torch.int64)
    (lowered,) = kernels_of(lambda t, i, o: F.embedding_bag(i, t, o, padding_idx=0), *shapes, dtype=torch.bfloat16)
    assert "most_in_warp(" in lowered.kernel.source and lowered.schedules[0].vector.width == 8
    assert compile_kernel(lowered.kernel, (8, 0)).spilled_bytes == 0
