"""Runs jobs in forked workers as they arrive, and gives a second try to one whose worker dies or hangs.

Each worker has a channel of its own, so that one which dies in the middle of an answer holds up no other. The pools of
the standard library and of Pebble share one: see "Why the pool is our own" in docs/compiling.md.
"""

import contextlib
import multiprocessing
import pickle
import signal
import socket
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any, Literal, NamedTuple, NoReturn

from fxfuser.runtime.gpu.compile.channel import Channel

_SECONDS_BETWEEN_REPORTS = 0.5
_SECONDS_TO_DIE = 5
_TRIES = 2


class Request(NamedTuple):
    """A job, as the user's process sends it. That sends None to ask for the outcomes so far."""

    number: int
    call: bytes
    """The pickle of a function and its arguments."""
    cost: int
    """The costliest of the waiting jobs starts first."""
    seconds: float
    """Its time limit."""
    cores: int
    """How many the user's process and its workers have between them."""
    mishaps: tuple[str, ...] = ()
    """In words, what became of the workers that have tried it."""
    runs_alone: bool = False


class Outcome(NamedTuple):
    """How one try of a job ended."""

    number: int
    kind: Literal["returned", "raised", "died", "hung"]
    value: Any
    """The job's result, or its traceback."""
    mishaps: tuple[str, ...] = ()


def _work(channel: Channel, others: Sequence[Channel]) -> None:
    for other in others:  # While a copy of an end is open, nobody notices that its owner has died.
        other.close()
    while True:
        request = channel.receive()
        try:
            function, arguments = pickle.loads(request.call)
            channel.send(Outcome(request.number, "returned", function(*arguments), request.mishaps))
        except Exception:
            channel.send(Outcome(request.number, "raised", traceback.format_exc(), request.mishaps))


class _Worker:
    def __init__(self, others: Sequence[Channel]) -> None:
        self.channel, theirs = map(Channel, socket.socketpair())
        arguments = (theirs, [self.channel, *others])
        self._process = multiprocessing.get_context("fork").Process(target=_work, args=arguments)
        with contextlib.closing(theirs):
            self._process.start()

    def begin(self, request: Request) -> None:
        self.request, self._seconds = request, 0.0
        with contextlib.suppress(OSError):  # `outcome` finds it dead, or hung.
            self.channel.send(request, _SECONDS_TO_DIE)

    def outcome(self, seconds_passed: float) -> Outcome | None:
        """How the job ended, or None while it runs. A worker that is past its time limit is killed."""
        self._seconds += seconds_passed
        number, limit, earlier = self.request.number, self.request.seconds, self.request.mishaps
        try:
            return self.channel.receive(0)
        except EOFError:
            self.end()
            return Outcome(number, "died", None, (*earlier, _death(self._process.exitcode)))
        except TimeoutError:
            if self._seconds < limit:
                return None
            self.end()
            return Outcome(number, "hung", None, (*earlier, f"did not finish in {limit:g} seconds"))

    def end(self) -> None:
        self._process.kill()
        self._process.join(_SECONDS_TO_DIE)
        self.channel.close()


def _death(status: int | None) -> str:
    if status is None or status >= 0:
        return f"exited with status {status}"
    name = {known.value: known.name for known in signal.Signals}.get(-status, f"signal {-status}")
    hint = " (the system may be out of memory)" if -status == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"


class Pool:
    """Serves the user's process. It keeps outcomes until they are asked for, so that process needs no thread."""

    def __init__(self, client: Channel) -> None:
        self._client, self._is_asked = client, False
        self._waiting, self._ended = list[Request](), list[Outcome]()
        self._busy, self._idle = list[_Worker](), list[_Worker]()

    def serve(self) -> NoReturn:
        """Raises `EOFError` when the user's process has ended."""
        while True:
            self._start_jobs()
            start, channels = time.monotonic(), [self._client, *(worker.channel for worker in self._busy)]
            is_quiet = not (self._busy or self._is_asked)
            wait([channel.fileno() for channel in channels], None if is_quiet else _SECONDS_BETWEEN_REPORTS)
            # A longer wait means that we were suspended, and most likely the workers too.
            passed = min(time.monotonic() - start, _SECONDS_BETWEEN_REPORTS)
            self._read_requests()
            self._end_jobs(passed)
            if self._is_asked and (self._ended or passed == _SECONDS_BETWEEN_REPORTS):
                self._client.send(self._ended)  # An empty list shows that this process lives.
                self._ended, self._is_asked = [], False

    def _read_requests(self) -> None:
        with contextlib.suppress(TimeoutError):
            while True:
                if request := self._client.receive(0):
                    self._waiting.append(request)
                else:
                    self._is_asked = True

    def _has_room_for(self, request: Request) -> bool:
        if request.runs_alone or any(worker.request.runs_alone for worker in self._busy):
            return not self._busy
        # Until it waits for us, the user's process needs a core to go on planning.
        return len(self._busy) < max(1, request.cores if self._is_asked else request.cores - 1)

    def _start_jobs(self) -> None:
        self._waiting.sort(key=lambda request: (request.runs_alone, -request.cost))
        while self._waiting and self._has_room_for(self._waiting[0]):
            try:
                worker = self._idle.pop() if self._idle else _Worker([self._client, *(w.channel for w in self._busy)])
            except OSError:  # The system allows no more processes.
                if not self._busy:
                    raise
                break
            worker.begin(self._waiting.pop(0))
            self._busy.append(worker)
        while self._idle and not self._busy:
            self._idle.pop().end()

    def _end_jobs(self, seconds_passed: float) -> None:
        for worker in [*self._busy]:
            if not (outcome := worker.outcome(seconds_passed)):
                continue
            self._busy.remove(worker)
            if outcome.kind in ("returned", "raised"):
                self._idle.append(worker)
            elif len(outcome.mishaps) < _TRIES:
                # After a death it runs alone, as the workers together may have run out of memory.
                again = worker.request._replace(mishaps=outcome.mishaps, runs_alone=outcome.kind == "died")
                self._waiting.append(again)
                continue
            self._ended.append(outcome)
