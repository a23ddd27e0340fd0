"""A matmul whose result keeps the float32 of its accumulators, so that it can be summed over chunks or scaled later."""

import torch
from torch import Tensor


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _addmm_into(total: Tensor, a: Tensor, b: Tensor, beta: int) -> Tensor:
    if a.is_cuda and a.dtype != total.dtype:
        return torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
    return total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=beta)  # Only cuBLAS has mixed dtypes.


def _empty_product(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]), dtype=wide_dtype(a.dtype))


@torch.library.custom_op("fxfuser::wide_mm", mutates_args=())
def _wide_mm(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """`a @ b` in at least float32, plus `total`."""
    return _addmm_into(_empty_product(a, b), a, b, 0) if total is None else _addmm_into(total.clone(), a, b, 1)


@torch.library.custom_op("fxfuser::wide_mm_into", mutates_args=("total",))
def _wide_mm_into(a: Tensor, b: Tensor, total: Tensor) -> None:
    """Adds `a @ b` to `total`."""
    _addmm_into(total, a, b, 1)


_wide_mm.register_fake(_empty_product)
WIDE_MM, WIDE_MM_INTO = torch.ops.fxfuser.wide_mm.default, torch.ops.fxfuser.wide_mm_into.default
