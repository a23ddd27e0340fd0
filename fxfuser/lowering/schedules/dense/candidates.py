"""Generates the candidate configurations of a dense matmul's kernel."""

from fxfuser.language.target import Target
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.schedules.dense.epilogue import Epilogue
from fxfuser.lowering.schedules.dense.layout import TileLayout
from fxfuser.lowering.schedules.dense_configuration import DenseConfiguration

# Ping-pong hides an epilogue behind the other consumer's main loop. Cooperative tiles are larger, and load less.
_TILES = ((128, 128, True), (128, 192, True), (128, 256, False), (256, 128, False), (128, 128, False))
CANDIDATES = tuple(DenseConfiguration(*tile, cluster) for tile in _TILES for cluster in (2, 1))


def layouts(epilogue: Epilogue, target: Target) -> list[TileLayout]:
    """The candidates that can run. Raises `Unsupported` if none can."""
    found = [TileLayout(epilogue, shape, target) for shape in CANDIDATES]
    if usable := [layout for layout in found if layout.refusal is None]:
        return usable
    raise Unsupported(f"no configuration fits: {found[-1].refusal}")
