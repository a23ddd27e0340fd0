"""Processes and ranks that share the program cache."""

import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

from cache_support import program_cache
from rank_support import on_ranks
from sharded_support import mesh_of, sharded
from support import in_a_new_process

# Importing torch takes seconds, so each process is a fork of one.
EIGHT_PROCESSES = """
import json, os, pathlib, signal, sys, torch
from cache_support import program_cache

def fn(x):
    return (x * 2).softmax(-1)

def dying(step):
    \"""Dies halfway through writing an entry, before renaming it, or before removing the one that it replaces.\"""
    def write_half(path, *args, **kwargs):
        file = real_open(path, *args, **kwargs)
        if path.name.endswith(".tmp"):
            file.write(b"fxfuser half"), file.flush(), die()
        return file

    die, real_open = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL), pathlib.Path.open
    setattr(pathlib.Path, step, write_half if step == "open" else die)

def start(number, step=None):
    if pid := os.fork():
        return pid
    if step:
        dying(step)
    try:
        # Each brings sizes of its own, and so replaces the entry while others read it.
        calls = [[torch.randn(rows, width)] for rows, width in ((3, 7), (40, 100 << number % 4), (5, 9))]
        os._exit(10 + cache.check(fn, *calls, dynamic=True))
    finally:
        sys.excepthook(*sys.exc_info()), os._exit(1)

with program_cache(sys.argv[1]) as cache:
    cache.check(lambda x: (x + 1).softmax(-1), [torch.ones(3, 4)], dynamic=True)  # It imports what the forks need.
    rounds = [[None, "open", None, "rename", None, "unlink", None, None], [None] * 2]
    for steps in rounds:
        pids = [start(number, step) for number, step in enumerate(steps)]
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]), flush=True)
"""


@pytest.mark.slow
def test_eight_processes_share_the_cache_while_some_are_killed(tmp_path):
    result = in_a_new_process("-c", EIGHT_PROCESSES, tmp_path, CUDA_VISIBLE_DEVICES="")
    first, second = map(json.loads, result.stdout.splitlines())
    right, hit = (10, 11), 11
    assert all(first[k] in right for k in (0, 2, 4, 6, 7)) and -9 in first, (first, result.stderr)
    assert all(first[k] in (-9, *right) for k in (1, 3, 5)) and second == [hit, hit], (first, second, result.stderr)


def start_three_times(folder, rows):
    """Rank 1 comes to a cache that has only rank 0's program, and then both start again."""
    x, hits = sharded(mesh_of(), [Shard(0)], rows, 8), []

    def fn(x):
        return (x * 2).sin()

    with program_cache(folder) as cache:
        for turn in (0, 1, None):
            if turn in (dist.get_rank(), None):
                cache.restart()
                torch.testing.assert_close(torch.compile(fn, backend="fxfuser")(x).to_local(), fn(x).to_local())
                assert cache.built
                hits.append(cache.has_hit or cache.messages[0])
            dist.barrier()
    return hits


def test_two_ranks_with_unlike_shards_never_take_each_others_program(tmp_path):
    assert on_ranks(2, start_three_times, tmp_path, 5) == [["program cache miss: this graph has no entry", True]] * 2


def train_twice(folder):
    x, hits = sharded(mesh_of(), [Shard(0)], 6, 8).requires_grad_(), []

    def fn(x):
        return (x * 2).square().sum(0).full_tensor().sum()

    with program_cache(folder) as cache:
        for _ in range(2):
            cache.restart()
            results = torch.compile(fn, backend="fxfuser")(x), fn(x)
            torch.testing.assert_close(*([each, torch.autograd.grad(each, x)[0].to_local()] for each in results))
            hits.append(cache.has_hit or cache.messages[0])
    return hits


def test_ranks_with_equal_shards_have_their_own_programs_with_collectives(tmp_path):
    assert on_ranks(2, train_twice, tmp_path) == [["program cache miss: this graph has no entry", True]] * 2
    assert len([*tmp_path.glob("aotautograd/fxfuser-*")]) == 2
