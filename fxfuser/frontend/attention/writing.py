"""Writes the nodes that bring tensors into a fused kernel's four dimensions, and its result back."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fxfuser.core.memory_order import memory_order
from fxfuser.core.torch_internals import expression_of, tree_leaves, typical_value
from fxfuser.frontend.attention.axes import Axis, Label, extent, flat, leaves
from fxfuser.frontend.attention.calls import Calls, NotFused, Value
from fxfuser.frontend.attention.matching import Operand
from fxfuser.frontend.workarounds import example_tensor

Groups = Sequence[Sequence[Axis]]
"""The axes of each dimension that is wanted."""

_SYMBOLIC = (torch.SymInt, torch.SymFloat)


def _rearranged(x: Tensor, axes: list[int], order: list[int], whole: list[int], shape: list[int]) -> Tensor:
    """Splits `x` into its `axes`, puts those in `order`, repeats them up to the sizes `whole`, and merges them."""
    return x.reshape(axes).permute(order).expand(whole).reshape(shape)


def laid_out(x: Tensor, order: list[int], must_copy: bool) -> Tensor:
    """`x`, dense in this order of its dimensions."""
    ordered = x.permute(order)
    dense = ordered.clone(memory_format=torch.contiguous_format) if must_copy else ordered.contiguous()
    return dense.permute([order.index(dim) for dim in range(len(order))])


def _first_along(x: Tensor, dims: Sequence[int]) -> Tensor:
    return functools.reduce(lambda x, dim: x.narrow(dim, 0, 1), dims, x)


class Writer:
    """Adds nodes to one graph. The old ones stay until `finish`, so that what `Calls` knows remains true."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self._graph = calls, calls.graph
        self._replacements: dict[fx.Node, fx.Node] = {}
        self.dropped: set[fx.Node] = set()
        self._added: list[fx.Node] = []
        self._before = self._graph.output_node()
        self._holders: dict[sympy.Expr, list[tuple[fx.Node, int | None]]] = {}
        for node in calls.places:
            value = node.meta.get("example_value")
            for dim, number in enumerate(value.shape) if calls.tensor(node) is not None else [(None, value)]:
                if isinstance(number, _SYMBOLIC):
                    self._holders.setdefault(expression_of(number), []).append((node, dim))

    @contextlib.contextmanager
    def replacing(self, nodes: Sequence[fx.Node]) -> Iterator[None]:
        """Writes before the last of `nodes`, which `finish` then drops. `NotFused` undoes all of that."""
        saved, self._added = (dict(self._replacements), set(self.dropped)), []
        self.dropped |= {*nodes}
        try:
            for self._before in nodes[:-1]:
                if not self.dropped.issuperset(self._before.users):
                    self._replacements[self._before] = self._stand_in(self._before)
            self._before = nodes[-1]
            yield
        except NotFused:
            for node in reversed(self._added):
                self._graph.erase_node(node)
            self._replacements, self.dropped = saved
            raise

    def finish(self) -> None:
        for old, new in self._replacements.items():
            old.replace_all_uses_with(new)
        for node in sorted(self.dropped | {*self._replacements}, key=lambda node: -self._calls.places[node]):
            self._graph.erase_node(node)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        with self._graph.inserting_before(self._before):
            node = self._graph.call_function(function, args, kwargs)
        node.meta.update(self._before.meta, example_value=None)
        self._added.append(node)
        return node

    def number(self, number: Any) -> Any:
        """An int, or a node that gives a symbolic number."""
        expression = expression_of(number) if isinstance(number, _SYMBOLIC) else number
        if expression.is_number:
            return int(expression) if expression.is_Integer else float(expression)
        for node, dim in self._holders.get(expression, ()):
            if node not in self.dropped and self._calls.places[node] < self._calls.places[self._before]:
                return node if dim is None else self.call(_size, node, dim)
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return self.call(operator.pow, self.number(expression.base), int(expression.exp))
        if not (expression.is_Add or expression.is_Mul) or not all(term.is_integer for term in expression.args):
            raise NotFused(f"no tensor before it has the size {expression}")
        combine = functools.partial(self.call, operator.add if expression.is_Add else operator.mul)
        return functools.reduce(combine, map(self.number, expression.args))

    def value(self, value: Value) -> fx.Node:
        """A node that holds `value`. One that exists only inside a call is computed again."""
        value = self._calls.made(value)
        if self._calls.can_read(value, self._before) and value.node:
            return value.node
        if value.node or value.op is None or any(isinstance(x, torch.SymBool) for x in tree_leaves(value.args)):
            raise NotFused("one of its operands is updated in place before the second matmul")
        options = {"dtype": value.fake.dtype, "device": value.fake.device} if value.name == "full" else {}
        return self.call(value.op, **{name: self._argument(x) for name, x in value.args.items()}, **options)

    def _argument(self, x: Any) -> Any:
        if isinstance(x, list):
            return [*map(self._argument, x)]
        return self.value(x) if isinstance(x, Value) else self.number(x) if isinstance(x, _SYMBOLIC) else x

    def arranged(self, operand: Operand, groups: Groups, broadcasts: bool = False) -> fx.Node:
        """`operand` with a dimension for each of `groups`. If it `broadcasts`, one that it does not vary along is 1."""
        node, label = self.value(operand.value), operand.label
        if broadcasts:
            if not label:
                return node
            repeated = [dim for dim, step in enumerate(operand.value.fake.stride()) if typical_value(step) == 0]
            if repeated and not operand.value.needs_gradient:
                node = self.call(_first_along, node, repeated)
                label = tuple(() if dim in repeated else axes for dim, axes in enumerate(label))
            groups = [() if {*flat(label)}.isdisjoint(leaves(group)) else group for group in groups]
        return self._regrouped(node, label, groups)

    def _regrouped(self, node: fx.Node, label: Label, groups: Groups) -> fx.Node:
        own, wanted = flat(label), leaves(axis for group in groups for axis in group)
        missing = [axis for axis in wanted if axis not in own]
        sizes = {axis: self.number(axis.size) for axis in wanted}
        axes = [*(sizes[axis] for axis in own), *[1] * len(missing)]
        order = [[*own, *missing].index(axis) for axis in wanted]
        shape = [self.number(extent(group)) for group in groups]
        return self.call(_rearranged, node, axes, order, [*sizes.values()], shape)

    def replace(self, old: fx.Node, label: Label, result: fx.Node, groups: Groups) -> None:
        """Has `result`, whose dimensions are `groups`, replace `old`, with the shape and the strides of that."""
        example = example_tensor(old)
        assert example is not None
        shaped = self._regrouped(result, tuple(map(tuple, groups)), label)
        # A fused kernel's backward reads its result, which an update would spoil.
        must_copy = example.requires_grad and self._calls.is_exposed(old)
        self._replacements[old] = self.call(laid_out, shaped, memory_order(example), must_copy)
        self._replacements[old].meta["example_value"] = example

    def _stand_in(self, node: fx.Node) -> fx.Node:
        """A tensor with no contents, for the calls that ask only for the sizes, dtype or device of `node`."""
        example = node.meta["example_value"]
        shape = [size if isinstance(size, int) else self.number(size) for size in example.shape]
        empty = self.call(
            torch.empty_permuted, shape, memory_order(example), dtype=example.dtype, device=example.device
        )
        empty.meta["example_value"] = example
        return empty


def _size(x: Tensor, dim: int) -> int:
    return x.shape[dim]
