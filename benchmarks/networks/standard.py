"""The 13 models by which speed is judged.

Widths and batches are real, and depth is cut so that compiles stay short. Dropout is off, so that results can be
compared. transformers is slow to import, so only the models that need it do.
"""

import importlib

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.networks.network import Network, network

BF16 = torch.bfloat16
standard = network("standard")


def from_transformers(name, **settings):
    """A model of transformers, with random weights and no dropout."""
    kind = getattr(importlib.import_module("transformers"), name)
    config = kind.config_class(**settings)
    config.update({key: 0.0 for key, value in config.to_dict().items() if isinstance(value, float) and "drop" in key})
    return kind(config)


def language_model(net, batch, tokens):
    ids = torch.randint(5, net.config.vocab_size, (batch, tokens))
    return Network(lambda ids: net(input_ids=ids, labels=ids).loss, (ids,), net.to(BF16).train(), trains=True)


def classifier(net, batch, side, layout=torch.contiguous_format):
    net.to(memory_format=layout).train()
    args = torch.randn(batch, 3, side, side).to(memory_format=layout), torch.randint(1000, (batch,))
    return Network(lambda x, y: F.cross_entropy(net(x).logits, y), args, net, trains=True, autocast=True)


def llama_1b(layers, vocabulary):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    sizes |= {"num_hidden_layers": layers, "vocab_size": vocabulary}
    return from_transformers("LlamaForCausalLM", **sizes, use_cache=False)


@standard
def gpt2_train(n):
    return language_model(from_transformers("GPT2LMHeadModel", n_layer=n(6, 1), use_cache=False), n(8), n(1024, 16))


