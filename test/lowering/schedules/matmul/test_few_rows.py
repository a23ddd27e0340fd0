"""Matmuls of up to 16 rows: dense weights, prologues, siblings, and the epilogues that a decoder has."""

import pytest
import torch
import torch.nn.functional as F

from fxfuser.inspection.report import Report
from fxfuser.lowering.schedules.configuration import Configuration
from fxfuser.runtime.faults import KernelFault
from fxfuser.runtime.gpu.compile.numba_binding import compile_ptx

from matmul_support import WEIGHTS, exact_operands, force, powers_of_two, without_cublas
from support import (
    check,
    check_calls,
    kernels_of,
    logging_backend,
    plan_for,
    plan_of,
    plant,
    run_compiled,
    whole_numbers,
)
from target_support import TARGETS

EXACT = {"rtol": 0, "atol": 0}
BF16 = torch.bfloat16
N, K, HEAD = 256, 256, 32
pytestmark = pytest.mark.usefixtures("eager_sums_in_float32")


def numbers(device, *shapes, dtype=BF16):
    return [whole_numbers(*shape, device=device, dtype=dtype) for shape in shapes]


def only_kernel(fn, *args, **options):
    (kernel,) = check(fn, *args, kernels=1, **options, **EXACT).kernels
    assert kernel.name.startswith("matmul"), kernel.source
    return kernel


def centred(x):
    """Reduces twice along a row, as a layer norm does, but to whole numbers."""
    x = x - x.amax(-1, keepdim=True)
    return x * x.sum(-1, keepdim=True).remainder(2).add(1)


FORMS = {
    "linear": lambda x, w: F.linear(x, w),
    "stored as [K, N]": lambda x, w: x @ w.view(w.shape[::-1]),
    "weight on the left": lambda x, w: w @ x.t(),
    "with a bias": lambda x, w: F.linear(x, w, w[:, 0]),
    "matrix by vector": lambda x, w: w @ x[0],
    "last of several tokens": lambda x, w: F.linear(x[None, -1:], w),
}


