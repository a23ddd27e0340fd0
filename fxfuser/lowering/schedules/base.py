"""What all schedules share."""

import enum
import functools
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from fxfuser.lowering.schedules.matmul.configuration import Configuration
from fxfuser.lowering.sections import Section
from fxfuser.lowering.writer import Writer
from fxfuser.runtime.primitives import PORTABLE_CLUSTER
from fxfuser.sizes import Size

DEFAULT_THREADS = 256
# Less work than this takes about as long as a launch, so wasting it costs nothing.
SMALL_WORK = 1 << 16
MOST_SHARED_BYTES = 48 << 10


class Gpu(NamedTuple):
    """The defaults are an H100's, for which the emulator plans too."""

    multiprocessors: int = 132
    largest_cluster: int = 16
    shared_bytes: int = 228 << 10
    """Of one multiprocessor."""
    capability: tuple[int, int] = (9, 0)

    @property
    def resident_threads(self) -> int:
        return self.multiprocessors * 2048

    @property
    def block_shared_bytes(self) -> int:
        """The driver keeps a kilobyte for each block."""
        return self.shared_bytes - 1024

    @property
    def dynamic_shared_bytes(self) -> int:
        """What a block can have beside its declared tables."""
        return self.block_shared_bytes - MOST_SHARED_BYTES


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda" or not torch.cuda.is_available():
        return Gpu()
    found = torch.cuda.get_device_properties(device)
    # A larger cluster than the portable one needs the large processing clusters of a whole data-centre chip.
    is_large = found.major in (9, 10) and found.multi_processor_count >= 128
    cluster = 1 if found.major < 9 else PORTABLE_CLUSTER * (1 + is_large)
    return Gpu(found.multi_processor_count, cluster, found.shared_memory_per_multiprocessor, (found.major, found.minor))


@dataclass(frozen=True)
class Choices:
    """What is settled before a schedule's rules apply. They fill in each None, and pass over what cannot be had."""

    threads: int | None = None
    chunks: int | None = None
    """The most vectors that a thread takes at a time."""
    width: int | None = None
    """The most lanes."""
    cluster: int | None = None
    matmul: Configuration | None = None


class Role(enum.Enum):
    """A schedule's place in its kernel."""

    ALONE = "its block size need not be a power of two"
    FIRST = "it can have clusters and dynamic shared memory"
    LATER = "it takes the first one's launch"


class Schedule(Protocol):
    @property
    def sections(self) -> tuple[Section, ...]:
        """Those that it writes. The first is the largest."""

    @property
    def name(self) -> str: ...

    @property
    def blocks(self) -> Size: ...

    @property
    def threads(self) -> int: ...

    @property
    def cluster(self) -> int: ...

    @property
    def register_limits(self) -> tuple[int, ...]: ...

    @property
    def registers(self) -> int:
        """About how many a thread needs for its values."""

    @property
    def shared_bytes(self) -> int:
        """Without the dynamic share."""

    def describe(self) -> str:
        """One line for the kernel's reader."""

    def write(self, writer: Writer, block: str, thread: str) -> None:
        """`block` counts from this schedule's first block."""


def divided_up(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def counted(count: Size, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
