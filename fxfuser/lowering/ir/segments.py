"""Reductions over a range that comes from data."""

from fxfuser.lowering.ir.index import Var
from fxfuser.lowering.ir.values import Value


class SegmentReduce(Value):
    """`body` combined over `length` values of `member`, from `start` on."""

    def __init__(self, kind: str, body: Value, member: Var, start: Value, length: Value) -> None:
        super().__init__(body.dtype, (start, length, body))
        self.kind, self.body, self.member, self.start, self.length = kind, body, member, start, length
        self.variables = body.variables - {member} | start.variables | length.variables
