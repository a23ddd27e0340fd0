"""`aot_compile` and cache artifacts: what one process saves runs in another, with no compiler and no cache."""

import io
import pickle
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fxfuser
from fxfuser.frontend.caching.shipping import ShippedFunction
from fxfuser.frontend.fallbacks import CannotShip
from fxfuser.language.target import Target
from fxfuser.runtime import saving, tuning
from fxfuser.runtime.saving import UnusableProgram

from support import in_a_new_process, observe

SCRIPT = """
import sys
from pathlib import Path

import torch
import torch.nn.functional as F


def model(x, weight):
    return F.gelu(F.layer_norm(x, x.shape[-1:]) @ weight).softmax(-1)


def operands(device, rows, trains):
    x, weight = (torch.randn(shape, device=device, requires_grad=trains) for shape in ((rows, 32), (32, 24)))
    return x, weight


def check(fn, args):
    results = [fn(*args), model(*args)]
    torch.testing.assert_close(*results)
    if args[0].requires_grad:
        gradients = (torch.autograd.grad(result.square().sum(), args) for result in results)
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    sys.modules["numba"] = None
    folder, device = Path(sys.argv[1]), sys.argv[2]
    torch.compiler.load_cache_artifacts((folder / "artifacts").read_bytes())  # Before fxfuser is imported.
    for trains in (False, True):
        with open(folder / f"trains {trains}", "rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
        for rows in (9, 700):
            check(loaded, operands(device, rows, trains))

    from fxfuser.frontend import aot
    from fxfuser.runtime import building
    from fxfuser.runtime.gpu.compile import workers

    assert building.build.cache_info().currsize >= 4
    aot.compile_graph = None
    check(torch.compile(model, backend="fxfuser"), operands(device, 11, True))
    assert not workers._helpers and "libnvvm" not in Path("/proc/self/maps").read_text()
    print("ran")
"""


@pytest.fixture(autouse=True)
def enabled():
    with torch._dynamo.config.patch(enable_aot_compile=True):
        yield


def shipped(fn, *args, **settings):
    return torch.compile(fn, backend="fxfuser", fullgraph=True, **settings).aot_compile((args, {}))


def saved(function, folder):
    function.save_compiled_function(str(folder / "saved"))
    return (folder / "saved").read_bytes()


def loaded(data):
    return torch.compiler.load_compiled_function(io.BytesIO(data))


def test_functions_and_artifacts_run_in_a_process_with_no_cache_and_no_numba(cache, device, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    names = runpy.run_path(str(script), run_name="script")
    model, operands = names["model"], names["operands"]
    for trains in (False, True):
        x, weight = operands(device, 9, trains)
        torch._dynamo.mark_dynamic(x, 0)
        shipped(model, x, weight).save_compiled_function(str(tmp_path / f"trains {trains}"))
    cache.restart()
    names["check"](torch.compile(model, backend="fxfuser"), operands(device, 11, True))
    (tmp_path / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    empty = {name: str(tmp_path / name) for name in ("FXFUSER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    result = in_a_new_process(script, tmp_path, device, TORCHINDUCTOR_AUTOGRAD_CACHE="1", **empty)
    assert result.stdout == "ran\n", result.stderr
    assert not [*tmp_path.glob("FXFUSER_CACHE_DIR/*/*")]


def layer(x, weight):
    return F.silu(x @ weight) + 1


def test_a_function_that_was_built_under_autocast_runs_outside_it_as_traced(cache, device, tmp_path):
    def fn(x, weight):
        with torch.autocast(device, enabled=False):
            return torch.linalg.vecdot(layer(x, weight), x) + torch.bmm(x[None], weight[None]).sum()

    args = [torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2)]
    with torch.autocast(device, torch.bfloat16):
        data = saved(shipped(fn, *args), tmp_path)
    function = loaded(data)
    function.disable_guard_check()
    with torch.autocast(device, torch.bfloat16):
        results = function(*args), fn(*args)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert cache.built


@pytest.mark.slow
def test_a_loaded_function_keeps_its_tuning_and_never_tunes(cache, device, tuning_runs, monkeypatch, tmp_path):
    x = torch.randn(1 << 18, device=device)
    torch._dynamo.mark_dynamic(marked := x.clone(), 0)
    function = shipped(lambda x: x * 2, marked)
    function(x)
    data, winner = saved(function, tmp_path), cache.built[-1]
    monkeypatch.setattr(tuning, "_results", {})
    monkeypatch.setenv("FXFUSER_CACHE_DIR", str(tmp_path / "empty"))
    cache.restart()
    function = loaded(data)
    assert torch.equal(function(x), x * 2) and cache.built[-1] == winner
    assert torch.equal(function(x[: 3 << 15]), x[: 3 << 15] * 2) and len(tuning_runs) == 1


def updating(x, y):
    x.add_(1)
    return x * y


def test_a_loaded_function_leaves_unplanned_calls_to_pytorch_and_can_be_saved_again(cache, tmp_path):
    args, memory = [torch.zeros(4), torch.ones(4)], torch.ones(5)
    function = loaded(saved(loaded(saved(shipped(updating, *args), tmp_path)), tmp_path))
    torch.testing.assert_close(observe(function, args), observe(updating, args))
    with pytest.warns(fxfuser.FallbackWarning, match="overlaps another"):
        assert function(memory[:4], memory[1:]).tolist() == [4, 4, 4, 2] and cache.built


def test_a_damaged_or_mismatched_function_is_refused_with_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr("fxfuser.frontend.caching.shipping.gpus_of", lambda module: [torch.device("cuda", 0)])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(saving, "target_of", lambda device: Target())
    data = saved(shipped(layer, torch.ones(4, 4), torch.ones(4, 4)), tmp_path)
    with pytest.raises(UnusableProgram, match="truncated or damaged"):
        loaded(data.replace(b"+ 1", b"+ 2"))
    with pytest.raises(pickle.UnpicklingError, match="truncated"):
        loaded(data[: data.index(b"+ 1")])
    # The refusal does not wait for torch to put its own parts together, which another release may fail to do.
    monkeypatch.setattr(ShippedFunction, "deserialize_compile_artifacts", None)
    for owner, name, value, cause in [
        (torch, "__version__", "2.12.9", r"torch was .* here that is 2\.12\.9"),
        (saving, "_source_digest", lambda: "newer", "fxfuser was .* here that is newer"),
        (saving, "target_of", lambda device: Target(84, 1, 100 << 10, (8, 6)), "was sm_90 .* here that is sm_86"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(UnusableProgram, match=cause):
            patch.setattr(owner, name, value)
            loaded(data)


def test_a_graph_that_would_run_in_pytorch_is_refused():
    with pytest.raises(CannotShip, match="its tensors are on the CPU"):
        shipped(layer, torch.ones(4, 4), torch.ones(4, 4), options={"cpu": "pytorch"})


@pytest.mark.slow
def test_the_example_builds_and_runs(tmp_path):
    example = Path(__file__).parents[3] / "examples/deploy.py"
    assert "saved" in in_a_new_process(example, "build", tmp_path).stdout
    result = in_a_new_process(example, "run", tmp_path, FXFUSER_CACHE_DIR=str(tmp_path / "empty"))
    assert "gave eager's results" in result.stdout and "not imported" in result.stdout, result.stderr
