"""Chooses an attention kernel's tiles, and lays them out in shared memory.

A block *owns* one tile of queries or of keys, 16 rows to a warp, and keeps it *resident*. It *streams* tiles of the
other kind past it, through a multistage buffer.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fxfuser.core.sizes import Size, ceil_div, static, typical
from fxfuser.language import hopper
from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import SLAB, SWIZZLE_ROWS, WARP_ROWS, WARPGROUP
from fxfuser.language.primitives import FRAGMENT_WIDTH, WARP
from fxfuser.language.target import Target
from fxfuser.lowering.attention.op import AttentionOp, Operands, Result
from fxfuser.lowering.codegen.expressions import Expr, Operand
from fxfuser.lowering.codegen.statements import SharedBuffer, dynamic_bytes, in_dynamic_memory
from fxfuser.lowering.ir import Scattered, Unsupported, Value
from fxfuser.lowering.ops.element import dtype_of
from fxfuser.partition.graph import Node

# The registers that a thread can spend on sums and scores. The rest go to addresses and the score function.
_MOST_SUMS = 192
_MOST_SPLITS, _LEAST_STEPS_OF_A_SPLIT = 32, 4


class Tile(NamedTuple):
    """Rows of `tensor` in shared memory: groups of `group` rows, each a run of swizzled tiles of 64 columns."""

    name: str
    tensor: Node
    rows: int
    group: int
    columns: int
    """Its head size, padded with zeros."""

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def corner(self, row: Operand, column: Operand) -> Operand:
        """The index of the swizzled tile that holds an element. A row in the first group is given as 0."""
        return row // self.group * (self.group * self.columns) + column // SLAB * (self.group * SLAB)

    def index_of(self, row: Expr, column: Expr) -> Expr:
        """The index of an element, if the tile has one group."""
        start = column // SLAB * (self.group * SLAB) if self.columns > SLAB else 0
        within = column % SLAB if self.columns > SLAB else column
        return start + row * SLAB + (within ^ row % SWIZZLE_ROWS * FRAGMENT_WIDTH)


def padded(tensor: Node) -> int:
    """The head size of `tensor`, as whole swizzled tiles."""
    return -(-static(tensor.layout.sizes[-1]) // SLAB) * SLAB


@dataclass(frozen=True)
class Tiling:
    """How one kernel divides `op`, which takes the tensors `x`."""

    op: AttentionOp
    x: Operands
    target: Target
    owned: int
    streamed: int
    stages: int

    @property
    def has_warpgroups(self) -> bool:
        return self.target.capability == hopper.CAPABILITY

    @property
    def dtype(self) -> DType:
        return dtype_of(self.x.query)

    @property
    def multiplying_threads(self) -> int:
        return self.owned // WARP_ROWS * WARP

    @property
    def threads(self) -> int:
        return self.multiplying_threads + WARPGROUP * self.has_warpgroups

    @property
    def lengths(self) -> tuple[Size, Size]:
        """The length of the owned sequence, and that of the streamed one."""
        queries, keys = self.x.query.layout.sizes[2], self.x.key.layout.sizes[2]
        return (keys, queries) if self.op.owns_keys else (queries, keys)

    @property
    def block_sizes(self) -> tuple[int, int]:
        """The block mask's, in the same order."""
        queries, keys = self.op.block_sizes
        return (keys, queries) if self.op.owns_keys else (queries, keys)

    @property
    def heads(self) -> Size:
        """The heads of the owned tensor."""
        return (self.x.key if self.op.owns_keys else self.x.query).layout.sizes[1]

    @property
    def group(self) -> int:
        """How many heads of queries share one of keys."""
        return typical(self.x.query.layout.sizes[1]) // typical(self.x.key.layout.sizes[1])

    @property
    def tiles(self) -> Size:
        """The owned tiles of one head."""
        return ceil_div(self.lengths[0], self.owned)

    @property
    def all_tiles(self) -> Size:
        return self.x.query.layout.sizes[0] * self.heads * self.tiles

    @functools.cached_property
    def splits(self) -> int:
        """How many blocks share a tile of few queries, each with some of its keys, so that the GPU is filled."""
        if not self.op.is_forward or typical(self.lengths[0]) > min(self.owned, SLAB):
            return 1
        steps = typical(self.lengths[1]) // self.streamed // _LEAST_STEPS_OF_A_SPLIT
        return max(1, min(_MOST_SPLITS, steps, self.target.multiprocessors // typical(self.all_tiles)))

    @property
    def needs_weight_gradients(self) -> bool:
        """Whether it computes the gradient of the probabilities. The values' gradient alone does not need that."""
        return not self.op.is_forward and self.op.results != (Result.VALUE,)

    @property
    def function_roots(self) -> list[Value]:
        """All that it computes of the score and mask functions."""
        functions = self.op.functions
        roots = [functions.score, functions.mask, *filter(None, [functions.slope] * self.needs_weight_gradients)]
        gradients = (each for each in functions.captured_gradients if each.position in self.op.captured)
        return [*roots, *(Scattered("sum", each.place, each.value) for each in gradients)]

    @functools.cached_property
    def resident(self) -> dict[str, Tile]:
        x, rows = self.x, self.owned
        tensors = {"k": x.key, "v": x.value} if self.op.owns_keys else {"q": x.query, "do": x.gradient}
        names = [*tensors][: 1 + self.needs_weight_gradients]
        return {name: Tile(name, tensors[name], rows, rows, padded(tensors[name])) for name in names}

    @functools.cached_property
    def streams(self) -> dict[str, Tile]:
        x, rows = self.x, self.streamed
        tensors = {"q": x.query, "do": x.gradient} if self.op.owns_keys else {"k": x.key, "v": x.value}
        # Where `wgmma` sums over a tile's rows, it takes them 64 at a time.
        groups = {name: SLAB if self.has_warpgroups and name in self.summed_over else rows for name in tensors}
        return {name: Tile(name, tensor, rows, groups[name], padded(tensor)) for name, tensor in tensors.items()}

    @property
    def summed_over(self) -> dict[str, Result]:
        """The streamed tiles whose rows are added up with weights, each with the result that this gives."""
        names = {Result.OUTPUT: "v", Result.QUERY: "k", Result.KEY: "q", Result.VALUE: "do"}
        return {names[result]: result for result in self.op.results if result in names}

    @functools.cached_property
    def buffers(self) -> dict[str, SharedBuffer]:
        """A result is staged over the first resident tile, which is made wide enough for each."""
        first, *others = self.resident.values()
        widest = max([first.columns, *(self.streams[name].columns for name in self.summed_over)])
        found = [SharedBuffer(f"{first.name}_tile", self.dtype, self.owned * widest)]
        found += [SharedBuffer(f"{tile.name}_tile", self.dtype, tile.size) for tile in others]
        found += [SharedBuffer(f"{t.name}_tiles", self.dtype, self.stages * t.size) for t in self.streams.values()]
        if self.op.owns_keys:
            found.append(SharedBuffer("statistics", DType.f32, self.stages * 2 * self.streamed))
        if self.has_warpgroups:
            # A thread that touches the statistics arrives itself: racecheck lets no lane speak for its warp.
            loaders = WARPGROUP + 1 if self.op.owns_keys else 1
            readers = self.multiplying_threads // (1 if self.op.owns_keys else WARP)
            found.append(SharedBuffer("loaded", DType.u64, 1, arrivals=1))
            found.append(SharedBuffer("full", DType.u64, self.stages, arrivals=loaders))
            found.append(SharedBuffer("empty", DType.u64, self.stages, arrivals=readers))
        return {buffer.name: buffer for buffer in in_dynamic_memory(found)}

    @property
    def fits(self) -> bool:
        sums = sum(self.streams[name].columns for name in self.summed_over) // 2
        scores = self.streamed // 2 * (1 + self.needs_weight_gradients) + self.streamed // 4 * self.op.is_forward
        # One layout cannot serve `wgmma` along both axes of a tile that has several groups and several columns.
        is_used_twice = any(t.group < t.rows and t.columns > SLAB for t in self.streams.values())
        is_sound = self.op.is_forward or not is_used_twice
        room = self.target.block_shared_bytes - hopper.TILE_ALIGNMENT
        return is_sound and sums + scores <= _MOST_SUMS and dynamic_bytes(self.buffers.values()) <= room

    def __str__(self) -> str:
        kinds = ("keys", "queries") if self.op.owns_keys else ("queries", "keys")
        split = f", split over {self.splits} blocks" if self.splits > 1 else ""
        return f"{self.owned} {kinds[0]} to a block, {self.streamed} {kinds[1]} at a time{split}, {self.stages} stages"


def _candidates(op: AttentionOp, x: Operands, target: Target) -> Iterator[Tiling]:
    """The tilings, best first. A tile lies within one block of the mask."""
    first = Tiling(op, x, target, SLAB, SLAB, 2)
    is_short = typical(first.lengths[0]) <= SLAB
    if first.has_warpgroups:
        # A score function's derivative keeps a third tile in registers.
        steps = (128, 64) if op.is_forward or op.functions.slope is op.functions.gradient else (64,)
        shapes = [(rows, step, stages) for rows in (128, 64) for step in steps for stages in (4, 3, 2)]
    else:  # Without roles, several blocks on a multiprocessor hide one another's waits.
        shapes = [(64, 64, 2), (64, 32, 2), (32, 32, 2)]
    for rows, step, stages in shapes:
        owned, streamed = map(math.gcd, (min(rows, SLAB) if is_short else rows, step), first.block_sizes)
        yield Tiling(op, x, target, owned, streamed, stages)


def choose_tiling(op: AttentionOp, x: Operands, target: Target) -> Tiling:
    """The first tiling that fits the target's registers and shared memory."""
    if found := next((tiling for tiling in _candidates(op, x, target) if tiling.fits), None):
        return found
    raise Unsupported(f"no tile of its heads fits the shared memory of {target}")
