"""The primitives of sm_90a: warpgroup roles, mbarriers, TMA copies and `wgmma`.

They need a kernel that `has_warpgroups`. A *warpgroup* is four neighbouring warps. In such a kernel only the threads
of a warpgroup must agree on an `if` or a loop, so each warpgroup can have a role of its own:

    if warpgroup_id() == 0:  # the producer
        is_leader = elect_one() & (thread < 32)
        for step in range(steps):
            wait_for_phase(empty, stage, phase ^ 1)
            warpgroup_barrier()
            expect_bytes(full, stage, 16384, is_leader)
            tma_load(tiles, stage * 8192, x_map, full, stage, is_leader, row, column)
    else:  # a consumer
        ...

TMA and `wgmma` work on *swizzled tiles* in shared memory. A tile starts at a multiple of 1024 bytes, and has rows of
128. The 16-byte piece `c` of row `r` lies in place `c ^ (r % 8)` of that row. Both reach shared memory through the
*async proxy*, which sees a thread's own stores only after `fence_async_proxy`.
"""

from dataclasses import dataclass

from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import (
    FRAGMENT_WIDTH,
    LINE_BYTES,
    QUAD,
    WARP,
    FragmentType,
    Number,
    Operand,
    PointerType,
    access_type,
    literal_value,
    primitive,
    require,
)

CAPABILITY = (9, 0)
"""The one architecture that has these instructions."""
WARPGROUP = 4 * WARP
SWIZZLE_ROWS = 8
TILE_ALIGNMENT = SWIZZLE_ROWS * LINE_BYTES
TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64
MBARRIER_BYTES = 8
SLAB = 64
"""The rows of one `wgmma` instruction's result, and the 16-bit elements in a row of a swizzled tile."""
WARP_ROWS = 16
"""The rows of that result which one warp holds."""
STORED_COLUMNS = QUAD * FRAGMENT_WIDTH
"""One `stmatrix` stores eight rows of this many columns."""
WGMMA_DEPTH = 16
"""How many products one `wgmma` instruction adds to each sum."""
MOST_WGMMA_COLUMNS = 256
MOST_BOX_ROWS = 256

_ONE_CONDITION = FragmentType(DType.boolean)


@dataclass(frozen=True)
class TensorMapType:
    """A tensor map, passed by value as parameter `position`. It tells TMA a tensor's address, sizes and strides.

    One copy moves a *box*: `rows` rows of 128 bytes along the last two of its `rank` dimensions.
    """

    dtype: DType
    rank: int
    rows: int
    position: int
    writable: bool = False

    @property
    def columns(self) -> int:
        return LINE_BYTES // self.dtype.itemsize


def _require_single_integers(*operands: Operand) -> None:
    for operand in operands:
        is_single = isinstance(operand, Number) or operand == FragmentType(operand.dtype)
        require(is_single and operand.dtype.is_integer, f"expected one integer, got {operand}")


def _require_mbarrier(barriers: PointerType, index: Operand, mask: FragmentType | None) -> None:
    require(isinstance(barriers, PointerType) and barriers.holds_mbarriers, f"expected mbarriers, got {barriers}")
    require(mask in (None, _ONE_CONDITION), f"expected one boolean, got {mask}")
    _require_single_integers(index)


def _require_tile(buffer: PointerType, index: Operand) -> None:
    access_type(buffer, index, None, None)
    require(buffer.shared, "expected a tile in shared memory")
    _require_single_integers(index)


def _require_box(
    buffer: PointerType, index: Operand, tensor: TensorMapType, mask: FragmentType, coordinates: tuple[Operand, ...]
) -> None:
    _require_tile(buffer, index)
    require(isinstance(tensor, TensorMapType) and tensor.dtype is buffer.dtype, f"expected a map of {buffer.dtype}")
    require(mask == _ONE_CONDITION, f"expected one boolean, got {mask}")
    require(len(coordinates) == tensor.rank, f"expected {tensor.rank} coordinates, got {len(coordinates)}")
    _require_single_integers(*coordinates)


@primitive
def warpgroup_id() -> FragmentType:
    """This warpgroup's number in its block."""
    return FragmentType(DType.u32)


