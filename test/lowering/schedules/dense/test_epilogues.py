"""Dense matmuls with their epilogues give eager's results, in our kernel.

Operands are small whole numbers, so that a product is exact in any order, and only its one rounding is left.
"""

import pytest
import torch
import torch.nn.functional as F

from fxfuser.inspection.report import Report
from fxfuser.lowering.schedules.dense.candidates import CANDIDATES

from dense_support import always_fuse, fused_kernels, gelu_backward, gelu_layer, needs_hopper, quarters, swiglu
from support import check, check_calls, logging_backend, plan_for, run_compiled
from target_support import TARGETS

pytestmark = pytest.mark.usefixtures("eager_sums_in_float32")
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def fusing(monkeypatch, device):
    """The emulator gets a GPU of two multiprocessors, so that each block has several tiles."""
    needs_hopper(device)
    always_fuse(monkeypatch)
    if device == "cpu":
        plan_for(monkeypatch, TARGETS["sm_90"]._replace(multiprocessors=2))


def check_fused(fn, *args, others=0, **options):
    """Holds `fn` to eager, as one kernel with all its matmuls and `others` without."""
    report = check(fn, *args, kernels=1 + others, **options)
    (kernel,) = fused_kernels(report)
    return kernel


@pytest.mark.parametrize("shape", CANDIDATES, ids=str)
def test_each_configuration_serves_sizes_that_fill_no_tile(monkeypatch, device, shape):
    always_fuse(monkeypatch, shape)
    m, n, k = (275, 264, 72) if device == "cpu" else (4099, 2120, 840)
    x, w, bias, other = quarters(device, (m, k), (n, k), (n,), (m, n))

    def layer(x, w, bias, other):
        y = F.linear(x, w, bias)
        z = y.relu() + other
        return y, z, z.float().sum(0)

    assert str(shape) in check_fused(layer, x, w, bias, other, rtol=0, atol=0).source


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(("left", "right"), [("k", "k"), ("k", "n"), ("m", "k"), ("m", "n")])
def test_either_operand_can_be_transposed(device, dtype, left, right):
    x, w = quarters(device, (264, 72), (72, 200), dtype=dtype)
    x, w = x if left == "k" else x.t().contiguous().t(), w if right == "n" else w.t().contiguous().t()
    kernel = check_fused(lambda x, w: (x @ w).relu(), x, w, rtol=0, atol=0)
    assert f'"{left}", b_tiles' in kernel.source and f'"{right}")' in kernel.source


@pytest.mark.parametrize("shared_weight", [False, True])
def test_a_batch(device, shared_weight):
    x, w, scale = quarters(device, (3, 130, 72), (3, 72, 136), (3, 1, 136))

    def layer(x, w, scale):
        y = torch.bmm(x, w[:1].expand(3, -1, -1) if shared_weight else w)
        return y, y * scale

    check_fused(layer, x, w, scale, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (136,), (130, 1), (130, 136)], ids=str)
def test_a_bias_of_any_shape_is_added_before_the_rounding(device, shape):
    x, w = quarters(device, (130, 256), (256, 136))
    bias = torch.randn(shape, device=device).mul(64).round().div(64).to(BF16)
    result, report = run_compiled(lambda bias, x, w: torch.addmm(bias, x, w).neg(), bias, 8 * x, w)
    assert len(fused_kernels(report)) == 1 and not report.fallbacks
    assert torch.equal(result, torch.addmm(bias.double(), 8 * x.double(), w.double()).to(BF16).neg())


def test_the_product_is_rounded_before_the_epilogue(device):
    x, w = quarters(device, (128, 512), (512, 128))
    kernel = check_fused(lambda x, w: (x @ w).float() * 3, x + 1, w + 1, rtol=0, atol=0)
    assert not torch.equal(((x + 1) @ (w + 1)).float(), (x + 1).float() @ (w + 1).float())
    assert "tma_store" not in kernel.source


def test_an_activation_and_its_operand(device):
    assert "tma_store(" in check_fused(gelu_layer, *quarters(device, (260, 128), (192, 128), (192,))).source


def test_two_matmuls_whose_results_meet(device):
    check_fused(swiglu, *quarters(device, (260, 128), (200, 128), (200, 128)))


def test_the_halves_of_one_result_meet(device):
    def geglu(x, w, bias):
        y = F.linear(x, w, bias)
        values, gate = y.chunk(2, -1)
        return values * F.gelu(gate), y

    check_fused(geglu, *quarters(device, (130, 64), (400, 64), (400,)))


def test_the_pieces_of_a_joined_gradient(device):
    def backward(gradient, w, saved):
        inner, (values, gate) = gradient @ w, saved.chunk(2, -1)
        return torch.cat([inner * gate, inner * values], -1)

    check_fused(backward, *quarters(device, (130, 64), (64, 136), (130, 272)), rtol=0, atol=0)


def test_a_gradient_with_its_column_totals(device):
    check_fused(gelu_backward, *quarters(device, (300, 64), (64, 200), (300, 200)), atol=0.02, rtol=0.016)


def test_a_norms_statistics(device):
    def layer(x, w, residual):
        stream = F.linear(x, w) + residual
        variance, mean = torch.var_mean(stream.float(), -1, correction=0)
        return stream, mean, torch.rsqrt(variance + 1e-5)

    x, w, residual = quarters(device, (300, 64), (328, 64), (300, 328))
    assert "partial_squares" in check_fused(layer, x, w, residual + 8).source


def test_a_cross_entropys_statistics(device):
    def loss(x, w, target):
        return F.cross_entropy(F.linear(x, w).float(), target, reduction="none")

    target = torch.randint(328, (300,), device=device)
    kernel = check_fused(loss, *quarters(device, (300, 64), (328, 64)), target, others=1)
    assert "partial_exp_sum" in kernel.source


