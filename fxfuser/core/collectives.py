"""Tells which nodes of an FX graph work with other ranks."""

from typing import Any

from torch import fx

from fxfuser.core.torch_internals import (
    FUNCTIONAL_COLLECTIVES,
    HigherOrderOperator,
    OpOverload,
    arguments_by_name,
    is_collective_op,
    mutated_arguments,
)

WRITTEN_NAMES = "written_names"
"""The key, in the `meta` of a Triton launch, of the names of the kernel's arguments that it updates."""


def op_of(target: Any, args: tuple[Any, ...]) -> Any:
    """The op that a call runs. Functionalization passes an op with effects to a wrapper, after at most a token."""
    wrapped = (arg for arg in args[:2] if isinstance(arg, OpOverload))
    return next(wrapped, target) if isinstance(target, HigherOrderOperator) else target


def is_collective(node: fx.Node) -> bool:
    """Whether `node` communicates with other ranks."""
    return is_collective_op(op_of(node.target, node.args))


def functional_name(target: Any) -> str | None:
    """The name of a functional collective or its wait, such as `all_reduce` or `wait_tensor`. None for other ops."""
    is_functional = isinstance(target, OpOverload) and target.namespace in FUNCTIONAL_COLLECTIVES
    return target.overloadpacket.__name__ if is_functional else None


def is_wait(target: Any) -> bool:
    return functional_name(target) == "wait_tensor"


def is_asynchronous(target: Any) -> bool:
    """Whether `target` is a collective that returns before its work is done."""
    return functional_name(target) is not None and is_collective_op(target)


def received(node: fx.Node) -> dict[int, fx.Node]:
    """The operands that a receive fills and returns, by their place among its results. Its schema hides both."""
    name, args = functional_name(node.target), list[Any](node.args)
    if name == "batch_p2p_ops":
        return {k: tensor for k, (op, tensor) in enumerate(zip(args[0], args[3], strict=True)) if op == "irecv"}
    return {0: args[0]} if name == "irecv" else {}


def written_operands(node: fx.Node) -> list[fx.Node]:
    """The operands that `node` updates in place.

    A wait counts as updating its operand if later nodes read that operand, and not the wait's result.
    """
    written = node.all_input_nodes if node.meta.get("completes_operand") else [*received(node).values()]
    if isinstance(node.target, OpOverload) and (names := mutated_arguments(node.target)):
        given = arguments_by_name(node.target, node.args, node.kwargs)
        fx.node.map_arg([given.get(name) for name in names], written.append)
    launched: Any = node.kwargs.get("kwargs")
    return written + [launched[name] for name in node.meta.get(WRITTEN_NAMES, ())]
