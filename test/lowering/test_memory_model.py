"""Kernels keep to the PTX memory model: where their fences stand, and which loads may be non-coherent."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fxfuser import KernelFault
from fxfuser.core.options import Options
from fxfuser.distributed import kernels as tile_kernels
from fxfuser.language.target import Target
from fxfuser.lowering import program
from fxfuser.lowering.schedules.configuration import Configuration
from fxfuser.partition import in_place_reuse
from fxfuser.runtime.gpu.compile.numba_binding import compile_ptx

from matmul_support import exact_operands, force, layer
from support import check, plan_for, plant, run_compiled, trace, whole_numbers
from target_support import lowered_for

MATRIX = (1024, 1024)
# Each use of tickets, with its arguments.
HAND_OVERS = {
    "full": (lambda x: x.sum(), lambda: [torch.ones(70_000)]),
    "row_and_column": (lambda x: (x * x.sum(1, keepdim=True), x.sum(0)), lambda: [torch.ones(MATRIX)]),
    "matmul": (layer("int8"), lambda: exact_operands("int8", 3, 32, 1024, "cpu")),
}
# Each swaps one fence with its barrier, and has all threads fence.
MISPLACED_FENCES = {
    "release": (r"barrier\(\)(\n *)fence\(.*\)", r"fence(thread == thread)\1barrier()"),
    "acquire": (
        r"fence\((?:has_last_ticket|thread == 0)\)\n( *(?:if block_any.*:|barrier\(\)))(\n *)",
        r"pass\n\1\2fence(thread == thread)\2",
    ),
}


@pytest.fixture
def with_tickets(monkeypatch):
    plan_for(monkeypatch, Target(multiprocessors=20))
    force(monkeypatch, Configuration(8, 32, 256, 2, 2, 2, 4))


@pytest.mark.parametrize("side", MISPLACED_FENCES)
@pytest.mark.parametrize("name", HAND_OVERS)
def test_a_fence_on_the_wrong_side_of_its_barrier_is_a_race(with_tickets, monkeypatch, name, side):
    fn, arguments = HAND_OVERS[name]
    plant(monkeypatch, *MISPLACED_FENCES[side])
    with pytest.raises(KernelFault, match="race: load of"):
        run_compiled(fn, *arguments())


@pytest.mark.parametrize("name", HAND_OVERS)
def test_one_thread_fences_between_the_barriers_and_scratch_is_read_coherently(with_tickets, monkeypatch, name):
    fn, arguments = HAND_OVERS[name]
    graph = trace(fn, *((tuple(t.shape), t.dtype) for t in arguments()))
    (launch,) = lowered_for(monkeypatch, Target(multiprocessors=20), graph).launches.values()
    kernel = launch.general.choice.kernel
    ptx = compile_ptx(kernel, (9, 0))
    steps = " ".join(re.findall(r"\bbar(?=(?:rier)?\.)|fence|atom|ld\.relaxed", ptx))
    assert kernel.name.startswith(name) and ptx.count("@live fence.acq_rel.gpu") == ptx.count("fence") == 2
    assert ("bar fence atom bar ld.relaxed fence bar" if "column" in name else "bar fence atom fence bar") in steps
    after_the_ticket = ptx.rpartition("atom.")[2]
    assert "ld.global.cg" in after_the_ticket and "ld.global.nc" not in after_the_ticket


def global_accesses(kernel):
    """The kinds of a kernel's loads and stores of global memory, in order."""
    return re.findall(r"\b(ld\.global(?:\.nc|\.cg)?|st\.global)\b", compile_ptx(kernel, (9, 0)))


def only_variants(report):
    (graph,) = report._graphs
    (launch,) = graph.compiled.lowered.launches.values()
    return graph.compiled.lowered.specializer.variants_of(launch)


def last_kernel(monkeypatch, fn, *shapes):
    *_, launch = lowered_for(monkeypatch, Target(), trace(fn, *shapes)).launches.values()
    return launch.general.choice.kernel


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x.mul_(2),
        lambda x, y: x[:8].add_(x[8:]),
        lambda x, y: x.sub_(x.amax(1, keepdim=True)),
        lambda x, y: torch._foreach_mul_([x, y], 2),
    ],
    ids=["pointwise", "from its other half", "row", "foreach"],
)
def test_a_tensor_that_is_updated_in_place_is_read_coherently(fn):
    kernel = only_variants(check(fn, torch.randn(16, 64), torch.randn(16, 64))).general.kernel
    assert set(global_accesses(kernel)) == {"ld.global.cg", "st.global"}


