"""Gathers what running a program has made, its cubins and its tuning results, so that they can be saved with it."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping

import torch

from fxfuser.core.options import Options
from fxfuser.language.kernel import Kernel, KernelBuildError, Variant
from fxfuser.runtime import tuning
from fxfuser.runtime.building import compile_side_by_side
from fxfuser.runtime.dispatch import Binary
from fxfuser.runtime.launcher import as_built
from fxfuser.runtime.program import Program, launches_of

Products = Mapping[Hashable, bytes | tuning.TuningResult]
"""By what a `Dispatcher` has noted: a `Binary`, or the key of a tuning result."""


def gathered(used: Collection[Hashable], must_compile: bool) -> Products:
    """The cubins and tuning results of `used`. A kernel that does not compile is left out, unless it `must_compile`."""
    found: dict[Hashable, bytes | tuning.TuningResult] = {**tuning.results_of(used)}
    by_device: dict[torch.device, list[Kernel]] = defaultdict(list)
    for binary in (item for item in used if isinstance(item, Binary)):
        by_device[binary.device].append(binary.kernel)
    for device, kernels in by_device.items():
        from fxfuser.runtime.gpu.compile.cubins import cubin_of  # The emulator needs none of the CUDA libraries.

        compile_side_by_side(kernels, device)
        for kernel in kernels:
            with contextlib.suppress(*() if must_compile else (KernelBuildError,)):
                found[Binary(kernel, device)] = cubin_of(kernel, torch.cuda.get_device_capability(device))
    return found


def restore(products: Products) -> None:
    """Makes saved cubins and tuning results known to this process, which then need not compile or time anything."""
    for key, product in products.items():
        if isinstance(product, tuning.TuningResult):
            tuning.remember(key, product)
        elif isinstance(key, Binary):
            from fxfuser.runtime.gpu.compile import cubins

            cubins.remember(key.kernel, torch.cuda.get_device_capability(key.device), product)


def binaries_of(program: Program, options: Options) -> Iterator[Binary]:
    """Yields each kernel that `program` can pick on a GPU when it has no hook, those of its library routes included."""
    for launch in (launch for launch in launches_of(program) if launch.device.type == "cuda"):
        needs_general = launch.general and (launch.symbols or not launch.specializations)
        for each in (*launch.specializations, *([launch.general] if launch.general and needs_general else ())):
            if isinstance(each.choice, Variant):
                yield Binary(as_built(each.choice, launch, options).kernel, launch.device)
        if launch.library:
            yield from binaries_of(launch.library, options)
