"""The kernel IR's values: pure scalar functions of loop variables. Equal values are one object."""

import functools
import math
import operator
import struct
import threading
import weakref
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fxfuser.core.sizes import Size, Symbolic, at_most, greatest
from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import COMPARISONS, ELEMENTWISE, OPERATORS
from fxfuser.language.semantics import convert
from fxfuser.lowering.ir import rounding
from fxfuser.lowering.ir.index import Index, Lookup, Var
from fxfuser.partition.graph import HostNumber, Node

Scalar = bool | int | float
Number = Scalar | Symbolic | HostNumber

_interned: "weakref.WeakValueDictionary[tuple[Any, ...], Any]" = weakref.WeakValueDictionary()
_interning = threading.Lock()


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        with _interning:
            value = _interned.get(key)
            if value is None:
                value = _interned[key] = super().__call__(*fields)
                value.fields = fields
        return value


def _binary(name: str, reflected: bool = False) -> Callable[["Value", "Value | Number"], "Value"]:
    return (lambda a, b: apply(name, b, a)) if reflected else (lambda a, b: apply(name, a, b))


class Value(metaclass=_Interned):
    """One scalar of the kernel IR. `==` tests identity; `eq` and `ne` compare in the kernel."""

    fields: tuple[Any, ...]
    """The arguments of its constructor."""

    def __init__(self, dtype: DType, operands: tuple["Value", ...], index: Index | None = None) -> None:
        self.dtype, self.operands = dtype, operands
        self.variables: frozenset[Var] = index.variables if index else frozenset()
        for operand in operands:
            self.variables |= operand.variables
        if index:
            self.operands += tuple(atom.value for atom in index.atoms() if isinstance(atom, Lookup))

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("truediv"), _binary("truediv", reflected=True)
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__ = _binary("lshift"), _binary("rshift")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> "Value":
        return apply("neg", self)

    def __invert__(self) -> "Value":
        return apply("invert", self)

    def to(self, dtype: DType) -> "Value":
        if dtype is self.dtype:
            return self
        if isinstance(self, Constant):
            return constant(self.value, dtype)
        if self.dtype is DType.f64 and (dtype.is_half or dtype.is_float8) and rounding.float64_is_rounded_once():
            return _rounded_to_odd(self).to(dtype)
        if dtype is DType.e4m3 and rounding.e4m3_overflows_to_nan():
            single = self.to(DType.f32)
            overflows = apply("absolute", single) > rounding.E4M3_LIMIT
            return Cast(where(overflows, apply("copysign", math.nan, single), single), dtype)
        if dtype is DType.e8m0 and rounding.e8m0_rounds_below_its_first_tie_down():
            single = self.to(DType.f32)
            return Cast(where(apply("absolute", single) < rounding.E8M0_FIRST_TIE, 0.0, single), dtype)
        if self.dtype is dtype.wide and dtype.is_half:
            return _narrowed(self, dtype) or Cast(self, dtype)
        return Cast(self, dtype)

    def widened(self) -> "Value":
        return self.to(self.dtype.wide)


class Constant(Value):
    """A known number. A float is keyed by its bytes, which tells -0.0 from 0.0 and makes NaN equal itself."""

    def __init__(self, key: int | bytes, dtype: DType) -> None:
        super().__init__(dtype, ())
        self.value: Scalar = struct.unpack("d", key)[0] if isinstance(key, bytes) else key
        if dtype is DType.boolean:
            self.value = bool(key)


class Argument(Value):
    """A number that arrives with the launch."""

    def __init__(self, source: Symbolic | HostNumber) -> None:
        is_float = isinstance(source, HostNumber) and source.dtype.is_floating_point
        super().__init__(DType.f64 if is_float else DType.i64, ())
        self.source = source


class Apply(Value):
    """An elementwise primitive, or `where`. Constants in a 16-bit float op keep f32 precision."""

    def __init__(self, primitive: str, arguments: tuple[Value, ...], dtype: DType) -> None:
        super().__init__(dtype, arguments)
        self.primitive = primitive


class Cast(Value):
    def __init__(self, source: Value, dtype: DType) -> None:
        super().__init__(dtype, (source,))


class Bitcast(Value):
    def __init__(self, source: Value, dtype: DType) -> None:
        super().__init__(dtype, (source,))


class Indexed(Value):
    """A value that is a function of an index."""

    def __init__(self, dtype: DType, operands: tuple[Value, ...], index: Index) -> None:
        super().__init__(dtype, operands, index)
        self.index = index


class Position(Indexed):
    """An index that is never negative, as a number."""

    def __init__(self, index: Index) -> None:
        super().__init__(DType.i64, (), index)


class InRange(Indexed):
    """`start <= index < stop`, where `index` is never negative. A bound that always holds is None."""

    def __init__(self, index: Index, start: Size | None, stop: Size | None) -> None:
        super().__init__(DType.boolean, (), index)
        self.start, self.stop = start, stop


