"""DTensor programs on real ranks."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import fxfuser
from fxfuser.inspection.description import ShardReport

from rank_support import on_ranks
from sharded_support import Compiled, collective_names, mesh_of, sharded, steps

ROWS, COLUMNS, WHOLE, TERMS = Shard(0), Shard(1), Replicate(), Partial()
# Widths that divide evenly, unevenly, and that leave a shard empty.
WIDTHS = {2: [2, 6, 5, 1], 4: [4, 7, 5, 2]}
both_kinds_of_size = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def check_logical_size(dynamic, device):
    mesh, rank, count = mesh_of(device=device), dist.get_rank(), dist.get_world_size()

    def add_the_size(x):
        scattered = x.redistribute(mesh, [ROWS])
        return scattered + scattered.size(0)

    compiled, rows = Compiled(add_the_size, dynamic), []
    for width in WIDTHS[count]:
        term = torch.full((width, 3), 100.0 * (rank + 1), device=device)
        report = compiled.check(DTensor.from_local(term, mesh, [TERMS]))
        shard = compiled.actual.locals[0]
        assert torch.equal(shard, torch.full_like(shard, 100 * sum(range(count + 1)) + width))
        (collective,) = report.collectives
        assert "reduce_scatter" in collective.op
        if len(shard):
            last = [partition for partition in report.partitions if partition.kind != "meta"][-1]
            assert last.kernel and any(op.startswith("add") for op in last.ops), str(report)
        rows.append(len(shard))
    return rows


@both_kinds_of_size
@pytest.mark.parametrize("count", WIDTHS)
@pytest.mark.slow
def test_a_program_reads_the_logical_size_of_a_scattered_axis(count, dynamic, device):
    rows_of_last_rank = on_ranks(count, check_logical_size, dynamic, device, device=device)[-1]
    assert rows_of_last_rank == {2: [1, 3, 2, 0], 4: [1, 1, 0, 0]}[count]


def check_sizes_in_arithmetic(dynamic):
    def fn(x):
        local_rows = x.to_local().size(0)
        return x.mean(0).full_tensor() * 2, x * x.numel() / x.size(0), x.to_local() + local_rows

    compiled = Compiled(fn, dynamic)
    for rows in (7, 9) if dynamic else (5, 1):
        assert compiled.check(sharded(mesh_of(), [ROWS], rows, 2).requires_grad_()).kernels
    return len(compiled.graphs)


@both_kinds_of_size
@pytest.mark.slow
def test_means_and_gradients_count_the_whole_tensor_and_a_local_tensor_counts_itself(dynamic):
    assert on_ranks(2, check_sizes_in_arithmetic, dynamic) == [2 if dynamic else 4] * 2


def check_redistribution(moves, shape, dynamic, device):
    mesh = mesh_of(device=device)

    def fn(*xs):
        return [(x * 2).redistribute(mesh, [target]).tanh() for x, (_, target) in zip(xs, moves, strict=True)]

    compiled = Compiled(fn, dynamic)
    report = compiled.check(*(sharded(mesh, [source], *shape).requires_grad_() for source, _ in moves))
    assert report.kernels and len(report.collectives) == sum(compiled.actual.collectives) > 0
    return collective_names(report)


ALONG_ONE_AXIS = [(TERMS, WHOLE), *((a, b) for s in (ROWS, COLUMNS) for a, b in [(s, WHOLE), (WHOLE, s), (TERMS, s)])]
MOVES = {
    "even": (ALONG_ONE_AXIS, (4, 6), False),
    "uneven and empty": (ALONG_ONE_AXIS, (1, 5), False),
    "dynamic": ([(ROWS, WHOLE), (TERMS, COLUMNS)], (7, 5), True),
    "between axes": ([(ROWS, COLUMNS), (COLUMNS, ROWS)], (3, 4), False),
}


@pytest.mark.parametrize("name", MOVES)
@pytest.mark.slow
def test_redistribution_matches_eager_forward_and_backward(name, device):
    first, second = on_ranks(2, check_redistribution, *MOVES[name], device, device=device)
    assert first == second


def check_two_axes():
    mesh = mesh_of(2, 2)

    def fn(x, w):
        product = (x.sin() @ w).redistribute(mesh, [ROWS, WHOLE])
        return (F.gelu(product) / x.size(1)).sum(0).full_tensor() / x.size(0)

    x, w = sharded(mesh, [ROWS, COLUMNS], 5, 7), sharded(mesh, [WHOLE, ROWS], 7, 3)
    return collective_names(Compiled(fn).check(x.requires_grad_(), w.requires_grad_(), fallbacks=["aten.mm.default"]))


def test_a_mesh_of_two_axes():
    first, *others = on_ranks(4, check_two_axes)
    assert first[:2] == ["all_reduce"] * 2 and others == [first] * 3


def explained(dynamic, folder):
    mesh = mesh_of()

    def fn(x, w):
        y = (x * 2).redistribute(mesh, [ROWS])
        return (y + y.size(0)).relu(), w @ w

    x = sharded(mesh, [TERMS], 5, 4)
    if dynamic:
        torch._dynamo.maybe_mark_dynamic(x, 1)
    report = fxfuser.explain(fn, x, torch.ones(3, 3))
    report.save(folder / f"{dist.get_rank()}.html")
    assert steps(report) == ["kernel", "reduce_scatter_tensor", "mm", "wait_tensor", "kernel"]
    assert [partition.ops for partition in report.collectives[0].overlaps] == [["mm"]]
    return str(report), report.shards[-1]


def test_explain_shows_collectives_and_both_shapes(tmp_path):
    for rank, (text, last_shard) in enumerate(on_ranks(2, explained, False, tmp_path)):
        assert last_shard == ShardReport("relu", (3 - rank, 4), (5, 4), ("Shard(dim=0)",))
        assert f"relu [{3 - rank}, 4] [5, 4] Shard(dim=0)" in " ".join(text.split())
        assert "collective: _c10d_functional.reduce_scatter_tensor.default; waited for in" in text
        assert "collectives: 1, of which 1 with other work before the wait" in text
        page = (tmp_path / f"{rank}.html").read_text()
        assert f"float32[{3 - rank}, 4] of [5, 4]" in page and '"collective"' in page.partition('"role"')[2]


def test_explain_gives_a_symbolic_size_by_name(tmp_path):
    for rank, (_, shard) in enumerate(on_ranks(2, explained, True, tmp_path)):
        assert (shard.local_shape[0], shard.logical_shape[0]) == (3 - rank, 5)
        assert shard.logical_shape[1].startswith("s")


def run_the_example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/sharded.py"))["check_and_explain"]("cpu")


def test_the_example_gives_the_logical_size():
    assert all("kernel launches: 2" in plan for plan in on_ranks(2, run_the_example))
