"""The emulator's implementation of the primitives on swizzled tiles: TMA copies, `wgmma` and `stmatrix`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fxfuser.core.sizes import static
from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import SLAB, SWIZZLE_ROWS, TILE_ALIGNMENT, WARPGROUP, TensorMapType
from fxfuser.language.kernel import TensorMap
from fxfuser.language.primitives import FRAGMENT_WIDTH, LINE_BYTES, QUAD, VECTOR_BYTES, WARP, FragmentType
from fxfuser.language.semantics import Array, convert
from fxfuser.runtime.emulator.cluster import Cluster, MbarrierArray
from fxfuser.runtime.emulator.concurrent_memory import ConcurrentMemory
from fxfuser.runtime.emulator.machine import Fragment, Operand, as_array
from fxfuser.runtime.emulator.memory import Memory
from fxfuser.runtime.emulator.warpgroup_machine import WarpgroupMachine
from fxfuser.runtime.faults import KernelFault, bad_access, out_of_bounds

_WARPS, _QUADS = WARPGROUP // WARP, WARP // QUAD


class MappedTensor(NamedTuple):
    """A parameter that is a tensor map."""

    name: str
    type: TensorMapType
    map: TensorMap
    memory: Memory


class PendingSums(Fragment):
    """The result of a warpgroup's `wgmma` call number `call`, as a matrix. To read it as a fragment is a fault."""

    def __init__(self, type: FragmentType, matrix: Array, call: int) -> None:
        self.type, self.matrix, self.call = type, matrix, call

    @property
    def array(self) -> Array:  # type: ignore[override]
        raise KernelFault("an accumulator is read before its wait: use the sums that wait_for_wgmma gives")


@functools.cache
def _swizzle(rows: int, itemsize: int) -> Array:
    """The place in a swizzled tile of the element at each row and column."""
    row, byte = np.arange(rows)[:, None], np.arange(0, LINE_BYTES, itemsize)
    return (row * LINE_BYTES + (byte ^ row % SWIZZLE_ROWS * VECTOR_BYTES)) // itemsize


@functools.cache
def _operand_places(rows: int, depth: int, major: str) -> Array:
    """The place of each element of a `wgmma` operand, with the axes `m` or `n`, and `k`."""
    if major == "k":
        return np.ascontiguousarray(_swizzle(rows, 2)[:, :depth])
    row = np.arange(rows)
    return row[:, None] // SLAB * SLAB * SLAB + _swizzle(depth, 2).T[row % SLAB]


