"""Gives eager's strides to the results of the ops that torch traces with others, when an operand is permuted.

A decomposition would come too late. AOTAutograd first runs the graph without them to learn which results are aliases,
and strides decide whether a `reshape` is one.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxfuser.core.memory_order import memory_order
from fxfuser.core.torch_internals import TorchDispatchMode, memory_format_of, tree_leaves
from fxfuser.decompositions.registry import laid_out
from fxfuser.frontend.workarounds import example_tensor, is_permuted, name_of

aten = torch.ops.aten
log = logging.getLogger(__name__)


def _memory_order(shape: Sequence[int], operands: Sequence[Sequence[int]]) -> list[int]:
    """The dimensions of an elementwise result, outermost first, as eager orders them for operands of these strides.

    The first operand that steps along both of two dimensions decides between them. Pairs that none decides keep their
    order, so this is no total order, and the result depends on its being an insertion sort.
    """

    def is_outside(a: int, b: int) -> bool | None:
        for strides in operands:
            if strides[a] != 0 and strides[b] != 0 and (strides[a] != strides[b] or shape[a] > shape[b]):
                return bool(strides[a] >= strides[b])
        return None

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        place = start
        for inner in reversed(range(start)):
            goes_outside = is_outside(order[inner], order[place])
            if goes_outside:
                order[inner], order[place], place = order[place], order[inner], inner
            elif goes_outside is not None:
                break
    return order[::-1]


def _viewed_strides(x: Tensor, shape: Sequence[int]) -> list[int]:
    """The strides of `x.view(shape)`, which only adds sizes of 1. Tracing gives those other strides than eager does."""
    steps = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size != 1]
    strides, span = [], x.stride(-1)
    for size in reversed(shape):
        strides.append(span if size == 1 else steps.pop())
        span = strides[-1] * size
    return strides[::-1]


def _indexed(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    """A tensor with the strides of `x[indices]`. In eager the indices' strides count, and not just those of `x`."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    tensors = list(given.values())
    if any(index.dtype not in (torch.int32, torch.int64) for index in tensors) or all(i.dim() < 2 for i in tensors):
        return None
    tensors = [index.to(x.device, torch.int64) for index in torch.broadcast_tensors(*tensors)]
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0
    common, sliced = tensors[0].shape, [dim for dim in range(x.dim()) if dim not in given]
    shape, strides = [x.shape[dim] for dim in sliced], [x.stride(dim) for dim in sliced]
    padded = [*[1] * first, *common, *[1] * (len(sliced) - first)]
    steps = [_viewed_strides(index, padded) for index in tensors]
    if not x.is_cpu and any(each != steps[0] for each in steps):
        steps = [_viewed_strides(index.contiguous(), padded) for index in tensors]
    shape[first:first], strides[first:first] = common, [0] * len(common)
    steps = [[step if old == new else 0 for step, old, new in zip(each, padded, shape, strict=True)] for each in steps]
    order = _memory_order(shape, [strides, *steps])
    return x.new_empty([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(order))])


def _elementwise(a: Any, b: Any, *options: Any) -> Tensor:
    return a * b


def _contiguous(*operands: Any) -> Tensor:
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    return tensors[0].new_empty(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))


def _scaled(x: Tensor, exponent: Tensor) -> Tensor | None:
    return x * _contiguous(exponent) if exponent.is_floating_point() else None


def _normalized(x: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(x, memory_format=memory_format_of(x) if x.is_cpu else torch.preserve_format)


def _unpooled(x: Tensor, indices: Tensor, size: Sequence[int]) -> Tensor | None:
    is_channels_last = x.is_cpu and memory_format_of(x) is torch.channels_last
    return x.new_empty([x.shape[0], *size, x.shape[1]]).permute(0, 3, 1, 2) if is_channels_last else None


# For each op, a function of its arguments. It gives a tensor with the strides of the op's first result, or None if the
# traced ones are right.
_MODELS: dict[Any, Callable[..., Tensor | None]] = {
    aten.index.Tensor: _indexed,
    aten.ldexp.Tensor: _scaled,
    aten.max_unpool2d.default: _unpooled,
    **dict.fromkeys(
        (aten.pow.Scalar, aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor), _contiguous
    ),
    **dict.fromkeys(
        (
            aten._native_batch_norm_legit.default,
            aten._native_batch_norm_legit.no_stats,
            aten._native_batch_norm_legit_no_training.default,
        ),
        _normalized,
    ),
    **dict.fromkeys(
        (
            *(aten.copysign.Tensor, aten.floor_divide.default, aten.div.Tensor_mode, aten.xlogy.Tensor),
            *(aten.logaddexp.default, aten.logaddexp2.default, aten.heaviside.default),
            *(aten.logical_and.default, aten.logical_or.default, aten.logical_xor.default),
        ),
        _elementwise,
    ),
}
# The names by which Dynamo's graph calls those ops.
_CALLERS = {op.overloadpacket.__name__ for op in _MODELS}
_CALLERS |= {"getitem", "floordiv", "divide", "special_xlogy", "batch_norm", "native_batch_norm"}
_CALLERS |= {"bernoulli_", "dropout", "dropout_", "alpha_dropout", "alpha_dropout_"}


def _fill_in_memory_order(op: Any, x: Tensor, p: float = 0.5, **kwargs: Any) -> Tensor:
    """Calls `bernoulli_` so that it fills `x` in memory order, as in eager. Its traced form goes by rows."""
    order = memory_order(x)
    op(x.permute(order), p, **kwargs)
    return x


class EagerStrides(TorchDispatchMode):
    """Copies the result of each op in `_MODELS` into eager's strides, if it has others. The copy fuses."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.bernoulli_.float and is_permuted(args[0]):
            return _fill_in_memory_order(op, *args, **(kwargs or {}))
        results = op(*args, **(kwargs or {}))
        if op not in _MODELS or not any(is_permuted(x) for x in tree_leaves(args) if isinstance(x, Tensor)):
            return results
        if (model := _MODELS[op](*args)) is None:
            return results
        return laid_out(results, model) if isinstance(results, Tensor) else (laid_out(results[0], model), *results[1:])


def _with_eager_strides(target: Any) -> Callable[..., Any]:
    """A function that calls `target`, which is a function or a method's name, under `EagerStrides`."""

    def with_eager_strides(*args: Any, **kwargs: Any) -> Any:
        with EagerStrides():
            return getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)

    return with_eager_strides


def lay_out_results(module: fx.GraphModule) -> None:
    """Has each call that may reach such an op with a permuted operand traced under `EagerStrides`."""
    doubtful: set[fx.Node] = set()  # Their example values may have the wrong strides.
    for node in [node for node in module.graph.nodes if node.op in ("call_function", "call_method")]:
        operands = [value for value in map(example_tensor, node.all_input_nodes) if value is not None]
        if not doubtful.isdisjoint(node.all_input_nodes):
            doubtful.add(node)
        name = name_of(node).partition(".")[0]
        if name not in _CALLERS or example_tensor(node) is None or (name == "getitem" and len(operands) < 2):
            continue
        is_plain = not any(hasattr(operand, "__tensor_flatten__") for operand in operands)
        if is_plain and (node in doubtful or any(map(is_permuted, operands))):
            log.debug("%s is traced with eager's strides", node)
            doubtful.add(node)
            node.op, node.target = "call_function", _with_eager_strides(node.target)
    if doubtful:
        module.recompile()
