"""The scatter schedule: every element arrives, and few of them as atomics on global memory."""

import pytest
import torch
import torch.nn.functional as F

import fxfuser
from fxfuser.language.target import Target
from fxfuser.lowering.kernel import lower_kernel
from fxfuser.lowering.schedules import lookups
from fxfuser.runtime.emulator import EmulatedKernel
from fxfuser.runtime.emulator.memory import Memory
from fxfuser.runtime.gpu.compile.numba_binding import compile_ptx

from support import check, check_calls, handwritten, kernels_of, plan_for, plan_of, run_compiled, whole_numbers

EXACT = {"rtol": 0, "atol": 0}
# Few enough threads that each walks down many rows.
SMALL_GPU = Target(multiprocessors=1)


def skewed(places, count, device):
    """Half go to one place, a quarter to another, and the rest anywhere."""
    draws = torch.rand(count, device=device)
    return torch.randint(places, (count,), device=device).where(draws > 0.75, (draws > 0.5) * (places - 1))


def add_rows(x, index, rows):
    return x.index_add(0, index, rows)


def scatter_kernel(report):
    (kernel,) = (kernel for kernel in report.kernels if "# scatter:" in kernel.source)
    return kernel


@pytest.mark.parametrize("target", [SMALL_GPU, SMALL_GPU._replace(capability=(8, 0))], ids=["vectors", "elements"])
@pytest.mark.parametrize(("places", "width"), [(5, 12), (3000, 12), (40_000, 1), (3000, 7), (3000, 6), (9, 2100)])
def test_skewed_rows_of_any_width(device, monkeypatch, target, places, width):
    plan_for(monkeypatch, target)
    count = 30_000 // width + 1
    x, rows = whole_numbers(places, width, device=device), whole_numbers(count, width, device=device)
    report = check(add_rows, x, skewed(places, count, device), rows, **EXACT)
    assert ("claim(" in scatter_kernel(report).source) == (places * width > 10_000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64], ids=str)
def test_every_kind_beside_a_plain_store(device, monkeypatch, dtype):
    plan_for(monkeypatch, SMALL_GPU)

    def fn(large, small, index, values):
        signs = values.sign() + (values == 0)
        results = [large.scatter_reduce(0, index, values, kind) for kind in ("sum", "amax")]
        results += [small.scatter_reduce(0, index % 7, *given) for given in ((values, "amin"), (signs, "prod"))]
        return results, values + index

    large, small, values = (whole_numbers(n, device=device, dtype=dtype) for n in (20_000, 7, 9001))
    if dtype.is_floating_point:
        values[5] = torch.nan
    report = check(fn, large, small, skewed(20_000, 9001, device), values, **EXACT)
    assert scatter_kernel(report).source.count("held_place = ") == 2


def test_symbolic_sizes_and_gradients(device):
    calls = [
        (whole_numbers(rows, width, device=device).requires_grad_(), skewed(rows, count, device))
        for rows, width, count in ((40, 32, 2100), (700, 33, 2500), (3, 2, 5))
    ]
    assert scatter_kernel(check_calls(lambda table, picks: table[picks].sum(1), calls, rtol=1e-4, atol=1e-4))


def test_a_place_that_nothing_reaches_keeps_its_bits(device):
    x = torch.tensor([-0.0, -0.0, -0.0, 1e-42], device=device)
    index = torch.arange(6000, device=device) % 2
    result, report = run_compiled(add_rows, x, index, torch.where(index == 0, 0.0, -0.0))
    assert scatter_kernel(report) and result.signbit().tolist() == [False, True, True, False] and result[3] == x[3]


def test_totals_are_closer_to_float64_than_a_running_sum(device):
    x, index = torch.zeros(3, 4, device=device), skewed(3, 20_000, device)
    rows = torch.rand(20_000, 4, device=device)
    exact = add_rows(x.double(), index, rows.double())
    ours, eagers = (
        (t - exact).abs().max() for t in (run_compiled(add_rows, x, index, rows)[0], add_rows(x, index, rows))
    )
    assert ours <= eagers


