"""The graph that is partitioned: ATen nodes, each tensor known as a base buffer and a layout over it."""

import enum
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch

from fxfuser.core.layout import Layout, TensorType
from fxfuser.core.sizes import Symbol, free_symbols
from fxfuser.partition.symbols import Source


class Kind(enum.Enum):
    """How the partitioner treats a node. Compute nodes are called ops, and meta and ATen nodes calls."""

    INPUT = "an argument or a constant"
    VIEW = "another layout over a base buffer; free in a kernel and outside"
    META = "a call that moves no data: size arithmetic, allocation, an alias with a pointer of its own"
    COMPUTE = "an op that kernels can compute"
    ATEN = "an op left to PyTorch"


class Logical(NamedTuple):
    """The shape and placements of the DTensor whose local shard a tensor is."""

    shape: tuple[int | str, ...]
    placements: tuple[str, ...]
    """One for each dimension of its mesh, or none if they are not known."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An FX node with what the partitioner needs to know of it: its kind, its type and the memory that it shares."""

    name: str
    position: int
    kind: Kind
    target: Any = None
    args: tuple[Any, ...] = ()
    """The arguments, as in FX. In views and ops, a symbolic integer is a `Size`, any other number that varies is a
    `HostNumber`, and a tensor that gives only its shape is its `TensorType`."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    inputs: tuple["Node", ...] = ()
    numbers: tuple["Node", ...] = ()
    """The nodes that the host takes this one's sizes and numbers from."""
    type: TensorType | None = None
    """The result's type, or None unless it is one plain strided tensor."""
    parent: "Node | None" = None
    """The value whose memory this one shares."""
    new_bytes: int = 0
    """The bytes that it allocates, with symbolic sizes at their hints."""
    reason: str = ""
    """Why an ATen node is not lowered."""
    note: str = ""
    """What a rewrite has to say of it in reports."""
    origin: str = ""
    """The stack trace of the user's code that made it."""
    logical: Logical | None = None
    is_matmul: bool = False
    """Whether this op is a matmul. One that is left to the library is a call."""
    inlined: tuple["Node", ...] = ()
    """A matmul's dequantize prologue: the ops and views that make one of its `args` inside its kernel.
    `inputs` has their inputs in place of that argument."""

    base: "Node" = field(init=False)
    """The node whose pointer `type.layout` counts from."""
    storage: "Node" = field(init=False)
    """The node that owns the memory."""
    needs: tuple["Node", ...] = field(init=False)
    """The nodes that must run first, looking through views."""

    def __post_init__(self) -> None:
        sources = self.inputs + self.numbers
        needs = (need for node in sources for need in (node.needs if node.kind is Kind.VIEW else (node,)))
        object.__setattr__(self, "needs", tuple(dict.fromkeys(needs)))
        object.__setattr__(self, "base", self.parent.base if self.parent and self.kind is Kind.VIEW else self)
        object.__setattr__(self, "storage", self.parent.storage if self.parent else self)

    def __repr__(self) -> str:
        return self.name

    @property
    def tensor(self) -> TensorType:
        assert self.type is not None, f"{self.name} is not a strided tensor"
        return self.type

    @property
    def layout(self) -> Layout:
        return self.tensor.layout

    @functools.cached_property
    def footprint(self) -> Layout:
        """The elements of `base` that this tensor addresses."""
        if self.tensor.dtype.itemsize != self.base.tensor.dtype.itemsize:
            return self.base.footprint
        return self.layout.footprint()

    @property
    def storages(self) -> tuple["Node", ...]:
        """The nodes that own its memory: `storage`, and for a list of tensors those of its members too."""
        storage = self.storage
        return (storage, *(member.storage for member in storage.inputs)) if storage.target is list else (storage,)

    @property
    def updates_in_place(self) -> bool:
        """Whether this op stores its value into `parent`, not into a buffer of its own."""
        return self.kind is Kind.COMPUTE and self.parent is not None

    @property
    def is_allocation(self) -> bool:
        """Whether this makes an empty tensor. That reads nothing, so it can wait until it is used."""
        return self.kind is Kind.META and self.target is torch.empty_strided

    @property
    def operands(self) -> tuple["Node", ...]:
        """The tensors that a compute op reads."""
        return self.inputs[1:] if self.updates_in_place else self.inputs

    @property
    def arguments(self) -> tuple["Node", ...]:
        """The inputs as the user wrote them: the result of an inlined prologue, and not that prologue's inputs."""
        return tuple(arg for arg in self.args if isinstance(arg, Node)) if self.inlined else self.inputs

    def alias_chain(self) -> Iterator["Node"]:
        """This alias and those that it is taken from, back to the owner of the memory. It goes on past `base`."""
        node = self
        while node.parent:
            yield node
            node = node.parent

    def view_chain(self) -> Iterator["Node"]:
        """This view and those that it is taken from, back to the base."""
        node = self
        while node.kind is Kind.VIEW and node.parent:
            yield node
            node = node.parent


