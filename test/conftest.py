import faulthandler
import gc
import os
import tempfile

# Before torch is imported, here and in child processes. The tests fill the cores already, and idle threads would spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Otherwise MKL's sums can differ in their last bits from one process to the next, as they do on some AMD processors.
os.environ.setdefault("MKL_CBWR", "AUTO")
# Tests replace parts of the compiler, which no key can know. Those of the program cache switch it on for themselves.
os.environ.setdefault("TORCHINDUCTOR_AUTOGRAD_CACHE", "0")

import pytest
import torch

from fxfuser.core.warnings import warn_once
from fxfuser.runtime import tuning

# The variable above is for child processes. Here pytest has imported torch already, for the filters of its warnings.
torch._functorch.config.enable_autograd_cache = False


@pytest.fixture(autouse=True)
def fresh_and_strict(monkeypatch, tmp_path_factory):
    """A kernel that cannot be built fails its test, and no test sees another's compiled code."""
    monkeypatch.setenv("FXFUSER_STRICT", "1")
    monkeypatch.setenv("FXFUSER_CPU", "emulator")  # Also beside a GPU.
    monkeypatch.setenv("FXFUSER_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "kernel cache"))
    for name in ("FXFUSER_SKIP_UNUSED", "FXFUSER_EAGER_RANDOM", "FXFUSER_DUMP", "FXFUSER_MODE", "FXFUSER_DISABLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.getbasetemp()))  # Reproducers go there.
    torch.compiler.reset()
    torch.manual_seed(0)
    # In torch 2.11, threads that call a function compiled with `dynamic` set can leave it so for the process.
    with torch._dynamo.config.patch(automatic_dynamic_shapes=True, assume_static_by_default=True):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The emulator, and the GPU where there is one."""
    return request.param


@pytest.fixture
def eager_sums_in_float32():
    """Keeps cuBLAS from rounding the partial results of a split sum to 16 bits."""
    flags = torch.backends.cuda.matmul
    flags.allow_bf16_reduced_precision_reduction = flags.allow_fp16_reduced_precision_reduction = False
    yield
    flags.allow_bf16_reduced_precision_reduction = flags.allow_fp16_reduced_precision_reduction = True


@pytest.fixture
def tuning_runs(device, monkeypatch, tmp_path):
    """How many candidates each autotuning run timed. They are timed in earnest on a GPU, but the last always wins."""
    timed = []

    class Rigged(tuning.Benchmarker):
        def __init__(self, device):
            self.is_real = device.type == "cuda"
            if self.is_real:
                super().__init__(device)
            else:
                self.name, self.is_capturing, self.compile = "stand-in", bool, len

        def times(self, runs, reset):
            if self.is_real:
                assert all(0 < time < 50 for time in super().times(runs, reset))
            for run in runs * 2:
                reset()
                run()
            timed.append(len(runs))
            return [1 / (k + 1) for k in range(len(runs))]

    monkeypatch.setenv("FXFUSER_MODE", "max-autotune-no-cudagraphs")
    monkeypatch.setenv("FXFUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "benchmarker_for", Rigged)
    monkeypatch.setattr(tuning, "_results", {})
    warn_once.cache_clear()
    return timed


def pytest_addoption(parser):
    parser.addini("gpu_time_limit", "the seconds after which a test that is marked gpu ends its process", default="300")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Ends the process of a GPU test that hangs. No signal handler would run while a thread is stuck in the driver."""
    if not item.get_closest_marker("gpu"):
        return (yield)
    with open(os.dup(2), "w") as stderr:  # The test's own is captured, and would be lost.
        faulthandler.dump_traceback_later(float(item.config.getini("gpu_time_limit")), exit=True, file=stderr)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_collection_finish():
    """Stops the collector from walking the millions of objects of torch and transformers again and again."""
    gc.freeze()
    gc.set_threshold(20_000)
