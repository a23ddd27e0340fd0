"""Composite ops, written as ops of the table so that the partitioners can cut between their parts."""

from collections.abc import Callable, Collection
from typing import Any

from fxfuser.decompositions import bags, borrowed, dropout, indexing, losses, norms, reductions, strides
from fxfuser.decompositions.complex_numbers import conjugate_of_number, with_complex
from fxfuser.decompositions.registry import DECOMPOSITIONS, aten

__all__ = ["bags", "borrowed", "decompositions", "dropout", "indexing", "losses", "norms", "reductions", "strides"]


def decompositions(eager_random: bool = False, disabled: Collection[str] = ()) -> dict[Any, Callable[..., Any]]:
    """The table to trace with. Under `eager_random` it leaves dropout to PyTorch."""
    table = {op: f for op, f in DECOMPOSITIONS.items() if not (eager_random and op is aten.native_dropout.default)}
    table[aten._conj.default] = conjugate_of_number
    return table if "complex_as_real" in disabled else with_complex(table)
