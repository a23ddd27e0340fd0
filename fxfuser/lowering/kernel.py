"""Lowers a group of ops to one kernel: schedules it, builds its statements, and prints them."""

import functools
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

from fxfuser.core.sizes import Size, Symbol, Symbolic, ceil_div, evaluate, formula, least
from fxfuser.language.dtypes import DType
from fxfuser.language.kernel import Kernel, Variant
from fxfuser.language.target import Target
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, Operand, as_expr, prim
from fxfuser.lowering.codegen.printer import print_kernel
from fxfuser.lowering.codegen.statements import Comment, Scope, dynamic_bytes, shared_buffers
from fxfuser.lowering.ir.index import Digit
from fxfuser.lowering.ir.size_class import SizeClass
from fxfuser.lowering.loops import traffic
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.ops.element import dtype_of
from fxfuser.lowering.schedules import limits, schedule
from fxfuser.lowering.schedules.base import Choices, Schedule, counted
from fxfuser.lowering.schedules.dense.schedule import Dense
from fxfuser.lowering.schedules.matmul.schedule import Matmul
from fxfuser.lowering.schedules.window import Window
from fxfuser.lowering.timing import Estimate, estimate
from fxfuser.lowering.timing.dense import estimate_dense
from fxfuser.partition.graph import Group, HostNumber, Node

INDEX_LIMIT = 2**31
_NAMED_OPS = 4


@dataclass(frozen=True)
class LoweredKernel:
    """A kernel with its launch, and the graph's tensors and numbers that it takes."""

    variant: Variant
    buffers: tuple[Node, ...]
    numbers: tuple[HostNumber, ...]
    schedules: tuple[Schedule, ...]
    index_bounds: tuple[Size, ...]
    """32-bit indices are enough while all of these stay under `INDEX_LIMIT`."""
    target: Target
    on_chip: tuple[Node, ...] = ()
    """The dense matmuls that it computes."""
    values: Mapping[Symbol, int] = field(default_factory=dict)
    """The sizes at which its traffic is counted, and its time estimated."""

    @property
    def kernel(self) -> Kernel:
        return self.variant.kernel

    @property
    def nests(self) -> list[LoopNest]:
        return [nest for s in self.schedules for nest in s.nests]

    @functools.cached_property
    def reads(self) -> dict[Node, int]:
        # In a window's flat loop, the count would visit each input once for each result.
        nests = [nest for s in self.schedules for nest in ((s.tiled,) if isinstance(s, Window) else s.nests)]
        counted = traffic.bytes_read(nests, self.values)
        # An epilogue's loads of its matmul's result go to shared memory.
        return {buffer: count for buffer, count in counted.items() if buffer not in self.on_chip}

    @functools.cached_property
    def writes(self) -> dict[Node, int]:
        return traffic.bytes_written(self.nests, self.values)

    @functools.cached_property
    def estimate(self) -> Estimate:
        known, first = functools.partial(evaluate, values=self.values), self.schedules[0]
        if isinstance(first, Dense):
            return estimate_dense(first.layout, known)
        return estimate(self.schedules, self.target, known)


def lower_kernel(
    group: Group, target: Target, sizes: SizeClass | None = None, choices: Choices | None = None
) -> LoweredKernel:
    """The kernel of `group`. Its source holds no name from the graph, so that equal work gives equal text."""
    sizes = sizes or SizeClass()
    schedules = schedule(group, target, sizes, must_accept=True, choices=choices)
    nests = [nest for s in schedules for nest in s.nests]
    bounds = _index_bounds(nests)
    threads, cluster = schedules[0].threads, schedules[0].cluster
    blocks = ceil_div(sum(s.blocks for s in schedules), cluster) * cluster
    exceeds_grid = blocks > limits.MOST_BLOCKS if isinstance(blocks, int) else sizes.exceeds_grid
    is_wide = sizes.is_wide or any(isinstance(bound, int) and bound >= INDEX_LIMIT for bound in bounds)
    b = KernelBuilder(DType.u64 if is_wide or exceeds_grid else DType.u32)
    starts_early = _starts_early(schedules[0])
    stored = {store.op: store.buffer for nest in nests for store in nest.stores}
    written = dict.fromkeys(stored[op] for op, _ in group.stores)
    loaded = {load.buffer for nest in nests for load in nest.loads} - {*written, *group.dense_matmuls}
    read = dict.fromkeys(need for op in group.ops for need in op.needs if need in loaded)
    for prefix, buffers in (("in", read), ("out", written)):
        for number, buffer in enumerate(buffers):
            members = len(buffer.tensor.batch) if buffer.tensor.batch else 0
            # The assembler could move a load of memory that it takes to be constant ahead of the wait.
            is_aliased = buffer in read and (buffer in group.aliased or starts_early)
            b.declare(buffer, f"{prefix}{number}", dtype_of(buffer), buffer in written, members, is_aliased)
    # Declared in the order of the ops, which is the same in every variant.
    used = {value.source for nest in nests for value in nest.values if isinstance(value, ir.Argument)}
    arguments = (argument for op in group.with_inlined for argument in (*op.args, *op.kwargs.values()))
    for argument in (a for a in arguments if isinstance(a, HostNumber) and a in used):
        b.number(argument)
    thread = b.assign("thread", b.as_index(prim.thread_id()))
    if exceeds_grid:
        blocks = _build_rounds(b, schedules, blocks, thread)
    else:
        is_single = sum(s.blocks for s in schedules) == 1
        _build_schedules(b, schedules, 0 if is_single else b.assign("block", b.as_index(prim.block_id())), thread)

    parameters, shared = b.parameters(), shared_buffers(b.statements)
    limits.check_argument_bytes(limits.ARGUMENT_BYTES * sum(parameter.words for parameter in parameters))
    limits.check_block_shared_memory(shared, target)
    declared = Counter(buffer for s in schedules for buffer in s.shared_buffers)
    assert Counter(shared) == declared, f"the schedules allocate {shared}, but declare {list(declared.elements())}"
    header = [
        f"{counted(blocks, 'block') if isinstance(blocks, int) else 'blocks'} of {threads} threads",
        *(f"{b.pointer(buffer).identifier}: {buffer.tensor}" for buffer in (*read, *written)),
        *(
            f"{n.identifier} = {s}"
            for s, n in b.sizes.items()
            if isinstance(s, Symbolic) and formula(s) != n.identifier
        ),
    ]
    name = _kernel_name(group, schedules[0])
    source = print_kernel(name, (parameter.name for parameter in parameters), [*map(Comment, header), *b.statements])
    kernel = Kernel(name, source, parameters, threads, cluster, dynamic_bytes(shared), schedules[0].register_limits)
    kernel = replace(kernel, has_warpgroups=any(buffer.arrivals for buffer in shared), starts_early=starts_early)
    variant = Variant(kernel, blocks, b.scratch_buffers(), tuple(b.sizes), maps=b.tensor_maps())
    tensors = (*read, *written)
    return LoweredKernel(variant, tensors, tuple(b.numbers), tuple(schedules), bounds, target, group.dense_matmuls)


