"""The segments schedule: pointwise work in which each thread first reduces a range that comes from data."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fxfuser.language.primitives import VECTOR_BYTES
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.expressions import cast, masked, prim
from fxfuser.lowering.codegen.render import Binding, Renderer, typed_literal
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.ir.segments import SegmentReduce
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.vectors import Vector, choose_vector
from fxfuser.lowering.ops.element import identity
from fxfuser.lowering.schedules.base import Choices, counted
from fxfuser.lowering.schedules.pointwise import Pointwise
from fxfuser.lowering.schedules.reducers import combined
from fxfuser.lowering.schedules.registers import live_registers

_THREADS = 128
_MEMBERS = 4


def _segments(nest: LoopNest) -> list[SegmentReduce]:
    return [value for value in nest.values if isinstance(value, SegmentReduce)]


@dataclass(frozen=True)
class Segments(Pointwise):
    """Gives each thread one vector of a flat loop. A warp loops until its longest segment has ended."""

    members: int = _MEMBERS
    """How many members of its segment a thread takes in one iteration."""
    name = "segments"

    @property
    def registers(self) -> int:
        bodies = [segment.body for segment in _segments(self.nest)]
        return max(super().registers, *(live_registers(self.nest, [b], self.vector, self.members) for b in bodies))

    def describe(self) -> str:
        return f"{super().describe()}, which takes {counted(self.members, 'member')} at a time"

    def _prepare(self, renderer: Renderer) -> None:
        # Reductions over one range share a loop, unless one needs another's result.
        depth: dict[ir.Value, int] = {}
        loops = defaultdict(list)
        for value in self.nest.values:
            depth[value] = max((depth[operand] for operand in value.operands), default=0)
            if isinstance(value, SegmentReduce):
                depth[value] += 1
                loops[depth[value], value.member, value.start, value.length].append(value)
        for key in sorted(loops, key=lambda key: key[0]):
            self._reduce(renderer, loops[key])

    def _reduce(self, renderer: Renderer, segments: Sequence[SegmentReduce]) -> None:
        b, model = renderer.b, segments[0]
        first = b.assign("first", cast(b.index_dtype, renderer.value(model.start)))
        exists = renderer.mask([self.nest.outer], per_element=False)
        length = b.assign("length", masked(exists, cast(b.index_dtype, renderer.value(model.length)), 0))
        starts = {segment: typed_literal(identity(segment.kind, segment.dtype)) for segment in segments}
        widths = (self.vector.width if segment in self.vector.varying else 1 for segment in segments)
        totals = [b.accumulator(s.kind, prim.spread(starts[s], 1, w)) for s, w in zip(segments, widths, strict=True)]
        stop = b.assign("stop", first + length)
        with b.loop("step", 0, prim.most_in_warp(length), self.members) as step, renderer.scope():
            member = b.assign("member", first + step + b.unroll(self.members))
            renderer.bindings[model.member] = Binding(member, is_padded=True, stop=stop)
            renderer.issue_loads(segment.body for segment in segments)
            live = renderer.mask([model.member], per_element=False)
            for segment, total in zip(segments, totals, strict=True):
                terms = masked(live, renderer.value(segment.body), starts[segment])
                b.update(total, combined(segment.kind, total, prim.reduce_unrolled(segment.kind, terms)))
        renderer.known.update(zip(segments, totals, strict=True))


def schedule_segments(nest: LoopNest, choices: Choices) -> Segments | None:
    """The schedule of a flat loop with reductions over ranges from data. None if it has none."""
    if not (segments := _segments(nest)):
        return None
    vector = choose_vector(nest, nest.outer, choices.width or VECTOR_BYTES)
    while any(segment.start in vector.varying or segment.length in vector.varying for segment in segments):
        vector = Vector(nest, nest.outer, vector.width // 2)
    return Segments(nest, choices.threads or _THREADS, vector, 1, members=choices.unroll or _MEMBERS)


def check_segments(nests: Sequence[LoopNest], is_flat: bool = True) -> None:
    """Refuses a reduction over a range from data anywhere but in a flat loop."""
    for nest in nests:
        if any(
            not is_flat or nest.columns or nest.windows or segment.variables - {nest.outer}
            for segment in _segments(nest)
        ):
            raise Unsupported("a loop whose length comes from data cannot share a loop nest with another reduction")
