"""Reads a matmul and its dequantize prologue as IR values of three loop variables.

`m` runs over the rows of `x`, `n` over the rows of the weight, and `k` along both.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fxfuser.core.layout import Layout
from fxfuser.core.sizes import Size, typical
from fxfuser.custom_ops.sparse_format import EXPAND_SPARSE
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Unsupported, Value
from fxfuser.lowering.ir.index import Index, Var, address, walk
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.loops.inline import Inliner
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.ops.table import aten
from fxfuser.lowering.schedules.matmul.quantized_values import QuantizedValues, find_quantized_values
from fxfuser.lowering.schedules.matmul.small_integers import with_cheap_conversions
from fxfuser.partition.graph import Kind, Node

STORED = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2, torch.int32)
"""The dtypes that hold quantized weights."""
HALVES = (torch.float16, torch.bfloat16)
PLAIN_VALUES = (ir.Constant, ir.Argument, ir.Apply, ir.Cast, ir.Bitcast, ir.Position, ir.InRange, ir.Load)


class Plain(NamedTuple):
    """A dense weight, which tensor cores take as it is stored."""

    stored: ir.Load


class Quantized(NamedTuple):
    """A weight that is a formula of quantized values."""

    weight: Value
    values: QuantizedValues

    @property
    def other_values(self) -> list[Value]:
        """The parts of the weight's formula that do not come from the quantized values."""
        values = ir.postorder([self.weight], [self.values.value])
        return [value for value in values if self.values.value not in ir.postorder([value])]

    @property
    def side_loads(self) -> list[ir.Load]:
        """The loads of scales and zero points."""
        return [value for value in ir.postorder([self.weight], [self.values.value]) if isinstance(value, ir.Load)]


class Sparse(NamedTuple):
    """A 2:4 weight's kept values and their positions, each a function of `n` and a variable along its own rows."""

    kept: Value
    along_kept: Var
    positions: Value
    along_positions: Var


@dataclass(frozen=True)
class Problem:
    """The product of `x[m, k]` and `weights[n, k]`."""

    m: Var
    n: Var
    k: Var
    x: Value
    weights: Plain | Quantized | Sparse
    product: ir.Product
    """Its element `(m, n)`, as the epilogue reads that."""
    inliner: Inliner

    def nest(self, sizes: SizeClass, *values: Value) -> LoopNest:
        return LoopNest(self.n, (), self.inliner.values, {}, sizes, values)

    @property
    def reads(self) -> tuple[Value, ...]:
        """All that the kernel takes from memory or from its arguments for the weight."""
        weights = self.weights
        if isinstance(weights, Plain):
            return (weights.stored,)
        if isinstance(weights, Sparse):
            return weights.kept, weights.positions
        return weights.values.stored, *weights.other_values


def may_be_stored(tensor: torch.Tensor) -> bool:
    """Whether a traced tensor could hold a quantized weight. Other integers of 32 bits are mostly indices."""
    return tensor.dtype in STORED and (tensor.itemsize == 1 or tensor.dim() == 2)


def factors(matmul: Node) -> tuple[Node, Node]:
    """The two matrices that `matmul` multiplies."""
    is_addmm = matmul.target.overloadpacket is aten.addmm
    left, right = matmul.args[1:3] if is_addmm else matmul.args[:2]
    return left, right


def weight_of(matmul: Node) -> Node:
    """The factor that has a dequantize prologue, or else the larger one."""
    return max(reversed(factors(matmul)), key=lambda factor: (factor in matmul.inlined, typical(factor.layout.numel)))


def _along_k_last(factor: Node, is_left: bool) -> Layout:
    sizes, strides, offset = factor.layout
    if is_left or len(sizes) == 1:
        return factor.layout
    return Layout((*sizes[:-2], sizes[-1], sizes[-2]), (*strides[:-2], strides[-1], strides[-2]), offset)


class Rows(NamedTuple):
    """A matmul's `x`: a tensor, where each of its rows starts, and how far apart their elements are."""

    base: Node
    starts: Layout
    stride: Size

    def offset(self, row: Var, column: Var) -> Index:
        return walk(Index.of(row), self.starts) + Index.of(column) * self.stride


class Factors(NamedTuple):
    """A matmul's factors, each as rows along `k`."""

    x: Node
    rows: Rows
    weight: Node
    matrix: Layout
    is_weight_left: bool

    def place(self, offset: Index) -> tuple[Index, Index]:
        """The rows of `x` and of the weight whose product lies at `offset` in the result."""
        if self.is_weight_left:
            return offset % self.rows.starts.numel, offset // self.rows.starts.numel
        return offset // self.matrix.sizes[0], offset % self.matrix.sizes[0]

    def offset(self, m: Index, n: Index) -> Index:
        return n * self.rows.starts.numel + m if self.is_weight_left else m * self.matrix.sizes[0] + n


