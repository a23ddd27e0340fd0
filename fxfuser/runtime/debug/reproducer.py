"""Writes a script that runs one launch alone: its kernel, beside its ops in eager."""

import dataclasses
import logging
import math
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fxfuser.core.sizes import Symbol, evaluate
from fxfuser.core.torch_internals import storage_identity
from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import TensorMapType
from fxfuser.language.kernel import Parameter, TensorMap, Variant
from fxfuser.language.primitives import Number, PointerType, TableType
from fxfuser.runtime import buffers
from fxfuser.runtime.debug.verifying import Result
from fxfuser.runtime.names import name_of
from fxfuser.runtime.program import Allocate, Call, Launch
from fxfuser.runtime.program_source import SourceWriter

log = logging.getLogger(__name__)

_MEMORY_FILE = "memory.pt"
_IMPORTS = """\
import operator
import sys
from pathlib import Path

import torch

from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import TensorMapType
from fxfuser.language.kernel import Kernel, Parameter, TensorMap
from fxfuser.language.primitives import Number, PointerType, TableType
from fxfuser.runtime import buffers
from fxfuser.runtime.building import build
from fxfuser.runtime.debug.verifying import Result, disagreement

aten = torch.ops.aten
"""
_ENDING = """\
found = disagreement(fused, eager, arguments, results)
sys.exit(found.text if found else print("The kernel agrees with eager."))
"""
_RESERVED = ("operator", "torch", "buffers", "build", "aten", "float", "int", "KERNEL", "DEVICE")


@dataclasses.dataclass(frozen=True)
class Reproducer:
    """A script for one launch. With no `variant` it lowers the ops again. Unless it `keeps_values` it takes zeros."""

    launch: Launch
    variant: Variant | None
    values: Mapping[Symbol, int]
    args: Sequence[Any]
    results: Sequence[Result]
    keeps_values: bool

    def written(self, problem: str) -> str:
        """Writes it to a new private folder, and returns a sentence that says where, or why not."""
        folder = None
        try:
            script = _Script(self)
            text, folder = script.text(problem), Path(tempfile.mkdtemp(prefix="fxfuser-"))
            if self.keeps_values:
                torch.save(script.memory, folder / _MEMORY_FILE)
            (folder / "reproduce.py").write_text(text, encoding="utf-8")
        except Exception as error:  # The problem itself matters more.
            log.info("no reproducer could be written", exc_info=True)
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
            return f"No script that reproduces it could be written: {type(error).__name__}: {error}"
        return f"This reproduces it: python {folder / 'reproduce.py'}"


def _comment(text: str, indent: str = "") -> list[str]:
    """Turns `text` into comment lines. It may hold the user's code, which must not escape from them."""
    return [f"{indent}# {''.join(c if c.isprintable() else '?' for c in line)}".rstrip() for line in text.splitlines()]


