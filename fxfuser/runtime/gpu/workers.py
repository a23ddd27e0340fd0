"""Runs compiles side by side. Numba holds a global lock, so that takes processes.

One helper process imports the compilers, and forks a worker for each core when it is given jobs. It is a new
interpreter: it has no CUDA context or threads that a fork could break, and it never imports the user's script.
"""

import atexit
import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

_MOST_WORKERS = 16
_HELPER = "import sys; sys.path[:] = sys.argv[1:]; from fxfuser.runtime.gpu.workers import serve; serve()"

# By the process that started it, since a forked child must not talk to its parent's.
_helpers: dict[int, subprocess.Popen[bytes]] = {}
_lock = threading.RLock()


def _cores() -> int:
    return min(_MOST_WORKERS, len(os.sched_getaffinity(0)))


def start() -> None:
    """Returns at once. The helper takes some seconds to get ready, which tracing a large graph hides."""
    with _lock, contextlib.suppress(OSError):
        if os.getpid() not in _helpers and _cores() > 1:
            command = [sys.executable, "-W", "ignore", "-c", _HELPER, *map(str, sys.path)]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            _helpers[os.getpid()] = subprocess.Popen(command, start_new_session=True, **pipes)


@atexit.register
def stop() -> None:
    if helper := _helpers.pop(os.getpid(), None):
        with contextlib.suppress(OSError), helper:
            os.killpg(helper.pid, signal.SIGKILL)


def run(function: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
    """The position and result of each job that succeeds, as they finish. With no helper started, none does."""
    with _lock:
        helper, owed = _helpers.get(os.getpid()), len(jobs)
        if helper is None or helper.stdin is None or helper.stdout is None:
            return
        try:
            pickle.dump((function, jobs), helper.stdin)
            helper.stdin.flush()
            while owed:
                position, result = pickle.load(helper.stdout)
                owed -= 1
                if result is not None:
                    yield position, result
        except (OSError, EOFError, pickle.UnpicklingError):
            pass
        finally:
            if owed:  # It died, or we were interrupted. Its late answers must not pass for those of the next jobs.
                stop()


def serve() -> None:
    """The helper's main loop. It ends when the pipe from its parent closes."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    import fxfuser.runtime.gpu.numba_binding  # noqa: F401  (once, and not in each worker)

    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, jobs = pickle.load(sys.stdin.buffer)
        # A worker closes its copy of the pipe, or the parent would not notice if this process died.
        with ProcessPoolExecutor(min(len(jobs), _cores()), multiprocessing.get_context("fork"), answers.close) as pool:
            futures = {pool.submit(function, *job): position for position, job in enumerate(jobs)}
            for future in as_completed(futures):
                pickle.dump((futures[future], None if future.exception() else future.result()), answers)
                answers.flush()
