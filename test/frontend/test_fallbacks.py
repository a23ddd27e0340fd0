"""Outside `strict`, an internal error while a graph compiles costs only speed."""

import gc
import logging
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import fxfuser
from fxfuser.core.passes import Pass
from fxfuser.frontend import aot

from eager_support import fallback_warnings, roles_with_kernels, same_as_eager


@pytest.fixture(autouse=True)
def lenient(fresh_and_strict, monkeypatch):
    monkeypatch.delenv("FXFUSER_STRICT")


@pytest.fixture
def tracebacks():
    """The exceptions that the log gets."""
    found, logger, handler = [], logging.getLogger("fxfuser"), logging.Handler()
    handler.emit = lambda record: found.append(record.exc_info[1]) if record.exc_info else None
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield found
    logger.removeHandler(handler)
    logger.setLevel(level)


def fail(*args, **kwargs):
    raise IndexError("planted")


def spoil_and_fail(module):
    for part in module.modules():
        for node in part.graph.find_nodes(op="call_method", target="sin"):
            node.target = "cos"
        part.recompile()
    fail()


def break_backward(monkeypatch):
    real = aot.compile_graph
    monkeypatch.setattr(aot, "compile_graph", lambda *args: fail() if args[2] == "backward" else real(*args))


def training(device):
    def fn(x, w, count):
        count += 1
        return checkpoint(lambda x: x.sin() @ w, x.sin(), use_reentrant=False).softmax(1)

    def scenario(wrap):
        x, w = torch.randn(2, 4, 4, device=device, requires_grad=True)
        run, count = wrap(fn), torch.zeros((), device=device)
        return [torch.autograd.grad(run(x, w, count).square().sum(), (x, w)) for _ in range(2)], count

    return scenario


STAGES = {
    "a pass over Dynamo's graph": ("frontend.aot.DYNAMO_PASSES", (Pass(spoil_and_fail),)),
    "tracing": ("frontend.aot.decompositions", lambda *options: {torch.ops.aten.sin.default: fail}),
    "the min cut": ("frontend.aot.split_joint_graph", fail),
    "rewriting": ("compiler.rewritten", fail),
    "partitioning": ("compiler.partition", fail),
    "lowering": ("compiler.lower_plan", fail),
    "building": ("compiler.Executable", fail),
}


@pytest.mark.parametrize("stage", STAGES)
def test_an_error_in_any_stage_leaves_the_graph_to_pytorch(device, stage, monkeypatch, tracebacks):
    monkeypatch.setattr(f"fxfuser.{STAGES[stage][0]}", STAGES[stage][1])
    with fallback_warnings() as messages:
        assert not same_as_eager(training(device))
    (message,), (error,) = messages, tracebacks
    assert "IndexError: planted" in message and isinstance(error, IndexError) and error.__traceback__


@pytest.mark.parametrize("context", ["autocast", "inference mode", "dual level", "vmap"])
def test_an_error_in_tracing_leaves_no_context_open(device, context, monkeypatch):
    def under(enter):
        def fn(x):
            with enter():
                return x.sin() @ x

        return fn

    programs = {
        "autocast": under(lambda: torch.autocast(device, torch.bfloat16)),
        "inference mode": under(lambda: torch.inference_mode()),
        "dual level": under(lambda: forward_ad.dual_level()),
        "vmap": lambda x: torch.vmap(lambda row: row.sin())(x),
    }

    def state():
        gc.collect()
        nesting = torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()
        keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._is_multithreading_enabled()
        return nesting, repr(keys), modes, forward_ad._current_level

    def fail_at_sin(self, node):
        return fail() if node.target == "sin" else real(self, node)

    before, real = state(), torch.fx.Interpreter.run_node
    monkeypatch.setattr(torch.fx.Interpreter, "run_node", fail_at_sin)
    with fallback_warnings() as messages:
        same_as_eager(lambda wrap: wrap(programs[context])(torch.randn(4, 4, device=device)))
    assert len(messages) == 1 and state() == before


