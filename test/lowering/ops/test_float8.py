"""float8 is loaded, converted and stored with eager's bits, and nothing that eager refuses is accepted."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import fxfuser
from fxfuser.language.dtypes import FROM_TORCH
from fxfuser.runtime.building import build
from fxfuser.runtime.gpu.compile.cubins import compile_cubin
from fxfuser.runtime.gpu.compile.numba_binding import compile_ptx
from fxfuser.runtime.gpu.intrinsics import float8

from support import DTYPES, handwritten, kernels_of, layout, plant, run_compiled, tensors

E4M3, E5M2, E8M0 = FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def every_value(dtype, device):
    return torch.arange(256**dtype.itemsize, device=device).to(INTEGER_OF_SIZE[dtype.itemsize]).view(dtype)


def bits(tensor):
    """A CPU and a GPU give wider NaNs different payloads, and the emulator follows the GPU."""
    if tensor.is_cpu and tensor.is_floating_point() and tensor.itemsize > 1:
        tensor = tensor.masked_fill(tensor.isnan(), torch.nan)
    return tensor.view(INTEGER_OF_SIZE[tensor.itemsize])


def check_bits(fn, *args, kernels=None, fallbacks=(), dynamic=False):
    actual, report = run_compiled(fn, *args, dynamic=dynamic)
    actual, expected = tensors(actual), tensors(fn(*args))
    assert [(t.dtype, layout(t)) for t in actual] == [(t.dtype, layout(t)) for t in expected]
    torch.testing.assert_close([*map(bits, actual)], [*map(bits, expected)], rtol=0, atol=0)
    assert sorted(set(report.fallbacks)) == sorted(fallbacks) and report.kernels, str(report)
    assert kernels in (None, len(report.kernels)), str(report)
    return report


def to_each_float8(x):
    return [x.to(dtype) for dtype in FLOAT8]


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_float8_value_converts_as_in_eager(dtype, device):
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool, *FLOAT8]
    # Only a GPU defines what an integer makes of a number outside its range.
    targets = DTYPES + list(FLOAT8) if device == "cuda" else floats
    check_bits(lambda x: [x.to(target) for target in targets if target != dtype], every_value(dtype, device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int16], ids=str)
def test_every_16_bit_value_rounds_as_in_eager(dtype, device):
    check_bits(to_each_float8, every_value(dtype, device), kernels=1)


def around_each_boundary(device):
    """Each number of up to five significant bits, which covers every tie and limit, and its neighbours in float32."""
    steps = torch.arange(1 << 13, device=device) << 19
    return (steps[:, None] + torch.arange(-2, 3, device=device)).to(torch.int32).view(torch.float32).flatten()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_numbers_around_each_boundary_round_as_in_eager(dtype, device):
    x = around_each_boundary(device).to(dtype)
    check_bits(to_each_float8, x if dtype is torch.float32 else on_and_beside(x), kernels=1)


def on_and_beside(doubles):
    """Whether a float64 just off a tie rounds as the tie does depends on the torch."""
    return torch.cat([doubles, doubles.nextafter(doubles * 2), doubles.nextafter(doubles / 2)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_float64_beside_a_tie_of_a_16_bit_float_rounds_as_in_eager(dtype, device):
    numbers = every_value(dtype, device).double()
    extremes = torch.tensor([1e300, -1e300, 1e-300, -1e-300, 65520], dtype=torch.float64, device=device)
    x = torch.cat([numbers, extremes, (numbers[1:] + numbers[:-1]) / 2])
    check_bits(lambda x: x.to(dtype), on_and_beside(x[~x.isnan()]), kernels=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, E4M3, E5M2], ids=str)
def test_a_python_number_beside_a_tie_rounds_as_in_eager(dtype, device):
    mantissa_bits = {torch.float16: 10, torch.bfloat16: 7, E4M3: 3, E5M2: 2}[dtype]
    numbers = [1 + 2.0 ** -(mantissa_bits + 1) + 2.0**-40, *[(1 << 40) + (1 << 32) + 1] * (dtype is torch.bfloat16)]
    x = torch.zeros(4, device=device).to(dtype)
    check_bits(lambda x: [torch.cat([x, torch.full_like(x, number)]) for number in numbers], x)


@pytest.mark.gpu
def test_the_conversions_of_older_gpus_give_the_same_bits(monkeypatch):
    lines = ["i = (block * 32 + thread) * 2", "x = load(singles, i, 2)", "code = load(codes, i, 2)"]
    singles, outputs = around_each_boundary("cuda"), {}
    codes = every_value(torch.uint8, "cuda").repeat(len(singles) // 256)
    for dtype in (E4M3, E5M2):
        name = FROM_TORCH[dtype]
        lines += [f"store(out_{name}, i, {name}(x), 2)", f'store(out_of_{name}, i, f32(bitcast(code, "{name}")), 2)']
        outputs |= {f"out_{name}": torch.empty_like(codes).view(dtype), f"out_of_{name}": torch.empty_like(singles)}
    results = []
    for way, first in {"hardware": (8, 9), "software": (99, 0)}.items():
        monkeypatch.setattr(float8, "_FIRST_WITH_FLOAT8", first)
        body = "\n".join([f"# in {way}", *lines])
        kernel, blocks, buffers = handwritten(body, blocks=len(singles) // 64, singles=singles, codes=codes, **outputs)
        build(kernel, singles.device)(blocks, buffers)
        results.append([bits(output).clone() for output in outputs.values()])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("capability", [(8, 0), (8, 9)], ids=str)
def test_conversions_take_paired_instructions_where_there_are_any(capability):
    (lowered,) = kernels_of(lambda x, y: [*to_each_float8(x), y.float()], (4096,), ((4096,), E4M3))
    ptx = compile_ptx(lowered.kernel, capability)
    for instruction in ("cvt.rn.satfinite.e4m3x2.f32", "cvt.rn.satfinite.e5m2x2.f32", "cvt.rn.f16x2.e4m3x2"):
        assert (instruction in ptx) == (capability >= (8, 9))
    assert compile_cubin(lowered.kernel, capability).startswith(b"\x7fELF")


def moved(x, picks):
    joined = torch.cat([x, x.t().contiguous().view(x.shape)], 1)
    written = x.clone()
    written[1:3] = x[4:6]
    written[:, 0] = 2.0
    return (
        (joined, torch.stack([x, x], 1), x.repeat(2, 1), F.pad(x, (1, 2), value=0.5), written),
        (x[picks], x.index_select(0, picks), F.embedding(picks, x)),
        () if x.dtype is E8M0 else x.index_put((picks,), x[: len(picks)]),
        (torch.where(x.view(torch.uint8) > 99, x, torch.full_like(x, 3.3)), torch.zeros_like(x), x.new_ones(3)),
        ((x.view(torch.uint8) >> 1).view(x.dtype), joined.view(torch.int16) + 1),
    )


@pytest.mark.parametrize(("dtype", "dynamic"), [(E4M3, False), (E5M2, True), (E8M0, False)], ids=str)
def test_float8_is_moved_bit_for_bit(dtype, dynamic, device):
    check_bits(moved, every_value(dtype, device).view(8, 32), torch.tensor([5, 0, 7], device=device), dynamic=dynamic)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + x,
        lambda x: x * 2,
        lambda x: x.exp(),
        lambda x: x.sum(),
        lambda x: x.amax(),
        lambda x: x.softmax(0),
        lambda x: x > 0,
        lambda x: x.flip(0),
        lambda x: x.view(E8M0).index_put((torch.arange(8, device=x.device),), x.view(E8M0)),
        lambda x: x.masked_fill(x.view(torch.uint8) > 9, 1),
        lambda x: torch.full_like(x, 1000),
    ],
)
def test_other_ops_on_float8_are_pytorchs_to_run_or_refuse(fn, device):
    x, expected = torch.rand(8, device=device).to(E4M3), None
    with contextlib.suppress(RuntimeError):
        expected = fn(x)
    if expected is None:
        with pytest.raises(RuntimeError):
            run_compiled(fn, x)
    else:
        actual, report = run_compiled(fn, x)
        assert torch.equal(bits(actual), bits(expected)) and report.fallbacks


def test_explain_says_why_an_op_on_float8_is_left():
    assert "only move and convert float8" in str(fxfuser.explain(torch.isnan, torch.ones(4).to(E5M2)))


def scaled(x, peak):
    scale = torch.full_like(peak, 448, dtype=torch.float32) / peak.float().clamp(min=1e-12)
    return (x.float() * scale).clamp(-448, 448).to(E4M3), scale


def delayed(x, last_peak):
    y = x.relu()
    return scaled(y, last_peak)[0], y.abs().max()


def by_blocks(x, _):
    blocks = x.unflatten(1, (-1, 32))
    scale = (blocks.abs().amax(-1, keepdim=True).float() / 256).to(E8M0)
    return (blocks.float() / scale.float()).to(E4M3), scale


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [delayed, lambda x, _: scaled(x.relu(), x.relu().amax(1, keepdim=True)), by_blocks],
    ids=["delayed", "row", "block"],
)
def test_a_scaled_cast_shares_one_read_with_its_producer_and_its_amax(fn, dynamic, device):
    x = torch.randn(24, 128, device=device, dtype=torch.bfloat16)
    report = check_bits(fn, x, torch.tensor(3.0, device=device), kernels=1, dynamic=dynamic)
    assert dynamic or report.kernels[0].source.count("load(in0") == 1


def test_scaled_mm_gets_its_operands_from_kernels(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU cannot multiply float8")

    def linear(x, w):
        (x8, x_scale), (w8, w_scale) = scaled(x, x.abs().max()), scaled(w, w.abs().max())
        columns = w8.t().contiguous().t()
        return torch._scaled_mm(x8, columns, x_scale.reciprocal(), w_scale.reciprocal(), out_dtype=torch.bfloat16)

    x, w = (torch.randn(shape, device=device) for shape in ((16, 32), (32, 48)))
    check_bits(linear, x, w, fallbacks=["aten._scaled_mm.default"])


def test_gradients_pass_through_float8(device):
    def fn(x):
        return (x * 3).to(E4M3).float() * x

    x = torch.randn(64, device=device, requires_grad=True)
    ours, report = run_compiled(fn, x)
    assert not report.fallbacks
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, fn(x))), rtol=0, atol=0)


def test_verify_and_the_bounds_check_take_float8(device, monkeypatch):
    def run():
        torch.compiler.reset()
        options = {"verify": True, "check_bounds": True}
        return torch.compile(lambda x: (x.exp() * 1.5).to(E5M2), backend="fxfuser", options=options)(x)

    x = torch.randn(512, device=device)
    assert run().dtype is E5M2
    plant(monkeypatch, r"1\.5", "1.6")
    with pytest.raises(fxfuser.VerificationError):
        run()