def read_factors(matmul: Node) -> Factors:
    """Raises `Unsupported` unless the weight is one matrix."""
    (left, right), weight = factors(matmul), weight_of(matmul)
    is_left = weight is not right
    x = right if is_left else left
    rows, matrix = _along_k_last(x, not is_left), _along_k_last(weight, is_left)
    if len(matrix.sizes) == 3:
        if matrix.sizes[0] != 1 and matrix.strides[0] != 0:
            raise Unsupported("each matrix of its batch has a weight of its own")
        if matrix.sizes[0] != 1 and is_left:
            raise Unsupported("the kernel takes a batch only on the left of its weight")
        matrix = Layout(matrix.sizes[1:], matrix.strides[1:], matrix.offset)
    if len(matrix.sizes) == 1:
        raise Unsupported("its weight is a vector")
    starts = Layout(rows.sizes[:-1], rows.strides[:-1], rows.offset)
    return Factors(x, Rows(x.base, starts, rows.strides[-1]), weight, matrix, is_left)


@functools.lru_cache(maxsize=256)
def read_problem(matmul: Node, n: Var, row: Index) -> Problem:
    """The problem that `matmul` poses for some rows of its weight: `row`, which is a function of `n`.

    Raises `Unsupported` with the reason if the kernel cannot take it.
    """
    found = read_factors(matmul)
    m, k = Var("m", found.rows.starts.numel), Var("k", found.matrix.sizes[1])
    inliner = Inliner([node for node in matmul.inlined if node.kind is Kind.COMPUTE])
    activation = inliner.read(found.x, found.rows.offset(m, k), ())
    weights: Plain | Quantized | Sparse
    if any(node.target is EXPAND_SPARSE for node in matmul.inlined):
        weights = _sparse(found.weight.base, found.matrix, row, inliner)
    else:
        weight = inliner.read(found.weight, address([row, Index.of(k)], found.matrix), ())
        weights = Plain(weight) if isinstance(weight, ir.Load) and not weight.operands else _quantized(weight, n, k)
    return Problem(m, n, k, activation, weights, ir.Product(matmul, found.offset(Index.of(m), row)), inliner)


def _quantized(weight: Value, n: Var, k: Var) -> Quantized:
    values = ir.postorder([weight])
    loads = [value for value in values if isinstance(value, ir.Load)]
    # A formula that assigns to slices starts from an empty tensor, which holds no weight.
    buffers = (load.buffer for load in loads if load.buffer.target is not torch.empty_strided)
    stored = [buffer for buffer in buffers if buffer.tensor.dtype in STORED]
    # An index from data may pick the place of a row's bits in a word, since that is found once.
    others = (value for value in values if not isinstance(value, PLAIN_VALUES))
    if not stored or not all(isinstance(value, ir.CheckedIndex) and k not in value.variables for value in others):
        raise Unsupported("its weight is not a plain function of stored values")
    largest = max(stored, key=lambda buffer: typical(buffer.layout.numel))
    found = find_quantized_values(weight, largest, n, k)
    weights = Quantized(with_cheap_conversions(weight) if found.is_words else weight, found)
    for load in weights.side_loads:
        if {n, k} <= load.variables and 4 * typical(load.buffer.layout.numel) > typical(n.extent * k.extent):
            raise Unsupported(f"its weight also comes from {load.buffer.name}, which is too large to be its scales")
    return weights


def _sparse(dense: Node, matrix: Layout, row: Index, inliner: Inliner) -> Sparse:
    is_whole = matrix.footprint() == dense.footprint and matrix.sizes == dense.layout.sizes
    steps = zip(matrix.sizes, matrix.strides, dense.layout.strides, strict=False)
    if dense.target is not EXPAND_SPARSE or not is_whole or any(size != 1 and a != b for size, a, b in steps):
        raise Unsupported("sparse tensor cores take a whole packed weight, along its rows and as it is")

    def rows_of(tensor: Node, name: str) -> tuple[Value, Var]:
        along = Var(name, tensor.layout.sizes[1])
        return inliner.read(tensor, address([row, Index.of(along)], tensor.layout), ()), along

    return Sparse(*rows_of(dense.args[0], "kept"), *rows_of(dense.args[1], "word"))
