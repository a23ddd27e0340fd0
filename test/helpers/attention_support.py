"""Ways to write attention, and a check of compiled attention against float64, beside eager."""

import math

import pytest
import torch
import torch.nn.functional as F

from fxfuser.inspection.report import Report

from support import layout, logging_backend, tensors

BF16, INF = torch.bfloat16, math.inf
B, H, L, D = 2, 4, 40, 16
SCALE = D**-0.5
SDPA, OURS, UNFUSED = (
    "attention runs in a fused kernel of SDPA: ",
    "attention runs in our kernels: ",
    "attention is not fused: ",
)


def quick(table, *names):
    """The names in `table`, of which all but `names` are marked slow."""
    return [name if name in names else pytest.param(name, marks=pytest.mark.slow) for name in table]


def operands(device, batch=B, heads=H, queries=L, keys=None, size=D, key_heads=None, dtype=BF16):
    """Queries, keys and values, laid out as a linear layer gives them."""
    shapes = (queries, heads), *[(keys or queries, key_heads or heads)] * 2
    made = (torch.randn(batch, *shape, size, device=device).to(dtype).transpose(1, 2) for shape in shapes)
    return [tensor.requires_grad_() for tensor in made]


def weighted(scores, v):
    return scores.softmax(-1) @ v


def lower(q, k=None, diagonal=0):
    return torch.ones(q.shape[-2], (q if k is None else k).shape[-2], dtype=torch.bool, device=q.device).tril(diagonal)


def lag(q, k=None):
    """How far each key is behind each query."""
    queries, keys = (torch.arange(x.shape[-2], device=q.device) for x in (q, q if k is None else k))
    return queries[:, None] - keys


def repeated(x, times):
    batch, heads, length, size = x.shape
    return x[:, :, None].expand(batch, heads, times, length, size).reshape(batch, heads * times, length, size)


def sdpa(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, k, v, mask, **options)


def with_gradients(fn, args, dtype=None):
    """The results of `fn`, and the gradients of `args`. With a `dtype`, floats are cast to that first."""

    def leaf(x):
        cast = x.detach().to(dtype) if dtype and x.is_floating_point() else x.detach()
        return cast.requires_grad_(x.requires_grad)

    args, generator = [leaf(x) if isinstance(x, torch.Tensor) else x for x in args], torch.Generator().manual_seed(0)
    results = tensors(fn(*args))
    roots, leaves = ([x for x in group if x.requires_grad] for group in (results, tensors(args)))
    seeds = [torch.randn(x.shape, generator=generator).to(BF16).to(x) for x in roots]
    return results, [*(torch.autograd.grad(roots, leaves, seeds, materialize_grads=True) if roots else ())]


def assert_as_close_as_eager(ours, eagers, exact):
    """Holds each tensor to eager's NaNs, and to twice eager's distance from float64."""
    for k, (actual, eager, wide) in enumerate(zip(ours, eagers, exact, strict=True)):
        assert (actual.shape, actual.dtype) == (eager.shape, eager.dtype), k
        assert torch.equal(actual.isfinite(), eager.isfinite()) and torch.equal(actual.isnan(), eager.isnan()), k
        error, eagers_error = ((x.double() - wide)[eager.isfinite()].norm() for x in (actual, eager))
        assert error <= 2 * eagers_error, (k, error, eagers_error)


def routes_of(report):
    reasons = (reason for partition in report.partitions for reason in partition.reasons)
    return [reason for reason in reasons if reason.startswith((SDPA, OURS, UNFUSED))]


def check_attention(fn, *calls, dynamic=False, exact=None, **options):
    """Holds results, strides and gradients to eager's for each list of arguments. Gives the last call's report."""
    ran, graphs = [], set()
    torch.compiler.reset()
    compiled = torch.compile(fn, backend=logging_backend(ran, **options), fullgraph=True, dynamic=dynamic)
    for args in calls:
        ran.clear()
        ours, eagers = with_gradients(compiled, args), with_gradients(fn, args)
        wide = with_gradients(exact or fn, args, torch.float64)
        assert_as_close_as_eager(*([*results, *gradients] for results, gradients in (ours, eagers, wide)))
        assert [*map(layout, ours[0])] == [*map(layout, eagers[0])]
        graphs.add(ran[0])
    assert len(graphs) == 1
    return Report(ran)


def assert_route(report, *expected):
    """Each attention's line in `explain` starts as expected, and no scores are stored unless one says so."""
    routes = routes_of(report)
    assert len(routes) == len(expected) and all(map(str.startswith, routes, expected)), str(report)
    has_softmax = any("exp(" in kernel.source for kernel in report.kernels if not kernel.name.startswith("attention"))
    assert not has_softmax or any(route.startswith(UNFUSED) for route in routes), str(report)
