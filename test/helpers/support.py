"""Helpers that the tests share."""

import os
import re
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from fxfuser.compiler import plan_graph
from fxfuser.core.options import Options, read_options
from fxfuser.decompositions import decompositions
from fxfuser.frontend.aot import compile_module
from fxfuser.inspection.report import Report
from fxfuser.language.dtypes import FROM_TORCH
from fxfuser.language.kernel import Kernel, Parameter
from fxfuser.language.primitives import PointerType
from fxfuser.language.target import Target
from fxfuser.lowering import dense_variants, matmul_variants, variants
from fxfuser.lowering.kernel import lower_kernel
from fxfuser.runtime.emulator import record_traffic

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS]


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def replica(value):
    """A copy of a tensor with its strides, offset and surrounding storage."""
    if not isinstance(value, torch.Tensor):
        return value
    copy = value.new_empty(0).set_(value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride())
    return copy.requires_grad_(value.requires_grad)


def layout(tensor):
    """The strides and offset that address anything."""
    steps = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return (steps, tensor.storage_offset()) if tensor.numel() else None


def aliasing(group):
    """For each tensor, the position of the first that shares its storage."""
    keys = [t.untyped_storage().data_ptr() if t.numel() else -1 - k for k, t in enumerate(group)]
    return [keys.index(key) for key in keys]


def whole_storage(tensor):
    return tensor.detach().new_empty(0).set_(tensor.untyped_storage())


def logging_backend(ran, **options):
    """The backend, but each graph that runs is appended to `ran`."""

    def logged(graph):
        def run(arguments):
            ran.append(graph)
            return graph.executable.run(arguments)

        return run

    return lambda module, inputs: compile_module(module, inputs, read_options(None, options), logged)


def run_compiled(fn, *args, dynamic=False, **kwargs):
    """The results of `fn` through the backend, and a report of the graphs that ran."""
    ran = []
    torch.compiler.reset()
    results = torch.compile(fn, backend=logging_backend(ran), fullgraph=True, dynamic=dynamic)(*args, **kwargs)
    return results, Report(ran)


def check(fn, *args, kernels=None, fallbacks=(), dynamic=False, **tolerance):
    """Holds `fn` to eager's values, layouts, aliasing and updates, with all but `fallbacks` in our kernels."""
    ours, eagers = ([replica(arg) for arg in args] for _ in range(2))
    expected = fn(*eagers)
    with record_traffic() as launches:
        actual, report = run_compiled(fn, *ours, dynamic=dynamic)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    storages = ([whole_storage(t) for t in tensors(given)] for given in (ours, eagers))
    torch.testing.assert_close(*storages, equal_nan=True, **tolerance)
    assert [layout(t) for t in tensors(actual)] == [layout(t) for t in tensors(expected)]
    assert aliasing(tensors([ours, actual])) == aliasing(tensors([eagers, expected]))
    assert fallbacks is None or sorted(set(report.fallbacks)) == sorted(fallbacks), str(report)
    if kernels is not None:
        assert len(report.kernels) == kernels, str(report)
    if not any(t.is_cuda for t in tensors([args, actual])):
        assert_traffic(report, launches)
    return report


def observe(fn, args):
    """The results of a call on copies of `args`, those copies afterwards, and their gradients."""
    args = [replica(arg) for arg in args]
    results = tensors(fn(*args))
    roots, leaves = ([t for t in group if t.requires_grad] for group in (results, tensors(args)))
    seeds = [torch.linspace(0.5, 1.5, t.numel()).view(t.shape).to(t) for t in roots]
    return results, tensors(args), torch.autograd.grad(roots, leaves, seeds) if roots else ()


def check_calls(fn, calls, dynamic=True, fullgraph=True, graphs=1, fallbacks=(), **tolerance):
    """Like `check`, but with gradients, and one compiled function for all calls. Reports on the last."""
    ran, forwards, left = [], set(), set()
    torch.compiler.reset()
    compiled = torch.compile(fn, backend=logging_backend(ran), fullgraph=fullgraph, dynamic=dynamic)
    for args in calls:
        ran.clear()
        with record_traffic() as launches:
            actual, expected = observe(compiled, args), observe(fn, args)
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
        assert [layout(t) for t in actual[0]] == [layout(t) for t in expected[0]]
        report = Report(ran)
        forwards.update(graph for graph in ran if graph.role != "backward")
        left.update(report.fallbacks)
        if not any(t.is_cuda for t in tensors(args)):
            assert_traffic(report, launches)
    assert fallbacks is None or (sorted(left) == sorted(fallbacks) and report.kernels), str(report)
    assert graphs in (None, len(forwards))
    return report


