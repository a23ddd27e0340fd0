"""Wraps a compiled graph for its caller: Dynamo, autograd, or Dynamo's splitter for DDP. This runs at each call."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fxfuser.core.storages import tensors_in
from fxfuser.core.subgraphs import graphs_of
from fxfuser.core.torch_internals import (
    WrapperWork,
    announce_ddp_subgraph,
    hidden_from_dynamo,
    is_function_mode_on,
    is_in_dual_level,
    is_plain_memory,
    mark_dynamic_dims,
    no_autocast,
    no_function_overrides,
    set_grad_enabled,
    without_alias_analysis,
)
from fxfuser.frontend import forward_ad
from fxfuser.frontend.fallbacks import Fallbacks
from fxfuser.runtime.cudagraphs.replay import Runner
from fxfuser.runtime.overlap import UnplannedArguments, refuse_gaps

log = logging.getLogger(__name__)


def with_eager_fallback(
    compiled: Callable[..., Any], fallbacks: Fallbacks, must_be_dense: Sequence[int], updated: Sequence[int]
) -> Callable[..., Any]:
    """Calls `compiled`, or Dynamo's graph for arguments that it was not planned for."""

    def checked(args: tuple[Any, ...]) -> Any:
        if is_in_dual_level() and forward_ad.has_tangent(args):
            raise UnplannedArguments(forward_ad.REASON)
        for position in must_be_dense:
            refuse_gaps(args[position])
        for position in updated:
            if args[position].is_inference() and not torch.is_inference_mode_enabled():
                raise UnplannedArguments("it updates an inference tensor outside inference mode")
        return compiled(*args)

    @hidden_from_dynamo
    def run(*args: Any) -> Any:
        try:
            if not is_function_mode_on():
                return checked(args)
            with no_function_overrides():  # The graph already holds what the mode did.
                return checked(args)
        except UnplannedArguments as error:
            reason = str(error)
        return fallbacks.call(reason, args)

    return run


def as_ddp_subgraph(run: Callable[..., Any], wrapped: Callable[..., Any]) -> Callable[..., Any]:
    """Sends the first call to AOTAutograd's wrapper, and all later ones to `run`.

    The first is Dynamo's, on fake tensors, and only that wrapper can answer it.
    """
    announce_ddp_subgraph()
    first = iter([wrapped])
    return lambda *args: next(first, run)(*args)


def as_inference(run: Runner, work: WrapperWork) -> Callable[..., Any]:
    """Calls an inference graph, and does the `work` of AOTAutograd's wrapper, which takes longer than a launch."""
    updated, dynamic_dims = work

    def inference(*args: Any) -> Any:
        if updated:
            torch.autograd.graph.increment_version([args[k] for k in updated])
        if torch.is_grad_enabled():
            set_grad_enabled(False)
            try:
                results = run([*args])
            finally:
                set_grad_enabled(True)
        else:
            results = run([*args])
        for k, dims in dynamic_dims:
            mark_dynamic_dims(results[k], dims)
        return results

    return inference


def has_complex(module: fx.GraphModule) -> bool:
    values = (node.meta.get("val") for part in graphs_of(module) for node in part.graph.nodes)
    return any(tensor.is_complex() for value in values for tensor in tensors_in(value))


def with_true_conjugates(run: Runner) -> Runner:
    """Has a graph of complex tensors run outside the dispatch mode of AOTAutograd's first call.

    Under a mode, an op such as `pinv` ignores the lazy conjugates that it takes itself, and gives wrong values.
    """

    def outside_the_mode(arguments: list[Any]) -> Any:
        with without_alias_analysis():
            return run(arguments)

    return outside_the_mode


def as_forward(run: Runner, recomputed_from: Sequence[tuple[int, int]]) -> Runner:
    """Calls a forward graph, and saves a stand-in for each argument from which the backward computes a value again.

    Eager saves that value itself. So its backward does not see a later `w.data = ...`, and `w` may be an inference
    tensor, which autograd refuses to save.
    """

    def forward(arguments: list[Any]) -> Any:
        stand_ins = _stand_ins([arguments[k] for k, _ in recomputed_from])  # The graph itself may replace data.
        results = [*run(arguments)]
        for (_, place), stand_in in zip(recomputed_from, stand_ins, strict=True):
            results[place] = stand_in
        return results

    return forward if recomputed_from else run


def _stand_ins(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    was_enabled = torch.is_grad_enabled()
    set_grad_enabled(True)
    try:
        return _apply_stand_ins(*tensors)
    finally:
        set_grad_enabled(was_enabled)


class _StandIns(torch.autograd.Function):
    """Aliases that keep today's data, and share their tensors' version counters and places in the autograd graph.

    By the counter, autograd still refuses an update in place. By the place, a double backward still meets
    AOTAutograd's refusal, and does not pass it by with a term missing.
    """

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple([tensor.clone() if tensor.is_inference() else tensor.detach() for tensor in tensors])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return gradients


# The Python layer of `apply` serves only `torch.func`, under which no compiled forward runs, and it is slow.
_apply_stand_ins = super(torch.autograd.Function, _StandIns).apply


class Backward(NamedTuple):
    """A backward graph, with the positions of the gradients among its arguments, and the index of its GPU."""

    module: fx.GraphModule
    gradients: list[int]
    complex_gradients: list[int]
    gpu: int | None

    @classmethod
    def of(cls, module: fx.GraphModule) -> "Backward":
        placeholders = module.graph.find_nodes(op="placeholder")
        gradients = [position for position, node in enumerate(placeholders) if node.name.startswith("tangents")]
        values: list[Any] = [node.meta.get("val") for node in placeholders]
        complex_gradients = [k for k in gradients if isinstance(values[k], torch.Tensor) and values[k].is_complex()]
        gpu = next((value.device.index for value in values if getattr(value, "is_cuda", False)), None)
        return cls(module, gradients, complex_gradients, gpu)


def as_backward(run: Runner, graph: Backward, fallbacks: Fallbacks) -> Runner:
    """Calls a backward graph with autocast and function modes off, or its module for a gradient that no kernel takes.

    Autograd calls it with no guards, and under whatever state its own caller has.
    """
    module, gradients, complex_gradients, gpu = graph

    @hidden_from_dynamo
    def backward(arguments: list[Any]) -> Any:
        for k in complex_gradients:  # Their parts are read through `view_as_real`, which refuses a lazy conjugate.
            arguments[k] = arguments[k].resolve_conj()
        is_plain = all(is_plain_memory(arguments[k]) for k in gradients if isinstance(arguments[k], torch.Tensor))
        if gpu is not None and torch.cuda.current_device() == gpu:
            torch.cuda.set_device(gpu)  # Autograd's thread may have no context yet, and cuBLAS would warn.
        with no_autocast(), no_function_overrides():
            if not is_plain:
                log.info("a backward graph runs in PyTorch: a gradient is batched, negated or a zero tensor")
            elif is_in_dual_level() and forward_ad.has_tangent(arguments):
                fallbacks.announce("a call", forward_ad.REASON)
            else:
                return run(arguments)
            return module(*arguments)

    return backward
