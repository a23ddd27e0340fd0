"""A mask's layout must not send attention to the math path."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from support import check_calls

MASKS = {
    "repeated along the keys": lambda bias: (bias[0, :, :1] > -9).expand(2, 1, 8, 8),
    "a transposed bias": lambda bias: bias.permute(2, 0, 1)[:3],
    "three dimensions": lambda bias: bias[:3],
    "a transposed bias repeated for the batch": lambda bias: bias.permute(2, 0, 1)[:3].expand(2, 3, 8, 8),
}


def arguments(device):
    q, k, v = (torch.randn(2, 8, 3, 16, device=device).transpose(1, 2).requires_grad_() for _ in range(3))
    return [q, k, v, torch.randn(8, 8, 8, device=device)]


def is_fused(report):
    return any("scaled_dot_product" in op for op in report.fallbacks) and "aten.bmm.default" not in report.fallbacks


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_is_fused_and_keeps_eagers_strides(mask, dynamic, device):
    def fn(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=MASKS[mask](bias)) + 1

    assert is_fused(check_calls(fn, [arguments(device)], dynamic=dynamic, fallbacks=None))


@pytest.mark.parametrize("mask", [name for name in MASKS if "bias" in name])
def test_a_bias_gets_its_gradient(mask, device):
    def fn(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, MASKS[mask](bias)) + 1

    *operands, bias = arguments(device)
    report = check_calls(fn, [[*operands, bias.requires_grad_()]], dynamic=False, fallbacks=None)
    assert is_fused(report) == (device == "cuda")  # The CPU's fused kernel has no gradient for a mask.


@pytest.mark.gpu
def test_the_users_choice_of_the_math_path_stands():
    def fn(q, k, v, bias):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v, MASKS["a transposed bias"](bias))

    assert not is_fused(check_calls(fn, [arguments("cuda")], dynamic=False, fallbacks=None))


@pytest.mark.gpu
def test_eager_random_keeps_the_math_paths_dropout():
    def fn(q, k, v, bias):
        torch.manual_seed(0)
        return F.scaled_dot_product_attention(q, k, v, MASKS["a transposed bias"](bias), dropout_p=0.5)

    args = arguments("cuda")
    torch.testing.assert_close(torch.compile(fn, backend="fxfuser", options={"eager_random": True})(*args), fn(*args))
