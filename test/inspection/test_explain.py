"""`explain`, the dump folder and the golden helper."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline

import fxfuser
from fxfuser.lowering.loops import traffic
from fxfuser.testing import assert_plan, plan_text

from support import kernels_of


def two_kernels(x, w):
    shared = x.sin().view(4, 6)
    return shared.t(), (shared.cos() @ w).relu()


ARGS = torch.ones(6, 4), torch.ones(6, 300)


def test_the_attributes():
    report = fxfuser.explain(two_kernels, *ARGS)
    assert [(p.kind, p.ops) for p in report.partitions] == [
        ("kernel", ["sin", "view", "cos"]),
        ("aten", ["mm"]),
        ("kernel", ["relu"]),
        ("meta", ["view", "t"]),
    ]
    assert [kernel.source.split("(")[0] for kernel in report.kernels] == ["def pointwise_sin_cos", "def pointwise_relu"]
    assert report.fallbacks == ["aten.mm.default"]
    assert (report.bytes_read, report.bytes_written) == (4 * (24 + 1200), 4 * (48 + 1200))


def test_the_table():
    assert_expected_inline(
        str(fxfuser.explain(two_kernels, *ARGS)),
        """\
graph 0 (inference)
   #  kind          read     written  ops
   0  kernel        96 B       192 B  sin, view*, cos
   1  aten                            mm
                                      - not lowered: it is not in the op table
   2  kernel     4.7 KiB     4.7 KiB  relu
                                      - cut from 0: mm must run between them
   3  meta                            view*, t
      * cloned: in more than one partition

kernel launches: 2 (2 distinct), reading 4.8 KiB and writing 4.9 KiB
left to PyTorch: 1 x aten.mm.default""",
    )


def test_a_kernel_as_users_read_it():
    def rmsnorm(x, weight):
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    args = torch.ones(4096, 512, dtype=torch.bfloat16), torch.ones(512, dtype=torch.bfloat16)
    assert_expected_inline(
        fxfuser.explain(rmsnorm, *args).kernels[0].source,
        """\
def row_pow_mean_add_rsqrt(in0, in1, out0):
    # 512 blocks of 128 threads
    # in0: bfloat16[4096, 512]
    # in1: bfloat16[512]
    # out0: bfloat16[4096, 512]
    thread = thread_id()
    block = block_id()
    # row: 4096 rows of 512, 16 threads per row, held in registers
    row_in_block = thread // 16
    thread_in_row = thread % 16
    row = block * 8 + row_in_block
    col = unroll(4) * 128 + thread_in_row * 8
    offset = row * 512 + col
    x0 = load(in0, offset, 8)
    x0_f32 = f32(x0)
    pow = x0_f32 * x0_f32
    row_sum = warp_reduce("sum", reduce_unrolled("sum", reduce_vector("sum", pow)), 16)
    rsqrt_1 = rsqrt(row_sum / 512.0 + 1e-06)
    x1 = load(in1, col, 8)
    store(out0, offset, x1 * bf16(x0_f32 * rsqrt_1), 8)
