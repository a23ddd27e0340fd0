"""Packs a fragment's registers into the one LLVM array that Numba takes for a value, and unpacks them."""

import functools
from collections.abc import Sequence

from llvmlite import ir


class Packing(ir.Instruction):
    """Stands for an `insertvalue` of each element, which is written out only if an instruction reads the array.

    Most fragments go straight to the next primitive. Packing those too would make a third of a kernel's LLVM code.
    """

    def __init__(self, builder: ir.IRBuilder, element: ir.Type, elements: Sequence[ir.Value]) -> None:
        super().__init__(builder.block, ir.ArrayType(element, len(elements)), "insertvalue", ())
        self.elements = elements
        builder._insert(self)

    def __str__(self) -> str:
        if id(self) not in _operands_in(self.function):
            return ""
        names = ["undef", *(f'%"{self.name}.{k}"' for k in range(1, len(self.elements))), self.get_reference()]
        return "\n  ".join(
            f"{names[k + 1]} = insertvalue {self.type} {names[k]}, {element.type} {element.get_reference()}, {k}"
            for k, element in enumerate(self.elements)
        )


@functools.lru_cache(maxsize=1)
def _operands_in(function: ir.Function) -> set[int]:
    return {id(operand) for block in function.blocks for each in block.instructions for operand in each.operands}


def elements_of(builder: ir.IRBuilder, array: ir.Value) -> Sequence[ir.Value]:
    if isinstance(array, Packing):
        return array.elements
    return [builder.extract_value(array, k) for k in range(array.type.count)]
