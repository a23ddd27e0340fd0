"""Memory-bound programs, written as users write them.

Each builds `(fn, args)` on a device. At the default `rows` they move several times an H100's L2 cache.
"""

import torch
import torch.nn.functional as F

WORKLOADS = {}


def workload(build):
    WORKLOADS[build.__name__] = build
    return build


def normal(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=device, dtype=dtype)


@workload
def swiglu_chunk(device, rows):
    def fn(x):
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up

    return fn, (normal(device, rows, 8192),)


@workload
def bias_gelu(device, rows):
    return lambda x, b: F.gelu(x + b, approximate="tanh"), (normal(device, rows, 4096), normal(device, 4096))


@workload
def masked_where_with_slice(device, rows):
    def fn(outer, x, inner):
        y = torch.where(inner[..., None], 0.0, x)
        return x[..., 16:], torch.where(outer[..., None], 0.0, y)

    outer, inner = (torch.rand(rows, 128, device=device) < 0.1 for _ in range(2))
    return fn, (outer, normal(device, rows, 128, 32, dtype=torch.float32), inner)


@workload
def residual_rmsnorm(device, rows):
    def fn(x, residual, weight):
        h = x + residual
        wide = h.float()
        return h, weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype)

    return fn, (normal(device, rows, 4096), normal(device, rows, 4096), normal(device, 4096))


@workload
def layernorm_768(device, rows):
    args = normal(device, rows * 8, 768), normal(device, 768), normal(device, 768)
    return lambda x, w, b: F.layer_norm(x, (768,), w, b), args


@workload
def qkv_split_rope(device, rows):
    def rope(x, cos, sin):
        first, second = x.chunk(2, dim=-1)
        return x * cos + torch.cat((-second, first), dim=-1) * sin

    def fn(qkv, cos, sin):
        q, k, v = (t.unflatten(-1, (-1, 128)).transpose(1, 2) for t in qkv.split([4096, 1024, 1024], -1))
        return rope(q, cos, sin), rope(k, cos, sin), v

    return fn, (normal(device, 4, rows // 4, 6144), normal(device, rows // 4, 128), normal(device, rows // 4, 128))


@workload
def transpose_add(device, rows):
    return lambda a, b: (a + b.t()).relu(), (normal(device, rows, 4096), normal(device, 4096, rows))


@workload
def masked_softmax(device, rows):
    mask = torch.ones(1024, 1024, device=device, dtype=torch.bool).triu(1)
    scores = normal(device, max(rows // 128, 1), 1024, 1024)
    return lambda x, m: (x * 0.125).masked_fill(m, float("-inf")).softmax(-1), (scores, mask)


@workload
def softmax_128k(device, rows):
    return lambda x: x.softmax(-1), (normal(device, rows // 8, 131072),)


@workload
def column_sum(device, rows):
    return lambda g, x: (g * x).sum(0), (normal(device, rows, 4096), normal(device, rows, 4096))


@workload
def full_reduction(device, rows):
    return lambda a, b: (a.float() - b.float()).square().mean(), (
        normal(device, rows, 4096),
        normal(device, rows, 4096),
    )


@workload
def embedding_layernorm(device, rows):
    def fn(ids, table, positions, w, b):
        return F.layer_norm(F.embedding(ids, table) + positions, (1024,), w, b)

    ids = torch.randint(50257, (max(rows // 256, 1), 1024), device=device)
    return fn, (ids, *(normal(device, *shape) for shape in [(50257, 1024), (1024, 1024), (1024,), (1024,)]))


@workload
def adamw_step(device, rows):
    def fn(p, g, m, v):
        m.lerp_(g, 0.1)
        v.mul_(0.999).addcmul_(g, g, value=0.001)
        p.mul_(1 - 1e-5).addcdiv_(m, v.sqrt() + 1e-8, value=-1e-3)

    p, g, m, v = (normal(device, rows, 2048, dtype=torch.float32) for _ in range(4))
    return fn, (p, g, m, v.abs())


@workload
def row_quantize_int8(device, rows):
    def fn(x):
        scale = x.abs().amax(-1, keepdim=True).float() / 127
        return (x / scale).round().to(torch.int8), scale

    return fn, (normal(device, rows, 8192),)
