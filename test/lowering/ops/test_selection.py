"""Ops that pick an element: arg-reductions and pooling."""

import pytest
import torch
import torch.nn.functional as F

from fxfuser.inspection.report import Report

from support import DTYPES, FLOATS, check, check_calls, edge_values, logging_backend, observe


def extremes(x):
    found = [(x.max(dim), x.min(dim, keepdim=True)) for dim in range(x.dim())]
    return found if x.dtype is torch.bool else [found, x.argmax(), x.argmin(), x.t().argmax(), x[:, :1].argmin(1)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_first_of_equals_wins(device, dtype):
    x = torch.randint(2 if dtype is torch.bool else 4, (20, 90), device=device).to(dtype)
    x[3], x[:, 0] = 0, 0
    check(extremes, x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_edge_values_are_ranked_as_in_eager(device, dtype):
    edges = edge_values(dtype).to(device)
    check(extremes, edges[torch.randint(len(edges), (200, 6), device=device)])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_zeros_of_both_signs_tie_and_keep_their_sign(device, dtype):
    x = torch.tensor([[-0.0, 0.0] * 4, [0.0, -0.0] * 4], dtype=dtype, device=device)
    check(lambda x: (x.max(1).indices, x.max(1).values.signbit(), x.min(1).values.signbit()), x)


def test_a_long_argmax_takes_one_pass(device):
    x = torch.randn(300_000, device=device)
    assert check(lambda x: (x * 2).argmax(), x, kernels=1).kernels[0].source.count("load(in0") == 1


POOLS = {
    "max": lambda x: [
        F.max_pool2d(x, 3, 2, 1, return_indices=True),
        F.max_pool2d(x, (2, 3), 1, dilation=2, ceil_mode=True),
    ],
    "max of a large window": lambda x: F.max_pool2d(x, 7, 3, 2, return_indices=True),
    "average": lambda x: [F.avg_pool2d(x, 3, 2, 1, ceil, counts) for ceil in (False, True) for counts in (False, True)],
    "adaptive": lambda x: [
        F.adaptive_avg_pool2d(x, (5, 7)),
        F.adaptive_max_pool2d(x, (4, 3)),
        F.adaptive_avg_pool2d(x, 20),
    ],
    "three dimensions": lambda x: [
        F.max_pool3d(x.contiguous(), 2),
        F.avg_pool3d(x.contiguous(), (2, 3, 2), divisor_override=5),
    ],
    "upsampling": lambda x: [F.interpolate(x, scale_factor=1.5, mode=mode) for mode in ("nearest", "bilinear")],
    "padding": lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")],
}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("name", POOLS)
@pytest.mark.slow
def test_images_forward_and_backward(device, name, memory_format):
    x = torch.randn(2, 4, 12, 14, device=device).to(memory_format=memory_format).requires_grad_()
    if (name, device, memory_format) != ("average", "cuda", torch.channels_last):
        check_calls(POOLS[name], [(x,)], dynamic=False)
        return
    # Eager's own gradient is wrong here (pytorch/pytorch#188344), so the reference is the CPU's.
    ran = []
    actual = observe(torch.compile(POOLS[name], backend=logging_backend(ran)), [x])
    torch.testing.assert_close(actual, observe(POOLS[name], [x.detach().cpu().requires_grad_()]), check_device=False)
    assert len(ran) == 2 and not Report(ran).fallbacks


def test_max_pooling_over_ties_nan_and_minus_infinity(device):
    x = torch.randint(3, (1, 3, 8, 8), device=device).float()
    x[0, 0], x[0, 1, 2, 2:4] = -torch.inf, torch.nan
    check(POOLS["max"], x)
