"""Tracks the memory of a graph while its updates are put in place, and says when old values may be overwritten."""

import operator
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from fxfuser.core.collectives import is_collective, is_wait, written_operands
from fxfuser.core.sizes import typical
from fxfuser.core.storages import is_strided
from fxfuser.core.torch_internals import OpOverload, is_builtin
from fxfuser.custom_ops.sparse_format import EXPAND_SPARSE
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.ops.matmuls import InKernel
from fxfuser.lowering.ops.scatters import IN_PLACE
from fxfuser.lowering.ops.table import Result
from fxfuser.lowering.schedules.matmul.problem import may_be_stored
from fxfuser.partition.aliasing import ALLOCATIONS, SIZE_QUERIES, STORAGE_READERS
from fxfuser.partition.regions import are_apart
from fxfuser.rewrites.editing import storage_of
from fxfuser.rewrites.foreach import is_foreach_op
from fxfuser.rewrites.updates.forms import SLICE_WRITES, traced_slice
from fxfuser.rewrites.updates.places import Place, Places
from fxfuser.rewrites.views import is_view, maker_of, owner_of

aten = torch.ops.aten

REBUILT = "is_rebuilt_from_an_argument"
"""The key, in a result's `meta`, of whether AOTAutograd reads only its layout, and returns a view of an argument."""


class Use(NamedTuple):
    """A node that is no view, and a tensor that it takes."""

    reader: fx.Node
    operand: fx.Node


class Move(NamedTuple):
    """How the readers of a value can take it from the memory that holds it."""

    operands: dict[Use, fx.Node]
    is_complete: bool
    """Whether no reader is left that needs the value's own elements."""

    def apply(self) -> None:
        for (reader, old), new in self.operands.items():
            reader.replace_input_with(old, new)


def uses_of(owner: fx.Node) -> list[Use]:
    """The uses of `owner` and of its views, in program order."""
    tensors, uses = [owner], []
    for tensor in tensors:
        for user in tensor.users:
            if is_view(user) and user.args[0] is tensor:
                tensors.append(user)
            else:
                uses.append(Use(user, tensor))
    return sorted(uses, key=operator.itemgetter(0))


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def is_allocation(node: fx.Node) -> bool:
    return _packet(node) in ALLOCATIONS


def is_fusible(node: fx.Node) -> bool:
    """Whether `node` is likely to run in a kernel of ours, which can compute its operands as it goes."""
    return node.target in OPS or node.target in IN_PLACE or Result(node.target, 0) in OPS or is_foreach_op(node)


def reads_elements(use: Use) -> bool:
    """Whether the reader needs the operand's elements, and not just its layout."""
    reader, operand = use
    if _packet(reader) in SIZE_QUERIES or is_allocation(reader):
        return False
    ignored = (
        (0,) if reader.target is aten.copy_.default else OPS[reader.target].shape_only if reader.target in OPS else ()
    )
    places = [k for k, argument in enumerate(reader.args) if argument is operand]
    return not places or any(k not in ignored for k in places)


