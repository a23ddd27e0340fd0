"""Lowers a plan to a program: a launch for each kernel partition, and calls for the rest."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate

from fxfuser.lowering.kernel import LoweredKernel, lower_kernel
from fxfuser.lowering.writer import Scratch
from fxfuser.partition.graph import Group, Kind, Node, in_program_order
from fxfuser.partition.layout import TensorType
from fxfuser.partition.plan import Partition, Plan
from fxfuser.partition.sizes import static
from fxfuser.runtime import buffers
from fxfuser.runtime.overlap import refuse_overlap
from fxfuser.runtime.program import Call, Launch, Program, Ref

aten = torch.ops.aten


@dataclass(frozen=True)
class LoweredPlan:
    program: Program
    launches: dict[Partition, tuple[Launch, LoweredKernel | None]]


def lower_plan(plan: Plan) -> LoweredPlan:
    return _Lowering(plan).run()


def _references(value: Any) -> Any:
    return map_aggregate(value, lambda item: Ref(item.name) if isinstance(item, Node) else item)


def _call(node: Node) -> Call:
    return Call(node.name, node.target, _references(node.args), _references(node.kwargs))


def _allocation(name: str, type: TensorType) -> Call:
    sizes, strides, _ = type.layout
    if type.device.type == "cuda" and not type.storage_offset:
        return Call(name, torch.empty_strided, (sizes, strides), {"dtype": type.dtype, "device": type.device})
    return Call(name, buffers.allocate, (sizes, strides, type.storage_offset, type.dtype, type.device))


class _Lowering:
    def __init__(self, plan: Plan) -> None:
        self.plan, graph = plan, plan.graph
        self.steps: list[Call | Launch] = []
        self.launches: dict[Partition, tuple[Launch, LoweredKernel | None]] = {}
        calls = [node for node in graph.nodes if node.kind in (Kind.ATEN, Kind.META)]
        taken = [*graph.returned, *(tensor for call in calls for tensor in call.inputs)]
        self.built_views = {view for tensor in taken for view in tensor.view_chain()}
        """A view that only kernels read is an index map there, and is never made."""
        self.laid_out = {need for node in graph.nodes if node.kind in (Kind.COMPUTE, Kind.VIEW) for need in node.needs}
        self.updated = {node.storage for node in graph.nodes if node.parent and node.kind in (Kind.COMPUTE, Kind.ATEN)}

    def run(self) -> LoweredPlan:
        graph = self.plan.graph
        if graph.frees_arguments:
            # Dynamo has checked the types of a forward graph's arguments, but nobody those of saved tensors.
            self._check_types(graph.arguments)
        elif not self.updated.isdisjoint(graph.arguments) and len(graph.traced_storage) > 1:
            self._check_overlap(graph.traced_storage)
        for partition in self.plan.partitions:
            if partition.group:
                self._launch(partition, partition.group)
                continue
            for node in partition.nodes:
                if node.kind is not Kind.VIEW or node in self.built_views:
                    self.steps.append(_call(node))
                    self._check_types([node])
        constants = {n.name: n.target for n in graph.nodes if n.kind is Kind.INPUT and n.target is not None}
        arguments = tuple(node.name for node in graph.arguments)
        return LoweredPlan(Program(arguments, constants, tuple(self.steps), _references(graph.outputs)), self.launches)

    def _check_overlap(self, storages: Mapping[Node, int]) -> None:
        """Nor does Dynamo notice if arguments that were apart when traced overlap in a later call."""

        def size(type: TensorType) -> int | None:
            return (
                static(type.layout.span) * type.dtype.itemsize * (type.layout.numel != 0)
                if type.layout.is_static
                else None
            )

        facts = tuple((size(node.tensor), node in self.updated, storage) for node, storage in storages.items())
        self.steps.append(Call("no overlap", refuse_overlap, (_references(list(storages)), facts)))

    def _check_types(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            is_relied_on = node in self.laid_out and node.parent is None and node not in self.updated
            if is_relied_on and node.type and node.layout.is_static and node.target is not torch.empty_strided:
                traced = (*node.layout[:2], node.tensor.dtype)
                self.steps.append(Call(node.name, buffers.as_traced, (Ref(node.name), *traced, node.name)))

    def _launch(self, partition: Partition, group: Group) -> None:
        device, fresh = group.ops[0].tensor.device, [op for op, _ in group.stores if not op.updates_in_place]
        self.steps += [_allocation(op.name, op.tensor) for op in fresh]
        lowered, failure = None, None
        try:
            lowered = lower_kernel(group)
        except Exception as error:
            failure = error
        taken = [self._argument(argument, device, k) for k, argument in enumerate(lowered.arguments if lowered else ())]
        outside = [need for op in group.ops for need in op.needs if need not in group.ops]
        args = tuple(dict.fromkeys([*taken, *(Ref(node.name) for node in (*outside, *fresh))]))
        loose = [node for node in (*outside, *fresh) if node.kind is not Kind.COMPUTE or node.tensor.storage_offset]
        fallback = _in_pytorch(group, args, fresh)
        launch = Launch(
            lowered.kernel if lowered else None, device, args, frozenset(_references(loose)), fallback, failure
        )
        self.steps.append(launch)
        self.launches[partition] = launch, lowered

    def _argument(self, argument: Node | Scratch, device: torch.device, position: int) -> Ref:
        if isinstance(argument, Node):
            return Ref(argument.name)
        # No node's name holds a space.
        name = f"{argument.name} {len(self.launches)}"
        if argument.is_tickets:
            self.steps.append(Call(name, buffers.tickets, (argument.count, position, device)))
        else:
            self.steps.append(
                Call(name, torch.empty, (argument.count,), {"dtype": argument.dtype.torch, "device": device})
            )
        return Ref(name)


def _in_pytorch(group: Group, args: tuple[Ref, ...], fresh: list[Node]) -> Program:
    """The group's ops as ATen calls, which fill the buffers that its kernel would."""
    views = {view for op in group.ops for tensor in op.inputs for view in tensor.view_chain()}
    steps = []
    for node in in_program_order([*group.ops, *views]):
        call = _call(node)
        shapes = {k: arg for k, arg in enumerate(node.args) if isinstance(arg, TensorType)}
        steps += [_allocation(f"{node.name} {k}", type) for k, type in shapes.items()]
        arguments = tuple(Ref(f"{node.name} {k}") if k in shapes else arg for k, arg in enumerate(call.args))
        if node in fresh:
            steps.append(Call(f"{node.name} value", call.function, arguments, call.kwargs))
            steps.append(Call(node.name, aten.copy_.default, (Ref(node.name), Ref(f"{node.name} value"))))
        else:
            steps.append(Call(node.name, call.function, arguments, call.kwargs))
    return Program(tuple(ref.name for ref in args), {}, tuple(steps), ())