def _as_matrix(fragment: Fragment) -> Array:
    """Lays out in f32 a fragment that is held as sums are."""
    unroll, width = fragment.type.unroll, fragment.type.width
    array = np.broadcast_to(as_array(fragment, DType.f32), (1, WARPGROUP, unroll, width))
    split = array.reshape(_WARPS, _QUADS, QUAD, unroll // 2, 2, width // 2, 2)
    return split.transpose(3, 0, 4, 1, 5, 2, 6).reshape(-1, QUAD * width)


def _as_sums(matrix: Array, type: FragmentType) -> Array:
    split = matrix.reshape(type.unroll // 2, _WARPS, 2, _QUADS, type.width // 2, QUAD, 2)
    return split.transpose(1, 3, 5, 0, 2, 4, 6).reshape(1, WARPGROUP, type.unroll, type.width)


class TileMachine(WarpgroupMachine):
    """Adds TMA and `wgmma` to the other primitives. Each does its work at once, and records it as still in flight."""

    def __init__(self, cluster: Cluster, rank: int, number: int) -> None:
        super().__init__(cluster, rank, number)
        warps = (f"a wgmma in block {self.blocks[0]}, warp {number * _WARPS + warp}" for warp in range(_WARPS))
        self._multipliers = np.array([self.clock.new_agent(name) for name in warps])
        self._calls: list[int] = []
        """When each `wgmma` call started."""
        self._finished_calls = 0
        self._store_agents: dict[int, int] = {}
        self._pending_stores: dict[int, list[int]] = {}

    def check_end(self) -> None:
        for thread, pending in self._pending_stores.items():
            if pending:
                copy = self.clock.describe(self._store_agents[thread])
                raise KernelFault(f"block {self.blocks[0]} ends while a copy is in flight: {copy}")

    def _tile(self, buffer: ConcurrentMemory, index: int, rows: int, thread: int) -> slice:
        """The elements of a swizzled tile, which must be aligned and lie inside its buffer."""
        stop, who = index + rows * LINE_BYTES // buffer.data.itemsize, self.clock.describe(thread)
        if index < 0 or stop > buffer.extent:
            raise out_of_bounds(self._primitive, buffer.name, index if index < 0 else stop - 1, buffer.extent, who)
        byte = None if buffer.first_byte is None else buffer.first_byte + index * buffer.data.itemsize
        if byte is None or byte % TILE_ALIGNMENT:
            start = "in static shared memory" if byte is None else f"at byte {byte}"
            detail = f": a tile must be aligned to {TILE_ALIGNMENT} bytes, and this one is {start}"
            raise bad_access(f"misaligned {self._primitive} of", buffer.name, index, who, detail)
        return slice(index, stop)

    def _box(self, tensor: MappedTensor, coordinates: Sequence[int], thread: int) -> tuple[Array, Array]:
        """The part of a box that lies inside its tensor: its elements there, and their places in a tile."""
        sizes, strides = ([*map(static, numbers)] for numbers in (tensor.map.sizes, tensor.map.strides))
        corner = np.array(coordinates).astype(np.int32).tolist()  # TMA takes 32 bits, with a sign.
        where = f"{self._primitive} of the box at {corner} of {tensor.name} in {self.clock.describe(thread)}"
        if corner[-1] * tensor.type.dtype.itemsize % VECTOR_BYTES:
            raise KernelFault(f"misaligned {where}: its rows must start at multiples of {VECTOR_BYTES} bytes")
        if self._primitive == "tma_store" and min(corner) < 0:
            raise KernelFault(f"out-of-bounds {where}: a store takes no negative coordinate")
        shape = [*[1] * (len(corner) - 2), tensor.type.rows, tensor.type.columns]
        inside = [np.arange(max(0, at), min(size, at + n)) for at, size, n in zip(corner, sizes, shape, strict=True)]
        steps = [positions * stride for positions, stride in zip(inside, strides, strict=True)]
        elements = functools.reduce(np.add.outer, steps).ravel() + static(tensor.map.offset)
        if not len(elements):
            return elements, elements
        rows, columns = (slice(inside[k][0] - corner[k], inside[k][-1] - corner[k] + 1) for k in (-2, -1))
        return elements, _swizzle(tensor.type.rows, tensor.type.dtype.itemsize)[rows, columns].ravel()

    def _load_box(
        self,
        ranks: Sequence[int],
        buffer: ConcurrentMemory,
        index: Operand,
        tensor: MappedTensor,
        barriers: MbarrierArray,
        slot: Operand,
        mask: Fragment,
        *coordinates: Operand,
    ) -> None:
        source, verb = tensor.memory, self._primitive
        assert isinstance(source, ConcurrentMemory)
        for threads, (start, position, *corner) in self._groups(mask, index, slot, *coordinates):
            for thread in threads:
                targets = {rank: self._mbarrier(barriers, position, rank, thread) for rank in ranks}
                tile = self._tile(buffer, start, tensor.type.rows, thread)
                elements, places = self._box(tensor, corner, thread)
                values = np.zeros(tile.stop - tile.start, buffer.data.dtype)
                values[places] = source.data[elements]
                if len(elements):
                    agents = np.array([barrier.agent for barrier in targets.values()])
                    source.read_tile(verb, elements, np.array([thread]), agents)
                for rank, barrier in targets.items():
                    buffer.peers[rank].write_tile(verb, tile, thread, barrier.agent, values)
                    barrier.deliver(thread, values.nbytes)

    def tma_load(self, result: None, *arguments: Any) -> None:
        self._load_box([self._rank], *arguments)

    def tma_multicast(self, result: None, blocks: int, *arguments: Any) -> None:
        self._load_box(range(blocks), *arguments)

    def tma_store(
        self,
        result: None,
        buffer: ConcurrentMemory,
        index: Operand,
        tensor: MappedTensor,
        mask: Fragment,
        *coordinates: Operand,
    ) -> None:
        assert isinstance(tensor.memory, ConcurrentMemory)
        for threads, (start, *corner) in self._groups(mask, index, *coordinates):
            for thread in threads.tolist():
                if thread not in self._store_agents:
                    self._store_agents[thread] = self.clock.new_agent(f"a TMA store from {self.clock.describe(thread)}")
                agent, tile = self._store_agents[thread], self._tile(buffer, start, tensor.type.rows, thread)
                elements, places = self._box(tensor, corner, thread)
                if len(elements):  # What is dropped need not have been written.
                    read = tile if len(places) == tile.stop - tile.start else places + start
                    buffer.read_tile("tma_store", read, np.array([thread]), np.array([agent]))
                    tensor.memory.write_tile("tma_store", elements, thread, agent, buffer.data[tile][places])
                self._pending_stores.setdefault(thread, []).append(self.clock.now)

    def wait_for_tma_stores(self, result: None, pending: int) -> None:
        for thread, times in self._pending_stores.items():
            if (done := len(times) - pending) > 0:
                self.clock.learn(np.array([thread]), self._store_agents[thread], times[done - 1])
                del times[:done]

    def fence_async_proxy(self, result: None) -> None:
        self.clock.fence_async_proxy(self._grid_threads)

    def store_fragments(
        self, result: None, buffer: Memory, index: Fragment, value: Fragment, mask: Operand = True
    ) -> None:
        values = self._of_each_thread(value.array).reshape(1, WARPGROUP, -1, FRAGMENT_WIDTH)
        shape = (*values.shape[:3], 1)
        starts, live = (np.broadcast_to(a, shape) for a in (as_array(index, DType.i64), as_array(mask, DType.boolean)))
        by_warps = live.reshape(_WARPS, WARP, -1)
        if (by_warps != by_warps[:, :1]).any():
            raise KernelFault(f"threads of a warp in {self.name} disagree on the mask of store_fragments")
        self._access(buffer, Fragment(DType.i64, starts), FRAGMENT_WIDTH, Fragment(DType.boolean, live))
        # Each pair of elements goes to one of four matrices, in the row whose start another lane gives.
        lane, element = self._threads % WARP, np.arange(FRAGMENT_WIDTH)
        givers = self._threads - lane + element // 2 * _QUADS + lane // QUAD
        rows = np.take_along_axis(np.broadcast_to(starts, values.shape), givers, axis=1)
        access, written = self._select(rows + lane % QUAD * 2 + element % 2, live)
        buffer.write(access, values[written])

    def _operand(self, buffer: ConcurrentMemory, index: Operand, major: str, rows: int, depth: int) -> Array:
        """Starts to read an operand of `wgmma`, and gives it in f32, with the axes `m` or `n`, and `k`."""
        start, places = self._common(index, "the tile of a wgmma"), _operand_places(rows, depth, major)
        tile = self._tile(buffer, start, rows if major == "k" else -(-rows // SLAB) * SLAB, self._grid_threads[0])
        read = tile if places.size == tile.stop - tile.start else places.ravel() + start
        buffer.read_tile(self._primitive, read, self._grid_threads, self._multipliers)
        return convert(buffer.data[tile].take(places), buffer.type.dtype, DType.f32)

    def _multiply(self, sums: Fragment, left: Array, b: ConcurrentMemory, index: Operand, major: str) -> PendingSums:
        right = self._operand(b, index, major, QUAD * sums.type.width, left.shape[1])
        earlier = sums.matrix if isinstance(sums, PendingSums) else _as_matrix(sums)
        self._calls.append(self.clock.now)
        return PendingSums(sums.type, earlier + left @ right.T, len(self._calls) - 1)

    def wgmma(
        self,
        result: FragmentType,
        sums: Fragment,
        a: ConcurrentMemory,
        a_index: Operand,
        a_major: str,
        b: ConcurrentMemory,
        b_index: Operand,
        b_major: str,
    ) -> PendingSums:
        left = self._operand(a, a_index, a_major, result.unroll // 2 * SLAB, SLAB)
        return self._multiply(sums, left, b, b_index, b_major)

    def wgmma_from_registers(
        self, result: FragmentType, sums: Fragment, a: Fragment, b: ConcurrentMemory, b_index: Operand, b_major: str
    ) -> PendingSums:
        return self._multiply(sums, _as_matrix(a), b, b_index, b_major)

    def wait_for_wgmma(self, result: FragmentType | None, pending: int, sums: Fragment | None = None) -> Array | None:
        if (finished := len(self._calls) - pending) > self._finished_calls:
            self._finished_calls = finished
            # A warp learns only of its own share of each call.
            self.clock.learn(self._grid_threads, np.repeat(self._multipliers, WARP), self._calls[finished - 1])
        if not isinstance(sums, PendingSums):
            return None if sums is None else sums.array
        if sums.call >= self._finished_calls:
            raise KernelFault(
                f"an accumulator is read before its wait: wait_for_wgmma({pending}) in {self.name} "
                "gives sums whose wgmma is still pending"
            )
        return _as_sums(sums.matrix, sums.type)
