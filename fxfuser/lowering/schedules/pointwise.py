"""The pointwise schedule: one flat loop in the order of its stores, a few vectors to a thread."""

from dataclasses import dataclass

from fxfuser.lowering import ir
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.render import Loop, Renderer
from fxfuser.lowering.schedules.base import DEFAULT_THREADS, RESIDENT_THREADS, counted
from fxfuser.lowering.sections import Section
from fxfuser.lowering.vectors import Lanes, accesses, choose_lanes
from fxfuser.lowering.writer import Writer, linear
from fxfuser.sizes import Size, ceil_div, quotient

_BYTES_IN_FLIGHT = 16
_MOST_ELEMENTS = 16
# For one thread, in the op table's units. Past it memory is no limit, and more lanes only slow the compiler.
_MOST_ARITHMETIC = 2048


@dataclass(frozen=True)
class Pointwise:
    section: Section
    threads: int
    lanes: Lanes
    chunks: int
    name = "pointwise"
    shared_bytes = 0

    @property
    def per_block(self) -> int:
        return self.threads * self.chunks * self.lanes.width

    @property
    def blocks(self) -> Size:
        return ceil_div(self.section.elements, self.per_block)

    def describe(self) -> str:
        return f"{counted(self.section.elements, 'element')}, {self.chunks * self.lanes.width} to a thread"

    def write(self, writer: Writer, block: str, thread: str, length: str = "") -> None:
        """`length` names a variable to use in place of the section's own extent."""
        section, width = self.section, self.lanes.width
        renderer = Renderer(writer, section)
        renderer.lanes = self.lanes
        chunks = renderer.lane_numbers("chunks", self.chunks) if self.chunks > 1 else ""
        first = (
            (block if self.blocks != 1 or length else "", self.per_block),
            (chunks, self.threads * width),
            (thread, width),
        )
        is_padded = bool(length) or quotient(section.elements, self.per_block) is None
        renderer.loops[section.outer] = Loop(writer.assign("i", linear(*first)), is_padded, length)
        if section.elements == 1:
            # The loop variable has dropped out of every index, and with it the mask.
            for store in section.stores:
                renderer.variable(store.value)
            if any(store.op.updates_in_place for store in section.stores):
                writer.line("barrier()")
            for store in section.stores:
                renderer.store(store, only=f"{renderer.loops[section.outer].name} == 0")
        else:
            renderer.stores(section.stores)


def schedule_pointwise(section: Section, threads: int | None) -> Pointwise:
    arithmetic = sum(OPS[node.target].cost for node, _, value in section.evaluations if not isinstance(value, ir.Load))
    most = max(1, min(_MOST_ELEMENTS, _MOST_ARITHMETIC // max(1, arithmetic)))
    count, lanes = section.sizes.estimate(section.outer.extent), choose_lanes(section, section.outer, most)
    streams = [a for a in accesses(section, section.outer)[: len(section.loads)] if a.traffic * 4 > count * a.itemsize]
    in_flight = max(1, sum(access.itemsize for access in streams)) * lanes.width
    chunks = 1
    # More loads in flight hide latency, once there are enough threads to fill the GPU.
    most = min(most, count // RESIDENT_THREADS)
    while in_flight * chunks < _BYTES_IN_FLIGHT and 2 * chunks * lanes.width <= most:
        chunks *= 2
    return Pointwise(section, threads or DEFAULT_THREADS, lanes, chunks)
