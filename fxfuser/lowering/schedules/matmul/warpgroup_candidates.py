"""Generates the configurations of the kernel that uses TMA and `wgmma`, in the order of their estimated times."""

from collections.abc import Iterator
from dataclasses import replace

from fxfuser.core.sizes import static
from fxfuser.language.hopper import CAPABILITY, SLAB
from fxfuser.language.primitives import LINE_BYTES
from fxfuser.language.target import Target
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.schedules.base import divided_up
from fxfuser.lowering.schedules.configuration import PAIR, WarpgroupConfiguration
from fxfuser.lowering.schedules.matmul.problem import Problem, Quantized
from fxfuser.lowering.schedules.matmul.tma_operands import STEP, tma_operands

Sizes = tuple[int, int, int]

_CONSUMER_WARPS = 8
_ROWS_OF_X = (32, 64, 96, 128, 192, 256)
_ROWS_OF_WEIGHT = (128, 256)
_MOST_SUMS = 128 * 256
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_CANDIDATES = 12


def is_available(problem: Problem, target: Target, size_class: SizeClass) -> bool:
    """Whether `target` has the instructions, and TMA can copy the operands."""
    return target.capability == CAPABILITY and tma_operands(problem, size_class) is not None


def ranked(problem: Problem, sizes: Sizes, target: Target) -> list[WarpgroupConfiguration]:
    """The best few configurations, fastest first."""
    assert isinstance(problem.weights, Quantized)
    shapes = _generate(problem.weights.values.per_byte, sizes, target)
    return sorted(shapes, key=lambda shape: _cycles(shape, sizes, target))[:_MOST_CANDIDATES]


def _generate(per_byte: int, sizes: Sizes, target: Target) -> Iterator[WarpgroupConfiguration]:
    m, _, k = sizes
    fewest, tile_k = divided_up(m, _ROWS_OF_X[-1]), LINE_BYTES * per_byte
    for tile_m in dict.fromkeys(next(r for r in _ROWS_OF_X if r * tiles >= m) for tiles in (fewest, 2 * fewest)):
        for tile_n in (rows for rows in _ROWS_OF_WEIGHT if rows * tile_m <= _MOST_SUMS):
            stages, x_stages = _stages(tile_m, tile_n, target)
            shape = WarpgroupConfiguration(tile_m, tile_n, tile_k, stages, _CONSUMER_WARPS, 1, x_stages=x_stages)
            for splits in (count for count in _SPLITS if count == 1 or count * tile_k <= k):
                is_paired = splits % PAIR == 0 and target.largest_cluster >= PAIR
                yield replace(shape, splits=splits, is_cluster=is_paired)


def _stages(tile_m: int, tile_n: int, target: Target) -> tuple[int, int]:
    room, x_bytes, w_bytes = target.block_shared_bytes - 1024, tile_m * SLAB * 2, tile_n * LINE_BYTES
    x_stages = min(8, (room - 3 * w_bytes) // x_bytes)
    return min(6, (room - x_stages * x_bytes) // w_bytes), x_stages


def _cycles(shape: WarpgroupConfiguration, sizes: Sizes, target: Target) -> float:
    m, n, k = sizes
    waves = divided_up(static(shape.block_tiles(m, n)) * shape.splits, target.multiprocessors)
    step = shape.tile_n * max(shape.tile_m / 16, 4)
    finish = 3000 + shape.tile_m * shape.tile_n / 8 * (1 + (shape.splits > 1) + 2 * (shape.splits > 2))
    return waves * (divided_up(k, STEP * shape.splits) * step + finish)
