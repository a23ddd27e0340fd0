"""Random programs over matrices, under every launch shape that tuning may try, on GPUs of several sizes."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from fxfuser.language.target import Target
from fxfuser.lowering.ir import Unsupported
from fxfuser.lowering.kernel import lower_kernel
from fxfuser.lowering.schedules.base import Choices

from support import check, plan_for, whole_numbers

PROGRAMS = int(os.environ.get("FXFUSER_TEST_PROGRAMS", "24"))
FIRST = int(os.environ.get("FXFUSER_TEST_SEED", "0")) * PROGRAMS
WIDTHS = [8, 24, 49, 64, 96, 130, 257, 512, 771, 1024, 1500, 2051, 4099, 9000, 20_003]

# Each takes two matrices, a row and a column. They stay on whole numbers, or on the same sums in any order.
STEPS = [
    lambda x, y, row, column: x + y,
    lambda x, y, row, column: x * row.sign() + row,
    lambda x, y, row, column: torch.where(column > 0, x, y),
    lambda x, y, row, column: x - x.amax(1, keepdim=True),
    lambda x, y, row, column: x - x.amin(0),
    lambda x, y, row, column: x + (x * y).sum(1, keepdim=True).clamp(-2, 2),
    lambda x, y, row, column: torch.cat([x[:, 3:], y[:, :3]], 1),
    lambda x, y, row, column: x.flip(1),
    lambda x, y, row, column: x.t().contiguous().t(),
    lambda x, y, row, column: x.to(torch.int8).to(x.dtype),
    lambda x, y, row, column: x[(column[:, 0].long() * 7).abs() % len(x)],
    lambda x, y, row, column: x[:, (row.long() * 5).abs() % x.shape[1]],
    lambda x, y, row, column: x + (torch.arange(x.shape[1], device=x.device) == column.long()),
]
RESULTS = [
    lambda x, y: x,
    lambda x, y: x.sum(0),
    lambda x, y: (x * y).amax(0),
    lambda x, y: x.sum(1),
    lambda x, y: x.argmax(1),
    lambda x, y: x.float().softmax(1),
    lambda x, y: x.float().log_softmax(0),
    lambda x, y: F.layer_norm(x.float(), x.shape[1:]),
    lambda x, y: torch.var_mean(x.float(), 0),
    lambda x, y: x[:, 1:-2] * 2,
    lambda x, y: x.float().sum(),
    lambda x, y: x.t().contiguous(),
    lambda x, y: (x - y.amax(1, keepdim=True)).t().contiguous(),
]


def matrix(rng, rows, width, **options):
    way = rng.choice(["dense"] * 4 + ["transposed", "padded", "shifted"])
    if way == "transposed":
        return whole_numbers(width, rows, **options).t()
    margin = {"dense": 0, "padded": -width % 8, "shifted": 5}[way]
    start = margin if way == "shifted" else 0
    return whole_numbers(rows, width + margin, **options)[:, start : start + width]


@pytest.fixture
def low_thresholds(monkeypatch):
    """Small matrices get the schedules of large ones."""
    lowered = {"row_and_column._SMALLEST": 0, "pointwise._SHORTEST_ROW": 48, "reduction._HELD_BYTES": 4096}
    lowered |= {f"{module}.SMALL_WORK": 0 for module in ("reduction", "pointwise", "transpose", "transposed_rows")}
    lowered |= {"broadcasts.SMALL_WORK": 0, "broadcasts._LOADS_TO_A_STREAM": 0.5}
    monkeypatch.setattr("fxfuser.lowering.loops.nests._FEWEST_REORDERED", 0)
    for name, value in {**lowered, "reduction._QUICK_BLOCK": 4096}.items():
        monkeypatch.setattr(f"fxfuser.lowering.schedules.{name}", value)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + PROGRAMS))
@pytest.mark.slow
def test_any_launch_shape_gives_eagers_results(device, seed, monkeypatch, low_thresholds):
    rng = random.Random(seed)
    gpu = Target(rng.choice([1, 3, 40]), rng.choice([1, 8, 8]))
    options = [128, 256, 512], [1, 2, 4, 8], [2, 4], [1, 2, 4]
    choices = Choices(*(rng.choice([None, rng.choice(values)]) for values in options))

    def lower(group, target, sizes, _=None):
        try:
            return lower_kernel(group, target, sizes, choices)
        except Unsupported:
            return lower_kernel(group, target, sizes)

    plan_for(monkeypatch, gpu)
    monkeypatch.setattr("fxfuser.lowering.variants.lower_kernel", lower)
    monkeypatch.setattr("fxfuser.lowering.variants.SMALL_WORK", 0)
    steps, results, updates = (
        rng.choices(STEPS, k=rng.randrange(4)),
        rng.sample(RESULTS, rng.randint(1, 3)),
        rng.random() < 0.2,
    )

    def fn(x, y, row, column):
        for step in steps:
            x = step(x, y, row, column)
        outputs = [result(x * 1, y) for result in results]
        if updates:
            y.add_(x), column.copy_(x.amax(1, keepdim=True))
        return outputs

    width, like = (
        rng.choice(WIDTHS),
        {"device": device, "dtype": rng.choice([torch.float16, torch.float32, torch.float64])},
    )
    rows = max(2, rng.randrange(60_000 // width + 4))
    args = [matrix(rng, rows, width, **like) for _ in range(2)] + [
        whole_numbers(*s, **like) for s in [(width,), (rows, 1)]
    ]
    assert check(fn, *args, dynamic=rng.random() < 0.3).kernels
