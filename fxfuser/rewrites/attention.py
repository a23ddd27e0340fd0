"""Replaces `flex_attention` and its backward by one op for each of our kernels, and the plain ops around those."""

import logging
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfuser.core.memory_order import memory_order
from fxfuser.core.subgraphs import ATTENTION, higher_order_name
from fxfuser.core.torch_internals import fake_mode_of, typical_value
from fxfuser.core.warnings import FallbackWarning, warn_once
from fxfuser.custom_ops.decode_attention import DECODE_ATTENTION
from fxfuser.language.hopper import SLAB
from fxfuser.lowering.attention.functions import Functions
from fxfuser.lowering.attention.op import HEAD_SIZES, WHOLE_LENGTH, AttentionOp, Operands, Result
from fxfuser.lowering.ir import Unsupported
from fxfuser.rewrites.attention_functions import functions_of
from fxfuser.rewrites.editing import insert, insert_call

aten = torch.ops.aten
log = logging.getLogger(__name__)

_ALIGNMENT = 8
# A thread has no registers for the sums of both gradients beyond this many columns.
_MOST_COLUMNS_TOGETHER = 256


def generate_attention(graph: fx.Graph) -> None:
    """Warns of each attention that it has to leave to PyTorch, since that stores all the scores."""
    for node in graph.find_nodes(op="call_function", target=DECODE_ATTENTION):
        node.args = (*(_with_whole_rows(node, operand) for operand in node.args[:3]), *node.args[3:])
    for node in [node for node in graph.nodes if higher_order_name(node.target) in ATTENTION]:
        try:
            results = (_forward if higher_order_name(node.target) == "flex_attention" else _backward)(node)
        except Unsupported as reason:
            query, key = (operand.meta["val"] for operand in node.args[:2])
            scores = 4 * math.prod(map(typical_value, (*query.shape[:-1], key.shape[-2])))
            node.meta["note"] = f"it is not fused, since {reason}"
            cost = f"several float32 tensors of its scores, of {scores / 2**20:,.0f} MiB each, and many times the time"
            warn_once(FallbackWarning, f"fxfuser does not fuse flex_attention, since {reason}. That costs {cost}.")
            continue
        log.info("%s runs in generated kernels", node)
        _replace_results(node, results)


def _replace_results(node: fx.Node, results: Sequence[Any]) -> None:
    for user in [*node.users]:
        if isinstance(result := results[user.args[1]], fx.Node):  # type: ignore[index]
            user.replace_all_uses_with(result)
            node.graph.erase_node(user)
        else:
            _replace_results(user, result or ())
    node.graph.erase_node(node)


def _used(node: fx.Node) -> dict[int, fx.Node]:
    """The results of a call that anything reads, by their positions."""
    return {user.args[1]: user for user in node.users if user.users}  # type: ignore[misc]


def _block_sizes(x: Operands) -> tuple[int, int]:
    """Checks what both directions need, and gives the block mask's sizes."""
    query, key, value = (operand.meta["val"] for operand in x[:3])
    if not query.dtype == key.dtype == value.dtype or query.dtype not in (torch.float16, torch.bfloat16):
        raise Unsupported(f"its tensors are {str(query.dtype).removeprefix('torch.')}, and not all float16 or bfloat16")
    if not all(isinstance(t.shape[-1], int) and t.shape[-1] in HEAD_SIZES for t in (query, value)):
        raise Unsupported(f"its head sizes are not fixed multiples of {HEAD_SIZES.step} up to {HEAD_SIZES[-1]}")
    group = typical_value(query.shape[1]) // max(1, typical_value(key.shape[1]))
    if not statically_known_true(query.shape[1] == key.shape[1] * group):
        raise Unsupported("it is not known how many heads of queries share one of keys")
    if any(typical_value(t.numel()) == 0 for t in (query, key)):
        raise Unsupported("one of its tensors is empty")
    # `dynamic=True` makes symbols of these. The tiles depend on them, so `int` adds a guard.
    first, second = (int(size.meta["val"] if isinstance(size, fx.Node) else size) for size in x.block_mask[-3:-1])
    if first % SLAB or second % SLAB:
        raise Unsupported(f"the sizes of its mask's blocks are not multiples of {SLAB}")
    return first, second


