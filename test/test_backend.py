"""`torch.compile(backend="fxfuser")` as users meet it."""

import dataclasses
import gc
import subprocess
import sys
import threading
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F

import fxfuser
from fxfuser.core.warnings import warn_once
from fxfuser.lowering.ops import OPS
from fxfuser.runtime import buffers, launcher

from support import check, replica, run_compiled


def swish(x):
    return x * x.sigmoid()


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300, **options)


def test_any_other_op_runs_between_kernels(device):
    def fn(x):
        values, order = (x * 2).sort(1)
        return values.exp() + order

    report = check(fn, torch.randn(5, 9, device=device), kernels=2, fallbacks=["aten.sort.default"])
    assert [p.kind for p in report.partitions] == ["kernel", "aten", "kernel"]


def test_a_lazily_negated_tensor_is_left_to_pytorch(device):
    def fn(x):
        z = torch.view_as_complex(x * 2)
        return (z * z.conj()).real + 1, z.conj().imag * 3

    assert check(fn, torch.randn(6, 2, device=device), fallbacks=["aten.clone.default"]).kernels


@torch.library.custom_op("fxfuser_test::halve_", mutates_args=["x"])
def halve_(x: torch.Tensor) -> None:
    x.div_(2)


@torch.library.custom_op("fxfuser_test::misdeclared", mutates_args=[])
def misdeclared(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t() + 1


misdeclared.register_fake(lambda x: x.new_empty(x.shape))


def test_a_custom_op_that_updates_its_argument(device):
    def fn(x):
        before, own = x + 1, x * 3
        halve_(x)
        halve_(own[1:])
        return before, x + own

    assert check(fn, torch.randn(4, 5, device=device), fallbacks=None).kernels


def test_a_call_whose_strides_are_not_the_traced_ones(device):
    x = torch.randn(4, 5, device=device)
    result, report = run_compiled(lambda x: misdeclared(x) * 2, x)
    torch.testing.assert_close(result, (x + 1) * 2)
    assert len(report.kernels) == 1


def test_a_call_whose_dtype_is_not_the_traced_one_is_an_error(device):
    with pytest.raises(RuntimeError, match=r"misdeclared was traced as torch.bool\[2, 2\], but is torch.int64"):
        run_compiled(lambda x: ~misdeclared(x), torch.ones(2, 2, dtype=torch.bool, device=device))


def test_a_complex_number_beside_real_tensors(device):
    check(lambda x: (x * 2 == 1j) | (x > 0), torch.randn(4, device=device), fallbacks=["aten.eq.Scalar"])


def test_a_fault_in_lowering_costs_only_its_op(monkeypatch):
    relu = torch.ops.aten.relu.default
    monkeypatch.setitem(OPS, relu, dataclasses.replace(OPS[relu], lower=lambda element, x: 1 / 0))
    with pytest.raises(Exception, match="KernelBuildError: lowering failed with ZeroDivisionError"):
        check(lambda x: x.sin().relu(), torch.randn(4))
    monkeypatch.delenv("FXFUSER_STRICT")
    with pytest.warns(fxfuser.FallbackWarning, match="leaves aten.relu.default to PyTorch: lowering failed"):
        check(lambda x: x.sin().relu(), torch.randn(4), kernels=1, fallbacks=["aten.relu.default"])


def test_control_flow(device):
    def fn(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x * 2]) + 1

    for sign in (1, -1):
        assert len(check(fn, sign * torch.rand(7, device=device)).kernels) == 4


def test_training(device):
    def fn(x, w):
        return swish(F.layer_norm(x * w, (16,))).square().sum(1)

    args = [torch.randn(shape, device=device, requires_grad=True) for shape in [(5, 16), (16,)]]
    gradients = []
    for run in (fn, torch.compile(fn, backend="fxfuser")):
        leaves = [replica(arg) for arg in args]
        gradients.append(torch.autograd.grad(run(*leaves), leaves, torch.arange(5.0, device=device)))
    torch.testing.assert_close(*gradients)
    assert "graph 1 (backward)" in str(fxfuser.explain(fn, *args))


def test_equal_kernels_are_built_once(device, monkeypatch):
    built = []
    real = launcher.build.__wrapped__
    monkeypatch.setattr(launcher, "build", launcher.functools.cache(lambda *key: built.append(key) or real(*key)))

    def layers(x, w):
        for _ in range(4):
            x = swish(x @ w)
        return x

    args = torch.randn(2, 8, 8, device=device)
    for _ in range(2):
        check(layers, *args, kernels=4, fallbacks=["aten.mm.default"])
    assert len(built) == 1


def test_buffers_are_freed_after_their_last_use(monkeypatch):
    made, alive = [], []
    real = buffers.allocate

    def allocate(*description):
        alive.append(sum(reference() is not None for reference in made))
        tensor = real(*description)
        made.append(weakref.ref(tensor))
        return tensor

    def layers(x):
        for _ in range(6):
            x = swish(x).sort().values
        return x

    monkeypatch.setattr(buffers, "allocate", allocate)
    gc.disable()
    try:
        run_compiled(layers, torch.randn(8, 8))
    finally:
        gc.enable()
    assert alive == [0] * 6


@pytest.fixture
def broken_build(monkeypatch):
    def build(kernel, device):
        raise RuntimeError("the toolchain is missing")

    monkeypatch.setattr(launcher, "build", build)
    warn_once.cache_clear()


def involved(x, counts):
    counts[1:] += 1
    y = (x.t().softmax(1) + torch.ones_like(x.t()))[:2]
    return y, (y @ x).relu(), torch.cat([counts, counts.cumsum(0)])


