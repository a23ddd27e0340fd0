"""Asks the rules about groups, and remembers the answers."""

from collections import defaultdict
from collections.abc import Container, Iterable

from fxfuser.partition.graph import Group, Node, Rules


class Judge:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._verdicts: dict[Group, bool] = {}
        self._conflicts: dict[Node, list[frozenset[Node]]] = defaultdict(list)

    def accepts(self, group: Group) -> bool:
        if group not in self._verdicts:
            refusal = self.rules.refusal(group)
            self._verdicts[group] = refusal is None
            conflict = refusal.conflict if refusal else frozenset()
            for op in conflict:
                self._conflicts[op].append(conflict)
        return self._verdicts[group]

    def is_hopeless(self, joining: Iterable[Node], members: Container[Node]) -> bool:
        """Whether `joining` would complete a set of ops that no kernel can hold. This costs almost nothing."""
        new = set(joining)
        conflicts = (conflict for op in new for conflict in self._conflicts.get(op, ()))
        return any(all(op in new or op in members for op in conflict) for conflict in conflicts)
