"""Reads attention's score and mask functions, and the score function's derivative, as IR values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxfuser.language.dtypes import DType
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.expressions import Expr, prim
from fxfuser.lowering.codegen.render import Renderer
from fxfuser.lowering.ir import Guard, Unsupported, Value
from fxfuser.lowering.ir.index import Index, Var, address, dense
from fxfuser.lowering.ir.size_class import GENERAL
from fxfuser.lowering.loops.inline import Inliner
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.ops.element import Element
from fxfuser.partition.graph import Graph, HostNumber, Kind, Node

_PLAIN_VALUES = (ir.Constant, ir.Apply, ir.Cast, ir.Bitcast, ir.Position, ir.InRange, ir.Load, ir.CheckedIndex)


class Loops(NamedTuple):
    """The positions of one score. `head` counts the queries' heads."""

    batch: Var
    head: Var
    query: Var
    key: Var


class Given(Value):
    """A float32 that the kernel has for each score: the scaled product, or the gradient of what is made of it."""

    def __init__(self, name: str, loops: Loops) -> None:
        super().__init__(DType.f32, ())
        self.name, self.variables = name, frozenset(loops)


class CapturedGradient(NamedTuple):
    """What each score adds to the gradient of one of the score function's tensors, at `place` in a dense copy of it."""

    position: int
    place: Index
    value: Value


class _Reader(Inliner):
    """Expands the ops of one function. Its first arguments are `given`, and the others are captured."""

    def __init__(self, graph: Graph, given: Sequence[Value]) -> None:
        if call := next((node for node in graph.nodes if node.kind is Kind.ATEN), None):
            raise Unsupported(f"its functions hold {call.target}, and {call.reason}")
        super().__init__([node for node in graph.nodes if node.kind is Kind.COMPUTE])
        self._given = dict(zip(graph.arguments, given, strict=False))
        self.captured = {node: k for k, node in enumerate(graph.arguments[len(given) :])}

    def read(self, tensor: Node, offset: Index, guard: Guard) -> Value:
        return self._given[tensor.base] if tensor.base in self._given else super().read(tensor, offset, guard)

    def scalar(self, tensor: Node) -> Value:
        if not isinstance(tensor, Node) or tensor.type is None or tensor.layout.numel != 1:
            raise Unsupported("one of its functions gives something other than one number")
        return self.checked(self.read(tensor, Index.of(tensor.layout.offset), ()))

    def checked(self, root: Value) -> Value:
        for value in ir.postorder([root]):
            is_size = isinstance(value, ir.Argument) and not isinstance(value.source, HostNumber)
            is_captured = not isinstance(value, ir.Load) or value.buffer in self.captured
            if not (is_size or (isinstance(value, (Given, *_PLAIN_VALUES)) and is_captured)):
                raise Unsupported("its functions take something other than positions, sizes and captured tensors")
        return root


@dataclass(frozen=True)
class Functions:
    """What attention does to each score."""

    loops: Loops
    score: Value
    mask: Value
    slope: Value | None
    """In a backward, the gradient of the scaled product."""
    captured_gradients: tuple[CapturedGradient, ...]
    tensors: dict[Node, int]
    """For each buffer that they load, its place among the score function's tensors and then the mask function's."""
    evaluated: dict[tuple[Node, Index, Guard], Value]

    @property
    def product(self) -> Value:
        return Given("product", self.loops)

    @property
    def gradient(self) -> Value:
        return Given("gradient", self.loops)

    def nest(self, *roots: Value) -> LoopNest:
        return LoopNest(self.loops.key, (), self.evaluated, {}, GENERAL, roots)


def read_functions(
    loops: Loops, score: Graph, mask: Graph, joint: Graph | None = None, *, scattered: Iterable[tuple[int, int]] = ()
) -> Functions:
    """Reads the three graphs. Raises `Unsupported` with the reason if a kernel cannot compute them.

    `joint` returns the product's gradient, and then for each of `scattered` that many indices and a value. Each of
    those starts with the position of the captured tensor whose gradient they add to.
    """
    positions = [ir.position(Index.of(loop)).to(DType.i32) for loop in loops]
    product, gradient = Given("product", loops), Given("gradient", loops)
    readers = [_Reader(score, [product, *positions]), _Reader(mask, positions)]
    modified, keeps = readers[0].scalar(score.outputs[0]).to(DType.f32), readers[1].scalar(mask.outputs[0])
    tensors = readers[0].captured | {node: len(readers[0].captured) + k for node, k in readers[1].captured.items()}
    slope, gradients = None, []
    if joint:
        readers.append(reader := _Reader(joint, [product, *positions, gradient]))
        tensors |= reader.captured
        first, *rest = joint.outputs
        slope = ir.constant(0, DType.f32) if first is None else reader.scalar(first).to(DType.f32)
        for position, count in scattered:
            (*indices, value), rest = rest[: count + 1], rest[count + 1 :]
            gradients.append(_captured_gradient(reader, position, indices, value))
    evaluated = {key: value for reader in readers for key, value in reader.values.items()}
    return Functions(loops, modified, keeps.to(DType.boolean), slope, tuple(gradients), tensors, evaluated)


def _captured_gradient(reader: _Reader, position: int, indices: Sequence[Node], value: Node) -> CapturedGradient:
    tensor = [*reader.captured][position]
    if len(indices) != len(tensor.layout.sizes):
        raise Unsupported("a tensor that needs a gradient is not indexed in all its dimensions at once")
    element = Element(reader, value, Index.of(0), (), value.layout)
    sizes = zip(indices, tensor.layout.sizes, strict=True)
    place = [element.lookup(reader.scalar(index), size, wraps=True) for index, size in sizes]
    return CapturedGradient(position, address(place, dense(tensor.layout.sizes)), reader.scalar(value).to(DType.f32))


class FunctionRenderer(Renderer):
    """Renders those functions. An index from data is clamped: padded positions have none that is valid."""

    def expression(self, value: Value) -> Expr:
        if isinstance(value, ir.CheckedIndex):
            return prim.i64(prim.minimum(prim.u64(self.known[value.operands[0]]), self.b.size(value.size - 1, "last")))
        return super().expression(value)
