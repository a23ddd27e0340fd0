"""Turns a program into one flat Python function."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from fxfuser.core.liveness import deaths
from fxfuser.core.options import Options
from fxfuser.core.sizes import Symbol
from fxfuser.core.torch_internals import empty_on_current_gpu, reinterpret, without_python_layer
from fxfuser.language.kernel import Kernel
from fxfuser.runtime import buffers
from fxfuser.runtime.building import compile_side_by_side
from fxfuser.runtime.dispatch import Dispatcher
from fxfuser.runtime.generated import define
from fxfuser.runtime.launcher import Launcher, compile_ahead
from fxfuser.runtime.program import (
    Allocate,
    Call,
    Launch,
    Name,
    Program,
    Ref,
    Step,
    View,
    launches_of,
    names_read,
    references,
)
from fxfuser.runtime.program_source import SourceWriter, function_name

# Gives the context in which a step runs. What that yields is told the step's result.
Mark = Callable[[Program, Step], AbstractContextManager[Callable[[Any], None]]]


class Executable(SourceWriter):
    """A program as the function `run`, whose text is `source`.

    `run` takes a list of arguments and empties it, so that each tensor is freed after its last use. Without a
    `dispatcher`, as for a program that was loaded, only the variants that the program holds can run. A sub-program
    has its `caller`, whose `launchers` and `called` it shares.

    Kernels that are not cached go on compiling in the workers, and the first call waits for them.
    """

    def __init__(
        self,
        program: Program,
        options: Options,
        dispatcher: Dispatcher | None = None,
        caller: "Executable | None" = None,
    ) -> None:
        super().__init__(reserved=("run", "arguments", "compiling", "finish_building", "mark", "tell"))
        self._program, self._options, self.dispatcher = program, options, dispatcher or Dispatcher()
        self._globals: dict[str, Any] = {}
        self._objects: dict[int | torch.device, str] = {}
        self.launchers: dict[Launch, Launcher] = caller.launchers if caller else {}
        self.called: dict[int, Executable] = caller.called if caller else {}
        """The sub-programs at any depth, by their `id`."""
        self._gpu = next((s.device for s in program.steps if isinstance(s, Allocate) and s.device.type == "cuda"), None)
        self._compiling: dict[torch.device, list[Kernel]] = (
            caller._compiling if caller else compile_ahead(launches_of(program), options, self.dispatcher)
        )
        self._unbuilt: list[tuple[dict[str, Any], str, Launcher]] = caller._unbuilt if caller else []
        """Launches at fixed sizes, each with the globals and the name under which its function is still missing."""
        for name, value in program.constants.items():
            self._globals[self._variable(name)] = value
        self._touched: list[Sequence[Name]] = [program.arguments, *map(_names_touched, program.steps)]
        for touched in itertools.chain(*self._touched):  # First, so that values keep their names from the graph.
            self._variable(touched)
        self._statements = [*map(self._statement, program.steps)]
        lines = self._body(self._statements)
        if self._compiling and caller is None:
            self._globals |= {"compiling": self._compiling, "finish_building": self.finish_building}
            lines[:0] = ["if compiling:", "    finish_building()"]
        self.source = _source(lines)
        self.run = self._function(self.source, self._globals)

    @property
    def program(self) -> Program:
        """The program, with the variants that its calls have needed so far. This is the one to save."""
        return self.dispatcher.specialized(self._program)

    def finish_building(self) -> None:
        """Waits for the workers, and builds the launches that have fixed sizes. Under `strict` it may raise."""
        for device, kernels in [*self._compiling.items()]:
            compile_side_by_side(kernels, device)
        for names, name, launcher in self._unbuilt:
            names[name] = launcher.at()
        self._compiling.clear()

    def marked(self, mark: Mark) -> Callable[[list[Any]], Any]:
        """Returns a twin of `run` for a profiler. It runs each step, those of sub-programs too, inside a `mark`."""
        self.finish_building()
        names = self._globals | {"mark": lambda position: mark(self._program, self._program.steps[position])}
        names |= {self._objects[key]: inner.marked(mark) for key, inner in self.called.items() if key in self._objects}
        statements = []
        for position, (step, statement) in enumerate(zip(self._program.steps, self._statements, strict=True)):
            result = "None" if isinstance(step, Launch) else self._variable(step.result)
            statements.append(f"with mark({position}) as tell: {statement}; tell({result})")
        return self._function(_source(self._body(statements)), names)

    def _function(self, source: str, names: dict[str, Any]) -> Callable[[list[Any]], Any]:
        run = define("run", source, names)
        return _on_gpu(run, self._gpu.index) if self._gpu and torch.cuda.device_count() > 1 else run

    def _as_function(self, program: Program, options: Options) -> Callable[..., Any]:
        """Returns a launch's sub-program as a function of its arguments."""
        run = Executable(program, options, self.dispatcher).run
        return lambda *arguments: run([*arguments])

    def _run_of(self, program: Program) -> Callable[[list[Any]], Any]:
        if id(program) not in self.called:
            self.called[id(program)] = Executable(program, self._options, self.dispatcher, self)
        return self.called[id(program)].run

    def _object(self, value: Any, hint: str) -> str:
        """Makes `value` a global of the function, so that no text of the user's gets into its source."""
        key = value if isinstance(value, torch.device) else id(value)  # Equal devices are often distinct objects.
        if key not in self._objects:
            self._objects[key] = name = self._fresh(hint.replace(".", "_"))
            self._globals[name] = self._run_of(value) if isinstance(value, Program) else value
        return self._objects[key]

    def _call(self, function: Callable[..., Any], hint: str, /, *args: Any, **kwargs: Any) -> str:
        return super()._call(without_python_layer(function), hint, *args, **kwargs)

    def _allocation(self, step: Allocate) -> str:
        dead, layout = step.recycles, (step.sizes, step.strides)
        if dead is None:
            if step.device == self._gpu:
                return self._call(empty_on_current_gpu, "empty", *layout, step.dtype)
            return self._call(buffers.allocate, "allocate", *layout, 0, step.dtype, step.device)
        text = self._variable(dead.result)
        if layout != (dead.sizes, dead.strides):
            text = self._call(reinterpret, "reinterpret", Ref(dead.result), *layout, 0)
        return f"{self._object(buffers.poisoned, 'poisoned')}({text})" if step.device.type == "cpu" else text

    def _statement(self, step: Step) -> str:
        if isinstance(step, Launch):
            launcher = self.launchers[step] = Launcher(step, self._options, self.dispatcher, self._as_function)
            if step.symbols:
                bound = self._call(launcher.at, step.name, *map(Ref, step.symbols))
            elif self._compiling:
                bound = self._fresh(step.name)
                self._unbuilt.append((self._globals, bound, launcher))
            else:
                bound = self._object(launcher.at(), step.name)
            return f"{bound}({', '.join(map(self._text, step.args))})"
        if isinstance(step, Allocate):
            value = self._allocation(step)
        elif isinstance(step, View):
            value = self._call(reinterpret, "reinterpret", step.base, step.sizes, step.strides, step.offset)
        else:
            value = self._call(step.function, function_name(step.function), *step.args, **step.kwargs)
        return value if isinstance(step, Call) and step.only_fills else f"{self._variable(step.result)} = {value}"

    def _body(self, statements: Sequence[str]) -> list[str]:
        """Puts a statement for each step between the arguments and the results, and drops each value as it dies."""
        program = self._program
        unpacking = f"[{', '.join(map(self._variable, program.arguments))}] = arguments\n    arguments.clear()"
        dying = deaths(self._touched)
        kept = {ref.name for ref in references(program.outputs)} | set(program.constants)
        lines = []
        for position, statement in enumerate([unpacking, *statements]):
            dead = [
                self._variable(name) for name in dying[position] if name not in kept and not isinstance(name, Symbol)
            ]
            lines += [statement, f"del {', '.join(dead)}"] if dead else [statement]
        return [*lines, f"return {self._text(program.outputs)}"]


def _source(lines: Sequence[str]) -> str:
    return "\n    ".join(["def run(arguments):", *lines]) + "\n"


def _names_touched(step: Step) -> list[Name]:
    return names_read(step) if isinstance(step, Launch) else [*names_read(step), step.result]


def _on_gpu(run: Callable[[list[Any]], Any], index: int) -> Callable[[list[Any]], Any]:
    """Makes `run` switch to this GPU, as the quick allocator takes the current one."""

    def run_on_gpu(arguments: list[Any]) -> Any:
        if torch.cuda.current_device() == index:
            return run(arguments)
        with torch.cuda.device(index):
            return run(arguments)

    return run_on_gpu
