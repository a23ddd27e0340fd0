"""Compiles one kernel: Numba and NVVM turn its source into PTX, and nvJitLink assembles that into a cubin.

This is what a worker runs, so nothing that it imports may import torch.
"""

import re
import time
from typing import NamedTuple

from cuda.bindings import nvjitlink

from fxfuser.language.kernel import REGISTERS_OF_A_MULTIPROCESSOR, Kernel, KernelBuildError
from fxfuser.language.target import OLDEST_CAPABILITY, Capability
from fxfuser.runtime.gpu.compile.toolchain import TRIVIAL_KERNEL, through_nvvm

# The threads of one multiprocessor. Some GPUs hold more, but none that is supported holds fewer.
_RESIDENT_THREADS = 1536
_HARMLESS_SPILL = 8
"""The bytes that may spill under a kernel's last register limit, where the other choice is no limit at all."""


class Compiled(NamedTuple):
    """A cubin, the registers and spilled bytes of each of its threads, and the time that compiling it took."""

    cubin: bytes
    registers: int
    spilled_bytes: int
    seconds: float


def compile_kernel(kernel: Kernel, capability: Capability) -> Compiled:
    """Compiles a kernel to a cubin, under the lowest of its register limits that needs no spills.

    A cubin loads on any driver of its CUDA major version, where PTX needs one as new as NVVM.
    """
    start = time.perf_counter()
    # Numba takes a second to import, and a warm cache does not need it.
    from fxfuser.runtime.gpu.compile.numba_binding import compile_ptx

    def assembled(ptx: str) -> Compiled:
        cubin, report = assemble(ptx, kernel, capability)
        # Without a GPU to load the cubin on, the assembler's report is the only source of these numbers.
        registers = max(map(int, re.findall(r"(\d+) registers", report)), default=0)
        spilled_bytes = sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))
        return Compiled(cubin, registers, spilled_bytes, time.perf_counter() - start)

    ptx = compile_ptx(kernel, capability)
    for limit in kernel.register_limits:
        blocks = min(REGISTERS_OF_A_MULTIPROCESSOR // (limit * kernel.threads), _RESIDENT_THREADS // kernel.threads)
        compiled = assembled(ptx.replace(".maxntid", f".minnctapersm {blocks}\n.maxntid", 1))
        if compiled.spilled_bytes <= (_HARMLESS_SPILL if limit == kernel.register_limits[-1] else 0):
            return compiled
    return assembled(ptx)


def assemble(ptx: str, kernel: Kernel, capability: Capability) -> tuple[bytes, str]:
    """The cubin of `ptx`, and the assembler's report on it."""
    # A hit in nvJitLink's own cache comes with no report, which would read as no spills.
    options, architecture = ["-Xptxas=-v", "-no-cache"], "{}{}".format(*capability)
    kind, data = nvjitlink.InputType.PTX, ptx.encode()
    if kernel.has_warpgroups:
        options, architecture = [*options, "-lto"], f"{architecture}a"
        kind, data = nvjitlink.InputType.LTOIR, _as_whole_program(ptx, architecture)
    linker = nvjitlink.create(len(options) + 1, [f"-arch=sm_{architecture}", *options])
    try:
        nvjitlink.add_data(linker, kind, data, len(data), kernel.name)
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


def _as_whole_program(ptx: str, architecture: str) -> bytes:
    """Wraps `ptx` as the inline assembly of an LTO module, which nvJitLink assembles as a whole program.

    It assembles plain PTX as one unit of several. `ptxas` then ignores `setmaxnreg`, and may serialise `wgmma`.
    """
    body = re.sub(r'["\\\n]', lambda found: f"\\{ord(found[0]):02X}", ptx.partition(".address_size 64")[2])
    return through_nvvm(f'module asm "{body}"\n', "-gen-lto", f"-arch=compute_{architecture}")


def warm_up() -> None:
    """Compiles a trivial kernel, since Numba spends a second on the first of a process."""
    compile_kernel(TRIVIAL_KERNEL, OLDEST_CAPABILITY)
