"""The `disable` option: each name switches its optimization off, and results stay eager's."""

import re
import traceback
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

import fxfuser
from fxfuser.core.optimizations import OPTIMIZATIONS
from fxfuser.core.options import read_options
from fxfuser.custom_ops.sparse_format import EXPAND_SPARSE, compress
from fxfuser.distributed.reducing import peer_kernel_options
from fxfuser.frontend.aot import compile_module
from fxfuser.frontend.passes import DYNAMO_PASSES, JOINT_PASSES
from fxfuser.rewrites import matmuls
from fxfuser.rewrites.passes import ATEN_PASSES
from fxfuser.runtime.program import Allocate

from matmul_support import exact_operands, layer
from support import check_calls, pruned, whole_numbers
from update_support import add_into

BF16 = torch.bfloat16
PASS_NAMES = {each.name for each in (*DYNAMO_PASSES, *JOINT_PASSES, *ATEN_PASSES)}


def ops(report):
    """The ops of each partition, without the numbers that make their names unique."""
    return [re.sub(r"(_default)?(_\d+)?$", "", op) for partition in report.partitions for op in partition.ops]


def has(op, times=1):
    return lambda report: ops(report).count(op) == times


def keeps_from_pytorch(op):
    return lambda report: not any(op in fallback for fallback in report.fallbacks)


def matrix(device, dtype=torch.float32, shape=(4, 6)):
    return whole_numbers(*shape, device=device, dtype=dtype)


def trained(device):
    return [matrix(device).requires_grad_()]


def odd_operands(device):
    return [matrix(device, BF16, (4, 5)), matrix(device, BF16, (5, 8))]


def sparse_operands(device):
    return [matrix(device, shape=(2, 8)).requires_grad_(), *compress(pruned(4, 8, torch.float32, device))]


def fill_a_row(x):
    y = x + 1
    y[0].fill_(torch.tensor(5.0))  # Older torches trace `y[0] = 5` as this.
    return y


@torch.compiler.nested_compile_region
def region(x):
    return x.sin()


def update_a_row(x):
    x[1].add_(1)


