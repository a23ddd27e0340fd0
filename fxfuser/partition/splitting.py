"""Cuts a kernel in two."""

from collections.abc import Callable, Collection, Iterable

from fxfuser.partition.graph import Group, Node, in_program_order


def sources_of(ops: Iterable[Node], among: Collection[Node]) -> set[Node]:
    """`ops`, and those of `among` that they are computed from."""
    found, pending = set(), list(ops)
    while pending:
        if (op := pending.pop()) in among and op not in found:
            found.add(op)
            pending += op.needs
    return found


def split_after(
    group: Group, stored: Collection[Node], is_cheap: Callable[[Node], bool]
) -> tuple[Group | None, Group | None]:
    """`group` as a kernel that computes `stored`, and one for the rest. A part that has nothing to do is None.

    As in a plan, a cheap op may be in both, unless it is among `stored`.
    """
    first = sources_of(stored, set(group.ops))
    later = tuple(store for store in group.stores if store[0] not in first)
    recomputed = {op for op in first if op not in stored and is_cheap(op)}
    second = sources_of((op for op, _ in later), set(group.ops) - (first - recomputed))
    needed = {need for op in second for need in op.needs if need in first - second}
    earlier = {op: regions for op, regions in group.stores if op in first} | {op: (op.footprint,) for op in needed}
    stores = tuple((op, earlier[op]) for op in in_program_order(earlier))
    return (
        Group(tuple(in_program_order(sources_of(earlier, first))), stores) if stores else None,
        Group(tuple(in_program_order(second)), later) if later else None,
    )
