"""Brings the subgraphs of `flex_attention` into the form that lowering reads: float32 scores, and plain results."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fxfuser.core.torch_internals import fake_mode_of, tree_leaves
from fxfuser.language.target import Target
from fxfuser.lowering.attention.functions import Functions, Loops, read_functions
from fxfuser.lowering.attention.op import Operands
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.ir.index import Var
from fxfuser.lowering.rules import KernelRules
from fxfuser.partition.aliasing import read_graph
from fxfuser.partition.graph import Graph
from fxfuser.partition.symbols import Symbols

aten = torch.ops.aten

_SCATTER = "flex_lib.zeros_and_scatter.default"


def functions_of(x: Operands, captured: Sequence[int] = ()) -> Functions:
    """Reads the functions of the call that takes the FX nodes `x`, with the gradients of the tensors at `captured`."""
    query, key = x.query.meta["val"], x.key.meta["val"]
    with fake_mode_of(query):
        score, positions = query.new_empty((), dtype=torch.float32), [query.new_empty((), dtype=torch.int32)] * 4
        positions, gradient = [position.clone() for position in positions], score.clone()
    of_score, of_mask = (fx.node.map_arg([*nodes], lambda node: node.meta["val"]) for nodes in x[5:7])
    graphs = [
        _read(_subgraph(x.score_function), [score, *positions, *of_score]),
        _read(_subgraph(x.block_mask[-1]), [*positions, *of_mask]),
    ]
    scattered: list[tuple[int, int]] = []
    if x.joint_function is not None:
        joint = _subgraph(x.joint_function)
        first, *others = tree_leaves(joint.graph.output_node().args, is_leaf=lambda item: item is None)
        terms = [(k, term) for k in captured for term in _scatters(others[len(positions) + k])]
        scattered = [(k, len(term) - 1) for k, term in terms]
        results = [first, *(node for _, term in terms for node in term)]
        graphs.append(_read(joint, [score, *positions, gradient, *of_score], results))
    sizes = map(Symbols([query, key]).size, (*query.shape[:3], key.shape[2]))
    return read_functions(Loops(*map(Var, Loops._fields, sizes)), *graphs, scattered=scattered)


def _subgraph(node: fx.Node) -> fx.GraphModule:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _scatters(gradient: Any) -> Iterator[list[fx.Node]]:
    """The terms of a captured tensor's gradient, each as its indices and then its value."""
    if gradient is None:
        return
    if str(gradient.target) == _SCATTER:
        yield [*gradient.args[1], gradient.args[2]]
    elif not gradient.meta["val"].dim():
        yield [gradient]
    elif gradient.target in (aten.add.Tensor, aten._to_copy.default) and "alpha" not in gradient.kwargs:
        for operand in gradient.args:
            yield from _scatters(operand)
    else:
        raise Unsupported("a tensor that needs a gradient is used in another way than by indexing")


def _read(module: fx.GraphModule, arguments: Sequence[Any], results: Sequence[Any] | None = None) -> Graph:
    """Reads a copy of `module` that returns `results`. Torch traces a score in 16 bits, but runs it in float32."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    own = graph.graph_copy(module.graph, copies)
    graph.output(tree_leaves([own]) if results is None else [*map(copies.get, results)])
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    given = iter(arguments)
    with fake_mode_of(arguments[0]):
        for node in graph.nodes:
            if node.op == "get_attr":
                raise Unsupported("one of its functions holds a constant tensor or a subgraph")
            if node.op == "placeholder":
                node.meta["val"] = next(given)
            elif node.op == "call_function":
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
                node.meta["val"] = node.target(*args, **kwargs)
    # Which ops are lowered does not depend on the GPU.
    return read_graph(graph, module, KernelRules({arguments[0].device: Target()}), frees_arguments=False)
