"""Updates go to the caller's memory and touch only what changes, unless the old values are still needed."""

import pytest
import torch
import torch.nn.functional as F

import fxfuser
from fxfuser.rewrites.updates import in_place

from support import check, check_calls, replica, run_compiled, whole_numbers
from update_support import add_into, add_into_both, add_into_each, double_into, seen

ROWS = 2 * 8 * 4
"""The bytes of the two rows that most tests write."""


def arguments(device, layout=lambda cache: cache[:3, :10]):
    """A cache, two slots in one of its layers, and two rows."""
    cache = layout(whole_numbers(4, 10, 8, device=device))
    return cache, torch.tensor([4, 1], device=device), whole_numbers(2, 8, device=device)


def paged(cache, slots, rows):
    cache.view(-1, 8)[slots] = rows


def one_layer(cache, slots, rows):
    cache[1].index_copy_(0, slots, rows)


def transposed(cache, slots, rows):
    cache.transpose(0, 2)[:, :, 1].index_add_(1, slots, rows.t())


def two_slices(cache, slots, rows):
    cache[0, 3:4] = rows[:1]
    cache[1, 2:3] += rows[1]


def pieces(cache, slots, rows):
    cache.unbind()[2].split(2)[1].mul_(rows)


def as_bits(cache, slots, rows):
    cache.view(torch.int32)[1, slots] = rows.int()


def assigned_back(cache, slots, rows):
    cache[1] = cache[1].index_put((slots,), rows)


def returned_as_view(cache, slots, rows):
    cache[1, slots] = rows
    return cache, cache[1, :3]


CHAINS = [paged, one_layer, transposed, two_slices, pieces, as_bits, assigned_back, returned_as_view]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", CHAINS)
def test_a_chain_of_views_is_written_only_where_it_changes(device, fn, dynamic):
    # At symbolic sizes, a slice that is read and written may go through a buffer.
    assert ROWS <= check(fn, *arguments(device), dynamic=dynamic).bytes_written <= ROWS * (1 + dynamic)


@pytest.mark.parametrize("fn", [one_layer, two_slices, pieces])
@pytest.mark.parametrize(
    "layout",
    [lambda c: c[1:], lambda c: c[1:, ::2], lambda c: c.transpose(0, 1).contiguous().transpose(0, 1)],
    ids=["offset", "gaps", "permuted"],
)
def test_an_argument_may_have_any_layout(device, fn, layout):
    assert check(fn, *arguments(device, layout)).bytes_written == ROWS


def test_writes_to_separate_slices_share_a_kernel(device):
    check(two_slices, *arguments(device), kernels=1)


def test_a_library_call_reads_the_updated_cache_itself(device):
    def fn(cache, slots, rows):
        for layer in cache.unbind():
            layer[2:4] = rows
            layer.index_add_(0, slots, rows)
            rows = rows @ layer[:8]
        return rows

    report = check(fn, *arguments(device), fallbacks=["aten.mm.default"])
    assert sum(kernel.bytes_written for kernel in report.kernels) == 6 * ROWS


def old_value_is_read_later(cache, slots, rows):
    new = cache[1].index_copy(0, slots, rows)
    old = cache[1] @ rows.t()
    cache[1] = new
    return old


def new_value_is_returned(cache, slots, rows):
    new = cache.index_put((slots[:1] - 2, slots), rows)
    cache.copy_(new)
    return new, new[1:]


def argument_is_not_updated(cache, slots, rows):
    return cache[1].index_add(0, slots, rows).sum(0), cache.select_scatter(cache[0] * 2, 0, 1) @ rows.t()


def another_part_is_updated(cache, slots, rows):
    total = cache[1].index_add(0, slots, rows).sum()
    cache[0] = total


def two_versions_of_one_base(cache, slots, rows):
    first, second = cache[1].index_add(0, slots, rows), cache[1].index_copy(0, slots, rows)
    cache[1], cache[2] = second, first


def source_overlaps_a_scatter(cache, slots, rows):
    cache[1] = cache[1].index_copy(0, slots, cache[1, :2])


def source_overlaps_a_slice(cache, slots, rows):
    cache.copy_(cache.slice_scatter(cache[:, :-1], 1, 1))


def written_back_in_another_order(cache, slots, rows):
    square = cache[0, :8]
    square.copy_(square.index_add(0, slots, rows).t())


