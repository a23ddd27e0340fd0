"""Custom ops that update their arguments, and note whose memory they were given."""

import torch
from torch import Tensor

seen = []
"""The address of the storage of each tensor that one of these ops has updated."""


def _add(target, amount):
    seen.append(target.untyped_storage().data_ptr())
    target.add_(amount)


@torch.library.custom_op("fxfuser_test::add_into", mutates_args=["target"])
def add_into(target: Tensor, amount: Tensor) -> None:
    _add(target, amount.clone())


@torch.library.custom_op("fxfuser_test::add_into_both", mutates_args=["first", "second"])
def add_into_both(first: Tensor, second: Tensor | None, amount: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the sums of `first` before and after, which show whether `second` and `amount` are its aliases."""
    before = first.sum()
    _add(first, 1)
    if second is not None:
        _add(second, amount.sum())
    return before, first.sum()


@torch.library.custom_op("fxfuser_test::add_into_each", mutates_args=["targets"])
def add_into_each(targets: list[Tensor], amount: Tensor) -> Tensor:
    for k, target in enumerate(targets):
        _add(target, amount.sum() + k)
    return amount + 1


@torch.library.custom_op("fxfuser_test::double_into", mutates_args=["out"])
def double_into(x: Tensor, out: Tensor) -> None:
    seen.append(out.untyped_storage().data_ptr())
    torch.mul(x, 2, out=out)


add_into_both.register_fake(lambda first, second, amount: (first.new_empty(()), first.new_empty(())))
add_into_each.register_fake(lambda targets, amount: torch.empty_like(amount))
