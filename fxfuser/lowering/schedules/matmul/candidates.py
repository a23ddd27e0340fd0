"""Generates a matmul's candidate configurations, refuses those that do not fit, and picks one by rule."""

from collections.abc import Iterator
from dataclasses import replace

from fxfuser.core.sizes import typical
from fxfuser.language.primitives import LINE_BYTES
from fxfuser.language.target import Target
from fxfuser.lowering.ir.size_class import GENERAL, SizeClass
from fxfuser.lowering.schedules.base import divided_up, next_power_of_two
from fxfuser.lowering.schedules.configuration import Configuration
from fxfuser.lowering.schedules.matmul import warpgroup_candidates
from fxfuser.lowering.schedules.matmul.loaders import MMA_ROWS, is_transposed
from fxfuser.lowering.schedules.matmul.problem import Plain, Quantized, Sparse
from fxfuser.lowering.schedules.matmul.schedule import shared_bytes_needed
from fxfuser.lowering.schedules.matmul.warpgroup_candidates import Sizes
from fxfuser.lowering.schedules.matmul.work import FEW_ROWS, Work

MOST_ROWS = 512
MOST_ROWS_BY_RULE = 128
"""Past this, only the kernel with `wgmma` is faster than the library route."""
_MOST_ROWS_FOR_MMA, _MOST_MULTIPLIES_FOR_MMA = 32, 1 << 29
_MOST_SPLITS = _MOST_WARPS = 8
_LEAST_ITERATIONS, _ITERATIONS_WORTH_A_SPLIT = 2, 6
# Rows of the weight, and the bytes of each that one iteration takes.
_TILES = ((32, 256), (32, 512), (64, 128), (64, 256), (64, 512), (128, 128), (128, 256))
_TILES_FOR_MANY_ROWS = ((64, 128), (64, 256), (128, 128), (128, 256))
_LONG_RUNS = ((16, 1024), (32, 1024), (128, 512))
# The elements of a prologue that a thread has registers for, and that it has time for in all its blocks.
_MOST_AT_ONCE, _MOST_IN_ALL = 128, 256
_LEAST_TILE = (64, 128)


def traced_sizes(work: Work) -> Sizes:
    m, n, k = (max(1, typical(size)) for size in work.sizes)
    return m, n, k


def candidates(
    work: Work, sizes: Sizes, target: Target, size_class: SizeClass = GENERAL
) -> dict[Configuration, str | None]:
    """Every candidate, with the reason if `target` cannot run it. The rule's choice comes first."""
    shapes = [by_rule(work, sizes, target, size_class), *_with_warpgroups(work, sizes, target, size_class)]
    shapes += _generate(work, sizes, target)
    return {shape: refusal(work, shape, target, size_class) for shape in shapes}


def by_rule(work: Work, sizes: Sizes, target: Target, size_class: SizeClass = GENERAL) -> Configuration:
    """The best configuration with `wgmma` if that kernel is the faster, and otherwise the best with `mma`."""
    ranked = _with_warpgroups(work, sizes, target, size_class) if repays_warpgroups(sizes) else []
    return ranked[0] if ranked else without_warpgroups(work, sizes, target, size_class)


def repays_warpgroups(sizes: Sizes) -> bool:
    """Whether `wgmma` saves more than its kernel's slower start, and its narrow loads of weights, cost."""
    m, n, k = sizes
    return m > _MOST_ROWS_FOR_MMA and m * n * k > _MOST_MULTIPLIES_FOR_MMA


def _with_warpgroups(work: Work, sizes: Sizes, target: Target, size_class: SizeClass) -> list[Configuration]:
    if sizes[0] <= FEW_ROWS or not has_warpgroups(work, target, size_class):
        return []
    return [*warpgroup_candidates.ranked(work.problem, sizes, target)]


def has_warpgroups(work: Work, target: Target, size_class: SizeClass) -> bool:
    return work.is_plain and warpgroup_candidates.is_available(work.problem, target, size_class)


def starts_early(work: Work, shape: Configuration, target: Target) -> bool:
    """Whether the kernel takes a programmatic dependent launch.

    Early blocks go wherever there is room. If several share a multiprocessor, that leaves some with more than others.
    """
    is_one_wave = _blocks(shape, traced_sizes(work)) <= target.multiprocessors
    return target.has_dependent_launch and is_one_wave and isinstance(work.problem.weights, Plain)


