"""The configurations of a matmul's kernel: which each architecture has, that all are right, and their tuning."""

import functools
import re
import warnings
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fxfuser
from fxfuser.core.options import Options
from fxfuser.language.kernel import LIBRARY
from fxfuser.lowering.matmul_variants import MatmulVariants
from fxfuser.lowering.schedules.matmul import candidates
from fxfuser.lowering.schedules.matmul.schedule import shared_bytes_needed
from fxfuser.lowering.schedules.matmul.work import read_work
from fxfuser.runtime import tuning
from fxfuser.runtime.executable import Executable
from fxfuser.runtime.gpu.compile import cubins, pipeline
from fxfuser.runtime.gpu.compile.numba_binding import compile_ptx
from fxfuser.runtime.guards import GuardBuilder
from fxfuser.runtime.program import Launch, Specialization

from matmul_support import WEIGHTS, exact_operands, layer, stored_types
from support import logging_backend, plan_for, plan_of
from target_support import TARGETS

ARCHITECTURES = {name: TARGETS[name] for name in ("sm_80", "sm_86", "sm_89", "sm_90")}
# For 16 rows and an 8192 x 8192 weight, without the library route.
COUNTS = {
    "int8": {"sm_80": 30, "sm_86": 18, "sm_89": 20, "sm_90": 32},
    "int4": {"sm_80": 24, "sm_86": 13, "sm_89": 15, "sm_90": 30},
    "2:4": {"sm_80": 27, "sm_86": 13, "sm_89": 14, "sm_90": 32},
}

# For 128 rows on sm_90: those with `wgmma`, and all.
WGMMA_COUNTS = {"int8": (8, 22), "int4": (8, 14), "2:4": (0, 13)}


@functools.cache
def group_of(kind, m, n, k):
    plan = plan_of(layer(kind), ((m, k), torch.bfloat16), *stored_types(kind, n, k))
    (group,) = (partition.group for partition in plan.partitions if partition.group)
    return group


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("kind", COUNTS)
def test_each_architecture_has_its_candidates_and_all_assemble(kind, architecture):
    gpu, group = ARCHITECTURES[architecture], group_of(kind, 16, 8192, 8192)
    variants = MatmulVariants(group, gpu)
    *ours, library = variants.candidates(GuardBuilder({}))
    assert (len(ours), library, ours[0]) == (COUNTS[kind][architecture], LIBRARY, variants.choose(GuardBuilder({})))
    assert sum("split-K 1" not in variant.label for variant in ours) >= 4
    assert any(variant.kernel.cluster > 1 for variant in ours) == (architecture == "sm_90")
    for variant in ours:
        ptx = compile_ptx(variant.kernel, gpu.capability)
        assert f".target {architecture}" in ptx and "cp.async" in ptx and ("mma.sp" in ptx) == (kind == "2:4")
        cubin, log = pipeline.assemble(ptx, variant.kernel, gpu.capability)
        declared = sum(map(int, re.findall(r"(\d+) bytes smem", log)))
        assert cubin.startswith(b"\x7fELF") and " 0 bytes spill stores" in log, (variant.label, log)
        assert 0 < declared + variant.kernel.dynamic_shared_bytes <= gpu.block_shared_bytes, variant.label


def assert_assembles_at_full_speed(variant):
    """The assembler has notes numbered C75xx for a `wgmma` that it serialises, and a `setmaxnreg` that it ignores."""
    cubin, log = pipeline.assemble(compile_ptx(variant.kernel, (9, 0)), variant.kernel, (9, 0))
    assert cubin.startswith(b"\x7fELF") and " 0 bytes spill stores" in log and "(C75" not in log, (variant.label, log)


def with_wgmma(kind, rows, architecture="sm_90"):
    group = group_of(kind, rows, 8192, 8192)
    *ours, _ = MatmulVariants(group, ARCHITECTURES[architecture]).candidates(GuardBuilder({}))
    return [variant for variant in ours if variant.maps], ours


@pytest.mark.parametrize("kind", WGMMA_COUNTS)
def test_only_sm_90_has_candidates_with_wgmma_and_the_rule_takes_one(kind):
    found, ours = with_wgmma(kind, 128)
    assert (len(found), len(ours)) == WGMMA_COUNTS[kind] and ours[: len(found)] == found
    assert not with_wgmma(kind, 128, "sm_80")[0]


@pytest.mark.parametrize(
    ("sizes", "route"),
    [
        ((32, 8192, 8192), "warps"),
        ((33, 8192, 8192), "wgmma"),
        ((512, 8192, 8192), "wgmma"),
        ((128, 1024, 4096), "warps"),
        ((256, 1024, 1024), LIBRARY.label),
    ],
    ids=str,
)
def test_the_rule_takes_wgmma_for_enough_rows_and_work(sizes, route):
    group = group_of("int8", *sizes)
    assert route in MatmulVariants(group, ARCHITECTURES["sm_90"]).choose(GuardBuilder({})).label


