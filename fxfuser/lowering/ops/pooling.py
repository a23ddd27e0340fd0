"""Max and average pooling, fixed and adaptive, in two and three dimensions.

A backward visits the windows that cover each element, so it needs no atomics and its bits never vary.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

from fxfuser.core.sizes import Size, at_most, ceil_div, least, product, quotient, static, typical
from fxfuser.custom_ops.pooling import MAX_POOL_GRADIENT, MAX_POOL_OFFSETS
from fxfuser.language.dtypes import DType
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Value, apply, in_range, where
from fxfuser.lowering.ir.index import Index, Var, address, coordinates, dense
from fxfuser.lowering.ops.element import UNROLLED_WINDOW, Element, dtype_of, identity
from fxfuser.lowering.ops.table import MODERATE, Result, aten, op
from fxfuser.partition.graph import Node

# Up to this many taps, writing them out is as fast as a tile in shared memory, and fuses with any neighbour.
_MOST_UNTILED = 16
# A thread of the window schedule holds one axis of a window in registers, and its block a face in shared memory.
_WIDEST_TILED = 256
_LARGEST_FACE = 1024


@dataclass(frozen=True)
class _Sliding:
    """The windows along one dimension: `outputs` of them, over `inputs` elements."""

    inputs: Size
    outputs: Size
    width: Size
    stride: Size
    padding: Size = 0
    dilation: Size = 1
    counts_padding: bool = True

    @property
    def span(self) -> Size:
        return (self.width - 1) * self.dilation + 1

    @property
    def overlap(self) -> Size:
        """The most windows that cover one element."""
        return ceil_div(self.span, self.stride)

    @property
    def transposed(self) -> "_Sliding":
        """For each element, the places where a window that covers it could start."""
        return _Sliding(self.outputs * self.stride, self.inputs, self.width, 1, self.width - 1 - self.padding)

    def member(self, window: Index, k: Index) -> tuple[Index, Value]:
        """A window's `k`-th element, and whether there is one."""
        at = window * self.stride + k * self.dilation - self.padding
        return at, in_range(at, 0, self.inputs)

    def cover(self, at: Index, k: Index) -> tuple[Index, Value]:
        """The `k`-th window that an element is a member of, and whether there is one."""
        window, distance = (at + (self.padding - self.span)) // self.stride + k + 1, self.distance(at, k)
        is_member = in_range(distance, 0, self.span) & in_range(distance % self.dilation, 0, 1)
        return window, in_range(window, 0, self.outputs) & is_member

    def distance(self, at: Index, k: Index) -> Index:
        """How far an element lies from the start of the `k`-th window that reaches it."""
        return (at + (self.padding - self.span)) % self.stride + (self.span - self.stride) - k * self.stride

    def count(self, window: Index) -> Value:
        """The divisor of a window's sum."""
        start, margin = window * self.stride - self.padding, self.padding * self.counts_padding
        if in_range(start, -margin, self.inputs + margin - self.width + 1) is ir.TRUE:
            return ir.number(self.width, DType.i64)
        first = ir.position(start).to(DType.i32 if at_most(self.inputs + self.width, 2**30) else DType.i64)
        return apply("minimum", first + self.width, self.inputs + margin) - apply("maximum", first, -margin)


@dataclass(frozen=True)
class _Adaptive:
    """Adaptive windows along one dimension.

    Window `w` runs from `floor(w * inputs / outputs)` to `ceil((w + 1) * inputs / outputs)`.
    """

    inputs: Size
    outputs: Size

    @property
    def width(self) -> Size:
        return ceil_div(self.inputs, self.outputs) + 1

    @property
    def overlap(self) -> Size:
        return self._inverse.width

    @property
    def _inverse(self) -> "_Adaptive":
        return _Adaptive(self.outputs, self.inputs)

    def _bounds(self, window: Index) -> tuple[Index, Index]:
        scaled = window * self.inputs
        return scaled // self.outputs, (scaled + (self.inputs + self.outputs - 1)) // self.outputs

    def member(self, window: Index, k: Index) -> tuple[Index, Value]:
        start, stop = self._bounds(window)
        left = stop - start - k
        return start + k, in_range(left, 1, left.high + 1)

    def cover(self, at: Index, k: Index) -> tuple[Index, Value]:
        return self._inverse.member(at, k)

    def count(self, window: Index) -> Value:
        start, stop = self._bounds(window)
        return ir.position(stop) - ir.position(start)


Axes = Sequence[_Sliding | _Adaptive]


