"""`verify` finds a wrong kernel, leaves a script that shows it, and raises for nothing else."""

import os
import types

import pytest
import torch
import torch.nn.functional as F

import fxfuser
from fxfuser.core.warnings import warn_once
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.steps import call_of
from fxfuser.partition.graph import Kind, Node
from fxfuser.runtime.debug import diagnosis, reproducer, verifying

from support import logging_backend, plant, run_compiled, run_reproducer

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def verdicts(monkeypatch):
    """One for each launch that was verified."""
    verdicts = []

    def disagreement(*arguments):
        verdicts.append(verifying.disagreement(*arguments))
        return verdicts[-1]

    monkeypatch.setenv("FXFUSER_VERIFY", "1")
    monkeypatch.setattr(diagnosis, "disagreement", disagreement)
    return verdicts


def layers(x, w):
    hidden = (x + 1).tanh() @ w
    gated = hidden.sin() * 2
    return (gated @ w).sin()


@pytest.mark.slow
def test_a_wrong_lowering_is_found_at_its_first_kernel_and_its_script_reproduces_it(device, monkeypatch, verdicts):
    monkeypatch.delenv("FXFUSER_VERIFY")
    monkeypatch.setitem(OPS, aten.sin.default, OPS[aten.cos.default])
    with pytest.raises(fxfuser.VerificationError) as error:
        torch.compile(layers, backend="fxfuser", options={"verify": True})(*torch.randn(2, 8, 8, device=device))
    first, line, _ = str(error.value).splitlines()
    assert first.startswith("the kernel pointwise_sin_mul disagrees with eager: mul differs in 64 of 64 elements")
    assert line == f"  from {__file__}:{layers.__code__.co_firstlineno + 2}: gated = hidden.sin() * 2"
    assert [verdict is None for verdict in verdicts] == [True, False]

    alone = run_reproducer(error.value)
    assert alone.returncode == 1 and first.partition("eager: ")[2] in alone.stderr, alone.stderr
    mended = run_reproducer(error.value, lambda text: text.replace("cos(", "sin(").replace('e("cuda:0")', 'e("cpu")'))
    assert (mended.returncode, mended.stdout) == (0, "The kernel agrees with eager.\n"), mended.stderr


def update(x, counts, rows):
    counts[1:] += 1
    return F.dropout(x[1:], 0.3).index_add(0, rows, x[:3]).sum(0)


def adam_like(x, *moments):
    torch._foreach_mul_(moments, 0.9)
    return torch._foreach_add(moments, 1.5)


