"""Decompositions for the few ops that torch traces with other strides than eager gives."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_is_tracing_the_op_itself = contextvars.ContextVar("is_tracing_the_op_itself", default=False)


def _laid_out_like(overload: Any, model: Callable[..., Tensor]) -> Callable[..., Any]:
    """`overload`, then a copy into the strides of `model`'s result. The copy fuses, and the model is never computed."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        is_static = all(isinstance(n, int) for a in args if isinstance(a, Tensor) for n in (*a.shape, *a.stride()))
        if _is_tracing_the_op_itself.get() or not is_static:
            return NotImplemented
        token = _is_tracing_the_op_itself.set(True)
        try:
            result = overload(*args, **kwargs)
        finally:
            _is_tracing_the_op_itself.reset(token)
        wanted = model(*args)
        if wanted.stride() == result.stride():
            return result
        return aten.copy.default(torch.empty_like(wanted, dtype=result.dtype), result)

    return decompose


RESTRIDED: dict[Any, Callable[..., Any]] = {
    aten.zero.default: torch.zeros_like,
    aten.pow.Scalar: _laid_out_like(aten.pow.Scalar, lambda base, exponent: exponent.new_empty(exponent.shape)),
    **{
        overload: _laid_out_like(overload, torch.mul)
        for overload in (aten.copysign.Tensor, aten.floor_divide.default, aten.div.Tensor_mode)
    },
}
