"""The GPU that kernels are planned for."""

from typing import NamedTuple

Capability = tuple[int, int]

OLDEST_CAPABILITY = (8, 0)
MOST_STATIC_SHARED_BYTES = 48 << 10


class Target(NamedTuple):
    """All that lowering knows of a GPU. The defaults are an H100's, for which the emulator plans too."""

    multiprocessors: int = 132
    largest_cluster: int = 16
    shared_bytes: int = 228 << 10
    """Of one multiprocessor."""
    capability: Capability = (9, 0)
    threads: int = 2048
    """The most that one multiprocessor holds."""
    bandwidth: float = 3.35e12
    """The peak rate of its memory, in bytes a second. This and the next two bear only on estimates of time."""
    clock: float = 1.98e9
    """The peak rate of a multiprocessor, in cycles a second."""
    cache_bytes: int = 50 << 20
    """Of the L2 cache."""

    def __str__(self) -> str:
        return (
            f"sm_{self.capability[0]}{self.capability[1]} with {self.multiprocessors} multiprocessors, "
            f"{self.shared_bytes >> 10} KiB of shared memory in each, and clusters of up to {self.largest_cluster}"
        )

    def differs_only_in_speed(self, other: "Target") -> bool:
        """Whether each runs the kernels that were made for the other, as an H100 and an H200 do."""
        return other == self._replace(bandwidth=other.bandwidth, clock=other.clock, cache_bytes=other.cache_bytes)

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can start before the one ahead of it in its stream has ended."""
        return self.capability >= (9, 0)

    @property
    def resident_threads(self) -> int:
        return self.multiprocessors * self.threads

    @property
    def block_shared_bytes(self) -> int:
        """The most shared memory that one block can have. The driver keeps a kilobyte for each block."""
        return self.shared_bytes - 1024

    @property
    def dynamic_shared_bytes(self) -> int:
        """What a block can have beside the largest static share."""
        return self.block_shared_bytes - MOST_STATIC_SHARED_BYTES

    def refusal_of_shared(self, needed: int) -> str | None:
        """Why a block cannot have `needed` bytes of shared memory, or None if it can."""
        if needed <= self.block_shared_bytes:
            return None
        limit = "a block of sm_{}{} has {} KiB".format(*self.capability, self.block_shared_bytes >> 10)
        return f"it needs {-(-needed >> 10)} KiB of shared memory, and {limit}"