class _Script(SourceWriter):
    def __init__(self, reproducer: Reproducer) -> None:
        super().__init__(_RESERVED)
        self._of, self._launch = reproducer, reproducer.launch
        self._parameters = ", ".join(map(self._text, self._launch.args))
        self._storages: dict[int, int] = {}
        self.memory: list[torch.Tensor] = []
        """Each storage as bytes, since `torch.save` refuses views of one in several dtypes."""

    def text(self, problem: str) -> str:
        device, arguments = self._launch.device, [f"    {self._text(value)}," for value in self._of.args]
        if self._of.keeps_values:
            path, moved = f'Path(__file__).with_name("{_MEMORY_FILE}")', f'{{"{device}": str(DEVICE)}}'
            memory = f"torch.load({path}, map_location={moved}, weights_only=True)"
        else:
            zeros = (f"torch.zeros({len(m)}, dtype=torch.uint8, device={self._text(m.device)})" for m in self.memory)
            memory = f"[{', '.join(zeros)}]"
        results = ", ".join(f"Result{self._text(tuple(result))}" for result in self._of.results)
        # The problem does not come first, where a comment could set the file's encoding.
        title = '"""One launch of fxfuser, beside its ops in eager. It needs the release that wrote it."""\n'
        choice = f'DEVICE = torch.device("{device}")  # On "cpu" the kernel runs in the emulator.\n'
        lines = [title, *_comment(problem), "", _IMPORTS + choice, "", *self._eager(), "", "", *self._fused(), "", ""]
        return "\n".join(
            [*lines, f"memory = {memory}", "arguments = [", *arguments, "]", f"results = [{results}]", _ENDING]
        )

    def _eager(self) -> list[str]:
        lines, user_lines, latest = [f"def eager({self._parameters}):"], self._launch.provenance.lines, None
        for step in self._launch.fallback.steps:
            if isinstance(step, Allocate):
                step = Call(step.result, buffers.allocate, (step.sizes, step.strides, 0, step.dtype, step.device))
            assert isinstance(step, Call)
            if (line := user_lines.get(str(step.result).partition(" ")[0], latest)) != latest:
                lines += _comment(latest := line or "", "    ")
            lines.append(
                f"    {self._variable(step.result)} = {self._call(step.function, '', *step.args, **step.kwargs)}"
            )
        return lines

    def _fresh(self, hint: str) -> str:
        return super()._fresh(hint.replace(" ", "_"))

    def _fused(self) -> list[str]:
        launch, variant, values = self._launch, self._of.variant, self._of.values
        if variant is None:
            return [
                f'fused = torch.compile(eager, backend="fxfuser", dynamic={bool(values)}, options={{"strict": True}})'
            ]
        kernel, tensors = variant.kernel, [*map(self._text, launch.tensors)]
        for scratch in variant.scratch:
            dtype = torch.int32 if scratch.is_tickets else scratch.dtype.torch
            tensors.append(f"torch.zeros({evaluate(scratch.length, values)}, dtype={dtype}, device=DEVICE)")
        types: list[Any] = [parameter.type for parameter in kernel.parameters[len(tensors) :]]
        numbers = [
            f"{'float' if t.dtype.is_float else 'int'}({self._text(n)})"
            for t, n in zip(types, launch.numbers, strict=False)
        ]
        numbers += [repr(size if isinstance(size, tuple) else evaluate(size, values)) for size in variant.sizes]
        numbers += [self._text(each.at(values)) for each in variant.maps]
        blocks = evaluate(variant.blocks, values)
        shape = ((field.name, getattr(kernel, field.name)) for field in dataclasses.fields(kernel)[3:])
        return [
            f"SOURCE = '''\\\n{kernel.source}'''",
            "PARAMETERS = (",
            *(f"    {self._text(parameter)}," for parameter in kernel.parameters),
            ")",
            f"KERNEL = Kernel({kernel.name!r}, SOURCE, PARAMETERS, {', '.join(f'{k}={v}' for k, v in shape)})",
            "\n",
            f"def fused({self._parameters}):",
            f"    build(KERNEL, DEVICE)({blocks}, [{', '.join(tensors)}], [{', '.join(numbers)}])",
        ]

    def _tensor(self, tensor: torch.Tensor) -> str:
        position = self._storages.setdefault(storage_identity(tensor), len(self.memory))
        if position == len(self.memory):
            self.memory.append(torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()))
        layout = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return f"buffers.tensor_on(memory[{position}], {', '.join(map(self._text, layout))})"

    def _object(self, value: Any, hint: str) -> str:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, (str, float)):
            return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else ascii(value)
        if isinstance(value, torch.device):
            return "DEVICE" if value == self._launch.device else f'torch.device("{value}")'
        if isinstance(value, DType):
            return f"{type(value).__name__}.{value.name}"
        if isinstance(value, (Parameter, PointerType, Number, TableType, TensorMapType, TensorMap)):
            fields = (f"{field.name}={self._text(getattr(value, field.name))}" for field in dataclasses.fields(value))
            return f"{type(value).__name__}({', '.join(fields)})"
        # The script imports each module under the last part of its name.
        module, _, name = name_of(value).partition(":")
        return f"{module.rpartition('.')[2]}.{name}".replace("torch.ops.aten.", "aten.").removeprefix("builtins.")
