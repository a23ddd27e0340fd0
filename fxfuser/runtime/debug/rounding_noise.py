"""Runs ATen ops as another correct implementation might: each result that is not exact is off by its rounding error.

So `verify` learns how far a result can move for that reason alone, also through a cancellation or a threshold.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxfuser.core.torch_internals import TorchDispatchMode, argument_names, storage_identity, tree_leaves
from fxfuser.runtime.comparison import is_float8

aten = torch.ops.aten

# An op that is missing here only makes the check more lenient.
_EXACT = """
    _to_copy convert_element_type clone copy copy_ lift_fresh_copy fill fill_ full full_like new_full scalar_tensor
    zeros zeros_like new_zeros ones ones_like new_ones empty empty_strided cat stack flip roll repeat tril triu
    constant_pad_nd slice_scatter select_scatter diagonal_scatter as_strided_scatter embedding index _unsafe_index
    gather index_select index_fill_ index_copy_ scatter_ where masked_fill neg abs sign sgn copysign nextafter
    nan_to_num floor ceil trunc relu threshold threshold_backward hardtanh hardtanh_backward clamp clamp_min clamp_max
    maximum minimum fmax fmin amax amin max min
"""
_EXACT_UNLESS_SCALED = "add sub mul round"
# Their error follows the size of their terms, however small the result.
_SUMS = """
    sum mean cumsum logcumsumexp scatter_add_ scatter_reduce_ index_add_ index_put_ add sub rsub addcmul
    addcdiv lerp gelu
"""
_SUM_MARGIN = 4


def relative_error(dtype: torch.dtype) -> float:
    """What one op may be off by. A 16-bit result is computed in 32 bits, so it can only round the other way."""
    return torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 16)


def least_error(dtype: torch.dtype) -> float:
    """The step between float16's subnormals. Those of the other types may be flushed to zero."""
    limits = torch.finfo(dtype)
    return limits.tiny * (limits.eps if dtype is torch.float16 else 1)


