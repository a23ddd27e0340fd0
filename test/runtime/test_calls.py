"""The short cuts that make a call cheap change nothing that a caller can see."""

import ctypes
import struct
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F

from fxfuser.runtime import buffers, launcher
from fxfuser.runtime.gpu import driver

from support import check, check_calls, logging_backend

MM = ["aten.mm.default"]


def compiled_with_log(fn, **options):
    ran = []
    return torch.compile(fn, backend=logging_backend(ran), fullgraph=True, **options), ran


def functions_called(call):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


def layers(x, w):
    for _ in range(5):
        x = F.layer_norm(x @ w, w.shape[1:]).relu()
    return x


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_chain_of_layers_allocates_two_buffers(device, dynamic):
    x, w = torch.randn(3, 4, 8, device=device), torch.randn(8, 8, device=device)
    compiled, ran = compiled_with_log(layers, dynamic=dynamic)
    first, second = compiled(x, w), compiled(-x, w)
    torch.testing.assert_close((first, second), (layers(x, w), layers(-x, w)), atol=1e-4, rtol=1e-4)
    source = ran[0].executable.source
    assert source.count("empty(") + source.count("allocate(") == 2 and len(ran[0].executable.launchers) == 5, source


def test_what_is_returned_saved_or_viewed_is_not_recycled(device):
    def fn(x, w):
        a = x.sin() @ w
        b = a.cos() @ w
        row = b[1:].t()
        c = (b.tanh() @ w).exp() @ w
        return a[0], c.t()[:, 1:] @ row.t(), c.relu() @ w

    calls = [[(torch.randn(n, n, device=device) / n).requires_grad_() for _ in range(2)] for n in (6, 9)]
    check_calls(fn, calls, fallbacks=MM)
    check(fn, *(arg.detach() for arg in calls[0]), fallbacks=MM)


kept = []


@torch.library.custom_op("fxfuser_test::keep", mutates_args=[])
def keep(x: torch.Tensor) -> torch.Tensor:
    kept.append(x)
    return x.clone()


keep.register_fake(torch.empty_like)


def test_a_buffer_that_a_custom_op_saw_is_not_recycled(device):
    x = torch.randn(4, 4, device=device)
    check(lambda x: (keep((x * 2).t()).sin() @ x).cos(), x, kernels=3, fallbacks=None)
    torch.testing.assert_close(kept[-1], (x * 2).t())


def test_recycling_does_not_raise_the_peak(monkeypatch):
    made, peaks, real = [], [], buffers.allocate

    def allocate(*description):
        made.append(weakref.ref(tensor := real(*description)))
        peaks.append(sum(alive.numel() for reference in made if (alive := reference()) is not None))
        return tensor

    def fn(x, wide):
        return ((x.sin() @ x) @ wide @ wide.t()).cos()

    monkeypatch.setattr(buffers, "allocate", allocate)
    check(fn, torch.randn(4, 4), torch.randn(4, 100) / 10, kernels=2, fallbacks=MM)
    assert max(peaks) == 4 * 4 + 4 * 100


def test_a_chain_of_views_before_a_matmul_is_one_step(device):
    def fn(x, w):
        return (x * 2).view(6, 8).split(4, 1)[1].t()[1:] @ w[2:].t().t()

    x, w = torch.randn(48, device=device), torch.randn(9, 5, device=device)[1:]
    compiled, ran = compiled_with_log(fn)
    torch.testing.assert_close(compiled(x, w), fn(x, w))
    assert ran[0].executable.source.count("reinterpret(") == 2 and len(ran[0].executable.launchers) == 1


def test_a_saved_view_still_notices_an_update_of_its_base(device):
    x, w = (torch.randn(4, 4, device=device, requires_grad=True) for _ in range(2))
    compiled, ran = compiled_with_log(lambda x, w: F.linear(x, w).relu())
    result = compiled(x, w)
    w.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    assert ran[0].executable.launchers


