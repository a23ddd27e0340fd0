"""The ops that call the ATen graph of a nested region: `op(graph, *operands)` gives `graph(*operands)`.

Torch's own `invoke_subgraph` traces its body again for each dispatch key. These take a graph that is traced already.
It updates no operand, and each tensor that it returns has memory of its own.
"""

from typing import Any

import torch
from torch import fx

from fxfuser.core.torch_internals import HigherOrderOperator, is_plain_memory, register_subgraph_call


class _RegionCall(HigherOrderOperator):
    tags = ()

    def __init__(self, name: str, namespace: str) -> None:
        super().__init__(name)
        self._namespace = namespace
        register_subgraph_call(self)

    @property
    def namespace(self) -> str:
        return self._namespace

    def __call__(self, graph: fx.GraphModule, *operands: Any) -> Any:
        # A backward that runs in PyTorch may have a batched, negated or zero gradient, which this op cannot dispatch.
        if any(type(operand) is torch.Tensor and not is_plain_memory(operand) for operand in operands):
            return graph(*operands)
        return super().__call__(graph, *operands)


CALL_REGION = _RegionCall("call_region", "fxfuser")
"""For a graph of pure ATen ops. It counts as built in, and so as one more such op."""
CALL_OPAQUE_REGION = _RegionCall("call_opaque_region", "higher_order")
"""For a graph with a draw, a user's op or control flow. Like a user's op, it keeps its place among calls."""