@pytest.mark.parametrize(("m", "n", "k"), [(1, 256, 256), (3, 264, 328), (16, 40, 2056)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_a_dense_weight_is_read_by_our_kernel(device, form, m, n, k):
    only_kernel(without_cublas(FORMS[form]), *numbers(device, (m, k), (n, k), dtype=torch.float16 if m == 3 else BF16))


@pytest.mark.parametrize(
    ("fn", "shapes", "dtype"),
    [
        (F.linear, [(17, K), (N, K)], BF16),
        (F.linear, [(4, K), (N, K)], torch.float32),
        (F.linear, [(4, 64), (N, 64)], BF16),
        (F.linear, [(4, K + 1), (N, K + 1)], BF16),
        (lambda x, w: F.linear(x, w * 2), [(4, K), (N, K)], BF16),
        (lambda x, w: F.linear(x.t(), w), [(K, 4), (N, K)], BF16),
    ],
    ids=["17 rows", "float32", "a small weight", "misaligned rows", "a computed weight", "a transposed x"],
)
def test_other_dense_matmuls_stay_calls(fn, shapes, dtype):
    assert [part.ops for part in plan_of(fn, *shapes, dtype=dtype).partitions if part.kind == "aten"] == [["mm"]]


def gated(x, residual, gate, up):
    x = x + residual
    h = centred(x)
    return x, F.linear(h, gate).relu() * F.linear(h, up)


@pytest.mark.parametrize(("m", "k"), [(1, 256), (5, 328), (16, 512)], ids=str)
def test_a_residual_a_norm_and_a_gated_unit_are_one_kernel(device, m, k):
    kernel = only_kernel(without_cublas(gated), *numbers(device, (m, k), (m, k), (N, k), (N, k)))
    assert kernel.bytes_written == 2 * m * (k + N)


@pytest.mark.parametrize(
    "shape",
    [
        Configuration(4, 32, 128, 3, 4, 4),
        Configuration(4, 64, 128, 2, 2, 2, splits=2, is_cluster=True),
        Configuration(8, 128, 64, 4, 4, 2, splits=4),
        Configuration(2, 16, 512, 2, 8, 8),
    ],
    ids=str,
)
def test_prologues_and_siblings_in_each_kind_of_configuration(monkeypatch, device, shape):
    force(monkeypatch, shape)
    only_kernel(without_cublas(gated), *numbers(device, (3, 712), (3, 712), (N, 712), (N, 712)))


@pytest.mark.parametrize("kind", WEIGHTS)
def test_stored_weights_take_prologues_and_siblings_too(device, kind):
    (x, *gate), (_, *up) = (exact_operands(kind, 2, 48, K, device) for _ in range(2))

    def fn(x, *stored):
        h, weights = centred(x), (stored[: len(gate)], stored[len(gate) :])
        first, second = (F.linear(h, WEIGHTS[kind](x, *each)) for each in weights)
        return first.relu() * second

    only_kernel(fn, x, *gate, *up)


@pytest.mark.parametrize("norm", [F.rms_norm, F.layer_norm])
def test_a_norm_in_the_prologue_rounds_as_in_eager(device, norm):
    x, weight = torch.randn(4, K, device=device).to(BF16), torch.rand(K, device=device).to(BF16)
    identity = torch.eye(K, device=device, dtype=BF16)
    (kernel,) = check(lambda x, w, eye: F.linear(norm(x, (K,), w), eye), x, weight, identity, kernels=1).kernels
    assert kernel.bytes_written == x.nbytes


def by_halves(t, cos, sin):
    return t * cos + torch.cat((-t[..., HEAD // 2 :], t[..., : HEAD // 2]), -1) * sin


def by_pairs(t, cos, sin):
    return t * cos + torch.stack((-t[..., 1::2], t[..., ::2]), -1).flatten(-2) * sin


def in_part(t, cos, sin):
    first, second, rest = t.split([8, 8, HEAD - 16], -1)
    return torch.cat((first * cos[:, :8] - second * sin[:, :8], second * cos[:, :8] + first * sin[:, :8], rest), -1)


def by_rolling(t, cos, sin):
    return t * cos + t.roll(HEAD // 2, -1) * sin


@pytest.mark.parametrize("is_joined", [False, True], ids=["apart", "joined"])
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (2, 3)], ids=str)
@pytest.mark.parametrize("rotate", [by_halves, by_pairs, in_part, by_rolling])
def test_q_k_and_v_share_a_launch_with_their_rotation_and_their_cache_writes(device, rotate, batch, tokens, is_joined):
    def project(x, cos, sin, places, keys, values, *weights):
        h = centred(x)
        parts = F.linear(h, *weights).split([2 * N, N, N], -1) if is_joined else (F.linear(h, w) for w in weights)
        q, k, v = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts)
        keys.index_copy_(2, places, rotate(k, cos, sin))
        values.index_copy_(2, places, v)
        return rotate(q, cos, sin)

    cache, rows = (batch, N // HEAD, 9, HEAD), [4 * N] if is_joined else [2 * N, N, N]
    x, keys, values, *weights = numbers(device, (batch, tokens, K), cache, cache, *((n, K) for n in rows))
    tables = (powers_of_two(tokens, HEAD, device=device) for _ in range(2))
    kernel = only_kernel(project, x, *tables, torch.randperm(9, device=device)[:tokens], keys, values, *weights)
    assert kernel.bytes_written == 2 * batch * tokens * 4 * N


def test_a_cache_position_out_of_range_fails_as_in_eager():
    def write(x, w, cache, place):
        cache.index_copy_(1, place, F.linear(x, w)[:, None])

    with pytest.raises(IndexError, match="out of"):
        run_compiled(write, *numbers("cpu", (2, K), (N, K), (2, 4, N)), torch.tensor([4]))


def test_the_halves_of_one_result_meet_and_are_saved_for_the_backward(device):
    def unit(x, w):
        gate, up = F.linear(x, w).chunk(2, -1)
        return gate.relu() * up

    x, w = numbers(device, (4, K), (2 * N, K))
    report = check_calls(unit, [(x.requires_grad_(), w)], dynamic=False, rtol=1e-2, atol=0)
    assert [kernel.name.split("_")[0] for kernel in report.kernels] == ["matmul", "matmul"]


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, w: F.linear(x, w).softmax(-1), "element by element"),
        (lambda x, w: (y := F.linear(x, w)) + y.roll(1, -1), "read rows of a weight twice"),
        (lambda x, w: (y := F.linear(x, w)) + y.flip(0), "read rows of a weight twice"),
        (lambda x, w: F.linear(F.linear(x, w), w), "do not multiply the same rows"),
        (lambda x, w: F.linear(x - x.sum(0), w), "read across its rows"),
        (lambda x, w: F.linear(x.cumsum(1), w), "only reduce along the rows"),
    ],
    ids=[
        "a reduction after it",
        "other columns",
        "other rows",
        "a chain",
        "a column sum before it",
        "a scan before it",
    ],
)
def test_what_cannot_be_in_its_kernel_is_in_another(fn, reason):
    assert reason in str(check(fn, *numbers("cpu", (8, K), (N, K)), kernels=2))


def test_a_large_prologue_is_launched_apart():
    counts = [len(kernels_of(lambda x, w: F.linear(centred(x), w), (m, 4096), (64, 4096), dtype=BF16)) for m in (2, 16)]
    assert counts == [1, 2]


def test_an_update_of_what_the_prologue_reads_waits_for_it(device):
    def fn(x, w):
        y = F.linear(x * 2, w)
        x += y
        return y

    check(fn, *numbers(device, (2, K), (K, K)), kernels=2, **EXACT)


@pytest.mark.parametrize("kind", ["dense", "int8"])
def test_a_call_with_many_rows_takes_the_kernel_apart(device, kind):
    def fn(x, residual, gate, up):
        return gated(x, residual, gate.to(x.dtype), up.to(x.dtype))

    weights = [w.to(torch.int8 if kind == "int8" else BF16) for w in numbers(device, (N, K), (N, K))]
    ran, counts = [], []
    compiled = torch.compile(fn, backend=logging_backend(ran))
    for m in (3, 16, 17, 600):
        args = [*numbers(device, (m, K), (m, K)), *weights]
        for x in args[:2]:
            torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(compiled(*args), fn(*args), **EXACT)
        counts.append((len((report := Report(ran[-1:])).kernels), len(report.fallbacks)))
    assert len({*ran}) == 1
    assert counts == [(1, 0), (1, 0), *([(4, 0), (4, 2)] if kind == "int8" else [(2, 2), (2, 2)])]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_only_sm_90_starts_early_and_then_reads_nothing_as_constant(monkeypatch, architecture):
    plan_for(monkeypatch, TARGETS[architecture])
    report = check(gated, *numbers("cpu", (2, K), (2, K), (N, K), (N, K)), kernels=1, **EXACT)
    (kernel,) = (part.lowered.kernel for part in report.partitions if part.lowered)
    ptx = compile_ptx(kernel, TARGETS[architecture].capability)
    assert (
        kernel.starts_early
        == ("griddepcontrol.wait" in ptx)
        == ("ld.global.nc" not in ptx)
        == (architecture == "sm_90")
    )


def test_the_emulator_finds_an_access_before_the_wait_for_the_previous_kernel(monkeypatch):
    plant(monkeypatch, r" *wait_for_previous_kernel\(\)\n", "")
    monkeypatch.setattr("fxfuser.lowering.variants._caches", {})
    with pytest.raises(KernelFault, match="before wait_for_previous_kernel"):
        run_compiled(F.linear, *numbers("cpu", (2, K), (N, K)))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_weight_that_the_kernel_ahead_writes_is_read_after_it(mode):
    """Each call's weight is the result of the call before, which is still running when this one is launched."""
    spread = torch.compile(lambda x, w: F.linear(x, w).view(1024, 256).sign(), backend="fxfuser", mode=mode)
    use = torch.compile(F.linear, backend="fxfuser")
    x, large, probe = numbers("cuda", (16, 256), (16384, 256), (2, 256))
    inputs = [x.roll(k, 1) for k in range(40)]
    results = [use(probe, spread(each, large)) for each in inputs]
    for each, result in zip(inputs, results, strict=True):
        assert torch.equal(result, F.linear(probe, F.linear(each, large).view(1024, 256).sign()))
