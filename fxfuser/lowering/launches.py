"""Lowers a kernel partition to a launch, and adds variants to that launch as calls need them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fxfuser.core.layout import Layout, TensorType
from fxfuser.core.sizes import free_symbols
from fxfuser.language.kernel import Variant
from fxfuser.language.target import Target
from fxfuser.lowering.dense_variants import DenseVariants
from fxfuser.lowering.matmul_variants import MatmulVariants, library_route
from fxfuser.lowering.ops.table import aten
from fxfuser.lowering.provenance import provenance
from fxfuser.lowering.steps import allocation, call_of, filling_call, for_each_member, refs_of
from fxfuser.lowering.variants import Variants, sizes_of
from fxfuser.partition.graph import Group, Kind, Node, in_program_order
from fxfuser.partition.in_place_reuse import fills_its_buffer
from fxfuser.runtime.guards import Values
from fxfuser.runtime.program import Call, Launch, Program, Ref, Step, Stored

log = logging.getLogger(__name__)


class Specializer:
    """Makes the launches of one program, and keeps their groups so that `specialize` can lower them again."""

    def __init__(self, specializes: bool = True) -> None:
        self._specializes = specializes
        self._groups: list[tuple[Group, Target]] = []
        self._variants: dict[int, Variants | Exception] = {}
        """By the key of a launch. The error that lowering raised is reported when that launch is built."""
        self.on_launch: Callable[[Launch], object] = lambda launch: None
        """Is told of each launch of the plan as soon as it exists, so that its kernel can begin to compile."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Only its groups are saved. Their nodes come first and in order, or pickling would recurse through them."""
        nodes, pending = set[Node](), [op for group, _ in self._groups for op in group.with_inlined]
        while pending:
            if (node := pending.pop()) not in nodes:
                nodes.add(node)
                pending += [*node.inputs, *node.numbers, *filter(None, [node.parent])]
        return Specializer, (self._specializes,), {"_nodes": in_program_order(nodes), "_groups": self._groups}

    def launch_of(self, group: Group, target: Target) -> Launch:
        """Returns the step that runs `group`. Earlier steps must have allocated its results."""
        self._groups.append((group, target))
        found = self._variants_at(len(self._groups) - 1)
        variants = found if isinstance(found, Variants) else None
        tensors, numbers = (variants.general.buffers, variants.general.numbers) if variants else ((), ())
        symbols = tuple(free_symbols(*sizes_of(group)))
        fresh = [op for op, _ in group.stores if not op.updates_in_place]
        outside = [need for op in group.ops for need in (*op.needs, *op.numbers) if need not in group.ops]
        loose = [node for node in outside if node.kind is not Kind.COMPUTE or node.tensor.storage_offset]
        loose += [node for node in fresh if node.tensor.storage_offset]
        taken = (*refs_of(tensors), *refs_of(numbers), *map(Ref, symbols))
        args = (*taken, *(ref for ref in dict.fromkeys(refs_of([*outside, *fresh])) if ref not in taken))
        return Launch(
            name=variants.general.kernel.name if variants else "fallback",
            key=len(self._groups) - 1,
            device=group.ops[0].tensor.device,
            target=target,
            tensors=refs_of(tensors),
            numbers=refs_of(numbers),
            symbols=symbols,
            args=args,
            borrowed=frozenset(refs_of(loose)),
            stores=tuple(stored for store in group.stores for stored in _stored(*store)),
            provenance=provenance(group, tensors),
            fallback=_in_pytorch(group, args, fresh),
            precondition=variants.precondition if variants else (),
            general=variants.general_specialization if variants else None,
        )

    def variants_of(self, launch: Launch) -> Variants | None:
        """Returns what lowers `launch`, for reports. None if lowering failed."""
        found = self._variants_at(launch.key)
        return found if isinstance(found, Variants) else None

    def specialize(self, launch: Launch, values: Values, with_candidates: bool) -> Launch:
        """Adds a specialization for these sizes to `launch`. This is the hook that `runtime/dispatch.py` calls."""
        variants = self._variants_at(launch.key)
        if isinstance(variants, Exception):
            raise variants
        added = variants.specialize(values, with_candidates)
        if added.guard:
            log.info("%s is specialized for %s", launch.name, " and ".join(map(str, added.guard)))
        if isinstance(added.choice, Variant):
            log.debug("%s runs this kernel:\n%s", launch.name, added.choice.kernel.source)
        library = launch.library
        # A kernel with tensor maps hands a call with a misaligned tensor to the library route.
        if library is None and any(not isinstance(c, Variant) or c.maps for c in (added.choice, *added.candidates)):
            library = self._library_route(variants.group, launch)
        return replace(launch, specializations=(added, *launch.specializations), library=library)

    def _variants_at(self, key: int) -> Variants | Exception:
        if key not in self._variants:
            self._variants[key] = self._lower(*self._groups[key])
        return self._variants[key]

    def _lower(self, group: Group, target: Target) -> Variants | Exception:
        try:
            if group.matmuls:
                variants: Variants = MatmulVariants(group, target, self._specializes)
            elif group.dense_matmuls:
                variants = DenseVariants(group, target, self._specializes)
            else:
                variants = Variants(group, target, self._specializes)
        except Exception as error:
            log.info("lowering failed for the ops %s", list(group.ops), exc_info=True)
            return error
        log.info("kernel %s computes %s", variants.general.kernel.name, list(group.ops))
        return variants

    def _library_route(self, group: Group, launch: Launch) -> Program:
        """Returns kernels that store the matmuls' operands, cuBLAS, and a kernel for the ops after it."""
        route, given, steps = library_route(group), {ref.name for ref in launch.args}, list[Step]()
        made = dict.fromkeys([*(op for part in route.before for op, _ in part.stores), *route.calls])
        steps += [allocation(node.name, node.tensor) for node in made if node.name not in given]
        steps += (self.launch_of(part, launch.target) for part in route.before)
        views = {view for matmul in route.calls for tensor in matmul.arguments for view in tensor.view_chain()}
        steps += [*map(call_of, in_program_order(views)), *map(filling_call, route.calls)]
        steps += (self.launch_of(part, launch.target) for part in route.after)
        return Program(tuple(ref.name for ref in launch.args), {}, tuple(steps), ())


