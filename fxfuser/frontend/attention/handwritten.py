"""Replaces attention that is written as matmuls and a softmax by a fused kernel, where that is faster and as exact."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fxfuser.core.options import Options
from fxfuser.core.subgraphs import called_graphs_of
from fxfuser.core.torch_internals import is_deterministic, no_autocast, symbolic_size, typical_value
from fxfuser.core.warnings import FallbackWarning, warn_once
from fxfuser.frontend.attention import decoding, generated, library, notes
from fxfuser.frontend.attention.axes import extent
from fxfuser.frontend.attention.calls import Calls, NotFused
from fxfuser.frontend.attention.heads import Heads, heads_of
from fxfuser.frontend.attention.library import Problem
from fxfuser.frontend.attention.masked_rows import (
    MaskedRows,
    with_gradient_of_level_rows,
    with_nan_rows,
    without_masked_rows,
)
from fxfuser.frontend.attention.matching import Attention, Operand, Side, Step, candidate_at, match
from fxfuser.frontend.attention.positions import Positions
from fxfuser.frontend.attention.scores import MASKING, Mask, Work, as_in_eager, replayed, unrounded, work_of
from fxfuser.frontend.attention.settings import Settings, is_sdpa_restricted, settings_of, takes_derivatives
from fxfuser.frontend.attention.writing import Writer
from fxfuser.frontend.workarounds import name_of

# A fused kernel pads the queries and the keys to tiles.
_LEAST_TILE, _LEAST_KEYS = 64, 32
# Its forward takes a block for each tile of queries, which walks all the keys. Its backward is the other way round.
_QUERIES_TO_FILL_A_GPU, _KEYS_TO_FILL_A_GPU, _LONG_WALK = 8192, 2048, 2048
_MOST_HEADS = 65535  # Of a batch too: each is a dimension of the launch's grid.
_BYTES_TO_WARN_OF = 32 << 20  # Smaller scores stay in the L2 cache.
_KINDS = {Mask.NOTHING: "plain", Mask.CAUSAL: "causal", Mask.BOOLEAN: "masked", Mask.BIAS: "biased"}


class Route(NamedTuple):
    compute: Callable[..., Tensor]
    heads: Heads
    problem: Problem
    note: str


def fuse_attention(module: fx.GraphModule) -> None:
    """Fuses each attention that is written by hand. A note on its second matmul tells `explain` how, or why not."""
    softmaxes = {part: [*filter(_may_be_softmax, part.graph.nodes)] for part in called_graphs_of(module)}
    settings = settings_of(module) if any(softmaxes.values()) else {}
    for part, nodes in softmaxes.items():
        if nodes:
            _Fuser(module, part, settings).fuse(nodes)


def _may_be_softmax(node: fx.Node) -> bool:
    return node.op.startswith("call") and "softmax" in name_of(node) and "log" not in name_of(node)


class _Fuser:
    """Picks and writes the routes in one graph."""

    def __init__(self, whole: fx.GraphModule, module: fx.GraphModule, settings: Mapping[fx.Node, Settings]) -> None:
        self._whole, self._module, self._options = whole, module, whole.meta.get("options", Options())
        self._calls = Calls(module, settings)
        self._positions, self._writer = Positions(self._calls), Writer(self._calls)
        self._takes_derivatives = takes_derivatives(whole)

    def fuse(self, softmaxes: Sequence[fx.Node]) -> None:
        for softmax in softmaxes:
            if self._calls.tensor(softmax) is not None and (candidate := candidate_at(softmax, self._calls)):
                attention = None
                try:
                    attention = match(candidate, self._calls)
                    work = work_of(attention, self._positions)
                    self._write(attention, work, self._route(attention, work))
                except NotFused as reason:
                    notes.set_note(candidate.last, f"{notes.UNFUSED}: {reason}")
                    if attention:  # A near miss needs its scores, so nothing is lost there.
                        _warn_if_costly(self._calls.tensor(softmax), reason)
        self._writer.finish()
        self._module.recompile()

    def _route(self, attention: Attention, work: Work) -> Route:
        query, key, value = (source.operand for source in (attention.query, attention.key, attention.value))
        heads = heads_of(attention.outer, attention.rows, query, key, value)
        groups = heads.batch, heads.all, heads.own, attention.rows, attention.keys, attention.depth
        sizes = [symbolic_size(extent(group), query.value.fake) for group in (*groups, attention.value_depth)]
        trains = attention.calls[-1].meta["example_value"].requires_grad
        has_mask = work.mask in (Mask.BOOLEAN, Mask.BIAS)
        details = attention.dtype, trains, attention.dropout, work.mask is Mask.CAUSAL, has_mask
        problem = Problem._make([*map(typical_value, sizes), *details])
        self._check(attention, work, problem, sizes)

        settings = self._calls.settings[attention.calls[-1]]
        is_plain = not work.head or (work.is_head_a_factor and attention.score_dtype is attention.dtype)
        takes_it = decoding.is_decoding(problem, sizes[3:5], query.value.fake.device, self._whole, self._options)
        if is_plain and takes_it and not is_sdpa_restricted(settings):
            return Route(_through_decode, heads, problem, f"{notes.BY_OUR_KERNELS}: {decoding.REASON}")
        prefers_ours = work.is_sparse and has_mask and generated.can_skip_blocks(problem)
        ours = functools.partial(self._by_our_kernels, attention, work, heads, problem)
        if prefers_ours and not is_sdpa_restricted(settings):
            try:
                return ours("they skip the blocks that its mask leaves empty")
            except NotFused:
                pass
        try:
            return self._by_sdpa(attention, work, heads, problem)
        except NotFused as why:
            try:
                return ours(str(why))
            except NotFused as reason:
                raise NotFused(f"{why}, and {reason}") from None

    def _check(self, attention: Attention, work: Work, problem: Problem, sizes: Sequence[Any]) -> None:
        """Raises `NotFused` where no fused kernel would do."""
        if not self._writer.dropped.isdisjoint(attention.calls):
            raise NotFused("one of its matmuls is part of another attention")
        dtypes = {torch.float16, torch.bfloat16} & attention.query.dtypes & attention.key.dtypes
        if attention.dtype not in dtypes:
            raise NotFused("its queries, keys and values are not all float16 or all bfloat16")
        if attention.dropout and self._options.eager_random:
            raise NotFused("under eager_random its dropout must draw what eager draws")
        if not 0 <= attention.dropout < 1:
            raise NotFused("its dropout drops everything")
        if self._takes_derivatives:
            raise NotFused("the graph takes derivatives of its own, and a fused kernel has only a first backward")
        if problem.trains and self._calls.settings[attention.calls[-1]].is_in_control_flow:
            raise NotFused("its gradients would get other strides, which torch refuses in a `cond` or a loop")
        if 0 in problem[:7]:
            raise NotFused("one of its tensors is empty")
        if isinstance(sizes[4], int) and problem.keys < _LEAST_KEYS:
            raise NotFused(f"{problem.keys} keys would fill little of a fused kernel's tile")
        all_keys = problem.batch * problem.heads * problem.keys
        if problem.trains and all_keys < _KEYS_TO_FILL_A_GPU and problem.queries > _LONG_WALK:
            raise NotFused("with so few keys for so many queries, a fused backward would leave the GPU idle")
        if not all(guard_or_false(size <= _MOST_HEADS) for size in sizes[:2]):
            raise NotFused(f"a fused kernel takes a batch of at most {_MOST_HEADS:,}")
        if problem.trains and _needs_gradient(work.tail, attention):
            raise NotFused("its bias needs a gradient, for which a fused kernel too writes a term for each score")

    def _by_sdpa(self, attention: Attention, work: Work, heads: Heads, problem: Problem) -> Route:
        is_narrow = attention.score_dtype is attention.dtype
        if work.head and not (work.is_head_a_factor and is_narrow):
            names = dict.fromkeys(step.name for step in work.head if step.name != "_to_copy")
            raise NotFused(f"SDPA cannot do its work on the scores ({', '.join(names)})")
        if work.is_wide:
            raise NotFused("SDPA would round its bias to 16 bits")
        all_queries = problem.batch * problem.heads * max(problem.queries, _LEAST_TILE)
        if problem.has_mask and all_queries < _QUERIES_TO_FILL_A_GPU and problem.keys > _LONG_WALK:
            raise NotFused("under a mask, SDPA may not split the keys of so few queries over the GPU")
        if problem.trains and is_deterministic():
            raise NotFused("SDPA's backward is slow or refused under deterministic algorithms")
        like, settings = attention.query.operand.value.fake, self._calls.settings[attention.calls[-1]]
        for each, key_heads in {heads: problem.key_heads, heads.repeated(): problem.heads}.items():
            if library.has_fused_kernel(tried := problem._replace(key_heads=key_heads), like, settings):
                sharing = ", and its heads share their keys" if each.sharing else ""
                return Route(_through_sdpa, each, tried, f"{notes.BY_SDPA}: it is {_KINDS[work.mask]}{sharing}")
        sizes = " and ".join(map(str, dict.fromkeys((problem.depth, problem.value_depth))))
        dropout = " with dropout" if problem.dropout else ""
        raise NotFused(f"no enabled kernel of SDPA takes heads of size {sizes}{dropout} on {like.device.type}")

    def _by_our_kernels(self, attention: Attention, work: Work, heads: Heads, problem: Problem, why: str) -> Route:
        generated.check_generated(problem, attention.query.operand.value.fake.device, self._whole, self._options)
        if work.may_head_mask:
            raise NotFused("that work may mask whole rows")
        if problem.trains and _needs_gradient(work.head, attention):
            raise NotFused("that work takes a tensor that needs a gradient")
        generated.check_steps(work.head, attention.sides, problem.trains)
        return Route(_through_our_kernels, heads, problem, f"{notes.BY_OUR_KERNELS}: {why}")

    def _write(self, attention: Attention, work: Work, route: Route) -> None:
        writer, heads = self._writer, route.heads
        of_queries, of_keys = (heads.batch, heads.all, attention.rows), (heads.batch, heads.own, attention.keys)
        used = _sides_of([*work.head, *(work.tail if route.problem.has_mask else ())])
        scale = attention.query.scale * attention.key.scale

        def fused_attention(operands: Sequence[Tensor], sides: Sequence[Any]) -> Tensor:
            with no_autocast():
                narrow = [operand.to(attention.dtype) for operand in operands]
                return route.compute(narrow, sides, work, route.problem, scale)

        def side(position: int, x: Any) -> Any:
            if not isinstance(x, Operand):
                return writer.number(x)
            if position not in work.constants:
                return writer.arranged(x, (*of_queries, attention.keys), broadcasts=True)
            shape, fake = [1] * 4 if x.label else [], x.value.fake
            return writer.call(torch.full, shape, work.constants[position], dtype=fake.dtype, device=fake.device)

        with writer.replacing(attention.calls):
            operands = [
                writer.arranged(attention.query.operand, (*of_queries, attention.depth)),
                writer.arranged(attention.key.operand, (*of_keys, attention.depth)),
                writer.arranged(attention.value.operand, (*of_keys, attention.value_depth)),
            ]
            sides = [side(k, x) if k in used else None for k, x in enumerate(attention.sides)]
            result = writer.call(fused_attention, operands, sides)
            for node, label in attention.results.items():
                writer.replace(node, label, result, (*of_queries, attention.value_depth))
        notes.set_note(result, route.note)


def _warn_if_costly(scores: Any, reason: NotFused) -> None:
    if (size := typical_value(scores.numel()) * scores.itemsize) >= _BYTES_TO_WARN_OF:
        cost = f"It writes and reads its scores, of {size / 2**20:,.0f} MiB, several times"
        warn_once(FallbackWarning, f"fxfuser does not fuse an attention, since {reason}. {cost}.")


def _sides_of(steps: Sequence[Step]) -> list[int]:
    return sorted({x.position for step in steps for x in step.args.values() if isinstance(x, Side)})


def _needs_gradient(steps: Sequence[Step], attention: Attention) -> bool:
    sides = (attention.sides[position] for position in _sides_of(steps))
    return any(isinstance(side, Operand) and side.value.needs_gradient for side in sides)


def _bias(query: Tensor, sides: Sequence[Any], work: Work, problem: Problem) -> tuple[Tensor | None, MaskedRows]:
    if not problem.has_mask:
        return None, MaskedRows()
    zero = torch.zeros(1, 1, 1, 1, dtype=work.tail_dtype, device=query.device)
    return without_masked_rows(replayed(work.tail, len(work.head), zero, sides, as_in_eager).detach(), work, sides)


def _scaled(query: Tensor, sides: Sequence[Any], work: Work) -> Tensor:
    """The queries with the work on the scores done to them, if that is only a factor."""
    return replayed(work.head, 0, query.float(), sides, unrounded).to(query.dtype) if work.head else query


def _through_decode(operands: list[Tensor], sides: Sequence[Any], work: Work, problem: Problem, scale: float) -> Tensor:
    query, (_, key, value) = _scaled(operands[0], sides, work), operands
    bias, rows = _bias(query, sides, work, problem)
    if bias is not None and (work.fills or work.is_additive):  # The kernel skips only what minus infinity masks.
        bias = bias.masked_fill(bias <= MASKING, -torch.inf)
    return with_nan_rows(decoding.decode((rows.levelled(query), key, value), bias, scale * work.scale), value, rows)


def _through_sdpa(operands: list[Tensor], sides: Sequence[Any], work: Work, problem: Problem, scale: float) -> Tensor:
    query, (_, key, value) = _scaled(operands[0], sides, work), operands
    bias, rows = _bias(query, sides, work, problem)
    levelled = query if rows.level is None else torch.empty_like(query).copy_(rows.levelled(query))
    result = library.sdpa((levelled, key, value), bias, problem, scale * work.scale)
    if bias is not None and rows.level is not None and rows.filled is not None and key.requires_grad:
        is_even = rows.level & ~rows.filled & (bias == 0).all(-1, keepdim=True)
        result = with_gradient_of_level_rows(result, (query, key, value), is_even, scale * work.scale)
    return with_nan_rows(result, value, rows)


def _through_our_kernels(
    operands: list[Tensor], sides: Sequence[Any], work: Work, problem: Problem, scale: float
) -> Tensor:
    query = operands[0]
    bias, rows = _bias(query, sides, work, problem)
    named: dict[Any, Any] = {position: sides[position] for position in _sides_of(work.head)}
    named |= {"bias": bias if work.mask is Mask.BIAS else None, "level": rows.level}
    named |= {"filled": None if rows.level is None else rows.filled}
    tensors = {
        name: x.to(query.device) if isinstance(x, Tensor) else torch.full((), x, device=query.device)
        for name, x in named.items()
        if x is not None
    }

    def modify(score: Tensor, *elements: Tensor) -> Tensor:
        given = dict(zip(tensors, elements, strict=True))
        if work.head:
            score = replayed(work.head, 0, score, [*map(given.get, range(len(sides)))], unrounded) * work.scale
        score = MaskedRows(None, given.get("level"), given.get("filled")).levelled(score)
        return score + given["bias"] if "bias" in given else score

    keeps = ~(bias <= MASKING) if bias is not None and (work.fills or work.is_additive) else None
    scale *= 1 if work.head else work.scale
    result = generated.flex(operands, scale, keeps, problem.is_causal, modify, [*tensors.values()])
    return with_nan_rows(result, operands[2], rows)
