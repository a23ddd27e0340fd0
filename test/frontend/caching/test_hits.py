"""A program from the cache does all that a new one does."""

import cProfile
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxfuser
from fxfuser.frontend import aot, replay_planning
from fxfuser.frontend.caching import store
from fxfuser.lowering import launches
from fxfuser.runtime import saving, tuning
from fxfuser.runtime.cudagraphs import recording, replay
from fxfuser.runtime.gpu.compile import cache as kernel_cache
from fxfuser.runtime.gpu.compile import workers

from replay_support import StandIn
from support import aliasing, plant


def loss(x, weight):
    return F.gelu(F.layer_norm(x, x.shape[-1:]) @ weight).square().mean()


def operands(device="cpu", rows=5, **settings):
    return [torch.randn(shape, device=device, **settings) for shape in ((rows, 8), (8, 6))]


@torch.compiler.nested_compile_region
def region(x, weight):
    return (x @ weight @ weight.t()).tanh()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def under_autocast(x, weight):
    with torch.autocast(x.device.type, torch.bfloat16):
        return (x.sin() @ weight).float()


PROGRAMS = {
    "plain": loss,
    "constant": lambda x, w: x @ w * torch.tensor([1.5, -0.0, 3, 4, 5, 6], device=x.device),
    "regions": lambda x, w: region(region(x * 2, w), w),
    "branches": lambda x, w: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)) @ w,
    "checkpoint": lambda x, w: checkpoint(loss, x, w, use_reentrant=False),
    "function": lambda x, w: Reversed.apply(x) @ w,
    "complex": lambda x, w: torch.fft.rfft(x @ w).mul(2j).abs(),
    "autocast": under_autocast,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_second_start_plans_neither_forward_nor_backward(cache, device, name):
    args, tolerance = operands(device, requires_grad=True), {"atol": 1e-4, "rtol": 1e-4}
    assert not cache.check(PROGRAMS[name], args, tolerance=tolerance) and cache.planned == ["forward", "backward"]
    kernels, entries = set(cache.built), cache.entries
    assert cache.check(PROGRAMS[name], args, tolerance=tolerance), cache.messages
    assert set(cache.built) == kernels and len(entries) == 1 and cache.entries == entries


def test_a_forward_alone_leaves_its_backward_in_the_cache(cache, device):
    args = operands(device, requires_grad=True)
    torch.compile(loss, backend="fxfuser", dynamic=False)(*args)
    assert cache.check(loss, args)


@pytest.mark.parametrize("returns_a_view", [False, True])
def test_a_hit_keeps_the_cheap_call_updates_and_aliases(cache, device, returns_a_view):
    def fn(x):
        x.mul_(2)
        return x[1:] if returns_a_view else x + 1

    for is_warm in (False, True):
        cache.restart()
        compiled, x = torch.compile(fn, backend="fxfuser"), torch.ones(4, device=device)
        compiled(x)
        with cProfile.Profile() as profile:
            result = compiled(x)
        wrappers = [call.code for call in profile.getstats() if "runtime_wrappers" in str(call.code)]
        assert bool(wrappers) == returns_a_view, wrappers
        assert cache.has_hit == is_warm and x.tolist() == [4] * 4 and x._version >= 2
        assert result[0] == 5 - returns_a_view and aliasing([x, result]) == [0, 1 - returns_a_view]


def test_an_optimizers_step_updates_the_tensors_of_this_process(cache, device):
    for is_warm in (False, True):
        cache.restart()
        ours = [x.requires_grad_() for x in operands(device)]
        eagers = [x.detach().clone().requires_grad_() for x in ours]
        first, second = (torch.optim.SGD(group, 0.1, momentum=0.9, foreach=True) for group in (ours, eagers))
        step = torch.compile(first.step, backend="fxfuser")
        for _ in range(3):
            for x, y in zip(ours, eagers, strict=True):
                x.grad = y.grad = torch.randn_like(x)
            step(), second.step()
        torch.testing.assert_close(ours, eagers)
        assert cache.built and cache.has_hit == is_warm, cache.messages