class Memory:
    """Knows who owns, reads and writes each piece of memory. Tell `note` of each node, in program order."""

    def __init__(self, graph: fx.Graph) -> None:
        self.places = Places()
        self._last_writes: dict[fx.Node, fx.Node] = {}
        tensors = [node for node in graph.nodes if is_strided(node.meta.get("val")) and not is_view(node)]
        # AOTAutograd merges arguments that share an element, so the rest are apart even on one storage.
        arguments = {storage_of(node) for node in tensors if node.op == "placeholder"}
        others = (storage_of(n) for n in tensors if n.op != "placeholder" and n.target is not aten.copy_.default)
        self._shared = {storage for storage, count in Counter([*arguments, *others]).items() if count > 1}
        """The storages with an alias that is no view, and whose readers are so not known."""
        self._has_stored_weights = any(may_be_stored(n.meta["val"]) or n.target is EXPAND_SPARSE for n in tensors)

    def note(self, node: fx.Node) -> None:
        self._last_writes.update((owner_of(operand), node) for operand in written_operands(node))

    def is_written(self, owner: fx.Node, since: fx.Node | None = None) -> bool:
        """Whether a noted node updates `owner`; if `since` is given, after that."""
        return owner in self._last_writes and (since is None or self._last_writes[owner] > since)

    def is_computed(self, owner: fx.Node) -> bool:
        """Whether a kernel of ours may compute `owner`. Such a tensor need never be in memory."""
        maker = maker_of(owner)
        return is_fusible(maker) or (self._has_stored_weights and InKernel(maker.target) in OPS)

    def is_tracked(self, owner: fx.Node) -> bool:
        """Whether all aliases of `owner` are views of it."""
        return is_strided(owner.meta.get("val")) and storage_of(owner) not in self._shared

    def is_private(self, owner: fx.Node) -> bool:
        """Whether no code but torch's has seen `owner`. A custom op may keep its operands and its results."""
        readers = (use.reader for use in uses_of(owner) if use.reader.op != "output")
        calls = (call for call in (maker_of(owner), *readers) if call.op != "placeholder")
        return all(is_builtin(call.target) or written_operands(call) for call in calls)

    def may_overwrite(self, destination: fx.Node, at: fx.Node, ignored: fx.Node | None = None) -> bool:
        """Whether no node from `at` on needs what `destination` now holds, but for `ignored`.

        An argument's values are dead only if the graph goes on to write it back.
        """
        owner = owner_of(destination)
        if not self.is_tracked(owner) or not self.places.of(destination).layout.is_nested_at(typical):
            return False
        around, uses = self.places.around(destination), [use for use in uses_of(owner) if use.reader >= at]
        write = _first_write(uses)
        if owner.op == "placeholder":
            if write is None or write.target is not aten.copy_.default or self.places.of(write.args[0]) not in around:
                return False
            uses = [use for use in uses if use.reader <= write]
        elif write is not None or not _is_new_memory(maker_of(owner)):
            return False
        return not self._is_needed(around, [use for use in uses if use.reader is not ignored])

    def _is_needed(self, around: list[Place], uses: list[Use]) -> bool:
        """Whether one of `uses` depends on the elements at the first place of `around`, which the others enclose."""
        pending = [(around, use) for use in uses]
        for places, use in pending:
            reader, operand = use
            if not reads_elements(use) or (is_builtin(reader.target) and self._is_apart(operand, places[0], reader)):
                continue
            if reader.target not in SLICE_WRITES or reader.args[1] is operand:
                return True
            if self.places.of(traced_slice(reader)) in places:
                continue
            # The write passes those elements on, and a later one may yet replace them.
            if not (self.places.have_same_strides(reader, operand) and self.is_tracked(reader)):
                return True
            shift = self.places.of(reader).layout.offset - self.places.of(operand).layout.offset
            shifted = [p._replace(layout=p.layout._replace(offset=p.layout.offset + shift)) for p in places]
            pending += [(shifted, later) for later in uses_of(reader)]
        return False

    def _is_apart(self, operand: fx.Node, place: Place, reader: fx.Node) -> bool:
        if _packet(reader) in STORAGE_READERS or not isinstance(operand.meta["val"], torch.Tensor):
            return False
        own = self.places.of(operand)
        return own.dtype == place.dtype and are_apart(own.layout.footprint(), place.layout.footprint())

    def move(self, value: fx.Node, holder: fx.Node, at: fx.Node) -> Move:
        """Prepares for the readers of `value`, from `at` on, to read `holder`, which holds the same elements there."""
        owner, uses = owner_of(holder), [use for use in uses_of(value) if use.reader >= at]
        if not self.is_tracked(value) or _first_write(uses):
            return Move({}, False)
        own_uses = uses_of(owner)
        write = _first_write([use for use in own_uses if use.reader >= at])
        is_whole = self.places.of(holder).layout.span == self.places.of(owner).layout.span
        is_returnable = owner.op != "placeholder" and is_whole and all(u.reader.op != "output" for u in own_uses)
        moved, operands = {value: holder}, {}
        for use in uses:
            is_rebuilt = use.reader.op == "output" and owner.op == "placeholder" and use.operand.meta.get(REBUILT)
            is_in_time = write is None or use.reader <= write
            if is_rebuilt or (is_in_time and (is_returnable or use.reader.op != "output")):
                new = self.places.taken_again(use.operand, moved, use.reader)
                if new is not None and (is_rebuilt or self._serves(use, new)):
                    operands[use] = new
        return Move(operands, not any(reads_elements(use) for use in uses if use not in operands))

    def _serves(self, use: Use, new: fx.Node) -> bool:
        """Whether the reader would do the same with `new`, which has the operand's elements in another place."""
        reader, operand = use
        if not isinstance(new.meta["val"], torch.Tensor):
            return False
        old_place, new_place = self.places.of(operand), self.places.of(new)
        if reader.op == "output":
            # Autograd forbids its caller to update a result that is a view.
            is_no_view = all(view.target is aten._unsafe_view.default for view in _views_to(new))
            return old_place == new_place and (is_no_view or is_view(operand))
        if _packet(reader) is aten.sym_storage_offset:
            return False
        if _packet(reader) in STORAGE_READERS and reader.args[0] is operand:
            return old_place == new_place
        if old_place.layout.strides == new_place.layout.strides:
            return True
        # ATen ops take any strides, but attention's kernel was picked for the traced order.
        is_same_order = old_place.layout.memory_order == new_place.layout.memory_order
        is_indifferent = is_fusible(reader) or (is_builtin(reader.target) and is_same_order)
        return is_indifferent and _packet(reader) is not aten.sym_stride


def _views_to(node: Any) -> Iterator[fx.Node]:
    while is_view(node):
        yield node
        node = node.args[0]


def _first_write(uses: list[Use]) -> Any:
    return next((reader for reader, operand in uses if operand in written_operands(reader)), None)


def _is_new_memory(maker: fx.Node) -> bool:
    """Whether a call is known to allocate its results. A subgraph or a wait may return an operand."""
    return isinstance(maker.target, OpOverload) and not (is_collective(maker) or is_wait(maker.target))
