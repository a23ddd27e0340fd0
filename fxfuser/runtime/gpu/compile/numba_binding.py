"""Registers the primitives with numba-cuda, and compiles kernels to PTX. No other module uses Numba."""

import ast
import contextlib
import linecache
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast
from unittest import mock

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.core import typed_passes, untyped_passes
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.core.errors import TypingError
from numba.cuda.cudadrv.nvvm import LibDevice
from numba.cuda.extending import core_models, lower_builtin, register_model
from numba.cuda.typing.templates import AbstractTemplate, infer_global

from fxfuser.language.dtypes import DType
from fxfuser.language.hopper import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES, TensorMapType
from fxfuser.language.kernel import Kernel
from fxfuser.language.primitives import (
    CONSTANTS,
    ELEMENTWISE,
    OPERATORS,
    RULES,
    FragmentType,
    Number,
    PointerType,
    TableType,
)
from fxfuser.runtime.gpu.access_record import first_slots
from fxfuser.runtime.gpu.intrinsics.checked_lowerings import CheckedLowerings
from fxfuser.runtime.gpu.intrinsics.float8 import CAPABILITY
from fxfuser.runtime.gpu.intrinsics.hopper_lowerings import HopperLowerings
from fxfuser.runtime.gpu.intrinsics.lowerings import KERNEL_NAME, Address, Lowerings, Scalar
from fxfuser.runtime.gpu.intrinsics.packing import Packing, elements_of
from fxfuser.runtime.gpu.intrinsics.registers import I64, Registers, llvm_type

_Spec = FragmentType | PointerType | TableType | TensorMapType


class _Value(types.Type):
    """Numba's type for a fragment, a pointer, a table or a tensor map.

    Under `check_bounds` a pointer has a tag. A parameter's is its `slot`, and any other pointer `carries_tag`.
    """

    def __init__(self, spec: _Spec, slot: int | None = None, carries_tag: bool = False) -> None:
        self.spec, self.slot, self.carries_tag = spec, slot, carries_tag
        super().__init__(f"fxfuser.{spec, slot, carries_tag}")

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return "p", ()


@register_model(_Value)
class _Model(core_models.PrimitiveModel):
    def __init__(self, manager: Any, value: _Value) -> None:
        spec = value.spec
        if isinstance(spec, FragmentType):
            held = ir.ArrayType(llvm_type(spec.dtype), spec.unroll * spec.width)
        elif isinstance(spec, TableType):
            held = ir.ArrayType(I64, spec.length)
        elif isinstance(spec, TensorMapType):
            held = ir.ArrayType(I64, TENSOR_MAP_BYTES // 8)
        else:
            held = ir.ArrayType(I64, 2) if value.carries_tag else I64
        super().__init__(manager, value, held)


def _describe(numba_type: Any) -> _Spec | Number | str | None:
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
) -> Registers | Address | TableType | TensorMapType | str | None:
    spec = _describe(numba_type)
    if isinstance(spec, FragmentType):
        return Registers(spec, elements_of(builder, value))
    if isinstance(spec, Number):
        return Scalar(FragmentType(spec.dtype), [value], spec.value or 0)
    if not isinstance(spec, PointerType):
        return spec
    if numba_type.carries_tag:
        return Address(spec, builder.extract_value(value, 0), builder.extract_value(value, 1))
    return Address(spec, value, None if numba_type.slot is None else I64(numba_type.slot))


def _to_numba(context: Any, builder: ir.IRBuilder, result: Registers | Address | None) -> ir.Value:
    if result is None:
        return context.get_dummy_value()
    if isinstance(result, Address):
        if result.tag is None:
            return result.value
        result = Registers(FragmentType(DType.i64, 2), [result.value, result.tag])
    return Packing(builder, llvm_type(result.type.dtype), result.values)