def test_a_hit_has_the_variants_met_so_far_and_can_add_more(cache, device, monkeypatch):
    def fn(x):
        return x.softmax(-1)

    small, large, other = (
        [torch.randn(rows, width, device=device)] for rows, width in ((3, 7), (600, 128), (601, 1000))
    )
    assert not cache.check(fn, small, large, dynamic=True)
    kernels, lowered = set(cache.built), []
    real = launches.Specializer._lower
    monkeypatch.setattr(launches.Specializer, "_lower", lambda *args: lowered.append(1) or real(*args))
    assert cache.check(fn, large, small, dynamic=True) and set(cache.built) == kernels and not lowered
    assert cache.check(fn, other, dynamic=True) and lowered
    lowered.clear()
    assert cache.check(fn, other, large, dynamic=True) and not lowered and len(cache.entries) == 1


def test_a_hit_has_the_tuning_results(cache, device, tuning_runs, monkeypatch, tmp_path):
    args = [torch.randn(1 << 18, device=device)]

    def fn(x):
        return x * 2

    assert not cache.check(fn, args) and len(tuning_runs) == 1
    winner = cache.built[-1]
    monkeypatch.setattr(tuning, "_results", {})
    monkeypatch.setenv("FXFUSER_CACHE_DIR", str(tmp_path / "empty"))
    assert cache.check(fn, args) and len(tuning_runs) == 1 and cache.built[-1] == winner != cache.built[0]