@pytest.mark.parametrize("places", [32, 5000], ids=["small", "known only from the data"])
def test_a_popular_place_gets_a_few_atomics_from_each_block(monkeypatch, places):
    plan_for(monkeypatch, SMALL_GPU)
    hits, real = [], Memory.scatter

    def counting(memory, kind, access, values):
        hits.append(0 if memory.type.shared else int((access.elements == 0).sum()))
        real(memory, kind, access, values)

    monkeypatch.setattr(Memory, "scatter", counting)
    check(add_rows, torch.zeros(places, 16), skewed(places, 8000, "cpu"), torch.ones(8000, 16))
    assert 0 < sum(hits) <= 16


def test_a_reduction_leaves_a_contended_scatter_to_a_kernel_of_its_own():
    def names(places):
        shapes = (places, 12), ((1 << 18,), torch.int64), (16, 1 << 18, 12)
        kernels = kernels_of(lambda x, index, rows: x.index_add(0, index, rows.sum(0)), *shapes)
        return [each.schedules[0].name for each in kernels if "scatter(" in each.kernel.source]

    assert names(32) == ["scatter"] and names(1 << 18) == ["column"]


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_atomics_take_whole_vectors_or_adjoin_across_the_warp(capability):
    *_, last = plan_of(add_rows, (50_000, 128), ((8192,), torch.int64), (8192, 128)).partitions
    lowered = lower_kernel(last.group, Target(capability=capability))
    ptx, has_vectors = compile_ptx(lowered.kernel, capability), capability >= (9, 0)
    assert ("red.global.add.v4.f32" in ptx, "red.global.add.f32" in ptx) == (has_vectors, not has_vectors)
    assert lowered.schedules[0].vector.width == (4 if has_vectors else 1)


def test_a_bad_index_is_reported(device):
    compiled = torch.compile(add_rows, backend="fxfuser", options={"check_bounds": True})
    index = skewed(4000, 3000, device)
    index[2999] = 4000
    with pytest.raises(IndexError, match="out of range for a dimension of size 4000"):
        compiled(torch.zeros(4000, 4, device=device), index, torch.ones(3000, 4, device=device))


def test_a_large_table_is_walked_one_slice_of_columns_at_a_time(device, monkeypatch):
    monkeypatch.setattr(lookups, "_CACHED_BYTES", 1 << 13)

    def fn(h, g, source, target):
        messages = torch.zeros_like(h).index_add(0, target, h[source])
        return messages, (messages[target] * g[source]).sum(-1)

    tables, edges = whole_numbers(2, 20, 4, 32, device=device), torch.randint(20, (2, 150), device=device)
    _, scatter, reduction = check(fn, *map(torch.clone, (*tables, *edges)), **EXACT).kernels
    assert "i // 4800 * 32" in scatter.source and "row // 150 * 32" in reduction.source


@pytest.mark.parametrize(("fn", "count"), [(lambda a, b, i: (a * b)[i], 2), (lambda a, b, i: (a * 2)[i], 1)])
def test_a_lookup_gathers_from_one_large_tensor_and_not_from_its_two_operands(fn, count):
    assert len(kernels_of(fn, (200_000, 128), (200_000, 128), ((3_000_000,), torch.int64))) == count


def test_position_bias(device):
    def fn(table, buckets, scores):
        return scores + F.embedding(buckets, table).permute(2, 0, 1)

    steps = torch.arange(40, device=device)
    table, scores = whole_numbers(5, 4, device=device).requires_grad_(), whole_numbers(6, 4, 40, 40, device=device)
    calls = [(table, (steps[:, None] - steps).clamp(-2, 2) + 2, scores)]
    check_calls(fn, calls, dynamic=False, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ('scatter("sum", totals, thread, f32(1))', "scatter of uninitialised"),
        ('store(totals, thread, f32(0))\nscatter("sum", totals, 31 - thread, f32(1))', "race: scatter of"),
        (
            'store(totals, thread, f32(0))\nbarrier()\nscatter("sum", totals, thread, f32(1))\nload(totals, thread)',
            "race: load of",
        ),
    ],
    ids=["uninitialised", "no barrier before", "no barrier after"],
)
def test_the_emulator_checks_scatters_to_shared_memory(body, problem):
    kernel, blocks, buffers = handwritten(f'totals = shared("f32", 32)\n{body}', out=torch.zeros(1))
    with pytest.raises(fxfuser.KernelFault, match=problem):
        EmulatedKernel(kernel)(blocks, buffers)
