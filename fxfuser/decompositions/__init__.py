"""Composite ops, written as ops of the table so that the partitioners can cut between their parts."""

from collections.abc import Callable
from typing import Any

from fxfuser.decompositions import bags, borrowed, dropout, indexing, losses, norms, reductions, strides
from fxfuser.decompositions.complex_numbers import with_complex
from fxfuser.decompositions.registry import DECOMPOSITIONS, aten

__all__ = ["bags", "borrowed", "decompositions", "dropout", "indexing", "losses", "norms", "reductions", "strides"]


def decompositions(eager_random: bool = False) -> dict[Any, Callable[..., Any]]:
    """The table to trace with. Under `eager_random` it leaves dropout to PyTorch."""
    table = {op: f for op, f in DECOMPOSITIONS.items() if not (eager_random and op is aten.native_dropout.default)}
    return with_complex(table)
