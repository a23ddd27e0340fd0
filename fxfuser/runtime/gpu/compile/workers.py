"""Runs compiles side by side. Numba holds a global lock, so that takes processes.

This is the part in the user's process. It starts `helper.py`, gives it jobs, and collects their outcomes.
"""

import atexit
import contextlib
import itertools
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from fxfuser.runtime.gpu.compile.channel import Channel
from fxfuser.runtime.gpu.compile.pool import Outcome, Request

log = logging.getLogger(__name__)

_MOST_WORKERS = 16
_MOST_LOSSES_IN_A_ROW = 2
_SECONDS_FOR_A_JOB = 120
_SECONDS_TO_START = 60
_SECONDS_OF_SILENCE = 20

_numbers = itertools.count()


class Job:
    """A call that a worker makes."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], cost: int) -> None:
        self.number, self.call, self.cost = next(_numbers), (function, arguments), cost
        self.outcome: Outcome | None = None
        """None until it has been collected, and for good if no helper took the job."""

    @property
    def harm(self) -> str | None:
        """What it did to its workers, if it is not safe to run in this process."""
        is_harmful = self.outcome and self.outcome.kind in ("died", "hung")
        return ", and a second ".join(self.outcome.mishaps) if self.outcome and is_harmful else None


class _Helper:
    """The helper process, and this process's channel to it."""

    def __init__(self) -> None:
        script, package = Path(__file__).with_name("helper.py"), resources.files("fxfuser") / "__init__.py"
        command = [sys.executable, "-W", "ignore", "-P", *map(str, (script, package, *sys.path))]
        self.channel, theirs = map(Channel, socket.socketpair())
        with contextlib.closing(theirs):
            streams: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            # In its own session it gets no Ctrl-C, and one signal reaches it and all its workers.
            self.process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True, **streams)
        self._is_ready = False
        self.owed: dict[int, Job] = {}

    def send(self, job: Job) -> None:
        """Like `collect`, this raises `OSError` or `EOFError` if the helper has died or stopped."""
        if job.number not in self.owed:
            request = Request(job.number, pickle.dumps(job.call), job.cost, _SECONDS_FOR_A_JOB, _cores())
            self.owed[job.number] = job
            self.channel.send(request, _SECONDS_OF_SILENCE if self._is_ready else _SECONDS_TO_START)

    def collect(self) -> bool:
        """Waits a moment for jobs to end, and fills in their outcomes. Returns whether there were any."""
        if not self._is_ready:
            if traceback := self.channel.receive(_SECONDS_TO_START):
                raise ChildProcessError(f"the helper could not start:\n{traceback}")
            self._is_ready = True
        self.channel.send(None, _SECONDS_OF_SILENCE)
        outcomes = self.channel.receive(_SECONDS_OF_SILENCE)
        for outcome in outcomes:
            self.owed.pop(outcome.number).outcome = outcome
            for mishap in outcome.mishaps:
                log.info("a worker of job %d %s", outcome.number, mishap)
            if outcome.kind == "raised":
                log.debug("job %d raised an error in its worker:\n%s", outcome.number, outcome.value)
        return bool(outcomes)

    def kill(self) -> None:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired), contextlib.closing(self.channel):
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait(_SECONDS_OF_SILENCE)


# By the process that started it, since a forked child must not talk to its parent's.
_helpers: dict[int, _Helper] = {}
_losses_in_a_row = 0
_lock = threading.RLock()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # The thread that held it is not in this process.
    for helper in _helpers.values():
        helper.channel.close()  # Else the helper would outlive our parent.


os.register_at_fork(after_in_child=_after_fork)


def _cores() -> int:
    """How many workers this process may use.

    The ranks of a host compile at the same time, so each gets its share of the cores that their launcher has.
    """
    ours, ranks = os.sched_getaffinity(0), os.environ.get("LOCAL_WORLD_SIZE", "")
    share = len(ours)
    if ranks.isdecimal() and int(ranks) > 1:
        with contextlib.suppress(OSError):  # A rank that is bound to some cores would underrate the host.
            share = len(ours | os.sched_getaffinity(os.getppid()))
        share //= int(ranks)
    return max(1, min(_MOST_WORKERS, len(ours), share))


def start() -> None:
    """Starts the helper, unless there is one, and returns at once.

    It takes over a second to get ready, which tracing a large graph hides.
    """
    if os.getpid() in _helpers:  # Another thread may hold the lock while it waits.
        return
    with _lock:
        if os.getpid() not in _helpers and _cores() > 1 and _losses_in_a_row < _MOST_LOSSES_IN_A_ROW:
            try:
                _helpers[os.getpid()] = _Helper()
            except OSError as error:
                log.info("no helper could be started: %s", error)


@atexit.register
def stop() -> None:
    """Kills this process's helper and its workers."""
    if helper := _helpers.pop(os.getpid(), None):
        helper.kill()


def submit(function: Callable[..., Any], *arguments: Any, cost: int = 0) -> Job:
    """Has a worker call `function`, if there is a helper, and returns at once."""
    job = Job(function, arguments, cost)
    with _talking() as helper:
        if helper:
            helper.send(job)
    return job


def as_completed(jobs: Collection[Job]) -> Iterator[Job]:
    """Yields each job when it has ended, or when no helper is left to run it."""
    global _losses_in_a_row
    while jobs:
        with _talking() as helper:
            if helper and not any(job.outcome for job in jobs):
                for job in jobs:  # The helper that first got it may be gone.
                    helper.send(job)
                if helper.collect():
                    _losses_in_a_row = 0
        ended = [job for job in jobs if job.outcome or not helper]
        jobs = [job for job in jobs if job not in ended]
        yield from ended


@contextlib.contextmanager
def _talking() -> Iterator[_Helper | None]:
    """Gives this process's helper to one thread, and replaces it if it is lost meanwhile."""
    global _losses_in_a_row
    with _lock:
        helper = _helpers.get(os.getpid())
        try:
            yield helper
        except (OSError, EOFError) as error:
            if _helpers.get(os.getpid()) is helper:  # Else another thread has stopped it, as this process exits.
                log.info("the helper is lost (%s: %s)", type(error).__name__, error)
                _losses_in_a_row += 1
                stop()
                start()
        except BaseException:  # Ctrl-C, mostly. It may have cut a message short.
            stop()
            raise