def why_prologue_is_slow(work: Work, shape: Configuration, sizes: Sizes, target: Target) -> str | None:
    """Why the prologue should be a launch of its own, if it should."""
    own = shape.tile_m * sizes[2] // shape.threads if work.prologue else 0
    if own > _MOST_AT_ONCE or own * _blocks(shape, sizes) > _MOST_IN_ALL * target.multiprocessors:
        return "its prologue would be too much work for every block to repeat"
    return None


def without_warpgroups(work: Work, sizes: Sizes, target: Target, size_class: SizeClass = GENERAL) -> Configuration:
    """The most preferred configuration whose blocks all fit on the GPU at once, at most two to a multiprocessor.

    Failing that, it is the first smaller one that can be launched. If none can, the result has a `refusal`.
    """
    reserved = target.shared_bytes - target.block_shared_bytes
    for shape in _preferences(work, sizes, target):
        sharing = 2 if _blocks(shape, sizes) > target.multiprocessors else 1
        has_room = _shared_bytes(work, shape, GENERAL) <= target.shared_bytes // sharing - reserved
        if has_room and (not size_class.multiples or not refusal(work, shape, target, size_class)):
            return shape
    for smaller in _shrinking(work, shape, sizes, target):
        if not refusal(work, smaller, target, size_class):
            break
    return smaller


def _shrinking(work: Work, last: Configuration, sizes: Sizes, target: Target) -> Iterator[Configuration]:
    """`last`, and then ways to need less shared memory. Fewer rows of `x` come last: each tile reads all weights."""
    yield from (last, replace(last, stages=2))
    rows = last.tile_m
    while rows >= min(last.tile_m, MMA_ROWS):
        for tile_n in dict.fromkeys([last.tile_n, _LEAST_TILE[0]]):
            shape = _tiled(work, (rows, *sizes[1:]), tile_n, _LEAST_TILE[1])
            shape = _split(shape, _splits_to_fill(shape, sizes, target), target)
            for stages in (3, 2):
                # A cluster's blocks keep room for one another's sums.
                yield from (_staged(each, stages, sizes) for each in (shape, replace(shape, is_cluster=False)))
        rows //= 2


def _preferences(work: Work, sizes: Sizes, target: Target) -> Iterator[Configuration]:
    """The rule's configurations, best first.

    Memory is fastest with long runs of each row. int4 is bound by arithmetic, which a second block can overlap.
    """
    (m, n, k), is_packed = sizes, _columns(work, LINE_BYTES) > LINE_BYTES
    tiles = [(64, 256), (64, 128)]
    if m > FEW_ROWS:
        tiles = [(128, 128)]
    elif _has_long_rows(work):
        yield from _for_long_rows(work, sizes, target)
    elif not is_packed:
        tiles.insert(0, next(((rows, 512) for rows in (32, 64) if n <= rows * target.multiprocessors), (128, 256)))
    for tile_n, run in tiles:
        shape = _tiled(work, sizes, tile_n, run)
        splits = _splits_to_fill(shape, sizes, target)
        has_room = _blocks(shape, sizes) * splits <= target.multiprocessors and splits < _MOST_SPLITS
        if is_packed and m <= FEW_ROWS and has_room and k >= 2 * splits * _ITERATIONS_WORTH_A_SPLIT * shape.tile_k:
            splits *= 2
        for stages in (3,) if is_packed and m <= FEW_ROWS else (4, 3):
            yield _staged(_split(shape, splits, target), stages, sizes)


def _for_long_rows(work: Work, sizes: Sizes, target: Target) -> Iterator[Configuration]:
    """The preferences for a dense weight: one deep block for each multiprocessor, or else many small ones."""
    each = divided_up(sizes[1], target.multiprocessors)
    if each <= 16:
        tiles = [(16, 1024, 9)]
    elif each <= 32:  # A prologue's loads wait behind the weights that are in flight.
        tiles = [(32, 512, 5) if work.prologue else (32, 1024, 4)]
    elif each <= 64:
        tiles = [(32, 512, 4)]
    else:
        tiles = [(128, 512, 3), (128, 256, 4)] if 96 < each <= 128 else [(64, 512, 3), (128, 256, 3)]
    for tile_n, run, most in tiles:
        shape = _tiled(work, sizes, tile_n, run)
        if 2 * _blocks(shape, sizes) <= target.multiprocessors:
            shape = _split(shape, _splits_to_fill(shape, sizes, target), target)
        yield from (_staged(shape, stages, sizes) for stages in range(most, 2, -1))


