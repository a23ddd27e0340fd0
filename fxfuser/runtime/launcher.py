"""Builds a launch's kernels for its device, and falls back to PyTorch if that fails."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxfuser.runtime import tuning
from fxfuser.runtime.building import build
from fxfuser.runtime.kernel import Kernel, KernelBuildError, MissingRequirement, Parameter, Variant
from fxfuser.runtime.launch_function import Built, Runner, launch_function
from fxfuser.runtime.notices import FallbackWarning, ModeWarning, warn_once
from fxfuser.runtime.primitives import TableType
from fxfuser.runtime.program import Launch
from fxfuser.sizes import Symbol

_REMEMBERED_SIZES = 4096


def _report_on_tuning(message: str) -> None:
    warn_once(ModeWarning, f"fxfuser {message}")


def _contest(launch: Launch, default: Variant, values: dict[Symbol, int]) -> tuning.Contest | None:
    if (gpu := tuning.gpu_of(launch.device)) is None:
        _report_on_tuning("does not tune kernels in its emulator")
    elif torch.are_deterministic_algorithms_enabled():
        _report_on_tuning("does not tune kernels under deterministic algorithms, as timing would decide their bits")
    else:
        return tuning.Contest(launch, default, values, gpu)
    return None


def compile_ahead(launches: Sequence[Launch], tunes: bool) -> None:
    """Compiles, side by side, the kernels of a call at the traced sizes. That is the call that comes next."""
    by_device: dict[torch.device, list[Kernel]] = defaultdict(list)
    for launch in (launch for launch in launches if launch.device.type == "cuda"):
        with contextlib.suppress(Exception):  # Its launcher meets the same failure, and reports it.
            is_traced = not any(symbol.is_from_data for symbol in launch.symbols)
            values = {symbol: symbol.hint for symbol in launch.symbols}
            if is_traced and (variant := launch.choose(values)):
                needed = [variant]
                if tunes and (contest := _contest(launch, variant, values)):
                    needed += [winner] if (winner := contest.known_winner()) else contest.candidates
                by_device[launch.device] += [variant.kernel for variant in needed]
    for device, kernels in by_device.items():
        with contextlib.suppress(Exception):
            from fxfuser.runtime.gpu.cubins import compile_together

            compile_together(kernels, torch.cuda.get_device_capability(device))


def _unaligned(parameter: Parameter) -> Parameter:
    assert parameter.pointer is not None
    pointer = replace(parameter.pointer, aligned=False)
    return replace(
        parameter, type=replace(parameter.type, entry=pointer) if isinstance(parameter.type, TableType) else pointer
    )


class Launcher:
    """Runs one launch. Its kernel for some sizes is built when `at` is first asked for them."""

    def __init__(self, launch: Launch, strict: bool, tunes: bool, make_fallback: Callable[[], Runner]) -> None:
        self._launch, self._strict, self._fallback = launch, strict, functools.cache(make_fallback)
        self._tunes = tunes
        self.tuned_variant: Variant | None = None
        """When tuning, the kernel of the latest call."""
        self._latest: tuple[int, ...] | None = None
        self.failure: str | None = None
        """Why the ops run in PyTorch, if they do."""
        self._runner = functools.lru_cache(_REMEMBERED_SIZES)(self._bind)

    @property
    def latest_values(self) -> dict[Symbol, int] | None:
        return None if self._latest is None else dict(zip(self._launch.symbols, self._latest, strict=True))

    def at(self, *sizes: int) -> Runner:
        """The function of the launch's arguments, for these values of its symbols."""
        self._latest = sizes
        return self._runner(sizes)

    def _bind(self, sizes: tuple[int, ...]) -> Runner:
        values = dict(zip(self._launch.symbols, sizes, strict=True))
        try:
            variant = self._launch.choose(values)
        except Exception as error:
            return self._give_up("a kernel", error)
        if variant is None:
            return self._fallback()
        default = self._runner_of(variant, values)
        return self._tuned(variant, default, values) if self._tunes and not self.failure else default

    def _tuned(self, variant: Variant, runner: Runner, values: dict[Symbol, int]) -> Runner:
        """The default `variant` runs until a call comes on which the candidates can be timed."""

        def runner_of(candidate: Variant) -> Runner:
            return self._with_arguments(build(candidate.kernel, self._launch.device), candidate, values)

        @contextlib.contextmanager
        def keeping_the_default() -> Iterator[None]:
            try:
                yield
            except ModeWarning:  # The caller has made it an error.
                raise
            except Exception as error:
                _report_on_tuning(f"could not tune {variant.kernel.name}: {type(error).__name__}: {error}")

        contest, is_decided = None, False
        with keeping_the_default():
            contest = _contest(self._launch, variant, values)
            is_decided = bool(contest and contest.known_winner())

        def run(*args: Any) -> object:
            nonlocal contest, variant, runner
            if (pending := contest) and (is_decided or pending.can_run(args)):
                contest = None
                with keeping_the_default():
                    winner = pending.winner(args, runner_of, _report_on_tuning)
                    runner, variant = runner_of(winner), winner
            self.tuned_variant = variant
            return runner(*args)

        return run

    def _runner_of(self, variant: Variant, values: dict[Symbol, int]) -> Runner:
        try:
            return self._with_arguments(build(variant.kernel, self._launch.device), variant, values)
        except Exception as error:
            return self._give_up(variant.kernel.name, error)

    def _give_up(self, name: str, error: Exception) -> Runner:
        self.failure = str(error) if isinstance(error, MissingRequirement) else f"{type(error).__name__}: {error}"
        if self._strict:
            raise KernelBuildError(f"fxfuser could not build {name}: {self.failure}") from error
        warn_once(FallbackWarning, f"fxfuser could not build a kernel, so its ops run in PyTorch. {self.failure}")
        return self._fallback()

    def _with_arguments(self, built: Built, variant: Variant, values: dict[Symbol, int]) -> Runner:
        launch, parameters = self._launch, variant.kernel.parameters
        pointers = ((k, parameters[k].pointer) for k, ref in enumerate(launch.tensors) if ref in launch.borrowed)
        checked = [k for k, pointer in pointers if pointer and pointer.aligned]

        @functools.cache
        def if_misaligned() -> Runner:
            loose = tuple(_unaligned(p) if k in checked else p for k, p in enumerate(parameters))
            return self._runner_of(replace(variant, kernel=replace(variant.kernel, parameters=loose)), values)

        return launch_function(launch, built, variant, values, checked, if_misaligned)
