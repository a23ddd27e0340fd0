"""The interface of a schedule, and the helpers that several schedules use."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from fxfuser.core.sizes import Size
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, prim
from fxfuser.lowering.codegen.statements import SharedBuffer
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.schedules.configuration import Configuration
from fxfuser.lowering.schedules.dense_configuration import DenseConfiguration

DEFAULT_THREADS = 256
# Less work than this takes about as long as a launch, so wasting it costs nothing.
SMALL_WORK = 1 << 16
# A poor schedule for this many elements costs more than a further launch.
WORTH_A_LAUNCH = 1 << 20


@dataclass(frozen=True)
class Choices:
    """A launch shape that autotuning asks for. A schedule's rules fill in each None, and ignore what cannot be had."""

    threads: int | None = None
    unroll: int | None = None
    """The most vectors that a thread takes at a time."""
    width: int | None = None
    """The most elements in a vector."""
    cluster: int | None = None
    matmul: Configuration | None = None
    dense: DenseConfiguration | None = None


class Role(enum.Enum):
    """A schedule's place in its kernel."""

    ALONE = "the only one, so its block size need not be a power of two"
    FIRST = "the first of several, which decides the block size, the cluster and the dynamic shared memory"
    LATER = "any other, which takes the first one's launch shape"


class Schedule(Protocol):
    """Divides loop nests among blocks and threads, and builds their statements.

    The partitioner makes thousands of these to learn whether a group is fusible, so all but `build` must be cheap.
    """

    @property
    def nests(self) -> tuple[LoopNest, ...]:
        """The loop nests that it computes, largest first."""

    @property
    def name(self) -> str:
        """The start of its kernel's name."""

    @property
    def blocks(self) -> Size: ...

    @property
    def threads(self) -> int: ...

    @property
    def cluster(self) -> int:
        """How many neighbouring blocks form a cluster."""

    @property
    def register_limits(self) -> tuple[int, ...]:
        """The limits on a thread's registers that the assembler should try, lowest first."""

    @property
    def registers(self) -> int:
        """About how many registers a thread needs for its values."""

    @property
    def shared_buffers(self) -> Sequence[SharedBuffer]:
        """The buffers that `build` allocates. Each is made once, for both its statement and the checks of limits."""

    def describe(self) -> str:
        """Its launch shape in one line, for a comment in the kernel."""

    def build(self, b: KernelBuilder, block: Operand, thread: Expr) -> None:
        """Adds its statements. `block` counts from its own first block, and is the integer 0 if it has only one."""


def publish(b: KernelBuilder, thread: Expr, tickets: Expr, counter: Operand, blocks: Size) -> Expr:
    """Releases this block's stores with a ticket. Gives a condition that holds in thread 0 of the last of `blocks`."""
    b.barrier()
    b.do(prim.fence(thread.eq(0)))
    ticket = b.assign("ticket", prim.take_ticket(tickets, counter, b.size(blocks, "splits"), thread.eq(0)))
    return ticket.eq(b.size(blocks - 1, "last"))


def is_last_block(b: KernelBuilder, thread: Expr, tickets: Expr, counter: Operand, blocks: Size) -> Expr:
    """Publishes this block's stores. Gives a condition that holds in the last of `blocks`, which can then read all."""
    has_last_ticket = b.assign("has_last_ticket", publish(b, thread, tickets, counter, blocks))
    b.do(prim.fence(has_last_ticket))
    return prim.block_any(has_last_ticket)


def divided_up(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def counted(count: Size, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
