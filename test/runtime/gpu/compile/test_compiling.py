"""How a kernel gets its cubin. NVVM needs no GPU, so these run everywhere."""

import errno
import functools
import re
import shutil
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock, call

import pytest
import torch

from fxfuser.compiler import compile_graph
from fxfuser.core.options import Options
from fxfuser.language.kernel import KernelBuildError, MissingRequirement
from fxfuser.runtime import building, executable, launcher
from fxfuser.runtime.emulator import EmulatedKernel
from fxfuser.runtime.gpu.compile import cache, cubins, pipeline, workers

from support import FLOATS, handwritten, kernels_of, trace

SM90 = (9, 0)


@functools.cache
def kernel(factor=2):
    return kernels_of(lambda x: x * factor, (64,))[0].kernel


def misspelt():
    return replace(kernel(), source=kernel().source.replace("store", "stroe"))


@pytest.fixture(scope="module", autouse=True)
def no_helper_is_left():
    """The tests that start a helper share it, since that takes seconds."""
    yield
    workers.stop()


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("FXFUSER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cubins, "_cubins", {})
    monkeypatch.setattr(cubins, "_failures", {})
    monkeypatch.setattr(workers, "_cores", lambda: 2)


@pytest.fixture
def no_helper(monkeypatch):
    monkeypatch.setattr(workers, "_helpers", {})
    monkeypatch.setattr(workers, "_cores", lambda: 1)


def in_a_worker(*arguments):
    (job,) = workers.as_completed([workers.submit(eval, *arguments)])
    return job.outcome.value


def entries(tmp_path):
    return sorted(tmp_path.glob("cache/*/*"))


def test_a_later_process_finds_the_cubin(monkeypatch):
    first = cubins.cubin_of(kernel(), SM90)
    cubins._cubins.clear()
    monkeypatch.setattr(cubins, "compile_kernel", lambda *arguments: pytest.fail("compiled again"))
    assert cubins.cubin_of(kernel(), SM90) == first and first.startswith(b"\x7fELF")


def test_whatever_changes_a_cubin_is_a_miss(monkeypatch):
    cache.store(kernel(), SM90, b"cubin")
    first, *others = kernel().parameters
    unaligned = replace(kernel(), parameters=(replace(first, type=replace(first.type, aligned=False)), *others))
    assert cache.load(kernel(), SM90) == b"cubin" and cache.load(kernel(), (8, 0)) is None
    assert [cache.load(k, SM90) for k in (kernel(3), unaligned, replace(kernel(), threads=32))] == [None] * 3
    monkeypatch.setattr(cache, "_toolchain", lambda: b"another release")
    assert cache.load(kernel(), SM90) is None


def test_an_edit_to_any_source_of_the_compiler_changes_the_key(tmp_path, monkeypatch):
    copy = shutil.copytree(cache._PACKAGE, tmp_path / "fxfuser", ignore=shutil.ignore_patterns("__pycache__"))
    before = cache._toolchain()
    monkeypatch.setattr(cache, "_PACKAGE", copy)
    digests = [cache._toolchain.__wrapped__()]
    for name in ("language/primitives.py", "runtime/gpu/intrinsics/arithmetic.py", "runtime/gpu/new/nested/file.py"):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        with open(copy / name, "a") as file:
            file.write("# An edit.\n")
        digests.append(cache._toolchain.__wrapped__())
    assert digests[0] == before and len(set(digests)) == 4


def test_a_compile_imports_no_torch_and_no_source_that_the_key_leaves_out():
    """A worker imports only what compiling needs, so its modules are all that can decide a cubin."""
    kernels = [kernel(), replace(kernel(), checks_bounds=True)]
    job = (
        "[compile(kernel, (9, 0)) for kernel in kernels] and "
        "{name: vars(module).get('__file__') for name, module in __import__('sys').modules.items() if module}"
    )
    workers.start()
    modules = in_a_worker(job, {"compile": pipeline.compile_kernel, "kernels": kernels})
    assert "torch" not in modules and "fxfuser.runtime.gpu.intrinsics.registers" in modules
    hashed = cache._sources()
    left_out = {name for name, path in modules.items() if name.startswith("fxfuser") and Path(path) not in hashed}
    # `Size` annotates a launch, and no `Kernel` holds one. The rest are the packages on the way.
    assert left_out <= {"fxfuser", "fxfuser.runtime", "fxfuser.core", "fxfuser.core.sizes"}


def test_each_compile_and_each_hit_is_logged(logged):
    cubins.cubin_of(kernel(), SM90)
    cubins._cubins.clear()
    workers.start()
    cubins.compile_together([kernel(), kernel(3)], SM90)
    usage = r"in \d+\.\d\d s, [1-9]\d* registers, 0 bytes spilled"
    events = [f"compiled in this process {usage}", "cache hit", f"compiled in a worker {usage}"]
    expected = "\n".join(f"{kernel().name} for sm_90: {event}" for event in events)
    assert re.fullmatch(expected, "\n".join(line for line in logged if line.startswith(kernel().name))), logged


def test_the_lowest_register_limit_that_needs_no_spills_applies(monkeypatch):
    """All 48 values are live at once: the barrier stands between their loads and their stores."""
    body = "i = (unroll(12) * 1024 + thread) * 4\nx = load(out, i, 4)\nbarrier()\nstore(out, i, x * x, 4)"
    held, reports, assemble = handwritten(body, threads=128, out=torch.zeros(1))[0], [], pipeline.assemble
    monkeypatch.setattr(pipeline, "assemble", lambda *job: reports.append(assemble(*job)) or reports[-1])
    compiled = pipeline.compile_kernel(replace(held, register_limits=(40, 128, 255)), SM90)
    assert [" 0 bytes spill stores" in report for _, report in reports] == [False, True]
    assert 48 < compiled.registers <= 128 and compiled.spilled_bytes == 0 and compiled.cubin == reports[1][0]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path, damage):
    cache.store(kernel(), SM90, b"cubin")
    (entry,) = entries(tmp_path)
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.load(kernel(), SM90) is None
    assert cubins.cubin_of(kernel(), SM90) == cache.load(kernel(), SM90)