def test_a_hit_replays_cuda_graphs(cache, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(replay, "recorder_on", lambda device: StandIn())
        monkeypatch.setattr(replay_planning, "can_record_on", lambda device: True)
    replays, real = [], recording.Recording.replay
    monkeypatch.setattr(recording.Recording, "replay", lambda *args: replays.append(1) or real(*args))
    counts = []
    for is_warm in (False, True):
        calls = [operands(device, requires_grad=True) for _ in range(3)]
        assert cache.check(loss, *calls, mode="reduce-overhead") == is_warm
        counts.append(len(replays))
    assert counts[1] == 2 * counts[0] > 0


def test_a_hit_verifies_its_kernels(cache, monkeypatch):
    plant(monkeypatch, r"\* 2", "* 3")
    x = torch.zeros(4)
    for is_warm in (False, True):
        cache.restart()
        compiled = torch.compile(lambda x: x * 2, backend="fxfuser", options={"verify": True})
        compiled(x)
        with pytest.raises(fxfuser.VerificationError, match=r"test_hits\.py"):
            compiled(x + 1)
        assert cache.has_hit == is_warm


def test_a_dump_is_written_although_the_cache_has_the_graph(cache, tmp_path):
    cache.check(loss, operands())
    for number in range(2):
        cache.check(loss, operands(), options={"dump": tmp_path / "dump"})
        assert (tmp_path / f"dump/graph_{number}.txt").exists() and [
            *(tmp_path / f"dump/passes/graph_{number}").iterdir()
        ]


def test_a_hit_gives_the_warnings_of_compiling(cache):
    for is_warm in (False, True):
        with pytest.warns(fxfuser.ModeWarning, match="it holds a CPU tensor"):
            assert cache.check(loss, operands(), mode="reduce-overhead") == is_warm


def test_a_hit_leaves_to_pytorch_the_calls_that_it_was_not_planned_for(cache):
    def fn(x, y):
        x.add_(1)
        return x * y

    cache.check(fn, [torch.zeros(4), torch.ones(4)])
    cache.restart()
    compiled, memory = torch.compile(fn, backend="fxfuser"), torch.ones(5)
    compiled(torch.zeros(4), torch.ones(4))
    with pytest.warns(fxfuser.FallbackWarning, match="overlaps another"):
        assert compiled(memory[:4], memory[1:]).tolist() == [4, 4, 4, 2] and cache.has_hit


def test_a_hits_backward_takes_batched_gradients_and_compiled_autograd(cache):
    def fn(x, weight):
        return region(region(x * 2, weight), weight).sum(1)

    args = operands(requires_grad=True)
    cache.check(fn, args), cache.check(loss, args)
    cache.restart()
    results = torch.compile(fn, backend="fxfuser")(*args), fn(*args)
    batched = [torch.autograd.grad(result, args, torch.eye(5), is_grads_batched=True) for result in results]
    torch.testing.assert_close(*batched)
    result = torch.compile(loss, backend="fxfuser")(*args)
    assert cache.has_hit
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        result.backward()
    torch.testing.assert_close([x.grad for x in args], [*torch.autograd.grad(loss(*args), args)])


def with_a_bit_flipped(data, share):
    place = int(len(data) * share)
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[:-1],
    "header": lambda data: with_a_bit_flipped(data, 0.01),
    "body": lambda data: with_a_bit_flipped(data, 0.9),
    "no pickle": lambda data: saving.sealed(b"other bytes", saving.unsealed(data)[0]),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_entry_is_a_miss(cache, name):
    cache.check(loss, operands())
    (entry,) = cache.entries
    entry.write_bytes(DAMAGE[name](entry.read_bytes()))
    assert [cache.check(loss, operands()) for _ in range(2)] == [False, True]


def test_another_users_entry_is_not_read(cache, monkeypatch):
    cache.check(loss, operands())
    if os.geteuid() == 0:
        os.chown(cache.entries[0], 1, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert not cache.check(loss, operands())


def test_a_cache_that_cannot_be_written_is_tried_once(cache):
    cache.folder.mkdir(exist_ok=True)
    (cache.folder / "aotautograd").write_text("a file")
    assert not cache.check(loss, operands(), operands())
    assert sum("not cached" in message for message in cache.messages) == 1


def test_a_graph_keeps_only_its_newest_entries(cache, monkeypatch):
    monkeypatch.setattr(store, "MOST_ENTRIES_OF_A_GRAPH", 2)

    def hits(tag):
        with torch.compiler.config.patch(cache_key_tag=tag):
            return cache.check(lambda x: x + 1, [torch.ones(3)])

    assert [*map(hits, "abccba")] == [0, 0, 0, 1, 1, 0] and len(cache.entries) == 2


def test_cache_artifacts_hold_the_latest_entry_and_say_why_they_do_not_fit(cache, monkeypatch):
    def reloaded():
        for entry in cache.entries:
            entry.unlink()
        torch.compiler.load_cache_artifacts(artifacts)

    cache.check(loss, operands(), operands(rows=700), dynamic=True, tolerance={"atol": 1e-4, "rtol": 1e-4})
    artifacts, info = torch.compiler.save_cache_artifacts()
    assert len(info.aot_autograd_artifacts) == 1
    reloaded()
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.simplefilter("ignore", fxfuser.EmulatorWarning)
        assert cache.check(loss, operands(), dynamic=True)
    reloaded()
    monkeypatch.setattr(torch, "__version__", "2.12.9")
    with pytest.warns(UserWarning, match=r"load_cache_artifacts.* where torch was .* here that is 2\.12\.9"):
        assert not cache.check(loss, operands(), dynamic=True)


def test_the_workers_start_with_dynamo_only_if_both_caches_are_empty(cache, monkeypatch, tmp_path):
    def starts(kernels):
        monkeypatch.setenv("FXFUSER_CACHE_DIR", str(tmp_path / kernels))
        torch.compiler.reset()
        aot.start_workers_early()
        with (
            mock.patch.object(workers, "start") as start,
            mock.patch.object(torch.cuda, "is_initialized", lambda: True),
        ):
            torch.compile(loss, backend=lambda module, inputs: module)(*operands())
        return start.called

    assert starts("none")
    kernel_cache.store("a kernel", (9, 0), b"cubin")
    assert not starts("none") and starts("other")
    cache.check(loss, operands())
    assert not starts("other")
