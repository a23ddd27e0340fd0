"""The emulator catches what would be undefined on a GPU."""

import pytest
import torch

from fxfuser import KernelFault
from fxfuser.runtime.emulator import EmulatedKernel, record_traffic

from support import handwritten


def run(body, **arguments):
    kernel, blocks, buffers = handwritten(body, **arguments)
    EmulatedKernel(kernel)(blocks, buffers)
    return buffers[-1]


def test_a_vector_load_past_the_end_is_caught():
    # The last two elements of the vector lie inside the storage, but outside the tensor.
    x = torch.zeros(256)[:126]
    with pytest.raises(KernelFault, match=r"out-of-bounds load of x\[126\] in block 0, thread 31: the extent is 126"):
        run("store(out, thread * 4, load(x, thread * 4, 4), 4)", x=x, out=torch.zeros(128))


def test_a_masked_element_touches_nothing_and_reads_zero():
    body = "store(out, thread * 4, load(x, thread * 4, 4, thread * 4 + vector(4) < 126), 4)"
    assert run(body, x=torch.ones(126), out=torch.full((128,), 5.0)).tolist() == [1] * 126 + [0, 0]


def test_a_store_below_the_start_is_caught():
    with pytest.raises(KernelFault, match=r"out-of-bounds store of out\[-1\]"):
        run("store(out, i32(thread) - 1, f32(1.0))", out=torch.zeros(64))


@pytest.mark.parametrize(("index", "start"), [("thread * 4 + 2", 0), ("thread * 4", 1)])
def test_a_misaligned_vector_is_caught(index, start):
    with pytest.raises(KernelFault, match=r"misaligned 16-byte access to x.*\n.*line 4: store"):
        run(f"store(out, thread * 4, load(x, {index}, 4), 4)", x=torch.zeros(256)[start:], out=torch.zeros(128))


EXCHANGE = """
    table = shared("u32", 64)
    store(table, thread, thread)
    {after_store}
    other = load(table, 63 - thread)
    {after_load}
    store(table, thread, other)
    store(out, thread, other)
"""


def exchange(after_store="barrier()", after_load="barrier()"):
    body = EXCHANGE.format(after_store=after_store, after_load=after_load)
    return run(body, threads=64, out=torch.zeros(64, dtype=torch.uint32))


def test_barriers_order_an_exchange():
    assert exchange().tolist() == list(range(63, -1, -1))


def test_a_missing_barrier_before_a_load_is_caught():
    with pytest.raises(
        KernelFault, match=r"race: load of table\[63\] .* no barrier after the store in block 0, thread 63"
    ):
        exchange(after_store="")


def test_a_missing_barrier_before_a_store_is_caught():
    with pytest.raises(KernelFault, match=r"race: store of table.* no barrier after the load"):
        exchange(after_load="")


def test_two_threads_storing_one_element_are_caught():
    with pytest.raises(KernelFault, match="race: store of out"):
        run("store(out, thread // 2, f32(thread))", out=torch.zeros(16))


def test_uninitialised_shared_memory_is_caught():
    with pytest.raises(KernelFault, match="load of uninitialised shared"):
        run('store(out, thread, load(shared("f32", 32), thread))', out=torch.zeros(32))


HAND_OVER = """
    store(out_partials, block * 32 + thread, f32(block))
    {release}
    ticket = take_ticket(out_tickets, 0, 600, thread == 0)
    {acquire}
    if block_any(ticket == {last}):
        {late}
        store(out, thread, load(out_partials, thread + 598 * 32))
"""


def hand_over(release="barrier(); fence(thread == 0)", acquire="fence(thread == 0)", late="", last=599):
    buffers = {"out_partials": torch.zeros(600 * 32), "out_tickets": torch.zeros(1, dtype=torch.uint32)}
    body = HAND_OVER.format(release=release, acquire=acquire, late=late, last=last)
    return run(body, blocks=600, **buffers, out=torch.zeros(32))


def test_the_last_block_may_read_what_the_others_released():
    assert hand_over().tolist() == [598] * 32


BAD_HAND_OVERS = {
    "no fence before the ticket": {"release": "barrier()"},
    "no barrier before the fence": {"release": "fence(thread == 0)"},
    "all fence before the barrier": {"release": "fence(thread < 32); barrier()"},
    "another thread fences before the ticket": {"release": "barrier(); fence(thread == 1)"},
    "no fence after the ticket": {"acquire": ""},
    "all fence after the barrier": {"acquire": "", "late": "fence(thread < 32)"},
    "another thread fences after the ticket": {"acquire": "fence(thread == 1)"},
    "the first block reads": {"last": 0},
    "an earlier block reads": {"last": 597},
}


