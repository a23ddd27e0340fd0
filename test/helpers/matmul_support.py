"""Layers with quantized and sparse weights, and a way to make one configuration run them."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

from fxfuser.custom_ops.sparse_format import EXPAND_SPARSE, stored_shapes
from fxfuser.language.hopper import CAPABILITY
from fxfuser.lowering import schedules
from fxfuser.lowering.schedules.matmul import candidates
from fxfuser.sparse import pack

from support import pruned, whole_numbers

GROUP = 32
BYTES_OF = {torch.int8: (-128, 128), torch.uint8: (0, 256)}


def codes(*shape, device, dtype=torch.int8):
    return torch.randint(*BYTES_OF[dtype], shape, device=device, dtype=dtype)


def powers_of_two(*shape, device, dtype=torch.bfloat16):
    """As scales, they round nothing."""
    return (2.0 ** torch.randint(-3, 1, shape, device=device)).to(dtype)


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def by_groups(weight, scale):
    return (weight.unflatten(-1, (scale.shape[-1], -1)) * scale[..., None]).flatten(-2)


def int8_weight(x, weight):
    return weight.to(x.dtype)


def turned_weight(x, weight):
    return weight.to(x.dtype).t()


def int4_weight(x, packed, scale):
    return by_groups(nibbles(packed).to(x.dtype) - 8, scale)


def sparse_weight(x, values, positions):
    return EXPAND_SPARSE(values, positions, x.shape[-1])


WEIGHTS = {"int8": int8_weight, "turned int8": turned_weight, "int4": int4_weight, "2:4": sparse_weight}


def layer(kind):
    weight = WEIGHTS[kind]
    return lambda x, *stored: F.linear(x, weight(x, *stored))


def stored_types(kind, n, k, dtype=torch.bfloat16, group=128):
    """For `plan_of`."""
    values, positions = stored_shapes(n, k)
    return {
        "int8": [((n, k), torch.int8)],
        "turned int8": [((k, n), torch.int8)],
        "int4": [((n, k // 2), torch.uint8), ((n, k // group), dtype)],
        "2:4": [(values, dtype), (positions, torch.int16)],
    }[kind]


def exact_operands(kind, m, n, k, device, dtype=torch.bfloat16, group=GROUP):
    """Their float32 sums are exact in any order, so every route gives the same bits."""
    x = whole_numbers(m, k, device=device, dtype=dtype)
    if kind == "2:4":
        packed = pack(pruned(n, k, dtype, device))
        return x, packed.values.detach(), packed.positions
    if kind == "int4":
        scale = powers_of_two(n, k // group if k % group == 0 else 1, device=device, dtype=dtype)
        return x, codes(n, k // 2, device=device, dtype=torch.uint8), scale
    return x, codes(*((n, k) if kind == "int8" else (k, n)), device=device)


def without_cublas(fn):
    """`fn`, but on the CPU where it runs in eager. compute-sanitizer aborts in the matmuls of cuBLAS."""

    def either(*args):
        if torch.compiler.is_compiling():
            return fn(*args)
        return tree_map(lambda t: t.to(args[0].device), fn(*(t.cpu() for t in args)))

    return either


def has_wgmma(device):
    """The emulator plans for sm_90."""
    return device == "cpu" or torch.cuda.get_device_capability() == CAPABILITY


def on_a_gpu_or_slow(*values):
    """Cases of `device` and these values, for a test that takes too long in the emulator to run every time."""
    return [pytest.param("cpu", *values, marks=pytest.mark.slow), pytest.param("cuda", *values, marks=pytest.mark.gpu)]


def prefer_wgmma(monkeypatch):
    """From now on the rule takes the kernel with `wgmma` past 16 rows, however small the weight is."""
    monkeypatch.setattr(candidates, "repays_warpgroups", lambda sizes: True)


def force(monkeypatch, configuration):
    for module in (candidates, schedules):
        monkeypatch.setattr(module, "by_rule", lambda *_: configuration)
