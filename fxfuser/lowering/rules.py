"""Answers the partitioner's questions from the op table and the schedules, so that they cannot drift apart."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxfuser.core.layout import Layout, TensorType
from fxfuser.core.sizes import Size, typical
from fxfuser.language.dtypes import FROM_TORCH
from fxfuser.language.kernel import KernelBuildError
from fxfuser.language.target import Target
from fxfuser.lowering import ir
from fxfuser.lowering.ir import Guard, Unsupported, Value
from fxfuser.lowering.ir.index import Index, Lookup, Var, image, walk
from fxfuser.lowering.ir.size_class import GENERAL, SizeClass
from fxfuser.lowering.matmul_routing import routed
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.ops.element import Element, dtype_of
from fxfuser.lowering.ops.float8 import refusal_of_float8
from fxfuser.lowering.ops.table import aten, is_cheap
from fxfuser.lowering.schedules import MOST_OPS, schedule
from fxfuser.lowering.schedules.dense.epilogue import read_epilogue
from fxfuser.lowering.schedules.dense.problem import MATMULS, check_matmul, have_one_left_operand
from fxfuser.lowering.schedules.matmul.problem import HALVES
from fxfuser.lowering.timing.cuts import microseconds_of, why_slower_than_parts
from fxfuser.lowering.timing.dense import estimate_dense, fastest_layout, library_microseconds
from fxfuser.lowering.variants import class_at_hints
from fxfuser.partition.graph import Answers, Group, HostNumber, Node, Refusal

log = logging.getLogger(__name__)

_NOT_IN_THE_TABLE = "it is not in the op table"
_ALSO_TAKE_HOST_TENSORS = (
    aten._to_copy.default,
    aten.copy.default,
    aten.copy_.default,
    aten.fill.Tensor,
    aten.masked_fill.Tensor,
    aten.index_put_.default,
)


class _Reads:
    """Stands in for the inliner, and notes what one op reads."""

    def __init__(self) -> None:
        self.footprints: list[tuple[Node, Layout | None]] = []
        self.has_lookups = False

    def read(self, tensor: Node, offset: Index, guard: Guard) -> Value:
        is_exact = not guard and tensor.tensor.dtype.itemsize == tensor.base.tensor.dtype.itemsize
        self.footprints.append((tensor, image(offset) if is_exact else None))
        return ir.Load(tensor, offset, guard, dtype_of(tensor))

    def lookup(self, value: Value, extent: Size) -> Lookup:
        self.has_lookups = True
        return Lookup(value, extent, len(self.footprints))

    def stand_in(self, op: Node, row: Index, extent: Size) -> Value | None:
        # A scan can be expanded only along a row. Left as it is, it counts as reading all of its operand.
        return ir.constant(0, dtype_of(op)) if OPS[op.target].is_scan else None


class KernelRules:
    """The partitioner's `Rules`, for kernels on the devices of `targets`. Ops elsewhere are left to PyTorch.

    Unless `strict`, an internal error in lowering an op or scheduling a group only refuses that one.
    """

    most_ops = MOST_OPS

    def __init__(
        self, targets: Mapping[torch.device, Target], strict: bool = True, disabled: Collection[str] = ()
    ) -> None:
        self.targets, self._strict = targets, strict
        self._disabled = disabled
        self._estimates_time = "estimate_time" not in disabled
        self.answers = Answers()
        self.failed_ops: set[str] = set()
        """The names of the ops that an internal error has left to PyTorch."""
        self._whole_reads: dict[Node, list[tuple[Node, Layout]]] = {}

    def shape_only_arguments(self, target: Any) -> tuple[int, ...]:
        return OPS[target].shape_only if target in OPS else ()

    def is_divisible(self, op: Node) -> bool:
        return not (OPS[op.target].is_scan or OPS[op.target].scatters or op.tensor.batch or op.is_matmul)

    def takes_host_tensors(self, target: Any) -> bool:
        return target in OPS and (torch.Tag.pointwise in target.tags or target in _ALSO_TAKE_HOST_TENSORS)

    def routed(self, node: Node) -> Node:
        if node.type is None or node.type.device not in self.targets:
            return node
        try:
            return routed(node, self.targets[node.type.device], self._disabled)
        except Unsupported as reason:
            return replace(node, reason=str(reason))
        except Exception as error:
            return replace(node, reason=self._internal_error(error, node))

    def why_not_lowered(self, node: Node) -> str | None:
        if node.target not in OPS:
            return _NOT_IN_THE_TABLE
        tensors = [node, *node.inputs, *(tensor.base for tensor in node.inputs)]
        if any(tensor.type is None for tensor in tensors):
            return "it takes a tensor that is not plain and strided"
        types: list[TensorType] = [tensor.tensor for tensor in tensors]
        if any(not isinstance(size, int) and typical(size) < 1 for type in types for size in type.layout.sizes):
            return "it was traced with an empty tensor of symbolic size"
        numbers = [argument for argument in (*node.args, *node.kwargs.values()) if isinstance(argument, HostNumber)]
        if unknown := [holder.dtype for holder in (*types, *numbers) if holder.dtype not in FROM_TORCH]:  # type: ignore[attr-defined]
            return f"kernels have no {unknown[0]}"
        if not self.targets:
            return "CPU tensors run in PyTorch"
        own = (node, *(tensor for tensor in node.arguments if tensor.type))
        if refusal := refusal_of_float8(node.target, (tensor.tensor.dtype for tensor in own)):
            return refusal
        if node.tensor.device not in self.targets or any(type.device != node.tensor.device for type in types):
            return f"not all its tensors are on one {next(iter(self.targets)).type} device"
        if node.kwargs.get("pin_memory") or node.layout.numel == 0:
            return "its result is pinned or empty"
        if any(isinstance(argument, complex) for argument in (*node.args, *node.kwargs.values())):
            return "it takes a complex number"
        try:
            self._whole_reads[node] = self._reads(node, node.footprint)
        except Unsupported as reason:
            return str(reason)
        except Exception as error:
            return self._internal_error(error, node)
        return None

    def reads(self, op: Node, region: Layout) -> list[tuple[Node, Layout]]:
        return self._whole_reads[op] if region == op.footprint else self._reads(op, region)

    @staticmethod
    def _reads(op: Node, region: Layout) -> list[tuple[Node, Layout]]:
        entry = OPS[op.target]
        domain = entry.domain(op)
        region = domain if entry.scatters else region
        if region.numel == 0:
            raise Unsupported("it scatters nothing")
        source, offset = _Reads(), walk(Index.of(Var("i", region.numel)), region)
        entry.lower(Element(source, op, offset, (), domain), *op.args, **op.kwargs)
        # Indices are needed whole: PyTorch checks them all, should this op's kernel fail to build.
        exact = [] if source.has_lookups else source.footprints
        found = [(tensor.base, footprint or tensor.footprint) for tensor, footprint in exact]
        unread = [t for t in op.operands if t.layout.numel != 0 and not any(t is tensor for tensor, _ in exact)]
        return found + [(tensor.base, tensor.footprint) for tensor in unread]

    def is_cheap(self, op: Node) -> bool:
        return is_cheap(op)

    def is_dense_matmul(self, call: Node) -> bool:
        is_plain = call.target in MATMULS and call.reason == _NOT_IN_THE_TABLE
        return is_plain and call.type is not None and call.type.dtype in HALVES and call.type.device in self.targets

    def why_no_epilogue(self, matmul: Node) -> str | None:
        try:
            check_matmul(matmul, self.targets[matmul.tensor.device])
        except Unsupported as reason:
            return str(reason)
        return None

    def can_share_a_kernel(self, matmuls: Sequence[Node]) -> bool:
        return have_one_left_operand(matmuls)

    def library_microseconds(self, matmul: Node) -> float:
        return library_microseconds(matmul, self.targets[matmul.tensor.device])

    def refusal(self, group: Group) -> Refusal | None:
        target = self.targets[group.ops[0].tensor.device]
        try:
            if group.dense_matmuls:
                schedule(group, target, GENERAL)
                return None
            schedules = schedule(group, target, SizeClass())
            nests = [nest for s in schedules for nest in s.nests]
            is_symbolic = any(not isinstance(nest.elements, int) for nest in nests)
            if is_symbolic and len(nests) + sum(len(nest.reductions) for nest in nests) > 1:
                # That variant plans for larger sizes than the traced ones, and so for more shared memory.
                schedule(group, target, GENERAL, must_accept=True)
            slowness = why_slower_than_parts(group, schedules, target) if self._estimates_time else None
            if slowness and is_symbolic:
                # A call runs the variant for its own sizes, which may have vectors where these schedules have none.
                specialized = schedule(group, target, class_at_hints(group), must_accept=True)
                slowness = why_slower_than_parts(group, specialized, target)
        except Unsupported as reason:
            return Refusal(str(reason), reason.conflict)
        except Exception as error:
            return Refusal(self._internal_error(error))
        return Refusal(slowness, is_only_slow=True) if slowness else None

    def microseconds(self, group: Group) -> float:
        target = self.targets[group.ops[0].tensor.device]
        try:
            if group.dense_matmuls:
                return estimate_dense(fastest_layout(read_epilogue(group, GENERAL), target)).microseconds
            return microseconds_of(group, target, class_at_hints(group))
        except Exception as error:
            self._internal_error(error)
            return math.inf

    def _internal_error(self, error: Exception, op: Node | None = None) -> str:
        """Returns `error` as the reason for a refusal. Under `strict` it raises."""
        reason = f"lowering failed with {type(error).__name__}: {error}"
        if self._strict:
            raise KernelBuildError(reason) from error
        log.info("lowering failed for %s", op or "a group", exc_info=error)
        if op:
            self.failed_ops.add(op.name)
        return reason
