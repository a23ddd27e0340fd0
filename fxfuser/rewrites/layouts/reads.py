"""Finds the tensors whose memory order is free to choose, and what each of their readers asks of it."""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fxfuser.core.collectives import written_operands
from fxfuser.core.layout import Layout
from fxfuser.core.sizes import static
from fxfuser.core.torch_internals import (
    OpOverload,
    argument_names,
    arguments_by_name,
    expression_of,
    memory_format_of,
    no_new_guards,
    typical_value,
)
from fxfuser.language.dtypes import FROM_TORCH
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.ops.scatters import IN_PLACE
from fxfuser.lowering.ops.table import Result
from fxfuser.rewrites.convolutions import is_convolution, operands_of
from fxfuser.rewrites.editing import storage_of
from fxfuser.rewrites.updates.forms import SLICE_WRITES

aten = torch.ops.aten

Order = tuple[int, ...]
"""Dimensions, from the outermost in memory to the innermost. Those of size one may be left out."""

# The views that pick the same elements whatever their operand's strides are.
_VIEWS = {
    *(aten.view, aten._unsafe_view, aten.alias, aten.detach, aten.squeeze, aten.unsqueeze, aten.expand),
    *(aten.permute, aten.transpose, aten.t, aten.slice, aten.select, aten.diagonal, aten.unfold),
    *(aten.split, aten.split_with_sizes, aten.unbind),
}
_NEW_VERSIONS = (aten.copy.default, *SLICE_WRITES, *IN_PLACE)
_SIZE_QUERIES = (aten.sym_size, aten.sym_numel)
_TAKE_ONLY_STRIDES = (aten.sym_stride, aten.empty_like, aten.new_empty, aten.new_empty_strided)


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def among(order: Iterable[int], dims: Sequence[int]) -> Order:
    """`order`, with only those of `dims`."""
    return tuple(dim for dim in order if dim in dims)


@dataclass(frozen=True)
class Tensor:
    """A node's value, as a view of a base: the result of `producer`."""

    layout: Layout
    """As traced, with symbolic sizes at their hints."""
    traced: Order
    producer: fx.Node | None
    """None if the base keeps its layout."""
    base: Layout
    spans: Mapping[int, Order]
    """For each dimension of `traced`, those of the base that it runs through."""
    runs: frozenset[Order]
    """The base's dimensions that this view, or one that it is taken from, merges into one."""

    @property
    def elements(self) -> int:
        return math.prod(static(self.layout.sizes[dim]) for dim in self.traced)

    def order_under(self, order: Order) -> Order | None:
        """This tensor's order if its base has `order`. None if it can then be no view."""
        place = {dim: k for k, dim in enumerate(among(order, self.base.memory_order))}
        if any(place[inner] != place[outer] + 1 for run in self.runs for outer, inner in itertools.pairwise(run)):
            return None
        return tuple(sorted(self.traced, key=lambda dim: place[self.spans[dim][0]]))

    def order_of_base(self, order: Order) -> Order | None:
        """The base's order that gives this tensor `order`, if there is one and `order` settles it."""
        place = {inner: k for k, dim in enumerate(order) for inner in self.spans[dim]}
        if len(place) < len(self.base.memory_order):
            return None
        found = tuple(sorted(self.base.memory_order, key=place.__getitem__))
        return found if self.order_under(found) else None


@dataclass(frozen=True)
class Read:
    """One operand of one node."""

    tensor: Tensor
    reader: fx.Node | None
    """An op or a convolution. None for any other reader, which must see the traced strides."""
    dims: Mapping[int, int]
    """The reader's dimension for each of the tensor's that has one."""
    elements: int


