"""The emulator catches what would be undefined, or would hang, in a kernel that has warpgroups."""

import pytest
import torch

from fxfuser import KernelFault
from fxfuser.runtime.emulator import record_traffic

from hopper_support import Boxes, edited, launch, product, run_ping_pong, run_pipeline, run_split, small_integers


def pipeline(edits):
    a, b = small_integers(256, 128), small_integers(72, 128)
    assert torch.equal(run_pipeline(a, b, edits=edits), product(a, b).bfloat16())


def ping_pong(edits):
    a, b = small_integers(320, 128), small_integers(64, 128)
    assert torch.equal(run_ping_pong(a, b, edits), product(a, b))


def split(edits):
    a, b = small_integers(64, 256), small_integers(64, 256)
    assert torch.equal(run_split(a, b, edits, cluster=2), product(a, b))


# One warpgroup brings `a` in with TMA, twice, and rewrites it as the tile that the other multiplies by itself.
REWRITE = """
    raw = shared("bf16", 4096, 0)
    tile = shared("bf16", 4096, 8192)
    full = mbarriers(1, 1, 16384)
    free = mbarriers(1, 4, 16392)
    barrier()  # made
    sums = spread(f32(0.0), 2, 16)
    for step in range(2):
        if group == 0:
            wait_for_phase(free, 0, 1 - step, thread == 0)
            expect_bytes(full, 0, 8192, thread == 0)
            tma_load(raw, 0, a_map, full, 0, thread == 0, 0, step * 64)
            wait_for_phase(full, 0, step)
            index = (unroll(4) * 128 + thread) * 8
            values = load_fragments(raw, index)
            warp_barrier()
            arrive(free, 0, lane == 0)
            store_fragments(tile, index, values)
            fence_async_proxy()
        barrier()  # written
        if group == 1:
            sums = wgmma(sums, tile, 0, "k", tile, 0, "k")
            sums = wait_for_wgmma(0, sums)
        barrier()  # read
    row = warp * 16 + unroll(2) * 8 + lane // 4
    store(out, row * 64 + vector(16) // 2 * 8 + lane % 4 * 2 + vector(16) % 2, sums, 1, group == 1)
"""
# Without the block's barriers, only `free` orders a refill after the loads.
LOADS_ONLY = {
    "store_fragments(tile, index, values)": "pass",
    "barrier()  # written": "",
    "barrier()  # read": "",
    'sums = wgmma(sums, tile, 0, "k", tile, 0, "k")': "",
}


def rewrite(edits):
    a, out = small_integers(64, 128), torch.zeros(64, 64)
    launch(edited(REWRITE, edits), threads=256, shared_bytes=16400, a=Boxes(a, 64), out=out)
    assert torch.equal(out, product(a, a) * (LOADS_ONLY.items() - edits.items() != set()))


def loads_only(edits):
    rewrite(LOADS_ONLY | edits)


