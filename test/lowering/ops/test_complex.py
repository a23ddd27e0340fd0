"""Complex arithmetic runs in our kernels as real ops, with eager's results."""

import re

import pytest
import torch

from support import check, check_calls, edge_values, kernels_of, run_compiled

C64 = torch.complex64


def rotary(x, turns, start=2):
    """As in Llama: `x` has a batch, positions, heads and features, and `turns` a row for each position."""
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    turned = pairs * turns[start : start + x.shape[1]].view(1, x.shape[1], 1, -1)
    return torch.view_as_real(turned).flatten(3).type_as(x)


def rotary_arguments(device, length=6, dtype=torch.bfloat16):
    x = torch.randn(2, length, 3, 16, device=device, dtype=dtype, requires_grad=True)
    return x, torch.polar(torch.ones(16, 8, device=device), torch.randn(16, 8, device=device))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_rotary_embedding_is_one_kernel_each_way(dtype, dynamic, device):
    calls = [rotary_arguments(device, length, dtype) for length in ((6, 9) if dynamic else (6,))]
    assert len(check_calls(lambda x, turns: rotary(x, turns), calls, dynamic=dynamic).kernels) == 2


def test_a_rotary_embedding_loads_whole_vectors():
    (lowered,) = kernels_of(rotary, ((2, 512, 8, 128), torch.bfloat16), ((1024, 64), C64))
    loads = re.findall(r"= load\((in\d), .*, (\d)\)$", lowered.kernel.source, re.MULTILINE)
    assert loads == [("in0", "8"), ("in1", "4"), ("in1", "4")] and lowered.kernel.source.count("load(") == 3


def test_learned_turns_get_their_gradient(device):
    x, turns = rotary_arguments(device, dtype=torch.float32)
    check_calls(
        lambda x, angles: rotary(x, torch.polar(torch.ones_like(angles), angles)),
        [(x, turns.angle().requires_grad_())],
        dynamic=False,
    )


FUNCTIONS = {
    "product": lambda z, w, r: z * w,
    "sums": lambda z, w, r: (z + w, z - w, torch.add(z, w, alpha=2j), 1 - z, -z),
    "by reals": lambda z, w, r: (z * r, r * w, r - w, z * 2, z * (1 + 2j), r * 1j, w * r.long()),
    "conjugates": lambda z, w, r: (z * w.conj(), (z * w).conj() * z, z.conj_physical(), (z * w).conj().resolve_conj()),
    "parts": lambda z, w, r: ((z * w).real * (z + w).imag, torch.complex(r[0], r * 2)),
    "transposed": lambda z, w, r: (z.t() * z.t(), (z * w).t()[1:] + 1, z.t().clone(), z.t().contiguous()),
    "conversions": lambda z, w, r: (z.to(torch.complex128) * w, r.to(C64), z * r.double()),
    "moves": lambda z, w, r: (torch.cat([z, z * w]), (z * w).sum(0), z[torch.arange(3, device=z.device) * 2 % 3]),
    "no dimensions": lambda z, w, r: z[0, 0] * w[1] + z[0, 1].to(torch.complex128) * w,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_arithmetic_has_eagers_values_and_strides(name, device):
    z, w = (torch.randn(shape, device=device, dtype=C64) for shape in ((4, 8), (8,)))
    check(FUNCTIONS[name], z, w, torch.randn(4, 8, device=device) * 3, kernels=None if name == "moves" else 1)


def test_gradients_of_complex_arguments(device):
    def fn(z, w, r):
        return torch.view_as_real((z[1:] * w.conj() + r) * z[:3] - w)

    def arguments(width):
        z, w = (torch.randn(shape, device=device, dtype=C64, requires_grad=True) for shape in ((4, width), (width,)))
        return z, w, torch.randn(3, width, device=device, requires_grad=True)

    check_calls(fn, [arguments(8), arguments(5)])


@pytest.mark.parametrize("disabled", ["", "complex_as_real"])
def test_the_gradient_of_a_product_with_a_complex_number(device, monkeypatch, disabled):
    def fn(z, r):
        return torch.view_as_real(z * (1 + 2j) + r.sin() * 3j)

    monkeypatch.setenv("FXFUSER_DISABLE", disabled)
    z, r = (torch.randn(8, device=device, dtype=dtype, requires_grad=True) for dtype in (C64, torch.float32))
    assert check_calls(fn, [(z, r)], dynamic=False, fallbacks=None).kernels


def test_a_lazily_conjugated_argument(device):
    z = torch.randn(8, device=device, dtype=C64)
    product, report = run_compiled(torch.mul, z.conj(), z)
    torch.testing.assert_close(product, z.conj() * z)
    assert not report.fallbacks


def test_infinities_and_nans_spread_as_in_eager(device):
    parts = edge_values(torch.float32).to(device)
    parts = parts[(parts.abs() < 1e10) | ~parts.isfinite()][::2]
    z = torch.complex(*torch.meshgrid(parts, parts, indexing="ij")).flatten()

    def fn(z, r):
        return [torch.view_as_real(result) for result in (z * r, z + z.flip(0), r - z)]

    check(fn, z, z.real.flip(0), fallbacks=["aten.flip.default"])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [C64, torch.complex128], ids=str)
