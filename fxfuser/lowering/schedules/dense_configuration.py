"""The launch shape of a dense matmul's kernel."""

from dataclasses import dataclass

from fxfuser.language.hopper import SLAB

CONSUMERS = 2
"""The warpgroups that multiply. One more, the producer, loads their operands."""


@dataclass(frozen=True)
class DenseConfiguration:
    """The block tile of one kernel, how its consumers share the work, and its cluster."""

    tile_m: int
    tile_n: int
    is_ping_pong: bool
    """Whether the consumers take whole tiles in turn. If not, they are cooperative: each takes half of every tile."""
    cluster: int = 1
    """How many blocks take different rows of the same columns, and share one load of the right operand."""

    @property
    def consumers_per_tile(self) -> int:
        return 1 if self.is_ping_pong else CONSUMERS

    @property
    def slabs(self) -> int:
        """How many times 64 rows one consumer holds."""
        return self.tile_m // self.consumers_per_tile // SLAB

    def __str__(self) -> str:
        cluster = f", clusters of {self.cluster}" if self.cluster > 1 else ""
        return f"{'ping-pong' if self.is_ping_pong else 'cooperative'} {self.tile_m}x{self.tile_n}{cluster}"
