"""How the rows and columns of a loop nest are divided among blocks and threads.

For example, 4,096 bfloat16 rows of 512 get blocks of 128 threads, with 16 threads per row and so 8 rows in a block.
A thread takes 4 vectors of 8 elements. One iteration thus covers 16 * 4 * 8 = 512 columns, which is the whole row.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fxfuser.core.sizes import Size, ceil_div
from fxfuser.language.primitives import WARP
from fxfuser.lowering import ir
from fxfuser.lowering.ir.index import Var
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.loops.vectors import Vector
from fxfuser.lowering.schedules.base import divided_up


class Fragment(NamedTuple):
    """What a thread holds in one iteration along the columns: `unroll` vectors."""

    vector: Vector
    unroll: int


@dataclass(frozen=True)
class Tiling:
    """A block is `threads_across_rows` by `threads_per_row` threads, and takes a tile of `rows_per_block` rows."""

    rows: Size
    threads_across_rows: int
    threads_per_row: int
    row_vector: Vector
    """The adjacent rows that one thread takes."""
    fragments: Mapping[Var, Fragment]
    rows_are_adjacent: bool
    """Whether vectors, and neighbouring threads, run from row to row, as in a column reduction."""
    splits: Size = 1
    """How many blocks share a row."""
    cluster: int = 1
    """Equal to `splits` if those blocks form a cluster, in which they can read a reduction back."""
    held: tuple[ir.Value, ...] = ()
    """The loads, and the `cat`s of loads, that stay in shared memory for the later passes."""

    @property
    def threads(self) -> int:
        return self.threads_across_rows * self.threads_per_row

    @property
    def rows_per_block(self) -> int:
        return self.threads_across_rows * self.row_vector.width

    @property
    def block_tiles(self) -> Size:
        return ceil_div(self.rows, self.rows_per_block)

    @property
    def threads_in_warp(self) -> int:
        """How many of a row's threads are in one warp."""
        return min(self.threads_per_row, max(1, WARP // self.threads_across_rows) if self.rows_are_adjacent else WARP)

    @property
    def warps_per_row(self) -> int:
        return self.threads_per_row // self.threads_in_warp

    def column_width(self, column: Var) -> int:
        """How many adjacent columns are in one vector."""
        return 1 if self.rows_are_adjacent else self.fragments[column].vector.width

    def step(self, column: Var) -> int:
        """How many columns a block covers in one iteration."""
        return self.threads_per_row * self.fragments[column].unroll * self.column_width(column)

    def most_iterations(self, column: Var, sizes: SizeClass) -> int | None:
        """The most iterations that a pass along `column` takes, or None if its length has no bound."""
        stride = self.step(column) * (self.splits if isinstance(self.splits, int) else 1)
        if self.splits == ceil_div(column.extent, self.step(column)):
            return 1
        longest = sizes.highest(column.extent)
        if longest is not None and self.fragments[column].vector.anchor is not None:
            longest -= longest % self.column_width(column)  # What fills no vector is peeled off.
        return None if longest is None else max(1, divided_up(longest, stride))

    def is_in_registers(self, column: Var, sizes: SizeClass) -> bool:
        """Whether one block holds all of a row, so that a further pass costs only its arithmetic."""
        return self.splits == 1 and self.most_iterations(column, sizes) == 1
