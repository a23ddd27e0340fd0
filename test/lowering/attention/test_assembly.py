"""Attention's kernels assemble with no spills, and with their `wgmma` instructions overlapped."""

import contextlib
import re

import pytest
import torch

from benchmarks.kernels import Compiled
from fxfuser.core.options import Options
from fxfuser.core.torch_internals import backward_compiled_with_forward
from fxfuser.frontend.aot import compile_module
from fxfuser.runtime.gpu.compile.numba_binding import compile_ptx
from fxfuser.runtime.gpu.compile.pipeline import assemble

from flex_support import attend, block_mask, causal, operands, use_route


def soft_cap(s, b, h, i, j):
    return 30 * torch.tanh(s / 30)


def kernels_of(fn, *args):
    """Compiles both directions, and runs neither."""
    graphs = []

    def stop(args):
        raise Compiled

    def backend(module, inputs):
        return compile_module(module, inputs, Options(strict=True), lambda graph: graphs.append(graph) or stop)

    with contextlib.suppress(Compiled), backward_compiled_with_forward():
        torch.compile(fn, backend=backend)(*args)
    return [attention.kernel for graph in graphs for attention in graph.attentions.values()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "size", "score"), [("wgmma", 64, None), ("wgmma", 128, None), ("wgmma", 64, soft_cap), ("mma", 64, None)]
)
def test_the_assembler_neither_spills_nor_serialises_wgmma(monkeypatch, route, size, score):
    use_route(monkeypatch, "cpu", route)
    fn = attend(score, block_mask(causal, 1024, 1024, "cpu"))
    kernels = kernels_of(fn, *operands("cpu", 1024, size=size, heads=2))
    capability = (9, 0) if route == "wgmma" else (8, 6)
    assert len(kernels) == 3
    for kernel in kernels:
        report = assemble(compile_ptx(kernel, capability), kernel, capability)[1]
        assert " 0 bytes spill stores" in report and not re.search("setmaxnreg|serialized|C75", report), report
