"""Finds the quantized values in a weight's formula, and how the stored bytes decode to them.

There are many ways to write "the low half of a byte, less eight". So the formula is tried on all 256 bytes.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from fxfuser.core.sizes import quotient
from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import COMPARISONS, MOST_NIBBLE_ZERO
from fxfuser.language.semantics import FUNCTIONS, Array, convert, numpy_type
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Unsupported, Value
from fxfuser.lowering.ir.index import Index, Var
from fxfuser.partition.graph import Node

_MOST_IN_A_WORD = 8
_EVERY_BYTE = np.arange(256, dtype=np.uint8)


class Decoding(NamedTuple):
    """How to decode a byte, or each half of it: as an integer with the signedness of `dtype`, less `zero`."""

    dtype: DType
    zero: int
    first_nibble: str | None = None


class QuantizedValues(NamedTuple):
    """A weight's integers, before any scale is applied."""

    value: Value
    """The part of the formula through which all of the stored matrix passes."""
    stored: Value
    """The bytes or words that `value` comes from, as a function of `across` and `along`."""
    across: Var
    along: Var
    decoding: Decoding | None = None
    """None if `value` is the stored element itself."""
    rows: int = 1
    columns: int = 1
    """How many rows and columns of the weight one stored element holds."""

    @property
    def is_words(self) -> bool:
        return self.stored.dtype.itemsize > 1

    @property
    def per_byte(self) -> int:
        """How many weights a stored byte holds."""
        return self.rows * self.columns // self.stored.dtype.itemsize


def by_groups(load: ir.Load, variable: Var, most: int) -> tuple[ir.Load, Var, int]:
    """Rewrites `load` over the largest groups of `variable`, up to `most`, that share it.

    Gives the new load, the variable that counts the groups, and their size.
    """
    size = most
    while size > 1:
        if (count := quotient(variable.extent, size)) is not None:
            group, within = Var(f"{variable.name}_group{size}", count), Var("within", size)
            index = load.index.substitute({variable: Index.of(group) * size + Index.of(within)})
            if within not in index.variables:
                return ir.Load(load.buffer, index, (), load.dtype), group, size
        size //= 2
    return load, variable, 1


def find_quantized_values(weight: Value, matrix: Node, n: Var, k: Var) -> QuantizedValues:
    streams = {value for value in ir.postorder([weight]) if isinstance(value, ir.Load) and value.buffer is matrix}
    if matrix.tensor.dtype.itemsize > 1:
        return _as_words(streams, n, k)
    funnel = [weight]
    while len(below := {v for v in funnel[-1].operands if not streams.isdisjoint(ir.postorder([v]))}) == 1:
        funnel += below
    for value in funnel:
        if found := _as_bytes(value, n, k) or _as_nibbles(value, n, k):
            return found
    # Any other packing is undone on the way to shared memory.
    whole = [*streams] if len(streams) == 1 else [value for value in funnel if value.dtype in (DType.i8, DType.u8)]
    if not whole:
        raise Unsupported("its weight's bytes are unpacked in a way that the kernel cannot follow")
    return QuantizedValues(whole[0], whole[0], n, k)


def _as_words(loads: set[ir.Load], n: Var, k: Var) -> QuantizedValues:
    """Finds the rows or the columns that share a word. The formula then takes their bits from it, in any order."""
    if len(loads) == 1 and not (word := next(iter(loads))).operands:
        stored, along, columns = by_groups(word, k, _MOST_IN_A_WORD)
        stored, across, rows = by_groups(stored, n, _MOST_IN_A_WORD) if columns == 1 else (stored, n, 1)
        if rows * columns >= word.dtype.itemsize:
            return QuantizedValues(word, stored, across, along, None, rows, columns)
    raise Unsupported("each of its weight's words must hold four or eight neighbouring rows or columns")


def _as_bytes(value: Value, n: Var, k: Var) -> QuantizedValues | None:
    if (found := _tabulated(value, {})) and found[0].dtype.is_integer:
        for dtype in (DType.i8, DType.u8):
            raw = _EVERY_BYTE.view(numpy_type(dtype))
            if (zero := _offset(raw, found[1])) is not None and raw.min() <= zero <= raw.max():
                return QuantizedValues(value, found[0], n, k, Decoding(dtype, zero))
    return None


