"""Steps through a kernel's statements for batches of blocks, splitting a batch at each `if`."""

import ast
import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import TensorMapType
from fxfuser.language.kernel import Kernel, TensorMap
from fxfuser.language.primitives import CONSTANTS, RULES, FragmentType, PointerType, TableType
from fxfuser.language.semantics import Array, numpy_type
from fxfuser.runtime.buffers import extent
from fxfuser.runtime.emulator.concurrent_memory import ConcurrentMemory
from fxfuser.runtime.emulator.coroutines import WarpgroupProgram
from fxfuser.runtime.emulator.machine import Fragment, Machine, Table
from fxfuser.runtime.emulator.matrices import MatrixMachine
from fxfuser.runtime.emulator.memory import Clock, Memory
from fxfuser.runtime.emulator.tile_machine import MappedTensor
from fxfuser.runtime.emulator.vector_clocks import VectorClocks
from fxfuser.runtime.faults import Explainer, KernelFault, add_statement, unexplained
from fxfuser.runtime.tensor_maps import check_tensor_map

_BATCH_THREADS = 1 << 14

_Variables = dict[str, Any]
_Statement = Callable[[Machine, _Variables], None]
# For each launch: parameter name -> the distinct bytes read, and written.
Traffic = list[dict[str, tuple[int, int]]]

_traffic: ContextVar[Traffic | None] = ContextVar("traffic", default=None)


@contextlib.contextmanager
def record_traffic() -> Iterator[Traffic]:
    """Counts the distinct bytes of global memory that each launch really touches."""
    launches: Traffic = []
    token = _traffic.set(launches)
    try:
        yield launches
    finally:
        _traffic.reset(token)


