"""What a kernel that checks its bounds shares with the host.

Its last argument points to 64-bit words: the address of a `Record`, the kernel's number, and the extent of each
tensor in the order of the parameters. A tensor's place among those extents is its *slot*.
"""

import enum
import itertools
from typing import NamedTuple

from fxfuser.runtime.kernel import Kernel

RECORD_ADDRESS, KERNEL_NUMBER, FIRST_EXTENT = range(3)


class Problem(enum.IntEnum):
    OUTSIDE = 0
    MISALIGNED = 1
    NO_SUCH_BLOCK = 2
    BAD_INDEX = 3


class Record(NamedTuple):
    """The first fault, as 64-bit words. It is empty while `kernel` is zero."""

    kernel: int
    line: int
    column: int
    problem: int
    slot: int
    element: int
    limit: int
    """The extent; or for a misaligned access, its bytes."""
    block: int
    thread: int


def first_slots(kernel: Kernel) -> list[int]:
    """For each parameter, the slot of its tensor, or of its table's first."""
    return [*itertools.accumulate((p.words if p.pointer else 0 for p in kernel.parameters), initial=0)]
