"""Saves a program as JSON, and loads it in any process that has the same fxfuser, torch and kind of GPU.

A saved program is a build product, so a stale one is refused and not migrated. It is also code: loading one runs
nothing, but calling it runs the functions and kernels that it names.

JSON's own values stand for themselves. Any other is an object whose first key is its type:
`{"tuple": [1, 2]}`, `{"name": "torch:float32"}`, `{"Ref": {"name": "mm"}}`.
"""

import base64
import ctypes
import functools
import hashlib
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fxfuser.core.layout import Layout
from fxfuser.core.sizes import Symbol, Symbolic
from fxfuser.core.torch_internals import is_plain_memory
from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import TensorMapType
from fxfuser.language.kernel import LIBRARY, Kernel, Library, Parameter, Scratch, TensorMap, Variant
from fxfuser.language.primitives import Number, PointerType, TableType
from fxfuser.language.target import Target
from fxfuser.runtime import buffers
from fxfuser.runtime.devices import target_of
from fxfuser.runtime.guards import Range
from fxfuser.runtime.names import name_of, resolve
from fxfuser.runtime.overlap import OverlapCheck
from fxfuser.runtime.program import (
    Allocate,
    Call,
    Launch,
    Program,
    Provenance,
    Ref,
    Specialization,
    Stored,
    TensorOrigin,
    View,
)

_STEPS = (Program, Call, Allocate, View, Launch, Ref, Stored, Provenance, TensorOrigin, OverlapCheck)
_KERNELS = (Specialization, Range, Variant, Scratch, TensorMap, Kernel, Parameter, Target)
_TYPES = (PointerType, Number, TableType, TensorMapType, Layout, Symbol, Symbolic)
# Each is saved as the arguments of its constructor.
_RECORDS: dict[str, Any] = {record.__name__: record for record in (*_STEPS, *_KERNELS, *_TYPES)}
_FIELDS = {record: tuple(inspect.signature(record).parameters) for record in _RECORDS.values()}


class UnusableProgram(ValueError):
    """A saved program is damaged, stale, or made for another GPU."""


def dumps(program: Program) -> str:
    """Returns `program` as JSON. Raises `TypeError` if it holds something that has no saved form."""
    encoder = _Encoder()
    try:
        body = encoder.record(program)
    except TypeError as error:
        raise TypeError(f"fxfuser cannot save this program: {error}") from error
    kernels = [encoder.record(kernel) for kernel in encoder.kernels]
    content = json.dumps({"kernels": kernels, "programs": encoder.programs, "program": body})
    # The header has a line of its own, so that it can be read whatever has happened to the rest.
    return f"{json.dumps({**_versions(), 'sha256': _digest(content.encode())})}\n{content}\n"


