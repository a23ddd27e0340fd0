"""Scans of every kind give eager's results: in registers, in a loop, split over blocks, down columns, and reversed."""

import pytest
import torch

from fxfuser.language.target import Target
from fxfuser.lowering.schedules import scan
from fxfuser.runtime.gpu.compile.cubins import compile_cubin

from support import assert_schedule, check, check_calls, kernels_of, plan_for, run_compiled, whole_numbers


def from_the_end(x, dim):
    return x.flip(dim).cumsum(dim).flip(dim)


# A shape, the dimension to scan, and what its kernel has.
LAUNCHES = {
    "short rows": ((70, 20), 1, "held in registers"),
    "rows across warps": ((3, 4100), 1, "held in registers"),
    "looped rows": ((2, 5001), 1, "carry"),
    "one split row": ((50_001,), 0, "wait_for_post"),
    "split rows": ((3, 40_000), 1, "wait_for_post"),
    "short columns": ((7, 300), 0, "held in registers"),
    "looped columns": ((2, 700, 36), 1, "carry"),
    "split columns": ((1500, 44), 0, "wait_for_post"),
    "split columns in groups": ((9000, 29), 0, "gathered"),
}


@pytest.mark.parametrize("fn", [torch.cumsum, from_the_end])
@pytest.mark.parametrize("name", LAUNCHES)
def test_each_launch_shape(name, fn, device):
    shape, dim, fragment = LAUNCHES[name]
    report = check(lambda x: fn(x * 2, dim) + x, whole_numbers(*shape, device=device), rtol=0, atol=0)
    assert_schedule(report, "scan", fragment)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bfloat16, torch.float64], ids=str)
def test_totals_of_each_width_pass_between_groups_of_blocks(dtype, device, monkeypatch):
    monkeypatch.setattr(scan, "DEFAULT_THREADS", 32)
    monkeypatch.setattr(scan, "_MOST_UNROLL", 1)
    x = whole_numbers(70_000, device=device, dtype=dtype)
    for _ in range(2):  # A launch must leave its mailbox empty.
        actual, report = run_compiled(lambda x: x.cumsum(0, dtype=dtype), x)
        assert torch.equal(actual, x.long().cumsum(0).to(dtype))
    assert_schedule(report, "scan", "gathered")


def test_many_columns_get_a_thread_each(device, monkeypatch):
    plan_for(monkeypatch, Target(multiprocessors=1))
    report = check(lambda x: x.cumsum(0), whole_numbers(21, 2052, device=device), rtol=0, atol=0)
    assert_schedule(report, "scan", "1 thread for each", "carry")


@pytest.mark.parametrize("dim", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_symbolic_sizes_around_a_split(dim, device):
    shapes = [(4, 40_000), (3, 7), (2, 33_001)] if dim else [(3000, 32), (5, 3), (1500, 45)]
    calls = [(whole_numbers(*shape, device=device).requires_grad_(),) for shape in shapes]
    check_calls(lambda x: x.cumsum(dim), calls, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1 << 25,), (5, 3_000_001), (300_000, 24)], ids=str)
def test_a_split_scan_gives_the_same_bits_at_every_run(shape):
    x, dim = torch.rand(shape, device="cuda"), shape.index(max(shape))
    compiled = torch.compile(lambda x: x.cumsum(dim), backend="fxfuser")
    first = compiled(x)
    torch.testing.assert_close(first.double(), x.double().cumsum(dim), rtol=1e-5, atol=0)
    assert all(torch.equal(compiled(x), first) for _ in range(50))


def test_a_rows_last_element_comes_from_the_same_scan(device):
    def sample(weights, draws):
        running = weights.cumsum(1)
        return (running < draws[:, None] * running[:, -1:]).sum(1)

    check(sample, whole_numbers(5000, 20, device=device).abs(), torch.rand(5000, device=device), kernels=1)
    for width in (33, 5000):
        x = torch.rand(9, width, device=device)
        shares, report = run_compiled(lambda x: (running := x.cumsum(1)) / running[:, -1:], x)
        assert len(report.kernels) == 1 and (shares[:, -1] == 1).all()


def with_zeros(*shape, dim, device):
    """Factors near one. Rows have no zero, one or several, also at either end."""
    x = (1 + torch.randn(shape, device=device) / 64).movedim(dim, -1)
    x[1, 0] = x[2, -1] = x[3, 5] = x[4, 5] = x[4, 6] = x[5, 2] = x[5, 9] = 0
    return x.movedim(-1, dim).requires_grad_()