def _with_whole_rows(before: fx.Node, tensor: fx.Node) -> fx.Node:
    """`tensor`, or a copy of it if its rows are not adjacent elements that start at multiples of 16 bytes."""
    value = tensor.meta["val"]
    steps = (*(stride for size, stride in zip(value.shape, value.stride()[:-1], strict=False) if not _is_one(size)),)
    is_aligned = all(statically_known_true(step % _ALIGNMENT == 0) for step in (*steps, value.storage_offset()))
    has_rows = _is_one(value.stride(-1)) and (_is_one(value.shape[-2]) or typical_value(value.stride(-2)) > 0)
    if is_aligned and has_rows:
        return tensor
    return insert_call(before, aten.clone.default, tensor, memory_format=torch.contiguous_format)


def _is_one(size: Any) -> bool:
    return statically_known_true(size == 1)


def _launch(before: fx.Node, op: AttentionOp, x: Operands, like: Sequence[torch.Tensor]) -> list[fx.Node]:
    """Inserts a call of `op`, and a node for each result. Those have the shapes and the memory order of `like`."""
    with fake_mode_of(like[0]):
        values = tuple(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in like)
    call = insert(before, op, tuple(x), values)
    call.meta.update(is_pure=True, note=before.meta.get("note", ""))
    return [insert(before, operator.getitem, (call, k), value) for k, value in enumerate(values)]


def _writable(value: torch.Tensor) -> torch.Tensor:
    """`value`, or a contiguous tensor of its shape if a kernel could not store whole rows of it."""
    with fake_mode_of(value):
        return value if _is_one(value.stride(-1)) else value.new_empty(value.shape)


def _as_traced(before: fx.Node, result: fx.Node, traced: torch.Tensor) -> fx.Node:
    """`result` with the batch, the dtype and the strides of `traced`."""
    if _is_one(traced.shape[0] if traced.dim() else 0) and not _is_one(result.meta["val"].shape[0]):
        result = insert_call(before, aten.sum.dim_IntList, result, [0], True)
    if result.meta["val"].dtype != traced.dtype:
        result = insert_call(before, aten._to_copy.default, result, dtype=traced.dtype)
    if repr(result.meta["val"].stride()) == repr(traced.stride()):
        return result
    order = memory_order(traced)
    ordered = insert_call(before, aten.permute.default, result, order)
    dense = insert_call(before, aten.clone.default, ordered, memory_format=torch.contiguous_format)
    return insert_call(before, aten.permute.default, dense, [*map(order.index, range(traced.dim()))])


def _scale(scale: Any) -> float:
    if not isinstance(scale, (int, float)):
        raise Unsupported("its scale varies from call to call")
    return float(scale)


def _forward(node: fx.Node) -> list[Any]:
    query, key, value, score, block_mask, scale, _, score_tensors, mask_tensors = node.args
    x = Operands(query, key, value, block_mask, score, score_tensors, mask_tensors)
    sizes, scale, functions, traced = _block_sizes(x), _scale(scale), functions_of(x), node.meta["val"]
    wanted = sorted({0, *_used(node)})
    op = AttentionOp(tuple([*Result][k] for k in wanted), functions, scale, sizes)
    x = x._replace(**{name: _with_whole_rows(node, getattr(x, name)) for name in ("query", "key", "value")})
    results = _launch(node, op, x, [_writable(traced[0]), *(traced[k] for k in wanted[1:])])
    found = {k: _as_traced(node, result, traced[k]) for k, result in zip(wanted, results, strict=True)}
    return [*map(found.get, range(len(traced)))]