@primitive
def elect_one() -> FragmentType:
    """True in one thread of each warp. Under a mask made from it, a TMA copy is one instruction and not a loop."""
    return _ONE_CONDITION


@primitive
def shrink_registers(count: Number) -> None:
    """Gives back all but `count` registers of each thread of this warpgroup (`setmaxnreg.dec`)."""
    require(literal_value(count) % 8 == 0 and 24 <= literal_value(count) <= 256, f"cannot have {count} registers")


@primitive
def grow_registers(count: Number) -> None:
    """Waits until each thread of this warpgroup has `count` registers, which others have given back."""
    shrink_registers(count)


@primitive
def warp_barrier() -> None:
    """Waits for the warp, and orders its threads' accesses."""


@primitive
def warpgroup_barrier() -> None:
    """Waits for the warpgroup, and orders its threads' accesses."""


@primitive
def mbarriers(count: Number, arrivals: Number, first_byte: Number) -> PointerType:
    """Makes `count` mbarriers in dynamic shared memory. A barrier of all that use them must follow.

    An mbarrier goes through *phases* 0, 1, 2 and so on. One ends once `arrivals` threads have arrived, and all the
    bytes that they expect have come.
    """
    require(0 < literal_value(count) <= WARP and literal_value(arrivals) > 0, f"cannot make {count} mbarriers")
    require(literal_value(first_byte) % MBARRIER_BYTES == 0, "mbarriers must be aligned")
    return PointerType(DType.u64, writable=True, shared=True, holds_mbarriers=True)


@primitive
def arrive(barriers: PointerType, index: Operand, mask: FragmentType, peer: FragmentType | None = None) -> None:
    """Has each thread of `mask` arrive at an mbarrier: its own block's, or that of its cluster's block `peer`.

    Whoever waits for that phase sees what the thread did before, and the end of what it has waited for.
    """
    _require_mbarrier(barriers, index, mask)
    require(peer in (None, FragmentType(DType.u32)), f"expected one u32, got {peer}")


@primitive
def expect_bytes(barriers: PointerType, index: Operand, count: Number, mask: FragmentType) -> None:
    """Arrives as `arrive` does, and has the phase wait for `count` more bytes from TMA loads."""
    _require_mbarrier(barriers, index, mask)
    literal_value(count)


@primitive
def wait_for_phase(barriers: PointerType, index: Operand, parity: Operand, mask: FragmentType | None = None) -> None:
    """Waits while an mbarrier is in a phase of that parity. So a wait for parity 1 passes on a new mbarrier.

    A mask splits the warp, which makes the TMA copies after it slow to start.
    """
    _require_mbarrier(barriers, index, mask)
    _require_single_integers(parity)


@primitive
def tma_load(
    buffer: PointerType,
    index: Operand,
    tensor: TensorMapType,
    barriers: PointerType,
    slot: Operand,
    mask: FragmentType,
    *coordinates: Operand,
) -> None:
    """Has each thread of `mask` start to copy the box at `coordinates` to the swizzled tile at `index`.

    The outermost coordinate comes first. What lies outside the tensor reads zero. All the box's bytes count towards the
    mbarrier at `slot`, and the tile is there for those that have waited for its phase.
    """
    _require_box(buffer, index, tensor, mask, coordinates)
    _require_mbarrier(barriers, slot, mask)


@primitive
def tma_multicast(
    blocks: Number,
    buffer: PointerType,
    index: Operand,
    tensor: TensorMapType,
    barriers: PointerType,
    slot: Operand,
    mask: FragmentType,
    *coordinates: Operand,
) -> None:
    """Copies as `tma_load` does, from one read, to that tile and mbarrier in the cluster's first `blocks` blocks."""
    require(literal_value(blocks) > 1, "a multicast goes to several blocks")
    tma_load(buffer, index, tensor, barriers, slot, mask, *coordinates)


