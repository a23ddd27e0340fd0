"""What was found of one step, as plain values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fxfuser.inspection.costs import Cost
from fxfuser.inspection.graph_breaks import GraphBreak
from fxfuser.inspection.memory import Memory


class WallTime(NamedTuple):
    """A step by the host's clock, in microseconds, with no profiler attached."""

    step: float
    in_graphs: float
    """The part that the host spent on launching the graphs' kernels."""
    replays: bool = False
    """Whether CUDA graphs were on."""


# Takes the tokens, the bytes and the device of a loss's logits.
IsWorthChunks = Callable[[int, int, torch.device], bool]


@dataclass
class Findings:
    costs: list[Cost]
    gpu: str | None = None
    """The GPU that the times were measured on. None if they are estimates."""
    wall: WallTime | None = None
    memory: Memory | None = None
    graph_breaks: Sequence[GraphBreak] = ()
    notes: list[str] = field(default_factory=list)
    """What a reader must know before trusting the figures."""

    @property
    def device_microseconds(self) -> float:
        return sum(row.microseconds for row in self.costs)

    @property
    def wait_microseconds(self) -> float | None:
        return max(0, self.wall.step - self.device_microseconds) if self.wall and self.gpu else None
