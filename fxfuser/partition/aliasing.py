"""Reads an ATen FX graph into a `Graph`, telling views from compute by storage and strides."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxfuser.core.collectives import WRITTEN_NAMES, is_asynchronous, is_collective, is_wait, written_operands
from fxfuser.core.layout import Batch, Layout, TensorType
from fxfuser.core.sizes import Symbolic, free_symbols, product, quotient, typical
from fxfuser.core.storages import is_strided, storages_in, tensors_in
from fxfuser.core.torch_internals import is_builtin, storage_identity
from fxfuser.partition.accesses import Accesses
from fxfuser.partition.graph import Graph, HostNumber, Kind, Node, Rules
from fxfuser.partition.symbols import Symbols

aten = torch.ops.aten

SIZE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
ALLOCATIONS = (
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.empty_permuted,
    aten.new_empty,
    aten.new_empty_strided,
)
_CHECKS = (aten._assert_scalar, aten._assert_async)
_ITEM = aten._local_scalar_dense.default
_NUMBER_TYPES: dict[Any, torch.dtype] = {
    **dict.fromkeys((float, torch.SymFloat), torch.float64),
    **dict.fromkeys((int, torch.SymInt), torch.int64),
    **dict.fromkeys((bool, torch.SymBool), torch.bool),
}
STORAGE_READERS = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)


def read_graph(fx_graph: fx.Graph, module: fx.GraphModule, rules: Rules, frees_arguments: bool = False) -> Graph:
    """Translates `fx_graph` and drops its dead nodes.

    Every node needs its fake value in `meta["val"]`, as AOTAutograd and `make_fx` leave it.
    """
    reader = _Reader(fx_graph, module, rules)
    outputs: tuple[Any, ...] = ()
    for fx_node in fx_graph.nodes:
        if fx_node.op == "output":
            outputs = tuple(reader.translate(fx_node.args[0]))
        else:
            reader.read(fx_node)
    arguments = tuple(reader.nodes[fx_node] for fx_node in fx_graph.find_nodes(op="placeholder"))
    live = {*arguments, *reader.effects, *(output for output in outputs if isinstance(output, Node))}
    for node in reversed(reader.order):
        if node in live:
            live.update(node.inputs, node.numbers)
    nodes = tuple(node for node in reader.order if node in live)
    waits = _waits(nodes, reader.collectives, reader.writes)
    follows = _ordering(nodes, reader.effects, reader.writes, waits)
    first: dict[int, int] = {}
    tensors = (node for node in arguments if node.type)
    traced = {node: first.setdefault(storage_identity(reader.values[node]), node.position) for node in tensors}
    sources = {symbol: source for symbol, source in reader.symbols.sources.items() if source.node in live}
    return Graph(
        nodes,
        arguments,
        outputs,
        follows,
        frozenset(reader.read_as_storage),
        traced,
        sources,
        frees_arguments,
        {collective: tuple(w for w in waits if waits[w] is collective) for collective in reader.collectives},
        waits,
        frozenset(node for fx_node, node in reader.nodes.items() if fx_node.meta.get("in_flight")),
        frozenset(node for fx_node, node in reader.nodes.items() if fx_node.meta.get("is_held")),
        _updated(nodes, reader.writes),
    )


def _updated(nodes: tuple[Node, ...], writes: dict[Node, list[Node]]) -> frozenset[Node]:
    """Finds `Graph.updated`. An ATen op returns what it updates, and a custom op or a Triton kernel need not."""
    returning = (node for node in nodes if node.parent and node.kind in (Kind.COMPUTE, Kind.ATEN))
    others = (node for node in writes if not (is_wait(node.target) or is_asynchronous(node.target)))
    return frozenset([*(s for node in returning for s in node.storages), *(s for node in others for s in writes[node])])


def _waits(nodes: tuple[Node, ...], collectives: list[Node], writes: dict[Node, list[Node]]) -> dict[Node, Node | None]:
    """Maps each wait to the collective that fills its operand, or to None if that is in another graph."""
    fillers: dict[Node, Node] = {}
    waits: dict[Node, Node | None] = {}
    issued = set(collectives)
    for node in nodes:
        if node in issued:
            fillers.update(dict.fromkeys([node, *writes.get(node, ())], node))
        elif node.target is operator.getitem and node.args[0] in fillers:
            fillers[node] = fillers[node.args[0]]
        elif is_wait(node.target):
            waits[node] = fillers.get(node.inputs[0].storage)
    return waits


def _effect_order(effects: list[Node]) -> dict[Node, list[Node]]:
    """Chains the calls that have effects, so that they keep their order.

    Later collectives and ATen ops may pass a wait. Other code may not, since it may use the wait as a barrier.
    """
    follows: dict[Node, list[Node]] = defaultdict(list)
    last: list[Node] = []
    open_waits: list[Node] = []
    for call in (effect for effect in effects if effect.kind is not Kind.COMPUTE):
        follows[call] += last
        if is_wait(call.target):
            open_waits.append(call)
            continue
        if not (is_asynchronous(call.target) or is_builtin(call.target)):
            follows[call] += open_waits
            open_waits = []
        last = [call]
    return follows


def _ordering(
    nodes: tuple[Node, ...], effects: list[Node], writes: dict[Node, list[Node]], waits: dict[Node, Node | None]
) -> dict[Node, tuple[Node, ...]]:
    """Finds `Graph.follows`: the order of effects, of checks, and of the reads and writes of updated tensors."""
    follows = _effect_order(effects)
    accesses = {storage: Accesses(storage) for written in writes.values() for storage in written}
    last_check: list[Node] = []
    for node in nodes:
        if getattr(node.target, "overloadpacket", None) in _CHECKS:
            last_check = [node]
        elif node.kind is Kind.COMPUTE:
            # A failed check must stop an update, and an access at a position that came from data.
            views = (view for tensor in node.inputs for view in tensor.view_chain())
            if node.updates_in_place or node.numbers or any(view.numbers for view in views):
                follows[node] += last_check
        if node.kind in (Kind.COMPUTE, Kind.ATEN) or node.target is _ITEM:
            collective = waits.get(node)  # A collective reads its operands until its wait.
            needs = node.needs + (collective.needs if collective else ())
            for storage in dict.fromkeys(s for need in needs for s in need.storages if s in accesses):
                follows[node] += accesses[storage].add(node, is_write=storage in writes.get(node, ()))
    return {node: tuple(earlier) for node, earlier in follows.items() if earlier}


def _found(kind: Any, arguments: Any) -> list[Any]:
    """The instances of `kind` among nested arguments."""
    found: list[Any] = []

    def visit(item: Any) -> None:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, (list, tuple, dict)):
            for inner in item.values() if isinstance(item, dict) else item:
                visit(inner)

    visit(arguments)
    return list(dict.fromkeys(found))


def _storages(*fx_nodes: fx.Node) -> set[int]:
    return storages_in([node.meta.get("val") for node in fx_nodes])


def _packet(fx_node: fx.Node) -> Any:
    return getattr(fx_node.target, "overloadpacket", None)


class _Reader:
    """Makes a `Node` of each FX node, in program order."""

    def __init__(self, fx_graph: fx.Graph, module: fx.GraphModule, rules: Rules) -> None:
        self.module, self.rules = module, rules
        self.nodes: dict[fx.Node, Node] = {}
        self.order: list[Node] = []
        self.effects: list[Node] = []
        self.collectives: list[Node] = []
        self.writes: dict[Node, list[Node]] = {}
        self.read_as_storage: set[Node] = set()
        self.values: dict[Node, Any] = {}
        traced = (t for fx_node in fx_graph.nodes for t in tensors_in(fx_node.meta.get("val")))
        self.symbols = Symbols(filter(is_strided, traced))
        # Each member of a list looks at all the list's storages, so they are found once.
        self._storages_of = functools.cache(_storages)
        self._written = {fx_node: written for fx_node in fx_graph.nodes if (written := written_operands(fx_node))}
        self._overwritten = _storages(*(target for written in self._written.values() for target in written))
        self._restrided = _storages(*(n.args[0] for n in fx_graph.nodes if _packet(n) in STORAGE_READERS))

    def translate(self, argument: Any) -> Any:
        return fx.node.map_arg(argument, self.nodes.__getitem__)  # type: ignore[arg-type]

    def read(self, fx_node: fx.Node) -> None:
        value = fx_node.meta.get("val")
        if fx_node.op == "call_function":
            node = self._call(fx_node, value)
        elif fx_node.op in ("placeholder", "get_attr"):
            constant = operator.attrgetter(str(fx_node.target))(self.module) if fx_node.op == "get_attr" else None
            value = constant if value is None else value
            logical = fx_node.meta.get("logical")
            node = Node(fx_node.name, len(self.order), Kind.INPUT, constant, logical=logical, **self._buffer(value))
        else:
            raise ValueError(f"expected an ATen graph, but {fx_node.name} is a {fx_node.op}")
        self.order.append(node)
        self.values[node] = value
        if node.kind not in (Kind.COMPUTE, Kind.VIEW):
            self.symbols.note(node, value)
        # An update's result is its destination; `follows` keeps later readers behind it.
        self.nodes[fx_node] = node.parent if node.updates_in_place and node.parent else node

    def _buffer(self, value: Any, batch: Batch | None = None) -> dict[str, Any]:
        """The `type` and `new_bytes` of a node whose value is a base buffer."""
        size, distance = self.symbols.size, functools.partial(self.symbols.size, is_distance=True)
        count = sum(typical(product(map(size, t.shape))) * t.itemsize for t in tensors_in(value) if not t.is_nested)
        if not is_strided(value) or value.is_neg() or value.is_conj() or value.is_quantized:
            return {"type": None, "new_bytes": count}
        layout = Layout(tuple(map(size, value.shape)), tuple(map(distance, value.stride())))
        type = TensorType(value.dtype, value.device, layout, distance(value.storage_offset()), batch)
        return {"type": type, "new_bytes": count}

    def _call(self, fx_node: fx.Node, value: Any) -> Node:
        target, written = fx_node.target, self._written.get(fx_node, [])
        storages = self._storages_of(fx_node)
        aliased = next((self.nodes[n] for n in fx_node.all_input_nodes if storages & self._storages_of(n)), None)
        fields = {
            "name": fx_node.name,
            "position": len(self.order),
            "target": target,
            "args": self.translate(fx_node.args),
            "kwargs": self.translate(fx_node.kwargs),
            "inputs": tuple(dict.fromkeys(self.nodes[n] for n in fx_node.all_input_nodes)),
            "note": fx_node.meta.get("note", ""),
            "origin": fx_node.meta.get("stack_trace") or "",
            "logical": fx_node.meta.get("logical"),
            **self._buffer(value, fx_node.meta.get("batch")),
        }
        if target is list or (target is operator.getitem and (aliased is None or aliased.storage is aliased)):
            return Node(kind=Kind.META, **{**fields, "new_bytes": 0 if target is list else fields["new_bytes"]})
        if aliased is not None:
            fields.update(parent=aliased, new_bytes=0)
        is_known = is_builtin(target) or target is operator.getitem or bool(fx_node.meta.get("is_pure"))
        if _packet(fx_node) in STORAGE_READERS or not is_known:
            bases = (node.base for node in fields["inputs"])
            # A Triton kernel gets bare pointers. It cannot tell an argument from the copy that a CUDA graph makes.
            is_triton = WRITTEN_NAMES in fx_node.meta
            self.read_as_storage.update(base for base in bases if not (is_triton and base.kind is Kind.INPUT))

        is_random = is_builtin(target) and torch.Tag.nondeterministic_seeded in target.tags  # type: ignore[union-attr]
        is_pure = is_known and not written and not is_random
        if is_pure and self._holds_nothing(fx_node, fields["type"], aliased):
            layout = fields["type"].layout
            fields.update(target=torch.empty_strided, args=layout[:2], inputs=(), parent=None)
            fields.update(kwargs={"dtype": value.dtype, "device": value.device}, numbers=self._sources(layout))
            return Node(kind=Kind.META, **fields)
        if is_pure and aliased is not None:
            return self._alias(fx_node, value, aliased, fields)
        if _packet(fx_node) in SIZE_QUERIES and fields["inputs"][0].base.kind is Kind.COMPUTE:
            # Asking a result for its size must not force it into memory.
            size = self.symbols.size(value)
            if self.symbols.are_known(size):
                fields.update(target=int, args=(size,), kwargs={}, inputs=(), numbers=self._sources(size))
                return Node(kind=Kind.META, **fields)

        if self._moves_no_data(fx_node):
            node = Node(kind=Kind.META, **fields)
            has_effect = value is None or is_random
        else:
            node = self._compute(fields, storages) or Node(kind=Kind.ATEN, **fields)
            has_effect = not is_pure or value is None
        if has_effect:
            self.effects.append(node)
        if is_collective(fx_node):
            self.collectives.append(node)
        if written:
            self.writes[node] = [storage for destination in written for storage in self.nodes[destination].storages]
        return node

    def _moves_no_data(self, fx_node: fx.Node) -> bool:
        if fx_node.target is _ITEM:
            (operand,) = fx_node.all_input_nodes
            return operand.op == "placeholder" and operand.meta["val"].is_cpu
        if _packet(fx_node) in SIZE_QUERIES + ALLOCATIONS or fx_node.meta.get("is_bookkeeping"):
            return True
        return not any(any(True for _ in tensors_in(n.meta.get("val"))) for n in (fx_node, *fx_node.all_input_nodes))

    def _holds_nothing(self, fx_node: fx.Node, type: TensorType | None, aliased: Node | None) -> bool:
        """Whether the result is uninitialized or has no elements, so that `empty_strided` can make it."""
        if type is None or not self.symbols.are_known(*type.layout.numbers) or fx_node.kwargs.get("pin_memory"):
            return False
        if _packet(fx_node) in ALLOCATIONS:
            return True
        is_empty = type.layout.numel == 0 and not _storages(fx_node) & self._restrided
        return is_empty and (aliased is None or aliased.base.kind is Kind.COMPUTE)

    def _sources(self, *holders: Any) -> tuple[Node, ...]:
        """The calls that must have run before the sizes and numbers in `holders` are known."""
        sources = map(self.symbols.sources.get, free_symbols(*_found(Symbolic, holders)))
        calls = [source.node for source in sources if source and source.node.kind is not Kind.INPUT]
        return tuple(dict.fromkeys([*calls, *(number.node for number in _found(HostNumber, holders))]))

    def _with_arguments(self, fields: dict[str, Any], replace: Callable[[Node], Any]) -> dict[str, Any]:
        """`fields`, with each symbolic integer argument as a size, and each other node replaced."""

        def argument(item: Any) -> Any:
            if isinstance(item, (list, tuple)) and not isinstance(item, TensorType):
                return tuple(map(argument, item)) if isinstance(item, tuple) else list(map(argument, item))
            if not isinstance(item, Node):
                return item
            value = self.values[item]
            is_size = type(value) in (int, torch.SymInt) and self.symbols.are_known(self.symbols.size(value))
            return self.symbols.size(value) if is_size else replace(item)

        args, kwargs = argument(fields["args"]), {name: argument(item) for name, item in fields["kwargs"].items()}
        inputs = tuple(_found(Node, (args, kwargs)))
        numbers = self._sources(args, kwargs, fields["type"])
        return {**fields, "args": args, "kwargs": kwargs, "inputs": inputs, "numbers": numbers}

    def _alias(self, fx_node: fx.Node, value: Any, parent: Node, fields: dict[str, Any]) -> Node:
        """A view if the result has a known layout over its base, and otherwise a meta call."""
        base, own = parent.base, fields["type"]
        if base.type is None or (own is None and not isinstance(value, (list, tuple))):
            return self._pointer_of_its_own(parent, fields)
        if own is not None:
            # An argument's own offset changes from call to call, and so does what an absolute one means.
            needs_offset = own.dtype != base.tensor.dtype or _packet(fx_node) is aten.as_strided
            if needs_offset and base.kind is not Kind.COMPUTE:
                return self._pointer_of_its_own(parent, fields)
            distance = own.storage_offset * own.dtype.itemsize - base.tensor.storage_offset * base.tensor.dtype.itemsize
            offset = quotient(distance, own.dtype.itemsize)
            if offset is None or not self.symbols.are_known(offset, *own.layout.numbers):
                return self._pointer_of_its_own(parent, fields)
            layout = own.layout._replace(offset=offset)
            fields["type"] = own._replace(layout=layout, storage_offset=base.tensor.storage_offset)
        view = self._with_arguments(fields, lambda node: node)
        if any(type(self.values[node]) in _NUMBER_TYPES for node in view["inputs"]):
            return self._pointer_of_its_own(parent, {**fields, "type": own})
        return Node(kind=Kind.VIEW, **view)

    def _pointer_of_its_own(self, parent: Node, fields: dict[str, Any]) -> Node:
        """An alias that kernels take as a separate buffer. It may read any of its base, which must be stored whole."""
        self.read_as_storage.add(parent.base)
        return Node(kind=Kind.META, **fields)

    def _compute(self, fields: dict[str, Any], storages: set[int]) -> Node | None:
        """The node as a compute op; or None, with the reason left in `fields`."""
        target, result = fields["target"], fields["type"]
        takes_host_tensors = result and result.device.type != "cpu" and self.rules.takes_host_tensors(target)

        def number_or_tensor(node: Node) -> Node | HostNumber:
            held = node.type
            if takes_host_tensors and held and held.device.type == "cpu" and not (held.layout.sizes or held.batch):
                return HostNumber(node, held.dtype)
            dtype = _NUMBER_TYPES.get(type(self.values[node]))
            return HostNumber(node, dtype) if dtype else node

        ignored = self.rules.shape_only_arguments(target)
        args = tuple(a.type if k in ignored and a.type else a for k, a in enumerate(fields["args"]))
        node = Node(kind=Kind.COMPUTE, **self._with_arguments({**fields, "args": args}, number_or_tensor))
        node = self.rules.routed(node)
        reason = node.reason or self.rules.why_not_lowered(node) or self._why_not_fusible(node, storages)
        if reason is None:
            return node
        fields["reason"] = reason
        return None

    def _why_not_fusible(self, node: Node, storages: set[int]) -> str | None:
        layout = node.layout
        layouts = [tensor.layout for operand in node.inputs for tensor in (operand, operand.base)]
        if not self.symbols.are_known(*_found(Symbolic, (node.type, layouts, node.args))):
            return "one of its sizes is not known before it runs"
        # With symbolic sizes, each call checks for overlap again.
        if not layout.is_nested_at(typical):
            return "its result overlaps itself"
        made_from = (tensor for inner in node.inlined for tensor in inner.inputs)
        if any(storage_identity(self.values[tensor.storage]) in self._overwritten for tensor in made_from):
            return "what its weight is made from is updated in the same graph"
        if node.parent is not None:
            if any(operand.storage is node.storage for operand in _found(Node, (node.args[1:], node.kwargs))):
                return "it copies within one tensor"
        elif storages & self._overwritten:
            return "its result is updated in place"
        elif storages & self._restrided and (layout.span != layout.numel or node.tensor.storage_offset):
            return "as_strided can read the gaps in its result"
        return None
