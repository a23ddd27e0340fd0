"""Makes the value of a fill a number."""

import logging
import operator

import torch
from torch import fx

aten = torch.ops.aten
log = logging.getLogger(__name__)


def inline_fill_values(graph: fx.Graph) -> None:
    """Replaces the constant tensor that a fill reads by its number.

    `x[0] = 5` is traced with the 5 in a CPU tensor, which each call would have to make and pass.
    """
    for fill in graph.find_nodes(op="call_function", target=aten.fill.Tensor):
        filled, value = fill.args
        if value.target is aten.lift_fresh_copy.default and value.args[0].op == "get_attr" and len(value.users) == 1:
            constant = operator.attrgetter(value.args[0].target)(graph.owning_module)
            if type(constant) is torch.Tensor and constant.is_cpu and constant.dtype is fill.meta["val"].dtype:
                fill.target, fill.args = aten.fill.Scalar, (filled, constant.tolist())
                log.info("%s takes its value as a number, and not as a CPU tensor", fill)
