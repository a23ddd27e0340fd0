"""Rows that outgrow one block's registers, rows of odd widths, and reductions that share one pass."""

import pytest
import torch
import torch.nn.functional as F

from fxfuser.language.target import Target

from support import assert_schedule, check, check_calls, kernels_of, plan_for, run_compiled, whole_numbers

HALF_AND_SINGLE = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


@pytest.fixture
def no_clusters(monkeypatch):
    plan_for(monkeypatch, Target(2, 1, 164 << 10))


@pytest.fixture
def small_gpu(monkeypatch):
    """A few rows fill it, so they get the schedules that many would."""
    plan_for(monkeypatch, Target(multiprocessors=2))


def below_peak(x, w):
    h = x + w
    peak = h.amax(1, keepdim=True)
    return h - peak, (h - peak).float().sum(1)


@pytest.mark.parametrize("width", [16387, 50257, 131072, 262144])
@HALF_AND_SINGLE
@pytest.mark.slow
def test_a_long_row_is_read_once_by_a_block_or_a_cluster(device, small_gpu, width, dtype):
    args = (whole_numbers(*shape, device=device, dtype=dtype) for shape in [(4, width), (width,)])
    report = check(below_peak, *args)
    assert_schedule(report, "row", "held in", *(["of a cluster"] if width > 32768 else []))
    assert report.kernels[0].source.count("load(in0") == 1 + width % 2
    assert "window(" in report.kernels[0].source or width != 50257


def test_a_float32_row_of_a_little_more_than_a_block_holds_takes_one_large_block(device, small_gpu):
    args = (whole_numbers(*shape, device=device) for shape in [(4, 32768), (32768,)])
    assert_schedule(check(below_peak, *args), "row", "1024 threads per row\n")


def test_a_few_long_rows_are_spread_over_a_cluster_to_fill_the_gpu(device):
    report = check(lambda x: x.softmax(1), torch.randn(2, 65536, device=device))
    assert_schedule(report, "row", "8 blocks of a cluster")


def test_other_work_shares_a_launch_with_clusters(device):
    args = (whole_numbers(*shape, device=device) for shape in [(3, 40_000), (3, 1), (100,), (2, 20_000)])
    report = check(
        lambda x, s, y, z: (x - s.add_(x.amax(1, keepdim=True)) * 0, y + 1, z - z.amin(1, keepdim=True)), *args
    )
    assert any("of a cluster" in kernel.source for kernel in report.kernels)


@pytest.mark.parametrize(("width", "way"), [(17_000, "held in shared memory"), (70_001, "")])
def test_without_clusters_a_softmax_takes_two_passes(device, no_clusters, width, way):
    report = check(lambda x: x.softmax(1), torch.randn(3, width, device=device, dtype=torch.bfloat16))
    assert_schedule(report, "row", way)
    assert report.kernels[0].source.count(" in range(0, ") == 2
    assert "cluster" not in report.kernels[0].source


