"""A `cat` or `stack` into a given tensor, as one op so that the partitioner cannot part the join from its store."""

import torch
from torch import Tensor


@torch.library.custom_op("fxfuser::join_", mutates_args=["place"])
def _join_into(place: Tensor, pieces: list[Tensor], dim: int, stacked: bool) -> None:
    place.copy_((torch.stack if stacked else torch.cat)([piece.to(place.dtype) for piece in pieces], dim))


JOIN_INTO = torch.ops.fxfuser.join_.default