@pytest.mark.parametrize("stage", ["build", "lowering"])
def test_a_kernel_that_cannot_be_built_runs_in_pytorch_with_one_warning(device, stage, broken_build, monkeypatch):
    monkeypatch.delenv("FXFUSER_STRICT")
    if stage == "lowering":
        monkeypatch.setattr("fxfuser.lowering.variants.lower_kernel", lambda *arguments: launcher.build(None, None))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fxfuser.FallbackWarning)
        report = check(
            involved, torch.randn(6, 5, device=device), torch.arange(4, device=device), kernels=0, fallbacks=None
        )
    (warning,) = [w for w in caught if w.category is fxfuser.FallbackWarning]
    assert "the toolchain is missing" in str(warning.message)
    assert {"aten.relu.default", "aten.cumsum.default"} <= set(report.fallbacks)


@pytest.mark.parametrize("how", ["environment", "option"])
def test_strict_raises_instead(how, broken_build, monkeypatch):
    if how == "option":
        monkeypatch.delenv("FXFUSER_STRICT")
    compiled = torch.compile(swish, backend="fxfuser", options={"strict": True} if how == "option" else None)
    with pytest.raises(Exception, match=r"KernelBuildError.*pointwise_sigmoid_mul.*the toolchain is missing"):
        compiled(torch.randn(3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"stirct": True}}, "no option 'stirct'; the nearest is 'strict'"),
        ({"options": {"strict": "no"}}, "'strict' must be True or False, not 'no'"),
        ({"options": {"dump": 3}}, "'dump' must be a path"),
        ({"mode": "reduce_overhead"}, "no mode 'reduce_overhead'; the nearest is 'reduce-overhead'"),
        ({"options": {"mode": 3}}, "no mode 3"),
    ],
)
def test_bad_options_are_named(arguments, message):
    with pytest.raises(Exception, match=message):
        torch.compile(swish, backend="fxfuser", **arguments)(torch.randn(3))


def test_a_bad_environment_variable_is_named(monkeypatch):
    monkeypatch.setenv("FXFUSER_STRICT", "maybe")
    with pytest.raises(ValueError, match="FXFUSER_STRICT must be 0 or 1, not 'maybe'"):
        fxfuser.explain(swish, torch.randn(3))


def test_a_misspelt_environment_variable_is_named(monkeypatch):
    monkeypatch.setenv("FXFUSER_CHECKBOUNDS", "1")
    monkeypatch.setenv("FXFUSER_OF_SOMEBODY_ELSE", "1")
    with pytest.warns(UserWarning) as caught:
        fxfuser.explain(swish, torch.randn(3))
    assert [str(w.message) for w in caught if "does not read" in str(w.message)] == [
        "fxfuser does not read FXFUSER_CHECKBOUNDS; the nearest is FXFUSER_CHECK_BOUNDS"
    ]


def test_the_emulator_warns_once():
    warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (31, 32):
            check(lambda x: (x * 0.123).sort().values - 0.321, torch.randn(size), fallbacks=None)
    (warning,) = [w for w in caught if w.category is fxfuser.EmulatorWarning]
    assert "for checking and not for speed" in str(warning.message)


def test_an_uninstalled_checkout_registers_on_import():
    result = python(
        "import importlib.metadata as m, torch\n"
        "real = m.entry_points\n"
        "m.entry_points = lambda **k: m.EntryPoints() if k.get('group') == 'torch_dynamo_backends' else real(**k)\n"
        "import fxfuser\n"
        "print(torch.compile(lambda x: x + 1, backend='fxfuser')(torch.ones(1)))"
    )
    assert result.stdout == "tensor([2.])\n" and "EmulatorWarning" in result.stderr, result.stderr


@pytest.mark.gpu
def test_kernels_run_on_the_current_stream_and_in_cuda_graphs():
    def fn(x):
        return swish(x), x.sum()

    compiled, x = torch.compile(fn, backend="fxfuser"), torch.zeros(1 << 20, device="cuda")
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late = compiled(x.fill_(2))
    torch.cuda.synchronize()
    torch.testing.assert_close(late, fn(x))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = compiled(x)
    for value in (3, 4):
        x.fill_(value)
        graph.replay()
        torch.testing.assert_close(captured, fn(x))


@pytest.mark.gpu
def test_new_threads_can_launch():
    compiled, results = torch.compile(lambda x: (x * 2).sum(), backend="fxfuser"), {}
    inputs = [torch.full((1 << 20,), float(k), device="cuda") for k in range(4)]
    compiled(inputs[0])
    torch.cuda.synchronize()

    def work(k):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[k] = {total.item() for total in [compiled(inputs[k]) for _ in range(200)]}

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {k: {k * 2.0 * (1 << 20)} for k in range(4)}


@pytest.mark.gpu
def test_cpu_tensors_beside_a_gpu_are_left_to_pytorch():
    x, step = torch.randn(9, device="cuda"), torch.tensor(3.0)
    report = check(
        lambda x, step: (x.exp() / (step + 1), step * 2), x, step, fallbacks=["aten.add.Tensor", "aten.mul.Tensor"]
    )
    assert [kernel.name for kernel in report.kernels] == ["pointwise_exp_div"]


@pytest.mark.gpu
def test_an_index_out_of_range_is_a_device_assert(monkeypatch):
    monkeypatch.delenv("FXFUSER_CHECK_BOUNDS", raising=False)
    result = python(
        "import torch, fxfuser\n"
        "lookup = torch.compile(lambda i, t: torch.nn.functional.embedding(i, t) * 2, backend='fxfuser')\n"
        "print(lookup(torch.tensor([0, 5], device='cuda'), torch.randn(5, 4, device='cuda')))"
    )
    assert result.returncode and "index out of range" in result.stdout + result.stderr
    assert "device-side assert" in result.stderr
