"""Results that take over the memory of an operand."""

import pytest
import torch

from fxfuser.lowering.overwriting import find_in_place_reuse
from fxfuser.partition import in_place_reuse

from support import check_calls, plan_of

LARGE = (1024, 1024)


@torch.library.custom_op("in_place_reuse::look", mutates_args=())
def look(x: torch.Tensor) -> torch.Tensor:
    return x.sum()


look.register_fake(lambda x: x.new_empty(()))

# Functions of `y`, the result of a matmul, and whether their result overwrites it. Another matmul reads that result.
TAKES_OVER = {
    "pointwise": lambda y, x: (y + x[0]).relu(),
    "through other types and shapes": lambda y, x: (y.double().flatten() * 3).float().view(y.shape),
    "beside a reduction": lambda y, x: y - x.amax(1, keepdim=True),
    "read twice": lambda y, x: y * y.sin(),
    "reduced": lambda y, x: y - y.amax(1, keepdim=True),
    "two results": lambda y, x: y.sin() @ y.cos(),
}
KEEPS_APART = {
    "transposed": lambda y, x: y + y.t(),
    "shifted": lambda y, x: y + y.roll(1, 1),
    "one row": lambda y, x: y + y[0],
    "read by a later pass": lambda y, x: y.sin() @ (y - y.amax(1, keepdim=True)).abs().sum(1).diag(),
    "one element of each row": lambda y, x: y.softmax(1) * y.gather(1, x[:, :1].long().abs()),
    "read by a later call": lambda y, x: y.relu() @ y,
    "another layout": lambda y, x: y.t().contiguous(),
    "seen by a custom op": lambda y, x: y + look(y),
}


def between_matmuls(middle):
    return lambda x: middle(x @ x, x) @ x


@pytest.mark.parametrize("name", TAKES_OVER | KEEPS_APART)
def test_which_results_take_over_an_operand(name):
    plan = plan_of(between_matmuls((TAKES_OVER | KEEPS_APART)[name]), LARGE)
    reused = [buffer.name for buffer in find_in_place_reuse(plan).values()]
    assert reused == (["mm"] if name in TAKES_OVER else [])


def test_arguments_and_returned_tensors_are_not_overwritten():
    assert not find_in_place_reuse(plan_of(lambda x: x.relu() @ x.new_ones(LARGE), LARGE))
    assert not find_in_place_reuse(plan_of(lambda x: ((y := x @ x)[1:], y.relu() @ x), LARGE))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", TAKES_OVER | KEEPS_APART)
def test_values_stay_right(device, monkeypatch, name, dynamic):
    monkeypatch.setattr(in_place_reuse, "_LEAST_BYTES", 0)
    x = torch.randint(-2, 3, (24, 24), device=device).float()
    fn = between_matmuls((TAKES_OVER | KEEPS_APART)[name])
    check_calls(fn, [[x]], dynamic=dynamic, fallbacks=None, rtol=1e-4, atol=1e-2)


def test_a_block_of_convolutions_needs_no_buffer_of_its_own(device, monkeypatch):
    monkeypatch.setattr(in_place_reuse, "_LEAST_BYTES", 0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    first, second = (torch.nn.Conv2d(4, 4, 1, device=device).requires_grad_(False) for _ in range(2))
    x = torch.randn(2, 4, 6, 6, device=device)
    report = check_calls(lambda x: second((first(x).relu() + x) * 2), [[x]], dynamic=False, fallbacks=None)
    (graph,) = report._graphs
    assert "reinterpret(convolution" in graph.compiled.executable.source
