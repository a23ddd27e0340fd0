"""Hugging Face's GPT-2, with everything but matmul and attention in our kernels."""

import re

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import fxfuser

from support import run_compiled

MATMUL_OR_ATTENTION = r"aten\.(mm|addmm|bmm|_scaled_dot_product_\w+)\.default"
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}


def gpt2(device, **sizes):
    small = {"n_layer": 3, "n_embd": 96, "n_head": 4, "vocab_size": 211, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(**{**small, **sizes})).to(device).eval()
    model.loss_type = "ForCausalLM"
    # Fresh norms and biases are ones and zeros, which would hide a kernel that ignored them.
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.1 if parameter.dim() == 1 else 0.01)
    return model


def results(output):
    layers = output.past_key_values.layers if output.past_key_values is not None else []
    return output.logits, [(layer.keys, layer.values) for layer in layers]


def assert_only_matmul_and_attention_are_left(report):
    assert report.kernels
    assert [op for op in report.fallbacks if not re.fullmatch(MATMUL_OR_ATTENTION, op)] == []


@pytest.mark.parametrize("use_cache", [pytest.param(False, marks=pytest.mark.slow), True])
@torch.no_grad()
@pytest.mark.slow
def test_one_compiled_model_serves_several_shapes(device, use_cache):
    model = gpt2(device)
    compiled = torch.compile(model, backend="fxfuser", dynamic=False, fullgraph=True)
    batches = [torch.randint(211, shape, device=device) for shape in [(1, 1), (1, 7), (2, 16), (3, 33)]]
    for ids in batches:
        actual, expected = (results(run(ids, use_cache=use_cache)) for run in (compiled, model))
        torch.testing.assert_close(actual, expected, **TOLERANCE)
    for ids in batches:
        assert_only_matmul_and_attention_are_left(fxfuser.explain(model, ids, use_cache=use_cache))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
@pytest.mark.slow
def test_padding_masks_and_a_step_with_a_cache(device, attention):
    model, ids = gpt2(device, attn_implementation=attention), torch.randint(211, (2, 10), device=device)
    mask = torch.ones_like(ids)
    mask[1, 4:7] = 0
    first, report = run_compiled(model, ids[:, :9], attention_mask=mask[:, :9])
    step, step_report = run_compiled(model, ids[:, 9:], attention_mask=mask, past_key_values=first.past_key_values)
    torch.testing.assert_close(
        torch.cat([first.logits, step.logits], 1), model(ids, attention_mask=mask).logits, **TOLERANCE
    )
    assert_only_matmul_and_attention_are_left(report)
    assert_only_matmul_and_attention_are_left(step_report)


@torch.no_grad()
@pytest.mark.slow
def test_layers_share_their_kernels():
    ids = torch.randint(211, (2, 8))
    shallow, deep = (fxfuser.explain(gpt2("cpu", n_layer=layers), ids) for layers in (3, 5))
    # A layer has two norms, its activation, and one copy of keys and values.
    assert len(deep.kernels) - len(shallow.kernels) == 2 * 4
    assert {kernel.source for kernel in deep.kernels[1:]} == {kernel.source for kernel in shallow.kernels[1:]}


@pytest.mark.gpu
@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_the_full_size_model(use_cache):
    model = gpt2("cuda", n_layer=12, n_embd=768, n_head=12, vocab_size=50257)
    for shape in [(1, 1024), (5, 77)]:
        ids = torch.randint(50257, shape, device="cuda")
        output, report = run_compiled(model, ids, use_cache=use_cache)
        torch.testing.assert_close(results(output), results(model(ids, use_cache=use_cache)), **TOLERANCE)
        assert_only_matmul_and_attention_are_left(report)


def test_gradients(device):
    model, ids = gpt2(device, n_layer=2), torch.randint(211, (2, 12), device=device)
    output, report = run_compiled(model, ids, labels=ids, use_cache=False)
    parameters = list(model.parameters())
    expected = torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, parameters)
    torch.testing.assert_close(torch.autograd.grad(output.loss, parameters), expected, **TOLERANCE)
    assert report.kernels
