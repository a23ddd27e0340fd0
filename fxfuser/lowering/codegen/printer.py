"""Prints statements as Python source, with only the brackets that precedence needs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import assert_never

from fxfuser.lowering.codegen.expressions import Binary, Call, Expr, Literal, Name, Unary, call, optional
from fxfuser.lowering.codegen.statements import (
    Allocate,
    Assign,
    Barrier,
    Branch,
    Comment,
    Effect,
    Loop,
    Statement,
    Update,
)

_COMPARE, _OR, _XOR, _AND, _SHIFT, _SUM, _PRODUCT, _UNARY, _ATOM = range(9)
INFIX = {
    "lt": ("<", _COMPARE),
    "le": ("<=", _COMPARE),
    "gt": (">", _COMPARE),
    "ge": (">=", _COMPARE),
    "eq": ("==", _COMPARE),
    "ne": ("!=", _COMPARE),
    "or_": ("|", _OR),
    "xor": ("^", _XOR),
    "and_": ("&", _AND),
    "lshift": ("<<", _SHIFT),
    "rshift": (">>", _SHIFT),
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT),
    "truediv": ("/", _PRODUCT),
    "floordiv": ("//", _PRODUCT),
    "mod": ("%", _PRODUCT),
}
PREFIX = {"neg": "-", "invert": "~"}
_INDENT = "    "


def print_kernel(name: str, parameters: Iterable[str], body: Sequence[Statement]) -> str:
    return "\n".join([f"def {name}({', '.join(parameters)}):", *_block(body), ""])


def print_expr(expr: Expr, context: int = _COMPARE) -> str:
    """The source of `expr`, in brackets if it binds less tightly than `context`."""
    match expr:
        case Name(identifier):
            return identifier
        case Literal(str(text)):
            return f'"{text}"'
        case Literal(value, is_hex):
            return f"0x{value:X}" if is_hex else repr(value)
        case Call(primitive, arguments):
            return f"{primitive}({', '.join(map(print_expr, arguments))})"
        case Unary(primitive, operand):
            text, precedence = PREFIX[primitive] + print_expr(operand, _ATOM), _UNARY
        case Binary(primitive, left, right):
            sign, precedence = INFIX[primitive]
            # Python chains comparisons, so neither side of one may be another.
            left_context = precedence + 1 if precedence == _COMPARE else precedence
            text = f"{print_expr(left, left_context)} {sign} {print_expr(right, precedence + 1)}"
        case _:
            raise TypeError(f"expected an expression, got {expr!r}")
    return text if precedence >= context else f"({text})"


def _block(body: Sequence[Statement]) -> list[str]:
    lines = [line for statement in body for line in _lines(statement)]
    if all(isinstance(statement, Comment) for statement in body):
        lines.append("pass")
    return [_INDENT + line for line in lines]


def _lines(statement: Statement) -> Iterator[str]:
    match statement:
        case Assign(target, value) | Update(target, value):
            yield f"{target.identifier} = {print_expr(value)}"
        case Effect(effect, comment):
            yield print_expr(effect) + (f"  # {comment}" if comment else "")
        case Barrier(scope, comment):
            yield from _lines(Effect(call(scope.value), comment))
        case Allocate(target, buffer) if buffer.arrivals:
            yield from _lines(Assign(target, call("mbarriers", buffer.count, buffer.arrivals, buffer.offset or 0)))
        case Allocate(target, buffer):
            offset = () if buffer.offset is None else (buffer.offset,)
            yield from _lines(Assign(target, call("shared", buffer.dtype, buffer.count, *offset)))
        case Comment(text):
            yield f"# {text}"
        case Loop(counter, start, stop, step, body):
            bounds = [stop] if start == Literal(0) and step is None else optional(start, stop, step)
            yield f"for {counter.identifier} in range({', '.join(map(print_expr, bounds))}):"
            yield from _block(body)
        case Branch(arms):
            for number, (condition, body) in enumerate(arms):
                yield "else:" if condition is None else f"{'elif' if number else 'if'} {print_expr(condition)}:"
                yield from _block(body)
        case _:
            assert_never(statement)
