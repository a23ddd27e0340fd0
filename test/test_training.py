"""Autograd's features around a compiled function, dropout, and compiled optimizers."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxfuser
from fxfuser.custom_ops.random import keep_mask
from fxfuser.inspection.report import Report
from fxfuser.runtime import launcher

from support import check, check_calls, logging_backend, run_compiled

MATMULS = ["aten.addmm.default", "aten.mm.default"]


def leaves(device, *shapes):
    return tuple(torch.randn(shape, device=device, requires_grad=True) for shape in shapes)


def test_cheap_values_are_computed_again_and_not_saved(device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        _, report = run_compiled(lambda a, b: (a + b).cos().cos().exp() * 2, *leaves(device, (64, 64), (64, 64)))
    assert [t.shape for t in saved] == [(64, 64)] and len(report.kernels) == 1


@pytest.mark.parametrize("name", ["relu", "relu6", "leaky_relu", "elu", "softplus", "hardshrink", "hardswish", "silu"])
def test_a_norms_result_is_not_saved_for_its_activation(device, name):
    def fn(x, w):
        return getattr(F, name)(F.batch_norm(x @ w, None, None, training=True)) @ w

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run_compiled(fn, *leaves(device, (64, 8), (8, 8)))
    assert sum(t.numel() == 64 * 8 for t in saved) == 3  # The operands of the two matmuls, and that of the norm.


def test_cross_entropy_stores_only_the_gradient_at_the_size_of_the_logits(device):
    (logits,), labels = leaves(device, (16, 1000)), torch.randint(1000, (16,), device=device)
    labels[3] = -100
    report = check_calls(F.cross_entropy, [(logits, labels)], dynamic=False)
    assert report.bytes_written < 1.1 * logits.nbytes


def test_autocast(device):
    def fn(x, w, b):
        return F.layer_norm(F.gelu(F.linear(x, w, b)), (24,)).softmax(-1).square().sum(1)

    with torch.autocast(device, torch.bfloat16):
        check_calls(
            fn, [leaves(device, (5, 16), (24, 16), (24,))], dynamic=False, fallbacks=MATMULS, rtol=2e-2, atol=2e-3
        )


def test_graph_breaks(device):
    def fn(x):
        y = x.sin() * 2
        if y.sum() > 0:
            y = y.softmax(0)
        torch._dynamo.graph_break()
        return y * x

    check_calls(
        fn,
        [((sign * torch.rand(9, device=device)).requires_grad_(),) for sign in (1, -1)],
        graphs=None,
        fullgraph=False,
    )


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def test_batch_norm_updates_its_buffers(device, memory_format):
    model, ran = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.GroupNorm(2, 8), nn.MaxPool2d(2)).to(device), []
    twin, compiled = copy.deepcopy(model), torch.compile(model, backend=logging_backend(ran))
    for batch, training in [(4, True), (6, True), (7, True), (7, False)]:
        x, seen = torch.randn(batch, 8, 6, 10, device=device).to(memory_format=memory_format) * 3 + 1, []
        for module, run in ((model, compiled), (twin, twin)):
            module.train(training)
            y = run(x)
            seen.append(
                (y, y.stride(), torch.autograd.grad(y.sin().sum(), list(module.parameters())), module.state_dict())
            )
        torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
    assert not Report(ran).fallbacks


def block(x, w):
    return F.dropout(F.dropout(x * w, 0.3) + 1, 0.5)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(401, 251), (512, 256)])
def test_dropout(device, shape, dynamic):
    x, ran = torch.ones(shape, device=device, dtype=torch.bfloat16), []
    compiled = torch.compile(
        lambda x: (F.dropout(x, 0.25), F.dropout(x.t(), 0.25).t()), backend=logging_backend(ran), dynamic=dynamic
    )
    first, second = compiled(x)
    again = compiled(x)[0]
    torch.manual_seed(0)
    assert torch.equal(compiled(x)[0], first)
    assert first.unique().tolist() == [0, torch.tensor(4 / 3).bfloat16().item()]
    # Within five standard deviations: the rate, and no likeness between masks, calls or neighbours.
    pairs = [(first, second), (first, again), (first[:, 1:], first[:, :-1]), (first[1:], first[:-1])]
    assert abs((first == 0).float().mean() - 0.25) < 0.007
    assert all(abs(((a == 0) & (b == 0)).float().mean() - 0.0625) < 0.004 for a, b in pairs)
    report = Report(ran[:1])
    assert len(report.kernels) == 1 and not report.fallbacks


def test_the_generator_is_philox():
    """Random123's known answer for a zero key and counter: 6627e8d5 e169c58d bc57ac4c 9b00dbd8."""
    for position, word in enumerate([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]):
        masks = [keep_mask(torch.tensor(0), 0, [4], [1], (word + above) / 2**32) for above in (0, 1)]
        assert [mask[position].item() for mask in masks] == [False, True]


@pytest.mark.parametrize("shape", [(7, 13), (8, 64)])
def test_a_kernel_draws_the_mask_that_its_fallback_does(device, shape):
    check(lambda seed: keep_mask(seed, 5, shape, (1, shape[0]), 0.6), torch.tensor(-(3**39), device=device), kernels=1)


