"""Lowers a call of an `AttentionOp` to the steps that allocate its results and launch its kernel."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from fxfuser.core.layout import TensorType
from fxfuser.core.sizes import Size, Symbolic, free_symbols, typical
from fxfuser.custom_ops.decode_attention import DECODE_ATTENTION
from fxfuser.language.dtypes import DType
from fxfuser.language.kernel import Kernel, Variant
from fxfuser.language.target import Target
from fxfuser.lowering.attention.decode import DecodeBuilder, DecodeTiling
from fxfuser.lowering.attention.kernels import AttentionBuilder
from fxfuser.lowering.attention.mma_pipeline import MmaPipeline
from fxfuser.lowering.attention.op import WHOLE_LENGTH, AttentionOp, Operands
from fxfuser.lowering.attention.tiles import Tiling, choose_tiling
from fxfuser.lowering.attention.walk import place_of_block
from fxfuser.lowering.attention.wgmma_pipeline import WgmmaPipeline
from fxfuser.lowering.codegen.builder import KernelBuilder
from fxfuser.lowering.codegen.printer import print_kernel
from fxfuser.lowering.codegen.statements import Comment, dynamic_bytes, shared_buffers
from fxfuser.lowering.ir.index import dense
from fxfuser.lowering.kernel import INDEX_LIMIT
from fxfuser.lowering.ops.element import dtype_of
from fxfuser.lowering.steps import allocation, call_of, refs_of
from fxfuser.partition.graph import Graph, Kind, Node
from fxfuser.partition.origins import user_line
from fxfuser.runtime import buffers
from fxfuser.runtime.guards import Range
from fxfuser.runtime.program import (
    Call,
    Launch,
    Program,
    Provenance,
    Ref,
    Specialization,
    Step,
    Stored,
    TensorOrigin,
    references,
)

aten = torch.ops.aten

_SPREAD_OF_STATISTICS = 1e-5


class LoweredAttention(NamedTuple):
    """A kernel, and the steps that run it in place of one call."""

    tiling: Tiling | DecodeTiling
    launch: Launch
    kernel: Kernel
    steps: list[Step]
    read: list[Node]
    written: list[Node]


def _inputs(tiling: Tiling) -> list[tuple[Node, str, Node]]:
    """Each tensor that the kernel reads: the node by which it is known there, its name, and the call's operand."""
    x, op = tiling.x, tiling.op
    named = {"q": x.query, "k": x.key, "v": x.value, "do": x.gradient, "log_sums": x.log_sums, "deltas": x.deltas}
    if tiling.block_sizes[1] < WHOLE_LENGTH:
        names = ("partial_counts", "partial_blocks", "full_counts", "full_blocks")
        named |= zip(names, x.block_lists(op.owns_keys), strict=True)
    first_names = {tensor: name for name, tensor in reversed(named.items()) if tensor is not None}
    found = [(tensor, name, tensor) for tensor, name in reversed(first_names.items())]
    loaded = dict.fromkeys(load.buffer for load in op.functions.nest(*tiling.function_roots).loads)
    captured = [*x.score_tensors, *x.mask_tensors]
    return found + [(buffer, f"in{k}", captured[op.functions.tensors[buffer]]) for k, buffer in enumerate(loaded)]


def _variant(tiling: Tiling, inputs: Sequence[tuple[Node, str, Node]], results: Sequence[Node]) -> Variant:
    op, count = tiling.op, len(tiling.op.results)
    is_wide = any(typical(buffer.layout.span) >= INDEX_LIMIT for buffer in op.functions.tensors if buffer.type)
    b = KernelBuilder(DType.u64 if is_wide else DType.u32)
    for buffer, name, _ in inputs:
        b.declare(buffer, name, dtype_of(buffer), writable=False)
    names = [*(result.value for result in op.results), *(f"gradient{k}" for k in op.captured)]
    for tensor, name in zip(results, names, strict=True):
        b.declare(tensor, name, dtype_of(tensor), writable=True)
    pipeline = (WgmmaPipeline if tiling.has_warpgroups else MmaPipeline)(b, tiling, place_of_block(b, tiling))
    outputs, captured = zip(op.results, results, strict=False), zip(op.captured, results[count:], strict=True)
    AttentionBuilder(pipeline, dict(outputs), dict(captured)).build()
    name, tensors = f"{op.__name__}{'_forward' * op.is_forward}", [*(tensor for tensor, _, _ in inputs), *results]
    variant = _printed(b, name, tiling, tiling.all_tiles * tiling.splits, tensors)
    return replace(variant, kernel=replace(variant.kernel, has_warpgroups=tiling.has_warpgroups))


