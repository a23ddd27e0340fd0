"""Gets a kernel's cubin: from this process's memory, from the disk cache, from the workers, or by compiling it."""

import contextlib
import re
from collections.abc import Iterable

from cuda.bindings import nvjitlink
from tqdm import tqdm

from fxfuser.runtime.dtypes import DType
from fxfuser.runtime.gpu import cache, workers
from fxfuser.runtime.kernel import Kernel, KernelBuildError, Parameter
from fxfuser.runtime.primitives import Number

Capability = tuple[int, int]

OLDEST_CAPABILITY = (8, 0)
_SECONDS_WITHOUT_A_BAR = 3
# Of one multiprocessor. Some GPUs hold more threads, but none that is supported holds fewer.
_REGISTERS, _RESIDENT_THREADS = 1 << 16, 1536
_HARMLESS_SPILL = 8
"""In bytes, where the other choice is no limit at all."""

_cubins: dict[tuple[Kernel, Capability], bytes] = {}


def compile_cubin(kernel: Kernel, capability: Capability) -> bytes:
    """A cubin loads on any driver of its CUDA major version; PTX needs one as new as NVVM."""
    # Numba takes a second to import, and a warm cache does not need it.
    from fxfuser.runtime.gpu.numba_binding import compile_ptx

    if capability < OLDEST_CAPABILITY:
        raise KernelBuildError(f"fxfuser needs compute capability 8.0 or later, and this GPU has {capability}")
    ptx = compile_ptx(kernel, capability)
    for limit in kernel.register_limits:
        blocks = min(_REGISTERS // (limit * kernel.threads), _RESIDENT_THREADS // kernel.threads)
        cubin, log = _assemble(ptx.replace(".maxntid", f".minnctapersm {blocks}\n.maxntid", 1), kernel, capability)
        spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
        if spilled <= _HARMLESS_SPILL * (limit == kernel.register_limits[-1]):
            return cubin
    return _assemble(ptx, kernel, capability)[0]


def _assemble(ptx: str, kernel: Kernel, capability: Capability) -> tuple[bytes, str]:
    """The cubin, and the assembler's report on it."""
    linker = nvjitlink.create(2, [f"-arch=sm_{capability[0]}{capability[1]}", "-Xptxas=-v"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx), kernel.name)
        nvjitlink.complete(linker)
        cubin, log = bytearray(nvjitlink.get_linked_cubin_size(linker)), bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        nvjitlink.get_info_log(linker, log)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise KernelBuildError(f"{error}: {log.decode(errors='replace').strip(chr(0))}") from error
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin), log.decode(errors="replace")


def warm_up() -> None:
    """Numba spends a second on the first kernel of a process."""
    source = "def first(n):\n    for k in range(n):\n        block_id() + k // 2\n"
    compile_cubin(Kernel("first", source, (Parameter("n", Number(DType.i32)),), 32), OLDEST_CAPABILITY)


def _is_ready(kernel: Kernel, capability: Capability) -> bool:
    if (kernel, capability) not in _cubins and (cubin := cache.load(kernel, capability)):
        _cubins[kernel, capability] = cubin
    return (kernel, capability) in _cubins


def _keep(kernel: Kernel, capability: Capability, cubin: bytes) -> None:
    _cubins[kernel, capability] = cubin
    cache.store(kernel, capability, cubin)


def cubin_of(kernel: Kernel, capability: Capability) -> bytes:
    if not _is_ready(kernel, capability):
        _keep(kernel, capability, compile_cubin(kernel, capability))
    return _cubins[kernel, capability]


def compile_together(kernels: Iterable[Kernel], capability: Capability) -> None:
    """Has the workers compile what is missing. The rest is compiled here, and a failure is left for `cubin_of`."""
    missing = [kernel for kernel in dict.fromkeys(kernels) if not _is_ready(kernel, capability)]
    missing.sort(key=lambda kernel: -len(kernel.source))  # The slowest must not start last.
    results = workers.run(compile_cubin, [(kernel, capability) for kernel in missing])
    options = {"unit": "kernel", "delay": _SECONDS_WITHOUT_A_BAR, "leave": False, "disable": None}
    for position, cubin in tqdm(results, "fxfuser compiles", len(missing), **options) if missing else ():
        _keep(missing[position], capability, cubin)
    for kernel in missing:
        with contextlib.suppress(Exception):
            cubin_of(kernel, capability)
