"""Decodes with a Llama-style model of random weights, as bfloat16, int8 and int4, and gives tokens a second for each.

python examples/decode_int8.py [--layers 32] [--tokens 256] [--batch 1]

On a GPU the model has Llama-3-8B's sizes. Without one it is tiny, and its speed is only the emulator's.
"""

import argparse
import copy
import time
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import fxfuser

CHECKED_TOKENS = 4
GROUP = 128


class Sizes(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int


LLAMA_3_8B = Sizes(layers=32, width=4096, hidden=14336, heads=32, kv_heads=8, vocabulary=128256)
TINY = Sizes(layers=2, width=64, hidden=128, heads=4, kv_heads=2, vocabulary=96)


class Int8Linear(nn.Module):
    """Plain PyTorch. fxfuser converts the weight in the registers of the kernel that multiplies."""

    def __init__(self, weight):
        super().__init__()
        self.register_buffer("scale", weight.abs().amax(1) / 127)
        self.register_buffer("weight", (weight.float() / self.scale[:, None]).round().clamp(-127, 127).to(torch.int8))

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


class Int4Linear(nn.Module):
    """Two neighbouring columns to a byte, and a scale for each group of columns."""

    def __init__(self, weight):
        super().__init__()
        groups = weight.unflatten(1, (-1, min(GROUP, weight.shape[1])))
        self.register_buffer("scale", groups.abs().amax(2, keepdim=True) / 7)
        levels = ((groups.float() / self.scale).round().clamp(-7, 7) + 8).to(torch.uint8).flatten(1)
        self.register_buffer("weight", levels[:, ::2] | levels[:, 1::2] << 4)

    def forward(self, x):
        levels = torch.stack([self.weight & 15, self.weight >> 4], -1).to(x.dtype) - 8
        return F.linear(x, (levels.view(*self.scale.shape[:2], -1) * self.scale).flatten(1))


def quantized(model, kind):
    model = copy.deepcopy(model)
    for module in model.modules():
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                setattr(module, name, kind(child.weight))
    return model


def rotated(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, sizes, batch, length):
        super().__init__()
        self.heads, head_width = [sizes.heads, sizes.kv_heads, sizes.kv_heads], sizes.width // sizes.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(sizes.width, 1e-5), nn.RMSNorm(sizes.width, 1e-5)
        self.qkv = nn.Linear(sizes.width, sum(self.heads) * head_width, bias=False)
        self.out = nn.Linear(sizes.width, sizes.width, bias=False)
        self.gate_and_up = nn.Linear(sizes.width, 2 * sizes.hidden, bias=False)
        self.down = nn.Linear(sizes.hidden, sizes.width, bias=False)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(batch, sizes.kv_heads, length, head_width))

    def forward(self, x, position, cos, sin, visible):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(1, (sum(self.heads), 1, -1)).split(self.heads, 1)
        self.keys.index_copy_(2, position, rotated(k, cos, sin))
        self.values.index_copy_(2, position, v)
        # The query heads that share a key head stand where a sequence of queries would.
        groups = rotated(q, cos, sin).view(*k.shape[:2], -1, k.shape[-1])
        x = x + self.out(F.scaled_dot_product_attention(groups, self.keys, self.values, visible).flatten(1))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self, sizes, batch, length):
        super().__init__()
        self.length, self.head_width = length, sizes.width // sizes.heads
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.layers = nn.ModuleList(Layer(sizes, batch, length) for _ in range(sizes.layers))
        self.norm, self.head = nn.RMSNorm(sizes.width, 1e-5), nn.Linear(sizes.width, sizes.vocabulary, bias=False)

    def forward(self, token, position):
        """The logits that follow one token of each sequence. As a tensor, the position causes no new compile."""
        exponents = torch.arange(0, self.head_width, 2, device=token.device) / self.head_width
        angles = position * 500_000.0**-exponents
        cos, sin = angles.cos(), angles.sin()
        x, visible = self.embedding(token), torch.arange(self.length, device=token.device)[None] <= position
        for layer in self.layers:
            x = layer(x, position, cos, sin, visible)
        return self.head(self.norm(x))