def _printed(
    b: KernelBuilder, name: str, tiling: Tiling | DecodeTiling, blocks: Size, tensors: Sequence[Node]
) -> Variant:
    header, parameters = [f"{blocks} blocks of {tiling.threads} threads: {tiling}"], b.parameters()
    header += [f"{b.pointer(tensor).identifier}: {tensor.tensor}" for tensor in tensors]
    source = print_kernel(name, (parameter.name for parameter in parameters), [*map(Comment, header), *b.statements])
    kernel = Kernel(name, source, parameters, tiling.threads, 1, dynamic_bytes(shared_buffers(b.statements)))
    return Variant(kernel, blocks, b.scratch_buffers(), tuple(b.sizes), maps=b.tensor_maps())


def _results_of(call: Node, graph: Graph) -> list[Node]:
    """The nodes that take each result of `call`. The first result is computed even if only the others are used."""
    found = {node.args[1]: node for node in graph.successors[call] if node.target is operator.getitem}
    if 0 not in found:
        x = Operands(*call.args)
        sizes = (*x.query.layout.sizes[:3], (x.value if call.target.is_forward else x.query).layout.sizes[3])
        type = TensorType(x.query.tensor.dtype, x.query.tensor.device, dense(sizes))
        found[0] = Node(f"{call.name} unused", call.position, Kind.META, type=type)
    return [found[k] for k in sorted(found)]


def lower_attention(call: Node, graph: Graph, target: Target) -> LoweredAttention:
    """Lowers a call of `graph`, whose target `is_generated`."""
    if call.target is DECODE_ATTENTION:
        return _lower_decode(call, target)
    op: AttentionOp = call.target
    results = _results_of(call, graph)
    tiling = choose_tiling(op, Operands(*call.args), target)
    inputs = _inputs(tiling)
    stores = [_stored(op, k, result, tiling) for k, result in enumerate(results)]
    spans = (buffer.layout.span for buffer in op.functions.tensors if buffer.type)
    limits = [Range(s, high=INDEX_LIMIT) for s in spans if isinstance(s, Symbolic) and typical(s) < INDEX_LIMIT]
    read = [operand for _, _, operand in inputs]
    lowered = _launched(
        call, tiling, _variant(tiling, inputs, results), read, dict(zip(results, stores, strict=True)), limits
    )
    zeroing = (Call(result.name, torch.Tensor.zero_, (Ref(result.name),)) for result in results[len(op.results) :])
    return lowered._replace(steps=[*lowered.steps[:-1], *zeroing, lowered.launch])


def _lower_decode(call: Node, target: Target) -> LoweredAttention:
    tiling, b, starts_early = DecodeTiling(target, *call.args), KernelBuilder(), target.has_dependent_launch
    names = {tensor: name for name, tensor in zip(("q", "k", "v", "mask"), call.args, strict=False) if tensor}
    for tensor, name in names.items():
        b.declare(tensor, name, dtype_of(tensor), writable=False, aliased=starts_early)
    b.declare(call, "out", dtype_of(call), writable=True)
    DecodeBuilder(b, tiling, call).build(starts_early)
    variant = _printed(b, "attention_decode", tiling, tiling.tiles * tiling.splits, [*names, call])
    variant = replace(variant, kernel=replace(variant.kernel, cluster=tiling.cluster, starts_early=starts_early))
    stored = Stored(call.name, Ref(call.name), None, 2 * torch.finfo(call.tensor.dtype).eps)
    return _launched(call, tiling, variant, [*names], {call: stored})


