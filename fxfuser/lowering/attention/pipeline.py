"""What moves an attention kernel's tiles to the tensor cores. Each kind of GPU has a subclass."""

import abc
import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from fxfuser.core.sizes import static
from fxfuser.language.hopper import SLAB, WARP_ROWS
from fxfuser.language.primitives import FRAGMENT_WIDTH, QUAD, WARP
from fxfuser.lowering.attention.tiles import Tile, Tiling
from fxfuser.lowering.attention.walk import Place, Visit, Walk, offset_in
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Accumulator, Expr, Operand, all_of, load, prim
from fxfuser.partition.graph import Node

THREADS_PER_ROW = SLAB // FRAGMENT_WIDTH


class Step(NamedTuple):
    """A streamed tile that has arrived in shared memory."""

    stage: Expr
    visit: Visit
    overhangs: Expr | bool


class Pipeline(abc.ABC):
    """Products are laid out as `wgmma` has its sums: a thread has two rows, and pairs of columns that lie 8 apart."""

    def __init__(self, b: KernelBuilder, tiling: Tiling, place: Place) -> None:
        self.b, self.tiling, self.place = b, tiling, place
        self.thread = b.assign("thread", prim.thread_id())
        self.lane = b.assign("lane", self.thread % WARP)
        self.warp_row = b.assign("warp_row", self.thread // WARP * WARP_ROWS)
        self.shared = {name: b.shared(buffer) for name, buffer in tiling.buffers.items()}

    @abc.abstractmethod
    def multiplying(self) -> AbstractContextManager[None]:
        """Opens the part that the multiplying threads run."""

    @abc.abstractmethod
    def steps(self, walk: Walk, head: Expr) -> AbstractContextManager[Step]:
        """Opens the loop over the streamed tiles for one head of queries."""

    @abc.abstractmethod
    def product(self, name: str, resident: Tile, streamed: Tile, stage: Expr) -> Expr:
        """Starts to multiply each of a warp's resident rows by each streamed row."""

    @abc.abstractmethod
    def add_weighted(self, sums: Accumulator, weights: Expr, streamed: Tile, stage: Expr) -> None:
        """Starts to add the streamed rows to `sums`, with 16-bit weights that are laid out as a product is."""

    def ready(self, product: Expr) -> Expr:
        """Waits until a product can be read."""
        return product

    def settle(self, *sums: Accumulator) -> None:  # noqa: B027
        """Waits until `sums` can be read, if adding to them is asynchronous."""

    @abc.abstractmethod
    def _stage_result(self, staging: Expr, tile: Tile, result: Expr) -> None:
        """Puts each warp's rows of a result in shared memory, where the same warp can then read them."""

    @contextlib.contextmanager
    def query_heads(self) -> Iterator[Expr]:
        """Gives the block's head of queries. A block that owns keys opens a loop over those that share them."""
        group = self.tiling.group
        if not self.tiling.op.owns_keys or group == 1:
            yield self.place.head
            return
        with self.b.loop("member", 0, group) as member:
            yield self.b.assign("query_head", self.place.head * group + prim.u32(member))

    def streamed_head(self, head: Expr) -> Expr:
        """The head of the streamed tensors, for that head of queries."""
        return head if self.tiling.op.owns_keys else head // self.tiling.group

    def rows(self) -> Expr:
        """The two rows of the block's tile that this thread has of each product."""
        return self.warp_row + prim.unroll(2) * 8 + self.lane // QUAD

    def columns(self, count: int) -> Expr:
        """This thread's columns of a product that has that many."""
        element = prim.vector(count // QUAD)
        return element // 2 * 8 + element % 2 + self.lane % QUAD * 2

    def store(self, tensor: Node, result: Expr, columns: int) -> None:
        """Stores the block's rows of a 16-bit result, through shared memory so as to write whole lines."""
        b, tiling, place = self.b, self.tiling, self.place
        staging, tile = next(iter(self.shared.values())), Tile("result", tensor, tiling.owned, tiling.owned, columns)
        self._stage_result(staging, tile, result)
        at_once, across = WARP // THREADS_PER_ROW, columns // SLAB
        piece = b.assign("piece", prim.unroll(WARP_ROWS // at_once * across))
        row = b.assign("out_row", self.warp_row + piece // across * at_once + self.lane // THREADS_PER_ROW)
        start = piece % across * SLAB if across > 1 else 0
        column = b.assign("out_column", start + self.lane % THREADS_PER_ROW * FRAGMENT_WIDTH)
        values = load(staging, tile.index_of(row, column), FRAGMENT_WIDTH)
        index = offset_in(b, tensor, place.batch, place.head, place.first + row) + prim.u64(column)
        live = self.within(tensor, place.first + row, column, columns)
        b.store(b.pointer(tensor, FRAGMENT_WIDTH), index, values, FRAGMENT_WIDTH, live)

    def within(self, tensor: Node, row: Operand, column: Expr, columns: int) -> Expr | None:
        """A mask for the elements of a tile that `tensor` has."""
        *_, length, size = tensor.layout.sizes
        has_row = prim.u32(row) if isinstance(row, int) else row
        return all_of([has_row < self.b.size(length, "length"), column < static(size) if size != columns else None])
