"""Has each repeated `nested_compile_region` traced once, and called as a subgraph. Any other is inlined."""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from fxfuser.core.passes import PassRunner
from fxfuser.core.subgraphs import REGIONS, graphs_of, higher_order_name
from fxfuser.core.torch_internals import (
    dynamo_signals,
    fake_mode_of,
    is_backward_traced_again,
    is_of_backward,
    is_zero_tensor,
    keep_in_forward,
    separate_trace,
    traced_value,
    version_of,
)
from fxfuser.custom_ops.random import UNNUMBERED, draw_seed
from fxfuser.frontend.region_sites import Site, Uses, examples_of, layout_of, sites_of, uses_of
from fxfuser.frontend.region_tracing import Finish, MustInline, Split, TracedRegion, trace_region
from fxfuser.frontend.subgraphs import call_body
from fxfuser.rewrites.bodies import results_of, returning
from fxfuser.rewrites.editing import same_shape_and_strides

log = logging.getLogger(__name__)

# Odd, so that a product with it keeps distinct seeds distinct.
_SCRAMBLER = 0x2545F4914F6CDD1D


def trace_regions_once(
    module: fx.GraphModule, passes: PassRunner, decompositions: dict[Any, Any], split: Split, finish: Finish
) -> None:
    """Replaces each `invoke_subgraph` by a call that AOTAutograd records as one node, or else traces through."""
    sites, tracer, why_all = sites_of(module), _Tracer(decompositions, split, finish), None
    if "trace_regions_once" in passes.disabled:
        why_all = "trace_regions_once is disabled"
    elif is_backward_traced_again() or module.graph.find_nodes(op="call_function", target=torch.autograd.grad):
        why_all = "Dynamo traces the backward too"
    for site in sites:
        if reason := why_all or site.obstacle:
            log.info("the nested region %s is inlined: %s", site.node, reason)
        body, _identifier, *operands = site.node.args
        site.node.target, site.node.args = call_body if reason else _caller(site, tracer), (body, *operands)
    for part in graphs_of(module) if sites else ():
        part.recompile()


