"""The disk cache and the compile workers. NVVM needs no GPU, so these run everywhere."""

import os
import signal
import subprocess
import sys
import textwrap
from dataclasses import replace

import pytest

from fxfuser.runtime.gpu import cache, cubins, workers

from support import FLOATS, kernels_of

SM90 = (9, 0)


def kernel(factor=2):
    return kernels_of(lambda x: x * factor, (64,))[0].kernel


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("FXFUSER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cubins, "_cubins", {})
    monkeypatch.setattr(workers, "_cores", lambda: 2)
    yield
    workers.stop()


def entries(tmp_path):
    return sorted(tmp_path.glob("cache/*/*"))


def test_a_later_process_finds_the_cubin(monkeypatch):
    first = cubins.cubin_of(kernel(), SM90)
    cubins._cubins.clear()
    monkeypatch.setattr(cubins, "compile_cubin", lambda *arguments: pytest.fail("compiled again"))
    assert cubins.cubin_of(kernel(), SM90) == first and first.startswith(b"\x7fELF")


def test_whatever_changes_a_cubin_is_a_miss(monkeypatch):
    cache.store(kernel(), SM90, b"cubin")
    first, *others = kernel().parameters
    unaligned = replace(kernel(), parameters=(replace(first, type=replace(first.type, aligned=False)), *others))
    assert cache.load(kernel(), SM90) == b"cubin" and cache.load(kernel(), (8, 0)) is None
    assert [cache.load(k, SM90) for k in (kernel(3), unaligned, replace(kernel(), threads=32))] == [None] * 3
    monkeypatch.setattr(cache, "_toolchain", lambda: b"another release")
    assert cache.load(kernel(), SM90) is None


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


def test_workers_give_the_cubins_and_leave_a_failure_to_be_reported(tmp_path):
    good, bad = [kernel(2), kernel(3)], replace(kernel(), source=kernel().source.replace("store", "stroe"))
    workers.start()
    cubins.compile_together([*good, bad, good[0]], SM90)
    assert set(cubins._cubins) == {(k, SM90) for k in good} and len(entries(tmp_path)) == 2
    assert all(b"pointwise_mul" in cubin for cubin in cubins._cubins.values())
    with pytest.raises(Exception, match="stroe"):
        cubins.cubin_of(bad, SM90)

    # A worker that dies costs only its batch, and a helper that dies is dropped.
    assert list(workers.run(os._exit, [(1,), (1,)])) == []
    assert sorted(workers.run(abs, [(-4,), (-5,)])) == [(0, 4), (1, 5)]
    assert list(workers.run(os.kill, [(workers._helpers[os.getpid()].pid, signal.SIGKILL)] * 2)) == []
    assert not workers._helpers


def test_workers_start_warm_and_without_torch_and_compile_what_this_process_would():
    kernels = [kernels_of(lambda x: x.softmax(0), (64,), dtype=dtype)[0].kernel for dtype in FLOATS]
    workers.start()
    loaded = "[name in __import__('sys').modules for name in ('numba.cuda.np.arrayobj', 'torch.nn')]"
    assert list(workers.run(eval, [(loaded,)])) == [(0, [True, False])]
    compiled = dict(workers.run(cubins.compile_cubin, [(kernel, SM90) for kernel in kernels]))
    assert [len(compiled[k]) for k in range(len(kernels))] == [len(cubins.compile_cubin(k, SM90)) for k in kernels]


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
        print("fxfuser.runtime.gpu.numba_binding" in sys.modules)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    times = []
    for sizes in ("static", "static", "dynamic"):
        result = subprocess.run([sys.executable, tmp_path / "script.py", sizes], capture_output=True, text=True)
        assert result.stdout == "started\nFalse\n", result.stderr
        times.append([entry.stat().st_ino for entry in entries(tmp_path)])
    assert times[0] == times[1] and 4 <= len(times[0]) < len(times[2])
