"""Learns what the calls of Dynamo's graph do, by tracing each alone into ATen ops on its example values."""

import contextlib
import logging
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxfuser.core.storages import storages_in
from fxfuser.core.torch_internals import (
    OpOverload,
    TorchDispatchMode,
    arguments_by_name,
    constant_of,
    enable_python_dispatcher,
    expression_of,
    fake_mode_of,
    is_plain_fake,
    mutated_arguments,
    no_function_modes,
    no_new_guards,
    storage_identity,
    tree_leaves,
)
from fxfuser.frontend.attention.settings import Settings
from fxfuser.frontend.workarounds import example_tensor, name_of

aten = torch.ops.aten
log = logging.getLogger(__name__)

# These read no element of a tensor. Each has its fill value, or the name of the argument that gives it.
_FILLS: dict[str, Any] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero_"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    **{"scalar_tensor": "s", "fill_": "value"},
}
_EMPTY = ("empty_like", "new_empty")
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.Size, torch.dtype, torch.device)
# One function from each module whose functions are plain ops.
_MODULES = {f.__module__ for f in (operator.add, torch.add, torch.einsum, F.softmax, F.linear, Tensor.unflatten)}
_QUERIES = {"size", "sym_size", "stride", "sym_stride", "numel", "dim"}


class NotFused(Exception):
    """An attention cannot take some route. The message says why, for `explain`."""


def size_expression(size: Any) -> sympy.Expr:
    return sympy.Integer(size) if isinstance(size, int) else expression_of(size)


@dataclass(eq=False)
class Value:
    """A tensor at one point of the program, and the ATen op that made it, if known. An update makes a new value."""

    fake: Tensor
    op: OpOverload | None = None
    args: dict[str, Any] = field(default_factory=dict)
    """By name and in the schema's order, with a `Value` for each tensor."""
    call: fx.Node | None = None
    """The call that ran `op`, or after which `node` holds this value."""
    node: fx.Node | None = None
    """The node that gives it. A tensor inside a call has none."""
    is_trained: bool = False
    """Of an argument of a traced call: whether it needs a gradient."""

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__ if self.op else ""

    @property
    def operands(self) -> list["Value"]:
        return [leaf for leaf in tree_leaves(self.args) if isinstance(leaf, Value)]

    @property
    def first(self) -> Any:
        return next(iter(self.args.values()))

    @property
    def shape(self) -> tuple[sympy.Expr, ...]:
        return tuple(map(size_expression, self.fake.shape))

    @property
    def needs_gradient(self) -> bool:
        example = example_tensor(self.node)
        if example is None:
            return self.is_trained or any(x.needs_gradient for x in self.operands)
        return example.requires_grad


class _Trace(NamedTuple):
    """What one call does."""

    result: Value | None
    reads: set[int]
    """The storages of the example values whose elements it reads."""
    writes: set[int]


def _depends_on_data(op: OpOverload, args: Any) -> bool:
    """Whether tracing this call would make a new symbol for a size or a number."""
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


class _Recorder(TorchDispatchMode):
    """Makes a `Value` of each op's result. It runs no update, so the example values stay as they are."""

    def __init__(self, call: fx.Node, values: dict[int, Value]) -> None:
        super().__init__()
        self.call, self.values = call, values
        self.reads: set[int] = set()
        self.writes: set[int] = set()
        self._alive: list[Any] = []  # `values` goes by `id`.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or op.name().startswith("aten::sym_"):
            return op(*args, **kwargs)
        if op.namespace != "aten" or _depends_on_data(op, args):
            raise NotFused(f"{op} is not traced")
        with self:  # In inference mode, composite ops arrive whole.
            result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        name, given = op.overloadpacket.__name__, arguments_by_name(op, args, kwargs)
        if mutated_arguments(op):
            op, result = self._out_of_place(op, args[0]), args[0]
        else:
            result = op(*args, **kwargs)
        self._alive.append(result)
        made = result[0] if name == "native_dropout" else result
        fill = constant_of(made) if name.startswith("lift_fresh") else _FILLS.get(name)
        fill = given[fill] if isinstance(fill, str) else fill
        if name in _EMPTY:
            op, given = aten.empty.memory_format, {"size": [*made.shape]}
        elif fill is not None and not isinstance(fill, Tensor):
            op, given = aten.full.default, {"size": [*made.shape], "fill_value": fill}
        self.reads |= storages_in(tree_leaves(given))
        if isinstance(made, Tensor):
            self.values[id(made)] = Value(made, op, {key: self._value(x) for key, x in given.items()}, self.call)
        return result

    def _value(self, argument: Any) -> Any:
        if isinstance(argument, (list, tuple)):
            return [*map(self._value, argument)]
        return self.values.get(id(argument)) or Value(argument) if isinstance(argument, Tensor) else argument

    def _out_of_place(self, op: OpOverload, updated: Tensor) -> OpOverload:
        name, _, overload = op.__name__.partition(".")
        storage = storage_identity(updated)
        has_alias = any(storage in storages_in(v.fake) for key, v in self.values.items() if key != id(updated))
        if not name.endswith("_") or torch.Tag.inplace_view in op.tags or (has_alias and storage in self.reads):
            raise NotFused(f"{op} is not traced")
        self.writes.add(storage)
        return getattr(getattr(aten, name[:-1]), overload)


