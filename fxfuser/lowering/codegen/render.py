"""Turns the IR values of one loop nest into expressions, and its stores into statements."""

import contextlib
import math
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fxfuser.core.sizes import Size, quotient, typical
from fxfuser.language.dtypes import DType
from fxfuser.lowering import ir
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.expressions import (
    Binary,
    Expr,
    Literal,
    Name,
    Operand,
    Unary,
    all_of,
    as_expr,
    call,
    cast,
    load,
    optional,
    prim,
    width_and_mask,
)
from fxfuser.lowering.codegen.printer import INFIX, PREFIX, print_expr
from fxfuser.lowering.ir import Store, Value
from fxfuser.lowering.ir.index import ZERO, Atom, Digit, Index, Lookup, Var
from fxfuser.lowering.loops.nests import LoopNest
from fxfuser.lowering.loops.vectors import ELEMENT, Vector
from fxfuser.lowering.ops.element import dtype_of
from fxfuser.partition.graph import HostNumber

# In characters. A longer expression gets a variable, which keeps the lines short.
_LONGEST_INLINE = 44
_EXTENT_NAMES = {"i": "elements", "row": "rows", "col": "columns"}
_VALUE_NAMES = {ir.CheckedIndex: "index", ir.InRange: "inside", ir.Position: "position", ir.RandomBits: "bits"}


def _magnitude(size: Size) -> Size:
    return size if typical(size) >= 0 else -size


def _is_long(expr: Expr) -> bool:
    return len(print_expr(expr)) > _LONGEST_INLINE


def literal(constant: ir.Constant) -> Literal:
    """The shortest number that reads back as `constant`."""
    value = constant.value
    if constant.dtype.wide is DType.f32 and math.isfinite(value):
        short = float(str(np.float32(value)))
        return Literal(short if np.float32(short) == value else value)
    return Literal(value)


def typed_literal(constant: Value) -> Expr:
    assert isinstance(constant, ir.Constant)
    return cast(constant.dtype, literal(constant))


def repeats_after(period: Size, atom: Atom) -> bool:
    """Whether `atom`, which depends on one loop variable, has the same value again `period` steps later."""
    if not (period and isinstance(atom, Digit) and atom.base is not None):
        return False
    is_plain = all(isinstance(inner, Var) for inner in atom.of.atoms())
    return is_plain and quotient(period, atom.unit * atom.base) is not None


@dataclass(frozen=True)
class Binding:
    """The value that a schedule gives to one loop variable of a nest."""

    position: Operand
    """The variable's value at the first element of each of a thread's vectors."""
    is_padded: bool
    """Whether it can run past the extent, so that accesses need a mask."""
    stop: Expr | None = None
    """Where it ends, if not at its extent."""
    cuts_vectors: bool | None = None
    """Whether that end can fall inside a vector. None leaves it to the extent."""
    head: Operand = 0
    """Where its first whole vector starts."""
    period: Size = 0
    """If not zero, a thread's vectors lie a multiple of this apart, and the first is at `first`."""
    first: Operand = 0