def _sliding(
    rank: int,
    x: Sequence[Size],
    pooled: Sequence[Size],
    width: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    counts_padding: bool = True,
) -> list[_Sliding]:
    def each(setting: Any) -> list[Size]:
        values = list(setting) if isinstance(setting, Sequence) else [setting]
        return values * (rank // len(values))

    settings = map(each, (width, stride or width, padding, dilation))
    return [_Sliding(*numbers, counts_padding) for numbers in zip(x[-rank:], pooled[-rank:], *settings, strict=True)]  # type: ignore[call-arg]


def _adaptive(rank: int, x: Sequence[Size], pooled: Sequence[Size]) -> Axes:
    pairs = zip(x[-rank:], pooled[-rank:], strict=True)
    return [_Sliding(n, m, step, step) if (step := quotient(n, m)) else _Adaptive(n, m) for n, m in pairs]


class _Tap(NamedTuple):
    """One member of a window, or one of the windows that cover an element."""

    reader: Element
    at: list[Index]
    """Its coordinates."""
    steps: list[Index]
    """Which it is, along each pooled axis."""
    exists: Value
    guard: Value
    """Where `at` lies inside the tensor."""

    def read(self, tensor: Node) -> Value:
        return self.reader.read_at(tensor, self.at, self.guard).widened()


def _tap(element: Element, reader: Element, axes: Axes, is_forward: bool, number: Index) -> _Tap:
    outer, own = element.coordinates[: -len(axes)], element.coordinates[-len(axes) :]
    steps = coordinates(number, dense(_counts(axes, is_forward)))
    found = [(axis.member if is_forward else axis.cover)(at, k) for axis, at, k in zip(axes, own, steps, strict=True)]
    exists = ir.all_of(exists for _, exists in found)
    if number.terms or exists is ir.FALSE:
        return _Tap(reader, [*outer, *(at for at, _ in found)], steps, exists, exists)
    # A tap that is written out wraps around at the edges, and so needs no guard. Its loads can then be shared and
    # vectorized, and the index algebra can tell that it stays in its channel.
    extents = (axis.inputs if is_forward else axis.outputs for axis in axes)
    wrapped = (at if is_in is ir.TRUE else at % extent for (at, is_in), extent in zip(found, extents, strict=True))
    return _Tap(reader, [*outer, *wrapped], steps, exists, ir.TRUE)


def _counts(axes: Axes, is_forward: bool) -> list[Size]:
    """How many taps there are along each axis."""
    return [axis.width if is_forward else axis.overlap for axis in axes]


def _visit(
    element: Element, kind: str, axes: Axes, is_forward: bool, dtype: DType, term: Callable[[_Tap], Value]
) -> Value:
    """Combines `term` over this window's members, or over the windows that cover this element."""

    def visited(reader: Element, number: Index) -> Value:
        tap = _tap(element, reader, axes, is_forward, number)
        return where(tap.exists, term(tap), identity(kind, dtype))

    return element.reduce_window(kind, product(_counts(axes, is_forward)), visited, dtype)


def _are_tiled(axes: Axes, element: Element, kind: str) -> TypeGuard[Sequence[_Sliding]]:
    """Whether these windows are for the window schedule: they are large, and a loop visits all of them in order."""
    widths, strides = [], []
    for axis in axes:
        if not (isinstance(axis, _Sliding) and isinstance(axis.width, int) and isinstance(axis.stride, int)):
            return False
        if axis.dilation != 1 or not axis.stride <= axis.width <= _WIDEST_TILED or (axis.outputs == 1 < axis.width):
            return False
        widths.append(axis.width)
        strides.append(axis.stride)
    taps, spacing = math.prod(widths), math.prod(strides)
    # A maximum that is written out shares its work with its position.
    is_large = taps > UNROLLED_WINDOW or (kind == "sum" and taps > max(_MOST_UNTILED, 2 * spacing))
    fits = spacing <= _WIDEST_TILED and math.prod(sorted(widths)[1:] if min(widths) > 1 else [1]) <= _LARGEST_FACE
    return is_large and fits and not element.guard and element.offset == Index.of(Var("i", element.layout.numel))


def _windowed(element: Element, kind: str, axes: Sequence[_Sliding], term: Callable[[list[Index]], Value]) -> Value:
    """Combines `term`, a function of the input's coordinates, over this element's window."""
    at, slides = list(element.coordinates), []
    for dim, axis in enumerate(axes, -len(axes)):
        if axis.width != 1:
            covered = least(axis.inputs, (axis.outputs - 1) * axis.stride + axis.width - axis.padding)
            variable, unit = Var("zyx"[dim], covered), element.layout.strides[dim]
            slides.append(ir.Slide(variable, unit, axis.outputs, static(axis.width), static(axis.stride), axis.padding))
            at[dim] = Index.of(variable)
    return ir.Windowed(kind, term(at), tuple(slides), element.offset)


def _pooled(element: Element, kind: str, x: Node, axes: Axes) -> Value:
    """Combines the members of this element's window."""
    if _are_tiled(axes, element, kind):
        return _windowed(element, kind, axes, lambda at: element.read_at(x, at).widened())
    return _visit(element, kind, axes, True, dtype_of(x).wide, lambda tap: tap.read(x))


def _maximum(element: Element, x: Node, axes: Axes) -> Value:
    return _pooled(element, "max", x, axes)


def _labelled_maximum(
    element: Element, x: Node, axes: Axes, label: Callable[[_Tap], Value], dtype: DType
) -> tuple[Value, Value]:
    """A window's maximum, and the `label` of the tap that has it: the first of equals, but the last NaN."""
    count, lowest = product(_counts(axes, True)), identity("max", dtype_of(x).wide)
    if isinstance(count, int) and count <= UNROLLED_WINDOW:
        taps = [_tap(element, element, axes, True, Index.of(number)) for number in range(count)]
        first = functools.reduce(lambda later, tap: where(tap.exists, label(tap), later), taps[::-1], label(taps[-1]))
        peak, winner = where(taps[0].exists, taps[0].read(x), lowest), first
        for tap in taps[1:]:
            value = where(tap.exists, tap.read(x), lowest)
            winner = where((value > peak) | value.ne(value), label(tap), winner)
            peak = apply("maximum", peak, value)
        return peak, winner
    peak = _visit(element, "max", axes, True, lowest.dtype, lambda tap: tap.read(x))

    def rank(tap: _Tap) -> Value:
        """The least wins, so a NaN's label is negated."""
        value = tap.read(x)
        return where(value.ne(value), ~label(tap), where(value.eq(peak), label(tap), identity("min", dtype)))

    best = _visit(element, "min", axes, True, dtype, rank)
    return peak, where(best < 0, ~best, best)


def _in_plane(at: Sequence[Index], axes: Axes) -> Value:
    return ir.position(address(at[-len(axes) :], dense([axis.inputs for axis in axes])))


def _position_of_maximum(element: Element, x: Node, axes: Axes) -> Value:
    dtype = DType.i32 if at_most(product(axis.inputs for axis in axes), 2**30) else DType.i64
    return _labelled_maximum(element, x, axes, lambda tap: _in_plane(tap.at, axes).to(dtype), dtype)[1]


def _maximum_backward(element: Element, gradient: Node, positions: Node, axes: Axes) -> Value:
    own = _in_plane(element.coordinates, axes)

    def share(tap: _Tap) -> Value:
        return where(tap.read(positions).eq(own), tap.read(gradient), 0)

    return _visit(element, "sum", axes, False, element.dtype.wide, share)


def _in_window(steps: Sequence[Index], axes: Axes) -> Value:
    return ir.position(address(steps, dense(_counts(axes, True)))).to(DType.i32)


@op(MAX_POOL_OFFSETS, cost=MODERATE)
def max_pool_offsets(element: Element, x: Node, width: Sequence[int], *settings: Any) -> Value:
    stride, padding, dilation, _, rectified = settings
    axes = _sliding(len(width), x.layout.sizes, element.layout.sizes, width, stride, padding, dilation)
    peak, offset = _labelled_maximum(element, x, axes, lambda tap: _in_window(tap.steps, axes), DType.i32)
    return where(peak <= 0, math.prod(width), offset) if rectified else offset


@op(MAX_POOL_GRADIENT, cost=MODERATE)
def max_pool_gradient(element: Element, gradient: Node, offsets: Node, size: Sequence[Size], *settings: Any) -> Value:
    axes = _sliding(len(size), element.layout.sizes, gradient.layout.sizes, *settings)

    def share(reader: Element, number: Index) -> Value:
        tap = _tap(element, reader, axes, False, number)
        triples = zip(axes, element.coordinates[-len(axes) :], tap.steps, strict=True)
        own = _in_window([axis.distance(at, k) // axis.dilation for axis, at, k in triples], axes)
        return where(tap.exists & tap.read(offsets).to(DType.i32).eq(own), tap.read(gradient), 0)

    return element.reduce_window("sum", product(_counts(axes, False)), share, element.dtype.wide)


def _divided(value: Value, at: Sequence[Index], axes: Axes, divisor: int | None) -> Value:
    counts = (axis.count(window) for axis, window in zip(axes, at[-len(axes) :], strict=True))
    return apply(
        "truediv" if value.dtype.is_float else "div_trunc",
        value,
        divisor or functools.reduce(_times, (count.to(value.dtype) for count in counts)),
    )


def _times(a: Value, b: Value) -> Value:
    if isinstance(a, ir.Constant) and isinstance(b, ir.Constant):
        return ir.constant(a.value * b.value, a.dtype)
    return a * b


def _average(element: Element, x: Node, axes: Axes, divisor: int | None = None) -> Value:
    return _divided(_pooled(element, "sum", x, axes), element.coordinates, axes, divisor)


def _average_backward(element: Element, gradient: Node, axes: Axes, divisor: int | None = None) -> Value:
    sliding = [axis for axis in axes if isinstance(axis, _Sliding)]
    covering = [axis.transposed for axis in sliding]
    is_dense = len(sliding) == len(axes) and typical(product(_counts(axes, False))) > _MOST_UNTILED
    if not (is_dense and _are_tiled(covering, element, "sum")):
        return _visit(
            element, "sum", axes, False, element.dtype.wide, lambda t: _divided(t.read(gradient), t.at, axes, divisor)
        )

    def share(at: list[Index]) -> Value:
        """The gradient's share for each member of the window that starts here, if one does."""
        pairs = list(zip(at[-len(axes) :], sliding, strict=True))
        window = [*at[: -len(axes)], *(start // axis.stride for start, axis in pairs)]
        starts = ir.all_of(in_range(start % axis.stride, 0, 1) for start, axis in pairs)
        return where(starts, _divided(element.read_at(gradient, window).widened(), window, axes, divisor), 0)

    return _windowed(element, "sum", covering, share)


def _register(rank: int) -> None:
    def named(name: str) -> Any:
        return getattr(aten, name.format(f"pool{rank}d")).default

    def max_pool(
        result: Any,
        e: Element,
        x: Node,
        width: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil: bool = False,
    ) -> Value:
        return result(e, x, _sliding(rank, x.layout.sizes, e.layout.sizes, width, stride, padding, dilation))

    def adaptive_max_pool(result: Any, e: Element, x: Node, size: Any) -> Value:
        return result(e, x, _adaptive(rank, x.layout.sizes, e.layout.sizes))

    for position, result in enumerate((_maximum, _position_of_maximum)):
        op(Result(named("max_{}_with_indices"), position), cost=MODERATE)(functools.partial(max_pool, result))
        op(Result(named("adaptive_max_{}"), position), cost=MODERATE)(functools.partial(adaptive_max_pool, result))

    @op(named("max_{}_with_indices_backward"), cost=MODERATE, shape_only=(1,))
    def max_pool_backward(e: Element, gradient: Node, x: Any, *settings: Any) -> Value:
        axes = _sliding(rank, e.layout.sizes, gradient.layout.sizes, *settings[:4])
        return _maximum_backward(e, gradient, settings[-1], axes)

    @op(named("adaptive_max_{}_backward"), cost=MODERATE, shape_only=(1,))
    def adaptive_max_pool_backward(e: Element, gradient: Node, x: Any, positions: Node) -> Value:
        return _maximum_backward(e, gradient, positions, _adaptive(rank, e.layout.sizes, gradient.layout.sizes))

    @op(named("avg_{}"), cost=MODERATE)
    def avg_pool(
        e: Element,
        x: Node,
        width: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil: bool = False,
        counts_padding: bool = True,
        divisor: int | None = None,
    ) -> Value:
        return _average(
            e, x, _sliding(rank, x.layout.sizes, e.layout.sizes, width, stride, padding, 1, counts_padding), divisor
        )

    @op(named("avg_{}_backward"), cost=MODERATE, shape_only=(1,))
    def avg_pool_backward(e: Element, gradient: Node, x: Any, *settings: Any) -> Value:
        width, stride, padding, _, counts_padding, divisor = settings
        axes = _sliding(rank, e.layout.sizes, gradient.layout.sizes, width, stride, padding, 1, counts_padding)
        return _average_backward(e, gradient, axes, divisor)

    @op(named("_adaptive_avg_{}"), cost=MODERATE)
    def adaptive_avg_pool(e: Element, x: Node, size: Any) -> Value:
        return _average(e, x, _adaptive(rank, x.layout.sizes, e.layout.sizes))

    @op(named("_adaptive_avg_{}_backward"), cost=MODERATE, shape_only=(1,))
    def adaptive_avg_pool_backward(e: Element, gradient: Node, x: Any) -> Value:
        return _average_backward(e, gradient, _adaptive(rank, e.layout.sizes, gradient.layout.sizes))


_register(2)
_register(3)
