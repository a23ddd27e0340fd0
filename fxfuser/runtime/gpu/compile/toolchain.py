"""Probes of the CUDA libraries that this process loads: their releases, and a kernel that any should compile.

Each function raises if its library does not load.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from fxfuser.language.dtypes import DType
from fxfuser.language.kernel import Kernel, Parameter
from fxfuser.language.primitives import Number

TRIVIAL_KERNEL = Kernel(
    "first",
    "def first(n):\n    for k in range(n):\n        block_id() + k // 2\n",
    (Parameter("n", Number(DType.i32)),),
    32,
)

# NVVM 12.6 refuses the short form of this, which leaves out LLVM's defaults.
_DATA_LAYOUT = (
    "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64"
    "-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
)
_EMPTY_MODULE = f"""
target triple = "nvptx64-nvidia-cuda"
target datalayout = "{_DATA_LAYOUT}"
!nvvmir.version = !{{!0}}
!0 = !{{i32 %d, i32 %d}}
"""


class Release(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


def through_nvvm(text: str = "", *options: str) -> bytes:
    """What NVVM makes of a module that holds only `text`."""
    from cuda.bindings import nvvm

    module, program = (_EMPTY_MODULE % nvvm.ir_version()[:2] + text).encode(), nvvm.create_program()
    try:
        nvvm.add_module_to_program(program, module, len(module), "module")
        nvvm.compile_program(program, len(options), options)
        result = bytearray(nvvm.get_compiled_result_size(program))
        nvvm.get_compiled_result(program, result)
    finally:
        nvvm.destroy_program(program)
    return bytes(result)


def nvvm_release() -> Release:
    """Reads NVVM's release from the header of the PTX that it writes, the only place where it gives it."""
    return Release(*map(int, re.findall(rb"release (\d+)\.(\d+)", through_nvvm())[0]))


def nvjitlink_release() -> Release:
    from cuda.bindings import nvjitlink

    return Release(*nvjitlink.version())


def nvrtc_release() -> Release:
    from cuda.bindings import nvrtc

    return Release(*nvrtc.nvrtcVersion()[1:])


def driver_release() -> Release:
    """The newest CUDA that the driver was made for."""
    from cuda.bindings import driver

    status, number = driver.cuDriverGetVersion()
    if status or not number:
        raise RuntimeError(f"the driver gives no version ({status.name})")
    return Release(number // 1000, number % 1000 // 10)


class Library(NamedTuple):
    name: str
    release: Callable[[], Release]
    packages: dict[int, str]
    """The pip package that holds it, by CUDA's major version."""


NVVM = Library("NVVM", nvvm_release, {12: "nvidia-cuda-nvcc-cu12", 13: "nvidia-nvvm"})
NVJITLINK = Library("nvJitLink", nvjitlink_release, {12: "nvidia-nvjitlink-cu12", 13: "nvidia-nvjitlink"})
# numba-cuda asks it which GPUs exist.
NVRTC = Library("NVRTC", nvrtc_release, {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"})
LIBRARIES = (NVVM, NVJITLINK, NVRTC)
