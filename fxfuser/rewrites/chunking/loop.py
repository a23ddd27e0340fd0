"""Writes the ops on a matmul's logits again for each chunk of tokens, as an unrolled loop.

Within a chunk, every tensor is a matrix with a row for each token. A slice of the tokens is not taken there: what meets
it is padded to all tokens, and its gradient is masked.
"""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from fxfuser.core.torch_internals import keep_in_backward
from fxfuser.custom_ops.fast_exp import FAST_EXP
from fxfuser.custom_ops.wide_mm import WIDE_MM, wide_dtype
from fxfuser.partition.turns import STARTS_CHUNK
from fxfuser.rewrites.chunking.kinds import (
    ARG_REDUCTIONS,
    REDUCTIONS,
    SUMS,
    CannotChunk,
    Number,
    Shape,
    ancestors,
    aten,
    has_no_effect,
    is_elementwise,
    is_linear,
    is_reshape,
    is_same,
    is_zero,
    reduced_dims,
    same_count,
    shape_of,
    value_of,
    without,
)
from fxfuser.rewrites.chunking.logits import Cut, Logits, Place
from fxfuser.rewrites.chunking.writing import Writer
from fxfuser.rewrites.replacing import Replacer

Cuts = tuple[Cut, ...]
# These have the range to hold a gradient that is scaled only later.
_WIDE_RANGED = (torch.bfloat16, torch.float32, torch.float64)


def is_summed_over_tokens(reader: fx.Node, logits: Logits) -> bool:
    """Whether chunks add up to `reader`, and do not each give some of its rows. It raises if they can do neither."""
    if reader.op == "output":
        raise CannotChunk("the logits are returned")
    first, *others = (logits.places.get(source) for source in reader.all_input_nodes)
    if reader.target is aten.mm.default and others:
        for place, kinds in ((first, {0: True, 1: False}), (others[0], {1: True})):
            if place and not place.cuts and place.dim in kinds and not (first and others[0]):
                return kinds[place.dim]
    elif first and reader.target in (*SUMS, *REDUCTIONS, *ARG_REDUCTIONS, aten.gather.default):
        dims, shape, result = reduced_dims(reader), shape_of(reader.args[0]), shape_of(reader)
        # A gather can also take many classes from few tokens.
        is_one_class = reader.target is not aten.gather.default or is_same(result[first.dim], 1)
        if dims == {first.dim} and is_one_class and same_count(result, without(shape, first.dim)):
            return False
        if reader.target in SUMS and all(k in dims or k == first.dim or is_same(n, 1) for k, n in enumerate(shape)):
            return True
    raise CannotChunk(f"{reader.name} reads the logits in a way that chunks cannot")


def _mixing(node: fx.Node) -> CannotChunk:
    return CannotChunk(f"each token needs {node.name}, which depends on the other tokens' logits")