class Reads:
    """The reads of one graph, and the producers whose results may get another order."""

    def __init__(self, graph: fx.Graph) -> None:
        self.tensors: dict[fx.Node, Tensor] = {}
        self.traced: dict[fx.Node, Order] = {}
        """The producers, which are the ops and convolutions, with their traced orders."""
        self.results: dict[fx.Node, list[fx.Node]] = {}
        """For each producer, the nodes that are bases: itself, or those that pick from its results."""
        self.views: set[fx.Node] = set()
        self.all: list[Read] = []
        self.updated = {storage_of(operand) for node in graph.nodes for operand in written_operands(node)}
        self._hints: dict[Any, int] = {}
        for node in graph.nodes:
            if node.target in _NEW_VERSIONS and storage_of(node.args[0]) in self.updated:
                self.updated.add(storage_of(node))  # `update_in_place` will put it in its operand's memory.
            if not (self._add_view(node) or self._add_convolution(node) or self._add_op(node)):
                self._add_other(node)

    def takes_any_layout(self, node: fx.Node) -> bool:
        """Whether `node`, which is no producer and no view, can be left to read its operands as they come."""
        is_pick = node.target is operator.getitem and node.args[0] in self.traced
        return is_pick or _packet(node) in _SIZE_QUERIES

    def hint(self, number: Any) -> int:
        """`typical_value`, remembered for each expression."""
        if isinstance(number, int):
            return number
        if (key := expression_of(number)) not in self._hints:
            self._hints[key] = typical_value(number)
        return self._hints[key]

    def layout(self, value: Any) -> Layout | None:
        """The layout of a plain tensor that has elements, unless a size may or may not be one."""
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested:
            return None
        if value.dtype not in FROM_TORCH or value.is_neg() or value.is_conj():
            return None
        symbols = [size for size in value.shape if not isinstance(size, int)]
        if symbols and (has_free_unbacked_symbols(value) or min(map(self.hint, symbols)) < 2):
            return None
        layout = Layout(tuple(map(self.hint, value.shape)), tuple(map(self.hint, value.stride())))
        return layout if layout.numel else None

    def _add_base(self, node: fx.Node, producer: fx.Node | None) -> None:
        if layout := self.layout(node.meta.get("val")):
            order = _order_of(layout)
            self.tensors[node] = Tensor(layout, order, producer, layout, {dim: (dim,) for dim in order}, frozenset())

    def _add_view(self, node: fx.Node) -> bool:
        source: Any = node.args[0] if node.args else None
        if node.target is operator.getitem and source in self.views:
            source = source.args[0]
        elif _packet(node) not in _VIEWS or node.target is aten.view.dtype:
            return False
        value, parent = node.meta.get("val"), self.tensors.get(source)
        layouts = [self.layout(part) for part in (value if isinstance(value, (list, tuple)) else [value])]
        if parent is None or parent.producer is None or None in layouts:
            return False
        self.views.add(node)
        if isinstance(value, torch.Tensor) and (layout := layouts[0]):
            spans = {dim: _spanned(layout, dim, parent.base) for dim in _order_of(layout)}
            runs = parent.runs | {span for span in spans.values() if len(span) > 1}
            self.tensors[node] = Tensor(layout, tuple(spans), parent.producer, parent.base, spans, runs)
        return True

    def _add_producer(self, node: fx.Node) -> bool:
        """Adds `node`'s results as bases, if they are dense tensors that nothing updates."""
        is_one = isinstance(node.meta.get("val"), torch.Tensor)
        if not is_one and any(user.target is not operator.getitem for user in node.users):
            return False
        results = [node] if is_one else [user for user in node.users if user.meta.get("val") is not None]
        for result in results:
            layout = self.layout(result.meta["val"])
            if layout is None or any(layout.gaps) or storage_of(result) in self.updated:
                return False
            if self.hint(result.meta["val"].storage_offset()):
                return False
        for result in results:
            self._add_base(result, node)
        self.results[node] = results
        return bool(results)

    def _add_convolution(self, node: fx.Node) -> bool:
        if not (is_convolution(node) and all(map(self.tensors.get, operands_of(node))) and self._add_producer(node)):
            return False
        x, weight = (operand.meta["val"] for operand in operands_of(node)[-2:])
        with no_new_guards(x):
            is_default = all(memory_format_of(value) is torch.contiguous_format for value in (x, weight))
        orders = [tuple(range(x.dim())), channels_last(x.dim())][:: 1 if is_default else -1]
        results = [self.tensors[result].traced for result in self.results[node]]
        self.traced[node] = next((o for o in orders if all(among(o, got) == got for got in results)), orders[0])
        for tensor in (self.tensors[operand] for operand in operands_of(node)):
            self.all.append(Read(tensor, node, {dim: dim for dim in tensor.traced}, tensor.elements))
        return True

    def _add_op(self, node: fx.Node) -> bool:
        entry = OPS.get(node.target) or OPS.get(Result(node.target, 0))
        if entry is None or not _ignores_strides(node):
            return False
        operands = [n for n in node.all_input_nodes if isinstance(n.meta.get("val"), torch.Tensor)]
        if not (all(map(self.tensors.get, operands)) and self._add_producer(node)):
            return False
        result = self.tensors[self.results[node][0]]
        self.traced[node] = result.traced
        read: list[fx.Node] = []
        fx.node.map_arg(([a for k, a in enumerate(node.args) if k not in entry.shape_only], node.kwargs), read.append)
        for operand in (operand for operand in operands if operand in read):
            tensor = self.tensors[operand]
            dims = _matching_dims(node, tensor.layout.sizes, result.layout.sizes)
            dims = {dim: dims[dim] for dim in tensor.traced if dims.get(dim) in result.traced}
            self.all.append(Read(tensor, node, dims, min(tensor.elements, result.elements)))
        return True

    def _add_other(self, node: fx.Node) -> None:
        if self.takes_any_layout(node):
            return
        self._add_base(node, None)
        if _packet(node) not in _TAKE_ONLY_STRIDES:
            tensors = filter(None, map(self.tensors.get, node.all_input_nodes))
            self.all += [Read(tensor, None, {}, static(tensor.base.numel)) for tensor in tensors if tensor.producer]


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _order_of(layout: Layout) -> Order:
    return tuple(dim for dim in layout.memory_order if layout.strides[dim])


