"""The memory of one step, as plain values."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fxfuser.inspection.costs import Place
from fxfuser.partition.origins import UserLine


@dataclass(frozen=True)
class LiveTensors:
    """Tensors of one type and from one line, that are alive at the peak."""

    name: str
    """The node of the first, or words such as `"parameters"`."""
    type: str = ""
    phase: str = ""
    """That of the graph that made them, or `"before the step"`. Empty outside the graphs."""
    line: UserLine | None = None
    count: int = 1
    bytes: int = 0
    place: Place | None = field(default=None, repr=False)


class Sample(NamedTuple):
    """The bytes that are allocated after one event, and what was running."""

    bytes: int
    during: str
    phase: str


@dataclass(frozen=True)
class Memory:
    """The tensors' memory over one step."""

    samples: list[Sample] = field(repr=False)
    """One for the start, and one for each block that is allocated or freed."""
    peak: Sample
    tensors: list[LiveTensors]
    """Those alive at the peak, the largest first. Their bytes add up to it."""

    @property
    def peak_bytes(self) -> int:
        return self.peak.bytes
