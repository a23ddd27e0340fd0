"""The statements of a kernel, and the shared memory that they take."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import VECTOR_BYTES
from fxfuser.lowering.codegen.expressions import Accumulator, Call, Expr, Name


@dataclass(frozen=True)
class SharedBuffer:
    """`count` elements of shared memory. `name` is a hint for its variable."""

    name: str
    dtype: DType
    count: int
    offset: int | None = None
    """Its first byte in the launch's dynamic shared memory. None makes it static, and the assembler places it."""
    arrivals: int = 0
    """If not zero, its elements are mbarriers, each of whose phases waits for that many threads."""

    @property
    def nbytes(self) -> int:
        """Its size, rounded up so that the next buffer is aligned for vectors."""
        return -(-self.count * self.dtype.itemsize // VECTOR_BYTES) * VECTOR_BYTES


def in_dynamic_memory(buffers: Iterable[SharedBuffer], start: int = 0) -> list[SharedBuffer]:
    """Places `buffers` one after another in dynamic shared memory, which can be larger than static memory."""
    placed = []
    for buffer in buffers:
        placed.append(replace(buffer, offset=start))
        start += buffer.nbytes
    return placed


def static_bytes(buffers: Iterable[SharedBuffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers if buffer.offset is None)


def dynamic_bytes(buffers: Iterable[SharedBuffer]) -> int:
    """The dynamic shared memory that a launch must ask for. Buffers that overlap count once."""
    return max((buffer.offset + buffer.nbytes for buffer in buffers if buffer.offset is not None), default=0)


class Scope(enum.Enum):
    """The threads that a barrier waits for. Each value is the primitive that does it."""

    WARP = "warp_barrier"
    WARPGROUP = "warpgroup_barrier"
    BLOCK = "barrier"
    CLUSTER = "cluster_barrier"
    CLUSTER_START = "wait_for_cluster_start"
    """Waits until the cluster's blocks have started, and orders no accesses."""

    @staticmethod
    def of_cluster(blocks: int) -> "Scope":
        """The cheapest barrier for all the threads of a cluster of this size."""
        return Scope.CLUSTER if blocks > 1 else Scope.BLOCK


@dataclass
class Assign:
    """Defines a variable, or gives an accumulator its first value."""

    target: Name
    value: Expr


@dataclass
class Update:
    """Gives an accumulator its next value."""

    target: Accumulator
    value: Expr


@dataclass
class Effect:
    """Calls a primitive for its effect, as a store is."""

    call: Call
    comment: str = ""


@dataclass
class Allocate:
    """Makes `target` point to a shared buffer."""

    target: Name
    buffer: SharedBuffer


@dataclass
class Barrier:
    scope: Scope
    comment: str = ""


@dataclass
class Comment:
    text: str


@dataclass
class Loop:
    """Runs `body` for each `counter` in `range(start, stop, step)`. No `step` means one."""

    counter: Name
    start: Expr
    stop: Expr
    step: Expr | None
    body: list["Statement"] = field(default_factory=list)


@dataclass
class Branch:
    """Runs the body of the first arm whose condition holds. The last arm may have none, as an `else`."""

    arms: list[tuple[Expr | None, list["Statement"]]]


Statement = Assign | Update | Effect | Allocate | Barrier | Comment | Loop | Branch


def walk(statements: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement in source order, with those inside loops and branches."""
    for statement in statements:
        yield statement
        if isinstance(statement, Loop):
            yield from walk(statement.body)
        elif isinstance(statement, Branch):
            for _, body in statement.arms:
                yield from walk(body)


def shared_buffers(statements: Iterable[Statement]) -> list[SharedBuffer]:
    return [statement.buffer for statement in walk(statements) if isinstance(statement, Allocate)]
