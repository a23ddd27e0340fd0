"""`flex_attention` runs in generated kernels, forward and backward, as close to float64 as eager."""

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

import fxfuser
from fxfuser.inspection.report import Report

from flex_support import (
    assert_as_close_as_eager,
    attend,
    attention_kernels,
    block_mask,
    causal,
    check_attention,
    operands,
    use_route,
    window,
    with_gradients,
)
from support import logging_backend

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
ON_A_GPU = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True, params=["wgmma", "mma"])
def route(request, monkeypatch, device):
    use_route(monkeypatch, device, request.param)
    return request.param


def names(kernels):
    return [kernel.name.removeprefix("attention_") for kernel in kernels]


def test_a_causal_mask_with_grouped_queries_at_an_odd_length(device, route):
    args = operands(device, 200, heads=2, key_heads=1)
    kernels = check_attention(attend(mask=block_mask(causal, 200, 200, device)), *args)
    assert names(kernels) == ["forward", "dq", "dk_dv"]
    assert all(f" {route}(" in kernel.source for kernel in kernels)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "value_size"), [(32, 32), (80, 80), (128, 128), (192, 128), (64, 128), (256, 256)])
def test_head_sizes(device, size, value_size):
    args = operands(device, 72, 136, size, batch=1 + (device == "cuda"), value_size=value_size, dtype=torch.float16)
    assert len(check_attention(attend(), *args)) == (3 if size + value_size <= 256 else 4)


@pytest.mark.slow
def test_a_window_with_alibi_and_a_soft_cap(device):
    def score(s, b, h, i, j, slopes):
        return torch.tanh(s / 5) * 5 + slopes[h] * (j - i)

    slopes, length = torch.tensor([0.25, 0.03], device=device), 384 if device == "cpu" else 2048
    mask = block_mask(window(140), length, length, device)
    check_attention(attend(score, mask), *operands(device, length, size=128, heads=2), slopes)


