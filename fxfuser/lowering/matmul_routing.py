"""Decides which matmuls run in our kernel: those of few rows, and those whose weight is quantized or 2:4 sparse.

The ops that make such a weight are its *dequantize prologue*, and are inlined in the matmul's node.
"""

import contextlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from fxfuser.core.sizes import typical
from fxfuser.custom_ops.sparse_format import EXPAND_SPARSE
from fxfuser.language.target import OLDEST_CAPABILITY, Target
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.ir.size_class import GENERAL
from fxfuser.lowering.ops import OPS
from fxfuser.lowering.ops.matmuls import InKernel
from fxfuser.lowering.ops.table import TRIVIAL, aten
from fxfuser.lowering.schedules.matmul.candidates import MOST_ROWS, by_rule, refusal, traced_sizes
from fxfuser.lowering.schedules.matmul.loaders import loader_of
from fxfuser.lowering.schedules.matmul.problem import HALVES, STORED, Plain, factors, read_factors, weight_of
from fxfuser.lowering.schedules.matmul.work import FEW_ROWS, Work, read_work
from fxfuser.partition.graph import Group, Kind, Node, in_program_order

_MOST_OPS = 32
_LOOKUPS = (aten.index.Tensor, aten.index_select.default)
LEAST_DENSE_WEIGHT = 1 << 16
"""In elements. A smaller weight's time is all the launch's, and not worth a kernel that takes seconds to compile."""


def routed(matmul: Node, target: Target, disabled: Collection[str] = ()) -> Node:
    """`matmul` as an op if it is for our kernel. Raises `Unsupported` for a stored weight that no kernel takes."""
    if InKernel(matmul.target) not in OPS or not all(tensor.type for tensor in (matmul, *matmul.inputs)):
        return matmul
    # AWQ looks up the order of a word's rows. Any other lookup is left to a kernel of its own.
    if "dequantize_prologue" not in disabled and (weight := _stored_weight(matmul, _LOOKUPS)):
        with contextlib.suppress(Unsupported):
            return _with_stored_weight(matmul, weight, target, _LOOKUPS)
    if weight := _stored_weight(matmul):
        return matmul if "dequantize_prologue" in disabled else _with_stored_weight(matmul, weight, target)
    if "few_row_matmuls" not in disabled and matmul.tensor.dtype in HALVES and target.capability >= OLDEST_CAPABILITY:
        with contextlib.suppress(Unsupported):  # It stays a call, and may yet get an epilogue as one of many rows.
            return _with_few_rows(matmul, target)
    return matmul


def _leaves(inlined: Collection[Node]) -> list[Node]:
    return [tensor for node in inlined for tensor in node.inputs if tensor not in inlined]


def _stored_weight(matmul: Node, lookups: Collection[Any] = ()) -> Node | None:
    """The factor that is made from quantized values or from a 2:4 matrix, if there is one."""
    for weight in reversed(factors(matmul)):
        inlined = _makers(weight, lookups)
        is_quantized = any(leaf.type and _may_be_quantized(leaf, weight) for leaf in _leaves(inlined))
        if any(node.target is EXPAND_SPARSE for node in inlined) or (is_quantized and not _is_input(weight, matmul)):
            return weight
    return None


def _may_be_quantized(leaf: Node, weight: Node) -> bool:
    """Words count only if they could hold several weights each. Fewer are indices, and as many are plain numbers."""
    dtype, elements = leaf.tensor.dtype, typical(leaf.base.layout.numel)
    return dtype in STORED and (dtype.itemsize == 1 or 16 * elements >= typical(weight.footprint.numel) != elements)


def _as_op(matmul: Node, weight: Node, inlined: tuple[Node, ...], target: Target) -> tuple[Node, Work]:
    if any(tensor.base in inlined for tensor in matmul.inputs if tensor is not weight) or 0 in weight.layout.sizes:
        raise Unsupported("its weight is empty, or is another of its operands too")
    inputs = (*(tensor for tensor in matmul.inputs if tensor not in inlined), *_leaves(inlined))
    op = replace(
        matmul,
        target=InKernel(matmul.target),
        inputs=tuple(dict.fromkeys(inputs)),
        numbers=tuple(dict.fromkeys(number for node in (matmul, *inlined) for number in node.numbers)),
        is_matmul=True,
        inlined=inlined,
    )
    if isinstance(rows := read_factors(op).rows.starts.numel, int) and rows > MOST_ROWS:
        raise Unsupported(f"for more than {MOST_ROWS} rows it is faster to make the weight, and call cuBLAS")
    if op.layout.numel == 0:
        raise Unsupported("its result is empty")
    work = read_work(Group((op,), ((op, (op.footprint,)),)))
    if reason := refusal(work, by_rule(work, traced_sizes(work), target), target):
        raise Unsupported(f"even in the smallest configuration {reason}")
    return op, work


def _with_stored_weight(matmul: Node, weight: Node, target: Target, lookups: Collection[Any] = ()) -> Node:
    if matmul.tensor.dtype not in HALVES:
        raise Unsupported("only a float16 or bfloat16 matmul converts its weight in the kernel")
    if target.capability < OLDEST_CAPABILITY:
        raise Unsupported(
            "its kernel needs the tensor cores of sm_80, and this GPU is sm_{}{}".format(*target.capability)
        )
    return _as_op(matmul, weight, _makers(weight, lookups), target)[0]


def _with_few_rows(matmul: Node, target: Target) -> Node:
    """Takes a large weight that the graph is given. A computed one is more likely a tall batch of activations."""
    found, weight = read_factors(matmul), weight_of(matmul)
    is_large = (
        all(isinstance(n, int) for n in found.matrix.numbers) and typical(found.matrix.numel) >= LEAST_DENSE_WEIGHT
    )
    if typical(found.rows.starts.numel) > FEW_ROWS or found.rows.stride != 1 or not is_large:
        return matmul
    inlined = _makers(weight) if weight.base.target is aten.cat.default else ()
    if any(source.base.kind is not Kind.INPUT for source in _leaves(inlined) or [weight]):
        return matmul
    op, work = _as_op(matmul, weight, inlined, target)
    tiles = loader_of(work.problem, GENERAL, by_rule(work, traced_sizes(work), target)).tiles
    is_copied = all(tile.copied(work.problem.nest(GENERAL, tile.value)) for tile in tiles)
    return op if isinstance(work.problem.weights, Plain) and is_copied else matmul


def _is_input(factor: Node, matmul: Node) -> bool:
    """Whether `factor` is an image or a mask, not a weight. Those stand on the left, beside a larger dense weight."""
    left, right = factors(matmul)
    return factor is not right and typical(left.layout.numel) < typical(right.layout.numel)


def may_make_a_weight(target: Any) -> bool:
    """Whether the op goes element by element."""
    if target not in OPS:
        return False
    return (
        OPS[target].cost == TRIVIAL or torch.Tag.pointwise in target.tags or target.overloadpacket is aten.floor_divide
    )


def _makers(weight: Node, lookups: Collection[Any] = ()) -> tuple[Node, ...]:
    """Returns the nearest ops that lead to `weight` element by element, and the views between them."""
    found: set[Node] = set()
    tensors, ops = [weight], 0
    for tensor in tensors:
        op = tensor.base
        if op not in found:
            is_plain = op.kind is Kind.COMPUTE and not op.updates_in_place and not op.tensor.batch
            if not is_plain or ops == _MOST_OPS or not (may_make_a_weight(op.target) or op.target in lookups):
                continue
            ops += 1
            tensors += op.inputs
        found.update([op, *tensor.view_chain()])
    return tuple(in_program_order(found))
