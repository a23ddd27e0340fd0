"""Builds a kernel's statements and parameters, so that a schedule reads like the kernel that it makes.

For example, with a builder `b`:

    total = b.accumulator("total", prim.f32(0.0))
    with b.loop("start", 0, b.size(length), 256) as start:
        b.update(total, total + load(x, start + thread))
    with b.if_(block.eq(0)):
        b.store(out, thread, total)
"""

import contextlib
import keyword
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from fxfuser.core.layout import Layout
from fxfuser.core.sizes import Size, formula
from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import TensorMapType
from fxfuser.language.kernel import Parameter, Scratch, TensorMap
from fxfuser.language.primitives import CONSTANTS, RULES, VECTOR_BYTES, Number, PointerType, TableType
from fxfuser.lowering.codegen.expressions import (
    Accumulator,
    Call,
    Expr,
    Name,
    Operand,
    as_expr,
    cast,
    prim,
    width_and_mask,
)
from fxfuser.lowering.codegen.statements import (
    Allocate,
    Assign,
    Barrier,
    Branch,
    Comment,
    Effect,
    Loop,
    Scope,
    SharedBuffer,
    Statement,
    Update,
)
from fxfuser.partition.graph import HostNumber

# These primitives are always printed as operators, so a variable may take their names.
_OPERATORS = {"add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne"}
_RESERVED = {*RULES, *CONSTANTS, *keyword.kwlist, "range"} - _OPERATORS


class StatementBuilder:
    """Appends statements to the innermost open loop or branch, and gives each variable a name of its own."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self._open = self.statements
        self._names: Counter[str] = Counter()

    def _identifier(self, hint: str) -> str:
        """An unused identifier. Hints come from the schedules and the op table, never from the user's program."""
        stem = re.sub(r"\W", "", hint).strip("_") or "value"
        count = self._names[stem] + (stem in _RESERVED)
        self._names[stem] += 1
        return f"{stem}_{count}" if count else stem

    def assign(self, hint: str, value: Operand) -> Name:
        """Defines a new variable."""
        target = Name(self._identifier(hint))
        self._open.append(Assign(target, as_expr(value)))
        return target

    def let(self, hint: str, value: Operand) -> Operand:
        """Like `assign`, but gives back a variable or an integer as it is."""
        return value if isinstance(value, (Name, int)) else self.assign(hint, value)

    def once(self, hint: str, value: Operand) -> Operand:
        """Like `let`, but reuses a variable that this loop or branch has for `value`. That must be pure."""
        known = (each.target for each in self._open if isinstance(each, Assign) and each.value == value)
        name = next((name for name in known if not isinstance(name, Accumulator)), None)
        return self.let(hint, value) if name is None else name

    def accumulator(self, hint: str, initial: Expr) -> Accumulator:
        """Defines a variable for `update`. `initial` must have the type and shape of all its later values."""
        target = Accumulator(self._identifier(hint))
        self._open.append(Assign(target, initial))
        return target

    def update(self, target: Accumulator, value: Expr) -> None:
        if not isinstance(target, Accumulator):
            raise TypeError(f"only an accumulator can be updated, and {target} is none")
        self._open.append(Update(target, value))

    def shared(self, buffer: SharedBuffer) -> Name:
        """Allocates one of the schedule's `shared_buffers`, and gives a pointer to it."""
        target = Name(self._identifier(buffer.name))
        self._open.append(Allocate(target, buffer))
        return target

    def do(self, effect: Call, comment: str = "") -> None:
        """Calls a primitive for its effect."""
        self._open.append(Effect(effect, comment))

    def store(self, pointer: Expr, index: Operand, value: Expr, width: int = 1, mask: Expr | None = None) -> None:
        self.do(prim.store(pointer, index, value, *width_and_mask(width, mask)))

    def barrier(self, scope: Scope = Scope.BLOCK, comment: str = "") -> None:
        self._open.append(Barrier(scope, comment))

    def comment(self, text: str) -> None:
        self._open.append(Comment(text))

    @contextlib.contextmanager
    def _inside(self, body: list[Statement]) -> Iterator[None]:
        outer, self._open = self._open, body
        yield
        self._open = outer

    @contextlib.contextmanager
    def loop(self, hint: str, start: Operand, stop: Operand, step: Operand | None = None) -> Iterator[Name]:
        """Opens a loop over `range(start, stop, step)`, and gives its counter."""
        counter = Name(self._identifier(hint))
        loop = Loop(counter, as_expr(start), as_expr(stop), None if step is None else as_expr(step))
        self._open.append(loop)
        with self._inside(loop.body):
            yield counter

    def if_(self, condition: Expr) -> AbstractContextManager[None]:
        """Opens a branch. What it assigns is not visible after it. Only a kernel with `uniform` can `update` in one."""
        body: list[Statement] = []
        self._open.append(Branch([(condition, body)]))
        return self._inside(body)

    def elif_(self, condition: Expr) -> AbstractContextManager[None]:
        return self._next_arm(condition)

    def else_(self) -> AbstractContextManager[None]:
        return self._next_arm(None)

    def _next_arm(self, condition: Expr | None) -> AbstractContextManager[None]:
        branch = self._open[-1] if self._open else None
        if not isinstance(branch, Branch) or branch.arms[-1][0] is None:
            raise ValueError("`elif_` and `else_` must directly follow `if_` or `elif_`")
        body: list[Statement] = []
        branch.arms.append((condition, body))
        return self._inside(body)


