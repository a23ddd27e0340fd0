"""A `cat` or padding whose pieces get loops of their own, and reductions over short rows."""

import pytest
import torch
import torch.nn.functional as F

from fxfuser.language.target import Target

from support import assert_schedule, check, check_calls, edge_values, plan_for, whole_numbers


@pytest.fixture(autouse=True)
def small_stores_are_cut(monkeypatch):
    monkeypatch.setattr("fxfuser.lowering.loops.pieces._FEWEST_ELEMENTS", 0)


def pieces(device, widths, rows=5):
    return [whole_numbers(rows, width, device=device) for width in widths]


def nested(a, b, c, d, e):
    return torch.cat((torch.cat((a, b + 1), 1), torch.cat((c, d, e * 2), 1)), 1)


def is_cut(report):
    (kernel,) = report.kernels
    return "where(" not in kernel.source


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_each_piece_of_a_cat_has_its_own_loop(device, dim):
    shapes = [[n if d == dim else 70 for d in range(3)] for n in ((64, 65, 64, 80) if dim == 2 else (1, 2, 2, 3))]
    parts = [whole_numbers(*shape, device=device) for shape in shapes]
    assert is_cut(check(lambda *parts: torch.cat(parts, dim) * 2, *parts))


def test_nested_cats_of_symbolic_widths(device):
    calls = [pieces(device, widths) for widths in [(256, 128, 64, 192, 320), (3, 200, 7, 2, 65), (64,) * 5]]
    assert is_cut(check_calls(nested, calls))


def test_padded_pieces_that_are_added(device):
    def fn(*parts):
        return sum(F.pad(part, (k * 64, (4 - k) * 64), value=k) for k, part in enumerate(parts))

    assert is_cut(check(fn, *pieces(device, [64] * 4)))


def test_a_part_of_a_cat_that_a_call_reads(device):
    check(lambda *parts: torch.cat(parts, 1)[1:, 32:].sort().values, *pieces(device, [128] * 5), fallbacks=None)


KEPT_WHOLE = {
    "short pieces": (lambda *parts: torch.cat(parts, 1), [64, 64, 64, 8]),
    "a tensor in two pieces": (lambda a, b, c: torch.cat((a, b, c, -a), 1), [64] * 3),
    "more pieces than a kernel has loops": (lambda *parts: torch.cat(parts, 1), range(64, 84)),
}


@pytest.mark.parametrize("name", KEPT_WHOLE)
def test_one_loop_takes_the_cats_that_would_not_gain(device, name):
    fn, widths = KEPT_WHOLE[name]
    assert not is_cut(check(fn, *pieces(device, widths)))


def norm_of_cat(w, *parts):
    return F.layer_norm(torch.cat([parts[0] * 2, *parts[1:]], 1), w.shape, w)


@pytest.mark.parametrize(
    ("widths", "is_by_piece"),
    [((5000, 3072, 64, 2048), True), ((5001, 3071, 64, 2048), False), ((30_000, 9000), False)],
)
def test_a_long_row_holds_its_cat_as_one_value(device, widths, is_by_piece, monkeypatch):
    plan_for(monkeypatch, Target(multiprocessors=2))
    w, parts = torch.randn(sum(widths), device=device), [torch.randn(3, n, device=device) for n in widths]
    report = check(norm_of_cat, w, *parts)
    assert_schedule(report, "row", "held in shared memory")
    source = report.kernels[0].source
    assert "held_1" not in source and source.count("store(held") == (len(widths) if is_by_piece else 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8, torch.uint8, torch.int16], ids=str)
def test_a_narrow_argmax_compares_one_word(device, dtype):
    values = edge_values(dtype)
    x = values[torch.randint(len(values), (300, 16))].to(device)
    assert_schedule(check(lambda x: (torch.cat((x, -x), 1).argmax(1), x.argmin(1)), x), "row")
    assert "<< 32" not in check(lambda x: x.argmax(1), x).kernels[0].source


@pytest.mark.parametrize("length", [8192, 8193])
def test_the_last_position_that_fits_beside_a_rank(device, length):
    x = torch.ones(2, length, device=device, dtype=torch.float16)
    x[0, -1], x[1, -1] = 1 + 2**-10, 1 - 2**-11
    check(lambda x: (x.argmax(1), x.argmin(1), (-x).argmax(1)), x)
