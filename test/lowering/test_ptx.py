"""Kernels of every schedule go through the real NVVM and assembler, which need no GPU."""

import re

import pytest
import torch
import torch.nn.functional as F

from fxfuser.runtime.gpu.compile.cubins import compile_cubin
from fxfuser.runtime.gpu.compile.numba_binding import compile_ptx

from support import kernels_of, run_compiled

MATRIX, VECTOR = (4096, 1024), (1024,)
PROGRAMS = {
    "pointwise": (lambda x, b: F.gelu(x * 0.1 + b, approximate="tanh") + x.tanh() / 3, [MATRIX, VECTOR]),
    "pointwise with a ragged end": (lambda x: x.exp() + 1e-3, [(100_003,)]),
    "pointwise lookup and cat": (
        lambda i, t: torch.cat([F.embedding(i, t), t[:64]], 1),
        [((64,), torch.int64), MATRIX],
    ),
    "row": (lambda x, w, b: F.layer_norm(x, VECTOR, w, b), [MATRIX, VECTOR, VECTOR]),
    "row in a cluster": (lambda x: x.softmax(1), [(512, 100_000)]),
    "row with a peeled edge": (lambda x, w: F.layer_norm(x, (1025,), w), [(4096, 1025), (1025,)]),
    "row_and_column": (lambda x, y: (x * (x * y).sum(1, keepdim=True), (x * y).sum(0)), [MATRIX, MATRIX]),
    "transpose": (lambda x, y: x + y.t(), [MATRIX, MATRIX[::-1]]),
    "scan": (lambda x: x.cumsum(1), [(64, 8192)]),
    "column": (lambda x: (x * x).mean(0), [MATRIX]),
    "full": (lambda x: (x - 0.5).square().mean(), [MATRIX]),
    "column beside other work": (lambda x, y: (x.sum(0), y.sigmoid()), [MATRIX, (300,)]),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_ptx_has_vector_accesses_and_no_float64(name, dtype):
    fn, shapes = PROGRAMS[name]
    (lowered,) = kernels_of(fn, *shapes, dtype=dtype)
    ptx = compile_ptx(lowered.kernel, (9, 0))
    assert lowered.kernel.name.startswith(name.split()[0])
    assert f".entry {lowered.kernel.name}(" in ptx
    assert "ld.global.nc.v4.b32" in ptx
    assert "st.global.v4.b32" in ptx or name in ("full", "column", "column beside other work")
    assert ".f64" not in ptx
    assert not re.search(r"\b(div|rem)\.[su]64", ptx)
    assert ".local" not in ptx
    assert compile_cubin(lowered.kernel, (9, 0)).startswith(b"\x7fELF")


def test_the_float64_check_can_fail():
    (lowered,) = kernels_of(lambda x: (x.double() * 0.1).float(), MATRIX)
    assert ".f64" in compile_ptx(lowered.kernel, (9, 0))


def test_an_operand_that_cannot_be_aligned_is_read_element_by_element():
    (lowered,) = kernels_of(lambda x, y: x[:, 1:] + y, (4096, 1025), MATRIX)
    ptx = compile_ptx(lowered.kernel, (9, 0))
    assert ptx.count("ld.global.nc.b32") == 4 * ptx.count("ld.global.nc.v4.b32") > 0


def launched(fn, *args, **options):
    return [p.lowered.kernel for p in run_compiled(fn, *args, **options)[1].partitions if p.lowered]


@pytest.mark.parametrize("name", ["symbolic sizes", "dropout", "scatter", "foreach"])
def test_kernels_with_numbers_tables_and_atomics_assemble(name):
    x = torch.randn(128, 1024)
    kernels = {
        "symbolic sizes": lambda: launched(
            lambda x, k: ((x * k).softmax(1), x.sum(0), x[1:].t() + 1), x, 0.5, dynamic=True
        ),
        "dropout": lambda: launched(lambda x: F.dropout(x), x),
        "scatter": lambda: launched(lambda x, i: x.index_add(0, i, x), x, torch.arange(128)),
        "foreach": lambda: launched(lambda a, b: torch._foreach_mul([a, b], 2), x[:3], x[5]),
    }[name]()
    for kernel in kernels:
        ptx = compile_ptx(kernel, (9, 0))
        assert "ld.global.nc.v4.b32" in ptx and ".local" not in ptx
        assert compile_cubin(kernel, (9, 0)).startswith(b"\x7fELF")
    assert kernels
