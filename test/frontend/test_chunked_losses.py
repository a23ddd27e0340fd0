"""Losses over a linear layer's logits, computed in chunks of tokens."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxfuser
from fxfuser.frontend import losses
from fxfuser.inspection.report import Report
from fxfuser.partition import in_place_reuse
from fxfuser.rewrites import matmuls

from support import logging_backend, replica, run_compiled

CLASSES, WIDTH = 24, 4
AHEAD, AGAIN = "the forward computes their gradients too", "the backward computes them again"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Two chunks for any logits of eight tokens or more."""
    for name, value in {"_FAST_TOKENS": 4, "_FAST_BYTES": 1, "_MOST_FAST_CHUNKS": 2, "_LEAST_TOKENS": 100}.items():
        monkeypatch.setattr(losses, name, value)
    monkeypatch.setattr(in_place_reuse, "_LEAST_BYTES", 0)


@pytest.fixture
def small_gpu(monkeypatch):
    """All logits are large for it."""
    monkeypatch.setattr(losses, "memory_of", lambda device: 1024)


def operands(device, batch=3, length=7, dtype=torch.float32, classes=CLASSES, width=WIDTH):
    shapes = (batch, length, width), (classes, width), (classes,)
    x, w, b = (torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes)
    labels = torch.randint(classes, (batch, length), device=device)
    labels[0, 1:3] = -100
    return x, w, b, labels


def entropy(logits, labels, **how):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **how)


def plain(x, w, b, labels):
    return entropy(F.linear(x, w), labels)


def per_token(x, w, b, labels):
    return entropy(F.linear(x, w, b), labels, reduction="none")


