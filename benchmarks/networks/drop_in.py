"""Features that Inductor's users rely on: subgraphs, their own ops and kernels, and float8."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.networks.network import Network, network
from benchmarks.networks.standard import BF16, Block, trained_on_squares

drop_in = network("drop-in")


class RegionBlock(Block):
    @torch.compiler.nested_compile_region
    def forward(self, x):
        return Block.forward(self, x)


def twelve_layers(kind, n):
    net = nn.Sequential(*(kind(n(512, 16), 8, F.scaled_dot_product_attention) for _ in range(12)))
    return net, torch.randn(n(32), n(512, 4), n(512, 16))


@drop_in
def nested_regions_infer(n):
    net, x = twelve_layers(RegionBlock, n)
    return Network(net, (x.to(BF16),), net.to(BF16))


@drop_in
def nested_regions_train(n):
    return trained_on_squares(*twelve_layers(RegionBlock, n))


@network("plain layers")
def plain_layers_train(n):
    """What `nested_regions_train` is without its regions, for comparing first calls."""
    return trained_on_squares(*twelve_layers(Block, n))


@drop_in
def cond(n):
    def fn(x, gain):
        def normalized(x):
            return F.silu(F.layer_norm(x, gain.shape, gain)) * x

        return torch.cond(x[0].abs().mean() > 0.5, normalized, lambda x: (x * gain).softmax(-1), (x,))

    return Network(fn, (torch.randn(n(32768), 4096, dtype=BF16), torch.randn(4096, dtype=BF16)))


def one_row_of_a_cache(write, n):
    """`write(cache, slot, row)` updates a cache of 1 GiB."""

    def fn(cache, slot, x):
        write(cache, slot, x * 2)
        return cache[slot].sum(-1)

    return Network(fn, (torch.randn(n(65536, 8), 4096), torch.tensor([5]), torch.randn(1, 4096)))


@torch.library.custom_op("fxfuser_benchmarks::write_row", mutates_args=("cache",))
def write_row(cache: torch.Tensor, slot: torch.Tensor, row: torch.Tensor) -> None:
    cache.index_copy_(0, slot, row)


@drop_in
def custom_op_cache_write(n):
    return one_row_of_a_cache(write_row, n)


@drop_in
def triton_cache_write(n):
    from benchmarks.networks.triton_kernels import store_row  # A CPU build of torch comes without Triton.

    return one_row_of_a_cache(lambda cache, slot, row: store_row[(4,)](cache, slot, row, 4096, 1024), n)


def to_float8(x):
    """`x` scaled to fill the range of float8, and the factor that undoes that."""
    scale = 448 / x.abs().amax().float().clamp(min=1e-12)
    return (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale.reciprocal()


@drop_in
def float8_linear(n):
    width = n(4096, 16)
    net = nn.Linear(width, width, bias=False, dtype=BF16)

    def fn(x):
        (x8, x_scale), (w8, w_scale) = to_float8(x), to_float8(net.weight)
        return torch._scaled_mm(x8, w8.t(), x_scale, w_scale, out_dtype=x.dtype)

    return Network(fn, (torch.randn(n(16384, 16), width, dtype=BF16),), net)
