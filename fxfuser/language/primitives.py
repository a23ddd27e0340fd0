"""The kernel language: every primitive, with the types that it takes and returns.

A kernel value is a *fragment*: the registers of each thread, as `unroll` vectors of `width` elements. A vector's
elements are adjacent in memory, so that one access moves them. Fragments broadcast as NumPy arrays do, and a Python
number takes the type of the fragment that it meets. With 128 threads,

    load(x, (unroll(2) * 128 + thread_id()) * 4, 4)

gives each thread an `f32[2x4]`: two vectors of four elements, 512 elements apart.

Each function here is a primitive's typing rule, and its docstring says what the primitive does. A primitive has a
lowering in `runtime/gpu/intrinsics/`, and an implementation in `runtime/emulator/`. Both follow these rules, so the
emulator refuses what Numba would. Those that only sm_90a has are in `hopper.py`.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fxfuser.language.dtypes import DType
from fxfuser.language.target import Capability

WARP = 32
MOST_ARGUMENTS = 30
"""Python passes more than these through a list, in which Numba loses the values of literals."""
VECTOR_BYTES = 16
SECTOR_BYTES = 32
"""The least that moves between memory and the caches."""
LINE_BYTES = 128
"""The size of a cache line, and of one row across all the banks of shared memory."""
PORTABLE_CLUSTER = 8
"""The most blocks that a cluster can have on every GPU with clusters."""
QUAD = 4
"""How many neighbouring threads share a row of a tensor core's operand."""
FRAGMENT_WIDTH = 8
"""The elements of each vector that `load_fragments` gives."""
NO_KEY = 0xFFFFFFFF
"""Marks a slot that no key has asked for with `claim`."""
MOST_NIBBLE_ZERO = 16
"""The largest magnitude of a zero point that `widen_nibbles` takes."""


@dataclass(frozen=True)
class FragmentType:
    """The type of a value in registers: each thread holds `unroll` vectors of `width` elements."""

    dtype: DType
    unroll: int = 1
    width: int = 1

    def __str__(self) -> str:
        return f"{self.dtype}[{self.unroll}x{self.width}]"


@dataclass(frozen=True)
class PointerType:
    """The type of a pointer to global or shared memory.

    `aligned` promises a 16-byte boundary. Without it, a vector moves one element at a time. `aliased` says that the
    kernel may write the same memory through another pointer, though each element only in the thread that reads it.
    It is also set where the kernel ahead may still be writing.
    """

    dtype: DType
    writable: bool = False
    aligned: bool = True
    shared: bool = False
    aliased: bool = False
    holds_mbarriers: bool = False

    def vector_bytes(self, width: int) -> int:
        """The size of the single accesses that move `width` adjacent elements."""
        return min(VECTOR_BYTES, self.dtype.itemsize * (width if self.aligned else 1))


@dataclass(frozen=True)
class Number:
    """A literal, a loop counter or a parameter. `value` is known for an integer written in the source."""

    dtype: DType
    value: int | None = None


@dataclass(frozen=True)
class TableType:
    """An array of pointers or integers, passed by value as parameter `position`."""

    entry: PointerType | Number
    length: int
    position: int


Operand = FragmentType | Number
Rule = Callable[..., FragmentType | PointerType | Number | None]

RULES: dict[str, Rule] = {}
"""Each primitive's typing rule, which gives the type of its result, or raises `TypeError`."""
CONSTANTS = {"inf": math.inf, "nan": math.nan}
OPERATORS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for name in (
        *("add", "sub", "mul", "truediv", "floordiv", "mod", "neg"),
        *("and_", "or_", "xor", "invert", "lshift", "rshift"),
        *("lt", "le", "gt", "ge", "eq", "ne"),
    )
}
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
ASSOCIATIVE = {**COMBINERS, "logsumexp": "logaddexp"}
"""The kinds of reductions and scans. Only `COMBINERS` have atomics."""
# Philox's multipliers, the steps of its key, and its rounds.
PHILOX = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
MATH = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("floor", "ceil", "trunc", "rint"),
    *("erfinv", "normcdfinv"),
)