@dataclass
class _Pointer:
    name: Name
    dtype: DType
    writable: bool
    members: int
    """For a list of tensors, its length. The parameter is then a table of pointers."""
    aliased: bool
    has_vectors: bool = False

    @property
    def parameter(self) -> Name:
        return Name(f"{self.name.identifier}_table") if self.members else self.name


class KernelBuilder(StatementBuilder):
    """A statement builder that also collects the kernel's parameters, as its statements come to need them."""

    def __init__(self, index_dtype: DType = DType.u32) -> None:
        super().__init__()
        self.index_dtype = index_dtype
        self._pointers: dict[Any, _Pointer] = {}
        self.numbers: dict[HostNumber, Name] = {}
        self.sizes: dict[Size | tuple[int, ...], Name] = {}
        """The parameters that hold symbolic sizes, and tables of known ones."""
        self._maps: dict[tuple[Any, Layout, int], Name] = {}

    def as_index(self, value: Expr) -> Expr:
        """A u32 in the type of this kernel's indices."""
        return value if self.index_dtype is DType.u32 else cast(self.index_dtype, value)

    def as_u32(self, index: Expr) -> Expr:
        return index if self.index_dtype is DType.u32 else prim.u32(index)

    def vector(self, width: int) -> Expr:
        """The indices 0, 1, ... along the elements of a vector."""
        return self.as_index(prim.vector(width))

    def unroll(self, count: int) -> Operand:
        """The indices 0, 1, ... along a thread's vectors. With only one vector, the integer 0."""
        return self.as_index(prim.unroll(count)) if count > 1 else 0

    def declare(
        self, buffer: Any, hint: str, dtype: DType, writable: bool, members: int = 0, aliased: bool = False
    ) -> None:
        """Adds a pointer parameter for `buffer`, which is a graph node or a `Scratch`."""
        self._pointers[buffer] = _Pointer(Name(self._identifier(hint)), dtype, writable, members, aliased)

    def pointer(self, buffer: Any, width: int = 1) -> Name:
        """The pointer to a declared buffer, for accesses of `width` elements."""
        self._pointers[buffer].has_vectors |= width > 1
        return self._pointers[buffer].name

    def is_aliased(self, buffer: Any) -> bool:
        """Whether the kernel may write a buffer that it only reads by this name."""
        return self._pointers[buffer].aliased

    def scratch(self, hint: str, dtype: DType, length: Size, width: int = 1, is_tickets: bool = False) -> Name:
        """Adds a parameter for global memory that lasts for one launch, and gives its pointer."""
        buffer = Scratch(f"{hint} {len(self._pointers)}", dtype, length, is_tickets)
        self.declare(buffer, hint, dtype, writable=True)
        return self.pointer(buffer, width)

    def scratch_buffers(self) -> tuple[Scratch, ...]:
        return tuple(buffer for buffer in self._pointers if isinstance(buffer, Scratch))

    def tensor_map(self, buffer: Any, layout: Layout, rows: int) -> Name:
        """The tensor map of a declared buffer's part `layout`, whose last stride is one, for boxes of `rows` rows."""
        if (buffer, layout, rows) not in self._maps:
            pointer = self.pointer(buffer, VECTOR_BYTES)
            self._maps[buffer, layout, rows] = Name(self._identifier(f"{pointer.identifier}_map"))
        return self._maps[buffer, layout, rows]

    def tensor_maps(self) -> tuple[TensorMap, ...]:
        return tuple(TensorMap([*self._pointers].index(buffer), *layout) for buffer, layout, _ in self._maps)

    def select_tensor(self, position: Expr) -> None:
        """Makes the pointer of each list of tensors point to its tensor at `position`."""
        for pointer in self._pointers.values():
            if pointer.members:
                self._open.append(Assign(pointer.name, prim.entry(pointer.parameter, position)))

    def size(self, size: Size, hint: str = "size") -> Operand:
        """A known size as it is, or else the parameter that holds it."""
        if isinstance(size, int):
            return size
        text = formula(size)
        return self._size_parameter(size, text if re.fullmatch(r"[su]\d+", text) else hint)

    def table(self, entries: tuple[int, ...], hint: str) -> Name:
        """The parameter that holds these integers, for `prim.entry`."""
        return self._size_parameter(entries, hint)

    def _size_parameter(self, size: Size | tuple[int, ...], hint: str) -> Name:
        if size not in self.sizes:
            self.sizes[size] = Name(self._identifier(hint))
        return self.sizes[size]

    def number(self, number: HostNumber) -> Name:
        """The parameter that holds a Python number which varies between calls."""
        if number not in self.numbers:
            self.numbers[number] = Name(self._identifier("scalar"))
        return self.numbers[number]

    def parameters(self) -> tuple[Parameter, ...]:
        """The kernel's pointers, numbers, sizes and tensor maps. Only a pointer that moves vectors is aligned."""
        found: list[Parameter] = []

        def add(name: Name, type: PointerType | Number, length: int = 0) -> None:
            found.append(Parameter(name.identifier, TableType(type, length, len(found)) if length else type))

        for p in self._pointers.values():
            add(p.parameter, PointerType(p.dtype, p.writable, p.has_vectors, aliased=p.aliased), p.members)
        for number, name in self.numbers.items():
            add(name, Number(DType.f64 if number.dtype.is_floating_point else DType.i64))
        for size, name in self.sizes.items():
            add(name, Number(DType.i64), len(size) if isinstance(size, tuple) else 0)
        for (buffer, layout, rows), name in self._maps.items():
            p = self._pointers[buffer]
            type = TensorMapType(p.dtype, len(layout.sizes), rows, len(found), p.writable)
            found.append(Parameter(name.identifier, type))
        return tuple(found)
