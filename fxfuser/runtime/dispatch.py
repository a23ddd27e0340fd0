"""Picks the variant of a launch for a call's sizes, and asks lowering for a new one if no guard holds."""

import threading
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch

from fxfuser.language.kernel import Kernel, KernelBuildError
from fxfuser.runtime.guards import Values, evaluator, holds
from fxfuser.runtime.program import Launch, Program, Specialization, map_launches

Specialize = Callable[[Launch, Values, bool], Launch]
"""The one hook from a running program back into lowering.

It returns the launch with a new first specialization, whose guard holds at these values. The flag asks for the
candidates of autotuning too.
"""


class NoVariant(KernelBuildError):
    """A program that has no hook was called at sizes that none of its variants serves."""


class Binary(NamedTuple):
    """A kernel on a GPU, which takes a cubin."""

    kernel: Kernel
    device: torch.device


class Dispatcher:
    """Keeps what the hook adds to the launches of one program. With no hook, it makes do with what they hold.

    It also notes the binaries and the tuning results that the program uses. One that was loaded comes with `used`.
    """

    def __init__(self, specialize: Specialize | None = None, used: Iterable[Hashable] | None = None) -> None:
        self._specialize = specialize
        self._extended: dict[Launch, Launch] = {}
        self._used = set(used or ())
        self.has_changed = used is None
        """Whether the program has something that it lacked when it was last saved or loaded."""
        self._lock = threading.Lock()

    def select(self, launch: Launch, values: Values, with_candidates: bool = False) -> Specialization | None:
        """Returns what to run at these sizes, or None if only the launch's fallback can."""
        value_of = evaluator(values)
        if not holds(launch.precondition, value_of):
            return None
        with self._lock:
            current = self.current(launch)
            found = next((each for each in current.specializations if holds(each.guard, value_of)), None)
            if self._specialize and (found is None or (with_candidates and not found.candidates)):
                self._extended[launch] = current = self._specialize(current, values, with_candidates)
                found, self.has_changed = current.specializations[0], True
        if found is None and launch.general and holds(launch.general.guard, value_of):
            found = launch.general
        if found is None:
            raise NoVariant(f"The program holds no variant of {launch.name} for the sizes of this call.")
        return found

    @property
    def has_hook(self) -> bool:
        return self._specialize is not None

    def note(self, item: Hashable) -> None:
        """Notes a `Binary`, or the key of a tuning result."""
        if item not in self._used:
            self._used.add(item)
            self.has_changed = True

    def take_stock(self) -> set[Hashable]:
        """Returns all that has been noted, for saving the program. Changes count from now."""
        self.has_changed = False
        return self._used.copy()

    def current(self, launch: Launch) -> Launch:
        """Returns `launch` with all that the hook has added to it."""
        return self._extended.get(launch, launch)

    def specialized(self, program: Program) -> Program:
        """Returns `program` with the variants that its calls have needed so far."""
        return map_launches(program, self.current)
