"""Reductions of strided tiles across the ranks of a `torch.distributed` group."""

import torch.distributed

if not torch.distributed.is_available():
    raise ImportError("fxfuser.distributed needs a build of torch that has torch.distributed")

from fxfuser.core.torch_internals import ops_defined_quickly as _ops_defined_quickly

with _ops_defined_quickly():
    from fxfuser.distributed.functions import multi_root_tile_reduce, tile_reduce

__all__ = ["multi_root_tile_reduce", "tile_reduce"]
