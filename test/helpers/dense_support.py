"""Layers with dense matmuls, and ways to have them fuse at any size and in one configuration."""

import pytest
import torch
import torch.nn.functional as F

from fxfuser.lowering import dense_variants, rules
from fxfuser.lowering.schedules.dense import candidates
from fxfuser.lowering.timing import Estimate

from support import whole_numbers


def needs_hopper(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90 GPU")


def always_fuse(monkeypatch, shape=None):
    """Makes cuBLAS seem slow and our kernel free, so that small matmuls fuse too. `shape` is the only candidate."""
    for module in (rules, dense_variants):
        monkeypatch.setattr(module, "library_microseconds", lambda *_: 10.0)
        monkeypatch.setattr(module, "estimate_dense", lambda *_: Estimate(0.0, 0.0, 0.0, 0.0))
    if shape:
        monkeypatch.setattr(candidates, "CANDIDATES", (shape,))


def fused_kernels(report):
    return [kernel for kernel in report.kernels if kernel.name.startswith("wgmma_")]


def quarters(device, *shapes, dtype=torch.bfloat16):
    """Tensors of small multiples of a quarter. Their products' sums are exact in any order."""
    return [whole_numbers(*shape, device=device, dtype=dtype) / 4 for shape in shapes]


def gelu_layer(x, w, bias):
    y = F.linear(x, w, bias)
    return F.gelu(y, approximate="tanh"), y


def swiglu(x, gate, up):
    a, b = F.linear(x, gate), F.linear(x, up)
    return F.silu(a) * b, a, b


def gelu_backward(gradient, w, saved):
    inner = torch.ops.aten.gelu_backward(gradient @ w, saved)
    return inner, inner.sum(0)
