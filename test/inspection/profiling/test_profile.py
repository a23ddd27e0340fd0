"""`profile` with no GPU, and with a made-up one."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxfuser
from fxfuser.inspection.profiling.findings import WallTime
from fxfuser.runtime.cudagraphs.recording import Recording

from profile_support import first_screen, profile_on_a_made_up_gpu, take_the_cpu_for_a_gpu


def layers(x, w):
    for _ in range(3):
        x = (x @ w).tanh()
    return x.sum()


def operands():
    return torch.randn(32, 64), torch.randn(64, 64, requires_grad=True)


def test_without_a_gpu_times_are_estimates_and_say_so():
    report = fxfuser.profile(layers, *operands())
    assert not report.is_measured and report.wait_microseconds is None and report.advice == []
    assert str(report).startswith("estimated device time") and "times are estimates" in first_screen(report)
    ours = sum(row.microseconds for row in report.costs if row.kind == "our kernels")
    assert ours == pytest.approx(sum(kernel.estimated_microseconds for kernel in report.kernels)) and ours
    assert all(row.of_limit is None and row.microseconds for row in report.costs)
    assert report.plan() == str(fxfuser.explain(layers, *operands()))


def test_a_kernel_goes_by_the_line_of_its_largest_work():
    def fn(small, large):
        small = small.sin().cos().exp()
        return small, large * 2

    (row,) = fxfuser.profile(fn, torch.randn(8), torch.randn(4096)).costs
    assert [line.code for line in row.lines] == ["return small, large * 2", "small = small.sin().cos().exp()"]


def test_measured_times_go_to_their_partitions_with_repeats_added_up(monkeypatch):
    report = profile_on_a_made_up_gpu(
        monkeypatch, layers, *operands(), times=lambda name: 40 if name == "aten::mm" else 20, wall=WallTime(500, 50)
    )
    assert report.is_measured and report.device_microseconds == 40 * 8 + 20 * len(report.kernels)
    assert report.wait_microseconds == 500 - report.device_microseconds
    (matmul,) = (row for row in report.costs if (row.name, row.phase) == ("aten.mm", "forward"))
    assert (matmul.calls, matmul.microseconds, matmul.lines[0].code) == (3, 120, "x = (x @ w).tanh()")
    assert matmul.share == 120 / report.device_microseconds
    assert matmul.of_matmul_rate == pytest.approx(2 * 32 * 64 * 64 / 40 / 1e4)
    assert matmul.of_bandwidth == pytest.approx(4 * 128 * 64 / 40 / 1e3)
    (tanh,) = (row for row in report.costs if row.name == "pointwise_tanh")
    assert (tanh.calls, tanh.of_bandwidth) == (2, pytest.approx(8 * 32 * 64 / 20 / 1e3))
    assert sum(row.calls for row in report.costs if (row.name, row.phase) == ("aten.mm", "backward")) == 5
    assert report.advice == [] and "advice" not in str(report)


def with_a_break(x, w):
    y = (x @ w).erf()
    torch._dynamo.graph_break()
    return sorted_in_eager(y @ w)


@torch.compiler.disable
def sorted_in_eager(x):
    return x.sort().values


def test_the_first_screen_names_a_slow_kernel_a_graph_break_and_a_host_bound_step(monkeypatch):
    x, w = (tensor.detach() for tensor in operands())
    times = {"aten::mm": 30, "aten::sort": 10}  # A sort calls another overload of itself.
    report = profile_on_a_made_up_gpu(
        monkeypatch, with_a_break, x, w, times=lambda name: times.get(name, 400), wall=WallTime(2000, 1500)
    )
    screen = first_screen(report)
    assert "pointwise_erf is slow at test_profile.py:" in screen and "y = (x @ w).erf()\n  It takes 83%" in screen
    assert "torch._dynamo.graph_break()\n  Each break adds to the host's work" in screen
    assert 'the GPU waits for 76% of it. Launching takes 1.50 ms, so try mode="reduce-overhead"' in screen
    eager = report.costs[-1]
    assert (eager.name, eager.kind, eager.calls, eager.microseconds) == ("aten.sort", "outside any graph", 1, 20)
    assert eager.lines[0].code == "return x.sort().values"


@pytest.mark.parametrize(
    ("wall", "expected"),
    [
        (WallTime(100, 10), ["look at Python code"]),
        (WallTime(100, 80, replays=True), ["are not replayed"]),
        (WallTime(100, 0, replays=True), []),
        (WallTime(12, 11), []),
    ],
)
def test_reduce_overhead_is_advised_only_where_it_can_help(monkeypatch, wall, expected):
    report = profile_on_a_made_up_gpu(monkeypatch, lambda x: x.sin(), torch.ones(8), times=lambda _: 10, wall=wall)
    assert len(report.advice) == len(expected) and all(map(str.__contains__, report.advice, expected))
    assert "reduce-overhead" not in str(report) and ("timed with CUDA graphs" in str(report)) == wall.replays


def test_a_lost_event_is_reported(monkeypatch):
    x, w = (tensor.detach() for tensor in operands())
    report = profile_on_a_made_up_gpu(monkeypatch, layers, x, w, times=lambda name: name == "aten::mm" and 30)
    assert f"lost {len(report.kernels)} of our launches" in str(report)


def test_returned_logits_get_advice_only_if_they_would_be_chunked(monkeypatch):
    def fn(hidden, weight, labels):
        logits = hidden @ weight
        return F.cross_entropy(logits, labels), logits

    args = torch.randn(64, 4), torch.randn(4, 200), torch.randint(200, (64,))
    assert fxfuser.profile(fn, *args).advice == []
    monkeypatch.setattr("fxfuser.frontend.losses._FAST_TOKENS", 16)
    monkeypatch.setattr("fxfuser.frontend.losses._FAST_BYTES", 1)
    (piece,) = fxfuser.profile(fn, *args).advice
    assert "logits are returned" in piece and "logits = hidden @ weight\nThey take 50.0 KiB" in piece


@pytest.mark.parametrize(
    ("fn", "shapes", "kind", "operations"),
    [
        (F.conv2d, [(2, 3, 8, 8), (5, 3, 3, 3)], "convolutions", 2 * (2 * 5 * 6 * 6) * 27),
        (torch.bmm, [(2, 32, 5), (2, 5, 7)], "library matmuls", 2 * (2 * 32 * 7) * 5),
        (lambda x, w: F.linear(x, w).relu(), [(2, 256), (256, 256)], "our kernels", 2 * (2 * 256) * 256),
    ],
)
def test_the_arithmetic_of_a_partition(fn, shapes, kind, operations):
    costs = fxfuser.profile(fn, *(torch.ones(shape, dtype=torch.bfloat16) for shape in shapes)).costs
    assert [(row.kind, row.work.operations) for row in costs if row.work.operations] == [(kind, operations)]


def test_a_loop_counts_each_iteration_and_a_branch_only_if_it_runs():
    def fn(x):
        step = lambda k, x: (k + 1, x.sin())  # noqa: E731
        _, x = torch.while_loop(lambda k, x: k < 5, step, (torch.tensor(0), x))
        return torch.cond(x.sum() > 0, torch.exp, torch.erf, [x])

    calls = {row.name: row.calls for row in fxfuser.profile(fn, torch.ones(8)).costs}
    assert [count for name, count in calls.items() if "sin" in name] == [5]
    assert calls["pointwise_exp"] == 1 and "pointwise_erf" not in calls


def test_the_peak_names_the_tensors_that_are_alive():
    def fn(x, w):
        first = x @ w
        second = first.t() @ x
        third = x @ second.t()
        return (third.t() @ third).sum()

    memory = fxfuser.profile(fn, torch.ones(1000, 8), nn.Parameter(torch.ones(8, 200), False)).memory
    assert [(each.name, each.type, each.bytes, each.line and each.line.code) for each in memory.tensors] == [
        ("mm_2", "float32[1000, 200]", 800_000, "third = x @ second.t()"),  # It lies where `first` lay.
        ("mm_3", "float32[200, 200]", 160_000, "return (third.t() @ third).sum()"),
        ("inputs and buffers", "", 32_000, None),
        ("parameters", "", 6_400, None),
    ]
    assert memory.peak_bytes == max(sample.bytes for sample in memory.samples) == 998_400


@torch.library.custom_op("profile_test::too_large", mutates_args=())
def too_large(x: torch.Tensor) -> torch.Tensor:
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9 TiB. GPU 0 has less")


too_large.register_fake(torch.empty_like)


def test_a_step_that_runs_out_of_memory_is_covered_up_to_there():
    report = fxfuser.profile(lambda x: too_large(x @ x.t()).sin(), torch.ones(100, 2))
    assert "only up to there: CUDA out of memory. Tried to allocate 9 TiB\n" in first_screen(report)
    assert report.memory.tensors[0].type == "float32[100, 100]"
    assert [row.name for row in report.costs if "sin" in row.name] == []


class Cache:
    def __init__(self):
        self.rows = [torch.ones(4)]


@torch.compiler.disable
def in_eager(norm, x, total, generator):
    total.add_(torch.rand(4, generator=generator) + random.random())
    return norm(x)


def stateful(net, x, total, cache, generator):
    cache.rows.append(cache.rows[-1] * 2)
    return net[0](in_eager(net[1], F.dropout(x.mul_(2)), total, generator)).square().sum()


def training_step(net, x, total, cache, generator):
    loss = stateful(net, x, total, cache, generator)
    loss.backward()
    return loss


@pytest.mark.parametrize("fn", [stateful, training_step])
def test_state_ends_as_after_one_call(fn):
    net = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4))
    net[0].weight.grad = torch.ones(4)
    start = (torch.randn(8, 4), torch.zeros(4), Cache())

    def state_after(call):
        own, (x, total, cache), generator = copy.deepcopy(net), copy.deepcopy(start), torch.Generator().manual_seed(1)
        own[0].weight.grad = torch.ones(4)
        torch.manual_seed(2)
        random.seed(3)
        result = call(own, x, total, cache, generator)
        draws = torch.rand(2), torch.rand(2, generator=generator), random.random()
        return result, (own.state_dict(), [p.grad for p in own.parameters()], x, total, cache.rows, draws)

    _, expected = state_after(torch.compile(fn, backend="fxfuser"))
    report, actual = state_after(lambda *args: fxfuser.profile(fn, *args))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert {row.phase for row in report.costs if row.kind == "our kernels"} >= {"forward", "backward"}


def test_an_optimizer_that_makes_its_state_at_first_ends_as_after_one_step():
    def after(call):
        weight = nn.Parameter(torch.ones(4))
        optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9)

        def fn(x):
            (x * weight).sin().sum().backward()
            optimizer.step()

        call(fn, torch.arange(4.0))
        return weight, weight.grad, optimizer.state[weight]["momentum_buffer"]

    torch.testing.assert_close(after(fxfuser.profile), after(lambda fn, x: fn(x)))


def test_only_the_timed_steps_replay_cuda_graphs(monkeypatch):
    take_the_cpu_for_a_gpu(monkeypatch)
    monkeypatch.setenv("FXFUSER_MODE", "reduce-overhead")
    calls, replays, real = [], [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda *args: replays.append(len(calls)) or real(*args))

    def layer(x, total):
        total.add_((x @ x).tanh())

    def fn(x, total):
        torch.compiler.disable(calls.append)(None)
        for _ in range(3):
            torch.compiler.disable(lambda: None)()
            layer(x, total)

    x, total = torch.eye(32), torch.zeros(32, 32)
    report = fxfuser.profile(fn, x, total)
    torch.testing.assert_close(total, 3 * x.tanh())
    assert len(calls) == 13 and set(replays) == set(range(3, 11))
    assert [row.calls for row in report.costs] == [3, 3]
    assert "The profiler saw no work on the GPU" in first_screen(report) and not report.is_measured


def test_the_callers_autograd_graph_is_left_alone():
    leaf = torch.ones(4, requires_grad=True)
    hidden = leaf.exp()
    report = fxfuser.profile(lambda x: x.sin(), hidden)
    assert [row.phase for row in report.costs].count("backward") == 1
    hidden.sum().backward()
    torch.testing.assert_close(leaf.grad, leaf.exp())


def test_bad_calls_get_clear_errors():
    with pytest.raises(TypeError, match="expected a function or a module"):
        fxfuser.profile(3)
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="already running"):
        fxfuser.profile(torch.sin, torch.ones(2))
    tracked = (leaf := torch.ones(2, requires_grad=True)).clone()
    with pytest.raises(RuntimeError, match="updates in place an argument that autograd tracks"):
        fxfuser.profile(lambda x: x.mul_(3).sin(), tracked)
    assert tracked.tolist() == torch.autograd.grad(tracked.sum(), leaf)[0].tolist() == [3, 3]
    assert fxfuser.profile(lambda: 3).costs == []
