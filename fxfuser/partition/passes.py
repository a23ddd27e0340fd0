"""The partitioner's passes in order, the state that they share, and that state as text."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import fx

from fxfuser.core.passes import Pass
from fxfuser.partition.aliasing import read_graph
from fxfuser.partition.delaying import move_side_work_later
from fxfuser.partition.demand import Demand
from fxfuser.partition.epilogues import with_epilogues
from fxfuser.partition.fusibility import FusibilityCache
from fxfuser.partition.fusion import earliest_slots, unfused_slots
from fxfuser.partition.graph import Graph, Group, Kind, Node, Rules
from fxfuser.partition.memory import MORE_MEMORY, MemoryModel
from fxfuser.partition.overlapping import overlapped
from fxfuser.partition.placement import Cost, Placement
from fxfuser.partition.plan import Plan, assemble
from fxfuser.partition.refine import refined
from fxfuser.partition.timeline import Order, order_of
from fxfuser.partition.turns import with_chunks_in_turn

log = logging.getLogger(__name__)


@dataclass
class Partitioning:
    """The arguments of `partition`, and what its passes have made so far."""

    fx_graph: fx.Graph
    module: fx.GraphModule
    rules: Rules
    skip_unused: bool
    frees_arguments: bool
    graph: Graph = field(init=False)
    memory: MemoryModel = field(init=False)
    demand: Demand = field(init=False)
    fusibility: FusibilityCache = field(init=False)
    placement: Placement | None = None
    order: Order | None = None
    plan: Plan | None = None
    why_unmerged: str = "fuse_ops is disabled"
    """Becomes `Plan.why_unmerged`. Each pass that merges kernels replaces it."""


def analyze_graph(state: Partitioning) -> None:
    """Tells views from ops and calls, and then finds the used part of each result and what touches each buffer."""
    graph = read_graph(state.fx_graph, state.module, state.rules, state.frees_arguments)
    state.graph = with_chunks_in_turn(graph, state.fx_graph)
    state.demand = Demand(state.graph, state.rules, state.skip_unused)
    state.memory = MemoryModel(state.graph)
    state.fusibility = FusibilityCache(state.rules, op_count=len(state.demand.reads))


def fuse_ops(state: Partitioning) -> None:
    """Puts each op in the earliest kernel that can take it."""
    slots = earliest_slots(state.graph, state.demand, state.fusibility, state.memory)
    state.placement = Placement(state.graph, state.demand, slots)
    state.why_unmerged = f"refine_partitions is disabled, or {MORE_MEMORY}"


def refine_partitions(state: Partitioning) -> None:
    """Merges kernels and moves ops between them. It leaves an unfused graph alone, since every move would fuse."""
    if state.placement is not None:
        state.placement = refined(state.placement, state.fusibility, state.memory)
        state.why_unmerged = MORE_MEMORY


def delay_side_work(state: Partitioning) -> None:
    """Moves the copies of weights, and their kind, to the last kernel before their reader."""
    if state.placement is not None:
        move_side_work_later(state.placement, state.fusibility, state.memory)


def order_steps(state: Partitioning) -> None:
    """Lists the kernels and calls in run order. Without fusion, each op is a kernel of its own."""
    state.order = order_of(state.placement or Placement(state.graph, state.demand, unfused_slots(state.graph)))


def overlap_collectives(state: Partitioning) -> None:
    """Starts collectives early and waits for them late, so that independent work runs in between."""
    assert state.order is not None
    state.order = overlapped(state.order, state.graph, state.demand, state.fusibility)


def fuse_epilogues(state: Partitioning) -> None:
    """Puts a dense matmul in one kernel with ops that follow it, where that is estimated to be faster."""
    assert state.order is not None
    state.order = with_epilogues(state.order, state.graph, state.demand, state.fusibility, state.memory)


def place_views(state: Partitioning) -> None:
    """Makes the plan: each view goes to a meta partition, or is cloned into the kernels that read through it."""
    assert state.order is not None
    state.plan = assemble(state.graph, state.order, state.why_unmerged)
    log.info("planned %d partitions: %s", len(state.plan.partitions), state.plan.cost)


PASSES: tuple[Pass[Partitioning], ...] = (
    # First, since every cost and refusal below depends on the parts of buffers that ops read and store.
    Pass(analyze_graph),
    # Greedy and acyclic by construction. It aims at the fewest kernels, which ranks above I/O.
    Pass(fuse_ops),
    # Starts from that valid placement, and keeps only moves that lower its cost.
    Pass(refine_partitions),
    # After the moves that lower the cost, which it keeps.
    Pass(delay_side_work),
    # Kernels are final from here on, so the order no longer needs slots.
    Pass(order_steps),
    # After fusion, so that no value goes through memory for the sake of overlap.
    Pass(overlap_collectives),
    # After the kernels are final, since its gain is what those would cost without the matmul.
    Pass(fuse_epilogues),
    # Last: views are free and never force a cut, so they follow their readers wherever those went.
    Pass(place_views),
)


def show(state: Partitioning) -> str:
    """The latest result as text: the nodes, then the kernels and calls in order, and at last the partitions."""
    if state.plan:
        return _numbered(state.plan.cost, (f"{p.kind:<7}{_names(p.nodes)}" for p in state.plan.partitions))
    if order := state.order or (order_of(state.placement) if state.placement else None):
        return _numbered(order.cost, map(_step_line, order.steps))
    return "".join(_node_lines(state.graph))


def _numbered(cost: Cost, lines: Iterable[str]) -> str:
    return f"{cost}\n" + "".join(f"{number:>4}  {line}\n" for number, line in enumerate(lines))


def _names(nodes: Iterable[Node]) -> str:
    return ", ".join(node.name for node in nodes)


def _step_line(step: Group | Node) -> str:
    if isinstance(step, Group):
        return f"kernel {_names(step.ops)} -> {_names(op for op, _ in step.stores)}"
    return f"{step.kind.name.lower():<7}{step.name}"


def _node_lines(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        line = f"{node.kind.name.lower():<8}{node.name}"
        if node.type:
            line += f": {node.type}"
        if node.kind is Kind.VIEW:
            line += f" of {node.base.name}"
        elif node.needs:
            line += f" from {_names(node.needs)}"
        yield f"{line} ({node.reason})\n" if node.reason else f"{line}\n"