def test_the_assembler_keeps_wgmma_in_flight_and_moves_registers():
    assert_assembles_at_full_speed(next(v for v in with_wgmma("int4", 256)[0] if "grow_registers(" in v.kernel.source))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [32, 128, 384])
@pytest.mark.parametrize("kind", ["int8", "turned int8", "int4"])
def test_every_candidate_with_wgmma_assembles_at_full_speed(kind, rows):
    for variant in with_wgmma(kind, rows)[0]:
        assert_assembles_at_full_speed(variant)


@pytest.mark.parametrize("gpu", ARCHITECTURES.values(), ids=ARCHITECTURES)
@pytest.mark.parametrize("kind", WEIGHTS)
def test_the_rule_has_a_kernel_that_fits_at_any_size(kind, gpu):
    work = read_work(group_of(kind, 16, 8192, 8192))
    for m in (1, 8, 16, 32, 64, 512):
        for n, k in ((1, 1), (100, 300), (1024, 28672), (8192, 8192), (128256, 4096)):
            refusals = candidates.candidates(work, (m, n, k), gpu)
            assert refusals[candidates.by_rule(work, (m, n, k), gpu)] is None
            assert all(shape.stages >= 2 for shape in refusals)
            for shape, refusal in refusals.items():
                assert bool(refusal) == (shared_bytes_needed(work, shape) >= gpu.block_shared_bytes)


def each_candidate(fn, args):
    """Each candidate's label, and the compiled function with that candidate in place of the rule's choice."""
    ran = []
    torch.compile(fn, backend=logging_backend(ran), dynamic=False, fullgraph=True)(*args)
    program = ran[0].lowered.program
    (launch,) = (step for step in program.steps if isinstance(step, Launch))
    shapes = {node.name: node.layout.sizes for node in ran[0].plan.graph.arguments}
    order = [[tuple(t.shape) for t in args].index(shape) for shape in shapes.values()]
    specialized = ran[0].lowered.specializer.specialize(launch, {}, True)
    offered = specialized.specializations[0].candidates
    if args[0].is_cuda:
        cubins.compile_together([variant.kernel for variant in offered[:-1]], torch.cuda.get_device_capability())
    for candidate in offered:
        forced = replace(specialized, specializations=(Specialization((), candidate),))
        steps = tuple(forced if step is launch else step for step in program.steps)
        run = Executable(replace(program, steps=steps), Options(strict=True)).run
        yield candidate.label, lambda *args, run=run: run([args[k] for k in order])[0]


def extreme(x, weight, kind):
    """Rows whose results are nearly the largest or the least, rows of zeros, and rows with infinity or NaN."""
    limits, largest = torch.finfo(x.dtype), F.linear(x.double(), weight.double()).abs().max().item()
    huge, tiny = limits.max / largest / 4, 2.0**-22 if x.dtype is torch.float16 else 2.0**-100
    x = x * x.new_tensor([huge, tiny, 0.0, 1.0]).repeat(len(x))[: len(x), None]
    if kind != "2:4" and len(x) > 4:  # Sparse tensor cores skip what a pruned position meets.
        x[3, -1], x[4, 0] = torch.inf, torch.nan
    return x


GPU_ONLY = functools.partial(pytest.param, marks=pytest.mark.gpu)


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize(
    ("device", "dtype", "sizes"),
    [
        pytest.param("cpu", torch.bfloat16, (11, 70, 1100), marks=pytest.mark.slow),
        GPU_ONLY("cuda", torch.bfloat16, (13, 1001, 4352)),
        GPU_ONLY("cuda", torch.float16, (5, 4099, 2222)),
        GPU_ONLY("cuda", torch.bfloat16, (77, 528, 3008)),
    ],
    ids=str,
)
def test_every_candidate_is_as_close_to_float64_as_eager(kind, device, dtype, sizes):
    x, *stored = exact_operands(kind, *sizes, device, dtype)
    stored = [t * torch.rand_like(t) if t.is_floating_point() else t for t in stored]
    weight, trials = WEIGHTS[kind](x, *stored), []
    for given in (x := torch.randn_like(x), extreme(x, weight, kind)):
        trials.append((given, F.linear(given, weight), F.linear(given.double(), weight.double())))
    found = dict(each_candidate(layer(kind), (x, *stored)))
    assert len(found) > 5 and any("split-K 2" in label for label in found)
    del found[LIBRARY.label]
    for label, fn in found.items():
        for given, eagers, exact in trials:
            ours, is_finite = fn(given, *stored), exact.isfinite()
            torch.testing.assert_close(ours[~is_finite].double(), exact[~is_finite], equal_nan=True)
            error, eagers_error = ((t - exact).where(is_finite, 0).norm(dim=1) for t in (ours, eagers))
            assert (error <= 1.05 * eagers_error).all(), (label, error / eagers_error)


