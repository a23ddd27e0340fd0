"""Finds a block's own tile, and walks the tiles that the block mask lists for it."""

from typing import NamedTuple

from fxfuser.core.sizes import ceil_div, quotient
from fxfuser.lowering import ir
from fxfuser.lowering.attention.op import WHOLE_LENGTH
from fxfuser.lowering.attention.tiles import Tiling
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, as_expr, load, prim
from fxfuser.partition.graph import Node


class Place(NamedTuple):
    """What a block works on. All are u32."""

    batch: Expr
    head: Expr
    first: Expr
    """The first row of its own tile."""
    tile: Expr
    """That tile's number among those of all heads."""
    split: Operand


def place_of_block(b: KernelBuilder, tiling: Tiling) -> Place:
    """Neighbouring blocks share a head, for the L2 cache. Under a causal mask, the longest go first."""
    block, splits = b.assign("block", prim.block_id()), tiling.splits
    number, split = (
        (b.assign("number", block // splits), b.assign("split", block % splits)) if splits > 1 else (block, 0)
    )
    tiles, heads = b.size(tiling.tiles, "tiles"), b.size(tiling.heads, "heads")
    own = number % tiles if tiling.op.owns_keys else b.size(tiling.tiles - 1, "last_tile") - number % tiles
    batch = b.assign("batch", number // tiles // heads)
    head = b.assign("head", prim.u32(0) if tiling.heads == 1 else number // tiles % heads)
    return Place(
        batch, head, b.assign("first", prim.u32(0) if tiling.tiles == 1 else own * tiling.owned), number, split
    )


def offset_in(b: KernelBuilder, tensor: Node, *coordinates: Operand) -> Operand:
    """The 64-bit offset of a place in the leading dimensions of `tensor`. A dimension of one is broadcast."""
    dims = zip(coordinates, *tensor.layout[:2], strict=False)
    return sum(prim.u64(at) * b.size(stride, "stride") for at, size, stride in dims if size != 1 and stride != 0)


class Visit(NamedTuple):
    """One streamed tile."""

    first: Expr
    is_partial: Expr | bool
    """Whether the mask function applies to it."""


class Walk:
    """The streamed tiles for one head of queries: those of its partial blocks, and then those of its full ones."""

    def __init__(self, b: KernelBuilder, tiling: Tiling, place: Place, head: Expr) -> None:
        self.b, self.tiling, self.place = b, tiling, place
        self._lists = [] if tiling.block_sizes[1] >= WHOLE_LENGTH else tiling.x.block_lists(tiling.op.owns_keys)
        self._per_block = tiling.block_sizes[1] // tiling.streamed
        total: Operand = b.size(ceil_div(tiling.lengths[1], tiling.streamed), "steps")
        if self._lists:
            self._row = place.batch, head, place.first // tiling.block_sizes[0]
            self._partial = b.assign("partial", self._count(*self._lists[:2]))
            total = self._partial if self._lists[2] is None else self._partial + self._count(*self._lists[2:])
            total *= self._per_block
        if tiling.splits > 1:
            total = (total + (tiling.splits - 1) - place.split) // tiling.splits
        self.count = b.assign("count", prim.u32(total))
        """How many tiles this block visits."""

    def _count(self, counts: Node, blocks: Node) -> Expr:
        count = prim.u32(load(self.b.pointer(counts), offset_in(self.b, counts, *self._row)))
        return prim.minimum(count, self.b.size(blocks.layout.sizes[-1], "most"))

    def _block(self, blocks: Node, position: Expr, mask: Expr | None) -> Expr:
        return load(self.b.pointer(blocks), offset_in(self.b, blocks, *self._row, position), 1, mask)

    def at(self, step: Expr, exists: Expr | None = None) -> Visit:
        """The tile of a step. One that may lie past the last has a mask."""
        b, tiling = self.b, self.tiling
        step = as_expr(b.let("visit", step * tiling.splits + self.place.split))
        if not self._lists:
            return Visit(b.assign("start", step * tiling.streamed), tiling.op.functions.mask is not ir.TRUE)
        position = as_expr(b.let("position", step // self._per_block))
        is_partial: Expr | bool = True
        if self._lists[2] is None:
            block = self._block(self._lists[1], position, exists)
        else:
            is_partial = b.assign("is_partial", position < self._partial)
            is_full = ~is_partial if exists is None else ~is_partial & exists
            block = self._block(self._lists[1], position, is_partial)
            block += self._block(self._lists[3], position - self._partial, is_full)
        within = step % self._per_block * tiling.streamed if self._per_block > 1 else 0
        start = b.assign("start", prim.u32(block) * tiling.block_sizes[1] + within)
        return Visit(start, tiling.op.functions.mask is not ir.TRUE and is_partial)

    def overhangs(self, visit: Visit) -> Expr | bool:
        """Whether a tile goes past the end of its sequence."""
        tiling, length = self.tiling, self.tiling.lengths[1]
        if quotient(length, tiling.block_sizes[1] if self._lists else tiling.streamed) is not None:
            return False
        return visit.first + tiling.streamed > self.b.size(length, "length")
