"""What release 0.1.0 offers its users: names, signatures, options, variables, commands and the text of plans.

Users' code and their golden tests depend on all of this. Add to it with care, and change none of it.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fxfuser
from fxfuser.core.options import read_options
from fxfuser.runtime.gpu.compile import cache
from fxfuser.testing import plan_text

ROOT = Path(__file__).parents[1]

EXPORTS = {
    "fxfuser": "EmulatorWarning FallbackWarning KernelBuildError KernelFault ModeWarning VerificationError distributed "
    "explain profile sparse",
    "fxfuser.distributed": "multi_root_tile_reduce tile_reduce",
    "fxfuser.sparse": "SparseLinear pack",
    "fxfuser.testing": "assert_plan plan_text",
    "fxfuser.thunder": "explain fxfuser_ex",
}
SIGNATURES = {
    "fxfuser:explain": "(fn, /, *args, **kwargs)",
    "fxfuser:profile": "(fn, /, *args, **kwargs)",
    "fxfuser:KernelFault": "(message, tensor='')",
    "fxfuser.backend:fxfuser": "(module, example_inputs, mode=None, options=None, name=None)",
    "fxfuser.distributed:tile_reduce": "(input, out, root, group=None, op='sum')",
    "fxfuser.distributed:multi_root_tile_reduce": "(inputs, out, roots, group=None, op='sum')",
    "fxfuser.sparse:pack": "(weight, bias=None)",
    "fxfuser.sparse:SparseLinear": "(in_features, out_features, bias=True, device=None, dtype=None)",
    "fxfuser.sparse:SparseLinear.forward": "(self, x)",
    "fxfuser.sparse:SparseLinear.reset_parameters": "(self)",
    "fxfuser.sparse:SparseLinear.to_dense": "(self)",
    "fxfuser.testing:assert_plan": "(fn, args, expected)",
    "fxfuser.testing:plan_text": "(fn, /, *args, **kwargs)",
    "fxfuser.thunder:explain": "(compiled, /, region=None)",
}
BASES = {
    "EmulatorWarning": UserWarning,
    "FallbackWarning": UserWarning,
    "ModeWarning": UserWarning,
    "KernelBuildError": RuntimeError,
    "KernelFault": RuntimeError,
    "VerificationError": RuntimeError,
}
REPORT_FIELDS = {
    "KernelReport": "name source bytes_read bytes_written",
    "PartitionReport": "kind ops kernel fallbacks reasons candidates library_kernels",
    "CandidateReport": "name is_chosen microseconds refusal",
    "CollectiveReport": "op partition waits overlaps",
    "ShardReport": "name local_shape logical_shape placements",
}
# Each option's variable, its default, another value, and that value as the variable holds it.
OPTIONS = {
    "strict": ("FXFUSER_STRICT", False, True, "1"),
    "skip_unused": ("FXFUSER_SKIP_UNUSED", True, False, "0"),
    "eager_random": ("FXFUSER_EAGER_RANDOM", False, True, "true"),
    "check_bounds": ("FXFUSER_CHECK_BOUNDS", False, True, "on"),
    "verify": ("FXFUSER_VERIFY", False, True, "1"),
    "dump": ("FXFUSER_DUMP", None, "plans", "plans"),
    "mode": ("FXFUSER_MODE", "default", "max-autotune", "max-autotune"),
}


def public(name):
    """Imports `module` or `module:attribute`."""
    if name.startswith("fxfuser.thunder") and sys.version_info >= (3, 14):
        pytest.skip("Thunder does not run on this Python")
    return pkgutil.resolve_name(name) if ":" in name else importlib.import_module(name)


def signature_of(function):
    """Returns the signature as text, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


