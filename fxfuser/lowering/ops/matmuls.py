"""Matmuls that run on our tensor-core kernels. The schedule makes the product, and these add the bias."""

from dataclasses import dataclass
from typing import Any

from fxfuser.lowering import ir
from fxfuser.lowering.ir import Number, Unsupported, Value
from fxfuser.lowering.ops.element import Element
from fxfuser.lowering.ops.table import HEAVY, StandIn, aten, op
from fxfuser.partition.graph import HostNumber, Node


@dataclass(frozen=True)
class InKernel(StandIn):
    """A matmul that is routed to our kernel. Only these are in the op table: any other is a call."""

    op: Any


@op(InKernel(aten.mm.default), InKernel(aten.bmm.default), InKernel(aten.mv.default), cost=HEAVY)
def mm(element: Element, left: Node, right: Node) -> Value:
    return ir.Product(element.op, element.offset)


@op(InKernel(aten.addmm.default), cost=HEAVY)
def addmm(element: Element, bias: Node, left: Node, right: Node, beta: Number = 1, alpha: Number = 1) -> Value:
    if isinstance(beta, HostNumber) or isinstance(alpha, HostNumber) or 0 in (alpha, beta):
        raise Unsupported("it has a factor that is zero, or may be")
    product, start = ir.Product(element.op, element.offset), element.read(bias).widened()
    return (product if alpha == 1 else product * alpha) + (start if beta == 1 else start * beta)
