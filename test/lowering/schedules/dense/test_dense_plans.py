"""Which dense matmuls get an epilogue at real sizes, why the others do not, and how their kernels assemble."""

import re

import pytest
import torch
import torch.nn.functional as F

import fxfuser
from fxfuser.compiler import plan_graph
from fxfuser.core.options import Options
from fxfuser.language.kernel import LIBRARY
from fxfuser.lowering.dense_variants import DenseVariants
from fxfuser.partition import epilogues
from fxfuser.runtime.gpu.compile.numba_binding import compile_ptx
from fxfuser.runtime.gpu.compile.pipeline import assemble

from dense_support import always_fuse, fused_kernels, gelu_backward, gelu_layer, swiglu
from support import check_calls, plan_for, plan_of, trace, whole_numbers
from target_support import TARGETS, trace_with_symbols

BF16, HOPPER = torch.bfloat16, TARGETS["sm_90"]


def rotated(x, w, cos):
    q = F.linear(x, w).unflatten(-1, (-1, 128))
    return q * cos + torch.cat([-q[..., 64:], q[..., :64]], -1) * cos


def statistics(x, w, residual):
    stream = F.linear(x, w) + residual
    return stream, torch.var_mean(stream.float(), -1)


LAYERS = {
    "gelu": (gelu_layer, (8192, 768), (3072, 768), (3072,)),
    "swiglu": (swiglu, (6144, 1024), (3072, 1024), (3072, 1024)),
    "gelu backward": (gelu_backward, (8192, 1024), (1024, 4096), (8192, 4096)),
    "rotary": (rotated, (8192, 1024), (4096, 1024), (8192, 1, 128)),
    "statistics": (statistics, (32768, 1024), (1024, 1024), (32768, 1024)),
    "division": (lambda x, w, y: F.linear(x, w) / y, (8192, 768), (3072, 768), (8192, 3072)),
}


def variants_of(name, target=HOPPER):
    (group,) = (part.group for part in plan_of(*LAYERS[name], dtype=BF16).partitions if part.kind != "meta")
    return DenseVariants(group, target)


def kinds(plan):
    return [part.kind for part in plan.partitions if part.kind != "meta"]


@pytest.mark.parametrize("name", LAYERS)
def test_a_large_layer_is_one_kernel(name):
    assert kinds(plan_of(*LAYERS[name], dtype=BF16)) == ["kernel"]


H200 = HOPPER._replace(bandwidth=4.8e12, cache_bytes=60 << 20)


@pytest.mark.parametrize(("name", "measured"), [("gelu", 63.1), ("swiglu", 112.2)])
def test_the_estimate_is_near_the_time_on_an_h200(monkeypatch, name, measured):
    plan_for(monkeypatch, H200)
    assert variants_of(name, H200).general.estimate.microseconds == pytest.approx(measured, rel=0.06)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (gelu_layer, [(4099, 1024), (4096, 1024), (4096,)]),
        (gelu_layer, [(16384, 2048), (8192, 2048), (8192,)]),
        (swiglu, [(8191, 2048), (5632, 2048), (5632, 2048)]),
        (swiglu, [(4096, 4096), (14336, 4096), (14336, 4096)]),
    ],
)
def test_wide_layers_fuse_where_memory_is_fast_too(monkeypatch, fn, shapes):
    """Each measured faster so. An estimate that puts our main loop a tenth behind cuBLAS's leaves them apart."""
    plan_for(monkeypatch, H200)
    assert kinds(plan_of(fn, *shapes, dtype=BF16)) == ["kernel"]


@pytest.mark.parametrize(
    ("name", "target", "count"),
    [
        ("gelu", HOPPER, 10),
        ("swiglu", HOPPER, 8),
        ("rotary", HOPPER, 8),
        ("gelu", HOPPER._replace(largest_cluster=1), 5),
    ],
)
def test_the_number_of_candidates(name, target, count):
    variants = variants_of(name, target)
    found = variants.specialize({}, with_candidates=True).candidates
    assert len({candidate.kernel for candidate in found[:-1]}) == count and found[-1] is LIBRARY
    assert sum(refusal is None for refusal in variants.refusals({}).values()) == count + 1


def assert_assembles_well(kernel):
    report = assemble(compile_ptx(kernel, (9, 0)), kernel, (9, 0))[1]
    assert "168 registers" in report and not re.search("setmaxnreg|serialized|C75", report), report
    return report


