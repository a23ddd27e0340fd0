"""The helper that the other tests here rely on reports what goes wrong on a rank."""

import os

import pytest
import torch
import torch.distributed as dist

from rank_support import RankFailure, on_ranks


def add_ranks():
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    return total.item(), os.environ["FXFUSER_STRICT"]


def leave_the_others_waiting(how):
    if dist.get_rank() == 0:
        dist.barrier()
    elif how == "raise":
        raise ValueError("planted")
    elif how == "die":
        os._exit(3)


def test_ranks_are_joined_and_see_the_settings():
    assert on_ranks(3, add_ranks) == [(6, "1")] * 3


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r"(?s)rank 1 of 3: Traceback.*ValueError: planted"),
        ("die", "rank 1 of 3: died with status 3"),
        ("return", r"(?s)rank 0 of 3: still running after 1 s.*in leave_the_others_waiting"),
    ],
)
def test_a_failure_names_its_rank(how, message):
    on_ranks(3, add_ranks)
    with pytest.raises(RankFailure, match=message):
        on_ranks(3, leave_the_others_waiting, how, time_limit=1)
