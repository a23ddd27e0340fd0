"""The default kernel of every schedule fits each supported GPU, and a sample of them assembles for it."""

import functools
import itertools
import re

import pytest
import torch
import torch.nn.functional as F

from fxfuser.language.dtypes import DType
from fxfuser.language.kernel import LIBRARY, MOST_PARAMETER_BYTES, REGISTERS_OF_A_MULTIPROCESSOR
from fxfuser.language.target import Target
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.kernel import lower_kernel
from fxfuser.lowering.schedules.base import Choices
from fxfuser.lowering.schedules.configuration import Configuration
from fxfuser.lowering.schedules.matmul import candidates
from fxfuser.lowering.schedules.matmul.work import read_work
from fxfuser.runtime.devices import target_of
from fxfuser.runtime.gpu.compile import pipeline

from matmul_support import WEIGHTS, by_groups, exact_operands, force, layer, nibbles, powers_of_two, stored_types
from support import assert_schedule, check, plan_for, trace
from target_support import TARGETS, lowered_for, trace_with_symbols

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
# From NVIDIA's table of compute capabilities, and so independent of how `Target` works them out.
BLOCK_SHARED_KIB = {(8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def assert_fits(kernel, target):
    static = re.findall(r'shared\("(\w+)", (\d+)\)', kernel.source)
    static_bytes = sum(DType[dtype].itemsize * int(count) for dtype, count in static)
    assert static_bytes <= 48 << 10, kernel.source
    assert static_bytes + kernel.dynamic_shared_bytes <= BLOCK_SHARED_KIB[target.capability] << 10, kernel.source
    assert kernel.threads % 32 == 0 and kernel.threads <= 1024 and kernel.cluster <= target.largest_cluster
    assert target.capability >= (9, 0) or not re.search(r"send\(|cluster_barrier\(|cluster_start\(", kernel.source)
    assert 8 * sum(parameter.words for parameter in kernel.parameters) <= MOST_PARAMETER_BYTES


def default_kernels(lowered, target, calls=({},)):
    """Each launch's general kernel and that of each call, which must fit. A call maps traced sizes to its own."""
    kernels = []
    for launch in lowered.launches.values():
        variants = lowered.specializer.variants_of(launch)
        assert variants, f"lowering failed for {launch.stores}"
        choices = [launch.general.choice]
        for call in calls if launch.symbols else ():
            values = {symbol: call.get(symbol.hint, symbol.hint) for symbol in launch.symbols}
            choices.append(variants.specialize(values, False).choice)
        kernels += [choice.kernel for choice in choices if choice is not LIBRARY]
    for kernel in kernels:
        assert_fits(kernel, target)
    return kernels


# Each takes two matrices of one shape.
PROGRAMS = {
    "pointwise": lambda x, y: F.gelu(x) + y,
    "transpose": lambda x, y: (x * y).t().contiguous(),
    "row": lambda x, y: (x + y).softmax(1),
    "scan": lambda x, y: x.cumsum(1),
    "column": lambda x, y: torch.var_mean(x, 0),
    "full": lambda x, y: (x - y).square().mean(),
    "row_and_column": lambda x, y: (x * (x * y).sum(1, keepdim=True), (x * y).sum(0)),
    "row with two column totals": lambda x, y: (x * (x * y).sum(1, keepdim=True), (x * y).sum(0), y.sum(0)),
    "foreach": lambda x, y: torch._foreach_mul([x, y, x + 1], 2),
}
SHAPES = [((4096, 1024), BF16), ((600, 22_000), F32), ((8, 300_001), BF16)]
MORE_SHAPES = list(
    itertools.product(
        [(3, 5), (65_536, 40), (4096, 4097), (2048, 8192), (1000, 11_500), (512, 50_257), (300, 1 << 20)], [BF16, F64]
    )
)


@functools.cache
def graph_of(name, shape, dtype):
    return trace(PROGRAMS[name], shape, shape, dtype=dtype)


@pytest.mark.parametrize("shapes", [SHAPES, slow(MORE_SHAPES)], ids=["some shapes", "more shapes"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_schedule_fits_every_target(monkeypatch, name, shapes):
    for target in TARGETS.values():
        graphs = (graph_of(name, *type) for type in shapes)
        kernels = [k for graph in graphs for k in default_kernels(lowered_for(monkeypatch, target, graph), target)]
        assert any(kernel.name.startswith(name.split()[0]) for kernel in kernels)


@pytest.mark.parametrize("name", [name if name == "row" else slow(name) for name in PROGRAMS])
def test_the_variants_for_symbolic_sizes_fit_every_target(monkeypatch, name):
    graph = trace_with_symbols(PROGRAMS[name], [((600, 2048), F32)] * 2, symbolic=(600, 2048))
    for target in TARGETS.values():
        for call in ({}, {2048: 16_000}, {600: 5, 2048: 250_000}):
            monkeypatch.setattr("fxfuser.lowering.variants._caches", {})  # Only a first large call is specialized.
            assert len(default_kernels(lowered_for(monkeypatch, target, graph), target, [call])) >= 2


def grouped(is_packed):
    """A layer whose weight has a scale for each group, and then any number of zero points."""

    def fn(x, stored, scale, *zeros):
        levels = (nibbles(stored) if is_packed else stored).to(x.dtype).unflatten(-1, (scale.shape[-1], -1))
        for zero in zeros:
            levels = levels - zero[..., None]
        return F.linear(x, by_groups(levels.flatten(-2), scale).to(x.dtype))

    return fn


def quantized(kind, m, n, k):
    """A layer and its arguments' types. `kind` is in `WEIGHTS`, or is bits, group size, zero points and dtype."""
    if kind in WEIGHTS:
        return layer(kind), [((m, k), BF16), *stored_types(kind, n, k)]
    bits, group, zeros, dtype = kind
    stored = ((n, k * bits // 8), torch.uint8)
    return grouped(bits == 4), [((m, k), BF16), stored, *[((n, k // group), dtype)] * (1 + zeros)]


KINDS = ["int8", "2:4", (4, 128, 0, BF16), (4, 32, 0, BF16), (4, 64, 1, BF16), (8, 32, 1, F32)]
MORE_KINDS = ["turned int8", *itertools.product((4, 8), (16, 32, 64, 128), (0, 1), (BF16, F32))]
ROWS = (1, 8, 16, 17, 32, 33, 64, 128, 512)
WEIGHT_SHAPES = ((1024, 4096), (4096, 4096), (8192, 8192), (28_672, 8192), (128_256, 4096), (512, 256))


@functools.cache
def matmul_graph(kind, *sizes):
    fn, types = quantized(kind, *sizes)
    return trace(fn, *types)


@pytest.mark.parametrize("kind", [*KINDS, *(slow(kind) for kind in MORE_KINDS if kind not in KINDS)], ids=str)
def test_the_default_matmul_fits_every_target(monkeypatch, kind):
    """The rule picks at each size of a grid. The choice with the most shared memory is then lowered in full."""
    (partition,) = lowered_for(monkeypatch, Target(), matmul_graph(kind, 64, 8192, 8192)).launches
    work = read_work(partition.group)
    for target in TARGETS.values():
        shapes = {candidates.by_rule(work, (m, *weight), target) for m in ROWS for weight in WEIGHT_SHAPES}
        needs = {shape: candidates.shared_bytes_needed(work, shape) for shape in shapes}
        assert all(shape.stages >= 2 and (target.largest_cluster > 1 or not shape.is_cluster) for shape in shapes)
        kernel = lower_kernel(partition.group, target, None, Choices(matmul=max(needs, key=needs.get))).kernel
        assert kernel.dynamic_shared_bytes == max(needs.values())
        assert_fits(kernel, target)
        (kernel,) = default_kernels(lowered_for(monkeypatch, target, matmul_graph(kind, 64, 8192, 8192)), target)
        assert kernel.name.startswith("matmul")


@pytest.mark.parametrize("symbolic", [(100,), (100, 8192)], ids=["rows", "rows and results"])
@pytest.mark.parametrize("kind", [(4, 32, 1, BF16), slow("int8"), slow((4, 64, 1, F32))], ids=str)
def test_a_matmul_with_symbolic_sizes_fits_every_target(monkeypatch, kind, symbolic):
    graph = trace_with_symbols(*quantized(kind, 100, 8192, 4096), symbolic)
    for target in TARGETS.values():
        kernels = default_kernels(lowered_for(monkeypatch, target, graph), target, [{100: 9}, {100: 48}, {100: 300}])
        assert [kernel.name.split("_")[0] for kernel in kernels] == ["matmul"] * (3 + (target.capability == (9, 0)))


def with_scales_by_column(x, stored, *scales):
    weight = stored.to(x.dtype).unflatten(-1, (len(scales[0]), -1))
    for scale in scales:
        weight = weight * scale.t()[..., None]
    return F.linear(x, weight.flatten(-2).to(x.dtype))


def test_scales_that_only_an_aligned_call_copies_ahead_count_too(monkeypatch):
    """With a symbolic number of results, the general variant loads these scales straight from global memory."""
    target = TARGETS["sm_86"]
    for count, is_library in ((2, False), (11, True)):
        types = [((16, 4096), BF16), ((1001, 4096), torch.int8), *[((256, 1001), F64)] * count]
        lowered = lowered_for(monkeypatch, target, trace_with_symbols(with_scales_by_column, types, (1001,)))
        general, *aligned = default_kernels(lowered, target, [{1001: 8192}])
        assert "scale_tiles" not in general.source and general.name.startswith("matmul")
        assert ["scale_tiles" in kernel.source for kernel in aligned] == ([] if is_library else [True])


def test_a_matmul_that_no_configuration_fits_stays_with_cublas(device, monkeypatch):
    plan_for(monkeypatch, TARGETS["sm_86"])
    x, stored = exact_operands("int8", 3, 64, 256, device)
    scales = [powers_of_two(16, 64, device=device, dtype=F64).clamp(min=0.5) for _ in range(11)]
    report = check(with_scales_by_column, x, stored, *scales, fallbacks=["aten.mm.default"], rtol=0.02, atol=0.02)
    assert re.search(r"even in the smallest configuration it needs 1\d\d KiB .* sm_86 has 99 KiB", str(report))


@pytest.mark.usefixtures("eager_sums_in_float32")
@pytest.mark.parametrize(("kind", "group"), [("int4", 32), ("2:4", None)])
def test_a_configuration_that_was_shrunk_to_fit_is_right(device, monkeypatch, kind, group):
    plan_for(monkeypatch, TARGETS["sm_120"]._replace(multiprocessors=2, largest_cluster=1))
    report = check(layer(kind), *exact_operands(kind, 40, 100, 1024, device, group=group), kernels=1, rtol=0, atol=0)
    assert_schedule(report, "matmul", "2 stages")


def test_a_kernel_that_is_too_large_is_refused_before_its_launch(monkeypatch):
    (partition,) = lowered_for(monkeypatch, Target(), matmul_graph("int8", 64, 8192, 8192)).launches
    force(monkeypatch, Configuration(64, 128, 128, 4, 8, 2))
    assert lower_kernel(partition.group, TARGETS["sm_80"]).kernel.dynamic_shared_bytes == 128 << 10
    with pytest.raises(Unsupported, match="needs 128 KiB of shared memory, and a block of sm_86 has 99 KiB"):
        lower_kernel(partition.group, TARGETS["sm_86"])


def test_a_split_reduction_counts_on_the_threads_that_its_gpu_holds(monkeypatch):
    for name, blocks in (("sm_80", 108 * 4), ("sm_86", 84 * 3)):
        lowered = lowered_for(monkeypatch, TARGETS[name], graph_of("full", (8192, 8192), F32))
        assert [launch.general.choice.blocks for launch in lowered.launches.values()] == [blocks]


@pytest.mark.gpu
def test_the_limits_of_this_gpu_are_those_listed_for_its_architecture():
    found = target_of(torch.device("cuda"))
    listed = [target for target in TARGETS.values() if target.capability == found.capability]
    if not listed:
        pytest.skip("this architecture is not listed")
    assert (found.shared_bytes, found.threads) == (listed[0].shared_bytes, listed[0].threads)
    assert found.largest_cluster <= listed[0].largest_cluster


SAMPLES = {
    "int4": lambda: matmul_graph((4, 64, 1, BF16), 64, 8192, 8192),
    "2:4": lambda: matmul_graph("2:4", 64, 8192, 8192),
    "long rows": lambda: graph_of("row", *SHAPES[1]),
    **{name: functools.partial(graph_of, name, *SHAPES[0]) for name in PROGRAMS},
}
QUICK = {"sm_80": "full", "sm_86": "long rows", "sm_89": "column", "sm_90": "full", "sm_100": "long rows"}
QUICK["sm_120"] = "2:4"


@pytest.mark.parametrize(
    ("architecture", "name"),
    [pair if pair in QUICK.items() else slow(*pair) for pair in itertools.product(TARGETS, SAMPLES)],
)
def test_a_sample_assembles_within_the_limits(monkeypatch, architecture, name):
    target, real, reports = TARGETS[architecture], pipeline.assemble, []

    def assemble(ptx, *rest):
        cubin, report = real(ptx, *rest)
        assert f".target {architecture}" in ptx and "warning" not in report.lower(), report
        reports.append(report)
        return cubin, report

    monkeypatch.setattr(pipeline, "assemble", assemble)
    for kernel in default_kernels(lowered_for(monkeypatch, target, SAMPLES[name]()), target):
        compiled = pipeline.compile_kernel(kernel, target.capability)
        static_bytes = sum(map(int, re.findall(r"(\d+) bytes smem", reports[-1])))
        assert compiled.cubin.startswith(b"\x7fELF") and compiled.spilled_bytes <= 8
        assert 0 < compiled.registers * kernel.threads <= REGISTERS_OF_A_MULTIPROCESSOR
        assert static_bytes + kernel.dynamic_shared_bytes <= BLOCK_SHARED_KIB[target.capability] << 10
    assert reports
