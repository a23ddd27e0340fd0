"""The window schedule: large pooling windows, reduced one axis at a time through shared memory.

A block takes a tile of the results. In each *stage*, a thread reads a line of values along one pooled axis, and
reduces it to a *run* of neighbouring windows. For a 9 x 9 average, the first stage loads 24 values down a column of
the input and keeps 16 sums in shared memory. The second adds those up along the rows. So a result takes about four
loads, and not 81.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxfuser.core.sizes import Size, ceil_div, product, quotient, static, typical
from fxfuser.language.primitives import WARP
from fxfuser.language.target import Target
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, load, masked, prim
from fxfuser.lowering.codegen.render import Binding, Renderer, typed_literal
from fxfuser.lowering.codegen.statements import SharedBuffer
from fxfuser.lowering.ir.index import Index, Var, address, dense
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.reindex import reindexed
from fxfuser.lowering.ops.element import identity
from fxfuser.lowering.schedules.base import DEFAULT_THREADS, Choices, Role, counted, divided_up
from fxfuser.partition.graph import Node

# The inputs that a thread steps over in one run, and that a block steps over in its tile.
_RUN = 16
_TILE = 4096
_SMALLEST_TILE = 1024
_MOST_SHARED_BYTES = 40 << 10
_THREADS = range(2 * WARP, 12 * WARP + 1, WARP)

_Shape = tuple[int, ...]
_Totals = dict[ir.Windowed, Expr]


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
    """Makes a block's `shape` of values. A thread makes `run` of them along `axis`, for which it `reads` that many."""

    shape: _Shape
    axis: int
    run: int
    reads: int

    @property
    def reduces(self) -> bool:
        return self.reads != self.run

    @property
    def interleaves(self) -> bool:
        """Whether it copies a single line, which is coalesced only if the threads take elements in turn."""
        return not self.reduces and math.prod(self.shape) == self.shape[self.axis]

    @property
    def items(self) -> int:
        """How many threads it takes."""
        return divided_up(math.prod(self.shape), self.run)


