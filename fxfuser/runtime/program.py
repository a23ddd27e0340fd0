"""A program: the steps that run one graph, over named tensors."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fxfuser.runtime.kernel import Kernel


@dataclass(frozen=True)
class Ref:
    name: str


@dataclass(frozen=True)
class Call:
    """Arguments may hold `Ref`s, at any depth of lists, tuples and dicts."""

    result: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Launch:
    """The kernel takes the first of `args`. `fallback` takes them all, and writes the same results."""

    kernel: Kernel | None
    device: torch.device
    args: tuple[Ref, ...]
    borrowed: frozenset[Ref]
    """Tensors that others allocated, and that may start at any address."""
    fallback: "Program"
    failure: Exception | None = None
    """Why there is no kernel."""


@dataclass(frozen=True)
class Program:
    arguments: tuple[str, ...]
    constants: Mapping[str, Any]
    steps: tuple[Call | Launch, ...]
    outputs: tuple[Any, ...]


def references(value: Any) -> Iterator[Ref]:
    if isinstance(value, Ref):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from references(item)
