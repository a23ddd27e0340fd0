"""The user's own calls of SDPA lose the masks and the copies of keys that they do not need."""

import functools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxfuser

import attention_support
from attention_support import (
    BF16,
    INF,
    OURS,
    SDPA,
    UNFUSED,
    L,
    assert_route,
    check_attention,
    lag,
    lower,
    quick,
    repeated,
    routes_of,
    sdpa,
)
from support import check_calls

# At the other tests' size, torch 2.11 would reuse their cuDNN plans, whose gradients have other strides.
operands = functools.partial(attention_support.operands, size=32)

slow = pytest.mark.slow
DROPPED, CAUSAL, KEPT = (f"{SDPA}{why}" for why in ("its mask masks nothing", "its mask is causal", "it is called by"))


def by_sequences(q, step=1):
    """As transformers builds it: a sequence ends where the positions do not rise by one."""
    batch, order = (torch.arange(size, device=q.device) for size in (len(q), q.shape[2]))
    positions = (order * step)[None].expand(len(q), -1)
    sequences = (torch.diff(positions, prepend=positions[:, :1] - 1, dim=-1) != 1).cumsum(-1)
    batch, rows, columns = batch[:, None, None, None], order[None, None, :, None], order[None, None, None]
    is_past = positions[batch, columns] <= positions[batch, rows]
    return rows.new_ones((), dtype=torch.bool) & is_past & (sequences[batch, rows] == sequences[batch, columns])


def with_a_hole(q):
    mask = lower(q)
    mask[7, 3] = False
    return mask


def updated_through_a_view(q):
    mask = lower(q)
    mask[:, 0].logical_not_()
    return mask


MASKS = {
    "ones": (lambda q: q.new_ones(q.shape[2], q.shape[2], dtype=torch.bool), DROPPED),
    "zeros": (lambda q: q.new_zeros(1, q.shape[1], 1, q.shape[2]), DROPPED),
    "repeated along the keys": (lambda q: (lag(q)[:, :1] >= 0).expand(len(q), 1, -1, q.shape[2]), DROPPED),
    "tril": (lower, CAUSAL),
    "not triu": (lambda q: ~q.new_ones(q.shape[2], q.shape[2]).triu(1).bool(), CAUSAL),
    "minus infinity": (lambda q: q.new_full([q.shape[2]] * 2, -INF).triu_(1), CAUSAL),
    "the least float": (lambda q: torch.where(lag(q) > -1, q.new_zeros(()), torch.finfo(BF16).min), CAUSAL),
    "a slice of a larger one": (
        lambda q: q.new_ones(99, 99, dtype=torch.bool).tril()[: q.shape[2], : q.shape[2]],
        CAUSAL,
    ),
    "a window of all keys": (lambda q: (lag(q) >= 0) & (lag(q) < q.shape[2]), CAUSAL),
    "one sequence": (by_sequences, CAUSAL),
    "many sequences": (lambda q: by_sequences(q, 2), KEPT),
    "one key more": (lambda q: lower(q, diagonal=1), KEPT),
    "one key less": (lambda q: lower(q, diagonal=-1), KEPT),
    "a window of all but one": (lambda q: (lag(q) >= 0) & (lag(q) < q.shape[2] - 1), KEPT),
    "the future": (lambda q: lower(q).T, KEPT),
    "a slice off the diagonal": (lambda q: q.new_ones(99, 99, dtype=torch.bool).tril()[1 : L + 1, :L], KEPT),
    "a float tril, which is a bias": (lambda q: lower(q).to(q.dtype), KEPT),
    "a mild penalty": (lambda q: q.new_full([q.shape[2]] * 2, -5).triu(1), KEPT),
    "causal in some heads": (lambda q: lag(q) >= -torch.arange(q.shape[1], device=q.device).view(1, -1, 1, 1), KEPT),
    "with padding": (lambda q: lower(q) & (q[:, 0, :, 0] < 1)[:, None, None], KEPT),
    "positions that overflow": (lambda q: (lag(q) * 8).to(torch.int8) >= 0, KEPT),
    "a hole": (with_a_hole, KEPT),
    "an update through a view": (updated_through_a_view, KEPT),
}


@pytest.mark.parametrize("mask", quick(MASKS, "repeated along the keys", "one sequence", "a window of all but one"))
def test_a_mask_from_positions(mask, device):
    build, route = MASKS[mask]
    assert_route(check_attention(lambda q, k, v: sdpa(q, k, v, build(q)), operands(device)), route)


