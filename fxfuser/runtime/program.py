"""A program: the steps that run one graph, over named tensors."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fxfuser.runtime.kernel import Variant
from fxfuser.sizes import Symbol, Symbolic, free_symbols


@dataclass(frozen=True)
class Ref:
    name: str


def symbol_ref(symbol: Symbol) -> Ref:
    return Ref(f"size {symbol.name}")  # No node's name holds a space.


@dataclass(frozen=True)
class Call:
    """Arguments may hold `Ref`s and symbolic sizes, at any depth of lists, tuples and dicts."""

    result: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    is_optional: bool = False
    """Whether it is left out if nothing uses its result."""


@dataclass(frozen=True, eq=False)
class Launch:
    """`args` begins with `tensors`, `numbers` and `symbols`. `fallback` takes them all, and writes the same results."""

    name: str
    choose: Callable[[Mapping[Symbol, int]], Variant | None]
    """The kernel for these sizes. None means that the fallback is the way to run them."""
    device: torch.device
    tensors: tuple[Ref, ...]
    numbers: tuple[Ref, ...]
    symbols: tuple[Symbol, ...]
    args: tuple[Ref, ...]
    borrowed: frozenset[Ref]
    """Tensors that others allocated, and that may start at any address."""
    fallback: "Program"


@dataclass(frozen=True)
class Program:
    arguments: tuple[str, ...]
    constants: Mapping[str, Any]
    steps: tuple[Call | Launch, ...]
    outputs: tuple[Any, ...]


def references(value: Any) -> Iterator[Ref]:
    if isinstance(value, Ref):
        yield value
    elif isinstance(value, Symbolic):
        yield from map(symbol_ref, free_symbols(value))
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from references(item)