Guard = tuple[Value, ...]


class Load(Indexed):
    """The element of `buffer` at `index`. It touches memory only where all of `guard` holds."""

    def __init__(self, buffer: Node, index: Index, guard: Guard, dtype: DType) -> None:
        super().__init__(dtype, guard, index)
        self.buffer, self.guard = buffer, guard


class RandomBits(Indexed):
    """Word `index` of the Philox stream that `seed` and `stream` pick."""

    def __init__(self, seed: Value, stream: int, index: Index) -> None:
        super().__init__(DType.u32, (seed,), index)
        self.seed, self.stream = seed, stream


class Product(Indexed):
    """The element at `index` of the product that tensor cores make for `matmul`, before any rounding."""

    def __init__(self, matmul: Node, index: Index) -> None:
        super().__init__(DType.f32, (), index)
        self.matmul = matmul


class Scattered(Indexed):
    """`value` on its way to `index`, where other threads may write too."""

    def __init__(self, kind: str, index: Index, value: Value) -> None:
        super().__init__(value.dtype, (value,), index)
        self.kind, self.value = kind, value


class CheckedIndex(Value):
    """`source`, which must lie in `[0, size)` wherever all of `guard` holds."""

    def __init__(self, source: Value, size: Size, guard: Guard) -> None:
        super().__init__(DType.i64, (source, *guard))
        self.size, self.guard = size, guard


class Reduce(Value):
    """`body` combined over all of `column`."""

    def __init__(self, kind: str, body: Value, column: Var) -> None:
        super().__init__(body.dtype, (body,))
        self.kind, self.body, self.column = kind, body, column
        self.variables -= {column}


class Scan(Value):
    """`body` combined up to the current value of `column`, or from there to its end if it `is_reversed`."""

    def __init__(self, kind: str, body: Value, column: Var, is_reversed: bool) -> None:
        super().__init__(body.dtype, (body,))
        self.kind, self.body, self.column, self.is_reversed = kind, body, column, is_reversed
        self.variables |= {column}


class Slide(NamedTuple):
    """The windows along one axis. Number `index // unit % outputs` starts at that times `stride`, less `padding`."""

    variable: Var
    """Runs over the elements that the windows cover."""
    unit: Size
    outputs: Size
    width: int
    stride: int
    padding: Size


class Windowed(Indexed):
    """`body` combined over the window that `index` picks. Overlapping windows share each value of `body`."""

    def __init__(self, kind: str, body: Value, slides: tuple[Slide, ...], index: Index) -> None:
        super().__init__(body.dtype, (body,), index)
        self.kind, self.body, self.slides = kind, body, slides
        self.variables -= {slide.variable for slide in slides}


@dataclass(frozen=True, eq=False)
class Store:
    """Stores `value`, which is that of the node `op`, in `buffer` at `index`. It runs in the loops of `variables`."""

    op: Node
    buffer: Node
    index: Index
    value: Value
    variables: frozenset[Var]


def _rounded_to_odd(double: Value) -> Value:
    """An f64 as an f32 whose last bit is set if anything was cut off, so that it never lands on a narrower tie."""
    nearest = double.to(DType.f32)
    kept, exact = apply("absolute", nearest.to(DType.f64)), apply("absolute", double)
    bits = bitcast(nearest, DType.i32)
    return bitcast(where(kept > exact, (bits - 1) | 1, where(kept < exact, bits | 1, bits)), DType.f32)


def constant(value: Scalar, dtype: DType) -> Constant:
    """`value` as `dtype` holds it: rounded, or wrapped around."""
    if dtype is DType.boolean:
        return Constant(int(bool(value)), dtype)
    if dtype.is_float:
        if dtype.bits < 32 and not isinstance(value, float):
            value = rounding.rounded(value, DType.f32)
        value = rounding.rounded(value, dtype)
        return Constant(struct.pack("d", math.nan if math.isnan(value) else value), dtype)
    if isinstance(value, float):
        with np.errstate(invalid="ignore"):
            value = int(convert(np.array([value]), DType.f64, dtype)[0])
    lowest = -(1 << (dtype.bits - 1)) if dtype.kind == "int" else 0
    return Constant((value - lowest) % (1 << dtype.bits) + lowest, dtype)


TRUE, FALSE = constant(True, DType.boolean), constant(False, DType.boolean)


def number(value: Number, dtype: DType) -> Value:
    """A Python number, known now or only at the launch, as `dtype`."""
    return Argument(value).to(dtype) if isinstance(value, (Symbolic, HostNumber)) else constant(value, dtype)


def _typed(operands: Iterable[Value | Number]) -> tuple[Value, ...]:
    operands = tuple(operands)
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Value))
    values = tuple(operand if isinstance(operand, Value) else number(operand, dtype) for operand in operands)
    assert all(value.dtype is dtype for value in values), [value.dtype for value in values]
    return values


