"""Small Hugging Face models train as in eager, with all but matmul, convolution and attention in our kernels."""

import collections
import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from fxfuser.inspection.report import Report
from fxfuser.runtime import launcher

from support import logging_backend

LEFT_TO_PYTORCH = r"aten\.(mm|addmm|bmm|baddbmm|convolution(_backward)?|_scaled_dot_product_\w+)\.default"
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}
VOCABULARY = 97
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
GROUPED = {**TOKENS, **SIZES, "num_key_value_heads": 2, "head_dim": 8}


def text(device, batch, length):
    ids, mask = torch.randint(3, VOCABULARY, (batch, length), device=device), torch.ones(batch, length, device=device)
    mask[1, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(mask == 0, -100)}


def images(device, batch, length):
    side = 16 if length is None else 3 * length
    pixels = torch.randn(batch, 3, side, side + 4 * (length is not None), device=device)
    return {"pixel_values": pixels, "labels": torch.randint(5, (batch,), device=device)}


def fixed_images(device, batch, length):
    return images(device, batch, None)


CAUSAL, IMAGE = transformers.AutoModelForCausalLM, transformers.AutoModelForImageClassification
MODELS = {
    "gpt2": (CAUSAL, {**TOKENS, "n_embd": 32, "n_layer": 2, "n_head": 4}, text),
    "llama": (CAUSAL, GROUPED, text),
    "bert": (transformers.AutoModelForMaskedLM, {**TOKENS, **SIZES}, text),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {**TOKENS, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0},
        text,
    ),
    "vit": (IMAGE, {**SIZES, "image_size": 16, "patch_size": 4, "num_labels": 5}, fixed_images),
    "resnet": (IMAGE, {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 5}, images),
}
ONE_LAYER = {"num_hidden_layers": 1}
OTHER_DECODERS = {
    "mistral": {**GROUPED, **ONE_LAYER, "sliding_window": 4},
    "qwen3": {**GROUPED, **ONE_LAYER},
    "gemma2": {**GROUPED, **ONE_LAYER},
    "phi": {**TOKENS, **SIZES, **ONE_LAYER},
    "gpt_neox": {**TOKENS, **SIZES, **ONE_LAYER},
    "opt": {**TOKENS, **SIZES, **ONE_LAYER, "ffn_dim": 48, "word_embed_proj_dim": 32},
    "bloom": {**TOKENS, "hidden_size": 32, "n_layer": 1, "n_head": 4},
}
MODELS.update({name: (CAUSAL, settings, text) for name, settings in OTHER_DECODERS.items()})
SAMPLE = ("llama", "t5", "resnet")  # test_gpt2.py has GPT-2.


def build(name, device, dropout=0.0, **overrides):
    kind, settings, _ = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **{**settings, **overrides})
    config.update({key: dropout for key in config.to_dict() if re.search("dropout|pdrop", key)})
    config.use_cache = False
    model = kind.from_config(config).to(device).train()
    model.loss_type = "ForCausalLM" if kind is CAUSAL else model.loss_type
    # Fresh norms and biases are ones and zeros, which would hide a kernel that ignored them.
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.1 if parameter.dim() == 1 else 0.02)
    return model


def step(model, run, inputs):
    model.zero_grad()
    loss = run(**inputs).loss
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters()}, dict(model.named_buffers())


