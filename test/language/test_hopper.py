"""Each primitive of sm_90a gives torch's results, on a GPU and in the emulator."""

import pytest
import torch
import torch.nn.functional as F

from fxfuser.language.dtypes import FROM_TORCH

from hopper_support import Boxes, launch, product, run_ping_pong, run_pipeline, run_split, small_integers

BF16, F16 = torch.bfloat16, torch.float16


def fetch(name, operand, major, slot):
    """The statements that load an operand's tiles and wait for them, and its argument. Its axes are m or n, and k."""
    rows, starts = (len(operand), [0]) if major == "k" else (64, range(0, len(operand), 64))
    lines = [
        f"expect_bytes(full, {slot}, {len(starts) * rows * 128}, thread == 0)",
        *(f"tma_load({name}_tiles, {at * 64}, {name}_map, full, {slot}, thread == 0, 0, {at})" for at in starts),
        f"wait_for_phase(full, {slot}, 0)",
    ]
    return "\n    ".join(lines), Boxes(operand if major == "k" else operand.T.contiguous(), rows)


def places(rows, columns):
    """The index in a dense matrix of each element of a fragment that is laid out as sums are."""
    vectors, elements = f"unroll({rows // 32})", f"vector({columns // 4})"
    row = f"{vectors} // 2 * 64 + warp * 16 + {vectors} % 2 * 8 + lane // 4"
    return f"({row}) * {columns} + {elements} // 2 * 8 + lane % 4 * 2 + {elements} % 2"


MULTIPLY = """
    a_tiles = shared("{dtype}", 8192, 0)
    b_tiles = shared("{dtype}", 16384, 16384)
    full = mbarriers(2, 1, 49152)
    barrier()
    {fetch}
    place = {places}
    sums = {call}
    store(out, place, wait_for_wgmma(0, sums))
"""


def multiply(fetches, call, a, b, /, **arguments):
    """Checks that `call` adds the product of `a` and `b` to the sums that it is given."""
    start = small_integers(len(a), len(b), dtype=torch.float32, device=a.device)
    out, dtype = torch.full_like(start, torch.nan), FROM_TORCH[a.dtype]
    body = MULTIPLY.format(dtype=dtype, fetch="\n    ".join(fetches), places=places(*out.shape), call=call)
    launch(body, shared_bytes=49168, **arguments, start=start, out=out)
    assert torch.equal(out, start + product(a, b))


@pytest.mark.parametrize("majors", ["kk", "kn", "mk", "mn"])
@pytest.mark.parametrize(("m", "n", "dtype"), [(64, 8, F16), (128, 64, BF16), (64, 192, BF16), (64, 256, F16)], ids=str)
def test_wgmma_takes_either_major_of_each_operand(device, majors, m, n, dtype):
    a, b = (small_integers(rows, 64, dtype=dtype, device=device) for rows in (m, n))
    (fetch_a, a_boxes), (fetch_b, b_boxes) = fetch("a", a, majors[0], 0), fetch("b", b, majors[1], 1)
    call = f'wgmma(load(start, place), a_tiles, 0, "{majors[0]}", b_tiles, 0, "{majors[1]}")'
    multiply([fetch_a, fetch_b], call, a, b, a=a_boxes, b=b_boxes)


@pytest.mark.parametrize("major", ["k", "n"])
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"), [(64, 8, 16, BF16), (128, 64, 48, F16), (64, 192, 64, BF16)], ids=str
)
def test_wgmma_takes_its_left_operand_from_registers(device, major, m, n, k, dtype):
    a, b = small_integers(m, k, dtype=dtype, device=device), small_integers(n, 64, dtype=dtype, device=device)
    fetch_b, b_boxes = fetch("b", b, major, 1)
    call = f'wgmma_from_registers(load(start, place), load(a, {places(m, k)}), b_tiles, 0, "{major}")'
    multiply([fetch_b], call, a, b[:, :k], a=a, b=b_boxes)