class Loop:
    """Computes `readers` of the logits in `count` chunks, in front of the first of them.

    `gradients` are the nodes that depend on the backward's arguments. With a `seed`, one of those that is a single
    number, the loop computes them as if that were 1, and `finish` scales them.
    """

    def __init__(
        self,
        logits: Logits,
        readers: Sequence[fx.Node],
        count: int,
        gradients: Collection[fx.Node],
        seed: fx.Node | None = None,
    ) -> None:
        self._logits, self._readers, self._count, self._seed = logits, readers, count, seed
        self._derived = logits.derived(gradients, seed)
        self._scaled = gradients if seed else ()
        self._has_gradients = any(reader in gradients for reader in readers)
        self._recomputes = readers[0] in gradients
        self._replacer = Replacer(logits.matmul.graph)
        self._writer = Writer(readers[0], logits.matmul.meta["val"])
        self._call, self._view = self._writer.call, self._writer.view
        self._wholes: dict[fx.Node, fx.Node] = {}
        self._matrices: dict[str, fx.Node] = {}
        self._span: tuple[Number, Number] = (0, 0)
        self._in_chunk: dict[fx.Node, tuple[fx.Node, Cuts]] = {}
        self._parts: dict[fx.Node, list[fx.Node]] = {reader: [] for reader in readers}
        """For each reader, its rows from each chunk, or just its running total."""

    def write(self) -> None:
        """Writes the loop, which nothing reads yet. If it raises `CannotChunk`, the graph means what it did."""
        tokens = self._logits.tokens
        bounds = [*(k * (tokens // self._count) for k in range(self._count)), tokens]
        try:
            for start, end in itertools.pairwise(bounds):
                self._span, self._in_chunk = (start, end), {}
                for reader in self._readers:
                    self._add_part(reader)
        except CannotChunk:
            self._writer.remove_unused()
            raise

    def finish(self) -> list[fx.Node]:
        """Gives the readers' users the loop's results. Returns those that the backward has yet to scale."""
        for reader, parts in self._parts.items():
            reader.replace_all_uses_with(self._joined(reader, parts))
        self._writer.remove_unused()
        return [part for reader, parts in self._parts.items() if reader in self._scaled for part in parts if part.users]

    @property
    def matmuls(self) -> list[fx.Node]:
        """Each chunk's copy of the matmul that makes the logits."""
        return sorted(node for node in self._writer.written if STARTS_CHUNK in node.meta)

    def _add_part(self, reader: fx.Node) -> None:
        parts, places = self._parts[reader], self._logits.places
        left, right = reader.all_input_nodes[0], reader.all_input_nodes[-1]
        self._check_scaling(reader)
        if not is_summed_over_tokens(reader, self._logits):
            if reader.target is not aten.mm.default:
                parts.append(self._rows(reader, places[left].cuts))
                return
            # A result that is scaled later is rounded only then.
            product = WIDE_MM if reader in self._scaled else aten.mm.default
            parts.append(self._call(product, self._rows(left, ()), self._whole(right)))
        elif reader.target is aten.mm.default:
            a = self._call(aten.t.default, self._rows(left, ())) if left in places else self._slice(left, 1)
            b = self._rows(right, ()) if right in places else self._slice(right, 0)
            parts[:] = [self._call(WIDE_MM, a, b, *parts)]
        else:
            place = places[left]
            terms = self._masked(self._rows(left, place.cuts), place.cuts)
            dims = [0, 1] if place.dim in reduced_dims(reader) else [0]
            dtype = reader.meta["val"].dtype
            total = self._call(SUMS[1], terms, dims, dtype=wide_dtype(dtype) if dtype.is_floating_point else dtype)
            parts[:] = [self._call(aten.add.Tensor, *parts, total) if parts else total]

    def _joined(self, reader: fx.Node, parts: list[fx.Node]) -> fx.Node:
        """The value of `reader`, from what the chunks gave."""
        is_scaled, value = reader in self._scaled, reader.meta["val"]
        writer = Writer(reader, value) if is_scaled else self._writer
        result = parts[0] if len(parts) == 1 else writer.call(aten.cat.default, parts)
        if is_scaled:
            if len(parts) > 1:
                keep_in_backward(result)  # The forward would need room for both the parts and the whole.
            assert self._seed is not None
            scaled = writer.call(aten.mul.Tensor, result, writer.view(self._seed))
            # An ignored token has no gradient, even if the loss's is NaN.
            result = writer.call(aten.where.self, writer.call(aten.eq.Scalar, result, 0), result, scaled)
        if result.meta["val"].dtype != value.dtype:
            result = writer.call(aten._to_copy.default, result, dtype=value.dtype)
        if not is_summed_over_tokens(reader, self._logits):
            for cut in self._logits.places[reader.all_input_nodes[0]].cuts:
                result = writer.view(result, *cut.shape)
                result = writer.call(aten.slice.Tensor, result, cut.dim, cut.start, cut.start + cut.length)
                result = writer.call(aten.clone.default, result, memory_format=torch.contiguous_format)
        return writer.view(result, *value.shape)

    def _check_scaling(self, node: fx.Node) -> None:
        if node not in self._scaled:
            return
        if node.op == "placeholder" or not is_linear(node, self._scaled):
            raise CannotChunk("its gradients are not multiples of one number")
        if (dtype := node.meta["val"].dtype) not in _WIDE_RANGED:
            raise CannotChunk(f"its gradients could underflow in {dtype} until they are scaled")

    def _whole(self, node: fx.Node) -> fx.Node:
        """`node` for all tokens, at a place in the graph that the loop can read."""
        if node not in self._wholes:
            value: Any = node.meta.get("val")
            if node is self._seed or (is_zero(node) and node > self._writer.before):
                kind = {"dtype": value.dtype, "device": value.device}
                self._wholes[node] = self._call(aten.full.default, [*value.shape], int(node is self._seed), **kind)
            elif node in self._scaled and node not in self._derived:
                self._check_scaling(node)
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._whole)
                self._wholes[node] = self._call(node.target, *args, **kwargs)
            else:
                self._wholes[node] = self._moved_up(node)
        return self._wholes[node]

    def _moved_up(self, node: fx.Node) -> fx.Node:
        """Moves `node`, and what it needs, in front of the loop."""
        before = self._writer.before
        later = ancestors([node], lambda n: n >= before)
        if any(n in self._derived or n in self._scaled for n in (node, *later)):
            raise _mixing(node)
        if fixed := next((n for n in later if not has_no_effect(n)), None):
            raise CannotChunk(f"each token needs {fixed.name}, which cannot run earlier")
        if any(map(self._replacer.is_updated, (node, *(source for n in later for source in n.all_input_nodes)))):
            raise CannotChunk(f"{node.name} depends on a tensor that is updated in place")
        for each in later:
            before.prepend(each)
        return node

    def _slice(self, node: fx.Node, dim: int) -> fx.Node:
        """This chunk's tokens of a matrix that has them along `dim`."""
        return self._call(aten.slice.Tensor, self._whole(node), dim, *self._span)

    def _rows(self, node: fx.Node, cuts: Cuts) -> fx.Node:
        """This chunk's rows of a wide tensor, or of one that has a value for each token that `cuts` leave."""
        if node not in self._in_chunk:
            self._check_scaling(node)
            rows = self._computed(node, cuts)
            if rows.target is node.target:
                rows.meta["stack_trace"] = node.meta.get("stack_trace")
            self._in_chunk[node] = rows, cuts
        rows, own = self._in_chunk[node]
        if repr(own) != repr(cuts):
            raise CannotChunk(f"{node.name} is read at different tokens")
        return rows

    def _computed(self, node: fx.Node, cuts: Cuts) -> fx.Node:
        places, args = self._logits.places, list[Any](node.args)
        place = places.get(node)
        if node is self._logits.matmul:
            return self._matmul(node)
        if is_elementwise(node):
            return self._elementwise(node, place.dim if place else None, cuts)
        if place:
            return self._moved(node, place)
        if is_reshape(node):
            return self._rows(args[0], cuts)
        source = places.get(node.all_input_nodes[0]) if node.target is not aten.mm.default else None
        if not source or repr(source.cuts) != repr(cuts) or is_summed_over_tokens(node, self._logits):
            raise _mixing(node)
        return self._reduced(node, source)

    def _matmul(self, node: fx.Node) -> fx.Node:
        *biases, left, right = list[Any](node.args)
        # Only as a vector does cuBLAS add a bias in its own kernel.
        biases = [self._whole(b) if len(shape_of(b)) < 2 else self._operand(b, shape_of(node), 1, ()) for b in biases]
        rows = self._call(node.target, *biases, self._slice(left, 0), self._whole(right), **node.kwargs)
        rows.meta[STARTS_CHUNK] = True
        if self._recomputes:
            keep_in_backward(rows)
        return rows

    def _elementwise(self, node: fx.Node, dim: int | None, cuts: Cuts) -> fx.Node:
        operand = functools.partial(self._operand, shape=shape_of(node), dim=dim, cuts=cuts)
        if node.target is aten.expand.default:
            sizes = [self._span[1] - self._span[0], 1 if dim is None else shape_of(node)[dim]]
            return self._call(node.target, operand(node.all_input_nodes[0]), sizes)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), operand)
        is_rounded = self._logits.matmul.meta["val"].itemsize == 2 and node.meta["val"].dtype is torch.float32
        if node.target is aten.exp.default and dim is not None and is_rounded:
            return self._call(FAST_EXP, *args)  # Its error is far below that of 16-bit logits.
        return self._call(node.target, *args, **{key: item for key, item in kwargs.items() if key != "memory_format"})

    def _moved(self, node: fx.Node, place: Place) -> fx.Node:
        """A wide tensor that only moves values: a view, a pad, or the gradient of a slice or a gather."""
        args, classes = list[Any](node.args), shape_of(node)[place.dim]
        if node.target is aten.scatter_add.default:
            indices, values = (self._operand(x, shape_of(node), place.dim, place.cuts) for x in args[2:])
            return self._where(self._is_class(indices, classes), values, 0)
        is_scatter = node.target is aten.slice_scatter.default
        source = args[1] if is_scatter else args[0]
        inner = self._logits.places[source]
        rows, width = self._rows(source, inner.cuts), shape_of(source)[inner.dim]
        if node.target is aten.constant_pad_nd.default:
            padded = self._call(node.target, rows, args[1][:2], *args[2:])
            padded.meta["pads_for_matmul"] = node.meta.get("pads_for_matmul")
            return padded
        if is_same(width, classes):
            return self._masked(rows, inner.cuts) if len(inner.cuts) > len(place.cuts) else rows
        start = (args[3:4] if is_scatter else args[2:3]) or [0]
        if is_scatter:
            return self._call(aten.constant_pad_nd.default, rows, [start[0] or 0, classes - width - (start[0] or 0)])
        return self._call(aten.slice.Tensor, rows, 1, start[0] or 0, (start[0] or 0) + classes)

    def _reduced(self, node: fx.Node, place: Place) -> fx.Node:
        """One value for each token, from the wide tensor at `place`."""
        source, *rest = list[Any](node.args)
        rows = self._rows(source, place.cuts)
        if node.target is not aten.gather.default:
            kwargs = {key: item for key, item in node.kwargs.items() if key == "dtype"}
            return self._call(node.target, rows, 1 if node.target in ARG_REDUCTIONS else [1], True, **kwargs)
        indices = self._operand(rest[1], shape_of(source), place.dim, place.cuts)
        if not (self._has_gradients and rows.meta["val"].is_floating_point()):
            return self._call(node.target, rows, 1, indices)
        # The gradient can overwrite the logits only if each thread reads just its own.
        classes = shape_of(source)[place.dim]
        picked = self._call(
            aten.amax.default, self._where(self._is_class(indices, classes), rows, -math.inf), [1], True
        )
        # A lookup still refuses a class that is out of range.
        checked = self._call(aten.index_select.default, self._positions(classes), 0, self._view(indices, -1))
        return self._where(self._call(aten.eq.Tensor, self._view(checked, -1, 1), indices), picked, math.nan)

    def _positions(self, count: Number) -> fx.Node:
        return self._call(aten.arange.default, count, device=self._logits.matmul.meta["val"].device)

    def _is_class(self, indices: fx.Node, classes: Number) -> fx.Node:
        return self._call(aten.eq.Tensor, self._positions(classes), indices)

    def _where(self, condition: fx.Node, rows: fx.Node, other: float) -> fx.Node:
        value = rows.meta["val"]
        fill = self._call(aten.full.default, [], other, dtype=value.dtype, device=value.device)
        return self._call(aten.where.self, condition, rows, fill)

    def _masked(self, rows: fx.Node, cuts: Cuts) -> fx.Node:
        """`rows`, with zeros for the tokens that `cuts` drop."""
        if not cuts:
            return rows
        if (key := repr(cuts)) not in self._matrices:
            device = rows.meta["val"].device
            ones = self._call(aten.full.default, [*cuts[-1].result], True, dtype=torch.bool, device=device)
            self._matrices[key] = self._for_all_tokens(ones, cuts, 1)
        return self._where(self._slice(self._matrices[key], 0), rows, 0)

    def _operand(self, node: fx.Node, shape: Shape, dim: int | None, cuts: Cuts) -> fx.Node:
        """This chunk's part of `node`, which is broadcast to `shape`. That has its classes along `dim`, if any."""
        if value_of(node) is None or not shape_of(node):
            return self._whole(node)
        own = (1,) * (len(shape) - len(shape_of(node))) + shape_of(node)
        padding = len(own) - len(shape_of(node))
        if dim is None:
            shape, own, dim = (*shape, 1), (*own, 1), len(shape)
        tokens, width = without(shape, dim), own[dim]
        if (place := self._logits.places.get(node)) or node in self._derived:
            is_aligned = place.matches(Place(dim - padding, cuts)) if place else is_same(width, 1)
            if not is_aligned or not same_count(without(own, dim), tokens):
                raise _mixing(node)
            return self._rows(node, cuts)
        if same_count(without(own, dim), [1]):
            return self._view(self._whole(node), 1, width)
        if (key := repr((node, tokens, dim, cuts))) not in self._matrices:
            spread = self._call(
                aten.expand.default, self._view(self._whole(node), *own), [*shape[:dim], width, *shape[dim + 1 :]]
            )
            classes_last = self._call(aten.permute.default, spread, [*without((*range(len(shape)),), dim), dim])
            self._matrices[key] = self._for_all_tokens(classes_last, cuts, width)
        return self._slice(self._matrices[key], 0)

    def _for_all_tokens(self, node: fx.Node, cuts: Cuts, width: Number) -> fx.Node:
        """`node` as a matrix with a row for each token. The rows that `cuts` drop are zeros."""
        for cut in reversed(cuts):
            pads = [0, 0] * (len(cut.shape) - cut.dim) + [cut.start, cut.shape[cut.dim] - cut.start - cut.length]
            node = self._call(aten.constant_pad_nd.default, self._view(node, *cut.result, width), pads)
        return self._view(node, self._logits.tokens, width)
