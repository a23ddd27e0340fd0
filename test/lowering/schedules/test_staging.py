"""Loads and stores that pass through a block tile in shared memory: in transposes, and around reductions."""

import pytest
import torch
import torch.nn.functional as F

from fxfuser.language.target import Target

from support import assert_schedule, check, check_calls, kernels_of, plan_for, whole_numbers

BF16 = torch.bfloat16


def assert_read_once(report, *tensors):
    """Each tensor has one load in the kernel, and none of those moves single elements."""
    (kernel,) = report.kernels
    assert kernel.source.count("= load(in") == len(tensors), kernel.source


def both_layouts(x):
    narrow = (x * 3).to(torch.int8)
    return narrow, narrow.t().contiguous()


@pytest.mark.parametrize("shape", [(256, 256), (301, 223), (48, 1400)])
@pytest.mark.parametrize("dtype", [torch.int8, BF16, torch.float64], ids=str)
def test_both_layouts_come_from_one_read(device, shape, dtype):
    x = whole_numbers(*shape, device=device, dtype=dtype)
    report = check(both_layouts, x)
    assert_schedule(report, "transpose", 'shared("i8"')
    assert_read_once(report, x)


def test_the_transposed_result_may_come_first(device):
    x = whole_numbers(256, 320, device=device)
    report = check(lambda x: (x.t().contiguous(), x * 2), x)
    assert_read_once(report, x)
    assert report.kernels[0].source.count("shared(") == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_reductions_to_one_value_go_along_with_a_transpose(device, dynamic):
    def fn(x):
        return *both_layouts(x), (x - 9).amax(), (x + 1).sum()

    calls = [[whole_numbers(*shape, device=device)] for shape in [(256, 320), (301, 223), (5, 3)]]
    check_calls(fn, calls[: 3 if dynamic else 2], dynamic=dynamic, graphs=None)
    report = check(fn, *calls[0], dynamic=dynamic)
    assert_schedule(report, "transpose", "take_ticket")
    assert_read_once(report, *calls[0])


def test_a_sum_over_operands_of_both_layouts(device):
    a, b = whole_numbers(260, 300, device=device), whole_numbers(300, 260, device=device)
    assert_schedule(check(lambda a, b: (a * b.t()).sum(), a, b), "transpose")


def written_transposed(x):
    peak = x.abs().amax(1, keepdim=True)
    return (x - peak).t().contiguous(), peak


@pytest.mark.parametrize("shape", [(128, 1024), (301, 223), (2100, 32), (70, 1000), (40, 2048)])
@pytest.mark.parametrize("dtype", [torch.int8, BF16, torch.float32], ids=str)
def test_a_row_reduction_that_is_written_transposed(device, shape, dtype):
    x = whole_numbers(*shape, device=device, dtype=dtype)
    report = check(written_transposed, x)
    assert_schedule(report, "transpose_row")
    assert_read_once(report, x)


def stream_norm(stream, update, w):
    stream = stream.transpose(1, 2) + update
    return stream, F.layer_norm(stream, w.shape, w)


@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.parametrize("length", [100, 49])
def test_a_norm_that_reads_and_writes_both_layouts(device, length, multiprocessors, monkeypatch):
    plan_for(monkeypatch, Target(multiprocessors))
    args = [torch.randn(s, device=device) for s in [(3, 520, length), (3, length, 520), (520,)]]
    report = check(stream_norm, *args)
    assert_schedule(report, "transpose_row")
    assert_read_once(report, *args)
    assert report.kernels[0].source.count("block_tile = shared(") == 1


def test_transposed_rows_at_symbolic_sizes(device):
    sizes = [(3, 256, 100), (2, 200, 180), (2, 5, 3), (2, 1100, 33)]
    calls = [[torch.randn(s, device=device) for s in [(n, c, t), (n, t, c), (c,)]] for n, c, t in sizes]
    check_calls(stream_norm, calls, graphs=None)
    assert_schedule(check(stream_norm, *calls[0], dynamic=True), "transpose_row")


def test_blocks_down_a_column_are_scaled_from_one_read(device):
    def fn(x):
        blocks = x.t().reshape(x.shape[1], -1, 32)
        peak = blocks.abs().amax(-1, keepdim=True)
        return (blocks / peak).flatten(1).contiguous().t(), peak

    x = torch.randn(256, 328, device=device, dtype=BF16)
    report = check(fn, x, rtol=0, atol=0)
    assert_schedule(report, "transpose_row")
    assert_read_once(report, x)


def test_rows_are_renumbered_to_follow_the_transposed_axis(device):
    x = whole_numbers(40, 6, 320, device=device)
    report = check(lambda x: (x - x.sum(2, keepdim=True)).permute(1, 2, 0).contiguous(), x)
    assert_schedule(report, "transpose_row")


def test_a_staged_update_in_place_and_mixed_types(device):
    def fn(x, y, mask):
        y.sub_((x * mask.t()).sum(1, keepdim=True).t().half())
        return (x - x.amax(1, keepdim=True) + y.t()).double().contiguous()

    x, y = whole_numbers(200, 400, device=device), whole_numbers(400, 200, device=device, dtype=torch.float16)
    assert_schedule(check(fn, x, y, y > 0), "transpose_row")


def test_rows_too_long_for_shared_memory_take_a_transpose_of_their_own():
    names = [k.kernel.name.split("_")[0] for k in kernels_of(written_transposed, (1024, 16384))]
    assert names == ["row", "transpose"]


def test_a_staged_store_narrows_its_vector_to_what_its_rows_allow():
    def fn(stream, update):
        stream = stream.transpose(1, 2) + update
        return stream, F.layer_norm(stream, [768])

    (kernel,) = kernels_of(fn, (48, 768, 1500), (48, 1500, 768), dtype=BF16)
    assert "columns, 4)" in kernel.kernel.source, kernel.kernel.source
