"""The kernel for quantized weights that uses TMA and `wgmma`: which problems get it, and that its results are right."""

import pytest
import torch
import torch.nn.functional as F

import fxfuser
from fxfuser.lowering.schedules.configuration import WarpgroupConfiguration
from fxfuser.lowering.schedules.matmul.candidates import MOST_ROWS

from matmul_support import (
    WEIGHTS,
    by_groups,
    codes,
    exact_operands,
    force,
    has_wgmma,
    layer,
    nibbles,
    on_a_gpu_or_slow,
    powers_of_two,
    prefer_wgmma,
    without_cublas,
)
from support import assert_schedule, check, check_calls, plan_for, plant, run_compiled, whole_numbers
from target_support import TARGETS

EXACT = {"rtol": 0, "atol": 0}
KINDS = ["int8", "turned int8", "int4"]
M, N, K = 20, 48, 256
WGMMA = "wgmma_from_registers("
pytestmark = pytest.mark.usefixtures("eager_sums_in_float32", "with_wgmma")


@pytest.fixture
def with_wgmma(request, monkeypatch):
    prefer_wgmma(monkeypatch)
    if request.node.get_closest_marker("gpu") and not has_wgmma("cuda"):
        pytest.skip("needs sm_90")


def check_wgmma(fn, *args):
    report = check(fn, *args, kernels=1, **EXACT)
    assert_schedule(report, "matmul", WGMMA)
    return report.kernels[0]


def shape_for(kind, tile_m=32, turns=1, splits=1):
    """With so few stages, a short K goes round them several times."""
    tile_k = 256 if kind == "int4" else 128
    return WarpgroupConfiguration(tile_m, 128, tile_k, 2, 8 * turns, turns, splits, splits % 2 == 0, x_stages=2 + turns)


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_with_its_epilogue_is_one_kernel(device, kind):
    x, *stored = exact_operands(kind, M, N, K, device)
    scale, bias = (torch.randn(N, device=device).bfloat16() for _ in range(2))
    kernel = check_wgmma(lambda x, s, b, *stored: (layer(kind)(x, *stored) * s + b).relu(), x, scale, bias, *stored)
    assert (kernel.bytes_written, kernel.bytes_read) == (M * N * 2, sum(t.nbytes for t in (x, scale, bias, *stored)))


# The arguments of `shape_for`, and sizes. Each leaves its last tiles partly empty.
SHAPES = {
    "several tiles": (32, 1, 1, (40, 144, 800)),
    "a pair": (64, 1, 2, (33, 80, 1184)),
    "three splits, of which one is empty": (32, 1, 3, (20, 144, 416)),
    "two pairs": (96, 1, 4, (70, 48, 1024)),
    "taking turns": (32, 2, 1, (30, 144, 800)),
    "more registers, taking turns": (128, 2, 4, (100, 144, 1184)),
    "more registers for many rows": (256, 1, 1, (300, 48, 416)),
}
QUICK = {
    ("taking turns", "int4"),
    ("a pair", "int4"),
    ("three splits, of which one is empty", "int8"),
    ("several tiles", "turned int8"),
}


def cases():
    for name, kind in ((name, kind) for name in SHAPES for kind in KINDS):
        emulated, on_a_gpu = on_a_gpu_or_slow(name, kind)
        yield from (("cpu", name, kind) if (name, kind) in QUICK else emulated, on_a_gpu)


