"""Builds a launch's kernels for its device, and falls back to PyTorch if that fails."""

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxfuser.core.options import Options
from fxfuser.core.sizes import Symbol
from fxfuser.core.warnings import FallbackWarning, ModeWarning, warn_once
from fxfuser.language.kernel import Choice, Kernel, KernelBuildError, MissingRequirement, Parameter, Variant
from fxfuser.language.primitives import TableType
from fxfuser.runtime import buffers, tuning
from fxfuser.runtime.building import build, start_compiling
from fxfuser.runtime.debug import diagnosis
from fxfuser.runtime.dispatch import Binary, Dispatcher, NoVariant
from fxfuser.runtime.gpu.errors import DriverError
from fxfuser.runtime.guards import Values
from fxfuser.runtime.launch_function import Runner, launch_function
from fxfuser.runtime.program import Launch, Program, launches_of

log = logging.getLogger(__name__)

_REMEMBERED_SIZES = 4096


def _report_on_tuning(message: str) -> None:
    warn_once(ModeWarning, f"fxfuser {message}")


def _tuning_run(launch: Launch, values: Values, dispatcher: Dispatcher) -> tuning.TuningRun | None:
    if (gpu := tuning.benchmarker_for(launch.device)) is None:
        _report_on_tuning("does not tune kernels in its emulator")
    elif torch.are_deterministic_algorithms_enabled():
        _report_on_tuning("does not tune kernels under deterministic algorithms, as timing would decide their bits")
    elif selected := dispatcher.select(launch, values, with_candidates=True):
        run = tuning.TuningRun(launch, selected.candidates or (selected.choice,), values, gpu)
        # Without a hook it was shipped, and may have no compiler for the other candidates.
        return run if dispatcher.has_hook or run.outcomes else None
    return None


def as_built(variant: Variant, launch: Launch, options: Options) -> Variant:
    """Adds the bounds check to `variant` if the options ask for it. It takes registers, so their limit is lifted."""
    if not (options.check_bounds and launch.device.type == "cuda"):
        return variant
    return replace(variant, kernel=replace(variant.kernel, checks_bounds=True, register_limits=()))


def compile_ahead(
    launches: Sequence[Launch], options: Options, dispatcher: Dispatcher
) -> dict[torch.device, list[Kernel]]:
    """Starts to compile the kernels of the next call, which has the traced sizes. Returns those that are not ready."""
    by_device: dict[torch.device, list[Kernel]] = defaultdict(list)
    for kernel, device in _binaries_ahead(launches, options, dispatcher):
        by_device[device].append(kernel)
    return {device: late for device, kernels in by_device.items() if (late := start_compiling(kernels, device))}


def _binaries_ahead(launches: Sequence[Launch], options: Options, dispatcher: Dispatcher) -> Iterator[Binary]:
    for launch in launches:
        if launch.device.type != "cuda" or any(symbol.is_from_data for symbol in launch.symbols):
            continue
        try:
            needed = _choices_at(launch, {symbol: symbol.hint for symbol in launch.symbols}, options, dispatcher)
        except Exception:  # Its launcher meets the same failure, and reports it.
            log.debug("%s is not compiled ahead", launch.name, exc_info=True)
            continue
        for position, choice in enumerate(needed):
            if isinstance(choice, Variant):
                yield (binary := Binary(as_built(choice, launch, options).kernel, launch.device))
                if position == 0:  # Of the candidates, only the winner is worth saving.
                    dispatcher.note(binary)
            elif library := dispatcher.current(launch).library:
                yield from _binaries_ahead(launches_of(library), replace(options, mode="default"), dispatcher)


def _choices_at(launch: Launch, values: Values, options: Options, dispatcher: Dispatcher) -> list[Choice]:
    """Returns all that a call at these sizes will run, the candidates that it will time included."""
    if (selected := dispatcher.select(launch, values)) is None:
        return []
    if not (options.tunes and (run := _tuning_run(launch, values, dispatcher))):
        return [selected.choice]
    return [selected.choice, winner] if (winner := run.known_winner()) else [*run.candidates]


def _unaligned(parameter: Parameter) -> Parameter:
    assert parameter.pointer is not None
    pointer = replace(parameter.pointer, aligned=False)
    return replace(
        parameter, type=replace(parameter.type, entry=pointer) if isinstance(parameter.type, TableType) else pointer
    )