_FLOATS = ("float",)
_INTEGERS = ("int", "uint")
_NUMBERS = _FLOATS + _INTEGERS
_BITS = (*_INTEGERS, "bool")
_ANY = (*_NUMBERS, "bool")

# Arity and accepted kinds. On 16-bit floats each computes in f32 and rounds once, as eager does.
ELEMENTWISE: dict[str, tuple[int, tuple[str, ...]]] = {
    **dict.fromkeys(("add", "sub", "mul"), (2, _NUMBERS)),
    **dict.fromkeys(("neg", "absolute"), (1, _NUMBERS)),
    **dict.fromkeys(("floordiv", "mod"), (2, ("uint",))),
    **dict.fromkeys(("and_", "or_", "xor"), (2, _BITS)),
    **dict.fromkeys(("lshift", "rshift", "div_trunc"), (2, _INTEGERS)),
    **dict.fromkeys((*COMPARISONS, "maximum", "minimum"), (2, _ANY)),
    **dict.fromkeys(("truediv", "atan2", "copysign", "logaddexp"), (2, _FLOATS)),
    **dict.fromkeys(("fmod", "power"), (2, _NUMBERS)),
    **dict.fromkeys((*MATH, "fast_exp", "fast_sigmoid"), (1, _FLOATS)),
    "fast_exp2": (1, _FLOATS),  # One instruction in float32, which flushes a subnormal result to zero.
    "invert": (1, _BITS),
    "fma": (3, _FLOATS),
}


def require(condition: object, problem: str) -> None:
    """Refuses a primitive's arguments unless `condition` holds."""
    if not condition:
        raise TypeError(problem)


def literal_value(number: object) -> int:
    """The value of an integer that is written in the source."""
    if not isinstance(number, Number) or number.value is None:
        raise TypeError(f"expected an integer literal, got {number}")
    return number.value


def broadcast(dtype: DType, *operands: Operand) -> FragmentType:
    """The type of `dtype` elements in the shape that the operands broadcast to."""
    fragments = [operand for operand in operands if isinstance(operand, FragmentType)]
    result = FragmentType(
        dtype, max((f.unroll for f in fragments), default=1), max((f.width for f in fragments), default=1)
    )
    fits = all(f.unroll in (1, result.unroll) and f.width in (1, result.width) for f in fragments)
    require(fits, f"fragments do not broadcast: {', '.join(map(str, fragments)) if not fits else ''}")
    return result


def common_dtype(*operands: Operand) -> DType:
    """The one element type of the fragments among `operands`. They never promote, and numbers take their type."""
    dtypes = {operand.dtype for operand in operands if isinstance(operand, FragmentType)}
    require(len(dtypes) == 1, f"expected fragments of one type, got {sorted(map(str, dtypes))}")
    (dtype,) = dtypes
    require(dtype.is_float or not any(o.dtype.is_float for o in operands), f"a float does not fit {dtype}")
    return dtype


def _elementwise(name: str, *operands: Operand) -> FragmentType:
    arity, kinds = ELEMENTWISE[name]
    require(len(operands) == arity, f"{name} takes {arity} operands")
    dtype = common_dtype(*operands)
    require(dtype.kind in kinds, f"{name} is not defined for {dtype}")
    return broadcast(DType.boolean if name in COMPARISONS else dtype, *operands)


RULES.update({name: functools.partial(_elementwise, name) for name in ELEMENTWISE})
RULES.update({dtype.name: functools.partial(broadcast, dtype) for dtype in DType})


def primitive(rule: Rule) -> Rule:
    """Registers a function as the typing rule of the primitive of its name."""
    RULES[rule.__name__] = rule
    return rule


def access_type(pointer: PointerType, index: Operand, width: Number | None, mask: Operand | None) -> FragmentType:
    """The type of the elements that a load or store moves."""
    require(isinstance(pointer, PointerType) and not pointer.holds_mbarriers, f"expected a pointer, got {pointer}")
    require(index.dtype.is_integer, f"an index must be an integer, got {index}")
    require(mask is None or mask.dtype is DType.boolean, f"a mask must be boolean, got {mask}")
    count = 1 if width is None else literal_value(width)
    require(count & (count - 1) == 0, f"a width must be a power of two, got {count}")
    require(count == 1 or broadcast(index.dtype, index).width == 1, "a vector access takes one index for each vector")
    return broadcast(pointer.dtype, index, FragmentType(pointer.dtype, 1, count), mask or index)


