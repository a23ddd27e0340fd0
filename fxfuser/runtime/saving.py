"""Saves programs, and loads them in any process that has the same fxfuser, torch and kind of GPU.

A saved program is a build product, so a stale one is refused and not migrated. It is also code: it is a pickle, behind
a line of JSON that says what it was made for.
"""

import ctypes
import enum
import functools
import hashlib
import io
import json
import operator
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import fx
from torch.fx.immutable_collections import immutable_dict, immutable_list

from fxfuser.core.sizes import Symbolic
from fxfuser.core.subgraphs import higher_order_name
from fxfuser.core.torch_internals import is_plain_memory, lazy_graph_module, on_real_tensors
from fxfuser.language.kernel import Library
from fxfuser.runtime import buffers
from fxfuser.runtime.devices import target_of
from fxfuser.runtime.names import name_of, resolve
from fxfuser.runtime.overlap import OverlapCheck
from fxfuser.runtime.program import Ref

_PACKAGE = Path(__file__).parents[1]
# An object of any other class that is not ours may have a state or an identity, which a copy would not share.
_PLAIN_DATA = (
    complex,
    slice,
    range,
    type(...),
    enum.Enum,
    functools.partial,
    torch.Size,
    immutable_dict,
    immutable_list,
)

Header = Mapping[str, Any]


class UnusableProgram(ValueError):
    """A saved program is damaged, stale, or made for another GPU."""


def dumps(value: object, gpus: Iterable[torch.device] = ()) -> bytes:
    """Saves a program that runs on `gpus`, or data that holds some. Raises `TypeError` for what has no saved form."""
    return sealed(pickled(value), made_for(gpus))


def loads(data: bytes) -> Any:
    """Returns what `dumps` gave these bytes for. Raises `UnusableProgram` if it cannot run here."""
    return unpickled(usable(data))


def usable(data: bytes) -> bytes:
    """Returns the pickle in what `dumps` gave, if that is whole and made for this process."""
    header, content = unsealed(data)
    if problem := difference(header, made_for(torch.device(name) for name in header if name.startswith("cuda:"))):
        raise UnusableProgram(f"fxfuser cannot load this program: {problem}. Compile it again")
    return content


def made_for(gpus: Iterable[torch.device]) -> dict[str, str]:
    """What a process must have in common with this one to run its programs. GPUs may differ in speed."""
    present = {gpu: (gpu.index or 0) < torch.cuda.device_count() for gpu in gpus}
    kinds = {str(gpu): str(target_of(gpu)) if is_present else "missing" for gpu, is_present in present.items()}
    return {"fxfuser": _source_digest(), "torch": f"{torch.__version__} ({torch.version.git_version[:8]})", **kinds}


def difference(saved: Header, here: Header) -> str | None:
    """Names the first setting of this process that `saved` does not have, with both values."""
    name = next((name for name in here if saved.get(name) != here[name]), None)
    return name and f"it was saved where {name} was {saved.get(name, 'missing')}, and here that is {here[name]}"


def sealed(content: bytes, header: Header) -> bytes:
    """Puts a checksum and a line with `header` before `content`."""
    data = json.dumps(header).encode() + b"\n" + content
    return b"fxfuser %s\n%s" % (digest(data).encode(), data)


def unsealed(data: bytes) -> tuple[Header, bytes]:
    """Returns the header and the content that were `sealed`. Raises `UnusableProgram` if a byte has changed."""
    first_line, _, rest = data.partition(b"\n")
    if not first_line.startswith(b"fxfuser "):
        raise UnusableProgram("this is not a program that fxfuser saved")
    if first_line != b"fxfuser " + digest(rest).encode():
        raise UnusableProgram("fxfuser cannot load this program: it is truncated or damaged. Compile it again")
    header, _, content = rest.partition(b"\n")
    return json.loads(header), content


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@functools.cache
def _source_digest() -> str:
    """A program calls fxfuser's private functions, so the package goes by its source."""
    return digest(b"".join(map(Path.read_bytes, sorted(_PACKAGE.rglob("*.py"), key=str))))[:16]


def pickled(value: object) -> bytes:
    """Raises `TypeError` if `value` holds something that has no saved form."""
    file = io.BytesIO()
    try:
        with on_real_tensors():
            _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise TypeError(f"fxfuser cannot save this program: {error}") from error
    return file.getvalue()


def unpickled(content: bytes) -> Any:
    """Raises `UnusableProgram` if this process lacks an op or a function that `content` names."""
    try:
        with on_real_tensors():
            return pickle.loads(content)
    except LookupError as error:
        raise UnusableProgram(f"fxfuser cannot load this program: {error}") from error


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Symbolic:  # It holds its hash, which differs from process to process.
            return Symbolic, (value.terms,)
        if kind is Library:  # It goes by its identity.
            return resolve, (f"{Library.__module__}:LIBRARY",)
        if kind is OverlapCheck:  # It holds the addresses that it has accepted.
            return OverlapCheck, (value.facts,)
        if (higher_order_name(value) or "").startswith("triton_kernel_wrapper"):
            raise TypeError("it launches a Triton kernel, which torch knows by a number that is only this process's")
        is_ours = (value if kind is FunctionType else kind).__module__.startswith("fxfuser.")
        if (is_ours and not higher_order_name(value)) or isinstance(value, (type, *_PLAIN_DATA)):
            return NotImplemented
        if kind is torch.device:
            return torch.device, (str(value),)
        if isinstance(value, torch.Tensor):
            return _tensor, _parts_of_tensor(value)
        if isinstance(value, fx.GraphModule):
            return _graph_module, _parts_of_module(value)
        return resolve, (name_of(value),)


def _parts_of_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A constant is saved with its whole storage, so that it keeps its strides and offset."""
    is_strided = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    if not (is_strided and type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_plain_memory(tensor)):
        raise TypeError("one of its constants is not a plain strided tensor")
    storage = tensor.untyped_storage().cpu()
    memory = ctypes.string_at(storage.data_ptr(), storage.nbytes())
    return memory, tensor.device, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _tensor(memory: bytes, device: torch.device, *layout: Any) -> torch.Tensor:
    return buffers.tensor_on(torch.tensor(bytearray(memory), dtype=torch.uint8, device=device), *layout)


def _parts_of_module(module: fx.GraphModule) -> tuple[Any, ...]:
    """A graph is saved as its calls, which is enough to run it in PyTorch. FX's own form could not name our ops."""

    def by_name(node: fx.Node) -> Any:
        return Ref(node.name)

    nodes = [(n.op, n.target, *fx.node.map_arg((n.args, n.kwargs), by_name), n.name) for n in module.graph.nodes]
    names = (str(node.target) for node in module.graph.nodes if node.op in ("get_attr", "call_module"))
    return nodes, {name: operator.attrgetter(name)(module) for name in names}


def _graph_module(nodes: list[Any], attributes: Any) -> fx.GraphModule:
    graph, made = fx.Graph(), dict[Any, fx.Node]()
    for op, target, args, kwargs, name in nodes:
        given: Any = fx.node.map_aggregate((args, kwargs), lambda arg: made[arg.name] if type(arg) is Ref else arg)
        made[name] = graph.create_node(op, target, given[0], given[1], name)
    return lazy_graph_module(attributes, graph)
