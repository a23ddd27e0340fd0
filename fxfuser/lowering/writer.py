"""Lines of kernel source, with names for variables and parameters."""

import contextlib
import keyword
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fxfuser.runtime.dtypes import DType
from fxfuser.runtime.kernel import Parameter
from fxfuser.runtime.primitives import CONSTANTS, RULES, PointerType

_RESERVED = {*RULES, *CONSTANTS, *keyword.kwlist, "range"} - {
    "add",
    "sub",
    "mul",
    "neg",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
}


@dataclass(frozen=True)
class Scratch:
    """Global memory for one launch. Tickets start at zero, and the kernel leaves them so."""

    dtype: DType
    count: int
    is_tickets: bool = False
    name: str = ""


@dataclass
class _Pointer:
    name: str
    dtype: DType
    writable: bool
    has_vectors: bool = False


@dataclass
class Writer:
    index_dtype: DType
    lines: list[str] = field(default_factory=list)
    pointers: dict[Any, _Pointer] = field(default_factory=dict)
    """By buffer: a graph node, or `Scratch`."""
    _names: Counter[str] = field(default_factory=Counter)
    _depth: int = 1

    def name(self, hint: str) -> str:
        """A fresh variable. Hints come from our own op table, never from the user's program."""
        stem = re.sub(r"\W", "", hint).strip("_") or "value"
        count = self._names[stem] + (stem in _RESERVED)
        self._names[stem] += 1
        return f"{stem}_{count}" if count else stem

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text if text else "")

    def assign(self, hint: str, expression: str) -> str:
        name = self.name(hint)
        self.line(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1

    def declare(self, buffer: Any, name: str, dtype: DType, writable: bool) -> None:
        self.pointers[buffer] = _Pointer(name, dtype, writable)

    def scratch(self, hint: str, dtype: DType, count: int, is_tickets: bool = False) -> Scratch:
        buffer = Scratch(dtype, count, is_tickets, self.name(hint))
        self.declare(buffer, buffer.name, dtype, writable=True)
        return buffer

    def pointer(self, buffer: Any, width: int = 1) -> str:
        self.pointers[buffer].has_vectors |= width > 1
        return self.pointers[buffer].name

    def parameters(self) -> tuple[Parameter, ...]:
        """Only a pointer that moves vectors has to be aligned."""
        return tuple(Parameter(p.name, PointerType(p.dtype, p.writable, p.has_vectors)) for p in self.pointers.values())


def call(function: str, *arguments: object) -> str:
    return f"{function}({', '.join(str(argument) for argument in arguments)})"


def access(width: int, mask: str | None) -> tuple[object, ...]:
    """The trailing arguments of a load or store."""
    return (width, mask) if mask else (width,) if width > 1 else ()


def linear(*terms: tuple[str, int]) -> str:
    """A sum of multiples, leaving out those that are empty."""
    return " + ".join(text if scale == 1 else f"{text} * {scale}" for text, scale in terms if text and scale)