def _stored(op: Node, regions: Sequence[Layout]) -> list[Stored]:
    if op.updates_in_place and op.parent:
        return [Stored(op.name, Ref(op.parent.base.name), None)]
    is_whole = op.tensor.batch or tuple(regions) == (op.footprint,)
    return [Stored(op.name, Ref(op.name), region) for region in ([None] if is_whole else regions)]


def _in_pytorch(group: Group, args: tuple[Ref, ...], fresh: list[Node]) -> Program:
    """Returns the group's ops as ATen calls, which fill the buffers that its kernel would."""
    views = {view for op in group.ops for tensor in op.inputs for view in tensor.view_chain()}
    # A result may overwrite an operand that a later op still reads.
    overwritten = filter(fills_its_buffer, group.aliased - {op.storage for op in group.ops if op.updates_in_place})
    steps: list[Step] = [Call(n.name, aten.clone.default, (Ref(n.name),)) for n in in_program_order(overwritten)]
    for node in in_program_order({*group.with_inlined, *views}):
        call = call_of(node)
        shapes = {k: arg for k, arg in enumerate(call.args) if isinstance(arg, TensorType)}
        steps += [allocation(f"{node.name} {k}", type) for k, type in shapes.items()]
        arguments = tuple(Ref(f"{node.name} {k}") if k in shapes else arg for k, arg in enumerate(call.args))
        if node in fresh:
            steps.append(Call(f"{node.name} value", call.function, arguments, call.kwargs))
            copy = Call(node.name, aten.copy_.default, (Ref(node.name), Ref(f"{node.name} value")))
            steps.append(for_each_member(copy) if node.tensor.batch else copy)
        else:
            steps.append(Call(node.name, call.function, arguments, call.kwargs))
    return Program(tuple(ref.name for ref in args), {}, tuple(steps), ())