@dataclass(frozen=True)
class HostNumber:
    """A Python number that changes from call to call, or a 0-d CPU tensor beside a GPU's. Kernels take it by value."""

    node: Node
    dtype: torch.dtype


def in_program_order(nodes: Any) -> list[Node]:
    return sorted(nodes, key=lambda node: node.position)


@dataclass(frozen=True)
class Graph:
    """The live nodes in program order, with the constraints on their order and memory."""

    nodes: tuple[Node, ...]
    arguments: tuple[Node, ...]
    outputs: tuple[Any, ...]
    follows: Mapping[Node, tuple[Node, ...]]
    """Dependencies that carry no value: an update follows the reads of the old value, and effects keep their order."""
    read_as_storage: frozenset[Node]
    """Buffers that `as_strided` or an unknown op may read beyond the view it is given."""
    traced_storage: Mapping[Node, int]
    """For each tensor argument, the position of the first that was traced on the same storage."""
    sources: Mapping[Symbol, Source]
    frees_arguments: bool = False
    """Whether an argument is freed after its last use, as a backward graph's saved tensors are."""
    collectives: Mapping[Node, tuple[Node, ...]] = field(default_factory=dict)
    """The collectives in program order, each with its waits."""
    waits: Mapping[Node, Node | None] = field(default_factory=dict)
    """The waits, each with its collective, if that is in this graph."""
    in_flight: frozenset[Node] = frozenset()
    """Results that are still being written when their call returns. Only views and waits take them."""
    held: frozenset[Node] = frozenset()
    """With `frees_arguments`, those that others are known to hold, as they do a parameter."""
    updated: frozenset[Node] = frozenset()
    """The owners of the memory that is updated in place."""

    def can_evaluate(self, layout: Layout) -> bool:
        """Whether `layout` is known from the arguments alone, before any step has run."""
        sources = map(self.sources.get, free_symbols(*layout.numbers))
        return all(source is not None and source.node.kind is Kind.INPUT for source in sources)

    @functools.cached_property
    def returned(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(output for output in self.outputs if isinstance(output, Node)))

    @functools.cached_property
    def predecessors(self) -> dict[Node, tuple[Node, ...]]:
        """For each op and call, the ops and calls that it may not precede. The keys are in program order."""
        steps = (node for node in self.nodes if node.kind not in (Kind.INPUT, Kind.VIEW))
        return {
            node: tuple(n for n in dict.fromkeys(node.needs + self.follows.get(node, ())) if n.kind is not Kind.INPUT)
            for node in steps
        }

    @functools.cached_property
    def successors(self) -> dict[Node, list[Node]]:
        successors: dict[Node, list[Node]] = {node: [] for node in self.predecessors}
        for node, predecessors in self.predecessors.items():
            for predecessor in predecessors:
                successors[predecessor].append(node)
        return successors


