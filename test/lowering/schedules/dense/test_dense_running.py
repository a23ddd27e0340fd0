"""A dense matmul's kernel under the modes and the debugging options, in a saved program, and with faults planted."""

import pytest
import torch
import torch.nn.functional as F

from fxfuser.core.options import Options
from fxfuser.language.kernel import TensorMap
from fxfuser.lowering.schedules.dense.candidates import CANDIDATES
from fxfuser.runtime import saving
from fxfuser.runtime.executable import Executable
from fxfuser.runtime.faults import KernelFault, VerificationError

from dense_support import always_fuse, fused_kernels, needs_hopper, quarters
from support import logging_backend, plan_for, plant, run_compiled, run_reproducer
from target_support import TARGETS


@pytest.fixture(autouse=True)
def fusing(monkeypatch):
    always_fuse(monkeypatch)
    monkeypatch.setattr("fxfuser.lowering.variants._caches", {})


def layer(x, w, residual):
    y = F.linear(x, w)
    z = y.relu() + residual
    return y, z, z.float().sum(0)


def operands(device, m=136, n=72, k=64):
    needs_hopper(device)
    return quarters(device, (m, k), (n, k), (m, n))


def assert_right(results, args):
    """The reference is from the CPU, since compute-sanitizer aborts in cuBLAS."""
    x, w, residual = (arg.cpu() for arg in args)
    y = F.linear(x.float(), w.float()).to(x.dtype)
    expected = y, y.relu() + residual, (y.relu() + residual).float().sum(0)
    assert all(torch.equal(ours.cpu(), right) for ours, right in zip(results, expected, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", CANDIDATES, ids=str)
def test_each_configuration_is_right(monkeypatch, shape):
    always_fuse(monkeypatch, shape)
    args = operands("cuda", 1100, 520, 520)
    results, report = run_compiled(layer, *args)
    assert str(shape) in fused_kernels(report)[0].source
    assert_right(results, args)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", CANDIDATES[::3], ids=str)
def test_the_bounds_check_lets_it_pass(monkeypatch, shape):
    monkeypatch.setenv("FXFUSER_CHECK_BOUNDS", "1")
    test_each_configuration_is_right(monkeypatch, shape)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r" *wait_for_phase\(full.*\n", "", "before it is full"),
        (r" *wait_for_phase\(empty.*\n", "", "in use|phase"),
        (r" *fence_async_proxy\(\)\n", "", "fence_async_proxy"),
        (r"wait_for_wgmma\(0, sums\)", "sums", "wait_for_wgmma"),
        (r"(expect_bytes\(full, stage, )", r"\g<1>16 + ", "deadlock"),
    ],
    ids=["read before it is full", "refilled in use", "no proxy fence", "sums before their wait", "deadlock"],
)
def test_the_emulator_finds_a_planted_fault(monkeypatch, old, new, message):
    plan_for(monkeypatch, TARGETS["sm_90"]._replace(multiprocessors=1, largest_cluster=1))
    plant(monkeypatch, old, new)
    with pytest.raises(KernelFault, match=message):
        run_compiled(layer, *operands("cpu", 64, 64, 640))


def test_a_tile_outside_shared_memory_is_reported_and_does_not_hang(monkeypatch, device):
    monkeypatch.setenv("FXFUSER_CHECK_BOUNDS", "1")
    plant(monkeypatch, r"tma_load\(a_tiles, ", "tma_load(a_tiles, 1048576 + ")
    with pytest.raises(KernelFault, match="out-of-bounds tma_load of a_tiles"):
        run_compiled(layer, *operands(device))


def test_a_tensor_map_that_leaves_its_tensor_is_reported(monkeypatch, device):
    monkeypatch.setenv("FXFUSER_CHECK_BOUNDS", "1")
    monkeypatch.setattr("fxfuser.lowering.codegen.builder.TensorMap", lambda *fields: TensorMap(*fields[:-1], 8))
    with pytest.raises(KernelFault, match="the tensor map in0_map covers elements 8 to"):
        run_compiled(layer, *operands(device))


@pytest.mark.slow
def test_verify_finds_a_wrong_epilogue_and_writes_a_script_that_runs(monkeypatch, device):
    monkeypatch.setenv("FXFUSER_VERIFY", "1")
    args = operands(device)
    assert_right(run_compiled(layer, *args)[0], args)
    plant(monkeypatch, r"f32\(0\.0\)", "f32(1.0)")
    with pytest.raises(VerificationError) as error:
        run_compiled(layer, *args)
    rerun = run_reproducer(error.value)
    assert rerun.returncode == 1 and "Traceback" not in rerun.stderr, rerun.stderr


def test_a_saved_program_keeps_its_tensor_maps(device):
    ran, args = [], operands(device)
    torch.compile(layer, backend=logging_backend(ran))(*args)
    text = saving.dumps(ran[0].executable.program)
    assert b"TensorMap" in text
    assert_right(Executable(saving.loads(text), Options()).run([*args]), args)


@pytest.mark.slow
def test_autotuning_times_every_candidate_and_the_library(device, tuning_runs):
    args = operands(device)
    results, report = run_compiled(layer, *args)
    assert tuning_runs == [len(CANDIDATES) + 1] and "no kernel was faster" in str(report)
    assert_right(results, args)


@pytest.mark.gpu
def test_a_cuda_graph_replays_it_with_new_operands():
    compiled = torch.compile(lambda *args: (layer(*args), args[0].neg()), backend="fxfuser", mode="reduce-overhead")
    for _ in range(4):  # A graph of one launch would not be recorded.
        assert_right(compiled(*(args := operands("cuda", 1100, 520, 520)))[0], args)
    with torch.profiler.profile() as profiler:
        compiled(*args)
        torch.cuda.synchronize()
    names = [event.name for event in profiler.events()]
    assert "cudaGraphLaunch" in names and any(name.startswith("wgmma_") for name in names)


@pytest.mark.gpu
def test_totals_have_the_same_bits_every_time_also_beside_other_work():
    x, w, residual = (torch.randn_like(t) for t in operands("cuda", 8200, 2056, 256))
    compiled, stream, large = torch.compile(layer, backend="fxfuser"), torch.cuda.Stream(), torch.ones(1 << 28).cuda()
    first = compiled(x, w, residual)
    for _ in range(8):
        with torch.cuda.stream(stream):  # Blocks then start late, and leave their totals to the last.
            large.sin_()
        assert all(map(torch.equal, compiled(x, w, residual), first))
    torch.testing.assert_close(first[2], first[1].double().sum(0).float())
