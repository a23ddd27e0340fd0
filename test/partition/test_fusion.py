"""What is fused, what is stored, and why a cut is made."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fxfuser
from fxfuser.compiler import compile_graph, kernel_rules
from fxfuser.core.options import Options, read_options
from fxfuser.lowering.rules import KernelRules
from fxfuser.partition import partition
from fxfuser.partition.cuts import find_cuts
from fxfuser.partition.graph import Refusal

from support import check, plan_of, trace


def sum_and_views_of_a_cat(q, k, v):
    joined = torch.cat([q, k, v], -1)
    return joined.sum((0, 1)), (flat := joined.view(32, 48)), flat.t()


def four_aliases(x):
    turned = (doubled := x + x).permute(1, 2, 0)
    return doubled, turned, turned.view(15, 2), turned[:2, :4, :1]


def two_slices(x):
    y = x.exp()
    return y[:, :4], y[:, 60:]


def overlapping_slices(x):
    y = x.exp()
    return y[:4, :40], y[2:, 30:]


def slice_and_total(x):
    y = x.exp()
    return y[:, :4], y.sum(1)


def assign(x):
    x[1] = 5


# A function, its arguments' shapes, and the kernels and float32 elements read and written at best.
BEST = {
    "views alone": (lambda x: [p.view(4, 8, 4, 8).transpose(1, 2) for p in x.chunk(3, -1)], [(4, 8, 96)], 0, 0, 0),
    "slice of an expanded axis": (lambda x: x.expand(2, 3)[:, 1:], [(2, 1)], 0, 0, 0),
    "reshape that must copy": (lambda x: x[:, :2].reshape(4, 5), [(2, 3, 5)], 1, 20, 20),
    "reshape folded into the store": (lambda x: (x.t() * x.t()).reshape(6), [(2, 3)], 1, 6, 6),
    "aliases share a store": (four_aliases, [(2, 3, 5)], 1, 30, 30),
    "norm then view": (lambda x: (x / x.abs().sum((2, 3), keepdim=True)).view(2, 16, 8), [(2, 4, 4, 8)], 1, 256, 256),
    "cat summed and viewed": (sum_and_views_of_a_cat, [(4, 8, 16)] * 3, 1, 1536, 1536 + 48),
    "pad on both sides": (lambda x: F.pad(F.pad(x, (1, 1)).exp(), (0, 0, 1, 0)), [(3, 4)], 1, 12, 24),
    "unlike shapes share a launch": (lambda x, y: (x.tanh(), y.sigmoid()), [(5, 7), (300,)], 1, 335, 335),
    "two slices": (two_slices, [(8, 64)], 1, 64, 64),
    "overlapping slices": (overlapping_slices, [(8, 64)], 1, 344, 344),
    "strided slice": (lambda x: x.exp()[1::3, ::2], [(8, 64)], 1, 96, 96),
    "diagonal": (lambda x, y: (x * y).diagonal(1), [(8, 64), (64,)], 1, 16, 8),
    "windows": (lambda x: x.exp().unfold(1, 4, 2)[:, :3], [(8, 64)], 1, 64, 64),
    "one row of a softmax": (lambda x: x.softmax(1)[-1], [(8, 64)], 1, 64, 64),
    "one piece of a cat": (lambda x, y: torch.cat([x, y.exp()])[:8], [(8, 64), (8, 64)], 1, 512, 512),
    "slice returned and whole summed": (slice_and_total, [(8, 64)], 1, 512, 32 + 8),
    "as_strided reads the base": (lambda x: x.exp().as_strided((2, 2), (3, 1), 1), [(8, 64)], 1, 512, 512),
    "update through a view": (lambda x: x.view(24).add_(3).sum(), [(2, 3, 4)], 1, 24, 25),
    "update of a part": (lambda x: x[1:, 2].mul_(2)[:0], [(4, 5)], 1, 3, 3),
    "assignment of a number": (assign, [(4, 5)], 1, 0, 5),
    "update from another part": (lambda x: x[0].copy_(x[1] * 2)[:0], [(4, 8)], 1, 8, 8),
    "update by a row's own total": (lambda x: x.div_(x.abs().sum(1, keepdim=True))[:0], [(4, 600)], 1, 2400, 2400),
    "running mean": (lambda m, x: m.lerp_(x.mean(1), 0.1)[:0], [(4,), (4, 600)], 1, 2404, 4),
}


@pytest.mark.parametrize("name", BEST)
def test_best_partition(device, name):
    fn, shapes, kernels, read, written = BEST[name]
    report = check(fn, *(torch.randn(shape, device=device) for shape in shapes), kernels=kernels)
    assert (report.bytes_read / 4, report.bytes_written / 4) == (read, written)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BEST)
def test_the_profiler_counts_the_launches_that_explain_reports(name):
    fn, shapes, *_ = BEST[name]
    args = [torch.randn(shape, device="cuda") for shape in shapes]
    report, compiled = fxfuser.explain(fn, *args), torch.compile(fn, backend="fxfuser")
    compiled(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        compiled(*args)
        torch.cuda.synchronize()
    launched = [event.name for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    if read_options().check_bounds:  # It copies extents in, and a record out.
        launched = [name for name in launched if "Pageable" not in name]
    assert launched == [kernel.name for kernel in report.kernels]


def test_only_what_a_call_takes_is_stored_for_it(device):
    def fn(x, w):
        return x.softmax(1)[:2] @ w

    report = check(
        fn, torch.randn(8, 64, device=device), torch.randn(64, 3, device=device), fallbacks=["aten.mm.default"]
    )
    assert (report.bytes_read, report.bytes_written) == (2 * 64 * 4, 2 * 64 * 4)


def test_unused_parts_are_computed_when_asked(device, monkeypatch):
    def fn(x):
        return x.exp()[:, 16:32]

    x = torch.randn(8, 64, device=device)
    result = torch.compile(fn, backend="fxfuser", options={"skip_unused": False})(x)
    torch.testing.assert_close(result.as_strided((8, 64), (64, 1), 0), x.exp())
    monkeypatch.setenv("FXFUSER_SKIP_UNUSED", "0")
    assert check(fn, x).bytes_written == 8 * 64 * 4


def shift(x):
    x[1:] = x[:-1] * 2


def transpose_in_place(x):
    x.copy_(x.t() + 1)


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def read_across_a_call(x, y):
    doubled = x * 2
    x.add_(y)
    return doubled + doubled.sort(0).values


@pytest.mark.parametrize(("fn", "kernels"), [(shift, 2), (transpose_in_place, 2), (swap, 1), (read_across_a_call, 2)])
def test_an_update_waits_for_readers_of_the_old_value(device, fn, kernels):
    args = [torch.randn(40, 40, device=device) for _ in range(fn.__code__.co_argcount)]
    check(fn, *args, kernels=kernels, fallbacks=["aten.sort.default"] if fn is read_across_a_call else [])


def test_as_strided_on_an_argument_follows_its_offset(device):
    def fn(x):
        return x.as_strided((4, 4), (5, 1)) * 2, x.view(torch.int32) + 1

    compiled, pool = torch.compile(fn, backend="fxfuser", dynamic=False), torch.randn(100, device=device)
    check(fn, pool[:20], kernels=1)
    for start in (0, 3, 40):
        torch.testing.assert_close(compiled(pool[start : start + 20]), fn(pool[start : start + 20]))


def cuts(fn, *shapes):
    module = trace(fn, *shapes)
    rules = kernel_rules(module)
    return [cut.reason for cut in find_cuts(partition(module.graph, module, rules), rules)]


BIG = (4096, 4096)


@pytest.mark.parametrize(
    ("fn", "shapes", "reason"),
    [
        (lambda x: (x.sin() @ x).cos(), [BIG], "mm must run between them"),
        (lambda x: x.sum(1).sum(0), [BIG], "sum_1 is a reduction, and is read across its rows"),
        (lambda x: x - x.sum(0) - x.sum(1, keepdim=True), [BIG], "is a reduction, and would be computed many times"),
        (lambda x: x / x.sum(), [BIG], "would leave 16 blocks to do all the work"),
        (lambda x, f: x * f.sin().tan().erf(), [BIG, (4096,)], "would be computed many times over"),
        (lambda x, y: (x + y.t()).softmax(1), [BIG, BIG], "a transposed tensor element by element"),
        (lambda x, y: (x.sum(0), y + 1), [BIG, BIG], "large loops of unlike schedules"),
    ],
)
def test_each_cut_has_its_reason(fn, shapes, reason):
    (found,) = cuts(fn, *shapes)
    assert reason in found


def test_a_merge_that_raises_peak_memory_is_refused():
    def chunked_loss(x, w):
        return [(part @ w).exp().sum(1) for part in x.chunk(6)]

    assert plan_of(chunked_loss, (60, 8), (8, 500)).cost.kernels == 1
    assert cuts(chunked_loss, (6 * 4096, 8), (8, 8192)) == ["one kernel would keep more memory alive"] * 5


def test_large_casts_of_weights_are_not_all_made_at_once():
    def layers(x, *weights):
        for weight in weights:
            x = x @ weight.half()
        return x

    assert plan_of(layers, ((8, 64), torch.half), *[(64, 64)] * 5).cost.kernels == 1
    assert plan_of(layers, ((8, 4096), torch.half), *[BIG] * 5).cost.kernels == 5


def test_work_waits_for_an_independent_call_if_that_saves_a_kernel():
    assert plan_of(lambda x, a, b: F.silu(x @ a) * (x @ b), BIG, BIG, BIG).cost.kernels == 1


def test_random_calls_keep_their_order(device):
    def fn(x):
        return torch.rand_like(x.exp().sort().values) + 1, torch.rand(5, device=x.device) * 2

    x = torch.randn(5, device=device)
    results = []
    for run in (fn, torch.compile(fn, backend="fxfuser")):
        torch.manual_seed(1)
        results.append(run(x))
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_stencils_are_cut_before_their_code_explodes(device):
    def smooth(x):
        for _ in range(30):
            x = (x[:-2, :-2] + x[2:, 1:-1] + x[1:-1, 2:]) * 0.25
        return x

    assert 1 < len(check(smooth, torch.randn(70, 70, device=device)).kernels) < 12


@pytest.mark.slow
def test_a_chain_ten_thousand_ops_deep_compiles(device):
    def chain(x):
        for _ in range(5000):
            x = x * 3 + 1
        return x

    # Dynamo would take minutes to trace this; the graph is the same.
    compiled = compile_graph(
        make_fx(lambda x: [chain(x)], tracing_mode="fake")(x := torch.arange(64, device=device)), Options(strict=True)
    )
    assert len(compiled.plan.graph.nodes) > 10_000
    assert compiled.plan.cost.kernels == -(-10_000 // compiled.rules.most_ops)
    assert torch.equal(compiled.executable.run([x])[0], chain(x))


def test_a_kernel_that_is_refused_once_it_has_lost_ops_keeps_them(monkeypatch):
    def fn(x, y):
        return (x.sin() @ x) + y * 2

    def kernels():
        return [[op.name for op in part.group.ops] for part in plan_of(fn, (8, 8), (8, 8)).partitions if part.group]

    def refusal(rules, group):
        return Refusal("planted") if [op.name for op in group.ops] == ["sin"] else None

    assert kernels() == [["sin"], ["mul", "add"]]
    monkeypatch.setattr(KernelRules, "refusal", refusal)
    assert kernels() == [["sin", "mul"], ["add"]]
