"""Programs that compilers are known to run slowly: scatters, scans, windows, cats and transposes.

Most are after a report by a user of PyTorch or nvFuser, which the docstring names. Sizes are those at 16,384 `rows`.
"""

import torch
import torch.nn.functional as F

from benchmarks.workloads import Work, normal

HARD_WORKLOADS = {}
F32 = torch.float32


def workload(build):
    """`build` takes the device and `n`, where `n(size, least)` scales a size by the rows."""

    def at(device, rows):
        return Work(*build(device, lambda size, least=2: max(size * rows // 16384, least)))

    HARD_WORKLOADS[build.__name__] = at
    return build


@workload
def hot_row_lookup_train(device, n):
    """Nine lookups in ten hit one row, so the backward's atomics contend (pytorch#137425)."""
    picks = torch.randint(2048, (n(700_000),), device=device)
    picks[torch.rand(picks.shape, device=device) < 0.9] = 7
    return lambda table, picks: table.index_select(0, picks), (normal(device, 2048, 384, grad=True), picks)


@workload
def column_block_scaling(device, n):
    """Scales by the largest of each 32 values down a column, and writes column-major (pytorch#149982)."""

    def fn(x):
        blocks = x.t().reshape(x.shape[1], -1, 32)
        peak = blocks.abs().amax(-1, keepdim=True)
        return (blocks / peak).flatten(1).contiguous().t(), peak

    return fn, (normal(device, 32 * n(512, 1), 4096),)


@workload
def float8_cast_both_layouts(device, n):
    """One scaled cast, wanted both row-major and column-major (pytorch#130015)."""

    def fn(x, scale):
        narrow = (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return narrow, narrow.t().contiguous()

    return fn, (normal(device, n(16384, 16), 4096), torch.tensor(37.0, device=device))


@workload
def nibble_interleave(device, n):
    """Unpacks nibbles by a stack along a new last axis (pytorch#124002)."""
    packed = torch.randint(256, (n(16384), 8192), device=device, dtype=torch.uint8)
    return lambda packed: torch.stack((packed >> 4, packed & 15), -1).flatten(-2), (packed,)


@workload
def nested_cat_symbolic_widths(device, n):
    """Cats of cats, along an axis of symbolic widths (pytorch#189940)."""

    def fn(q, k, v, dv, q2, k2, v2, dv2):
        return torch.cat((torch.cat((q, k, v + dv), 1), torch.cat((q2, k2, v2 + dv2), 1)), 1)

    pieces = tuple(normal(device, n(16384), width) for width in (2048, 256, 256, 256) * 2)
    for piece in pieces:
        torch._dynamo.maybe_mark_dynamic(piece, 1)
    return fn, pieces


@workload
def cat_of_eight_layernorm(device, n):
    """Eight uneven blocks are joined inside a layer norm's long row (pytorch#180930)."""
    widths = (8192, 4096, 3072, 2560, 2048, 1024, 512, 64)

    def fn(weight, bias, *blocks):
        return F.layer_norm(torch.cat(blocks, 1), weight.shape, weight, bias)

    blocks = (normal(device, n(4096), width) for width in widths)
    return fn, (normal(device, sum(widths)), normal(device, sum(widths)), *blocks)


@workload
def signed_bucket_argmax(device, n):
    """Hashes by the argmax over a short row and its negation (pytorch#194858)."""
    return lambda x: torch.cat((x, -x), -1).argmax(-1), (normal(device, 8, 12, n(16384), 32),)


@workload
def wide_box_blur(device, n):
    """A 9 x 9 average at stride 1 that leaves the padding out of the count (pytorch#116756)."""
    x = normal(device, 4, 10, n(1000, 12), n(1000, 12), dtype=F32)
    return lambda x: F.avg_pool2d(x, 9, 1, 1, count_include_pad=False), (x,)


@workload
def vgg_max_pool_train(device, n):
    """Max pooling whose windows do not overlap (pytorch#195124)."""
    x = normal(device, 32, 64, n(224, 4), n(224, 4)).to(memory_format=torch.channels_last).requires_grad_()
    return lambda x: F.max_pool2d(x.relu(), 2), (x,)


@workload
def bilinear_upsample_train(device, n):
    """Upsampling, whose backward is traced as scatters (pytorch#123222)."""
    x = normal(device, 8, 19, n(128, 4), n(128, 4), dtype=F32, grad=True)
    return lambda x: F.interpolate(x, scale_factor=4, mode="bilinear"), (x,)


@workload
def cumprod_train(device, n):
    """A running product, whose backward is traced as a formula quadratic in the row (pytorch#136263)."""
    alpha = (0.9 + 0.1 * torch.rand(n(262144), 32, device=device)).requires_grad_()
    return lambda alpha: alpha.cumprod(1), (alpha,)


@workload
def short_row_cumsum_sampling(device, n):
    """Draws from very many 20-way distributions (pytorch#166516)."""

    def fn(prior, likelihood, draws):
        running = (prior * likelihood).cumsum(1)
        return (running < draws[:, None] * running[:, -1:]).sum(1)

    # With so few bits the sums are exact, so no order of adding changes a draw.
    prior, likelihood = (torch.randint(512, (n(2_000_000), 20), device=device) / 512 for _ in range(2))
    return fn, (prior, likelihood, torch.rand(n(2_000_000), device=device))


@workload
def row_norm_written_transposed(device, n):
    """A row reduction whose result is written transposed (pytorch#124131)."""
    return lambda x: (x / x.abs().sum(1, keepdim=True)).t().contiguous(), (normal(device, n(65536), 1024),)


@workload
def permute_pad_add(device, n):
    """The gradients of q, k and v, each permuted and padded to the full width, then added (Fuser#860)."""

    def fn(*heads):
        flat = [head.transpose(1, 2).flatten(2) for head in heads]
        width = flat[0].shape[-1]
        return sum(F.pad(part, (k * width, (2 - k) * width)) for k, part in enumerate(flat))

    return fn, tuple(normal(device, 32, 25, n(512), 64) for _ in range(3))


@workload
def paged_cache_write(device, n):
    """Writes 64 tokens into a 256 MiB cache, through a flattening view (pytorch#137416)."""

    def fn(pages, slots, fresh):
        pages.view(-1, 8, 128)[slots] = fresh
        return fresh.sum()

    pages, fresh = normal(device, n(8192, 4), 16, 8, 128), normal(device, 64, 8, 128)
    slots = torch.randperm(len(pages) * 16, device=device)[:64]
    return fn, (pages, slots, fresh), pages.nbytes, pages.nbytes - fresh.nbytes


@workload
def edge_scatter(device, n):
    """A graph network's messages: gathered rows, weighted, and added up by target."""

    def fn(h, weight, source, target):
        return torch.zeros_like(h).index_add(0, target, h[source] * weight)

    nodes, edges = n(200_000), n(3_000_000)
    ends = torch.randint(nodes, (2, edges), device=device)
    return fn, (normal(device, nodes, 128, dtype=F32), normal(device, edges, 1, dtype=F32), *ends)


@workload
def position_bias_train(device, n):
    """T5's position bias: every pair of positions looks up one of 32 rows."""

    def fn(table, buckets, scores):
        return scores + F.embedding(buckets, table).permute(2, 0, 1)

    steps = torch.arange(n(512, 4), device=device)
    buckets = (steps[:, None] - steps).clamp(-16, 15) + 16
    return fn, (normal(device, 32, 12, grad=True), buckets, normal(device, 16, 12, len(steps), len(steps)))


@workload
def channels_last_groupnorm(device, n):
    """A diffusion model's norm, in the layout that its convolutions want."""
    x = normal(device, 16, 256, n(128, 4), n(128, 4)).to(memory_format=torch.channels_last)
    return lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)), (x, normal(device, 256), normal(device, 256))


@workload
def norm_of_a_transposed_stream(device, n):
    """A speech encoder's residual stream, which stays transposed from its first convolution on."""

    def fn(stream, update, weight):
        stream = stream.transpose(1, 2) + update
        return stream, F.layer_norm(stream, weight.shape, weight)

    return fn, (normal(device, 48, 768, n(1500, 4)), normal(device, 48, n(1500, 4), 768), normal(device, 768))


@workload
def norm_relu_pool_train(device, n):
    """A ResNet's stem, in the default layout."""

    def fn(x, weight, bias):
        return F.max_pool2d(F.batch_norm(x, None, None, weight, bias, training=True).relu(), 3, 2, 1)

    weight, bias = (normal(device, 64, dtype=F32, grad=True) for _ in range(2))
    return fn, (normal(device, 96, 64, n(112, 4), n(112, 4), grad=True), weight, bias)