def random_decoder(sizes, batch, length, device):
    torch.manual_seed(0)
    with torch.device(device):
        return Decoder(sizes, batch, -(-length // 64) * 64).bfloat16().requires_grad_(False)


def step(model, tokens, position):
    """Appends the likeliest token. Nothing goes to the host, so steps queue up on the GPU."""
    logits = model(tokens.index_select(1, position)[:, 0], position)
    position += 1
    tokens.index_copy_(1, position, logits.argmax(-1, keepdim=True))
    return logits


def decode(model, batch, count):
    """The tokens, the logits of the first few, and the seconds for each token after those."""
    device = model.embedding.weight.device
    tokens = torch.arange(batch, device=device)[:, None].repeat(1, 1 + CHECKED_TOKENS + count)
    position = torch.zeros(1, dtype=torch.int64, device=device)
    compiled = torch.compile(step, backend="fxfuser", mode="reduce-overhead", fullgraph=True, dynamic=False)
    logits = [compiled(model, tokens, position)]
    with torch.compiler.set_stance("fail_on_recompile"):
        logits += [compiled(model, tokens, position) for _ in range(CHECKED_TOKENS - 1)]
        position.item()  # This waits for the GPU.
        start = time.perf_counter()
        for _ in range(count):
            compiled(model, tokens, position)
        position.item()
        return tokens, torch.stack(logits), (time.perf_counter() - start) / count


def eager_logits(model, tokens, dtype):
    model = copy.deepcopy(model).to(dtype)
    for layer in model.layers:
        layer.keys.zero_(), layer.values.zero_()
    positions = torch.arange(CHECKED_TOKENS, device=tokens.device)
    return torch.stack([model(tokens[:, k], positions[k : k + 1]) for k in range(CHECKED_TOKENS)]).float()


def check(name, model, tokens, logits):
    """Rounding builds up over the layers, so the measure is how far eager itself is from a run in float32."""
    eagers, exact = (eager_logits(model, tokens, dtype) for dtype in (torch.bfloat16, torch.float32))
    pairs = (logits, eagers), (logits, exact), (eagers, exact)
    difference, error, eagers_error = (float((a - b).norm() / b.norm()) for a, b in pairs)
    print(f"The {name} logits differ from eager's by {difference:.2%}.", end=" ")
    print(f"From a run in float32 they are {error:.2%} off, and eager's {eagers_error:.2%}.")
    if not error <= 2 * eagers_error:
        raise SystemExit("That is more than rounding explains.")


def count_fused(sizes, batch, device):
    """A model of one layer has every kind of matmul."""
    model = quantized(random_decoder(sizes._replace(layers=1), batch, 1, device), Int8Linear)
    token = torch.zeros(batch, dtype=torch.int64, device=device)
    fused = sum(kernel.name.startswith("matmul") for kernel in fxfuser.explain(model, token, token[:1].clone()).kernels)
    layers = sum(isinstance(module, Int8Linear) for module in model.modules())
    print(f"In one block and the head, {fused} of the {layers} int8 layers run in fxfuser's own matmuls.")


@torch.no_grad()
def main(arguments=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = LLAMA_3_8B if device == "cuda" else TINY
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=sizes.layers)
    parser.add_argument("--tokens", type=int, default=256 if device == "cuda" else 4, help="timed, for each sequence")
    parser.add_argument("--batch", type=int, default=1, help="sequences")
    args = parser.parse_args(arguments)
    if min(args.layers, args.tokens, args.batch) < 1:
        parser.error("layers, tokens and batch must be positive")
    # The times must be those of fxfuser's kernels, and on a GPU those of a CUDA graph.
    warnings.simplefilter("error", fxfuser.FallbackWarning)
    warnings.simplefilter("error" if device == "cuda" else "ignore", fxfuser.ModeWarning)
    print(f"Kernels run on {torch.cuda.get_device_name() if device == 'cuda' else 'the emulator: there is no GPU'}.")
    print(f"{args.layers} layers of width {sizes.width}, a batch of {args.batch}, {args.tokens} tokens.", flush=True)

    count_fused(sizes, args.batch, device)
    dense = random_decoder(sizes._replace(layers=args.layers), args.batch, CHECKED_TOKENS + args.tokens, device)
    rows = {}
    for name, kind in (("bfloat16", None), ("int8", Int8Linear), ("int4", Int4Linear)):
        model = quantized(dense, kind) if kind else dense
        tokens, logits, seconds = decode(model, args.batch, args.tokens)
        check(name, model, tokens, logits)
        size = sum(t.nbytes for key, t in model.state_dict().items() if key.endswith(("weight", "scale"))) / 2**30
        rows[name] = size, seconds
    print(f"\n{'weights':<8} {'GiB':>6} {'tokens/s':>9} {'speed':>6}")
    for name, (size, seconds) in rows.items():
        print(f"{name:<8} {size:6.2f} {args.batch / seconds:9.1f} {rows['bfloat16'][1] / seconds:6.2f}")


if __name__ == "__main__":
    main()