def test_inference_skips_the_wrapper_of_aot_autograd_and_does_its_work(device):
    def fn(x, w, count):
        count += 1
        return (x @ w.detach()).relu()

    x, w, count = torch.randn(5, 4, device=device), torch.randn(4, 4, device=device), torch.zeros(3, device=device)
    compiled, ran = compiled_with_log(fn, dynamic=True)
    result = compiled(x, w.requires_grad_(), count)
    torch.testing.assert_close(result, (x @ w.detach()).relu())
    assert count._version == 1 and count.tolist() == [1] * 3
    assert torch.is_grad_enabled() and not result.requires_grad and ran[0].executable.launchers
    assert {0, 1} in vars(result).values(), "the next graph must learn which dimensions are symbolic"
    assert "runtime_wrapper" not in functions_called(lambda: compiled(x, w, count))


@pytest.mark.parametrize("needs", ["nothing", "a gradient", "an update"])
def test_the_wrapper_rebuilds_a_view_of_an_argument_only_where_that_is_needed(device, needs):
    x, other = torch.randn(4, 4, device=device, requires_grad=needs == "a gradient"), torch.zeros(2, device=device)
    compiled, ran = compiled_with_log(
        lambda x, other: (x.t()[1:], other.add_(1) if needs == "an update" else other + 1)
    )
    view = compiled(x, other)[0]
    assert view._base is x and view.requires_grad == x.requires_grad and ran[0].executable.launchers
    assert torch.equal(view, x.t()[1:])
    assert ("runtime_wrapper" in functions_called(lambda: compiled(x, other))) == (needs != "nothing")


def test_the_wrapper_stays_under_autocast(device):
    x = torch.randn(4, 4, device=device)

    def in_full_precision(x):
        with torch.autocast(device, enabled=False):
            return torch.linalg.vecdot(x, x), torch.mv(x.sin(), x[0]), F.conv1d(x[None], x[..., None])

    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(compiled_with_log(in_full_precision)[0](x), in_full_precision(x))


def test_the_launch_that_a_gpu_gets_packs_each_kind_of_argument(monkeypatch):
    """The driver is a stand-in that reads the arguments as the real one does."""
    launches = []

    def build(kernel, device):
        def launch_kernel(function, blocks, *rest):
            addresses = (ctypes.c_void_p * len(kernel.parameters)).from_address(rest[-2])
            words = {p.name: ctypes.string_at(a, 8) for p, a in zip(kernel.parameters, addresses, strict=True)}
            launches.append((kernel, words))
            return (0,)

        loaded = driver.LoadedKernel(kernel, 0)
        loaded.inlined = lambda words, real=loaded.inlined: (
            real(words)[0],
            {**real(words)[1], "launch_kernel": launch_kernel, "stream_of": int},
        )
        return loaded

    for name in ("driver.cubin_of", "driver.result_of", "context._primary_context", "context.result_of"):
        monkeypatch.setattr(f"fxfuser.runtime.gpu.{name}", lambda *arguments: None)
    for name in ("cuCtxPushCurrent", "cuCtxPopCurrent", "cuModuleLoadData", "cuModuleGetFunction"):
        monkeypatch.setattr(driver.driver, name, lambda *arguments: (0,))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    monkeypatch.setattr(launcher, "build", build)

    x = torch.randn(1 << 20)
    torch.compile(lambda x, scale: (x * scale).sum(), backend="fxfuser", dynamic=True)(x, 0.25)
    _, words = launches[-1]
    assert words["in0"] == struct.pack("q", x.data_ptr())
    assert {struct.pack("d", 0.25), struct.pack("q", len(x))} <= set(words.values())

    double = torch.compile(lambda xs: torch._foreach_mul(xs, 2), backend="fxfuser", dynamic=False)
    for start in (0, 1):
        results = double([x[:64], x[64 + start :][:128]])
        kernel, words = launches[-1]
        assert [*words.values()][:2] == [struct.pack("q", t.data_ptr()) for t in (x, results[0])]
        assert kernel.parameters[0].pointer.aligned == (start == 0)