@pytest.mark.parametrize("eager_random", [False, True])
@pytest.mark.parametrize("where", ["none", "inside", "outside", "outside and reentrant"])
def test_the_backward_sees_the_forwards_mask(device, where, eager_random):
    ran = []
    backend = logging_backend(ran, eager_random=eager_random)
    if where == "inside":
        run = torch.compile(
            lambda *args: checkpoint(block, *args, use_reentrant=False), backend=backend, fullgraph=True
        )
    else:
        compiled = torch.compile(block, backend=backend)
        run = compiled if where == "none" else lambda *a: checkpoint(compiled, *a, use_reentrant="reentrant" in where)
    x, w = (
        torch.ones(40, 50, device=device, requires_grad=True),
        torch.full((50,), 0.7, device=device, requires_grad=True),
    )
    y = run(x, w)
    y.sum().backward()
    # Kept twice, an element is 4 and its gradient 2. Any other has none.
    torch.testing.assert_close(x.grad, 2.0 * (y > 3))
    assert 0.3 < (y > 3).float().mean() < 0.4 and bool(Report(ran).fallbacks) == eager_random


def test_checkpointing_saves_only_the_inputs_and_a_seed(device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run_compiled(lambda *args: checkpoint(block, *args, use_reentrant=False), *leaves(device, (40, 50), (50,)))
    assert sorted(t.numel() for t in saved) == [1, 50, 2000]


def test_eager_random_gives_eagers_stream(device):
    def fn(x, w):
        return block(x, w) + torch.rand_like(x)

    x, w = leaves(device, (40, 50), (50,))
    results = []
    for run in (fn, torch.compile(fn, backend="fxfuser", options={"eager_random": True})):
        torch.manual_seed(7)
        y = run(x, w)
        results.append((y, torch.autograd.grad(y.sum(), (x, w)), torch.rand(3, device=device)))
    torch.testing.assert_close(*results)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_a_new_mask():
    compiled, x = torch.compile(lambda x: F.dropout(x), backend="fxfuser"), torch.ones(4096, device="cuda")
    compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = compiled(x)
    masks = [(graph.replay(), y.clone())[1] for _ in range(2)]
    assert 0.4 < (masks[0] != masks[1]).float().mean() < 0.6


OPTIMIZERS = {
    "adamw": (lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.1, foreach=True), 2),
    "adam with amsgrad": (
        lambda p: torch.optim.Adam(p, 0.1, weight_decay=0.1, amsgrad=True, maximize=True, foreach=True),
        2,
    ),
    "adam with a tensor rate": (
        lambda p: torch.optim.Adam(p, torch.tensor(0.1, device=p[0].device), foreach=True, capturable=True),
        2,
    ),
    "sgd": (lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1, foreach=True), 1),
    "rmsprop": (lambda p: torch.optim.RMSprop(p, momentum=0.5, centered=True, foreach=True), 1),
}


def assert_steps_as_eager(make, device, shapes):
    """Returns a report of the last compiled step."""
    start = [torch.randn(shape, device=device) for shape in shapes]
    start = [t.to(memory_format=torch.channels_last) if t.dim() == 4 else t for t in start]
    ours, eagers = ([nn.Parameter(t.clone()) for t in start] for _ in range(2))
    ran, optimizers = [], (make(ours), make(eagers))
    compiled = torch.compile(optimizers[0].step, backend=logging_backend(ran))
    for step in range(3):
        for a, b in zip(ours, eagers, strict=True):
            b.grad = torch.randn_like(b)
            # Gradients come at new addresses, and need not be aligned.
            a.grad = torch.empty(a.numel() + step, device=device).as_strided(a.shape, a.stride(), step).copy_(b.grad)
        ran.clear()
        compiled()
        optimizers[1].step()
        torch.testing.assert_close(ours, eagers)
    return Report(ran)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_step_takes_a_launch_or_two(device, name):
    make, launches = OPTIMIZERS[name]
    if "tensor rate" in name and device == "cpu":
        pytest.skip("eager takes a tensor rate only on a GPU")
    report = assert_steps_as_eager(make, device, [(33, 70), (5,), (), (2, 3, 4, 5), (1024,), (1, 1), (7, 300)])
    assert len(report.kernels) <= launches and not report.fallbacks, str(report)
    assert all(kernel.name.startswith("foreach") for kernel in report.kernels)


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_empty_parameters_leave_the_others_in_one_list(device, name):
    make, launches = OPTIMIZERS[name]
    report = assert_steps_as_eager(make, device, [(0, 4), (3, 4), (0,), (5,), (2, 2)])
    assert 0 < len(report.kernels) <= launches and set(report.fallbacks) <= {"aten.copy_.default"}, str(report)


