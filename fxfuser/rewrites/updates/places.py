"""Says where a view lies in its owner's memory, and takes it again of other memory."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from fxfuser.core.layout import Layout
from fxfuser.custom_ops.relative_view import RELATIVE_VIEW
from fxfuser.partition.symbols import Symbols
from fxfuser.rewrites.editing import insert_traced, same_shape
from fxfuser.rewrites.views import is_plain_view, view_chain

aten = torch.ops.aten

_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_AT_ANY_STRIDES = (aten.as_strided.default, RELATIVE_VIEW)


class Place(NamedTuple):
    """The elements of a storage that a tensor addresses, and how it reads them."""

    layout: Layout
    """Its offset counts from the storage's start. A dimension of size 1 has the stride 0."""
    dtype: torch.dtype
    is_neg: bool
    is_conj: bool


class Places:
    """Compares the fake values of one graph. Nothing here adds a guard."""

    def __init__(self) -> None:
        self._size = Symbols(()).size

    def of(self, tensor: Any) -> Place:
        """The place of a tensor, or of a node's value."""
        tensor = tensor.meta["val"] if isinstance(tensor, fx.Node) else tensor
        sizes = tuple(map(self._size, tensor.shape))
        *strides, offset = (self._size(n, is_distance=True) for n in (*tensor.stride(), tensor.storage_offset()))
        layout = Layout(sizes, tuple(0 if n == 1 else s for n, s in zip(sizes, strides, strict=True)), offset)
        return Place(layout, tensor.dtype, tensor.is_neg(), tensor.is_conj())

    def around(self, view: fx.Node) -> list[Place]:
        """The place of `view`, and those of the tensors that it is certain to be a part of."""
        found = []
        for node in view_chain(view):
            if isinstance(node.meta["val"], torch.Tensor):
                found.append(self.of(node))
            if node.target in _AT_ANY_STRIDES:
                break
        return found

    def have_same_strides(self, a: Any, b: Any) -> bool:
        return self.of(a).layout[:2] == self.of(b).layout[:2]

    def taken_again(self, view: Any, moved: dict[fx.Node, fx.Node], before: fx.Node) -> fx.Node | None:
        """Takes `view` again, of the node that `moved` gives for its owner. None if that has strides which forbid it.

        The new views go in front of `before`, and into `moved`.
        """
        if view not in moved:
            operand = self.taken_again(view.args[0], moved, before)
            if operand is None:
                return None
            if self._can_take(view, operand):
                moved[view] = insert_traced(before, view.target, operand, *view.args[1:], **view.kwargs)
            elif view.target in _RESHAPES and operand.target in _RESHAPES:
                # An update through a reshape ends by reshaping back.
                source: Any = operand.args[0]
                return source if same_shape(source.meta["val"], view.meta["val"]) else None
        return moved.get(view)

    def _can_take(self, view: Any, operand: fx.Node) -> bool:
        if view.target is operator.getitem or is_plain_view(view):
            return True
        if view.target is aten.as_strided.default:
            return self.of(view.args[0]) == self.of(operand)
        return self.have_same_strides(view.args[0], operand)
