"""Sizes: integers, or polynomials in symbols that each stand for a positive integer."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

Monomial = tuple[str, ...]


@dataclass(frozen=True)
class Symbolic:
    """A sum of integer multiples of symbol products. Arithmetic that cancels all symbols gives an int."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: "Size") -> "Size":
        return _collect((*self.terms, *_terms(other))) if isinstance(other, Size) else NotImplemented

    def __mul__(self, other: "Size") -> "Size":
        if not isinstance(other, Size):
            return NotImplemented
        return _collect((tuple(sorted(a + b)), j * k) for a, j in self.terms for b, k in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    def __str__(self) -> str:
        products = ("*".join([str(k)] * (k != 1 or not symbols) + list(symbols)) for symbols, k in self.terms)
        return " + ".join(products)

    __repr__ = __str__


Size = int | Symbolic


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Symbolic) else (((), size),)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: Counter[Monomial] = Counter()
    for symbols, coefficient in terms:
        totals[symbols] += coefficient
    kept = tuple(sorted(((symbols, k) for symbols, k in totals.items() if k), reverse=True))
    return Symbolic(kept) if kept and kept[0][0] else totals[()]


def monomial(coefficient: int, symbols: Iterable[str]) -> Size:
    return _collect([(tuple(sorted(symbols)), coefficient)])


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def static(size: Size) -> int:
    """`size`, for code that handles only known sizes."""
    if isinstance(size, Symbolic):
        raise TypeError(f"expected a known size, got {size}")
    return size


def evaluate(size: Size, values: dict[str, int]) -> int:
    return sum(k * math.prod(values[symbol] for symbol in symbols) for symbols, k in _terms(size))


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is whole for every value of the symbols."""
    if isinstance(size, int) and isinstance(divisor, int):
        return None if size % divisor else size // divisor
    if size == 0:
        return 0
    if common_factor(size, divisor) != divisor:
        return None
    ((factors, scale),) = _terms(divisor)
    return _collect(
        (tuple((Counter(symbols) - Counter(factors)).elements()), k // scale) for symbols, k in _terms(size)
    )


def common_factor(a: Size, b: Size) -> Size:
    """The largest product that divides every term of both."""
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    terms = _terms(a) + _terms(b)
    shared = Counter(terms[0][0])
    for symbols, _ in terms:
        shared &= Counter(symbols)
    return monomial(math.gcd(*(k for _, k in terms)), shared.elements())


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` is certain."""
    gap = b - a
    if isinstance(gap, int):
        return gap >= 0
    # Written in terms of (symbol - 1), which is never negative, no coefficient may be negative.
    shifted = sum(k * product(monomial(1, [symbol]) + 1 for symbol in symbols) for symbols, k in gap.terms)
    return all(k >= 0 for _, k in _terms(shifted))


def typical(size: Size) -> int:
    """A stand-in for ordering and for cost estimates, never for a result."""
    return size if isinstance(size, int) else sum(k * 1024 ** len(symbols) for symbols, k in size.terms)