WAIT_FOR_FULL = "wait_for_phase(full, slot, count // 2 % 2)"
RELEASE = "arrive(empty, slot, lane < 2, lane)"
WAIT_FOR_WGMMA = "wait_for_wgmma(0)\n"
TMA_STORE = "tma_store(staging, own, out_map, lane == 0, top, tile * {n} + chunk * 64)"
FAULTS = {
    "no wait for a stage": (pipeline, {WAIT_FOR_FULL: ""}, r"race: wgmma of a_tiles\[0\] .* read before it is full"),
    "no wait, in a consumer that runs first": (
        ping_pong,
        {"wait_for_phase(full, count % 3, count // 3 % 2)": "", "== 256": "== 256; wait_for_phase(turns, 1, 0)"},
        r"wgmma of uninitialised tiles\[0\] .* read before it is full\n.*line 26: sums = wgmma",
    ),
    "one lane waits for a stage": (
        pipeline,
        {WAIT_FOR_FULL: WAIT_FOR_FULL[:-1] + ", lane == 0)"},
        r"read before it is full, with no wait for a TMA load that counts towards full\[0\]",
    ),
    "a wait for the wrong parity": (
        pipeline,
        {WAIT_FOR_FULL: "wait_for_phase(full, slot, 1 - count // 2 % 2)"},
        "read before it is full",
    ),
    "loads with no wait": (rewrite, {"wait_for_phase(full, 0, step)": ""}, "load of raw.* read before it is full"),
    "a consumer out of turn": (
        ping_pong,
        {"wait_for_phase(turns, group, (tile + 1) // 2 % 2 ^ 1)": "", "arrive(turns, 1 - group, lane == 0)": ""},
        "read before it is full",
    ),
    "no wait for a free stage": (
        pipeline,
        {"wait_for_phase(empty, stage, (turn // 2 + 1) % 2, leader)": ""},
        r"at full\[0\] of block 0, or its stage is refilled while in use",
    ),
    "a release before the wgmma's wait": (
        pipeline,
        {WAIT_FOR_WGMMA: "\n"},
        r"race: tma_load of a_tiles.* refilled while in use, with no wait for a wgmma in block \d, warp 4",
    ),
    "a release of a pending call's stage": (ping_pong, {"wait_for_wgmma(1)": "wait_for_wgmma(2)"}, "refilled while"),
    "one warp releases for all": (
        pipeline,
        {"mbarriers(2, 16,": "mbarriers(2, 4,", "lane < 2, lane)": "thread % 128 < 2, lane)"},
        "refilled while in use, with no wait for a wgmma in block ., warp 5",
    ),
    "no release to the peer": (
        pipeline,
        {"mbarriers(2, 16,": "mbarriers(2, 8,", RELEASE: "arrive(empty, slot, lane == 0)"},
        "race: tma_multicast of b_tiles.* in block 1, .* refilled while in use, with no wait for .* block 0",
    ),
    "a release before the warp's loads": (
        loads_only,
        {"warp_barrier()": ""},
        "race: tma_load of raw.* refilled while in use, with no wait for the load in block 0, thread",
    ),
    "no wait for a TMA store": (
        pipeline,
        {"wait_for_tma_stores(0)\n": "wait_for_tma_stores(1)\n"},
        "race: store of staging.* refilled while in use, with no wait for a TMA store from block ., thread 128",
    ),
    "one lane's wait for a TMA store": (pipeline, {"warp_barrier()  # free": ""}, "staging.* refilled while in use"),
    "a store to a tile that is being multiplied": (
        rewrite,
        {"sums = wait_for_wgmma(0, sums)": ""},
        "race: store of tile.* refilled while in use, with no wait for a wgmma",
    ),
    "no fence before a TMA store": (pipeline, {"fence_async_proxy()": ""}, "missing proxy fence: tma_store of staging"),
    "no barrier before a TMA store": (pipeline, {"warp_barrier()  # stored": ""}, "race: tma_store .* no barrier"),
    "a fence after the barrier": (
        pipeline,
        {"fence_async_proxy()": "warp_barrier()", "warp_barrier()  # stored": "fence_async_proxy()"},
        "missing proxy fence: .* thread 128: the store in block ., thread 129 needs fence_async_proxy there",
    ),
    "a fence in the reader": (
        rewrite,
        {"fence_async_proxy()": "", "sums = wgmma(": "fence_async_proxy(); sums = wgmma("},
        "missing proxy fence: wgmma of tile",
    ),
    "sums with no wait": (pipeline, {"wait_for_wgmma(0, sums)": "sums"}, r"read before its wait.*\n.*rounded = bf16"),
    "sums that did not pass the wait": (pipeline, {"bf16(done)": "bf16(done + sums)"}, "read before its wait"),
    "sums that are still pending": (ping_pong, {"wait_for_wgmma(0, sums)": "wait_for_wgmma(1, sums)"}, "still pending"),
    "bytes that never come": (
        ping_pong,
        {"stage, 16384,": "stage, 16400,"},
        r"deadlock: .*\n"
        r"  block 0, warpgroup 0 waits for phase 0 of full\[0\] of block 0, which lacks 0 of 1 arrivals and 16 bytes"
        r", in by_hand, line 25: wait_for_phase\(full.*\n"
        r"  block 0, warpgroup 1 waits for phase 0 of turns\[1\] .* lacks 4 of 4 arrivals.*\n"
        r"  block 0, warpgroup 2 waits for phase 0 of empty\[0\]",
    ),
    "a barrier in one role": (
        ping_pong,
        {"leader = thread == 256": "leader = block_any(thread == 256)"},
        r"(?s)deadlock.*warpgroup 2 waits for 2 more of the warpgroups at a block_any",
    ),
    "registers that nobody gives back": (
        pipeline,
        {"grow_registers(232)": "grow_registers(240)"},
        r"(?s)deadlock.*warpgroup 2 waits for 72 more registers, of which only 56 are given back",
    ),
    "a ticket of a later cluster": (
        split,
        {"ticket == 3": "ticket == 0"},
        r"(?s)deadlock.*warpgroup 0 waits for the ticket of a block that may not have started.*warpgroup 1 has ended",
    ),
    "a wait after the release": (
        loads_only,
        {"arrive(free, 0, lane == 0)": "arrive(free, 0, lane == 0); wait_for_phase(free, 0, 1 - step)"},
        r"nothing orders the wait for parity 1 .* with the end of phase 0 of free\[0\]",
    ),
    "a wait by a warpgroup that nobody waits for": (
        ping_pong,
        {"    if group == 2:": "    wait_for_phase(full, 0, 1, group == 1)\n    if group == 2:"},
        r"nothing orders the wait for parity 1 in block 0, thread 128 with the end of phase 0 of full\[0\]",
    ),
    "fewer registers by growing": (pipeline, {"grow_registers(232)": "grow_registers(160)"}, "cannot grow from 168"),
    "more registers by shrinking": (pipeline, {"registers(40)": "registers(176)"}, "cannot shrink from 168"),
    "no barrier after creation": (rewrite, {"barrier()  # made": ""}, r"free\[0\] .* no barrier after its creation"),
    "no cluster barrier after creation": (
        pipeline,
        {"cluster_barrier()  # made": "barrier()"},
        "no cluster_barrier after its creation",
    ),
    "too many arrivals at once": (rewrite, {"free, 0, lane == 0": "free, 0, lane < 2"}, "too many arrivals at free"),
    "arrivals that spill into the next phase": (
        rewrite,
        {"arrive(free, 0, lane == 0)": "arrive(free, 0, lane == 0); arrive(free, 0, lane == 1)"},
        r"too many arrivals at free\[0\] .* phase 0 has its 4, and block 0, thread 1 arrives",
    ),
    "a copy that nobody expects": (ping_pong, {"stage, 16384,": "stage, 8192,"}, "more bytes than expected at full"),
    "a larger copy than expected": (rewrite, {"0, 8192, thread": "0, 8000, thread"}, "more bytes .*: 192 in phase 0"),
    "a parity of two": (ping_pong, {"count // 3 % 2": "count // 3"}, "a parity is 0 or 1"),
    "an index outside the mbarriers": (pipeline, {"(empty, slot,": "(empty, slot + 1,"}, r"bounds arrive of empty\[2"),
    "a peer outside the cluster": (pipeline, {"lane < 2, lane)": "lane < 2, lane + 1)"}, "has no block 2"),
    "a buffer outside the launch": (split, {"256, 0)": "256, 15376)"}, "only 16392 bytes"),
    "mbarriers inside a buffer": (rewrite, {"4, 16392": "4, 16376"}, "free overlaps tile"),
    "a box outside its buffer": (rewrite, {"tma_load(raw, 0": "tma_load(raw, 512"}, r"bounds tma_load of raw\[4607\]"),
    "an operand outside its buffer": (rewrite, {'tile, 0, "k")': 'tile, 512, "n")'}, "out-of-bounds wgmma of tile"),
    "a tile off its alignment": (
        pipeline,
        {"a_tiles, (group - 1) * 4096": "a_tiles, (group - 1) * 64"},
        "misaligned wgmma of a_tiles.* aligned to 1024 bytes, and this one is at byte 128",
    ),
    "a buffer off its alignment": (pipeline, {"8192, 98304": "8192, 98176"}, "misaligned tma_store .* at byte 98176"),
    "a tile in static memory": (rewrite, {"4096, 0)": "4096)"}, "misaligned tma_load .* in static shared memory"),
    "a box off its alignment": (rewrite, {"0, step * 64": "0, step * 60"}, r"misaligned tma_load .* box at \[0, 60\]"),
    "a store above its tensor": (pipeline, {"lane == 0, top,": "lane == 0, top - 8,"}, "no negative coordinate"),
    "a tile for each warp": (rewrite, {"sums, tile, 0": "sums, tile, warp * 512"}, "disagree on the tile of a wgmma"),
    "a mask for each lane": (rewrite, {"index, values)": "index, values, lane < 8)"}, "disagree on the mask"),
    "a branch for each warp": (rewrite, {"if group == 1": "if warp == 1"}, "warpgroup . disagree on `if warp == 1`"),
    "a loop for each warp": (ping_pong, {"uniform(group)": "uniform(warp)"}, "disagree on a `uniform` value"),
    "an end before a TMA store's": (
        pipeline,
        {"wait_for_tma_stores(0)  # last": ""},
        "block 0 ends while a copy is in flight: a TMA store from block 0, thread 128",
    ),
    "an end before a TMA load's": (
        ping_pong,
        {"range(10)": "range(11)"},
        r"block 0 ends while a copy is in flight: a TMA load that counts towards full\[1\]",
    ),
    "an end before a peer's arrival": (
        pipeline,
        {"cluster_barrier()  # end": ""},
        "block 0 may end while a peer still arrives at empty: block 1",
    ),
    "a box stored twice": (pipeline, {"+ warp * 16": ""}, "race: tma_store of out.* is stored twice, first by a TMA"),
    "a load of a stored box": (
        pipeline,
        {"cluster_barrier()  # end": "cluster_barrier(); load(out, thread)"},
        r"race: load of out.* meets a TMA store from block 0, thread 128",
    ),
    "a store before a box's": (
        pipeline,
        {"cluster_barrier()  # made": "store(out, block, bf16(0.0), 1, thread == 0); cluster_barrier()"},
        r"race: tma_store of out\[0\] .* stored twice, first by block 0, thread 0",
    ),
    "tiles reused with no barrier": (split, {"barrier()  # stored": ""}, "store of tiles.* refilled while in use"),
    "tiles read after their reuse": (
        split,
        {"fence(thread == 0)  # release": "barrier(); load(tiles, thread)"},
        "load of uninitialised tiles",
    ),
    "no release": (split, {"fence(thread == 0)  # release": ""}, "race: load of out_partials"),
    "no acquire": (split, {"fence(thread == 0)  # acquire": ""}, "race: load of out_partials"),
    "no barrier after the acquire": (split, {"barrier()  # acquired": ""}, "race: load of out_partials"),
}


