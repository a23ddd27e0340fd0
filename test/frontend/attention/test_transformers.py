"""The attention of Hugging Face's models is fused, in their eager implementations too."""

import copy

import pytest
import torch
import transformers

from fxfuser.inspection.report import Report

from attention_support import BF16, OURS, SDPA, UNFUSED, assert_as_close_as_eager, routes_of
from support import logging_backend

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "use_cache": False}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
CAUSAL, MASKED, PLAIN, BIASED = (f"{SDPA}it is {kind}" for kind in ("causal", "masked", "plain", "biased"))
FLAG = f"{SDPA}its mask is causal"

# Each model's settings, and its route in the eager implementation: without padding, and with it.
MODELS = {
    "GPT2Model": ({}, CAUSAL, MASKED),
    "LlamaModel": (GROUPED, f"{CAUSAL}, and its heads share", f"{MASKED}, and its heads share"),
    "MistralModel": (GROUPED | {"sliding_window": 9}, MASKED, MASKED),
    "Gemma2Model": (GROUPED | {"attn_logit_softcapping": 5.0}, OURS, OURS),
    "GPTNeoXModel": ({}, CAUSAL, MASKED),
    "GPTJModel": ({"rotary_dim": 8}, CAUSAL, MASKED),
    "OPTModel": ({"ffn_dim": 32, "word_embed_proj_dim": 64}, SDPA, MASKED),
    "BloomModel": ({}, BIASED, BIASED),
    "BertModel": ({}, PLAIN, MASKED),
    "T5EncoderModel": ({"d_kv": 16, "d_ff": 32}, *[f"{UNFUSED}its bias needs a gradient"] * 2),
}


def model(name, device, implementation):
    kind = getattr(transformers, name)
    config = kind.config_class(**SIZES, **MODELS[name][0], attn_implementation=implementation)
    config.update({key: 0.0 for key, value in config.to_dict().items() if isinstance(value, float) and "drop" in key})
    net = kind(config).to(device, BF16).eval()  # In training, OPT branches on a random number.
    for weight in (parameter for parameter in net.parameters() if parameter.dim() == 2):
        torch.nn.init.normal_(weight, std=0.125)  # So that the scores matter.
    return net


def step(net, call, inputs):
    """The result, and all the gradients end to end."""
    result = call(**inputs).last_hidden_state
    seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(BF16).to(result)
    gradients = torch.autograd.grad(result, [*net.parameters()], seed, materialize_grads=True)
    return [result, torch.cat([gradient.flatten() for gradient in gradients])]


def routes(net, is_padded=False, dynamic=False):
    inputs = {"input_ids": torch.randint(3, 64, (3, 40), device=net.device)}
    if is_padded:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs["attention_mask"][1, -7:] = 0
    ran, wide = [], copy.deepcopy(net).double()
    compiled = torch.compile(net, backend=logging_backend(ran), fullgraph=True, dynamic=dynamic)
    assert_as_close_as_eager(step(net, compiled, inputs), step(net, net, inputs), step(wide, wide, inputs))
    return routes_of(Report(ran))


@pytest.mark.parametrize("is_padded", [False, True], ids=["whole", "padded"])
@pytest.mark.parametrize("name", MODELS)
def test_an_eager_implementation(name, is_padded, device):
    (route,) = routes(model(name, device, "eager"), is_padded)
    assert route.startswith(MODELS[name][2 if is_padded else 1])


@pytest.mark.parametrize(("implementation", "route"), [("eager", CAUSAL), ("sdpa", FLAG)], ids=["eager", "sdpa"])
def test_the_mask_is_causal_at_symbolic_sizes(implementation, route, device):
    (found,) = routes(model("LlamaModel", device, implementation), dynamic=True)
    assert found.startswith(route) and "share their keys" in found


def test_sdpa_needs_no_mask_without_padding(device):
    assert routes(model("GPT2Model", device, "sdpa"))[0].startswith(FLAG)
    assert routes(model("BertModel", device, "sdpa"))[0].startswith(SDPA)
