"""Hand-written kernels that have warpgroups."""

import textwrap
from typing import NamedTuple

import pytest
import torch

from fxfuser.language.dtypes import FROM_TORCH
from fxfuser.language.hopper import CAPABILITY, TensorMapType
from fxfuser.language.kernel import Kernel, Parameter, TensorMap
from fxfuser.language.primitives import PointerType
from fxfuser.runtime.building import build

PROLOGUE = """\
thread = thread_id()
block = block_id()
group = warpgroup_id()
lane = thread % 32
warp = thread // 32 % 4
"""


class Boxes(NamedTuple):
    """A tensor that a kernel also takes a map of, named `<tensor>_map`, whose boxes have `rows` rows."""

    tensor: torch.Tensor
    rows: int


def launch(body, *, threads=128, blocks=1, cluster=1, shared_bytes=0, has_warpgroups=True, **arguments):
    """Runs a kernel from its statements, on the device of its tensors. Those named `out...` are writable."""
    tensors = {name: value.tensor if isinstance(value, Boxes) else value for name, value in arguments.items()}
    device = next(iter(tensors.values())).device
    if device.type == "cuda" and torch.cuda.get_device_capability(device) != CAPABILITY:
        pytest.skip("needs an sm_90 GPU")
    pointers = {name: PointerType(FROM_TORCH[t.dtype], writable=name.startswith("out")) for name, t in tensors.items()}
    parameters, maps = [Parameter(*item) for item in pointers.items()], []
    for position, (name, value) in enumerate(arguments.items()):
        if isinstance(value, Boxes):
            (tensor, rows), pointer = value, pointers[name]
            type = TensorMapType(pointer.dtype, tensor.dim(), rows, len(parameters), pointer.writable)
            parameters.append(Parameter(f"{name}_map", type))
            maps.append(TensorMap(position, tuple(tensor.shape), tensor.stride()))
    prologue = PROLOGUE if has_warpgroups else ""
    lines = textwrap.indent(prologue + textwrap.dedent(body).strip("\n"), "    ")
    source = f"def by_hand({', '.join(parameter.name for parameter in parameters)}):\n{lines}\n"
    kernel = Kernel("by_hand", source, tuple(parameters), threads, cluster, shared_bytes, has_warpgroups=has_warpgroups)
    build(kernel, device)(blocks, list(tensors.values()), maps)


def small_integers(*shape, dtype=torch.bfloat16, device="cpu"):
    """Numbers whose products add up exactly in float32, in any order."""
    return torch.randint(-3, 4, shape).to(device, dtype)


def edited(body, edits):
    """`body` with each key of `edits`, which must be in it, replaced by its value."""
    for old, new in edits.items():
        assert old in body, old
        body = body.replace(old, new)
    return body


# A cluster takes 256 rows, and each tile of columns in turn. Each block loads half of `b` for both.
PIPELINE = """
    a_tiles = shared("bf16", 16384, 0)
    b_tiles = shared("bf16", {b_elements}, 32768)
    staging = shared("bf16", 8192, 98304)
    full = mbarriers(2, 1, 114688)
    empty = mbarriers(2, 16, 114704)
    cluster_barrier()  # made
    rank = block % 2
    if group == 0:
        shrink_registers(40)
        leader = thread == 0
        for turn in range({tiles} * {steps}):
            stage = turn % 2
            wait_for_phase(empty, stage, (turn // 2 + 1) % 2, leader)
            expect_bytes(full, stage, {stage_bytes}, leader)
            depth = turn % {steps} * 64
            tma_load(a_tiles, stage * 8192, a_map, full, stage, leader, block * 128, depth)
            first = rank * {half} + turn // {steps} * {n}
            tma_multicast(2, b_tiles, (rank * {half} + stage * {n}) * 64, b_map, full, stage, leader, first, depth)
    else:
        grow_registers(232)
        own = (thread // 32 - 4) * 1024
        for tile in range({tiles}):
            sums = spread(f32(0.0), 2, {width})
            for step in range({steps}):
                count = tile * {steps} + step
                slot = count % 2
                wait_for_phase(full, slot, count // 2 % 2)
                sums = wgmma(sums, a_tiles, (group - 1) * 4096 + slot * 8192, "k", b_tiles, slot * {n} * 64, "k")
                wait_for_wgmma(0)
                arrive(empty, slot, lane < 2, lane)
            done = wait_for_wgmma(0, sums)
            rounded = bf16(done)
            for chunk in range({n} // 64):
                wait_for_tma_stores(0)
                warp_barrier()  # free
                piece = unroll({vectors}) % ({n} // 32) * 4 + lane // 8
                row = unroll({vectors}) // ({n} // 32) * 8 + lane % 8
                store_fragments(staging, own + row * 64 + (piece % 8 ^ lane % 8) * 8, rounded, piece // 8 == chunk)
                fence_async_proxy()
                warp_barrier()  # stored
                top = block * 128 + (group - 1) * 64 + warp * 16
                tma_store(staging, own, out_map, lane == 0, top, tile * {n} + chunk * 64)
        wait_for_tma_stores(0)  # last
    cluster_barrier()  # end
"""


