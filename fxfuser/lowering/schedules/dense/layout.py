"""Divides a dense matmul into block tiles, and lays out the shared memory of its kernel."""

import functools
from dataclasses import dataclass

from fxfuser.core.sizes import Size, ceil_div, least, static
from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import MBARRIER_BYTES, SLAB, WARP_ROWS, WARPGROUP
from fxfuser.language.primitives import WARP
from fxfuser.language.target import Target
from fxfuser.lowering.codegen.statements import SharedBuffer, in_dynamic_memory
from fxfuser.lowering.ops.element import dtype_of
from fxfuser.lowering.schedules.dense.epilogue import Epilogue
from fxfuser.lowering.schedules.dense_configuration import CONSUMERS, DenseConfiguration

WARPS = WARPGROUP // WARP
CHUNK = WARP_ROWS * SLAB
"""The elements of one panel that a warp finishes at a time."""
THREADS = (CONSUMERS + 1) * WARPGROUP
LEAST_STAGES, _MOST_STAGES = 3, 8


@dataclass(frozen=True)
class TileLayout:
    """What follows from giving `epilogue` the configuration `shape` on `target`."""

    epilogue: Epilogue
    shape: DenseConfiguration
    target: Target

    @property
    def dtype(self) -> DType:
        return dtype_of(self.epilogue.problem.left.buffer)

    @property
    def panel_width(self) -> int:
        """The columns of each panel in one block tile."""
        return self.shape.tile_n // len(self.epilogue.problem.panels)

    @property
    def tiles_down(self) -> Size:
        """The tiles along `m`, where those of one cluster count as one."""
        return ceil_div(self.epilogue.problem.m.extent, self.shape.tile_m * self.shape.cluster)

    @property
    def tiles_across(self) -> int:
        return static(ceil_div(self.epilogue.problem.n.extent, self.panel_width))

    @property
    def tiles(self) -> Size:
        return self.epilogue.problem.batch.extent * self.tiles_down * self.tiles_across

    @property
    def clusters(self) -> Size:
        """How many clusters share the tiles. All of them fit on the GPU at once."""
        return least(self.tiles, self.target.multiprocessors // self.shape.cluster)

    @property
    def blocks(self) -> Size:
        return self.clusters * self.shape.cluster

    @property
    def steps(self) -> Size:
        """The iterations along `k` for one tile."""
        return ceil_div(self.epilogue.problem.k.extent, SLAB)

    @property
    def chunks_per_warp(self) -> int:
        """How many chunks of the product a warp has room for."""
        return len(self.epilogue.problem.panels) * self.epilogue.span // SLAB

    @property
    def stage_bytes(self) -> int:
        return (self.shape.tile_m + self.shape.tile_n) * SLAB * self.dtype.itemsize

    @functools.cached_property
    def stages(self) -> int:
        """As many as shared memory has room for."""
        mbarriers = (2 * _MOST_STAGES + CONSUMERS) * MBARRIER_BYTES
        room = self.target.block_shared_bytes - self._staging.nbytes - mbarriers
        return min(_MOST_STAGES, room // self.stage_bytes)

    @property
    def _staging(self) -> SharedBuffer:
        return SharedBuffer("staging", self.dtype, CONSUMERS * WARPS * self.chunks_per_warp * CHUNK)

    @functools.cached_property
    def buffers(self) -> dict[str, SharedBuffer]:
        """The swizzled tiles come first, so that each starts at a multiple of 1024 bytes."""
        shape, stages = self.shape, self.stages
        found = [
            SharedBuffer("a_tiles", self.dtype, stages * shape.tile_m * SLAB),
            SharedBuffer("b_tiles", self.dtype, stages * shape.tile_n * SLAB),
            self._staging,
            SharedBuffer("full", DType.u64, stages, arrivals=1),
            # Each warp that reads a stage releases it in all the blocks that refill it.
            SharedBuffer("empty", DType.u64, stages, arrivals=shape.consumers_per_tile * WARPS * shape.cluster),
            *[SharedBuffer("turn", DType.u64, CONSUMERS, arrivals=WARPS)] * shape.is_ping_pong,
        ]
        return {buffer.name: buffer for buffer in in_dynamic_memory(found)}

    @property
    def refusal(self) -> str | None:
        """Why this configuration cannot run, or None if it can."""
        if self.shape.cluster > min(self.target.largest_cluster, self.target.multiprocessors):
            return "this GPU has no room for its clusters"
        if self.panel_width % self.epilogue.span:
            return f"its tile does not hold whole runs of {self.epilogue.span} columns of each result"
        if self.stages < LEAST_STAGES:
            return f"shared memory has no room for {LEAST_STAGES} stages of its operands"
        return None