def _launched(
    call: Node,
    tiling: Tiling | DecodeTiling,
    variant: Variant,
    read: list[Node],
    results: Mapping[Node, Stored],
    limits: Sequence[Range] = (),
) -> LoweredAttention:
    """The steps that run `variant` in place of `call`. `limits` are those that its sizes must keep besides."""
    tensors = [*read, *results]
    layouts = [tensor.layout for tensor in tensors]
    numbers = [*variant.sizes, *(n for layout in layouts for n in layout.numbers)]
    symbols = tuple(free_symbols(*(size for size in numbers if isinstance(size, Symbolic))))
    # Two operands can be one tensor, but a program's arguments have distinct names.
    aliases = [
        Call(f"{call.name} {k}", aten.alias.default, (Ref(t.name),)) for k, t in enumerate(read) if t in read[:k]
    ]
    own = [Ref(f"{call.name} {k}" if t in tensors[:k] else t.name) for k, t in enumerate(tensors)]
    args = tuple(dict.fromkeys([*own, *map(Ref, symbols), *references(refs_of(call.args))]))
    sizes = dict.fromkeys(size for layout in layouts for size in layout.sizes if isinstance(size, Symbolic))
    conditions = [Range(size, 1, INDEX_LIMIT // 2) for size in sizes]
    lines = tuple(str(line) for line in [user_line(call)] if line)
    always = Specialization((), variant, (variant,))
    launch = Launch(
        name=variant.kernel.name,
        key=-1,
        device=read[0].tensor.device,
        target=tiling.target,
        tensors=tuple(own),
        numbers=(),
        symbols=symbols,
        args=args,
        borrowed=frozenset(own[: len(read)]),
        stores=tuple(results.values()),
        provenance=Provenance(
            tuple(TensorOrigin(f"{t.name}, {t.tensor}", lines) for t in tensors),
            {call.name: "".join(lines)},
            (),
        ),
        fallback=_in_pytorch(call, [*results], args),
        precondition=(*conditions, *limits),
        general=always,
        specializations=(always,),
    )
    launch = replace(launch, library=_on_aligned_copies(launch, variant))
    steps: list[Step] = [*aliases, *(allocation(result.name, result.tensor) for result in results)]
    return LoweredAttention(tiling, launch, variant.kernel, [*steps, launch], read, [*results])


def _stored(op: AttentionOp, position: int, result: Node, tiling: Tiling) -> Stored:
    """A captured tensor's gradient is added to zeros. Under its buffer's own name, `verify` would overwrite those."""
    name = result.name if position < len(op.results) else f"the sum in {result.name}"
    return Stored(name, Ref(result.name), None, _spread(op, result, tiling))


def _spread(op: AttentionOp, result: Node, tiling: Tiling) -> float:
    """Weights are rounded to 16 bits before they are summed. Only the forward's statistics never meet that."""
    is_statistic = op.is_forward and result.tensor.dtype is torch.float32
    return _SPREAD_OF_STATISTICS if is_statistic else 2 * torch.finfo(tiling.dtype.torch).eps


def _in_pytorch(call: Node, results: Sequence[Node], args: Sequence[Ref]) -> Program:
    whole = f"{call.name} value"
    steps: list[Step] = [replace(call_of(call), result=whole)]
    for k, result in enumerate(results):
        if result is not call:
            steps.append(Call(f"{result.name} value", operator.getitem, (Ref(whole), k)))
        steps.append(Call(result.name, aten.copy_.default, (Ref(result.name), Ref(f"{result.name} value"))))
    return Program(tuple(ref.name for ref in args), {}, tuple(steps), ())


def _on_aligned_copies(launch: Launch, variant: Variant) -> Program:
    """The same launch on copies of the tensors that TMA reads, for a call in which one starts off 16 bytes."""
    mapped = dict.fromkeys(each.tensor for each in variant.maps)
    steps = [Call(launch.tensors[k].name, buffers.aligned_copy, (launch.tensors[k],)) for k in mapped]
    return Program(tuple(ref.name for ref in launch.args), {}, (*steps, launch), ())
