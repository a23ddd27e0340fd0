"""Turns pointwise `foreach` ops into plain ops on tensors that each stand for a whole list.

An optimizer step is then planned and compiled once, however many parameters it has.
"""

import itertools
import logging
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from fxfuser.core.collectives import written_operands
from fxfuser.core.layout import Layout
from fxfuser.core.torch_internals import fake_mode_of
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.schedules.base import divided_up
from fxfuser.rewrites.editing import erase_update, fake_call, insert

aten = torch.ops.aten
log = logging.getLogger(__name__)

# A kernel's arguments have room for a dozen tables of this many pointers.
_MOST_MEMBERS = 256
_FILLS = (aten.full_like.default, aten.zeros_like.default, aten.ones_like.default, aten.copy.default)
_PLAIN_OPS = {
    "zero": {"default": aten.zeros_like.default},
    "copy": {"default": aten.copy.default},
    "lerp": {"Scalar": aten.lerp.Scalar, "List": aten.lerp.Tensor},
    "pow": {"Scalar": aten.pow.Tensor_Scalar, "List": aten.pow.Tensor_Tensor, "ScalarAndTensor": aten.pow.Scalar},
    **{name: {"Scalar": getattr(aten, name).default} for name in ("addcmul", "addcdiv")},
    **{
        name: dict.fromkeys(("Scalar", "List", "Tensor"), getattr(aten, name).Tensor)
        for name in ("add", "sub", "mul", "div")
    },
    **{name: {"Scalar": aten.clamp_min.default, "List": aten.maximum.default} for name in ("clamp_min", "maximum")},
    **{name: {"Scalar": aten.clamp_max.default, "List": aten.minimum.default} for name in ("clamp_max", "minimum")},
}

Members = tuple[fx.Node, ...]


class _Uneven(Exception):
    """The members of a list cannot be treated as one tensor. The message says why."""


def batch_foreach_ops(graph: fx.Graph) -> None:
    """Replaces each pointwise `foreach` op by the plain op, on one node for each of its lists.

    Such a node's fake value is its members end to end, and `meta["batch"]` has their layouts.
    """
    batcher = _Batcher(graph)
    for node in list(graph.nodes):
        if form := _plain_form(node):
            batcher.replace(node, *form)
        elif is_foreach_op(node):
            log.info("%s is not batched: it is not one pointwise op with the same scalars for all members", node)
    batcher.merge_write_backs(graph)


def _all_equal(arguments: Sequence[Any]) -> bool:
    """Whether the arguments are the same, compared as text: `==` would take 1 for 1.0, and 0.0 for -0.0."""
    return len(set(map(repr, arguments))) == 1


