"""The disk cache of cubins and autotuning results. Whatever goes wrong here is a miss, and never an error."""

import contextlib
import functools
import hashlib
import logging
import os
import stat
import tempfile
import time
from importlib import metadata, resources
from pathlib import Path

from fxfuser.runtime.gpu.compile import toolchain

log = logging.getLogger(__name__)

MOST_BYTES = 1 << 30
_EVICTIONS_PER_FILL = 64
_BLOCK_BYTES = 4096
_DRAFT = "draft-"
_SECONDS_OF_A_DRAFT = 3600
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_TOOLS = ("numba", "numba-cuda", "llvmlite", *toolchain.NVVM.packages.values())
_PACKAGE = Path(str(resources.files("fxfuser")))
_SOURCE_FOLDERS = ("language", "runtime/gpu")
"""The folders of the package whose code, subfolders included, decides a kernel's cubin."""

_room: dict[Path, int] = {}
"""The bytes that this process may add to a folder before it evicts entries there again."""


def folder() -> Path:
    """This user's folder in the cache, which is made if need be.

    Raises `OSError` if it cannot be made, or if others could plant code there.
    """
    root = os.environ.get("FXFUSER_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fxfuser")
    try:
        path = Path(root, f"cubins-{os.geteuid()}").expanduser()
    except RuntimeError as error:
        raise FileNotFoundError(f"there is no home folder for {root}") from error
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_ours_alone(path.stat()):
        raise PermissionError(f"{path} is not private")
    return path


def is_empty() -> bool:
    """Raises `OSError` as `folder` does."""
    with os.scandir(folder()) as entries:
        return not any(entries)


def _is_ours_alone(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _sources() -> list[Path]:
    return sorted(path for name in _SOURCE_FOLDERS for path in (_PACKAGE / name).rglob("*.py"))


@functools.cache
def _toolchain() -> bytes:
    """A digest of all that decides a cubin, besides its kernel and its GPU: the primitives' code, and the compilers."""
    digest = hashlib.sha256()
    try:
        digest.update(str(toolchain.nvjitlink_release()).encode())
    except Exception:  # The compile that follows the miss says what is missing.
        log.debug("nvJitLink's release is unknown", exc_info=True)
    for path in _sources():
        digest.update(path.read_bytes())
    for tool in _TOOLS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            digest.update(f"{tool} {metadata.version(tool)}".encode())
    return digest.digest()


def _path(key: object, capability: tuple[int, int]) -> Path:
    return folder() / f"{hashlib.sha256(_toolchain() + repr((key, capability)).encode()).hexdigest()}.entry"


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _open_entry(path: str, flags: int) -> int:
    """Opens a file without following a link out of the private folder, or waiting for a FIFO's writer."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def load(key: object, capability: tuple[int, int]) -> bytes | None:
    """The bytes that are stored under `key`, or None.

    `key` is a kernel, or any other value whose `repr` says all that the entry depends on.
    """
    try:
        path = _path(key, capability)
        with open(path, "rb", opener=_open_entry) as file:
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) and _is_ours_alone(status) and status.st_size <= MOST_BYTES):
                return None
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
            with contextlib.suppress(OSError):
                os.utime(file.fileno())  # The entries that were used longest ago go first.
    except OSError as error:
        log.debug("no entry was read: %s", error)
        return None
    return data if checksum == _checksum(path, data) else None


def store(key: object, capability: tuple[int, int], data: bytes) -> None:
    """Stores bytes under `key`, unless the cache cannot be written. An entry appears whole or not at all."""
    size = _on_disk(_CHECKSUM_BYTES + len(data))
    if size > MOST_BYTES:
        return
    try:
        path = _path(key, capability)
        if size > _room.get(path.parent, 0):
            room = max(size, MOST_BYTES // _EVICTIONS_PER_FILL)
            _evict(path.parent, MOST_BYTES - room)
            _room[path.parent] = room
        _room[path.parent] -= size
        descriptor, draft = tempfile.mkstemp(prefix=_DRAFT, dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(path, data) + data)
            with contextlib.suppress(OSError):
                path.rmdir()  # A file can replace anything but a folder.
            os.replace(draft, path)  # Readers see all of an entry, or none of it.
        except BaseException:
            os.unlink(draft)
            raise
    except OSError as error:
        log.info("no entry was stored: %s", error)


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _evict(where: Path, most_bytes: int) -> None:
    """Drops the drafts of writers that were killed, and then the entries used longest ago."""
    total, entries = 0, []
    for path in where.iterdir():
        with contextlib.suppress(OSError):  # Another process may be evicting too.
            status = path.lstat()
            if path.name.startswith(_DRAFT):
                if time.time() - status.st_mtime > _SECONDS_OF_A_DRAFT:
                    path.unlink()
                else:  # Its writer may be at work.
                    total += _on_disk(status.st_size)
            elif path.suffix == ".entry":
                entries.append((status.st_mtime_ns, _on_disk(status.st_size), path))
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > most_bytes:
            with contextlib.suppress(OSError):
                path.unlink()
