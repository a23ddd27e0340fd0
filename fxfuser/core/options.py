"""The options of a compilation."""

import dataclasses
import difflib
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from fxfuser.core import inductor_options
from fxfuser.core.optimizations import OPTIMIZATIONS
from fxfuser.core.passes import PASS_NAMES
from fxfuser.core.warnings import warn_once

_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
MODES = tuple(inductor_options.MODE_OF.values())
_CPU_CHOICES = ("emulator", "pytorch")


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of one compilation, each from `torch.compile(options=...)` or else the variable `FXFUSER_<NAME>`."""

    strict: bool = False
    """Raise if a kernel or a graph cannot be compiled, and do not run it in PyTorch."""
    skip_unused: bool = True
    """Of a result that is used only through a slice, compute only that slice."""
    eager_random: bool = False
    """Leave dropout to PyTorch, so that it draws exactly what eager draws."""
    check_bounds: bool = False
    """Check each access that a kernel makes on a GPU."""
    verify: bool = False
    """Run each kernel's ops in eager too, and raise at the first that disagrees."""
    dump: str | None = None
    """A folder that gets the plan of every graph, and the graph after each pass."""
    mode: str = "default"
    """One of `MODES`. It is an option too, because `torch.compile` does not take a mode and options together."""
    disable: frozenset[str] = frozenset()
    """The names of the `OPTIMIZATIONS` to switch off."""
    cpu: str | None = None
    """What runs a graph of CPU tensors: "pytorch", or else the emulator. The backend picks PyTorch beside a GPU."""

    @property
    def replays(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune")

    @property
    def tunes(self) -> bool:
        return self.mode.startswith("max-autotune")

    def without_replay(self) -> "Options":
        return dataclasses.replace(self, mode=inductor_options.MODE_OF[False, self.tunes])


def _nearest(name: object, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(str(name), valid, n=1, cutoff=0)[0]


def _warn_of_misspelt_variables(names: Iterable[str]) -> None:
    """Warns of an `FXFUSER_` variable that looks misspelt.

    Otherwise a run would seem to have passed a check that was never on. One that is unlike all of ours may belong to
    other software, and gets no warning.
    """
    valid = [name.upper() for name in (*names, "cache_dir", "profile")]
    for name in (variable.removeprefix("FXFUSER_") for variable in os.environ if variable.startswith("FXFUSER_")):
        if name not in valid and (near := difflib.get_close_matches(name.upper(), valid, n=1, cutoff=0.75)):
            warn_once(UserWarning, f"fxfuser does not read FXFUSER_{name}; the nearest is FXFUSER_{near[0]}")


def _disabled(value: object) -> frozenset[str]:
    """Checks the value of `disable`: None, a collection of names, or one string of names between commas."""
    names = [name for name in map(str.strip, value.split(",")) if name] if isinstance(value, str) else value
    if names is None:
        return frozenset()
    # A mapping is refused because `{"pad_matmuls": False}` would disable that pass.
    if not isinstance(names, Collection) or isinstance(names, Mapping) or not all(isinstance(n, str) for n in names):
        raise TypeError(f"fxfuser's option 'disable' must be a list of names or a string, not {value!r}")
    for name in sorted(set(names) - OPTIMIZATIONS.keys()):
        if name in PASS_NAMES:
            raise ValueError(f"fxfuser cannot disable {name!r}: correct results, or other passes, depend on it")
        nearest = _nearest(name, OPTIMIZATIONS)
        raise ValueError(f"fxfuser has no optimization {name!r} to disable; the nearest is {nearest!r}")
    return frozenset(names)


def _check_type(name: str, value: object, default: object) -> None:
    if isinstance(default, bool) and not isinstance(value, bool):
        raise TypeError(f"fxfuser's option {name!r} must be True or False, not {value!r}")
    if name == "dump" and not isinstance(value, (str, os.PathLike, type(None))):
        raise TypeError(f"fxfuser's option 'dump' must be a path, not {value!r}")


def read_options(mode: str | None = None, given: Mapping[str, Any] | None = None) -> Options:
    """Checks and merges `torch.compile`'s `mode` and `options` with the environment, which they override."""
    defaults = dataclasses.asdict(Options())
    _warn_of_misspelt_variables(defaults)
    values: dict[str, Any] = {}
    for name, default in defaults.items():
        variable = f"FXFUSER_{name.upper()}"
        if text := os.environ.get(variable):
            if isinstance(default, bool) and text.lower() not in _SWITCH:
                raise ValueError(f"{variable} must be 0 or 1, not {text!r}")
            values[name] = _SWITCH[text.lower()] if isinstance(default, bool) else text
    inductors: dict[str, Any] = {}
    for name, value in (given or {}).items():
        if name in defaults:
            _check_type(name, value, defaults[name])
            values[name] = value
        elif spelt := inductor_options.inductors_name(name):
            inductors[spelt] = value
        else:
            nearest = _nearest(name, [*defaults, *inductor_options.HONOURED])
            raise ValueError(f"fxfuser has no option {name!r}; the nearest is {nearest!r}")
    chosen = inductor_options.without_inductors_mode(
        values.get("mode", "default") if mode in (None, "default") else mode
    )
    if chosen not in MODES:
        raise ValueError(f"fxfuser has no mode {chosen!r}; the nearest is {_nearest(chosen, MODES)!r}")
    values |= inductor_options.translated(inductors, str(chosen))
    if values.get("cpu") not in (None, *_CPU_CHOICES):
        raise ValueError(f"fxfuser's option 'cpu' must be 'emulator' or 'pytorch', not {values['cpu']!r}")
    if values.get("dump"):
        values["dump"] = os.path.expanduser(values["dump"])
    values["disable"] = _disabled(values.get("disable"))
    return Options(**values)