# For each pass: a function, its arguments on a device, and whether a report shows that the pass ran.
CASES = {
    "fuse_attention": (
        lambda q, k, v: (q @ k.mT).softmax(-1) @ v + 1,
        lambda device: [matrix(device, BF16, (1, 1, 32, 8)) * factor for factor in (0, 1, 1)],
        has("bmm", 0),
    ),
    "simplify_sdpa_calls": (
        lambda x: F.scaled_dot_product_attention(x, x, x, x.new_ones(4, 4, dtype=torch.bool).tril()) + 1,
        lambda device: [matrix(device, shape=(1, 1, 4, 8)) / 8],
        has("tril", 0),
    ),
    "densify_attention_masks": (
        lambda x, bias: F.scaled_dot_product_attention(x, x, x, bias.t()) + 1,
        lambda device: [matrix(device, shape=(4, 8)) / 8, matrix(device, shape=(4, 4))],
        has("clone"),
    ),
    "split_joined_weights": (
        lambda x, *weights: F.linear(x, torch.cat(weights).to(BF16)),
        lambda device: [*exact_operands("int8", 4, 16, 64, device), exact_operands("int8", 4, 32, 64, device)[1]],
        lambda report: "mm_default_1" in str(report),
    ),
    "generate_attention": (
        lambda q, k, v: flex_attention(q, k, v) + 1,
        lambda device: [matrix(device, BF16, (1, 1, 32, 16)) * factor for factor in (0, 1, 1)],
        lambda report: any(kernel.name == "attention_forward" for kernel in report.kernels),
    ),
    "resample_by_axis": (
        lambda x: F.interpolate(x[None], scale_factor=2, mode="linear"),
        trained,
        has("index_put_", 0),
    ),
    "see_through_detaches": (lambda x: x.exp() * 2, trained, has("exp", 2)),
    "cancel_complex_views": (
        lambda x: torch.view_as_real(torch.view_as_complex(x * 2)) + 1,
        lambda device: [matrix(device, shape=(4, 2))],
        has("view_as_real", 0),
    ),
    "merge_duplicates": (lambda x: x.sin() + x.sin(), lambda device: [matrix(device)], has("sin")),
    "narrow_pool_indices": (lambda x: F.max_pool1d(x, 2), trained, has("max_pool_offsets")),
    "choose_layouts": (
        lambda x, w: F.conv2d(x + 1, w) * 2,
        lambda device: [matrix(device, BF16, (2, 16, 4, 6)), matrix(device, BF16, (16, 16, 3, 3)).sign()],
        lambda report: "clone" in ops(report),
    ),
    "split_convolution_biases": (
        lambda x, w, bias: F.conv1d(x, w, bias) * 2,
        lambda device: [matrix(device, torch.float64, shape) for shape in ((2, 4, 6), (4, 4, 3), (4,))],
        has("add_tensor"),
    ),
    "pad_matmuls": (torch.mm, odd_operands, has("constant_pad_nd", 2)),
    "mask_relus_by_their_operands": (lambda x: (x * x).relu() * 2, trained, has("relu")),
    "chunk_losses": (
        lambda x, w: F.linear(x, w).logsumexp(1).mean(),
        lambda device: [matrix(device, shape=(8, 2)).requires_grad_(), matrix(device, shape=(6, 2))],
        has("wide_mm", 2),
    ),
    "recompute_dense_weights": (
        lambda x, values, positions: F.linear(x, EXPAND_SPARSE(values, positions, 8)),
        sparse_operands,
        has("expand_sparse", 2),
    ),
    "recompute_lookups": (
        lambda x, index: x.index_select(0, index).square(),
        lambda device: [*trained(device), torch.randint(4, (50,), device=device)],
        has("index_select", 2),
    ),
    "inline_fill_values": (fill_a_row, lambda device: [matrix(device)], has("lift_fresh_copy", 0)),
    "split_reductions": (
        lambda x: x.sum((0, 2)),
        lambda device: [matrix(device, shape=(32, 3, 5))],
        has("sum_dim_int_list", 2),
    ),
    "narrow_updates": (update_a_row, lambda device: [matrix(device)], lambda report: report.bytes_written == 6 * 4),
    "scatter_in_place": (
        lambda x, index: (x + 1).index_add(0, index, x),
        lambda device: [matrix(device), torch.tensor([0, 2, 2, 1], device=device)],
        keeps_from_pytorch("index_add"),
    ),
    "call_in_place": (
        lambda x, y: add_into(x[1], y * 2),
        lambda device: [matrix(device), matrix(device, shape=(6,))],
        keeps_from_pytorch("auto_functionalized"),
    ),
    "store_into_padding": (lambda a, b: (a + 1) @ (b + 1), odd_operands, has("constant_pad_nd", 0)),
    "batch_foreach_ops": (
        lambda a, b: torch._foreach_mul([a + 1, b], 2),
        lambda device: [matrix(device), matrix(device, shape=(3,))],
        keeps_from_pytorch("_foreach_mul"),
    ),
    "split_results": (
        lambda x: F.max_pool2d(x, 2) + 1,
        lambda device: [matrix(device, shape=(1, 1, 4, 6))],
        keeps_from_pytorch("max_pool2d"),
    ),
}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", CASES)
def test_a_disabled_pass_does_not_run_and_results_stay_right(name, device, monkeypatch):
    monkeypatch.setattr(matmuls, "_MULTIPLIES_PER_COPY", 0)
    monkeypatch.setattr(matmuls, "_LEAST_MULTIPLIES", 0)
    monkeypatch.setattr("fxfuser.rewrites.reductions._FEWEST_ELEMENTS", 0)
    monkeypatch.setattr("fxfuser.frontend.losses._FAST_TOKENS", 4)
    monkeypatch.setattr("fxfuser.frontend.losses._FAST_BYTES", 1)
    fn, arguments, has_run = CASES[name]
    calls = [arguments(device)]
    report = check_calls(fn, calls, dynamic=False, fallbacks=None)
    assert has_run(report) and report.kernels, str(report)
    monkeypatch.setenv("FXFUSER_DISABLE", name)
    report = check_calls(fn, calls, dynamic=False, fallbacks=None)
    assert not has_run(report), str(report)


def test_each_optional_pass_has_a_case():
    assert set(CASES) == PASS_NAMES & OPTIMIZATIONS.keys()


def allocations(count):
    def has_that_many(report):
        steps = report._graphs[0].compiled.lowered.program.steps
        return sum(isinstance(step, Allocate) and not step.recycles for step in steps) == count

    return has_that_many


# The same for the optimizations of later stages. The last item says whether sizes are symbolic.
LATER_CASES = {
    "complex_as_real": (
        lambda z: (z * z).real + 1,
        lambda device: [matrix(device, torch.complex64)],
        keeps_from_pytorch("mul"),
        False,
    ),
    "linear_cumprod_backward": (lambda x: x.cumprod(1), trained, has("cumsum", 3), False),
    "trace_regions_once": (
        lambda x: region(region(x)),
        trained,
        lambda report: report.partitions[0].subgraphs != [],
        False,
    ),
    "few_row_matmuls": (
        lambda x, w: F.linear(x, w).relu(),
        lambda device: [whole_numbers(rows, 256, device=device, dtype=BF16) for rows in (2, 256)],
        keeps_from_pytorch("mm"),
        False,
    ),
    "decode_attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v) + 1,
        lambda device: [matrix(device, BF16, (1, 1, length, 16)) * 0 + 1 for length in (1, 128, 128)],
        lambda report: any(kernel.name == "attention_decode" for kernel in report.kernels),
        False,
    ),
    "dequantize_prologue": (
        layer("int8"),
        lambda device: exact_operands("int8", 4, 16, 64, device),
        keeps_from_pytorch("mm"),
        False,
    ),
    "reuse_in_place": (
        lambda x: (x @ x.t()).relu() @ x,
        lambda device: [matrix(device, shape=(512, 2))],
        allocations(2),
        False,
    ),
    "recycle_buffers": (
        lambda x: (x + 1) @ x @ x,
        lambda device: [matrix(device, shape=(6, 6))],
        allocations(2),
        False,
    ),
    "specialize_sizes": (
        lambda x: x.softmax(1),
        lambda device: [matrix(device, shape=(80, 1024))],
        lambda report: "held in registers" in report.kernels[0].source,
        True,
    ),
}