def _backward(node: fx.Node) -> list[Any]:
    query, key, value, out, log_sums, gradient, pull, score, joint, block_mask, scale, _, *captured = node.args
    x = Operands(query, key, value, block_mask, score, captured[0], captured[1], joint)
    sizes, scale, used, traced = _block_sizes(x), _scale(scale), _used(node), node.meta["val"]
    wanted = tuple(sorted(_used(used[3]))) if 3 in used else ()
    if wanted and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("the gradient of a captured tensor takes atomics, which deterministic algorithms forbid")
    if sizes[0] < WHOLE_LENGTH and x.block_lists(of_keys=True)[0] is None:
        raise Unsupported("its block mask has no lists of queries")
    functions = functions_of(x, wanted)
    x = _with_statistics(node, x, out, log_sums, gradient, pull)
    results: dict[int, Any] = {}
    for positions in _kernels(used, bool(wanted), x):
        like = [_writable(traced[k]) for k in positions]
        with fake_mode_of(like[0]):
            # Keys that a batch shares get a gradient from each of its members first.
            batch = x.query.meta["val"].shape[0]
            like = [t if repr(t.shape[0]) == repr(batch) else t.new_empty(batch, *t.shape[1:]) for t in like]
            gradients = wanted if positions == [0] else ()
            like += [like[0].new_empty(traced[3][k].shape, dtype=torch.float32) for k in gradients]
        op = _backward_op(positions, functions, scale, sizes, gradients)
        found = _launch(node, op, x, like)
        results |= {k: _as_traced(node, result, traced[k]) for k, result in zip(positions, found, strict=False)}
        if gradients:
            sums = {k: _as_traced(node, result, traced[3][k]) for k, result in zip(gradients, found[1:], strict=True)}
            results[3] = [*map(sums.get, range(len(traced[3])))]
    return [results.get(0), results.get(1), results.get(2), results.get(3, [None] * len(traced[3]))]


def _backward_op(
    positions: Sequence[int], functions: Functions, scale: float, sizes: tuple[int, int], captured: tuple[int, ...]
) -> AttentionOp:
    results = tuple((Result.QUERY, Result.KEY, Result.VALUE)[k] for k in positions)
    return AttentionOp(results, functions, scale, sizes, captured)


def _kernels(used: Sequence[int] | dict[int, Any], has_captured: bool, x: Operands) -> list[list[int]]:
    """The positions of the gradients that each kernel computes. That of the queries also takes the captured ones."""
    of_keys = [k for k in (1, 2) if k in used]
    columns = sum(-(-operand.meta["val"].shape[-1] // SLAB) * SLAB for operand in (x.key, x.value))
    groups = [of_keys] if columns <= _MOST_COLUMNS_TOGETHER else [[k] for k in of_keys]
    return [group for group in [[0] * (0 in used or has_captured), *groups] if group]


def _with_statistics(node: fx.Node, x: Operands, out: Any, log_sums: Any, gradient: Any, pull: Any) -> Operands:
    """Adds the operands of a backward. `pull` is the gradient of the log-sum-exp."""
    gradient = insert_call(node, aten.zeros_like.default, out) if gradient is None else gradient
    wide = [insert_call(node, aten._to_copy.default, tensor, dtype=torch.float32) for tensor in (out, gradient)]
    deltas = insert_call(node, aten.sum.dim_IntList, insert_call(node, aten.mul.Tensor, *wide), [-1])
    if pull is not None:
        deltas = insert_call(node, aten.sub.Tensor, deltas, pull, alpha=1 / math.log(2))
    # A row that is wholly masked then has weights of zero, and not of NaN.
    log_sums = insert_call(node, aten.clamp_min.default, log_sums, torch.finfo(torch.float32).min / 2)
    query, key, value, gradient = (_with_whole_rows(node, tensor) for tensor in (*x[:3], gradient))
    return x._replace(query=query, key=key, value=value, gradient=gradient, log_sums=log_sums, deltas=deltas)