@standard
def llama_train(n):
    return language_model(llama_1b(n(4, 1), n(128256, 512)), n(4), n(2048, 16))


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 16, bias=False)
        self.up = nn.Linear(16, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * 2


@standard
def llama_lora_train(n):
    net = llama_1b(n(3, 1), n(32000, 512)).requires_grad_(False)
    for name, child in list(net.model.named_modules()):
        if isinstance(child, nn.Linear):
            net.model.set_submodule(name, Lora(child))
    return language_model(net, n(4), n(2048, 16))


@standard
def t5_train(n):
    sizes = {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": n(2, 1)}
    net = from_transformers("T5ForConditionalGeneration", **sizes, use_cache=False, decoder_start_token_id=0)
    return language_model(net, n(16), n(512, 16))


@standard
def vit_train(n):
    net = from_transformers("ViTForImageClassification", num_hidden_layers=n(4, 1), num_labels=1000)
    return classifier(net, n(128), 224)


@standard
def resnet_train(n):
    net = from_transformers("ResNetForImageClassification", depths=[2, 2, 2, 2], num_labels=1000)
    return classifier(net, n(96), n(224, 64))


@standard
def resnet_infer(n):
    net = from_transformers("ResNetModel").to(BF16).eval()
    return Network(lambda x: net(x).pooler_output, (torch.randn(n(128), 3, n(224, 64), n(224, 64), dtype=BF16),), net)


class Block(nn.Module):
    """A transformer block around any function of (q, k, v)."""

    def __init__(self, width, heads, attend):
        super().__init__()
        self.heads, self.attend = heads, attend
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def attention(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def trained_on_squares(net, x):
    return Network(lambda x: net(x).float().square().mean(), (x.to(BF16),), net.to(BF16), trains=True)


def two_blocks(attend, batch, tokens, heads):
    net = nn.Sequential(Block(1024, heads, attend), Block(1024, heads, attend))
    return trained_on_squares(net, torch.randn(batch, tokens, 1024))


@standard
def written_attention_train(n):
    tokens = n(2048, 16)
    future = torch.ones(tokens, tokens, dtype=torch.bool).triu(1)

    def attend(q, k, v):
        scores = q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5
        return scores.masked_fill(future, float("-inf")).softmax(-1) @ v

    return two_blocks(attend, n(4), tokens, heads=16)


@standard
def flex_window_train(n):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    tokens, slopes = n(4096, 128), 2 ** -torch.arange(1, 9.0)
    mask = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < 1024), None, None, tokens, tokens, slopes.device)

    def alibi(score, b, h, i, j):
        return score + slopes[h] * (j - i)

    return two_blocks(lambda q, k, v: flex_attention(q, k, v, alibi, mask), n(2, 1), tokens, heads=8)


class ModulatedBlock(Block):
    def __init__(self):
        super().__init__(1152, 16, F.scaled_dot_product_attention)
        self.condition = nn.Linear(1152, 6 * 1152)

    def forward(self, x, c):
        scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = self.condition(F.silu(c))[:, None].chunk(6, -1)
        x = x + gate * self.attention(self.norm1(x) * (1 + scale) + shift)
        return x + mlp_gate * self.mlp(self.norm2(x) * (1 + mlp_scale) + mlp_shift)


@standard
def dit_infer(n):
    net = nn.ModuleList(ModulatedBlock() for _ in range(n(4, 1))).to(BF16)

    def fn(x, c):
        for block in net:
            x = block(x, c)
        return x

    return Network(fn, (torch.randn(n(32), n(1024, 8), 1152, dtype=BF16), torch.randn(n(32), 1152, dtype=BF16)), net)


@standard
def bert_latency(n):
    net = from_transformers("BertModel", num_hidden_layers=n(12, 1)).to(BF16).eval()
    ids = torch.randint(30000, (1, n(128, 16)))
    return Network(lambda ids: net(ids).last_hidden_state, (ids,), net, mode="reduce-overhead")


def decoder(width, hidden, heads, kv_heads, layers, vocabulary, length, batch):
    """One step of decoding, three quarters of the way into a static cache."""
    size = width // heads

    def linear(inputs, outputs):
        return nn.Linear(inputs, outputs, bias=False, dtype=BF16)

    sizes = {"q": (width, width), "k": (width, kv_heads * size), "v": (width, kv_heads * size), "o": (width, width)}
    sizes |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    net = nn.ModuleDict({"embed": nn.Embedding(vocabulary, width, dtype=BF16), "head": linear(width, vocabulary)})
    net.layers = nn.ModuleList(nn.ModuleDict({name: linear(*s) for name, s in sizes.items()}) for _ in range(layers))
    for layer in net.layers:
        layer.norm1, layer.norm2 = nn.RMSNorm(width, 1e-5, dtype=BF16), nn.RMSNorm(width, 1e-5, dtype=BF16)
        for name in ("k_cache", "v_cache"):
            layer.register_buffer(name, torch.randn(batch, kv_heads, length, size, dtype=BF16))
    net.register_buffer("angles", torch.arange(length)[:, None] * 1e4 ** -torch.linspace(0, 1, size // 2).repeat(2))

    def split(t):
        return t.unflatten(-1, (-1, size)).transpose(1, 2)

    def rope(t, angle):
        turned = torch.cat((-t[..., size // 2 :], t[..., : size // 2]), -1)
        return (t * angle.cos() + turned * angle.sin()).to(t.dtype)

    def fn(token, position):
        x, angle = net.embed(token), net.angles[position]
        seen = torch.arange(length, device=x.device)[None] <= position[:, None]
        for layer in net.layers:
            h = layer.norm1(x)
            layer.k_cache.index_copy_(2, position, rope(split(layer.k(h)), angle))
            layer.v_cache.index_copy_(2, position, split(layer.v(h)))
            q = rope(split(layer.q(h)), angle)
            h = F.scaled_dot_product_attention(q, layer.k_cache, layer.v_cache, seen, enable_gqa=True)
            x = x + layer.o(h.transpose(1, 2).flatten(2))
            h = layer.norm2(x)
            x = x + layer.down(F.silu(layer.gate(h)) * layer.up(h))
        return net.head(F.rms_norm(x, (width,)))

    args = torch.randint(vocabulary, (batch, 1)), torch.tensor([length * 3 // 4])
    return Network(fn, args, net, mode="reduce-overhead")


@standard
def llama_1b_decode(n):
    return decoder(2048, 8192, 32, 8, n(16, 1), n(128256, 512), n(2048, 16), batch=1)


@standard
def graph_network_train(n):
    nodes, edges = n(200_000, 20), n(3_000_000, 90)
    net = nn.ModuleList(nn.Linear(128, 128) for _ in range(2))
    net.attention = nn.Parameter(torch.randn(2, 4, 32) / 6)

    def fn(x, source, target):
        for layer in net:
            h = layer(x).view(-1, 4, 32)
            score = (h * net.attention[0]).sum(-1)[source] + (h * net.attention[1]).sum(-1)[target]
            weight = F.leaky_relu(score, 0.2).exp()
            weight = weight / weight.new_zeros(nodes, 4).index_add(0, target, weight)[target]
            x = F.elu(torch.zeros_like(h).index_add(0, target, h[source] * weight[..., None]).flatten(1))
        return x.square().mean()

    return Network(fn, (torch.randn(nodes, 128), *torch.randint(nodes, (2, edges))), net, trains=True)