def _as_nibbles(value: Value, n: Var, k: Var) -> QuantizedValues | None:
    if (pairs := quotient(k.extent, 2)) is None:
        return None
    pair = Var("pair", pairs)
    even, odd = (_tabulated(value, {k: Index.of(pair) * 2 + parity}) for parity in (0, 1))
    if not even or not odd or even[0] is not odd[0]:
        return None
    for dtype, first in itertools.product((DType.u8, DType.i8), ("low", "high")):
        raw = _EVERY_BYTE.view(numpy_type(dtype))
        nibbles = np.stack([raw << 4 >> 4, raw >> 4][:: 1 if first == "low" else -1])
        if (zero := _offset(nibbles, np.stack([even[1], odd[1]]))) is not None and abs(zero) <= MOST_NIBBLE_ZERO:
            return QuantizedValues(value, even[0], n, pair, Decoding(dtype, zero, first), columns=2)
    return None


def _offset(raw: Array, results: Array) -> int | None:
    """The zero point: the one integer that all `raw` values exceed their results by. A result of -0.0 has none."""
    gaps = np.unique(raw - results)
    is_exact = len(gaps) == 1 and gaps[0].is_integer() and not np.signbit(results[results == 0]).any()
    return int(gaps[0]) if is_exact else None


def _tabulated(root: Value, loops: dict[Var, Index]) -> tuple[ir.Load, Array] | None:
    """The one byte that `root` depends on once `loops` are put in, and `root` for its 256 values. Else None."""
    loads: set[ir.Load] = set()

    @functools.cache
    def table(value: Value) -> Array | None:
        """`value` for every byte, or None. The side of a `where` that is never chosen need not be known."""
        if ir.is_call(value, "where") and (choice := table(value.operands[0])) is not None and len(choice) == 1:
            return table(value.operands[1 if choice[0] else 2])
        operands = [known for known in map(table, value.operands) if known is not None]
        if ir.is_call(value, "and_") and value.dtype is DType.boolean and any(not o.any() for o in operands):
            return np.array([False])
        if len(operands) < len(value.operands):
            return None
        index = value.index.substitute(loops) if isinstance(value, ir.Indexed) else None
        if isinstance(value, ir.Load) and index and value.dtype.bits == 8 and all(g.all() for g in operands):
            loads.add(ir.Load(value.buffer, index, (), value.dtype))
            return _EVERY_BYTE.view(numpy_type(value.dtype))
        return _evaluated(value, operands, index)

    if (result := table(root)) is None or len(loads) != 1:
        return None
    return loads.pop(), np.broadcast_to(convert(result, root.dtype, DType.f64), _EVERY_BYTE.shape)


@np.errstate(all="ignore")
def _evaluated(value: Value, operands: list[Array], index: Index | None) -> Array | None:
    if isinstance(value, ir.Constant):
        held = DType.f64 if value.dtype.is_float else value.dtype
        return convert(np.array([value.value], numpy_type(held)), held, value.dtype)
    if isinstance(value, ir.Cast):
        return convert(operands[0], value.operands[0].dtype, value.dtype)
    if isinstance(value, ir.Bitcast):
        return operands[0].view(numpy_type(value.dtype))
    if ir.is_call(value, "where"):
        return np.where(*operands)
    if isinstance(value, ir.Apply):
        wide = value.operands[0].dtype.wide
        result = FUNCTIONS[value.primitive](
            *(convert(a, v.dtype, wide) for a, v in zip(operands, value.operands, strict=True))
        )
        return result if value.primitive in COMPARISONS else convert(result, wide, value.dtype)
    if isinstance(value, ir.InRange) and index:
        inside = ir.in_range(index, value.start or 0, index.high + 1 if value.stop is None else value.stop)
        return np.array([inside is ir.TRUE]) if inside is ir.TRUE or inside is ir.FALSE else None
    if isinstance(value, ir.Position) and index and not index.terms and isinstance(index.constant, int):
        return np.array([index.constant], np.int64)
    return None