def test_an_error_in_the_backward_leaves_only_that_to_pytorch(device, monkeypatch, tracebacks):
    break_backward(monkeypatch)
    with fallback_warnings() as messages:
        assert roles_with_kernels(same_as_eager(training(device))) == {"forward"}
    (message,), (_,) = messages, tracebacks
    assert "a backward graph" in message and "IndexError: planted" in message


def test_a_backward_in_pytorch_has_the_mask_of_the_compiled_forward(device, monkeypatch):
    break_backward(monkeypatch)
    x = torch.ones(6, 40, device=device, requires_grad=True)
    with fallback_warnings() as messages:
        y = torch.compile(lambda x: F.dropout(x.t() * 3, 0.5), backend="fxfuser", dynamic=True)(x)
        y.sum().backward()
    assert len(messages) == 1 and torch.equal(x.grad, y.t()) and 0 < y.count_nonzero() < y.numel()


def test_explain_says_what_was_not_compiled(monkeypatch):
    x = torch.randn(4, requires_grad=True)
    break_backward(monkeypatch)
    report = fxfuser.explain(torch.sin, x)
    assert len(report.kernels) == 1 and "a backward graph runs in PyTorch: compiling it failed" in report.summary()
    monkeypatch.setattr("fxfuser.compiler.partition", fail)
    with fallback_warnings():
        report = fxfuser.explain(torch.sin, x)
    (line,) = report.uncompiled
    assert str(report) == f"no graph was compiled\n{line}" and "IndexError: planted" in line


@pytest.mark.parametrize("role", ["forward", "backward"])
def test_strict_raises_the_error(role, monkeypatch):
    break_backward(monkeypatch) if role == "backward" else monkeypatch.setattr("fxfuser.compiler.partition", fail)
    with pytest.raises(Exception, match="planted"):
        torch.compile(torch.sin, backend="fxfuser", options={"strict": True})(
            torch.ones((), requires_grad=True)
        ).backward()


def test_errors_in_the_options_still_raise(tmp_path):
    (tmp_path / "file").touch()
    for options, text in (({"stritc": True}, "no option"), ({"dump": tmp_path / "file" / "plans"}, "dump folder")):
        with pytest.raises(Exception, match=text):
            torch.compile(torch.sin, backend="fxfuser", options=options)(torch.ones(2))


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_an_error_in_the_program_is_eagers():
    def fn(x):
        y = x.exp()
        return y.add_(1)

    with fallback_warnings(), pytest.raises(RuntimeError, match="modified by an inplace operation") as raised:
        torch.compile(fn, backend="fxfuser")(torch.ones((), requires_grad=True)).backward()
    assert raised.type is RuntimeError


def test_a_warning_that_is_made_an_error_is_no_fallback(monkeypatch):
    monkeypatch.setattr("fxfuser.compiler.partition", lambda *args: warnings.warn("planted", stacklevel=1))
    with fallback_warnings() as messages, pytest.raises(Exception, match="planted"):
        warnings.filterwarnings("error", "planted")
        torch.compile(torch.sin, backend="fxfuser")(torch.ones(2))
    assert not messages


def test_dynamo_may_start_again(monkeypatch):
    real, signals = aot.compile_graph, [torch._dynamo.exc.TensorifyScalarRestartAnalysis()]

    def restart_once(*args):
        if signals:
            raise signals.pop()
        return real(*args)

    monkeypatch.setattr(aot, "compile_graph", restart_once)
    assert roles_with_kernels(same_as_eager(lambda wrap: wrap(lambda x: x.sin())(torch.ones(2)))) == {"inference"}
    assert not signals


def test_a_function_mode_is_not_applied_twice(monkeypatch):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 2 if func is torch.sin else result

    def scenario(wrap):
        x = torch.randn(3)
        with Doubling():
            return wrap(lambda x: torch.sin(x))(x)

    monkeypatch.setattr("fxfuser.compiler.partition", fail)
    with fallback_warnings() as messages:
        same_as_eager(scenario)
    assert len(messages) == 1