def swapped(cache, slots, rows):
    first = cache[0].clone()
    cache[0] = cache[1]
    cache[1] = first


def inner_value_is_read_later(cache, slots, rows):
    product = cache[0] @ cache[1, :8]
    return product.index_add(0, slots, rows), product


def base_repeats_its_elements(cache, slots, rows):
    return (rows[:1] @ cache[1, :8]).expand(6, 8).index_add(0, slots, rows)


NOT_IN_PLACE = [
    *(old_value_is_read_later, new_value_is_returned, argument_is_not_updated, another_part_is_updated),
    *(two_versions_of_one_base, source_overlaps_a_scatter, source_overlaps_a_slice, written_back_in_another_order),
    *(swapped, inner_value_is_read_later, base_repeats_its_elements),
]


@pytest.mark.parametrize("fn", NOT_IN_PLACE)
def test_values_that_are_still_needed_survive(device, fn):
    report = check(fn, *arguments(device), fallbacks=None)
    assert report.kernels and all("mm" in op for op in report.fallbacks)


@pytest.mark.parametrize("saved", ["old", "new"])
def test_a_saved_tensor_keeps_its_values_through_later_updates(device, saved):
    def fn(cache, slots, rows):
        old = cache[1].clone()
        cache[1].index_copy_(0, slots, rows.detach())
        add_into(cache[0], rows.detach()[0])
        return rows @ (old if saved == "old" else cache[1].clone()).t()

    gradients = []
    for run in (fn, torch.compile(fn, backend="fxfuser")):
        torch.manual_seed(0)
        cache, slots, rows = arguments(device)
        loss = run(cache, slots, rows.requires_grad_()).sum() + run(cache, slots - 1, rows * 2).sum()
        gradients.append((torch.autograd.grad(loss, rows), cache))
    torch.testing.assert_close(*gradients)


def test_a_forward_graph_updates_in_place(device):
    def fn(cache, slots, rows):
        cache[1].index_copy_(0, slots, rows.detach())
        return rows + 1

    cache, slots, rows = arguments(device)
    report = check_calls(fn, [(cache, slots, rows.requires_grad_())], dynamic=False)
    assert report.bytes_written == 2 * ROWS


def test_the_result_of_a_library_call_is_updated_in_place(device, monkeypatch):
    def fn(cache, slots, rows):
        first, second = cache[0] @ cache[1, :8], cache[2] @ cache[1, :8]
        second[3:5] = rows
        return first.index_add(0, slots, rows), second

    monkeypatch.setattr(in_place, "_BYTES_PER_LAUNCH", 1)
    report = check(fn, *arguments(device), fallbacks=["aten.mm.default"])
    assert sum(kernel.bytes_written for kernel in report.kernels) == 2 * ROWS


def test_a_result_that_was_updated_in_place_is_no_view(device):
    def fn(cache, slots, rows):
        return F.linear(cache, rows, rows[0, :2]).index_fill(1, slots, 3)

    cache, slots, rows = arguments(device)
    gradients = []
    for run in (fn, torch.compile(fn, backend="fxfuser")):
        gradients.append(torch.autograd.grad(run(cache, slots, rows.requires_grad_()).mul_(2).sum(), rows))
    torch.testing.assert_close(*gradients)


def whole(cache, rows):
    add_into(cache, rows[0] * 2)


def views(cache, rows):
    add_into(cache[1], rows[0] * 2)
    add_into(cache[1:2], rows[1])
    add_into(cache.transpose(1, 2)[2, :, 1], rows[0])


def two_views_of_one_base(cache, rows):
    return add_into_both(cache[0], cache[1, 1:], rows * 2)


def optional(cache, rows):
    return add_into_both(cache, None, rows * 2)[1]


def lists(cache, rows):
    return add_into_each([cache[0], cache[2, :2]], rows * 2)


def between_other_updates(cache, rows):
    cache[0, :2] = rows
    add_into(cache[0], rows[0])
    cache[1, 2:4] += rows
    return cache[0] * 2


def wrapper_of_version(number):
    return torch._inductor.config.patch(enable_auto_functionalized_v2=number == 2)


