"""The op that stands for one attention kernel in a graph. Called, it gives the same results through PyTorch."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fxfuser.custom_ops.decode_attention import DECODE_ATTENTION
from fxfuser.lowering.attention.functions import Functions

HEAD_SIZES = range(8, 257, 8)
WHOLE_LENGTH = 1 << 30
"""The block size with which torch says that there is no block mask."""


class Result(enum.Enum):
    """What a kernel can compute. The last three are gradients."""

    OUTPUT = "out"
    LOG_SUM = "log_sums"
    PEAK = "peaks"
    QUERY = "dq"
    KEY = "dk"
    VALUE = "dv"


class Operands(NamedTuple):
    """The arguments of an `AttentionOp`. A forward has None for those of the backward."""

    query: Any
    key: Any
    value: Any
    block_mask: Any
    """As torch's op takes it: two lengths, the lists of blocks, two block sizes, and the mask function."""
    score_function: Any
    score_tensors: Any
    mask_tensors: Any
    joint_function: Any = None
    gradient: Any = None
    log_sums: Any = None
    """The forward's, in base 2, with a finite number in place of minus infinity."""
    deltas: Any = None
    """For each query, what the softmax's backward takes from the gradient of each of its probabilities."""

    def block_lists(self, of_keys: bool) -> Sequence[Any]:
        """For each block of queries or of keys: the count and the list of its partial blocks, then of its full ones."""
        return self.block_mask[6:10] if of_keys else self.block_mask[2:6]


@dataclass(frozen=True, eq=False)
class AttentionOp:
    """Computes `results`, and then in float32 the gradient of each of the score function's tensors at `captured`."""

    results: tuple[Result, ...]
    functions: Functions
    scale: float
    block_sizes: tuple[int, int]
    """Of queries, and of keys."""
    captured: tuple[int, ...] = ()

    @property
    def __name__(self) -> str:
        return "_".join(["attention", *(result.value for result in self.results if not self.is_forward)])

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved program only calls it, and `functions` serves only lowering."""
        return AttentionOp, (self.results, None, self.scale, self.block_sizes, self.captured)

    def __str__(self) -> str:
        return self.__name__

    @property
    def is_forward(self) -> bool:
        return Result.OUTPUT in self.results

    @property
    def owns_keys(self) -> bool:
        """Whether a block keeps a tile of keys, and walks the queries. Otherwise it is the other way round."""
        return Result.KEY in self.results or Result.VALUE in self.results

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        x, ops = Operands(*args), torch.ops.higher_order
        options = {"OUTPUT_LOGSUMEXP": True, "OUTPUT_MAX": True}
        last = (tuple(x.block_mask), self.scale, options, tuple(x.score_tensors), tuple(x.mask_tensors))
        if self.is_forward:
            found = dict(zip(Result, ops.flex_attention(*x[:3], x.score_function, *last), strict=False))
            return tuple(found[result] for result in self.results)
        # Torch's op gives the gradients of the tensors that require one.
        tensors = (t.detach().requires_grad_() if k in self.captured else t for k, t in enumerate(x.score_tensors))
        key, value = (tensor.expand(len(x.query), -1, -1, -1) for tensor in (x.key, x.value))
        saved = x.query, key, value, torch.zeros_like(x.gradient), x.log_sums, x.gradient, x.deltas * -math.log(2)
        *gradients, captured = ops.flex_attention_backward(
            *saved, x.score_function, x.joint_function, *last[:3], tuple(tensors), last[4]
        )
        found = dict(zip((Result.QUERY, Result.KEY, Result.VALUE), gradients, strict=True))
        return *(found[result] for result in self.results), *(captured[k].float() for k in self.captured)


def is_generated(target: Any) -> bool:
    """Whether a call of `target` is one of our attention kernels."""
    return isinstance(target, AttentionOp) or target is DECODE_ATTENTION
