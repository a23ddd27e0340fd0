"""Teaches numba-cuda the primitives, and compiles kernels to PTX. No other module uses Numba."""

import ast
import linecache
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.core.errors import TypingError
from numba.cuda.extending import core_models, lower_builtin, register_model
from numba.cuda.typing.templates import AbstractTemplate, infer_global

from fxfuser.runtime.dtypes import DType
from fxfuser.runtime.gpu.bodies import KERNEL_NAME, Address, Bodies, Scalar
from fxfuser.runtime.gpu.registers import I64, Registers, llvm_type
from fxfuser.runtime.kernel import Kernel
from fxfuser.runtime.primitives import CONSTANTS, OPERATORS, RULES, Number, PointerType, TableType, TileType


class _Value(types.Type):
    """Numba's type for a tile, a pointer or a table."""

    def __init__(self, spec: TileType | PointerType | TableType) -> None:
        self.spec = spec
        super().__init__(f"fxfuser.{spec}")

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return "p", ()


@register_model(_Value)
class _Model(core_models.PrimitiveModel):
    def __init__(self, manager: Any, value: _Value) -> None:
        spec = value.spec
        held = ir.ArrayType(llvm_type(spec.dtype), spec.chunks * spec.lanes) if isinstance(spec, TileType) else I64
        super().__init__(manager, value, ir.ArrayType(I64, spec.length) if isinstance(spec, TableType) else held)


def _describe(numba_type: Any) -> TileType | PointerType | TableType | Number | str | None:
    if isinstance(numba_type, _Value):
        return numba_type.spec
    if isinstance(numba_type, types.StringLiteral):
        return numba_type.literal_value
    if isinstance(numba_type, types.Boolean):
        return Number(DType.boolean)
    if isinstance(numba_type, types.Float):
        return Number(DType.f64)
    if isinstance(numba_type, types.Integer):
        return Number(DType.i64 if numba_type.signed else DType.u64, getattr(numba_type, "literal_value", None))
    return None


def _from_numba(
    builder: ir.IRBuilder, numba_type: Any, value: ir.Value
) -> Registers | Address | TableType | str | None:
    spec = _describe(numba_type)
    if isinstance(spec, TileType):
        elements = getattr(value, "fxfuser_elements", None)
        return Registers(spec, elements or [builder.extract_value(value, k) for k in range(value.type.count)])
    if isinstance(spec, Number):
        return Scalar(TileType(spec.dtype), [value], spec.value or 0)
    return Address(spec, value) if isinstance(spec, PointerType) else spec


def _to_numba(context: Any, builder: ir.IRBuilder, result: Registers | Address | None) -> ir.Value:
    if not isinstance(result, Registers):
        return context.get_dummy_value() if result is None else result.value
    array = ir.ArrayType(llvm_type(result.type.dtype), len(result.values))(ir.Undefined)
    for position, element in enumerate(result.values):
        array = builder.insert_value(array, element, position)
    # Most tiles go straight to the next primitive, which can then skip taking them apart.
    array.fxfuser_elements = result.values
    return array