@pytest.mark.parametrize("head", [64, 128])
def test_a_rotary_embedding(device, head):
    def rotated(x, w, cos, sin):
        q = F.linear(x, w).unflatten(-1, (-1, head)).transpose(1, 2)
        low, high = q.chunk(2, -1)
        return (q * cos + torch.cat([-high, low], -1) * sin).contiguous()

    check_fused(rotated, *quarters(device, (2, 70, 64), (384, 64), (70, head), (70, head)), rtol=0, atol=0)


def test_a_rotary_embedding_of_neighbouring_pairs(device):
    def rotated(x, w, cos, sin):
        even, odd = F.linear(x, w).unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)

    check_fused(rotated, *quarters(device, (130, 64), (136, 64), (130, 68), (130, 68)), rtol=0, atol=0)


def test_the_heads_of_a_joined_projection(device):
    def heads(x, w):
        q, k, v = F.linear(x, w).unflatten(-1, (3, 3, 32)).permute(2, 0, 3, 1, 4)
        return (q * 0.5).contiguous(), k.contiguous(), v.contiguous()

    check_fused(heads, *quarters(device, (2, 70, 64), (288, 64)), rtol=0, atol=0)


def test_a_transposed_result(device):
    x, w = quarters(device, (136, 64), (200, 64))
    check_fused(lambda x, w: F.linear(x, w).t().contiguous(), x, w, rtol=0, atol=0)


def test_an_argument_is_updated_in_place(device):
    def accumulate(total, x, w):
        total += x @ w

    check_fused(accumulate, *quarters(device, (130, 136), (130, 64), (64, 136)), rtol=0, atol=0)


@pytest.mark.parametrize("is_update", [False, True], ids=["a result takes its buffer", "it is updated"])
def test_a_tensor_that_two_ranges_of_columns_read_is_not_overwritten_early(monkeypatch, device, is_update):
    def halves(x, w, other):
        other, (low, high) = other if is_update else other.sort()[0], (x @ w).chunk(2, -1)
        return (high * other, other.add_(low)) if is_update else (low + other, high * other)

    monkeypatch.setattr("fxfuser.partition.in_place_reuse._LEAST_BYTES", 1)
    check_fused(halves, *quarters(device, (16, 8), (8, 256), (16, 128)), fallbacks=None, rtol=0, atol=0)


def test_reads_of_other_columns_end_with_the_result(device):
    check_fused(lambda x, w: (x @ w).flip(-1), *quarters(device, (16, 8), (8, 24)), rtol=0, atol=0)


def test_a_result_that_only_goes_into_the_epilogue_is_stored_too(device):
    def layer(x, w, other):
        stream = other.abs()
        return stream, stream + x @ w

    check_fused(layer, *quarters(device, (16, 8), (8, 24), (16, 24)), rtol=0, atol=0)


def test_dropout_draws_what_it_would_without_the_fusion(monkeypatch, device):
    def layer(x, w, residual):
        return F.dropout(F.linear(x, w), 0.25) + residual

    args, results = quarters(device, (130, 64), (136, 64), (130, 136)), []
    for disabled in ("", "fuse_epilogues"):
        monkeypatch.setenv("FXFUSER_DISABLE", disabled)
        torch.manual_seed(1)
        result, report = run_compiled(layer, *args)
        assert len(fused_kernels(report)) == (not disabled)
        results.append(result)
    assert torch.equal(*results) and 0.2 < (results[0] == args[2]).float().mean() < 0.35


def test_one_kernel_serves_every_number_of_rows(device):
    w, bias = quarters(device, (136, 64), (136,))

    def layer(x, w, bias):
        torch._dynamo.mark_static(w), torch._dynamo.mark_static(bias)
        y = F.linear(x, w, bias).relu()
        return y, y.float().sum(0)

    report = check_calls(layer, [(*quarters(device, (m, 64)), w, bias) for m in (300, 3, 513)], rtol=0, atol=0)
    assert len(fused_kernels(report)) == 1


def test_a_misaligned_operand_takes_the_library_route(device):
    x, w = quarters(device, (130 * 64 + 1,), (136, 64))
    compiled = torch.compile(lambda x, w: F.linear(x, w).relu(), backend="fxfuser")
    for rows in (x[:-1].view(130, 64), x[1:].view(130, 64)):
        assert torch.equal(compiled(rows, w), F.linear(rows, w).relu())


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_an_mlp_in_training_is_as_close_to_float64_as_eager(device, activation):
    def mlp(x, first, bias, second):
        hidden = F.linear(x, first, bias)
        hidden = F.gelu(hidden) if activation == "gelu" else F.silu(hidden) * F.linear(x, first.flip(0))
        return x + F.linear(hidden, second)

    def step(fn, dtype):
        args = [arg.to(dtype).requires_grad_() for arg in given]
        result = fn(*args)
        return [result, *torch.autograd.grad(result, args, gradient.to(dtype))]

    shapes = (259, 72), (259, 72), (200, 72), (200,), (72, 200)
    gradient, *given = (torch.randn(shape, device=device).div(3).to(BF16) for shape in shapes)
    ran = []
    ours = step(torch.compile(mlp, backend=logging_backend(ran)), BF16)
    for actual, eager, exact in zip(ours, step(mlp, BF16), step(mlp, torch.float64), strict=True):
        assert (actual - exact).norm() <= 2 * (eager - exact).norm()
    assert all(fused_kernels(Report([graph])) for graph in ran) and len(ran) == 2
