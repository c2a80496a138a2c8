"""Reads Dynamo's graphs, whose nodes are Python's calls as the user wrote them."""

import operator
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

MODULES = {"torch", "torch.functional", "torch.nn.functional", "_operator"}


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def example(value: Any) -> Any:
    return value.meta.get("example_value") if isinstance(value, Node) else value


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def has_shape(sizes: Sequence[Any], wanted: Sequence[Any]) -> bool:
    return len(sizes) == len(wanted) and statically_known_true(sym_eq(tuple(sizes), tuple(wanted)))


def writes_between(first: Node, end: Node, doomed: Collection[Node] = ()) -> bool:
    """Whether anything from `first` up to `end` may change a tensor, or a mode such as autocast.

    The `doomed` nodes are about to be erased, so they may write to each other.
    """
    node = first
    while node is not end:
        name = re.sub(r"^__(.*)__$", r"\1", name_of(node))
        is_torchs = node.op == "call_method" or getattr(node.target, "__module__", None) in {*MODULES, "math"}
        is_assignment = name == "setitem" or (name.startswith("i") and hasattr(operator, name[1:]))
        writes = name.strip("_") != name or is_assignment or "out" in node.kwargs or node.kwargs.get("inplace")
        # Torch's functions may also take `inplace` by position.
        writes = writes or (getattr(node.target, "__module__", None) == F.__name__ and True in node.args)
        if node in doomed:
            if writes and node.args[0] not in doomed:
                return True
        elif node.op.startswith("call") and (writes or not is_torchs):
            return True
        node = node.next
    return False
