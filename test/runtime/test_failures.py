"""What goes wrong at one call costs no more than it must, and long or concurrent use wears nothing out."""

import gc
import resource
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fxfuser
from fxfuser.core.warnings import warn_once
from fxfuser.inspection.report import Report
from fxfuser.runtime import buffers, launcher
from fxfuser.runtime.debug import diagnosis
from fxfuser.runtime.gpu import driver

from support import check, logging_backend, plant, run_reproducer, whole_numbers


@pytest.fixture
def lenient(monkeypatch):
    """The fallback warnings that are given."""
    monkeypatch.delenv("FXFUSER_STRICT")
    monkeypatch.setattr(diagnosis, "_scripts", {})
    warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", fxfuser.FallbackWarning)
        yield caught


def three_kernels(x, w):
    return (((x + 1) @ w).tanh() @ w).relu()


def test_a_kernel_that_does_not_compile_costs_only_its_partition_and_leaves_a_script(device, lenient, monkeypatch):
    plant(monkeypatch, r"tanh\(x", "tanh((x")
    left = ["aten.mm.default", "aten.tanh.default"]
    check(three_kernels, *torch.randn(2, 8, 8, device=device), kernels=2, fallbacks=left)
    (warning,) = lenient
    assert "never closed" in str(warning.message)
    alone = run_reproducer(warning.message)
    assert alone.returncode == 1 and "never closed" in alone.stderr.splitlines()[-1], alone.stderr


def test_the_script_of_a_fault_in_lowering_lowers_those_ops_again(lenient, monkeypatch):
    monkeypatch.setattr("fxfuser.lowering.kernel._index_bounds", lambda sections: 1 / 0)
    check(lambda x: x.t().softmax(1)[:2], torch.randn(8, 6), kernels=0, fallbacks=None)
    (warning,) = lenient
    script = Path(str(warning.message).rpartition("python ")[2])
    with pytest.raises(Exception, match="ZeroDivisionError"):
        exec(script.read_text(), {})
    monkeypatch.undo()
    with pytest.raises(SystemExit) as ending:
        exec(script.read_text(), {})
    assert ending.value.code is None


@pytest.mark.parametrize("good_calls", [0, 1], ids=["while it is tuned", "while it is recorded"])
@pytest.mark.parametrize("mode", ["default", "max-autotune"])
@pytest.mark.filterwarnings("ignore::fxfuser.ModeWarning")
def test_a_failure_after_an_update_is_raised_and_not_run_again(device, mode, good_calls, lenient, monkeypatch):
    real, should_fail = launcher.launch_function, False

    def launch_function(launch, *rest):
        run = real(launch, *rest)

        def run_or_fail(*args):
            if should_fail and "relu" in launch.name:
                raise RuntimeError("the launch failed")
            run(*args)

        return run_or_fail

    def step(counts, w):
        counts += 1
        return (counts @ w).relu()

    monkeypatch.setattr(launcher, "launch_function", launch_function)
    compiled = torch.compile(step, backend="fxfuser", mode=mode)
    counts, w = torch.zeros(4, device=device), torch.ones(4, 3, device=device)
    for _ in range(good_calls):
        compiled(counts, w)
    should_fail = True
    with pytest.raises(RuntimeError, match="the launch failed"):
        compiled(counts, w)
    assert counts.tolist() == [good_calls + 1] * 4 and not lenient
    should_fail = False
    assert compiled(counts, w).tolist() == [4 * (good_calls + 2)] * 3


