"""The window schedule: large pooling windows, reduced one axis at a time through shared memory.

A block takes a tile of the results. In each *stage*, a thread reads a line of values along one pooled axis, and
reduces it to a run of neighbouring windows. For a 9 x 9 average, the first stage loads 24 values down a column of the
input and keeps 16 sums in shared memory. The second adds those up along the rows. So a result takes about four
loads, and not 81.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxfuser.core.sizes import Size, ceil_div, product, quotient, typical
from fxfuser.language.primitives import WARP
from fxfuser.language.target import Target
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, as_expr, load, masked, prim
from fxfuser.lowering.codegen.render import Binding, Renderer, typed_literal
from fxfuser.lowering.codegen.statements import SharedBuffer
from fxfuser.lowering.ir.index import Index, Var, address, dense
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.reindex import reindexed
from fxfuser.lowering.ops.element import identity
from fxfuser.lowering.schedules.base import DEFAULT_THREADS, Choices, Role, counted, divided_up

# The inputs that a thread steps over in one run, and that a block steps over in its tile.
_RUN = 16
_TILE = 4096
_SMALLEST_TILE = 1024
_MOST_SHARED_BYTES = 40 << 10
_MOST_THREADS = 384

_Shape = tuple[int, ...]


class _Dim(NamedTuple):
    """One dimension of the results. One that is not pooled has windows of one element."""

    variable: Var
    """Runs over the results."""
    source: Var
    """Runs over the inputs."""
    width: int = 1
    stride: int = 1
    padding: Size = 0

    def reach(self, count: int) -> int:
        """How many inputs `count` neighbouring windows cover."""
        return (count - 1) * self.stride + self.width


class Stage(NamedTuple):
    """Gives each thread `run` neighbouring results along `axis`, of a block's `shape` of them."""

    shape: _Shape
    axis: int
    run: int
    reads: int
    """How many values a thread reads for its run."""

    @property
    def reduces(self) -> bool:
        return self.reads != self.run

    @property
    def interleaves(self) -> bool:
        """Whether it copies a single line, which is coalesced only if the threads take elements in turn."""
        return not self.reduces and math.prod(self.shape) == self.shape[self.axis]

    @property
    def runs(self) -> int:
        return divided_up(self.shape[self.axis], self.run)

    @property
    def items(self) -> int:
        """How many threads it takes."""
        return math.prod(self.shape) // self.shape[self.axis] * self.runs


class _Place(NamedTuple):
    """A thread's work in a stage."""

    within: list[Operand]
    """The coordinates of its results in the stage's shape."""
    first: Operand
    """Where its run starts."""
    live: Expr | None


