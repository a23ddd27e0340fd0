"""Memory-bound programs, written as users write them.

Each builds a `Work` on a device. At 16,384 `rows` they move several times an H100's L2 cache.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

WORKLOADS = {}
WIDTHS = (64, 127, 256, 512, 768, 1000, 2048, 4097, 8192, 16384, 32768, 50257, 131072, 262144)
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class Work(NamedTuple):
    """Where an argument requires grad, the work is the forward and the backward pass together."""

    fn: Callable
    args: tuple
    unread_bytes: int = 0
    """Of the arguments, what no result depends on."""
    unwritten_bytes: int = 0
    """Of the updated arguments, what stays as it is."""


def workload(build):
    WORKLOADS[build.__name__] = lambda device, rows: Work(*build(device, rows))
    return build


def normal(device, *shape, dtype=torch.bfloat16, grad=False):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=grad)


def rmsnorm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layernorm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def softmax(x):
    return x.softmax(-1)


# With the number of vectors that each takes beside its rows.
ROW_OPS = {"softmax": (softmax, 0), "rmsnorm": (rmsnorm, 1), "layernorm": (layernorm, 2)}


def row_op(op, dtype, width, device, rows):
    """A point of the sweep. All have about as many elements as `rows` rows of 8,192."""
    fn, vectors = ROW_OPS[op]
    shapes = [(max(rows * 8192 // width, 2), width), *[(width,)] * vectors]
    return Work(fn, tuple(normal(device, *shape, dtype=DTYPES[dtype]) for shape in shapes))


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
        return h, rmsnorm(h, weight)

    return fn, (normal(device, rows, 4096), normal(device, rows, 4096), normal(device, 4096))


@workload
def layernorm_768(device, rows):
    return layernorm, (normal(device, rows * 8, 768), normal(device, 768), normal(device, 768))


@workload
def qkv_split_rope(device, rows):
    def rope(x, cos, sin):
        first, second = x.chunk(2, dim=-1)
        return x * cos + torch.cat((-second, first), dim=-1) * sin

    def fn(qkv, cos, sin):
        q, k, v = (t.unflatten(-1, (-1, 128)).transpose(1, 2) for t in qkv.split([4096, 1024, 1024], -1))
        return rope(q, cos, sin), rope(k, cos, sin), v

    qkv = normal(device, 4, rows // 4, 6144)
    return fn, (qkv, normal(device, rows // 4, 128), normal(device, rows // 4, 128)), qkv[..., 5120:].nbytes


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
    return softmax, (normal(device, rows // 8, 131072),)


@workload
def column_sum(device, rows):
    return lambda g, x: (g * x).sum(0), (normal(device, rows, 4096), normal(device, rows, 4096))


@workload
def full_reduction(device, rows):
    return lambda a, b: F.mse_loss(a.float(), b.float()), (normal(device, rows, 4096), normal(device, rows, 4096))


@workload
def groupnorm_silu(device, rows):
    args = normal(device, max(rows // 1024, 1), 256, 128, 128), normal(device, 256), normal(device, 256)
    return lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)), args


@workload
def embedding_layernorm(device, rows):
    def fn(ids, table, positions, w, b):
        return layernorm(F.embedding(ids, table) + positions, w, b)

    ids = torch.randint(50257, (max(rows // 256, 1), 1024), device=device)
    table, *others = (normal(device, *shape) for shape in [(50257, 1024), (1024, 1024), (1024,), (1024,)])
    return fn, (ids, table, *others), table[len(ids.unique()) :].nbytes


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


@workload
def swiglu_train(device, rows):
    return lambda a, b: F.silu(a) * b, (normal(device, rows, 4096, grad=True), normal(device, rows, 4096, grad=True))


@workload
def rmsnorm_train(device, rows):
    return rmsnorm, (normal(device, rows, 4096, grad=True), normal(device, 4096, grad=True))


@workload
def layernorm_train(device, rows):
    return layernorm, tuple(normal(device, *shape, grad=True) for shape in [(rows, 4096), (4096,), (4096,)])


@workload
def cross_entropy_train(device, rows):
    labels = torch.randint(50257, (rows // 4,), device=device)
    return lambda x, y: F.cross_entropy(x.float(), y), (normal(device, rows // 4, 50257, grad=True), labels)


@workload
def batchnorm_relu_train(device, rows):
    x = normal(device, max(rows // 128, 2), 256, 56, 56).to(memory_format=torch.channels_last).requires_grad_()
    w, b = (normal(device, 256, dtype=torch.float32, grad=True) for _ in range(2))
    return lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True).relu(), (x, w, b)
