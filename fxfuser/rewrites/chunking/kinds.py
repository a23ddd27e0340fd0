"""What chunking needs to know of an ATen node: how it moves dimensions, and whether it is linear."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfuser.core.collectives import written_operands
from fxfuser.custom_ops.fast_exp import FAST_EXP
from fxfuser.lowering.ops import OPS
from fxfuser.rewrites.duplicates import is_pure

aten = torch.ops.aten

Number = Any
"""An `int` or a `SymInt`."""
Shape = tuple[Number, ...]

SUMS = (aten.sum.default, aten.sum.dim_IntList)
REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default)
ARG_REDUCTIONS = (aten.argmax.default, aten.argmin.default)
SHAPE_READERS = (aten.sym_size.int, aten.new_zeros.default)
"""These read only the shape, dtype or device of their first argument."""
_RESHAPES = (aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach, aten.clone)
_ELEMENTWISE = (aten._to_copy.default, aten.masked_fill.Scalar, aten.masked_fill.Tensor, FAST_EXP)
_ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
_ONTO_ZEROS = (aten.slice_scatter.default, aten.scatter_add.default)
_ON_NUMBERS = (torch.sym_float, torch.sym_int, torch.sym_max, torch.sym_min, torch.sym_sum, math.floor, math.ceil)
_MOVES = (aten.expand.default, aten.slice.Tensor, aten._to_copy.default, aten.neg.default, *SUMS)


class CannotChunk(Exception):
    """Says why a loss is left whole."""


def value_of(node: Any) -> torch.Tensor | None:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return value if isinstance(value, torch.Tensor) else None


def shape_of(node: Any) -> Shape:
    return tuple(node.meta["val"].shape)


def without(shape: Shape, dim: int) -> Shape:
    return shape[:dim] + shape[dim + 1 :]


def is_same(a: Number, b: Number) -> bool:
    """Whether two sizes are equal for all values of their symbols. This adds no guard."""
    return statically_known_true(a == b)


def same_count(a: Iterable[Number], b: Iterable[Number]) -> bool:
    return is_same(math.prod(a), math.prod(b))


def has_no_effect(node: fx.Node) -> bool:
    """Whether `node` may be moved, or dropped if nothing reads it."""
    if node.op == "get_attr" or node.target in _ON_NUMBERS:
        return True
    return (node.target in OPS or is_pure(node)) and not written_operands(node)


def is_reshape(node: fx.Node) -> bool:
    """Whether `node` has its operand's values in their order."""
    return getattr(node.target, "overloadpacket", None) in _RESHAPES and node.target is not aten.view.dtype


def is_elementwise(node: fx.Node) -> bool:
    """Whether each element comes from the same element of the broadcast operands."""
    is_pointwise = node.target in OPS and torch.Tag.pointwise in getattr(node.target, "tags", ())
    if is_reshape(node) or written_operands(node) or (value := value_of(node)) is None:
        return False
    if node.target is aten._to_copy.default:
        return value.device == node.all_input_nodes[0].meta["val"].device
    return is_pointwise or node.target in _ELEMENTWISE or node.target is aten.expand.default


def permutation(node: fx.Node) -> list[int] | None:
    """For a transpose, the operand's dimension at each of the result's."""
    if node.target not in (aten.t.default, aten.transpose.int, aten.permute.default):
        return None
    order, args = [*range(len(shape_of(node)))], list[Any](node.args)
    if node.target is aten.permute.default:
        return [order[dim] for dim in args[1]]
    if order:
        a, b = args[1:] or (0, -1)
        order[a], order[b] = order[b], order[a]
    return order


def reduced_dims(node: fx.Node) -> set[int]:
    """The dimensions that a reduction or a gather runs along."""
    rank, given = len(shape_of(node.args[0])), list[Any](node.args[1:2] or [None])[0]
    dims: Sequence[int] = [given] if isinstance(given, int) else given or range(rank)
    return {dim % rank for dim in dims}


def is_zero(argument: Any) -> bool:
    if not isinstance(argument, fx.Node):
        return bool(argument == 0)
    return argument.target in _ZEROS or (argument.target is aten.scalar_tensor.default and is_zero(argument.args[0]))


def is_onto_zeros(node: fx.Node) -> bool:
    """Whether `node` is the gradient of a slice or of a gather."""
    return node.target in _ONTO_ZEROS and is_zero(node.args[0])


def sources(node: fx.Node) -> list[fx.Node]:
    """The nodes whose values `node` reads."""
    return [] if node.target in SHAPE_READERS else node.all_input_nodes


def descendants(graph: fx.Graph, roots: Iterable[fx.Node], stop: fx.Node | None = None) -> set[fx.Node]:
    """`roots` and all that is computed from them, except by way of `stop`."""
    found = set(roots)
    for node in graph.nodes:
        if node is not stop and not found.isdisjoint(sources(node)):
            found.add(node)
    return found


def ancestors(nodes: Iterable[fx.Node], is_wanted: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """Those of `nodes` and of what they are computed from that are reached through wanted nodes, in program order."""
    found = [node for node in dict.fromkeys(nodes) if is_wanted(node)]
    seen = set(found)
    for node in found:
        fresh = [source for source in node.all_input_nodes if source not in seen and is_wanted(source)]
        found += fresh
        seen.update(fresh)
    return sorted(found)


def is_linear(node: fx.Node, scaled: Collection[fx.Node]) -> bool:
    """Whether scaling all of its operands that are among `scaled` scales `node` by as much."""
    args, target = list[Any](node.args), node.target
    places = {k for k, argument in enumerate(args) if isinstance(argument, fx.Node) and argument in scaled}

    def are_terms(*positions: int) -> bool:
        return places <= set(positions) and all(k in places or is_zero(args[k]) for k in positions)

    if target in (aten.mul.Tensor, aten.mul.Scalar, aten.mm.default):
        return len(places) == 1
    if target in (aten.add.Tensor, aten.sub.Tensor, aten.slice_scatter.default):
        return are_terms(0, 1)
    if target in (aten.masked_fill.Scalar, aten.masked_fill.Tensor):
        return are_terms(0, 2)
    if target is aten.where.self:
        return are_terms(1, 2)
    if target is aten.scatter_add.default:
        return are_terms(0, 3)
    if target is aten.addcmul.default:
        return places in ({0, 1}, {0, 2})
    if target is aten.constant_pad_nd.default:
        return all(map(is_zero, args[2:]))
    is_derivative = is_elementwise(node) and target.overloadpacket.__name__.endswith("_backward")  # type: ignore[union-attr]
    is_move = target in _MOVES or is_reshape(node) or permutation(node) is not None
    return (is_derivative or is_move or target in (aten.div.Tensor, aten.div.Scalar)) and places == {0}
