"""The warning categories, and `warn_once`."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

Message = tuple[type[Warning], str]


class EmulatorWarning(UserWarning):
    """CPU tensors are running in the emulator."""


class FallbackWarning(UserWarning):
    """Ops, a graph or a call that should have been compiled run in PyTorch."""


class ModeWarning(UserWarning):
    """A graph is not replayed or tuned as its mode asks. Its results are still right."""


_recorded: ContextVar[list[Message] | None] = ContextVar("recorded", default=None)


@functools.cache
def _warn(category: type[Warning], message: str) -> None:
    warnings.warn_explicit(message, category, "fxfuser", 0)  # No line of the user's code is its cause.


def warn_once(category: type[Warning], message: str) -> None:
    """Issues a warning, unless this process has already issued the same one."""
    if (recorded := _recorded.get()) is not None:
        recorded.append((category, message))
    _warn(category, message)  # type: ignore[arg-type]


warn_once.cache_clear = _warn.cache_clear  # type: ignore[attr-defined]


@contextlib.contextmanager
def recording_warnings(messages: list[Message]) -> Iterator[None]:
    """Appends what this thread passes to `warn_once`, so that a process that skips the work can still warn."""
    token = _recorded.set(messages)
    try:
        yield
    finally:
        _recorded.reset(token)
