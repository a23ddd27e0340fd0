"""Trains a gated MLP for one step under Lightning Thunder, then prints its trace and what the regions ran.

pip install ".[thunder]" && python examples/thunder_mlp.py
"""

import torch
import torch.nn.functional as F
from torch import nn

from fxfuser.thunder import explain, fxfuser_ex

import thunder


class GatedMLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


device = "cuda" if torch.cuda.is_available() else "cpu"
model, x = GatedMLP(64).to(device), torch.randn(32, 64, device=device)
compiled = thunder.jit(model, executors=[fxfuser_ex])

actual, expected = (torch.autograd.grad(run(x).square().mean(), [*model.parameters()]) for run in (compiled, model))
torch.testing.assert_close(actual, expected)
print(thunder.last_traces(compiled)[-1].python(print_depth=2), explain(compiled), sep="\n\n")
print("\nThe gradients match eager's.")