def _spanned(view: Layout, dim: int, base: Layout) -> Order:
    """The dimensions of a dense `base` whose coordinates change along one dimension of a view of it."""
    step, size = static(view.strides[dim]), static(view.sizes[dim])
    ranges = ((k, static(base.strides[k]), static(base.strides[k] * base.sizes[k])) for k in base.memory_order)
    return tuple(k for k, low, high in ranges if step < high and step * (size - 1) >= low)


def _ignores_strides(op: fx.Node) -> bool:
    """Whether the values of an op of the table are the same in any layout, and its kernel as fast."""
    if not isinstance(op.target, OpOverload) or op.target is aten.as_strided_scatter.default:
        return False
    return not (written_operands(op) or op.target in IN_PLACE)


def _matching_dims(op: fx.Node, operand: Sequence[Any], result: Sequence[Any]) -> dict[int, int]:
    """The dimension of `op`'s result that each of an operand's becomes."""
    extra = len(result) - len(operand)
    if extra >= 0:
        is_broadcast = all(size in (1, other) for size, other in zip(operand, result[extra:], strict=True))
        return {dim: dim + extra for dim in range(len(operand))} if is_broadcast or not extra else {}
    target: Any = op.target
    reduced = arguments_by_name(target, op.args, op.kwargs).get("dim") if "keepdim" in argument_names(target) else None
    if not result or reduced is None:
        return {}
    gone = {dim % len(operand) for dim in (reduced if isinstance(reduced, Sequence) else [reduced])}
    return {dim: k for k, dim in enumerate(dim for dim in range(len(operand)) if dim not in gone)}
