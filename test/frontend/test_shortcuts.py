"""Calls at which eager takes a shortcut, or picks other strides than torch's tracing does."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from fxfuser.frontend.strides import EagerStrides

from support import check, check_calls, layout, run_compiled

aten = torch.ops.aten

INACTIVE = [
    lambda x: F.dropout(x, 0.0),
    lambda x: F.dropout(input=x, training=False),
    lambda x: torch.dropout(x, 0.3, train=False),
    lambda x: aten.dropout.default(x, 0.3, False),
    lambda x: F.dropout(x, 0.3, False, inplace=True),
    lambda x: F.dropout1d(x[0], 0.3, False),
    lambda x: F.dropout2d(x, 0.0),
    lambda x: F.dropout3d(x, 0.3, False),
    lambda x: F.alpha_dropout(x, 0.3),
    lambda x: F.feature_alpha_dropout(x, 0.0, True),
    torch.nn.Dropout().eval(),
]


def test_each_inactive_dropout_gives_its_operand(device):
    def fn(x):
        return [dropout(x).add_(1) for dropout in INACTIVE], x * 2

    check(fn, torch.randn(2, 3, 4, 5, device=device))


def test_an_inactive_dropout_in_a_checkpoint(device):
    def body(t):
        y = t * 2
        F.dropout(y, 0.0).sin_()
        return y

    x = torch.rand(8, device=device, requires_grad=True)
    check_calls(lambda x: checkpoint(body, x, use_reentrant=False), [[x]], dynamic=False)


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="later versions refuse this branch, in eager too")
def test_a_branch_may_return_an_inactive_dropout_of_its_operand(device):
    def fn(x):
        return torch.cond(x.sum() > 0, lambda t: F.dropout(t, 0.0), torch.neg, [x]) + 1

    check(fn, torch.rand(8, device=device))


def test_dropping_everything_keeps_nan(device):
    check(lambda x: 1 / F.dropout(x, 1.0), torch.tensor([1, -1, torch.inf, torch.nan], device=device), kernels=1)


RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3, "nearest": 2, "nearest-exact": 2}


@pytest.mark.parametrize("mode", RANKS)
def test_an_interpolation_that_changes_no_size_is_a_copy(device, mode):
    def fn(x):
        return F.interpolate(x, scale_factor=1.19, mode=mode), F.interpolate(x, x.shape[2:], mode=mode)

    x = torch.randn(2, 3, *[5] * RANKS[mode], device=device)
    x.view(-1)[7] = torch.inf
    results, report = run_compiled(fn, x.requires_grad_())
    gradient = torch.randn_like(x)
    expected = [x, x, gradient]
    torch.testing.assert_close([*results, *torch.autograd.grad(results[0], x, gradient)], expected, rtol=0, atol=0)
    assert report.kernels and not report.fallbacks and results[0].data_ptr() != x.data_ptr()


NEAREST = {
    "rows": lambda x: F.interpolate(x, None, (1.15, 2.5)),
    "columns": lambda x: F.interpolate(x, scale_factor=(0.5, 1.3)),
    "op": lambda x: aten.upsample_nearest2d(x, [6, 7], 1.15, 2.5),
}


@pytest.mark.parametrize(("name", "dynamic"), [("rows", False), ("columns", False), ("op", False), ("rows", True)])
def test_nearest_interpolation_leaves_alone_an_axis_that_keeps_its_size(device, name, dynamic):
    x = torch.randn(2, 4, 6, 3, device=device).contiguous(memory_format=torch.channels_last).requires_grad_()
    calls = [[x], [torch.cat([x, x], 2).detach().requires_grad_()]] if dynamic else [[x]]
    report = check_calls(NEAREST[name], calls, dynamic=dynamic, graphs=None, fallbacks=None)
    assert report.kernels and all("backward" in op for op in report.fallbacks)


def test_the_exact_nearest_mode_does_so_too_as_on_cuda(device):
    x = torch.randn(2, 4, 6, 3, device=device)
    result, report = run_compiled(lambda x: F.interpolate(x, scale_factor=(0.5, 1.3), mode="nearest-exact"), x)
    assert torch.equal(result, x[:, :, 1::2]) and report.kernels and not report.fallbacks


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [*RANKS, "area"])
def test_interpolation_by_factors_near_one_is_cudas(mode):
    def fn(*xs):
        factors = (itertools.product([1.15, 1.5], repeat=x.dim() - 2) for x in xs)
        return [F.interpolate(x, None, each, mode) for x, some in zip(xs, factors, strict=True) for each in some]

    ranks = [RANKS[mode]] if "linear" in mode or mode == "bicubic" else [1, 2, 3]
    args = [torch.randn(2, 3, *[6] * rank, device="cuda", requires_grad=True) for rank in ranks]
    assert check_calls(fn, [args], dynamic=False, fallbacks=None, rtol=1e-5, atol=1e-4).kernels


def test_an_augmented_assignment_writes_only_its_slice(device):
    def fn(x, y):
        x[60:] += 1
        y[1:3, 2] *= 2

    report = check(fn, *(torch.randn(64, 8, device=device) for _ in range(2)))
    assert sum(kernel.bytes_written for kernel in report.kernels) == (4 * 8 + 2) * 4


def test_an_augmented_assignment_through_indices_is_kept(device):
    def fn(x, rows):
        x[rows] += 1
        y = x.sin()
        y[1:] *= 2
        return y

    check(fn, torch.randn(6, 8, device=device), torch.tensor([4, 1], device=device))


def shuffled(tensor, rng):
    """`tensor` with its dimensions in a random order in memory."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.dim())])