class _Place(NamedTuple):
    """A thread's work in a stage."""

    first: list[Operand]
    """Where its run starts in the stage's shape."""
    step: int
    """The distance between the elements of its run."""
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
    register_limits = (40, 56)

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
        totals: _Totals = {}
        for number, (stage, buffers) in enumerate(zip(self.stages, self._buffers, strict=False)):
            earlier, totals = totals, {each: b.shared(buffer) for each, buffer in buffers.items()}
            dim = self.dims[stage.axis]
            b.comment(f"Reduce along {dim.source.name}." if stage.reduces else "Bring the inputs in.")
            with self._each_run(b, thread, stage) as place:
                starts = (
                    at * dim.stride if k == stage.axis and stage.reduces else at for k, at in enumerate(place.first)
                )
                line = place._replace(first=list(starts))
                if number:
                    index = self._index(b, self.stages[number - 1].shape, line, stage.axis, stage.reads)
                    terms: _Totals = {w: b.assign("terms", load(p, index, 1, place.live)) for w, p in earlier.items()}
                else:
                    terms = self._inputs(b, corner, line)
                index = self._index(b, stage.shape, place, stage.axis, stage.run)
                for each, term in terms.items():
                    total = prim.reduce_windows(each.kind, term, dim.width, dim.stride) if stage.reduces else term
                    b.store(totals[each], index, total, mask=place.live)
            b.barrier()
        with self._each_run(b, thread, self.stages[-1]) as place:
            self._store_results(b, corner, totals, place)

    @contextlib.contextmanager
    def _each_run(self, b: KernelBuilder, thread: Expr, stage: Stage) -> Iterator[_Place]:
        """Hands out a stage's runs. Neighbouring threads take lines that are neighbours in memory."""
        first: list[Operand] = [0] * len(self.dims)
        length = stage.shape[stage.axis]
        if stage.interleaves:
            first[stage.axis], last = thread, thread + b.unroll(stage.run) * self.threads
            yield _Place(first, self.threads, b.assign("live", last < length) if length % self.threads else None)
            return
        with contextlib.ExitStack() as stack:
            item: Expr = thread
            if stage.items > self.threads:
                item = b.assign("item", stack.enter_context(b.loop("start", 0, stage.items, self.threads)) + thread)
            live = b.assign("live", item < stage.items) if stage.items % self.threads else None
            for k, count in reversed(list(enumerate(stage.shape))):
                if k != stage.axis and count > 1:
                    first[k] = b.assign(f"tile_{self.dims[k].source.name}", item % count)
                    item //= count
            if stage.run < length:
                first[stage.axis] = b.assign(f"run_{self.dims[stage.axis].source.name}", item * stage.run)
            yield _Place(first, 1, live)

    def _index(self, b: KernelBuilder, shape: _Shape, place: _Place, axis: int, count: int) -> Operand:
        """Where `count` elements along `axis` lie in the shared buffer for `shape`."""
        strides = list(map(static, dense(_padded(self.dims, shape)).strides))
        start = sum(at * stride for at, stride in zip(place.first, strides, strict=True))
        return b.let("tile_index", start + b.unroll(count) * (place.step * strides[axis]))

    def _bind(self, renderer: Renderer, stage: Stage, starts: Sequence[Operand], place: _Place, is_input: bool) -> None:
        """Binds the coordinates of a thread's inputs or results. A thread without work is placed past the end."""
        b = renderer.b
        for k, (dim, start) in enumerate(zip(self.dims, starts, strict=True)):
            variable = dim.source if is_input else dim.variable
            position = b.as_index(prim.u32(start)) if isinstance(start, int) else start
            position -= b.size(dim.padding, "padding") if is_input else 0
            is_padded = quotient(dim.variable.extent, self._tile[k]) is None or (is_input and dim.width > 1)
            if k == stage.axis:
                along = b.unroll(stage.reads) * place.step
                if place.live is not None and stage.interleaves:
                    position, along = position + along, 0
                if place.live is not None:
                    position, is_padded = prim.where(place.live, position, b.size(variable.extent)), True
                position += along
            renderer.bindings[variable] = Binding(b.let(variable.name, position), is_padded)

    def _inputs(self, b: KernelBuilder, corner: Sequence[Operand], line: _Place) -> _Totals:
        """The terms of each window along a thread's line. A coordinate in the padding wraps around past the end."""
        renderer, pooled = Renderer(b, self.tiled), [dim.source for dim in self.dims if dim.width > 1]
        starts = [first * dim.stride + at for dim, first, at in zip(self.dims, corner, line.first, strict=True)]
        self._bind(renderer, self.stages[0], starts, line, is_input=True)
        renderer.issue_loads(each.body for each in self.tiled.windows)

        def terms(each: ir.Windowed) -> Expr:
            source = each.body.operands[0] if isinstance(each.body, ir.Cast) else each.body
            if each.kind == "sum" and isinstance(source, ir.Load) and source.variables.issuperset(pooled):
                return renderer.variable(each.body)  # A masked-off load gives zero already.
            inside, neutral = renderer.mask(pooled, per_element=False), typed_literal(identity(each.kind, each.dtype))
            return b.assign("terms", masked(inside, renderer.value(each.body), neutral))

        return {each: terms(each) for each in self.tiled.windows}

    def _store_results(self, b: KernelBuilder, corner: Sequence[Operand], totals: _Totals, place: _Place) -> None:
        renderer, stage = Renderer(b, self.tiled), self.stages[-1]
        starts = [first + at for first, at in zip(corner, place.first, strict=True)]
        self._bind(renderer, stage, starts, place, is_input=False)
        index = self._index(b, self._tile, place, stage.axis, stage.run)
        for each, pointer in totals.items():
            total = load(pointer, index, 1, place.live)
            is_float_sum = each.kind == "sum" and each.dtype.is_float  # That is never -0.0.
            renderer.known[each] = b.assign(f"window_{each.kind}", total + 0.0 if is_float_sum else total)
        renderer.stores(self.tiled.stores)


def schedule_window(nest: LoopNest, target: Target, choices: Choices, role: Role) -> Window:
    slides = nest.windows[0].slides
    if nest.columns or any((each.slides, each.index) != (slides, Index.of(nest.outer)) for each in nest.windows):
        raise ir.Unsupported("a loop takes large pooling windows of only one shape")
    dims = _dims(nest.outer.extent, slides)
    position = address([Index.of(dim.variable) for dim in dims], dense([dim.variable.extent for dim in dims]))
    extents = tuple(nest.sizes.estimate(dim.variable.extent) for dim in dims)
    tile, runs = _tile(dims, extents, sum(each.dtype.itemsize for each in nest.windows), target)

    def steps(threads: int) -> float:
        """Idle threads step through the same instructions. Among equals, the usual block size wins."""
        busy = sum(divided_up(s.items, threads) * threads * s.reads for s in _stages(dims, tile, runs, threads))
        return busy * (1 + abs(threads - DEFAULT_THREADS) / DEFAULT_THREADS / 4)

    threads = choices.threads or (min(_THREADS, key=steps) if role is Role.ALONE else DEFAULT_THREADS)
    tiled = reindexed(nest, {nest.outer: position}, dims[0].variable)
    return Window(nest, tiled, dims, _stages(dims, tile, runs, threads), threads)


