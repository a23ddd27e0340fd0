"""Users' Triton kernels write to the tensors that they are given, and not to copies."""

import pytest
import torch

from support import check, check_calls, whole_numbers

pytestmark = pytest.mark.gpu
pytest.importorskip("triton")

from triton_support import add_into_as_op, add_into_tuned, doubled, store_pair  # noqa: E402

LAUNCH = "triton_kernel_wrapper_mutation"


def arguments():
    cache, row = whole_numbers(2, 512, 48, device="cuda"), whole_numbers(48, device="cuda")
    return cache, torch.tensor([5], device="cuda"), row


def tuned(cache, slot, row):
    add_into_tuned(cache[1, 3], row + 1)


def as_an_op(cache, slot, row):
    add_into_as_op(cache.view(-1)[96:], row + 1)


def two_views(cache, slot, row):
    store_pair(cache[0], cache[1], slot, row + 1)


def two_views_of_views(cache, slot, row):
    keys, values = cache.unbind()
    store_pair(keys[2:], values[4:], slot, row + 1)


def into_a_new_buffer(cache, slot, row):
    return doubled(row + 1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [tuned, as_an_op, two_views, two_views_of_views, into_a_new_buffer])
def test_nothing_is_copied_around_a_kernel(fn, dynamic):
    report = check(fn, *arguments(), dynamic=dynamic, fallbacks=[LAUNCH], kernels=1)
    assert report.kernels[0].bytes_written == 48 * 4


def test_old_values_and_aliases_are_eagers():
    def fn(cache, slot, row):
        old, inner = cache.clone(), row + 1
        doubled(cache, out=cache)
        add_into_tuned(inner, inner)
        add_into_tuned(copy := row.clone(), inner)
        return old + cache, copy + row

    assert check(fn, *arguments(), fallbacks=[LAUNCH]).kernels


def test_a_kernel_in_the_backward_fills_its_buffer():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return doubled(x)

        @staticmethod
        def backward(ctx, gradient):
            return doubled(gradient + 0)

    x = whole_numbers(4, 48, device="cuda").requires_grad_()
    assert len(check_calls(lambda x: Doubled.apply(x), [(x,)], dynamic=False, fallbacks=[LAUNCH]).kernels) == 1
