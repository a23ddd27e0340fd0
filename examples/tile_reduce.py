"""Each rank holds a partial product. Tiles of it are summed onto the ranks that own them, eagerly and compiled.

torchrun --standalone --nproc-per-node 2 examples/tile_reduce.py

It uses symmetric memory if each rank has a GPU, and otherwise Gloo on the CPU.
"""

import os

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory

from fxfuser.distributed import multi_root_tile_reduce, tile_reduce

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

# All ranks draw the same operands, and each multiplies its own part of the inner dimension.
torch.manual_seed(0)
a, b = torch.randn(32 * ranks, 8 * ranks).to(device), torch.randn(8 * ranks, 64).to(device)
own_a, own_b, product = a.chunk(ranks, 1)[rank], b.chunk(ranks)[rank], a @ b
partial = (symmetric_memory.empty if on_gpus else torch.empty)(product.shape, device=device)

# The bottom-right quadrant goes to rank 0. No other element of any rank changes.
torch.mm(own_a, own_b, out=partial)
out, expected, corner = torch.zeros_like(product), torch.zeros_like(product), (slice(16 * ranks, None), slice(32, None))
tile_reduce(partial[corner], out[corner], root=0)
if rank == 0:
    expected[corner] = product[corner]
torch.testing.assert_close(out, expected)


@torch.compile(backend="fxfuser", fullgraph=True)
def own_rows_of_layer(a, b, partial):
    torch.mm(a, b, out=partial)
    bands = partial.chunk(ranks)
    total = torch.empty_like(bands[rank])
    multi_root_tile_reduce(bands, total, roots=range(ranks))
    return total.relu()


torch.testing.assert_close(own_rows_of_layer(own_a, own_b, partial), product.relu().chunk(ranks)[rank])
print(f"rank {rank} of {ranks} on {device}: both reductions match the whole product\n", end="", flush=True)
dist.destroy_process_group()
