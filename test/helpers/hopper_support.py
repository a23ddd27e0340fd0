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
            sums = spread(f32(0.0), 2, {n} // 4)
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
                piece = unroll({n} // 16) % ({n} // 32) * 4 + lane // 8
                row = unroll({n} // 16) // ({n} // 32) * 8 + lane % 8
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
    body = edited(PIPELINE, edits or {}).format(**sizes, tiles=-(-len(b) // n), steps=-(-a.shape[1] // 64))
    for constant in (4, 16):  # A literal must be written out.
        body = body.replace(f"{n} // {constant})", f"{n // constant})")
    boxes = {"a": Boxes(a, 128), "b": Boxes(b, n // 2), "out": Boxes(out, 16)}
    launch(body, threads=384, blocks=2 * -(-len(a) // 256), cluster=2, shared_bytes=114720, **boxes)
    return out