def _result_type(name: str, arguments: Sequence[Any], is_checked: bool = False) -> Any:
    specs = [_describe(argument) for argument in arguments]
    if None in specs:
        return None
    try:
        result = RULES[name](*specs)
    except TypeError as error:
        raise TypingError(f"{name}: {error}") from None
    if isinstance(result, Number):
        return _parameter_type(result, None)
    return types.none if result is None else _Value(result, None, is_checked and isinstance(result, PointerType))


def _emit(
    context: Any, lowerings: Lowerings, name: str, result: Any, types_: Sequence[Any], values: Sequence[Any]
) -> Any:
    arguments = [_from_numba(lowerings.builder, *pair) for pair in zip(types_, values, strict=True)]
    spec = _describe(result)
    emitted: Any = lowerings.emit(name, spec, arguments)
    return emitted.values[0] if isinstance(spec, Number) else _to_numba(context, lowerings.builder, emitted)


def _define_intrinsic(name: str, function: Callable[..., Any]) -> None:
    """Registers a primitive's typing and lowering, as `@intrinsic` would if it allowed optional arguments.

    An operator on plain numbers stays Numba's own.
    """

    def is_numbas(arguments: Sequence[Any]) -> bool:
        return name in OPERATORS and not any(isinstance(argument, _Value) for argument in arguments)

    class Template(AbstractTemplate):
        key = function
        prefer_literal = name not in OPERATORS

        def generic(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
            if is_numbas(arguments):
                return self.context.resolve_function_type(OPERATORS[name], arguments, keywords)
            result = None if keywords else _result_type(name, arguments)
            return result and result(*arguments)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        if is_numbas(signature.args):
            return context.get_function(OPERATORS[name], signature)(builder, values)
        return _emit(context, HopperLowerings(builder), name, signature.return_type, signature.args, values)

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


class _Checks(_Value):
    """The type of a checked kernel's last argument. It brings the kernel to each primitive."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        super().__init__(PointerType(DType.i64))

    @property
    def key(self) -> Kernel:
        return self.kernel


register_model(_Checks)(_Model)
_CHECKS, _CHECKED = "_checks", "_checked"  # No variable of a kernel starts so.
_FUNCTIONS[_CHECKED] = _stub("checked")


class _Checked(AbstractTemplate):
    """Types a checked call, whose arguments are the checks, a primitive's name, line and column, and then its own."""

    key = _FUNCTIONS[_CHECKED]
    prefer_literal = True

    def generic(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        name = _describe(arguments[1])
        result = _result_type(name, arguments[4:], is_checked=True) if isinstance(name, str) else None
        return result and result(*arguments)


infer_global(_Checked.key, types.Function(_Checked))


@lower_builtin(_Checked.key, types.VarArg(types.Any))
def _lower_checked(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
    name, line, column = (literal.literal_value for literal in signature.args[1:4])
    lowerings = CheckedLowerings(builder, signature.args[0].kernel, values[0], line, column)
    return _emit(context, lowerings, name, signature.return_type, signature.args[4:], values[4:])


class _WithChecks(ast.NodeTransformer):
    """Sends all primitives but arithmetic to the checked lowerings, so that a new one cannot be missed."""

    def visit_arguments(self, node: ast.arguments) -> ast.arguments:
        node.args.append(ast.arg(_CHECKS))
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        name = ast.unparse(node.func)
        if name not in RULES or name in ELEMENTWISE or name in DType.__members__:
            return node
        site = [ast.Name(_CHECKS, ast.Load()), ast.Constant(name), *map(ast.Constant, (node.lineno, node.col_offset))]
        return ast.copy_location(ast.Call(ast.Name(_CHECKED, ast.Load()), [*site, *node.args], node.keywords), node)


_SYNTAX: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.USub: "neg", ast.Invert: "invert"},
}


class _OperatorsAsCalls(ast.NodeTransformer):
    """Rewrites operators as calls, which type faster: for an operator Numba tries dozens of overloads, many times."""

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


_CONDITION = _Value(FragmentType(DType.boolean))


@infer_global(bool)
class _Truth(AbstractTemplate):
    def generic(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return types.boolean(_CONDITION) if tuple(arguments) == (_CONDITION,) else None


@lower_builtin(bool, _Value)
def _lower_truth(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
    return builder.extract_value(values[0], 0)


def _parameter_type(spec: _Spec | Number, slot: int | None) -> Any:
    return (types.float64 if spec.dtype.is_float else types.int64) if isinstance(spec, Number) else _Value(spec, slot)


def _signature(kernel: Kernel) -> tuple[Any, ...]:
    if not kernel.checks_bounds:
        return tuple(_parameter_type(parameter.type, None) for parameter in kernel.parameters)
    return (*map(_parameter_type, (p.type for p in kernel.parameters), first_slots(kernel)), _Checks(kernel))


def load_libdevice() -> None:
    """Reads libdevice, NVVM's math library, as a compile would. Raises if Numba cannot find it."""
    LibDevice()


_IDLE_PASSES = (untyped_passes.InlineClosureLikes, untyped_passes.GenericRewrites, typed_passes.NopythonRewrites)


@contextlib.contextmanager
def _without_idle_passes() -> Iterator[None]:
    """Skips Numba's passes for closures, indexing, `print` and `raise`. Kernels have none, and looking takes long."""
    with global_compiler_lock, contextlib.ExitStack() as stack:  # No other thread's function may compile meanwhile.
        for idle in _IDLE_PASSES:
            stack.enter_context(mock.patch.object(idle, "run_pass", lambda *arguments: False))
        yield


def compile_ptx(kernel: Kernel, capability: tuple[int, int]) -> str:
    """Compiles a kernel to PTX through Numba and NVVM, which need no GPU."""
    filename = f"<fxfuser kernel {kernel.name}>"
    linecache.cache[filename] = (len(kernel.source), None, kernel.source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": "fxfuser", **CONSTANTS, **_FUNCTIONS}
    tree = ast.parse(kernel.source)
    if kernel.checks_bounds:
        tree = ast.fix_missing_locations(_WithChecks().visit(tree))
    exec(compile(_OperatorsAsCalls().visit(tree), filename, "exec"), namespace)
    function, signature = namespace[kernel.name], _signature(kernel)
    CAPABILITY.set(capability)
    # numba-cuda registers an overload of `np.row_stack` at its first compile; NumPy 2.5 has none.
    lacks_row_stack = "row_stack" not in vars(np)
    if lacks_row_stack:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        with _without_idle_passes():
            ptx, _ = cuda.compile(
                function, signature, device=False, abi="numba", cc=capability, launch_bounds=kernel.threads
            )
    finally:
        if lacks_row_stack:
            del vars(np)["row_stack"]
    return _with_attributes(ptx, kernel)


def _with_attributes(ptx: str, kernel: Kernel) -> str:
    """Writes into a kernel's PTX what Numba has no way to ask for."""
    # Numba's mangled name would show in profiles.
    ptx = ptx.replace(ptx.partition(".entry ")[2].partition("(")[0], kernel.name).replace(KERNEL_NAME, kernel.name)
    if kernel.cluster > 1:  # Fixed in the binary, it needs no launch attribute.
        ptx = ptx.replace(".maxntid", f".reqnctapercluster {kernel.cluster}, 1, 1\n.maxntid", 1)
    if kernel.has_warpgroups:  # The assembler ignores `setmaxnreg` unless it knows how many registers a block has.
        ptx = ptx.replace(".maxntid", ".minnctapersm 1\n.maxntid", 1)
    for type in (parameter.type for parameter in kernel.parameters if isinstance(parameter.type, TensorMapType)):
        declared = f".b8 {kernel.name}_param_{type.position}["
        ptx = ptx.replace(f".align 8 {declared}", f".align {TENSOR_MAP_ALIGNMENT} {declared}", 1)
    return ptx
