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
from fxfuser.lowering.schedules.matmul.register_loader import TILE_N
from fxfuser.lowering.schedules.matmul.tma_operands import tma_operands

Sizes = tuple[int, int, int]

# For each number of rows of `x`, how many consumers may take turns along K. The first timed faster.
_TURNS = {32: (1, 2), 64: (1, 2), 96: (1, 2), 128: (2, 1), 192: (1,), 256: (1,)}
_WARPS_IN_A_TURN = 8
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_CANDIDATES = 8
_LEAST_STAGES, _MOST_X_STAGES = 3, 12
_OTHER_BYTES = 1024
# In cycles, and cycles for each row of `x`, fitted to times on an H100 and an H200: 64 columns of the main loop, a
# block's start and end, adding up in a pair, and adding up through global memory.
_SLAB, _BLOCK, _IN_A_PAIR, _IN_MEMORY = (370, 3.2), (4700, 10), (1500, 15), (3500, 30)


def is_available(problem: Problem, target: Target, size_class: SizeClass) -> bool:
    """Whether `target` has the instructions, and TMA can copy the operands."""
    return target.capability == CAPABILITY and tma_operands(problem, size_class) is not None


def ranked(problem: Problem, sizes: Sizes, target: Target) -> list[WarpgroupConfiguration]:
    """The best few configurations, fastest first."""
    assert isinstance(problem.weights, Quantized)
    shapes = _generate(problem.weights.values.per_byte, sizes, target)
    return sorted(shapes, key=lambda shape: _cycles(shape, sizes, target))[:_MOST_CANDIDATES]


def _generate(per_byte: int, sizes: Sizes, target: Target) -> Iterator[WarpgroupConfiguration]:
    (m, _, k), tile_k, has_pairs = sizes, LINE_BYTES * per_byte, target.largest_cluster >= PAIR
    # Half as many rows of `x` can fill the GPU with fewer splits, but each weight is then dequantized twice.
    fewest = divided_up(m, max(_TURNS))
    for tile_m in dict.fromkeys(next(rows for rows in _TURNS if rows * tiles >= m) for tiles in (fewest, 2 * fewest)):
        for turns in _TURNS[tile_m]:
            stages, x_stages = _stages(tile_m, tile_k, turns, target)
            warps = turns * _WARPS_IN_A_TURN
            shape = WarpgroupConfiguration(tile_m, TILE_N, tile_k, stages, warps, turns, x_stages=x_stages)
            for splits in (count for count in _SPLITS if count == 1 or count * tile_k <= k):
                yield replace(shape, splits=splits, is_cluster=has_pairs and splits % PAIR == 0)


def _stages(tile_m: int, tile_k: int, turns: int, target: Target) -> tuple[int, int]:
    """The most stages that fit, of the weight and of `x`. Both are filled in turn, so they cover as many columns.

    Consumers that take turns each need stages of `x` of their own, or they would miss a phase.
    """
    room = (target.block_shared_bytes - _OTHER_BYTES) // LINE_BYTES
    for x_stages in range(_MOST_X_STAGES, 1, -turns):
        stages = max(_LEAST_STAGES, divided_up(x_stages * SLAB, tile_k))
        if x_stages * tile_m + stages * TILE_N <= room:
            break
    return min(stages + 1, (room - x_stages * tile_m) // TILE_N), x_stages


def _cycles(shape: WarpgroupConfiguration, sizes: Sizes, target: Target) -> float:
    """A rough time, which serves to rank configurations. A multiprocessor runs one block at a time."""
    m, n, k = sizes
    waves = divided_up(static(shape.block_tiles(m, n)) * shape.splits, target.multiprocessors)
    slabs = divided_up(k, shape.tile_k * shape.splits) * shape.tile_k // SLAB
    counts = {_SLAB: slabs, _BLOCK: 1, _IN_A_PAIR: shape.is_cluster, _IN_MEMORY: shape.splits > shape.cluster}
    return waves * sum(count * (fixed + each * shape.tile_m) for (fixed, each), count in counts.items())
