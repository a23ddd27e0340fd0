"""Writes a group of ops as one kernel."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from fxfuser.lowering import ir, traffic
from fxfuser.lowering.element import dtype_of
from fxfuser.lowering.schedules import schedule
from fxfuser.lowering.schedules.base import Schedule, counted
from fxfuser.lowering.sections import Section
from fxfuser.lowering.writer import Scratch, Writer
from fxfuser.partition.graph import Group, Node
from fxfuser.partition.sizes import static
from fxfuser.runtime.dtypes import DType
from fxfuser.runtime.kernel import Kernel

_NAMED_OPS = 4


@dataclass(frozen=True)
class LoweredKernel:
    kernel: Kernel
    arguments: tuple[Node | Scratch, ...]
    """The buffer behind each parameter."""
    schedules: tuple[Schedule, ...]

    @functools.cached_property
    def reads(self) -> dict[Node, int]:
        return traffic.bytes_read([s.section for s in self.schedules])

    @functools.cached_property
    def writes(self) -> dict[Node, int]:
        return traffic.bytes_written([s.section for s in self.schedules])


def lower_kernel(group: Group) -> LoweredKernel:
    """The source holds no name from the graph, so that equal work gives equal text."""
    schedules = schedule(group)
    sections = [s.section for s in schedules]
    writer = Writer(_index_dtype(sections))
    written = dict.fromkeys(store.buffer for section in sections for store in section.stores)
    loaded = {load.buffer for section in sections for load in section.loads} - written.keys()
    read = dict.fromkeys(need for op in group.ops for need in op.needs if need in loaded)
    for prefix, buffers in (("in", read), ("out", written)):
        for number, buffer in enumerate(buffers):
            writer.declare(buffer, writer.name(f"{prefix}{number}"), dtype_of(buffer), writable=buffer in written)
    _write_sections(writer, schedules)

    ops = {op.target.overloadpacket.__name__.strip("_"): bool(op.operands) for op in group.ops}
    telling = [name for name in ops if ops[name] and name not in ("to_copy", "clone")] or list(ops)
    name = "_".join([max(schedules, key=lambda s: s.section.elements).name, *telling[:_NAMED_OPS]])
    blocks, threads = sum(s.blocks for s in schedules), schedules[0].threads
    header = [
        f"def {name}({', '.join(pointer.name for pointer in writer.pointers.values())}):",
        f"    # {counted(blocks, 'block')} of {threads} threads",
        *(f"    # {writer.pointer(buffer)}: {buffer.tensor}" for buffer in (*read, *written)),
    ]
    kernel = Kernel(name, "\n".join([*header, *writer.lines, ""]), writer.parameters(), blocks, threads)
    return LoweredKernel(kernel, tuple(writer.pointers), tuple(schedules))


def _write_sections(writer: Writer, schedules: Sequence[Schedule]) -> None:
    widen = "{}" if writer.index_dtype is DType.u32 else "u64({})"
    thread = writer.assign("thread", widen.format("thread_id()"))
    block = writer.assign("block", widen.format("block_id()")) if sum(s.blocks for s in schedules) > 1 else ""
    if len(schedules) == 1:
        writer.line(f"# {schedules[0].name}: {schedules[0].describe()}")
        schedules[0].write(writer, block, thread)
        return
    for s, stop in zip(schedules, itertools.accumulate(s.blocks for s in schedules), strict=True):
        first = stop - s.blocks
        header = "else:" if s is schedules[-1] else f"{'elif' if first else 'if'} {block} < {stop}:"
        with writer.indented(header):
            writer.line(f"# {s.name}: {s.describe()}")
            s.write(writer, writer.assign("block", f"{block} - {first}") if first and s.blocks > 1 else block, thread)


def _index_dtype(sections: Sequence[Section]) -> DType:
    """32 bits, unless an index or a loop's padded end could need more."""
    indices = [value.index for s in sections for value in s.values if isinstance(value, ir.Indexed)]
    indices += [store.index for section in sections for store in section.stores]
    highs = [index.high for index in indices] + [atom.high for index in indices for atom in index.atoms()]
    highs += [atom.of.high for index in indices for atom in index.atoms() if hasattr(atom, "of")]
    highs += [variable.extent for section in sections for variable in (section.outer, *section.columns)]
    return DType.u32 if max(map(static, highs)) < 2**31 else DType.u64
