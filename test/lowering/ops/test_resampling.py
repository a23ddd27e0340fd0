"""Interpolation and padding, whose backwards are gathers."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fxfuser.custom_ops.resampling import MODES, RESAMPLE, RESAMPLE_BACKWARD
from fxfuser.lowering.ir.index import Index, Var
from fxfuser.lowering.loops.traffic import evaluate
from fxfuser.lowering.ops.resampling import _Axis

from support import check, check_calls, whole_numbers

NEAR = {"rtol": 2e-5, "atol": 2e-5}


def trained(*shape, device, dtype=torch.float32):
    return torch.randn(*shape, device=device, dtype=dtype, requires_grad=True)


def assert_gathers(report):
    assert "backward" in str(report) and not any("scatter(" in kernel.source for kernel in report.kernels)


@pytest.mark.parametrize(
    ("mode", "shape", "options"),
    [
        ("nearest", (5, 6), {"scale_factor": (2, 3)}),
        ("nearest", (3, 4, 9), {"size": (7, 4, 4)}),
        ("nearest-exact", (9,), {"scale_factor": 2.5}),
        ("linear", (3,), {"scale_factor": 40}),
        ("linear", (1,), {"size": 5, "align_corners": True}),
        ("bilinear", (6, 7), {"scale_factor": (4, 1.7)}),
        ("bilinear", (6, 7), {"size": (1, 16), "align_corners": True}),
        ("bilinear", (11, 7), {"scale_factor": (0.3, 1.7), "recompute_scale_factor": True}),
        ("trilinear", (2, 3, 4), {"scale_factor": 2}),
        ("bicubic", (2, 7), {"scale_factor": (2, 0.6)}),
        ("bicubic", (4, 5), {"size": (9, 7), "align_corners": True}),
    ],
    ids=str,
)
def test_interpolation(device, mode, shape, options):
    calls = [(trained(2, 3, *shape, device=device),)]
    assert_gathers(check_calls(lambda x: F.interpolate(x, mode=mode, **options), calls, dynamic=False, **NEAR))


@pytest.mark.parametrize("by", ["factor", "size"])
def test_symbolic_sizes(device, by):
    def fn(x, model):
        options = {"scale_factor": 2} if by == "factor" else {"size": model.shape, "align_corners": True}
        return F.interpolate(x, mode="bilinear", **options)

    shapes = [((4, 5), (9, 11)), ((7, 6), (3, 40))]
    calls = [(trained(2, 3, *old, device=device), torch.empty(new, device=device)) for old, new in shapes]
    assert_gathers(check_calls(fn, calls, **NEAR))


def test_channels_last_in_sixteen_bits_is_rounded_once(device):
    x = whole_numbers(2, 8, 3, 4, device=device, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    seed, found = whole_numbers(2, 8, 12, 16, device=device), []

    def fn(x):
        return F.interpolate(x, scale_factor=4, mode="bilinear")

    for run, given in ((torch.compile(fn, backend="fxfuser"), x), (fn, x.float())):
        result = run(given.requires_grad_())
        assert result.is_contiguous(memory_format=torch.channels_last)
        found.append([t.bfloat16() for t in (result, *torch.autograd.grad(result, given, seed.to(given)))])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_an_infinity_reaches_only_its_neighbours(device):
    x, seed = torch.ones(1, 1, 9, device=device), torch.ones(1, 1, 22, device=device)
    x[0, 0, 4] = seed[0, 0, 11] = torch.inf

    def both(fn):
        result = fn(x.requires_grad_())
        return result, torch.autograd.grad(result, x, seed)

    def fn(x):
        return F.interpolate(x, 22, mode="linear")

    torch.testing.assert_close(both(torch.compile(fn, backend="fxfuser")), both(fn), equal_nan=True)


def test_transforms_and_other_functions(device):
    def fn(x):
        mapped = torch.vmap(lambda image: F.interpolate(image[None], scale_factor=2, mode="bilinear"))(x)
        return mapped, F.upsample_bilinear(x, scale_factor=2), F.upsample_nearest(x, (5, 9))

    check_calls(fn, [(trained(2, 3, 4, 5, device=device),)], dynamic=False, **NEAR)


@pytest.mark.parametrize("mode", MODES)
def test_the_ops_give_the_same_in_pytorch(device, mode):
    def fn(x):
        return RESAMPLE(x, 2, 10, mode, False, 2.5), RESAMPLE_BACKWARD(x, 3, 3, mode, mode == "linear", None)

    check(fn, torch.randn(2, 3, 4, 7, device=device), **NEAR)


@pytest.mark.parametrize("mode", MODES)
def test_the_backward_visits_every_output_that_reads_an_input(mode):
    """PyTorch itself says which inputs have a weight in each output."""
    factors = [0.25, 0.3, 1 / 3, 0.75, 1.0, 1.19, 1.5, 2.0, 3.0, 3.7, 8.0]
    settings = [(n, int(n * f), given) for n in (1, 2, 7, 100) for f in factors for given in (f, None) if n * f >= 1]
    for (inputs, outputs, factor), align in itertools.product(settings, {False, not mode.startswith("nearest")}):
        if inputs == outputs or (outputs == 2 * inputs and Fraction(factor or 2) != 2):
            continue  # PyTorch's CPU kernels take shortcuts here.
        reads = RESAMPLE(torch.eye(inputs)[None], 2, outputs, mode, align, factor)[0]
        at = Var("at", inputs)
        first, count = _Axis(inputs, outputs, mode, align, factor).readers(Index.of(at))
        which, reader = reads.nonzero().t().numpy()
        steps = reader - np.asarray(evaluate(first, {at: which}))
        assert steps.min() >= 0 and steps.max() < count, (inputs, outputs, factor, align)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("padding", [(2, 5), (5, -2), (-1, 0, 3, 1), (1, 1, 0, 2, 1, 2)], ids=str)
def test_padding(device, mode, padding):
    shapes = [(2, 3, *sizes[-len(padding) // 2 :]) for sizes in ((4, 5, 6), (5, 7, 9))]
    calls = [(trained(*shape, device=device),) for shape in shapes[: 1 + (len(padding) < 6)]]
    assert_gathers(check_calls(lambda x: F.pad(x, padding, mode), calls, dynamic=len(calls) > 1, graphs=None))
