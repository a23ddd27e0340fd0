"""Lowers a plan to a program: a launch for each kernel partition, and calls for the rest."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxfuser.core.layout import TensorType
from fxfuser.core.passes import PassRunner
from fxfuser.core.sizes import Symbol, free_symbols, static
from fxfuser.core.torch_internals import is_builtin
from fxfuser.language.target import Target
from fxfuser.lowering.attention.op import is_generated
from fxfuser.lowering.launches import Specializer
from fxfuser.lowering.overwriting import find_in_place_reuse, is_own_buffer
from fxfuser.lowering.passes import PROGRAM_PASSES
from fxfuser.lowering.steps import BINDINGS_WITH_OUT, allocation, call_of, filling_call, refs_of
from fxfuser.partition.graph import Group, Kind, Node
from fxfuser.partition.plan import Partition, Plan
from fxfuser.runtime import buffers
from fxfuser.runtime.overlap import OverlapCheck, check_some, refuse_offsets, refuse_strides
from fxfuser.runtime.program import Call, Launch, Program, Ref, Step, View, names_read, references
from fxfuser.runtime.program_source import program_text

aten = torch.ops.aten


@dataclass(frozen=True)
class LoweredPlan:
    """A program, with what still ties it to its plan."""

    program: Program
    specializer: Specializer
    launches: dict[Partition, Launch]
    check_arguments: Callable[[Sequence[Any]], None] | None
    """The program's check for overlap, as a function of all its arguments."""


def new_specializer(disabled: Collection[str]) -> Specializer:
    return Specializer(specializes="specialize_sizes" not in disabled)


def lower_plan(
    plan: Plan,
    targets: Mapping[torch.device, Target],
    is_guarded: bool = True,
    passes: PassRunner | None = None,
    specializer: Specializer | None = None,
    subgraph_steps: Mapping[Node, Sequence[Step]] | None = None,
) -> LoweredPlan:
    """Lowers `plan`. `is_guarded` says whether Dynamo checks the arguments' strides before each call.

    `subgraph_steps` has the steps for each call of compiled subgraphs or of attention, and none for a result that those
    steps make. They must come from the same `specializer`.
    """
    passes = passes or PassRunner()
    lowering = _Lowering(plan, targets, passes.disabled, specializer or new_specializer(passes.disabled))
    lowered = lowering.run(is_guarded, subgraph_steps or {})
    return replace(lowered, program=passes.run("program", PROGRAM_PASSES, lowered.program, program_text))


def _source_of_layout(node: Node) -> Node:
    """The tensor whose strides decide those of `node`, which may be an alias such as its `view_as_real`.

    A lazy conjugate has no layout that can be checked, so the alias that undoes it stands in.
    """
    while node.parent and node.kind in (Kind.META, Kind.VIEW) and not _undoes_a_conjugate(node):
        node = node.parent
    return node


def _undoes_a_conjugate(node: Node) -> bool:
    return node.target is aten._conj.default and node.parent is not None and node.storage.type is None