@primitive
def thread_id() -> FragmentType:
    """This thread's number in its block."""
    return FragmentType(DType.u32)


@primitive
def block_id() -> FragmentType:
    """This block's number in the grid."""
    return FragmentType(DType.u32)


@primitive
def vector(count: Number) -> FragmentType:
    """One vector, whose elements are 0, 1, ..., `count - 1`."""
    return FragmentType(DType.u32, 1, literal_value(count))


@primitive
def unroll(count: Number) -> FragmentType:
    """`count` vectors of one element each: 0, 1, ..., `count - 1`."""
    return FragmentType(DType.u32, literal_value(count), 1)


@primitive
def spread(value: FragmentType, unroll: Number, width: Number) -> FragmentType:
    """Broadcasts `value` to `unroll` vectors of `width` elements."""
    return broadcast(value.dtype, value, FragmentType(value.dtype, literal_value(unroll), literal_value(width)))


@primitive
def window(low: FragmentType, high: FragmentType, start: FragmentType) -> FragmentType:
    """Joins each vector of `low` to that of `high`, and takes `width` elements from position `start % width` on."""
    require(
        low == high and start.dtype.kind == "uint" and start == FragmentType(start.dtype), "expected two like fragments"
    )
    require(low.width & (low.width - 1) == 0 and low.width * low.dtype.itemsize >= 4, f"cannot shift {low}")
    return low


@primitive
def pick(*arguments: Operand) -> FragmentType:
    """Takes fragments and then positions. Joins the fragments' vectors end to end, and gives the elements there."""
    require(len(arguments) <= MOST_ARGUMENTS, f"a call takes {MOST_ARGUMENTS} arguments at most")
    pieces = [argument for argument in arguments if isinstance(argument, FragmentType)]
    positions = [literal_value(argument) for argument in arguments[len(pieces) :]]
    width = sum(piece.width for piece in pieces)
    require(positions and all(0 <= at < width for at in positions), f"cannot pick {positions} of {width} elements")
    shape = broadcast(common_dtype(*pieces), *(replace(piece, width=1) for piece in pieces))
    return replace(shape, width=len(positions))


@primitive
def where(condition: FragmentType, chosen: Operand, otherwise: Operand) -> FragmentType:
    """Selects `chosen` where `condition` holds, and `otherwise` elsewhere."""
    require(condition.dtype is DType.boolean, f"a condition must be boolean, got {condition}")
    return broadcast(common_dtype(chosen, otherwise), condition, chosen, otherwise)


@primitive
def bitcast(value: FragmentType, dtype: str) -> FragmentType:
    """Reads the bits of `value` as another type of the same size."""
    require(DType[dtype].bits == value.dtype.bits, f"{value.dtype} and {dtype} differ in width")
    require(DType.boolean not in (DType[dtype], value.dtype), "booleans have no bit pattern")
    return replace(value, dtype=DType[dtype])


@primitive
def load(
    pointer: PointerType, index: Operand, width: Number | None = None, mask: Operand | None = None
) -> FragmentType:
    """Loads `width` adjacent elements from each index. A masked-off element touches nothing and reads zero."""
    return access_type(pointer, index, width, mask)


@primitive
def prefetch(pointer: PointerType, index: Operand, mask: Operand | None = None) -> None:
    """Starts to bring the memory around each index into the L2 cache, and does not wait for it."""
    access_type(pointer, index, None, mask)
    require(not pointer.shared, "expected global memory")


@primitive
def store(
    pointer: PointerType, index: Operand, value: FragmentType, width: Number | None = None, mask: Operand | None = None
) -> None:
    """Stores `width` adjacent elements at each index. A masked-off element touches nothing."""
    access = access_type(pointer, index, width, mask)
    require(pointer.writable, "the pointer is read-only")
    require(common_dtype(access, value) and broadcast(access.dtype, access, value) == access, f"cannot store {value}")


def has_vector_atomics(kind: str, dtype: DType, capability: Capability) -> bool:
    """Whether one instruction scatters a whole vector to global memory. If not, each element takes its own."""
    return kind == "sum" and dtype is DType.f32 and capability >= (9, 0)


