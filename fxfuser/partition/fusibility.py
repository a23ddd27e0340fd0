"""Asks the rules whether groups of ops can be kernels, and caches the answers."""

import logging
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable
from typing import Any

from fxfuser.partition.graph import Group, HostNumber, Node, Rules

log = logging.getLogger(__name__)

# A trial schedule costs time in proportion to its ops. Up to this size it is cheap.
_SMALL_GROUP = 16
# The budget for refused trials, counted in their ops: a fixed part, and a part for each op of the
# graph. A transformer's training graph uses under 4 an op, and an unrolled recurrence would use over 100.
_BUDGET, _BUDGET_PER_OP = 2048, 4


class FusibilityCache:
    """The rules' answers by the structure of a group, so that a model's equal layers are scheduled once."""

    def __init__(self, rules: Rules, op_count: int) -> None:
        self.rules = rules
        self._budget = _BUDGET + _BUDGET_PER_OP * op_count
        self._answers, self._only_slow = rules.answers.conflicts, rules.answers.only_slow
        self._microseconds, self._signatures = rules.answers.microseconds, rules.answers.signatures
        self._conflicts: dict[Node, set[frozenset[Node]]] = defaultdict(set)
        """For each op, the sets with it that no kernel can hold."""
        self._signature_of: dict[Node, int] = {}

    @property
    def is_over_budget(self) -> bool:
        """Whether so many trials were refused that the search must make do with fewer."""
        return self._budget < 0

    def must_economize(self, op_count: int) -> bool:
        """Whether a kernel of that size is too large for any trial that can be avoided."""
        return self.is_over_budget and op_count > _SMALL_GROUP

    def accepts(self, group: Group) -> bool:
        """Whether `group` can be one efficient kernel."""
        key = self._structure(group)
        if key not in self._answers:
            refusal = self.rules.refusal(group)
            self._answers[key] = None if refusal is None else tuple(map(group.ops.index, refusal.conflict))
            if refusal is not None:
                log.debug("%s cannot be one kernel: %s", group.ops, refusal.reason)
                if refusal.is_only_slow:
                    self._only_slow.add(key)
                # A refusal that names a conflict is not charged: it saves later trials.
                if not refusal.conflict and not self.is_over_budget:
                    self._spend(len(group.ops))
        conflict = frozenset(group.ops[k] for k in self._answers[key] or ())
        for op in conflict:
            self._conflicts[op].add(conflict)
        return self._answers[key] is None

    def is_sound(self, group: Group) -> bool:
        """Whether `group` is accepted, or is refused only because two kernels would be faster."""
        return self.accepts(group) or self._structure(group) in self._only_slow

    def microseconds(self, group: Group) -> float:
        """The estimated time of `group` as one kernel."""
        if (key := self._structure(group)) not in self._microseconds:
            self._microseconds[key] = self.rules.microseconds(group)
        return self._microseconds[key]

    def has_conflict(self, joining: Iterable[Node], members: Container[Node]) -> bool:
        """Whether `joining` and `members` complete a known set of ops that no kernel can hold. It schedules nothing."""
        new = set(joining)
        conflicts = (conflict for op in new for conflict in self._conflicts.get(op, ()))
        return any(all(op in new or op in members for op in conflict) for conflict in conflicts)

    def _spend(self, ops: int) -> None:
        self._budget -= ops
        if self.is_over_budget:
            log.info("too many trial kernels were refused, so the search for this graph's plan is cut short")

    def _structure(self, group: Group) -> Hashable:
        """A key that is equal for groups that differ only in their nodes' names."""
        numbers = {op: k for k, op in enumerate(group.ops)}
        buffers = [buffer for op in group.ops for tensor in op.inputs for buffer in (tensor.base, tensor.storage)]
        wiring = tuple(numbers.setdefault(buffer, len(numbers)) for buffer in buffers)
        return tuple(map(self._signature, group.ops)), wiring, tuple((numbers[op], part) for op, part in group.stores)

    def _signature(self, op: Node) -> int:
        """A number that is equal for ops of one target, with equal arguments and tensors of equal types."""

        def described(argument: Any) -> Any:
            if isinstance(argument, Node) and argument in op.inlined:
                return op.inlined.index(argument)
            if isinstance(argument, Node):
                return op.inputs.index(argument), argument.type, argument.base.type
            if isinstance(argument, HostNumber):
                return HostNumber, argument.dtype
            return tuple(map(described, argument)) if isinstance(argument, (list, tuple)) else argument

        if op not in self._signature_of:
            nodes = (op, *op.inlined)
            key = tuple((n.target, n.type, described(n.args), described([*n.kwargs.items()])) for n in nodes)
            self._signature_of[op] = self._signatures.setdefault(key, len(self._signatures))
        return self._signature_of[op]
