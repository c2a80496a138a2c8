"""Finds where in the user's code a node of an FX graph comes from."""

import linecache
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx import Node

FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in .*$', re.MULTILINE)
TORCH = f"{Path(torch.__file__).parent}/"
# How Dynamo writes the path to a submodule, as in "L['self'].layers._modules['3']".
PATH_PART = re.compile(r"\['([^']*)'\]|\[(\d+)\]|\.(\w+)")


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    text: str  # Empty if the file cannot be read.

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.text}".removesuffix(": ")


def innermost_line(frames: Iterable[tuple[str, int]]) -> SourceLine | None:
    """Of a stack, outermost first. Lines inside torch count only where there is no other."""
    stack = list(frames)
    own = [(file, line) for file, line in stack if not file.startswith(TORCH)]
    if not stack:
        return None
    file, line = (own or stack)[-1]
    return SourceLine(file, line, linecache.getline(file, line).strip())


def lines_of(nodes: Iterable[Node]) -> tuple[SourceLine, ...]:
    """A backward node has the line of the forward node that it differentiates."""
    stacks = dict.fromkeys(node.meta.get("stack_trace") or "" for node in nodes)
    lines = (innermost_line((file, int(line)) for file, line in FRAME.findall(stack)) for stack in stacks)
    return tuple(dict.fromkeys(line for line in lines if line))


def modules_of(nodes: Iterable[Node]) -> tuple[str, ...]:
    """The innermost submodule that each node ran in, such as "layers.3.mlp"."""
    stacks = (node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") for node in nodes)
    paths = (_dotted(list(stack.values())[-1][0]) for stack in stacks if stack)
    return tuple(dict.fromkeys(path for path in paths if path))


def _dotted(path: str) -> str:
    parts = ["".join(match) for match in PATH_PART.findall(path)]
    # Dynamo calls a built-in module through a wrapper that names it "fn".
    if parts[:1] in (["self"], ["fn"]):
        del parts[0]
    elif parts[:2] == ["args", "0"]:  # A decorator's name for `self`.
        del parts[:2]
    return ".".join(part for part in parts if part != "_modules")