def run_pipeline(a, b, n=64, edits=None):
    """`a @ b.T` from a producer and two consumers in each block, through two stages, with `n` columns in a tile."""
    out = torch.full((len(a), len(b)), torch.nan, dtype=a.dtype, device=a.device)
    sizes = {"n": n, "half": n // 2, "b_elements": 128 * n, "stage_bytes": 128 * (128 + n)}
    sizes |= {"width": n // 4, "vectors": n // 16, "tiles": -(-len(b) // n), "steps": -(-a.shape[1] // 64)}
    body = edited(PIPELINE, edits or {}).format(**sizes)
    boxes = {"a": Boxes(a, 128), "b": Boxes(b, n // 2), "out": Boxes(out, 16)}
    launch(body, threads=384, blocks=2 * -(-len(a) // 256), cluster=2, shared_bytes=114720, **boxes)
    return out


# Two consumers take tiles of 64 rows in turn. Each releases a stage one step late, and skips the other's phases.
PING_PONG = """
    tiles = shared("bf16", 24576, 0)
    full = mbarriers(3, 1, 49152)
    empty = mbarriers(3, 4, 49176)
    turns = mbarriers(2, 4, 49200)
    barrier()
    if group == 2:
        leader = thread == 256
        for turn in range(10):
            stage = turn % 3
            wait_for_phase(empty, stage, (turn // 3 + 1) % 2, leader)
            expect_bytes(full, stage, 16384, leader)
            tma_load(tiles, stage * 8192, a_map, full, stage, leader, turn // 2 * 64, turn % 2 * 64)
            tma_load(tiles, stage * 8192 + 4096, b_map, full, stage, leader, 0, turn % 2 * 64)
    else:
        for tile in range(uniform(group), 5, 2):
            wait_for_phase(turns, group, (tile + 1) // 2 % 2 ^ 1)
            sums = spread(f32(0.0), 2, 16)
            for count in range(tile * 2, tile * 2 + 2):
                wait_for_phase(full, count % 3, count // 3 % 2)
                sums = wgmma(sums, tiles, count % 3 * 8192, "k", tiles, count % 3 * 8192 + 4096, "k")
                wait_for_wgmma(1)
                arrive(empty, (count + 2) % 3, (lane == 0) & (u32(count) > tile * 2))
            arrive(turns, 1 - group, lane == 0)
            done = wait_for_wgmma(0, sums)
            arrive(empty, (tile * 2 + 1) % 3, lane == 0)
            row = warp * 16 + unroll(2) * 8 + lane // 4 + tile * 64
            store(out, row * 64 + vector(16) // 2 * 8 + lane % 4 * 2 + vector(16) % 2, done)
"""


def run_ping_pong(a, b, edits=None):
    """`a @ b.T` in float32, for `a` of 320 x 128 and `b` of 64 x 128."""
    out, body = torch.full((320, 64), torch.nan, device=a.device), edited(PING_PONG, edits or {})
    launch(body, threads=384, shared_bytes=49216, a=Boxes(a, 64), b=Boxes(b, 64), out=out)
    return out


# Each of four blocks multiplies 64 values of `k`, and the last to finish adds up the partial results.
SPLIT = """
    tiles = shared("bf16", 8192, 0)
    full = mbarriers(1, 1, 16384)
    barrier()
    if group == 0:
        expect_bytes(full, 0, 16384, thread == 0)
        tma_load(tiles, 0, a_map, full, 0, thread == 0, 0, block * 64)
        tma_load(tiles, 4096, b_map, full, 0, thread == 0, 0, block * 64)
    else:
        wait_for_phase(full, 0, 0)
        sums = wgmma(spread(f32(0.0), 2, 16), tiles, 0, "k", tiles, 4096, "k")
        row = warp * 16 + unroll(2) * 8 + lane // 4 + block * 64
        store(out_partials, row * 64 + vector(16) // 2 * 8 + lane % 4 * 2 + vector(16) % 2, wait_for_wgmma(0, sums))
    barrier()  # stored
    exchange = shared("f32", 256, 0)
    store(exchange, thread, f32(thread))
    fence(thread == 0)  # release
    ticket = take_ticket(out_tickets, 0, 4, thread == 0)
    if block_any((ticket == 3) & (thread == 0)):
        wait_until_all_taken(out_tickets, 0, thread == 0)
        fence(thread == 0)  # acquire
        barrier()  # acquired
        own = u32(load(exchange, 255 - thread)) * 16
        store(out, own, reduce_unrolled("sum", load(out_partials, unroll(4) * 4096 + own, 16)), 16)
"""


def run_split(a, b, edits=None, cluster=1):
    """`a @ b.T` in float32, for operands of 64 x 256."""
    out, partials = (torch.full((rows, 64), torch.nan, device=a.device) for rows in (64, 256))
    scratch = {"out_partials": partials, "out_tickets": torch.zeros(1, device=a.device).view(torch.uint32)}
    shape = {"threads": 256, "blocks": 4, "cluster": cluster, "shared_bytes": 16392}
    launch(edited(SPLIT, edits or {}), **shape, a=Boxes(a, 64), b=Boxes(b, 64), out=out, **scratch)
    return out


def product(a, b):
    return a.float() @ b.float().T
