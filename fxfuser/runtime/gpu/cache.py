"""Cubins, and the winners of tuning, on disk. Whatever goes wrong here is a miss, and never an error."""

import contextlib
import functools
import hashlib
import os
import tempfile
from importlib import metadata
from pathlib import Path

from cuda.bindings import nvjitlink

MOST_BYTES = 1 << 30
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_TOOLS = ("numba-cuda", "llvmlite", "nvidia-nvvm", "nvidia-cuda-nvcc-cu12")


def _folder() -> Path:
    """Raises `OSError` if others could plant code there."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("FXFUSER_CACHE_DIR") or Path(home, "fxfuser")) / f"cubins-{os.getuid()}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{folder} is not private")
    return folder


@functools.cache
def _toolchain() -> bytes:
    """All that decides a cubin, besides its kernel and its GPU: the primitives' code, and the compilers."""
    runtime, digest = Path(__file__).parents[1], hashlib.sha256(repr(nvjitlink.version()).encode())
    for path in [runtime / "dtypes.py", runtime / "primitives.py", *sorted(runtime.glob("gpu/*.py"))]:
        digest.update(path.read_bytes())
    for tool in _TOOLS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            digest.update(f"{tool} {metadata.version(tool)}".encode())
    return digest.digest()


def _path(key: object, capability: tuple[int, int]) -> Path:
    return _folder() / f"{hashlib.sha256(_toolchain() + repr((key, capability)).encode()).hexdigest()}.entry"


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def load(key: object, capability: tuple[int, int]) -> bytes | None:
    """`key` is a kernel, or any other value whose `repr` says all that the entry depends on."""
    try:
        path = _path(key, capability)
        contents = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # The entries that were used longest ago go first.
    data = contents[_CHECKSUM_BYTES:]
    return data if contents[:_CHECKSUM_BYTES] == _checksum(path, data) else None


def store(key: object, capability: tuple[int, int], data: bytes) -> None:
    with contextlib.suppress(OSError):
        path = _path(key, capability)
        _make_room(path.parent)
        descriptor, draft = tempfile.mkstemp(".entry", "draft-", path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(path, data) + data)
            os.replace(draft, path)  # Readers see all of an entry, or none of it.
        finally:
            Path(draft).unlink(missing_ok=True)


@functools.cache
def _make_room(folder: Path) -> None:
    """Once in each process that adds to the cache."""
    entries = []
    for path in folder.glob("*.entry"):
        with contextlib.suppress(OSError):
            entries.append((path.stat(), path))
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
