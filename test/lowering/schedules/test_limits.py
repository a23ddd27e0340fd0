"""Work that is too large for one kernel is split, and no launch is one that the driver would refuse."""

import functools
import operator
import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxfuser.compiler import plan_graph
from fxfuser.core.options import Options
from fxfuser.core.sizes import evaluate, free_symbols
from fxfuser.language.primitives import TableType
from fxfuser.language.target import Target
from fxfuser.lowering.schedules import limits
from fxfuser.lowering.variants import Variants, sizes_of

from support import assert_schedule, check, check_calls, kernels_of, run_compiled, whole_numbers

CAPABILITY = (9, 0)


def argument_bytes(kernel):
    return 8 * sum(p.type.length if isinstance(p.type, TableType) else 1 for p in kernel.parameters)


def assembled(kernel):
    """The bytes that the real assembler spills for a thread, and those of shared memory that it declares."""
    from fxfuser.runtime.gpu.compile import pipeline
    from fxfuser.runtime.gpu.compile.numba_binding import compile_ptx

    log = pipeline.assemble(compile_ptx(kernel, CAPABILITY), kernel, CAPABILITY)[1]
    return [sum(map(int, re.findall(rf"(\d+) bytes {what}", log))) for what in ("spill stores", "smem")]


def reasons(report):
    return "\n".join(reason for partition in report.partitions for reason in partition.reasons)


def total(tensors):
    return functools.reduce(operator.add, tensors)


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_a_long_join_is_one_call_between_our_kernels(device, join):
    def fn(x):
        return join([x * k for k in range(40)], 1).cumsum(1)

    report = check(fn, whole_numbers(6, 12, device=device), fallbacks=[f"aten.{join.__name__}.default"])
    assert "it joins more than 32 tensors" in reasons(report) and len(report.kernels) > 1


@pytest.mark.slow
def test_foreach_over_thousands_fills_the_room_for_arguments_and_no_more():
    kernels = kernels_of(lambda *tensors: torch._foreach_neg(tensors), *[(4,)] * 2048)
    assert len(kernels) == 2 and 28_000 < max(argument_bytes(k.kernel) for k in kernels) <= 32_764 - 64


def test_many_tensors_and_numbers(device):
    def fn(*arguments):
        tensors, numbers = arguments[:195], arguments[195:]
        terms = zip(tensors[::3], tensors[1::3], tensors[2::3], numbers, strict=True)
        return [torch.addcmul(a, b, c, value=number) for a, b, c, number in terms]

    tensors = [whole_numbers(1, device=device) for _ in range(195)]
    report = check(fn, *tensors, *range(2, 67), dynamic=True, kernels=2)
    assert "more than 256 tensors" in reasons(report)
    assert len(report.partitions[0].lowered.kernel.parameters) == 256 + 64


def test_many_loops(device):
    report = check(lambda x: [x[:length] * 2 for length in range(2, 42)], torch.randn(50, device=device), kernels=3)
    assert "more than 16 loops" in reasons(report)


def test_symbolic_sizes_count_as_arguments(device, monkeypatch):
    def fn(*tensors):
        return total(x[:2, :2, :2] for x in tensors)

    monkeypatch.setattr(limits, "MOST_ARGUMENT_BYTES", 400)
    tensors = [whole_numbers(3, 4 + 2 * k, 5 + 2 * k, device=device) for k in range(8)]
    report = check(fn, *tensors, dynamic=True)
    assert "arguments would take more than 400 bytes" in reasons(report)
    assert all(argument_bytes(p.lowered.kernel) <= 400 for p in report.partitions if p.kernel)


def scaled_by_their_row_sums(*tensors):
    scale = total(tensors).sum(1, keepdim=True)
    return [x * scale for x in tensors]


def summed_then_multiplied(*tensors):
    return functools.reduce(operator.mul, reversed(tensors), total(tensors))


def with_column_sums(*tensors):
    return scaled_by_their_row_sums(*tensors), total(tensors).sum(0)


CROWDED = {
    "row": (scaled_by_their_row_sums, [(4096, 2048)] * 20),
    "row of a large block": (scaled_by_their_row_sums, [(256, 8192)] * 10),
    "row and column": (with_column_sums, [(4096, 4096)] * 20),
    "transpose": (lambda y, *rest: summed_then_multiplied(y.t(), *rest) + rest[0], [(2048, 2048)] * 40),
    "updates": (lambda *tensors: [x.copy_(x * 2) for x in tensors][:1], [(1 << 24,)] * 64),
}


@pytest.mark.parametrize("name", CROWDED)
@pytest.mark.slow
def test_a_group_whose_values_would_spill_is_cut(name):
    """As one kernel, each of these spills from 250 to 720 bytes for each thread."""
    kernels = kernels_of(CROWDED[name][0], *CROWDED[name][1])
    assert len(kernels) > 1 and assembled(kernels[0].kernel)[0] <= 8


