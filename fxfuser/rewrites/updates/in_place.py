"""Has each update write to its base's own memory, unless something still needs the old values there.

Functionalization gives every version of a tensor memory of its own, and copies an argument's last version back. This
pass walks the graph in program order. Where it may, it puts an update in place and moves the readers of the new version
to that memory. A write-back is then left with a tensor to copy to itself, and goes.
"""

import logging
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxfuser.core.sizes import typical
from fxfuser.core.storages import is_strided, storages_in
from fxfuser.core.torch_internals import tree_leaves
from fxfuser.lowering.ops.scatters import IN_PLACE
from fxfuser.rewrites.editing import erase_update, fake_call, insert, insert_traced
from fxfuser.rewrites.updates import forms
from fxfuser.rewrites.updates.forms import SLICE_WRITES
from fxfuser.rewrites.updates.memory import REBUILT, Memory, Use, is_allocation, is_fusible, reads_elements
from fxfuser.rewrites.views import is_view, owner_of, retrace_views

aten = torch.ops.aten
log = logging.getLogger(__name__)

_PICKED = "may_update_in_place"
# A slice write into an inner tensor can take a launch of its own, which costs as much as moving this many bytes.
_BYTES_PER_LAUNCH = 1 << 20


def narrow_updates(graph: fx.Graph) -> None:
    """Lets slice writes, as in `x[2:] += 1`, touch only their slice."""
    _pick(graph, lambda node: node.target in SLICE_WRITES)


def scatter_in_place(graph: fx.Graph) -> None:
    """Lets scatters take their form in place, which is the one that the op table lowers."""
    if torch.are_deterministic_algorithms_enabled():
        log.info("scatters stay with PyTorch, which sorts where a kernel would use atomics")
    else:
        _pick(graph, lambda node: node.target in IN_PLACE)


def call_in_place(graph: fx.Graph) -> None:
    """Lets custom ops and Triton kernels update their arguments, and not copies."""
    _pick(graph, forms.is_wrapped_call)


def _pick(graph: fx.Graph, is_of_kind: Callable[[fx.Node], bool]) -> None:
    for node in filter(is_of_kind, graph.nodes):
        node.meta[_PICKED] = all(is_strided(base.meta.get("val")) for base in forms.bases_of(node).values())


def update_in_place(graph: fx.Graph) -> None:
    """Rewrites the updates that the passes above have picked."""
    if any(node.meta.get(_PICKED) for node in graph.nodes):
        _Rewriter(graph).run()


def _is_slice_write(node: fx.Node) -> bool:
    return node.target in SLICE_WRITES and bool(node.meta.get(_PICKED))


def _sharers(call: fx.Node, base: fx.Node) -> set[int]:
    """The positions, among all of a call's arguments, of the aliases of `base`."""
    arguments, owner = tree_leaves((call.args, call.kwargs)), owner_of(base)
    return {k for k, argument in enumerate(arguments) if isinstance(argument, fx.Node) and owner_of(argument) is owner}


