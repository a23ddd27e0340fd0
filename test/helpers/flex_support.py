"""Score and mask functions for `flex_attention`, and a check of it against float64."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from fxfuser.inspection.report import Report

from support import layout, logging_backend, plan_for, tensors
from target_support import TARGETS

BF16 = torch.bfloat16


def use_route(monkeypatch, device, route):
    """Plans for sm_90, or for an older GPU. Lets torch take a backward on the CPU, which it otherwise refuses."""
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    if route == "wgmma" and device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90 GPU")
    if route != "wgmma":
        plan_for(monkeypatch, TARGETS["sm_86"])


def causal(b, h, i, j):
    return j <= i


def window(size):
    return lambda b, h, i, j: (j <= i) & (i - j < size)


def block_mask(mask, queries, keys, device, batch=None, heads=None, **options):
    return create_block_mask(mask, batch, heads, queries, keys, device, **options)


def operands(device, queries, keys=None, size=64, batch=1, heads=1, key_heads=None, value_size=None, dtype=BF16):
    keys, key_heads = keys or queries, key_heads or heads
    shapes = (heads, queries, size), (key_heads, keys, size), (key_heads, keys, value_size or size)
    return [torch.randn(batch, *shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def attend(score=None, mask=None, **options):
    """A function of q, k, v and then the tensors that `score` takes after its own five arguments."""

    def fn(q, k, v, *captured):
        modify = score and (lambda s, b, h, i, j: score(s, b, h, i, j, *captured))
        return flex_attention(q, k, v, modify, mask, enable_gqa=True, **options)

    return fn


def with_gradients(fn, args, widen=False):
    def leaf(t):
        wide = t.detach().double() if widen and t.is_floating_point() else t.detach()
        return wide.requires_grad_(t.requires_grad)

    args, generator = [*map(leaf, args)], torch.Generator().manual_seed(0)
    results = tensors(fn(*args))
    roots, leaves = [t for t in results if t.requires_grad], [t for t in args if t.requires_grad]
    seeds = [torch.randn(t.shape, generator=generator).to(BF16).to(t) for t in roots]
    return [*results, *(torch.autograd.grad(roots, leaves, seeds) if roots else ())]


def assert_as_close_as_eager(ours, fn, args):
    """Holds each tensor to twice eager's distance from float64, or to one rounding of its largest element."""
    eagers, exact = with_gradients(fn, args), with_gradients(fn, args, widen=True)
    for k, (actual, eager, wide) in enumerate(zip(ours, eagers, exact, strict=True)):
        assert (actual.shape, actual.dtype, layout(actual)) == (eager.shape, eager.dtype, layout(eager)), k
        is_finite = eager.isfinite()
        torch.testing.assert_close(actual[~is_finite], eager[~is_finite], equal_nan=True)
        error, eagers_error = ((t.double() - wide)[is_finite].norm() for t in (actual, eager))
        least = torch.finfo(actual.dtype).eps * 4 * wide[is_finite].abs().max()
        assert error <= max(2 * eagers_error, least), (k, error, eagers_error)


def check_attention(fn, *args, dynamic=False):
    """Holds results and gradients to eager's, and gives the attention kernels that ran."""
    ran = []
    compiled = torch.compile(fn, backend=logging_backend(ran), fullgraph=True, dynamic=dynamic)
    assert_as_close_as_eager(with_gradients(compiled, args), fn, args)
    return attention_kernels(Report(ran))


def attention_kernels(report):
    assert not any("attention" in op for op in report.fallbacks), str(report)
    return [kernel for kernel in report.kernels if kernel.name.startswith("attention_")]
