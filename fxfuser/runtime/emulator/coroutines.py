"""Runs a kernel that has warpgroups: a cluster at a time, with a coroutine for each warpgroup of its blocks."""

import ast
import functools
import traceback
from collections.abc import Generator, Sequence
from typing import Any

from fxfuser.language.hopper import WARPGROUP
from fxfuser.language.kernel import Kernel
from fxfuser.language.primitives import CONSTANTS, RULES
from fxfuser.runtime.emulator.cluster import Cluster
from fxfuser.runtime.emulator.tile_machine import TileMachine
from fxfuser.runtime.emulator.vector_clocks import VectorClocks
from fxfuser.runtime.emulator.warpgroup_machine import WAITING, Blocked
from fxfuser.runtime.faults import KernelFault, add_lines, add_statement

_Coroutine = Generator[Blocked, None, Any]


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


class _AsGenerator(ast.NodeTransformer):
    """Rewrites a kernel as a generator, which yields wherever its warpgroup must wait for another."""

    def __init__(self) -> None:
        self._target = ""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self.generic_visit(node)
        node.body.append(ast.Expr(ast.YieldFrom(ast.Tuple([], ast.Load()))))  # Also if it never waits.
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self._target = ast.unparse(node.targets[0]) if isinstance(node.value, ast.Call) else ""
        self.generic_visit(node)
        self._target = ""
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        text = ast.Constant(ast.unparse(node.test))
        self.generic_visit(node)
        node.test = ast.copy_location(_call("__agreed", node.test, text), node.test)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        target, self._target = self._target, ""
        self.generic_visit(node)
        name = ast.unparse(node.func)
        if name in ("shared", "mbarriers"):
            constants = map(ast.Constant, (target or name, f"{node.lineno}:{node.col_offset}", name))
            return ast.copy_location(_call("__declare", *constants, *node.args), node)
        return ast.copy_location(ast.YieldFrom(node), node) if name in WAITING else node


def _run_when_ready(machine: TileMachine, name: str, *arguments: Any) -> _Coroutine:
    while True:
        try:
            return machine.run(name, *arguments)
        except Blocked as blocked:
            reason = blocked.with_traceback(None)
        yield reason


class WarpgroupProgram:
    """A kernel, ready to run. Each warpgroup goes on until it must wait, and then the next one that can takes over."""

    def __init__(self, kernel: Kernel, function: ast.FunctionDef) -> None:
        self._kernel, self._function = kernel, function.name
        module = ast.fix_missing_locations(ast.Module([_AsGenerator().visit(function)], []))
        self._code = compile(module, kernel.name, "exec")

    def run(self, clock: VectorClocks, blocks: int, arguments: Sequence[Any]) -> None:
        kernel = self._kernel
        if kernel.threads % WARPGROUP:
            raise KernelFault(f"{kernel.threads} threads do not make whole warpgroups")
        for first in range(0, blocks, kernel.cluster):
            cluster, numbers = Cluster(kernel, clock, first), range(kernel.threads // WARPGROUP)
            machines = [TileMachine(cluster, rank, number) for rank in range(kernel.cluster) for number in numbers]
            self._interleave({machine: self._start(machine, arguments) for machine in machines})
            for machine in machines:
                machine.check_end()
            cluster.check_end()

    def _start(self, machine: TileMachine, arguments: Sequence[Any]) -> _Coroutine:
        names: dict[str, Any] = {**CONSTANTS, "__agreed": machine.agreed, "__declare": machine.declare}
        names |= {name: functools.partial(machine.run, name) for name in RULES}
        names |= {name: functools.partial(_run_when_ready, machine, name) for name in WAITING}
        exec(self._code, names)
        return names[self._function](*arguments)

    def _interleave(self, coroutines: dict[TileMachine, _Coroutine]) -> None:
        # A warpgroup that has ended has no entry, and one that has yet to start has None.
        waits: dict[TileMachine, Blocked | None] = dict.fromkeys(coroutines)
        while waits:
            has_run = False
            for machine, wait in list(waits.items()):
                if wait is None or wait.is_over():
                    has_run, waits[machine] = True, self._resume(coroutines[machine])
                    if waits[machine] is None:
                        del waits[machine]
            if not has_run:
                states = (self._state(machine, waits.get(machine), run) for machine, run in coroutines.items())
                raise add_lines(KernelFault("deadlock: no warpgroup can go on"), *states)

    def _resume(self, coroutine: _Coroutine) -> Blocked | None:
        try:
            return next(coroutine, None)
        except (KernelFault, IndexError) as error:
            frames = traceback.walk_tb(error.__traceback__)
            line = next(line for frame, line in frames if frame.f_code.co_filename == self._code.co_filename)
            add_statement(error, self._kernel, line)
            raise

    def _state(self, machine: TileMachine, wait: Blocked | None, coroutine: Any) -> str:
        if wait is None:
            return f"{machine.name} has ended"
        line = coroutine.gi_frame.f_lineno
        statement = self._kernel.source.splitlines()[line - 1].strip()
        return f"{machine.name} waits for {wait.awaited()}, in {self._kernel.name}, line {line}: {statement}"