@primitive
def scatter(
    kind: str,
    pointer: PointerType,
    index: Operand,
    value: FragmentType,
    width: Number | None = None,
    mask: Operand | None = None,
) -> None:
    """Stores to places that other threads may hit too. With "assign" any one wins; the other kinds are atomic."""
    access = access_type(pointer, index, width, mask)
    require(pointer.writable, "the pointer is read-only")
    require(kind == "assign" or (kind in COMBINERS and access.dtype.bits >= 32), f"cannot {kind} {access.dtype}")
    broadcast(common_dtype(access, value), access, value)


@primitive
def claim(
    owners: PointerType, askers: PointerType, slot: FragmentType, key: FragmentType, mask: FragmentType
) -> FragmentType:
    """Tells whether a slot of a block's cache belongs to `key`. False where masked off.

    A slot goes, for good, to the first key that two different warps ask for in a row. Each slot has its owner in
    `owners`, and the last request in `askers`, as `key * 32 + warp` in 32 bits. Both start as `NO_KEY`.
    """
    require(owners == askers and owners.shared and owners.dtype is DType.u32, "expected two shared buffers of u32")
    require(access_type(owners, slot, None, mask) == key and key.width == 1, f"expected a key for each slot, got {key}")
    return replace(key, dtype=DType.boolean)


@primitive
def most_in_warp(count: FragmentType) -> Number:
    """A number that is at least the `count` of every thread in the warp, as the end of a loop.

    So the loop's body must mask off the iterations that a thread has no need of, and cannot hold a barrier.
    """
    require(count == FragmentType(count.dtype) and count.dtype.kind == "uint", f"expected one count, got {count}")
    return Number(DType.i64)


@primitive
def uniform(value: FragmentType) -> Number:
    """An integer that all the threads of a block share, as a number that can bound a loop which holds barriers.

    In a kernel with warpgroups, only those of a warpgroup must share it.
    """
    require(value == FragmentType(value.dtype) and value.dtype.is_integer, f"expected one integer, got {value}")
    return Number(DType.i64)


@primitive
def entry(table: TableType, position: FragmentType) -> FragmentType | PointerType:
    """Reads one entry of a table. The threads of a block must all ask for the same."""
    require(isinstance(table, TableType) and position == FragmentType(DType.u32), "expected a table and one u32")
    return table.entry if isinstance(table.entry, PointerType) else FragmentType(table.entry.dtype)


@primitive
def random_bits(seed: FragmentType, stream: Number, index: Operand, width: Number | None = None) -> FragmentType:
    """Draws random words, as if loaded from an endless array: Philox 4x32-10, keyed by `seed`."""
    require(seed == FragmentType(DType.i64), f"expected one i64 as the seed, got {seed}")
    literal_value(stream)
    return access_type(PointerType(DType.u32), index, width, None)


@primitive
def check_index(index: FragmentType, size: Number, mask: Operand | None = None) -> FragmentType:
    """Returns `index`, and fails the launch if an element that is not masked off lies outside `[0, size)`."""
    require(index.dtype is DType.i64, f"expected i64, got {index}")
    return broadcast(index.dtype, index, mask or index)


@primitive
def shared(dtype: str, count: Number, first_byte: Number | None = None) -> PointerType:
    """Declares an uninitialised buffer of shared memory. With `first_byte`, it lies there in dynamic shared memory."""
    literal_value(count)
    require(literal_value(first_byte or Number(DType.i64, 0)) % VECTOR_BYTES == 0, "shared memory must be aligned")
    return PointerType(DType[dtype], writable=True, shared=True)


@primitive
def barrier() -> None:
    """Waits for the block, and orders its threads' accesses."""


@primitive
def wait_for_previous_kernel() -> None:
    """Waits until the kernel ahead in the stream has ended, and then lets the next one start (`griddepcontrol`).

    Before this, a kernel that `starts_early` may touch global memory only by `prefetch`.
    """


@primitive
def wait_for_cluster_start() -> None:
    """Waits until all the blocks of the cluster have started, as they must have before a `send`.

    It orders no accesses, and so costs no fence.
    """