@pytest.mark.parametrize("dtype", [torch.uint8, F16, torch.float32], ids=str)
@pytest.mark.parametrize("corner", [(1, 2, 0), (2, 15, 32), (0, -3, -16), (3, 0, 0)], ids=str)
def test_a_box_of_a_rank_3_map_comes_swizzled_with_zeros_outside(device, dtype, corner):
    x = torch.randint(1, 100, (3, 24, 64)).to(device, dtype)[:, :20, :48]
    columns = 128 // x.itemsize
    out, piece = torch.ones(16, columns, dtype=dtype, device=device), columns // 8
    body = f"""
        tile = shared("{FROM_TORCH[dtype]}", {16 * columns}, 1024)
        full = mbarriers(1, 1, 0)
        barrier()
        expect_bytes(full, 0, 2048, thread == 5)
        tma_load(tile, 0, x_map, full, 0, thread == 5, i32({corner[0]}), i32({corner[1]}), i32({corner[2]}))
        wait_for_phase(full, 0, 0)
        store(out, thread * {piece}, load(tile, (thread ^ thread // 8 % 8) * {piece}, {piece}), {piece})
    """
    launch(body, shared_bytes=3072, x=Boxes(x, 16), out=out)
    matrix, row, column = corner
    padded = F.pad(x, (16, 128, 3, 16, 0, 1))
    assert torch.equal(out, padded[matrix, row + 3 : row + 19, column + 16 : column + 16 + columns])


@pytest.mark.parametrize("corner", [(0, 1, 8), (1, 12, 40)], ids=str)
def test_a_tma_store_drops_what_lies_outside_its_tensor(device, corner):
    x = torch.randn(16, 64, device=device).to(BF16)
    storage = torch.zeros(2, 32, 128, dtype=BF16, device=device)
    body = f"""
        tile = shared("bf16", 1024, 0)
        store(tile, (thread ^ thread // 8 % 8) * 8, load(x, thread * 8, 8), 8)
        fence_async_proxy()
        warpgroup_barrier()
        tma_store(tile, 0, out_map, thread == 0, {", ".join(map(str, corner))})
        wait_for_tma_stores(0)
    """
    launch(body, shared_bytes=2048, x=x, out=Boxes(storage[:, :20, :72], 16))
    (matrix, row, column), expected = corner, torch.zeros_like(storage)
    expected[matrix, row : row + 16, column : column + 64] = x
    expected[:, 20:], expected[:, :, 72:] = 0, 0
    assert torch.equal(storage, expected)


def test_store_fragments_stores_what_load_fragments_would_load(device):
    x = torch.randn(2, 4, 8, 32, device=device).to(F16)
    out = torch.full_like(x, torch.nan)
    body = """
        source = shared("f16", 2048)
        target = shared("f16", 2048)
        own = (unroll(2) * 128 + thread) * 8
        store(source, own, load(x, own, 8), 8)
        store(target, own, f16(0.0), 8)
        warp_barrier()
        index = unroll(2) * 1024 + warp * 256 + lane % 8 * 32 + lane // 8 * 8
        store_fragments(target, index, joined(load_fragments(source, index), 2), warp != unroll(2))
        warp_barrier()
        store(out, own, load(target, own, 8), 8)
    """
    launch(body, x=x, out=out)
    x[0, 0], x[1, 1] = 0, 0
    assert torch.equal(out, x)


@pytest.mark.parametrize(("m", "n", "k", "tile"), [(264, 72, 136, 64), (136, 248, 136, 256)])
def test_a_pipeline_with_multicast_multiplies_up_to_the_edges(device, m, n, k, tile):
    a, b = small_integers(m, k, device=device), small_integers(n, k, device=device)
    assert torch.equal(run_pipeline(a, b, tile), product(a, b).to(BF16))


def test_one_thread_of_each_warp_is_elected(device):
    out = torch.zeros(128, dtype=torch.int32, device=device)
    launch("\n    store(out, thread, i32(elect_one()))\n", out=out)
    assert out.view(4, 32).sum(1).tolist() == [1] * 4


def test_consumers_take_turns(device):
    a, b = small_integers(320, 128, device=device), small_integers(64, 128, device=device)
    assert torch.equal(run_ping_pong(a, b), product(a, b))


@pytest.mark.parametrize("cluster", [1, 2])
def test_tickets_hand_on_what_consumers_stored(device, cluster):
    a, b = small_integers(64, 256, device=device), small_integers(64, 256, device=device)
    assert torch.equal(run_split(a, b, cluster=cluster), product(a, b))
