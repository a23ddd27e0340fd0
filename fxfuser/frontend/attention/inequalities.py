"""Proves that linear inequalities over whole numbers have no solution, by Fourier-Motzkin elimination."""

import functools
from typing import Any

import sympy

Facts = frozenset[sympy.Expr]
"""Expressions that are all at least zero. A term that is not linear counts as a variable of its own."""

_MOST_ROWS = 200


@functools.lru_cache(maxsize=4096)
def may_hold(facts: Facts) -> bool:
    """False only if no values of the symbols satisfy `facts`."""
    rows: list[dict[Any, Any]] = [dict(sympy.expand(fact).as_coefficients_dict()) for fact in facts]
    terms = sorted({term for row in rows for term in row if term != 1}, key=str)
    rows += [{term: 1} for term in terms if term.is_nonnegative]
    for term in terms:
        lower, upper = ([row for row in rows if sign * row.get(term, 0) > 0] for sign in (1, -1))
        rows = [row for row in rows if not row.get(term, 0)]
        rows += [{k: a.get(k, 0) * -b[term] + b.get(k, 0) * a[term] for k in {*a, *b}} for a in lower for b in upper]
        if len(rows) > _MOST_ROWS:
            return True
    return all(row.get(sympy.S.One, 0) >= 0 for row in rows)


def implies(facts: Facts, *claims: sympy.Expr) -> bool:
    """Whether `facts` prove that each of `claims` is at least zero."""
    return not any(may_hold(facts | {-claim - 1}) for claim in claims)