def _starts_early(schedule: Schedule) -> bool:
    return isinstance(schedule, Matmul) and schedule.starts_early


def _kernel_name(group: Group, first: Schedule) -> str:
    """The schedule's name, and then those of the first few ops that compute something. A prologue's do not count."""
    named = group.ops[group.ops.index(group.matmuls[0]) :] if group.matmuls else group.ops
    ops = {op.target.overloadpacket.__name__.strip("_"): bool(op.operands) for op in named}
    telling = [name for name in ops if ops[name] and name not in ("to_copy", "clone")] or list(ops)
    return "_".join([first.name, *telling[:_NAMED_OPS]])


def _build_rounds(b: KernelBuilder, schedules: Sequence[Schedule], blocks: Size, thread: Expr) -> Size:
    """Has each block do the work of several in turn, for more `blocks` than a grid can have. Gives the grid's size."""
    cluster = schedules[0].cluster
    grid, stop = limits.MOST_BLOCKS // cluster * cluster, b.size(blocks, "blocks")
    with b.loop("start", 0, stop, grid) as start:
        block = b.assign("block", prim.u64(prim.block_id()) + start)
        with b.if_(block < stop):
            _build_schedules(b, schedules, block, thread)
        b.barrier(Scope.of_cluster(cluster), "The next round reuses shared memory.")
    return least(blocks, grid)


def _build_schedules(b: KernelBuilder, schedules: Sequence[Schedule], block: Operand, thread: Expr) -> None:
    """Gives each schedule a range of the grid's blocks, and a branch of its own if there are several."""
    for s, stop in zip(schedules, itertools.accumulate(s.blocks for s in schedules), strict=True):
        first = stop - s.blocks
        branch: AbstractContextManager[None]
        if len(schedules) == 1:
            branch = nullcontext()
        elif s is schedules[-1] and schedules[0].cluster == 1:  # Whole clusters may leave blocks over.
            branch = b.else_()
        else:
            is_own = as_expr(block) < b.size(stop, "blocks")
            branch = b.elif_(is_own) if first else b.if_(is_own)
        with branch:
            b.comment(f"{s.name}: {s.describe()}")
            if _starts_early(schedules[0]) and not _starts_early(s):
                b.do(prim.wait_for_previous_kernel())
            s.build(b, 0 if s.blocks == 1 else b.let("block", block - b.size(first)), thread)


def _index_bounds(nests: Sequence[LoopNest]) -> tuple[Size, ...]:
    """The highest value of each index, divisor and loop. `INDEX_LIMIT` leaves room for a loop's padded end."""
    values = [value for nest in nests for value in nest.values if isinstance(value, ir.Indexed)]
    indices = [value.index for value in values] + [store.index for nest in nests for store in nest.stores]
    atoms = {atom for index in indices for atom in index.atoms()}
    bounds = [index.high for index in indices] + [atom.high for atom in atoms]
    bounds += [size for atom in atoms if isinstance(atom, Digit) for size in (atom.of.high, atom.unit)]
    bounds += [n for value in values if isinstance(value, ir.InRange) for n in (value.start, value.stop) if n]
    bounds += [variable.extent for nest in nests for variable in (nest.outer, *nest.columns)]
    return tuple(dict.fromkeys(bounds))
