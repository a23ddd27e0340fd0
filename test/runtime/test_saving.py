"""A program is data: it is saved, and runs in another process with no help from lowering."""

import operator
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fxfuser
from fxfuser.core.options import Options
from fxfuser.core.warnings import warn_once
from fxfuser.language.kernel import LIBRARY, KernelBuildError
from fxfuser.language.target import Target
from fxfuser.runtime import saving
from fxfuser.runtime.emulator import record_traffic
from fxfuser.runtime.executable import Executable
from fxfuser.runtime.guards import Range
from fxfuser.runtime.overlap import UnplannedArguments
from fxfuser.runtime.program import Call, Launch, Program, Ref, map_launches
from fxfuser.runtime.saving import UnusableProgram, dumps, loads

from matmul_support import exact_operands, layer
from support import logging_backend, replica, tensors, trace

STRICT = Options(strict=True)


def recorded_calls(fn, calls, **settings):
    """Calls `fn` compiled, and returns its one graph with the arguments that this got in each call."""
    ran, given = [], []
    backend = logging_backend(ran)

    def recording_backend(module, inputs):
        compiled = backend(module, inputs)
        return lambda *args: given.append([*map(replica, args)]) or compiled(*args)

    compiled = torch.compile(fn, backend=recording_backend, fullgraph=True, **settings)
    for args in calls:
        compiled(*args)
    (graph,) = set(ran)
    return graph, given


def loss(x, weight, bias):
    hidden = F.gelu(F.layer_norm(x, x.shape[-1:], None, bias) @ weight)
    return (hidden.softmax(1) * hidden).sum(1).square().mean()


IN_A_NEW_PROCESS = """
import sys
from pathlib import Path

import torch

from fxfuser.core.options import Options
from fxfuser.runtime import launcher
from fxfuser.runtime.executable import Executable
from fxfuser.runtime.saving import loads

folder, built, build = Path(sys.argv[1]), set(), launcher.build
launcher.build = lambda kernel, device: built.add(kernel.source) or build(kernel, device)
forward, backward = (
    Executable(loads((folder / f"{role}.bin").read_bytes()), Options(strict=True)).run
    for role in ("forward", "backward")
)
results = []
for arguments in torch.load(folder / "arguments.pt"):
    loss, *saved = forward(arguments)
    sizes, saved = ([value for value in saved if isinstance(value, kind)] for kind in (int, torch.Tensor))
    gradients = backward([*sizes, *saved, torch.ones_like(loss)])
    results.append([loss, *(gradient for gradient in gradients if gradient is not None)])
torch.save((results, sorted(built)), folder / "results.pt")
"""


def test_a_training_program_with_symbolic_sizes_runs_in_a_new_process(device, tmp_path):
    def operands(rows, width):
        shapes = {"x": (rows, width), "weight": (width, 40), "bias": (width,)}
        return {name: torch.randn(shape, device=device, requires_grad=True) for name, shape in shapes.items()}

    def step(fn, given):
        result = fn(**given)
        gradients = dict(zip(given, torch.autograd.grad(result, [*given.values()]), strict=True))
        return [result.detach(), *(gradients[name] for name in order)]

    # The first call is large, and gets specialized variants. The last has sizes that this process has not run.
    calls, ran, order = [operands(1100, 64), operands(9, 24), operands(1301, 70)], [], ("x", "bias", "weight")
    compiled = torch.compile(loss, backend=logging_backend(ran), dynamic=True, fullgraph=True)
    ours = [step(compiled, given) for given in calls[:2]]
    sources = set()
    for graph in set(ran):
        (tmp_path / f"{graph.role}.bin").write_bytes(dumps(program := graph.executable.program))
        launches = [step for step in program.steps if isinstance(step, Launch)]
        assert any(each.choice != launch.general.choice for launch in launches for each in launch.specializations)
        sources |= {each.choice.kernel.source for launch in launches for each in launch.specializations}

    def flat(given):
        """The graph takes each symbolic size before the first tensor that has it."""
        x, bias, weight = (given[name].detach() for name in order)
        return [*x.shape, x, bias, weight.shape[1], weight]

    torch.save([*map(flat, calls)], tmp_path / "arguments.pt")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path], env=environment, check=True, timeout=300)
    results, built = torch.load(tmp_path / "results.pt")
    assert set(built) >= sources
    torch.testing.assert_close(results[:2], ours, rtol=0, atol=0)
    torch.testing.assert_close(results, [step(loss, given) for given in calls], rtol=1e-3, atol=1e-3)


