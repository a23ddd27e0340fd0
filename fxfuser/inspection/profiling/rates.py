"""Measures what a GPU reaches on a large copy and on a large matmul."""

import contextlib
import functools
from collections.abc import Callable, Iterable

import torch

from fxfuser.core.torch_internals import no_autocast
from fxfuser.inspection.costs import Rates
from fxfuser.runtime.gpu.timing import median_times

_COPIED_BYTES = 256 << 20
_SIDE = 4096
_MULTIPLIED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def measure_rates(device: torch.device, dtypes: Iterable[torch.dtype | None]) -> Rates:
    """Measures the bandwidth, and the matmul rate in each of `dtypes`. A rate that finds no memory is left out."""
    bandwidth, operations = None, {}
    with contextlib.suppress(torch.OutOfMemoryError), no_autocast():
        for dtype in (dtype for dtype in {*dtypes} if dtype in _MULTIPLIED):
            # Zeros would take less power, and so run at a higher clock rate.
            matrix = torch.randn(_SIDE, _SIDE, dtype=dtype, device=device, generator=torch.Generator(device))
            operations[dtype] = 2 * _SIDE**3 / _microseconds(functools.partial(torch.mm, matrix, matrix), device)
        source = torch.ones(_COPIED_BYTES // 4, dtype=torch.int32, device=device)
        bandwidth = 2 * _COPIED_BYTES / _microseconds(source.neg, device)
    return Rates(bandwidth, operations)


def _microseconds(run: Callable[[], object], device: torch.device) -> float:
    return 1e3 * median_times([run], lambda: None, device)[0]
