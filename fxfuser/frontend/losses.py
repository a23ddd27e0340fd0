"""Decides whether a loss over a linear layer's logits is computed in chunks of tokens, and in how many."""

import logging
import math
from collections.abc import Sequence

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils.checkpoint import CheckpointPolicy

from fxfuser.core.torch_internals import keep_in_forward, typical_value
from fxfuser.custom_ops.wide_mm import wide_dtype
from fxfuser.inspection.description import byte_count
from fxfuser.rewrites.chunking.kinds import CannotChunk, ancestors, aten, descendants, same_count, shape_of, value_of
from fxfuser.rewrites.chunking.logits import Logits, matmuls_before_losses
from fxfuser.rewrites.chunking.loop import Loop, is_summed_over_tokens
from fxfuser.rewrites.chunking.writing import Writer
from fxfuser.rewrites.views import retrace_views
from fxfuser.runtime.devices import memory_of

log = logging.getLogger(__name__)

# Chunks of this many tokens and bytes take no longer than the whole.
_FAST_TOKENS, _FAST_BYTES = 4096, 128 << 20
_MOST_FAST_CHUNKS = 8
# Logits are large from this share of the GPU's memory on. Their chunks then take half as much, even if that is slower.
_LARGE_SHARE = 1 / 32
_LEAST_TOKENS, _MOST_CHUNKS = 512, 32
_CHECKPOINTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_AHEAD = "is_gradient_ahead"


def chunk_losses(graph: fx.Graph) -> None:
    """Computes each loss over large logits in chunks. A note on the matmul tells `explain` how, or why not."""
    for matmul in matmuls_before_losses(graph):
        try:
            _chunk(matmul)
        except CannotChunk as reason:
            log.info("the loss over %s is not chunked: %s", matmul, reason)
            matmul.meta["note"] = f"its loss is not chunked: {reason}"


def is_gradient_ahead(node: fx.Node) -> bool:
    """Whether `node` is a gradient that the forward computes, although none of its results needs it."""
    return _AHEAD in node.meta


def _chunk(matmul: fx.Node) -> None:
    if matmul.target is aten.bmm.default:
        raise CannotChunk("the logits come from a batched matmul")
    graph, logits = matmul.graph, Logits(matmul)
    gradients = _gradients(graph)
    readers = logits.readers(gradients)
    totals = [reader for reader in readers if is_summed_over_tokens(reader, logits)]
    of_forward = [reader for reader in readers if reader not in gradients]
    if not of_forward or any(reader.target is aten.mm.default for reader in of_forward):
        raise CannotChunk("the logits feed more than a loss")
    count, is_large = _chunk_count(logits, totals)
    for node in logits.places:
        Writer(matmul, matmul.meta["val"]).release(node)

    is_checkpointed = matmul.meta.get("recompute") in _CHECKPOINTED
    loop, why_again = None, "they are under a checkpoint"
    if len(of_forward) < len(readers) and not is_checkpointed:
        try:
            loop = _loop_with_gradients(logits, readers, count, gradients)
        except CannotChunk as reason:
            why_again = str(reason)
            if not is_large:
                cost = "the logits are too small to be worth computing twice"
                raise CannotChunk(f"{reason}, and {cost}") from None
    if loop:
        for part in loop.finish():
            keep_in_forward(part)
            part.meta[_AHEAD] = True
        _note(loop, "; the forward computes their gradients too")
    else:
        _loops_apart(logits, of_forward, [r for r in readers if r in gradients], count, gradients, why_again)
    retrace_views(graph)


def _gradients(graph: fx.Graph) -> set[fx.Node]:
    return descendants(graph, (n for n in graph.find_nodes(op="placeholder") if n.name.startswith("tangents")))


def _large_bytes(device: torch.device) -> int:
    return int(memory_of(device) * _LARGE_SHARE)


def _fast_chunks(tokens: int, size: int) -> int:
    return min(tokens // _FAST_TOKENS, size // _FAST_BYTES, _MOST_FAST_CHUNKS)


def _small_chunks(tokens: int, size: int, large: int) -> int:
    return min(math.ceil(2 * size / large), tokens // _LEAST_TOKENS, _MOST_CHUNKS)


def is_worth_chunks(tokens: int, size: int, device: torch.device) -> bool:
    """Whether logits of so many tokens and bytes are chunked, if nothing but a loss needs them."""
    large = _large_bytes(device)
    return _fast_chunks(tokens, size) > 1 or (size >= large and _small_chunks(tokens, size, large) > 1)


def _chunk_count(logits: Logits, totals: Sequence[fx.Node]) -> tuple[int, bool]:
    """How many chunks to take, and whether the logits are large for their GPU."""
    value, tokens = logits.matmul.meta["val"], typical_value(logits.tokens)
    size, large = typical_value(value.numel()) * value.itemsize, _large_bytes(value.device)
    count = _fast_chunks(tokens, size)
    # Logits that stay whole get a guard, so that the graph is compiled again if they grow large.
    is_large = size >= large if count > 1 else guard_or_false(value.numel() * value.itemsize >= large)
    if is_large:
        count = max(count, _small_chunks(tokens, size, large))
    if count < 2:
        raise CannotChunk(f"chunks of {tokens} tokens' logits, of {byte_count(size)} in all, would be slower")
    values = [total.meta["val"] for total in totals]
    wider = sum(typical_value(v.numel()) * (wide_dtype(v.dtype).itemsize - v.itemsize) for v in values)
    if size // count + wider >= size:
        raise CannotChunk("a weight's gradient in float32 would take the memory that chunks save")
    return count, is_large


def _loop_with_gradients(logits: Logits, readers: Sequence[fx.Node], count: int, gradients: set[fx.Node]) -> Loop:
    """Writes one loop for the loss and its gradients, which the backward only scales by one of its numbers.

    The earliest number that serves is taken. That is most often the loss's own gradient of 1, so the loop computes
    just what eager does.
    """
    upstream = ancestors(readers, gradients.__contains__)
    numbers = [n for n in upstream if value_of(n) is not None and same_count(shape_of(n), [1]) and n not in readers]
    refusals = []
    for seed in numbers:
        loop = Loop(logits, readers, count, gradients, seed)
        try:
            loop.write()
        except CannotChunk as reason:
            refusals.append(reason)
        else:
            return loop
    raise refusals[0] if refusals else CannotChunk("its gradients are not multiples of one number")


def _loops_apart(
    logits: Logits,
    of_forward: Sequence[fx.Node],
    of_backward: Sequence[fx.Node],
    count: int,
    gradients: set[fx.Node],
    why_again: str,
) -> None:
    """Writes a loop for the loss, and one in the backward that computes the logits again."""
    loop = Loop(logits, of_forward, count, gradients)
    loop.write()
    loop.finish()
    _note(loop, f"; the backward computes them again, since {why_again}" if of_backward else "")
    if of_backward:
        logits, gradients = Logits(logits.matmul), _gradients(logits.matmul.graph)
        loop = Loop(logits, logits.readers(gradients), count, gradients)
        loop.write()
        loop.finish()
        _note(loop, ", computed again")


def _note(loop: Loop, how: str) -> None:
    matmuls = loop.matmuls
    for number, matmul in enumerate(matmuls, 1):
        matmul.meta["note"] = f"chunk {number} of {len(matmuls)} of a loss's logits{how}"
    log.info("%s is %s", matmuls[0], matmuls[0].meta["note"])
