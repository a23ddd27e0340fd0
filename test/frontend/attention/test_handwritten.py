"""Attention that is written by hand goes to a fused kernel, however it is spelt."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fxfuser

from attention_support import (
    BF16,
    INF,
    OURS,
    SCALE,
    SDPA,
    UNFUSED,
    B,
    D,
    H,
    L,
    assert_route,
    check_attention,
    lag,
    lower,
    operands,
    quick,
    repeated,
    routes_of,
    weighted,
    with_gradients,
)
from support import logging_backend

slow = pytest.mark.slow
PLAIN, CAUSAL, MASKED, BIASED = (f"{SDPA}it is {kind}" for kind in ("plain", "causal", "masked", "biased"))


def at_least_float(x):
    return torch.promote_types(x.dtype, torch.float32)


def in_three_dimensions(q, k, v):
    heads = q.shape[1]
    q, k, v = (x.flatten(0, 1) for x in (q * SCALE, k, v))
    scores = torch.bmm(q, k.transpose(1, 2)).view(-1, heads, q.shape[1], k.shape[1])
    scores = scores + torch.full(scores.shape[-2:], -INF, dtype=q.dtype, device=q.device).triu(1)
    return torch.bmm(F.softmax(scores.flatten(0, 1), dim=-1), v)


def with_no_term(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    unread = torch.empty(len(q), q.shape[1], k.shape[1], dtype=q.dtype, device=q.device)
    return torch.bmm(torch.baddbmm(unread, q, k.mT, beta=0, alpha=SCALE).softmax(-1), v)


def with_slopes(q, k, v):
    slopes = torch.linspace(0, 0.1, B * H, device=q.device).view(-1, 1, 1) * torch.arange(L, device=q.device)
    scores = slopes.to(BF16).to(q.dtype).baddbmm(q.flatten(0, 1), k.flatten(0, 1).mT, alpha=SCALE)
    return weighted(scores.view(B, H, L, L).masked_fill(lag(q) < 0, -INF), v)


def in_place(q, k, v):
    scores = q @ k.mT
    scores *= SCALE
    scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu_(1), -INF)
    result = weighted(scores, v)
    result += 1
    return result


def channels_first(q, k, v):
    q, k, v = (x.flatten(0, 1).mT.contiguous() for x in (q, k, v))
    weights = torch.einsum("bct,bcs->bts", q * D**-0.25, k * D**-0.25)
    return torch.einsum("bts,bcs->bct", torch.softmax(weights.to(at_least_float(q)), dim=-1).type(weights.dtype), v)


def with_a_floor(q, k, v):
    least = torch.finfo(BF16).min
    mask, order = torch.full((L, L), least, device=q.device), torch.arange(L, device=q.device)
    mask.masked_fill_(order < (order + 1).view(L, 1), 0)
    scores = q @ k.mT * SCALE + mask.to(q.dtype)[None, None].expand(B, 1, L, L)
    return weighted(torch.max(scores, torch.tensor(least, device=q.device)), v)


def with_heads_merged(q, k, v):
    return weighted(q @ k.mT * SCALE, v).transpose(1, 2).contiguous().view(len(q), -1, H * D).sin()


def upcast(q, k, v):
    scores = q.to(at_least_float(q)) @ k.to(at_least_float(q)).mT
    return torch.where(lower(q), scores / 4, torch.full([], -1e9, device=q.device)).softmax(-1).to(v.dtype) @ v


WAYS = {
    "operators": (lambda q, k, v: (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).softmax(dim=-1) @ v, PLAIN),
    "functions": (lambda q, k, v: torch.matmul(F.softmax(torch.matmul(q, k.mT).mul(SCALE), 3), v), PLAIN),
    "scaled operands": (lambda q, k, v: torch.nn.Softmax(-1)((q * 0.5) @ (k / 2).mT) @ v, PLAIN),
    "a negative scale": (lambda q, k, v: weighted(-(q @ k.mT) * SCALE, v), PLAIN),
    "einsum": (
        lambda q, k, v: torch.einsum("bhij,bhjd->bihd", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
        PLAIN,
    ),
    "heads last": (
        lambda q, k, v: torch.einsum("bijh,bhjd->bihd", torch.einsum("bhid,bhjd->bijh", q, k).softmax(2), v),
        PLAIN,
    ),
    "transposed": (lambda q, k, v: (v.mT @ (k @ q.mT * SCALE).masked_fill(~lower(q).T, -INF).softmax(-2)).mT, CAUSAL),
    "one head": (lambda q, k, v: weighted(q[:, 0] @ k[:, 1].mT * SCALE, v[:, 2]), PLAIN),
    "matrices": (lambda q, k, v: F.linear(q[0, 0], k[0, 0]).softmax(1).mm(v[0, 0]), PLAIN),
    "five dimensions": (
        lambda *x: (lambda q, k, v: weighted(q @ k.mT, v))(*(t.unflatten(1, (2, 2)) for t in x)),
        PLAIN,
    ),
    "keys shared by the batch": (lambda q, k, v: weighted(q @ k[0].mT * SCALE, v[0]), PLAIN),
    "channels first": (channels_first, PLAIN),
    "heads merged": (with_heads_merged, PLAIN),
    "baddbmm with no term": (with_no_term, PLAIN),
    "float32 softmax": (lambda q, k, v: F.softmax(q @ k.mT, -1, dtype=at_least_float(q)).to(q.dtype) @ v, PLAIN),
    "inactive dropout": (lambda q, k, v: F.dropout(F.dropout((q @ k.mT).softmax(-1), 0.0), 0.5, False) @ v, PLAIN),
    "a mask that masks nothing": (lambda q, k, v: weighted((q @ k.mT).masked_fill(lag(q) > L, -INF), v), PLAIN),
    "masked_fill": (lambda q, k, v: weighted((q @ k.mT * SCALE).masked_fill(lower(q) == 0, -INF), v), CAUSAL),
    "masked before the scale": (lambda q, k, v: weighted((q @ k.mT).masked_fill(lag(q) < 0, -1e20) / 4, v), CAUSAL),
    "where": (lambda q, k, v: weighted(torch.where(lag(q) >= 0, q @ k.mT * SCALE, -1e4), v), CAUSAL),
    "one minus a mask": (lambda q, k, v: weighted(q @ k.mT * SCALE - 1e9 * (1 - lower(q).to(q.dtype)), v), CAUSAL),
    "bmm and views": (in_three_dimensions, CAUSAL),
    "in place": (in_place, CAUSAL),
    "a floor": (with_a_floor, CAUSAL),
    "float32 scores": (upcast, CAUSAL),
    "a window": (lambda q, k, v: weighted((q @ k.mT * SCALE).masked_fill(lag(q).abs() > 5, -INF), v), MASKED),
    "nearly causal": (lambda q, k, v: weighted((q @ k.mT * SCALE).masked_fill(~lower(q, k, 1), -INF), v), MASKED),
    "baddbmm with slopes": (with_slopes, BIASED),
    "a bias before the scale": (lambda q, k, v: weighted((lag(q) % 3 + q @ k.mT) * SCALE, v), BIASED),
    "a soft cap": (lambda q, k, v: weighted((q @ k.mT / 8).tanh() * 2, v), OURS),
    "a soft cap and a mask": (lambda q, k, v: weighted((q @ k.mT / 8).tanh().masked_fill(~lower(q), -INF), v), OURS),
    "a mask under a soft cap": (lambda q, k, v: weighted((q @ k.mT).masked_fill(~lower(q), -INF).tanh(), v), OURS),
    "scores used twice": (lambda q, k, v: weighted((s := q @ k.mT * SCALE) * s.sigmoid(), v), OURS),
    "a decay": (lambda q, k, v: weighted(q @ k.mT / (1 + lag(q).abs()), v), OURS),
    "a fill of zero": (lambda q, k, v: weighted((q @ k.mT * SCALE).masked_fill(lag(q) < 0, 0), v), OURS),
}


@pytest.mark.parametrize("way", quick(WAYS, "einsum", "in place", "baddbmm with slopes", "a soft cap and a mask"))
def test_a_way_to_write_it_is_fused(way, device):
    fn, route = WAYS[way]
    assert_route(check_attention(fn, operands(device)), route)


@pytest.mark.parametrize("way", ["operators", pytest.param("einsum", marks=slow)])
def test_the_gradient_reaches_sdpa_with_the_strides_of_its_result(way, device):
    """Torch 2.11 gives cuDNN's backward the plan of an earlier call, whatever the gradient's strides were there."""
    ran = []
    with_gradients(torch.compile(WAYS[way][0], backend=logging_backend(ran)), operands(device))
    (call,) = (node for node in ran[-1].plan.graph.nodes if "_scaled_dot_product" in str(node.target))
    gradient, result = call.args[0], next(x for x in call.args[4:] if getattr(x, "type", None))
    assert gradient.layout[:2] == result.layout[:2]


@slow
@pytest.mark.parametrize(
    "way", ["operators", "heads last", "heads merged", "where", "bmm and views", "in place", "a soft cap and a mask"]
)
def test_one_graph_serves_all_sizes(way, device):
    fn, route = WAYS[way]
    calls = operands(device, batch=3), operands(device, batch=5, queries=50)
    assert_route(check_attention(fn, *calls, dynamic=True), route)


@slow
@pytest.mark.parametrize("way", ["masked_fill", "in place", "a soft cap"])
def test_float16_in_inference_mode(way, device):
    fn, route = WAYS[way]
    with torch.inference_mode():
        args = [x.detach() for x in operands(device, dtype=torch.float16)]
        assert_route(check_attention(fn, args), route)


def grouped_by_einsum(q, k, v):
    scores = torch.einsum("bhgid,bhjd->bhgij", q.unflatten(1, (2, 2)), k) * SCALE
    return torch.einsum("bhgij,bhjd->bhgid", scores.masked_fill(~lower(q, k), -INF).softmax(-1), v).flatten(1, 2)


SHARING = {
    "expand and reshape": lambda q, k, v: weighted(q @ repeated(k, 2).mT * SCALE, repeated(v, 2)),
    "repeat_interleave": lambda q, k, v: weighted(q @ k.repeat_interleave(2, 1).mT, v.repeat_interleave(2, 1)),
    "broadcast": lambda q, k, v: weighted(q @ k[:, :1].mT * SCALE, v[:, :1]),
    "einsum": grouped_by_einsum,
}


@pytest.mark.parametrize("way", quick(SHARING, "expand and reshape"))
def test_heads_that_share_their_keys_do_not_copy_them(way, device):
    (route,) = routes_of(check_attention(SHARING[way], operands(device, keys=56, key_heads=2)))
    assert route.startswith(SDPA) and route.endswith("its heads share their keys")


@slow
def test_heads_that_are_tiled_keep_their_order(device):
    def fn(q, k, v):
        return weighted(q @ k.repeat(1, 2, 1, 1).mT * SCALE, repeated(v, 2))

    assert routes_of(check_attention(fn, operands(device, key_heads=2))) == [PLAIN]


@slow
def test_merging_the_heads_takes_no_kernel(device):
    def fn(q, k, v, weight):
        return F.linear(weighted(q @ k.mT * SCALE, v).transpose(1, 2).reshape(B, L, -1), weight)

    args = [x.detach() for x in operands(device)]
    report = check_attention(fn, [*args, torch.randn(8, H * D, device=device).to(BF16)])
    assert not any("clone" in op for partition in report.partitions for op in partition.ops), str(report)


@slow
def test_a_learnt_temperature_scales_the_queries(device):
    def fn(q, k, v, temperature):
        return weighted(q @ k.mT * temperature.square(), v)

    temperature = torch.linspace(0.3, 0.9, H, device=device).view(H, 1, 1).to(BF16).requires_grad_()
    assert_route(check_attention(fn, [*operands(device), temperature]), PLAIN)


@slow
@pytest.mark.parametrize("cap", [False, True])
def test_a_scale_that_varies_compiles_once(cap, device):
    def fn(q, k, v, scale):
        return weighted((q @ k.mT * scale).tanh() if cap else q @ k.mT * scale, v)

    calls = ([*operands(device, batch=3), scale] for scale in (0.25, 0.3))
    assert_route(check_attention(fn, *calls, dynamic=True), OURS if cap else PLAIN)


@pytest.mark.parametrize("is_inside", [True, pytest.param(False, marks=slow)])
def test_autocast(is_inside, device):
    def exact(q, k, v, keeps):
        return weighted(q @ k.mT * SCALE + torch.where(keeps, 0.0, torch.finfo(torch.float32).min), v)

    fn = torch.autocast(device, BF16)(exact)
    keeps = torch.rand(B, 1, 1, L, device=device) < 0.8
    args = [*operands(device, dtype=torch.float32), keeps]
    with torch.autocast(device, BF16, enabled=not is_inside):
        assert_route(check_attention(fn if is_inside else exact, args, exact=exact), MASKED)


@slow
def test_a_float32_bias_is_not_rounded(device):
    def fn(q, k, v, bias):
        return (q @ k.mT * SCALE + bias).softmax(-1).to(v.dtype) @ v

    report = check_attention(fn, [*operands(device), torch.randn(H, L, L, device=device) + 500])
    assert_route(report, f"{OURS}SDPA would round its bias")


@slow
def test_attention_inside_a_checkpoint_and_on_its_own_result(device):
    def layer(x, v):
        return weighted(x @ x.mT * SCALE, v).transpose(1, 2).contiguous().transpose(1, 2)

    def fn(q, k, v):
        return checkpoint(layer, layer(layer(q, k), v), v, use_reentrant=False)

    assert routes_of(check_attention(fn, operands(device)))[:3] == [PLAIN] * 3


# Each form takes the scores, and a boolean tensor that says which to keep.
LEAST = torch.finfo(BF16).min
MASKINGS = {
    "a fill of minus infinity": lambda s, keeps: s.masked_fill(~keeps, -INF),
    "a finite fill": lambda s, keeps: s.masked_fill(~keeps, LEAST),
    "a small fill": lambda s, keeps: torch.where(keeps, s, -1e4),
    "a term of minus infinity": lambda s, keeps: s + torch.where(keeps, 0, -INF).to(s.dtype),
    "a finite term": lambda s, keeps: s + torch.where(keeps, 0, LEAST).to(s.dtype),
    "a term that is subtracted": lambda s, keeps: s - 1e30 * (~keeps).to(s.dtype),
    "a fill of the scores' size": lambda s, keeps: torch.where(keeps, s, torch.full_like(s, LEAST)),
    "a fill after a term": lambda s, keeps: (s + (keeps.cumsum(-1) % 2).to(s.dtype)).masked_fill(~keeps, LEAST),
}


def with_empty_rows(device):
    """The first of the batch has rows with no key, and the second has none such."""
    keeps = torch.rand(B, 1, L, L, device=device) < 0.7
    keeps[0, :, 5:20] = False
    return keeps


@pytest.mark.parametrize("route", [SDPA, pytest.param(OURS, marks=slow)], ids=["sdpa", "ours"])
@pytest.mark.parametrize("form", quick(MASKINGS, "a fill of minus infinity", "a finite term"))
def test_wholly_masked_rows_are_as_in_eager(form, route, device):
    def fn(q, k, v, keeps):
        scores = q @ repeated(k, 2).mT * SCALE
        return weighted(MASKINGS[form](scores.tanh() if route == OURS else scores, keeps), repeated(v, 2))

    assert_route(check_attention(fn, [*operands(device, key_heads=2), with_empty_rows(device)]), route)


@slow
@pytest.mark.parametrize("low", [-INF, LEAST])
def test_a_bias_that_is_an_argument_may_mask_whole_rows(low, device):
    bias = torch.randn(B, 1, L, L, device=device).masked_fill(~with_empty_rows(device), low).to(BF16)
    report = check_attention(lambda q, k, v, bias: weighted(q @ k.mT * SCALE + bias, v), [*operands(device), bias])
    assert_route(report, BIASED)


@slow
def test_a_mask_from_positions_may_mask_whole_rows(device):
    report = check_attention(lambda q, k, v: weighted((q @ k.mT).masked_fill(lag(q) <= 0, -1e9), v), operands(device))
    assert_route(report, MASKED)


@slow
def test_the_contents_of_a_captured_mask_are_not_assumed(device):
    args = operands(device)
    future = ~lower(args[0])

    def calls():
        yield args
        future.copy_(future.T.clone())
        yield args

    assert_route(check_attention(lambda q, k, v: weighted((q @ k.mT).masked_fill(future, -INF), v), *calls()), MASKED)


@slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_layers_share_one_block_mask(dynamic, device, monkeypatch):
    monkeypatch.setattr("fxfuser.frontend.attention.generated._LEAST_TO_SKIP", 256)

    def fn(q, k, v, future):
        for _ in range(2):
            q = weighted((q @ k.mT * SCALE).masked_fill(future, -INF), v)
        return q

    args = operands(device, batch=1, heads=1, queries=300)
    report = check_attention(fn, [*args, (lag(args[0]) < 0) | (lag(args[0]) > 140)], dynamic=dynamic)
    assert_route(report, *[f"{OURS}they skip the blocks"] * 2)
    assert sum(op.startswith("cumsum") for partition in report.partitions for op in partition.ops) == 4, str(report)
    assert not report.fallbacks


def returns_probabilities(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def updates_a_view(q, k, v):
    scores = q @ k.mT
    scores[..., :3] = -INF
    return weighted(scores, v)


def shows_an_update(q, k, v):
    scores = q @ k.mT
    first = scores[:, 0]
    return weighted(scores.mul_(SCALE), v), first + 1


def updates_the_keys(q, k, v):
    k = k.detach() * v.detach()
    scores = q.detach() @ k.mT
    k.zero_()
    return weighted(scores, v), k


def updates_the_mask(q, k, v):
    future = v.detach()[..., :1].mT > 1
    scores = (q.detach() @ k.detach().mT).masked_fill(future, -INF)
    future.zero_()
    return weighted(scores, v), future


def without_gradients(q, k, v):
    with torch.no_grad():
        weights = (q @ k.mT).softmax(-1)
    return weights @ v


NEAR_MISSES = {
    "the wrong axis": (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, "its softmax is not along the keys"),
    "over the heads": (lambda q, k, v: (q @ k.mT).softmax(1) @ v, "its softmax is not along the keys"),
    "transposed weights": (lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v, "its softmax is not along the keys"),
    "over all scores": (lambda q, k, v: (q @ k.mT).flatten(2).softmax(-1).view(B, H, L, L) @ v, "its softmax is not"),
    "probabilities returned": (returns_probabilities, "its probabilities are returned"),
    "probabilities used": (lambda q, k, v: (p := (q @ k.mT).softmax(-1)) @ v + p @ q, "its probabilities are used"),
    "scores returned": (lambda q, k, v: (weighted(s := q @ k.mT, v), s[0]), "its scores are returned"),
    "a reduction": (lambda q, k, v: weighted((s := q @ k.mT) / s.abs().amax(-1, True), v), "its scores are used"),
    "a shift": (lambda q, k, v: weighted((q @ k.mT).roll(1, -1), v), "its scores go through aten.roll"),
    "a shift by views": (
        lambda q, k, v: weighted(F.pad(q @ k.mT, (1, 0)).view(B, H, -1, L)[:, :, 1:], v),
        "its scores go",
    ),
    "symmetric scores": (lambda q, k, v: weighted((s := q @ k.mT) + s.mT, v), "its scores meet a transpose"),
    "squared weights": (lambda q, k, v: (q @ k.mT).softmax(-1).square() @ v, "its probabilities go through aten.pow"),
    "an update of a view": (updates_a_view, None),
    "an update that a view shows": (shows_an_update, "its scores are used elsewhere"),
    "an update of the keys": (updates_the_keys, "one of its operands is updated"),
    "an update of the mask": (updates_the_mask, "one of its operands is updated"),
    "detached scores": (lambda q, k, v: weighted((q @ k.mT).detach(), v), "its scores go through aten.detach"),
    "no_grad": (without_gradients, "a part of it runs without gradients"),
    "log_softmax": (lambda q, k, v: (q @ k.mT).log_softmax(-1) @ v, None),
    "few keys": (lambda q, k, v: weighted(q @ k[:, :, :8].mT, v[:, :, :8]), "8 keys would fill little"),
    "float32": (lambda q, k, v: weighted(q.float() @ k.float().mT, v.float()), "its queries, keys and values are not"),
    "a learnt bias": (lambda q, k, v: weighted(q @ k.mT + v[..., :1].mT, v), "its bias needs a gradient"),
    "two products": (lambda q, k, v: weighted(q @ k.mT + q @ v.mT, v), "its bias needs a gradient"),
}


def assert_left_alone(fn, args, reason, monkeypatch):
    """The plan is the one without the pass, and `explain` says why."""
    report = fxfuser.explain(fn, *args)
    assert [route[: len(UNFUSED + reason)] for route in routes_of(report)] == [UNFUSED + reason] if reason else True
    monkeypatch.setenv("FXFUSER_DISABLE", "fuse_attention")
    plans = ([partition.ops for partition in each.partitions] for each in (report, fxfuser.explain(fn, *args)))
    assert next(plans) == next(plans)


@pytest.mark.parametrize(
    "miss", quick(NEAR_MISSES, "the wrong axis", "probabilities returned", "an update of the keys")
)
def test_a_near_miss_is_left_alone(miss, device, monkeypatch):
    fn, reason = NEAR_MISSES[miss]
    assert_left_alone(fn, operands(device, batch=B), reason, monkeypatch)


@slow
def test_a_head_size_that_no_kernel_takes(device, monkeypatch):
    q, k, _ = operands(device, size=260)
    reason = "no enabled kernel of SDPA takes heads of size 260 and 4"
    assert_left_alone(lambda q, k: weighted(q @ k.mT, k[..., :4]), [q, k], reason, monkeypatch)


@slow
def test_many_queries_with_few_keys_train_as_matmuls(device, monkeypatch):
    args = operands(device, batch=1, heads=1, queries=2100, keys=32)
    assert_left_alone(WAYS["operators"][0], args, "with so few keys for so many queries", monkeypatch)


@slow
def test_sdpa_is_not_used_where_the_user_has_switched_its_kernels_off(device):
    def fn(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            first = weighted(q @ k.mT * SCALE, v)
        return weighted(first @ k.mT * SCALE, v)

    assert_route(check_attention(fn, operands(device)), f"{OURS}no enabled kernel of SDPA", PLAIN)


@slow
def test_deterministic_algorithms_keep_sdpas_backward_out(device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        assert_route(check_attention(WAYS["operators"][0], operands(device)), f"{OURS}SDPA's backward is slow")
    finally:
        torch.use_deterministic_algorithms(False)


def with_dropout(q, k, v):
    return F.dropout((q @ k.mT * SCALE).softmax(-1), 0.25) @ v


@slow
def test_eager_random_keeps_eagers_dropout(device, monkeypatch):
    monkeypatch.setenv("FXFUSER_EAGER_RANDOM", "1")
    assert_left_alone(with_dropout, operands(device), "under eager_random", monkeypatch)


@slow
def test_dropout_goes_to_a_kernel_that_has_it(device, monkeypatch):
    if device == "cpu":  # Its fused kernel has none, so the math path stands in.
        monkeypatch.setattr("fxfuser.frontend.attention.library.has_fused_kernel", lambda *arguments: True)
    q, k, _ = (x.detach() * 0 for x in operands(device, queries=64, size=64))
    identity = torch.eye(64, device=device, dtype=BF16).expand(B, H, 64, 64).clone().requires_grad_()
    assert routes_of(fxfuser.explain(with_dropout, q, k, identity))[0].startswith(PLAIN if device == "cuda" else "")
    weights = torch.compile(with_dropout, backend="fxfuser")(q, k, identity)
    torch.testing.assert_close(weights, (weights != 0).to(BF16) / 64 / 0.75)
    assert 0.23 < (weights == 0).float().mean() < 0.27
    (gradient,) = torch.autograd.grad(weights, identity, identity)
    torch.testing.assert_close(gradient, weights.mT)


@slow
def test_few_queries_under_a_mask_go_to_kernels_that_split_the_keys(device):
    def fn(q, k, v, padding):
        return weighted((q @ k.mT * SCALE).masked_fill(padding, -INF), v)

    args = [x.detach() for x in operands(device, batch=1, heads=2, queries=1, keys=2100)]
    assert_route(check_attention(fn, [*args, torch.arange(2100, device=device) > 1500]), f"{OURS}it has few")


@slow
def test_the_caller_may_update_the_result_before_the_backward(device):
    args = [x.detach().contiguous().requires_grad_() for x in operands(device)]
    compiled = torch.compile(WAYS["operators"][0], backend="fxfuser")
    gradients = (torch.autograd.grad(result.sum(), args) for result in (compiled(*args).add_(1), compiled(*args)))
    torch.testing.assert_close(*gradients)


@slow
def test_attention_in_regions(device):
    layer = torch.compiler.nested_compile_region(lambda q, k, v: weighted(q @ k.transpose(2, 3) * SCALE, v))
    report = check_attention(lambda q, k, v: layer(layer(layer(q.contiguous(), k, v), k, v), k, v), operands(device))
    assert PLAIN in str(report) and "aten.bmm.default" not in report.fallbacks, str(report)


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, pytest.param(WAYS["operators"][0], marks=slow)])
def test_attention_in_the_regions_of_equal_layers_whose_bodies_dynamo_merges(attend, device):
    @torch.compiler.nested_compile_region
    def layer(x, gain):
        return attend(x * gain, x, x)

    def fn(x, first, second, third):
        return layer(layer(layer(x, first), second), third)

    x = operands(device)[0].detach().contiguous()
    gains = [torch.rand(D, dtype=BF16, device=device, requires_grad=True) for _ in range(3)]
    report = check_attention(fn, [x, *gains])
    assert report.kernels and "aten.bmm.default" not in report.fallbacks, str(report)


@slow
@pytest.mark.parametrize("trains", [False, True])
def test_attention_in_a_branch_is_fused_only_for_inference(trains, device):
    def fn(x, flag):
        return torch.cond(flag, lambda x: weighted(x @ x.transpose(2, 3) * SCALE, x), lambda x: x * 2, (x,))

    x = operands(device)[0].detach().contiguous().requires_grad_(trains)
    report = check_attention(fn, [x, torch.tensor(True, device=device)])
    assert ("aten.bmm.default" in report.fallbacks) == trains and (UNFUSED if trains else PLAIN) in str(report)


@slow
def test_attention_under_torch_func_is_left_alone(device):
    fn = torch.func.vmap(WAYS["operators"][0])
    assert not routes_of(check_attention(fn, operands(device)))


def test_a_graph_with_no_softmax_is_not_traced(monkeypatch):
    monkeypatch.setattr("fxfuser.frontend.attention.calls.Calls.__init__", None)
    assert not routes_of(fxfuser.explain(lambda x: (x @ x).log_softmax(-1) @ x, torch.ones(4, 4)))


def test_large_scores_that_are_not_fused_get_a_warning(monkeypatch, device):
    monkeypatch.setattr("fxfuser.frontend.attention.handwritten._BYTES_TO_WARN_OF", B * H * L * L * 4)
    fn, args = WAYS["operators"][0], [x.detach() for x in operands(device, dtype=torch.float32)]
    with pytest.warns(fxfuser.FallbackWarning, match="an attention, since .* not all float16 .* scores, of 0 MiB"):
        fxfuser.explain(fn, *args)
