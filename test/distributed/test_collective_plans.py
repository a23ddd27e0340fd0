"""Where the partitioner puts collectives and their waits. These trace fake tensors, and need no other process."""

import random

import pytest
import torch

from fxfuser.compiler import compile_graph
from fxfuser.core.options import Options
from fxfuser.inspection.report import Report
from fxfuser.lowering.overwriting import find_in_place_reuse
from fxfuser.partition.graph import Kind
from fxfuser.runtime import buffers
from fxfuser.runtime.program import Allocate, Call

from sharded_support import c10d, steps
from support import trace

SMALL, LARGE = (8, 8), (4096, 4096)
wait = c10d.wait_tensor


def summed(x):
    return wait(c10d.all_reduce(x, "sum", "group"))


def gathered(x):
    return wait(c10d.all_gather_into_tensor(x, 2, "group"))


def compiled(fn, *shapes):
    return compile_graph(trace(fn, *shapes), Options(strict=True))


def steps_of(fn, *shapes):
    return " ".join(steps(Report([compiled(fn, *shapes)]))).replace("_into_tensor", "").replace("_tensor", "")


@torch.library.custom_op("collective_plans::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


def test_compute_fuses_on_both_sides():
    plan = steps_of(lambda x: summed((x.sin() * 2).t().contiguous()).relu().softmax(1), SMALL)
    assert plan == "kernel all_reduce wait kernel"


@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_a_later_matmul_runs_before_the_wait(shape):
    assert steps_of(lambda x, w: summed(x).relu() + x @ w, shape, shape) == "all_reduce mm wait kernel"


@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_a_collective_goes_ahead_of_an_earlier_matmul(shape):
    def linear_backward(gradient, x, w):
        return gradient.t() @ x, summed(gradient @ w) * 2

    graph = compiled(linear_backward, shape, shape, shape)
    calls = [p.ops[0] for p in graph.plan.partitions if p.kind != "meta"]
    assert calls == ["mm_1", "all_reduce", "mm", "wait_tensor", "mul"]


def test_collectives_are_in_flight_together_and_share_their_kernels():
    plan = steps_of(lambda x, y: summed(x * 2).sin() + summed(y * 3), SMALL, SMALL)
    assert plan == "kernel all_reduce all_reduce wait wait kernel"


def test_the_work_behind_one_wait_overlaps_the_next_collective():
    plan = steps_of(lambda x, y, w: (summed(x) @ w, summed(y) @ w), SMALL, SMALL, SMALL)
    assert plan == "all_reduce all_reduce wait mm wait mm"


def test_a_collective_that_is_ready_does_not_pass_an_earlier_one():
    plan = steps_of(lambda x, y: (summed((x @ x).sin()), gathered(y)), SMALL, SMALL)
    assert plan == "mm kernel all_reduce all_gather wait wait"


def test_a_wait_is_a_barrier_for_unknown_code():
    assert steps_of(lambda x, y: (summed(x), opaque(y)), SMALL, SMALL) == "all_reduce wait opaque"


def test_equal_and_unused_collectives_all_stay():
    def fn(x):
        summed(x)
        c10d.all_reduce(x, "sum", "group")
        return summed(x) * summed(x)

    assert steps_of(fn, SMALL).count("all_reduce") == 4


def siblings(x, y):
    return summed(x.sin()) + 1, y.cos()


def test_small_siblings_share_a_launch():
    assert steps_of(siblings, SMALL, SMALL) == "kernel all_reduce wait kernel"


def test_a_large_sibling_gets_a_launch_of_its_own_and_the_report_says_why():
    graph = compiled(siblings, SMALL, LARGE)
    report = Report([graph])
    assert steps(report) == ["kernel", "all_reduce", "kernel", "wait_tensor", "kernel"]
    (overlapped,) = report.collectives[0].overlaps
    assert overlapped.ops == ["cos"] and "has a launch of its own, to overlap the collective in 1" in overlapped.reasons
    assert graph.plan.cost[:2] == (3, report.bytes_read + report.bytes_written)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: (summed(x.sin()) + 1, x.sum()),  # Apart, it would read `x` once more, and hide only that.
        lambda x, y: summed(x.sin()) + y.cos(),  # Its result would go through memory.
    ],
)
def test_no_kernel_is_split_at_the_price_of_its_traffic(fn):
    assert steps_of(fn, LARGE, LARGE) == "kernel all_reduce wait kernel"


