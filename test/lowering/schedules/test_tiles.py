"""The schedules that work in two dimensions: transposes, rows with their columns, and repeating operands."""

import pytest
import torch
import torch.nn.functional as F

from fxfuser.language.dtypes import DType
from fxfuser.language.target import Target

from support import assert_schedule, check, check_calls, plan_for, whole_numbers


@pytest.mark.parametrize("shape", [(256, 256), (301, 223), (8, 9000), (9000, 12), (200, 328)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_transpose(device, shape, dtype):
    a, b = (whole_numbers(*s, device=device, dtype=dtype) for s in (shape, shape[::-1]))
    assert_schedule(check(lambda a, b: (a + b.t()).relu(), a, b), "transpose")


def test_transposes_of_batches_slices_and_mixed_types(device):
    x, w = whole_numbers(3, 40, 24, 24, device=device), whole_numbers(40, 1, 1, device=device)
    last = x.contiguous(memory_format=torch.channels_last)
    assert_schedule(check(lambda x, w: (x * w).contiguous(memory_format=torch.channels_last), x, w), "transpose")
    assert_schedule(check(lambda x, last, w: x.add_(last.half() * w), x, last, w), "transpose")
    many = [whole_numbers(300, 300, device=device, dtype=dtype) for dtype in [torch.float64] * 3 + [torch.bool]]
    assert_schedule(check(lambda a, b, c, d: (a[1:] + (b * c * d).t()[:-1]).contiguous(), *many), "transpose")


def test_a_transposed_index_is_looked_up(device):
    table, index = torch.randn(50, device=device), torch.randint(50, (300, 260), device=device)
    assert_schedule(check(lambda t, i: t[i].t().contiguous(), table, index), "transpose", "check_index")


def test_transposes_at_symbolic_sizes(device):
    calls = [
        [torch.randn(a, b, device=device), torch.randn(b, a, device=device)]
        for a, b in [(256, 320), (3, 5), (333, 401)]
    ]
    assert_schedule(check_calls(lambda a, b: a + b.t(), calls), "transpose")


def both_ways(x, y, w):
    return x * w - (x * y).float().sum(1, keepdim=True).to(x.dtype), (x * y).float().sum(0), y.amax(0)


@pytest.mark.parametrize("shape", [(257, 4096), (1400, 768), (130, 8192), (20_001, 56), (1100, 1001)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_rows_and_columns_from_one_read(device, shape, dtype):
    args = (whole_numbers(*s, device=device, dtype=dtype) for s in (shape, shape, shape[1:]))
    report = check(both_ways, *args)
    assert_schedule(report, "row_and_column")
    assert "# column" not in report.kernels[0].source


@pytest.mark.parametrize("index_dtype", [DType.u32, DType.u64], ids=str)
@pytest.mark.parametrize("gpu", [Target(), Target(multiprocessors=20)], ids=["more blocks than fit", "all blocks fit"])
def test_rows_and_columns_beside_other_work_and_updates(device, gpu, index_dtype, monkeypatch):
    plan_for(monkeypatch, gpu)
    monkeypatch.setenv("FXFUSER_DISABLE", "estimate_time")  # On 20 multiprocessors it would cut this kernel.
    monkeypatch.setattr("fxfuser.lowering.kernel.INDEX_LIMIT", 2**31 if index_dtype is DType.u32 else 0)

    def fn(x, total, other):
        return x - x.amax(-1, keepdim=True), total.add_(x.sum((0, 1))), x * 2, other + 1

    args = (whole_numbers(*shape, device=device) for shape in [(4, 300, 1024), (1024,), (50,)])
    assert_schedule(check(fn, *args), "row_and_column", "# pointwise")


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_layer_norms_backward_reads_its_operands_once(device, dynamic):
    def fn(x, w, b):
        return F.layer_norm(x, x.shape[-1:], w, b)

    args = [
        torch.randn(s, device=device, dtype=torch.float64, requires_grad=True) for s in [(2048, 512), (512,), (512,)]
    ]
    report = check_calls(lambda x, w: fn(x, w, None), [args[:2]], dynamic=dynamic)
    assert [kernel.name.startswith("row_and_column") for kernel in report.kernels] == [False, True]


def test_column_totals_have_the_same_bits_on_every_call(device):
    compiled, args = (
        torch.compile(both_ways, backend="fxfuser"),
        [torch.randn(s, device=device) for s in [(1024, 1024)] * 2 + [1024]],
    )
    first = compiled(*args)
    for _ in range(2 if device == "cpu" else 50):
        torch.testing.assert_close(compiled(*args), first, rtol=0, atol=0)


@pytest.mark.parametrize("channels", [64, 96, 4096])
def test_operands_that_repeat_are_loaded_once_for_all_a_threads_vectors(device, channels, monkeypatch):
    plan_for(monkeypatch, Target(multiprocessors=1))
    x, a, b = (whole_numbers(*s, device=device) for s in [(100_000 // channels, channels), (channels,), (channels,)])
    assert_schedule(check(lambda x, a, b: x * a + b, x, a, b), "pointwise", f"first % {channels}", "unroll(2)")
    calls = [[x, a, b], [x[:, 16:].contiguous(), a[16:].clone(), b[16:].clone()]]
    check_calls(lambda x, a, b: x * a + b, calls)


def test_a_channels_last_batch_norm_reads_its_input_twice(device):
    def fn(x, w, b):
        return F.batch_norm(x, None, None, w, b, training=True)

    x = torch.randn(8, 32, 24, 24, device=device).contiguous(memory_format=torch.channels_last)
    report = check(fn, x, *torch.randn(2, 32, device=device), kernels=2)
    assert report.bytes_read < 2.01 * x.nbytes


def test_a_relu_after_a_norm_saves_nothing_for_its_mask(device):
    def fn(x, w, b):
        return F.batch_norm(x, None, None, w, b, training=True).relu()

    x = torch.randn(8, 32, 24, 24, device=device, dtype=torch.float64).contiguous(memory_format=torch.channels_last)
    args = [t.requires_grad_() for t in (x, *torch.randn(2, 32, device=device, dtype=torch.float64))]
    report = check_calls(fn, [args], dynamic=False)
    assert report.bytes_read + report.bytes_written < 8.01 * x.nbytes


def test_a_scatter_counts_each_repeat_of_its_operands(device, monkeypatch):
    plan_for(monkeypatch, Target(multiprocessors=1))
    index, rows = torch.randint(50, (16,), device=device), whole_numbers(16, 64, device=device)
    check(lambda o, i, w: o.index_add(0, i.repeat(64), w.repeat(64, 1)), rows.new_zeros(50, 64), index, rows)


def test_a_symbolic_group_is_accepted_only_if_its_general_variant_fits_shared_memory(device):
    tensors = [torch.randn(n, 256, 8, device=device, dtype=torch.float64) for n in (40, 41)]
    check(lambda *xs: [x.transpose(1, 2).contiguous() for x in xs], *tensors, dynamic=True)
    check(lambda *xs: [x.var(0) for x in xs], *(torch.randn(6, 10, device=device) for _ in range(12)), dynamic=True)
