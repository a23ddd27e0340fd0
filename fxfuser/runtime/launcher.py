"""Builds a launch's kernels for its device, and falls back to PyTorch if that fails."""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxfuser.runtime import buffers
from fxfuser.runtime.emulator import EmulatedKernel
from fxfuser.runtime.kernel import Kernel, KernelBuildError, Parameter, Variant
from fxfuser.runtime.primitives import VECTOR_BYTES, TableType
from fxfuser.runtime.program import Launch
from fxfuser.sizes import Symbol, evaluate

Runner = Callable[[Sequence[Any]], object]
# Takes the number of blocks, the tensors, and the numbers.
Built = Callable[[int, Sequence[Any], Sequence[Any]], None]

_REMEMBERED_SIZES = 4096


class EmulatorWarning(UserWarning):
    """CPU tensors are running in the emulator."""


class FallbackWarning(UserWarning):
    """Ops that should have been in a kernel run in PyTorch."""


@functools.cache
def warn_once(category: type[Warning], message: str) -> None:
    warnings.warn_explicit(message, category, "fxfuser", 0)  # No line of the user's is at fault.


@functools.cache
def build(kernel: Kernel, device: torch.device) -> Built:
    if device.type == "cuda":
        # The emulator needs none of the CUDA libraries.
        from fxfuser.runtime.gpu.driver import LoadedKernel

        return LoadedKernel(kernel, device.index)
    warn_once(EmulatorWarning, "fxfuser runs CPU tensors in its emulator, which is for checking and not for speed")
    return EmulatedKernel(kernel)


def compile_ahead(launches: Sequence[Launch]) -> None:
    """Compiles, side by side, the kernels of a call at the traced sizes. That is the call that comes next."""
    by_device: dict[torch.device, list[Kernel]] = defaultdict(list)
    for launch in (launch for launch in launches if launch.device.type == "cuda"):
        with contextlib.suppress(Exception):  # Its launcher meets the same failure, and reports it.
            is_traced = all(symbol.name.startswith("s") for symbol in launch.symbols)  # Sizes from data have no hint.
            if is_traced and (variant := launch.choose({symbol: symbol.hint for symbol in launch.symbols})):
                by_device[launch.device].append(variant.kernel)
    for device, kernels in by_device.items():
        with contextlib.suppress(Exception):
            from fxfuser.runtime.gpu.cubins import compile_together

            compile_together(kernels, torch.cuda.get_device_capability(device))


def _unaligned(parameter: Parameter) -> Parameter:
    assert parameter.pointer is not None
    pointer = replace(parameter.pointer, aligned=False)
    return replace(
        parameter, type=replace(parameter.type, entry=pointer) if isinstance(parameter.type, TableType) else pointer
    )


def _is_misaligned(argument: torch.Tensor | list[torch.Tensor]) -> bool:
    if isinstance(argument, list):
        return any(tensor.data_ptr() % VECTOR_BYTES for tensor in argument)
    return argument.data_ptr() % VECTOR_BYTES != 0


class Launcher:
    """Runs one launch. A kernel with known sizes is built at once, and any other when a call first needs it."""

    def __init__(self, launch: Launch, strict: bool, make_fallback: Callable[[], Runner]) -> None:
        self._launch, self._strict, self._fallback = launch, strict, functools.cache(make_fallback)
        first = len(launch.tensors) + len(launch.numbers)
        self._symbols = slice(first, first + len(launch.symbols))
        self._latest: tuple[int, ...] | None = None
        self.failure: str | None = None
        """Why the ops run in PyTorch, if they do."""
        self._runner = functools.lru_cache(_REMEMBERED_SIZES)(self._bind)
        if not launch.symbols:
            self._runner(())

    @property
    def latest_values(self) -> dict[Symbol, int] | None:
        return None if self._latest is None else dict(zip(self._launch.symbols, self._latest, strict=True))

    def __call__(self, *args: Any) -> None:
        self._latest = sizes = args[self._symbols]
        self._runner(sizes)(args)

    def _bind(self, sizes: tuple[int, ...], is_aligned: bool = True) -> Runner:
        launch = self._launch
        values, name = dict(zip(launch.symbols, sizes, strict=True)), "a kernel"
        try:
            if (variant := launch.choose(values)) is None:
                return self._fallback()
            name, parameters = variant.kernel.name, variant.kernel.parameters
            pointers = ((k, parameters[k].pointer) for k, ref in enumerate(launch.tensors) if ref in launch.borrowed)
            checked = [k for k, pointer in pointers if pointer and pointer.aligned]
            if not is_aligned:
                parameters = tuple(_unaligned(p) if k in checked else p for k, p in enumerate(parameters))
            run = self._with_arguments(
                build(replace(variant.kernel, parameters=parameters), launch.device), variant, values
            )
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
            if self._strict:
                raise KernelBuildError(f"fxfuser could not build {name}: {self.failure}") from error
            warn_once(FallbackWarning, f"fxfuser could not build a kernel, so its ops run in PyTorch. {self.failure}")
            return self._fallback()
        if not (is_aligned and checked):
            return run

        def run_if_aligned(args: Sequence[Any]) -> object:
            for k in checked:
                if _is_misaligned(args[k]):
                    return self._runner(sizes, False)(args)
            return run(args)

        return run_if_aligned

    def _with_arguments(self, built: Built, variant: Variant, values: dict[Symbol, int]) -> Runner:
        launch, blocks = self._launch, evaluate(variant.blocks, values)
        count, device = len(launch.tensors), launch.device
        sizes = [size if isinstance(size, tuple) else evaluate(size, values) for size in variant.sizes]
        scratch = [(s.is_tickets, evaluate(s.length, values), s.dtype.torch) for s in variant.scratch]
        first_number = count + len(scratch)
        numbers = variant.kernel.parameters[first_number : first_number + len(launch.numbers)]
        converters = [(k, float if p.type.dtype.is_float else int) for k, p in enumerate(numbers, count)]  # type: ignore[union-attr]
        if not scratch and not converters:
            return lambda args: built(blocks, args[:count], sizes)

        def run(args: Sequence[Any]) -> None:
            spare = (
                buffers.tickets(length, k, device) if is_tickets else torch.empty(length, dtype=dtype, device=device)
                for k, (is_tickets, length, dtype) in enumerate(scratch)
            )
            built(blocks, [*args[:count], *spare], [*(convert(args[k]) for k, convert in converters), *sizes])

        return run
