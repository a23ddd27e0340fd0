"""Orders the reads and writes of a tensor that is updated in place."""

from typing import NamedTuple

from fxfuser.core.layout import Layout
from fxfuser.partition.graph import Kind, Node
from fxfuser.partition.regions import are_apart

# Each access is compared with the open writes, so there must not be many of those.
_MOST_WRITES = 32


class _Access(NamedTuple):
    node: Node
    footprints: tuple[Layout, ...] | None
    """None if it may touch any element."""

    def meets(self, other: "_Access") -> bool:
        if self.footprints is None or other.footprints is None:
            return True
        return not all(are_apart(a, b) for a in self.footprints for b in other.footprints)


class Accesses:
    """The reads and writes of `storage` that a later one may have to follow. Add them in program order."""

    def __init__(self, storage: Node) -> None:
        self._storage = storage
        self._reads: list[_Access] = []
        self._writes: list[_Access] = []

    def add(self, node: Node, is_write: bool) -> list[Node]:
        """Returns the nodes that `node` must follow. Ops on separate parts need no order, and may share a kernel."""
        is_last = is_write and len(self._writes) == _MOST_WRITES
        access = _Access(node, None if is_last else self._footprints(node))
        earlier = [other.node for other in self._writes + (self._reads if is_write else []) if access.meets(other)]
        if is_write and access.footprints in (None, self._storage.type and (self._storage.footprint,)):
            self._reads, self._writes = [], []
        (self._writes if is_write else self._reads).append(access)
        return earlier

    def _footprints(self, node: Node) -> tuple[Layout, ...] | None:
        tensors = [tensor for tensor in node.inputs if self._storage in tensor.storages]
        if node.kind is not Kind.COMPUTE or not tensors or any(t.base is not self._storage for t in tensors):
            return None
        return tuple(tensor.footprint for tensor in tensors)