# A program, its arguments, whether sizes are symbolic, and an edit that makes its first kernel wrong.
PLANTED = {
    "in place": (lambda x: x[1:].mul_(3), lambda r: [r(9, 5)], False, (r"3\.0", "3.001")),
    "a slice, misaligned": (
        lambda x: x.exp()[:, 8:24],
        lambda r: [r(513)[1:].view(8, 64)],
        False,
        (r"exp\(x", "exp2(x"),
    ),
    "sizes, a number and scratch": (lambda x, k: (x * k).sum(), lambda r: [r(1 << 17), 0.5], True, ('"sum"', '"max"')),
    "dropout": (lambda x: F.dropout(x, 0.3), lambda r: [r(99)], False, (r"(random_bits\(\w+, )0", r"\g<1>1")),
    "lists": (adam_like, lambda r: [r(1), r(5), r(3, 4)], False, (r"0\.9", "0.99")),
    "a scatter": (
        lambda x, y: x.index_put_(((y[:, 0] > 0).long(),), y, True),
        lambda r: [r(2, 4), r(9, 4)],
        False,
        ('"sum"', '"max"'),
    ),
    "two dtypes of one storage": (lambda x: x.view(torch.int32).add_(1), lambda r: [r(7)], False, (r"\+ 1", "+ 2")),
    "a tie": (lambda x: x.round() > 0, lambda r: [r(50)], False, (" > ", " >= ")),
    "tiny values": (lambda x: x * 1e-12, lambda r: [r(50)], False, ("1e-12", "1.001e-12")),
    "beside a mask": (lambda x: (x * 3).masked_fill(x > -1, -1e30), lambda r: [r(50)], False, (r"3\.0", "3.001")),
    "beside an added mask": (lambda x: x * 3 - (x > -1) * 1e4, lambda r: [r(500)], False, (r"3\.0", "3.001")),
    "a step of whole numbers": (lambda x: (x.round() + 1.0).floor(), lambda r: [r(50)], False, (r"1\.0", "0.9999")),
    "a max pool": (lambda x: F.max_pool2d(x, 2) * 3, lambda r: [r(1, 2, 6, 6)], False, (r"3\.0", "3.001")),
    "beside a divisor that noise can make zero": (
        lambda x: (9 // (x * 0).exp().long(), x * 3),
        lambda r: [r(50)],
        False,
        (r"3\.0", "3.001"),
    ),
    "a term of a long sum": (lambda x: x.sum(1), lambda r: [r(4, 1000)], False, ("< 1000", "< 996")),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found_and_reproduced(device, name, monkeypatch):
    fn, make, dynamic, edit = PLANTED[name]
    args = make(lambda *shape: torch.randn(shape, device=device))
    plant(monkeypatch, *edit)
    with pytest.raises(fxfuser.VerificationError) as error:
        run_compiled(fn, *args, dynamic=dynamic)
    script = str(error.value).rpartition("python ")[2]
    with pytest.raises(SystemExit) as ending, open(script) as file:
        exec(file.read(), {"__file__": script})
    assert ending.value.code and ending.value.code in str(error.value)
    assert os.stat(os.path.dirname(script)).st_mode & 0o077 == 0


def quantized(x):
    normal = F.layer_norm(x, x.shape[1:])
    return (normal * 1e5).round().long(), normal > 1e-3


INNOCENT = {
    "updates, dropout and a scatter": (update, lambda r: [r(9, 5), r(4).long(), r(3).sign().long() + 1]),
    "the unwritten rest of a slice": (lambda x: x.exp()[:, 16:32], lambda r: [r(8, 64)]),
    "a result written over its operand": (lambda x: (x @ x).sin() @ x, lambda r: [r(512, 512)]),
    "sums that cancel": (lambda x: torch.cat([x * 1e4, -x * 1e4]).sum(0), lambda r: [r(500, 64)]),
    "steps after a reduction": (quantized, lambda r: [r(512, 300)]),
    "16 bits": (lambda x, y: (x.softmax(1) * 300 - y).floor(), lambda r: [r(512, 300).bfloat16(), r(300).bfloat16()]),
    "an index after a reduction": (
        lambda x, table: table[((x / x.sum(1, keepdim=True)).sum(1) * 4).long().clamp(max=4)],
        lambda r: [r(64, 100).abs(), r(5)],
    ),
    "a variance beside a large mean": (lambda x: (x + 3e3).var(0), lambda r: [r(3000, 64)]),
    "the tail of gelu": (lambda x: F.gelu(x / 9 - 5, approximate="tanh"), lambda r: [r(999).bfloat16()]),
    "the maximum of booleans": (lambda x: (x > 1).max(1), lambda r: [r(9, 5)]),
    "subnormals": (lambda g, x: aten.gelu_backward(g, x), lambda r: [(r(9999) * 1e-5).half(), r(9999).half()]),
    "a long product": (lambda x: (1 + x / 1000).prod(1), lambda r: [r(8, 20_000)]),
    "unsigned integers": (lambda x: (x.abs() * 99).int().to(torch.uint32), lambda r: [r(50)]),
    "what a CPU adds up in 16 bits": (
        lambda x: (F.adaptive_avg_pool3d(x, 2), x.sub(x.flip(1), alpha=1.01)),
        lambda r: [r(9, 7, 7, 7).bfloat16()],
    ),
    "NaN and infinity": (lambda x: (x.log(), (x * 99).exp().sum(1)), lambda r: [r(8, 8)]),
    "lists": (adam_like, lambda r: [r(1), r(5), r(3, 4)]),
}


@pytest.mark.parametrize("name", INNOCENT)
def test_no_false_alarm_and_no_change_in_results(device, name, monkeypatch, verdicts):
    fn, make = INNOCENT[name]
    outcomes = []
    for is_on in "01":
        monkeypatch.setenv("FXFUSER_VERIFY", is_on)
        torch.manual_seed(0)
        args = make(lambda *shape: torch.randn(shape, device=device))
        results, report = run_compiled(fn, *args)
        outcomes.append((results, args, torch.rand(3, device=device)))
    assert verdicts == [None] * len(report.kernels) != []
    torch.testing.assert_close(*outcomes, equal_nan=True)


@pytest.mark.parametrize("name", ["sums that cancel", "steps after a reduction"])
def test_those_would_alarm_a_plain_comparison(name, monkeypatch):
    monkeypatch.setattr(verifying, "_NOISY_RUNS", 0)
    fn, make = INNOCENT[name]
    with pytest.raises(fxfuser.VerificationError):
        run_compiled(fn, *make(torch.randn))


@pytest.mark.parametrize("op", [aten.index_put_, aten.index_copy_, aten.scatter_], ids=str)
def test_any_one_of_colliding_assignments_may_win(device, op):
    def assign(x, rows, values):
        return op(x, [rows], values) if op is aten.index_put_ else op(x, 0, rows, values)

    def found(kernel):
        args = [
            torch.zeros(4, device=device),
            torch.tensor([0, 0, 0, 2], device=device),
            torch.arange(1.0, 5).to(device),
        ]
        return verifying.disagreement(kernel, assign, args, [verifying.Result("x", 0)])

    for winner in (1, 2, 3):
        assert not found(lambda x, *rest, winner=winner: x.copy_(torch.tensor([winner, 0, 4, 0])))
    assert "most at [0]" in found(lambda x, *rest: x.copy_(torch.tensor([4, 0, 4, 0]))).text
    assert "most at [2]" in found(lambda x, *rest: x.copy_(torch.tensor([1, 0, 3, 0]))).text


def test_a_result_that_is_never_written_is_found_although_its_memory_held_the_right_values(device):
    args = [torch.ones(4, device=device), torch.zeros(4, device=device)]
    results = [verifying.Result("zeros", 1, is_new=True)]
    assert "it is nan" in verifying.disagreement(lambda x, out: None, lambda x, out: out.zero_(), args, results).text


def test_every_op_of_the_table_can_be_written_in_a_script():
    script = reproducer._Script(reproducer.Reproducer(types.SimpleNamespace(args=()), None, {}, (), (), False))
    exec(reproducer._IMPORTS, names := {})
    for op in OPS:
        function = call_of(Node("op", 0, Kind.COMPUTE, op)).function
        assert repr(eval(script._text(function), names)) == repr(function)


def test_training_verifies_forward_and_backward(device, verdicts):
    model = torch.nn.TransformerEncoderLayer(32, 2, 64, 0.1, "gelu", batch_first=True, device=device)
    ran = []
    with torch.autocast(device, torch.bfloat16):
        loss = torch.compile(model, backend=logging_backend(ran))(torch.randn(4, 16, 32, device=device)).square().mean()
    loss.backward()
    assert [graph.role for graph in ran] == ["forward", "backward"]
    assert verdicts == [None] * sum(len(graph.executable.launchers) for graph in ran)


def test_a_graph_is_not_replayed_while_it_is_verified(device, verdicts):
    warn_once.cache_clear()
    compiled = torch.compile(layers, backend="fxfuser", mode="reduce-overhead")
    with pytest.warns(fxfuser.ModeWarning, match="verify"):
        for _ in range(4):
            compiled(*torch.randn(2, 8, 8, device=device))
    assert len(verdicts) == 4 * 3


def test_the_error_is_raised_even_if_no_script_can_be_written(monkeypatch, tmp_path):
    monkeypatch.setattr(reproducer.tempfile, "tempdir", str(tmp_path / "missing"))
    plant(monkeypatch, r"sin\(x", "cos(x")
    with pytest.raises(fxfuser.VerificationError, match=r"No script .* could be written: FileNotFoundError"):
        run_compiled(lambda x: x.sin(), torch.randn(3))


def test_the_users_text_stays_in_comments(monkeypatch, tmp_path):
    path = tmp_path / "coding: utf-7 '''\r\x0craise KeyError.py"
    source = 'def fn(torch_, build):\n    return torch_.sin() + build  # """ \\\n'
    path.write_text(source)
    exec(compile(source, str(path), "exec"), names := {})
    plant(monkeypatch, r"sin\(x", "cos(x")
    with pytest.raises(fxfuser.VerificationError, match="utf-7") as error:
        run_compiled(names["fn"], *torch.randn(2, 3))
    script = str(error.value).rpartition("python ")[2]
    with pytest.raises(SystemExit, match="add differs"), open(script, "rb") as file:
        exec(file.read(), {"__file__": script})
