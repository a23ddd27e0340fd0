"""A fragment is packed into an array only where LLVM code reads that array."""

from llvmlite import binding, ir

from fxfuser.runtime.gpu.intrinsics.packing import Packing, elements_of
from fxfuser.runtime.gpu.intrinsics.registers import I32


def test_only_a_packing_that_is_read_is_written_out():
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.ArrayType(I32, 3), [I32, I32]), "swapped")
    builder = ir.IRBuilder(function.append_basic_block())
    first, second = elements_of(builder, Packing(builder, I32, function.args))
    builder.ret(Packing(builder, I32, [second, I32(7), first]))

    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    (block,) = parsed.get_function("swapped").blocks
    *insertions, last = block.instructions
    assert last.opcode == "ret"
    assert [str(each).split(", ", 1)[1] for each in insertions] == ["i32 %.2, 0", "i32 7, 1", "i32 %.1, 2"]