class Renderer:
    """Renders each value once in a scope: as a variable if it is reused or long, and in place otherwise.

    A schedule sets `vector`, binds each loop variable in `bindings`, and then asks for values and stores. It puts
    what it computes itself, such as a reduction, into `known`.
    """

    def __init__(self, b: KernelBuilder, nest: LoopNest, vector: Vector | None = None) -> None:
        self.b, self._sizes = b, nest.sizes
        self.vector = vector or Vector(nest, nest.outer, 1)
        self.bindings: dict[Var, Binding] = {}
        self.known: ChainMap[Any, Expr] = ChainMap()
        """The expression of each value so far, and the variable of each expression that has one."""
        self.staged: dict[Store, tuple[Expr, Expr]] = {}
        """The shared buffer and index for each store that the schedule itself takes on to global memory."""
        self._uses = Counter(operand for value in nest.values for operand in value.operands)
        self._uses.update(nest.roots)
        self._offsets = Counter(place.index for place in (*nest.loads, *nest.stores))  # type: ignore[attr-defined]
        self._hints: dict[Value, str] = {}
        for node, _, value in nest.evaluations:
            if not isinstance(value, ir.Load):
                self._hints.setdefault(value, node.target.overloadpacket.__name__)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets at its end what was rendered inside it. Open one with each loop or branch."""
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    def named(self, hint: str, expr: Expr) -> Expr:
        """A variable that holds `expr`: the one that this scope already has, or else a new one."""
        if isinstance(expr, Name):
            return expr
        if expr not in self.known:
            self.known[expr] = self.b.assign(hint, expr)
        return self.known[expr]

    def hint(self, value: Value) -> str:
        """A name for `value`: its op's, or else one that tells where it comes from."""
        if isinstance(value, ir.Load):
            return self.b.pointer(value.buffer).identifier.replace("out", "old").replace("in", "x")
        if isinstance(value, ir.Cast) and self._hints.get(value, "_to_copy") in ("_to_copy", "clone"):
            (source,) = value.operands
            held = self._parameter(source) if isinstance(source, ir.Argument) else self.known[source]
            return f"{held.identifier if isinstance(held, Name) else self.hint(source)}_{value.dtype}"
        return self._hints.get(value) or getattr(value, "primitive", _VALUE_NAMES.get(type(value), "value"))

    def issue_loads(self, roots: Iterable[Value]) -> None:
        """Renders the loads under `roots` ahead of the arithmetic, so that they are in flight together."""
        for value in ir.postorder(roots, self.known):
            if isinstance(value, ir.Load) and not any(
                isinstance(v, ir.Scan) for v in ir.postorder([value], self.known)
            ):
                self.value(value)

    def is_plain_vector(self, value: ir.Load) -> bool:
        """Whether a load is one aligned vector access, with no guard and no index from data."""
        return not value.operands and self.vector.is_vector_access(value.index, value.dtype.itemsize)

    def prefetch(self, value: ir.Load) -> None:
        """Asks the L2 cache for what a load will read."""
        index, mask = self.address(value.index, value.dtype)[0], self.mask(value.variables, per_element=False)
        self.b.do(prim.prefetch(self.b.pointer(value.buffer), index, *optional(mask)))

    def variable(self, value: Value) -> Expr:
        """`value` in a variable of the current scope, unless it is a constant."""
        value = value.value if isinstance(value, ir.Scattered) else value
        if not isinstance(value, ir.Constant):
            expr = self.value(value)
            self.known[value] = self.named(self.hint(value), expr)
        return self.value(value)

    def value(self, root: Value) -> Expr:
        """The expression of `root`, after statements for those of its operands that get variables."""
        for value in ir.postorder([root], self.known):
            if isinstance(value, ir.Scattered):
                continue
            expr = self.expression(value)
            is_worth_a_name = isinstance(value, (ir.Load, ir.CheckedIndex, ir.RandomBits)) or self._uses[value] > 1
            if not isinstance(value, (ir.Constant, ir.Argument)) and (is_worth_a_name or _is_long(expr)):
                expr = self.named(self.hint(value), expr)
            self.known[value] = expr
        return self.known[root.value if isinstance(root, ir.Scattered) else root]

    def _parameter(self, argument: ir.Argument) -> Operand:
        source = argument.source
        return self.b.number(source) if isinstance(source, HostNumber) else self.b.size(source)

    def _operands(self, values: tuple[Value, ...]) -> list[Expr]:
        """The expressions of `values`. A constant is a bare number where another operand gives it its type."""
        typed = next((value for value in values if not isinstance(value, ir.Constant)), values[0])
        return [literal(v) if isinstance(v, ir.Constant) and v is not typed else self.known[v] for v in values]

    def expression(self, value: Value) -> Expr:
        """`value` in terms of its operands, which must be known. It is rendered afresh, and gets no variable."""
        if isinstance(value, ir.Constant):
            return typed_literal(value)
        if isinstance(argument := value.operands[0] if isinstance(value, ir.Cast) else value, ir.Argument):
            return cast(value.dtype, self._parameter(argument))
        if isinstance(value, ir.Cast):
            return cast(value.dtype, self.known[value.operands[0]])
        if isinstance(value, ir.Bitcast):
            return prim.bitcast(self.known[value.operands[0]], value.dtype)
        if isinstance(value, ir.Position):
            return prim.i64(self._element_indices(value.index))
        if isinstance(value, ir.InRange):
            return self._in_range(value)
        if value in self.vector.windowed:
            return self._window(value)
        if isinstance(value, ir.Load):
            return self._picked(value) if value in self.vector.picks else self.load(value, self._bounding(value))
        if isinstance(value, ir.RandomBits):
            index, width = self.address(value.index, value.dtype)
            return prim.random_bits(self.known[value.seed], value.stream, index, *width_and_mask(width, None))
        if isinstance(value, ir.CheckedIndex):
            mask = self.mask(value.variables, value in self.vector.varying, value.guard)
            return prim.check_index(self.known[value.operands[0]], self.b.size(value.size), *optional(mask))
        assert isinstance(value, ir.Apply), f"the schedule must compute {type(value).__name__} itself"
        if value.primitive in ("eq", "ne") and (narrow := self._narrow_comparison(value)) is not None:
            return narrow
        if value.primitive == "where":
            return prim.where(self.known[value.operands[0]], *self._operands(value.operands[1:]))
        operands = self._operands(value.operands)
        if value.primitive in INFIX:
            return Binary(value.primitive, *operands)
        if value.primitive in PREFIX:
            return Unary(value.primitive, *operands)
        return call(value.primitive, *operands)

    def load(self, value: ir.Load, bounding: Iterable[Var], only: Expr | None = None) -> Expr:
        """A load that is masked to the extents of `bounding`, and to the threads where `only` holds."""
        index, width = self.address(value.index, value.dtype)
        live = self.mask(bounding, value in self.vector.varying, value.guard)
        return load(self.b.pointer(value.buffer, width), index, width, all_of([live, only]))

    def _window(self, value: ir.Load) -> Expr:
        """Loads a misaligned vector as two aligned ones, and takes the wanted elements from them."""
        width, variable = self.vector.width, self.vector.variable
        pointer, live = self.b.pointer(value.buffer, width), self.mask(value.variables, per_element=False)
        start, head = value.index - Index.of(variable), self.bindings[variable].head
        skew = self.named("skew", (self._index(start) + head if start != ZERO else as_expr(head)) % width)
        first = self.named("aligned", self._index(value.index) - skew)
        return prim.window(load(pointer, first, width, live), load(pointer, first + width, width, live), skew)

    def _picked(self, value: ir.Load) -> Expr:
        """Loads the aligned pieces that hold a load's elements, and picks those from them."""
        pieces, positions = self.vector.picks[value]
        live, loaded = self.mask(value.variables, False, value.guard), []
        for start, width in pieces:
            index = self._offset(start, self._index(start))
            loaded.append(self.named(self.hint(value), load(self.b.pointer(value.buffer, width), index, width, live)))
        return prim.pick(*loaded, *positions)

    def _narrow_comparison(self, value: ir.Apply) -> Expr | None:
        """Compares positions with one number in 32 bits, as for a one-hot row. It takes a third of the work."""
        varying = self.vector.varying
        position, number = sorted(value.operands, key=lambda operand: operand not in varying)
        if not (isinstance(position, ir.Position) and position in varying and number.variables):
            return None
        if number in varying or self.b.index_dtype is not DType.u32:
            return None
        clamped = prim.minimum(prim.u64(self.known[number]), Literal(0xFFFFFFFF, is_hex=True))
        wanted = self.named("wanted", prim.u32(clamped))
        return Binary(value.primitive, self._element_indices(position.index), wanted)

    def _bounding(self, value: ir.Load) -> frozenset[Var]:
        """The loop variables whose ends mask a load. An index that only cycles stays in range past the end."""
        binding = self.bindings.get(self.vector.variable)
        if binding and not value.operands and all(repeats_after(binding.period, atom) for atom, _ in value.index.terms):
            return frozenset()
        return value.variables

    def _in_range(self, value: ir.InRange) -> Expr:
        index = self._element_indices(value.index) if value in self.vector.varying else self._index(value.index)
        if value.start is None:
            assert value.stop is not None
            return index < self.b.size(value.stop, "bound")
        if value.stop is None:
            return index >= self.b.size(value.start, "bound")
        if value.stop == value.start + 1:
            return index.eq(self.b.size(value.start, "bound"))
        index = self.named("position", index)
        return (index >= self.b.size(value.start, "bound")) & (index < self.b.size(value.stop, "bound"))

    def _element_positions(self, variable: Var) -> Expr:
        """The value of `variable` at every element of a thread's vectors."""
        position = as_expr(self.bindings[variable].position)
        return self.named(f"{print_expr(position)}_elems", position + self.b.vector(self.vector.width))

    def _atom(self, atom: Atom, per_element: bool) -> Expr:
        if isinstance(atom, Var) and atom.name == ELEMENT:
            return self.b.vector(self.vector.width)
        if isinstance(atom, Var):
            is_spread = per_element and atom == self.vector.variable
            return self._element_positions(atom) if is_spread else as_expr(self.bindings[atom].position)
        if isinstance(atom, Lookup):
            return cast(self.b.index_dtype, self.known[atom.value])
        assert isinstance(atom, Digit)
        binding = self.bindings.get(self.vector.variable)
        if binding and not per_element and repeats_after(binding.period, atom):
            self.bindings[self.vector.variable] = Binding(binding.first, is_padded=False)
            expr = self._index(atom.of)
            self.bindings[self.vector.variable] = binding
        else:
            expr = self._index(atom.of, per_element)
        expr //= self.b.size(atom.unit)
        return expr if atom.base in (None, 1) else expr % self.b.size(atom.base)

    def _index(self, index: Index, per_element: bool = False) -> Expr:
        """The expression of `index`. It is unsigned: a sum that dips below zero on the way wraps back."""
        terms: list[tuple[Expr, bool]] = []
        for atom, scale in index.terms:
            magnitude = _magnitude(scale)
            terms.append((self._atom(atom, per_element) * self.b.size(magnitude, "stride"), magnitude == scale))
        if index.constant != 0 or not any(is_added for _, is_added in terms):
            magnitude = _magnitude(index.constant) if terms else index.constant
            terms.append((as_expr(self.b.size(magnitude, "shift")), magnitude == index.constant))
        (total, is_positive), *others = sorted(terms, key=lambda term: not term[1])
        total = total if is_positive else -total
        for term, is_added in others:
            total = total + term if is_added else total - term
        return total

    def typed_index(self, index: Index) -> Expr:
        """`index` at the first element of each vector. It has the index type even if it is a constant."""
        return self._index(index) if index.terms else cast(self.b.index_dtype, self._index(index))

    def _element_indices(self, index: Index) -> Expr:
        """`index` at every element of a thread's vectors."""
        stride = self.vector.stride(index)
        if stride == 0:
            return self._index(index)
        if stride is None and (split := self.vector.split(index)):
            return self._index(split)
        if stride is None or index == Index.of(self.vector.variable):
            return self._index(index, per_element=True)
        magnitude = _magnitude(stride)
        steps = self.b.vector(self.vector.width) * self.b.size(magnitude, "stride")
        return self._index(index) + steps if magnitude == stride else self._index(index) - steps

    def address(self, index: Index, dtype: DType) -> tuple[Expr, int]:
        """The index and width of an access: whole vectors if they are aligned, and single elements if not."""
        is_vector = self.vector.is_vector_access(index, dtype.itemsize)
        expr = self._index(index) if is_vector else self._element_indices(index)
        return self._offset(index, expr), self.vector.width if is_vector else 1

    def _offset(self, index: Index, expr: Expr) -> Expr:
        """`expr`, which stands for `index`, in a variable if it is reused or long."""
        return self.named("offset", expr) if index.terms and (self._offsets[index] > 1 or _is_long(expr)) else expr

    def mask(
        self, variables: Iterable[Var], per_element: bool, guard: ir.Guard = (), spell_out: bool = False
    ) -> Expr | None:
        """A mask that holds where `variables` are within their extents and all of `guard` is true; None if always.

        With `spell_out` it has an entry for every element of every vector, even where all are known to be live.
        """
        conditions = []
        for variable in sorted(variables, key=lambda variable: variable.name, reverse=True):
            binding = self.bindings[variable]
            if binding.is_padded or spell_out:
                is_uneven = binding.cuts_vectors
                if is_uneven is None:
                    is_uneven = quotient(self._sizes.factored(variable.extent), self.vector.width) is None
                is_vector = per_element and variable == self.vector.variable and self.vector.width > 1
                is_cut = is_vector and (is_uneven or spell_out)
                position = self._element_positions(variable) if is_cut else as_expr(binding.position)
                hint = _EXTENT_NAMES.get(variable.name, f"{variable.name}_extent")
                stop = self.b.size(variable.extent, hint) if binding.stop is None else binding.stop
                conditions.append(self.named(f"{print_expr(position)}_live", position < stop))
        mask = all_of([*conditions, *map(self.value, guard)])
        return None if mask is None else self.named("live", mask)

    def store(self, store: Store, only: Expr | None = None) -> None:
        """Adds a store or scatter. `only` picks one of the threads that hold the same element."""
        value = self.value(store.value)
        if store in self.staged:
            self.b.store(*self.staged[store], value, self.vector.width)
            return
        index, width = self.address(store.index, dtype_of(store.buffer))
        kind = store.value.kind if isinstance(store.value, ir.Scattered) else None
        # Every element of a scatter counts, also where its neighbours have the same address and value.
        is_spread = store.variables <= store.index.variables and (
            self.vector.width == 1 or self.vector.stride(store.index) != 0
        )
        live = self.mask(store.variables, per_element=True, spell_out=kind is not None and not is_spread)
        pointer, mask = self.b.pointer(store.buffer, width), all_of([live, only])
        if kind is None:
            self.b.store(pointer, index, value, width, mask)
        else:
            self.b.do(prim.scatter(kind, pointer, index, value, *width_and_mask(width, mask)))

    def stores(self, stores: Iterable[Store], only: Expr | None = None) -> None:
        """Adds all of `stores`. Updates in place come last, after every load of what they overwrite."""
        ordered = sorted(stores, key=lambda store: store.op.updates_in_place)
        self.issue_loads(store.value for store in ordered)
        for store in ordered:
            self.store(store, only)