def test_a_cache_that_cannot_be_made_costs_nothing(tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert cubins.cubin_of(kernel(), SM90).startswith(b"\x7fELF")


def test_a_kernel_that_does_not_compile_is_tried_once_and_blames_no_other(monkeypatch, no_helper):
    bad, tried, compile_kernel = misspelt(), [], cubins.compile_kernel
    monkeypatch.setattr(cubins, "compile_kernel", lambda *job: tried.append(job[0]) or compile_kernel(*job))
    cubins.compile_together([bad, kernel()], SM90)
    for _ in range(2):
        with pytest.raises(KernelBuildError, match="stroe") as raised:
            cubins.cubin_of(bad, SM90)
        assert not isinstance(raised.value, MissingRequirement)
    assert tried.count(bad) == 1 and set(cubins._cubins) == {(kernel(), SM90)}


@pytest.mark.parametrize("shortage", [MemoryError(), RecursionError(), OSError(errno.EMFILE, "Too many open files")])
def test_a_shortage_is_held_against_neither_kernel_nor_machine(monkeypatch, shortage):
    with monkeypatch.context() as patch, pytest.raises(type(shortage)):
        patch.setattr(cubins, "compile_kernel", Mock(side_effect=shortage))
        cubins.cubin_of(kernel(), SM90)
    assert cubins.cubin_of(kernel(), SM90).startswith(b"\x7fELF")


def test_workers_start_warm_and_without_torch_and_compile_what_this_process_would(tmp_path, monkeypatch):
    kernels = [kernels_of(lambda x: x.softmax(0), (64,), dtype=dtype)[0].kernel for dtype in FLOATS]
    workers.start()
    loaded = "[name in __import__('sys').modules for name in ('numba.cuda.np.arrayobj', 'torch')]"
    assert in_a_worker(loaded) == [True, False]

    here = Mock(wraps=cubins._compile_here)
    monkeypatch.setattr(cubins, "_compile_here", here)
    cubins.compile_together([*kernels, misspelt(), kernels[0]], SM90)
    assert here.call_args_list == [call(misspelt(), SM90)] and len(entries(tmp_path)) == len(kernels)
    assert [len(cubins.cubin_of(k, SM90)) for k in kernels] == [len(cubins.compile_cubin(k, SM90)) for k in kernels]
    with pytest.raises(KernelBuildError, match="stroe"):
        cubins.cubin_of(misspelt(), SM90)


@pytest.fixture
def emulated_gpu(monkeypatch):
    """Has CPU tensors take the GPU's way to their cubins, before they run in the emulator. Lists what was built."""
    built = []

    def compile_ahead(launches, options, dispatcher):
        late = cubins.start_compiling([launch.general.choice.kernel for launch in launches], SM90)
        return {torch.device("cpu"): late} if late else {}

    def build(kernel, device):
        built.append(cubins._cubins.get((kernel, SM90)))
        return EmulatedKernel(kernel)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: SM90)
    monkeypatch.setattr(executable, "compile_ahead", compile_ahead)
    monkeypatch.setattr(launcher, "build", build)
    monkeypatch.setattr(cubins, "_compile_here", lambda *job: pytest.fail("compiled in this process"))
    return built