class _Tracer:
    """Traces each body once for each kind of call."""

    def __init__(self, decompositions: dict[Any, Any], split: Split, finish: Finish) -> None:
        self._decompositions, self._split, self._finish = decompositions, split, finish
        self._traced: dict[Hashable, TracedRegion | str] = {}

    def region(self, body: fx.GraphModule, uses: Uses, operands: Sequence[Any]) -> TracedRegion:
        values = [traced_value(operand) for operand in operands if isinstance(operand, torch.Tensor)]
        if not values or any(v is None or v.layout is not torch.strided or v.is_neg() or v.is_conj() for v in values):
            raise MustInline("its operands are not plain tensors")
        pairs, has_backward = zip(operands, examples_of(body), strict=True), any(is_trained for _, is_trained in uses)
        trained = tuple(has_backward and any(getattr(x, "requires_grad", False) for x in pair) for pair in pairs)
        autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
        key = (body, uses, trained, torch.is_grad_enabled(), *autocast, *map(layout_of, operands))
        if key not in self._traced:
            mode: Any = fake_mode_of(values[0])  # type: ignore[arg-type]
            try:
                with separate_trace(mode):
                    with mode:
                        leaves = [*map(_leaf_like, operands, trained)]
                    self._traced[key] = self._trace(body, uses, leaves)
            except dynamo_signals():
                raise
            except Exception as error:  # If the program itself is at fault, the inlined form fails too.
                log.debug("a region cannot be traced by itself", exc_info=True)
                self._traced[key] = str(error).partition("\n")[0]
        if isinstance(traced := self._traced[key], str):
            raise MustInline(traced)
        return traced

    def _trace(self, body: fx.GraphModule, uses: Uses, operands: Sequence[Any]) -> TracedRegion:
        def used(graph: fx.Graph, results: list[Any]) -> list[Any]:
            return [
                results[k] if is_trained else graph.call_function(_detached, (results[k],)) for k, is_trained in uses
            ]

        def split(*args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
            parameters = [k for k, example in enumerate(examples_of(body)) if isinstance(example, torch.nn.Parameter)]
            return self._split(*args, **kwargs | {"static_lifetime_input_indices": parameters})

        return trace_region(returning(body, used), operands, self._decompositions, split, self._finish)


def _detached(value: Any) -> Any:
    return value.detach() if getattr(value, "requires_grad", False) else value


def _stand_in(value: Any) -> Any:
    """Under a fake mode: a new tensor with the layout of `value`, or `value` itself if it is no tensor."""
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def _leaf_like(operand: Any, is_trained: bool) -> Any:
    return _stand_in(operand).requires_grad_() if is_trained else _stand_in(operand)


def _caller(site: Site, tracer: _Tracer) -> Callable[..., Any]:
    """The function that takes the place of `invoke_subgraph` at `site`."""
    name, uses = site.node.name, uses_of(site.node)
    versions: list[tuple[torch.Tensor, int]] = []

    def call_region(body: fx.GraphModule, *operands: Any) -> Any:
        try:
            # AOTAutograd runs a graph once to analyze it, and then to record it. The first run shows later updates.
            if any(version_of(tensor) != version for tensor, version in versions):
                raise MustInline("its backward needs a tensor that the graph later updates in place")
            region = tracer.region(site.body, uses, operands)
            if region.draws and site.is_checkpointed:
                raise MustInline("its random ops must each be replayed by the checkpoint around it")
            if region.backward and not torch.is_grad_enabled():
                raise MustInline("it switches gradients on")
        except MustInline as reason:
            log.info("the nested region %s is inlined: %s", name, reason)
            return call_body(body, *operands)
        # `share_seeds` gives each call its own number, so no two have the same masks.
        seeds = [(draw_seed(device) + UNNUMBERED + 1) * _SCRAMBLER for device in region.seeds]
        results = _Differentiable.apply(region, versions, *operands, *seeds)
        by_position = dict(zip((position for position, _ in uses), results, strict=True))
        return tuple(map(by_position.get, range(len(results_of(body.graph)))))

    return call_region


class _Differentiable(torch.autograd.Function):
    """Puts a region's two graphs into the forward and the backward of its caller."""

    @staticmethod
    def forward(ctx: Any, region: TracedRegion, versions: list[Any], *operands: Any) -> tuple[Any, ...]:
        values = region.forward(*operands)
        results, saved = values[: region.result_count], values[region.result_count :]
        tensors = [value for value in saved if isinstance(value, torch.Tensor)]
        versions += [(tensor, version_of(tensor)) for tensor in tensors if not tensor.is_inference()]
        ctx.region, ctx.sizes = region, [value for value in saved if not isinstance(value, torch.Tensor)]
        ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(*(result for k, result in enumerate(results) if k not in region.tangents))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        region = ctx.region
        tangents = [_laid_out(gradients[k], model) for k, model in region.tangents.items()]
        results = [*region.backward(*ctx.sizes, *ctx.saved_tensors, *tangents), *[None] * len(region.seeds)]
        return (
            None,
            None,
            *(
                result if is_needed else None
                for result, is_needed in zip(results, ctx.needs_input_grad[2:], strict=True)
            ),
        )


def _laid_out(gradient: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """`gradient` as plain memory, in the strides that the backward was traced with. A copy fuses with its producer."""
    if is_zero_tensor(gradient):
        return _stand_in(model).zero_()
    if gradient.layout is not torch.strided:
        gradient = gradient.to_dense()
    if gradient.is_conj() or gradient.is_neg():
        gradient = gradient.clone()
    if same_shape_and_strides(gradient, model):
        return gradient
    return gradient.new_empty_strided(gradient.shape, model.stride()).copy_(gradient)


def pin_regions(joint: fx.Graph) -> None:
    """Stops the min cut from running a region again, but for a checkpoint. A memory budget has applied inside it."""
    for node in joint.nodes:
        if higher_order_name(node.target) in REGIONS and not is_of_backward(node) and not node.meta.get("recompute"):
            keep_in_forward(node)
