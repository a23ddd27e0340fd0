"""A machine that lacks something gets one message that says what to install, and so does `python -m fxfuser`."""

import functools
import json
import os
import re
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from cuda.bindings.driver import CUresult

import fxfuser.__main__ as self_check
from fxfuser import FallbackWarning
from fxfuser.core.warnings import warn_once
from fxfuser.language.dtypes import DType
from fxfuser.language.kernel import KernelBuildError, MissingRequirement, Parameter
from fxfuser.language.primitives import Number, TableType
from fxfuser.runtime import building, launcher
from fxfuser.runtime.emulator import EmulatedKernel
from fxfuser.runtime.gpu import driver, loading
from fxfuser.runtime.gpu.compile import cache, cubins, numba_binding, requirements, toolchain, workers
from fxfuser.runtime.gpu.compile.toolchain import Release
from fxfuser.runtime.gpu.errors import DriverError

from support import kernels_of

GPU, SM90 = torch.device("cuda", 0), (9, 0)
EXTRA = f'pip install ".[cu{(torch.version.cuda or "13").partition(".")[0]}]"'

# Run in a new interpreter. A library stays on the disk, but the loader refuses it. A variable is switched on.
HIDE = """
import os, sys

def hide(name):
    def refuse(event, arguments):
        if event in ("ctypes.dlopen", "open") and name in str(arguments[0]).rpartition("/")[2]:
            raise FileNotFoundError(2, "No such file or directory", arguments[0])

    if name.isupper():
        os.environ[name] = "1"
    elif name.startswith("lib"):
        sys.addaudithook(refuse)
    else:
        for loaded in [module for module in sys.modules if module.startswith(name + ".")]:
            del sys.modules[loaded]
        sys.modules[name] = None
"""
# Importing torch takes seconds, so each case is a fork of one process.
BUILD_THREE_KERNELS = """
import dataclasses, json, torch
from fxfuser.runtime.building import build
from fxfuser.runtime.gpu.compile.requirements import TRIVIAL_KERNEL

torch.cuda.get_device_capability = lambda index: (9, 0)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # Nothing would be hidden from a worker.
for name in sys.argv[1:]:
    if os.fork():
        os.wait()
        continue
    hide(name)
    errors = []
    for threads in (64, 128, 256):
        try:
            build(dataclasses.replace(TRIVIAL_KERNEL, threads=threads), torch.device("cuda", 0))
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
    print(json.dumps([name, errors]), flush=True)
    os._exit(0)
"""
HIDDEN = {
    "cuda.bindings": ("cuda.bindings", "cuda-bindings"),
    "numba": ("numba-cuda", "numba-cuda"),
    "numba_cuda": ("numba-cuda", "numba-cuda"),
    "libnvvm": ("NVVM", "nvidia-(nvvm|cuda-nvcc-cu12)"),
    "libdevice.10.bc": ("libdevice", "nvidia-(nvvm|cuda-nvcc-cu12)"),
    "libnvJitLink": ("nvJitLink", "nvidia-nvjitlink"),
    "libnvrtc": ("NVRTC", "nvidia-cuda-nvrtc"),
}


@pytest.fixture(autouse=True)
def nothing_is_known(tmp_path, monkeypatch):
    monkeypatch.setenv("FXFUSER_CACHE_DIR", str(tmp_path / "cache"))
    for module, names in ((requirements, ("_known", "_unexplained")), (cubins, ("_cubins", "_failures"))):
        for name in names:
            monkeypatch.setattr(module, name, {})
    monkeypatch.setattr(workers, "_helpers", {})  # A worker would not see what these tests pretend.
    monkeypatch.setattr(workers, "_cores", lambda: 1)
    cache._toolchain()  # While the versions are true.
    building.build.cache_clear()


@pytest.fixture
def compiles(monkeypatch):
    monkeypatch.setattr(cubins, "compile_kernel", spy := Mock(wraps=cubins.compile_kernel))
    return spy


def python(*arguments):
    search = os.pathsep.join(map(str, (Path(self_check.__file__).parents[1], os.environ.get("PYTHONPATH", ""))))
    environment = {**os.environ, "PYTHONPATH": search}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600)


@functools.cache
def three_kernels():
    return [kernels_of(lambda x, k=k: x * k, (64,))[0].kernel for k in (2, 3, 4)]