@pytest.mark.parametrize(("shape", "dim", "kernels"), [((8, 32), 1, 2), ((12, 40), 0, 2), ((6, 5000), -1, 3)], ids=str)
def test_cumprod_and_its_gradient_with_zeros(shape, dim, kernels, device):
    calls = [(with_zeros(*shape, dim=dim, device=device),)]
    report = check_calls(lambda x: x.cumprod(dim), calls, dynamic=False, rtol=1e-4, atol=1e-6)
    assert len(report.kernels) == kernels


def test_the_gradient_of_cumprod_serves_every_length_with_one_graph(device):
    check_calls(lambda x: (x * 1).cumprod_(1), [(with_zeros(7, n, dim=1, device=device),) for n in (12, 50)])


def test_the_gradient_of_prod_needs_no_fallback(device):
    check_calls(lambda x: x.prod(1), [(with_zeros(8, 12, dim=1, device=device),)], dynamic=False)


def test_a_second_derivative_of_cumprod_is_right_at_zeros(device):
    def curvature(x):
        return torch.func.grad(lambda x: torch.func.grad(lambda x: x.cumprod(0).sum())(x).sum())(x)

    check(curvature, torch.tensor([2.0, 0.0, 3.0, 0.5], device=device), fallbacks=None)


@pytest.mark.parametrize(("shape", "dim"), [((40, 37), 1), ((300, 16), 0), ((30_000,), 0)], ids=str)
def test_running_extremes_keep_eagers_ties_nans_and_zeros(shape, dim, device):
    def fn(x):
        return *x.clamp(max=0).cummax(dim), *x.cummin(dim)

    x = whole_numbers(*shape, device=device) * whole_numbers(*shape, device=device)
    x.view(-1)[[x.numel() // 2, x.numel() // 2 + 16, -5]] = torch.nan
    x.view(-1)[:3] = torch.tensor([-torch.inf, -torch.inf, torch.inf])
    check(fn, x, rtol=0, atol=0)
    zeros = torch.zeros_like(x).copysign(x.nan_to_num())
    check(lambda x: (1 / x.cummax(dim).values, 1 / x.cummin(dim).values), zeros)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float64], ids=str)
def test_running_extremes_of_each_dtype(dtype, device):
    x = whole_numbers(5, 70, device=device).relu().to(dtype)
    check(lambda x: (*x.cummax(1), *x.t().cummin(1), *x[:, :1].cummax(1), *x[0, 0].cummin(0)), x)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients_of_the_other_scans(dynamic, device):
    def fn(x):
        return x.cummax(1).values * 2, x.cummin(0).values, x.logcumsumexp(1), x.t().logcumsumexp(1), x.t().cumprod(0)

    calls = [(torch.randn(6, width, device=device, requires_grad=True),) for width in (20, 9)[: 1 + dynamic]]
    check_calls(fn, calls, dynamic=dynamic, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("length", [9, 40_000])
def test_logcumsumexp_of_large_and_infinite_numbers(length, device):
    x = torch.randn(5, length, device=device) * 200
    x[1, :4], x[2, 3:5], x[3, 2], x[4] = -torch.inf, torch.inf, torch.nan, -torch.inf
    check(lambda x: x.logcumsumexp(1), x, rtol=1e-5, atol=1e-4)


def test_verify_and_the_bounds_check_take_a_split_scan(device):
    x, options = 1 + torch.randn(40_000, device=device) / 100, {"verify": True, "check_bounds": True}
    fn = torch.compile(lambda x: (x.cumprod(0), x.logcumsumexp(0)), backend="fxfuser", options=options)
    torch.testing.assert_close(fn(x), (x.cumprod(0), x.logcumsumexp(0)), rtol=1e-3, atol=0)


def test_a_split_scan_assembles():
    (lowered,) = kernels_of(lambda x: from_the_end(x, 0), (16384, 32))
    assert "wait_for_post" in lowered.kernel.source
    assert compile_cubin(lowered.kernel, (8, 0)).startswith(b"\x7fELF")


def test_a_split_scan_of_a_misaligned_tensor(device):
    check(lambda x: x.cumsum(0), whole_numbers(40_001, device=device)[1:], rtol=0, atol=0)
