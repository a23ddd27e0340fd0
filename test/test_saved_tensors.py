"""A backward writes over the saved tensors that only it holds, and leaves all others as they are."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from fxfuser.language.kernel import KernelBuildError
from fxfuser.partition import in_place_reuse
from fxfuser.runtime import buffers, launcher

from support import logging_backend


def loss(x, w, labels):
    return F.cross_entropy(x @ w, labels)


def gated(x, w, labels):
    return ((F.silu(x @ w) * (x @ w.flip(0))) @ w.t()).sum()


@pytest.fixture
def overwrites(monkeypatch):
    """For each time that a backward asked to overwrite a saved tensor, whether it could."""
    answers, real = [], buffers.reuse_if_unshared

    def spy(operand, sizes, strides):
        result = real(operand, sizes, strides)
        answers.append(result.data_ptr() == operand.data_ptr())
        return result

    monkeypatch.setattr(in_place_reuse, "_LEAST_BYTES", 200)
    monkeypatch.setattr(buffers, "reuse_if_unshared", spy)
    return answers


def arguments(device, tokens=6):
    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((tokens, 4), (4, 12)))
    return x, w, torch.randint(12, (tokens,), device=device)


def compiled(fn, ran=None, dynamic=False, **options):
    return torch.compile(fn, backend=logging_backend([] if ran is None else ran, **options), dynamic=dynamic)


def assert_gradients(result, fn, args, **how):
    actual, expected = torch.autograd.grad(result, args[:2], **how), torch.autograd.grad(fn(*args), args[:2])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    return actual


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [loss, gated])
def test_each_call_decides_in_any_order_with_one_compilation(device, overwrites, fn, dynamic):
    ran, args = [], arguments(device)
    run = compiled(fn, ran, dynamic)
    for retains in ([False], [True, False], [True, True, False], [False]):
        result = run(*args)
        for keeps in retains:
            overwrites.clear()
            assert_gradients(result, fn, args, retain_graph=keeps)
            assert overwrites == [not keeps]
    assert len(set(ran)) == 2


def test_a_graph_of_the_gradient_keeps_the_saved_tensors(device, overwrites):
    args = arguments(device)
    result = compiled(loss)(*args)
    of_x, _ = assert_gradients(result, loss, args, create_graph=True)
    assert_gradients(result, loss, args, retain_graph=True)
    assert overwrites == [False, False]
    with pytest.raises(RuntimeError, match=r"double backward|does not require grad"):
        of_x.sum().backward()


def test_returned_logits_are_not_offered(device, overwrites):
    args = arguments(device)
    result, logits = compiled(lambda x, w, labels: (F.cross_entropy(y := x @ w, labels), y.detach().t()))(*args)
    assert_gradients(result, loss, args)
    torch.testing.assert_close(logits, (args[0] @ args[1]).t())
    assert not overwrites


def on_storage(storage, like):
    return torch.empty(0, dtype=like[0], device=storage.device).set_(storage, 0, *like[1:])


# Ways to hold a saved tensor: what is kept, and how the tensor comes back from that.
HOLDERS = {
    "the tensor": (lambda t: t, lambda kept: kept),
    "a view": (lambda t: t[None], lambda kept: kept[0]),
    "its storage": (lambda t: (t.untyped_storage(), (t.dtype, t.shape, t.stride())), lambda kept: on_storage(*kept)),
    "behind DLPack": (lambda t: t.detach(), torch.from_dlpack),
}


def test_what_a_hook_keeps_stays_as_it_was(device, overwrites):
    args, run = arguments(device), compiled(loss)
    for name, (pack, unpack) in HOLDERS.items():
        kept = []

        def keeping(tensor, kept=kept, pack=pack):
            kept.append((pack(tensor), tensor.detach().clone()))
            return kept[-1][0]

        with saved_tensors_hooks(keeping, unpack):
            result = run(*args)
        overwrites.clear()
        assert_gradients(result, loss, args)
        assert overwrites == [False] and all(torch.equal(unpack(held), before) for held, before in kept), name


def test_saved_tensors_that_the_user_took_from_the_graph_stay(device, overwrites):
    args = arguments(device)
    result = compiled(loss)(*args)
    taken = result.grad_fn.saved_tensors
    before = [tensor.clone() for tensor in taken]
    assert_gradients(result, loss, args)
    assert overwrites == [False] and all(map(torch.equal, taken, before))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_graph_serves_two_backwards(device, overwrites, reentrant):
    args = arguments(device)
    result = checkpoint(compiled(loss), *args, use_reentrant=reentrant)
    result.backward(retain_graph=True)
    result.backward()
    expected = torch.autograd.grad(2 * loss(*args), args[:2])
    torch.testing.assert_close((args[0].grad, args[1].grad), expected)
    assert len(overwrites) == 2


@pytest.mark.filterwarnings("ignore::fxfuser.FallbackWarning")
def test_the_fallback_of_a_launch_reads_what_its_results_overwrite(device, overwrites, monkeypatch):
    def fail(*_):
        raise KernelBuildError("planted")

    monkeypatch.setattr(launcher, "build", fail)
    args = arguments(device)
    assert_gradients(compiled(gated, strict=False)(*args), gated, args)
    assert overwrites == [True]


def test_verify_accepts_overwritten_operands(device, overwrites):
    args = arguments(device)
    assert_gradients(compiled(gated, verify=True)(*args), gated, args)
    assert overwrites == [True]
