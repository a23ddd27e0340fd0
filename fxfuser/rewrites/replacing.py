"""Replaces one node by another of equal values, where no update, alias or stride can tell them apart."""

import functools
from collections.abc import Iterable

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfuser.core.collectives import written_operands
from fxfuser.core.storages import is_strided, storages_in, tensors_in
from fxfuser.rewrites.editing import same_shape_and_strides
from fxfuser.rewrites.updates.forms import bases_of, is_wrapped_call


class Replacer:
    """Knows which memory of a graph is returned or updated. Call `retrace_views` after the last replacement."""

    def __init__(self, graph: fx.Graph) -> None:
        updates = filter(written_operands, graph.nodes)
        self._updated = _storages(operand for update in updates for operand in update.all_input_nodes)
        # A custom op's updates are yet to be put in place, and then it can tell which of its operands are aliases.
        bases = (base for call in filter(is_wrapped_call, graph.nodes) for base in bases_of(call).values())
        self._kept = _storages([*graph.output_node().all_input_nodes, *bases])
        self._storages_of = functools.cache(lambda node: _storages([node]))  # A list has many readers.
        self.count = 0
        """How many nodes have been replaced."""

    def is_updated(self, node: fx.Node) -> bool:
        """Whether `node`'s memory takes part in an update, so that its values may depend on when it is read."""
        return bool(self._updated) and not self._updated.isdisjoint(self._storages_of(node))

    def must_stay(self, node: fx.Node) -> bool:
        """Whether `node` needs memory of its own: the graph updates it, or returns it to a caller who may."""
        return self.is_updated(node) or not self._kept.isdisjoint(self._storages_of(node))

    def replace(self, node: fx.Node, by: fx.Node) -> None:
        """Gives `node`'s readers `by`, which comes earlier, and erases `node`. It does nothing if that could show."""
        if not (self.must_stay(node) or self.is_updated(by)) and _same_layout(node.meta["val"], by.meta["val"]):
            node.replace_all_uses_with(by)
            node.graph.erase_node(node)
            self.count += 1


def _same_layout(a: object, b: object) -> bool:
    """A `view` or `as_strided` of a tensor depends on its strides and its offset."""
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.layout is torch.strided):
        return True
    return same_shape_and_strides(a, b) and statically_known_true(a.storage_offset() == b.storage_offset())


def _storages(nodes: Iterable[fx.Node]) -> set[int | None]:
    """The storages of the values of `nodes`. Tensors that are not strided all count as one, None."""
    values = [node.meta.get("val") for node in nodes]
    return {*storages_in(values), *(None for tensor in tensors_in(values) if not is_strided(tensor))}