class _Lowering:
    def __init__(
        self, plan: Plan, targets: Mapping[torch.device, Target], disabled: Collection[str], specializer: Specializer
    ) -> None:
        self.plan, self.targets, graph = plan, targets, plan.graph
        self.steps: list[Step] = []
        self.specializer = specializer
        self.launches: dict[Partition, Launch] = {}
        computed = {op for partition in plan.partitions if partition.group for op in partition.group.ops}
        calls = [node for node in graph.nodes if node.kind in (Kind.ATEN, Kind.META) and node not in computed]
        taken = [*graph.returned, *(tensor for call in calls for tensor in call.inputs)]
        taken += [number for node in graph.nodes for number in node.numbers]
        self.built_views = {view for tensor in taken for view in tensor.view_chain()}
        """The views that become tensors. One that only kernels read is an index map there."""
        seen = [*graph.returned, *(tensor for call in calls if not is_builtin(call.target) for tensor in call.inputs)]
        self.true_views = {alias for tensor in seen for alias in tensor.alias_chain()}
        """The views that other code sees, and that must so share their base's version counter."""
        self.known_layouts = {node for node in graph.nodes if node.kind is Kind.COMPUTE} | computed
        """The tensors that are certain to have their traced layout."""
        users = [
            node for node in graph.nodes if node in self.known_layouts or node.kind is Kind.VIEW or node.target is list
        ]
        users += [call for call in calls if is_generated(call.target)]
        self.laid_out = {_source_of_layout(need) for node in users for need in node.needs} - graph.in_flight
        """The tensors whose layout is relied on. A collective's result is checked only after its wait."""
        self.updated = graph.updated
        self.check_arguments: Callable[[Sequence[Any]], None] | None = None
        self.reused = {} if "reuse_in_place" in disabled else find_in_place_reuse(plan)
        """For a result, the dead operand whose buffer it overwrites."""
        self.defined: set[Symbol] = set()
        self.symbols_of: dict[Node, list[Symbol]] = {}
        for symbol, source in graph.sources.items():
            self.symbols_of.setdefault(source.node, []).append(symbol)

    def run(self, is_guarded: bool, subgraph_steps: Mapping[Node, Sequence[Step]]) -> LoweredPlan:
        graph = self.plan.graph
        inputs = [node for node in graph.nodes if node.kind is Kind.INPUT]
        for node in inputs:
            self._define_symbols(node)
        if graph.frees_arguments:
            # Dynamo has checked the types of a forward graph's arguments, but nobody those of saved tensors.
            self._check_types(graph.arguments)
        else:
            if not is_guarded:
                self._check_strides(graph.arguments)
            self.known_layouts.update(inputs)
            if not self.updated.isdisjoint(graph.arguments) and len(graph.traced_storage) > 1:
                self._check_overlap(graph.traced_storage)
            self._check_offsets(node for node in graph.nodes if node.kind is Kind.COMPUTE)
        for partition in self.plan.partitions:
            if partition.group:
                self._launch(partition, partition.group)
                continue
            for node in partition.nodes:
                if node.kind is Kind.VIEW:
                    self.steps += [self._view(node)] if node in self.built_views else []
                elif node in subgraph_steps and not subgraph_steps[node]:  # An earlier step has made it.
                    self.known_layouts.add(node)
                elif self._can_fill_a_buffer(node):
                    self._fill_a_buffer(node)
                else:
                    self.steps += subgraph_steps.get(node) or [call_of(node)]
                    self._define_symbols(node)
                    self._check_types([node])
        read = {ref.name for ref in references(refs_of(graph.outputs))}.union(*map(names_read, self.steps))
        constants = {node.name: node.target for node in inputs if node.target is not None and node.name in read}
        arguments = tuple(node.name for node in graph.arguments)
        program = Program(arguments, constants, tuple(self.steps), refs_of(graph.outputs))
        return LoweredPlan(program, self.specializer, self.launches, self.check_arguments)

    def _has_known_sizes(self, node: Node) -> bool:
        """Whether `node` is one plain tensor, whose layout can be worked out at this step."""
        return bool(node.type and not node.type.batch and self.defined.issuperset(free_symbols(*node.layout.numbers)))

    def _view(self, node: Node) -> Step:
        base = node.base
        is_settled = base in self.known_layouts and base not in self.updated and self._has_known_sizes(base)
        is_plain = is_settled and self._has_known_sizes(node) and node.tensor.dtype == base.tensor.dtype
        if is_plain and node not in self.true_views:
            return View(node.name, Ref(base.name), *node.layout)
        return replace(call_of(node), is_optional=True)

    def _can_fill_a_buffer(self, node: Node) -> bool:
        is_dense = node.target in BINDINGS_WITH_OUT and all(tensor.type for tensor in node.inputs)
        return is_dense and node not in self.updated and self._has_known_sizes(node)

    def _fill_a_buffer(self, node: Node) -> None:
        """Calls a matmul with `out=`. Its result then has the traced layout without a check, and can be recycled."""
        self.steps += [allocation(node.name, node.tensor), filling_call(node)]
        self._define_symbols(node)
        self.known_layouts.add(node)

    def _check_overlap(self, storages: Mapping[Node, int]) -> None:
        """Adds a check that arguments that were apart when traced still are. Dynamo has no guard for that."""

        def size(type: TensorType) -> int | None:
            if not type.layout.is_static:
                return None
            return static(type.layout.span) * type.dtype.itemsize if type.layout.numel else 0

        facts = tuple((size(node.tensor), node in self.updated, storage) for node, storage in storages.items())
        check, positions = OverlapCheck(facts), [k for k, n in enumerate(self.plan.graph.arguments) if n in storages]
        self.steps.append(Call("no overlap", check, (refs_of(list(storages)),)))
        is_all = len(positions) == len(self.plan.graph.arguments)
        self.check_arguments = check if is_all else functools.partial(check_some, check, positions)

    def _check_offsets(self, ops: Iterable[Node]) -> None:
        """Adds a check that no argument has moved within its storage, from whose start `as_strided_scatter` counts."""
        bases = (op.args[0].storage for op in ops if op.target is aten.as_strided_scatter.default)
        if arguments := [base for base in dict.fromkeys(bases) if base.kind is Kind.INPUT]:
            offsets = tuple(base.tensor.storage_offset for base in arguments)
            self.steps.append(Call("same offsets", refuse_offsets, (refs_of(arguments), offsets)))

    def _check_strides(self, arguments: Sequence[Node]) -> None:
        """Adds steps that copy an argument with other strides than were traced, or refuse it if it is updated."""
        self._check_types(arguments)
        for node in (node for node in arguments if node in self.updated and self._has_known_sizes(node)):
            self.steps.append(Call("same strides", refuse_strides, (Ref(node.name), node.layout.strides)))

    def _check_types(self, nodes: Iterable[Node]) -> None:
        """Adds steps that bring those of `nodes` that kernels or views rely on into their traced layout."""
        for node in nodes:
            is_callers = node.kind is Kind.INPUT and node in self.updated  # A copy would not get the update to them.
            may_be_copied = node.parent is None or (_undoes_a_conjugate(node) and node.storage not in self.updated)
            is_relied_on = node in self.laid_out and may_be_copied and not is_callers
            if is_relied_on and node.target is not torch.empty_strided and self._has_known_sizes(node):
                self.known_layouts.add(node)
                traced = (*node.layout[:2], node.tensor.dtype)
                self.steps.append(Call(node.name, buffers.as_traced, (Ref(node.name), *traced, node.name)))

    def _define_symbols(self, node: Node) -> None:
        for symbol in self.symbols_of.get(node, ()):
            _, query, arguments = self.plan.graph.sources[symbol]
            self.steps.append(Call(symbol, query or int, (Ref(node.name), *arguments), is_optional=True))
            self.defined.add(symbol)

    def _buffer_for(self, op: Node) -> list[Step]:
        if not (operand := self.reused.get(op)):
            return [allocation(op.name, op.tensor)]
        if is_own_buffer(operand):
            return [View(op.name, Ref(operand.name), *op.layout)]
        # The program trades the operand for an alias. Whoever else holds it then counts as a user of its storage.
        alias = View(operand.name, Ref(operand.name), *operand.layout)
        return [alias, Call(op.name, buffers.reuse_if_unshared, (Ref(operand.name), *op.layout[:2]))]

    def _aliased(self, group: Group) -> frozenset[Node]:
        """The operands that a result overwrites, and the arguments that were traced on an updated storage."""
        traced, stored = self.plan.graph.traced_storage, [op for op, _ in group.stores]
        updated = {traced[storage] for op in stored for storage in op.storages if storage in traced}
        needs = {need for op in group.ops for need in op.needs}
        beside = (need for need in needs if not updated.isdisjoint(map(traced.get, need.storages)))
        return frozenset([*(self.reused[op] for op in stored if op in self.reused), *beside])

    def _launch(self, partition: Partition, group: Group) -> None:
        self.steps += [step for op, _ in group.stores if not op.updates_in_place for step in self._buffer_for(op)]
        group = replace(group, aliased=self._aliased(group))
        self.launches[partition] = launch = self.specializer.launch_of(group, self.targets[group.ops[0].tensor.device])
        self.steps.append(launch)
        self.specializer.on_launch(launch)
