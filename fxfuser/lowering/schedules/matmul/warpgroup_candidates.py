"""Generates the configurations of the kernel that uses TMA and `wgmma`, in the order of their estimated times."""

from collections.abc import Iterator
from dataclasses import replace

from fxfuser.core.sizes import static
from fxfuser.language.hopper import CAPABILITY, SLAB
from fxfuser.language.primitives import LINE_BYTES, WARP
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
_LEAST_STAGES, _MOST_X_STAGES = 3, 12
_OTHER_BYTES = 1024
# What a multiprocessor does in a cycle, and the cycles in which a block starts and fills its stages.
_MULTIPLIES, _MOVED_SUMS = 2048, 8
_START = 3000


def is_available(problem: Problem, target: Target, size_class: SizeClass) -> bool:
    """Whether `target` has the instructions, and TMA can copy the operands."""
    return target.capability == CAPABILITY and tma_operands(problem, size_class) is not None


def ranked(problem: Problem, sizes: Sizes, target: Target) -> list[WarpgroupConfiguration]:
    """The best few configurations, fastest first."""
    assert isinstance(problem.weights, Quantized)
    shapes = _generate(problem.weights.values.per_byte, sizes, target)
    return sorted(shapes, key=lambda shape: _cycles(shape, sizes, target))[:_MOST_CANDIDATES]


def _generate(per_byte: int, sizes: Sizes, target: Target) -> Iterator[WarpgroupConfiguration]:
    (m, n, k), has_pairs = sizes, target.largest_cluster >= PAIR
    # Half as many rows of `x` can fill the GPU without split-K, but each weight is then dequantized twice.
    fewest, tile_k = divided_up(m, _ROWS_OF_X[-1]), LINE_BYTES * per_byte
    for tile_m in dict.fromkeys(next(r for r in _ROWS_OF_X if r * tiles >= m) for tiles in (fewest, 2 * fewest)):
        for tile_n in (rows for rows in _ROWS_OF_WEIGHT if rows * tile_m <= _MOST_SUMS):
            stages, x_stages = _stages(tile_m, tile_n, tile_k, target)
            shape = WarpgroupConfiguration(tile_m, tile_n, tile_k, stages, _CONSUMER_WARPS, 1, x_stages=x_stages)
            for splits in (count for count in _SPLITS if count == 1 or count * tile_k <= k):
                yield replace(shape, splits=splits, is_cluster=has_pairs and splits % PAIR == 0)
                # The estimate is the same, so only autotuning takes this one.
                if has_pairs and splits % PAIR and n > tile_n:
                    yield replace(shape, splits=splits, is_multicast=True)


def _stages(tile_m: int, tile_n: int, tile_k: int, target: Target) -> tuple[int, int]:
    """The most stages that fit, of the weight and of `x`. Both are filled in turn, so they cover as many columns."""
    room = (target.block_shared_bytes - _OTHER_BYTES) // LINE_BYTES
    for x_stages in range(_MOST_X_STAGES, 1, -1):
        stages = max(_LEAST_STAGES, divided_up(x_stages * SLAB, tile_k))
        if x_stages * tile_m + stages * tile_n <= room:
            break
    return min(stages + 1, (room - x_stages * tile_m) // tile_n), x_stages


def _cycles(shape: WarpgroupConfiguration, sizes: Sizes, target: Target) -> float:
    """A rough time, which serves only to rank configurations. A multiprocessor runs one block at a time."""
    m, n, k = sizes
    waves = divided_up(static(shape.block_tiles(m, n)) * shape.splits, target.multiprocessors)
    # Shared memory moves a line in a cycle. TMA writes both operands, each `wgmma` reads `x`, and a warp's load of
    # weights gives each thread two.
    x_lines, w_lines = shape.tile_m * STEP // SLAB, shape.tile_n * STEP // shape.tile_k
    lines = x_lines * (1 + shape.tile_n // SLAB) + w_lines + shape.tile_n * STEP // (2 * WARP)
    step = max(shape.tile_m * shape.tile_n * STEP / _MULTIPLIES, lines)
    # Sums pass through shared memory, then to the other of a pair, and then to global memory and back.
    passes = 1 + shape.is_cluster + 2 * (shape.splits > 1 + shape.is_cluster)
    finish = shape.tile_m * shape.tile_n * passes / _MOVED_SUMS
    return waves * (_START + divided_up(k, STEP * shape.splits) * step + finish)
