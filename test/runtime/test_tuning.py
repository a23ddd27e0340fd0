"""`mode="max-autotune"`. Without a GPU, the candidates run in the emulator and a stand-in gives their times."""

import warnings
from dataclasses import replace

import pytest
import torch

import fxfuser
from fxfuser.core.warnings import warn_once
from fxfuser.lowering.variants import Variants
from fxfuser.runtime import tuning

from support import check, check_calls

pytestmark = pytest.mark.filterwarnings("error::fxfuser.ModeWarning")


def offer(monkeypatch, *edits):
    """The candidates are the default kernel, and its source after each of `edits`."""

    def candidates(self, call):
        default = self.choose(call)
        sources = [edit(default.kernel.source) for edit in edits]
        return [default, *(replace(default, kernel=replace(default.kernel, source=source)) for source in sources)]

    monkeypatch.setattr(Variants, "candidates", candidates, raising=False)


def signed(text):
    return lambda source: f"{source}    # {text}\n"


def rms_norm(x):
    return x * (x.square().mean(1, keepdim=True) + 1e-5).rsqrt()


@pytest.mark.parametrize("fn", [rms_norm, lambda x: x.sum(0), lambda x: x.sin() * 2])
@pytest.mark.slow
def test_the_schedules_own_candidates_all_pass(device, tuning_runs, fn):
    x = torch.rand(1024, 1024, device=device)
    torch.testing.assert_close(torch.compile(fn, backend="fxfuser")(x), fn(x))
    assert len(tuning_runs) == 1 and tuning_runs[0] > 1


def test_the_winner_runs_is_reported_and_is_remembered(device, tuning_runs, monkeypatch, tmp_path):
    offer(monkeypatch, signed("slow"), signed("fast"))
    monkeypatch.setenv("FXFUSER_DUMP", str(tmp_path / "plans"))
    x = torch.randn(8, 64, device=device)
    assert "# fast" in fxfuser.explain(rms_norm, x).kernels[0].source and tuning_runs == [3]
    assert "# fast" in (tmp_path / "plans/graph_0.txt").read_text()
    tuning._results.clear()
    assert "# fast" in check(rms_norm, x, kernels=1).kernels[0].source and tuning_runs == [3]

    offer(monkeypatch, signed("slow"), signed("newer"))
    assert "# newer" in fxfuser.explain(rms_norm, x).kernels[0].source and tuning_runs == [3, 3]
    for entry in tmp_path.glob("*/*.entry"):
        entry.write_bytes(entry.read_bytes()[:-1] + b"1")
    tuning._results.clear()
    assert "# newer" in fxfuser.explain(rms_norm, x).kernels[0].source and tuning_runs == [3, 3, 3]


def test_updates_and_scatters_reach_the_callers_tensors_once(device, tuning_runs, monkeypatch):
    def fn(table, index, totals, pair):
        found = table[index]
        index += 4
        totals.index_add_(0, found.long() % 3, found)
        torch._foreach_mul_(pair, 2)
        return found

    offer(monkeypatch, signed("other"))
    table, index = torch.arange(8.0, device=device), torch.arange(4, device=device)
    ours, eagers = ([table, index.clone(), table[:3].clone(), [table + 1, table + 2]] for _ in range(2))
    torch.testing.assert_close((torch.compile(fn, backend="fxfuser")(*ours), ours), (fn(*eagers), eagers))
    assert tuning_runs and set(tuning_runs) == {2}


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda source: source.replace("3.0", "3.01"), "results differ"),
        (lambda source: source[: source.rindex("    store(")], "results differ"),
        (lambda source: source.replace("store(", "stroe("), "stroe"),
    ],
)
def test_a_failing_candidate_is_dropped_and_reported(device, tuning_runs, monkeypatch, edit, reason):
    offer(monkeypatch, signed("sound"), edit)
    x = torch.randn(64, device=device)
    with pytest.warns(fxfuser.ModeWarning, match=f"(?s)drops a candidate for pointwise_mul.*{reason}"):
        assert "# sound" in fxfuser.explain(lambda x: x * 3.0, x).kernels[0].source
    assert tuning_runs == [2]


def test_sizes_within_a_factor_of_two_share_a_result(device, tuning_runs, monkeypatch):
    offer(monkeypatch, signed("other"))
    compiled = torch.compile(rms_norm, backend="fxfuser", dynamic=True)
    for rows in (9, 10, 15, 33):
        x = torch.randn(rows, 40, device=device)
        torch.testing.assert_close(compiled(x), rms_norm(x))
    assert tuning_runs == [2, 2]
    assert "# other" in check_calls(rms_norm, [[x]]).kernels[0].source


def test_a_misaligned_call_puts_tuning_off(device, tuning_runs, monkeypatch):
    offer(monkeypatch, signed("other"))
    compiled, x = torch.compile(lambda x: x * 3, backend="fxfuser"), torch.randn(68, device=device)
    for start, count in ((1, 0), (0, 1), (3, 1)):
        torch.testing.assert_close(compiled(x[start:][:64]), x[start:][:64] * 3)
        assert len(tuning_runs) == count


def test_deterministic_algorithms_keep_the_default(device, tuning_runs, monkeypatch):
    offer(monkeypatch, signed("other"))
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.warns(fxfuser.ModeWarning, match="deterministic"):
            assert "# other" not in check(rms_norm, torch.randn(8, 64, device=device), kernels=1).kernels[0].source
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_emulator_does_not_tune(monkeypatch):
    monkeypatch.setenv("FXFUSER_MODE", "max-autotune")
    warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fxfuser.ModeWarning)
        check(rms_norm, torch.randn(8, 64), kernels=1)
    assert sorted(str(w.message)[:21] for w in caught) == ["fxfuser does not tune", "fxfuser runs a graph "]


@pytest.mark.gpu
def test_tuned_kernels_are_replayed(monkeypatch):
    def fn(x, w):
        return rms_norm(x @ w).sum(0)

    monkeypatch.setattr(tuning, "_results", {})
    compiled, w = torch.compile(fn, backend="fxfuser", mode="max-autotune"), torch.rand(512, 512, device="cuda")
    for x in torch.rand(3, 4096, 512, device="cuda"):
        with torch.profiler.profile() as profiler:
            result = compiled(x, w)
        torch.testing.assert_close(result, fn(x, w), atol=0, rtol=1e-4)
    assert tuning._results and any("GraphLaunch" in event.name for event in profiler.events())
