"""Calls `flex_attention`'s op, which our generated kernels run, with a block mask that the graph computes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from fxfuser.core.options import Options
from fxfuser.core.torch_internals import TorchDispatchMode, no_autocast, no_function_modes
from fxfuser.frontend.attention.calls import NotFused
from fxfuser.frontend.attention.library import Problem
from fxfuser.frontend.attention.matching import Operand, Step
from fxfuser.frontend.attention.scores import replayed, unrounded
from fxfuser.frontend.fallbacks import uses_a_gpu
from fxfuser.language.target import OLDEST_CAPABILITY
from fxfuser.lowering.attention.op import HEAD_SIZES, WHOLE_LENGTH
from fxfuser.lowering.ops import OPS
from fxfuser.runtime.devices import target_of

_BLOCK, _PARTS = 128, ("num_blocks", "indices")
_LEAST_TO_SKIP = 4 * _BLOCK  # With fewer queries or keys, too few blocks can be empty.


def can_skip_blocks(problem: Problem) -> bool:
    return min(problem.queries, problem.keys) >= _LEAST_TO_SKIP


def check_generated(problem: Problem, device: torch.device, module: fx.GraphModule, options: Options) -> None:
    """Raises `NotFused` unless our kernels take `problem`."""
    if "generate_attention" in options.disable:
        raise NotFused("generate_attention is disabled")
    if problem.dtype not in (torch.float16, torch.bfloat16):
        raise NotFused("our kernels take only 16-bit floats")
    if problem.dropout:
        raise NotFused("our kernels have no dropout")
    if problem.depth not in HEAD_SIZES or problem.value_depth not in HEAD_SIZES:
        raise NotFused(f"our kernels take head sizes that are multiples of {HEAD_SIZES.step} up to {HEAD_SIZES[-1]}")
    if device.type != ("cuda" if uses_a_gpu(module) else "cpu"):
        raise NotFused(f"our kernels do not run on {device}")
    if target_of(device).capability < OLDEST_CAPABILITY:
        raise NotFused("our kernels do not run on this GPU")


class _OpChecker(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in OPS and not op.is_view:
            raise NotFused(f"our kernels cannot compute {op} on a score")
        return op(*args, **(kwargs or {}))


def check_steps(steps: Sequence[Step], sides: Sequence[Any], trains: bool) -> None:
    """Raises `NotFused` unless the op table has the ops of `steps`, and if it `trains` those of their derivative."""
    with no_function_modes(), no_autocast(), torch.inference_mode(False), torch.enable_grad():
        dtypes = (side.value.fake.dtype if isinstance(side, Operand) else torch.float32 for side in sides)
        score, one, *numbers = (torch.ones((), dtype=x, device="cpu") for x in (torch.float32, torch.float32, *dtypes))
        with _OpChecker():
            result = replayed(steps, 0, score.requires_grad_(trains), numbers, unrounded)
            if trains and not result.requires_grad:
                raise NotFused("that work passes no gradient on")
            if trains:
                torch.autograd.grad(result, score, one.to(result.dtype))


def _lists(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of a boolean tensor: how many elements are true, and their positions, first to last."""
    count = blocks.shape[-1]
    ranks = blocks.cumsum(-1)
    # The n-th true element comes after all that have at most n up to themselves. Unlike a sort, this fuses.
    before = ranks.unsqueeze(-2) <= torch.arange(count, device=blocks.device).unsqueeze(-1)
    return blocks.sum(-1).int(), before.sum(-1).clamp_max(count - 1).int()


def _block_mask(keeps: Tensor | None, query: Tensor, key: Tensor, mask_mod: Callable[..., Tensor]) -> tuple[Any, ...]:
    """The block mask as the op takes it. The layers of a model write equal ops, which `merge_duplicates` makes one."""
    lengths = query.shape[2], key.shape[2]
    lists: list[Tensor | None]
    if keeps is None:
        whole = query.new_ones(1, 1, 1, dtype=torch.int32), query.new_zeros(1, 1, 1, 1, dtype=torch.int32)
        lists, size = [*whole, None, None] * 2, WHOLE_LENGTH
    else:
        rows, columns = ((length + _BLOCK - 1) // _BLOCK for length in lengths)
        padding = 0, columns * _BLOCK - lengths[1], 0, rows * _BLOCK - lengths[0]
        padded = F.pad(keeps.expand(-1, -1, *lengths), padding)
        kept = padded.unflatten(3, (columns, _BLOCK)).unflatten(2, (rows, _BLOCK)).sum((3, 5), dtype=torch.int32)
        kinds = (kept > 0) & (kept < _BLOCK**2), kept == _BLOCK**2
        lists, size = (
            [x for blocks in (*kinds, *(kind.mT.contiguous() for kind in kinds)) for x in _lists(blocks)],
            _BLOCK,
        )
    names = [f"{kind}{side}_{part}" for side in ("kv", "q") for kind in ("", "full_") for part in _PARTS]
    tensors: dict[str, Any] = dict(zip(names, lists, strict=True))
    return BlockMask(seq_lengths=lengths, **tensors, BLOCK_SIZE=(size, size), mask_mod=mask_mod).as_tuple()


def _varying_dims(x: Tensor) -> list[int]:
    return [dim for dim, size in enumerate(x.shape) if not statically_known_true(size == 1)]


def _on_elements(function: Callable[..., Tensor], tensors: Sequence[Tensor], count: int) -> tuple[Any, Any]:
    """Makes a function of elements into one of positions, and gives the tensors that it then takes.

    Its first `count` arguments are passed on. Each of `tensors` has no dimensions, or four that broadcast.
    """
    dims = [*map(_varying_dims, tensors)]

    def on_positions(*args: Tensor) -> Tensor:
        place, taken = args[count : count + 4], zip(args[count + 4 :], dims, strict=True)
        return function(*args[:count], *(x[tuple(place[dim] for dim in own)] if own else x for x, own in taken))

    return on_positions, tuple(x.reshape([x.shape[dim] for dim in own]) for x, own in zip(tensors, dims, strict=True))


def with_fixed_heads(operands: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Guards the head sizes and the number of heads that share their keys, which our kernels need to be fixed."""
    query, key, value = (x.view(*x.shape[:3], int(x.shape[3])) for x in operands)
    return query.view(query.shape[0], key.shape[1] * int(query.shape[1] // key.shape[1]), *query.shape[2:]), key, value


def flex(
    operands: Sequence[Tensor],
    scale: float,
    keeps: Tensor | None = None,
    is_causal: bool = False,
    modify: Callable[..., Tensor] = lambda score: score,
    tensors: Sequence[Tensor] = (),
) -> Tensor:
    """Attention over the keys that `keeps` picks. `modify` takes a score, and its element of each of `tensors`."""
    query, key, value = with_fixed_heads(operands)
    mask_mod: Callable[..., Tensor] = noop_mask
    mask_tensors = ()
    if is_causal:
        positions = functools.partial(torch.arange, device=query.device)
        keeps, mask_mod = (positions(key.shape[2]) <= positions(query.shape[2])[:, None])[None, None], _causal
    elif keeps is not None:
        mask_mod, mask_tensors = _on_elements(lambda is_kept: is_kept, [keeps], 0)
    score_mod, score_tensors = _on_elements(modify, tensors, 1)
    block_mask, options = _block_mask(keeps, query, key, mask_mod), {"OUTPUT_LOGSUMEXP": True, "OUTPUT_MAX": False}
    op = torch.ops.higher_order.flex_attention
    return op(query, key, value, score_mod, block_mask, scale, options, score_tensors, mask_tensors)[0]


def _causal(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return key <= query
