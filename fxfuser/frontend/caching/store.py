"""The program cache. Its entries lie in AOTAutograd's cache, and so travel in `save_cache_artifacts`.

Whatever goes wrong here is a miss, and never an error. A folder holds the entries of one graph, which differ in their
settings or in their guards.
"""

import contextlib
import logging
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxfuser.core.options import Options
from fxfuser.core.torch_internals import (
    ShapeGuards,
    cache_folder,
    count_cache_hit,
    is_cache_enabled,
    record_cache_artifact,
    write_cache_entry,
)
from fxfuser.core.warnings import warn_once
from fxfuser.frontend.arguments import held_tensors
from fxfuser.frontend.caching.keys import Key, Uncacheable, key_of
from fxfuser.frontend.compilation import Compilation
from fxfuser.frontend.fallbacks import Fallbacks
from fxfuser.runtime import saving

log = logging.getLogger(__name__)

MOST_ENTRIES_OF_A_GRAPH = 16
_PREFIX = "fxfuser-"
_IS_ARTIFACT = "is an artifact"


def entry_for(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> "Entry | None":
    """The place in the cache of Dynamo's graph, which must be compiling now. None if it has none."""
    try:
        if not is_cache_enabled():
            raise Uncacheable("torch's cache is switched off")
        if options.dump:
            raise Uncacheable("a dump shows each pass at work")
        return Entry(key_of(module, inputs, options), [tensor for _, tensor in held_tensors(module)])
    except Exception as error:
        log.info("the program cache is not used: %s", error, exc_info=not isinstance(error, Uncacheable))
        return None


def is_empty() -> bool:
    """Whether no program of any graph is cached."""
    return not any(cache_folder(_PREFIX).parent.glob(f"{_PREFIX}*"))


class Entry:
    """Loads a graph's compilation, and saves it again whenever its calls have added to it."""

    def __init__(self, key: Key, held: Sequence[torch.Tensor]) -> None:
        self._held = held
        self._key, self._name, self._header = key, _PREFIX + key.graph, key.machine | key.settings
        self._shapes, self._guards = ShapeGuards(), b""
        self._path: Path | None = None
        self._artifact: bytes | None = None
        self._lock = threading.Lock()

    def load(self, fallbacks: Fallbacks) -> Callable[..., Any] | None:
        """Returns the function of an entry that fits, and has Dynamo guard on all that this takes for granted."""
        reasons, refusal = [], None
        for path, data in self._files():
            try:
                header, content = saving.unsealed(data)
                if header.get(_IS_ARTIFACT):
                    refusal = refusal or saving.difference(header, self._key.machine)
                if difference := saving.difference(header, self._header):
                    raise saving.UnusableProgram(difference)
                return self._hit(path, content, fallbacks)
            except Warning:  # The caller has made it an error.
                raise
            except Exception as error:
                log.debug("%s is not used", path, exc_info=True)
                reasons.append(str(error))
        log.info("program cache miss: %s", "; ".join(dict.fromkeys(reasons)) or "this graph has no entry")
        if refusal:
            warn_once(UserWarning, f"fxfuser cannot use a program from load_cache_artifacts, and compiles: {refusal}")
        return None

    def _hit(self, path: Path, content: bytes, fallbacks: Fallbacks) -> Callable[..., Any]:
        guards, body = pickle.loads(content)
        if not self._shapes.hold(guards):
            raise saving.UnusableProgram("an entry's guards do not hold at these sizes")
        function = Compilation.unpickled(body, fallbacks, self.save).function(held=self._held)
        self._shapes.install(guards)
        self._path, self._guards = path, guards
        self._record(content)
        count_cache_hit()
        log.info("program cache hit: %s", path)
        return function

    def _files(self) -> Iterator[tuple[Path, bytes]]:
        """The entries of this graph. An entry only grows, so the largest comes first."""
        for path, status in sorted(self._listing(), key=lambda file: -file[1].st_size):
            if status.st_uid in (0, os.geteuid()) and not path.name.startswith("."):  # Else it is a draft, or not ours.
                with contextlib.suppress(OSError):  # Another process may have replaced it.
                    yield path, path.read_bytes()

    def _listing(self) -> list[tuple[Path, os.stat_result]]:
        files = []
        with contextlib.suppress(OSError):
            for path in cache_folder(self._name).iterdir():
                with contextlib.suppress(OSError):
                    files += [(path, path.stat())] if path.is_file() else []
        return files

    def close_guards(self, compilation: Compilation) -> None:
        """Takes note of the guards that compiling has added. Call this while the backend still runs."""
        try:
            self._guards = self._shapes.added()
        except TypeError as error:
            compilation.obstacle = str(error)

    def save(self, compilation: Compilation) -> None:
        """Writes the entry, in place of the one that this process loaded or last wrote."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return  # Constants cannot be read now. The next call tries again.
        with self._lock:
            try:
                content = pickle.dumps((self._guards, compilation.pickled(stands_alone=False)))
                self._record(content)
                path = write_cache_entry(self._name, saving.sealed(content, self._header))
            except Exception as error:
                log.info("the program is not cached: %s", error, exc_info=not isinstance(error, (TypeError, OSError)))
                return
            log.info("the program is cached: %s", path)
            newest_first = [file for file, status in sorted(self._listing(), key=lambda file: -file[1].st_mtime_ns)]
            for old in {self._path or path, *newest_first[MOST_ENTRIES_OF_A_GRAPH:]} - {path}:
                with contextlib.suppress(OSError):
                    old.unlink()
            self._path = path

    def _record(self, content: bytes) -> None:
        """Offers the entry to `save_cache_artifacts`. Its mark lets another machine say why it cannot use it."""
        artifact = saving.sealed(content, self._header | {_IS_ARTIFACT: True})
        record_cache_artifact(self._name, artifact, self._artifact)
        self._artifact = artifact
