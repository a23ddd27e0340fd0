"""Pooling: the offsets that max pooling saves, vectors of taps, and large windows."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fxfuser.custom_ops.pooling import MAX_POOL_GRADIENT, MAX_POOL_OFFSETS, MAX_POOLS
from fxfuser.inspection.report import Report
from fxfuser.runtime.gpu.compile.pipeline import compile_kernel

from support import check, check_calls, kernels_of, logging_backend, observe, run_compiled, whole_numbers

LAYOUTS = pytest.mark.parametrize("is_channels_last", [False, True], ids=["nchw", "nhwc"])


def images(*shape, device, is_channels_last=False, dtype=torch.float32):
    """Whole numbers, so that windows have ties, and sums are exact in any order."""
    x = whole_numbers(*shape, device=device, dtype=dtype)
    return (x.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else x).requires_grad_()


def with_extremes(x):
    with torch.no_grad():
        x[0, 0], x[0, 1, 2, ..., 2:4], x[1, 1, -1, ..., -1] = -torch.inf, torch.nan, torch.inf
    return x


def check_against_the_cpu(fn, x, dynamic=False):
    """Eager's channels-last CUDA gradients differ from its others.

    That of a padded average is wrong (pytorch/pytorch#188344), and that of a window of only -inf goes elsewhere.
    """
    ran = []
    torch.compiler.reset()
    actual = observe(torch.compile(fn, backend=logging_backend(ran), dynamic=dynamic), [x])
    expected = observe(fn, [x.detach().cpu().requires_grad_()])
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True, rtol=1e-5, atol=1e-4)
    assert len(ran) == 2 and not Report(ran).fallbacks
    return Report(ran)


def saved_tensors(fn, x):
    saved = []
    torch.compiler.reset()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        torch.compile(fn, backend="fxfuser")(x)
    return [(t.dtype, tuple(t.shape)) for t in saved]


MAXIMA = {
    "overlapping, after a ReLU": lambda x: F.max_pool2d(x.relu(), 3, 2, 1),
    "after a ReLU that has another reader": lambda x: (F.max_pool2d(y := x.relu(), 2), y.detach() * 2),
    "dilated": lambda x: F.max_pool2d(x, (2, 3), (1, 2), (1, 0), 2, ceil_mode=True),
    "with gaps": lambda x: F.max_pool2d(x, 2, 3),
    "one axis at a time": lambda x: F.max_pool2d(x.relu(), (5, 7), 1, (2, 3)),
    "in a loop": lambda x: F.max_pool2d(x, 6, 5, 2),
    "in three dimensions": lambda x: F.max_pool3d(x.contiguous(), (2, 3, 2), 2, 1),
    "under a checkpoint": lambda x: checkpoint(lambda x: F.max_pool2d(x.relu(), 3, 2, 1) * 2, x, use_reentrant=False),
}


@LAYOUTS
@pytest.mark.parametrize("name", MAXIMA)
def test_offsets_give_eagers_gradient(device, name, is_channels_last):
    x = with_extremes(images(2, 4, 10, 16, device=device, is_channels_last=is_channels_last))
    is_eager_right = device == "cpu" or not is_channels_last
    report = (
        check_calls(MAXIMA[name], [(x,)], dynamic=False) if is_eager_right else check_against_the_cpu(MAXIMA[name], x)
    )
    assert any("max_pool_gradient" in op for partition in report.partitions for op in partition.ops)


def test_offsets_at_symbolic_sizes(device):
    calls = [(images(2, 3, *size, device=device),) for size in ((9, 12), (14, 11))]
    check_calls(lambda x: F.max_pool2d(x.relu(), 3, 2, 1), calls, graphs=None)


def test_max_pooling_after_a_relu_saves_one_byte_for_each_window(device):
    x = images(2, 3, 34, 34, device=device)
    assert saved_tensors(lambda x: F.max_pool2d(x.relu(), 3, 2, 1), x) == [(torch.uint8, (2, 3, 17, 17))]
    assert saved_tensors(lambda x: F.max_pool2d(x, 16), x) == [(torch.int16, (2, 3, 2, 2))]


def test_indices_that_are_returned_stay(device):
    x = images(2, 3, 8, 8, device=device)
    assert (torch.int64, (2, 3, 4, 4)) in saved_tensors(lambda x: F.max_pool2d(x, 2, return_indices=True), x)


@LAYOUTS
def test_the_offset_ops_mean_the_same_in_pytorch(is_channels_last):
    x = with_extremes(images(2, 4, 9, 11, device="cpu", is_channels_last=is_channels_last))
    settings = [3, 2], [2, 1], [1, 0], [1, 2]
    pooled = MAX_POOLS[2](x.relu(), *settings, True)[0]
    seed = torch.randn_like(pooled)
    offsets = MAX_POOL_OFFSETS(x.detach(), *settings, True, True)
    actual = MAX_POOL_GRADIENT(seed, offsets, [9, 11], *settings)
    torch.testing.assert_close(actual, torch.autograd.grad(pooled, x, seed)[0], check_stride=True)


WINDOWS = {
    "average": (lambda x: F.avg_pool2d(x * 2, 9, 1, 1, count_include_pad=False) + 1, (2, 3, 40, 150)),
    "strided": (lambda x: F.avg_pool2d(x, (11, 9), (2, 2), (5, 3), ceil_mode=True), (2, 5, 30, 37)),
    "side by side": (lambda x: F.avg_pool2d(x, 6), (2, 3, 25, 38)),
    "two terms": (lambda x: F.avg_pool2d(x * x, 5, 1, 2) - F.avg_pool2d(x, 5, 1, 2) * x, (2, 20, 7, 9)),
    "one long row": (lambda x: F.avg_pool1d(x.flatten(1)[:1], 25, 1, 12), (2, 3, 30, 50)),
    "many rows": (lambda x: F.avg_pool1d(x.flatten(2), 40, 2), (2, 9, 10, 11)),
    "down the columns": (lambda x: F.avg_pool2d(x, (19, 1), 1), (2, 3, 45, 20)),
    "in three dimensions": (lambda x: F.avg_pool3d(x, (3, 4, 5), (1, 2, 1), 1), (2, 3, 7, 12, 13)),
}


@LAYOUTS
@pytest.mark.parametrize("name", WINDOWS)
def test_large_windows_go_through_shared_memory(device, name, is_channels_last):
    fn, shape = WINDOWS[name]
    report = check_against_the_cpu(fn, images(*shape, device=device, is_channels_last=is_channels_last))
    assert any(kernel.name.startswith("window") for kernel in report.kernels), str(report)


def test_large_windows_at_symbolic_sizes(device):
    calls = [(images(2, 3, *size, device=device),) for size in ((12, 30), (50, 13))]
    report = check_calls(lambda x: F.avg_pool2d(x, 7, 1, 2, count_include_pad=False), calls, graphs=None)
    assert all(kernel.name.startswith("window") for kernel in report.kernels)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_an_extreme_value_stays_in_its_own_windows(device, dtype):
    x = with_extremes(images(2, 3, 20, 24, device=device, dtype=dtype)).detach()
    x[1, 2, 5, 5] = 1e30
    check(lambda x: (F.avg_pool2d(x, 7, 1, 3), F.max_pool2d(x, 7, 1, 3)), x, kernels=1)


def test_large_windows_beside_other_work(device):
    def fn(x, y):
        y.add_(F.avg_pool2d(x, 5, 1, 2))
        return x.sum(-1), F.max_pool2d(x, 7, 1, 3), F.avg_pool2d(x, 9, 1, 4).sum(1), F.max_pool2d(x, 5, 1, 2).mT * 2

    check(fn, *(whole_numbers(2, 3, 13, 21, device=device) for _ in range(2)))


def test_taps_along_a_row_are_picked_from_vectors(device):
    x = images(2, 3, 6, 32, device=device, dtype=torch.bfloat16)
    forward, backward = check_calls(lambda x: F.max_pool2d(x, 3, 2, 1), [(x,)], dynamic=False).kernels
    assert forward.source.count("load(") == 3 * 3  # For each row, two vectors and the element before them.
    assert backward.source.count("load(") == 2 * 2 * 2


def test_strided_shifted_and_repeated_operands_are_picked_from_vectors(device):
    def fn(x):
        return x[:, ::2] * x[:, 1::2] + x[:, :32].repeat_interleave(2, 1)[:, :32] + x[:, 1:33]

    (kernel,) = check(fn, torch.randn(8, 64, device=device), kernels=1).kernels
    assert kernel.source.count("pick(") >= 3 and "vector(4)" not in kernel.source, kernel.source


@pytest.mark.parametrize("width", [3, 9])
def test_pooling_kernels_assemble_without_spills(width):
    (lowered,) = kernels_of(lambda x: F.max_pool2d(x, width, 2, 1), (8, 8, 112, 112), dtype=torch.bfloat16)
    assert compile_kernel(lowered.kernel, (9, 0)).spilled_bytes == 0


def test_a_tiled_average_equals_its_own_maximum(device):
    def fn(x):
        y = F.avg_pool2d(x, 5, 1, 2)
        return y, y.amax(0)

    (y, peaks), report = run_compiled(fn, x := torch.randn(2, 1, 12, 12, device=device))
    torch.testing.assert_close((y, peaks), fn(x))
    assert torch.equal(y.amax(0), peaks) and not report.fallbacks


def test_the_bytes_of_large_windows_over_padding_are_counted_in_linear_time():
    (lowered,) = kernels_of(lambda x: F.avg_pool2d(F.pad(x, (4, 4, 4, 4), value=1), 9, 1), (1, 2, 512, 512))
    assert lowered.kernel.name.startswith("window") and sum(lowered.reads.values()) == 2 * 512 * 512 * 4
