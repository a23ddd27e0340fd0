"""The emulator's implementation of each primitive, over all the threads of a batch of blocks at once."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import (
    ASSOCIATIVE,
    COMPARISONS,
    ELEMENTWISE,
    OPERATORS,
    RULES,
    WARP,
    FragmentType,
    Number,
    PointerType,
    TableType,
    common_dtype,
    mailbox_words,
)
from fxfuser.language.semantics import FUNCTIONS, Array, convert, numpy_type, philox
from fxfuser.language.windows import window_totals
from fxfuser.runtime.emulator.memory import Access, Clock, Memory
from fxfuser.runtime.faults import KernelFault, bad_index, out_of_bounds, thread_name


class Fragment:
    """A kernel value, in every thread of a batch of blocks.

    `array` has the axes block, thread, vector and element. The first two have size 1 where the value is uniform.
    """

    def __init__(self, dtype: DType, array: Array) -> None:
        self.array = array
        self.type = FragmentType(dtype, *array.shape[2:])

    def __bool__(self) -> bool:
        raise TypeError("a fragment can be tested only by an `if` statement")


class Table(NamedTuple):
    """A parameter that is an array of pointers or integers."""

    name: str
    type: TableType
    entries: Sequence[Any]


Operand = Fragment | int | float


def _describe(argument: Any) -> Any:
    if isinstance(argument, (Fragment, Memory, Table)):
        return argument.type
    if isinstance(argument, bool):
        return Number(DType.boolean)
    if isinstance(argument, int):
        return Number(DType.i64 if argument < 2**63 else DType.u64, argument)
    return Number(DType.f64) if isinstance(argument, float) else getattr(argument, "type", argument)


def as_array(operand: Operand, dtype: DType) -> Array:
    source = _describe(operand).dtype
    array = operand.array if isinstance(operand, Fragment) else np.full((1, 1, 1, 1), operand, numpy_type(source))
    return convert(array, source, dtype)


def _elementwise(name: str, *operands: Operand) -> Fragment:
    dtype = common_dtype(*map(_describe, operands))
    result = FUNCTIONS[name](*(as_array(operand, dtype.wide) for operand in operands))
    return (
        Fragment(DType.boolean, result) if name in COMPARISONS else Fragment(dtype, convert(result, dtype.wide, dtype))
    )


def _operator(name: str, reflected: bool) -> Callable[..., Fragment]:
    def method(*operands: Operand) -> Fragment:
        ordered = operands[::-1] if reflected else operands
        RULES[name](*map(_describe, ordered))
        return _elementwise(name, *ordered)

    return method


for _name in OPERATORS:
    setattr(Fragment, f"__{_name.rstrip('_')}__", _operator(_name, reflected=False))
    setattr(Fragment, f"__r{_name.rstrip('_')}__", _operator(_name, reflected=True))


class Machine:
    """Runs each primitive in the method of its name, which takes the result's type and then the arguments.

    `blocks` holds the numbers of the blocks that are running: the batch, or those of it that took a branch.
    """

    def __init__(self, clock: Clock, blocks: Array, dynamic_shared_bytes: int) -> None:
        self.clock, self._dynamic_shared_bytes = clock, dynamic_shared_bytes
        self.blocks = blocks
        self._batch_size, self._primitive = len(blocks), ""
        self.early_blocks: set[int] = set()
        """Those that may still run beside the kernel ahead of theirs."""
        self._dynamic_buffers: list[tuple[Memory, range]] = []
        self._threads = np.arange(clock.threads, dtype=np.int32).reshape(1, -1, 1, 1)

    def run(self, name: str, *arguments: Any) -> Fragment | Memory | int | None:
        result: Any = RULES[name](*map(_describe, arguments))
        if name in ELEMENTWISE:
            return _elementwise(name, *arguments)
        if name in DType.__members__:
            return Fragment(result.dtype, as_array(arguments[0], result.dtype))
        self._primitive = name
        if (method := getattr(self, name, None)) is None:
            raise KernelFault(f"{name} needs a kernel that has_warpgroups")
        value = method(result, *arguments)
        is_bare = isinstance(result, FragmentType) and not isinstance(value, Fragment)
        return Fragment(result.dtype, value) if is_bare else value

    def thread_id(self, result: FragmentType) -> Array:
        return self._threads.astype(np.uint32)

    def block_id(self, result: FragmentType) -> Array:
        return self.blocks.astype(np.uint32).reshape(-1, 1, 1, 1)

    def vector(self, result: FragmentType, count: int) -> Array:
        return np.arange(count, dtype=np.uint32).reshape(1, 1, result.unroll, result.width)

    unroll = vector

    def spread(self, result: FragmentType, value: Fragment, *shape: int) -> Array:
        return np.broadcast_to(value.array, (*value.array.shape[:2], result.unroll, result.width))

    def window(self, result: FragmentType, low: Fragment, high: Fragment, start: Fragment) -> Array:
        *halves, first = np.broadcast_arrays(low.array, high.array, start.array.astype(np.intp) % result.width)
        return np.take_along_axis(np.concatenate(halves, axis=3), first + np.arange(result.width), axis=3)

    def pick(self, result: FragmentType, *arguments: Fragment | int) -> Array:
        pieces = [piece.array for piece in arguments if isinstance(piece, Fragment)]
        elements = [piece[..., k] for piece in pieces for k in range(piece.shape[3])]
        return np.stack(np.broadcast_arrays(*(elements[at] for at in arguments if isinstance(at, int))), axis=3)

    def where(self, result: FragmentType, condition: Fragment, chosen: Operand, otherwise: Operand) -> Array:
        return np.where(condition.array, as_array(chosen, result.dtype), as_array(otherwise, result.dtype))

    def bitcast(self, result: FragmentType, value: Fragment, dtype: str) -> Array:
        return value.array.view(numpy_type(result.dtype))

    def _select(self, elements: Array, mask: Array) -> tuple[Access, Array]:
        threads = self.blocks.astype(np.int32).reshape(-1, 1, 1, 1) * self.clock.threads + self._threads
        elements, threads, live = np.broadcast_arrays(elements, threads, mask)
        return Access(elements[live], threads[live]), live

    def _access(self, memory: Memory, index: Operand, width: int, mask: Operand) -> tuple[Access, Array]:
        is_global = not memory.type.shared and self._primitive != "prefetch"
        if self.early_blocks and is_global and not self.early_blocks.isdisjoint(self.blocks.tolist()):
            raise KernelFault(f"{self._primitive} of {memory.name} comes before wait_for_previous_kernel")
        starts, live = as_array(index, DType.i64), as_array(mask, DType.boolean)
        access, spread_mask = self._select(starts + np.arange(width), live)
        memory.check_bounds(self._primitive, access)
        if width > 1:
            memory.check_alignment(self._select(starts, np.logical_or.reduce(live, axis=3, keepdims=True))[0], width)
        return access, spread_mask

    def load(self, result: FragmentType, memory: Memory, index: Operand, width: int = 1, mask: Operand = True) -> Array:
        access, live = self._access(memory, index, width, mask)
        values = np.zeros(live.shape, memory.data.dtype)
        values[live] = memory.read(access)
        return values

    def prefetch(self, result: None, memory: Memory, index: Operand, mask: Operand = True) -> None:
        self._access(memory, index, 1, mask)

    def store(
        self, result: None, memory: Memory, index: Operand, value: Operand, width: int = 1, mask: Operand = True
    ) -> None:
        access, live = self._access(memory, index, width, mask)
        memory.write(access, np.broadcast_to(as_array(value, memory.type.dtype), live.shape)[live])

    def scatter(
        self,
        result: None,
        kind: str,
        memory: Memory,
        index: Operand,
        value: Fragment,
        width: int = 1,
        mask: Operand = True,
    ) -> None:
        everywhere = Fragment(DType.boolean, as_array(mask, DType.boolean) & np.ones(value.array.shape, np.bool_))
        access, live = self._access(memory, index, width, everywhere)
        memory.scatter(kind, access, np.broadcast_to(value.array, live.shape)[live])

    def claim(
        self, result: FragmentType, owners: Memory, askers: Memory, slot: Fragment, key: Fragment, mask: Fragment
    ) -> Array:
        everywhere = Fragment(DType.boolean, mask.array & np.ones(key.array.shape, np.bool_))
        access, live = self._access(owners, slot, 1, everywhere)
        askers.check_bounds(self._primitive, access)
        answers = np.zeros(live.shape, np.bool_)
        answers[live] = owners.claim(askers, access, np.broadcast_to(key.array, live.shape)[live])
        return answers

    def most_in_warp(self, result: Number, count: Fragment) -> int:
        return int(count.array.max())

    def uniform(self, result: Number, value: Fragment) -> int:
        low, high = int(value.array.min()), int(value.array.max())
        if low != high:
            raise KernelFault(f"threads of one block disagree on a `uniform` value: it is both {low} and {high}")
        return low

    def entry(self, result: FragmentType | PointerType, table: Table, position: Fragment) -> Array | Memory:
        first = int(position.array.flat[0])
        if (position.array != first).any():
            raise KernelFault(f"expected one position in {table.name}, got {np.unique(position.array)}")
        if first >= table.type.length:
            raise out_of_bounds("entry", table.name, first, table.type.length, thread_name(self.blocks[0], 0))
        found = table.entries[first]
        return found if isinstance(found, Memory) else as_array(found, result.dtype)

    def random_bits(self, result: FragmentType, seed: Fragment, stream: int, index: Operand, width: int = 1) -> Array:
        starts = as_array(index, DType.i64)
        if (starts % min(width, 4)).any():
            raise KernelFault(f"misaligned draw of {width} random words")
        return philox(seed.array, stream, starts + np.arange(width))

    def check_index(self, result: FragmentType, index: Fragment, size: int, mask: Operand = True) -> Array:
        values, live = np.broadcast_arrays(index.array, as_array(mask, DType.boolean))
        if (outside := live & ((values < 0) | (values >= size))).any():
            culprits, _ = self._select(values, outside)
            raise bad_index(culprits.elements[0], size, self.clock.describe(culprits.threads[0]))
        return values

    def shared(self, result: PointerType, dtype: str, count: int, first_byte: int | None = None) -> Memory:
        if first_byte is not None and first_byte + count * result.dtype.itemsize > self._dynamic_shared_bytes:
            raise KernelFault(f"the launch has only {self._dynamic_shared_bytes} bytes of dynamic shared memory")
        data = np.zeros(self._batch_size * count, numpy_type(result.dtype))
        buffer = Memory("shared", result, data, count, self.clock)
        if first_byte is not None:
            taken = range(first_byte, first_byte + count * result.dtype.itemsize)
            for earlier, held in self._dynamic_buffers:
                if held.start < taken.stop and taken.start < held.stop:
                    earlier.give_way(self.blocks)
            self._dynamic_buffers.append((buffer, taken))
        return buffer

    def barrier(self, result: None) -> None:
        self.clock.barrier(self.blocks)

    def wait_for_previous_kernel(self, result: None) -> None:
        self.early_blocks.difference_update(self.blocks.tolist())

    def wait_for_cluster_start(self, result: None) -> None:
        self.clock.meet_cluster(self.blocks)

    def cluster_barrier(self, result: None) -> None:
        self.clock.cluster_barrier(self.blocks)

    def send(
        self, result: None, buffer: Memory, peer: Fragment, index: Operand, value: Fragment, mask: Fragment
    ) -> None:
        access, live = self._access(buffer, index, value.type.width, mask)
        peers, values = (np.broadcast_to(fragment.array, live.shape)[live] for fragment in (peer, value))
        buffer.write(replace(access, owners=self.clock.peers(access.threads, peers)), values)

    def block_any(self, result: FragmentType, condition: Fragment) -> Array:
        self.clock.barrier(self.blocks)
        return np.any(condition.array, axis=1, keepdims=True)

    def fence(self, result: None, mask: Fragment) -> None:
        self.clock.fence(self._select(self._threads, mask.array)[0].threads)

    def take_ticket(self, result: FragmentType, memory: Memory, index: Operand, tickets: int, mask: Fragment) -> Array:
        access, live = self._access(memory, index, 1, mask)
        taken = np.zeros(live.shape, np.uint32)
        taken[live] = memory.take_ticket(access, tickets)
        return taken

    def all_taken(self, result: FragmentType, memory: Memory, index: Operand, mask: Fragment) -> Array:
        access, live = self._access(memory, index, 1, mask)
        answers = np.zeros(live.shape, np.bool_)
        answers[live] = memory.all_taken(access)
        return answers

    def wait_until_all_taken(self, result: None, memory: Memory, index: Operand, mask: Fragment) -> None:
        # A batch stands for the blocks that fit on the GPU at once.
        if not memory.all_taken(self._access(memory, index, 1, mask)[0]).all():
            raise KernelFault("deadlock: a block waits for the ticket of one that may not have started")

    def _reduce(self, kind: str, value: Fragment, axis: int) -> Array:
        return functools.reduce(functools.partial(_elementwise, ASSOCIATIVE[kind]), _split(value, axis)).array

    def reduce_unrolled(self, result: FragmentType, kind: str, value: Fragment) -> Array:
        return self._reduce(kind, value, axis=2)

    def reduce_windows(self, result: FragmentType, kind: str, value: Fragment, width: int, stride: int) -> Array:
        totals = window_totals(_split(value, 2), functools.partial(_elementwise, ASSOCIATIVE[kind]), width, stride)
        return np.concatenate([total.array for total in totals], axis=2)

    def reduce_vector(self, result: FragmentType, kind: str, value: Fragment) -> Array:
        return self._reduce(kind, value, axis=3)

    def _shuffle(self, value: Fragment, sources: Array) -> Fragment:
        return value if value.array.shape[1] == 1 else Fragment(value.type.dtype, value.array[:, sources.ravel()])

    def warp_reduce(self, result: FragmentType, kind: str, value: Fragment, threads: int, stride: int = 1) -> Array:
        for step in range(threads.bit_length() - 1):
            value = _elementwise(ASSOCIATIVE[kind], value, self._shuffle(value, self._threads ^ (stride << step)))
        return value.array

    def _running(self, kind: str, value: Fragment, axis: int, start: Fragment, step: int) -> list[Array]:
        """`start`, and then its combination with each more of the parts along `axis`, in the direction of `step`."""
        combine = functools.partial(_elementwise, ASSOCIATIVE[kind])
        totals = itertools.accumulate(_split(value, axis)[::step], combine, initial=start)
        return list(np.broadcast_arrays(*(total.array for total in totals)))

    def scan_vector(self, result: FragmentType, kind: str, value: Fragment, start: Fragment, step: int = 1) -> Array:
        return np.concatenate(self._running(kind, value, 3, start, step)[1:][::step], axis=3)

    def prefix_unrolled(
        self, result: FragmentType, kind: str, value: Fragment, start: Fragment, step: int = 1
    ) -> Array:
        return np.concatenate(self._running(kind, value, 2, start, step)[:-1][::step], axis=2)

    def warp_scan(self, result: FragmentType, kind: str, value: Fragment, threads: int, stride: int = 1) -> Array:
        place = (self._threads if stride > 0 else ~self._threads) // abs(stride) % threads
        for step in range(threads.bit_length() - 1):
            exists = place >= 1 << step
            earlier = self._shuffle(value, self._threads - exists * (stride << step))
            joined = _elementwise(ASSOCIATIVE[kind], earlier, value)
            value = Fragment(result.dtype, np.where(exists, joined.array, value.array))
        return value.array

    def from_lane(self, result: FragmentType, value: Fragment, lane: Fragment) -> Array:
        sources, array = np.broadcast_arrays(self._threads // WARP * WARP + lane.array % WARP, value.array)
        return np.take_along_axis(array, sources, axis=1)

    def _slots(self, mailbox: Memory, index: Operand, dtype: DType, width: int, mask: Fragment) -> tuple[Access, Array]:
        """The words of a mailbox's elements. Every other one is a flag."""
        words = mailbox_words(dtype)
        access, live = self._select(as_array(index, DType.i64) * words + np.arange(width * words), mask.array)
        mailbox.check_bounds(self._primitive, access)
        return access, live[..., :width]

    def post(self, result: None, mailbox: Memory, index: Operand, value: Fragment, width: int, mask: Fragment) -> None:
        access, live = self._slots(mailbox, index, value.type.dtype, width, mask)
        if mailbox.data[access.elements].any():
            raise KernelFault(f"a post to {mailbox.name} finds it full")
        bits = np.broadcast_to(value.array, live.shape)[live].view(f"uint{value.type.dtype.bits}")
        mailbox.data[access.elements[::2]] = bits.view(np.uint32) if bits.itemsize == 8 else bits
        mailbox.data[access.elements[1::2]] = 1

    def wait_for_post(
        self, result: FragmentType, mailbox: Memory, index: Operand, dtype: str, width: int, mask: Fragment
    ) -> Array:
        access, live = self._slots(mailbox, index, result.dtype, width, mask)
        if not mailbox.data[access.elements[1::2]].all():
            raise KernelFault(f"deadlock: a block waits for a post to {mailbox.name} that no earlier block has made")
        words, values = mailbox.data[access.elements[::2]], np.zeros(live.shape, numpy_type(result.dtype))
        values[live] = (words if values.itemsize == 8 else words.astype(f"uint{result.dtype.bits}")).view(values.dtype)
        return values


def _split(fragment: Fragment, axis: int) -> list[Fragment]:
    return [Fragment(fragment.type.dtype, part) for part in np.split(fragment.array, fragment.array.shape[axis], axis)]
