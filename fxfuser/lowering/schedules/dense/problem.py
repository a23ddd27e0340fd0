"""Reads one dense matmul, or two with the same left operand, as the tensors that TMA loads and stores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxfuser.core.layout import Layout
from fxfuser.core.sizes import Size, quotient, typical
from fxfuser.language.hopper import CAPABILITY
from fxfuser.language.primitives import VECTOR_BYTES
from fxfuser.language.target import Target
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.ir.index import Index, Var, address
from fxfuser.lowering.ops.element import dtype_of
from fxfuser.lowering.ops.table import aten
from fxfuser.partition.graph import Node

MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
ALIGNMENT = VECTOR_BYTES // 2
"""TMA needs each row to start at a multiple of this many elements."""


class Matrix(NamedTuple):
    """A part of `buffer` as its tensor map has it: a batch if there is one, then rows, then adjacent elements."""

    buffer: Node
    layout: Layout
    is_k_major: bool = True
    """Whether those rows run along `k`."""


class Panel(NamedTuple):
    """The columns of `matmul` from `start` on, as many as the problem's `n` has. A block tile has a part of each."""

    matmul: Node
    start: int
    right: Matrix
    result: Matrix
    bias: ir.Load | None


@dataclass(frozen=True)
class Problem:
    """The products `left[batch, m, k] * right[batch, n, k]`, for the right operand of each panel.

    There are two panels where the epilogue joins two matmuls, as SwiGLU does, or the two halves of one.
    """

    batch: Var
    m: Var
    n: Var
    k: Var
    left: Matrix
    panels: tuple[Panel, ...]

    @property
    def rows(self) -> Size:
        return self.batch.extent * self.m.extent

    @property
    def row(self) -> Index:
        """The row of the result, counted through the whole batch."""
        return Index.of(self.batch) * self.m.extent + Index.of(self.m)


def factors(matmul: Node) -> tuple[Node, Node]:
    left, right = matmul.args[-2:]
    return left, right


def columns_of(matmul: Node) -> int:
    columns = matmul.layout.sizes[-1]
    if not isinstance(columns, int):
        raise Unsupported("its number of columns is symbolic")
    return columns


def check_matmul(matmul: Node, target: Target) -> None:
    """Raises `Unsupported` with the reason unless the kernel can compute `matmul`, which has 16-bit floats."""
    if not all(tensor.type and tensor.base.type for tensor in (matmul, *matmul.inputs)):
        raise Unsupported("it takes something other than plain strided tensors")
    if any(tensor.base.tensor.dtype != matmul.tensor.dtype for tensor in matmul.inputs):
        raise Unsupported("it takes a view of a tensor of another dtype")
    if target.capability != CAPABILITY:
        raise Unsupported("only sm_90 fuses an epilogue, and this GPU is sm_{}{}".format(*target.capability))
    if any(factor != 1 for factor in matmul.kwargs.values()):
        raise Unsupported("it scales its product or its bias")
    if any(typical(size) < 2 for factor in factors(matmul) for size in factor.layout.sizes[-2:]):
        raise Unsupported("one of its factors is a vector, or is empty")
    if typical(matmul.layout.numel) < 1 or matmul.layout.memory_order != sorted(matmul.layout.memory_order):
        raise Unsupported("its result is empty or transposed")
    read_problem([matmul])


def have_one_left_operand(matmuls: Sequence[Node]) -> bool:
    """Whether the matmuls multiply the same matrix, and have results of the same shape."""
    return len({(factors(each)[0].base, factors(each)[0].layout, each.tensor) for each in matmuls}) == 1


def read_problem(matmuls: Sequence[Node], parts: int = 1) -> Problem:
    """The problem with `parts` panels for each of `matmuls`. Raises `Unsupported` if TMA cannot take their tensors."""
    if not have_one_left_operand(matmuls):
        raise Unsupported("two matmuls share a kernel only if they share their left operand and their shape")
    left, columns = factors(matmuls[0])[0], columns_of(matmuls[0])
    if columns % (parts * ALIGNMENT):
        raise Unsupported(f"the rows of its result are not multiples of {VECTOR_BYTES} bytes")
    batch, rows, depth = (1, *left.layout.sizes)[-3:]
    loops = Var("batch", batch), Var("m", rows), Var("n", columns // parts), Var("k", depth)
    panels = (_panel(matmul, part * columns // parts, *loops[:3]) for matmul in matmuls for part in range(parts))
    problem = Problem(*loops, _matrix(left, left.layout), tuple(panels))
    if len({panel.right.is_k_major for panel in problem.panels}) > 1:
        raise Unsupported("one of the two right operands is transposed, and the other is not")
    return problem


def _panel(matmul: Node, start: int, batch: Var, m: Var, n: Var) -> Panel:
    right, bias = factors(matmul)[1], None
    (*sizes, depth, _), (*strides, along_k, along_n), offset = right.layout
    weights = Layout((*sizes, n.extent, depth), (*strides, along_n, along_k), offset + start * along_n)
    result = Layout((*matmul.layout.sizes[:-1], n.extent), matmul.layout.strides, start)
    if matmul.target is aten.addmm.default:
        added = matmul.args[0]
        wanted = zip((Index.of(n) + start, Index.of(m)), reversed(added.layout.sizes), strict=False)
        place = [Index.of(0) if size == 1 else coordinate for coordinate, size in wanted]
        bias = ir.Load(added.base, address(place[::-1], added.layout), (), dtype_of(added))
    return Panel(matmul, start, _matrix(right, weights), _matrix(matmul, result), bias)


def _matrix(tensor: Node, layout: Layout) -> Matrix:
    """`layout`, whose last dimension is `k`, in the order of its memory. A batch that is broadcast is dropped."""
    dims = [*zip(layout.sizes, layout.strides, strict=True)]
    if len(dims) == 3 and (dims[0][0] == 1 or dims[0][1] == 0):
        del dims[0]
    is_k_major = dims[-1][1] == 1
    sizes, strides = zip(*(dims if is_k_major else [*dims[:-2], dims[-1], dims[-2]]), strict=True)
    if strides[-1] != 1 or any(typical(stride) < 1 for stride in strides):
        raise Unsupported(f"{tensor.name} has neither its rows nor its columns one after another in memory")
    steps = (*strides[:-1], layout.offset + tensor.base.tensor.storage_offset, layout.offset)
    if any(quotient(step, ALIGNMENT) is None for step in steps):
        raise Unsupported(f"the rows of {tensor.name} are not known to start at multiples of {VECTOR_BYTES} bytes")
    return Matrix(tensor.base, Layout(sizes, strides, layout.offset), is_k_major)
