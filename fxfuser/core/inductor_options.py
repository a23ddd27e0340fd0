"""Inductor's options and modes, so that a script needs no other change than its backend."""

from collections.abc import Mapping
from typing import Any

# `torch.compile` documents these two. They are not in `torch_internals`, since options are read where that fails.
from torch._inductor import list_mode_options, list_options

from fxfuser.core.warnings import warn_once

HONOURED = ("triton.cudagraphs", "max_autotune", "fallback_random")
# By whether it replays CUDA graphs, and whether it tunes.
MODE_OF = {
    (False, False): "default",
    (True, False): "reduce-overhead",
    (True, True): "max-autotune",
    (False, True): "max-autotune-no-cudagraphs",
}


def inductors_name(name: object) -> str | None:
    """Inductor's spelling of an option, or None if it has no such option. It takes hyphens for underscores."""
    spelt = str(name).replace("-", "_")
    return spelt if spelt in HONOURED or spelt in list_options() else None


def without_inductors_mode(mode: object) -> object:
    """`mode`, or the default in place of one that only Inductor has."""
    if mode in MODE_OF.values() or not isinstance(mode, str) or mode not in list_mode_options():
        return mode
    warn_once(UserWarning, f"fxfuser ignores Inductor's mode {mode!r}, and compiles in its default mode")
    return "default"


def translated(given: Mapping[str, Any], mode: str) -> dict[str, Any]:
    """Our options for Inductor's `given` ones. `mode` is the one chosen so far, of which each switch sets a half."""
    for name in given.keys() & HONOURED:
        if not isinstance(given[name], bool):
            raise TypeError(f"the option {name!r} must be True or False, not {given[name]!r}")
    if ignored := sorted(given.keys() - HONOURED):
        warn_once(UserWarning, f"fxfuser ignores these options of Inductor's: {', '.join(ignored)}")
    replays, tunes = next(halves for halves, name in MODE_OF.items() if name == mode)
    ours: dict[str, Any] = {"mode": MODE_OF[given.get("triton.cudagraphs", replays), given.get("max_autotune", tunes)]}
    return ours | ({"eager_random": given["fallback_random"]} if "fallback_random" in given else {})