class Launcher:
    """Runs one launch. Its kernel for some sizes is built when `at` is first asked for them."""

    def __init__(
        self,
        launch: Launch,
        options: Options,
        dispatcher: Dispatcher,
        as_function: Callable[[Program, Options], Runner],
    ) -> None:
        self._launch, self._options, self._dispatcher, self._as_function = launch, options, dispatcher, as_function
        self._fallback = functools.cache(lambda: as_function(launch.fallback, options))
        self._library = functools.cache(self._library_route)
        self.tuned_variant: Choice | None = None
        """Under autotuning, what the latest call ran."""
        self.tuning_run: tuning.TuningRun | None = None
        """The run that chose `tuned_variant`."""
        self._latest: tuple[int, ...] | None = None
        self.failure: str | None = None
        """Why the ops run in PyTorch, if they do."""
        self._runner = functools.lru_cache(_REMEMBERED_SIZES)(self._bind)

    @property
    def latest_values(self) -> dict[Symbol, int] | None:
        return None if self._latest is None else dict(zip(self._launch.symbols, self._latest, strict=True))

    def at(self, *sizes: int) -> Runner:
        """Returns the function that takes the launch's arguments, at these values of its symbols."""
        self._latest = sizes
        return self._runner(sizes)

    def _bind(self, sizes: tuple[int, ...]) -> Runner:
        values = dict(zip(self._launch.symbols, sizes, strict=True))
        try:
            selected = self._dispatcher.select(self._launch, values)
        except Exception as error:
            return self._give_up(None, values, error)
        if selected is None:
            log.info("%s runs in PyTorch at the sizes %s, which its kernels do not serve", self._launch.name, sizes)
            return self._fallback()
        default = self._runner_of(selected.choice, values)
        return self._tuned(selected.choice, default, values) if self._options.tunes and not self.failure else default

    def _library_route(self, options: Options) -> Runner:
        program = self._dispatcher.current(self._launch).library
        assert program is not None
        return self._as_function(program, replace(options, mode="default"))

    def _tuned(self, variant: Choice, runner: Runner, values: dict[Symbol, int]) -> Runner:
        """Returns a runner that times the candidates at the first call that allows it. Until then `runner` runs."""

        def runner_of(candidate: Choice, is_timed: bool) -> Runner:
            # The cost of `check_bounds` must not decide which kernel wins.
            return self._built(candidate, values, Options() if is_timed else replace(self._options, verify=False))

        @contextlib.contextmanager
        def keeping_the_default() -> Iterator[None]:
            try:
                yield
            except ModeWarning:  # The caller has made it an error.
                raise
            except Exception as error:
                log.info("tuning %s failed", self._launch.name, exc_info=True)
                _report_on_tuning(f"could not tune {self._launch.name}: {type(error).__name__}: {error}")

        tuning_run, is_decided = None, False
        with keeping_the_default():
            tuning_run = _tuning_run(self._launch, values, self._dispatcher)
            is_decided = bool(tuning_run and tuning_run.known_winner())
        is_pending = True

        def run(*args: Any) -> object:
            nonlocal is_pending, variant, runner
            if is_pending and tuning_run and (is_decided or tuning_run.can_time(args)):
                is_pending = False
                with keeping_the_default():
                    winner = tuning_run.winner(args, runner_of, _report_on_tuning)
                    runner, variant = self._chosen(winner, values), winner
                    self._dispatcher.note(tuning_run.key)
            self.tuned_variant, self.tuning_run = variant, tuning_run
            return runner(*args)

        return run

    def _runner_of(self, variant: Choice, values: dict[Symbol, int]) -> Runner:
        try:
            return self._chosen(variant, values)
        except Exception as error:
            if not isinstance(variant, Variant):
                return self._give_up(None, values, error)
            return self._give_up(as_built(variant, self._launch, self._options), values, error)

    def _chosen(self, choice: Choice, values: dict[Symbol, int]) -> Runner:
        """Builds a choice that calls will run, and whose cubin is so to be saved with the program."""
        runner, launch = self._built(choice, values, self._options), self._launch
        if isinstance(choice, Variant) and launch.device.type == "cuda":
            self._dispatcher.note(Binary(as_built(choice, launch, self._options).kernel, launch.device))
        return runner

    def _give_up(self, variant: Variant | None, values: dict[Symbol, int], error: Exception) -> Runner:
        """Returns the fallback, which warns of `error`. Under `strict` it raises."""
        is_our_bug = not isinstance(error, (MissingRequirement, NoVariant))
        self.failure = f"{type(error).__name__}: {error}" if is_our_bug else str(error)
        if self._options.strict:
            name = variant.kernel.name if variant else "a kernel"
            raise KernelBuildError(f"fxfuser could not build {name}: {self.failure}") from error
        log.info("%s runs in PyTorch", self._launch.name, exc_info=error)
        if is_our_bug:
            return diagnosis.reporting_failure(self._launch, variant, values, self.failure, self._fallback())
        warn_once(FallbackWarning, f"{diagnosis.CANNOT_BUILD} {self.failure}")
        return self._fallback()

    def _unless_cluster_is_too_large(self, run: Runner, kernel: Kernel) -> Runner:
        """Dynamo has no guard on the stream, and a green context may lack room for the planned cluster."""

        def run_or_fall_back(*args: Any) -> object:
            try:
                return run(*args)
            except DriverError as error:
                if error.status != "CUDA_ERROR_INVALID_CLUSTER_SIZE":
                    raise
            reason = f"this stream has no room for its cluster of {kernel.cluster} blocks. Compile it on this stream"
            warn_once(FallbackWarning, f"fxfuser runs the ops of {kernel.name} in PyTorch: {reason}")
            return self._fallback()(*args)

        return run_or_fall_back

    def _built(self, choice: Choice, values: dict[Symbol, int], options: Options) -> Runner:
        if not isinstance(choice, Variant):
            return self._library(options)
        launch, variant = self._launch, as_built(choice, self._launch, options)
        kernel = variant.kernel
        pointers = ((k, kernel.parameters[k].pointer) for k, ref in enumerate(launch.tensors) if ref in launch.borrowed)
        checked = [k for k, pointer in pointers if pointer and pointer.aligned]

        @functools.cache
        def if_misaligned() -> Runner:
            if any(each.tensor in checked for each in variant.maps):  # TMA has no way to move single elements.
                return self._library(options)
            loose = tuple(_unaligned(p) if k in checked else p for k, p in enumerate(kernel.parameters))
            return self._runner_of(replace(variant, kernel=replace(kernel, parameters=loose)), values)

        explained = functools.partial(diagnosis.explained, launch, kernel)
        run = launch_function(launch, build(kernel, launch.device), variant, values, checked, if_misaligned, explained)
        if kernel.cluster > 1:
            run = self._unless_cluster_is_too_large(run, kernel)
        if not options.verify:
            return run
        verified = diagnosis.verified(launch, variant, values, run, self._fallback())
        # A misaligned call goes on to another build, and it is that one which a reproducer must hold.
        return lambda *args: (verified if buffers.are_aligned([args[k] for k in checked]) else run)(*args)
