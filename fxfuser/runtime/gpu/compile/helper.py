"""The script of the helper process, which imports the compilers once and forks the workers.

It is a new interpreter: it has no CUDA context or threads that a fork could break, and it never imports the user's
script, or torch. Its standard input is a socket to the user's process. Its arguments are the path of the package's
`__init__.py`, and then that process's `sys.path`.
"""

import gc
import importlib.util
import os
import signal
import socket
import sys
import traceback

_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
"""More than most compiles make. Nearly all of a compile's objects live until it ends."""


def import_package_without_backend(init_path: str) -> None:
    """Makes the package's modules importable without running its `__init__`.

    That registers the backend, and so imports torch, which takes longer than all that a worker needs.
    """
    spec = importlib.util.spec_from_file_location("fxfuser", init_path)
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)


def _serve() -> None:
    from fxfuser.runtime.gpu.compile import channel, pool

    client = channel.Channel(socket.socket(fileno=os.dup(sys.stdin.fileno())))
    os.dup2(sys.stdout.fileno(), sys.stdin.fileno())  # So that a worker has only one copy to close.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the user's process ignores it, exit statuses would be lost.
    try:
        from fxfuser.runtime.gpu.compile import pipeline

        pipeline.warm_up()
    except Exception:
        client.send(traceback.format_exc())
        return
    gc.freeze()  # Else each worker's collector would walk, and so copy, all that it inherits.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()
    client.send(None)  # No error: it is ready.
    pool.Pool(client).serve()


if __name__ == "__main__":
    gc.disable()  # Imports make no garbage.
    sys.path[:] = sys.argv[2:]
    import_package_without_backend(sys.argv[1])
    try:
        _serve()
    finally:  # Mostly because the user's process has ended. No worker may outlive it.
        os.killpg(os.getpid(), signal.SIGKILL)