def test_compiling_a_graph_waits_for_no_kernel_and_its_first_call_for_all(emulated_gpu):
    x, fn = torch.randn(8, 8), lambda x: (x.sin() @ x).cos()
    run = compile_graph(trace(fn, (8, 8)), Options(strict=True)).executable.run
    assert not emulated_gpu and not cubins._cubins and len(cubins._jobs) == 2
    for _ in range(2):
        torch.testing.assert_close(run([x])[0], fn(x))
    assert [cubin[:4] for cubin in emulated_gpu] == [b"\x7fELF"] * 2 and not cubins._jobs


def test_a_kernel_that_a_later_call_needs_compiles_in_a_worker_under_its_time_limit(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: SM90)
    monkeypatch.setattr("fxfuser.runtime.gpu.loading.load", lambda kernel, index: cubins.cubin_of(kernel, SM90))
    monkeypatch.setattr(cubins, "_compile_here", lambda *job: pytest.fail("compiled in this process"))
    build, gpu = building.build.__wrapped__, torch.device("cuda", 0)
    assert build(kernel(), gpu).startswith(b"\x7fELF")
    monkeypatch.setattr(workers, "_SECONDS_FOR_A_JOB", 0.2)
    with pytest.raises(KernelBuildError, match=r"did not finish in 0\.2 seconds"):
        build(replace(kernel(), source=f"__import__('time').sleep(1000)\n{kernel().source}"), gpu)


@pytest.mark.gpu
def test_a_script_with_no_main_guard_compiles_in_workers_once(tmp_path):
    script = """
        import sys, torch, fxfuser
        print("started")

        def fn(x):
            for k in range(20):
                x = ((x + k % 4).sin() * 2).tanh() @ x.t()
            return x

        x = torch.eye(8, device="cuda", dtype=torch.float64) / 9
        torch.testing.assert_close(torch.compile(fn, backend="fxfuser", dynamic=sys.argv[1] == "dynamic")(x), fn(x))
        print("fxfuser.runtime.gpu.compile.numba_binding" in sys.modules)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    times = []
    for sizes in ("static", "static", "dynamic"):
        result = subprocess.run([sys.executable, tmp_path / "script.py", sizes], capture_output=True, text=True)
        assert result.stdout == "started\nFalse\n", result.stderr
        times.append([entry.stat().st_ino for entry in entries(tmp_path)])
    assert times[0] == times[1] and 4 <= len(times[0]) < len(times[2])
