"""Splits ops with several results, such as max pooling, since an op of the table has one."""

import logging
import operator

from torch import fx

from fxfuser.lowering.ops import OPS
from fxfuser.lowering.ops.table import Result

log = logging.getLogger(__name__)


def split_results(graph: fx.Graph) -> None:
    """Gives each result that the op table can lower its own node. Those in one kernel still share their work."""
    for pick in graph.find_nodes(op="call_function", target=operator.getitem):
        call, position = pick.args
        if _is_lowered_result(pick) and all(_is_lowered_result(user) for user in call.users if user.users):
            with graph.inserting_before(call):
                result = graph.call_function(Result(call.target, position), call.args, call.kwargs)
            result.meta.update(call.meta, val=pick.meta["val"])
            pick.replace_all_uses_with(result)
            log.info("result %d of %s becomes a node of its own", position, call)


def _is_lowered_result(node: fx.Node) -> bool:
    """Whether `node` picks a result that the op table has. If PyTorch must give one result, it gives them all."""
    if node.target is not operator.getitem:
        return False
    call, position = node.args
    return isinstance(position, int) and Result(call.target, position) in OPS  # type: ignore[union-attr]
