"""Inserts calls into an ATen graph, with symbolic sizes among their arguments."""

import functools
import operator
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from fxfuser.core.torch_internals import expression_of, fake_mode_of, no_new_guards, share_half
from fxfuser.rewrites.chunking.kinds import SHAPE_READERS, CannotChunk, Number, aten, has_no_effect, shape_of
from fxfuser.rewrites.editing import insert

_ARITHMETIC: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


class Writer:
    """Inserts calls in front of the node `before`, in that node's half of a joint graph. It adds no guard."""

    def __init__(self, before: fx.Node, tensor: torch.Tensor) -> None:
        """`tensor` is any of the graph's fake values."""
        self.before, self._tensor = before, tensor
        self.written: set[fx.Node] = set()
        numbers = (n for n in before.graph.find_nodes(op="placeholder") if isinstance(n.meta.get("val"), torch.SymInt))
        self._sizes = {expression_of(node.meta["val"]): node for node in numbers}

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        args = map_aggregate(args, lambda item: self.size(item) if isinstance(item, torch.SymInt) else item)
        fake_args, fake_kwargs = fx.node.map_arg((args, kwargs), lambda node: node.meta["val"])
        with fake_mode_of(self._tensor), no_new_guards(self._tensor):
            node = insert(self.before, target, args, target(*fake_args, **fake_kwargs), kwargs)
        share_half(node, self.before)
        self.written.add(node)
        return node

    def view(self, node: fx.Node, *shape: Number) -> fx.Node:
        """`node` in another shape. It is copied if it is not contiguous. Autograd does not see a view."""
        if repr(shape_of(node)) == repr(shape):
            return node
        with no_new_guards(self._tensor):
            is_contiguous = node.meta["val"].is_contiguous()
        dense = node if is_contiguous else self.call(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self.call(aten._unsafe_view.default, dense, [*shape])

    def size(self, number: Number) -> fx.Node | int:
        """A node that computes `number` from the graph's symbolic arguments."""
        return number if isinstance(number, int) else self._computed(expression_of(number))

    def _computed(self, expression: Any) -> fx.Node | int:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._sizes:
            name, operands = type(expression).__name__, expression.args
            if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
                name, operands = "Mul", [expression.base] * int(expression.exp)
            if name not in _ARITHMETIC:
                raise CannotChunk(f"the size {expression} does not follow from the graph's arguments")
            combine = functools.partial(self.call, _ARITHMETIC[name])
            self._sizes[expression] = functools.reduce(combine, map(self._computed, operands))
        return self._sizes[expression]

    def release(self, node: fx.Node) -> None:
        """Frees `node` of the readers of its shape, dtype and device, which would keep it alive."""
        for user in [user for user in node.users if user.target in SHAPE_READERS and user.args[0] is node]:
            value, writer = user.meta["val"], Writer(user, self._tensor)
            if isinstance(value, torch.Tensor):
                stand_in: Any = writer.call(aten.zeros.default, user.args[1], dtype=value.dtype, device=value.device)
            else:
                stand_in = writer.call(operator.add, writer.size(value), 0)  # A node, even for a size that is fixed.
            user.replace_all_uses_with(stand_in)
            node.graph.erase_node(user)

    def remove_unused(self) -> None:
        """Erases the pure nodes that nothing reads, and such nodes of this writer's."""
        for node in reversed(self.before.graph.nodes):
            if not node.users and (node in self.written or has_no_effect(node)):
                node.graph.erase_node(node)
