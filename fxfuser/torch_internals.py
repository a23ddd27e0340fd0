"""Every private torch name that fxfuser uses, so that a torch upgrade has one file to check."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from functorch.compile import config as aot_config
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.experimental.symbolic_shapes import is_concrete_int

__all__ = ["HigherOrderOperator", "OpOverload"]


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    torch._dynamo.register_backend(backend, name=name)


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd to pass one list, which the callee may empty."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def backward_compiled_with_forward() -> contextlib.AbstractContextManager[Any]:
    """By default AOTAutograd compiles a backward graph only when it first runs."""
    return aot_config.patch(force_non_lazy_backward_lowering=True)


def current_stream_handle(device_index: int) -> int:
    """The `CUstream` of `torch.cuda.current_stream()`, without the cost of its Python object."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def storage_identity(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage, fake ones included."""
    return tensor.untyped_storage()._cdata


def has_storage(tensor: torch.Tensor) -> bool:
    """False for the wrappers that `torch.func` and batched gradients use."""
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are the bytes at its pointer. Autograd also passes gradients that are not."""
    return has_storage(tensor) and not (tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj())


def no_autocast() -> contextlib.AbstractContextManager[None]:
    return torch._C._DisableAutocast()


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def mutated_arguments(op: OpOverload) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write]


def size_factors(size: int | torch.SymInt) -> tuple[int, list[str]]:
    """A size as an integer times named factors. A factor that is no symbol is named by its formula."""
    if is_concrete_int(size):
        return int(size), []
    coefficient, rest = size.node.expr.as_coeff_Mul()  # type: ignore[union-attr]
    if not coefficient.is_Integer:
        return 1, [f"({size})"]
    factors = []
    for factor in rest.as_ordered_factors():
        base, power = factor.as_base_exp()
        is_symbol_power = base.is_Symbol and power.is_Integer and power > 0
        factors += [str(base)] * int(power) if is_symbol_power else [f"({factor})"]
    return int(coefficient), factors
