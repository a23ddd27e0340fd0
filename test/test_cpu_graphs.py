"""What runs a graph of CPU tensors: PyTorch beside a GPU, the emulator without one, or what the option says."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxfuser
from fxfuser.core.options import read_options
from fxfuser.core.warnings import warn_once
from fxfuser.runtime.emulator import record_traffic


def fn(x):
    return (x * 2).softmax(0)


def emulated_launches(options):
    x = torch.randn(5, requires_grad=True)
    with record_traffic() as launches:
        y = torch.compile(fn, backend="fxfuser", options=options)(x)
        torch.testing.assert_close((y, torch.autograd.grad(y[0], x)), (fn(x), torch.autograd.grad(fn(x)[0], x)))
    return len(launches)


def test_by_default_only_a_machine_with_no_gpu_emulates(monkeypatch):
    monkeypatch.delenv("FXFUSER_CPU")
    assert emulated_launches({}) == (0 if torch.cuda.is_available() else 2)


@pytest.mark.parametrize(("choice", "launches"), [("pytorch", 0), ("emulator", 2)])
def test_the_option_and_its_variable_pick_either(choice, launches, monkeypatch):
    monkeypatch.setenv("FXFUSER_CPU", choice)
    assert emulated_launches({}) == launches
    assert emulated_launches({"cpu": "emulator" if choice == "pytorch" else "pytorch"}) == 2 - launches


def test_the_emulators_warning_names_the_option():
    warn_once.cache_clear()
    with pytest.warns(fxfuser.EmulatorWarning, match="FXFUSER_CPU=pytorch"):
        torch.compile(lambda x: x * 0.4321, backend="fxfuser")(torch.ones(7))


def test_explain_plans_for_the_emulator_whatever_the_option(monkeypatch):
    monkeypatch.setenv("FXFUSER_CPU", "pytorch")
    assert len(fxfuser.explain(fn, torch.randn(5)).kernels) == 1


def test_another_choice_is_an_error():
    with pytest.raises(ValueError, match="'cpu' must be 'emulator' or 'pytorch', not 'eager'"):
        read_options(None, {"cpu": "eager"})


@pytest.mark.gpu
def test_a_backward_of_cpu_tensors_alone_is_not_emulated(monkeypatch):
    monkeypatch.delenv("FXFUSER_CPU")
    x, other = torch.randn(5, requires_grad=True), torch.randn(5, device="cuda")
    with record_traffic() as launches:
        y, z = torch.compile(lambda x, other: (fn(x), other + 1), backend="fxfuser")(x, other)
        gradient = torch.autograd.grad(y[0], x)
    torch.testing.assert_close((z, gradient), (other + 1, torch.autograd.grad(fn(x)[0], x)))
    assert not launches


def test_pytorch_trains_through_a_nested_region():
    square = torch.compiler.nested_compile_region(lambda t: t.sin() * t)
    x = torch.randn(5, requires_grad=True)
    compiled = torch.compile(lambda x: square(square(x)).sum(), backend="fxfuser", options={"cpu": "pytorch"})
    torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (compiled(x), square(square(x)).sum())))


def test_pytorch_replays_the_dropout_of_a_checkpoint():
    def dropped(x):
        return checkpoint(lambda t: F.dropout(t, 0.5) * t.detach(), x, use_reentrant=False)

    x = torch.ones(100, requires_grad=True)
    y = torch.compile(dropped, backend="fxfuser", options={"cpu": "pytorch"}, fullgraph=True)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
