"""Keeps Python's garbage collector from slowing imports and compiling down."""

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 1 << 30


@contextlib.contextmanager
def no_full_collections() -> Iterator[None]:
    """Puts off collections of the oldest generation. Young garbage is still collected.

    With torch loaded, each walks about a million objects, and planning one model would set off several.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # Else whoever set that restores it, and may have done so already.
            gc.set_threshold(*gc.get_threshold()[:2], old)
