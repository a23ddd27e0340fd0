"""Computes unions of footprints, as disjoint strided boxes."""

import functools
import math
from collections.abc import Iterator

from fxfuser.core.layout import Layout
from fxfuser.core.sizes import at_most, static

# A half-open range for each stride of a common grid.
_Box = tuple[tuple[int, int], ...]
_MOST_BOXES = 64


@functools.lru_cache(maxsize=1 << 14)
def disjoint_union(footprints: frozenset[Layout]) -> tuple[Layout, ...] | None:
    """Layouts that address each element of `footprints` exactly once; None if they share no grid."""
    if not all(footprint.is_nested for footprint in footprints):
        return None
    if len(footprints) < 2:
        return tuple(footprints)
    if not all(footprint.is_static for footprint in footprints):
        return None
    grid = tuple(sorted({1, *(static(stride) for f in footprints for stride in f.strides)}, reverse=True))
    boxes: list[_Box] = []
    for footprint in sorted(footprints, key=lambda f: (-static(f.numel), f)):
        box = _as_box(footprint, grid)
        if box is None or len(boxes) > _MOST_BOXES:
            return None
        pieces = [box]
        for taken in boxes:
            pieces = [rest for piece in pieces for rest in _subtract(piece, taken)]
        for piece in pieces:
            _insert(piece, boxes)
    layouts = (
        Layout(tuple(stop - start for start, stop in box), grid, sum(r[0] * s for r, s in zip(box, grid, strict=True)))
        for box in sorted(boxes)
    )
    return tuple(layout.footprint() for layout in layouts)


def are_apart(a: Layout, b: Layout) -> bool:
    """Whether two footprints are certain to share no element."""
    if at_most(a.offset + a.span, b.offset) or at_most(b.offset + b.span, a.offset):
        return True
    union = disjoint_union(frozenset([a, b])) if a != b else None
    return union is not None and sum(region.numel for region in union) == a.numel + b.numel


def _as_box(footprint: Layout, grid: tuple[int, ...]) -> _Box | None:
    """`footprint` as a box over the strides of `grid`, or None if it is not one."""
    extents = dict.fromkeys(grid, 1)
    for size, stride in zip(map(static, footprint.sizes), map(static, footprint.strides), strict=True):
        for coarser in reversed(grid[: grid.index(stride)]):
            per_step, uneven = divmod(coarser, stride)
            if uneven or size % per_step:
                break
            extents[stride], size, stride = per_step, size // per_step, coarser
        extents[stride] = size
    box, rest = [], static(footprint.offset)
    for stride in grid:
        start, rest = divmod(rest, stride)
        box.append((start, start + extents[stride]))
    # Coordinates identify an element only if the finer ones never carry into a coarser one.
    reach = 0
    for (_, stop), stride in zip(reversed(box), reversed(grid), strict=True):
        if reach >= stride:
            return None
        reach += (stop - 1) * stride
    return tuple(box)


def _subtract(box: _Box, taken: _Box) -> Iterator[_Box]:
    overlap = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(box, taken, strict=True))
    if any(start >= stop for start, stop in overlap):
        yield box
        return
    for dim, ((start, stop), (cut_start, cut_stop)) in enumerate(zip(box, overlap, strict=True)):
        for side in ((start, cut_start), (cut_stop, stop)):
            if side[0] < side[1]:
                yield (*overlap[:dim], side, *box[dim + 1 :])


def _insert(box: _Box, boxes: list[_Box]) -> None:
    """Adds `box`, joined to any neighbour that it shares a whole face with."""
    for other in boxes:
        hull = tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in zip(box, other, strict=True))
        if _volume(hull) == _volume(box) + _volume(other):
            boxes.remove(other)
            _insert(hull, boxes)
            return
    boxes.append(box)


def _volume(box: _Box) -> int:
    return math.prod(stop - start for start, stop in box)
