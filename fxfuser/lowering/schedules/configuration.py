"""The launch shape of a matmul's kernel."""

from dataclasses import dataclass

from fxfuser.core.sizes import Size, ceil_div
from fxfuser.language.hopper import WARPGROUP
from fxfuser.language.primitives import WARP

PAIR = 2


@dataclass(frozen=True)
class Configuration:
    """The block tile, pipeline depth, warps and split-K of one matmul kernel."""

    tile_m: int
    """A block's rows of `x`."""
    tile_n: int
    """A block's rows of the weight."""
    tile_k: int
    """The columns of both that it takes in one iteration."""
    stages: int
    """How many iterations' operands its shared memory holds."""
    warps: int
    warps_k: int
    """How many of its warps take different columns of the same rows."""
    splits: int = 1
    """How many blocks take different columns of the same rows."""
    is_cluster: bool = False
    """Whether those blocks form a cluster. If not, they add up their partial results through global memory."""

    @property
    def warp_n(self) -> int:
        return self.tile_n * self.warps_k // self.warps

    @property
    def warp_k(self) -> int:
        return self.tile_k // self.warps_k

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def cluster(self) -> int:
        return self.splits if self.is_cluster else 1

    def block_tiles(self, m: Size, n: Size) -> Size:
        """How many block tiles cover a result of `m` by `n`."""
        return ceil_div(m, self.tile_m) * ceil_div(n, self.tile_n)

    def __str__(self) -> str:
        split = f"split-K {self.splits}{' in a cluster' if self.is_cluster else ''}"
        tile, warps = f"{self.tile_m}x{self.tile_n}x{self.tile_k}", f"{self.warps // self.warps_k}x{self.warps_k}"
        return f"tile {tile}, {self.stages} stages, {warps} warps, {split}"


@dataclass(frozen=True, kw_only=True)
class WarpgroupConfiguration(Configuration):
    """The configuration of a kernel that copies by TMA and multiplies by `wgmma`.

    `tile_k` and `stages` are the weight's, and `warps` the consumers'. With `warps_k` of two, they take 64 columns in
    turn. In a cluster of split-K, the blocks add up in pairs, and the pairs through global memory.
    """

    x_stages: int

    @property
    def threads(self) -> int:
        return self.warps * WARP + WARPGROUP

    @property
    def cluster(self) -> int:
        return PAIR if self.is_cluster else 1

    @property
    def consumers(self) -> int:
        return self.warps * WARP // WARPGROUP

    def __str__(self) -> str:
        split = f"split-K {self.splits}{' in pairs' if self.is_cluster else ''}"
        tile, stages = f"{self.tile_m}x{self.tile_n}x{self.tile_k}", f"{self.stages}+{self.x_stages}"
        return f"tile {tile}, {stages} stages, wgmma in {self.consumers} consumers, {split}"
