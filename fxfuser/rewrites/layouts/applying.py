"""Edits a graph so that its producers' results have the chosen orders.

The graph stays one that PyTorch can run: each op has the strides that it gets from its operands, and a `clone` follows
it if those are not the chosen ones. That `clone` is only an index map in the op's kernel.
"""

import itertools
import math
import operator
from typing import Any

import torch
from torch import fx

from fxfuser.core.torch_internals import argument_names, memory_format_of, no_new_guards, storage_identity
from fxfuser.rewrites.convolutions import is_convolution, operands_of, settings_of
from fxfuser.rewrites.editing import fake_call, insert, insert_call, insert_sizes, same_shape, storage_of
from fxfuser.rewrites.editing import same_shape_and_strides as same_layout
from fxfuser.rewrites.layouts.choosing import Orders
from fxfuser.rewrites.layouts.reads import Order, Reads, among, channels_last
from fxfuser.rewrites.replacing import Replacer
from fxfuser.rewrites.views import retrace_views

aten = torch.ops.aten

_KEEP_MASK = torch.ops.fxfuser.keep_mask.default
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def apply_orders(graph: fx.Graph, reads: Reads, orders: Orders) -> None:
    """Gives each producer its order. Any reader but an op or a convolution still sees the traced strides."""
    _Editor(graph, reads, orders).run()


def _memory_format(order: Order, rank: int) -> torch.memory_format | None:
    if list(order) == sorted(order):
        return torch.contiguous_format
    return _CHANNELS_LAST.get(rank) if among(channels_last(rank), order) == order else None


def _set_value(node: fx.Node, value: Any) -> None:
    node.meta["val"] = value
    node.meta.pop("tensor_meta", None)


def _replace_uses(node: fx.Node, by: fx.Node, users: list[fx.Node]) -> None:
    for user in users:
        user.replace_input_with(node, by)


def _draw_in_order(mask: fx.Node, order: Order) -> None:
    """Lays a dropout's mask out in `order`, so that neighbours in memory still share one call of Philox."""
    sizes: Any = mask.args[2]
    strides: list[Any] = [1] * len(sizes)
    for inner, outer in itertools.pairwise(reversed(order)):
        factors = strides[inner], sizes[inner]
        stride = math.prod(fx.node.map_arg(factors, lambda node: node.meta["val"]))
        strides[outer] = stride if isinstance(stride, int) else insert(mask, operator.mul, factors, stride)
    mask.update_arg(3, strides)