def advice(monkeypatch, capability=SM90):
    """What building a graph's kernels raises, which must be the same for each."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    messages = set()
    cubins.compile_together(three_kernels(), capability)
    for kernel in three_kernels():
        with pytest.raises(MissingRequirement) as raised:
            building.build(kernel, GPU)
        messages.add(str(raised.value))
    (message,) = messages
    return message


def pretend_releases(monkeypatch, torch_cuda, **releases):
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    for name, release in releases.items():
        monkeypatch.setattr(toolchain, f"{name}_release", lambda release=release: Release(*release))


def refusing_driver(monkeypatch, status):
    def load(kernel, index):
        cubins.cubin_of(kernel, SM90)
        raise DriverError(f"CUDA driver error: it cannot be done (CUDA_ERROR_{status})", f"CUDA_ERROR_{status}")

    monkeypatch.setattr(loading, "load", load)


@pytest.mark.slow
def test_each_hidden_library_is_named_once_with_its_package():
    result = python("-c", HIDE + BUILD_THREE_KERNELS, *HIDDEN, "NUMBA_ENABLE_CUDASIM")
    errors = dict(map(json.loads, result.stdout.splitlines()))
    assert ["Unset NUMBA_ENABLE_CUDASIM" in error for error in errors.pop("NUMBA_ENABLE_CUDASIM")] == [True] * 3
    assert errors.keys() == HIDDEN.keys(), result.stderr
    for hidden, (name, package) in HIDDEN.items():
        first = errors[hidden][0]
        assert errors[hidden] == [first] * 3 and "\n" not in first
        assert re.match(f"MissingRequirement: {name} cannot be loaded .*{re.escape(EXTRA)}.*reinstall {package}", first)


@pytest.mark.parametrize(("torch_cuda", "extra", "package"), [("12.8", "cu12", "nvcc-cu12"), ("13.0", "cu13", "nvvm")])
def test_the_extra_suits_torch_and_only_one_kernel_is_tried(monkeypatch, compiles, torch_cuda, extra, package):
    pretend_releases(monkeypatch, torch_cuda)
    for name in ("compile_ptx", "load_libdevice"):
        monkeypatch.setattr(numba_binding, name, Mock(side_effect=RuntimeError("Missing libdevice file.\nMore.")))
    message = advice(monkeypatch)
    assert f'".[{extra}]"' in message and message.endswith(f"{package}.")
    assert len({job.args[0] for job in compiles.call_args_list} & {*three_kernels()}) == 1


def test_the_probe_of_nvvm_has_the_data_layout_of_a_real_compile():
    """NVVM 12.6 takes no other, though later releases do."""
    from numba.cuda.cudadrv.nvvm import NVVM

    assert f'datalayout = "{NVVM().data_layout}"' in toolchain._EMPTY_MODULE


def test_rocm_and_an_old_gpu_are_refused_before_any_compile(monkeypatch, compiles):
    assert "capability 7.5, and fxfuser needs 8.0" in advice(monkeypatch, (7, 5))
    monkeypatch.setattr(torch.version, "hip", "7.1")
    assert "ROCm 7.1" in advice(monkeypatch, (9, 4)) and not compiles.called


def test_a_gpu_that_the_compilers_do_not_know_costs_no_other_gpu(monkeypatch):
    message = advice(monkeypatch, (25, 0))
    assert f"capability 25.0, which NVVM {toolchain.nvvm_release()} and" in message and EXTRA in message
    assert cubins.cubin_of(three_kernels()[0], SM90).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("torch_cuda", "nvvm", "nvjitlink", "remedy"),
    [
        ("13.0", (13, 5), (13, 0), r'install "nvidia-nvvm==13\.0\.\*"'),
        ("12.8", (12, 9), (12, 8), r'install "nvidia-cuda-nvcc-cu12==12\.8\.\*"'),
        ("12.8", (13, 0), (12, 8), r"uninstall cuda-bindings nvidia-nvvm .*\[cu12\]"),
        ("13.0", (13, 0), (12, 8), r"uninstall cuda-bindings .*nvidia-nvjitlink-cu12 .*\[cu13\]"),
    ],
)
def test_an_nvvm_newer_than_nvjitlink(monkeypatch, torch_cuda, nvvm, nvjitlink, remedy):
    """The real nvJitLink refuses PTX of a later version."""
    compile_ptx = numba_binding.compile_ptx
    monkeypatch.setattr(
        numba_binding, "compile_ptx", lambda *job: re.sub(r"\.version \S+", ".version 9.99", compile_ptx(*job))
    )
    pretend_releases(monkeypatch, torch_cuda, nvvm=nvvm, nvjitlink=nvjitlink)
    problem = f"nvJitLink {Release(*nvjitlink)} cannot read the PTX of NVVM {Release(*nvvm)}"
    assert re.match(f"{problem}.*{remedy}", advice(monkeypatch))


@pytest.mark.parametrize(
    ("torch_cuda", "found", "nvjitlink", "remedy"),
    [
        ("12.8", (12, 8), (13, 0), r"uninstall .*nvidia-nvjitlink .*\[cu12\].* Or else install NVIDIA driver 580"),
        ("12.8", (12, 0), (12, 8), r"Install an NVIDIA driver for CUDA 12\.8 or later"),
    ],
)
def test_a_driver_too_old_for_the_cubins(monkeypatch, torch_cuda, found, nvjitlink, remedy):
    pretend_releases(monkeypatch, torch_cuda, driver=found, nvjitlink=nvjitlink)
    refusing_driver(monkeypatch, "INVALID_IMAGE")
    assert re.match(f"The NVIDIA driver supports CUDA {Release(*found)}.*{remedy}", advice(monkeypatch))


@pytest.mark.parametrize(("found", "status"), [((13, 0), "OUT_OF_MEMORY"), ((13, 5), "INVALID_IMAGE")])
def test_a_driver_is_not_blamed_for_other_failures(monkeypatch, found, status):
    pretend_releases(monkeypatch, "13.0", driver=found, nvjitlink=(13, 5))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: SM90)
    refusing_driver(monkeypatch, status)
    with pytest.raises(RuntimeError, match=status) as raised:
        building.build(three_kernels()[0], GPU)
    assert not isinstance(raised.value, KernelBuildError) and not requirements._known


@pytest.mark.parametrize(("found", "words", "is_refused"), [(0, 512, False), (0, 513, True), (1, 513, False)])
def test_parameters_over_4_kib_need_driver_530(monkeypatch, found, words, is_refused):
    table = Parameter("sizes", TableType(Number(DType.i64), words, 0))
    kernel = replace(requirements.TRIVIAL_KERNEL, parameters=(table,))
    pretend_releases(monkeypatch, "12.8", driver=(12, found))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: SM90)
    monkeypatch.setattr(loading, "load", lambda kernel, index: "loaded")
    if is_refused:
        with pytest.raises(KernelBuildError, match=r"4104 bytes .* CUDA 12\.0 allows 4096\. Install NVIDIA driver 530"):
            building.build(kernel, GPU)
        assert not requirements._known
    else:
        assert building.build(kernel, GPU) == "loaded"
    building.build.cache_clear()


def test_the_drivers_status_reaches_the_diagnosis_by_name(monkeypatch):
    monkeypatch.setattr(driver.driver, "cuGetErrorString", lambda status: (0, b"it cannot be done"))
    for status in requirements._REFUSALS_OF_A_BINARY:
        with pytest.raises(DriverError, match=rf"^CUDA driver error: it cannot be done \({status}\)$") as raised:
            driver.result_of(getattr(CUresult, status))
        assert raised.value.status == status


def test_versions_alone_refuse_nothing(monkeypatch):
    def load(kernel, index):
        cubins.cubin_of(kernel, SM90)
        if kernel == unloadable:
            raise DriverError("CUDA_ERROR_INVALID_IMAGE", "CUDA_ERROR_INVALID_IMAGE")

    unloadable, *others = three_kernels()
    pretend_releases(monkeypatch, "12.8", driver=(12, 8), nvvm=(13, 5), nvjitlink=(13, 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: SM90)
    monkeypatch.setattr(loading, "load", load)
    with pytest.raises(RuntimeError, match=r"^CUDA_ERROR"):
        building.build(unloadable, GPU)
    assert [building.build(kernel, GPU) for kernel in others] == [None] * 2
    building.build.cache_clear()


def test_a_failure_with_no_known_cause_gives_one_message_until_it_passes(monkeypatch, compiles):
    with monkeypatch.context() as patch:
        errors = (ValueError(f"object number {k}") for k in range(100))
        patch.setattr(numba_binding, "compile_ptx", Mock(side_effect=errors))
        assert re.match(r"Not even a trivial kernel compiles \(ValueError: object number 1\)", advice(patch))
    assert len({job.args[0] for job in compiles.call_args_list} & {*three_kernels()}) == 1
    assert all(cubins.cubin_of(kernel, SM90).startswith(b"\x7fELF") for kernel in three_kernels())


def test_a_model_gets_one_warning_and_eagers_results(monkeypatch):
    monkeypatch.setenv("FXFUSER_STRICT", "0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index=None: (7, 0))
    monkeypatch.setattr(launcher, "build", spy := Mock(side_effect=lambda kernel, device: building.build(kernel, GPU)))
    warn_once.cache_clear()

    def model(x):
        return ((x.sin() @ x).cos() @ x).tanh()

    x = torch.randn(8, 8)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.testing.assert_close(torch.compile(model, backend="fxfuser")(x), model(x))
    (warning,) = (warning for warning in caught if warning.category is FallbackWarning)
    assert "compute capability 7.0" in str(warning.message) and spy.call_count == 3


def test_a_warm_cache_imports_no_compiler():
    cubins.cubin_of(
        requirements.TRIVIAL_KERNEL, torch.cuda.get_device_capability() if torch.cuda.is_available() else SM90
    )
    script = """if True:
        import sys, torch
        from fxfuser.runtime.building import build
        from fxfuser.runtime.gpu.compile import cubins
        from fxfuser.runtime.gpu import loading
        from fxfuser.runtime.gpu.compile import requirements

        if not torch.cuda.is_available():
            torch.cuda.get_device_capability = lambda index: (9, 0)
            loading.load = lambda kernel, index: cubins.cubin_of(kernel, (9, 0))
        build(requirements.TRIVIAL_KERNEL, torch.device("cuda", 0))
        print("numba" in sys.modules, "libnvvm" in open("/proc/self/maps").read())
    """
    result = python("-c", script)
    assert result.stdout == "False False\n", result.stderr


def test_the_command_reports_and_runs_a_kernel():
    result = python("-m", "fxfuser")
    assert result.returncode == 0, result.stderr
    lines = dict(line.split(maxsplit=1) for line in result.stdout.splitlines() if line)
    assert lines["torch"].startswith(torch.__version__) and lines["cache"] == str(cache.folder())
    ptx = numba_binding.compile_ptx(requirements.TRIVIAL_KERNEL, SM90)
    assert f"release {lines['NVVM']}," in ptx and lines["compile"].startswith("NVVM compiles")
    if torch.cuda.is_available():
        assert lines["cuda:0"].startswith(torch.cuda.get_device_name(0)) and lines["driver"].startswith("for CUDA 1")
    assert f"ran {'on cuda:0' if torch.cuda.is_available() else 'in the emulator'}, and gave eager's" in lines["run"]


@pytest.mark.slow
def test_the_command_fails_with_the_advice_when_nvvm_is_hidden():
    result = python("-c", f"{HIDE}\nhide('libnvvm')\n__import__('runpy').run_module('fxfuser', run_name='__main__')")
    assert result.returncode == 1 and re.search("^NVVM +not found$", result.stdout, re.MULTILINE)
    assert "NVVM cannot be loaded" in result.stderr and EXTRA in result.stderr and "Traceback" not in result.stderr
    assert torch.cuda.is_available() or "ran in the emulator" in result.stdout


@pytest.mark.parametrize(
    ("defect", "complaint"),
    [("wrong", "64 of its 64 results differ"), ("unbuilt", "did not run as one kernel"), ("driver", "driver 580")],
)
def test_the_command_is_not_fooled(monkeypatch, capsys, defect, complaint):
    monkeypatch.setenv("FXFUSER_STRICT", "0")
    monkeypatch.delenv("FXFUSER_VERIFY", raising=False)  # It would find the defect first.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    if defect == "wrong":
        monkeypatch.setattr(EmulatedKernel, "__call__", lambda *arguments: None)
    elif defect == "unbuilt":  # PyTorch then gives the right results.
        monkeypatch.setattr(launcher, "build", Mock(side_effect=KernelBuildError("planted")))
    else:
        pretend_releases(monkeypatch, "13.0", driver=(12, 4))
    with warnings.catch_warnings(action="ignore"):
        assert self_check.main() == 1
    assert complaint in capsys.readouterr().err
