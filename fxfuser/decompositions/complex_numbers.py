"""Complex arithmetic as real ops on real and imaginary parts, by the formulas of eager's CUDA kernels.

A result is a complex view of its stacked parts. An op that follows reads those parts again, so in one kernel no
complex tensor is left.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuser.core.memory_order import memory_order
from fxfuser.core.torch_internals import tree_leaves
from fxfuser.decompositions.registry import aten, laid_out

Operand = Tensor | complex | torch.SymInt | torch.SymFloat
Decomposition = Callable[..., Any]

_REAL_OF = {torch.complex64: torch.float32, torch.complex128: torch.float64}


class _Parts(NamedTuple):
    real: Tensor
    imag: Tensor


def _split(z: Tensor) -> _Parts:
    """The parts of a tensor that may be real, or lazily conjugated."""
    if not z.is_complex():
        return _Parts(z, torch.zeros_like(z))
    pairs = torch.view_as_real(aten._conj.default(z) if z.is_conj() else z)
    real, imag = pairs.select(-1, 0), pairs.select(-1, 1)
    return _Parts(real, -imag if z.is_conj() else imag)


def _join(real: Tensor, imag: Tensor) -> Tensor:
    """The complex tensor of these parts. Its dimensions lie in memory in the order of `real`'s."""
    order = memory_order(real)
    if order == sorted(order):
        z = torch.view_as_complex(torch.stack((real, imag), -1).contiguous())
    else:
        z = _join(real.permute(order), imag.permute(order)).permute([order.index(dim) for dim in sorted(order)])
    return z.detach()  # Autograd would refuse to update a result in place if it were a view.


def _promoted(*operands: Operand) -> list[_Parts]:
    """The parts of each operand, in the precision that the first two promote to."""
    a, b = (1.0 if isinstance(x, (torch.SymInt, torch.SymFloat)) else x for x in operands[:2])
    dtype = torch.result_type(a, b).to_real()
    device = next(x.device for x in operands if isinstance(x, Tensor))

    def parts(x: Operand) -> _Parts:
        if isinstance(x, Tensor):
            return _Parts(*(part.to(dtype) for part in _split(x)))
        numbers = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
        return _Parts(*(aten.scalar_tensor.default(number, dtype=dtype, device=device) for number in numbers))

    return [parts(x) for x in operands]


def _product(a: _Parts, b: _Parts) -> _Parts:
    """Each part has one fused multiply-add, as in eager. So has a real factor's zero, which makes NaN of infinity."""
    return _Parts(torch.addcmul(-(a.imag * b.imag), a.real, b.real), torch.addcmul(a.imag * b.real, a.real, b.imag))


def _mul(a: Operand, b: Operand) -> Tensor:
    return _join(*_product(*_promoted(a, b)))


def _add(a: Operand, b: Operand, alpha: Any = 1) -> Tensor:
    first, second, factor = _promoted(a, b, alpha)
    scaled = _product(factor, second)
    return _join(first.real + scaled.real, first.imag + scaled.imag)


def _conjugate(z: Tensor) -> Tensor:
    real, imag = _split(z)
    return _join(real.clone(), -imag)


def conjugate_of_number(z: Tensor | complex) -> Any:
    """The backward of `z * 2j` takes this. Torch traces it as a view of no tensor, and misses that it is lazy."""
    if not isinstance(z, complex):
        return NotImplemented
    return aten.scalar_tensor.default(z.conjugate(), dtype=torch.complex128, device="cpu")


def _convert(x: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Any:
    stays = options.get("device") in (None, x.device) and not options.get("pin_memory")
    if not stays or (dtype or x.dtype) not in _REAL_OF:
        return NotImplemented
    return _join(*(aten._to_copy.default(part, dtype=_REAL_OF[dtype or x.dtype], **options) for part in _split(x)))


def _on_each_part(overload: Any, z: Tensor, *args: Any, **kwargs: Any) -> Any:
    """An op that treats both parts alike. A mask would give each its own unknown size."""
    has_mask = any(isinstance(x, Tensor) and x.dtype in (torch.bool, torch.uint8) for x in tree_leaves(args))
    if has_mask or kwargs.get("dtype") is not None:
        return NotImplemented
    return _join(*(overload(part, *args, **kwargs) for part in _split(z)))


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    if any(tensor.dtype != tensors[0].dtype for tensor in tensors):
        return NotImplemented
    return _join(*(torch.cat(parts, dim) for parts in zip(*map(_split, tensors), strict=True)))


def _from_parts(real: Tensor, imag: Tensor) -> Tensor:
    model = real + imag
    return _join(laid_out(real, model), imag.expand_as(model))


_ON_EACH_PART = (
    *(aten.neg.default, aten.clone.default, aten.sum.default, aten.sum.dim_IntList),
    *(aten.index.Tensor, aten.index_select.default, aten.slice_backward.default, aten.select_backward.default),
)
_OF_COMPLEX: dict[Any, Decomposition] = {
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), _mul),
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), _add),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar), lambda a, b, alpha=1: _add(a, b, -alpha)),
    **dict.fromkeys((aten.rsub.Tensor, aten.rsub.Scalar), lambda a, b, alpha=1: _add(b, a, -alpha)),
    **{overload: functools.partial(_on_each_part, overload) for overload in _ON_EACH_PART},
    aten._conj_physical.default: _conjugate,
    aten._to_copy.default: _convert,
    aten.cat.default: _cat,
}
_OF_REALS: dict[Any, Decomposition] = {
    aten.complex.default: _from_parts,
    aten.polar.default: lambda radius, angle: _join(radius * angle.cos(), radius * angle.sin()),
}


def _applies(overload: Any, arguments: Sequence[Any]) -> bool:
    """Whether a call has complex64 or complex128 in it, and only plain tensors on one device."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    dtypes = {x.dtype for x in tensors} | {x for x in arguments if isinstance(x, torch.dtype)}
    if overload in _OF_REALS:
        is_complex = dtypes <= set(_REAL_OF.values())
    else:
        has_number = any(isinstance(x, complex) for x in arguments) and torch.float16 not in dtypes
        is_complex = torch.complex32 not in dtypes and (has_number or not dtypes.isdisjoint(_REAL_OF))
    return (
        is_complex
        and len({x.device for x in tensors}) == 1
        and all(x.layout is torch.strided and not (x.is_nested or x.is_neg()) for x in tensors)
    )


def with_complex(table: dict[Any, Decomposition]) -> dict[Any, Decomposition]:
    """`table`, and these decompositions for the calls that they apply to."""
    ours = _OF_COMPLEX | _OF_REALS

    def decompose(overload: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _applies(overload, tree_leaves((args, kwargs))):
            return ours[overload](*args, **kwargs)
        return table[overload](*args, **kwargs) if overload in table else NotImplemented

    return table | {overload: functools.partial(decompose, overload) for overload in ours}