class _Rewriter:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._memory = graph, Memory(graph)
        self._places = self._memory.places
        self._updated: set[fx.Node] = set()
        """The owners that this pass has had written."""
        self._last_call: fx.Node | None = None
        calls = (node for node in graph.nodes if node.meta.get(_PICKED) and forms.is_wrapped_call(node))
        self._eagers_aliases = {(c, path): _sharers(c, base) for c in calls for path, base in forms.bases_of(c).items()}

    def run(self) -> None:
        for node in [node for node in self._graph.nodes if not is_view(node) and node.target is not operator.getitem]:
            self._visit(node)
        for node in reversed(self._graph.nodes):
            is_leftover = is_view(node) or node.target in (*SLICE_WRITES, aten.clone.default, aten.copy.default)
            if is_leftover and not node.users:
                self._graph.erase_node(node)
        retrace_views(self._graph)

    def _visit(self, node: Any) -> None:
        if node.target in IN_PLACE and node.meta.get(_PICKED):
            self._skip_clone(node)
        for operand in node.all_input_nodes:
            if _is_slice_write(owner_of(operand)) and self._needs_memory(Use(node, operand)):
                self._write_slices(Use(node, operand))
        if _is_slice_write(node) or node.target is aten.copy.default:
            self._skip_if_written(node)
        elif node.meta.get(_PICKED):
            self._update(node)
        elif node.target is aten.copy_.default and owner_of(node.args[0]) in self._updated:
            self._write_back(node)
        else:
            self._memory.note(node)
            if storages_in(node.meta.get("val")) and not (is_fusible(node) or is_allocation(node)):
                self._last_call = node

    def _note_update(self, update: fx.Node, *destinations: fx.Node) -> None:
        self._memory.note(update)
        self._updated.update(map(owner_of, destinations))

    def _skip_clone(self, scatter: Any) -> None:
        """Has `x.clone().index_add_(...)` start from `x`. It gets a copy again if it needs one."""
        clone = scatter.args[0]
        source = clone.args[0] if clone.target is aten.clone.default and len(clone.users) == 1 else None
        if source and is_strided(source.meta["val"]) and not self._memory.is_written(owner_of(source), since=clone):
            scatter.update_arg(0, source)

    def _update(self, node: fx.Node) -> None:
        """Puts a scatter or a wrapped call in place: on its bases where it may, and else on copies of them."""
        is_scatter, paths = node.target in IN_PLACE, list(forms.bases_of(node))
        if not is_scatter:
            layouts = (self._places.of(forms.traced_result(node, path)).layout for path in paths)
            if not all(layout.is_nested_at(typical) for layout in layouts):
                log.info("%s keeps its copies: it updates a tensor that overlaps itself", node)
                return
            for path in paths:
                self._store_computed(forms.bases_of(node)[path], node)
        bases = forms.bases_of(node)
        kept = {path for path in paths if self._may_update(node, path, bases[path])}
        destinations = {
            p: bases[p] if p in kept else self._copy(bases[p], forms.traced_result(node, p), node) for p in paths
        }
        for path in paths:
            log.info("%s updates %s%s in place", node, "" if path in kept else "a copy of ", bases[path])
        if is_scatter and kept:
            for operand in dict.fromkeys(
                n for n in tree_leaves((node.args[1:], node.kwargs)) if isinstance(n, fx.Node)
            ):
                if owner_of(operand) is owner_of(bases[()]):
                    node.replace_input_with(operand, insert_traced(node, aten.clone.default, operand))
        results = [(result, path) for path in paths for result in forms.picks(node, path)]
        update = forms.insert_in_place(node, destinations)
        self._note_update(update, *destinations.values())
        for result, path in results:
            holder = destinations[path]
            if path in kept:
                # A reader that cannot take the base's memory, as a result cannot, gets a copy.
                version = insert(node, aten.clone.default, (holder,), result.meta["val"])
                version.meta[REBUILT] = result.meta.get(REBUILT)
                result.replace_all_uses_with(version)
                self._memory.move(version, holder, node).apply()
            else:
                result.replace_all_uses_with(holder)
        _erase_with_picks(node)
        self._last_call = update

    def _may_update(self, node: fx.Node, path: forms.Path, base: fx.Node) -> bool:
        memory, owner = self._memory, owner_of(base)
        if memory.is_computed(owner) or not memory.may_overwrite(base, node, ignored=node):
            return False
        if node.target in IN_PLACE:
            if owner.op != "placeholder" and not memory.is_private(owner):
                return False
        elif not _sharers(node, base) <= self._eagers_aliases[node, path]:
            return False
        results = forms.picks(node, path)
        if not all(map(memory.is_tracked, results)):
            return False
        # For an inner tensor, a copy before the update is better than one after: a kernel may not even have to read.
        return owner.op == "placeholder" or all(memory.move(result, base, node).is_complete for result in results)

    def _store_computed(self, base: fx.Node, call: fx.Node) -> None:
        """If a kernel computes the owner of `base`, has it store that in a buffer which `call` can update."""
        memory, owner = self._memory, owner_of(base)
        if memory.is_computed(owner) and not _is_slice_write(owner) and memory.may_overwrite(base, call, ignored=call):
            old = owner.meta["val"]
            new = fake_call(aten.new_empty_strided.default, (owner, [*old.shape], [*old.stride()]), {})
            memory.move(owner, self._copy(owner, new, call), call).apply()

    def _copy(self, base: fx.Node, value: torch.Tensor, before: fx.Node) -> fx.Node:
        """Inserts a buffer with the layout of `value`, and the elements of `base`."""
        buffer, owner = insert(before, aten.empty_like.default, (base,), value), owner_of(base)
        if self._memory.is_written(owner) or not is_allocation(owner):
            self._note_update(insert(before, aten.copy_.default, (buffer, base), value), buffer)
        return buffer

    def _skip_if_written(self, write: Any) -> None:
        """Skips a slice write, or a `copy`, whose source was updated in its very place."""
        base, source = write.args[:2]
        if owner_of(base) in self._updated and owner_of(source) is owner_of(base):
            part = base if write.target is aten.copy.default else forms.traced_slice(write)
            if self._places.of(part) == self._places.of(source):
                self._memory.move(write, base, write).apply()

    def _needs_memory(self, use: Use) -> bool:
        """Whether it is time to store the result of a slice write. Until then, kernels compute it as they read it."""
        reader, operand = use
        if _is_slice_write(reader):
            # Each layer of a model may write to one cache, and a kernel should not look through all those writes.
            return reader.args[0] is operand and self._last_call is not None and self._last_call > owner_of(operand)
        if reader.target in IN_PLACE:
            return reader.args[0] is operand
        if reader.target is aten.copy_.default:
            return owner_of(reader.args[0]).op == "placeholder" and reads_elements(use)
        return not is_fusible(reader) and reads_elements(use)

    def _write_slices(self, use: Use) -> None:
        """Does the slice writes that lead to an operand in place, just before its reader, if it may."""
        memory, reader = self._memory, use.reader
        writes, owner = [], owner_of(use.operand)
        while _is_slice_write(owner):
            writes.append(owner)
            owner = owner_of(owner.args[0])
        if memory.is_computed(owner) or owner.op == "get_attr":
            return
        moved = {owner: owner}
        copies: list[tuple[fx.Node, Any]] = []
        for write in reversed(writes):
            inner = self._innermost(write)
            base, whole = (self._places.taken_again(w.args[0], moved, reader) for w in (inner, write))
            if base is None or whole is None or (not copies and memory.is_written(owner, since=inner)):
                return
            if inner.target is aten.as_strided_scatter.default and self._places.of(base) != self._places.of(
                inner.args[0]
            ):
                return
            destination = forms.slice_of(inner, base, reader)
            if not memory.may_overwrite(destination, reader):
                return
            copies.append((destination, inner))
            moved[write] = whole
        move = memory.move(writes[0], moved[writes[0]], reader)
        if use not in move.operands or not (owner.op == "placeholder" or self._pays(owner, [d for d, _ in copies])):
            return
        for destination, write in copies:
            log.info("%s writes only its slice of %s", write, owner)
            source = write.args[1]
            if owner_of(source) is owner or memory.is_written(owner_of(source), since=write):
                source = insert_traced(write, aten.clone.default, source)
            update = insert(reader, aten.copy_.default, (destination, source), destination.meta["val"])
            update.meta["stack_trace"] = write.meta.get("stack_trace")
            self._note_update(update, destination)
        move.apply()

    def _innermost(self, write: Any) -> Any:
        """The slice write that does all the work of `write`. `x[0, 2:4] = y` is traced as one inside another."""
        while _is_slice_write(inner := owner_of(write.args[1])) and owner_of(inner.args[0]) is owner_of(write.args[0]):
            source = self._places.taken_again(write.args[1], {inner: inner.args[0]}, write)  # type: ignore[dict-item]
            if source is None or self._places.of(source) != self._places.of(forms.traced_slice(write)):
                break
            write = inner
        return write

    def _pays(self, owner: fx.Node, destinations: list[fx.Node]) -> bool:
        """Whether writing slices of an inner tensor beats one kernel that copies all of it."""
        whole, *parts = (typical(self._places.of(node).layout.numel) for node in (owner, *destinations))
        saved = 2 * (whole - 2 * sum(parts)) * owner.meta["val"].itemsize
        return saved >= len(parts) * _BYTES_PER_LAUNCH and self._memory.is_private(owner)

    def _write_back(self, copy: Any) -> None:
        """Drops the write-back of an argument that already holds its new values."""
        destination, source = copy.args[:2]
        if owner_of(source) is owner_of(destination):
            if self._places.of(source) == self._places.of(destination):
                log.info("%s is dropped: %s was updated in place", copy, destination)
                erase_update(copy)
                return
            copy.update_arg(1, insert_traced(copy, aten.clone.default, source))
        self._memory.note(copy)


def _erase_with_picks(node: fx.Node) -> None:
    for pick in list(node.users):
        _erase_with_picks(pick)
    node.graph.erase_node(node)