def check_window_sums(nests: Sequence[LoopNest]) -> None:
    """Refuses to add a window up both in a tile and outside one. `y == y.amax()` would then hold nowhere."""
    tiled: set[ir.Value] = {w for nest in nests for w in nest.windows if w.kind == "sum" and w.dtype.is_float}
    if not tiled:
        return
    for value in (value for nest in nests for value in nest.values):
        if not tiled.isdisjoint(value.operands):
            tiled.add(value)
    is_tiled: dict[Node, bool] = {}
    for op, _, value in (each for nest in nests for each in nest.evaluations):
        if is_tiled.setdefault(op, value in tiled) != (value in tiled):
            raise ir.Unsupported(f"{op.name} would be added up in two orders, and so have two values")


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


def _stages(dims: Sequence[_Dim], tile: _Shape, runs: _Shape, threads: int) -> tuple[Stage, ...]:
    """A stage for each pooled axis, and one that stores. Lines along the innermost axis are first copied in."""

    def copying(shape: _Shape) -> Stage:
        *outer, innermost = [k for k, length in enumerate(shape) if length > 1] or [0]
        axis = max(outer, key=runs.__getitem__, default=innermost)
        run = runs[axis] if outer else divided_up(shape[axis], threads)
        return Stage(shape, axis, run, run)

    shape = [dim.reach(length) for dim, length in zip(dims, tile, strict=True)]
    pooled = [k for k, dim in enumerate(dims) if dim.width > 1]
    stages = [copying(tuple(shape))] if pooled[0] == len(dims) - 1 else []
    for axis in pooled:
        shape[axis] = tile[axis]
        stages.append(Stage(tuple(shape), axis, runs[axis], dims[axis].reach(runs[axis])))
    return (*stages, copying(tile))


def _in_runs(dims: Sequence[_Dim], lengths: Sequence[int]) -> tuple[_Shape, _Shape]:
    """`lengths` rounded up to whole runs, and the length of a run along each dimension."""
    longest = (max(2, _RUN // dim.stride) for dim in dims)
    runs = [divided_up(length, divided_up(length, most)) for length, most in zip(lengths, longest, strict=True)]
    if dims[-1].width > 1 and math.prod(lengths[:-1]) < WARP and runs[-1] < lengths[-1]:
        runs[-1] |= 1  # A warp takes several runs of one line, which must start in different banks.
    return tuple(divided_up(length, run) * run for length, run in zip(lengths, runs, strict=True)), tuple(runs)


def _tile(dims: Sequence[_Dim], extents: _Shape, itemsize: int, target: Target) -> tuple[_Shape, _Shape]:
    """A block's tile and its runs. The results are halved across planes, and then where the overlap matters least."""
    spacing, lengths = math.prod(dim.stride for dim in dims), list(extents)
    most = max(_SMALLEST_TILE, min(_TILE * min(spacing, 4), math.prod(extents) * spacing // target.multiprocessors))

    def slack(k: int) -> float:
        overlap = max(1, dims[k].width - dims[k].stride)
        if k == len(dims) - 1:  # Short rows would waste the memory's sectors too.
            overlap = 4 * max(overlap, 8) if dims[k].width > 1 else 8
        elif dims[k].width == 1:
            return math.inf
        return lengths[k] * dims[k].stride / overlap

    def fits() -> bool:
        stages = _stages(dims, *_in_runs(dims, lengths), DEFAULT_THREADS)
        held = sum(math.prod(_padded(dims, stage.shape)) for stage in stages[:-1])
        return math.prod(lengths) * spacing <= most and held * itemsize <= _MOST_SHARED_BYTES

    while not fits() and (longer := [k for k, length in enumerate(lengths) if length > 1]):
        k = max(longer, key=slack)
        lengths[k] = divided_up(lengths[k], 2)
    return _in_runs(dims, lengths)