def split_reductions(x):
    """Each of these needs scratch space and tickets."""
    rows = x * x.amax(1, keepdim=True)
    return x.sum(), (rows @ x[: x.shape[1]]).sum(0), rows.sum(0), rows


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.filterwarnings("ignore::fxfuser.ModeWarning")
def test_threads_on_streams_of_their_own_do_not_disturb_each_other(device, mode, dynamic):
    is_gpu, ran = device == "cuda", []
    if not is_gpu and mode != "default":
        pytest.skip("only a GPU replays")
    threads, calls, rows = (8, 200, 4096) if is_gpu else (3, 2, 1024)
    compiled = torch.compile(split_reductions, backend=logging_backend(ran, mode=mode), dynamic=dynamic)
    inputs = [whole_numbers(rows + 8 * k * dynamic, 128, device=device) for k in range(threads)]
    expected = [[result.double() for result in split_reductions(x.double())] for x in inputs]
    compiled(inputs[0])
    assert sum("take_ticket" in kernel.source for kernel in Report(ran).kernels) >= 2
    together = threading.Barrier(threads, timeout=120)
    if is_gpu:
        torch.cuda.synchronize()

    def work(k):
        with torch.cuda.stream(torch.cuda.Stream()) if is_gpu else nullcontext():
            wrong = torch.zeros((), dtype=torch.int64, device=device)
            together.wait()
            for call in range(calls):
                if is_gpu and call % 20 == 0:
                    torch.cuda._sleep(20_000_000)  # Launches pile up behind this, and then run side by side.
                for actual, right in zip(compiled(inputs[k]), expected[k], strict=True):
                    wrong += (actual != right).sum()
            return wrong.item()

    with ThreadPoolExecutor(threads) as pool:
        assert list(pool.map(work, range(threads))) == [0] * threads


@pytest.mark.gpu
def test_streams_share_no_tickets():
    def tickets():
        with torch.cuda.stream(torch.cuda.Stream()):
            return [buffers.tickets(4, 0, torch.device("cuda", 0)).data_ptr() for _ in range(2)]

    (first, again), (other, _) = tickets(), tickets()
    assert first == again != other


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.filterwarnings("ignore::fxfuser.ModeWarning")
def test_a_good_call_follows_one_that_ran_out_of_memory(device, mode):
    def outer(x, y):
        return (x / x.sum()).sort().values[:, None] * y

    ran = []
    compiled = torch.compile(outer, backend=logging_backend(ran, mode=mode), dynamic=True)
    x, one = torch.rand(1 << 17, device=device), torch.ones(1, device=device)
    for _ in range(3):
        with pytest.raises(RuntimeError, match=r"out of memory|allocate memory"):
            compiled(x, one.expand(1 << 32))
        torch.testing.assert_close(compiled(x, one.expand(3)), outer(x, one.expand(3)))
    assert len(set(ran)) == 1 and len(Report(ran[-1:]).kernels) >= 2


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["inference", "symbolic sizes", "training", "reduce-overhead"])
def test_ten_thousand_calls_leave_memory_flat(device, kind):
    is_gpu, ran = device == "cuda", []
    if not is_gpu and kind != "symbolic sizes":
        pytest.skip("the emulator takes a millisecond a launch")

    def fn(x, w):
        return F.layer_norm(x @ w, w.shape[1:]).sum(0) if is_gpu else x * 2

    backend = logging_backend(ran, mode=kind if kind == "reduce-overhead" else "default")
    compiled = torch.compile(fn, backend=backend, dynamic=kind == "symbolic sizes")
    w = torch.randn(64, 64, device=device, requires_grad=kind == "training")

    def memory_after(calls):
        for call in range(calls):
            rows = (4096 if is_gpu else 2) + call % 50 * (kind == "symbolic sizes")
            result = compiled(torch.ones(rows, 64 if is_gpu else 3, device=device), w)
            if kind == "training":
                result.sum().backward()
            del ran[1:]
        while gc.collect():  # What an earlier test compiled can take several rounds to go.
            pass
        on_device = (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) if is_gpu else ()
        return sys.getallocatedblocks(), resident_bytes(), on_device

    before, after = memory_after(500), memory_after(10_000)
    assert Report(ran).kernels
    assert after[0] - before[0] < 1000, "Python objects"
    assert after[1] - before[1] < 4 << 20, "resident memory"
    assert after[2] == before[2]


def test_a_kernel_is_loaded_although_torchs_allocator_holds_all_memory(monkeypatch):
    emptied, results = [], driver.driver.CUresult
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    monkeypatch.setattr(
        driver.driver,
        "cuModuleLoadData",
        lambda cubin: (results.CUDA_SUCCESS, "module") if emptied else (results.CUDA_ERROR_OUT_OF_MEMORY, None),
    )
    assert driver.loaded_module(b"cubin") == "module"
