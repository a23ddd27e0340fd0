"""Pads large 16-bit matmuls with zeros, where their rows are not multiples of 16 bytes.

cuBLAS's fast kernels need such rows. The pads and the copy back are plain ops, so they fuse with their neighbours: a
producer writes the padded operand itself, and a consumer reads the padded result.
"""

import logging
import math
from typing import Any

import torch
from torch import fx

from fxfuser.core.torch_internals import typical_value
from fxfuser.lowering.ops import OPS
from fxfuser.rewrites.editing import insert, insert_call, insert_sizes, same_shape_and_strides, same_storage, storage_of
from fxfuser.rewrites.views import is_view, retrace_views

aten = torch.ops.aten
log = logging.getLogger(__name__)

_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_ALIGNMENT = 8
# Padding at least halves a matmul's time. That must pay for copying each element, and for the launches.
_MULTIPLIES_PER_COPY = 256
_LEAST_MULTIPLIES = 1 << 32

Padding = tuple[int, int]


def pad_matmuls(graph: fx.Graph) -> None:
    """Pads the operands of each matmul that gains from it, and slices its result back.

    In training this comes before the min cut, which can then save the padded tensors in place of the others.
    """
    padded: dict[str, fx.Node] = {}
    for matmul in [node for node in graph.nodes if node.op == "call_function" and node.target in _MATMULS]:
        *bias, left, right = operands = matmul.args
        values = left.meta["val"], right.meta["val"], matmul.meta["val"]
        m, k, n = _paddings(*values[:2])
        if not (m or k or n):
            continue
        if not _pays(*values, m, k, n):
            log.info("%s is not padded: its rows are not aligned, but it is too small to pay for the copies", matmul)
            continue
        log.info("%s is padded: M by %d, K by %d and N by %d", matmul, m, k, n)
        paddings = [(m, n), (m, k), (k, n)] if bias else [(m, k), (k, n)]
        operands = tuple(_pad(matmul, *pair, padded) for pair in zip(operands, paddings, strict=True))
        result = insert_call(matmul, matmul.target, *operands, **matmul.kwargs)
        for dim, extra in ((-2, m), (-1, n)):
            result = insert_call(matmul, aten.slice.Tensor, result, dim, 0, -extra) if extra else result
        if not same_shape_and_strides(result.meta["val"], matmul.meta["val"]):
            result = insert_call(matmul, aten.clone.default, result, memory_format=torch.contiguous_format)
        elif m:  # Autograd would refuse an update of a result that it takes for a view.
            shape = result.meta["val"].shape
            result = insert_call(matmul, aten._unsafe_view.default, result, insert_sizes(matmul, result, shape))
        matmul.replace_all_uses_with(result)
        graph.erase_node(matmul)
        retrace_views(graph)


def _is_transposed(matrix: torch.Tensor) -> bool:
    return matrix.dim() > 1 and typical_value(matrix.stride(-2)) == 1 and typical_value(matrix.stride(-1)) > 1


def _paddings(left: torch.Tensor, right: torch.Tensor) -> tuple[int, int, int]:
    """What to add to each of M, K and N. Only a size that is some matrix's contiguous dimension needs padding."""
    if any(t.dtype not in (torch.float16, torch.bfloat16) or t.layout is not torch.strided for t in (left, right)):
        return 0, 0, 0
    matters = _is_transposed(left), not _is_transposed(left) or _is_transposed(right), True
    sizes = zip((*left.shape[-2:], right.shape[-1]), matters, strict=True)
    m, k, n = (-size % _ALIGNMENT if counts and isinstance(size, int) and size > 1 else 0 for size, counts in sizes)
    return m, k, n


def _pays(left: torch.Tensor, right: torch.Tensor, result: torch.Tensor, m: int, k: int, n: int) -> bool:
    """Whether the matmul is large enough to gain from padding M, K and N by that much."""
    copied = sum(typical_value(t.numel()) for t, extra in ((left, m or k), (right, k or n), (result, n)) if extra)
    multiplies = math.prod(map(typical_value, (*left.shape, right.shape[-1])))
    return multiplies >= _MULTIPLIES_PER_COPY * copied + _LEAST_MULTIPLIES


def _elements(node: fx.Node) -> str:
    """A key that is equal for nodes that view the same memory in the same way. As text, it adds no guard."""
    value = node.meta["val"]
    return repr((storage_of(node), value.dtype, value.shape, value.stride(), value.storage_offset()))


def _pad(matmul: fx.Node, matrix: Any, padding: Padding, padded: dict[str, fx.Node]) -> fx.Node:
    """`matrix` with more rows and columns, made once and kept in `padded`.

    It keeps its memory order, so that a gradient and its transpose share one padded tensor.
    """
    value = matrix.meta["val"]
    if _is_transposed(value) and any(padding):
        rows = _pad(matmul, insert_call(matmul, aten.transpose.int, matrix, -2, -1), (padding[1], padding[0]), padded)
        return insert_call(matmul, aten.transpose.int, rows, -2, -1)
    # A bias may lack a dimension, or broadcast along it.
    sizes = zip(reversed(value.shape), reversed(padding), strict=False)
    ends = [end for size, extra in sizes for end in (0, 0 if typical_value(size) == 1 else extra)]
    if not any(ends):
        return matrix
    key = f"{_elements(matrix)} {ends}"
    if key not in padded:
        padded[key] = insert_call(matmul, aten.constant_pad_nd.default, matrix, ends)
        padded[key].meta["pads_for_matmul"] = True
    return padded[key]


def store_into_padding(graph: fx.Graph) -> None:
    """Has the kernel that computes an operand store it in the padded buffer, row for row.

    As a pad, it would be read under a mask in rows of another length, which a kernel with reductions cannot do.
    """
    for pad in graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default):
        matrix, ends = pad.args[:2]
        source = matrix
        while is_view(source):
            source = source.args[0]
        if not pad.meta.get("pads_for_matmul") or source.target not in OPS:
            continue
        log.info("the kernel that computes %s stores it in its padded buffer", matrix)
        value = pad.meta["val"]
        kind = {"dtype": value.dtype, "device": value.device}
        sizes = insert_sizes(pad, matrix, value.shape)
        inside = buffer = insert(pad, aten.empty.memory_format, (sizes,), value, kind)
        margins = []
        for dim, extra in zip((-1, -2), ends[1::2], strict=False):
            if extra:
                margins.append(insert_call(pad, aten.slice.Tensor, inside, dim, -extra, value.shape[dim]))
                inside = insert_call(pad, aten.slice.Tensor, inside, dim, 0, -extra)
        insert_call(pad, aten.copy_.default, inside, matrix)
        for margin in margins:
            insert_call(pad, aten.copy_.default, margin, insert_call(pad, aten.new_zeros.default, margin, []))
        # A bias's gradient sums the same matrix. It reads the padded buffer too, so that no second copy is stored.
        for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
            if total > pad and same_storage(total.args[0], matrix) and _elements(total.args[0]) == _elements(matrix):
                total.update_arg(0, inside)
        pad.replace_all_uses_with(buffer)
        graph.erase_node(pad)