@pytest.mark.parametrize("kernel", [pipeline, ping_pong, split, rewrite, loads_only])
def test_each_kernel_is_right_with_nothing_planted(kernel):
    kernel({})


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    kernel, edits, message = FAULTS[fault]
    with pytest.raises(KernelFault, match=message):
        kernel(edits)


def test_a_producer_may_wait_for_its_peer_in_place_of_a_last_barrier():
    tail = "if group == 0:\n        wait_for_phase(empty, thread, 1, thread < 2)"
    own_wait = "wait_for_phase(empty, stage, (turn // 2 + 1) % 2, leader)"
    pipeline({"cluster_barrier()  # end": tail, own_wait: f"{own_wait}; warp_barrier()"})


def test_a_warp_may_load_the_tile_that_tma_is_storing():
    pipeline({TMA_STORE: f"{TMA_STORE}; load(staging, own + (unroll(4) * 32 + lane) * 8, 8)"})


def test_tma_counts_as_traffic_only_inside_its_tensor():
    with record_traffic() as launches:
        run_pipeline(small_integers(200, 72), small_integers(40, 72))
    assert launches == [{"a": (200 * 72 * 2, 0), "b": (40 * 72 * 2, 0), "out": (0, 200 * 40 * 2)}]


def test_a_tensor_map_is_checked():
    with pytest.raises(KernelFault, match="the tensor map x_map has rows that do not start at multiples of 16 bytes"):
        launch("", x=Boxes(small_integers(8, 12), 8))