def picked(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def with_z_loss(x, w, b, labels):
    logits = x @ w.t() + b
    return entropy(logits, labels) + logits.logsumexp(-1).square().mean() / 8


def with_accuracy(x, w, b, labels):
    logits = F.linear(x, w)
    return entropy(logits, labels), (logits.argmax(-1) == labels).sum()


def focal(x, w, b, labels):
    each = per_token(x, w, b, labels)
    return ((1 - (-each).exp()) ** 2 * each).mean()


def masked_mean(x, w, b, labels):
    each = per_token(x, w, b, labels)
    mask = (labels.flatten() % 3 > 0).float()
    return (each * mask).sum() / mask.sum()


def clipping_its_gradient(x, w, b, labels):
    logits = F.linear(x, w)
    logits.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return entropy(logits, labels)


WITH_GRADIENTS_AHEAD = {
    "plain": plain,
    "bias, smoothing, weights": lambda x, w, b, y: entropy(
        F.linear(x, w, b), y, label_smoothing=0.1, weight=b.detach().abs()
    ),
    "soft cap, sum, scaled": lambda x, w, b, y: entropy((F.linear(x, w) / 3).tanh() * 3, y, reduction="sum") / y.max(),
    "another ignored class": lambda x, w, b, y: entropy(x @ w.t().contiguous(), y.clamp(min=0), ignore_index=0),
    "tied": lambda x, w, b, y: entropy(F.linear(w[y.clamp(min=0)] + x, w), y),
    "frozen weight": lambda x, w, b, y: entropy(F.linear(x, w.detach()), y),
    "frozen tokens": lambda x, w, b, y: entropy(F.linear(x.detach(), w), y),
    "shifted logits": lambda x, w, b, y: entropy(F.linear(x, w, b).tanh()[:, :-1], y[:, 1:]),
    "classes second": lambda x, w, b, y: F.cross_entropy(F.linear(x, w)[:, 1:].transpose(1, 2), y[:, 1:]),
    "fewer classes": lambda x, w, b, y: entropy(F.linear(x, w)[..., 2:-1], y.clamp(max=9)),
    "soft labels": lambda x, w, b, y: F.cross_entropy(
        F.linear(x, w).flatten(0, 1), (y.view(-1, 1) * b.detach()).softmax(1)
    ),
    "learnt temperature": lambda x, w, b, y: entropy(F.linear(x, w) * b[0], y),
    "by hand, shifted late": lambda x, w, b, y: (
        -F.linear(x, w).log_softmax(-1)[:, :-1].gather(2, y[:, 1:, None].clamp(min=0)).mean()
    ),
    "perplexity": lambda *args: (plain(*args) / 4).exp(),
    "z-loss": with_z_loss,
    "accuracy": with_accuracy,
    "focal": focal,
    "masked mean": masked_mean,
}
WITH_LOGITS_AGAIN = {
    "no reduction": per_token,
    "for each sequence": lambda x, w, b, y: F.logsigmoid(picked(F.linear(x, w), y).sum(1).diff()).mean(),
    "clipped gradient": clipping_its_gradient,
}


def outcome(fn, args, scale=0.7):
    """The results of `fn` on copies of `args`, and their gradients."""
    args = [*map(replica, args)]
    results = fn(*args)
    loss, *others = results if isinstance(results, tuple) else [results]
    if not loss.requires_grad:
        return [loss, *others]
    seed = torch.linspace(scale, 2 * scale, loss.numel()).view(loss.shape).to(loss)
    return [loss.detach(), *others, *torch.autograd.grad(loss, args[:3], seed, allow_unused=True)]


def compiled(fn, dynamic=False, **options):
    ran = []
    return torch.compile(fn, backend=logging_backend(ran, **options), fullgraph=True, dynamic=dynamic), ran


def check_loss(fn, *calls, note, dynamic=False, **options):
    """Holds one compilation of `fn` to eager in all `calls`, and its first report to `note`."""
    run, ran = compiled(fn, dynamic, **options)
    reports = []
    for args in calls:
        torch.testing.assert_close(outcome(run, args), outcome(fn, args), rtol=1e-4, atol=1e-5, equal_nan=True)
        reports.append(Report(dict.fromkeys(ran)))
    assert note in str(reports[0]) and reports[0].kernels, str(reports[0])
    assert len({graph for graph in ran if graph.role != "backward"}) == 1
    if "not chunked" not in note:
        tokens = calls[0][3].numel()
        made = (node.new_bytes for graph in ran for node in graph.plan.graph.nodes if node.type and node.inputs)
        assert fn is WITH_GRADIENTS_AHEAD["soft labels"] or max(made) < tokens * CLASSES * 4, str(reports[0])
    return reports[0]


def mostly_slow(names, quick):
    return [pytest.param(name, marks=() if k < quick else pytest.mark.slow) for k, name in enumerate(names)]


@pytest.mark.parametrize("name", mostly_slow(WITH_GRADIENTS_AHEAD, quick=8))
def test_the_forward_computes_the_gradients(device, name):
    report = check_loss(WITH_GRADIENTS_AHEAD[name], operands(device), note=AHEAD)
    assert not any("mm" in op for partition in report._graphs[1].partitions for op in partition.fallbacks)


@pytest.mark.parametrize("name", mostly_slow(WITH_LOGITS_AGAIN, quick=1))
def test_the_backward_computes_large_logits_again(device, small_gpu, name):
    check_loss(WITH_LOGITS_AGAIN[name], operands(device), note=AGAIN)


def test_small_logits_are_computed_again_only_under_a_checkpoint(device):
    check_loss(per_token, operands(device), note="not chunked: its gradients are not multiples of one number, and")
    check_loss(lambda *args: checkpoint(plain, *args, use_reentrant=False), operands(device), note=AGAIN)


@pytest.mark.parametrize("name", mostly_slow(["shifted logits", "plain", "no reduction", "z-loss"], quick=1))
def test_one_compilation_serves_any_number_of_tokens(device, small_gpu, name):
    fn = (WITH_GRADIENTS_AHEAD | WITH_LOGITS_AGAIN)[name]
    calls = [operands(device, *sizes) for sizes in ((3, 7), (2, 5), (5, 11))]
    check_loss(fn, *calls, note="chunk 2 of 2", dynamic=True)


@pytest.mark.slow
def test_label_smoothing_over_a_symbolic_number_of_classes(device):
    def fn(x, w, b, labels):
        return F.cross_entropy(F.linear(x, w.detach()), labels, label_smoothing=0.1)

    x, w, b, labels = operands(device, 1, 9)
    check_loss(fn, (x.detach()[0].clone().requires_grad_(), w, b, labels[0].clone()), note=AHEAD, dynamic=True)


def test_a_gather_of_many_classes_from_one_token_is_left_whole(device):
    def fn(x, w, b, labels):
        return F.linear(x, w).log_softmax(-1).gather(-1, labels.clamp(min=0)[:, None]).sum()

    check_loss(fn, operands(device), note="not chunked: gather reads the logits in a way that chunks cannot")


def test_a_loss_without_gradients(device):
    with torch.no_grad():
        report = check_loss(WITH_GRADIENTS_AHEAD["shifted logits"], operands(device), note="chunk 2 of 2")
    assert "wide_mm" not in str(report)


REFUSED = {
    "the logits are returned": lambda x, w, b, y: (entropy(logits := F.linear(x, w), y), logits.detach()),
    "reads the logits in a way that chunks cannot": lambda x, w, b, y: entropy(z := F.linear(x, w), y) + z[0].sum(),
    "depends on the other tokens' logits": lambda x, w, b, y: entropy((z := F.linear(x, w)) - z.sum() / 99, y),
    "the logits come from a batched matmul": lambda x, w, b, y: entropy(torch.einsum("bth,ch->btc", x, w), y),
    "chunks of 3 tokens' logits, of 288 B in all, would be slower": lambda x, w, b, y: plain(x[:, 0:1], w, b, y[:, :1]),
}


@pytest.mark.parametrize("reason", mostly_slow(REFUSED, quick=2))
def test_the_report_says_why_a_loss_is_left_whole(device, small_gpu, reason):
    assert reason in str(check_loss(REFUSED[reason], operands(device), note="its loss is not chunked"))


def test_logits_that_grow_large_are_compiled_again(device, monkeypatch):
    monkeypatch.setattr(losses, "memory_of", lambda device: 32 * 16 * CLASSES * 4)
    run, ran = compiled(lambda x, w, y: F.cross_entropy(F.linear(x, w), y), dynamic=True)
    notes = []
    for tokens in (5, 7, 17, 30):
        x, w, _, y = (t.detach() for t in operands(device, 1, tokens))
        torch.testing.assert_close(run(x[0], w, y[0]), F.cross_entropy(F.linear(x[0], w), y[0]))
        notes.append("not chunked" in str(Report(ran[-1:])))
    assert notes == [True, True, False, False] and len(set(ran)) == 2


@pytest.mark.slow
def test_fewer_tokens_than_chunks(device, monkeypatch):
    monkeypatch.setattr(losses, "_MOST_FAST_CHUNKS", 3)

    def fn(x, w, b, labels):
        return F.cross_entropy(F.linear(x, w, b), labels)

    calls = [[t[-1] if t.dim() == 3 or t.dtype is torch.long else t for t in operands(device, 2, n)] for n in (13, 2)]
    check_loss(
        fn,
        *([t.detach().clone().requires_grad_(t.requires_grad) for t in call] for call in calls),
        note=AHEAD,
        dynamic=True,
    )


def test_ignored_tokens_have_no_gradient_and_bad_labels_are_refused(device):
    x, w, b, labels = operands(device)
    perplexity = WITH_GRADIENTS_AHEAD["perplexity"]
    check_loss(perplexity, (x, w, b, torch.full_like(labels, -100)), note=AHEAD)
    if device == "cpu":  # On a GPU the failed check would end the context.
        labels[2, 5] = CLASSES
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            compiled(perplexity)[0](x, w, b, labels)


def test_a_retained_graph_gives_its_gradients_again(device):
    args = operands(device)
    loss, expected = compiled(plain)[0](*args), torch.autograd.grad(plain(*args), args[:2])
    for scale, keeps in ((3, True), (-2, True), (5, False)):
        actual = torch.autograd.grad(loss * scale, args[:2], retain_graph=keeps)
        torch.testing.assert_close(actual, tuple(scale * gradient for gradient in expected))


def upcast(x, w, b, labels):
    return entropy(F.linear(x, w, b).float(), labels)


def assert_as_exact_as_eager(fn, args, scale, note, call=lambda fn: fn):
    run, ran = compiled(fn)
    exact = outcome(
        lambda x, w, b, y: entropy(F.linear(x, w, b), y),
        [*(t.detach().double().requires_grad_() for t in args[:3]), args[3]],
        scale,
    )
    for ours, eagers, truth in zip(outcome(call(run), args, scale), outcome(call(fn), args, scale), exact, strict=True):
        assert (ours.dtype, ours.stride()) == (eagers.dtype, eagers.stride())
        assert (ours - truth).norm() <= 2 * (eagers - truth).norm()
    report = Report(ran)
    assert note in str(report), str(report)
    return report


@pytest.mark.parametrize("classes", [32, 29], ids=["aligned", "padded"])
def test_bfloat16_gradients_are_summed_and_scaled_in_float32(device, monkeypatch, classes):
    monkeypatch.setattr(matmuls, "_MULTIPLIES_PER_COPY", 0)
    monkeypatch.setattr(matmuls, "_LEAST_MULTIPLIES", 0)
    monkeypatch.setattr(losses, "_MOST_FAST_CHUNKS", 4)
    args = operands(device, 4, 16, torch.bfloat16, classes, 8)
    report = assert_as_exact_as_eager(upcast, args, 0.37, AHEAD)
    assert report.fallbacks.count("fxfuser.wide_mm_into.default") == 3
    if classes == 32:
        assert report._graphs[0].compiled.executable.source.count("= reinterpret(addmm") == 4


def test_autocast(device):
    args = operands(device, 4, 16, width=8)
    assert_as_exact_as_eager(upcast, args, 1.0, AHEAD, torch.autocast(device, torch.bfloat16))


def test_float16_gradients_get_the_scalers_factor_before_they_are_rounded(device, small_gpu):
    x, w, b, labels = operands(device, 4, 16, torch.float16, width=8)
    with torch.no_grad():
        b[:12] -= 14  # These classes' gradients are subnormal or zero without the factor.
    args = x, w, b, labels.clamp(min=12)
    assert_as_exact_as_eager(upcast, args, 65536.0, f"{AGAIN}, since its gradients could underflow in torch.float16")
    run = compiled(upcast)[0]
    (*_, ours), (*_, eagers) = (outcome(fn, args, 65536.0) for fn in (run, upcast))
    assert eagers[:12].min() > 0
    torch.testing.assert_close(ours[:12], eagers[:12], rtol=1e-2, atol=0)
    assert not outcome(run, args, 2.0**30)[2].isfinite().all()


@pytest.mark.parametrize("counts_items", [False, True])
def test_a_hugging_face_model_is_chunked_if_only_its_loss_is_returned(device, counts_items):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 0}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, use_cache=False, **sizes)).to(device)

    def loss_of(**batch):
        return model(**batch).loss

    ids = torch.randint(40, (2, 9), device=device)
    batch = {"input_ids": ids, "labels": ids} | ({"num_items_in_batch": ids.max()} if counts_items else {})
    run, ran = compiled(loss_of)
    ours, eagers = (torch.autograd.grad(fn(**batch), [*model.parameters()]) for fn in (run, loss_of))
    torch.testing.assert_close(ours, eagers)
    assert AHEAD in str(Report(ran))
    if not counts_items:
        assert "not chunked: the logits are returned" in str(fxfuser.explain(model, **batch))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_peak_on_a_gpu(monkeypatch, mode):
    monkeypatch.undo()
    args = operands("cuda", 8, 4096, torch.bfloat16, 32000, 256)
    run = torch.compile(upcast, backend=logging_backend([], mode=mode, strict=True))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    results = [outcome(run, args) for _ in range(3)]
    assert torch.cuda.max_memory_allocated() - before < 8 * 4096 * 32000 * 2 / 2
    torch.testing.assert_close(results[0], results[2], rtol=0, atol=0)
    monkeypatch.setenv("FXFUSER_DISABLE", "chunk_losses")
    for ours, whole in zip(results[0], outcome(compiled(upcast)[0], args), strict=True):
        assert (ours - whole).float().norm() < 2**-7 * whole.float().norm()


def test_a_loss_in_a_nested_region_is_chunked_without_gradients_too(device):
    x, w, b, labels = (operand.detach() for operand in operands(device))
    head = torch.compiler.nested_compile_region(lambda x: plain(x, w, b, labels))
    result, report = run_compiled(lambda x: head(x) + head(x * 2), x)
    torch.testing.assert_close(result, head(x) + head(x * 2))
    assert "region, 2 calls" in str(report) and "chunk 2 of 2" in str(report)
