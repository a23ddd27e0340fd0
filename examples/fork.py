"""A view that feeds both a returned alias and more compute is cloned, so one kernel is enough.

python examples/fork.py [plan.html]
"""

import sys

import torch

import fxfuser


def fork(x):
    wave = x.sin()
    shared = wave.view(10, 6)
    return wave, shared.t(), shared.cos()


report = fxfuser.explain(fork, torch.randn(6, 10, device="cuda" if torch.cuda.is_available() else "cpu"))
print(report, report.kernels[0].source, sep="\n\n")
if len(sys.argv) > 1:
    report.save(sys.argv[1])
