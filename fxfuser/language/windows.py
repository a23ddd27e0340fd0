"""The order in which `reduce_windows` combines values, which the GPU and the emulator share."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def window_totals(items: Sequence[Item], combine: Callable[[Item, Item], Item], width: int, stride: int) -> list[Item]:
    """Combines each `width` neighbouring items, starting at every `stride`-th.

    The items are cut into runs of `width`, so each window is the end of one run and the start of the next. That takes
    three steps an item for any width (van Herk). Nothing is subtracted, so a NaN or a large item stays in its windows.
    """
    runs = [items[start : start + width] for start in range(0, len(items), width)]
    starts = [total for run in runs for total in itertools.accumulate(run, combine)]
    ends = [total for run in runs for total in reversed([*itertools.accumulate(reversed(run), combine)])]
    return [
        combine(ends[first], starts[first + width - 1]) if first % width else ends[first]
        for first in range(0, len(items) - width + 1, stride)
    ]
