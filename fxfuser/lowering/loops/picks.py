"""Serves strided, shifted and repeated loads from aligned vectors.

With four elements to a thread, `x[2 * i]` and `x[2 * i + 1]` together cover eight adjacent elements. So the thread
loads those as two vectors, and each operand picks its own from them. No element is loaded that no operand needs.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from fxfuser.core.sizes import quotient
from fxfuser.language.primitives import MOST_ARGUMENTS, VECTOR_BYTES
from fxfuser.lowering import ir
from fxfuser.lowering.ir.index import Index, Var

_MOST_PIECES = 8


class Piece(NamedTuple):
    """One aligned access. Its index is the same for all the elements of a thread's vector."""

    start: Index
    width: int


class Pick(NamedTuple):
    """The elements of one load, as `positions` in `pieces` that are joined end to end."""

    pieces: tuple[Piece, ...]
    positions: tuple[int, ...]


def within_vector(index: Index, variable: Var, width: int, element: Index) -> Index:
    """`index` at one `element` of the vector of `width` that `variable` lies in."""
    return index.substitute({variable: Index.of(variable) // width * width + element})


def find_picks(
    scattered: Iterable[ir.Load], aligned: Collection[ir.Load], variable: Var, width: int
) -> dict[ir.Load, Pick]:
    """The picks for those of the `scattered` loads that then need at most half the accesses.

    They can also pick from the vectors that the `aligned` loads bring.
    """
    groups: dict[tuple[object, ...], list[ir.Load]] = defaultdict(list)
    for load in scattered:
        groups[load.buffer, load.guard].append(load)
    found: dict[ir.Load, Pick] = {}
    for key, loads in groups.items():
        whole = tuple(load.index for load in aligned if (load.buffer, load.guard) == key)
        picks = _picks(tuple(load.index for load in loads), whole, variable, width, loads[0].dtype.itemsize)
        found.update(zip(loads, picks, strict=False))
    return found


@functools.lru_cache(maxsize=1 << 12)
def _picks(
    scattered: tuple[Index, ...], aligned: tuple[Index, ...], variable: Var, width: int, itemsize: int
) -> tuple[Pick, ...]:
    """A pick for each of the `scattered` indices into one buffer, or none at all."""
    elements = {
        index: [within_vector(index, variable, width, Index.of(k)) for k in range(width)]
        for index in (*scattered, *aligned)
    }
    needed = dict.fromkeys(at for each in elements.values() for at in each)
    # A piece that an aligned load brings takes its index, and so is loaded once.
    plain = {elements[index][0]: index for index in aligned}
    places: dict[Index, tuple[Piece, int]] = {}
    for start, count in _aligned_runs(needed, VECTOR_BYTES // itemsize):
        piece = Piece(plain.get(start, start), count)
        places.update((start + k, (piece, k)) for k in range(count))

    def pick(index: Index) -> Pick:
        own = [places[at] for at in elements[index]]
        pieces = tuple(dict.fromkeys(piece for piece, _ in own))
        return Pick(pieces, tuple(sum(p.width for p in pieces[: pieces.index(piece)]) + k for piece, k in own))

    picks = tuple(map(pick, scattered))
    is_cheaper = 2 * len({piece for each in picks for piece in each.pieces}) <= len(scattered) * width
    most_pieces = min(_MOST_PIECES, MOST_ARGUMENTS - width)
    return picks if is_cheaper and all(len(each.pieces) <= most_pieces for each in picks) else ()


def _aligned_runs(elements: Collection[Index], widest: int) -> Iterator[tuple[Index, int]]:
    """Covers exactly `elements` with the fewest aligned runs. Gives the start and length of each."""
    left, width = dict.fromkeys(elements), widest
    while width:
        for start in list(left):
            scales = (start.constant, *(scale for _, scale in start.terms))
            if all(quotient(scale, width) is not None for scale in scales):
                run = [start + k for k in range(width)]
                if all(at in left for at in run):
                    yield start, width
                    for at in run:
                        del left[at]
        width //= 2
