"""A view at any strides, which counts its offset from its operand's first element."""

import torch
from torch import Tensor

_SCHEMA = "(Tensor(a) base, SymInt[] sizes, SymInt[] strides, SymInt distance) -> Tensor(a)"


def _relative_view(base: Tensor, sizes: list[int], strides: list[int], distance: int) -> Tensor:
    """`as_strided` counts from the storage's start, and Dynamo does not guard where in its storage an argument lies."""
    return base.as_strided(sizes, strides, base.storage_offset() + distance)


torch.library.define("fxfuser::relative_view", _SCHEMA)
torch.library.impl("fxfuser::relative_view", "CompositeImplicitAutograd", _relative_view)
RELATIVE_VIEW = torch.ops.fxfuser.relative_view.default
