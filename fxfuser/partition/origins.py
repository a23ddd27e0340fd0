"""Finds the line of the user's program that made a node."""

import re
from pathlib import Path
from typing import NamedTuple

import torch

from fxfuser.partition.graph import Node

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+), in .*(?:\n +(?!File ")(?P<code>.*))?')
_TORCH_FOLDER = str(Path(torch.__file__).parent)


class UserLine(NamedTuple):
    """A line of the user's source."""

    file: str
    number: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {self.code}".removesuffix(": ")


def stack_of(node: Node) -> list[UserLine]:
    """The frames that made `node`, outermost first."""
    return [UserLine(f["file"], int(f["line"]), f["code"] or "") for f in _FRAME.finditer(node.origin)]


def user_line(node: Node) -> UserLine | None:
    """The innermost frame outside torch itself that made `node`."""
    return innermost(stack_of(node))


def is_torchs(file: str) -> bool:
    return file.startswith(_TORCH_FOLDER + "/")


def innermost(stack: list[UserLine]) -> UserLine | None:
    """The last line of `stack` outside torch itself, or else its last."""
    return next((line for line in reversed(stack) if not is_torchs(line.file)), stack[-1] if stack else None)