def assert_fused(ran):
    report = Report(ran)
    assert {graph.role for graph in ran} >= {"forward", "backward"} and report.kernels
    assert [op for op in report.fallbacks if not re.fullmatch(LEFT_TO_PYTORCH, op)] == []


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize(
    "name", [name if name in SAMPLE else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_loss_and_gradients_at_two_shapes(device, name):
    """Dynamo compiles the first shape as it is, and the second with symbolic sizes."""
    model, ran = build(name, device), []
    twin = copy.deepcopy(model)
    compiled = torch.compile(model, backend=logging_backend(ran))
    for shape in [(3, 9), (4, 14)][name in OTHER_DECODERS :]:
        inputs = MODELS[name][2](device, *shape)
        torch.testing.assert_close(step(model, compiled, inputs), step(twin, twin, inputs), **TOLERANCE)
    assert_fused(ran)


def test_dropout_fuses_and_repeats_under_a_seed(device):
    model, ran = build("gpt2", device, dropout=0.2, n_layer=1, attn_implementation="eager"), []
    compiled, inputs = torch.compile(model, backend=logging_backend(ran)), text(device, 2, 9)
    losses = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        losses.append(step(model, compiled, inputs)[0].item())
    assert losses[0] == losses[2] != losses[1]
    assert_fused(ran)


@pytest.mark.parametrize("dynamic", [True, pytest.param(None, marks=pytest.mark.slow)])
@torch.no_grad()
@pytest.mark.slow
def test_fifty_lengths_need_at_most_three_variants_of_any_kernel(device, dynamic, monkeypatch):
    """Lengths that make rows short and long, aligned and not; eager attention has rows of that very length."""
    built, real = collections.defaultdict(set), launcher.Launcher._built

    def noting(self, variant, *rest):
        built[self].add(variant.kernel)
        return real(self, variant, *rest)

    monkeypatch.setattr(launcher.Launcher, "_built", noting)
    model, ran = build("gpt2", device, n_layer=1, n_head=2, attn_implementation="eager").eval(), []
    compiled = torch.compile(model, backend=logging_backend(ran), dynamic=dynamic, fullgraph=True)
    for length in [*range(2, 42), 192, 200, 257, 48, 304, 131, 400, 516, 528, 64]:
        ids = torch.randint(VOCABULARY, (2, length), device=device)
        torch.testing.assert_close(compiled(ids).logits, model(ids).logits, **TOLERANCE)
    assert len(set(ran)) <= 2
    assert max(map(len, built.values())) == 3


@torch.no_grad()
@pytest.mark.slow
def test_generate_with_a_cache_gives_eagers_tokens(device):
    model, ran = build("gpt2", device).eval(), []
    for parameter in model.transformer.h.parameters():
        parameter.mul_(4)  # Otherwise each token only predicts itself.
    prompt = text(device, 2, 7)["input_ids"]
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 12, "min_new_tokens": 12, "use_cache": True}
    expected = model.generate(prompt, **options)
    model.forward = torch.compile(model.forward, backend=logging_backend(ran))
    assert torch.equal(model.generate(prompt, **options), expected) and len(expected[:, 7:].unique()) > 4
    assert len(ran) == 12 and len(set(ran)) <= 3 and Report(ran[-1:]).kernels


def run_example(name, *arguments):
    root = Path(__file__).parents[1]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(root)}
    command = [sys.executable, root / f"examples/{name}.py", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_int8_example_decodes_with_our_matmuls():
    result = run_example("decode_int8", "--layers=1", "--tokens=2")
    assert result.returncode == 0 and "5 of the 5 int8 layers" in result.stdout, result.stdout + result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()[-4:]] == ["weights", "bfloat16", "int8", "int4"]


@pytest.mark.slow
def test_the_training_example_follows_eager():
    result = run_example("train_gpt2", "--steps=4")
    assert result.returncode == 0 and "gives eager's 6 tokens" in result.stdout, result.stderr
    assert "EmulatorWarning" in result.stderr and "FallbackWarning" not in result.stderr


@pytest.mark.slow
def test_greedy_decoding_of_a_pretrained_model_gives_eagers_tokens(device):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).eval()
    except OSError:
        pytest.skip("the model cannot be downloaded")
    ran, prompt = [], torch.tensor([[464, 46264, 835, 284, 2193, 257, 3303, 318]], device=device)
    config = transformers.CompileConfig(backend=logging_backend(ran), mode=None)
    config._compile_all_devices = True
    settings = {"max_new_tokens": 12, "do_sample": False, "cache_implementation": "static", "pad_token_id": 0}
    expected = model.generate(prompt, **settings, disable_compile=True)
    assert torch.equal(model.generate(prompt, **settings, compile_config=config), expected) and Report(ran).kernels
