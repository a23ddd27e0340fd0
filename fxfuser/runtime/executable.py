"""Turns a program into one flat Python function."""

import keyword
import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from fxfuser.runtime.launcher import Launcher, compile_ahead
from fxfuser.runtime.program import Call, Launch, Program, Ref, references, symbol_ref
from fxfuser.sizes import Symbolic, formula


class Executable:
    """`run` takes a list of arguments and empties it, so that each tensor is freed after its last use."""

    def __init__(self, program: Program, strict: bool) -> None:
        self._strict = strict
        self._globals: dict[str, Any] = {}
        self._variables: dict[str, str] = {}
        self._objects: dict[int, str] = {}
        self._taken = Counter(
            {"run": 1, "arguments": 1, "slice": 1, "min": 1, "max": 1, **dict.fromkeys(keyword.kwlist, 1)}
        )
        self.launchers: dict[Launch, Launcher] = {}
        compile_ahead([step for step in program.steps if isinstance(step, Launch)])
        for name, value in program.constants.items():
            self._globals[self._variable(name)] = value
        self.source = "\n    ".join(["def run(arguments):", *self._body(program)]) + "\n"
        filename = f"<fxfuser program {hash(self.source) & 0xFFFFFFFF:08x}>"
        linecache.cache[filename] = (len(self.source), None, self.source.splitlines(keepends=True), filename)
        exec(compile(self.source, filename, "exec"), self._globals)
        self.run: Callable[[list[Any]], Any] = self._globals["run"]

    def _fresh(self, hint: str) -> str:
        """Names from the graph reach the source only as plain identifiers; other values, never."""
        name = stem = re.sub(r"[^A-Za-z0-9_]|^(?=[0-9]|__|$)", "v", hint)
        while self._taken[name]:
            name = f"{stem}_{self._taken[stem]}"
            self._taken[stem] += 1
        self._taken[name] = 1
        return name

    def _variable(self, name: str) -> str:
        if name not in self._variables:
            self._variables[name] = self._fresh(name.removeprefix("size "))
        return self._variables[name]

    def _global(self, value: Any, hint: str) -> str:
        if id(value) not in self._objects:
            self._objects[id(value)] = name = self._fresh(hint.replace(".", "_"))
            self._globals[name] = value
        return self._objects[id(value)]

    def _text(self, value: Any) -> str:
        if isinstance(value, Ref):
            return self._variable(value.name)
        if isinstance(value, Symbolic):
            return formula(value, lambda symbol: self._text(symbol_ref(symbol)))
        if value is None or type(value) in (bool, int):
            return repr(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(self._text, value))}{',' * (len(value) == 1)})"
        if isinstance(value, Mapping):
            return f"{{{', '.join(f'{self._text(key)}: {self._text(item)}' for key, item in value.items())}}}"
        return self._global(value, type(value).__name__)

    def _statement(self, step: Call | Launch) -> str:
        arguments = [self._text(argument) for argument in step.args]
        if isinstance(step, Launch):
            launcher = self.launchers[step] = Launcher(step, self._strict, lambda: self._fallback(step))
            return f"{self._global(launcher, step.name)}({', '.join(arguments)})"
        if all(re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII) and not keyword.iskeyword(key) for key in step.kwargs):
            arguments += [f"{key}={self._text(value)}" for key, value in step.kwargs.items()]
        else:
            arguments.append(f"**{self._text(step.kwargs)}")
        function = self._global(step.function, getattr(step.function, "__name__", "call"))
        return f"{self._variable(step.result)} = {function}({', '.join(arguments)})"

    def _fallback(self, launch: Launch) -> Callable[[Any], Any]:
        run = Executable(launch.fallback, self._strict).run
        return lambda tensors: run(list(tensors))

    def _body(self, program: Program) -> list[str]:
        uses = {id(s): [*references((s.args, s.kwargs if isinstance(s, Call) else ()))] for s in program.steps}
        used = {ref.name for refs in uses.values() for ref in refs}
        steps = [s for s in program.steps if not (isinstance(s, Call) and s.is_optional) or s.result in used]
        last_use = dict.fromkeys(program.arguments, -1)
        for position, step in enumerate(steps):
            last_use.update((ref.name, position) for ref in uses[id(step)])
            if isinstance(step, Call):
                last_use[step.result] = position
        kept = {ref.name for ref in references(program.outputs)} | set(program.constants)
        dying = defaultdict(list)
        for name, position in last_use.items():
            if name not in kept and not name.startswith("size "):
                dying[position].append(self._variable(name))
        lines = [f"[{', '.join(map(self._variable, program.arguments))}] = arguments", "arguments.clear()"]
        for position in range(-1, len(steps)):
            if position >= 0:
                lines.append(self._statement(steps[position]))
            if dying[position]:
                lines.append(f"del {', '.join(dying[position])}")
        return [*lines, f"return {self._text(program.outputs)}"]