@pytest.mark.parametrize("name", ["gelu", *(pytest.param(name, marks=pytest.mark.slow) for name in [*LAYERS][1:])])
def test_the_assembler_neither_serialises_wgmma_nor_ignores_setmaxnreg(name):
    assert "0 bytes spill stores" in assert_assembles_well(variants_of(name).general.kernel).split(", ")


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_nor_does_it_in_any_candidate(name):
    for candidate in variants_of(name).specialize({}, with_candidates=True).candidates[:-1]:
        assert_assembles_well(candidate.kernel)


def test_the_assembler_would_say_so():
    kernel = variants_of("gelu").general.kernel
    ptx = compile_ptx(kernel, (9, 0)).replace("wgmma.wait_group.sync.aligned 0;", "")
    ptx = re.sub(r"\.minnctapersm 1|\.maxntid.*", "", ptx)
    assert re.search("setmaxnreg.*ignored", assemble(ptx, kernel, (9, 0))[1])


def relu_layer(x, w):
    return F.linear(x, w).relu()


@pytest.mark.parametrize(
    ("fn", "shapes", "dtype", "reason"),
    [
        (F.linear, [(8192, 768), (3072, 768)], BF16, "no op that follows it could be its epilogue"),
        (lambda x, w: relu_layer((x + 1).view(BF16), w.view(BF16)), [(64, 64), (64, 64)], torch.int32, "another dtype"),
        (relu_layer, [(64, 4096), (512, 4096)], BF16, r"relu as its epilogue, .* about \d+ µs, and cuBLAS .* \d+ µs"),
        (relu_layer, [(512, 100), (256, 100)], BF16, "not known to start at multiples of 16 bytes"),
        (relu_layer, [(512, 128), (100, 128)], BF16, "rows of its result are not multiples of 16 bytes"),
        (relu_layer, [(1, 64), (512, 64)], BF16, "one of its factors is a vector"),
        (lambda x, w: relu_layer(x[:, ::2], w), [(512, 256), (256, 128)], BF16, "neither its rows nor its columns"),
        (lambda x, w: torch.addmm(w[0], x, w, alpha=2).relu(), [(512, 256), (256, 256)], BF16, "it scales"),
        (lambda x, w: F.linear(x, w).flip(0), [(8192, 768), (3072, 768)], BF16, "no op that follows it"),
    ],
)
def test_why_a_matmul_stays_with_cublas(fn, shapes, dtype, reason):
    plan = plan_of(fn, *shapes, dtype=dtype)
    (matmul,) = (part.nodes[0] for part in plan.partitions if part.kind == "aten")
    assert re.search(f"it stays with cuBLAS: .*{reason}", plan.why_called(matmul))


@pytest.mark.parametrize("name", [name for name in TARGETS if name != "sm_90"])
def test_other_architectures_keep_cublas(monkeypatch, name):
    plan_for(monkeypatch, TARGETS[name])
    (reason,) = plan_of(*LAYERS["gelu"], dtype=BF16).why_library.values()
    assert reason == f"only sm_90 fuses an epilogue, and this GPU is {name}"


def test_explain_gives_the_reason():
    report = fxfuser.explain(relu_layer, torch.ones(16, 16, dtype=BF16), torch.ones(16, 16, dtype=BF16))
    assert "it stays with cuBLAS: with relu as its epilogue" in str(report)


def test_the_fusion_can_be_disabled():
    fn, *shapes = LAYERS["gelu"]
    plan, _ = plan_graph(trace(fn, *shapes, dtype=BF16), Options(disable=frozenset(["fuse_epilogues"])))
    assert kinds(plan) == ["aten", "kernel"]


def test_a_norm_behind_a_residual_stays_a_kernel_of_its_own():
    def block(x, w, residual):
        stream = residual + F.linear(x, w)
        return stream, F.rms_norm(stream, (1024,))

    plan = plan_of(block, (32768, 1024), (1024, 1024), (32768, 1024), dtype=BF16)
    first, second = (part.group for part in plan.partitions if part.group)
    assert first.dense_matmuls and "mm" not in [op.name for op, _ in first.stores] and not second.dense_matmuls


def test_a_small_call_of_a_symbolic_kernel_takes_the_library_route():
    graph = trace_with_symbols(gelu_layer, [((8192, 768), BF16), ((3072, 768), BF16), ((3072,), BF16)], [8192])
    (group,) = (part.group for part in plan_graph(graph, Options(strict=True))[0].partitions if part.group)
    variants = DenseVariants(group, HOPPER)
    choices = [variants.specialize(dict.fromkeys(variants.hints, rows), False).choice for rows in (8, 4097, 100_000)]
    assert choices[0] is LIBRARY and choices[1].kernel == choices[2].kernel == variants.general.kernel