def updates(x, y):
    x.mul_(2)
    y[1:] += x[:-1]
    return x.sum(1)


PROGRAMS = {
    "constants": lambda x, y: x * torch.tensor([1.5, -0.0, 3, 4, 5, 6], device=x.device) + y.clamp(max=torch.inf),
    "library calls": lambda x, y: ((x @ y.t()).sort(1).values + 1, torch.fft.rfft(x * 2).mul(2j).abs()),
    "several results": lambda x, y: (x.max(1), torch.var_mean(y, 0)),
    "lists": lambda x, y: torch._foreach_mul(torch._foreach_add([x, y, x + y], 1), 2),
    "updates": updates,
    "memory formats": lambda x, y: F.conv2d(x[None, None].sin(), y[None, None]).to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_loaded_program_is_the_same_function(device, name, dynamic):
    graph, (arguments,) = recorded_calls(
        PROGRAMS[name], [torch.randn(2, 5, 6, device=device).unbind()], dynamic=dynamic
    )
    loaded = Executable(loads(dumps(graph.executable.program)), STRICT)
    # The first one's source may also wait for kernels, which are compiled by now.
    assert loaded.source == Executable(graph.executable.program, STRICT).source and loaded.launchers
    ours, theirs = ([*map(replica, arguments)] for _ in range(2))
    actual, expected = loaded.run(ours.copy()), graph.executable.run(theirs.copy())
    torch.testing.assert_close(tensors([actual, ours]), tensors([expected, theirs]), rtol=0, atol=0)


def test_a_loaded_program_still_refuses_arguments_that_overlap():
    graph, _ = recorded_calls(updates, [(torch.randn(4, 3), torch.randn(4, 3))])
    memory = torch.zeros(5, 3)
    with pytest.raises(UnplannedArguments, match="overlaps another"):
        Executable(loads(dumps(graph.executable.program)), STRICT).run([memory[1:], memory[:4]])


def test_a_loaded_matmul_has_its_library_route_and_a_kernel_for_other_rows(device):
    def operands(rows):
        x, *stored = exact_operands("int8", rows, 64, 128, device)
        torch._dynamo.mark_dynamic(x, 0)
        return x, *stored

    calls = [operands(rows) for rows in (5, 600, 37, 733)]
    graph, given = recorded_calls(layer("int8"), calls[:2], dynamic=False)
    program = loads(dumps(graph.executable.program))
    (launch,) = (step for step in program.steps if isinstance(step, Launch))
    assert [each.choice is LIBRARY for each in launch.specializations] == [True, False]
    run = Executable(program, STRICT).run
    for x, weight in calls:
        by_shape = {5: len(x), (5, 128): x, (64, 128): weight}
        (result,) = run([by_shape[getattr(value, "shape", value)] for value in given[0]])
        assert torch.equal(result, layer("int8")(x, weight))


def test_sizes_that_no_saved_variant_serves_run_in_pytorch_with_a_warning():
    def narrowed(launch):
        """As if the general variant's indices could not count past 20 rows."""
        (rows,) = (condition.size for condition in launch.precondition[:1])
        return replace(launch, general=launch.general._replace(guard=(Range(rows, high=20),)), specializations=())

    graph, _ = recorded_calls(lambda x: x * 2, [[torch.randn(5)]], dynamic=True)
    program, x = map_launches(graph.executable.program, narrowed), torch.randn(21)
    warn_once.cache_clear()
    with record_traffic() as launches, pytest.warns(fxfuser.FallbackWarning, match="holds no variant of pointwise_mul"):
        for size in (20, 21):
            assert torch.equal(Executable(program, Options()).run([size, x[:size]])[0], x[:size] * 2)
    assert len(launches) == 1
    with pytest.raises(KernelBuildError, match="holds no variant"):
        Executable(program, STRICT).run([21, x])


def test_a_call_can_take_sub_programs():
    def branch(fn):
        return recorded_calls(fn, [[torch.randn(7)]])[0].executable.program

    steps = (
        Call("chosen", operator.getitem, ([branch(lambda x: x.sin()), branch(lambda x: -x)], Ref("k"))),
        Call("results", operator.call, (Ref("chosen"), [Ref("x")])),
    )
    run, x = Executable(loads(dumps(Program(("k", "x"), {}, steps, (Ref("results"),)))), STRICT).run, torch.randn(7)
    with record_traffic() as launches:
        torch.testing.assert_close([run([k, x])[0][0] for k in (0, 1)], [x.sin(), -x])
    assert len(launches) == 2


@pytest.fixture
def saved():
    return dumps(recorded_calls(lambda x: (x + 1).sort().values, [[torch.randn(5)]])[0].executable.program)


def with_header(data, **changes):
    header, content = saving.unsealed(data)
    return saving.sealed(content, header | changes)


def test_a_program_that_cannot_be_used_is_refused_with_the_cause(saved, monkeypatch):
    for data, cause in [
        (b"", "not a program"),
        (b"[1]", "not a program"),
        (saved[: len(saved) // 2], "truncated or damaged"),
        (saved.replace(b"+ 1", b"+ 2"), "truncated or damaged"),
        (with_header(saved, torch="2.0.1"), "saved where torch was 2.0.1, and here that is 2"),
        (with_header(saved, fxfuser="0123"), "saved where fxfuser was 0123"),
    ]:
        with pytest.raises(UnusableProgram, match=cause):
            loads(data)
    program = loads(saved)
    monkeypatch.setattr(saving, "name_of", lambda value: "torch:ops.no_such_library.op.default")
    with pytest.raises(UnusableProgram, match=r"torch\.ops\.no_such_library\.op\.default is not defined"):
        loads(dumps(program))


def test_a_program_for_another_gpu_is_refused(saved, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(saving, "target_of", lambda device: Target())
    on_a_gpu = dumps(loads(saved), [torch.device("cuda", 0)])
    monkeypatch.setattr(saving, "target_of", lambda device: Target(bandwidth=4.8e12))
    assert loads(on_a_gpu).steps
    monkeypatch.setattr(saving, "target_of", lambda device: Target(84, 1, 100 << 10, (8, 6)))
    with pytest.raises(UnusableProgram, match=r"cuda:0 was sm_90 .* here that is sm_86"):
        loads(on_a_gpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UnusableProgram, match=r"cuda:0 was sm_90 .* here that is missing"):
        loads(on_a_gpu)


def test_a_subgraph_that_runs_in_pytorch_is_saved_as_its_calls():
    x, module = torch.randn(4, 3), trace(lambda x: (x[1:].sin() * torch.tensor([1.0, 2, 3])).sort(0), (4, 3))
    torch.testing.assert_close(loads(dumps(module))(x), module(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("constant", "cause"),
    [
        (lambda: 0, "lambda"),
        (torch.ops.higher_order.triton_kernel_wrapper_mutation, "a Triton kernel"),
        (torch.Generator(), "a Generator has no name"),
        (torch.nn.ReLU(), "a ReLU has no name"),
        (torch.eye(2).to_sparse(), "not a plain strided"),
    ],
    ids=["function", "Triton", "state", "module", "sparse tensor"],
)
def test_what_has_no_saved_form_is_named(constant, cause):
    with pytest.raises(TypeError, match=f"cannot save this program: .*{cause}"):
        dumps(Program((), {"constant": constant}, (), (Ref("constant"),)))