@dataclass(frozen=True)
class Window:
    """Computes the nest `flat`, rewritten as `tiled`. The last of `stages` only reads the totals, and stores."""

    flat: LoopNest
    tiled: LoopNest
    dims: tuple[_Dim, ...]
    """In memory order."""
    stages: tuple[Stage, ...]
    threads: int
    name = "window"
    cluster = 1
    register_limits = (64,)

    @property
    def nests(self) -> tuple[LoopNest, ...]:
        return (self.flat,)

    @property
    def _tile(self) -> _Shape:
        return self.stages[-1].shape

    @property
    def _tiles(self) -> list[Size]:
        return [ceil_div(dim.variable.extent, length) for dim, length in zip(self.dims, self._tile, strict=True)]

    @property
    def blocks(self) -> Size:
        return product(self._tiles)

    @functools.cached_property
    def _buffers(self) -> list[dict[ir.Windowed, SharedBuffer]]:
        counts = (math.prod(_padded(self.dims, stage.shape)) for stage in self.stages[:-1])
        return [{each: SharedBuffer("totals", each.dtype, count) for each in self.tiled.windows} for count in counts]

    @property
    def shared_buffers(self) -> list[SharedBuffer]:
        return [buffer for buffers in self._buffers for buffer in buffers.values()]

    @property
    def registers(self) -> int:
        return 2 * _RUN * max(divided_up(each.dtype.itemsize, 4) for each in self.flat.windows)

    def describe(self) -> str:
        widths = " x ".join(str(dim.width) for dim in self.dims if dim.width > 1)
        tile = " x ".join(map(str, self._tile))
        return f"{counted(self.flat.elements, 'window')} of {widths}, in block tiles of {tile}"

    def build(self, b: KernelBuilder, block: Operand, thread: Expr) -> None:
        corner: list[Operand] = [0] * len(self.dims)
        for k, tiles in reversed(list(enumerate(self._tiles))):
            if tiles != 1:
                count = b.size(tiles, "tiles")
                corner[k] = b.assign(f"first_{self.dims[k].variable.name}", block % count * self._tile[k])
                block //= count
        totals: dict[ir.Windowed, Expr] = {}
        for number, (stage, buffers) in enumerate(zip(self.stages, self._buffers, strict=False)):
            earlier, totals = totals, {each: b.shared(buffer) for each, buffer in buffers.items()}
            dim = self.dims[stage.axis]
            b.comment(f"Reduce along {dim.source.name}." if stage.reduces else "Bring the inputs in.")
            with self._each_run(b, thread, stage) as place:
                line = [*place.within]
                if stage.reduces:
                    start = place.first * dim.stride + b.unroll(stage.reads)
                    line[stage.axis] = b.let(f"line_{dim.source.name}", start)
                if number:
                    terms = self._earlier_totals(b, earlier, self.stages[number - 1].shape, line, stage.axis)
                else:
                    terms = self._inputs(b, corner, line)
                index = b.let("tile_index", self._index(stage.shape, place.within))
                for each, term in terms.items():
                    total = prim.reduce_windows(each.kind, term, dim.width, dim.stride) if stage.reduces else term
                    b.store(totals[each], index, total, mask=place.live)
            b.barrier()
        with self._each_run(b, thread, self.stages[-1]) as place:
            self._store_results(b, corner, totals, place)

    @contextlib.contextmanager
    def _each_run(self, b: KernelBuilder, thread: Expr, stage: Stage) -> Iterator[_Place]:
        """Hands out a stage's runs. Neighbouring threads take lines that are neighbours in memory."""
        with contextlib.ExitStack() as stack:
            item: Operand = thread
            if stage.items > self.threads:
                item = b.assign("item", stack.enter_context(b.loop("start", 0, stage.items, self.threads)) + thread)
            within: list[Operand] = [0] * len(self.dims)
            for k, length in reversed(list(enumerate(stage.shape))):
                if k != stage.axis and length > 1:
                    within[k] = b.assign(f"tile_{self.dims[k].source.name}", item % length)
                    item //= length
            name, length = self.dims[stage.axis].source.name, stage.shape[stage.axis]
            first = item if stage.interleaves else b.let(f"run_{name}", item * stage.run)
            step = self.threads if stage.interleaves else 1
            within[stage.axis] = along = b.let(f"tile_{name}", first + b.unroll(stage.run) * step)
            is_exact = not (stage.items % self.threads or length % stage.run)
            yield _Place(within, first, None if is_exact else b.assign("live", as_expr(along) < length))

    def _index(self, shape: _Shape, within: Sequence[Operand]) -> Operand:
        strides = dense(_padded(self.dims, shape)).strides
        return sum(at * typical(stride) for at, stride in zip(within, strides, strict=True))

    def _inputs(self, b: KernelBuilder, corner: Sequence[Operand], line: Sequence[Operand]) -> dict[ir.Windowed, Expr]:
        """The terms of each window along a thread's line. A coordinate in the padding wraps around past the end."""
        renderer = Renderer(b, self.tiled)
        for dim, first, at in zip(self.dims, corner, line, strict=True):
            position = first * dim.stride + at
            position = b.as_index(prim.u32(position)) if isinstance(position, int) else position
            position = b.let(dim.source.name, position - b.size(dim.padding, "padding"))
            is_padded = dim.width > 1 or dim is self.dims[self.stages[0].axis] or self._overhangs(dim)
            renderer.bindings[dim.source] = Binding(position, is_padded)
        renderer.issue_loads(each.body for each in self.tiled.windows)
        inside = renderer.mask([dim.source for dim in self.dims if dim.width > 1], per_element=False)
        neutral = {each: typed_literal(identity(each.kind, each.dtype)) for each in self.tiled.windows}
        return {each: b.assign("terms", masked(inside, renderer.value(each.body), neutral[each])) for each in neutral}

    def _overhangs(self, dim: _Dim) -> bool:
        return quotient(dim.variable.extent, self._tile[self.dims.index(dim)]) is None

    def _earlier_totals(
        self, b: KernelBuilder, totals: dict[ir.Windowed, Expr], shape: _Shape, line: Sequence[Operand], axis: int
    ) -> dict[ir.Windowed, Expr]:
        index = b.let("line_index", self._index(shape, line))
        inside = b.assign("inside", as_expr(line[axis]) < shape[axis])
        return {each: b.assign("terms", load(pointer, index, 1, inside)) for each, pointer in totals.items()}

    def _store_results(
        self, b: KernelBuilder, corner: Sequence[Operand], totals: dict[ir.Windowed, Expr], place: _Place
    ) -> None:
        renderer = Renderer(b, self.tiled)
        for k, (dim, first, at) in enumerate(zip(self.dims, corner, place.within, strict=True)):
            position, is_padded = first + at, self._overhangs(dim)
            if k == self.stages[-1].axis and place.live is not None:
                # What lies past the tile belongs to another block, so it is masked as if it lay past the end.
                position, is_padded = prim.where(place.live, position, b.size(dim.variable.extent)), True
            renderer.bindings[dim.variable] = Binding(b.let(dim.variable.name, position), is_padded)
        index = b.let("tile_index", self._index(self._tile, place.within))
        for each, pointer in totals.items():
            total = load(pointer, index, 1, place.live)
            is_float_sum = each.kind == "sum" and each.dtype.is_float
            renderer.known[each] = b.assign(f"window_{each.kind}", total + 0.0 if is_float_sum else total)
        renderer.stores(self.tiled.stores)