def _generate(work: Work, sizes: Sizes, target: Target) -> Iterator[Configuration]:
    tiles = _TILES if sizes[0] <= FEW_ROWS else _TILES_FOR_MANY_ROWS
    for tile_n, run in dict.fromkeys([*tiles, *(_LONG_RUNS if _has_long_rows(work) else ())]):
        shape = _tiled(work, sizes, tile_n, run)
        filling = _splits_to_fill(shape, sizes, target)
        for splits in sorted({max(1, filling // 2), filling, min(2 * filling, _most_splits(shape, sizes))}):
            depths = (4, 6) if tile_n * run <= 8 << 10 else (3, 4)
            yield from (_staged(_split(shape, splits, target), stages, sizes) for stages in depths)


def _shared_bytes(work: Work, shape: Configuration, size_class: SizeClass) -> int:
    return shared_bytes_needed(work, shape, size_class) + LINE_BYTES  # That line is for static shared memory.


def refusal(work: Work, shape: Configuration, target: Target, size_class: SizeClass = GENERAL) -> str | None:
    """Why `target` cannot launch the kernel that `shape` gives, or None if it can."""
    return target.refusal_of_shared(_shared_bytes(work, shape, size_class))


def _columns(work: Work, run: int) -> int:
    """How many columns `run` bytes of a stored row cover. A sparse weight keeps half its columns, at two bytes each."""
    weights = work.problem.weights
    return (
        run // 2
        if isinstance(weights, Plain)
        else run * weights.values.per_byte
        if isinstance(weights, Quantized)
        else run
    )


def _has_long_rows(work: Work) -> bool:
    """Whether the weight is dense, and stored row by row. Even a few rows are then enough bytes for a block."""
    problem = work.problem
    return isinstance(problem.weights, Plain) and not is_transposed(problem.weights.stored, problem.n, problem.k)


def _tiled(work: Work, sizes: Sizes, tile_n: int, run: int) -> Configuration:
    # A symbolic number of rows would need a kernel for each smaller tile.
    fewest = 1 if isinstance(work.problem.m.extent, int) else min(MMA_ROWS, work.most_rows)
    tile_m = min(64, max(fewest, next_power_of_two(sizes[0])))
    is_sparse, is_low = isinstance(work.problem.weights, Sparse), tile_m <= FEW_ROWS
    warps_n, warps_k = max(1, tile_n // (64 if is_low else 32)), run // (128 if is_sparse and is_low else 64)
    warps_k = min(warps_k, _MOST_WARPS // warps_n) if isinstance(work.problem.weights, Plain) else warps_k
    return Configuration(tile_m, tile_n, _columns(work, run), 0, warps_n * warps_k, warps_k)


def _staged(shape: Configuration, stages: int, sizes: Sizes) -> Configuration:
    iterations = -(-sizes[2] // (shape.tile_k * shape.splits))
    return replace(shape, stages=min(stages, iterations + 1))


def _split(shape: Configuration, splits: int, target: Target) -> Configuration:
    """`shape` with split-K. Only pairs form a cluster: larger ones leave multiprocessors idle, and start late."""
    return replace(shape, splits=splits, is_cluster=splits == 2 <= target.largest_cluster)


def _blocks(shape: Configuration, sizes: Sizes) -> int:
    return -(-sizes[0] // shape.tile_m) * -(-sizes[1] // shape.tile_n) * shape.splits


def _most_splits(shape: Configuration, sizes: Sizes) -> int:
    most = max(1, sizes[2] // (_LEAST_ITERATIONS * shape.tile_k))
    return min(_MOST_SPLITS, 1 << most.bit_length() - 1)


def _splits_to_fill(shape: Configuration, sizes: Sizes, target: Target) -> int:
    """The fewest splits that give most multiprocessors a block."""
    wanted = -(-3 * target.multiprocessors // (4 * _blocks(shape, sizes)))
    return min(_most_splits(shape, sizes), next_power_of_two(wanted))
