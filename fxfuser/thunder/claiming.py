"""Decides whether to claim a Thunder symbol, by planning it alone."""

import logging
from collections.abc import Hashable
from typing import NamedTuple

import torch

from fxfuser.compiler import plan_graph
from fxfuser.core.options import Options
from fxfuser.core.torch_internals import new_fake_mode
from fxfuser.decompositions import decompositions
from fxfuser.language.kernel import KernelBuildError
from fxfuser.thunder.aten_symbols import is_aten_symbol
from fxfuser.thunder.subtrace import Subtrace, empty_like, fits, is_one_torch_call
from fxfuser.thunder.tracing import DryRun, as_aot_autograd_traces, functional_graph

from thunder.core import dtypes
from thunder.core.devices import Device
from thunder.core.prims import OpTags
from thunder.core.proxies import NumberProxy, Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol, has_tags

log = logging.getLogger(__name__)

# The types of argument that `repr` describes fully, so that a signature can tell two values apart.
_CONSTANTS = (
    *(bool, int, float, str, type, type(None), type(...), dtypes.dtype, Device),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Claim(NamedTuple):
    """What a claimed symbol does to its arguments."""

    updated: tuple[int, ...]
    """The positions, among the symbol's distinct proxy arguments, of those that it updates in place."""
    viewed: tuple[int | None, ...]
    """For each result, the position of the argument that it is a view of, if arguments are contiguous."""
    is_pointwise: bool

    @property
    def is_view(self) -> bool:
        return not self.updated and None not in self.viewed


_claims: dict[Hashable, Claim | None] = {}


def claim_of(bsym: BoundSymbol, options: Options) -> Claim | None:
    """Returns the claim on `bsym`, or None unless it is one torch call whose plan leaves nothing to PyTorch."""
    if not (_is_plain(bsym) and (is_aten_symbol(bsym.sym) or is_one_torch_call(bsym))):
        return None
    subtrace = Subtrace.of_one(bsym)
    key = subtrace.signature, options, torch.are_deterministic_algorithms_enabled()
    if key not in _claims:
        try:
            _claims[key] = _examine(subtrace, options)
        except KernelBuildError:
            raise
        except Exception:  # Any op may run here. Its sizes come from data, or it is invalid and PyTorch will raise.
            log.debug("%s cannot be traced alone", bsym.sym.name, exc_info=True)
            _claims[key] = None
        log.info("%s is %s", bsym.sym.name, "claimed" if _claims[key] else "left to other executors")
    return _claims[key]


def _is_plain(bsym: BoundSymbol) -> bool:
    """Whether no other executor has `bsym`, and it takes only plain tensors, numbers and constants.

    Subclasses of `TensorProxy` stand for DTensors and the like.
    """
    return (
        (bsym.sym.executor is None or is_aten_symbol(bsym.sym))
        and bool(bsym.flat_proxy_outs)
        and all(result is None or type(result) is TensorProxy for result in bsym.flat_outs)
        and all(type(leaf) is TensorProxy or isinstance(leaf, (NumberProxy, *_CONSTANTS)) for leaf in bsym.flat_args)
    )


def _stand_in(proxy: Proxy) -> object:
    if isinstance(proxy, TensorProxy):
        return empty_like(proxy)
    return proxy.python_type(1) if proxy.value is None else proxy.value


def _examine(subtrace: Subtrace, options: Options) -> Claim | None:
    """Traces and plans a subtrace of one symbol, and returns the claim on it or None."""
    function = subtrace.in_pytorch
    with as_aot_autograd_traces(), new_fake_mode():
        fakes = [*map(_stand_in, subtrace.inputs)]
        dry_run = DryRun(function, fakes)
        module = functional_graph(function, fakes, decompositions(options.eager_random, options.disable))
    if not all(map(fits, dry_run.results, subtrace.outputs)):
        return None
    plan, _ = plan_graph(module, options)
    tags = [getattr(node.target, "tags", ()) for node in module.graph.nodes if node.op == "call_function"]
    draws = any(torch.Tag.nondeterministic_seeded in of_op for of_op in tags)
    # Rematerialization would draw again, unless Thunder knows that the symbol is random.
    hides_draws = draws and not has_tags(subtrace.bsyms[0], {OpTags.RANDOM_OP})
    if hides_draws or any(partition.kind == "aten" for partition in plan.partitions):
        return None
    is_pointwise = bool(tags) and all(torch.Tag.pointwise in of_op for of_op in tags)
    return Claim(tuple(dry_run.updated), tuple(dry_run.viewed), is_pointwise)
