"""Runs compiles side by side. Numba holds a global lock, so that takes processes.

One helper process imports the compilers, and forks a worker for each core when it is given jobs. It is a new
interpreter: it has no CUDA context or threads that a fork could break, and it never imports the user's script,
or torch.
"""

import atexit
import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

_MOST_WORKERS = 16
_TORCH_NAMES = (
    "dtype",
    "bool",
    "bfloat16",
    *(f"{k}{bits}" for k in ("uint", "int", "float") for bits in (8, 16, 32, 64)),
)

# By the process that started it, since a forked child must not talk to its parent's.
_helpers: dict[int, subprocess.Popen[bytes]] = {}
_lock = threading.RLock()


def _cores() -> int:
    return min(_MOST_WORKERS, len(os.sched_getaffinity(0)))


def start() -> None:
    """Returns at once. The helper takes about two seconds to get ready, which tracing a large graph hides."""
    with _lock, contextlib.suppress(OSError):
        if os.getpid() not in _helpers and _cores() > 1:
            command = [sys.executable, "-W", "ignore", "-P", __file__, *map(str, sys.path)]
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


def _get_ready() -> None:
    """Does once what each worker would do first. Importing torch would take longer than all the rest."""
    package, torch = types.ModuleType("fxfuser"), types.ModuleType("torch")
    package.__path__ = [str(Path(__file__).parents[2])]  # Its `__init__` imports the whole backend.
    # The compilers only pass torch's dtypes along, so their names will do.
    vars(torch).update({name: name for name in _TORCH_NAMES})
    sys.modules.update(fxfuser=package, torch=torch)
    from fxfuser.runtime.gpu.cubins import warm_up

    warm_up()
    gc.freeze()  # Else each worker's collector would walk, and so copy, all that it inherits.


def _serve() -> None:
    """The helper's main loop. It ends when the pipe from its parent closes."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    _get_ready()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, jobs = pickle.load(sys.stdin.buffer)
        # A worker closes its copy of the pipe, or the parent would not notice if this process died.
        with ProcessPoolExecutor(min(len(jobs), _cores()), multiprocessing.get_context("fork"), answers.close) as pool:
            futures = {pool.submit(function, *job): position for position, job in enumerate(jobs)}
            for future in as_completed(futures):
                pickle.dump((futures[future], None if future.exception() else future.result()), answers)
                answers.flush()


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    _serve()