def assert_traffic(report, launches):
    """The emulator ran each reported kernel, and touched the reported bytes. Lookups report an upper bound."""
    if any(subgraph.compiled.role != "region" for part in report.partitions for subgraph in part.subgraphs):
        assert launches or not report.kernels  # A report has both branches, and the body of a loop once.
        return
    assert len(launches) == len(report.kernels)
    for kernel, launch in zip(report.kernels, launches, strict=True):
        if kernel.name.startswith("attention_"):  # Each of its blocks reads all the keys.
            continue
        buffers = [counts for name, counts in launch.items() if name.startswith(("in", "out"))]
        read, written = (sum(counts) for counts in zip(*buffers, strict=True))
        assert written <= kernel.bytes_written if "scatter(" in kernel.source else written == kernel.bytes_written, (
            kernel.source
        )
        assert read <= kernel.bytes_read if "check_index" in kernel.source else read == kernel.bytes_read, kernel.source


def whole_numbers(*shape, device, dtype=torch.float32):
    """Their sums are exact in any order."""
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def pruned(rows, columns, dtype=torch.bfloat16, device="cpu"):
    """A 2:4 sparse weight of whole numbers. Its groups have two, one or no nonzeros."""
    is_kept = torch.rand(rows, (columns + 3) // 4, 4, device=device).argsort(-1) < 2
    return whole_numbers(rows, columns, device=device, dtype=dtype).where(is_kept.flatten(1)[:, :columns], 0)


def assert_schedule(report, name, *fragments):
    (kernel,) = report.kernels
    assert kernel.name.startswith(name), kernel.source
    assert all(fragment in kernel.source for fragment in fragments), kernel.source


def trace(fn, *shapes, dtype=torch.float32):
    """The ATen graph of `fn`, on fake tensors: any size costs nothing."""
    with FakeTensorMode():
        args = [
            torch.empty(s[0], dtype=s[1]) if s and isinstance(s[0], tuple) else torch.empty(s, dtype=dtype)
            for s in shapes
        ]
    return make_fx(lambda *args: tensors(fn(*args)), decompositions(), tracing_mode="fake")(*args)


def plan_of(fn, *shapes, **options):
    return plan_graph(trace(fn, *shapes, **options), Options(strict=True))[0]


def plan_for(monkeypatch, target):
    """From now on, graphs are planned for `target`, whatever device they run on."""
    monkeypatch.setattr("fxfuser.compiler.target_of", lambda device: target)


def kernels_of(fn, *shapes, **options):
    return [lower_kernel(p.group, Target()) for p in plan_of(fn, *shapes, **options).partitions if p.group]


def edge_values(dtype):
    """Zeros of both signs, extremes, values near a rounding step, and a few plain ones."""
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100, -1, -2, -7, -100, limits.min, limits.max, limits.max - 1]
        return torch.tensor([v for v in values if v >= limits.min], dtype=dtype)
    limits = torch.finfo(dtype)
    magnitudes = [0, limits.tiny / 4, limits.tiny, 1e-3, 0.3, 0.5, 1, 1 + limits.eps, 1.5, 2, 2.5, 3, 7.75, 30, 88, 300]
    magnitudes += [3e4, limits.max, torch.inf]
    return torch.tensor([sign * float(v) for v in magnitudes for sign in (1, -1)] + [torch.nan], dtype=dtype)


def handwritten(body, threads=32, blocks=1, cluster=1, dynamic_shared_bytes=0, **buffers):
    """A kernel from its statements, its blocks and its arguments. Those named `out...` are writable."""
    lines = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    source = f"def by_hand({', '.join(buffers)}):\n    thread = thread_id()\n    block = block_id()\n{lines}\n"
    parameters = tuple(
        Parameter(name, PointerType(FROM_TORCH[t.dtype], writable=name.startswith("out"), aligned="loose" not in name))
        for name, t in buffers.items()
    )
    return Kernel("by_hand", source, parameters, threads, cluster, dynamic_shared_bytes), blocks, list(buffers.values())


def plant(monkeypatch, old, new):
    """From now on, kernels are generated with `new` in place of the first match of `old`."""
    real = variants.lower_kernel

    def lower_kernel(*arguments):
        lowered = real(*arguments)
        kernel = replace(lowered.kernel, source=re.sub(old, new, lowered.kernel.source, count=1))
        return replace(lowered, variant=replace(lowered.variant, kernel=kernel))

    for module in (variants, matmul_variants, dense_variants):
        monkeypatch.setattr(module, "lower_kernel", lower_kernel)


def in_a_new_process(*arguments, **variables):
    """Runs Python with this process's import path, and with these variables set."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def run_reproducer(message, edit=str):
    """Runs the script that `message` names in a new process, after `edit`."""
    script = Path(re.search(r"This reproduces it: python (.*)", str(message))[1])
    script.write_text(edit(script.read_text()))
    return in_a_new_process(script)
