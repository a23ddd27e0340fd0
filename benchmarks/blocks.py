"""One transformer block in the style of GPT-2 and one in that of Llama, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn


def _heads(x, count):
    batch, length, width = x.shape
    return x.view(batch, length, count, width // count).transpose(1, 2)


def _attend(query, key, value):
    mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)
    return mixed.reshape(*mixed.shape[:2], -1)


class GPT2Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.qkv, self.merge = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        query, key, value = [_heads(part, self.heads) for part in self.qkv(self.norm1(x)).split(x.shape[-1], -1)]
        x = x + self.merge(_attend(query, key, value))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class RMSNorm(nn.Module):
    """Written out, as Llama's is."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


class LlamaBlock(nn.Module):
    """Rotary positions, SwiGLU, and keys and values that four heads share."""

    def __init__(self, width, heads, most_tokens=2048):
        super().__init__()
        self.heads, size = heads, width // heads
        self.norm1, self.norm2 = RMSNorm(width), RMSNorm(width)
        self.query, self.merge = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, width // 4, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 4 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(4 * width, width, bias=False)
        angles = torch.outer(torch.arange(most_tokens), 1e4 ** (-torch.arange(0, size, 2) / size)).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def _rotated(self, x):
        length, half = x.shape[-2], x.shape[-1] // 2
        return x * self.cos[:length] + torch.cat([-x[..., half:], x[..., :half]], -1) * self.sin[:length]

    def _shared(self, x):
        batch, count, length, size = x.shape
        return x[:, :, None].expand(batch, count, 4, length, size).reshape(batch, self.heads, length, size)

    def forward(self, x):
        normed = self.norm1(x)
        query = self._rotated(_heads(self.query(normed), self.heads))
        key = self._rotated(_heads(self.key(normed), self.heads // 4))
        value = _heads(self.value(normed), self.heads // 4)
        x = x + self.merge(_attend(query, self._shared(key), self._shared(value)))
        normed = self.norm2(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def build(block, width, heads, device, dtype):
    with torch.device(device):
        model = block(width, heads)
    # Fresh norms are ones and zeros, which would hide a kernel that ignored them.
    for parameter in (parameter for parameter in model.parameters() if parameter.dim() == 1):
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.to(dtype)


def training_step(model, run, x, seed):
    """Calls `run`, which is `model` or its compiled form. Gives the result and all gradients, by name."""
    leaves = {"input": x, **dict(model.named_parameters())}
    result = run(x)
    gradients = torch.autograd.grad(result, [*leaves.values()], seed)
    return {"result": result.detach(), **dict(zip(leaves, gradients, strict=True))}