def test_gathers_of_large_weights_run_one_layer_ahead():
    def layers(x, *shards):
        for shard in shards:
            x = x @ gathered(shard)
        return x

    plan = steps_of(layers, (8, 4096), *[(2048, 4096)] * 6).split()
    alive = [plan[:k].count("all_gather") - plan[:k].count("mm") for k in range(len(plan))]
    assert max(alive) == 2 and plan[:4] == ["all_gather", "all_gather", "wait", "mm"]


def test_large_operands_do_not_pile_up_in_flight():
    def gradients(x, *ys):
        return [wait(c10d.reduce_scatter_tensor(x.t() @ y, "sum", 8, "group")) for y in ys]

    plan = steps_of(gradients, *[(8, 4096)] * 9).split()
    in_flight = [plan[:k].count("reduce_scatter") - plan[:k].count("wait") for k in range(len(plan))]
    assert max(in_flight) <= 3 and plan[:3] == ["mm", "reduce_scatter", "mm"]


def test_an_operand_is_updated_only_after_the_wait():
    def fn(x, y):
        whole = gathered(x)
        x.copy_(y * 2)
        return whole

    def waits_too_late(x, y):
        whole = c10d.all_gather_into_tensor(x, 2, "group")
        x.copy_(y * 2)
        return wait(whole)

    assert steps_of(fn, SMALL, SMALL) == steps_of(waits_too_late, SMALL, SMALL) == "all_gather wait kernel"


def test_an_operand_in_flight_is_neither_recycled_nor_written_over():
    def fn(x, w, send):
        product = x @ w
        sent = send(product)
        return sent, (product.relu() @ w).sin() @ w

    def reuses_the_product(send):
        graph = compiled(lambda x, w: fn(x, w, send), LARGE, LARGE)
        taken = [step.recycles for step in graph.lowered.program.steps if isinstance(step, Allocate) and step.recycles]
        return "mm" in [old.result for old in taken] + [
            operand.name for operand in find_in_place_reuse(graph.plan).values()
        ]

    assert reuses_the_product(lambda product: []) and not reuses_the_product(gathered)


def test_a_result_in_flight_is_not_copied_to_its_traced_strides():
    graph = compiled(lambda x: wait(c10d.all_reduce(x, "sum", "group").t()) * 2, SMALL)
    calls = [step for step in graph.lowered.program.steps if isinstance(step, Call)]
    assert [step.result for step in calls if step.function is buffers.as_traced] == ["wait_tensor"]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_keep_every_order(seed):
    def program(*arguments):
        choose, values = random.Random(seed), list(arguments)
        moves = [summed, summed, torch.sin, torch.t, lambda x: x @ choose.choice(values), lambda x: x.softmax(0)]
        moves += [lambda x: x * choose.choice(values), lambda x: gathered(x)[::2]]
        for _ in range(20):
            values.append(choose.choice(moves)(choose.choice(values[-6:])))
        results = [value + 1 for value in choose.sample(values, 5)]
        arguments[0].copy_(values[-1] * 2)
        return results

    plan = compiled(program, *[LARGE if seed % 2 else SMALL] * 3).plan
    graph, order = plan.graph, [node for partition in plan.partitions for node in partition.nodes]
    assert [node for node in order if node in graph.collectives] == list(graph.collectives)
    for position, node in enumerate(order):
        before = set(order[:position])
        assert all(earlier in before for earlier in graph.predecessors.get(node, ()))
        if node.updates_in_place:
            readers = [c for c in graph.collectives if graph.arguments[0] in c.needs]
            assert all(before.issuperset(graph.collectives[reader]) for reader in readers)
        if node in graph.waits and not seed % 2:  # With memory to spare, only waits lie between it and what needs it.
            work = (n for p in plan.partitions[_number(plan, node) :] for n in [p] if p.kind != "meta")
            first = next((p for p in work if p.nodes[0] not in graph.waits), None)
            assert first is None or any(node in graph.predecessors[n] for n in first.nodes if n.kind is not Kind.VIEW)


def _number(plan, call):
    return next(number for number, partition in enumerate(plan.partitions) if call in partition.nodes)
