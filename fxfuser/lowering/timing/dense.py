"""Estimates a dense matmul: as our kernel with its epilogue in each configuration, and as a call of cuBLAS."""

from fxfuser.core.sizes import typical
from fxfuser.language.hopper import SLAB, WARPGROUP
from fxfuser.language.primitives import SECTOR_BYTES
from fxfuser.language.target import Target
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.ops.element import dtype_of
from fxfuser.lowering.schedules.base import divided_up
from fxfuser.lowering.schedules.dense.candidates import layouts
from fxfuser.lowering.schedules.dense.epilogue import Epilogue, Section
from fxfuser.lowering.schedules.dense.finishing import WIDTH, streams_of
from fxfuser.lowering.schedules.dense.layout import TileLayout
from fxfuser.lowering.schedules.dense.problem import factors
from fxfuser.lowering.timing.instructions import instructions
from fxfuser.lowering.timing.model import Estimate, joined, memory_microseconds
from fxfuser.lowering.timing.visits import Known, Visit
from fxfuser.partition.graph import Node

# What a multiprocessor's tensor cores multiply and add in a cycle.
_MULTIPLIES = 2048
# The share of the peak clock rate that the GPU keeps while they are busy.
_OF_CLOCK = 0.77
# The microseconds in which a kernel starts, fills its stages and ends; and those that combining totals adds.
_START, _TOTALS = 1.2, 8.0
# The time of a main loop over that of its multiplies alone, by the elements that it loads for each 64 x 64 of results.
_PER_LOADED_ELEMENT = 0.0003
# The cycles that the tensor cores lose between two tiles.
_PER_TILE = 350
# The instructions that a consumer's 128 threads run in a cycle, while the other multiplies and while it does not.
_RATE_BESIDE, _RATE_TOGETHER = 70, 128
# In instructions: an element's way through shared memory, and a reduction's share.
_STAGING, _REDUCING = 1.0, 3.0
# The bytes that an epilogue moves in a cycle, in the same two cases.
_BYTES_BESIDE, _BURST_BYTES = 12, 20
# The share of a hidden epilogue that the main loop loses all the same.
_INTERFERENCE = 0.13
# Beside more sums than this in a thread, an epilogue that loads large tensors spills, and is this many times slower.
_MOST_SUMS, _SPILLED = 128, 1.5
# cuBLAS writes this many times faster than memory takes it, since some of that hides behind its main loop.
_LIBRARY_STORES = 1.33
_OVERLAP = 4


def _cycles(target: Target) -> float:
    """The cycles in a microsecond."""
    return target.clock * _OF_CLOCK / 1e6


def library_microseconds(matmul: Node, target: Target, known: Known = typical) -> float:
    """The time of cuBLAS for `matmul`. It has kernels for every shape, so it is taken to fill the GPU."""
    left, right = factors(matmul)
    results = known(matmul.layout.numel)
    arithmetic = results * known(left.layout.sizes[-1]) / (_MULTIPLIES * target.multiprocessors * _cycles(target))
    written, read = 2 * results, 2 * sum(known(factor.footprint.numel) for factor in (left, right))
    stores = memory_microseconds(written, target) / _LIBRARY_STORES
    return _START + joined(_OVERLAP, arithmetic + stores, memory_microseconds(read + written, target))


def _work(section: Section, target: Target, known: Known) -> tuple[float, float]:
    """The instructions and the bytes of memory that a section takes for each of its elements."""
    nest, vector = section.nest, Vector(section.nest, section.nest.outer, WIDTH)
    places = [(load.index, load.buffer) for load in nest.loads if load not in section.reads]
    places += [(store.index, store.buffer) for store in nest.stores]
    elements, accesses, moved = known(nest.outer.extent), len(section.reads) / WIDTH, 0.0
    for index, buffer in places:
        size, stride = dtype_of(buffer).itemsize, vector.stride(index)
        is_vector = stride == 0 or vector.is_vector_access(index, size)
        accesses += 1 / WIDTH if is_vector else 1
        if len(index.variables) > 1 and known(buffer.layout.numel) > 16 * elements:
            is_scattered = stride is not None and abs(known(stride)) >= WIDTH
            moved += SECTOR_BYTES if is_scattered else size
    visit = Visit(nest, nest.values, nest.stores, elements, vector, on_chip=section.reads)
    return instructions(visit, accesses, target), moved


def estimate_dense(layout: TileLayout, known: Known = typical) -> Estimate:
    """Estimates the kernel of `layout`. The cluster with the most tiles ends last."""
    epilogue, problem, shape, target = layout.epilogue, layout.epilogue.problem, layout.shape, layout.target
    work, moved = _STAGING * len(problem.panels), 2.0 * len(epilogue.stored)
    for section in epilogue.sections:
        share = known(section.nest.outer.extent) / known(problem.n.extent)
        own_work, own_bytes = _work(section, target, known)
        work, moved = work + share * own_work, moved + share * own_bytes
    work += _REDUCING * sum(len(each.fields) for each in (epilogue.totals.bodies if epilogue.totals else ()))
    elements, rounds = shape.tile_m * layout.panel_width, divided_up(known(layout.tiles), known(layout.clusters))
    loaded = SLAB * SLAB * (1 / shape.tile_n + 1 / (shape.tile_m * shape.cluster))
    main = known(layout.steps) * SLAB * shape.tile_m * shape.tile_n / _MULTIPLIES * (1 + _PER_LOADED_ELEMENT * loaded)
    main += _PER_TILE
    if shape.is_ping_pong:
        spills = shape.tile_m * shape.tile_n > _MOST_SUMS * WARPGROUP and any(map(streams_of, epilogue.sections))
        finishing = elements * (work / _RATE_BESIDE + moved / _BYTES_BESIDE) * (_SPILLED if spills else 1)
        cycles = rounds * max(main + _INTERFERENCE * finishing, (main + finishing) / 2)
        cycles += elements * work / _RATE_TOGETHER  # The last epilogue has no main loop beside it.
    else:
        cycles = rounds * (main + elements * max(work / _RATE_TOGETHER, moved / _BURST_BYTES))
    matrices = (problem.left, *(panel.right for panel in problem.panels))
    operands = 2 * sum(known(matrix.layout.numel) for matrix in matrices)
    bandwidth = memory_microseconds(operands + moved * known(problem.rows * problem.n.extent), target)
    arithmetic = cycles / _cycles(target)
    total = _START + _TOTALS * bool(epilogue.totals) + joined(_OVERLAP, arithmetic, bandwidth)
    return Estimate(total, bandwidth, 0.0, arithmetic)


def fastest_layout(epilogue: Epilogue, target: Target) -> TileLayout:
    """The candidate with the lowest estimate at the traced sizes."""
    return min(layouts(epilogue, target), key=lambda layout: estimate_dense(layout).microseconds)
