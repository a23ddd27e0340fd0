"""Simplifies the user's own calls of SDPA: their masks, and the copies of keys for heads that share them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fxfuser.core.options import Options
from fxfuser.core.subgraphs import called_graphs_of
from fxfuser.core.torch_internals import no_autocast, symbolic_size, typical_value
from fxfuser.frontend.attention import decoding, generated, library, notes
from fxfuser.frontend.attention.axes import Axis, Label, broadcast, extent, label_of
from fxfuser.frontend.attention.calls import Calls, NotFused, Value
from fxfuser.frontend.attention.heads import split_off_sharing
from fxfuser.frontend.attention.library import Problem
from fxfuser.frontend.attention.matching import Operand, results_of, source_of
from fxfuser.frontend.attention.positions import Case, Positions, constant
from fxfuser.frontend.attention.scores import Grid, Mask
from fxfuser.frontend.attention.settings import Settings, is_sdpa_restricted, settings_of, takes_derivatives
from fxfuser.frontend.attention.writing import Writer

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_OPERANDS = _PARAMETERS[:3]
_Attend = Callable[[Sequence[Tensor], Tensor | None, float | None, torch.dtype], Tensor]


def simplify_sdpa_calls(module: fx.GraphModule) -> None:
    """Drops a mask that masks nothing, makes a causal one a flag, and passes shared keys once.

    Attention with few queries goes to our kernels. So does long attention under another boolean mask.
    """
    find = {"op": "call_function", "target": F.scaled_dot_product_attention}
    found = {part: part.graph.find_nodes(**find) for part in called_graphs_of(module)}  # type: ignore[arg-type]
    settings = settings_of(module) if any(found.values()) else {}
    for part, nodes in found.items():
        if nodes:
            _Simplifier(module, part, settings).simplify(nodes)


def _example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


class _Simplifier:
    def __init__(self, whole: fx.GraphModule, module: fx.GraphModule, settings: Mapping[fx.Node, Settings]) -> None:
        self._whole, self._module, self._options = whole, module, whole.meta.get("options", Options())
        self._calls = Calls(module, settings)
        self._positions, self._writer = Positions(self._calls), Writer(self._calls)

    def simplify(self, nodes: Sequence[fx.Node]) -> None:
        for node in nodes:
            notes.set_note(node, f"{notes.BY_SDPA}: it is called by that name")
            with contextlib.suppress(NotFused):
                self._simplify(node, dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs)
        self._writer.finish()
        self._module.recompile()

    def _simplify(self, node: fx.Node, given: dict[str, Any]) -> None:
        calls, mask = self._calls, given.get("attn_mask")
        tensors = [node, *(given[name] for name in _OPERANDS), *([] if mask is None else [mask])]
        dropout = _example(given.get("dropout_p", 0.0))
        if any(calls.tensor(x) is None for x in tensors) or (mask is not None and given.get("is_causal")):
            return
        if isinstance(dropout, Tensor) or (self._options.eager_random and not guard_or_false(dropout == 0)):
            return  # Another kernel would draw other numbers.
        result, query, key, value = (Value(_example(x)) for x in tensors[:4])
        if min(len(x.shape) for x in (query, key, value)) < 2:
            return
        if result.fake.requires_grad and calls.settings[node].is_in_control_flow:
            return  # Another kernel could give its gradients other strides.
        label, keys = label_of(result), (Axis(key.shape[-2]),)
        kind, operand = Mask.NOTHING, None
        if mask is not None:
            seen = calls.seen_by(mask, node)
            operand = Operand(seen, broadcast((*label[:-1], keys), seen.shape))
            kind = self._kind(operand, Grid([axis for dim in label[:-2] for axis in dim], label[-2], keys))
        changes, news = dict[str, Any](), []
        if mask is not None and kind in (Mask.NOTHING, Mask.CAUSAL):
            changes = {"attn_mask": None, "is_causal": kind is Mask.CAUSAL}
            news.append("its mask is causal, and becomes a flag" if changes["is_causal"] else "its mask masks nothing")
        is_usual = all(len(x.shape) == 4 and x.shape[0] == result.shape[0] for x in (query, key, value))
        if not is_usual or query.shape[1] != result.shape[1] or key.shape[1] != value.shape[1]:
            if changes and not is_sdpa_restricted(calls.settings[node]):
                self._write(node, label, given | changes, news)
            return

        (batch, heads, queries, depth), (_, key_heads, length, _) = query.fake.shape, key.fake.shape
        sizes = batch, heads, key_heads, queries, length, depth, value.fake.shape[3]
        is_causal = bool((given | changes).get("is_causal"))
        details = result.fake.dtype, result.fake.requires_grad, float(dropout), is_causal, bool(operand and not changes)
        problem = Problem._make([*map(typical_value, sizes), *details])
        if changes and is_sdpa_restricted(calls.settings[node]) and not self._is_fused(node, problem):
            return
        shared, own = self._shared_keys(node, given, label, keys) if key.shape[1] == result.shape[1] else ({}, ())
        grouped = problem._replace(key_heads=typical_value(symbolic_size(extent(own), key.fake))) if shared else problem
        if self._is_decoding(node, grouped, (queries, length), given):
            self._write_ours(node, label, given | shared, None if changes else operand, _decoded, decoding.REASON)
            return
        if operand and kind is Mask.BOOLEAN and self._suits_our_kernels(node, operand, grouped, given):
            why = "they skip the blocks that its mask leaves empty"
            self._write_ours(node, label, given | shared, operand, _through_flex, why)
            return
        if shared and self._is_fused(node, grouped):
            changes |= shared | {"enable_gqa": True}
            news.append("its heads share their keys, which are not copied")
        if changes:
            self._write(node, label, given | changes, news)

    def _kind(self, mask: Operand, grid: Grid) -> Mask:
        cases = grid.element(mask, self._positions).cases
        if mask.value.fake.dtype is torch.bool:
            cases = [Case(case.facts, 0.0 if constant([case]) else -torch.inf) for case in cases]
        return grid.mask_of(cases)

    def _is_fused(self, node: fx.Node, problem: Problem) -> bool:
        return library.has_fused_kernel(problem, _example(node), self._calls.settings[node])

    def _shared_keys(
        self, node: fx.Node, given: dict[str, Any], label: Label, keys: tuple[Axis, ...]
    ) -> tuple[dict[str, Any], tuple[Axis, ...]]:
        """The keys and values from before their heads were repeated, each with its dimensions, and those heads."""
        found = {}
        for name in _OPERANDS[1:]:
            seen = self._calls.seen_by(given[name], node)
            own = (*label[:2], keys, (Axis(seen.shape[3]),))
            found[name] = source_of(seen, own, node, self._calls, only_views=True).operand, own
        heads, sharing = split_off_sharing(label[1], *(operand for operand, _ in found.values()))
        return {name: (x, (own[0], heads, *own[2:])) for name, (x, own) in found.items() if sharing}, heads

    def _suits_our_kernels(self, node: fx.Node, mask: Operand, problem: Problem, given: dict[str, Any]) -> bool:
        fake = mask.value.fake
        dims = zip(fake.shape[-2:], fake.stride()[-2:], strict=True)
        is_sparse = fake.dim() > 1 and all(typical_value(size) > 1 and typical_value(step) for size, step in dims)
        # A float mask may hold a finite number, whose wholly masked rows are not zero.
        is_fit = is_sparse and fake.dtype is torch.bool and not isinstance(_example(given.get("scale")), Tensor)
        if not (is_fit and generated.can_skip_blocks(problem)) or is_sdpa_restricted(self._calls.settings[node]):
            return False
        try:
            generated.check_generated(problem, fake.device, self._whole, self._options)
        except NotFused:
            return False
        return True

    def _is_decoding(self, node: fx.Node, problem: Problem, lengths: Sequence[Any], given: dict[str, Any]) -> bool:
        if isinstance(_example(given.get("scale")), Tensor) or is_sdpa_restricted(self._calls.settings[node]):
            return False
        is_decoding = decoding.is_decoding(problem, lengths, _example(node).device, self._whole, self._options)
        return is_decoding and not takes_derivatives(self._whole)

    @contextlib.contextmanager
    def _replacing(self, node: fx.Node, given: dict[str, Any]) -> Iterator[tuple[list[fx.Node], dict[str, Any]]]:
        """Starts to write in place of `node`. Gives the query, the key and the value, and the other arguments."""
        with self._writer.replacing([node]):
            others = {name: self._writer.arranged(*x) if type(x) is tuple else x for name, x in given.items()}
            yield [others.pop(name) for name in _OPERANDS], others

    def _replace(self, node: fx.Node, label: Label, new: fx.Node, note: str) -> None:
        for old, own in results_of(Value(_example(node), call=node, node=node), label, self._calls).items():
            self._writer.replace(old, own, new, label)
        notes.set_note(new, note)

    def _write(self, node: fx.Node, label: Label, given: dict[str, Any], news: Sequence[str]) -> None:
        """Writes another call of SDPA."""
        with self._replacing(node, given) as (operands, others):
            new = self._writer.call(F.scaled_dot_product_attention, *operands, **others)
            new.meta["example_value"] = _example(node)  # For `densify_attention_masks`.
            self._replace(node, label, new, f"{notes.BY_SDPA}: {'; '.join(news)}")

    def _write_ours(
        self, node: fx.Node, label: Label, given: dict[str, Any], mask: Operand | None, attend: _Attend, why: str
    ) -> None:
        """Writes a call of `attend`, which runs in our kernels."""
        with self._replacing(node, given) as (operands, others):
            groups = (*label[:3], mask.label[-1] if mask and mask.label else ())
            arranged = mask and self._writer.arranged(mask, groups, broadcasts=True)
            new = self._writer.call(attend, operands, arranged, others.get("scale"), _example(node).dtype)
            self._replace(node, label, new, f"{notes.BY_OUR_KERNELS}: {why}")


def _scale(query: Tensor, scale: float | None) -> float:
    return int(query.shape[-1]) ** -0.5 if scale is None else float(scale)


def _through_flex(operands: Sequence[Tensor], keeps: Tensor | None, scale: float | None, dtype: torch.dtype) -> Tensor:
    with no_autocast():
        return generated.flex([operand.to(dtype) for operand in operands], _scale(operands[0], scale), keeps)


def _decoded(operands: Sequence[Tensor], mask: Tensor | None, scale: float | None, dtype: torch.dtype) -> Tensor:
    # Autocast rounds a float mask too.
    mask = (
        mask.to(dtype)
        if mask is not None and mask.is_floating_point() and torch.is_autocast_enabled(mask.device.type)
        else mask
    )
    return decoding.decode([operand.to(dtype) for operand in operands], mask, _scale(operands[0], scale))
