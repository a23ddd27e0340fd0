"""Models that two ranks train together, held to one process that trains the whole model on the whole batch."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from fxfuser.inspection.report import Report
from fxfuser.runtime.emulator import record_traffic

from rank_support import on_ranks
from sharded_support import collective_names, computed_by_pytorch, mesh_of
from support import logging_backend

WIDTH, HEAD, CLASSES = 16, 4, 11


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (project(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for project in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """A transformer block and a loss."""

    def __init__(self):
        super().__init__()
        self.first_norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.second_norm, self.feed_forward = nn.RMSNorm(WIDTH), FeedForward(24)

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return (x + self.feed_forward(self.second_norm(x))).square().mean()


class Classifier(nn.Module):
    """Each layer fills a bucket of 1 MiB. Odd sizes shard unevenly, and `scale` leaves a rank with nothing."""

    def __init__(self):
        super().__init__()
        self.embedding, self.scale = nn.Embedding(CLASSES, WIDTH), nn.Parameter(torch.full((1,), 0.7))
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(WIDTH), FeedForward(6001)) for _ in range(2))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens, targets):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(x)
        return F.cross_entropy(self.head(x) * self.scale, targets)


def whole(x):
    if not isinstance(x, DTensor):
        return x.cpu()
    local = x.to_local().cpu()
    return DTensor.from_local(local, mesh_of(), x.placements, shape=x.shape, stride=x.stride()).full_tensor()


class Training:
    """A model, its copy that stays whole and eager, and what the backend has run."""

    def __init__(self, model, device, **options):
        self.model, self.device, self.ran = model.to(device), device, []
        self.reference = copy.deepcopy(model)
        self.backend = logging_backend(self.ran, **options)

    def step(self, compiled, own_batch, whole_batch, share=1):
        """Compares the ranks' mean loss and every gradient, and then moves both models along theirs."""
        self.ran.clear()
        loss = compiled(*own_batch)
        (loss * share).backward()
        expected, mean = self.reference(*whole_batch), loss.detach().cpu() / dist.get_world_size()
        expected.backward()
        dist.all_reduce(mean)
        torch.testing.assert_close(mean, expected.cpu())
        gradients = ({n: whole(p.grad) for n, p in m.named_parameters()} for m in (self.model, self.reference))
        torch.testing.assert_close(*gradients)
        for model in (self.model, self.reference):
            torch.optim.SGD(model.parameters(), lr=0.02, foreach=False).step()
            model.zero_grad()

    def step_in_our_kernels(self, *args, **kwargs):
        with record_traffic() as launches:
            self.step(*args, **kwargs)
        report = Report(self.ran)
        for role in ("forward", "backward"):
            assert Report(graph for graph in self.ran if graph.role == role).kernels
        assert self.device == "cuda" or len(launches) == len(report.kernels)
        assert all("mm." in op or "attention" in op for op in computed_by_pytorch(report)), str(report)
        return report


def check_tensor_parallel(splits_sequence, dynamic, device):
    mesh, training = mesh_of(device=device), Training(Block(), device)
    between = Shard(1) if splits_sequence else Replicate()
    plan = dict.fromkeys(["attention.[qkv]", "feed_forward.gate", "feed_forward.up"], ColwiseParallel())
    plan |= dict.fromkeys(["attention.out", "feed_forward.down"], RowwiseParallel(output_layouts=between))
    gather = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
    plan |= dict.fromkeys(["attention", "feed_forward"], gather)
    if splits_sequence:
        plan["*_norm"] = SequenceParallel(use_local_output=True)
    block = parallelize_module(training.model, mesh, plan, src_data_rank=None)
    compiled = torch.compile(block, backend=training.backend, fullgraph=True, dynamic=dynamic)
    graphs = set()
    for length in (6, 10 if dynamic else 6):
        x = torch.randn(7, length, WIDTH).to(device).requires_grad_()
        ours = x.chunk(2, 1)[dist.get_rank()] if splits_sequence else x
        ours = ours.detach().contiguous().requires_grad_()
        report = training.step_in_our_kernels(compiled, [ours], [x], share=ours.numel() / x.numel())
        torch.testing.assert_close(ours.grad, x.grad.chunk(2, 1)[dist.get_rank()] if splits_sequence else x.grad)
        graphs.update(training.ran)
    assert len(graphs) == 2
    assert any(collective.overlaps for collective in report.collectives), str(report)
    return collective_names(report)


def test_a_tensor_parallel_block_matches_one_process(device):
    assert on_ranks(2, check_tensor_parallel, False, False, device, device=device) == [["all_reduce"] * 4] * 2


@pytest.mark.slow
def test_a_sequence_parallel_block_matches_one_process_at_any_length(device):
    expected = ["all_gather_into_tensor", "reduce_scatter_tensor"] * 4
    assert on_ranks(2, check_tensor_parallel, True, True, device, device=device) == [expected] * 2


def batches(size, device):
    """The tokens and targets of this rank, and those of all."""
    everything = torch.randint(CLASSES, (2, dist.get_world_size(), size)).to(device)
    return everything[:, dist.get_rank()], everything.flatten(1)


def under_ddp(training):
    return torch.compile(DistributedDataParallel(training.model, bucket_cap_mb=1), backend=training.backend)


def under_fsdp(training, compiles_layers=True):
    model = training.model
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh_of(device=training.device))
    assert model.scale.to_local().numel() == 1 - dist.get_rank()
    for module in model.layers if compiles_layers else [model]:
        module.compile(backend=training.backend)
    return model


def check_data_parallel(wrap, device, **settings):
    """Returns how many graphs ran in each of three steps, and then without gradients."""
    training, counts = Training(Classifier(), device), []
    compiled = globals()[wrap](training, **settings)
    for size in (6, 6, 9):  # The last makes the size symbolic.
        training.step_in_our_kernels(compiled, *batches(size, device))
        counts.append(len(training.ran))
    training.ran.clear()
    batch, _ = batches(9, device)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*batch), training.reference(*batch))
    assert {graph.role for graph in training.ran} == {"inference"} and Report(training.ran).kernels
    return [*counts, len(training.ran)]


def test_ddp_matches_one_process_in_a_graph_for_each_bucket(device):
    assert on_ranks(2, check_data_parallel, "under_ddp", device, device=device) == [[6, 6, 6, 3]] * 2


@pytest.mark.parametrize("compiles_layers", [True, False], ids=["layers", "whole"])
@pytest.mark.slow
def test_fsdp2_matches_one_process(compiles_layers, device):
    counts = on_ranks(2, check_data_parallel, "under_fsdp", device, device=device, compiles_layers=compiles_layers)
    assert counts == [[4, 4, 4, 2]] * 2


def check_replays(wrap):
    """Returns how many graphs each step ran without a replay."""
    training, counts = Training(Classifier(), "cuda", mode="reduce-overhead"), []
    compiled = globals()[wrap](training)
    for _ in range(8):
        training.step(compiled, *batches(6, "cuda"))
        counts.append(len(training.ran))
    return counts


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", ["under_ddp", "under_fsdp"])
def test_the_graphs_between_collectives_are_replayed(wrap):
    for counts in on_ranks(2, check_replays, wrap, device="cuda"):
        assert min(counts) < counts[0]
