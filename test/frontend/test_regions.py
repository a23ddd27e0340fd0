"""A repeated `nested_compile_region` is traced, planned and compiled once. Where that could be wrong, it is inlined."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import nested_compile_region as region
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from fxfuser.inspection.report import Report

from support import check, check_calls, logging_backend, run_compiled

MM = ["aten.mm.default"]
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def regions(report):
    """How often each distinct region graph is called, in order."""
    called = [graph for part in report.partitions for graph in part.subgraphs if graph.compiled.role == "region"]
    return [called.count(graph) for graph in dict.fromkeys(called)]


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def recomputed(fn, *args, **settings):
    return checkpoint(fn, *args, use_reentrant=False, **settings)


def plain_layer(x, w):
    return x + F.gelu(F.layer_norm(x, w.shape[1:]) @ w.t()).tanh()


layer = region(lambda x, w: plain_layer(x, w))


def three(layer):
    return lambda x, w: layer(layer(layer(x, w), w), w).sum(0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_repeated_region_is_compiled_once_for_each_pass(device, dynamic):
    calls = [leaves(device, (rows, 3, 8), (8, 8)) for rows in (2, 5)[: 1 + dynamic]]
    assert regions(check_calls(three(layer), calls, dynamic, fallbacks=MM, **TOLERANCE)) == [3, 3]
    args = [arg.detach() for arg in calls[0]]
    assert regions(check(three(layer), *args, dynamic=dynamic, fallbacks=MM, **TOLERANCE)) == [3]


def saved_bytes(fn, *args):
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.update({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()}) or t, lambda t: t
    ):
        _, report = run_compiled(fn, *args)
    return sum(saved.values()), report


def test_a_region_saves_what_the_inlined_form_saves(device):
    args = leaves(device, (64, 16), (16, 16))
    (ours, report), (inlined, _) = (saved_bytes(three(each), *args) for each in (layer, plain_layer))
    assert regions(report) == [3] and ours <= inlined


def test_a_checkpoint_around_a_region_saves_only_its_operands(device):
    x, w = args = leaves(device, (64, 16), (16, 16))
    fn = three(functools.partial(recomputed, layer))
    assert saved_bytes(fn, *args)[0] == 3 * x.nbytes + w.nbytes
    assert regions(check_calls(fn, [args], False, fallbacks=MM, **TOLERANCE)) == [3, 3, 3]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.eps = nn.Linear(8, 8), 1e-3

    @region
    def forward(self, x):
        return x + self.linear(x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()).relu()


@pytest.mark.parametrize("is_autocast", [False, True])
def test_layers_share_a_graph_but_not_their_parameters(device, is_autocast):
    """The first layer's input needs no gradient, so its backward is planned without that. Dynamo 2.13 inlines it."""
    model, ran = nn.Sequential(Layer(), Layer(), Layer()).to(device), []
    models, x = (model, copy.deepcopy(model)), torch.randn(4, 8, device=device)
    compiled = torch.compile(model, backend=logging_backend(ran), fullgraph=True)
    with torch.autocast(device, torch.bfloat16, is_autocast):
        results = [compiled(x), models[1](x)]
    gradients = [torch.autograd.grad(y.sum(), [*m.parameters()]) for y, m in zip(results, models, strict=True)]
    tolerance = {"atol": 0.1, "rtol": 0.05} if is_autocast else TOLERANCE
    torch.testing.assert_close(*zip(results, gradients, strict=True), **tolerance)
    assert regions(Report(ran)) == ([3, 2, 1] if torch.__version__ < "2.13" else [2, 2])


@pytest.mark.parametrize(("unread", "backwards"), [("gain", [6]), ("weight", [5, 1])])
def test_a_call_computes_a_cheap_gradient_that_it_does_not_need_but_never_a_matmul(device, unread, backwards):
    """Nothing reads one gradient of the first call. The others' backward serves it, if that costs little."""
    block = region(lambda x, gain, weight: (x * gain).sin() @ weight)

    class Ignoring(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: torch.ones_like(gradient))

    def fn(x, gain, weight):
        x = block(x, *((Ignoring.apply(gain), weight) if unread == "gain" else (gain, Ignoring.apply(weight))))
        for _ in range(5):
            x = block(x, gain, weight)
        return x

    report = check_calls(fn, [leaves(device, (1, 8), (8,), (8, 8))], False, fallbacks=MM, **TOLERANCE)
    assert regions(report) == [6, *backwards]


def test_regions_nest_and_hold_branches(device):
    inner = region(lambda x: x.sin() * x)

    @region
    def outer(x):
        y = inner(inner(x))
        return torch.cond(y.sum() > 0, torch.tanh, torch.cos, [y]) if torch.compiler.is_compiling() else y.tanh()

    report = check_calls(lambda x: outer(outer(x)), [[torch.rand(5, device=device, requires_grad=True)]], False)
    assert regions(report) == [2, 4, 2, 4]


def test_strides_cross_the_boundary_both_ways(device):
    """The results are transposed and expanded, and each call's gradient comes in other strides."""
    turn = region(lambda x: ((x * x).t(), x.exp().expand(2, 4, 4)))

    def fn(x, y):
        (a, b), (c, d) = turn(x), turn(y)
        return a, b, c.sum(), d.mT.reshape(-1)

    assert regions(check_calls(fn, [leaves(device, (4, 4), (4, 4))], False))[0] == 2


