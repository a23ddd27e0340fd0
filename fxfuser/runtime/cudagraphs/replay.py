"""Chooses, at each call, between replaying a recording, making one, and running the program."""

import contextlib
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from fxfuser.core.torch_internals import is_lazy, lie_at
from fxfuser.core.warnings import ModeWarning, warn_once
from fxfuser.runtime.cudagraphs.recording import Captured, Recording, ReplayPlan

log = logging.getLogger(__name__)

Runner = Callable[[list[Any]], Any]

MOST_RECORDINGS = 32
_SHARE_OF_MEMORY = 16
_IDLE_CALLS = 256
"""A recording makes room only after so many calls without it, or shapes that take turns would evict one another."""
_REMEMBERED_CALLS = 256
_MOST_SURPRISES = 3
"""After so many recordings have been lost to an argument that moved, all loose arguments are copied."""
_FLOATS_THAT_CHANGE = 3

# Recordings share memory, so no thread may replay between another's replay and the copying of its results.
_lock = threading.RLock()
_pauses: list[None] = []


@contextlib.contextmanager
def replays_paused() -> Iterator[None]:
    """Has the programs of all threads run plainly, so that their steps can be watched."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def recorder_on(device: torch.device) -> Any:
    from fxfuser.runtime.cudagraphs.capture import recorder  # The emulator needs none of the CUDA libraries.

    return recorder(device.index)


def say_why_not_replayed(reason: str) -> None:
    warn_once(ModeWarning, f"fxfuser runs a graph without CUDA graphs: {reason}")


def _unboxed(number: Any) -> Any:
    return number.item() if isinstance(number, torch.Tensor) else number


class Replayer:
    """Runs a program through CUDA graphs.

    Each kind of call runs plainly once, which builds its kernels and the libraries' handles, and is recorded next time.
    """

    def __init__(self, run: Runner, plan: ReplayPlan, checks_bounds: bool) -> None:
        self._run, self._plan, self._recorder = run, plan, recorder_on(plan.device)
        self._checks_bounds = checks_bounds and plan.device.type == "cuda"
        self._recordings: dict[Hashable, list[Recording]] = {}
        self._seen: dict[Hashable, list[int]] = {}
        """For a kind of call and a thread, where the loose arguments last lay."""
        self._steady = [*plan.steady]
        self._last_addresses: tuple[list[int | None], tuple[int, ...]] = [], ()
        """Where the steady arguments last lay: by position among all, and alone."""
        self._lends = plan.first_saved < len(plan.aliases)
        # To record a forward graph again would move its saved tensors, and so waste the backward's recording too.
        self._moving = set(plan.loose if self._lends else ())
        self._floats: set[tuple[str, ...]] = set()
        self._budget = self._recorder.total_bytes // _SHARE_OF_MEMORY
        self._calls = self._surprises = self._shared_bytes = 0
        self._has_failed = False

    def __call__(self, arguments: list[Any]) -> Any:
        if self._has_failed or _pauses:
            return self._run(arguments)
        if self._recorder.is_capturing():
            say_why_not_replayed("its caller is capturing one")
            return self._run(arguments)
        # As text, -0.0 differs from 0.0 and NaN equals NaN.
        floats = tuple([repr(_unboxed(arguments[k])) for k in self._plan.floats])
        kind = self._kind_of(arguments), floats
        if self._plan.check:
            self._plan.check(arguments)
        with _lock:
            self._calls += 1
            if recording := self._free_recording(kind, arguments) or self._new_recording(kind, arguments):
                recording.last_call = self._calls
                results = recording.replay(arguments)
                if self._checks_bounds:
                    self._raise_bad_access()
                return results
        addresses = [arguments[k].data_ptr() for k in self._plan.loose]
        results = self._run(arguments)
        with _lock:
            self._seen[kind, threading.get_ident()] = addresses
            is_full = len(self._seen) > _REMEMBERED_CALLS
            if is_full:
                del self._seen[next(iter(self._seen))]
            if len(self._floats) < _FLOATS_THAT_CHANGE:
                self._floats.add(floats)
        if len(self._floats) == _FLOATS_THAT_CHANGE:
            say_why_not_replayed("it takes a float that changes, and only values that come again are replayed")
        elif is_full:
            say_why_not_replayed("its sizes, its integers or the addresses of what it updates keep changing")
        return results

    def _raise_bad_access(self) -> None:
        from fxfuser.runtime.gpu.checked_launch import raise_bad_access_of_graphs

        raise_bad_access_of_graphs(self._plan.device.index)

    def _kind_of(self, arguments: Sequence[Any]) -> Hashable:
        """Returns all that a recording takes for granted, but for floats and the addresses of loose arguments."""
        plan, (by_position, addresses) = self._plan, self._last_addresses
        if not by_position or not lie_at(arguments, by_position, self._steady):  # One call for all the weights.
            addresses = tuple([arguments[k].data_ptr() for k in plan.steady])
            known = dict(zip(plan.steady, addresses, strict=True))
            self._last_addresses = [*map(known.get, range(len(arguments)))], addresses
        kind = [self._recorder.current_stream(), addresses]
        for k in plan.integers:
            kind.append(arguments[k])
        for k in plan.unguarded:
            kind += arguments[k].shape, arguments[k].stride(), arguments[k].dtype, is_lazy(arguments[k])
        for k in plan.addressed:
            kind.append(arguments[k].storage_offset())
        return tuple(kind)

    def _free_recording(self, kind: Hashable, arguments: Sequence[Any]) -> Recording | None:
        for recording in self._recordings.get(kind, ())[:]:
            if moved := recording.moved(arguments):
                self._surprises += not self._moving.issuperset(moved)
                self._moving.update(moved if self._surprises < _MOST_SURPRISES else self._plan.loose)
                self._drop(kind, recording)
            elif not recording.is_lent:
                return recording
        return None

    def _drop(self, kind: Hashable, recording: Recording) -> None:
        self._recordings[kind].remove(recording)
        if not self._recordings[kind]:
            del self._recordings[kind]

    def _make_room(self) -> bool:
        held = [(kind, recording) for kind, recordings in self._recordings.items() for recording in recordings]
        held.sort(key=lambda entry: -entry[1].last_call)
        while len(held) >= MOST_RECORDINGS or sum(recording.bytes for _, recording in held) > self._budget:
            if self._calls - held[-1][1].last_call < _IDLE_CALLS:
                return False
            self._drop(*held.pop())
        return True

    def _new_recording(self, kind: Hashable, arguments: Sequence[Any]) -> Recording | None:
        plan, before = self._plan, self._seen.get((kind, threading.get_ident()))
        if before is None:
            return None
        self._moving.update(k for k, old in zip(plan.loose, before, strict=True) if arguments[k].data_ptr() != old)
        if not self._make_room():
            say_why_not_replayed("it has as many recordings as it may keep, and none of them serves this call")
            return None
        # What is lent must lie where no other recording writes. And a shared pool never shrinks.
        shares = not self._lends and self._shared_bytes <= self._budget

        def capture(taken: list[Any]) -> tuple[Captured, Sequence[Any]]:
            captured, results = self._recorder.capture(self._run, taken, shares)
            self._shared_bytes += captured.bytes if shares else 0
            return captured, results

        try:
            recording = Recording(plan, arguments, self._moving, capture)
        except Exception as error:
            log.info("capturing a CUDA graph failed", exc_info=True)
            failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        else:
            log.info("recorded a CUDA graph that holds %d bytes", recording.bytes)
            self._recordings.setdefault(kind, []).append(recording)
            return recording
        self._has_failed = True
        self._recordings.clear()
        say_why_not_replayed(f"its capture failed with {failure}")
        return None