def test_a_changing_learning_rate_is_a_kernel_argument():
    ours, eagers = ([nn.Parameter(torch.ones(size)) for size in (3, 5)] for _ in range(2))
    ran, optimizers = [], [OPTIMIZERS["adamw"][0](parameters) for parameters in (ours, eagers)]
    steps = torch.compile(optimizers[0].step, backend=logging_backend(ran)), optimizers[1].step
    for count in range(1, 6):
        for a, b in zip(ours, eagers, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer, step in zip(optimizers, steps, strict=True):
            optimizer.param_groups[0]["lr"] = 0.1 / count
            step()
    torch.testing.assert_close(ours, eagers)
    assert len(set(ran)) == 2 and not Report(ran).fallbacks


@pytest.mark.slow
def test_more_parameters_than_one_table_holds(device):
    report = assert_steps_as_eager(OPTIMIZERS["sgd"][0], device, [(k % 9 + 1,) for k in range(261)])
    assert len(report.kernels) == 2 and not report.fallbacks


def test_foreach_results_that_are_returned_or_used(device):
    def fn(a, b, c, scale):
        doubled = torch._foreach_mul([a, b.exp(), c], scale)
        torch._foreach_add_([a, c], [doubled[0], doubled[2]], alpha=0.5)
        return torch._foreach_sqrt(torch._foreach_abs(doubled)), doubled[1].sum(), a * 2, torch._foreach_neg([b])

    check(fn, *(torch.randn(shape, device=device) for shape in [(3, 4), (9,), (2, 2), ()]))


def old_values(a, b, index):
    old = [a.clone(), b.clone()]
    a[index] = 0.0
    return torch._foreach_sub(old, [a, b])


@pytest.mark.parametrize(
    "fn",
    [
        old_values,
        lambda a, b, _: torch._foreach_add([t.clone(memory_format=torch.channels_last) for t in (a, b)], 1),
        lambda a, b, _: [t.signbit() for t in torch._foreach_mul([a, b], [0.0, -0.0])],
    ],
    ids=["an update in between", "a memory format", "zeros of both signs"],
)
def test_members_are_merged_only_where_that_changes_nothing(device, fn):
    a, b = (torch.randn(n, 2, 3, 4, device=device).to(memory_format=torch.channels_last) for n in (3, 5))
    assert check(fn, a, b, torch.tensor([0, 2], device=device), fallbacks=None).kernels


def test_a_0d_member_keeps_its_own_promotion(device):
    a, b, c = (
        torch.full((2,), 0.1, device=device).half(),
        torch.tensor(0.1, device=device).half(),
        torch.tensor(0.09997, device=device),
    )
    assert check(
        lambda a, b, c, d: torch._foreach_mul([a, b], [a > c, b > d]), a, b, c, c.clone(), fallbacks=None
    ).kernels


def test_uneven_lists_are_left_to_pytorch(device):
    a, b = torch.randn(2, 4, 4, device=device)
    check(lambda a, b: torch._foreach_add([a * 2, b], [b.t(), a]), a, b, fallbacks=["aten._foreach_add.List"])


def test_a_foreach_kernel_that_cannot_be_built_runs_in_pytorch(monkeypatch):
    monkeypatch.delenv("FXFUSER_STRICT")
    monkeypatch.setattr(launcher, "build", lambda *arguments: 1 / 0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fxfuser.FallbackWarning)
        assert not assert_steps_as_eager(OPTIMIZERS["adamw"][0], "cpu", [(3, 4), (5,)]).kernels


def test_a_graph_is_retained_after_a_backward_that_freed_one(device):
    def fn(x):
        return (x @ x).tanh() @ x

    compiled, x = torch.compile(fn, backend="fxfuser"), torch.randn(4, 4, device=device, requires_grad=True)
    torch.autograd.grad(compiled(x).sum(), x)
    loss = compiled(x).sum()
    for retain in (True, False):
        torch.testing.assert_close(
            torch.autograd.grad(loss, x, retain_graph=retain), torch.autograd.grad(fn(x).sum(), x)
        )


def test_a_returned_tensor_may_be_updated_though_the_backward_needs_its_equal(device):
    def gradients(fn):
        first, second = fn(x, w)
        return torch.autograd.grad((first.relu_() + second).sum(), (x, w))

    def fn(x, w):
        return x @ w, (x @ w).sin()

    x, w = (torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2))
    torch.testing.assert_close(gradients(torch.compile(fn, backend="fxfuser")), gradients(fn))


@pytest.mark.parametrize(
    "alias", [torch.view_as_complex, lambda x: x.view(torch.float64)[..., 0]], ids=["complex", "dtype"]
)
def test_an_update_of_a_saved_alias_is_noticed(device, alias):
    x = torch.ones(4, 8, device=device)
    w = alias(torch.ones(4, 4, 2, device=device)).clone().requires_grad_()
    y = torch.compile(lambda x, w: (alias(x.view(4, 4, 2)) @ w).abs(), backend="fxfuser")(x, w)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_function_mode_acts_once(device):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*((args[0] * 2, args[1]) if function is torch.mm else args), **(kwargs or {}))

    def results(fn):
        with Doubling():
            y = fn(x, w)
            return y, torch.autograd.grad(y.sum(), w)

    def fn(x, w):
        return torch.mm(x, w).relu()

    x, w = torch.randn(4, 4, device=device), torch.randn(4, 4, device=device, requires_grad=True)
    torch.testing.assert_close(results(torch.compile(fn, backend="fxfuser")), results(fn))