class Calls:
    """The calls of one graph. Each is traced when it is first asked about."""

    def __init__(self, module: fx.GraphModule, settings: Mapping[fx.Node, Settings]) -> None:
        self.graph, self.settings = module.graph, settings
        self.places = {node: place for place, node in enumerate(module.graph.nodes)}
        self._traces: dict[fx.Node, _Trace | None] = {}
        self._values: dict[tuple[fx.Node, fx.Node], Value] = {}
        self._takers: dict[int, list[fx.Node]] = defaultdict(list)
        self._writers: dict[int, list[fx.Node]] = {}
        self._reshaped: set[int] = set()  # Their example values show only their last shape.
        self._inputs: dict[Value, tuple[fx.Node, fx.Node]] = {}
        for node in module.graph.nodes:
            storages = storages_in([*map(example_tensor, node.all_input_nodes)])
            for storage in storages:
                self._takers[storage].append(node)
            if _changes_shape_in_place(node):
                self._reshaped |= storages

    def tensor(self, node: Any) -> Tensor | None:
        """The example value of `node`, if it is a plain tensor."""
        value = example_tensor(node)
        is_plain = value is not None and is_plain_fake(value) and storage_identity(value) not in self._reshaped
        return value if is_plain else None

    def result(self, call: fx.Node) -> Value:
        """What `call` returns, which must be a plain tensor. Pass its operands through `made` to look further back."""
        trace = self._trace(call) if name_of(call) != "scaled_dot_product_attention" else None
        return trace.result if trace and trace.result else self._unknown(call, call)

    def seen_by(self, node: fx.Node, reader: fx.Node) -> Value:
        """The value of `node` when `reader` runs."""
        earlier = self._writers_between(node, node, reader)
        if not earlier:
            return self.made(self.result(node))
        is_whole = example_tensor(earlier[-1]) is example_tensor(node)
        return self.made(self.result(earlier[-1])) if is_whole else self._unknown(node, earlier[-1])

    def made(self, value: Value) -> Value:
        """`value`, or if that stands for an argument of a traced call, the value of that argument."""
        return self.seen_by(*self._inputs[value]) if value in self._inputs else value

    def operands(self, value: Value) -> list[Value]:
        return [*map(self.made, value.operands)]

    def can_read(self, value: Value, reader: fx.Node) -> bool:
        """Whether a node still holds `value` when `reader` runs."""
        return bool(value.node and value.call and not self._writers_between(value.node, value.call, reader))

    def takers(self, node: fx.Node) -> list[fx.Node]:
        """The nodes that take `node` or an alias of it, in order."""
        return [taker for storage in storages_in(example_tensor(node)) for taker in self._takers[storage]]

    def reads(self, call: fx.Node, node: fx.Node) -> bool:
        """Whether `call` may read the elements of `node` or an alias, and not just its sizes, dtype or device."""
        if call.op != "output" and name_of(call) in _QUERIES:
            return False
        trace = self._trace(call)
        return trace is None or not storages_in(example_tensor(node)).isdisjoint(trace.reads | trace.writes)

    def is_alias(self, call: fx.Node, node: fx.Node) -> bool:
        """Whether `call` only returns `node` or a view of it."""
        trace = self._trace(call) if storages_in(example_tensor(call)) & storages_in(example_tensor(node)) else None
        return trace is not None and not trace.writes

    def is_exposed(self, node: fx.Node) -> bool:
        """Whether the tensor of `node` may be updated later, by the graph or by its caller."""
        end = self.graph.output_node()
        return end in self.takers(node) or bool(self._writers_between(node, node, end))

    def _writers_between(self, node: fx.Node, start: fx.Node, end: fx.Node) -> list[fx.Node]:
        (storage,) = storages_in(example_tensor(node))
        if storage not in self._writers:
            suspects = ((call, self._trace(call)) for call in self._takers[storage] if _may_write(call))
            self._writers[storage] = [call for call, trace in suspects if trace is None or storage in trace.writes]
        return [call for call in self._writers[storage] if self.places[start] < self.places[call] < self.places[end]]

    def _unknown(self, node: fx.Node, since: fx.Node) -> Value:
        return self._values.setdefault((node, since), Value(node.meta["example_value"], call=since, node=node))

    def _trace(self, call: fx.Node) -> _Trace | None:
        if call not in self._traces:
            try:
                self._traces[call] = self._record(call)
            except Exception as error:  # Whatever the call is, AOTAutograd will trace it as before.
                log.debug("%s cannot be traced alone: %s", call, error)
                self._traces[call] = None
        return self._traces[call]

    def _record(self, call: fx.Node) -> _Trace | None:
        examples = {node: self.tensor(node) for node in call.all_input_nodes}
        numbers = {node: node.meta.get("example_value") for node, value in examples.items() if value is None}
        expected = self.tensor(call)
        model = next((x for x in (expected, *examples.values()) if x is not None), None)
        if model is None or not _is_torchs(call) or not all(isinstance(x, _NUMBERS) for x in numbers.values()):
            return None
        with _tracing(model), self.settings[call].applied():
            fakes = {node: value.detach() for node, value in examples.items() if value is not None}
            inputs = {n: Value(fake, is_trained=n.meta["example_value"].requires_grad) for n, fake in fakes.items()}
            args, kwargs = fx.node.map_arg((call.args, call.kwargs), lambda node: fakes.get(node, numbers.get(node)))
            with _Recorder(call, {id(value.fake): value for value in inputs.values()}) as recorder:
                function: Any = getattr(Tensor, call.target) if isinstance(call.target, str) else call.target
                returned = function(*args, **kwargs)
        self._inputs.update({value: (node, call) for node, value in inputs.items()})
        result = recorder.values.get(id(returned)) if expected is not None else None
        if result is not None and expected is not None:
            if (result.fake.dtype, result.shape) != (expected.dtype, Value(expected).shape):
                return None
            result.node = call if result.op else None
        return _Trace(result, recorder.reads, recorder.writes)


