"""Reads an ATen FX graph into a `Graph`, telling views from compute by storage and strides."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fxfuser.partition.graph import Graph, Kind, Node, Rules
from fxfuser.partition.layout import Layout, TensorType
from fxfuser.partition.sizes import Size, monomial, product, quotient, typical
from fxfuser.torch_internals import OpOverload, argument_names, mutated_arguments, size_factors, storage_identity

aten = torch.ops.aten

_SIZE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
_ALLOCATIONS = (
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.empty_permuted,
    aten.new_empty,
    aten.new_empty_strided,
)
_STORAGE_READERS = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)


def read_graph(module: fx.GraphModule, rules: Rules, frees_arguments: bool = False) -> Graph:
    """Every node needs its fake value in `meta["val"]`, as AOTAutograd and `make_fx` leave it."""
    reader = _Reader(module, rules)
    outputs: tuple[Any, ...] = ()
    for fx_node in module.graph.nodes:
        if fx_node.op == "output":
            outputs = tuple(reader.translate(fx_node.args[0]))
        else:
            reader.read(fx_node)
    arguments = tuple(reader.nodes[fx_node] for fx_node in module.graph.find_nodes(op="placeholder"))
    live = {*arguments, *reader.effects, *(output for output in outputs if isinstance(output, Node))}
    for node in reversed(reader.order):
        if node in live:
            live.update(node.inputs)
    nodes = tuple(node for node in reader.order if node in live)
    follows = _ordering(nodes, reader.effects, reader.writes)
    first: dict[int, int] = {}
    tensors = (node for node in arguments if node.type)
    traced = {node: first.setdefault(storage_identity(reader.values[node]), node.position) for node in tensors}
    return Graph(nodes, arguments, outputs, follows, frozenset(reader.read_as_storage), traced, frees_arguments)


def _ordering(
    nodes: tuple[Node, ...], effects: list[Node], writes: dict[Node, list[Node]]
) -> dict[Node, tuple[Node, ...]]:
    follows: dict[Node, list[Node]] = defaultdict(list)
    calls = [effect for effect in effects if effect.kind is not Kind.COMPUTE]
    for earlier, later in itertools.pairwise(calls):
        follows[later].append(earlier)
    readers: dict[Node, list[Node]] = {storage: [] for written in writes.values() for storage in written}
    writer: dict[Node, Node] = {}
    for node in nodes:
        if node.kind in (Kind.COMPUTE, Kind.ATEN):
            touched = [s for s in dict.fromkeys(need.storage for need in node.needs) if s in readers]
            follows[node] += [writer[storage] for storage in touched if storage in writer]
            for storage in touched:
                if storage in writes.get(node, ()):
                    follows[node] += readers[storage]
                    readers[storage], writer[storage] = [], node
                else:
                    readers[storage].append(node)
    return {node: tuple(earlier) for node, earlier in follows.items() if earlier}


def _size(size: int | torch.SymInt) -> Size:
    return size if isinstance(size, int) else monomial(*size_factors(size))


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors(item)
    elif isinstance(value, torch.Tensor):
        yield value


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


def _storages(*fx_nodes: fx.Node) -> set[int]:
    return {storage_identity(t) for n in fx_nodes for t in _tensors(n.meta.get("val")) if _is_strided(t)}


def _tensor_type(value: Any) -> TensorType | None:
    """The type of `value`, taken as a base buffer."""
    if not _is_strided(value) or value.is_neg() or value.is_conj() or value.is_quantized:
        return None
    layout = Layout(tuple(map(_size, value.shape)), tuple(map(_size, value.stride())))
    return TensorType(value.dtype, value.device, layout, _size(value.storage_offset()))


def _packet(fx_node: fx.Node) -> Any:
    return getattr(fx_node.target, "overloadpacket", None)


def _is_builtin(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.namespace in ("aten", "prims")


def _written(fx_node: fx.Node) -> list[fx.Node]:
    written: list[fx.Node] = []
    if isinstance(fx_node.target, OpOverload) and (names := mutated_arguments(fx_node.target)):
        given = {**dict(zip(argument_names(fx_node.target), fx_node.args, strict=False)), **fx_node.kwargs}
        fx.node.map_arg([given.get(name) for name in names], written.append)
    return written


class _Reader:
    def __init__(self, module: fx.GraphModule, rules: Rules) -> None:
        self.module, self.rules = module, rules
        self.nodes: dict[fx.Node, Node] = {}
        self.order: list[Node] = []
        self.effects: list[Node] = []
        self.writes: dict[Node, list[Node]] = {}
        self.read_as_storage: set[Node] = set()
        self.values: dict[Node, Any] = {}
        self._written = {fx_node: written for fx_node in module.graph.nodes if (written := _written(fx_node))}
        self._overwritten = _storages(*(target for written in self._written.values() for target in written))
        self._restrided = _storages(*(n.args[0] for n in module.graph.nodes if _packet(n) in _STORAGE_READERS))

    def translate(self, argument: Any) -> Any:
        return fx.node.map_arg(argument, self.nodes.__getitem__)  # type: ignore[arg-type]

    def read(self, fx_node: fx.Node) -> None:
        value = fx_node.meta.get("val")
        if fx_node.op == "call_function":
            node = self._call(fx_node, value)
        elif fx_node.op in ("placeholder", "get_attr"):
            constant = operator.attrgetter(str(fx_node.target))(self.module) if fx_node.op == "get_attr" else None
            value = constant if value is None else value
            node = Node(fx_node.name, len(self.order), Kind.INPUT, constant, **self._buffer(value))
        else:
            raise ValueError(f"expected an ATen graph, but {fx_node.name} is a {fx_node.op}")
        self.order.append(node)
        self.values[node] = value
        # An update's result is its destination; `follows` keeps later readers behind it.
        self.nodes[fx_node] = node.parent if node.updates_in_place and node.parent else node

    @staticmethod
    def _buffer(value: Any) -> dict[str, Any]:
        size = sum(typical(product(map(_size, t.shape))) * t.itemsize for t in _tensors(value) if not t.is_nested)
        return {"type": _tensor_type(value), "new_bytes": size}

    def _call(self, fx_node: fx.Node, value: Any) -> Node:
        target, written = fx_node.target, self._written.get(fx_node, [])
        storages = _storages(fx_node)
        aliased = next((self.nodes[n] for n in fx_node.all_input_nodes if storages & _storages(n)), None)
        fields = {
            "name": fx_node.name,
            "position": len(self.order),
            "target": target,
            "args": self.translate(fx_node.args),
            "kwargs": self.translate(fx_node.kwargs),
            "inputs": tuple(dict.fromkeys(self.nodes[n] for n in fx_node.all_input_nodes)),
            "origin": fx_node.meta.get("stack_trace") or "",
            **self._buffer(value),
        }
        if target is operator.getitem and (aliased is None or aliased.storage is aliased):
            return Node(kind=Kind.META, **fields)
        if aliased is not None:
            fields.update(parent=aliased, new_bytes=0)
        if _packet(fx_node) in _STORAGE_READERS or not (_is_builtin(target) or target is operator.getitem):
            self.read_as_storage.update(node.base for node in fields["inputs"])

        is_random = _is_builtin(target) and torch.Tag.nondeterministic_seeded in target.tags  # type: ignore[union-attr]
        is_pure = (_is_builtin(target) or target is operator.getitem) and not written and not is_random
        if is_pure and self._holds_nothing(fx_node, fields["type"], aliased) and not storages & self._restrided:
            fields.update(target=torch.empty_strided, args=fields["type"].layout[:2], inputs=(), parent=None)
            return Node(kind=Kind.META, **{**fields, "kwargs": {"dtype": value.dtype, "device": value.device}})
        if is_pure and aliased is not None:
            return self._alias(fx_node, value, aliased, fields)

        touches_tensors = any(
            any(True for _ in _tensors(n.meta.get("val"))) for n in (fx_node, *fx_node.all_input_nodes)
        )
        if _packet(fx_node) in _SIZE_QUERIES + _ALLOCATIONS or not touches_tensors:
            node = Node(kind=Kind.META, **fields)
            has_effect = value is None
        else:
            node = self._compute(fields, storages) or Node(kind=Kind.ATEN, **fields)
            has_effect = not is_pure or value is None
        if has_effect:
            self.effects.append(node)
        if written:
            self.writes[node] = [self.nodes[destination].storage for destination in written]
        return node

    @staticmethod
    def _holds_nothing(fx_node: fx.Node, type: TensorType | None, aliased: Node | None) -> bool:
        if type is None or not type.layout.is_static or fx_node.kwargs.get("pin_memory"):
            return False
        if aliased is not None:
            return type.layout.numel == 0 and aliased.base.kind is Kind.COMPUTE
        return type.layout.numel == 0 or _packet(fx_node) in _ALLOCATIONS

    def _alias(self, fx_node: fx.Node, value: Any, parent: Node, fields: dict[str, Any]) -> Node:
        base, own = parent.base, fields["type"]
        if base.type is None or (own is None and not isinstance(value, (list, tuple))):
            return self._pointer_of_its_own(parent, fields)
        if own is None:
            return Node(kind=Kind.VIEW, **fields)
        base_value = self.values[base]
        if base.kind is not Kind.COMPUTE:
            # An argument's own offset changes from call to call, and so does what an absolute one means.
            if own.dtype != base.tensor.dtype or _packet(fx_node) is aten.as_strided:
                return self._pointer_of_its_own(parent, fields)
        elif value.is_complex():
            return self._pointer_of_its_own(parent, fields)
        distance = _size(value.storage_offset() * value.itemsize - base_value.storage_offset() * base_value.itemsize)
        offset = quotient(distance, value.itemsize)
        if offset is None:
            return self._pointer_of_its_own(parent, fields)
        fields["type"] = own._replace(
            layout=own.layout._replace(offset=offset), storage_offset=base.tensor.storage_offset
        )
        return Node(kind=Kind.VIEW, **fields)

    def _pointer_of_its_own(self, parent: Node, fields: dict[str, Any]) -> Node:
        self.read_as_storage.add(parent.base)
        return Node(kind=Kind.META, **fields)

    def _compute(self, fields: dict[str, Any], storages: set[int]) -> Node | None:
        """The node as a compute op; or None, with the reason left in `fields`."""
        ignored = self.rules.shape_only_arguments(fields["target"])
        args = tuple(a.type if k in ignored and a.type else a for k, a in enumerate(fields["args"]))
        inputs: list[Node] = []
        fx.node.map_aggregate((args, fields["kwargs"]), lambda a: inputs.append(a) if isinstance(a, Node) else None)
        node = Node(kind=Kind.COMPUTE, **{**fields, "args": args, "inputs": tuple(dict.fromkeys(inputs))})
        reason = self.rules.why_not_lowered(node) or self._why_not_fusible(node, storages)
        if reason is None:
            return node
        fields["reason"] = reason
        return None

    def _why_not_fusible(self, node: Node, storages: set[int]) -> str | None:
        layout = node.layout
        if not layout.is_nested:
            return "its result overlaps itself"
        if node.parent is not None:
            if node.storage.kind is not Kind.INPUT:
                return "it updates an intermediate"
            if len(node.inputs) < 2 or any(operand.storage is node.storage for operand in node.operands):
                return "it copies within one tensor"
        elif storages & self._overwritten:
            return "its result is updated in place"
        elif storages & self._restrided and (layout.span != layout.numel or node.tensor.storage_offset):
            return "as_strided can read the gaps in its result"
        return None