class RoundingNoise(TorchDispatchMode):
    """Serves several runs of the same ops on the same values. `run` 0 adds no noise, and must come first."""

    def __init__(self) -> None:
        super().__init__()
        self._index_ranges: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.start(0)

    def start(self, run: int) -> "RoundingNoise":
        self._run, self._lookups = run, 0
        # Runs come in pairs of opposite noise, so that each element is pushed both ways. torch's stream stays as it is.
        self._generator = functools.cache(lambda device: torch.Generator(device).manual_seed((run + 1) // 2))
        return self

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args = [
            self._still_valid(argument) if name in ("index", "indices") else argument
            for name, argument in zip(argument_names(op), args, strict=False)
        ]
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if not self._run:
            return op(*args, **kwargs)
        if assigned := _assignments(op, args, kwargs):
            return _with_extreme_winners(op(*args, **kwargs), *assigned, self._run)
        terms = self._size_of_terms(op, args, kwargs)  # First, as `op` may overwrite its operand.
        result = op(*args, **kwargs)
        if isinstance(result, torch.Tensor) and _is_inexact(name, result, args, kwargs):
            error = _error_of(name, result, terms, args, kwargs)
            result.copy_(result + error * self._signs(error) * (-1) ** self._run)
        return result

    def _signs(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(like).bernoulli_(generator=self._generator(like.device)) * 2 - 1

    def _size_of_terms(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What the error of `op` follows, if that is not its result."""
        name = op.overloadpacket.__name__
        if name in _SUMS.split() or "pool" in name:
            return _sum_of_magnitudes(op, args, kwargs)
        if name == "var":  # A deviation is only as exact as its element. With random signs, the mean square remains.
            return op(*args, **kwargs).sqrt() * op(args[0] * self._signs(args[0]), *args[1:], **kwargs).sqrt()
        return args[0] if name.endswith("_backward") else None  # A derivative such as `1 - y * y` cancels.

    def _still_valid(self, indices: Any) -> Any:
        """Noise can reach an index, and one that left its range would cost the CUDA context."""
        if isinstance(indices, (list, tuple)):
            return [*map(self._still_valid, indices)]
        if not (isinstance(indices, torch.Tensor) and indices.numel()):
            return indices
        self._lookups += 1
        if not self._run:
            self._index_ranges[self._lookups] = indices.aminmax()
        return indices.clamp(*self._index_ranges[self._lookups])


def _is_inexact(name: str, result: torch.Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    operands = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    if not result.is_floating_point() or is_float8(result) or name in _EXACT.split():
        return False
    # Beside 16 bits, a CPU rounds a Python number sooner than a GPU does.
    is_uniform = [tensor.dtype for tensor in operands] == [result.dtype] * len(args)
    if name in _EXACT_UNLESS_SCALED.split() and not kwargs and (is_uniform or result.itemsize > 2):
        return False
    is_view = not name.endswith("_") and storage_identity(result) in map(storage_identity, operands)
    return not is_view


def _error_of(
    name: str, result: torch.Tensor, terms: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> torch.Tensor:
    dtype, wide = result.dtype, torch.promote_types(result.dtype, torch.float32)
    error = result.abs().to(wide) * relative_error(dtype) + (result != 0).to(wide) * least_error(dtype)
    if name == "prod":  # Each factor adds its own.
        error *= math.sqrt(args[0].numel() / result.numel())
    if name == "cumprod" and result.dim():
        error *= math.sqrt(result.shape[args[1]])
    if isinstance(terms, torch.Tensor):
        # A CPU does these in the result's dtype, and a GPU in 32 bits or more.
        is_narrow = result.is_cpu and ("pool" in name or "alpha" in kwargs)
        error += terms.abs().to(wide) * (_SUM_MARGIN * relative_error(dtype if is_narrow else wide))
    return error.nan_to_num_(0, 0)


def _sum_of_magnitudes(op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    def magnitude(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return abs(value) if isinstance(value, float) else value
        return value.abs() if value.is_floating_point() else value.clone()

    is_difference = op.overloadpacket in (aten.sub, aten.rsub)  # type: ignore[attr-defined]
    first, *rest = map(magnitude, args)
    is_float = not isinstance(first, torch.Tensor) or first.is_floating_point()
    return op(-first if is_difference and is_float else first, *rest, **{k: magnitude(v) for k, v in kwargs.items()})


def _assignments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor] | None:
    """If `op` assigns through indices: the places, counted in its result's logical order, and their values."""
    is_put = op is aten.index_put_.default and not (args[3] if len(args) > 3 else kwargs.get("accumulate"))
    if not (is_put or op in (aten.scatter_.src, aten.index_copy_.default)):
        return None
    numbered = torch.arange(args[0].numel(), device=args[0].device).view(args[0].shape)
    if is_put:
        return torch.broadcast_tensors(aten.index.Tensor(numbered, args[1]), args[2].to(numbered.device))
    dim, index, values = args[1:4]
    if op is aten.index_copy_.default:
        return numbered.index_select(dim, index), values
    return numbered.gather(dim, index), values[tuple(map(slice, index.shape[: values.dim()]))]


def _with_extreme_winners(result: torch.Tensor, places: torch.Tensor, values: torch.Tensor, run: int) -> torch.Tensor:
    """Of the values for one place, any may win. The runs take the least, the greatest, and a NaN."""
    wide = torch.float64 if result.is_floating_point() else torch.int64
    kind, values = "amax" if run % 2 else "amin", values.flatten().to(wide)
    if run > 2 and result.is_floating_point():
        values = values.masked_fill(values.isnan(), -math.inf if run % 2 else math.inf)
    winners = result.flatten().to(wide).scatter_reduce(0, places.flatten(), values, kind, include_self=False)
    return result.copy_(winners.view(result.shape))
