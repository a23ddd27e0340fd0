"""Scatters a sum over the ranks, and adds the size of the scattered axis.

torchrun --standalone --nproc-per-node 2 examples/sharded.py
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Shard

import fxfuser


def scatter_and_add(x: DTensor, w: torch.Tensor) -> tuple[DTensor, torch.Tensor]:
    y = (x * 2).redistribute(x.device_mesh, [Shard(0)])
    return y + y.size(0), w @ w


def check_and_explain(device: str) -> str:
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, device)
    x = DTensor.from_local(torch.ones(5, 4, device=device), mesh, [Partial()])
    w = torch.ones(3, 3, device=device)
    result, _ = torch.compile(scatter_and_add, backend="fxfuser")(x, w)
    torch.testing.assert_close(result.full_tensor(), torch.full((5, 4), 2.0 * mesh.size() + 5, device=device))
    return str(fxfuser.explain(scatter_and_add, x, w))


def main() -> None:
    has_a_gpu_each = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_a_gpu_each:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_a_gpu_each else "gloo")
    plan = check_and_explain("cuda" if has_a_gpu_each else "cpu")
    if dist.get_rank() == dist.get_world_size() - 1:
        print(plan)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