@pytest.mark.parametrize("name", EXPORTS)
def test_exports(name):
    module = public(name)
    assert sorted(module.__all__) == EXPORTS[name].split()
    assert all(hasattr(module, export) for export in module.__all__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    assert signature_of(public(name)) == SIGNATURES[name]


@pytest.mark.parametrize("name", BASES)
def test_errors_and_warnings(name):
    assert issubclass(getattr(fxfuser, name), BASES[name])


def test_a_fault_names_its_tensor():
    assert fxfuser.KernelFault("message", "in0").tensor == "in0"


def test_the_thunder_executors_name():
    assert public("fxfuser.thunder:fxfuser_ex").name == "fxfuser"


def test_a_sparse_layers_state():
    layer = fxfuser.sparse.pack(torch.tensor([[1, 0, 2, 0, 0, 0, 3, 4]], dtype=torch.float16), torch.ones(1).half())
    assert (layer.in_features, layer.out_features) == (8, 1)
    assert {key: (value.dtype, value.tolist()) for key, value in layer.state_dict().items()} == {
        "values": (torch.float16, [[1, 2, 3, 4, *[0] * 60]]),
        "bias": (torch.float16, [1]),
        "positions": (torch.int16, [[0x44E8, *[0x4444] * 7]]),
        "dense_shape": (torch.int64, [1, 8]),
        "format_version": (torch.int64, 1),
    }


@pytest.mark.parametrize("name", OPTIONS)
def test_options_and_their_variables(monkeypatch, name):
    variable, default, other, text = OPTIONS[name]
    monkeypatch.delenv(variable, raising=False)
    assert getattr(read_options(), name) == default
    assert getattr(read_options(None, {name: other}), name) == other
    monkeypatch.setenv(variable, text)
    assert getattr(read_options(), name) == other
    assert getattr(read_options(None, {name: default}), name) == default


def test_the_only_options_added_since_are_disable_and_cpu():
    assert {field.name for field in dataclasses.fields(read_options())} - {"disable", "cpu"} == OPTIONS.keys()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_modes(mode):
    assert read_options(mode).mode == mode


def test_the_variables_that_place_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("FXFUSER_CACHE_DIR", str(tmp_path / "own"))
    assert cache.folder().parent == tmp_path / "own"
    monkeypatch.delenv("FXFUSER_CACHE_DIR")
    assert cache.folder().parent == tmp_path / "xdg/fxfuser"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.folder().parent == tmp_path / "home/.cache/fxfuser"


def test_the_entry_point_and_the_extras(monkeypatch):
    monkeypatch.chdir(ROOT)
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path(str(ROOT / "setup.py"))
    package = setup.call_args.kwargs
    assert package["name"] == "fxfuser"
    assert package["entry_points"] == {"torch_dynamo_backends": ["fxfuser = fxfuser.backend:fxfuser"]}
    assert package["extras_require"].keys() >= {"cu12", "cu13", "thunder", "demo", "bench", "test", "lint"}
    assert torch._dynamo.lookup_backend("fxfuser") is public("fxfuser.backend:fxfuser")


def test_the_command_takes_no_arguments(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fxfuser", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(Path(fxfuser.__file__).with_name("__main__.py")), run_name="__main__")
    assert re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out).startswith("usage: python -m fxfuser [-h]\n")


def test_make_targets():
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(targets) >= {"demo", "test", "lint", "opinfo", "sanitize"}
    assert set(targets) >= {"bench", "bench-matmuls", "bench-models", "bench-thunder"}


def around_a_matmul(x, w):
    shared = x.sin().view(4, 6)
    return shared.t(), (shared.cos() @ w).relu()


def test_the_report(tmp_path):
    report = fxfuser.explain(around_a_matmul, torch.ones(6, 4), torch.ones(6, 300))
    assert str(report) == repr(report) == REPORT
    assert report.summary() == REPORT.partition("\n\n")[2]
    assert [partition.kind for partition in report.partitions] == ["kernel", "aten", "kernel", "meta"]
    assert [(kernel.name, kernel.bytes_read, kernel.bytes_written) for kernel in report.kernels] == [
        ("pointwise_sin_cos", 96, 192),
        ("pointwise_relu", 4800, 4800),
    ]
    assert (report.bytes_read, report.bytes_written) == (4896, 4992)
    assert (report.fallbacks, report.collectives, report.shards) == (["aten.mm.default"], [], [])
    report.save(path=tmp_path / "plan.html")
    assert report.kernels[0].name in (tmp_path / "plan.html").read_text()

    records = inspect.getmodule(type(report.kernels[0]))
    for name, fields in REPORT_FIELDS.items():
        assert {field.name for field in dataclasses.fields(getattr(records, name))} >= set(fields.split()), name


def with_dynamic_rows(x):
    torch._dynamo.mark_dynamic(x, 0)
    return x


CALLS = {
    "a slice": lambda: (lambda x: x.exp()[:, 16:32], torch.ones(8, 64)),
    "a clone and a fallback": lambda: (around_a_matmul, torch.ones(6, 4), torch.ones(6, 300)),
    "an update": lambda: (lambda x, y: x.add_(y.sum(0)), torch.ones(4), torch.ones(3, 4)),
    "training": lambda: (lambda x: (x * x).tanh().sum(1), torch.ones(4, 8, requires_grad=True)),
    "symbolic sizes": lambda: (lambda x: (x + 1).t().sum(0), with_dynamic_rows(torch.ones(5, 8))),
    "no graph": lambda: (lambda: None,),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_text_of_plans(name):
    """These are plain comparisons, so that `EXPECTTEST_ACCEPT=1` cannot rewrite them."""
    assert plan_text(*CALLS[name]()) == PLANS[name]


REPORT = """\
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
left to PyTorch: 1 x aten.mm.default"""
PLANS = {
    "a slice": """\
inference graph
  in0: float32[8, 64]
kernel (reads 512 B, writes 512 B)
  t0 = exp(in0): float32[8, 64], stored in part
meta
  t1 = slice(t0): float32[8, 16] strides [64, 1] offset 16
return t1""",
    "a clone and a fallback": """\
inference graph
  in0: float32[6, 4]
  in1: float32[6, 300]
kernel (reads 96 B, writes 192 B)
  t0 = sin(in0): float32[6, 4], stored
  t1 = view(t0): float32[4, 6], cloned
  t2 = cos(t1): float32[4, 6], stored
aten
  t3 = mm(t2, in1): float32[4, 300]
kernel (reads 4800 B, writes 4800 B)
  t4 = relu(t3): float32[4, 300], stored
meta
  t1 = view(t0): float32[4, 6], cloned
  t5 = t(t1): float32[6, 4] strides [1, 6]
return t5, t4""",
    "an update": """\
inference graph
  in0: float32[3, 4]
  in1: float32[4]
kernel (reads 64 B, writes 16 B)
  t0 = sum(in0): float32[4]
  t1 = add(in1, t0): float32[4]
  t2 = copy_(in1, t1): float32[4], stored
return in1""",
    "training": """\
forward graph
  in0: float32[4, 8]
kernel (reads 128 B, writes 16 B)
  t0 = mul(in0): float32[4, 8]
  t1 = tanh(t0): float32[4, 8]
  t2 = sum(t1): float32[4], stored
return t2, in0
backward graph
  in0: float32[4]
  in1: float32[4, 8]
meta
  t0 = unsqueeze(in0): float32[4, 1]
  t1 = expand(t0): float32[4, 8] strides [1, 0]
kernel (reads 144 B, writes 128 B)
  t2 = mul(in1): float32[4, 8]
  t3 = tanh(t2): float32[4, 8]
  t4 = tanh_backward(t1, t3): float32[4, 8]
  t5 = mul(t4, in1): float32[4, 8]
  t6 = add(t5): float32[4, 8], stored
return t6""",
    "symbolic sizes": """\
inference graph
  in0: float32[s77, 8]
kernel (reads 160 B, writes 20 B)
  t0 = add(in0): float32[s77, 8]
  t1 = t(t0): float32[8, s77] strides [1, 8]
  t2 = sum(t1): float32[s77], stored
return t2""",
    "no graph": "",
}