OVERWRITING = {
    "pointwise": lambda y, x: (y + x).relu(),
    "row": lambda y, x: y - x.amax(1, keepdim=True),
    "transpose": lambda y, x: y + x.t(),
}


@pytest.mark.parametrize("name", OVERWRITING)
def test_only_the_operand_that_a_result_overwrites_loses_the_read_only_path(monkeypatch, name):
    reusing = last_kernel(monkeypatch, lambda x: OVERWRITING[name](x @ x, x) @ x, MATRIX)
    monkeypatch.setattr(program, "find_in_place_reuse", lambda plan: {})
    apart = last_kernel(monkeypatch, lambda x: OVERWRITING[name](x @ x, x) @ x, MATRIX)
    assert reusing.name.startswith(name) and reusing.source == apart.source
    accesses, before = global_accesses(reusing), global_accesses(apart)
    assert accesses.count("ld.global") == accesses.count("ld.global.nc") == before.count("ld.global.nc") / 2
    # The assembler may not move such a load ahead of a store, so it must be there already.
    assert "ld.global" not in accesses[accesses.index("st.global") :]


@pytest.mark.parametrize("length", [16_384, 20_001])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loop_loads_what_it_overwrites_one_iteration_early(device, monkeypatch, length, dynamic):
    def fn(a, b, x):
        return (a @ b - x.amax(1, keepdim=True)).relu() @ b.t()

    monkeypatch.setattr(in_place_reuse, "_LEAST_BYTES", 0)
    monkeypatch.setenv("FXFUSER_DISABLE", "pad_matmuls")
    plan_for(monkeypatch, Target(2, 1))
    args = [whole_numbers(*shape, device=device) for shape in ((5, 4), (4, length), (5, length))]
    (kernel,) = check(fn, *args, dynamic=dynamic, fallbacks=["aten.mm.default"], rtol=0, atol=0).kernels
    assert re.search(r"for start.*\n(.*\n)*? +next_x\w* = load\(.*\n(.*\n)*? +store\(out0", kernel.source), (
        kernel.source
    )


def residual_layer(x, w, square):
    return (F.linear(x, w.to(x.dtype)) + x @ square) @ square


@pytest.mark.parametrize("rows", [8, 130], ids=["our matmul", "the library route"])
def test_a_matmuls_epilogue_may_overwrite_its_residual(device, monkeypatch, rows):
    monkeypatch.setattr(in_place_reuse, "_LEAST_BYTES", 0)
    x, w = exact_operands("int8", rows, 32, 32, device)
    square = torch.eye(32, device=device, dtype=x.dtype)
    variants = only_variants(check(residual_layer, x, w, square, fallbacks=["aten.mm.default"], rtol=0, atol=0))
    kernel = (variants.library_work({})[0][-1] if rows > 128 else variants.general).kernel
    assert "ld.global" in global_accesses(kernel)


def test_a_tile_reduction_may_write_over_one_of_its_tiles():
    form = tile_kernels.Form("sum", torch.float32, torch.device("cpu"), 4, ((1,), (1,)), (0,), ("size0",))
    (launch,) = tile_kernels.compile_graph(tile_kernels._module(form), Options(strict=True)).lowered.launches.values()
    assert set(global_accesses(launch.general.choice.kernel)) == {"ld.global", "st.global"}


def test_an_argument_on_the_storage_of_an_updated_one_is_read_coherently(device):
    memory, other = whole_numbers(2, 64, device=device), whole_numbers(64, device=device)
    expected = memory[0] + memory[1] * other
    _, report = run_compiled(lambda a, b, c: a.add_(b * c), memory[0], memory[1], other)
    assert torch.equal(memory[0], expected)
    assert {"ld.global", "ld.global.nc", "ld.global.cg"} < set(global_accesses(only_variants(report).general.kernel))


def test_the_bounds_check_reads_its_own_memory_coherently():
    kernel = only_variants(check(lambda x: x.mul_(2), torch.ones(64))).general.kernel
    assert set(global_accesses(replace(kernel, checks_bounds=True))) == {"ld.global", "ld.global.cg", "st.global"}


def test_the_emulator_refuses_an_alias_that_the_kernel_does_not_know_of(monkeypatch):
    monkeypatch.setattr(in_place_reuse, "_LEAST_BYTES", 0)
    monkeypatch.setattr(program._Lowering, "_aliased", lambda *_: frozenset())
    with pytest.raises(KernelFault, match="in0 is read-only, but is the same memory as out0"):
        run_compiled(lambda x: (x @ x).relu() @ x, torch.ones(8, 8))