def loads(text: str) -> Program:
    """Returns the program that `dumps` gave this text for. Raises `UnusableProgram` if it cannot run here."""
    first_line, _, content = text.strip().partition("\n")
    try:
        header = json.loads(first_line)
        saved_with, checksum = {name: header[name] for name in _versions()}, header["sha256"]
    except (ValueError, TypeError, KeyError) as error:
        raise UnusableProgram("this is not a program that fxfuser saved") from error
    for name, version in _versions().items():
        if saved_with[name] != version:
            raise UnusableProgram(f"the program was saved with {name} {saved_with[name]}, and this is {version}")
    if checksum != _digest(content.encode()):
        raise UnusableProgram("the saved program is damaged: it does not match its checksum")
    parts = json.loads(content)
    try:
        return _Decoder(parts["kernels"], parts["programs"]).decode(parts["program"])
    except LookupError as error:
        raise UnusableProgram(f"the program cannot be loaded: {error}") from error


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@functools.cache
def _versions() -> dict[str, str]:
    """A program calls fxfuser's private functions, so the package goes by a digest of its source."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return {"fxfuser": _digest(b"".join(map(Path.read_bytes, sources))), "torch": str(torch.__version__)}


class _Encoder:
    def __init__(self) -> None:
        self.kernels: dict[Kernel, int] = {}
        """Layers that do the same work share their kernels, so each is saved once and referred to by its number."""
        self.programs: list[Any] = []
        """Likewise for sub-programs, each after those that it holds."""
        self._numbers: dict[int, int] = {}

    def record(self, value: Any) -> dict[str, Any]:
        return {type(value).__name__: {name: self.encode(getattr(value, name)) for name in _FIELDS[type(value)]}}

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Kernel):
            return {"kernel": self.kernels.setdefault(value, len(self.kernels))}
        if isinstance(value, Program):
            if id(value) not in self._numbers:
                self.programs.append(self.record(value))
                self._numbers[id(value)] = len(self.programs) - 1
            return {"program": self._numbers[id(value)]}
        if type(value) in _FIELDS:
            return self.record(value)
        match value:
            case Library():
                return {"library": None}
            case list():
                return [*map(self.encode, value)]
            case tuple():
                return {"tuple": [*map(self.encode, value)]}
            case frozenset():
                return {"set": sorted(map(self.encode, value), key=repr)}
            case Mapping():
                return {"dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
            case slice():
                return {"slice": self.encode([value.start, value.stop, value.step])}
            case complex():
                return {"complex": [value.real, value.imag]}
            case DType():
                return {"DType": value.name}
            case torch.device():
                return {"device": str(value)}
            case torch.Tensor():
                return {"tensor": self._tensor(value)}
            case torch.fx.GraphModule():
                raise TypeError("it calls a subgraph that runs in PyTorch, such as the `score_mod` of `flex_attention`")
        return {"name": name_of(value)}

    def _tensor(self, tensor: torch.Tensor) -> list[Any]:
        """A constant is saved with its whole storage, so that it keeps its strides and offset."""
        is_strided = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
        if not (is_strided and type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_plain_memory(tensor)):
            raise TypeError("one of its constants is not a plain strided tensor")
        storage = tensor.untyped_storage().cpu()
        memory = ctypes.string_at(storage.data_ptr(), storage.nbytes())  # No op is called: torch may be tracing.
        layout = [tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()]
        return self.encode([base64.b64encode(memory).decode(), tensor.device, *layout])


class _Decoder:
    def __init__(self, kernels: list[Any], programs: list[Any]) -> None:
        self._kernels = [*map(self.decode, kernels)]
        self._programs: list[Program] = []
        for program in programs:
            self._programs.append(self.decode(program))

    def decode(self, data: Any) -> Any:
        if isinstance(data, list):
            return [*map(self.decode, data)]
        if not isinstance(data, dict):
            return data
        ((kind, content),) = data.items()
        if kind in _RECORDS:
            record = _RECORDS[kind](**{name: self.decode(field) for name, field in content.items()})
            return _for_this_gpu(record) if isinstance(record, Launch) else record
        value = self.decode(content)
        match kind:
            case "kernel":
                return self._kernels[value]
            case "program":
                return self._programs[value]
            case "library":
                return LIBRARY
            case "tuple":
                return tuple(value)
            case "set":
                return frozenset(value)
            case "dict":
                return dict(value)
            case "slice":
                return slice(*value)
            case "complex":
                return complex(*value)
            case "DType":
                return DType[value]
            case "device":
                return _present(torch.device(value))
            case "tensor":
                text, device, *layout = value
                memory = torch.tensor(bytearray(base64.b64decode(text)), dtype=torch.uint8, device=device)
                return buffers.tensor_on(memory, *layout)
        return resolve(value)


def _present(device: torch.device) -> torch.device:
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UnusableProgram(f"the program runs on {device}, which this machine does not have")
    return device


def _for_this_gpu(launch: Launch) -> Launch:
    """The emulator runs the kernels of any target."""
    if launch.device.type == "cuda" and not launch.target.differs_only_in_speed(here := target_of(launch.device)):
        raise UnusableProgram(f"the program was planned for {launch.target}; {launch.device} is {here}")
    return launch
