"""The host's side of regions, branches and loops. Each function runs compiled subgraphs, and gives torch's results.

A subgraph takes one list of arguments and empties it. So do these functions with their operands, so that a tensor is
freed after its last use inside the subgraph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuser.core.torch_internals import copy_each
from fxfuser.runtime import buffers

Subgraph = Callable[[list[Any]], Sequence[Any]]
Slice = tuple[tuple[int, ...], torch.dtype, torch.device] | None
"""The type of one iteration's part of a stacked result. None if the body gives no tensor there."""


def region(body: Subgraph, operands: list[Any]) -> Sequence[Any]:
    return body(operands)


def cond(predicate: Any, if_true: Subgraph, if_false: Subgraph, operands: list[Any]) -> Sequence[Any]:
    return if_true(operands) if predicate else if_false(operands)


def while_loop(test: Subgraph, body: Subgraph, carried: list[Any], shared: list[Any]) -> Sequence[Any]:
    if not _holds(test, carried, shared):
        return [value.clone() if isinstance(value, Tensor) else value for value in carried]
    while True:
        carried += shared
        carried = [*body(carried)]
        if not _holds(test, carried, shared):
            return carried


def stacking_while_loop(test: Subgraph, body: Subgraph, carried: list[Any], shared: list[Any]) -> Sequence[Any]:
    """A loop that gives the carried values after each iteration, for its backward. With none, it gives the first."""
    history: list[Sequence[Any]] = []
    while _holds(test, carried, shared):
        carried = [*body([*carried, *shared])]
        history.append(carried)
    return [torch.stack(values) for values in zip(*history or [carried], strict=True)]


def _holds(test: Subgraph, carried: list[Any], shared: list[Any]) -> bool:
    return bool(test([*carried, *shared])[0])


def scan(body: Subgraph, carried: list[Any], xs: list[Any], shared: list[Any], slices: Sequence[Slice]) -> list[Any]:
    """`scan`, and `map`, which carries nothing. The body stores its part of each stacked result itself."""
    length = len(xs[0])
    stacks = [None if part is None else _contiguous((length, *part[0]), *part[1:]) for part in slices]
    # The body was traced on contiguous slices. One copy here saves one in each iteration.
    inputs = [(x if not length or x[0].is_contiguous() else x.contiguous()).unbind() for x in xs]
    outputs = [stack.unbind() for stack in stacks if stack is not None]
    xs.clear()
    for k in range(length):
        carried += [*(x[k] for x in inputs), *shared, *(y[k] for y in outputs)]
        carried = [*body(carried)]
    return [*carried, *stacks]


def _contiguous(sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.empty(sizes, dtype=dtype, device=device)
    return buffers.poisoned(tensor) if device.type == "cpu" else tensor


def associative_scan(combine: Subgraph, xs: list[Any], shared: list[Any]) -> list[Tensor]:
    """Brent and Kung's scan, which combines the same pairs as eager in about `2 * log2(length)` calls.

    `combine` takes the steps between its left slices and between its results, and then the left slices, the right
    ones, which are always two apart, the `shared` values, and the places for its results.
    """
    levels = [[x.contiguous() for x in xs]]  # Each has the totals of the pairs in the one before.
    xs.clear()
    while (pairs := len(levels[-1][0]) // 2) > 0:
        level, totals = levels[-1], [_contiguous((pairs, *x.shape[1:]), x.dtype, x.device) for x in levels[0]]
        combine([2, 1, *(x[0 : 2 * pairs : 2] for x in level), *(x[1::2] for x in level), *shared, *totals])
        levels.append(totals)
    results = [_contiguous(x.shape, x.dtype, x.device) for x in levels[0]]
    # Entry `k` of level `d` ends at position `(k + 1) * 2**d - 1`. Its first entry is a result already.
    firsts = [(y[2**d - 1], x[0]) for d, level in enumerate(levels) for x, y in zip(level, results, strict=True)]
    copy_each(*map(list, zip(*firsts, strict=True)))
    while levels:
        level, span = levels.pop(), 2 ** len(levels)
        if len(level[0]) > 2:
            lefts = [y[2 * span - 1 : len(y) - span : 2 * span] for y in results]
            places = [y[3 * span - 1 :: 2 * span] for y in results]
            combine([2 * span, 2 * span, *lefts, *(x[2::2] for x in level), *shared, *places])
    return results
