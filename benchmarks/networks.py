"""Whole models from transformers, in bfloat16 with random weights. Dropout is off, so that results can be compared."""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Network(NamedTuple):
    head: str
    """The class of transformers that builds it."""
    settings: dict
    tiny_settings: dict
    inputs: Callable
    """Of the configuration, and whether it is tiny."""
    trains: bool


def _text(batch, length, labels):
    def inputs(config, tiny):
        ids = torch.randint(config.vocab_size, (2, 8) if tiny else (batch, length))
        return {"input_ids": ids, "labels": ids.clone()} if labels else {"input_ids": ids}

    return inputs


def _images(config, tiny):
    pixels = torch.randn((2, 3, 16, 16) if tiny else (64, 3, 224, 224), dtype=torch.bfloat16)
    return {"pixel_values": pixels.to(memory_format=torch.channels_last)}


_TINY = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 8, "vocab_size": 97}
_LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4, "num_key_value_heads": 8}
_CAUSAL = "AutoModelForCausalLM"
NETWORKS = {
    "gpt2": Network(
        _CAUSAL, dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0), _TINY, _text(8, 1024, True), True
    ),
    "llama": Network(
        _CAUSAL, {**_LLAMA, "vocab_size": 128256}, {**_TINY, "intermediate_size": 96}, _text(4, 2048, True), True
    ),
    "bert": Network("AutoModel", {}, {**_TINY, "intermediate_size": 96}, _text(1, 128, False), False),
    "resnet": Network(
        "AutoModelForImageClassification",
        {"num_labels": 1000},
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        _images,
        False,
    ),
}


def build(name, device, tiny=False):
    """The model and its inputs, the same in every process."""
    import transformers  # It is slow to import, and results can be shown without it.

    network = NETWORKS[name]
    config = transformers.AutoConfig.for_model(name, **network.settings | (network.tiny_settings if tiny else {}))
    config.use_cache = False
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = getattr(transformers, network.head).from_config(config), network.inputs(config, tiny)
    # Fresh norms and biases are ones and zeros, which would hide a kernel that ignored them.
    for parameter in (parameter for parameter in model.parameters() if parameter.dim() == 1):
        parameter.data += 0.02 * torch.randn_like(parameter)
    if network.head == _CAUSAL:
        model.loss_type = "ForCausalLM"  # Else GPT-2 logs that it takes this one, which breaks the graph.
    return model.to(torch.bfloat16, memory_format=torch.channels_last).train(network.trains), inputs


def step(model, run, inputs):
    """Calls `run`, which is `model` or its compiled form. In training it gives the loss, and leaves gradients."""
    if not model.training:
        with torch.no_grad():
            return run(**inputs)[0]
    model.zero_grad()
    loss = run(**inputs).loss
    loss.backward()
    return loss.detach()
