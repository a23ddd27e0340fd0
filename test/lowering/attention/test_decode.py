"""Attention for a few queries: which calls get its kernel, what that reads, and that it is as exact as eager."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxfuser.language.target import Target
from fxfuser.runtime.emulator import record_traffic
from fxfuser.runtime.gpu.compile import pipeline

from attention_support import (
    BF16,
    INF,
    OURS,
    SDPA,
    assert_as_close_as_eager,
    assert_route,
    check_attention,
    operands,
    repeated,
    sdpa,
)
from support import logging_backend, plan_for, run_compiled
from target_support import TARGETS

FEW = f"{OURS}it has few queries"


def cached(device, batch=2, heads=4, key_heads=2, queries=1, keys=300, size=64, dtype=BF16):
    return [x.detach() for x in operands(device, batch, heads, queries, keys, size, key_heads, dtype)]


def filled(position, keys):
    return torch.arange(keys.shape[2], device=keys.device)[None] <= position[:, None]


def step(q, k, v, position):
    return sdpa(q, k, v, filled(position, k), enable_gqa=True)


def positions(device, *values):
    return torch.tensor(values, device=device)


def decode_kernel(report):
    assert_route(report, FEW)
    (kernel,) = (kernel for kernel in report.kernels if kernel.name == "attention_decode")
    assert not report.fallbacks
    return kernel


SIZES = {
    "grouped": {},
    "a head each": {"key_heads": 4, "size": 128, "dtype": torch.float16},
    "one head of keys": {"heads": 24, "key_heads": 1, "size": 32, "batch": 1},
    "five queries": {"queries": 5, "size": 80, "keys": 129},
    "large heads": {"size": 256, "batch": 1, "keys": 256},
    "a long cache": {"keys": 4500, "batch": 1, "key_heads": 1, "size": 16},
}


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_any_sizes(device, sizes):
    """The references run on the CPU, since compute-sanitizer aborts in cuBLAS."""
    q, k, v = cached(device, **sizes)
    position = torch.arange(q.shape[2], device=device) + k.shape[2] * 2 // 3
    result, report = run_compiled(step, q, k, v, position)
    on_host = [x.cpu() for x in (q, k, v)]
    eagers, exact = (step(*(x.to(dtype) for x in on_host), position.cpu()) for dtype in (q.dtype, torch.float64))
    assert_as_close_as_eager([result.cpu()], [eagers], [exact])
    decode_kernel(report)


def by_hand(q, k, v, position, fill):
    scores = q @ repeated(k, 2).mT / 8
    return scores.masked_fill(~filled(position, k), fill).softmax(-1) @ repeated(v, 2)


WAYS = {
    "no mask": lambda q, k, v, p: sdpa(q, k, v, enable_gqa=True, scale=0.3),
    "repeated keys": lambda q, k, v, p: sdpa(q, repeated(k, 2), repeated(v, 2), filled(p, k)),
    "a bias for each head": lambda q, k, v, p: sdpa(q, k, v, repeated(k, 2)[:, :, None, :, 0], enable_gqa=True),
    "an added mask": lambda q, k, v, p: sdpa(
        q, k, v, torch.where(filled(p, k), 0, -INF).to(BF16).to(q), enable_gqa=True
    ),
    "a mask for each sequence": lambda q, k, v, p: sdpa(q, k, v, k[:, :1, None, :, 0] > 0, enable_gqa=True),
    "narrower values": lambda q, k, v, p: sdpa(q, k, v[..., :40], filled(p, k), enable_gqa=True),
    "the keys as values": lambda q, k, v, p: sdpa(q, k, k, filled(p, k), enable_gqa=True),
    "by hand": lambda *args: by_hand(*args, -INF),
    "by hand, with the least number": lambda *args: by_hand(*args, torch.finfo(BF16).min),
}


@pytest.mark.parametrize("way", WAYS)
def test_ways_to_write_it(device, way):
    decode_kernel(check_attention(WAYS[way], [*cached(device), positions(device, 170)]))


def test_misaligned_rows_are_copied(device):
    """The reference is our kernel on aligned rows: torch's own faults on these."""
    (q, k, v), position = cached(device), positions(device, 170)
    result, report = run_compiled(lambda q, k, v, p: step(q[..., 1:33], k[..., 1:33], v, p), q, k, v, position)
    assert torch.equal(result, run_compiled(step, q[..., 1:33].clone(), k[..., 1:33].clone(), v, position)[0])
    decode_kernel(report)


def test_a_row_that_is_wholly_masked_gives_what_its_form_gives(device):
    args = [*cached(device, queries=2), positions(device, -1, 200)]
    result = run_compiled(step, *args)[0]
    assert not result[:, :, 0].any() and result[:, :, 1].all()
    for way in ("by hand", "by hand, with the least number"):
        decode_kernel(check_attention(WAYS[way], args))


@pytest.mark.parametrize("way", [step, WAYS["by hand, with the least number"]], ids=["SDPA", "by hand"])
def test_it_reads_each_key_of_the_filled_part_once(way):
    q, k, v = cached("cpu", keys=1024)
    with record_traffic() as launches:
        run_compiled(way, q, k, v, positions("cpu", 95))
    (launch,) = (launch for launch in launches if "k" in launch)
    assert launch["k"][0] == launch["v"][0] == k[:, :, :96].numel() * 2


def test_a_cache_that_grows_needs_one_graph(device):
    calls = [cached(device, keys=keys) for keys in (20, 129, 700)]
    decode_kernel(check_attention(lambda q, k, v: sdpa(q, k, v, enable_gqa=True), *calls, dynamic=True))


def test_blocks_combine_through_global_memory_without_clusters_and_repeat_to_the_bit(monkeypatch, device):
    plan_for(monkeypatch, Target(largest_cluster=1) if device == "cuda" else TARGETS["sm_80"])
    args = [*cached(device, keys=700), positions(device, 600)]
    assert "take_ticket" in decode_kernel(check_attention(step, args)).source
    compiled = torch.compile(step, backend="fxfuser")
    assert all(torch.equal(compiled(*args), compiled(*args)) for _ in range(3))


def under_a_choice(q, k, v, position):
    with sdpa_kernel(SDPBackend.MATH):
        return step(q, k, v, position)


@pytest.mark.parametrize(
    ("fn", "sizes", "trains"),
    [(step, {"queries": 17}, False), (step, {"keys": 127}, False), (step, {}, True), (under_a_choice, {}, False)],
    ids=["17 queries", "few keys", "training", "the user's choice of kernel"],
)
def test_other_calls_stay_with_sdpa(fn, sizes, trains):
    q, k, v = (x.requires_grad_(trains) for x in cached("cpu", **sizes))
    report = check_attention(fn, [q, k, v, torch.arange(q.shape[2]) + 100])
    assert all(kernel.name != "attention_decode" for kernel in report.kernels)
    assert fn is under_a_choice or assert_route(report, SDPA) is None


def test_verify_compares_it_with_sdpa(monkeypatch, device):
    monkeypatch.setenv("FXFUSER_VERIFY", "1")
    monkeypatch.setenv("FXFUSER_CHECK_BOUNDS", "1")
    decode_kernel(check_attention(step, [*cached(device), positions(device, 170)]))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_it_assembles_without_spills(monkeypatch, architecture, size):
    plan_for(monkeypatch, TARGETS[architecture])
    ran = []
    torch.compile(step, backend=logging_backend(ran))(*cached("cpu", size=size), positions("cpu", 170))
    (attention,) = ran[0].attentions.values()
    assert pipeline.compile_kernel(attention.kernel, TARGETS[architecture].capability).spilled_bytes == 0
