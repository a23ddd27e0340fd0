"""The forms in which quantized weights are published: int32 words, float8, and a `cat` of several."""

import pytest
import torch
import torch.nn.functional as F

from fxfuser.lowering.schedules.configuration import Configuration

from matmul_support import codes, force, has_wgmma, powers_of_two, prefer_wgmma
from support import check, whole_numbers

EXACT = {"rtol": 0, "atol": 0}
M, N, K, GROUP = 3, 96, 256, 64
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
pytestmark = pytest.mark.usefixtures("eager_sums_in_float32")


def words(*shape, device):
    return torch.randint(-(2**31), 2**31, shape, device=device, dtype=torch.int32)


def fields(packed, shifts, dim=-1, bits=4):
    """The fields of each word, one after another along `dim`."""
    spread = packed[..., None] >> shifts if dim == -1 else packed[:, None] >> shifts[:, None]
    return (spread.to(torch.int8 if bits == 4 else torch.int16) & (1 << bits) - 1).flatten(dim % 2, dim % 2 + 1)


def in_groups(levels, zeros, scales):
    return (scales[:, None] * (levels.unflatten(0, (len(scales), -1)) - zeros[:, None])).flatten(0, 1)


def gptq(x, packed, zeros, scales, shifts):
    """Eight columns to a word, in `[K / 8, N]`. The zero points are packed along `n`, and are stored less one."""
    return x @ in_groups(fields(packed, shifts, 0), fields(zeros, shifts) + 1, scales)


def awq(x, packed, zeros, scales, shifts):
    """Eight rows to a word, in `[K, N / 8]`, and in an order of their own."""
    shifts = torch.arange(0, 32, 4, device=x.device)
    order = torch.arange(scales.shape[1], dtype=torch.int32, device=x.device).view(-1, 8)[:, AWQ_ORDER].view(-1)
    return x @ in_groups(fields(packed, shifts)[:, order], fields(zeros, shifts)[:, order], scales)


def awq_by_shifts(x, packed, zeros, scales, shifts):
    return x @ in_groups(fields(packed, shifts.flip(0)), fields(zeros, shifts.flip(0)), scales)


def by_rows(x, packed, zeros, scales, shifts):
    """Eight columns to a word, in `[N, K / 8]`, with no zero points."""
    levels = (fields(packed, torch.arange(0, 32, 4, device=x.device)) - 8).float()
    return F.linear(x, (levels.unflatten(1, (len(scales), -1)) * scales.t()[..., None]).flatten(1).to(x.dtype))


def gptq_of_bytes(x, packed, zeros, scales, shifts):
    return x @ in_groups(fields(packed, 2 * shifts[:4], 0, bits=8), fields(zeros, shifts), scales)


SHAPES = {
    gptq: lambda n, k: (k // 8, n),
    awq: lambda n, k: (k, n // 8),
    awq_by_shifts: lambda n, k: (k, n // 8),
    by_rows: lambda n, k: (n, k // 8),
    gptq_of_bytes: lambda n, k: (k // 4, n),
}
forms = pytest.mark.parametrize("form", SHAPES, ids=lambda form: form.__name__)


def operands(form, device, m=M, n=N, k=K, dtype=torch.bfloat16):
    return (
        whole_numbers(m, k, device=device, dtype=dtype),
        words(*SHAPES[form](n, k), device=device),
        words(k // GROUP, n // 8, device=device),
        powers_of_two(k // GROUP, n, device=device, dtype=dtype),
        torch.arange(0, 32, 4, dtype=torch.int32, device=device),
    )


def only_kernel(fn, *args):
    (kernel,) = check(fn, *args, kernels=1, **EXACT).kernels
    assert kernel.name.startswith("matmul"), kernel.source
    return kernel


@forms
@pytest.mark.parametrize(("m", "k", "dtype"), [(M, K, torch.bfloat16), (40, 320, torch.float16)], ids=str)
def test_words_are_unpacked_in_the_kernel(device, form, m, k, dtype):
    kernel = only_kernel(form, *operands(form, device, m, N, k, dtype))
    assert kernel.bytes_written == m * N * 2 and kernel.bytes_read < N * k + 4 * m * k + 2048


@pytest.mark.parametrize("form", [gptq, awq])
def test_words_in_the_smallest_tile_with_split_k(monkeypatch, device, form):
    force(monkeypatch, Configuration(4, 16, 256, 2, 2, 2, splits=2))
    only_kernel(form, *operands(form, device, k=1024))


@pytest.mark.parametrize("form", [gptq, awq])
def test_a_gated_unit_of_words_is_one_kernel(device, form):
    x, *first = operands(form, device)
    only_kernel(lambda x, *w: form(x, *w[:4]).relu() * form(x, *w[4:]), x, *first, *operands(form, device)[1:])


def test_scales_that_an_index_picks_are_left_to_a_kernel_of_their_own():
    def reordered(x, packed, zeros, scales, shifts, groups):
        return x @ (scales[groups] * (fields(packed, shifts, 0) - fields(zeros, shifts)[groups]))

    args = *operands(gptq, "cpu"), torch.randint(K // GROUP, (K,))
    assert "too large to be its scales" in str(check(reordered, *args, fallbacks=["aten.mm.default"], **EXACT))


@pytest.mark.parametrize("rows", [M, 40])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_weights(monkeypatch, device, dtype, rows):
    prefer_wgmma(monkeypatch)
    x = whole_numbers(rows, K, device=device, dtype=torch.bfloat16)
    weight, scale = (whole_numbers(N, K, device=device) / 4).to(dtype), powers_of_two(N, 1, device=device)
    kernel = only_kernel(lambda x, w, s: F.linear(x, w.to(x.dtype) * s), x, weight, scale)
    assert ("wgmma" in kernel.source) == (rows > 16 and has_wgmma(device))


def test_float8_weights_in_blocks_with_a_scale_each(device):
    def blockwise(x, weight, scale):
        blocks = weight.float().view(3, 32, 2, 128) * scale[:, None, :, None]
        return F.linear(x, blocks.view(N, K).to(x.dtype))

    x, weight = whole_numbers(M, K, device=device, dtype=torch.bfloat16), whole_numbers(N, K, device=device)
    only_kernel(blockwise, x, weight.to(torch.float8_e4m3fn), powers_of_two(3, 2, device=device, dtype=torch.float32))


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("kind", ["int8", "dense"])
def test_a_cat_of_weights_is_never_made(device, kind, is_split):
    widths = [48, 16, 32] if kind == "int8" else [384, 256, 256]

    def joined(x, bias, scale, *weights):
        y = F.linear(x, torch.cat(weights).to(x.dtype), bias) * scale
        return [part + k for k, part in enumerate(y.split(widths, 1))] if is_split else y

    x, bias = (whole_numbers(*shape, device=device, dtype=torch.bfloat16) for shape in ((M, K), (sum(widths),)))
    weights = [codes(n, K, device=device).to(torch.int8 if kind == "int8" else x.dtype) for n in widths]
    kernel = only_kernel(joined, x, bias, powers_of_two(sum(widths), device=device), *weights)
    assert kernel.bytes_written == 2 * M * sum(widths)


def test_a_cat_of_words_and_of_their_scales(device):
    def joined(x, shifts, *tensors):
        return gptq(x, *(torch.cat(pair, 1) for pair in zip(tensors[:3], tensors[3:], strict=True)), shifts)

    (x, *first, shifts), second = operands(gptq, device), operands(gptq, device, n=32)[1:4]
    only_kernel(joined, x, shifts, *first, *second)
