"""The program cache, switched on and watched."""

import contextlib
import logging
import os
from pathlib import Path
from unittest import mock

import torch
from torch.compiler._cache import CacheArtifactManager

from fxfuser.core.warnings import warn_once
from fxfuser.frontend import aot
from fxfuser.runtime import launcher

from support import observe


class Cache(logging.Handler):
    """What has happened since the last `restart`."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.planned, self.built, self.messages = Path(folder), [], [], []

    def emit(self, record):
        self.messages.append(record.getMessage())

    def restart(self):
        """Forgets the compiled code, as a new process would."""
        torch.compiler.reset()
        warn_once.cache_clear()
        for history in (self.planned, self.built, self.messages):
            history.clear()

    @property
    def entries(self):
        return sorted(self.folder.glob("aotautograd/fxfuser-*/[!.]*"))

    @property
    def has_hit(self):
        """Whether each graph came from the cache, with no planning."""
        return not self.planned and any(message.startswith("program cache hit") for message in self.messages)

    def check(self, fn, *calls, tolerance=None, **settings):
        """After a restart, holds `fn` to eager at each of `calls`, in our kernels. Returns `has_hit`."""
        self.restart()
        compiled = torch.compile(fn, backend="fxfuser", **{"dynamic": False, **settings})
        for args in calls:
            torch.testing.assert_close(observe(compiled, args), observe(fn, args), **tolerance or {})
        assert self.built
        return self.has_hit


@contextlib.contextmanager
def program_cache(folder):
    cache, logger = Cache(folder), logging.getLogger("fxfuser.frontend.caching")
    compile_graph, build = aot.compile_graph, launcher.build

    def planning(module, options, role, *others):
        cache.planned.append(role)
        return compile_graph(module, options, role, *others)

    with (
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder)),
        mock.patch("torch._functorch._aot_autograd.autograd_cache.should_use_local_autograd_cache", _is_on),
        CacheArtifactManager.with_fresh_cache(),
        mock.patch.object(aot, "compile_graph", planning),
        mock.patch.object(
            launcher, "build", lambda kernel, device: cache.built.append(kernel) or build(kernel, device)
        ),
    ):
        logger.addHandler(cache)
        logger.setLevel(logging.INFO)
        try:
            yield cache
        finally:
            logger.setLevel(logging.NOTSET)
            logger.removeHandler(cache)


def _is_on():
    """On a rank, the variable with which conftest.py switches the cache off would override any setting."""
    return not torch.compiler.config.force_disable_caches
