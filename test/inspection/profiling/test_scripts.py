"""`FXFUSER_PROFILE`, on loops that know nothing of it."""

import atexit
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from fxfuser.frontend.script_profiling import script_profiler

from profile_support import take_the_cpu_for_a_gpu


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FXFUSER_PROFILE", str(tmp_path / "profiles"))
    script_profiler.cache_clear()
    profiler = script_profiler()
    yield tmp_path / "profiles"
    atexit.unregister(profiler.finish)
    profiler.finish()
    script_profiler.cache_clear()


def calls_of(text, *words):
    """The calls in the first row of the table of costs that has all these words."""
    return int(next(line for line in text.splitlines() if all(word in line for word in ("%", *words))).split()[3])


def test_a_step_spans_its_graph_breaks_its_layers_and_its_backward(folder, capsys):
    weight = nn.Parameter(torch.randn(8, 8))
    layer = torch.compile(lambda x: (x @ weight).tanh(), backend="fxfuser")

    @torch.compile(backend="fxfuser")
    def head(x):
        x = x.erf()
        torch._dynamo.graph_break()
        return x.sum()

    def train(layer, head):
        losses, weight.data = [], torch.eye(8)
        for _ in range(4):
            loss = head(layer(layer(layer(weight * 2))))
            (gradient,) = torch.autograd.grad(loss, weight)
            weight.data -= 0.1 * gradient
            losses.append(loss.item())
        return losses

    assert train(layer, head) == pytest.approx(train(lambda x: (x @ weight).tanh(), lambda x: x.erf().sum()))
    text = (folder / "profile_0.txt").read_text()
    assert calls_of(text, "forward", "pointwise_tanh") == 3 and calls_of(text, "forward", "pointwise_erf") == 1
    assert "backward" in text and "peak memory" in text and "torch._dynamo.graph_break()" in text
    assert sorted(path.name for path in folder.iterdir()) == ["profile_0.html", "profile_0.txt"]
    assert str(folder / "profile_0.html") in capsys.readouterr().err and not torch.autograd._profiler_enabled()


def test_measuring_starts_anew_after_a_recompile_and_keeps_earlier_files(folder):
    folder.mkdir()
    (folder / "profile_0.txt").write_text("earlier")
    compiled = torch.compile(lambda x: x @ x.t(), backend="fxfuser")
    for rows in (4, 4, 6, 50, 50):
        compiled(torch.ones(rows, 3))
    assert (folder / "profile_0.txt").read_text() == "earlier"
    assert "float32[50, 50]" in (folder / "profile_1.txt").read_text()


@pytest.mark.parametrize("steps", [7, 8, 9])
def test_a_gpu_needs_eight_steps(folder, monkeypatch, steps):
    take_the_cpu_for_a_gpu(monkeypatch)
    compiled, x = torch.compile(lambda x: (x @ x).erf(), backend="fxfuser", mode="reduce-overhead"), torch.eye(32)
    for _ in range(steps):
        assert torch.allclose(compiled(x), x.erf())
    assert any(folder.iterdir()) == (steps == 9)
    script_profiler().finish()
    text = (folder / "profile_0.txt").read_text()
    assert ("Give it 8 steps" in text) == (steps == 7) and calls_of(text, "pointwise_erf") == 1
    assert not torch.autograd._profiler_enabled()


def test_a_folder_that_cannot_be_made_is_an_error(folder):
    folder.write_text("a file")
    with pytest.raises(Exception, match="cannot make the folder in FXFUSER_PROFILE"):
        torch.compile(torch.sin, backend="fxfuser")(torch.ones(2))


@pytest.mark.slow
def test_a_short_script_gets_estimates_at_its_exit_although_its_program_is_cached(tmp_path):
    script = "import torch, fxfuser\nfor _ in 'ab': torch.compile(torch.erf, backend='fxfuser')(torch.ones(4))"
    cached = {"TORCHINDUCTOR_AUTOGRAD_CACHE": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCH_LOGS": "fxfuser"}

    def log_of(**more):
        environment = os.environ | cached | more
        return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True).stderr

    assert b"the program is cached" in log_of()
    assert b"fxfuser has written this profile" in log_of(FXFUSER_PROFILE=str(tmp_path))
    text = (tmp_path / "profile_0.txt").read_text()
    assert "ended too soon" in text and calls_of(text, "pointwise_erf") == 1
