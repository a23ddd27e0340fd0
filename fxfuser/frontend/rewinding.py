"""Puts back what a call has changed, so that the same call can be made again."""

import contextlib
import functools
import operator
import random
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from fxfuser.compiler import CompiledGraph
from fxfuser.core.torch_internals import (
    OpOverload,
    arguments_by_name,
    buffers_of,
    has_storage,
    mutated_arguments,
    no_dispatch_modes,
    tree_leaves,
)
from fxfuser.frontend.outside_graphs import EagerOpsMode
from fxfuser.runtime.cudagraphs.replay import Runner

# Batch norm updates these, although its schema does not say so.
_STATISTICS = ("running_mean", "running_var")
# An optimizer's state is rewound as tensors are: it must not be made anew at each call.
_OPAQUE = (type, ModuleType, FunctionType, torch.Tensor, torch.optim.Optimizer)

_Copies = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]


class Rewinder(EagerOpsMode):
    """Saves the random state and the containers among `arguments`, and while it is on, each tensor before its update.

    The copies lie in the host's memory, so they add nothing to a GPU's peak.
    """

    def __init__(self, arguments: Iterable[Any]) -> None:
        super().__init__()
        self._is_saving = False
        self._storages = _Copies()
        self._gradients: dict[int, tuple[weakref.ref[torch.Tensor], torch.Tensor | None]] = {}
        self._generators: dict[torch.Generator, torch.Tensor] = {}
        self._undo: list[Callable[[], object]] = [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state()),
        ]
        if torch.cuda.is_available():
            self._undo.append(functools.partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
        self._save_generator(torch.default_generator)
        self._containers = [(container, _content(container)) for container in _containers(arguments)]

    def __enter__(self) -> Any:
        self._is_saving = True
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._is_saving = False
        super().__exit__(*error)

    def saving_updates(self, run: Runner, graph: CompiledGraph) -> Runner:
        """Wraps a graph's runner. Its kernels write raw memory, which no dispatch mode sees."""
        plan = graph.plan.graph
        updated = [k for k, node in enumerate(plan.arguments) if node in plan.updated]

        def save_and_run(arguments: list[Any]) -> Any:
            if not self._is_saving:
                return run(arguments)
            with no_dispatch_modes():  # Or this mode would save the graph's own buffers, and the copies too.
                self._save(arguments, [arguments[k] for k in updated])
                return run(arguments)

        return save_and_run

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, OpOverload):
            given = arguments_by_name(op, args, kwargs or {})
            self._save(given, [given.get(name) for name in (*mutated_arguments(op), *_STATISTICS)])
        return op(*args, **kwargs or {})

    def _save(self, read: Any, updated: Any) -> None:
        for value in tree_leaves(read):
            if isinstance(value, torch.Generator):
                self._save_generator(value)
            elif isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad:
                known = self._gradients.get(id(value))
                if known is None or known[0]() is not value:
                    self._gradients[id(value)] = weakref.ref(value), value.grad
        for tensor in (part for value in tree_leaves(updated) for part in _plain_tensors(value)):
            if (storage := tensor.untyped_storage()) not in self._storages:
                self._storages[storage] = _on_host(storage)

    def _save_generator(self, generator: torch.Generator) -> None:
        if generator not in self._generators:
            self._generators[generator] = generator.get_state()

    @contextlib.contextmanager
    def keeping_tensors(self) -> Iterator[None]:
        """On leaving, gives the updated tensors the values that they have now.

        A later call may not do what the first did: SGD makes its momentum in one step, and uses it in the next.
        """
        now = _Copies({storage: _on_host(storage) for storage in [*self._storages]})
        try:
            yield
        finally:
            _restore({**self._storages, **now})

    def rewind(self) -> None:
        _restore({**self._storages})
        for reference, gradient in self._gradients.values():
            if (leaf := reference()) is not None:
                leaf.grad = gradient
        for generator, state in self._generators.items():
            generator.set_state(state)
        for container, content in self._containers:
            now = _content(container)
            if len(now) == len(content) and all(map(operator.is_, now, content)):
                continue
            container.clear()
            if isinstance(container, list):
                container.extend(content)
            else:
                container.update(zip(content[::2], content[1::2], strict=True))
        for undo in self._undo:
            undo()


def _on_host(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)


def _restore(copies: dict[torch.UntypedStorage, torch.UntypedStorage]) -> None:
    for storage, saved in copies.items():
        if storage.nbytes() == saved.nbytes():  # FSDP frees a storage that it has filled.
            storage.copy_(saved)


def _plain_tensors(value: Any) -> list[torch.Tensor]:
    """The tensors that hold the memory of `value`, which may be a subclass such as a DTensor."""
    if hasattr(value, "__tensor_flatten__"):
        return [part for name in value.__tensor_flatten__()[0] for part in _plain_tensors(getattr(value, name))]
    return [value] if isinstance(value, torch.Tensor) and has_storage(value) and not value.is_meta else []


def _content(container: list[Any] | dict[Any, Any]) -> list[Any]:
    """The items of a list, or the keys and values of a dict in turn."""
    return [each for pair in container.items() for each in pair] if isinstance(container, dict) else [*container]


def _containers(roots: Iterable[Any]) -> list[Any]:
    """The lists, dicts and attributes that can be reached from `roots`, such as those of a cache that grows.

    Of a module, only the buffers count: Dynamo keeps its own state among the attributes.
    """
    found, seen, pending = [], set[int](), [*roots]
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, _OPAQUE):
            continue
        seen.add(id(value))
        if isinstance(value, torch.nn.Module):
            pending += map(buffers_of, value.modules())
        elif isinstance(value, (list, tuple, dict)):
            found += [] if isinstance(value, tuple) else [value]
            pending += value.values() if isinstance(value, dict) else value
        elif type(attributes := getattr(value, "__dict__", None)) is dict:
            pending.append(attributes)
    return found
