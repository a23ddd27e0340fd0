"""Builds attention's arithmetic: the forward's online softmax, and the backward's gradients.

Exponentials are in base 2, as are the log-sum-exp and the maximum that torch's op returns.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence

from fxfuser.core.sizes import quotient
from fxfuser.language.dtypes import DType
from fxfuser.language.primitives import QUAD, WARP
from fxfuser.lowering import ir
from fxfuser.lowering.attention.functions import CapturedGradient, FunctionRenderer, Given
from fxfuser.lowering.attention.op import Result
from fxfuser.lowering.attention.pipeline import Pipeline, Step
from fxfuser.lowering.attention.splits import Splits
from fxfuser.lowering.attention.walk import Walk, offset_in
from fxfuser.lowering.codegen.expressions import Accumulator, Expr, all_of, cast, load, masked, optional, prim
from fxfuser.lowering.codegen.render import Binding
from fxfuser.lowering.ir.index import Lookup
from fxfuser.partition.graph import Node

_LOG2_E = math.log2(math.e)


class AttentionBuilder:
    """Builds one kernel. `outputs` has the tensor of each of its results, and `captured` those of other gradients."""

    def __init__(self, pipeline: Pipeline, outputs: Mapping[Result, Node], captured: Mapping[int, Node]) -> None:
        self.pipeline, self.outputs, self.captured = pipeline, outputs, captured
        self.b, self.tiling, self.place = pipeline.b, pipeline.tiling, pipeline.place
        self.op, self.functions = self.tiling.op, self.tiling.op.functions
        functions, loops = self.functions, self.functions.loops
        self.own, self.other = (loops.key, loops.query) if self.op.owns_keys else (loops.query, loops.key)
        self.is_plain = functions.score is functions.product and self.op.scale > 0
        """Whether the scale can wait for the exponential."""
        self.to_base_2 = _LOG2_E * (self.op.scale if self.is_plain else 1)
        self.gradients = [each for each in functions.captured_gradients if each.position in captured]
        self.roots = self.tiling.function_roots
        self.renderer = FunctionRenderer(self.b, functions.nest(*self.roots))

    def build(self) -> None:
        splits = Splits(self.pipeline, self.outputs) if self.tiling.splits > 1 else None
        with self.pipeline.multiplying():
            self.row = self.b.assign("row", self.place.first + self.pipeline.rows())
            is_padded = quotient(self.own.extent, self.tiling.owned) is None
            self.live = (
                self.b.assign("has_row", self.row < self.b.size(self.own.extent, "length")) if is_padded else None
            )
            self.renderer.bindings[self.functions.loops.batch] = Binding(self.b.as_index(self.place.batch), False)
            self.renderer.bindings[self.own] = Binding(self.b.as_index(self.row), is_padded)
            if self.op.is_forward:
                self._forward(splits)
            else:
                self._backward()
        if splits:
            splits.combine()

    def _walk(self, head: Expr) -> Walk:
        """Starts on a head of queries, and computes all that the functions need of the block's own rows alone."""
        self.renderer.bindings[self.functions.loops.head] = Binding(self.b.as_index(head), False)
        for value in ir.postorder(self.roots):
            if isinstance(value, ir.Load) and self.other not in value.variables:
                self.renderer.variable(value)
        return Walk(self.b, self.tiling, self.place, head)

    def _zeros(self, name: str, columns: int) -> Accumulator:
        return self.b.accumulator(name, prim.spread(prim.f32(0.0), 2, columns // QUAD))

    def _rounded(self, weights: Expr) -> Expr:
        return self.b.assign("rounded", cast(self.tiling.dtype, weights))

    def _scores(self, product: Expr, step: Step) -> Expr:
        """Applies the score function to a tile's products, and then the mask where that is needed."""
        b, renderer, functions, streamed = self.b, self.renderer, self.functions, self.tiling.streamed
        column = step.visit.first + self.pipeline.columns(streamed)
        if step.overhangs is not False or any(
            self.other in root.variables for root in self.roots if not isinstance(root, Given)
        ):
            column = b.assign("column", column)
        renderer.bindings[self.other] = Binding(b.as_index(column), step.overhangs is not False)
        if not self.is_plain:
            renderer.known[functions.product] = b.assign("scaled", product * self.op.scale)
            product = prim.spread(renderer.value(functions.score), 2, streamed // QUAD)
        scores = b.accumulator("scores", product)
        for condition, is_of_mask in ((step.visit.is_partial, True), (step.overhangs, False)):
            if condition is not False:
                with b.if_(condition) if isinstance(condition, Expr) else contextlib.nullcontext(), renderer.scope():
                    keeps = (
                        renderer.value(functions.mask) if is_of_mask else column < b.size(self.other.extent, "length")
                    )
                    b.update(scores, prim.where(keeps, scores, -math.inf))
        return scores

    def _forward(self, splits: Splits | None) -> None:
        b, pipeline, tiling, to_base_2 = self.b, self.pipeline, self.tiling, self.to_base_2
        values = tiling.streams["v"]
        sums, total = self._zeros("sums", values.columns), b.accumulator("total", prim.spread(prim.f32(0.0), 2, 1))
        peak = b.accumulator("peak", prim.spread(prim.f32(-math.inf), 2, 1))
        with pipeline.steps(self._walk(self.place.head), self.place.head) as step, self.renderer.scope():
            product = pipeline.ready(pipeline.product("product", tiling.resident["q"], tiling.streams["k"], step.stage))
            pipeline.settle(sums)
            scores = self._scores(product, step)
            higher = b.assign("higher", prim.maximum(peak, _along_rows("max", scores)))
            shift = b.assign("shift", prim.where(higher.eq(-math.inf), 0.0, higher))
            # A score function may give numbers that would overflow in base 2, such as the least float32.
            power = prim.fma(scores, to_base_2, shift * -to_base_2) if self.is_plain else (scores - shift) * to_base_2
            weights = b.assign("weights", prim.fast_exp2(power))
            decay = b.assign("decay", prim.fast_exp2((peak - shift) * to_base_2))
            b.update(peak, higher)
            b.update(total, prim.fma(total, decay, prim.reduce_vector("sum", weights)))
            b.update(sums, sums * decay)
            pipeline.add_weighted(sums, self._rounded(weights), values, step.stage)
        pipeline.settle(sums)
        row_total = b.assign("row_total", prim.warp_reduce("sum", total, QUAD))
        if splits:
            splits.store(self.row, sums, peak * to_base_2, row_total)
            return
        factor = b.assign("factor", prim.where(row_total.eq(0.0), 0.0, prim.f32(1.0) / row_total))
        pipeline.store(self.outputs[Result.OUTPUT], cast(tiling.dtype, sums * factor), values.columns)
        numbers = {Result.LOG_SUM: peak * to_base_2 + prim.log2(row_total), Result.PEAK: peak * to_base_2}
        is_first = all_of([(pipeline.lane % QUAD).eq(0), self.live])
        for result in (result for result in numbers if result in self.outputs):
            tensor = self.outputs[result]
            index = offset_in(b, tensor, self.place.batch, self.place.head, self.row)
            b.store(b.pointer(tensor), _for_each_row(index), numbers[result], mask=is_first)

    def _backward(self) -> None:
        b, pipeline, tiling = self.b, self.pipeline, self.tiling
        sums = {
            name: self._zeros(r.value + "_sums", tiling.streams[name].columns) for name, r in tiling.summed_over.items()
        }
        residents, streams = [*tiling.resident.values()], [*tiling.streams.values()]
        statistics = None if self.op.owns_keys else self._own_statistics()
        scope = self.renderer.scope
        with pipeline.query_heads() as head, scope(), pipeline.steps(self._walk(head), head) as step, scope():
            names = ("product", "pull")
            product, *pull = map(pipeline.product, names, residents, streams, [step.stage] * 2)
            scores = self._scores(pipeline.ready(product), step)
            log_sum, delta = statistics or self._streamed_statistics(step)
            weights = b.assign("weights", prim.fast_exp2(prim.fma(scores, self.to_base_2, -log_sum)))
            slopes = self._slopes(weights * (pipeline.ready(pull[0]) - delta), scores) if pull else weights
            rounded = {name: self._rounded(weights if name == "do" else slopes) for name in sums}
            for name, each in sums.items():
                pipeline.add_weighted(each, rounded[name], tiling.streams[name], step.stage)
            if len(sums) > 1:  # There are no registers for these weights beside the next step's products.
                pipeline.settle(*sums.values())
        pipeline.settle(*sums.values())
        for name, result in tiling.summed_over.items():
            scaled = sums[name] if result is Result.VALUE else sums[name] * self.op.scale
            pipeline.store(self.outputs[result], cast(tiling.dtype, scaled), tiling.streams[name].columns)

    def _own_statistics(self) -> Sequence[Expr]:
        b, tensors = self.b, {"log_sum": self.tiling.x.log_sums, "delta": self.tiling.x.deltas}
        places = {name: offset_in(b, t, self.place.batch, self.place.head, self.row) for name, t in tensors.items()}
        return [
            b.assign(name, load(b.pointer(t), _for_each_row(places[name]), 1, self.live)) for name, t in tensors.items()
        ]

    def _streamed_statistics(self, step: Step) -> Sequence[Expr]:
        streamed, pipeline = self.tiling.streamed, self.pipeline
        pairs = self.b.assign(
            "pairs", step.stage * (2 * streamed) + prim.unroll(streamed // 8) * 8 + pipeline.lane % QUAD * 2
        )
        return [
            prim.joined(load(pipeline.shared["statistics"], pairs + k * streamed, 2), streamed // 8) for k in (0, 1)
        ]

    def _slopes(self, gradient: Expr, scores: Expr) -> Expr:
        """Takes the gradient of the scores back through the score function."""
        b, renderer, functions = self.b, self.renderer, self.functions
        renderer.known[functions.gradient] = gradient = b.assign("gradient", gradient)
        assert functions.slope is not None
        if functions.slope is functions.gradient and not self.gradients:
            return gradient
        # Where a score is masked, the function's derivative may be anything.
        counts = b.assign("counts", scores.ne(-math.inf))
        for each in self.gradients:
            self._add_to_captured(each, counts)
        return (
            gradient if functions.slope is functions.gradient else masked(counts, renderer.value(functions.slope), 0.0)
        )

    def _add_to_captured(self, gradient: CapturedGradient, counts: Expr) -> None:
        """Adds a tile's share to a captured tensor's gradient. What has one address is first added up in a warp."""
        b, renderer, lane = self.b, self.renderer, self.pipeline.lane
        for lookup in (atom for atom in gradient.place.atoms() if isinstance(atom, Lookup)):
            renderer.variable(lookup.value)
        terms = masked(all_of([counts, self.live]), renderer.value(gradient.value), 0.0)
        senders = [renderer.mask(gradient.place.variables, per_element=False)]
        if self.other not in gradient.place.variables:
            terms = _along_rows("sum", terms)
            senders.append((lane % QUAD).eq(0))
        if self.own not in gradient.place.variables:
            terms = prim.warp_reduce("sum", prim.reduce_unrolled("sum", terms), WARP // QUAD, QUAD)
            senders.append(lane < QUAD)
        terms = b.assign("terms", terms)
        pointer, mask = b.pointer(self.captured[gradient.position]), all_of([*senders, terms.ne(0.0)])
        b.do(prim.scatter("sum", pointer, renderer.typed_index(gradient.place), terms, 1, *optional(mask)))


def _along_rows(kind: str, fragment: Expr) -> Expr:
    return prim.warp_reduce(kind, prim.reduce_vector(kind, fragment), QUAD)


def _for_each_row(index: Expr | int) -> Expr:
    """`index` for both of a thread's rows, also where a length of one has left them out of it."""
    return prim.spread(cast(DType.u64, index), 2, 1) if isinstance(index, int) else prim.spread(index, 2, 1)
