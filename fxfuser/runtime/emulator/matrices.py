"""The emulator's implementation of the primitives that load operands for the tensor cores, and multiply on them."""

from typing import NamedTuple

import numpy as np

from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import FRAGMENT_WIDTH, QUAD, WARP, FragmentType
from fxfuser.language.semantics import Array, convert
from fxfuser.runtime.emulator.machine import Fragment, Machine, Operand, as_array
from fxfuser.runtime.emulator.memory import Clock, Memory
from fxfuser.runtime.faults import KernelFault

_QUADS = WARP // QUAD


class _Copy(NamedTuple):
    """Elements on their way to shared memory. Each belongs to a block, and to one of its groups of copies."""

    buffer: Memory
    places: Array
    blocks: Array
    groups: Array


class MatrixMachine(Machine):
    """Adds dequantization, asynchronous copies and `mma` to the other primitives."""

    def __init__(self, clock: Clock, blocks: Array, dynamic_shared_bytes: int) -> None:
        super().__init__(clock, blocks, dynamic_shared_bytes)
        self._committed = np.zeros(blocks.max() + 1, np.int32)
        self._copies: list[_Copy] = []

    def widen(self, result: FragmentType, quantized: Fragment, dtype: str, zero: int) -> Array:
        return convert(quantized.array.astype(np.int32) - zero, DType.i32, result.dtype)

    def widen_nibbles(self, result: FragmentType, quantized: Fragment, dtype: str, zero: int, first: str) -> Array:
        nibbles = [quantized.array << 4 >> 4, quantized.array >> 4][:: 1 if first == "low" else -1]
        pairs = Fragment(quantized.type.dtype, np.stack(nibbles, axis=-1).reshape(*quantized.array.shape[:3], -1))
        if quantized.type.width > 1:
            pairs = Fragment(quantized.type.dtype, self.interleaved(result, pairs, 2))
        return self.widen(result, pairs, dtype, zero)

    def interleaved(self, result: FragmentType, fragment: Fragment, ways: int) -> Array:
        return fragment.array.reshape(-1, ways, FRAGMENT_WIDTH // ways).swapaxes(1, 2).reshape(fragment.array.shape)

    def transposed(self, result: FragmentType, fragment: Fragment) -> Array:
        return fragment.array.swapaxes(2, 3)

    def repeated(self, result: FragmentType, fragment: Fragment, vectors: int, elements: int) -> Array:
        return fragment.array.repeat(vectors, axis=2).repeat(elements, axis=3)

    def joined(self, result: FragmentType, fragment: Fragment, count: int) -> Array:
        return fragment.array.reshape(*fragment.array.shape[:2], result.unroll, result.width)

    def copy_async(
        self,
        result: None,
        buffer: Memory,
        place: Operand,
        source: Memory,
        index: Operand,
        width: int,
        live: Operand = True,
        mask: Operand = True,
    ) -> None:
        reads = Fragment(DType.boolean, as_array(live, DType.boolean) & as_array(mask, DType.boolean))
        values = self.load(FragmentType(buffer.type.dtype), source, index, width, reads)
        access, written = self._access(buffer, place, width, mask)
        blocks = access.threads // self.clock.threads
        places = buffer.start_copy(access, np.broadcast_to(values, written.shape)[written])
        self._copies.append(_Copy(buffer, places, blocks, self._committed[blocks]))

    def commit_copies(self, result: None) -> None:
        self._committed[self.blocks] += 1

    def wait_for_copies(self, result: None, pending: int) -> None:
        arrived = np.zeros_like(self._committed)
        arrived[self.blocks] = self._committed[self.blocks] - pending
        copies, self._copies = self._copies, []
        for buffer, places, blocks, groups in copies:
            is_done = groups < arrived[blocks]
            buffer.finish_copy(places[is_done])
            if not is_done.all():
                self._copies.append(_Copy(buffer, places[~is_done], blocks[~is_done], groups[~is_done]))

    def load_fragments(self, result: FragmentType, buffer: Memory, index: Fragment) -> Array:
        lane, parts = self._threads % WARP, []
        starts = Fragment(DType.i64, self._of_each_thread(as_array(index, DType.i64)))
        self._access(buffer, starts, FRAGMENT_WIDTH, True)
        for matrix in range(WARP // _QUADS):
            row = self._shuffle(starts, self._threads - lane + matrix * _QUADS + lane // QUAD)
            parts.append(self.load(result, buffer, Fragment(DType.i64, row.array + lane % QUAD * 2), 2))
        return np.concatenate(parts, axis=3)

    def load_transposed_fragments(self, result: FragmentType, buffer: Memory, index: Fragment) -> Array:
        starts = Fragment(DType.i64, self._of_each_thread(as_array(index, DType.i64)))
        rows = self.load(result, buffer, starts, FRAGMENT_WIDTH)
        # The axes become warp, matrix, thread of the quad, element of its pair, vector and quad.
        split = rows.reshape(-1, WARP // _QUADS, QUAD, 2, result.unroll, _QUADS)
        return split.transpose(0, 5, 2, 4, 1, 3).reshape(rows.shape)

    def _of_each_thread(self, array: Array) -> Array:
        return np.broadcast_to(array, (len(self.blocks), self._threads.size, *array.shape[2:]))

    def _by_quads(self, fragment: Fragment, dtype: DType = DType.f32) -> Array:
        """A fragment's elements, with the axes warp, vector, quad, thread of the quad, and element."""
        array = self._of_each_thread(convert(fragment.array, fragment.type.dtype, dtype))
        return array.reshape(-1, _QUADS, QUAD, *array.shape[2:]).transpose(0, 3, 1, 2, 4)

    def _accumulated(self, sums: Fragment, products: Array) -> Array:
        """Adds `products` to `sums`. Its axes are warp, row of the weights, and row of `x`."""
        split = products.reshape(len(products), sums.type.unroll, _QUADS, -1, QUAD, 2).transpose(0, 2, 4, 1, 3, 5)
        return sums.array + split.reshape(len(self.blocks), self._threads.size, *sums.array.shape[2:])

    def mma(self, result: FragmentType, sums: Fragment, weights: Fragment, x: Fragment) -> Array:
        left, right = (self._by_quads(f).reshape(-1, f.type.unroll * _QUADS, QUAD * f.type.width) for f in (weights, x))
        return self._accumulated(sums, left @ right.swapaxes(1, 2))

    def sparse_mma(
        self, result: FragmentType, sums: Fragment, kept: Fragment, positions: Fragment, x: Fragment
    ) -> Array:
        def in_row_order(fragment: Fragment) -> Array:
            pairs = self._by_quads(fragment).reshape(
                -1, fragment.type.unroll * _QUADS, QUAD, fragment.type.width // 2, 2
            )
            return pairs.swapaxes(2, 3).reshape(*pairs.shape[:2], -1)

        values, right = in_row_order(kept), in_row_order(x)
        columns = (self._by_quads(positions, DType.i32) >> np.arange(0, 16, 2) & 3).reshape(values.shape)
        if (columns[..., ::2] >= columns[..., 1::2]).any():
            raise KernelFault("sparse_mma needs the two positions in each group of four to rise")
        columns = columns + np.arange(values.shape[2]) // 2 * 4
        # A pruned position takes no part, whatever `x` holds there.
        met = right.swapaxes(1, 2)[np.arange(len(right))[:, None, None], columns]
        return self._accumulated(sums, (values[:, :, None, :] @ met)[:, :, 0])