def test_the_forward_saves_a_residual_sum_and_not_the_product(monkeypatch):
    def block(x, w, residual):
        return (residual + F.linear(x, w)).square().sum(1) * residual.square().sum(1)

    always_fuse(monkeypatch)
    args = [whole_numbers(*s, device="cpu", dtype=BF16).div(4).requires_grad_() for s in ((16, 8), (24, 8), (16, 24))]
    report = check_calls(block, [args], dynamic=False, fallbacks=["aten.mm.default"], atol=0.5, rtol=0.02)
    assert "tma_store" not in fused_kernels(report)[0].source


def test_sizes_whose_difference_vanishes_when_they_are_rounded_up():
    def layer(x, w, skipped):
        return F.gelu(F.linear(x[skipped.size(0) :], w))

    graph = trace_with_symbols(layer, [((16384, 768), BF16), ((3072, 768), BF16), ((4000,), BF16)], [16384, 4000])
    (group,) = (part.group for part in plan_graph(graph, Options(strict=True))[0].partitions if part.group)
    variants = DenseVariants(group, HOPPER)
    values = {symbol: 1000 if hint == 16384 else 600 for symbol, hint in variants.hints.items()}
    assert variants.specialize(values, False).choice.kernel == variants.general.kernel


def test_of_two_matmuls_that_gain_the_same_the_later_fuses():
    plan = plan_of(lambda x, w, y, v: F.linear(x, w) + F.linear(y, v), *[(32768, 512), (2048, 512)] * 2, dtype=BF16)
    ((matmul, reason),) = plan.why_library.items()
    assert matmul.name == "mm" and "no more than mm_1, which takes those ops" in reason


def test_a_matmul_does_not_wait_for_its_epilogue_if_that_raises_the_peak():
    def layer(x, w, other):
        return F.linear(x.sin(), w) + other.repeat(1, 8).sort()[0].sort()[0][:, :1024]

    plan = plan_of(layer, (32768, 2048), (1024, 2048), (32768, 1024), dtype=BF16)
    assert [*plan.why_library.values()] == ["with add as its epilogue, one kernel would keep more memory alive"]


def test_an_epilogue_follows_the_kernel_that_stores_what_it_loads_and_not_a_copy_of_that_op(monkeypatch):
    def layers(x, y, z, w, a):
        first, second, third, shared = x @ w, y @ w, z @ w, a + 1
        return third * shared, second * shared, first * shared

    def slots(graph, *_):
        """The last op has a kernel of its own."""
        return {node: (1, 3, 5, 6, 6, 6, 8)[k] for k, node in enumerate(graph.predecessors)}

    always_fuse(monkeypatch)
    monkeypatch.setattr("fxfuser.partition.passes.earliest_slots", slots)
    options = Options(strict=True, disable=frozenset(["refine_partitions", "delay_side_work"]))
    plan, _ = plan_graph(trace(layers, *[(64, 64)] * 5, dtype=BF16), options)
    stored = [[op.name for op, _ in part.group.stores] for part in plan.partitions]
    assert stored == [["mul_1"], ["add", "mul"], ["mul_2"]]


def test_the_trials_grow_no_faster_than_the_matmuls_that_a_kernel_reads(monkeypatch):
    trials, split = [], epilogues.split_after
    monkeypatch.setattr(epilogues, "split_after", lambda *args: trials.append(args) or split(*args))
    plan_of(lambda x, *weights: sum([x @ w for w in weights]), *[(64, 64)] * 13, dtype=BF16)
    assert 12 <= len(trials) <= 4 * 12


@pytest.mark.slow
def test_nor_does_the_assembler_serialise_a_loop_of_unknown_length(monkeypatch):
    always_fuse(monkeypatch)
    graph = trace_with_symbols(lambda x, y: (x.t() @ y).relu(), [((3000, 2048), BF16)] * 2, [3000])
    (group,) = (part.group for part in plan_graph(graph, Options(strict=True))[0].partitions if part.group)
    variants = DenseVariants(group, HOPPER)
    for candidate in variants.specialize(variants.hints, with_candidates=True).candidates[:-1:4]:
        assert "range(steps)" in candidate.kernel.source
        assert_assembles_well(candidate.kernel)