def tuned(device, kind="int8", rows=4):
    args = exact_operands(kind, rows, 64, 1024, device)
    report = fxfuser.explain(layer(kind), *args)
    assert torch.equal(torch.compile(layer(kind), backend="fxfuser", dynamic=False)(*args), layer(kind)(*args))
    (partition,) = (partition for partition in report.partitions if partition.candidates)
    return report, partition


@pytest.mark.filterwarnings("error::fxfuser.ModeWarning")
@pytest.mark.parametrize("kind", ["int8", "2:4"])
@pytest.mark.slow
def test_the_library_route_is_a_candidate_and_the_result_is_kept(device, tuning_runs, kind):
    report, partition = tuned(device, kind)
    timed = [candidate for candidate in partition.candidates if candidate.microseconds]
    assert tuning_runs == [len(timed)] and len(timed) > 8
    assert (timed[0].name, timed[0].is_chosen) == (LIBRARY.label, True)
    assert report.fallbacks == ["aten.mm.default"] and len(report.kernels) == 1
    assert all(f"{candidate.microseconds:.1f} µs: {candidate.name}" in str(report) for candidate in timed)
    tuning._results.clear()
    assert tuned(device, kind)[1].candidates == partition.candidates and len(tuning_runs) == 1


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("sums = mma(", "sums = 2 * mma(", "its results differ from those of the library route"),
        ("sums = mma(", "sums = no_such_primitive(", "it failed with"),
    ],
)
def test_a_planted_failure_is_dropped_and_reported(device, tuning_runs, monkeypatch, old, new, reason):
    real = MatmulVariants.candidates

    def spoilt(self, values):
        first, second, last = real(self, values)[:3]
        kernel = replace(last.kernel, source=last.kernel.source.replace(old, new))
        return [first, LIBRARY, second, replace(last, kernel=kernel)]

    monkeypatch.setattr(MatmulVariants, "candidates", spoilt)
    with pytest.warns(fxfuser.ModeWarning, match=reason):
        report, partition = tuned(device)
    dropped, (winner,) = partition.candidates[-1], (c for c in partition.candidates if c.is_chosen)
    assert tuning_runs == [3] and reason in dropped.refusal and f"refused: {dropped.name}: {reason}" in str(report)
    assert winner.name in report.kernels[0].source and not report.fallbacks


@pytest.mark.parametrize(
    ("count", "gap", "is_dropped"), [(2, 1, False), (2, 2, True), (8, 1, True)], ids=["rounding", "far", "many"]
)
def test_a_few_requantized_results_may_round_apart(device, tuning_runs, monkeypatch, count, gap, is_dropped):
    real, run_afresh = MatmulVariants.candidates, tuning._Trial.run_afresh
    runs = []

    def with_the_standard_shifted(trial, runner):
        run_afresh(trial, runner)
        if not runs:
            trial.written[0][:count] += gap
        runs.append(runner)

    monkeypatch.setattr(MatmulVariants, "candidates", lambda *args: [real(*args)[0], LIBRARY])
    monkeypatch.setattr(tuning._Trial, "run_afresh", with_the_standard_shifted)
    fn = lambda x, w: (layer("int8")(x, w) / 256).round().clamp(-100, 100).to(torch.int8)  # noqa: E731
    with warnings.catch_warnings(action="ignore", category=fxfuser.ModeWarning):
        report = fxfuser.explain(fn, *exact_operands("int8", 4, 64, 1024, device))
    assert tuning_runs == [2 - is_dropped] and ("its results differ" in str(report)) == is_dropped


def test_explain_gives_the_rules_choice_and_each_refusal(monkeypatch, tmp_path):
    plan_for(monkeypatch, ARCHITECTURES["sm_86"])
    report = fxfuser.explain(layer("int8"), *exact_operands("int8", 16, 2048, 4096, "cpu"))
    (listed,) = (partition.candidates for partition in report.partitions if partition.candidates)
    (chosen,) = (candidate.name for candidate in listed if candidate.is_chosen)
    assert chosen in report.kernels[0].source and re.search(rf"by rule, of \d+ candidates: {chosen}", str(report))
    assert re.fullmatch(r"it needs 1\d\d KiB of shared memory, and a block of sm_86 has 99 KiB", listed[-1].refusal)
    report.save(tmp_path / "plan.html")
    assert "by rule, of" in (tmp_path / "plan.html").read_text()