def is_foreach_op(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "aten" and node.target.__name__.startswith("_foreach_")  # type: ignore[union-attr]


def _plain_form(node: fx.Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """The op that a `foreach` op applies to each member, with its arguments."""
    if not is_foreach_op(node):
        return None
    name, overload = node.target.__name__.removeprefix("_foreach_").split(".")  # type: ignore[union-attr]
    args, kwargs = list(node.args), dict(node.kwargs)
    if overload == "ScalarList" and isinstance(args[-1], Sequence) and _all_equal(args[-1]):
        overload, args[-1] = "Scalar", args[-1][0]
    target = _PLAIN_OPS.get(name, {}).get(overload)
    if name not in _PLAIN_OPS and overload == "default":
        unary: Any = getattr(getattr(aten, name, None), "default", None)
        target = unary if unary in OPS and torch.Tag.pointwise in unary.tags else None
    if name.startswith("addc") and len(args) == 4:
        kwargs["value"] = args.pop()
    return (target, tuple(args), kwargs) if target else None


def _layouts(values: Sequence[Any]) -> tuple[Layout, ...]:
    """The layouts of `values`. Raises `_Uneven` unless they are dense tensors of one dtype and of known sizes."""
    if not all(isinstance(value, torch.Tensor) and value.layout is torch.strided for value in values):
        raise _Uneven("a member is not a strided tensor")
    if any(v.is_neg() or v.is_conj() for v in values) or len({(v.dtype, v.device) for v in values}) > 1:
        raise _Uneven("members differ in dtype or device, or one is a negated or conjugated view")
    if not all(is_concrete_int(n) for value in values for n in (*value.shape, *value.stride())):
        raise _Uneven("a member has symbolic sizes")
    layouts = tuple(Layout(tuple(map(int, value.shape)), tuple(map(int, value.stride()))) for value in values)
    if not all(layout.numel and layout.is_nested and layout.span == layout.numel for layout in layouts):
        raise _Uneven("a member is empty or not dense")
    return layouts


def _walks(layouts: Sequence[Layout]) -> list[Any]:
    """The shape and memory order of each layout. Lists that agree in these can share a flat index."""
    return [(layout.sizes, layout.memory_order) for layout in layouts]


class _Batcher:
    """Rewrites the `foreach` ops of one graph, and remembers which node stands for which list."""

    def __init__(self, graph: fx.Graph) -> None:
        updates = itertools.accumulate(bool(written_operands(node)) for node in graph.nodes)
        self._updates_before = dict(zip(graph.nodes, updates, strict=True))
        self._lists: dict[Members, fx.Node] = {}
        self._computed: list[Members] = []

    def replace(self, node: fx.Node, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Replaces the `foreach` op `node` by `target`, if its lists can be batched."""
        values, picks = node.meta["val"], {user.args[1]: user for user in node.users if user.target is operator.getitem}
        if len(picks) < len(node.users):
            log.info("%s is not batched: its result is used as a whole list", node)
            return
        parts = _parts(values)
        try:
            results = [self._apply(node, target, _sliced(args, part), kwargs, _at(values, part)) for part in parts]
        except _Uneven as reason:
            log.info("%s is not batched: %s", node, reason)
            return
        log.info("%s becomes %s over %d tensors, in %d batches", node, target, len(values), len(parts))
        for result, part in zip(results, parts, strict=True):
            members = [result]
            if len(part) > 1:
                members = [insert(node, operator.getitem, (result, k), values[place]) for k, place in enumerate(part)]
                self._lists[tuple(members)] = result
                self._computed.append(tuple(members))
            _replace_all({picks[k]: member for k, member in zip(part, members, strict=True) if k in picks})

    def _apply(
        self, at: fx.Node, target: Any, args: Sequence[Any], kwargs: dict[str, Any], values: Sequence[Any]
    ) -> fx.Node:
        """Inserts `target` over the lists among `args`. `values` are the results that were traced."""
        if len(values) == 1:
            return insert(
                at, target, tuple(arg[0] if isinstance(arg, list) else arg for arg in args), values[0], kwargs
            )
        layouts, operands = _layouts(values), []
        for arg in args:
            operand = self._list_of(tuple(arg), at) if isinstance(arg, list) else arg
            is_tensor = isinstance(operand, fx.Node) and isinstance(operand.meta.get("val"), torch.Tensor)
            if is_tensor and operand.meta["val"].dim() and _walks(operand.meta.get("batch", ())) != _walks(layouts):
                raise _Uneven("matching members of its lists differ in shape or memory order")
            operands.append(operand)
        stand_in = fake_call(target, tuple(operands), kwargs)
        is_scalar = {value.dim() == 0 for value in (*values, stand_in)}
        tensors = (operand.meta.get("val") for operand in operands if isinstance(operand, fx.Node))
        if len(is_scalar) > 1 and len({t.dtype for t in tensors if isinstance(t, torch.Tensor)}) > 1:
            raise _Uneven("0-d members would promote to another dtype than the others")
        if (stand_in.dtype, stand_in.device) != (values[0].dtype, values[0].device):
            raise _Uneven("the plain op would give another dtype or device")
        if bool(stand_in.dim()) != any(value.dim() for value in values):
            raise _Uneven("the plain op would give another number of dimensions")
        result = insert(at, target, tuple(operands), stand_in, kwargs)
        result.meta["batch"] = layouts
        return result

    def _list_of(self, members: Members, at: fx.Node) -> fx.Node:
        """The node that stands for `members`, made in front of `at` if there is none yet."""
        if members not in self._lists:
            self._lists[members] = self._lifted(members, at) or self._gathered(members, at)
        return self._lists[members]

    def _lifted(self, members: Members, at: fx.Node) -> fx.Node | None:
        """One op on lists, if the same plain op made each member. Dynamo writes parts of `foreach` ops that way."""
        first = members[0]
        if first.target not in OPS or not (first.target in _FILLS or torch.Tag.pointwise in first.target.tags):  # type: ignore[union-attr]
            return None
        if any(len(m.users) > 1 for m in members) or not _all_equal(
            [(m.target, m.kwargs, len(m.args)) for m in members]
        ):
            return None
        # The op is computed again at `at`, so its operands must not have changed on the way there.
        if any(self._updates_before.get(member) != self._updates_before.get(at) for member in members):
            return None
        args = []
        for column in zip(*(member.args for member in members), strict=True):
            is_shared = _all_equal(column)
            if not is_shared and not all(isinstance(arg, fx.Node) for arg in column):
                return None
            args.append(column[0] if is_shared else list(column))
        if not any(isinstance(arg, list) for arg in args):
            return None
        try:
            # The members' own strides are kept, whatever asked for them.
            kwargs = {name: value for name, value in first.kwargs.items() if name != "memory_format"}
            return self._apply(at, first.target, args, kwargs, [member.meta["val"] for member in members])
        except _Uneven as reason:
            log.debug("the ops that make the operands of %s are not batched: %s", at, reason)
            return None

    @staticmethod
    def _gathered(members: Members, at: fx.Node) -> fx.Node:
        """A node that collects `members` in a Python list."""
        values = [member.meta.get("val") for member in members]
        layouts, first = _layouts(values), members[0].meta["val"]
        are_scalars = not any(layout.sizes for layout in layouts)
        with fake_mode_of(first):
            stand_in = first.new_empty([] if are_scalars else [sum(layout.numel for layout in layouts)])
        node = insert(at, list, (list(members),), stand_in)
        node.meta["batch"] = layouts
        return node

    def merge_write_backs(self, graph: fx.Graph) -> None:
        """Merges the `copy_` nodes that write the members of a list back to arguments into one."""
        positions = {node: position for position, node in enumerate(graph.nodes)} if self._computed else {}
        for members in self._computed:
            found = [
                [u for u in member.users if u.target is aten.copy_.default and u.args[1] is member]
                for member in members
            ]
            copies = [users[0] for users in found if users]
            destinations: Any = tuple(copy.args[0] for copy in copies)
            if len(set(destinations)) < len(members) or any(node.op != "placeholder" for node in destinations):
                continue
            source, last = self._lists[members], max(copies, key=positions.__getitem__)
            try:
                target = self._list_of(destinations, last)
            except _Uneven as reason:
                log.debug("the write-backs of %s are not batched: %s", source, reason)
                continue
            if _walks(target.meta["batch"]) == _walks(source.meta["batch"]):
                write_back = insert(last, aten.copy_.default, (target, source), target.meta["val"])
                write_back.meta["batch"] = target.meta["batch"]
                for copy in copies:
                    erase_update(copy)


def _parts(values: Sequence[torch.Tensor]) -> list[list[int]]:
    """The positions of the members of each batch. An empty member, as a rank's shard may be, is on its own."""
    empty = {k for k, value in enumerate(values) if statically_known_true(value.numel() == 0)}
    rest = [k for k in range(len(values)) if k not in empty]
    count = divided_up(len(rest), _MOST_MEMBERS)
    together = [rest[len(rest) * k // count : len(rest) * (k + 1) // count] for k in range(count)]
    return together + [[k] for k in sorted(empty)]


def _replace_all(replacements: dict[fx.Node, fx.Node]) -> None:
    """Replaces and erases nodes. Each user is rebuilt once: `replace_all_uses_with` would walk its list for each."""
    for user in dict.fromkeys(user for old in replacements for user in old.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda node: replacements.get(node, node))
    for old in replacements:
        old.graph.erase_node(old)  # Even unused, it would cost a walk over the whole list.


def _at(members: Sequence[Any], part: list[int]) -> list[Any]:
    return [members[k] for k in part]


def _sliced(args: Sequence[Any], part: list[int]) -> list[Any]:
    return [_at(arg, part) if isinstance(arg, (list, tuple)) else arg for arg in args]