""",
    )


def test_it_compiles_afresh_however_often_it_is_called():
    def double(x):
        return x * 2

    compiled = torch.compile(double, backend="fxfuser", dynamic=False)
    for size in range(2, 13):
        compiled(torch.ones(size))
    for size in range(2, 22):
        assert fxfuser.explain(double, torch.ones(size)).bytes_written == 4 * size
    assert fxfuser.explain(compiled, torch.ones(5)).bytes_written == 20


def test_modules_compiled_modules_and_keywords():
    model = torch.nn.LayerNorm(8).requires_grad_(False)
    for fn in (model, torch.compile(model, backend="fxfuser"), torch.compile(model, backend="eager")):
        assert len(fxfuser.explain(fn, input=torch.randn(3, 8)).kernels) == 1
    assert len(fxfuser.explain(lambda fn: fn + 1, fn=torch.ones(2)).kernels) == 1


def test_it_runs_the_function_once_and_no_backward():
    count, x = torch.zeros(2), torch.ones(2, requires_grad=True)
    fxfuser.explain(lambda count, x: count.add_(1) * x, count, x)
    assert count.tolist() == [1, 1] and x.grad is None


def broken_up(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y.exp().sum(0)


def test_it_covers_every_graph_and_their_backwards_in_run_order():
    names = ["pointwise_sin", "full_exp_sum", "pointwise_exp_mul", "pointwise_cos_mul"]
    x = torch.ones(9, requires_grad=True)
    assert [kernel.name for kernel in fxfuser.explain(broken_up, x).kernels] == names
    # Where the call runs a backward graph itself, that graph still counts once.
    assert [kernel.name for kernel in fxfuser.explain(lambda x: broken_up(x).backward(), x).kernels] == names


def test_a_graph_that_runs_three_times_has_three_launches():
    def step(x):
        return x.sin()

    def loop(x):
        for _ in range(3):
            torch._dynamo.graph_break()
            x = step(x)
        return x

    assert len(fxfuser.explain(loop, torch.ones(4)).kernels) == 3


def test_nothing_to_compile():
    report = fxfuser.explain(lambda: 3)
    assert (report.partitions, str(report)) == ([], "no graph was compiled")
    with pytest.raises(TypeError, match="expected a function or a module to compile, got Tensor"):
        fxfuser.explain(torch.ones(2))


def test_the_dump_folder_gets_every_graph_and_keeps_what_it_has(tmp_path, monkeypatch):
    folder = tmp_path / "new" / "plans"
    monkeypatch.setenv("FXFUSER_DUMP", str(folder))
    torch.compile(broken_up, backend="fxfuser")(torch.ones(9, requires_grad=True)).backward()
    first = (folder / "graph_0.txt").read_text()
    torch.compile(two_kernels, backend="fxfuser")(*ARGS)
    assert sorted(path.name for path in folder.iterdir()) == [
        *(f"graph_{k}.{kind}" for k in range(5) for kind in ("html", "txt")),
        "passes",
    ]
    assert (folder / "graph_0.txt").read_text() == first
    assert all(part in first for part in ("graph 0 (forward)", "def pointwise_sin(", "def run(arguments)"))


def test_a_dump_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Exception, match="cannot write to its dump folder"):
        torch.compile(two_kernels, backend="fxfuser", options={"dump": tmp_path / "file"})(*ARGS)


def test_the_plan_text_ignores_how_a_view_is_spelled():
    def plain(x):
        return x.exp().view(2, 6).sin()

    def roundabout(x):
        return torch.ops.aten._unsafe_view(x[:].exp().detach(), (2, 6)).expand(2, 6).sin()

    assert plan_text(plain, torch.ones(3, 4)) == plan_text(roundabout, torch.ones(3, 4))


GOLDEN = '''
import torch
from fxfuser.testing import assert_plan

def fn(x, w):
    h = torch.nn.functional.layer_norm(x, (8,)) + x.sum(0)
    return (h @ w).softmax(1) * h, h.t(), torch.cat([x, w.exp()])

assert_plan(fn, [torch.ones(8, 8), torch.ones(8, 8)], """""")
'''


@pytest.mark.slow
def test_a_golden_is_accepted_and_holds_under_another_hash_seed(tmp_path):
    script = tmp_path / "golden.py"
    script.write_text(GOLDEN)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "EXPECTTEST_ACCEPT": ""}
    for variables in ({"EXPECTTEST_ACCEPT": "1", "PYTHONHASHSEED": "1"}, {"PYTHONHASHSEED": "2"}):
        subprocess.run([sys.executable, script], env={**environment, **variables}, check=True, timeout=300)
    assert "= softmax" not in script.read_text() and "= amax(" in script.read_text()


def test_a_stale_golden_fails(monkeypatch):
    monkeypatch.setattr("expecttest.ACCEPT", False, raising=False)
    monkeypatch.delenv("EXPECTTEST_ACCEPT", raising=False)
    with pytest.raises(AssertionError):
        assert_plan(two_kernels, ARGS, "inference graph")
    with pytest.raises(TypeError, match="list or tuple"):
        assert_plan(torch.sin, torch.ones(3), "")


@pytest.mark.parametrize("rows", [4, 1 << 16])
def test_the_bytes_of_a_cat_are_counted_without_a_visit_to_each_element(rows, monkeypatch):
    def rotated(x):
        return torch.cat((-x[..., 32:48], x[..., :32]), -1)

    visits, evaluate = [], traffic.evaluate
    monkeypatch.setattr(traffic, "evaluate", lambda *given: visits.append(at := evaluate(*given)) or at)
    (kernel,) = kernels_of(rotated, (rows, 8, 64))
    assert sum(kernel.reads.values()) == rows * 8 * 48 * 4
    assert 0 < max(map(np.size, visits)) <= 48
