"""Triton kernels as users write them. Each takes dense tensors. Import this only where Triton is installed."""

import torch
import triton
import triton.language as tl
from torch.library import triton_op, wrap_triton


@triton.jit
def _double(x, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) * 2, at < count)


@triton.jit
def _add_into(target, amount, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(target + at, at < count) + tl.load(amount + at, at < count), at < count)


@triton.jit
def _store_pair(keys, values, slot, row, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    new, place = tl.load(row + at, at < count), tl.load(slot) * count + at
    tl.store(keys + place, new, at < count)
    tl.store(values + place, -new, at < count)


_CONFIGS = [triton.Config({"BLOCK": block}) for block in (64, 256)]
_add_into_tuned = triton.autotune(_CONFIGS, key=["count"], restore_value=["target"])(_add_into)


def doubled(x, out=None):
    out = torch.empty_like(x) if out is None else out
    _double[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), 64)
    return out


def add_into_tuned(target, amount):
    count = amount.numel()
    _add_into_tuned[lambda config: (triton.cdiv(count, config["BLOCK"]),)](target, amount, count)


@triton_op("fxfuser_test::add_into_by_triton", mutates_args=["target"])
def add_into_as_op(target: torch.Tensor, amount: torch.Tensor) -> None:
    wrap_triton(_add_into)[(triton.cdiv(amount.numel(), 64),)](target, amount, amount.numel(), 64)


def store_pair(keys, values, slot, row):
    _store_pair[(1,)](keys, values, slot, row, row.numel(), 64)
