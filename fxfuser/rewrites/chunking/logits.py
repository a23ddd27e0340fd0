"""Finds the matmuls that feed a loss, and follows their results through the ops that keep tokens apart.

A matmul's rows are called tokens, and its columns classes. A *wide* tensor has a value for each token and class.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import fx

from fxfuser.custom_ops.fast_exp import FAST_EXP
from fxfuser.rewrites.chunking.kinds import (
    SHAPE_READERS,
    Number,
    Shape,
    ancestors,
    aten,
    descendants,
    is_elementwise,
    is_onto_zeros,
    is_reshape,
    is_same,
    permutation,
    same_count,
    shape_of,
    sources,
    value_of,
    without,
)

_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default)


class Cut(NamedTuple):
    """A slice of the tokens, as in `logits[:, :-1]`. `shape` is that of the tokens before it."""

    shape: Shape
    dim: int
    start: int
    length: Number

    @property
    def result(self) -> Shape:
        return (*self.shape[: self.dim], self.length, *self.shape[self.dim + 1 :])


class Place(NamedTuple):
    """Which dimension of a wide tensor holds the classes. The others hold the tokens that `cuts` leave, in order."""

    dim: int
    cuts: tuple[Cut, ...] = ()

    def matches(self, other: "Place") -> bool:
        return repr(self) == repr(other)  # As text, symbolic sizes add no guard.


def matmuls_before_losses(graph: fx.Graph) -> list[fx.Node]:
    """The matmuls whose results reach a `log(sum(exp(...)))` through elementwise ops and views."""

    def leads_there(node: fx.Node) -> bool:
        is_move = is_reshape(node) or permutation(node) is not None or node.target is aten.slice.Tensor
        return is_move or is_elementwise(node)

    logs = graph.find_nodes(op="call_function", target=aten.log.default)
    sums = [total for log in logs if (total := log.args[0]).target is aten.sum.dim_IntList]
    terms = [term for total in sums if (term := total.args[0]).target in (FAST_EXP, aten.exp.default)]
    inputs = (source for node in ancestors(terms, leads_there) for source in node.all_input_nodes)
    return sorted({source for source in inputs if source.target in _MATMULS})


class Logits:
    """A matmul's result, and the wide tensors that are computed from it or meet it, in the forward and the backward."""

    def __init__(self, matmul: fx.Node) -> None:
        self.matmul = matmul
        self.tokens, self.classes = shape_of(matmul)
        self.places = {matmul: Place(1)}
        followed = {matmul}
        for node in matmul.graph.nodes:
            source = next((source for source in sources(node) if source in followed), None)
            if source and value_of(node) is not None and (place := _after(node, source, self.places[source])):
                self.places[node] = place
                followed.add(node)
                self._include_operands(node)

    def derived(self, gradients: Collection[fx.Node], stop: fx.Node | None = None) -> set[fx.Node]:
        """All that is computed from the matmul or from a wide one of the `gradients`, except by way of `stop`."""
        return descendants(self.matmul.graph, [self.matmul, *filter(gradients.__contains__, self.places)], stop)

    def readers(self, gradients: Collection[fx.Node]) -> list[fx.Node]:
        """The nodes that read a derived wide tensor and are not wide themselves, in program order."""
        wide = self.derived(gradients).intersection(self.places)
        users = {user for node in wide for user in node.users if user.target not in SHAPE_READERS}
        return sorted(users.difference(self.places))

    def _include_operands(self, node: fx.Node) -> None:
        """Adds the wide operands of an elementwise op, such as a one-hot mask, so that chunks make their own."""
        shape, place = shape_of(node), self.places[node]
        for source in node.all_input_nodes if is_elementwise(node) else ():
            if value_of(source) is not None and same_count(shape_of(source), shape):
                self._include(source, place._replace(dim=place.dim - len(shape) + len(shape_of(source))))

    def _include(self, node: fx.Node, place: Place) -> bool:
        """Makes `node` a wide tensor at `place`, if chunks can compute it."""
        if node in self.places:
            return self.places[node].matches(place)
        source: Any = node.args[0] if node.args else None
        if is_reshape(node):
            dim = _matching_dim(shape_of(node), place.dim, shape_of(source))
            is_known = dim is not None and self._include(source, place._replace(dim=dim))
        elif node.target is aten.slice_scatter.default and is_onto_zeros(node):
            source = node.args[1]
            inner = _sliced(place, shape_of(node), shape_of(source), *node.args[2:])
            is_known = inner is not None and self._include(source, inner)
        else:
            is_known = is_elementwise(node) or _is_gradient_of_gather(node, place.dim)
        if is_known:
            self.places[node] = place
            self._include_operands(node)
        return is_known


def _is_gradient_of_gather(node: fx.Node, dim: int) -> bool:
    """Whether `node` puts one value for each token among zeros, at a class along `dim`."""
    if node.target is not aten.scatter_add.default or not is_onto_zeros(node):
        return False
    shape, (_, along, *operands) = shape_of(node), list[Any](node.args)
    expected = repr((*shape[:dim], 1, *shape[dim + 1 :]))
    return along % len(shape) == dim and all(repr(shape_of(operand)) == expected for operand in operands)


def _matching_dim(shape: Shape, dim: int, reshaped: Shape) -> int | None:
    """Where a reshape leaves dimension `dim`. None if it splits that, or joins it to another."""
    before = math.prod(shape[:dim])
    places = (k for k, size in enumerate(reshaped) if is_same(size, shape[dim]))
    return next((k for k in places if is_same(math.prod(reshaped[:k]), before)), None)


def _after(node: fx.Node, source: fx.Node, place: Place) -> Place | None:
    """The place of `node`, which reads the wide `source`. None unless it is wide too, and keeps tokens apart."""
    before, after = shape_of(source), shape_of(node)
    if is_elementwise(node):
        return place._replace(dim=place.dim + len(after) - len(before)) if same_count(before, after) else None
    if is_reshape(node):
        dim = _matching_dim(before, place.dim, after)
        return None if dim is None else place._replace(dim=dim)
    if order := permutation(node):
        tokens = [dim for dim in order if dim != place.dim and not is_same(before[dim], 1)]
        return place._replace(dim=order.index(place.dim)) if tokens == sorted(tokens) else None
    if node.target is aten.constant_pad_nd.default:
        pads = list[Any](node.args)[1]
        return place if place.dim == len(before) - 1 and not any(pads[2:]) else None
    if node.target is aten.slice.Tensor:
        return _sliced(place, before, after, *node.args[1:])
    if node.target is aten.slice_scatter.default and is_onto_zeros(node):
        # It undoes a slice, so slicing its result again must give the place of `source`.
        options = (place, place._replace(cuts=place.cuts[:-1]))
        again = ((option, _sliced(option, after, before, *node.args[2:])) for option in options)
        return next((option for option, sliced in again if sliced and sliced.matches(place)), None)
    return None


def _sliced(
    place: Place, before: Shape, after: Shape, dim: Any = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Place | None:
    dim, start = dim % len(before), start or 0
    if step != 1 or not isinstance(start, int) or start < 0:
        return None
    if dim == place.dim or is_same(before[dim], after[dim]):
        return place
    cut = Cut(without(before, place.dim), dim - (dim > place.dim), start, after[dim])
    return place._replace(cuts=(*place.cuts, cut))