def schedule_window(nest: LoopNest, target: Target, choices: Choices, role: Role) -> Window:
    slides = nest.windows[0].slides
    if nest.columns or any((each.slides, each.index) != (slides, Index.of(nest.outer)) for each in nest.windows):
        raise ir.Unsupported("a loop takes large pooling windows of only one shape")
    dims = _dims(nest.outer.extent, slides)
    position = address([Index.of(dim.variable) for dim in dims], dense([dim.variable.extent for dim in dims]))
    extents = tuple(nest.sizes.estimate(dim.variable.extent) for dim in dims)
    tile = _tile(dims, extents, sum(each.dtype.itemsize for each in nest.windows), target)
    threads = choices.threads or (_fitting_threads(dims, tile) if role is Role.ALONE else DEFAULT_THREADS)
    tiled = reindexed(nest, {nest.outer: position}, dims[0].variable)
    return Window(nest, tiled, dims, _stages(dims, tile, threads), threads)


def _dims(elements: Size, slides: Sequence[ir.Slide]) -> tuple[_Dim, ...]:
    """Cuts a flat loop into the pooled dimensions, and the dimensions around them."""
    dims: list[_Dim] = []

    def add_plain(name: str, outer: Size, inner: Size) -> None:
        if (count := quotient(outer, inner)) is None:
            raise ir.Unsupported("its result is not dense")
        if count != 1:
            dims.append(_Dim(Var(name, count), Var(name, count)))

    for slide in sorted(slides, key=lambda slide: -typical(slide.unit)):
        add_plain(f"over_{slide.variable.name}" if dims else "plane", elements, slide.unit * slide.outputs)
        variable = Var(f"out_{slide.variable.name}", slide.outputs)
        dims.append(_Dim(variable, slide.variable, slide.width, slide.stride, slide.padding))
        elements = slide.unit
    add_plain("channel", elements, 1)
    return tuple(dims)