@pytest.mark.parametrize(("version", "dynamic"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("fn", [whole, views, two_views_of_one_base, optional, lists, between_other_updates])
def test_a_custom_op_updates_the_callers_memory(device, fn, version, dynamic):
    cache, _, rows = arguments(device)
    expected = fn(eagers := replica(cache), rows)
    seen.clear()
    with wrapper_of_version(version):
        actual, report = run_compiled(fn, cache, rows, dynamic=dynamic)
    torch.testing.assert_close((actual, cache), (expected, eagers))
    assert set(seen) == {cache.untyped_storage().data_ptr()}
    assert all(kernel.bytes_written < cache.nbytes / 2 for kernel in report.kernels), str(report)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_custom_op_follows_an_argument_through_its_storage(device, dynamic):
    compiled = torch.compile(views, backend="fxfuser", dynamic=dynamic)
    caches, rows = whole_numbers(3, 3, 10, 8, device=device), whole_numbers(2, 8, device=device)
    eagers = caches.clone()
    seen.clear()
    for k in (1, 2, 0):
        compiled(caches[k], rows)
    assert set(seen) == {caches.data_ptr()}
    for k in range(3):
        views(eagers[k], rows)
    torch.testing.assert_close(caches, eagers)


@pytest.mark.parametrize("layout", [lambda c: c[1:], lambda c: c[:, ::2]], ids=["offset", "gaps"])
def test_a_custom_op_finds_a_view_that_is_older_than_an_update(device, layout):
    def fn(cache, slots, rows):
        layer = cache[1]
        cache.add_(1)
        add_into(layer, rows[0])

    assert check(fn, *arguments(device, layout), fallbacks=["fxfuser_test.add_into.default"]).kernels


def into_an_empty_buffer(x):
    double_into(x + 1, out := torch.empty_like(x))
    return out


def into_a_computed_tensor(x):
    add_into((y := x + 1)[1:], x[0])
    return y


def into_a_product(x):
    add_into((y := x @ x.t())[1], (x + 1)[:, 0])
    return y


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [into_an_empty_buffer, into_a_computed_tensor, into_a_product])
def test_a_custom_op_updates_an_inner_tensor_with_no_copy(device, fn, dynamic):
    x = whole_numbers(4, 8, device=device)
    expected = fn(x)
    seen.clear()
    actual, report = run_compiled(fn, x, dynamic=dynamic)
    torch.testing.assert_close(actual, expected)
    assert seen == [actual.data_ptr()] and len(report.kernels) == 1


def old_copy_is_read(x):
    old = x.clone()
    add_into(x, old[0])
    return old * 2


def copy_is_updated(x):
    add_into(y := x.clone(), x[0])
    return x + y


def operand_is_an_alias(x):
    y = x + 1
    return add_into_both(x, x[1:], x[0]), add_into_both(y, y[1:], y[0]), y


def equal_operands_are_no_aliases(x):
    first, second, third = (x @ x.t() for _ in range(3))
    return add_into_both(first, second, third), first + second


@pytest.mark.parametrize("fn", [old_copy_is_read, copy_is_updated, operand_is_an_alias, equal_operands_are_no_aliases])
def test_a_custom_op_sees_the_aliases_that_it_does_in_eager(device, fn):
    assert check(fn, whole_numbers(4, 8, device=device), fallbacks=None).kernels


def test_arguments_that_come_to_overlap_run_in_eager(device):
    def fn(x, y):
        doubled = y * 2
        add_into(x, doubled)
        return y + 1

    compiled, x = torch.compile(fn, backend="fxfuser"), whole_numbers(4, device=device)
    compiled(x.clone(), x.clone())
    expected = fn(eagers := x.clone(), eagers[:])
    with pytest.warns(fxfuser.FallbackWarning, match="overlaps"):
        torch.testing.assert_close((compiled(x, x[:]), x), (expected, eagers))


def test_a_custom_op_in_the_backward_fills_its_buffer(device):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            double_into(x, out := torch.empty_like(x))
            return out

        @staticmethod
        def backward(ctx, gradient):
            double_into(gradient + 0, out := torch.empty_like(*ctx.saved_tensors))
            return out

    x = whole_numbers(4, 8, device=device).requires_grad_()
    report = check_calls(
        lambda x: Doubled.apply(x), [(x,)], dynamic=False, fallbacks=["fxfuser_test.double_into.default"]
    )
    assert len(report.kernels) == 1
