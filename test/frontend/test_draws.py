"""Random ops draw eager's numbers, once, whatever is saved, recomputed or left unused."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fxfuser.inspection.report import Report

from support import logging_backend, observe, run_compiled


def budget(fraction):
    return torch._functorch.config.patch(activation_memory_budget=fraction)


def assert_same_stream(fn, *args):
    """Two calls give eager's results and gradients, and leave the generator where eager does."""
    ran, outcomes = [], []
    compiled = torch.compile(fn, backend=logging_backend(ran, eager_random=True), fullgraph=True)
    for run in (compiled, fn):
        for seed in (3, 4):
            torch.manual_seed(seed)
            outcomes.append((observe(run, args), torch.rand(4, device=args[0].device)))
    torch.testing.assert_close(outcomes[:2], outcomes[2:])
    assert Report(ran).kernels
    return Report(ran)


def recomputed(fn, *args):
    return checkpoint(fn, *args, use_reentrant=False)


def noisy(x):
    return F.dropout(x.sin() * torch.rand(x.shape, device=x.device), 0.3).cos() * torch.randn_like(x)


def wasteful(x):
    torch.rand(5, device=x.device)
    F.dropout(x, 0.5)
    torch.empty_like(x).exponential_()
    return x.sin() * torch.rand_like(x)


@torch.compiler.nested_compile_region
def region(x):
    return noisy(x)


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.exp()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.rand(gradient.shape, device=gradient.device)


def unused_branch(x):
    torch.cond(x.sum() > 0, lambda t: t + torch.rand_like(t), lambda t: t - torch.randn_like(t), [x.detach()])
    return noisy(x)


def noise_from_a_branch(x):
    return x.sin() * torch.cond(x.sum() > 0, torch.rand_like, torch.randn_like, [x.detach()])


PROGRAMS = {
    "plain": lambda x: noisy(noisy(x) @ x.t()),
    "unused": wasteful,
    "unused in a checkpoint": lambda x: noisy(recomputed(wasteful, x)),
    "unused in a branch": unused_branch,
    "checkpoints": lambda x: recomputed(noisy, recomputed(noisy, x)),
    "from one checkpoint to the next": lambda x: recomputed(torch.mul, recomputed(torch.rand_like, x), x),
    "regions": lambda x: recomputed(lambda t: region(region(t)), region(x)),
    "branch": noise_from_a_branch,
    "branch in a checkpoint": lambda x: recomputed(noise_from_a_branch, x),
    "in the backward": lambda x: noisy(NoisyGradient.apply(x)),
    "attention": lambda x: recomputed(lambda t: F.scaled_dot_product_attention(t, t, t, dropout_p=0.5), x[None, None]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_training_draws_what_eager_draws(device, name):
    assert_same_stream(lambda x: PROGRAMS[name](x) * 2, torch.randn(6, 8, device=device, requires_grad=True))


@pytest.mark.parametrize(("name", "fraction"), [("plain", 0.0), ("plain", 0.3), ("branch", 0.0), ("checkpoints", 0.0)])
def test_a_memory_budget_changes_no_draw(device, name, fraction):
    with budget(fraction):
        assert_same_stream(PROGRAMS[name], torch.randn(6, 8, device=device, requires_grad=True))


@pytest.mark.parametrize("name", ["unused", "unused in a branch", "unused in a checkpoint"])
def test_inference_makes_unused_draws(device, name):
    assert_same_stream(PROGRAMS[name], torch.randn(6, 8, device=device))


def test_draws_fill_a_permuted_tensor_as_in_eager(device):
    def fn(x):
        y = x.permute(2, 0, 1)
        fills = "bernoulli_", "uniform_", "normal_", "exponential_", "cauchy_", "log_normal_"
        filled = [getattr(y + 1, fill)() for fill in fills]
        others = F.dropout(y), F.alpha_dropout(y, training=True), F.dropout1d(y), F.rrelu(y, training=True)
        others += (F.dropout(y + 1, inplace=True),)
        return filled, others, (y + 1).bernoulli_(x[0].t()[:, None].sigmoid()), torch.bernoulli(y.sigmoid())

    assert_same_stream(fn, torch.randn(3, 4, 5, device=device))


def test_what_reads_a_replayed_draw_is_fused(device):
    report = assert_same_stream(
        lambda x: recomputed(lambda t: (t * torch.rand_like(t)).sin(), x),
        torch.randn(9, device=device).requires_grad_(),
    )
    assert set(report.fallbacks) == {"run_and_save_rng_state", "run_with_rng_state"}


@pytest.mark.parametrize("fraction", [0.0, 1.0])
def test_fused_dropout_in_nested_regions_has_one_mask_each(device, fraction):
    halve = torch.compiler.nested_compile_region(lambda t: F.dropout(t, 0.5))
    x = torch.ones(4096, device=device, requires_grad=True)
    with budget(fraction):
        y, report = run_compiled(lambda x: recomputed(lambda t: halve(halve(t)), halve(x)), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert 0.1 < (y > 0).float().mean() < 0.15 and report.kernels and not report.fallbacks


def test_a_checkpoint_saves_no_drawn_tensor(device):
    saved, x = [], torch.randn(100, 100, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run_compiled(lambda x: recomputed(noisy, x), x)
    assert [t.data_ptr() for t in saved if t.shape == x.shape] == [x.data_ptr()]


def test_unused_attention_without_dropout_is_dropped(device):
    def fn(x):
        F.scaled_dot_product_attention(x, x, x)
        return x + 1

    _, report = run_compiled(fn, torch.randn(1, 2, 8, 8, device=device))
    assert len(report.kernels) == 1 and not report.fallbacks


def test_no_memory_budget_recomputes_from_an_updated_buffer(device):
    def fn(x, scale):
        y = x * scale.exp()
        scale.add_(1)
        return y

    with budget(0.0):
        assert_same_stream(fn, torch.randn(8, device=device, requires_grad=True), torch.randn(8, device=device))