@dataclass(frozen=True)
class Group:
    """A candidate kernel: the ops that it computes, and the disjoint regions of them that it stores."""

    ops: tuple[Node, ...]
    stores: tuple[tuple[Node, tuple[Layout, ...]], ...]
    aliased: frozenset[Node] = frozenset()
    """Buffers that share memory with one that it stores. They are known only once its results have their memory."""

    @property
    def matmuls(self) -> tuple[Node, ...]:
        """Its matmuls with few rows or with a dequantize prologue."""
        return tuple(op for op in self.ops if op.is_matmul)

    @functools.cached_property
    def dense_matmuls(self) -> tuple[Node, ...]:
        """The calls of dense matmuls that it has taken in. Its other ops are their epilogue."""
        return tuple(op for op in self.ops if op.kind is Kind.ATEN)

    @property
    def epilogue(self) -> "Group":
        """The same group, with the results of its dense matmuls read from memory."""
        ops = tuple(op for op in self.ops if op.kind is not Kind.ATEN)
        return replace(self, ops=ops, stores=tuple(store for store in self.stores if store[0].kind is not Kind.ATEN))

    @property
    def with_inlined(self) -> list[Node]:
        return in_program_order({node for op in self.ops for node in (op, *op.inlined)})


class Refusal(NamedTuple):
    """Why a group cannot be one kernel."""

    reason: str
    conflict: frozenset[Node] = frozenset()
    """If not empty, ops that no kernel can hold together, whatever else it holds or stores."""
    is_only_slow: bool = False
    """Whether the kernel is sound, and is refused only because two would be faster."""


@dataclass
class Answers:
    """What the rules have said so far, by the structure of a group. A graph shares them with its subgraphs."""

    conflicts: dict[Hashable, tuple[int, ...] | None] = field(default_factory=dict)
    """None if the group is accepted, or else the positions of the ops in conflict, if any."""
    only_slow: set[Hashable] = field(default_factory=set)
    microseconds: dict[Hashable, float] = field(default_factory=dict)
    signatures: dict[Hashable, int] = field(default_factory=dict)
    """The numbers that stand for ops in a structure."""


class Rules(Protocol):
    """All that the partitioner knows about kernels."""

    answers: Answers

    def shape_only_arguments(self, target: Any) -> tuple[int, ...]:
        """The positions of tensor arguments whose values an op ignores."""

    def takes_host_tensors(self, target: Any) -> bool:
        """Whether an op on a GPU accepts a 0-d CPU tensor in place of a number."""

    def routed(self, node: Node) -> Node:
        """`node` as an op, if it is a matmul for our kernel. If it should be one and cannot, `reason` says why."""

    def why_not_lowered(self, node: Node) -> str | None:
        """Why `node` is left to PyTorch. None promises that it can be a kernel by itself."""

    def reads(self, op: Node, region: Layout) -> list[tuple[Node, Layout]]:
        """Base buffers, with footprints that cover what `op` reads to compute `region` of itself."""

    def is_divisible(self, op: Node) -> bool:
        """Whether a kernel can store just a part of `op`."""

    def is_cheap(self, op: Node) -> bool:
        """Whether several kernels may each compute `op`."""

    def is_dense_matmul(self, call: Node) -> bool:
        """Whether `call` is a 16-bit matmul that is left to the library, unless it gets an epilogue."""

    def why_no_epilogue(self, matmul: Node) -> str | None:
        """Why a dense matmul cannot be in a kernel, whatever follows it."""

    def can_share_a_kernel(self, matmuls: Sequence[Node]) -> bool:
        """Whether these dense matmuls could have one epilogue."""

    def library_microseconds(self, matmul: Node) -> float:
        """The estimated time of a dense matmul as a call."""

    def refusal(self, group: Group) -> Refusal | None:
        """Why `group` cannot be one efficient kernel, or None if it can."""

    def microseconds(self, group: Group) -> float:
        """The estimated time of `group` as one kernel."""

    @property
    def most_ops(self) -> int:
        """The most ops that a kernel can hold."""