class _Editor:
    def __init__(self, graph: fx.Graph, reads: Reads, orders: Orders) -> None:
        self.graph, self.reads, self.orders = graph, reads, orders
        self.returned = {storage_of(node) for node in graph.output_node().all_input_nodes}
        self.traced: dict[fx.Node, Any] = {}
        """The traced value of each node whose strides have changed."""
        self.restored: dict[fx.Node, fx.Node] = {}
        """For some of those, a node with the same elements and the traced strides."""
        self.copies: dict[tuple[fx.Node, Order], fx.Node] = {}
        self.clones: list[fx.Node] = []
        self.is_edited = False

    def run(self) -> None:
        for node in list(self.graph.nodes):
            changed = [operand for operand in node.all_input_nodes if operand in self.traced]
            if node in self.orders:
                self._edit_producer(node, bool(changed))
            elif changed and self._is_still_a_view(node):
                self.traced[node] = node.meta["val"]
                _set_value(node, fake_call(node.target, node.args, node.kwargs))
            elif not self.reads.takes_any_layout(node):
                for operand in changed:
                    node.replace_input_with(operand, self._as_traced(operand))
        if self.is_edited:
            retrace_views(self.graph)
            self._drop_idle_clones()

    def _edit_producer(self, node: fx.Node, has_new_operands: bool) -> None:
        is_affected = has_new_operands or self.orders[node] != self.reads.traced[node]
        # Dense strides are right at any size, so it needs no guard that they are the ones that PyTorch would pick.
        with no_new_guards(self.reads.results[node][0].meta["val"]):
            if is_convolution(node) and (is_affected or self._copies_a_result(node)):
                self._edit_convolution(node)
            elif is_affected:
                self._edit_op(node, has_new_operands)

    def _copies_a_result(self, convolution: fx.Node) -> bool:
        """Whether PyTorch would copy an operand that the kernel which computes it could store in the right order."""
        computed = (operand for operand in operands_of(convolution) if self.reads.tensors[operand].producer)
        return not all(self._has_order(operand.meta["val"], self.orders[convolution], True) for operand in computed)

    def _is_still_a_view(self, node: fx.Node) -> bool:
        if node not in self.reads.views:
            return False
        tensor = self.reads.tensors.get(node)  # A list of views merges no dimensions.
        return not (tensor and tensor.producer) or tensor.order_under(self.orders[tensor.producer]) is not None

    def _drop_idle_clones(self) -> None:
        """Removes each `contiguous` whose operand now has its strides already."""
        replacer = Replacer(self.graph)
        for clone in self.clones:
            if not replacer.must_stay(source := clone.all_input_nodes[0]):
                replacer.replace(clone, source)
        retrace_views(self.graph)

    def _edit_op(self, op: fx.Node, has_new_operands: bool) -> None:
        order, value = self.orders[op], op.meta["val"]
        source: Any = op.args[1] if op.target is aten.copy.default else None
        if source and same_shape(source.meta["val"], value):  # It would take its strides from its first operand.
            op.target, op.args, op.kwargs = aten._to_copy.default, (source,), {"dtype": value.dtype}
            op.update_kwarg("device", value.device)
        takes_a_format = "memory_format" in argument_names(op.target)  # type: ignore[arg-type]
        if takes_a_format:
            op.update_kwarg("memory_format", _memory_format(order, value.dim()) or torch.preserve_format)
        if op.target is aten.clone.default:
            self.clones.append(op)
        if op.target is _KEEP_MASK:
            _draw_in_order(op, order)
        if has_new_operands or takes_a_format or op.target is _KEEP_MASK:
            value = fake_call(op.target, op.args, op.kwargs)
        self._settle_results(op, value)

    def _edit_convolution(self, convolution: fx.Node) -> None:
        order = self.orders[convolution]
        operands = [self._in_order(operand, order, convolution) for operand in operands_of(convolution)]
        rest = list(convolution.args[len(operands) :])
        is_last = order == channels_last(len(order))
        if is_lifted := is_last and len(order) == 3:  # PyTorch copies a 1-D convolution's input to the default order.
            operands = [insert_call(convolution, aten.unsqueeze.default, operand, 2) for operand in operands]
            rest[1:7] = settings_of(convolution).in_two_dimensions()
        values = [operand.meta["val"] for operand in operands[-2:]]
        if is_last and all(memory_format_of(value) is torch.contiguous_format for value in values):
            # With one channel, both orders are the same. PyTorch then goes by that dimension's stride.
            layout = _CHANNELS_LAST[values[1].dim()]
            operands[-1] = insert_call(convolution, aten.clone.default, operands[-1], memory_format=layout)
        convolution.args = (*operands, *rest)
        self._settle_results(convolution, fake_call(convolution.target, convolution.args, {}), is_lifted)

    def _settle_results(self, producer: fx.Node, values: Any, is_lifted: bool = False) -> None:
        """Gives `producer` the `values` that its operands lead to, and its readers tensors in its chosen order."""
        self.is_edited = True
        if not isinstance(values, torch.Tensor):
            _set_value(producer, values)
        for result in self.reads.results[producer]:
            traced, dims = result.meta["val"], self.reads.tensors[result].traced
            value = values if result is producer else values[result.args[1]]
            wanted = among(self.orders[producer], dims) if value.dim() > 1 else dims
            # A kernel can give a dimension of size one any stride, but a library's call cannot.
            is_same = same_layout(value, traced) if is_convolution(producer) else self._has_order(value, dims)
            if not is_same:
                _set_value(result, value)
                if is_lifted and value.dim() > 1:
                    users, squeezed = list(result.users), insert_call(result, aten.squeeze.dim, result, 2)
                    squeezed.prepend(result)
                    _replace_uses(result, squeezed, users)
                    result = squeezed
                self.traced[result] = traced
            if not self._has_order(result.meta["val"], wanted):
                users = list(result.users)
                copy = self._copy(result, wanted, result, traced if wanted == dims else None)
                _replace_uses(result, copy, users)
                if wanted != dims:
                    self.traced[copy] = traced
                    if is_same:
                        self.restored[copy] = result

    def _has_order(self, value: torch.Tensor, order: Order, may_be_offset: bool = False) -> bool:
        """Whether `value` is dense, with its dimensions in `order`."""
        layout = self.reads.layout(value)
        assert layout is not None
        is_placed = may_be_offset or not self.reads.hint(value.storage_offset())
        dims = layout.memory_order
        return is_placed and not any(layout.gaps) and among(order, dims) == tuple(dims)

    def _in_order(self, tensor: fx.Node, order: Order, reader: fx.Node) -> fx.Node:
        """`tensor`, or a copy of it that all readers share."""
        if self._has_order(tensor.meta["val"], order, may_be_offset=True):
            return tensor
        if (tensor, order) not in self.copies or storage_of(tensor) in self.reads.updated:
            self.copies[tensor, order] = self._copy(tensor, order, tensor if tensor in self.traced else reader)
        return self.copies[tensor, order]

    def _as_traced(self, node: fx.Node) -> fx.Node:
        """`node` with its traced strides. Views are taken from one copy of their base, so they stay aliases."""
        if node not in self.restored:
            traced = self.traced[node]
            if node in self.reads.views:
                source: Any = node.args[0]
                view = insert_call(node, node.target, self._as_traced(source), *node.args[1:], **node.kwargs)
                view.prepend(node)
                self.restored[node] = view
            else:
                layout = self.reads.layout(traced)
                assert layout is not None
                with no_new_guards(traced):
                    self.restored[node] = self._copy(node, tuple(layout.memory_order), node, traced)
        return self.restored[node]

    def _copy(self, tensor: fx.Node, order: Order, beside: fx.Node, traced: torch.Tensor | None = None) -> fx.Node:
        """Inserts a copy of `tensor` in `order`: in front of the reader `beside`, or else just after `tensor`.

        With `traced`, the copy has that fake value, and is no view if the graph returns it.
        """
        rank, earlier = tensor.meta["val"].dim(), beside.prev
        if memory_format := _memory_format(order, rank):
            copy = insert_call(beside, aten.clone.default, tensor, memory_format=memory_format)
            copy.meta["val"] = copy.meta["val"] if traced is None else traced
        else:
            dims = [*(dim for dim in range(rank) if dim not in order), *order]
            permuted = insert_call(beside, aten.permute.default, tensor, dims)
            copy = insert_call(beside, aten.clone.default, permuted, memory_format=torch.contiguous_format)
            copy = insert_call(beside, aten.permute.default, copy, [dims.index(dim) for dim in range(rank)])
            if traced is not None and storage_identity(traced) in self.returned:
                copy = insert_call(beside, aten._unsafe_view.default, copy, insert_sizes(beside, copy, traced.shape))
        if beside is tensor:
            earlier.append(tensor)
        return copy