def _define_intrinsic(name: str, function: Callable[..., Any]) -> None:
    """What `@intrinsic` does, for a function that may take optional arguments. Operators on numbers stay Numba's."""

    def is_numbas(arguments: Sequence[Any]) -> bool:
        return name in OPERATORS and not any(isinstance(argument, _Value) for argument in arguments)

    class Template(AbstractTemplate):
        key = function
        prefer_literal = name not in OPERATORS

        def generic(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
            if is_numbas(arguments):
                return self.context.resolve_function_type(OPERATORS[name], arguments, keywords)
            specs = [_describe(argument) for argument in arguments]
            if keywords or None in specs:
                return None
            try:
                result = RULES[name](*specs)
            except TypeError as error:
                raise TypingError(f"{name}: {error}") from None
            return (types.none if result is None else _Value(result))(*arguments)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        if is_numbas(signature.args):
            return context.get_function(OPERATORS[name], signature)(builder, values)
        arguments = [_from_numba(builder, *pair) for pair in zip(signature.args, values, strict=True)]
        result = Bodies(builder).emit(name, _describe(signature.return_type), arguments)
        return _to_numba(context, builder, result)

    infer_global(function, types.Function(Template))
    lower_builtin(function, types.VarArg(types.Any))(lower)


def _stub(name: str) -> Callable[..., None]:
    def primitive(*arguments: object) -> None:
        raise NotImplementedError(f"{name} exists only inside a kernel")

    primitive.__name__ = primitive.__qualname__ = name
    return primitive


_FUNCTIONS = {name: _stub(name) for name in RULES}
for _name, _function in _FUNCTIONS.items():
    _define_intrinsic(_name, _function)
# Under a second name, which no variable of a kernel can hide.
_FUNCTIONS |= {f"operator {name}": _FUNCTIONS[name] for name in OPERATORS}


_SYNTAX: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.USub: "neg", ast.Invert: "invert"},
}


class _OperatorsAsCalls(ast.NodeTransformer):
    """Numba tries dozens of overloads for an operator, several times over. A call has one."""

    def _call(self, node: ast.expr, op: ast.AST, *operands: ast.expr) -> ast.expr:
        name = _SYNTAX.get(type(op))
        # Python folds constants, and some primitives need them so.
        if name is None or not any(isinstance(part, ast.Name) for part in ast.walk(node)):
            return cast(ast.expr, self.generic_visit(node))
        function = ast.copy_location(ast.Name(f"operator {name}", ast.Load()), node)
        return ast.copy_location(ast.Call(function, [*map(self.visit, operands)], []), node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return self._call(node, node.op, node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        return self._call(node, node.op, node.operand)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        (op,), (right,) = node.ops, node.comparators
        return self._call(node, op, node.left, right)


_CONDITION = _Value(TileType(DType.boolean))


@infer_global(bool)
class _Truth(AbstractTemplate):
    def generic(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return types.boolean(_CONDITION) if tuple(arguments) == (_CONDITION,) else None


@lower_builtin(bool, _Value)
def _lower_truth(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
    return builder.extract_value(values[0], 0)


def _parameter_type(spec: PointerType | Number | TableType) -> Any:
    return (types.float64 if spec.dtype.is_float else types.int64) if isinstance(spec, Number) else _Value(spec)


def compile_ptx(kernel: Kernel, capability: tuple[int, int]) -> str:
    """Compiles through NVVM, which needs no GPU."""
    filename = f"<fxfuser kernel {kernel.name}>"
    linecache.cache[filename] = (len(kernel.source), None, kernel.source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": "fxfuser", **CONSTANTS, **_FUNCTIONS}
    exec(compile(_OperatorsAsCalls().visit(ast.parse(kernel.source)), filename, "exec"), namespace)
    signature = tuple(_parameter_type(parameter.type) for parameter in kernel.parameters)
    # numba-cuda registers an overload of `np.row_stack` at its first compile; NumPy 2.5 has none.
    lacks_row_stack = "row_stack" not in vars(np)
    if lacks_row_stack:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        ptx, _ = cuda.compile(
            namespace[kernel.name], signature, device=False, abi="numba", cc=capability, launch_bounds=kernel.threads
        )
    finally:
        if lacks_row_stack:
            del vars(np)["row_stack"]
    if kernel.cluster > 1:  # Fixed in the binary, it needs no launch attribute.
        ptx = ptx.replace(".maxntid", f".reqnctapercluster {kernel.cluster}, 1, 1\n.maxntid", 1)
    # Numba's mangled name would show in profiles.
    return ptx.replace(ptx.partition(".entry ")[2].partition("(")[0], kernel.name).replace(KERNEL_NAME, kernel.name)