def awkward_rows(width, device):
    x = torch.randn(9, width, device=device)
    x[0], x[1, :-1], x[2, 1:], x[3, : width // 2] = -torch.inf, -torch.inf, -torch.inf, torch.finfo(x.dtype).min
    x[4, width // 2], x[5, -2] = torch.inf, torch.nan
    x[6] += torch.linspace(-3000, 3000, width, device=device)
    x[7] -= 1e30
    return x


@pytest.mark.parametrize("width", [20_001, 100_000])
def test_one_pass_for_maximum_and_sum_keeps_infinities_and_nan(device, width):
    def fn(x):
        return (x - x.amax(1, keepdim=True)).exp().sum(1)

    assert check(fn, awkward_rows(width, device)).kernels[0].source.count(" in range(0, ") <= 2
    check(lambda x: x.log_softmax(1), awkward_rows(width, device), kernels=1)
    check(lambda x: x.softmax(0), awkward_rows(width // 40, device).t().contiguous(), kernels=1)


@pytest.mark.parametrize(("shape", "dim"), [((4, 50_001), 1), ((20_001, 24), 0), ((3001, 300), 0), ((300_000,), 0)])
def test_one_pass_for_mean_and_variance_cancels_no_large_offset(device, shape, dim):
    x = torch.randn(shape, device=device) + 3000
    (variance, mean), report = run_compiled(lambda x: torch.var_mean(x, dim), x)
    (kernel,) = report.kernels
    assert "take_ticket" in kernel.source
    torch.testing.assert_close(mean.double(), x.double().mean(dim), rtol=1e-6, atol=0)
    torch.testing.assert_close(variance.double(), x.double().var(dim), rtol=1e-4, atol=0)
    assert not run_compiled(lambda x: x.var(dim), torch.full(shape, 3.0, device=device))[0].any()


def test_a_log_softmax_is_as_close_to_float64_as_eagers(device):
    x = torch.randn(64, 3000, device=device) * torch.logspace(-2, 2, 64, device=device)[:, None]
    ours, exact = run_compiled(lambda x: x.log_softmax(1), x)[0], x.double().log_softmax(1)
    assert (ours - exact).square().mean() <= 1.2 * (x.log_softmax(1) - exact).square().mean()


@pytest.mark.parametrize(("rows", "width"), [(1400, 49), (701, 97), (90, 770), (70, 1025), (17, 4099)])
@HALF_AND_SINGLE
def test_odd_widths_keep_their_vectors(device, rows, width, dtype):
    x, w = (whole_numbers(*shape, device=device, dtype=dtype) for shape in [(rows, width), (width,)])
    assert_schedule(check(below_peak, x, w), "row", "edge", f"(in0, offset, {16 // dtype.itemsize}, ")


def test_peeling_serves_slices_updates_and_dropout(device):
    x = whole_numbers(100, 1032, device=device)
    assert_schedule(check(lambda x: x[:, 3:].sum(1), x), "row", "edge")
    assert_schedule(check(lambda x: x[:, :1027].amax(1), x), "row", "edge")
    assert_schedule(check(lambda x: x.sub_(x.amax(1, keepdim=True)), x[:, 1:1030].contiguous()), "row", "edge")
    (kept, count), report = run_compiled(lambda x: (y := F.dropout(x), y.sum(1)), torch.ones(100, 1031, device=device))
    assert_schedule(report, "row", "edge")
    assert torch.equal(kept.sum(1), count) and abs(kept.mean() - 1) < 0.02


@pytest.mark.parametrize("shape", [(3, 40_001), (5, 50, 301)])
def test_a_broadcast_along_odd_rows_needs_no_division_for_each_element(device, shape):
    x, scale = (whole_numbers(*s, device=device, dtype=torch.bfloat16) for s in (shape, (*shape[:-1], 1)))
    report = check(lambda x, scale: x * scale, x, scale)
    assert_schedule(report, "row", "edge")
    assert f"// {shape[-1]}" not in report.kernels[0].source


@pytest.mark.slow
def test_symbolic_widths_of_every_alignment(device):
    def fn(x, w):
        return F.layer_norm(x, x.shape[1:]).softmax(1) * w

    check_calls(
        fn,
        [
            [torch.randn(rows, width, device=device), torch.randn(width, device=device)]
            for rows, width in [(5, 30_001), (7, 17_003), (3900, 17), (3, 70_000), (9, 3)]
        ],
    )


def test_cross_entropy_reads_its_logits_once_each_way(device):
    x = torch.randn(6, 50257, device=device, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.tensor([0, 50256, -100, 7, 8, 25000], device=device)
    report = check_calls(lambda x, y: F.cross_entropy(x.float(), y), [[x, labels]], dynamic=False)
    assert report.bytes_written < 1.01 * x.nbytes and report.bytes_read < 2.01 * x.nbytes
    assert "warp_reduce" not in report.kernels[-1].source


def test_a_one_hot_sum_is_its_one_term(device):
    def fn(k, v):
        return torch.where(torch.arange(10, device=k.device) == k, v, 0).sum(1)

    k = torch.tensor([0, 9, 10, -1, 2**32 + 3, 4], device=device)[:, None]
    report = check(fn, k, torch.tensor([1, -2, 3, 4, 5, torch.nan], device=device)[:, None])
    assert "warp_reduce" not in report.kernels[0].source
    check(lambda k: torch.arange(64, device=k.device) == k, k)


def test_a_looked_up_row_is_held_without_its_indices(device, small_gpu):
    def fn(i, first, second):
        return F.layer_norm(first[i].flatten(1), (16384,)) + second[i].flatten(1)

    report = check(fn, torch.randint(100, (4, 256), device=device), *torch.randn(2, 100, 64, device=device))
    assert_schedule(report, "row", 'held = shared("f32"')
    assert 'shared("i64"' not in report.kernels[0].source


def test_a_long_row_with_nothing_to_hold_stays_a_short_loop(device, small_gpu):
    x, y = whole_numbers(2, 4, 32768, device=device)
    assert_schedule(check(lambda x, y: y * x.sum(1, keepdim=True), x, y), "row", "unroll(4)", "for start")


def test_the_variance_of_nothing_is_nan_whatever_the_correction(device):
    check(lambda x: x.var(1, correction=-1), torch.randn(2, 0, device=device))


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32], ids=str)
def test_rows_that_are_aligned_unlike_their_stores_are_read_through_windows(device, small_gpu, dtype):
    padded, odd = (whole_numbers(9, width, device=device, dtype=dtype) for width in (40_016, 40_003))
    for report in (
        check(lambda p: (p[:, :40_003].contiguous(), p[:, :40_003].amax(1)), padded),
        check(lambda p, x: p[:, :40_003].copy_(x * x[:, :1]), padded, odd),
    ):
        assert_schedule(report, "row", "window(")
        assert "vector(" not in report.kernels[0].source.replace("reduce_vector(", "")


def test_the_traffic_of_a_large_slice_and_a_lookup_is_found_without_enumerating(monkeypatch):
    monkeypatch.setattr("fxfuser.lowering.loops.traffic._mark", None)
    (kernel,) = kernels_of(lambda x, i: x[:, :999].amax(1, True) - x.gather(1, i), (500, 1000), ((500, 1), torch.int64))
    assert sorted(kernel.reads.values()) == [500 * 8, 500 * 1000 * 4]