@slow
def test_a_mask_that_eager_transposes_and_the_tracer_does_not(device, request):
    if device == "cuda":
        reason = "eager takes the math path for this mask, whose result has other strides"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    report = check_attention(lambda q, k, v: sdpa(q, k, v, lower(q) & (q[:, :1, None, :, 0] < 1)), operands(device))
    assert_route(report, KEPT)


@slow
@pytest.mark.parametrize("mask", ["repeated along the keys", "not triu", "a window of all keys", "one sequence"])
def test_a_mask_at_symbolic_sizes(mask, device):
    build, route = MASKS[mask]
    calls = operands(device, batch=3), operands(device, batch=5, queries=56)
    assert_route(check_attention(lambda q, k, v: sdpa(q, k, v, build(q)), *calls, dynamic=True), route)


@slow
def test_a_window_that_holds_only_the_traced_length_is_not_causal(device):
    calls = operands(device, batch=3), operands(device, batch=3, queries=72)
    report = check_attention(lambda q, k, v: sdpa(q, k, v, (lag(q) >= 0) & (lag(q) < 50)), *calls, dynamic=True)
    assert_route(report, KEPT)


@slow
@pytest.mark.parametrize(("diagonal", "route"), [(0, CAUSAL), (16, KEPT)])
def test_the_flag_counts_from_the_first_key(diagonal, route, device):
    args = operands(device, keys=L + 16)
    assert_route(check_attention(lambda q, k, v: sdpa(q, k, v, lower(q, k, diagonal)), args), route)


@slow
def test_float32_and_five_dimensions(device):
    args = [x[None].detach().requires_grad_() for x in operands(device, dtype=torch.float32)]
    report = check_calls(lambda q, k, v: sdpa(q, k, v, lower(q)) + 1, [args], dynamic=False, fallbacks=None)
    assert routes_of(report) == [f"{UNFUSED}SDPA takes its math path, which stores the scores"]


@slow
def test_the_route_of_three_dimensions_is_the_one_that_this_torch_takes(device):
    args = [x[0].detach().requires_grad_() for x in operands(device, dtype=torch.float32)]
    report = check_calls(lambda q, k, v: sdpa(q, k, v, lower(q)) + 1, [args], dynamic=False, fallbacks=None)
    (route,) = routes_of(report)
    assert route.startswith(UNFUSED if "aten.bmm.default" in report.fallbacks else CAUSAL), str(report)


@pytest.mark.parametrize("mask", [True, pytest.param(False, marks=slow)])
def test_repeated_keys_are_passed_once(mask, device):
    def fn(q, k, v):
        return sdpa(q, repeated(k, 2), v.repeat_interleave(2, 1), lower(q) if mask else None, scale=0.3)

    (route,) = routes_of(check_attention(fn, operands(device, key_heads=2)))
    assert route.startswith(CAUSAL if mask else SDPA) and route.endswith("which are not copied")


@slow
def test_keys_that_are_updated_after_their_copy_are_not_shared(device):
    def fn(q, k, v):
        k = k * 2
        copy = repeated(k, 2)
        k.zero_()
        return sdpa(q, copy, repeated(v, 2))

    assert_route(check_attention(fn, operands(device, key_heads=2)), KEPT)


@slow
@pytest.mark.parametrize("is_restricted", [False, True])
def test_a_long_boolean_mask_goes_to_our_kernels_unless_the_user_chose_others(is_restricted, device, monkeypatch):
    monkeypatch.setattr("fxfuser.frontend.attention.generated._LEAST_TO_SKIP", 256)

    def fn(q, k, v, mask):
        return sdpa(q, repeated(k, 2), repeated(v, 2), mask)

    args = operands(device, batch=1, heads=2, key_heads=1, queries=260)
    mask = (lag(args[0]) > 0) & (lag(args[0]) < 100)  # The first row is empty, and gives zeros.
    backends = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    with sdpa_kernel(backends[:3] if is_restricted else backends):
        assert_route(check_attention(fn, [*args, mask]), SDPA if is_restricted else OURS)


@slow
def test_the_users_choice_of_the_math_path_stands(device):
    def fn(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            return sdpa(q, k, v, lower(q))

    assert_route(check_attention(fn, operands(device)), UNFUSED)


@slow
def test_eager_random_keeps_the_mask_of_a_call_with_dropout(device, monkeypatch):
    monkeypatch.setenv("FXFUSER_EAGER_RANDOM", "1")
    report = fxfuser.explain(lambda q, k, v: sdpa(q, k, v, lower(q), dropout_p=0.5), *operands(device))
    assert any("tril" in partition.ops for partition in report.partitions) and CAUSAL not in str(report)
