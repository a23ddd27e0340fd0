"""A program: the steps that run one graph, over named tensors.

A program is plain data. It names the functions that it calls, holds its kernels as source, and refers to nothing in the
partitioner or in lowering. `saving.py` saves one, and `executable.py` turns one into a function.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from fxfuser.core.sizes import Size, Symbol, Symbolic, free_symbols
from fxfuser.language.kernel import Choice
from fxfuser.language.target import Target
from fxfuser.runtime.guards import Guard

Name = str | Symbol


@dataclass(frozen=True)
class Ref:
    """The value of an argument, a constant or an earlier step."""

    name: Name


@dataclass(frozen=True)
class Call:
    """Calls a function that `names.py` can name, such as an ATen op.

    Its arguments may hold `Ref`s, symbolic sizes and sub-programs, at any depth of lists, tuples and dicts. A
    sub-program arrives as a function that takes a list of its arguments, and empties it.
    """

    result: Name
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    is_optional: bool = False
    """Whether it is left out if nothing uses its result."""
    only_fills: bool = False
    """Whether it just writes to its `out`: it returns no new memory, and keeps no alias of an argument."""


@dataclass(frozen=True)
class Allocate:
    """Makes an unwritten tensor, at the start of its storage."""

    result: str
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    recycles: "Allocate | None" = None
    """A dead buffer whose memory it takes."""


@dataclass(frozen=True)
class View:
    """Makes another layout over `base`, in one step however many views led to it. Autograd does not see a view."""

    result: str
    base: Ref
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size


class Stored(NamedTuple):
    """What a launch writes for the op `name`."""

    name: str
    buffer: Ref
    region: tuple[tuple[Size, ...], tuple[Size, ...], Size] | None
    """Sizes, strides and offset, unless all of the buffer is defined afterwards."""
    spread: float = 0
    """If it sums rounded terms, as attention does: the share of a row's largest element by which any may be off."""


class TensorOrigin(NamedTuple):
    """What one of a kernel's tensors is in the user's program."""

    description: str
    lines: tuple[str, ...]
    """The user's lines that read or write it in this launch."""


class Provenance(NamedTuple):
    """Where a launch comes from in the user's program, for error messages."""

    tensors: tuple[TensorOrigin, ...]
    lines: Mapping[str, str]
    """The user's line for each op, by its name."""
    indexing_lines: tuple[str, ...]
    """The lines that may index out of range."""


class Specialization(NamedTuple):
    """What a launch runs at the sizes for which `guard` holds."""

    guard: Guard
    choice: Choice
    candidates: tuple[Choice, ...] = ()
    """`choice` and its rivals for autotuning. Empty unless they were asked for."""


@dataclass(frozen=True, eq=False)
class Launch:
    """Runs one kernel partition. `dispatch.py` picks among its variants at each new set of sizes."""

    name: str
    key: int
    """What the hook that specializes it knows it by."""
    device: torch.device
    target: Target
    tensors: tuple[Ref, ...]
    numbers: tuple[Ref, ...]
    symbols: tuple[Symbol, ...]
    args: tuple[Ref, ...]
    """`tensors`, `numbers` and `symbols`, and then what only the sub-programs need."""
    borrowed: frozenset[Ref]
    """Tensors that others allocated, and that may start at any address."""
    stores: tuple[Stored, ...]
    provenance: Provenance
    fallback: "Program"
    """Takes `args`, and writes the same results with ATen calls."""
    precondition: Guard = ()
    """What every variant takes for granted, such as that no tensor is empty. At other sizes `fallback` runs."""
    general: Specialization | None = None
    """The variant that assumes least, for a program that has no hook. None if lowering failed."""
    specializations: tuple[Specialization, ...] = ()
    """Those that the hook has added, the newest first."""
    library: "Program | None" = None
    """What the choice `LIBRARY` runs. It takes `args`. The hook adds it when it first offers that choice."""


Step = Call | Allocate | View | Launch


@dataclass(frozen=True)
class Program:
    arguments: tuple[Name, ...]
    constants: Mapping[str, Any]
    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]


def references(value: Any) -> Iterator[Ref]:
    """Yields the names that `value` uses, symbols included. A sub-program sees only its own arguments."""
    if isinstance(value, Ref):
        yield value
    elif isinstance(value, Symbolic):
        yield from map(Ref, free_symbols(value))
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from references(item)


def names_read(step: Step) -> list[Name]:
    if isinstance(step, Allocate):
        read: Any = (step.sizes, step.strides, step.recycles and Ref(step.recycles.result))
    elif isinstance(step, View):
        read = (step.base, step.sizes, step.strides, step.offset)
    else:
        read = (step.args, step.kwargs if isinstance(step, Call) else ())
    return [ref.name for ref in references(read)]


def sub_programs(value: Any) -> Iterator[Program]:
    """Yields the programs among the arguments `value` of a call."""
    if isinstance(value, Program):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from sub_programs(item)


def launches_of(program: Program) -> list[Launch]:
    """The launches of `program` and of the sub-programs that it calls, each once."""
    calls = (step for step in program.steps if isinstance(step, Call))
    called = {id(inner): inner for call in calls for inner in sub_programs((call.args, call.kwargs))}
    own = (step for step in program.steps if isinstance(step, Launch))
    return list(dict.fromkeys([*own, *(launch for inner in called.values() for launch in launches_of(inner))]))


def map_launches(program: Program, change: Callable[[Launch], Launch]) -> Program:
    """Returns `program` with `change` applied to each launch, those of its sub-programs included."""
    changed: dict[int, Program] = {}  # A sub-program with several callers stays one object.

    def visit(value: Any) -> Any:
        if isinstance(value, Program):
            if id(value) not in changed:
                changed[id(value)] = replace(value, steps=visit(value.steps))
            return changed[id(value)]
        if isinstance(value, Launch):
            launch = change(value)
            return replace(launch, library=visit(launch.library))
        if isinstance(value, Call):
            return replace(value, args=visit(value.args), kwargs=visit(value.kwargs))
        if isinstance(value, Mapping):
            return {key: visit(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(visit, value)]
        return tuple(map(visit, value)) if type(value) is tuple else value

    return visit(program)