def test_tma_cannot_load_what_a_thread_has_stored():
    body = """
        full = mbarriers(1, 1, 1024)
        store(out, thread, f32(thread))
        fence_async_proxy()
        barrier()
        tma_load(shared("f32", 256, 0), 0, out_map, full, 0, thread == 0, 0, 0)
    """
    with pytest.raises(KernelFault, match=r"missing proxy fence: tma_load of out\[0\] .* is not for TMA"):
        launch(body, shared_bytes=1032, out=Boxes(torch.zeros(8, 32), 8))


def test_a_kernel_without_warpgroups_cannot_use_their_primitives():
    with pytest.raises(KernelFault, match=r"warp_barrier needs a kernel that has_warpgroups\n.*line 2"):
        launch("warp_barrier()", has_warpgroups=False, out=torch.zeros(1))


# Each block adds up its warps' totals, and hands the sum to its peer.
OTHER_PRIMITIVES = """
    copied = shared("f32", 256)
    total = shared("f32", 1)
    inbox = shared("f32", 1)
    copy_async(copied, thread, x, check_index(i64(block * 256 + thread), 1024), 1)
    commit_copies()
    store(total, 0, f32(0.0), 1, thread == 0)
    wait_for_copies(0)
    barrier()  # copied
    scatter("sum", total, 0, warp_reduce("sum", load(copied, 255 - thread), 32), 1, lane == 0)
    barrier()  # added
    wait_for_cluster_start()
    send(inbox, 1 - block % 2, 0, load(total, 0), thread == 200)
    cluster_barrier()
    store(out, block, load(inbox, 0, 1, thread == 0), 1, thread == 0)
"""


def other_primitives(edits):
    x, out = small_integers(4, 256, dtype=torch.float32), torch.zeros(4)
    launch(edited(OTHER_PRIMITIVES, edits), threads=256, blocks=4, cluster=2, x=x, out=out)
    assert torch.equal(out, x.sum(1)[[1, 0, 3, 2]])


def test_the_other_primitives_work_beside_warpgroups():
    other_primitives({})


@pytest.mark.parametrize(
    ("left_out", "message"),
    [
        ("wait_for_copies(0)", "before the wait for its copy"),
        ("barrier()  # added", "race: load of total.* no barrier after the scatter"),
        ("wait_for_cluster_start()", "a send to a block that may not have started"),
        ("cluster_barrier()", "load of (uninitialised )?inbox"),
        (OTHER_PRIMITIVES[OTHER_PRIMITIVES.index("cluster_barrier") :], "may end while a peer still sends to inbox"),
    ],
    ids=["copy", "scatter", "start", "send", "end"],
)
def test_the_other_primitives_are_checked_beside_warpgroups(left_out, message):
    with pytest.raises(KernelFault, match=message):
        other_primitives({left_out: ""})