@pytest.mark.parametrize("name", LATER_CASES)
def test_a_later_stage_leaves_out_what_is_disabled(name, device, monkeypatch):
    monkeypatch.setattr("fxfuser.lowering.variants._caches", {})
    fn, arguments, has_run, dynamic = LATER_CASES[name]
    for disabled in ("", name):
        monkeypatch.setenv("FXFUSER_DISABLE", disabled)
        report = check_calls(fn, [arguments(device)], dynamic=dynamic, fallbacks=None)
        assert report.kernels and has_run(report) == (not disabled), str(report)


@pytest.mark.parametrize("disable", [[], ["skip_autograd_wrapper"]], ids=["skipped", "disabled"])
def test_a_call_goes_through_aot_autograds_wrapper_only_if_the_shortcut_is_disabled(disable, device):
    callers = []

    def watched(graph):
        def run(arguments):
            callers.extend(Path(frame.filename).name for frame in traceback.extract_stack())
            return graph.executable.run(arguments)

        return run

    def backend(module, inputs):
        return compile_module(module, inputs, read_options(None, {"disable": disable}), watched)

    x = matrix(device)
    expected, version = x + 1, x._version
    result = torch.compile(lambda x: x.add_(1) * 2, backend=backend)(x)
    torch.testing.assert_close((result, x), (expected * 2, expected))
    assert x._version > version
    assert callers and ("runtime_wrappers.py" in callers) == bool(disable)


def test_a_model_trains_with_every_optimization_disabled(device, monkeypatch):
    monkeypatch.setenv("FXFUSER_DISABLE", ",".join(OPTIMIZATIONS))

    def loss(table, weight, ids):
        hidden = F.layer_norm(F.embedding(ids, table), [6]).relu()
        return F.cross_entropy(hidden @ weight, ids)

    table, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 6), (6, 4)))
    ids = torch.tensor([0, 3, 3], device=device)
    report = check_calls(loss, [[table, weight, ids]], dynamic=False, fallbacks=None)
    assert report.kernels and "aten.index_put.default" in report.fallbacks


def twice(x):
    return x.sin() + x.sin()


def test_the_option_reaches_torch_compile_and_overrides_the_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("FXFUSER_DISABLE", "merge_duplicates")
    for k, (options, is_merged) in enumerate([({}, False), ({"disable": []}, True)]):
        torch.compile(twice, backend="fxfuser", options={"dump": tmp_path, **options})(torch.ones(3))
        assert bool(list((tmp_path / "passes" / f"graph_{k}").glob("*_merge_duplicates.txt"))) == is_merged


def test_the_variable_reaches_explain(monkeypatch):
    monkeypatch.setenv("FXFUSER_DISABLE", "merge_duplicates")
    assert ops(fxfuser.explain(twice, torch.ones(3))) == ["sin", "sin", "add"]


def test_the_variable_reaches_the_kernels_of_tile_reductions(monkeypatch):
    assert not peer_kernel_options().disable
    monkeypatch.setenv("FXFUSER_DISABLE", "specialize_sizes")
    assert peer_kernel_options().disable == {"specialize_sizes"}


@pytest.mark.parametrize(
    "value",
    [
        ["pad_matmuls", "fuse_ops"],
        ("fuse_ops", "pad_matmuls", "fuse_ops"),
        {"pad_matmuls", "fuse_ops"},
        "pad_matmuls,fuse_ops",
        " pad_matmuls , fuse_ops,",
    ],
)
def test_names_come_as_a_collection_or_between_commas(value):
    assert read_options(None, {"disable": value}).disable == {"pad_matmuls", "fuse_ops"}


@pytest.mark.parametrize("value", [None, "", []])
def test_nothing_is_disabled_by(value):
    assert read_options(None, {"disable": value}) == read_options()


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (["pad_matmul"], ValueError, "no optimization 'pad_matmul' to disable; the nearest is 'pad_matmuls'"),
        ("fuse_ops,wait_before_updates", ValueError, "cannot disable 'wait_before_updates': correct results"),
        (["keep_strides"], ValueError, "cannot disable 'keep_strides': correct results"),
        (True, TypeError, "must be a list of names or a string, not True"),
        ([3], TypeError, r"must be a list of names or a string, not \[3\]"),
        ({"pad_matmuls": False}, TypeError, "must be a list of names or a string"),
    ],
)
def test_a_bad_value_is_named(value, error, message):
    with pytest.raises(error, match=message):
        read_options(None, {"disable": value})


def test_the_manual_has_the_table_of_optimizations():
    manual = (Path(__file__).parents[2] / "docs" / "usage.md").read_text()
    section = manual.partition("## Switching optimizations off")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \| (.*) \|$", section, re.MULTILINE) == list(OPTIMIZATIONS.items())
