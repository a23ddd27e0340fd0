"""The compiled function that `aot_compile` saves. It loads and runs with no compiler, and with no cache."""

import functools
from collections.abc import Callable
from typing import Any

from torch import fx

from fxfuser.core.torch_internals import SerializableCallable
from fxfuser.frontend.arguments import held_tensors
from fxfuser.frontend.caching.keys import gpus_of
from fxfuser.frontend.compilation import Compilation
from fxfuser.frontend.fallbacks import CannotShip, Fallbacks
from fxfuser.frontend.subgraphs import restore_eager_calls
from fxfuser.runtime import saving


class ShippedFunction(SerializableCallable):
    """Torch saves this beside its own guards. A saved file names this class and its module, so neither may change."""

    def __init__(self, run: Callable[..., Any], save: Callable[[], bytes]) -> None:
        self._run, self._save = run, save

    def __call__(self, *args: Any) -> Any:
        return self._run(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "ShippedFunction") -> Any:
        return _CheckedWhenRead(fn._save())

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "ShippedFunction":
        eager, content = saving.loads(data)
        return cls(Compilation.unpickled(content, _SavedFallbacks(eager)).function(), lambda: data)


class _CheckedWhenRead:
    """Is read back as its bytes. They are refused at once, since torch's own parts could fail first, and obscurely."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return checked, (self._data,)


def checked(data: bytes) -> bytes:
    """Raises `UnusableProgram`, or returns `data`. A saved file names this function too."""
    saving.usable(data)
    return data


class Shipment:
    """Makes a `ShippedFunction` of Dynamo's graph. Start it before any pass has changed that."""

    def __init__(self, module: fx.GraphModule) -> None:
        if held := held_tensors(module):
            reason = f"its graph holds the tensor {held[0][0]} itself, as that of an optimizer's step does"
            raise CannotShip(f"fxfuser cannot compile this function ahead of time, since {reason}")
        self._gpus = gpus_of(module)
        self._eager: bytes | str
        try:
            self._eager = saving.pickled(module)
        except TypeError as error:
            self._eager = str(error.__cause__)

    def of(self, run: Callable[..., Any], compilation: Compilation) -> ShippedFunction:
        return ShippedFunction(
            run, lambda: saving.dumps((self._eager, compilation.pickled(stands_alone=True)), self._gpus)
        )


class _SavedFallbacks(Fallbacks):
    """Loads Dynamo's graph only for a call that must run in PyTorch. A string says why that graph was not saved."""

    def __init__(self, eager: bytes | str) -> None:
        self._eager, self._listener = eager, None

    @functools.cached_property
    def _eager_module(self) -> fx.GraphModule:
        module = saving.unpickled(self._eager)  # type: ignore[arg-type]
        restore_eager_calls(module)
        return module

    def call(self, reason: str, args: tuple[Any, ...]) -> Any:
        if isinstance(self._eager, str):
            raise RuntimeError(
                f"This call must run in PyTorch, as {reason}. But fxfuser could not save its graph: {self._eager}"
            )
        return super().call(reason, args)