def test_a_group_that_is_cut_for_its_registers_is_right(device):
    report = check(summed_then_multiplied, *(torch.rand(64, device=device) + 0.5 for _ in range(64)), kernels=2)
    assert "would not fit in a thread's 255 registers" in reasons(report)


def test_a_long_chain_needs_few_registers_and_stays_whole():
    (kernel,) = kernels_of(lambda *tensors: total(tensors).sum(1), *[(4096, 2048)] * 40)
    assert assembled(kernel.kernel)[0] == 0


@pytest.mark.slow
def test_many_reductions_stay_within_shared_memory(device):
    def fn(x):
        return [(x * k).sum(0) for k in range(2, 26)]

    kernels = kernels_of(fn, (4096, 4096), dtype=torch.bfloat16)
    spilled, shared = assembled(kernels[0].kernel)
    assert len(kernels) == 2 and spilled == 0 and 32 << 10 < shared <= 48 << 10
    report = check(fn, whole_numbers(256, 64, device=device, dtype=torch.float64))
    assert "too much shared memory" in reasons(report)


HUGE = {
    "rows": (lambda x, y: (x[:, None] * y).amax(1), [(2**32,), (4096,)]),
    "clusters": (lambda x: x.softmax(1), [(2**29, 1 << 17)]),
    "scatter": (lambda x, y: x.scatter_add(0, y.long().expand(2**48), y.expand(2**48)), [(8,), (1,)]),
}


@pytest.mark.parametrize("name", HUGE)
def test_no_launch_has_more_blocks_than_a_grid(name):
    from fxfuser.runtime.gpu.compile.cubins import compile_cubin

    lowered = kernels_of(HUGE[name][0], *HUGE[name][1])[-1]
    assert sum(schedule.blocks for schedule in lowered.schedules) >= 2**31 > lowered.variant.blocks
    assert lowered.variant.blocks % lowered.kernel.cluster == 0 and compile_cubin(lowered.kernel, CAPABILITY)


def test_nor_at_symbolic_sizes():
    graph = make_fx(lambda x, y: [HUGE["rows"][0](x, y)], tracing_mode="symbolic")(torch.ones(50), torch.ones(4096))
    (group,) = [
        partition.group for partition in plan_graph(graph, Options(strict=True))[0].partitions if partition.group
    ]
    variants = Variants(group, Target())
    for rows in (2**20, 2**31 - 1, 2**36):
        values = {s: rows if s.hint == 50 else s.hint for s in free_symbols(*sizes_of(group))}
        _, choice, candidates = variants.specialize(values, with_candidates=True)
        assert all(evaluate(variant.blocks, values) < 2**31 for variant in candidates)
        assert ("round" in choice.kernel.source) == (rows == 2**36)


IN_ROUNDS = {
    "pointwise": ("pointwise", (70, 1000), lambda x: x + 1),
    "transpose": ("transpose", (520, 300), lambda x: x.t().contiguous()),
    "row": ("row", (45, 2048), lambda x: x.softmax(1)),
    "cluster": ("row", (5, 40_000), lambda x: x.softmax(1)),
    "column": ("column", (64, 3000), lambda x: x.sum(0)),
    "row and column": ("row_and_column", (1024, 1024), lambda x: (x - x.sum(1, keepdim=True), x.sum(0))),
    "split scan": ("scan", (3, 60_000), lambda x: x.cumsum(1)),
    "several loops": ("scan", (45, 2048), lambda x: (x.cumsum(1), x[:, :1001] * 2, x[1:].sum())),
    "foreach": ("foreach", (20, 1500), lambda x: torch._foreach_mul(x.unbind(), 2)),
}


@pytest.mark.parametrize("name", IN_ROUNDS)
@pytest.mark.slow
def test_blocks_that_work_in_rounds_are_right(device, name, monkeypatch):
    schedule, shape, fn = IN_ROUNDS[name]
    monkeypatch.setattr(limits, "MOST_BLOCKS", 19)
    assert_schedule(check(fn, whole_numbers(*shape, device=device)), schedule, "The next round")


def test_symbolic_sizes_work_in_rounds_only_when_they_must(device, monkeypatch):
    monkeypatch.setattr(limits, "MOST_BLOCKS", 19)
    calls = [[whole_numbers(rows, 300, device=device)] for rows in (7, 301)]
    for count in (1, 2):
        (kernel,) = check_calls(lambda x: x.softmax(1), calls[:count]).kernels
        assert ("The next round" in kernel.source) == (count == 2)


@pytest.mark.gpu
def test_more_rows_than_a_grid_has_blocks():
    def fn(x, y, z):
        return ((x[:, None, None] + y[:, None]) ^ z).amax(2)

    x, y, z = (torch.randint(100, (n,), dtype=torch.uint8, device="cuda") for n in (2**16 + 1, 2**15, 8192))
    result, report = run_compiled(fn, x, y, z)
    assert_schedule(report, "row", "The next round")
    for rows in (slice(0, 1), slice(-2, None)):
        assert torch.equal(result[rows], fn(x[rows], y, z))
