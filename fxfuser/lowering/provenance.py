"""Says what a kernel's tensors and ops are in the user's program, for errors and reproducers."""

from collections.abc import Iterable, Sequence

from fxfuser.partition.graph import Group, Node
from fxfuser.partition.origins import user_line
from fxfuser.runtime.program import Provenance, TensorOrigin


def provenance(group: Group, buffers: Sequence[Node]) -> Provenance:
    """`buffers` are the kernel's tensors, in the order of its parameters."""

    def origin(buffer: Node) -> TensorOrigin:
        users = (op for op in group.ops if op is buffer or any(tensor.base is buffer for tensor in op.inputs))
        return TensorOrigin(f"{buffer.name}, {buffer.tensor}", _lines(users))

    indexing = (op for op in group.ops if any(_may_hold_indices(tensor) for tensor in op.inputs[1:]))
    lines = {op.name: str(line) for op in group.with_inlined if (line := user_line(op))}
    return Provenance(tuple(map(origin, buffers)), lines, _lines(indexing))


def _may_hold_indices(tensor: Node) -> bool:
    return not tensor.tensor.dtype.is_floating_point and tensor.tensor.dtype.itemsize >= 4


def _lines(ops: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(line) for op in ops if (line := user_line(op))))
