"""The subgraphs of branches and loops run in our kernels. Other subgraphs run in PyTorch as they were written."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import hints_wrapper, map, scan
from torch._higher_order_ops.associative_scan import associative_scan_op

import fxfuser
from fxfuser.core.options import Options
from fxfuser.inspection.report import Report
from fxfuser.runtime import saving
from fxfuser.runtime.emulator import record_traffic
from fxfuser.runtime.executable import Executable

from eager_support import fallback_warnings
from support import check, check_calls, logging_backend, plant, run_compiled

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def python_while_loop(test, body, carried):
    while test(*carried):
        carried = body(*carried)
    return carried


def python_scan(body, carried, xs):
    ys = []
    for x in xs:
        carried, y = body(carried, x)
        ys.append(y)
    return carried, torch.stack(ys)


# In eager, torch's forms compile their subgraphs at each call.
PYTHON = types.SimpleNamespace(
    cond=lambda is_true, first, second, operands: (first if is_true else second)(*operands),
    while_loop=python_while_loop,
    scan=python_scan,
    map=lambda body, xs, *others: torch.stack([body(x, *others) for x in xs]),
)
TORCH = types.SimpleNamespace(cond=torch.cond, while_loop=torch.while_loop, scan=scan, map=map)


def ops():
    return TORCH if torch.compiler.is_compiling() else PYTHON


def branch(x, gain):
    return ops().cond(x.sum() > 0, lambda x: (x * gain).softmax(-1), lambda x: F.silu(x) / 3 * gain, (x,))


def loop(x, gain):
    start = x.new_zeros((), dtype=torch.int64)
    return ops().while_loop(lambda k, x: k < 3, lambda k, x: (k + 1, (x * gain).tanh()), (start, x))[1] * 2


def scanned(x, gain):
    return ops().scan(lambda state, row: ((state * gain + row).tanh(), state * row), gain * 2, x)


def mapped(x, gain):
    return ops().map(lambda row, gain: (row * gain).softmax(-1), x, gain)


def nested(x, gain):
    return ops().map(branch, x, gain)


def roles(report):
    return {graph.compiled.role for part in report.partitions for graph in part.subgraphs}


def operands(device, rows, sign=1, is_trained=False):
    tensors = sign * torch.rand(rows, 6, device=device), torch.randn(6, device=device)
    return [tensor.requires_grad_(is_trained) for tensor in tensors]


def cases(*quick):
    """Each program at static and symbolic sizes, in inference and training. Only the `quick` ones are not slow."""
    for fn in (branch, loop, scanned, mapped, nested):
        for setting in ("static inference", "symbolic inference", "static training", "symbolic training"):
            is_quick = setting == "symbolic inference" or (fn in quick and setting == "static training")
            yield pytest.param(fn, setting, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("fn", "setting"), [*cases(branch, loop, scanned, mapped)])
def test_subgraphs_run_in_our_kernels(device, fn, setting):
    dynamic, is_trained = "symbolic" in setting, "training" in setting
    calls = [operands(device, 4, 1, is_trained), operands(device, 4 + dynamic, -1, is_trained)]
    # The backward of a loop reads its counter on the host, which is a CPU tensor also beside a GPU.
    left = None if fn is loop and is_trained else ()
    report = check_calls(fn, calls, dynamic, fallbacks=left, **TOLERANCE)
    assert roles(report) and not [op for op in report.fallbacks if "tanh" in op or "mul" in op]


def test_a_loop_that_never_runs_gives_copies(device):
    x = torch.ones(4, device=device)
    (result,), _ = run_compiled(lambda x: torch.while_loop(lambda x: x.sum() < 0, lambda x: (x + 1,), (x,)), x)
    assert torch.equal(result, x) and result.data_ptr() != x.data_ptr()


def test_a_loop_may_carry_an_integer(device):
    def fn(x):
        return ops().while_loop(lambda k, x: k < 3, lambda k, x: (k + 1, x * 2 + k), (0, x))[1]

    assert roles(check(fn, torch.randn(3, 3, device=device))) == {"loop test", "loop body"}


def test_branches_may_give_different_sizes_and_unused_results(device):
    def fn(x):
        kept, _ = ops().cond(x.sum() > 0, lambda x: (x[:2] * 2, x.erf()), lambda x: (x * 3, x.erf()), (x,))
        return kept + 1

    report = check_calls(fn, [[sign * torch.rand(5, device=device)] for sign in (1, -1)], False)
    assert not any("erf" in kernel.source for kernel in report.kernels)


def test_a_scan_stores_each_slice_from_its_kernel():
    x, gain = operands("cpu", 5)
    with record_traffic() as launches:
        results, _ = run_compiled(lambda x, gain: scanned(x.t(), gain[:5]), x, gain)
    torch.testing.assert_close(results, scanned(x.t(), gain[:5]))
    assert len(launches) == 1 + 6


def linear_recurrence(a, b, later_a, later_b):
    return [a * later_a, torch.addcmul(later_b, b, later_a)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_associative_scan(device, dynamic):
    def fn(a, b):  # The public function refuses CPU tensors.
        return associative_scan_op(linear_recurrence, [a, b], ())

    ran = []
    compiled = torch.compile(fn, backend=logging_backend(ran), dynamic=dynamic, fullgraph=True)
    for shape in [(13, 5), (2, 6), (16, 4), (7, 3)] if dynamic else [(11, 5)]:
        a, b = torch.rand(2, *shape, device=device).unbind()
        expected = python_scan(lambda h, x: (h * x[0] + x[1],) * 2, 0, zip(a, b, strict=True))[1]
        torch.testing.assert_close(compiled(a.clone(), b.clone()), (a.cumprod(0), expected))
    report = Report(set(ran))
    assert len(report.kernels) == 1 and not report.fallbacks and roles(report) == {"associative scan body"}


@pytest.mark.gpu
def test_an_associative_scan_along_rows_has_eagers_gradient():
    def fn(x):
        return torch._higher_order_ops.associative_scan(torch.logaddexp, x, 1, reverse=True)

    x = torch.randn(3, 9, device="cuda", requires_grad=True)
    (result, report), expected = run_compiled(fn, x), x.flip(1).logcumsumexp(1).flip(1)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in (result, expected)), **TOLERANCE)
    assert roles(report) == {"associative scan body"}


def test_the_subgraph_of_another_op_is_not_decomposed(device):
    x = torch.randn(4, 6, device=device)
    result, report = run_compiled(lambda x: hints_wrapper(lambda t: t.softmax(1), (x * 2,), {}, hints={}), x)
    torch.testing.assert_close(result, (x * 2).softmax(1))
    assert "its subgraphs run in PyTorch as they were written" in str(report)
    (graph,) = report._graphs
    (body,) = graph.compiled.lowered.program.constants.values()
    assert [str(node.target) for node in body.graph.nodes if node.op == "call_function"] == ["aten._softmax.default"]


def test_a_body_that_fails_to_compile_runs_as_it_was_written(monkeypatch):
    monkeypatch.delenv("FXFUSER_STRICT")
    monkeypatch.setattr("fxfuser.compiler.with_results", lambda *_: 1 / 0)
    args = operands("cpu", 3)
    with fallback_warnings(), torch.profiler.profile() as profile:
        report = fxfuser.explain(branch, *args)
    assert "ZeroDivisionError" in str(report) and not report.kernels
    assert "aten::softmax" in {event.name for event in profile.events()}


def test_explain_and_dump_show_subgraphs(tmp_path, monkeypatch):
    monkeypatch.setenv("FXFUSER_DUMP", str(tmp_path))
    report = fxfuser.explain(nested, *operands("cpu", 3))
    expected = ("- map body: graph 0.1", "graph 0.1 (map body)", "- true branch: graph 0.2", "graph 0.3 (false branch)")
    text = (tmp_path / "graph_0.txt").read_text()
    assert all(line in str(report) and line in text for line in expected), str(report)
    assert all(kernel.source in text for kernel in report.kernels) and text.count("def run(") == 4
    assert "amax" in next((tmp_path / "passes/graph_0/subgraph_2").glob("*_aten_input.txt")).read_text()


def test_verify_reaches_inside(device, monkeypatch):
    monkeypatch.setenv("FXFUSER_VERIFY", "1")
    check(nested, *operands(device, 3))
    plant(monkeypatch, r"\bexp\(", "sin(")
    with pytest.raises(fxfuser.VerificationError):
        run_compiled(nested, *operands(device, 3))


@pytest.mark.gpu
def test_the_bounds_check_reaches_inside(monkeypatch):
    monkeypatch.setenv("FXFUSER_CHECK_BOUNDS", "1")
    plant(monkeypatch, r"store\(out0, ", "store(out0, 4096 + ")
    with pytest.raises(fxfuser.KernelFault):
        run_compiled(mapped, *operands("cuda", 3))


def test_kernels_inside_are_tuned(device, tuning_runs):
    check(lambda x: ops().map(lambda rows: rows.sum(1), x), torch.ones(2, 256, 4096, device=device))
    assert len(tuning_runs) == 1


def test_a_program_with_subgraphs_is_saved(device):
    block = torch.compiler.nested_compile_region(lambda x, gain: loop(x, gain).sin())

    def fn(x, gain):
        return nested(block(block(x, gain), gain), gain)

    args, ran = operands(device, 3), []
    torch.compile(fn, backend=logging_backend(ran), fullgraph=True)(*args)
    loaded = Executable(saving.loads(saving.dumps(ran[0].executable.program)), Options(strict=True))
    torch.testing.assert_close(loaded.run([*args])[0], fn(*args))
    assert len(loaded.called) == len(ran[0].executable.called) == 6


def test_an_associative_scan_combines_a_single_pair_in_a_kernel_too(device):
    x = torch.randn(2, 3, device=device)
    result, report = run_compiled(lambda x: associative_scan_op(lambda a, b: [a + b], [x], ()), x)
    torch.testing.assert_close(result[0], x.cumsum(0))
    assert len(report.kernels) == 1 and not report.fallbacks
