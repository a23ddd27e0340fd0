"""Estimates a kernel's time on a `Target` from its schedules, with no GPU and without building the kernel.

    estimate(lowered.schedules, target).microseconds

`benchmarks/kernels.py` prints the estimates beside measured times. The constants in this folder come from there.
"""

from fxfuser.lowering.timing.model import Estimate, estimate

__all__ = ["Estimate", "estimate"]