@primitive
def tma_store(
    buffer: PointerType, index: Operand, tensor: TensorMapType, mask: FragmentType, *coordinates: Operand
) -> None:
    """Has each thread of `mask` start to copy the swizzled tile at `index` to the box at `coordinates`.

    What lies outside the tensor is dropped. The tile is in use until that thread's `wait_for_tma_stores`, and the box
    until the kernel's end.
    """
    _require_box(buffer, index, tensor, mask, coordinates)
    require(tensor.writable, "the tensor map is read-only")


@primitive
def wait_for_tma_stores(pending: Number) -> None:
    """Waits until all but this thread's `pending` latest TMA stores have read their tiles."""
    literal_value(pending)


@primitive
def fence_async_proxy() -> None:
    """Lets TMA and `wgmma` see this thread's earlier stores to shared memory. Another thread's need a barrier too."""


@primitive
def store_fragments(buffer: PointerType, index: FragmentType, value: FragmentType, mask: Operand | None = None) -> None:
    """Stores what `load_fragments` would load (`stmatrix`): the next eight elements of `value` for each `index`.

    The threads of a warp must agree on `mask`.
    """
    stored = access_type(buffer, index, Number(DType.i64, FRAGMENT_WIDTH), mask)
    require(buffer.shared and buffer.dtype.bits == 16, "expected 16-bit elements in shared memory")
    require(not isinstance(mask, FragmentType) or mask.width == 1, "a mask cannot cut a vector")
    is_whole = value.width % FRAGMENT_WIDTH == 0 and value.unroll * value.width == stored.unroll * FRAGMENT_WIDTH
    require(value.dtype is buffer.dtype and is_whole, f"cannot store {value} as {stored}")


def _require_sums(sums: FragmentType, b: PointerType, b_index: Operand, b_major: str) -> None:
    _require_tile(b, b_index)
    require(b.dtype.is_half and b_major in ("k", "n"), f"cannot multiply by {b.dtype} whose rows run along {b_major}")
    is_whole = sums.unroll % 2 == 0 and sums.width % 2 == 0 and QUAD * sums.width <= MOST_WGMMA_COLUMNS
    require(sums.dtype is DType.f32 and is_whole, f"cannot accumulate in {sums}")


@primitive
def wgmma(
    sums: FragmentType, a: PointerType, a_index: Operand, a_major: str, b: PointerType, b_index: Operand, b_major: str
) -> FragmentType:
    """Has the warpgroup start to add `a[m, k] * b[n, k]` to `sums[m, n]`, for 64 values of `k`.

    In thread `t` of quad `q` of warp `w`, vector `v` of `sums` is in row `v // 2 * 64 + w * 16 + v % 2 * 8 + q`, and
    its element `e` in column `e // 2 * 8 + t * 2 + e % 2`. An operand whose major is "k" is one swizzled tile, with a
    row for each `m` or `n`. With "m" or "n" it is a run of tiles, each with a row of 64 `m` or `n` for each `k`.

    The result can go only to another `wgmma` or to `wait_for_wgmma`. Until that wait, the tiles are in use.
    """
    _require_sums(sums, b, b_index, b_major)
    _require_tile(a, a_index)
    require(a.dtype is b.dtype and a_major in ("k", "m"), f"cannot multiply {a.dtype} whose rows run along {a_major}")
    return sums


@primitive
def wgmma_from_registers(
    sums: FragmentType, a: FragmentType, b: PointerType, b_index: Operand, b_major: str
) -> FragmentType:
    """Starts a `wgmma` whose `a` is laid out as sums are, with 16, 32, 48 or 64 values of `k` as its columns."""
    _require_sums(sums, b, b_index, b_major)
    is_whole = QUAD * a.width % WGMMA_DEPTH == 0 and QUAD * a.width <= SLAB
    require(a.dtype is b.dtype and a.unroll == sums.unroll and is_whole, f"{a} does not fit {sums} and {b.dtype}")
    return sums


@primitive
def wait_for_wgmma(pending: Number, sums: FragmentType | None = None) -> FragmentType | None:
    """Waits for all but the warpgroup's `pending` latest `wgmma` calls. Gives `sums`, which must be done, to read."""
    literal_value(pending)
    require(sums is None or sums.dtype is DType.f32, f"expected sums, got {sums}")
    return sums
