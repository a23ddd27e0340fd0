"""Gets a kernel's cubin: from this process's memory, from the disk cache, from the workers, or by compiling it."""

import contextlib
import logging
from collections.abc import Iterable

from tqdm import tqdm

from fxfuser.language.kernel import Kernel, KernelBuildError, MissingRequirement
from fxfuser.language.target import Capability
from fxfuser.runtime.gpu.compile import cache, requirements, workers
from fxfuser.runtime.gpu.compile.pipeline import Compiled, compile_kernel

log = logging.getLogger(__name__)

_SECONDS_WITHOUT_A_BAR = 3

_cubins: dict[tuple[Kernel, Capability], bytes] = {}
_failures: dict[tuple[Kernel, Capability], str] = {}
"""Why each kernel that failed did not compile. The layers of a model share kernels, and each would try again."""
_jobs: dict[tuple[Kernel, Capability], workers.Job] = {}
"""The compiles that were given to the workers, and whose outcomes are not yet kept."""


def compile_cubin(kernel: Kernel, capability: Capability) -> bytes:
    """Compiles a kernel in this process, without reading or filling any cache."""
    return compile_kernel(kernel, capability).cubin


def remember(kernel: Kernel, capability: Capability, cubin: bytes) -> None:
    """Takes a cubin from a saved program."""
    _cubins.setdefault((kernel, capability), cubin)


def _is_ready(kernel: Kernel, capability: Capability) -> bool:
    """Whether the cubin is in memory, after a look in the disk cache if it was not."""
    if (kernel, capability) not in _cubins and (cubin := cache.load(kernel, capability)):
        log.info("%s for sm_%d%d: cache hit", kernel.name, *capability)
        _cubins[kernel, capability] = cubin
    return (kernel, capability) in _cubins


def _keep(kernel: Kernel, capability: Capability, compiled: Compiled, where: str) -> None:
    usage = f"{compiled.registers} registers, {compiled.spilled_bytes} bytes spilled"
    log.info("%s for sm_%d%d: compiled %s in %.2f s, %s", kernel.name, *capability, where, compiled.seconds, usage)
    _cubins[kernel, capability] = compiled.cubin
    cache.store(kernel, capability, compiled.cubin)


def _compile_here(kernel: Kernel, capability: Capability) -> Compiled:
    try:
        with requirements.diagnosing(capability, compile_kernel):
            return compile_kernel(kernel, capability)
    except Exception as error:  # Numba's errors have no common class.
        if isinstance(error, MissingRequirement) or requirements.is_shortage(error):
            raise
        cause = str(error) if isinstance(error, KernelBuildError) else f"{type(error).__name__}: {error}"
        raise KernelBuildError(_failures.setdefault((kernel, capability), cause)) from error


def cubin_of(kernel: Kernel, capability: Capability) -> bytes:
    """The kernel's cubin. Unless it is cached, or a worker delivers it, it is compiled in this process.

    Raises `KernelBuildError` if the kernel does not compile, and `MissingRequirement` if none would.
    """
    _wait_for([kernel], capability)
    if not _is_ready(kernel, capability):
        if (kernel, capability) in _failures:
            raise KernelBuildError(_failures[kernel, capability])
        _keep(kernel, capability, _compile_here(kernel, capability), "in this process")
    return _cubins[kernel, capability]


def start_compiling(kernels: Iterable[Kernel], capability: Capability) -> list[Kernel]:
    """Gives the kernels that are not cached to the workers, and returns those at once."""
    untried = (kernel for kernel in dict.fromkeys(kernels) if (kernel, capability) not in _failures)
    missing = [kernel for kernel in untried if (kernel, capability) in _jobs or not _is_ready(kernel, capability)]
    with contextlib.suppress(MissingRequirement):  # `cubin_of` meets it again.
        requirements.refuse_known(capability)
        for kernel in (kernel for kernel in missing if (kernel, capability) not in _jobs):
            workers.start()
            _jobs[kernel, capability] = workers.submit(compile_kernel, kernel, capability, cost=len(kernel.source))
    return missing


def compile_together(kernels: Iterable[Kernel], capability: Capability) -> None:
    """Compiles the kernels that are not cached, side by side in the workers.

    What the workers do not deliver is compiled here. Nothing is raised for a failure until `cubin_of` asks for it.
    """
    missing = start_compiling(kernels, capability)
    _wait_for(missing, capability)
    for kernel in missing:
        try:
            cubin_of(kernel, capability)
        except (KernelBuildError, OSError, MemoryError, RecursionError):
            log.debug("%s did not compile", kernel.name, exc_info=True)


def _wait_for(kernels: Iterable[Kernel], capability: Capability) -> None:
    """Waits for those of `kernels` that the workers have, and keeps their outcomes."""
    owed = {job: kernel for kernel in kernels if (job := _jobs.get((kernel, capability)))}
    if not owed:
        return
    options = {"unit": "kernel", "delay": _SECONDS_WITHOUT_A_BAR, "leave": False, "disable": None}
    for job in tqdm(workers.as_completed(owed), desc="fxfuser compiles", total=len(owed), **options):
        kernel = owed[job]
        if job.harm:
            _failures[kernel, capability] = f"The worker that compiled {kernel.name} {job.harm}."
        elif job.outcome and job.outcome.kind == "returned":
            _keep(kernel, capability, job.outcome.value, "in a worker")
        _jobs.pop((kernel, capability), None)
