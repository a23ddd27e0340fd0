"""A bad argument on any rank raises the same error on all, writes nothing, and leaves the group fit for use."""

import re

import pytest
import torch
import torch.distributed as dist

from fxfuser.distributed import multi_root_tile_reduce, tile_reduce

from tile_support import assert_equal, case, check_reduction

# Each gives one rank other arguments than `tile_reduce(x, out, 0)`.
SINGLE = [
    (1, lambda x, out: {"root": 2}, ValueError, "on rank 1, `root` must be a global rank in the group, [0, 1], but is"),
    (0, lambda x, out: {"root": -1}, ValueError, "on rank 0, `root` must be a global rank"),
    (1, lambda x, out: {"root": 1}, ValueError, "`root` is 0 on rank 0, but 1 on rank 1"),
    (1, lambda x, out: {"input": x[1:]}, ValueError, "shape of `input` is [4, 6] on rank 0, but [3, 6] on rank 1"),
    (1, lambda x, out: {"input": x.t()}, ValueError, "shape of `input` is [4, 6] on rank 0, but [6, 4] on rank 1"),
    (1, lambda x, out: {"input": x[:0]}, ValueError, "shape of `input` is [4, 6] on rank 0, but [0, 6] on rank 1"),
    (1, lambda x, out: {"input": x.int()}, ValueError, "dtype of `input` is torch.float32 on rank 0, but torch.int32"),
    (0, lambda x, out: {"out": out[:, 1:]}, ValueError, "on rank 0, `out` has shape [4, 5], but `input` has [4, 6]"),
    (0, lambda x, out: {"out": out.half()}, ValueError, "`out` has dtype torch.float16, but `input` has torch.float32"),
    (0, lambda x, out: {"out": out[:1].expand(4, 6)}, ValueError, "`out` has dimensions that overlap"),
    (0, lambda x, out: {"out": None}, TypeError, "on rank 0, `out` must be a plain tensor, not NoneType"),
    (1, lambda x, out: {"op": "max"}, ValueError, "`op` is 'sum' on rank 0, but 'max' on rank 1"),
    (1, lambda x, out: {"op": "prod"}, ValueError, "on rank 1, `op` must be one of"),
    (1, lambda x, out: {"op": dist.ReduceOp.SUM}, TypeError, "on rank 1, `op` must be one of the strings"),
    (1, lambda x, out: {"root": 0.0}, TypeError, "on rank 1, `root` must be an int, not float"),
    (1, lambda x, out: {"root": False}, TypeError, "on rank 1, `root` must be an int, not bool"),
    (1, lambda x, out: {"input": [x]}, TypeError, "on rank 1, `input` must be a plain tensor, not list"),
    (1, lambda x, out: {"input": x > 0}, TypeError, "on rank 1, `input` has dtype torch.bool, which is none of"),
    (1, lambda x, out: {"input": x.to_sparse()}, TypeError, "on rank 1, `input` must be strided memory"),
    (1, lambda x, out: {"input": x.clone().requires_grad_()}, ValueError, "on rank 1, `input` requires grad"),
]
# And these than `multi_root_tile_reduce([x, x], out, [0, 1])`.
MULTIPLE = [
    (1, lambda x, out: {"roots": [1, 1]}, ValueError, "on rank 1, `roots[1]` repeats rank 1"),
    (0, lambda x, out: {"roots": [0, 5]}, ValueError, "on rank 0, `roots[1]` must be a global rank in the group"),
    (1, lambda x, out: {"roots": [1, 0]}, ValueError, "`roots` is [0, 1] on rank 0, but [1, 0] on rank 1"),
    (1, lambda x, out: {"inputs": [x], "roots": [0]}, ValueError, "`roots` is [0, 1] on rank 0, but [0] on rank 1"),
    (1, lambda x, out: {"inputs": [x]}, ValueError, "`inputs` and `roots` must have one length"),
    (0, lambda x, out: {"inputs": [x, x[1:]]}, ValueError, "shape of `inputs[1]` is [3, 6] on rank 0, but [4, 6]"),
    (0, lambda x, out: {"inputs": [x, x.half()]}, ValueError, "`inputs[1]` has dtype torch.float16, but `inputs[0]`"),
    (1, lambda x, out: {"out": out[1:]}, ValueError, "on rank 1, `out` has shape [3, 6], but `inputs[1]` has [4, 6]"),
    (1, lambda x, out: {"inputs": [], "roots": []}, ValueError, "one length, of at least 1, but have 0 and 0"),
    (1, lambda x, out: {"inputs": x}, TypeError, "on rank 1, `inputs` must be a list of tensors, not Tensor"),
    (1, lambda x, out: {"roots": 0}, TypeError, "on rank 1, `roots` must be a list of ranks, not int"),
]


def bad_calls(memory, is_compiled):
    x, out = memory.matrix(8, 8)[4:, 2:], memory.matrix(8, 8)[:4, :6]
    before, chosen = [x.clone(), out.clone()], slice(None, 9, 3) if is_compiled else slice(None)
    for function, good, mistakes in [
        (tile_reduce, {"input": x, "out": out, "root": 0}, SINGLE),
        (multi_root_tile_reduce, {"inputs": [x, x], "out": out, "roots": [0, 1]}, MULTIPLE),
    ]:
        if is_compiled:
            function = torch.compile(function, backend="fxfuser", fullgraph=True, dynamic=False)
        for culprit, changes, error, message in mistakes[chosen] + mistakes[7:8] * is_compiled:
            with pytest.raises(error, match=re.escape(message)):
                function(**good | (changes(x, out) if dist.get_rank() == culprit else {}))
    assert_equal([x, out], before)
    assert memory.launches == 0
    check_reduction(x, out, 1)


@pytest.mark.parametrize("setup", [case(2, "ordinary"), case(2, "symmetric"), case(2, "symmetric cuda")])
def test_every_rank_raises_an_error_that_names_the_argument(setup):
    assert setup.launches(bad_calls, False) == [0, setup.is_symmetric]


@pytest.mark.parametrize("setup", [case(2, "symmetric"), case(2, "symmetric cuda")])
def test_a_compiled_call_raises_when_it_runs_and_not_on_one_rank_while_it_is_traced(setup):
    assert setup.launches(bad_calls, True) == [0, 1]


def long_request(memory):
    """It outgrows the first message, on one rank only."""
    tile = memory.matrix(2, 3)
    with pytest.raises(ValueError, match=r"shape of `input` is \[2, 3\] on rank 0, but \[2, 3(, 1){60}\] on rank 1"):
        tile_reduce(tile.view(2, 3, *[1] * 60 * dist.get_rank()), tile, 0)
    check_reduction(tile, tile, 0)


@pytest.mark.parametrize("setup", [case(2, "symmetric")])
def test_ranks_whose_requests_differ_in_length_stay_in_step(setup):
    assert setup.launches(long_request) == [1, 0]


def test_a_group_is_needed():
    tile = torch.ones(2)
    with pytest.raises(RuntimeError, match="`group` is None, and there is no default group"):
        tile_reduce(tile, tile, 0)
    with pytest.raises(TypeError, match="`group` must be a ProcessGroup or None, not str"):
        tile_reduce(tile, tile, 0, "0")
