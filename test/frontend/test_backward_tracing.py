"""A backward graph is traced as eager would run it: without autocast, or by compiled autograd."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from eager_support import fallback_warnings, roles_with_kernels, same_as_eager
from support import logging_backend


def in_float32(x, w):
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.float(), w).tanh()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return in_float32(x, w)

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient @ w, gradient.t() @ x


FLOAT32_REGIONS = {
    "plain": in_float32,
    "checkpoint": lambda x, w: checkpoint(in_float32, x, w, use_reentrant=False),
    "function": Product.apply,
    "nested region": torch.compiler.nested_compile_region(lambda x, w: in_float32(x, w)),
}


@pytest.mark.parametrize("kind", FLOAT32_REGIONS)
def test_a_float32_region_survives_a_loss_scale(device, kind):
    def scenario(wrap):
        x, w = (torch.randn(4, 4, device=device, requires_grad=True) for _ in range(2))
        with torch.autocast(device, torch.float16):
            y = wrap(lambda x, w: FLOAT32_REGIONS[kind](x.sin(), w))(x, w)
        return [gradient / 2**20 for gradient in torch.autograd.grad(y.sum() * 2**20, (x, w))]

    assert roles_with_kernels(same_as_eager(scenario)) == {"forward", "backward"}


def test_a_float32_region_in_a_branch_runs_in_pytorch(device):
    def fn(x, w):
        return torch.cond(x.sum() < 99, in_float32, lambda x, w: in_float32(w, x), (x, w))

    x, w = (torch.randn(4, 4, device=device) for _ in range(2))
    with fallback_warnings() as messages, torch.autocast(device, torch.bfloat16):
        y = torch.compile(fn, backend="fxfuser")(x, w)
    torch.testing.assert_close(y, in_float32(x, w))
    assert ["autocast region" in message for message in messages] == [True]


def test_a_backward_autocast_that_the_user_sets_is_kept(device):
    x = torch.ones(4, 4, device=device, requires_grad=True)
    with torch._functorch.config.patch(backward_pass_autocast=[{"device_type": device, "dtype": torch.float16}]):
        y = torch.compile(lambda x: x @ x, backend="fxfuser")(x)
    assert torch.autograd.grad(y.sum() * 2**20, x)[0].isinf().all()


@pytest.mark.parametrize("graph_break", [False, True])
def test_compiled_autograd_accumulates_gradients_and_runs_hooks(device, graph_break):
    def hook(gradient):
        if graph_break:
            torch._dynamo.graph_break()
        return gradient.clamp(-1, 1)

    def scenario(wrap):
        model = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 2)).to(device)
        model[2].weight.register_hook(hook)
        step = wrap(lambda x: model(x).square().sum().backward())
        for rows in (3, 5):
            step(torch.randn(rows, 4, device=device))
        return [parameter.grad for parameter in model.parameters()]

    with torch._dynamo.config.patch(compiled_autograd=True):
        assert roles_with_kernels(same_as_eager(scenario)) == {"forward", "inference"}


def test_compiled_autograd_has_the_mask_of_the_compiled_forward(device):
    x, ran = torch.ones(200, device=device, requires_grad=True), []

    def step():
        y = F.dropout(x * 3, 0.5)
        y.sum().backward()
        return y

    with torch._dynamo.config.patch(compiled_autograd=True):
        y = torch.compile(step, backend=logging_backend(ran))()
    assert torch.equal(x.grad, y) and 0 < y.count_nonzero() < 200
    assert roles_with_kernels(ran) == {"forward", "inference"}


def test_torchs_log_of_the_training_graphs_still_shows_them(monkeypatch):
    log, lines = torch._logging.getArtifactLogger("torch._functorch._aot_autograd.graph_compile", "aot_graphs"), []
    monkeypatch.setattr(log, "isEnabledFor", lambda level: level >= logging.INFO)
    monkeypatch.setattr(log, "handle", lambda record: lines.append(record.getMessage()))
    torch.compile(lambda x: x.sin(), backend="fxfuser")(torch.ones(2, requires_grad=True))
    assert any("Backward graph" in line for line in lines)
