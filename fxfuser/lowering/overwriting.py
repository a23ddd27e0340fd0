"""Chooses the results that are written over an operand which dies in their step. That lowers the peak of memory."""

import logging
from collections.abc import Iterator

from fxfuser.lowering.ir import Store
from fxfuser.lowering.ir.size_class import GENERAL, SizeClass
from fxfuser.lowering.loops.nests import LoopNest, build_nests
from fxfuser.lowering.ops.table import aten
from fxfuser.lowering.schedules.dense.epilogue import read_epilogue
from fxfuser.lowering.schedules.matmul.work import read_work
from fxfuser.lowering.schedules.passes import passes_of
from fxfuser.lowering.schedules.reduction import has_scan
from fxfuser.partition.graph import Group, Kind, Node
from fxfuser.partition.in_place_reuse import vacancies
from fxfuser.partition.plan import Plan

log = logging.getLogger(__name__)

# The results of these calls are sure to be new, and to start an allocation.
_ALLOCATING_CALLS = (aten.convolution.default, aten.mm.default, aten.addmm.default, aten.bmm.default)


def find_in_place_reuse(plan: Plan) -> dict[Node, Node]:
    """Maps results to the buffers that they overwrite."""
    reused: dict[Node, Node] = {}
    for partition, dying, results in vacancies(plan):
        fitting = {(result, buffer) for buffer in dying for result in results if _fits(result, buffer)}
        if not fitting or not partition.group:
            continue
        taken: set[Node] = set()
        for result, buffer in _safe_pairs(partition.group, sorted(dying, key=is_own_buffer, reverse=True)):
            if (result, buffer) in fitting and result not in reused and buffer not in taken:
                log.debug("%s overwrites %s", result, buffer)
                reused[result] = buffer
                taken.add(buffer)
    return reused


def is_own_buffer(buffer: Node) -> bool:
    """Whether only the program can hold `buffer`. Of a saved tensor or a library's result, each call must ask."""
    return buffer.kind is Kind.COMPUTE or buffer.target in _ALLOCATING_CALLS


def _fits(result: Node, buffer: Node) -> bool:
    return result.tensor.dtype == buffer.tensor.dtype and result.layout.numel == buffer.layout.numel


def _safe_pairs(group: Group, buffers: list[Node]) -> Iterator[tuple[Node, Node]]:
    """The stored ops and `buffers` for which each element is read only by the thread that replaces it, and before."""
    operands = {need for each in (*group.dense_matmuls, *group.matmuls) for need in each.needs}
    try:
        if group.matmuls and not read_work(group).is_plain:
            return
        nests = build_nests(group.epilogue, SizeClass())
        # A fused matmul moves these nests onto loops of its own. Its library route runs them as they are.
        epilogue = read_epilogue(group, GENERAL) if group.dense_matmuls else None
    except Exception:  # Its launch meets the same failure, and reports it.
        log.debug("the ops %s have no loop nests", list(group.ops), exc_info=True)
        return
    for buffer in (buffer for buffer in buffers if buffer not in operands):
        readers = [nest for nest in nests if any(load.buffer is buffer for load in nest.loads)]
        for store in readers[0].stores if len(readers) == 1 and not has_scan(readers[0]) else ():
            is_only_store = sum(other.op is store.op for nest in nests for other in nest.stores) == 1
            is_safe = is_only_store and not store.op.is_matmul and _follows_its_loads(store, buffer, readers[0])
            if is_safe and (epilogue is None or epilogue.is_read_where_stored(buffer, store.op)):
                yield store.op, buffer


def _follows_its_loads(store: Store, buffer: Node, nest: LoopNest) -> bool:
    """Whether `nest` loads `buffer` only where `store` writes, and in no later pass along a row."""
    if any(load.buffer is buffer and load.index != store.index for load in nest.loads):
        return False
    if not nest.columns:
        return True
    # A result for a whole row is in no pass. All of the row's threads read what it would overwrite.
    touching = [p for p in passes_of(nest) if store in p.stores or any(load.buffer is buffer for load in p.loads)]
    return bool(touching) and store in touching[-1].stores
