"""`profile` against the GPU's own counts, and on steps with a planted problem."""

import contextlib
import subprocess
import sys

import pytest
import torch

import fxfuser
from benchmarks.measuring import kernel_microseconds
from benchmarks.networks import build
from fxfuser.frontend import profiling

from profile_support import first_screen

pytestmark = pytest.mark.gpu


@pytest.mark.slow
@pytest.mark.parametrize(("name", "may_wait"), [("gpt2_train", True), ("resnet_train", True), ("dit_infer", False)])
def test_times_and_the_peak_agree_with_a_plain_run(name, may_wait, monkeypatch):
    network, plain, afresh = build(name, "cuda"), {}, profiling.compiled_afresh

    @contextlib.contextmanager
    def then_run_plainly(fn, backend):
        with afresh(fn, backend) as compiled:
            yield compiled
            plain["time"] = kernel_microseconds([lambda: network.step(compiled)], "cuda", 3)[0].total()
            network.module.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            network.step(compiled)
            plain["peak"] = torch.cuda.max_memory_allocated()

    monkeypatch.setattr(profiling, "compiled_afresh", then_run_plainly)
    with torch.set_grad_enabled(network.trains), torch.autocast("cuda", torch.bfloat16, network.autocast):
        report = fxfuser.profile(network.fn, *network.args)
    in_partitions = sum(row.microseconds for row in report.costs if row.places)
    print(f"{name}: {in_partitions:.0f} µs and {report.memory.peak_bytes} B, and in a plain run {plain}")
    assert report.is_measured and report.kernels and "lost" not in str(report)
    assert in_partitions == pytest.approx(plain["time"], rel=0.03)
    assert report.memory.peak_bytes == pytest.approx(plain["peak"], rel=0.1)
    names = {kernel.name for kernel in report.kernels}
    assert all(row.name in row.device_kernels for row in report.costs if row.name in names)
    assert [piece for piece in report.advice if not (may_wait and "host-bound" in piece)] == []


def test_a_slow_kernel_is_named_with_its_line():
    def fn(x, w):
        y = (x @ w).double()
        for _ in range(16):
            y = y.sin()
        return y.half()

    report = fxfuser.profile(fn, torch.randn(16384, 256, device="cuda"), torch.randn(256, 2048, device="cuda"))
    (piece,) = report.advice
    assert report.kernels[0].name in piece and "y = y.sin()" in piece
    assert piece.partition("\n")[0] in first_screen(report)


def many_launches(x, w):
    for _ in range(30):
        x = (x @ w).tanh()
    return x


def test_a_host_bound_step_and_its_graph_break_are_named():
    def fn(x, w):
        x = many_launches(x, w)
        torch._dynamo.graph_break()
        return many_launches(x, w)

    screen = first_screen(fxfuser.profile(fn, *torch.randn(2, 32, 32, device="cuda")))
    assert "host-bound" in screen and 'try mode="reduce-overhead"' in screen
    assert "This line breaks the graph: test_on_a_gpu.py:" in screen and "torch._dynamo.graph_break()" in screen


def test_under_cuda_graphs_partitions_still_have_their_times(monkeypatch):
    monkeypatch.setenv("FXFUSER_MODE", "reduce-overhead")
    report = fxfuser.profile(many_launches, *torch.randn(2, 32, 32, device="cuda"))
    assert "timed with CUDA graphs" in str(report) and "reduce-overhead" not in str(report)
    assert sum(row.calls for row in report.costs if row.places and row.microseconds) == 60


def test_state_ends_as_after_one_call_and_eager_ops_have_a_row():
    @torch.compiler.disable
    def in_eager(x):
        return x.sort().values

    def fn(x):
        return in_eager(x.add_(1) + torch.rand_like(x))

    x = torch.zeros(1 << 20, device="cuda")
    torch.compile(fn, backend="fxfuser")(x.clone())
    expected = torch.rand(4, device="cuda")
    torch.manual_seed(0)
    report = fxfuser.profile(fn, x)
    assert x.eq(1).all() and torch.equal(torch.rand(4, device="cuda"), expected)
    first = report.costs[0]
    assert (first.name, first.kind, first.calls) == ("aten.sort", "outside any graph", 1)
    assert first.lines[0].code == "return x.sort().values"


def test_a_step_that_runs_out_of_memory_is_covered_up_to_there():
    def fn(x):
        tall = (x @ x.t()).view(-1, 64)
        return tall @ tall.t()

    report = fxfuser.profile(fn, torch.randn(8192, 8, device="cuda"))
    assert "ran out of memory" in first_screen(report)
    assert report.memory.tensors[0].type == "float32[8192, 8192]"


SCRIPT = """
import torch
layers = torch.nn.Linear(4096, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 4096)
model = torch.nn.Sequential(*layers).cuda().bfloat16()
optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(16384, 4096, device="cuda").bfloat16()
compiled = torch.compile(lambda x: model(x).float().square().mean(), backend="fxfuser")
for _ in range(10):
    compiled(x).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_healthy_script_is_measured_and_gets_no_advice(tmp_path, monkeypatch):
    monkeypatch.setenv("FXFUSER_PROFILE", str(tmp_path))
    run = subprocess.run([sys.executable, "-c", f"import fxfuser{SCRIPT}"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    print(text := (tmp_path / "profile_0.txt").read_text().partition("\ngraph 0")[0])
    assert "The GPU works for" in text and "backward" in text and "outside any graph" in text
    assert "advice" not in text
