"""Orders a traced tensor's dimensions as they lie in memory."""

import torch

from fxfuser.core.torch_internals import typical_value


def memory_order(x: torch.Tensor) -> list[int]:
    """The dimensions of `x`, from the largest stride to the smallest at the traced sizes. It adds no guard."""
    return sorted(range(x.dim()), key=lambda dim: -typical_value(x.stride()[dim]))