def _padded(dims: Sequence[_Dim], shape: _Shape) -> _Shape:
    """The shape of a shared buffer. An odd length puts the lines along the innermost pooled axis in different banks."""
    innermost = max(k for k, dim in enumerate(dims) if dim.width > 1)
    return tuple(length | (k == innermost) for k, length in enumerate(shape))


def _shapes(dims: Sequence[_Dim], tile: _Shape) -> list[tuple[_Shape, int]]:
    """What each stage makes, and along which axis. Memory is never read along the innermost, which is not coalesced."""
    shape = [dim.reach(length) for dim, length in zip(dims, tile, strict=True)]
    pooled = [k for k, dim in enumerate(dims) if dim.width > 1]
    shapes = [(tuple(shape), _copying_axis(shape))] if pooled[0] == len(dims) - 1 else []
    for axis in pooled:
        shape[axis] = tile[axis]
        shapes.append((tuple(shape), axis))
    return [*shapes, (tile, _copying_axis(tile))]


def _copying_axis(shape: Sequence[int]) -> int:
    """The axis along which a thread takes several elements in a stage that reduces nothing."""
    longer = [k for k, length in enumerate(shape) if length > 1] or [len(shape) - 1]
    return max(longer[:-1] or longer, key=lambda k: min(shape[k], _RUN))


def _stages(dims: Sequence[_Dim], tile: _Shape, threads: int) -> tuple[Stage, ...]:
    stages: list[Stage] = []
    shapes, before = _shapes(dims, tile), tuple(dim.reach(length) for dim, length in zip(dims, tile, strict=True))
    for shape, axis in shapes:
        length, reduces = shape[axis], shape != before
        runs = max(1, threads * length // math.prod(shape))
        run = divided_up(length, runs)
        if reduces or math.prod(shape) > length:
            run = min(run, max(2, _RUN // dims[axis].stride) if reduces else _RUN)
        if reduces and axis == len(dims) - 1 and math.prod(shape) < WARP * length:
            run |= 1  # A warp takes several runs of one line, which must start in different banks.
        stages.append(Stage(shape, axis, run, dims[axis].reach(run) if reduces else run))
        before = shape
    return tuple(stages)


def _fitting_threads(dims: Sequence[_Dim], tile: _Shape) -> int:
    """The block size that leaves the fewest threads idle, since idle threads step through the same instructions."""

    def steps(threads: int) -> int:
        return sum(divided_up(s.items, threads) * threads * (s.reads + 4) for s in _stages(dims, tile, threads))

    return min(range(DEFAULT_THREADS // 2, _MOST_THREADS + 1, WARP), key=steps)


def _tile(dims: Sequence[_Dim], extents: _Shape, itemsize: int, target: Target) -> _Shape:
    """Halves the results until they suit a block: first across planes, and then where the overlap matters least."""
    spacing = math.prod(dim.stride for dim in dims)
    most = max(_SMALLEST_TILE, min(_TILE * min(spacing, 4), math.prod(extents) * spacing // target.multiprocessors))

    def slack(k: int) -> float:
        overlap = max(1, dims[k].width - dims[k].stride)
        if k == len(dims) - 1:  # Short rows would waste the memory's sectors too.
            overlap = 4 * max(overlap, 8) if dims[k].width > 1 else 8
        elif dims[k].width == 1:
            return math.inf
        return tile[k] * dims[k].stride / overlap

    def fits() -> bool:
        held = sum(math.prod(_padded(dims, shape)) for shape, _ in _shapes(dims, tuple(tile))[:-1])
        return math.prod(tile) * spacing <= most and held * itemsize <= _MOST_SHARED_BYTES

    tile = list(extents)
    while not fits() and (longer := [k for k, length in enumerate(tile) if length > 1]):
        k = max(longer, key=slack)
        tile[k] = divided_up(tile[k], 2)
    return tuple(tile)
