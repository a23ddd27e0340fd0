"""Scatters, and the backwards of lookups and pads."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfuser.core.torch_internals import is_tracing_backward
from fxfuser.decompositions.registry import aten, checked, decomposes, is_empty, laid_out, widened


def _for_atomics(x: Tensor) -> Tensor:
    """`x` in a dtype of at least 32 bits, as atomics need. So 16-bit floats add up in float32, and round once."""
    return widened(x) if x.is_floating_point() else x.int() if x.itemsize < 4 else x


def _needs_widening(x: Tensor, source: Tensor) -> bool:
    return x.itemsize < 4 and x.dtype == source.dtype and not torch.are_deterministic_algorithms_enabled()


@decomposes(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    dim, mask = given[0]
    if len(given) == 1 and mask.dtype is torch.bool and mask.device == x.device and not values.dim():
        mask = mask.reshape(*mask.shape, *[1] * (x.dim() - dim - mask.dim()))
        return laid_out(torch.where(mask, x + values if accumulate else values, x), x, x.dtype)
    if is_empty(values) or any(is_empty(index) for _, index in given):
        return x.clone()
    if accumulate and _needs_widening(x, values):
        return aten.index_put.default(_for_atomics(x), indices, _for_atomics(values), True).to(x.dtype)
    return NotImplemented


def _scatter(
    overload: Any, combines: bool, x: Tensor, dim: int, index: Tensor, source: Any, *args: Any, **kwargs: Any
) -> Any:
    """Decomposes a scatter that is empty, or that `combines` values too narrow for atomics. Others stay whole."""
    if not is_empty(index) and x.dim() and statically_known_true(x.shape[dim] == 0):
        return NotImplemented  # No index is in range, and PyTorch says so.
    if is_empty(index) or is_empty(x):
        return (
            x.clone() if overload.overloadpacket is aten.index_fill else x.clone(memory_format=torch.contiguous_format)
        )
    if combines and _needs_widening(x, source):
        return overload(_for_atomics(x), dim, index, _for_atomics(source), *args, **kwargs).to(x.dtype)
    return NotImplemented


for _combines, _overloads in {
    True: (aten.scatter_add.default, aten.index_add.default),
    False: (aten.scatter.src, aten.scatter.value, aten.index_copy.default, aten.index_fill.int_Scalar),
}.items():
    for _overload in _overloads:
        decomposes(_overload)(functools.partial(_scatter, _overload, _combines))


def _neutral(reduce: str, dtype: torch.dtype) -> float:
    """The identity element of the reduction `reduce`."""
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype.is_floating_point or dtype is torch.bool:
        return (reduce == "amin") if dtype is torch.bool else torch.inf if reduce == "amin" else -torch.inf
    return torch.iinfo(dtype).max if reduce == "amin" else torch.iinfo(dtype).min


@decomposes(aten.scatter_reduce.two)
def scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Any:
    if torch.are_deterministic_algorithms_enabled() or (include_self and reduce != "mean"):
        return _scatter(aten.scatter_reduce.two, True, x, dim, index, source, reduce, include_self=include_self)
    start = x if include_self else x.scatter(dim, index, _neutral(reduce, x.dtype))
    if reduce != "mean":
        return start.scatter_reduce(dim, index, source, reduce)
    counts = torch.full_like(x, int(include_self), dtype=torch.int32)
    counts = counts.scatter_add(dim, index, torch.ones_like(index, dtype=torch.int32)).clamp(min=1)
    totals = widened(start).scatter_add(dim, index, widened(source))
    return torch.div(totals, counts, rounding_mode=None if x.is_floating_point() else "floor").to(x.dtype)


@decomposes(aten.embedding_dense_backward.default, floats_only=True)
def embedding_backward(gradient: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Any:
    if torch.are_deterministic_algorithms_enabled():
        return NotImplemented
    terms, places, is_checked = widened(gradient), indices, is_tracing_backward()
    if not is_checked:  # No forward checked the indices. `padding` may be out of range, and no other may wrap.
        places = checked(torch.where(indices != padding, indices, 0), rows)
    if by_frequency:
        counts = terms.new_zeros(rows).index_put((places,), (indices != padding).to(terms.dtype), accumulate=True)
        terms = terms / counts[places].unsqueeze(-1)
    if padding >= 0 or not is_checked:
        terms = torch.where((indices != padding).unsqueeze(-1), terms, 0)
    return terms.new_zeros(rows, gradient.shape[-1]).index_put((places,), terms, accumulate=True).to(gradient.dtype)


def _pad_backward(reflects: bool, gradient: Tensor, x: Tensor, padding: Sequence[int]) -> Any:
    """Folds the margins back onto the elements that they came from, one axis at a time."""
    total = widened(gradient)
    for dim, before, after in zip(range(-1, -x.dim(), -1), padding[::2], padding[1::2], strict=False):
        size, untouched = x.shape[dim], [0, 0] * (-dim - 1)
        if before < 0 or after < 0:  # What was cropped has a gradient of zero.
            total = aten.constant_pad_nd(total, [*untouched, max(-before, 0), max(-after, 0)])
            before, after = max(before, 0), max(after, 0)
        padded, total = total, total.narrow(dim, before, size)
        for start, width, is_first in ((0, before, True), (before + size, after, False)):
            if width > 0:
                margin = padded.narrow(dim, start, width)
                margin = margin.flip(dim) if reflects else margin.sum(dim, keepdim=True)
                near, far = int(reflects), size - margin.shape[dim] - int(reflects)
                total = total + aten.constant_pad_nd(margin, [*untouched, *((near, far) if is_first else (far, near))])
    return aten.copy.default(x.new_empty(x.shape), total)


for _mode in ("reflection", "replication"):
    _backwards = (getattr(aten, f"{_mode}_pad{rank}d_backward").default for rank in (1, 2, 3))
    decomposes(*_backwards, floats_only=True)(functools.partial(_pad_backward, _mode == "reflection"))