@pytest.mark.parametrize("mistake", BAD_HAND_OVERS.values(), ids=BAD_HAND_OVERS)
def test_reading_another_block_without_fence_and_ticket_is_caught(mistake):
    with pytest.raises(KernelFault, match="race"):
        hand_over(**mistake)


def across_a_cluster(first="wait_for_cluster_start()", second="cluster_barrier()", peers=2):
    body = f"""
        table = shared("f32", 2)
        {first}
        send(table, thread, block % 2, f32(block), thread < {peers})
        {second}
        store(out, block * 32 + thread, load(table, thread % 2))
    """
    return run(body, blocks=4, cluster=2, out=torch.zeros(128))


def test_the_blocks_of_a_cluster_exchange_values():
    assert across_a_cluster().view(4, 32)[:, :2].tolist() == [[0, 1], [0, 1], [2, 3], [2, 3]]


@pytest.mark.parametrize(
    ("mistake", "problem"),
    [
        ({"first": "barrier()"}, "may not have started"),
        ({"second": "wait_for_cluster_start()"}, "race: load of table"),
        ({"second": "barrier()"}, "race: load of table"),
        ({"second": "if block == 0: cluster_barrier()"}, "only some blocks"),
        ({"peers": 3}, "has no block 2"),
    ],
)
def test_bad_accesses_in_a_cluster_are_caught(mistake, problem):
    with pytest.raises(KernelFault, match=problem):
        across_a_cluster(**mistake)


def test_a_wait_for_all_tickets_needs_a_fence_before_its_barrier():
    body = """
        store(out_partials, block * 32 + thread, f32(block))
        barrier()
        fence(thread == 0)
        take_ticket(out_tickets, 0, 2, thread == 0)
        fence(thread == 0)
        wait_until_all_taken(out_tickets, 0, thread == 0)
        {}
        store(out, block * 32 + thread, load(out_partials, 63 - block * 32 - thread))
    """
    buffers = {"out_partials": torch.zeros(64), "out_tickets": torch.zeros(1, dtype=torch.uint32)}
    mirrored = run(body.format("fence(thread == 0); barrier()"), blocks=2, **buffers, out=torch.zeros(64))
    assert mirrored.tolist() == [1] * 32 + [0] * 32
    with pytest.raises(KernelFault, match="race: load of out_partials"):
        run(body.format("barrier(); fence(thread < 32)"), blocks=2, **buffers, out=torch.zeros(64))


def test_waiting_for_blocks_that_may_not_have_started_is_caught():
    body = "take_ticket(out, 0, 600, thread == 0)\nwait_until_all_taken(out, 0, thread == 0)"
    with pytest.raises(KernelFault, match="deadlock"):
        run(body, blocks=600, out=torch.zeros(1, dtype=torch.uint32))


def test_more_dynamic_shared_memory_than_the_launch_has_is_caught():
    with pytest.raises(KernelFault, match="only 256 bytes"):
        run('shared("f32", 64, 16)', dynamic_shared_bytes=256, out=torch.zeros(1))


def test_dynamic_shared_memory_is_reused_only_after_a_barrier():
    body = 'store(shared("f32", 32, 0), thread, f32(1))\n{}\nshared("u32", 32, 0)'
    run(body.format("barrier()"), dynamic_shared_bytes=128, out=torch.zeros(1))
    with pytest.raises(KernelFault, match=r"race: reuse of .* no barrier after its last use"):
        run(body.format(""), dynamic_shared_bytes=128, out=torch.zeros(1))


def test_a_branch_that_diverges_within_a_block_is_refused():
    with pytest.raises(KernelFault, match="disagree on `if thread < 5`"):
        run("if thread < 5:\n    store(out, thread, f32(1.0))", out=torch.zeros(32))


@pytest.mark.parametrize(
    ("statement", "problem"),
    [
        ("store(out, thread, f32(thread) + f64(thread))", "one type"),
        ("store(out, thread * 0.5, f32(thread))", "a float does not fit u32"),
        ("store(x, thread, f32(thread))", "read-only"),
        ("store(out, thread, f32(vector(2) + vector(4)))", "do not broadcast"),
    ],
)
def test_what_numba_would_refuse_is_refused(statement, problem):
    with pytest.raises(TypeError, match=problem):
        run(statement, x=torch.zeros(32), out=torch.zeros(32))


def test_traffic_counts_distinct_bytes():
    with record_traffic() as launches:
        run("store(out, thread, load(x, thread // 4))", x=torch.zeros(64), out=torch.zeros(64))
    assert launches == [{"x": (8 * 4, 0), "out": (0, 32 * 4)}]


def test_a_call_with_more_arguments_than_numba_can_type_is_refused():
    with pytest.raises(TypeError, match="30 arguments at most"):
        run(f"store(out, thread * 32, pick(load(x, thread){', 0' * 32}), 32)", x=torch.ones(32), out=torch.ones(1024))
