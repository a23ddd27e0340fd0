"""What the producer of every kernel with warpgroups does alike: electing its leader, and waiting for a free stage."""

from fxfuser.language.primitives import WARP
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import Expr, prim
from fxfuser.lowering.codegen.statements import Scope

PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232
"""How a producer and two consumers can share a multiprocessor's registers, for each thread."""


def elect_leader(b: KernelBuilder, thread: Expr, consumer_threads: int) -> Expr:
    """A mask for the thread that issues the copies. The producer's threads come after the consumers'."""
    return b.assign("is_leader", prim.elect_one() & (thread < consumer_threads + WARP))


def wait_until_empty(b: KernelBuilder, empty: Expr, stage: Expr, parity: Expr) -> None:
    """Has all the producer's threads wait, since copies are slow to start in a warp that has split."""
    b.do(prim.wait_for_phase(empty, stage, parity))
    b.barrier(Scope.WARPGROUP, "A warp that lagged could miss its phase.")