def test_a_product_has_eagers_bits(dtype):
    z, w = torch.randn(2, 64, 64, device="cuda", dtype=dtype)
    check(lambda z, w: (z * w, z * w[0], z * w.real, z - w), z, w, rtol=0, atol=0)


def test_a_result_can_be_updated_in_place(device):
    z = torch.randn(8, device=device, dtype=C64, requires_grad=True)
    results = run_compiled(lambda z: z * z, z)[0], z * z
    torch.testing.assert_close(*(torch.autograd.grad(y.mul_(2).real.sum(), z) for y in results))


def test_other_complex_ops_are_left_to_pytorch(device):
    def fn(x, w):
        return torch.fft.irfft(torch.fft.rfft(x) * w + 1), (w * w).abs()

    left = ["aten._fft_c2r.default", "aten._fft_r2c.default", "aten.abs.default"]
    check(fn, torch.randn(4, 8, device=device), torch.randn(5, device=device, dtype=C64), fallbacks=left)


def test_the_gradient_of_a_conjugate_times_a_complex_number(device):
    z = torch.randn(3, 4, device=device, dtype=C64, requires_grad=True)
    check_calls(lambda z: (z * z).conj() * 2j, [[z]], dynamic=False, fallbacks=None)


def test_a_gradient_may_be_a_lazy_conjugate(device):
    z = torch.randn(5, device=device, dtype=C64, requires_grad=True)
    result, report = run_compiled(lambda z: z * z, z)
    torch.testing.assert_close(*(torch.autograd.grad(y, z, z.detach().conj()) for y in (result, z * z)))
    assert report.kernels


@torch.library.custom_op("fxfuser_test::unlike_its_trace", mutates_args=[])
def unlike_its_trace(x: torch.Tensor, is_conjugated: bool) -> torch.Tensor:
    return x.clone().conj() if is_conjugated else x.t().contiguous().t()


unlike_its_trace.register_fake(lambda x, is_conjugated: x.new_empty(x.shape))


@pytest.mark.parametrize(
    "fn",
    [
        lambda z: (unlike_its_trace(z, False) * z).sum(0),
        lambda z: (unlike_its_trace(z, True) * z).sum(0),
        lambda z: unlike_its_trace(z.real, False).view(torch.int32).amax(0),
    ],
    ids=["strides", "conjugate", "bits"],
)
def test_a_result_that_is_read_as_another_dtype_is_held_to_its_trace(device, fn):
    check(
        fn, torch.randn(3, 4, device=device, dtype=C64), kernels=1, fallbacks=["fxfuser_test.unlike_its_trace.default"]
    )


def test_the_first_call_of_an_op_that_conjugates_inside(device):
    z = torch.eye(3, device=device) * (2 + 1j) + 0.25j
    check_calls(lambda z: torch.linalg.pinv(z) * 2, [[z.requires_grad_()]], dynamic=False, fallbacks=None)
