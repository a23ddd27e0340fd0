"""The least time that a model's step could take: that of its layers' multiplies, or that of reading their weights."""

import torch
from torch import nn

from benchmarks.measuring import kernel_microseconds

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def work_of(network):
    """The operations of the linear and convolutional layers in one step, and the bytes of their weights."""
    operations, weights = [], set()

    def count(layer, inputs, output):
        places = output.numel() // output.shape[1 if isinstance(layer, _CONVOLUTIONS) else -1]
        passes = 1 + network.trains * (inputs[0].requires_grad + layer.weight.requires_grad)
        operations.append(2 * places * layer.weight.numel() * passes)
        weights.add(layer.weight)

    layers = (m for m in network.module.modules() if not isinstance(m, nn.Embedding) and hasattr(m, "weight"))
    hooks = [layer.register_forward_hook(count) for layer in layers if getattr(layer.weight, "ndim", 0) > 1]
    network.step(network.fn)
    for hook in hooks:
        hook.remove()
    return sum(operations), sum(weight.nbytes for weight in weights)


def floor_milliseconds(network):
    """Takes the rates of a large matmul and of a large copy on this GPU."""
    operations, nbytes = work_of(network)
    matrix, source = torch.randn(8192, 8192, device="cuda").to(network.dtype), torch.randn(1 << 28, device="cuda")
    calls = [lambda: matrix @ matrix, source.clone]
    multiplying, copying = (each.total() / 1e3 for each in kernel_microseconds(calls * 2, "cuda", 2)[2:])
    return max(operations / (2 * len(matrix) ** 3) * multiplying, nbytes / (2 * source.nbytes) * copying)