def test_indexing_is_traced_with_eagers_strides(device):
    rng = random.Random(0)
    for _ in range(150):
        x = shuffled(torch.zeros([rng.choice([1, 2, 3, 4]) for _ in range(rng.randint(1, 4))], device=device), rng)
        dims = rng.sample(range(x.dim()), rng.randint(1, min(2, x.dim())))
        shapes = (rng.choice([(2, 3), (2, 3), (4, 2, 3), (4, 1, 3), (2, 1), (3,)]) for _ in dims)
        dtype = rng.choice([torch.int64, torch.int32])
        tensors = [shuffled(torch.zeros(shape, dtype=dtype, device=device), rng) for shape in shapes]

        def fn(x, tensors, dims=dims):
            return aten.index(x, [tensors[dims.index(dim)] if dim in dims else None for dim in range(max(dims) + 1)])

        with FakeTensorMode() as mode:
            fakes = mode.from_tensor(x), [*map(mode.from_tensor, tensors)]
            with EagerStrides():
                traced = fn(*fakes)
        assert layout(traced) == layout(fn(x, tensors)), [(t.shape, t.stride()) for t in (x, *tensors)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_reshape_after_indexing_by_a_permuted_index(device, dynamic):
    def fn(table, index):
        rows = table[:, index]
        return rows, rows.reshape(-1), table[index]

    index = torch.randint(5, (2, 3, 4), device=device).permute(2, 0, 1)
    check_calls(fn, [[torch.randn(6, 5, device=device, requires_grad=True), index]], dynamic=dynamic)


def test_other_ops_give_eagers_strides_for_permuted_operands(device):
    def fn(a, b, c):
        ops = torch.logaddexp, torch.logical_and, torch.logical_xor, torch.heaviside, torch.copysign, torch.xlogy
        results = [op(a, b) for op in ops] + [c.xlogy(b[0]), c // b, 2**c, torch.ldexp(a, b)]
        results += [F.interpolate(c, scale_factor=2), torch.normal(c, 0.0)]
        return results, [result.reshape(-1) for result in results]

    a, b, c = (torch.rand(shape, device=device) + 1 for shape in [(3, 1, 4), (1, 3, 4), (5, 3, 4)])
    check(fn, a.permute(2, 1, 0), b.permute(0, 2, 1), c.permute(0, 2, 1)[:4].permute(1, 0, 2), fallbacks=None)


@pytest.mark.parametrize(("training", "is_affine"), [(True, False), (True, True), (False, False)])
def test_batch_norm_keeps_eagers_strides_for_innermost_channels(device, training, is_affine):
    def fn(x, mean, variance, *affine):
        y = F.batch_norm(x.transpose(1, 2), mean, variance, *affine, training=training)
        return y, y.transpose(1, 2).reshape(-1)

    vectors = [torch.rand(6, device=device) + 0.5 for _ in range(4 if is_affine else 2)]
    x = torch.randn(4, 5, 6, device=device, requires_grad=True)
    check_calls(fn, [[x, *vectors]], dynamic=False, rtol=1e-4, atol=1e-4)


SUBGRAPHS = {
    "checkpoint": lambda body, x: checkpoint(body, x, use_reentrant=False),
    "region": lambda body, x: body(x),
    "nested": lambda body, x: checkpoint(lambda t: checkpoint(body, t, use_reentrant=False), x, use_reentrant=False),
}


@pytest.mark.parametrize("kind", SUBGRAPHS)
def test_workarounds_reach_subgraphs(device, kind):
    def body(t):
        return (t.t() + 1).triu_(), t.reshape(-1)

    def fn(x):
        x.neg_()
        return SUBGRAPHS[kind](called, x)

    called = torch.compiler.nested_compile_region(body) if kind == "region" else body
    check(fn, torch.randn(4, 6, device=device)[:, :3])
