"""Matmuls whose weight is quantized or 2:4 sparse: what is recognised, and that it gives eager's results."""

import pytest
import torch
import torch.nn.functional as F

import fxfuser
from fxfuser.language.target import Target
from fxfuser.lowering.schedules.configuration import Configuration
from fxfuser.lowering.schedules.matmul.candidates import MOST_ROWS, MOST_ROWS_BY_RULE
from fxfuser.sparse import pack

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
from support import assert_schedule, check, check_calls, plan_for, plant, pruned, run_compiled, whole_numbers

EXACT = {"rtol": 0, "atol": 0}
HALVES = [torch.bfloat16, torch.float16]
M, N, K = 5, 40, 256
MM = "aten.mm.default"
pytestmark = pytest.mark.usefixtures("eager_sums_in_float32")


def check_one_kernel(fn, *args, **options):
    report = check(fn, *args, kernels=1, **options, **EXACT)
    assert_schedule(report, "matmul", "mma")
    return report.kernels[0]


@pytest.mark.parametrize("rows", range(1, 17))
def test_a_quantized_layer_is_one_kernel_that_writes_only_its_output(device, rows):
    def fn(x, w, scale, bias):
        return torch.relu(F.linear(x, w.to(x.dtype)) * scale + bias)

    x, w = exact_operands("int8", rows, 64, 512, device)
    scale, bias = (torch.randn(64, device=device).bfloat16() for _ in range(2))
    kernel = check_one_kernel(fn, x, w, scale, bias)
    assert kernel.bytes_written == rows * 64 * 2
    assert kernel.bytes_read == sum(t.nbytes for t in (x, w, scale, bias))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16])
def test_a_large_layer_allocates_only_its_output(rows):
    x, w = exact_operands("int8", rows, 4096, 4096, "cuda")
    compiled = torch.compile(lambda x, w, s: torch.relu(F.linear(x, w.to(x.dtype)) * s + s), backend="fxfuser")
    scale = powers_of_two(4096, device="cuda")
    compiled(x, w, scale)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(x, w, scale)
    assert torch.cuda.max_memory_allocated() - before < w.nbytes // 4


# Each takes x [M, K], bytes [N, K], and scales [N, 1] and [N, K / 32].
SPELLINGS = {
    "mm": lambda x, w, s, g: x @ w.to(x.dtype).t(),
    "transposed first": lambda x, w, s, g: torch.mm(x, w.t().to(x.dtype)),
    "weight on the left": lambda x, w, s, g: w.type_as(x) @ x.t(),
    "a vector": lambda x, w, s, g: F.linear(x[0], w.to(x.dtype)),
    "a batch": lambda x, w, s, g: F.linear(x[1:].view(2, -1, K), w.to(x.dtype)),
    "addmm": lambda x, w, s, g: torch.addmm(s[:, 0], x, w.to(x.dtype).t(), beta=2, alpha=0.5),
    "a bias": lambda x, w, s, g: F.linear(x, w.to(x.dtype), s[:, 0]),
    "scaled before": lambda x, w, s, g: F.linear(x, w.to(x.dtype) * s),
    "promoted by its scale": lambda x, w, s, g: F.linear(x, w * s),
    "scaled in float32": lambda x, w, s, g: F.linear(x, (w.float() * s.float()).to(x.dtype)),
    "divided": lambda x, w, s, g: F.linear(x, w.to(x.dtype) / (1 / s.float()).to(x.dtype)),
    "scaled for the tensor": lambda x, w, s, g: F.linear(x, w.to(x.dtype) * 0.25),
    "scaled by columns": lambda x, w, s, g: F.linear(x, w.to(x.dtype) * x[0].sign()),
    "a constant zero point": lambda x, w, s, g: F.linear(x, (w.to(torch.int16) - 100).to(x.dtype)),
    "groups": lambda x, w, s, g: F.linear(x, by_groups(w.to(x.dtype), g)),
    "groups, repeated": lambda x, w, s, g: F.linear(x, w.to(x.dtype) * g.repeat_interleave(32, 1)),
    "groups with zero points": lambda x, w, s, g: F.linear(
        x, ((w.view(N, -1, 32).to(x.dtype) - (8 * g)[..., None]) * s[..., None]).view(N, K)
    ),
    "some rows of the weight": lambda x, w, s, g: F.linear(x, w[3:30].to(x.dtype)),
    "some columns of both": lambda x, w, s, g: F.linear(x[:, 1:200], w[:, 5:204].to(x.dtype)),
    "a residual": lambda x, w, s, g: F.linear(x, w.to(x.dtype)) * s[:, 0] + x[:, :N],
    "two results": lambda x, w, s, g: (y := F.linear(x, w.to(x.dtype)), (y > 0).float()),
}