@contextlib.contextmanager
def _tracing(model: Tensor) -> Iterator[None]:
    """Dynamo has run each call already, so its guards cover whatever the call asks about sizes."""
    with fake_mode_of(model), no_new_guards(model), enable_python_dispatcher(), no_function_modes(), torch.no_grad():
        yield


def _is_torchs(call: fx.Node) -> bool:
    """Whether `call` is a method of tensors, or a function of torch's that can be run again with no effect."""
    if call.op != "call_function":
        return call.op == "call_method" and call.target not in ("backward", "register_hook", "retain_grad")
    if call.target is getattr:
        return call.args[1] in ("T", "mT", "H", "mH")
    if isinstance(call.target, OpOverload) or hasattr(call.target, "overloads"):
        return str(call.target).startswith("aten.")
    return getattr(call.target, "__module__", None) in _MODULES


def _may_write(call: fx.Node) -> bool:
    """A quick test that clears most calls: those of torch's that return a tensor other than an operand."""
    if call.op == "output" or name_of(call) in _QUERIES:
        return False
    result = call.meta.get("example_value")
    returns_operand = any(result is node.meta.get("example_value") for node in call.all_input_nodes)
    return not _is_torchs(call) or result is None or returns_operand or "out" in call.kwargs


def _changes_shape_in_place(node: fx.Node) -> bool:
    name = name_of(node).partition(".")[0]
    packet = getattr(aten, name, None) if node.op.startswith("call") and name.endswith("_") else None
    overloads: list[str] = getattr(packet, "overloads", list)()
    return any(torch.Tag.inplace_view in getattr(packet, overload).tags for overload in overloads)