@pytest.mark.parametrize(("device", "name", "kind"), [*cases()])
def test_each_way_to_divide_the_work_is_exact(device, monkeypatch, name, kind):
    *shape, sizes = SHAPES[name]
    force(monkeypatch, shape_for(kind, *shape))
    kernel = check_wgmma(without_cublas(layer(kind)), *exact_operands(kind, *sizes, device))
    assert ("grow_registers(" in kernel.source) == ("more registers" in name)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("device", "dtype", "sizes"),
    [
        pytest.param("cpu", torch.bfloat16, (33, 128, 512), marks=pytest.mark.slow),
        pytest.param("cuda", torch.bfloat16, (128, 4096, 4096), marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float16, (50, 1008, 11008), marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, (400, 8208, 2176), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_it_is_as_close_to_float64_as_eager_and_gives_the_same_bits_every_time(device, kind, dtype, sizes):
    x, *stored = exact_operands(kind, *sizes, device, dtype, group=128)
    x, stored = torch.randn_like(x), [t * torch.rand_like(t) if t.is_floating_point() else t for t in stored]
    ours, report = run_compiled(layer(kind), x, *stored)
    assert_schedule(report, "matmul", WGMMA)
    exact = F.linear(x.double(), WEIGHTS[kind](x, *stored).double())
    error, eagers_error = ((t - exact).norm(dim=1) for t in (ours, layer(kind)(x, *stored)))
    assert (error <= 1.05 * eagers_error).all()
    compiled = torch.compile(layer(kind), backend="fxfuser", dynamic=False)
    assert all(torch.equal(ours, compiled(x, *stored)) for _ in range(50 if device == "cuda" else 1))


@pytest.mark.parametrize(
    ("device", "group"), [("cpu", 32), *(case for size in (8, 16, 64, 128, 256) for case in on_a_gpu_or_slow(size))]
)
def test_scales_and_zero_points_round_where_eager_rounds_them(device, group):
    def fn(x, packed, scale, zero):
        levels = nibbles(packed).to(x.dtype).unflatten(-1, (-1, group))
        return F.linear(x, ((levels - zero[..., None]) * scale[..., None]).flatten(-2))

    x, packed, scale = exact_operands("int4", M, N, 2 * K, device, group=group)
    one_of_each_row = torch.eye(2 * K, device=device, dtype=x.dtype)[::17]
    check_wgmma(fn, one_of_each_row, packed, torch.randn_like(scale), 8 * torch.rand_like(scale))


def test_nibbles_that_are_stored_along_n(device):
    x, packed, scale = exact_operands("int4", M, N, K, device, group=64)
    check_wgmma(layer("int4"), x, packed.t().contiguous().t(), scale.t().contiguous().t())


def test_padding_does_not_meet_an_infinite_scale(device):
    x, packed, _ = exact_operands("int4", M, 3, 96, device)
    scale = powers_of_two(3, 1, device=device)
    scale[1], x[0, 0] = torch.inf, torch.nan
    check_wgmma(layer("int4"), x.abs() + 1, packed | 0x99, scale)


def test_parts_of_larger_tensors(device):
    x, w = exact_operands("int8", M, N, K, device)
    check_wgmma(lambda x, w: F.linear(x[1:, 8:205], w[3:40, 16:213].to(x.dtype)), x, w)


@pytest.mark.parametrize(("device", "splits"), [("cpu", 2), *on_a_gpu_or_slow(1), *on_a_gpu_or_slow(4)])
def test_a_residual_is_read_only_by_the_thread_that_updates_it(device, monkeypatch, splits):
    force(monkeypatch, shape_for("int8", splits=splits))
    x, w = exact_operands("int8", 40, N, K, device)
    check_wgmma(lambda x, w, y: y.add_(F.linear(x, w.to(x.dtype))), x, w, x[:, :N].clone())


@pytest.mark.parametrize(("device", "kind"), [case for kind in ("int8", "int4") for case in on_a_gpu_or_slow(kind)])
def test_one_graph_serves_any_number_of_rows(device, kind):
    x, *stored = exact_operands(kind, MOST_ROWS, N, K, device)

    calls = [[x[:count]] for count in (30, 40, 2, 17, 64, 129, MOST_ROWS)]
    # Dynamo compiles for the first call's sizes, and then with symbolic rows.
    report = check_calls(lambda x: layer(kind)(x, *stored).relu(), calls, dynamic=None, graphs=2, **EXACT)
    assert_schedule(report, "matmul", WGMMA)


def test_every_size_may_be_symbolic(device):
    calls = [exact_operands("int8", *sizes, device) for sizes in ((20, 9, 77), (21, 70, 400), (19, 30, 144))]
    assert_schedule(check_calls(layer("int8"), calls, **EXACT), "matmul", WGMMA)


def test_a_misaligned_tensor_takes_the_library_route(device):
    x, w = exact_operands("int8", M, N, K, device)
    shifted = [torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape) for t in (x, w)]
    compiled = torch.compile(layer("int8"), backend="fxfuser", dynamic=False)
    for args in ((x, w), (shifted[0], w), (x, shifted[1])):
        assert torch.equal(compiled(*args), layer("int8")(x, w))


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("device", on_a_gpu_or_slow())
def test_a_frozen_weight_stays_quantized_for_the_backward(device, kind):
    x, *stored = exact_operands(kind, M, N, K, device)
    report = check_calls(layer(kind), [(x.requires_grad_(), *stored)], dynamic=False)
    assert [WGMMA in kernel.source for kernel in report.kernels] == [True, kind == "int8"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: F.linear(x[:, :200], w[:, 8:208].to(x.dtype)),
        lambda x, w: F.linear(x[:, ::2], w[:, :128].to(x.dtype)),
        lambda x, w: F.linear(x, by_groups(w.to(x.dtype), x[:1, :64].expand(N, 64))),
        lambda x, w: F.linear(x[:16], w.to(x.dtype)),
    ],
    ids=["a misaligned start", "every other column", "groups of four", "few rows"],
)
def test_other_problems_keep_the_kernel_with_mma(fn):
    x, w = whole_numbers(M, K, device="cpu", dtype=torch.bfloat16), codes(N, K, device="cpu")
    assert "sums = mma(" in check(fn, x, w, kernels=1, **EXACT).kernels[0].source


def test_other_architectures_keep_the_kernel_with_mma(monkeypatch):
    plan_for(monkeypatch, TARGETS["sm_80"])
    assert "sums = mma(" in check(layer("int8"), *exact_operands("int8", M, N, K, "cpu"), **EXACT).kernels[0].source


@pytest.mark.parametrize(("device", "kind"), [case for kind in KINDS for case in on_a_gpu_or_slow(kind)])
def test_checked_and_verified(device, monkeypatch, kind):
    monkeypatch.setenv("FXFUSER_CHECK_BOUNDS", "1")
    monkeypatch.setenv("FXFUSER_VERIFY", "1")
    force(monkeypatch, shape_for(kind, splits=4))
    args = exact_operands(kind, 37, 48, 1120, device)
    actual, report = run_compiled(layer(kind), *args)
    assert torch.equal(actual, layer(kind)(*args)) and WGMMA in report.kernels[0].source and not report.fallbacks


@pytest.mark.parametrize("wait", [r"wait_for_phase\(w_full.*", r"wait_for_wgmma\(1\)", r"wait_for_phase\(multiplied.*"])
def test_each_wait_is_needed(monkeypatch, wait):
    force(monkeypatch, shape_for("int8"))
    plant(monkeypatch, wait, "pass")
    with pytest.raises(fxfuser.KernelFault):
        run_compiled(layer("int8"), *exact_operands("int8", M, N, 2 * K, "cpu"))