# Few rows get the kernel with `mma`, and more the one with `wgmma`.
FOR_BOTH_KERNELS = [("cpu", M), pytest.param("cuda", M, marks=pytest.mark.gpu), *on_a_gpu_or_slow(35)]
NEVER_WGMMA = ("a vector", "scaled by columns", "some columns of both", "in halves of the row")


def check_spelling(monkeypatch, name, fn, x, *stored):
    prefer_wgmma(monkeypatch)
    kernel = check_one_kernel(fn, x, *stored)
    assert ("wgmma" in kernel.source) == (len(x) > M and name not in NEVER_WGMMA and has_wgmma(x.device.type))
    return kernel


@pytest.mark.parametrize(("device", "rows"), FOR_BOTH_KERNELS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_a_weight_of_bytes(device, monkeypatch, rows, name):
    dtype, byte = HALVES[len(name) % 2], (torch.int8, torch.uint8)[len(name) // 2 % 2]
    x, w = whole_numbers(rows, K, device=device, dtype=dtype), codes(N, K, device=device, dtype=byte)
    scales = (powers_of_two(N, count, device=device, dtype=dtype) for count in (1, K // 32))
    check_spelling(monkeypatch, name, SPELLINGS[name], x, w, *scales)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("byte", [torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_every_byte_in_either_layout(device, dtype, byte, is_transposed):
    w = (torch.arange(256, device=device)[:, None] + torch.arange(16, device=device)).to(byte)
    w = w.t().contiguous().t() if is_transposed else w
    kernel = check_one_kernel(lambda x, w: F.linear(x, w.to(x.dtype)), torch.eye(16, device=device, dtype=dtype), w)
    assert "widen(" in kernel.source and "copy_async(w_tiles" in kernel.source


def assigned(packed, dtype):
    levels = packed.new_empty(len(packed), 2 * packed.shape[1], dtype=dtype)
    levels[:, ::2], levels[:, 1::2] = packed & 15, packed >> 4
    return levels


UNPACKINGS = {
    "assigned to bytes": lambda p: assigned(p, torch.uint8),
    "assigned to floats": lambda p: assigned(p, torch.bfloat16),
    "low first": lambda p: nibbles(p).to(torch.int8) - 8,
    "high first": lambda p: torch.stack([p >> 4, p & 15], -1).flatten(1),
    "by division": lambda p: torch.stack([p % 16, p // 16], -1).flatten(1),
    "signed": lambda p: torch.stack([p.view(torch.int8) << 4 >> 4, p.view(torch.int8) >> 4], -1).flatten(1),
    "by shifts": lambda p: (p[..., None] >> torch.arange(0, 8, 4, device=p.device, dtype=p.dtype) & 15).flatten(1),
    "in halves of the row": lambda p: torch.cat([p & 15, p >> 4], 1),
}


@pytest.mark.parametrize(("device", "rows"), FOR_BOTH_KERNELS)
@pytest.mark.parametrize("name", UNPACKINGS)
def test_spellings_of_packed_int4(device, monkeypatch, rows, name):
    x, packed, scale = exact_operands("int4", rows, N, K, device, HALVES[len(name) % 2])
    fn = lambda x, p, s: F.linear(x, by_groups(UNPACKINGS[name](p).to(x.dtype), s))  # noqa: E731
    kernel = check_spelling(monkeypatch, name, fn, x, packed, scale)
    assert ("widen_nibbles(" in kernel.source) == (name != "in halves of the row")
    assert kernel.bytes_read == x.nbytes + packed.nbytes + scale.nbytes


@pytest.mark.parametrize(
    ("k", "group", "is_transposed", "is_multistage"),
    [(1024, 128, False, True), (768, 128, False, True), (1024, 64, True, True), (96, 8, False, False),
     (384, 128, False, False), (480, 48, False, False)],
)  # fmt: skip
def test_scales_of_groups_are_copied_ahead_where_they_can_be(device, k, group, is_transposed, is_multistage):
    x, packed, scale = exact_operands("int4", M, N, k, device, group=group)
    kernel = check_one_kernel(layer("int4"), x, packed, scale.t().contiguous().t() if is_transposed else scale)
    assert ("copy_async(scale_tiles" in kernel.source) == is_multistage


def test_scales_round_where_eager_rounds_them(device):
    x, packed, scale = exact_operands("int4", 16, N, 64, device)
    x = torch.eye(64, device=device, dtype=x.dtype)[::4]
    check_one_kernel(layer("int4"), x, packed, torch.randn_like(scale))


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("sizes", [(1, 1, 2), (3, 7, 18), (9, 130, 70), (17, 33, 1090), (70, 24, 200)], ids=str)
def test_any_sizes(device, kind, sizes):
    check_one_kernel(without_cublas(layer(kind)), *exact_operands(kind, *sizes, device))


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("is_cluster", [False, True])
def test_split_k_gives_the_same_bits_every_time(device, monkeypatch, kind, is_cluster):
    if is_cluster and device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs clusters")
    force(monkeypatch, Configuration(8, 32, 256, 3, 2, 2, 4, is_cluster))
    x, *stored = exact_operands(kind, 3, 70, 2304, device)
    kernel = check_one_kernel(without_cublas(layer(kind)), x, *stored)
    assert "split-K 4" in kernel.source and ("send(" in kernel.source) == is_cluster
    compiled, x = torch.compile(layer(kind), backend="fxfuser"), torch.randn_like(x)
    first, *others = (compiled(x, *stored) for _ in range(50 if device == "cuda" else 2))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("kind", ["int8", "int4", "2:4"])
def test_one_graph_serves_any_number_of_rows(device, kind):
    x, *stored = exact_operands(kind, MOST_ROWS_BY_RULE + 1, N, K, device)

    def fn(x):
        return layer(kind)(x, *stored).relu()

    def rows(count):
        torch._dynamo.mark_dynamic(part := x[:count].clone(), 0)
        return [part]

    report = check_calls(fn, [rows(2), rows(9), rows(16), rows(33)], **EXACT)
    assert_schedule(report, "matmul", "tile 64x")
    report = check_calls(fn, [rows(2), [x]], fallbacks=[MM], **EXACT)
    assert len(report.kernels) == 2 and "cuBLAS multiplies" in str(report)


@pytest.mark.parametrize("kind", ["int8", "turned int8"])
def test_every_size_may_be_symbolic(device, kind):
    calls = [exact_operands(kind, *sizes, device) for sizes in ((3, 40, 256), (20, 9, 77), (2, 70, 1300))]
    assert_schedule(check_calls(layer(kind), calls, **EXACT), "matmul")


@pytest.mark.parametrize("kind", ["int8", "2:4"])
@pytest.mark.parametrize("rows", [MOST_ROWS_BY_RULE + 1, MOST_ROWS + 1])
def test_many_rows_go_to_cublas(device, kind, rows):
    report = check(layer(kind), *exact_operands(kind, rows, 8, 128, device), kernels=1, fallbacks=[MM], **EXACT)
    assert "cuBLAS" in str(report)


def test_operands_at_any_address(device):
    x, w = exact_operands("int8", M, N, K, device)
    shifted = [torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape) for t in (x, w)]
    check_calls(layer("int8"), [(x, w)], dynamic=False, **EXACT)
    compiled = torch.compile(layer("int8"), backend="fxfuser", dynamic=False)
    assert torch.equal(compiled(x, w), compiled(*shifted))


def test_padding_does_not_meet_an_infinite_scale(device):
    x, packed, scale = exact_operands("int4", 2, 3, 96, device)
    scale[1], x[0, 0] = torch.inf, torch.nan
    check_one_kernel(layer("int4"), x.abs() + 1, packed | 0x99, scale)


def test_a_packed_layer_with_its_bias_and_activation_is_one_kernel(device):
    packed = pack(pruned(N, 200, device=device), whole_numbers(N, device=device, dtype=torch.bfloat16))
    with torch.no_grad():
        kernel = check_one_kernel(lambda x: packed(x).relu(), whole_numbers(2, 3, 200, device=device).bfloat16())
    assert "sparse_mma(" in kernel.source


@pytest.mark.parametrize("sizes", [(M, N), (1, N), (M, 1), (1, 1), (40, N)], ids=str)
@pytest.mark.parametrize(("splits", "is_cluster"), [(1, False), (2, False), (2, True)])
def test_a_residual_is_read_only_by_the_thread_that_updates_it(device, monkeypatch, sizes, splits, is_cluster):
    if is_cluster and device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs clusters")
    force(monkeypatch, Configuration(32, 32, 128, 2, 2, 2, splits, is_cluster))
    x, w = exact_operands("int8", *sizes, K, device)
    check_one_kernel(lambda x, w, y: y.add_(F.linear(x, w.to(x.dtype))), x, w, x[:, : len(w)].clone())


def test_an_update_of_its_own_operand_waits_for_the_product(device):
    x, w = exact_operands("int8", M, K, K, device)
    check(lambda x, w: x.add_(F.linear(x, w.to(x.dtype))), x, w, kernels=2, **EXACT)


def test_a_chain_of_layers_and_a_reduction(device):
    def fn(x, w, v):
        hidden = F.linear(x + 1, w.to(x.dtype)).sign()
        return F.linear(hidden, v.to(x.dtype)).amax(1), F.linear(hidden * 2, v.to(x.dtype))

    report = check(fn, *exact_operands("int8", M, N, K, device), codes(24, N, device=device), **EXACT)
    assert sum(kernel.name.startswith("matmul") for kernel in report.kernels) == 3


def test_a_weight_that_is_also_returned_is_still_read_as_bytes(device):
    fn = lambda x, w: (F.linear(x, dense := w.to(x.dtype)), dense)  # noqa: E731
    assert any("widen(" in k.source for k in check(fn, *exact_operands("int8", M, N, K, device), **EXACT).kernels)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_frozen_weight_stays_quantized_for_the_backward(device, kind):
    x, *stored = exact_operands(kind, M, N, K, device)
    report = check_calls(layer(kind), [(x.requires_grad_(), *stored)], dynamic=False)
    assert [kernel.bytes_written for kernel in report.kernels] == [M * N * 2, M * K * 2]
    assert all(kernel.name.startswith("matmul") for kernel in report.kernels)


@pytest.mark.parametrize(
    ("fn", "op", "reason"),
    [
        (lambda x, w: F.linear(x.float(), w.float()), MM, "only a float16 or bfloat16 matmul"),
        (lambda x, w: x.view(1, M, K).expand(2, M, K) @ w.view(2, K, -1).to(x.dtype), "aten.bmm.default", "of its own"),
        (lambda x, w: w.to(x.dtype) @ x[1:].view(2, K, 2), "aten.bmm.default", "a batch only on the left"),
        (lambda x, w: F.linear(x, w.to(x.dtype) * x[:1].expand(N, K).cumsum(0)), MM, "too large to be its scales"),
    ],
)
def test_explain_says_why_a_matmul_stays_with_pytorch(fn, op, reason):
    assert reason in str(check(fn, *exact_operands("int8", M, N, K, "cpu"), fallbacks=[op], **EXACT))


def test_a_dense_matmul_stays_with_cublas(device):
    x = whole_numbers(M, K, device=device, dtype=torch.bfloat16)
    check(lambda x: F.linear(x, x * 2), x, kernels=1, fallbacks=[MM], **EXACT)


@pytest.mark.parametrize("rows", [1, M])
def test_a_mask_of_bytes_does_not_make_the_input_a_weight(device, rows):
    x, dense = (whole_numbers(count, K, device=device, dtype=torch.bfloat16) for count in (rows, N))
    mask = codes(rows, K, device=device, dtype=torch.uint8) % 2
    check(lambda x, mask, dense: F.linear(x * mask, dense), x, mask, dense, kernels=1, fallbacks=[MM], **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_batch_of_bytes_may_be_refilled_before_the_backward(device, dtype):
    images, dense = codes(M, K, device=device, dtype=torch.uint8), torch.ones(N, K, device=device, dtype=dtype)
    fn = lambda images, dense: F.linear(images.to(dtype), dense)  # noqa: E731
    (expected,) = torch.autograd.grad(fn(images, dense.requires_grad_()).sum(), dense)
    loss = torch.compile(fn, backend="fxfuser")(images, dense).sum()
    images.zero_()
    assert torch.equal(torch.autograd.grad(loss, dense)[0], expected)


@pytest.mark.parametrize("kind", ["int8", "2:4"])
def test_before_sm_80_it_stays_with_pytorch(monkeypatch, kind):
    plan_for(monkeypatch, Target(40, 1, 64 << 10, (7, 5)))
    report = check(layer(kind), *exact_operands(kind, M, N, K, "cpu"), fallbacks=[MM], **EXACT)
    assert "needs the tensor cores of sm_80, and this GPU is sm_75" in str(report)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_checked_and_verified(device, monkeypatch, kind):
    monkeypatch.setenv("FXFUSER_CHECK_BOUNDS", "1")
    monkeypatch.setenv("FXFUSER_VERIFY", "1")
    args = exact_operands(kind, 3, 37, 1120, device)
    actual, report = run_compiled(layer(kind), *args)
    assert torch.equal(actual, layer(kind)(*args)) and not report.fallbacks


def test_a_copy_past_the_weights_end_is_caught(device, monkeypatch):
    monkeypatch.setenv("FXFUSER_CHECK_BOUNDS", "1")
    plant(monkeypatch, r"(copy_async\(w_tiles, [^,]*, in\d, )", r"\g<1>16 + ")
    with pytest.raises(fxfuser.KernelFault, match="in1"):
        run_compiled(layer("int8"), *exact_operands("int8", 8, 64, 512, device))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r"wait_for_copies\(\d+\)", "wait_for_copies(9)"),
        (r"(wait_for_copies\(\d+\))\n *barrier\(\)", r"\1"),
        (r"barrier\(\)\n *(per_warp =)", r"\1"),
    ],
    ids=["a copy in flight", "another thread's copy", "memory that is reused"],
)
def test_the_emulator_finds_a_read_that_comes_too_early(monkeypatch, old, new):
    plant(monkeypatch, old, new)
    with pytest.raises(fxfuser.KernelFault, match=r"_tiles|per_warp"):
        run_compiled(layer("int8"), *exact_operands("int8", 8, 64, 2048, "cpu"))


def test_a_float16_sum_overflows_only_when_it_is_rounded(device):
    x, w = exact_operands("int8", M, N, K, device, torch.float16)
    assert 0 < layer("int8")(x * 32, w).isinf().sum() < M * N
    check_one_kernel(layer("int8"), x * 32, w)
