"""What all schedules share."""

from typing import Protocol

from fxfuser.lowering.sections import Section
from fxfuser.lowering.writer import Writer
from fxfuser.sizes import Size

# Launch shapes are planned for an sm_90 GPU, in the emulator too.
MULTIPROCESSORS = 132
RESIDENT_THREADS = MULTIPROCESSORS * 2048
DEFAULT_THREADS = 256


class Schedule(Protocol):
    @property
    def section(self) -> Section: ...

    @property
    def name(self) -> str: ...

    @property
    def blocks(self) -> Size: ...

    @property
    def threads(self) -> int: ...

    @property
    def shared_bytes(self) -> int: ...

    def describe(self) -> str:
        """One line for the kernel's reader."""

    def write(self, writer: Writer, block: str, thread: str) -> None:
        """`block` counts from this section's first block."""


def divided_up(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def counted(count: Size, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