@primitive
def cluster_barrier() -> None:
    """Waits for all the blocks of the cluster, and orders their accesses."""


@primitive
def send(buffer: PointerType, peer: FragmentType, index: Operand, value: FragmentType, mask: FragmentType) -> None:
    """Stores the vectors of `value` to the shared memory of the cluster's block number `peer`."""
    require(buffer.shared and peer == FragmentType(DType.u32), "expected shared memory and one u32")
    access = access_type(buffer, index, Number(DType.i64, value.width), mask)
    require(access == value and mask.width == 1, f"cannot send {value}")


@primitive
def block_any(condition: FragmentType) -> FragmentType:
    """A barrier that tells each thread whether `condition` holds in any."""
    require(condition == FragmentType(DType.boolean), f"expected one boolean, got {condition}")
    return condition


@primitive
def fence(mask: FragmentType) -> None:
    """Orders accesses across the device, in the threads where `mask` holds.

    Before a ticket it releases what the block did up to its last barrier. After one it acquires what the holders of
    the earlier tickets released, and the next barrier hands that on to the block. It must be in the ticket's thread.
    """
    require(mask == FragmentType(DType.boolean), f"expected one boolean, got {mask}")


@primitive
def take_ticket(pointer: PointerType, index: Operand, tickets: Number, mask: FragmentType) -> FragmentType:
    """Atomically counts 0, 1, ..., `tickets - 1`, and then leaves the counter at zero again."""
    require(
        pointer.writable and access_type(pointer, index, None, mask) == FragmentType(DType.u32), "expected one counter"
    )
    return FragmentType(DType.u32)


@primitive
def all_taken(pointer: PointerType, index: Operand, mask: FragmentType) -> FragmentType:
    """Tells a thread that has taken a ticket whether the last has been taken too. False where masked off."""
    take_ticket(pointer, index, Number(DType.i64), mask)
    return FragmentType(DType.boolean)


@primitive
def wait_until_all_taken(pointer: PointerType, index: Operand, mask: FragmentType) -> None:
    """Waits until the last ticket has been taken.

    All blocks must be known to have started: it would wait for ever for one that has no room to start.
    """
    all_taken(pointer, index, mask)