@pytest.mark.slow
@pytest.mark.parametrize("block", [64, 128, 256])
def test_documents_that_differ_along_the_batch(device, block):
    ids = torch.stack([torch.arange(300) // 90, torch.arange(300) // 200]).to(device)
    mask = block_mask(lambda b, h, i, j: ids[b, i] == ids[b, j], 300, 300, device, batch=2, BLOCK_SIZE=block)
    check_attention(attend(mask=mask), *operands(device, 300, batch=2))


@pytest.mark.slow
def test_captured_tensors_get_their_gradients(device):
    def score(s, b, h, i, j, slopes, table, bias, of_keys, factor):
        return s * factor[b] + slopes[h] * (j - i) + table[h, (i - j).clamp(-8, 8) + 8] + bias[i, j] + of_keys[j]

    shapes = (2,), (2, 17), (70, 90), (90,), (1,)
    # Beside eager's, the error of one or two float32 numbers would be a matter of luck.
    dtypes = [torch.bfloat16 if shape[-1] <= 2 else torch.float32 for shape in shapes]
    captured = [torch.rand(s, device=device).div(4).to(t).requires_grad_() for s, t in zip(shapes, dtypes, strict=True)]
    check_attention(attend(score, block_mask(causal, 70, 90, device)), *operands(device, 70, 90, heads=2), *captured)


def test_a_wholly_masked_row_gives_zero_and_the_log_sum_has_a_gradient(device):
    mask = block_mask(lambda b, h, i, j: (j < i - 3) & (i < 128), 140, 64, device)

    def fn(q, k, v):
        out, extra = flex_attention(q, k, v, block_mask=mask, return_aux=AuxRequest(lse=True))
        return out, extra.lse

    args = operands(device, 140, 64)
    check_attention(fn, *args)
    assert not fn(*args)[0][0, 0, :4].any()


@pytest.mark.slow
def test_the_least_float_as_a_score_gives_the_plain_mean(device):
    args = [t.detach() for t in operands(device, 64)]
    check_attention(attend(lambda s, b, h, i, j: torch.where(i < 5, torch.finfo(torch.bfloat16).min, s)), *args)


@pytest.mark.slow
@pytest.mark.parametrize("queries", [1, 5])
def test_few_queries_split_the_keys(device, queries):
    def fn(q, k, v):
        out, extra = flex_attention(q, k, v, block_mask=mask, return_aux=AuxRequest(lse=True, max_scores=q.is_cuda))
        return out, *extra

    mask = block_mask(lambda b, h, i, j: j < 900 + i, queries, 1100, device)
    (kernel,) = check_attention(fn, *(t.detach() for t in operands(device, queries, 1100, heads=2)))
    assert "split over" in kernel.source


@pytest.mark.slow
def test_views_of_one_projection_and_keys_that_a_batch_shares(device):
    def fn(joined, transposed):
        q, k, _ = joined.unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return flex_attention(q, k[:1], transposed.mT, block_mask=mask).transpose(1, 2), flex_attention(q, q, q)

    mask = block_mask(causal, 72, 72, device, batch=2)
    joined, transposed = (torch.randn(s, device=device).bfloat16() for s in ((2, 72, 384), (1, 2, 64, 72)))
    check_attention(fn, joined.requires_grad_(), transposed.requires_grad_())


@pytest.mark.slow
def test_one_graph_serves_all_lengths(device):
    def fn(q, k, v, mask):
        length = q.shape[2]
        return flex_attention(q, k, v, lambda s, b, h, i, j: s - (i - j).abs() / length, mask)

    ran = []
    compiled = torch.compile(fn, backend=logging_backend(ran), fullgraph=True, dynamic=True)
    for batch, length in ((3, 200), (4, 131)):
        args, mask = operands(device, length, batch=batch), block_mask(causal, length, length, device)
        ours = with_gradients(lambda *args, mask=mask: compiled(*args, mask), args)
        assert_as_close_as_eager(ours, lambda *args, mask=mask: fn(*args, mask), args)
    assert len(set(ran)) == 2 and len(attention_kernels(Report(ran[-2:]))) == 3


@pytest.mark.slow
def test_blocks_that_the_mask_does_not_list_are_never_read(device):
    q, k, v = (t.detach() for t in operands(device, 128, 384))
    k[:, :, 128:256] = v[:, :, 128:256] = torch.nan
    lists = torch.tensor([[[2]]], device=device).int(), torch.tensor([[[[2, 0, 1]]]], device=device).int()
    result = torch.compile(attend(mask=BlockMask.from_kv_blocks(*lists)), backend="fxfuser")(q, k, v)
    listed = [torch.cat([t[:, :, :128], t[:, :, 256:]], 2) for t in (k, v)]
    assert_as_close_as_eager([result], attend(), [q, *listed])


@pytest.mark.slow
def test_a_misaligned_operand_is_copied(device):
    memory, (_, k, v) = torch.randn(64 * 64 + 1, device=device).bfloat16(), operands(device, 64)
    compiled = torch.compile(attend(), backend="fxfuser")
    for q in (memory[:-1].view(1, 1, 64, 64), memory[1:].view(1, 1, 64, 64)):
        assert_as_close_as_eager(with_gradients(compiled, [q, k, v]), attend(), [q, k, v])


@pytest.mark.slow
def test_verify_and_the_bounds_check_pass(monkeypatch, device):
    monkeypatch.setenv("FXFUSER_VERIFY", "1")
    monkeypatch.setenv("FXFUSER_CHECK_BOUNDS", "1")
    slopes = torch.rand(2, device=device).div(8).bfloat16().requires_grad_()
    fn = attend(lambda s, b, h, i, j, slopes: s + slopes[h] * (j - i), block_mask(causal, 150, 150, device))
    assert len(check_attention(fn, *operands(device, 150, heads=2), slopes)) == 3


@pytest.mark.slow
def test_verify_finds_a_wrong_scale(monkeypatch, device):
    monkeypatch.setenv("FXFUSER_VERIFY", "1")
    monkeypatch.setattr("fxfuser.lowering.attention.kernels._LOG2_E", 1.6)
    with pytest.raises(fxfuser.VerificationError, match="attention_forward disagrees"):
        check_attention(attend(), *operands(device, 64))


@ON_A_GPU
@pytest.mark.parametrize(("queries", "keys", "size"), [(700, 700, 64), (333, 520, 128), (3, 2100, 80)])
def test_results_and_gradients_repeat_to_the_bit(device, queries, keys, size):
    args, ran = operands(device, queries, keys, size, batch=2, heads=4, key_heads=2), []
    fn = attend(mask=block_mask(lambda b, h, i, j: j <= i + keys - queries, queries, keys, device))
    compiled = torch.compile(fn, backend=logging_backend(ran), fullgraph=True)
    first = with_gradients(compiled, args)
    assert all(all(map(torch.equal, with_gradients(compiled, args), first)) for _ in range(3))
    assert len(attention_kernels(Report(ran[:2]))) == 3


@ON_A_GPU
def test_a_cuda_graph_replays_it_with_new_operands(device):
    fn = attend(mask=block_mask(window(100), 300, 300, device))
    compiled = torch.compile(fn, backend="fxfuser", mode="reduce-overhead")
    for _ in range(4):
        args = operands(device, 300, heads=2)
        with torch.profiler.profile() as profiler:
            ours = with_gradients(compiled, args)
        assert_as_close_as_eager(ours, fn, args)
    assert "cudaGraphLaunch" in [event.name for event in profiler.events()]


def test_float32_warns_of_its_cost(device):
    with pytest.warns(fxfuser.FallbackWarning, match="since its tensors are float32.* scores, of 0 MiB each"):
        fxfuser.core.warnings.warn_once.cache_clear()
        report = fxfuser.explain(attend(), *(t.detach() for t in operands(device, 16, dtype=torch.float32)))
    assert "it is not fused, since its tensors are float32" in str(report)
