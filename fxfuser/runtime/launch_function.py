"""Writes the function that launches one kernel at known sizes. On a GPU it calls no other Python function."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxfuser.core.sizes import Symbol, evaluate
from fxfuser.language.kernel import Variant
from fxfuser.language.primitives import VECTOR_BYTES, TableType
from fxfuser.runtime import buffers
from fxfuser.runtime.faults import Explainer
from fxfuser.runtime.generated import define
from fxfuser.runtime.program import Launch

# Takes a launch's `args`.
Runner = Callable[..., object]
# Takes the number of blocks, the tensors, and the numbers. One that can report a bad access also takes an `Explainer`.
Built = Callable[..., None]


def launch_function(
    launch: Launch,
    built: Built,
    variant: Variant,
    values: Mapping[Symbol, int],
    checked: Sequence[int],
    if_misaligned: Callable[[], Runner],
    explained: Explainer,
) -> Runner:
    """Returns that function. If a tensor at a `checked` position is not aligned, it calls `if_misaligned()`."""
    names: dict[str, Any] = {"blocks": evaluate(variant.blocks, values), "if_misaligned": if_misaligned}
    parameters, count = variant.kernel.parameters, len(launch.tensors)
    arguments = [f"a{k}" for k in range(len(launch.args))]
    tensors, tables = arguments[:count], {k for k in range(count) if isinstance(parameters[k].type, TableType)}
    lines = [f"p{k} = [*map(data_ptr, a{k})]" if k in tables else f"p{k} = a{k}.data_ptr()" for k in range(count)]
    words = [f"*p{k}" if k in tables else f"p{k}" for k in range(count)]
    if checked:
        bits = " | ".join(f"reduce(or_, p{k})" if k in tables else f"p{k}" for k in checked)
        lines += [f"if ({bits}) % {VECTOR_BYTES}:", f"    return if_misaligned()({', '.join(arguments)})"]

    for k, scratch in enumerate(variant.scratch):
        length = evaluate(scratch.length, values)
        if scratch.is_tickets:
            names[f"get_scratch{k}"] = functools.partial(buffers.tickets, length, k, launch.device)
        else:
            names[f"get_scratch{k}"] = buffers.scratch(length, scratch.dtype.torch, launch.device)
        lines.append(f"scratch{k} = get_scratch{k}()")
        names[f"length{k}"] = length  # Tickets come in lengths that are rounded up.
        tensors.append(f"scratch{k}[:length{k}]")
        words.append(f"scratch{k}.data_ptr()")

    types: list[Any] = [parameter.type for parameter in parameters[len(tensors) :][: len(launch.numbers)]]
    numbers = [f"{'float' if type.dtype.is_float else 'int'}(a{k})" for k, type in enumerate(types, count)]
    words += numbers
    for k, size in enumerate(variant.sizes):
        names[f"size{k}"] = size if isinstance(size, tuple) else evaluate(size, values)
        numbers.append(f"size{k}")
        words.append(f"*size{k}" if isinstance(size, tuple) else f"size{k}")

    maps = [each.at(values) for each in variant.maps]
    if inlined := getattr(built, "inlined", None):
        names |= {f"map{k}": encode for k, encode in enumerate(built.encoders(maps))}  # type: ignore[attr-defined]
        last, used = inlined([*words, *(f"map{k}(p{each.tensor})" for k, each in enumerate(maps))])
    else:
        names |= {f"map{k}": each for k, each in enumerate(maps)}
        numbers += [f"map{k}" for k in range(len(maps))]
        last = [f"built(blocks, [{', '.join(tensors)}], [{', '.join(numbers)}], explained)"]
        used = {"built": built, "explained": explained}
    body = "".join(f"        {line}\n" for line in (*lines, *last))
    header = f"def bind({', '.join([*names, *used])}):\n    def launch({', '.join(arguments)}):\n"
    return _binder(f"{header}{body}    return launch\n")(**names, **used)


@functools.cache
def _binder(source: str) -> Callable[..., Runner]:
    """Compiles `source` once. It holds no size, so a new size compiles no Python."""
    return define("bind", source, {"data_ptr": torch.Tensor.data_ptr, "reduce": functools.reduce, "or_": operator.or_})
