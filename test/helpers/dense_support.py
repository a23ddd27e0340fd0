"""Ways to have dense matmuls fuse at any size, and in one configuration."""

import pytest
import torch

from fxfuser.lowering import dense_variants, rules
from fxfuser.lowering.schedules.dense import candidates
from fxfuser.lowering.timing import Estimate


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