def test_gradients_may_pass_through_or_be_one_tensor(device):
    join = region(lambda a, b, c: a + b + c.t())
    report = check_calls(lambda a, b, c: join(join(a, b, c), b, a), [leaves(device, *[(3, 3)] * 3)], False)
    assert regions(report) == [2, 2]


def test_a_result_that_gets_no_gradient_gives_none(device):
    both = region(lambda x, w: (x.sin(), (w * x).sqrt()))

    def fn(x, w):
        y, first = both(x, w)
        z, second = both(y, w)
        return z * (first > second)

    x, w = leaves(device, (6,), (6,))
    result, report = run_compiled(fn, x, w)
    ours, eagers = (torch.autograd.grad(y.sum(), (x, w), allow_unused=True) for y in (result, fn(x, w)))
    torch.testing.assert_close(ours, eagers)
    assert regions(report) == [2] and ours[1] is None


@pytest.mark.parametrize("is_trained", [False, True])
def test_each_call_has_its_own_dropout_mask(device, is_trained):
    halve = region(lambda t: F.dropout(t, 0.5))
    twice = region(lambda t: (halve(t), halve(t)))
    x, ran = torch.ones(2048, device=device, requires_grad=is_trained), []
    compiled = torch.compile(lambda x: (*twice(x), *twice(x), F.dropout(x, 0.5)), backend=logging_backend(ran))
    results = [*compiled(x), *compiled(x)]
    agreement = (torch.stack(results)[:, None] == torch.stack(results)).float().mean(-1)
    assert ((agreement - 0.5).abs() < 0.06).sum() == len(results) * (len(results) - 1)
    assert regions(Report(ran[:1])) == [2, 4] and not Report(ran).fallbacks
    for result in results[:2] if is_trained else ():
        torch.testing.assert_close(torch.autograd.grad(result.sum(), x, retain_graph=True)[0], result)


square = region(lambda x: x.exp() * x.cos())
tail = region(lambda x: x.exp()[2:])
accumulate = region(lambda x, total: total.add_(x.detach()) * x)


def updated_inside(x):
    total = torch.ones_like(x)
    with torch.no_grad():
        return accumulate(x, total), accumulate(x, total), total


def reading_past_a_result(x):
    return tail(x).as_strided((2,), (1,), 0) * tail(x + 1)[:2]


def under_a_policy(x):
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    return recomputed(lambda t: square(square(t)), x, context_fn=contexts)


@pytest.mark.parametrize("fn", [lambda x: square(x), updated_inside, reading_past_a_result, under_a_policy])
def test_what_is_inlined(device, fn):
    assert not regions(check_calls(fn, [[torch.rand(5, device=device, requires_grad=True)]], False, fallbacks=None))


def test_a_call_whose_saved_operand_is_updated_later_is_inlined(device):
    scaled = region(lambda x, gain: x * gain.exp())  # The min cut saves `gain`, and eager its exponential.

    def fn(x, gain):
        own = gain + 1
        result = scaled(scaled(scaled(x, gain), own), gain)
        gain.add_(1)
        return result, scaled(x, own)

    report = check_calls(fn, [[*leaves(device, (5,)), torch.randn(5, device=device)]], False)
    assert regions(report) == [2, 2]


def test_a_result_may_be_updated(device):
    viewed = region(lambda x: (x * 3).view(-1, 2))
    report = check_calls(lambda x, y: viewed(x).relu_() + viewed(y), [leaves(device, (6,), (6,))], False)
    assert regions(report) == [2, 2]


def test_a_region_frees_its_operand_after_the_last_use(device):
    alive = []

    @torch.library.custom_op("fxfuser_test::watch", mutates_args=[])
    def watch(x: torch.Tensor) -> torch.Tensor:
        alive.append(torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage()))
        return x.new_full(x.shape, sum(not each.expired() for each in alive))

    watch.register_fake(torch.empty_like)
    twice = region(lambda x: watch(watch(x)))
    result, report = run_compiled(lambda x: twice(twice(x + 1)), torch.zeros(3, device=device))
    assert regions(report) == [2] and result.tolist() == [1, 1, 1]


def test_a_gradient_may_cross_the_boundary_as_a_lazy_conjugate(device):
    turn = region(lambda z: z.conj() * 2)
    z = torch.randn(4, device=device, dtype=torch.complex64, requires_grad=True)
    assert regions(check_calls(lambda z: turn(turn(z)).conj() + z, [[z]], False, fallbacks=None)) == [2, 2]


def test_a_gradient_may_be_a_zero_tensor(device):
    report = check_calls(lambda x: square(square(x)).sgn() + x, [leaves(device, (4,))], False)
    assert regions(report) == [2, 2]


def test_a_region_with_a_sparse_gradient_is_inlined(device):
    look_up = region(lambda table, rows: F.embedding(rows, table, sparse=True))
    args = [*leaves(device, (4, 3)), torch.tensor([1, 1], device=device)]
    report = check_calls(lambda t, rows: look_up(t, rows) * look_up(t, rows + 1), [args], False, fallbacks=None)
    assert report.kernels and not regions(report)


def test_a_backward_that_runs_in_pytorch_calls_its_regions(device):
    (x,) = leaves(device, (4,))
    result, report = run_compiled(lambda x: square(square(x)), x)
    ours, eagers = (
        [
            torch.autograd.grad(y.sgn().sum(), x, retain_graph=True),
            torch.autograd.grad(y, x, torch.eye(4, device=device), is_grads_batched=True),
        ]
        for y in (result, square(square(x)))
    )
    torch.testing.assert_close(ours, eagers)
    assert regions(report) == [2]