def apply(primitive: str, *operands: Value | Number) -> Value:
    """Applies the elementwise primitive of this name, as in `apply("exp", x)`."""
    if primitive not in ELEMENTWISE:
        raise LookupError(f"there is no primitive {primitive!r}; ELEMENTWISE in language/primitives.py lists them")
    values = _typed(operands)
    dtype = values[0].dtype
    if dtype.kind not in ELEMENTWISE[primitive][1]:
        raise Unsupported(f"it is not defined for {str(dtype.torch).removeprefix('torch.')}")
    if primitive in COMPARISONS and all(isinstance(value, Constant) for value in values):
        return constant(OPERATORS[primitive](*(value.value for value in values)), DType.boolean)  # type: ignore[attr-defined]
    if primitive == "and_" and dtype is DType.boolean and (TRUE in values or FALSE in values):
        return FALSE if FALSE in values else values[1] if values[0] is TRUE else values[0]
    return Apply(primitive, values, DType.boolean if primitive in COMPARISONS else dtype)


def where(condition: Value, chosen: Value | Number, otherwise: Value | Number) -> Value:
    values = _typed((chosen, otherwise))
    if isinstance(condition, Constant):
        return values[0] if condition.value else values[1]
    return Apply("where", (condition, *values), values[0].dtype)


def all_of(conditions: Iterable[Value]) -> Value:
    return functools.reduce(operator.and_, conditions, TRUE)


def reciprocal(value: Value) -> Value:
    if isinstance(value, Constant):
        return constant(1 / value.value if value.value else math.copysign(math.inf, value.value), value.dtype)
    return 1 / value


def bitcast(value: Value, dtype: DType) -> Value:
    if value.dtype is dtype or DType.boolean in (value.dtype, dtype):
        return value.to(dtype)
    return Bitcast(value, dtype)


def position(index: Index) -> Value:
    if not index.terms:
        return number(index.constant, DType.i64)
    return Position(index) if at_most(0, index.low) else Position(index - index.low) + index.low


def in_range(index: Index, start: Size, stop: Size) -> Value:
    if at_most(index.high + 1, start) or at_most(stop, index.low) or at_most(stop, start):
        return FALSE
    lower = None if at_most(start, index.low) else start - index.low
    upper = None if at_most(index.high + 1, stop) else stop - index.low
    if lower is None and upper is None:
        return TRUE
    if not index.terms:
        gaps = (index.constant - start, stop - 1 - index.constant)
        return all_of(number(gap, DType.i64) >= 0 for gap in gaps if not at_most(0, gap))
    # The comparison is unsigned, so a bound that may be negative is raised to zero.
    bounds = (None if bound is None else greatest(0, bound) for bound in (lower, upper))
    return InRange(index - index.low, *bounds)


def reduced(kind: str, body: Value, column: Var) -> Value:
    """`body` reduced over `column`. The sum of a one-hot row, as in a loss's gradient, is just its one term."""
    choice = body.operands[0] if isinstance(body, Cast) else body
    if kind == "sum" and is_call(choice, "where") and is_call(choice.operands[0], "eq"):
        test, chosen, otherwise = choice.operands
        others = [side for side in test.operands if side is not position(Index.of(column))]
        is_one_hot = len(others) == 1 and column not in others[0].variables | chosen.variables
        if is_one_hot and otherwise is constant(0, otherwise.dtype):
            return where((others[0] >= 0) & (others[0] < column.extent), chosen.to(body.dtype) + 0, 0)
    return Reduce(kind, body, column)


def is_call(value: Value, *primitives: str) -> bool:
    return isinstance(value, Apply) and value.primitive in primitives


def _narrowed(value: Value, half: DType) -> Value | None:
    """`value` as one 16-bit op, if it is one op between casts. Primitives on such floats widen and round anyway."""

    def source(operand: Value) -> Value | None:
        if isinstance(operand, Cast) and operand.operands[0].dtype is half:
            return operand.operands[0]
        return operand if isinstance(operand, Constant) else None

    if not isinstance(value, Apply) or value.primitive == "where":
        return source(value)
    sources = tuple(filter(None, map(source, value.operands)))
    if len(sources) < len(value.operands) or all(isinstance(operand, Constant) for operand in sources):
        return None
    return Apply(value.primitive, sources, half)


def postorder(roots: Iterable[Value], skip: Container[Value] = ()) -> list[Value]:
    """Each value under `roots` once, operands first, without entering those in `skip`."""
    order: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            order[value] = None
        elif value not in order and value not in skip:
            stack.append((value, True))
            stack += [(operand, False) for operand in reversed(value.operands)]
    return list(order)


class Unsupported(Exception):
    """An op cannot be lowered, or a group cannot be one kernel. The message says why."""

    conflict: frozenset[Node] = frozenset()
    """Ops that can never share a kernel, where the cause is that definite."""


class ReadAcrossRows(Unsupported):
    """A reduction's row would change from one column to the next."""
