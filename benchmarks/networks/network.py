"""What a network is, how it is registered, and what one step of it does."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import nn

NETWORKS = {}
GROUPS = defaultdict(list)


@dataclasses.dataclass
class Network:
    fn: Callable
    args: tuple
    module: nn.Module = dataclasses.field(default_factory=nn.Module)
    """Holds the parameters and buffers that `fn` reads."""
    trains: bool = False
    """Then `fn` gives a loss, and a step is the forward and the backward."""
    autocast: bool = False
    mode: str | None = None

    @property
    def dtype(self):
        """The dtype that most of the work is in."""
        first = next(t for t in (*self.module.parameters(), *self.args) if t.is_floating_point())
        return torch.bfloat16 if self.autocast else first.dtype

    def step(self, run):
        """Calls `run`, which is `fn` or its compiled form."""
        self.module.zero_grad()
        autocast = torch.autocast(self.args[0].device.type, torch.bfloat16, self.autocast)
        with torch.set_grad_enabled(self.trains), autocast:
            result = run(*self.args)
        if self.trains:
            result.backward()
        return result.detach()

    def observe(self, run):
        """All that a step on copies of the arguments leaves behind, by name."""
        copy = dataclasses.replace(self, args=tuple(arg.clone() for arg in self.args))
        tensors = {"result": copy.step(run).clone()} | {f"argument {k}": arg for k, arg in enumerate(copy.args)}
        tensors |= {name: p.grad for name, p in self.module.named_parameters() if p.grad is not None}
        self.module.zero_grad()
        return tensors

    def widened(self):
        """Turns 16-bit work into float32 and float32 work into float64, in place."""
        dtype = torch.float32 if self.dtype.itemsize < 4 else torch.float64
        self.args = tuple(arg.to(dtype) if arg.is_floating_point() else arg for arg in self.args)
        self.module.to(dtype)
        self.autocast = False
        return self


def network(group, name=None):
    """Registers a function that builds a `Network`. It takes `n`, where `n(full, tiny=2)` picks a size."""

    def register(builder):
        NETWORKS[name or builder.__name__] = builder
        GROUPS[group].append(name or builder.__name__)
        return builder

    return register


def build(name, device, tiny=False):
    """The same network at each call. A tiny one can run in the emulator."""
    torch.manual_seed(0)
    with torch.device(device):
        built = NETWORKS[name](lambda full, least=2: least if tiny else full)
    # Fresh norms and biases are ones and zeros, which would hide a kernel that ignored them.
    for parameter in (parameter for parameter in built.module.parameters() if parameter.dim() == 1):
        parameter.data += 0.02 * torch.randn_like(parameter)
    return built