class EmulatedKernel:
    """A kernel that runs on CPU tensors. It is called as one that is loaded on a GPU is."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        (function,) = ast.parse(kernel.source).body
        assert isinstance(function, ast.FunctionDef)
        self._body = WarpgroupProgram(kernel, function) if kernel.has_warpgroups else self._sequence(function.body)

    def __call__(
        self, blocks: int, tensors: Sequence[Any], numbers: Sequence[Any] = (), explained: Explainer = unexplained
    ) -> None:
        try:
            self._launch(blocks, tensors, numbers)
        except (KernelFault, IndexError) as error:
            raise explained(error).with_traceback(None) from None

    def _launch(self, blocks: int, tensors: Sequence[Any], numbers: Sequence[Any]) -> None:
        kernel, traffic = self._kernel, _traffic.get()
        clock = (VectorClocks if kernel.has_warpgroups else Clock)(blocks, kernel.threads, kernel.cluster)
        arguments: _Variables = {}
        memories: dict[str, list[Memory]] = {}
        for parameter, argument in zip(kernel.parameters, (*tensors, *numbers), strict=True):
            name, type, is_table = parameter.name, parameter.type, isinstance(parameter.type, TableType)
            if pointer := parameter.pointer:
                entries = {f"{name}[{k}]": t for k, t in enumerate(argument)} if is_table else {name: argument}
                memories[name] = [_memory(entry, pointer, tensor, clock) for entry, tensor in entries.items()]
                argument = memories[name] if is_table else memories[name][0]
            elif isinstance(type, TensorMapType):
                check_tensor_map(name, type, argument, tensors[argument.tensor])
                argument = _mapped(name, type, argument, arguments[kernel.parameters[argument.tensor].name])
            arguments[name] = Table(name, type, argument) if isinstance(type, TableType) else argument
        _check_aliases([*itertools.chain(*memories.values())])
        for memory in itertools.chain(*memories.values()) if traffic is not None else ():
            memory.touched = {verb: np.zeros(memory.extent, np.bool_) for verb in ("load", "store")}
        with np.errstate(all="ignore"):
            if isinstance(self._body, WarpgroupProgram):
                assert isinstance(clock, VectorClocks)
                self._body.run(clock, blocks, [*arguments.values()])
            else:
                self._run_batches(self._body, clock, blocks, arguments)
        if traffic is not None:
            traffic.append({name: _touched_bytes(group) for name, group in memories.items()})

    def _run_batches(self, body: _Statement, clock: Clock, blocks: int, arguments: _Variables) -> None:
        kernel = self._kernel
        # Blocks that take pointers from tables, or that have loops of their own lengths, cannot share a batch.
        has_tables = any(isinstance(argument, Table) for argument in arguments.values())
        most = max(1, _BATCH_THREADS // kernel.threads // kernel.cluster) * kernel.cluster
        batch = 1 if has_tables or "uniform(" in kernel.source else most
        for first in range(0, blocks, batch):
            machine = MatrixMachine(clock, np.arange(first, min(first + batch, blocks)), kernel.dynamic_shared_bytes)
            machine.early_blocks.update(machine.blocks.tolist() if kernel.starts_early else ())
            primitives = {name: functools.partial(machine.run, name) for name in RULES}
            body(machine, {**CONSTANTS, **primitives, **arguments})

    def _sequence(self, nodes: Sequence[ast.stmt]) -> _Statement:
        statements = [self._statement(node) for node in nodes]

        def run(machine: Machine, variables: _Variables) -> None:
            for statement in statements:
                statement(machine, variables)

        return run

    def _statement(self, node: ast.stmt) -> _Statement:
        if isinstance(node, ast.If):
            return self._branch(node)
        if isinstance(node, ast.For):
            return self._loop(node)
        code = compile(ast.Module([node], []), self._kernel.name, "exec")
        target = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else ""

        def run(machine: Machine, variables: _Variables) -> None:
            try:
                exec(code, variables)
            except (KernelFault, IndexError) as error:
                add_statement(error, self._kernel, node.lineno)
                raise
            if isinstance(memory := variables.get(target), Memory) and memory.type.shared:
                memory.name = target

        return run

    def _loop(self, node: ast.For) -> _Statement:
        steps, body = compile(ast.Expression(node.iter), self._kernel.name, "eval"), self._sequence(node.body)
        counter = ast.unparse(node.target)

        def run(machine: Machine, variables: _Variables) -> None:
            for step in eval(steps, variables):
                variables[counter] = step
                body(machine, variables)

        return run

    def _branch(self, node: ast.If) -> _Statement:
        """Compiles an `if`, which splits the batch by block. What a branch assigns then stays inside it."""
        test = compile(ast.Expression(node.test), self._kernel.name, "eval")
        branches = self._sequence(node.body), self._sequence(node.orelse)

        def run(machine: Machine, variables: _Variables) -> None:
            condition, blocks = eval(test, variables), machine.blocks
            if condition.type != FragmentType(DType.boolean) or (condition.array != condition.array[:, :1]).any():
                raise KernelFault(f"threads of one block disagree on `if {ast.unparse(node.test)}`: use a mask")
            taken = np.broadcast_to(condition.array[:, 0, 0, 0], blocks.shape)
            for body, chosen in zip(branches, (taken, ~taken), strict=True):
                if len(blocks) == 1 and chosen.all() and "uniform(" in self._kernel.source:
                    body(machine, variables)
                elif chosen.any():
                    machine.blocks = blocks[chosen]
                    body(machine, {name: _narrow(value, chosen) for name, value in variables.items()})
            machine.blocks = blocks

        return run


def _narrow(value: Any, blocks: Array) -> Any:
    if isinstance(value, Fragment) and len(value.array) > 1:
        return Fragment(value.type.dtype, value.array[blocks])
    return value


def _memory(name: str, type: PointerType, tensor: torch.Tensor, clock: Clock) -> Memory:
    """Wraps a tensor's storage, from its first element to its last, without a copy."""
    flat = tensor.detach().as_strided((extent(tensor.shape, tensor.stride()),), (1,))
    # By its address, as on a GPU: `Tensor.numpy` would hold the storage, and mark it as shared for good.
    raw = (ctypes.c_uint8 * flat.nbytes).from_address(flat.data_ptr())
    data = np.frombuffer(memoryview(raw), numpy_type(type.dtype))
    return (ConcurrentMemory if isinstance(clock, VectorClocks) else Memory)(name, type, data, len(data), clock)


def _mapped(name: str, type: TensorMapType, described: TensorMap, memory: Memory) -> MappedTensor:
    if type.dtype is not memory.type.dtype or (type.writable and not memory.type.writable):
        raise KernelFault(f"the tensor map {name} is {type}, which does not fit {memory.name}: {memory.type}")
    return MappedTensor(name, type, described, memory)


def _check_aliases(memories: Sequence[Memory]) -> None:
    """Refuses a read-only pointer to a buffer that the kernel also writes. A GPU would read it with `ld.global.nc`."""
    written = {memory.data.ctypes.data: memory for memory in memories if memory.type.writable and memory.extent}
    for memory in memories:
        is_constant = memory.extent and not (memory.type.writable or memory.type.aliased)
        if is_constant and (other := written.get(memory.data.ctypes.data)):
            raise KernelFault(f"{memory.name} is read-only, but is the same memory as {other.name}")


def _touched_bytes(memories: Sequence[Memory]) -> tuple[int, int]:
    read, written = (sum(int(m.touched[verb].sum()) * m.data.itemsize for m in memories) for verb in ("load", "store"))
    return read, written