def mailbox_words(dtype: DType) -> int:
    """The u32 words that one element takes in a mailbox. Each 32 bits travel in one access with their flag."""
    return 2 * max(1, dtype.bits // 32)


@primitive
def post(mailbox: PointerType, index: Operand, value: FragmentType, width: Number, mask: FragmentType) -> None:
    """Posts `width` adjacent elements to other blocks. `index` counts elements, whose words must all be zero before."""
    require(wait_for_post(mailbox, index, value.dtype.name, width, mask) == value, f"cannot post {value}")


@primitive
def wait_for_post(mailbox: PointerType, index: Operand, dtype: str, width: Number, mask: FragmentType) -> FragmentType:
    """Waits until `width` adjacent elements have been posted, and gives them. It orders no other accesses.

    The block that posts them must be known to have started. A masked-off element reads zero.
    """
    require(mailbox == PointerType(DType.u32, writable=True), f"expected a mailbox, got {mailbox}")
    require(access_type(mailbox, index, None, mask) == FragmentType(DType.u32), "expected one index and one boolean")
    return FragmentType(DType[dtype], 1, literal_value(width))


def _combinable(kind: str, value: FragmentType) -> FragmentType:
    require(kind in ASSOCIATIVE, f"unknown reduction {kind!r}")
    return _elementwise(ASSOCIATIVE[kind], value, value)


@primitive
def reduce_unrolled(kind: str, value: FragmentType) -> FragmentType:
    """Reduces a thread's vectors to one, first to last."""
    return replace(_combinable(kind, value), unroll=1)


@primitive
def reduce_vector(kind: str, value: FragmentType) -> FragmentType:
    """Reduces each vector to one element, first to last."""
    return replace(_combinable(kind, value), width=1)


@primitive
def reduce_windows(kind: str, value: FragmentType, width: Number, stride: Number) -> FragmentType:
    """Reduces each `width` neighbouring vectors of a thread to one, starting at every `stride`-th."""
    require(0 < literal_value(width) <= value.unroll and literal_value(stride) > 0, f"{value} has no such windows")
    return replace(_combinable(kind, value), unroll=(value.unroll - literal_value(width)) // literal_value(stride) + 1)


@primitive
def warp_reduce(kind: str, value: FragmentType, threads: Number, stride: Number | None = None) -> FragmentType:
    """Reduces over `threads` threads of a warp, `stride` apart, by shuffles. Each gets the result."""
    span = literal_value(threads) * (literal_value(stride) if stride else 1)
    require(WARP % span == 0, f"{span} threads do not divide a warp")
    return _combinable(kind, value)


def _starts(start: FragmentType, value: FragmentType) -> bool:
    return broadcast(common_dtype(start, value), start, value) == value


@primitive
def scan_vector(kind: str, value: FragmentType, start: FragmentType, step: Number | None = None) -> FragmentType:
    """Combines each element with `start` and all before it in its vector. A `step` of -1 goes from the last."""
    require(start.width == 1 and _starts(start, _combinable(kind, value)), f"cannot start {value} from {start}")
    return value


@primitive
def prefix_unrolled(kind: str, value: FragmentType, start: FragmentType, step: Number | None = None) -> FragmentType:
    """Gives each of a thread's vectors `start`, combined with the vectors before it. A `step` of -1 means after it."""
    require(start.unroll == 1 and _starts(start, _combinable(kind, value)), f"cannot start {value} from {start}")
    return value


@primitive
def warp_scan(kind: str, value: FragmentType, threads: Number, stride: Number | None = None) -> FragmentType:
    """Combines `value` with that of the earlier of `threads` threads of a warp, `stride` apart, up or down."""
    return warp_reduce(kind, value, threads, stride)  # type: ignore[return-value]


@primitive
def from_lane(value: FragmentType, lane: FragmentType) -> FragmentType:
    """Reads `value` from the thread of this warp whose place in it is `lane % 32`."""
    require(lane == FragmentType(DType.u32), f"expected one u32, got {lane}")
    return value


@primitive
def transposed(fragment: FragmentType) -> FragmentType:
    """Transposes each thread's fragment: element `j` of vector `i` becomes element `i` of vector `j`."""
    return FragmentType(fragment.dtype, fragment.width, fragment.unroll)


@primitive
def joined(fragment: FragmentType, count: Number) -> FragmentType:
    """Joins each `count` neighbouring vectors into one."""
    require(fragment.unroll % literal_value(count) == 0, f"cannot join {count} vectors at a time of {fragment}")
    return FragmentType(fragment.dtype, fragment.unroll // literal_value(count), fragment.width * literal_value(count))


@primitive
def repeated(fragment: FragmentType, vectors: Number, elements: Number) -> FragmentType:
    """Repeats each vector that many times, and within it each element."""
    unroll, width = fragment.unroll * literal_value(vectors), fragment.width * literal_value(elements)
    return FragmentType(fragment.dtype, unroll, width)


@primitive
def interleaved(fragment: FragmentType, ways: Number) -> FragmentType:
    """Cuts each eight elements into `ways` runs, and takes an element from each in turn. Four ways undo two."""
    require(
        fragment.dtype.is_half and fragment.width % FRAGMENT_WIDTH == 0,
        f"expected vectors of 16-bit floats, got {fragment}",
    )
    require(literal_value(ways) in (2, 4), f"cannot interleave {ways} ways")
    return fragment


@primitive
def widen(quantized: FragmentType, dtype: str, zero: Number) -> FragmentType:
    """Converts quantized bytes, less `zero`, to 16-bit floats, by bit operations that are faster than a conversion."""
    lowest = -128 if quantized.dtype.kind == "int" else 0
    require(
        quantized.dtype in (DType.i8, DType.u8) and quantized.width % 4 == 0,
        f"expected whole words of bytes, got {quantized}",
    )
    require(DType[dtype].is_half and 0 <= literal_value(zero) - lowest < 256, f"cannot widen to {dtype} around {zero}")
    return replace(quantized, dtype=DType[dtype])


@primitive
def widen_nibbles(quantized: FragmentType, dtype: str, zero: Number, first: str) -> FragmentType:
    """Converts both 4-bit halves of each byte, less `zero`, to 16-bit floats. They are signed if the byte is.

    `first` says which half comes first: "low" or "high". The results of whole words are `interleaved` two ways, which
    takes the fewest instructions. Those of vectors of a single byte are in order.
    """
    require(
        first in ("low", "high") and abs(literal_value(zero)) <= MOST_NIBBLE_ZERO,
        f"cannot widen {first} nibbles around {zero}",
    )
    widen(replace(quantized, width=4) if quantized.width == 1 else quantized, dtype, Number(DType.i64, 0))
    return FragmentType(DType[dtype], quantized.unroll, 2 * quantized.width)


@primitive
def copy_async(
    buffer: PointerType,
    place: Operand,
    source: PointerType,
    index: Operand,
    width: Number,
    live: Operand | None = None,
    mask: Operand | None = None,
) -> None:
    """Starts to copy vectors from global to shared memory: zeros where not `live`, and nothing outside `mask`."""
    written, read = access_type(buffer, place, width, mask), access_type(source, index, width, live)
    require(buffer.shared and not source.shared, "expected a copy from global to shared memory")
    require(broadcast(common_dtype(written, read), written, read) == written, f"cannot copy {read} to {written}")
    require(written.width * written.dtype.itemsize in (4, 8, 16), f"cannot copy {written} in one piece")
    require(all(broadcast(DType.boolean, m).width == 1 for m in (live, mask) if m), "a mask cannot cut a vector")


@primitive
def commit_copies() -> None:
    """Makes one group of the copies that this thread has started since the last."""


@primitive
def wait_for_copies(pending: Number) -> None:
    """Waits for all but this thread's `pending` latest groups. Other threads see them after a barrier."""
    literal_value(pending)


@primitive
def load_fragments(buffer: PointerType, index: FragmentType) -> FragmentType:
    """Loads eight rows of 32 elements for each vector of `index`, as `sparse_mma` takes them (`ldmatrix`).

    Thread `t` of a warp gives the index of element `t // 8 * 8` of row `t % 8`. Each quad gets a row, and its threads
    take pairs of elements in turn.
    """
    require(buffer.shared and buffer.dtype.bits == 16, "expected 16-bit elements in shared memory")
    return access_type(buffer, index, Number(DType.i64, FRAGMENT_WIDTH), None)


@primitive
def load_transposed_fragments(buffer: PointerType, index: FragmentType) -> FragmentType:
    """Loads 32 rows of eight elements for each vector of `index`, transposed: each quad gets a column.

    Thread `t` of a warp gives the index of row `t`.
    """
    return load_fragments(buffer, index)  # type: ignore[return-value]


@primitive
def mma(sums: FragmentType, weights: FragmentType, x: FragmentType) -> FragmentType:
    """Adds to `sums` the product of each of a warp's rows of `weights` with each of its rows of `x`.

    Vector `v` of quad `q` holds row `8 * v + q` of an operand, in any order that both share. In `sums`, a vector goes
    with that of `weights`, and element `e` of a quad's thread `t` with row `e // 2 * 8 + 2 * t + e % 2` of `x`.
    """
    require(common_dtype(weights, x).is_half and weights.unroll % 2 == 0, f"cannot multiply {weights}")
    require(weights.width == x.width and x.width % 4 == 0, f"cannot multiply {weights} by {x}")
    require(sums == FragmentType(DType.f32, weights.unroll, 2 * x.unroll), f"{sums} does not fit {weights} and {x}")
    return sums


@primitive
def sparse_mma(sums: FragmentType, kept: FragmentType, positions: FragmentType, x: FragmentType) -> FragmentType:
    """Adds to `sums` as `mma` does, over 64 columns of 2:4 sparse weights.

    `kept` and `x` come from `load_fragments`. In a quad's thread `t`, `positions` has two bits for each weight that is
    kept in columns `16 * t` to `16 * t + 15`.
    """
    require((kept.width, x.width) == (8, 16), f"cannot multiply {kept} by {x}")
    require(positions == FragmentType(DType.i16, kept.unroll), f"{positions} does not fit {kept}")
    return mma(sums, replace(kept, width=x.width), x)  # type: ignore[return-value]
