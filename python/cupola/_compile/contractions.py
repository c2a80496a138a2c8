"""Reads a matmul or an einsum in Dynamo's graph as lines by query, times lines by key or by distance."""

import operator
import string
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from cupola._compile.distances import follows_distance
from cupola._compile.dynamo_graph import argument, example, has_shape, step_of
from cupola._compile.written_forms import as_read, kind_of


@dataclass(frozen=True)
class Lines:
    """An operand, with a letter for each axis."""

    node: Node
    letters: str
    look_up: Node | None = None  # Makes it from a table, by an index that follows the distance.

    def size(self, letter: str) -> Any:
        return example(self.node).shape[self.letters.index(letter)]


@dataclass(frozen=True)
class Contraction:
    node: Node
    operands: tuple[Lines, Lines]  # If one is looked up, it is the second. Otherwise the first has the result's rows.
    letters: str  # Of the result.
    summed: str
    look_up: list[Node]  # With the steps after it.


def contraction_at(last: Node) -> Contraction | None:
    """Its result may have been permuted."""
    order = _permutation_at(last)
    node: Any = as_read(last.args[0], last) if order else last
    if not (words := _words_of(node)):
        return None
    result = Lines(last, "".join(words[2][axis] for axis in order or range(len(words[2]))))
    summed, sides = {*words[0], *words[1]} - {*result.letters}, {*result.letters[-2:]}
    if len(summed) != 1 or any(len({*word}) != len(word) or not summed < {*word} for word in words[:2]):
        return None
    operands = map(Lines, node.args[-2:], words)
    first, second = sorted(operands, key=lambda x: (len(sides & {*x.letters}), result.letters[-2] not in x.letters))
    depth, own = min(summed), sides & {*first.letters}
    are_whole = all(has_shape([x.size(k)], [result.size(k)]) for x in (first, second) for k in sides & {*x.letters})
    if len(own) != 1 or not are_whole or not has_shape([first.size(depth)], [second.size(depth)]):
        return None
    if not own & {*second.letters}:
        return Contraction(node, (first, second), result.letters, depth, [])
    table, steps = _looked_up(second, node)
    is_by_distance = table.look_up and len(table.letters) == 3 and {*table.letters[:2]} == sides
    return Contraction(node, (first, table), result.letters, depth, steps) if is_by_distance else None


def table_and_index(node: Node) -> tuple[Node, Node] | None:
    if node.target is F.embedding:
        options = (3, "max_norm"), (5, "scale_grad_by_freq"), (6, "sparse")
        found = argument(node, 1, "weight"), argument(node, 0, "input")
        return None if any(argument(node, *option) for option in options) else found
    table, index = node.args if node.target is operator.getitem else (None, None)
    is_look_up = getattr(example(table), "ndim", 0) == 2 and getattr(example(index), "dtype", None) == torch.int64
    return (table, index) if is_look_up and isinstance(table, Node) and isinstance(index, Node) else None


def _words_of(node: Any) -> list[str] | None:
    """The letters of both operands, and of the result."""
    is_einsum = kind_of(node) == "einsum"
    if not (is_einsum or kind_of(node) == "matmul") or node.kwargs or len(node.args) != 2 + is_einsum:
        return None
    equation = node.args[0] if is_einsum else "...id,...dj->...ij"
    ranks = [getattr(example(x), "ndim", 0) for x in (*node.args[-2:], node)]
    if not isinstance(equation, str) or "->" not in equation or min(ranks) < 2:
        return None
    words = equation.replace(" ", "").replace("->", ",").split(",")
    # An ellipsis stands for axes that are lined up from the last.
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    return [
        word.replace("...", spare[: rank - len(word.replace("...", ""))][::-1])
        for word, rank in zip(words, ranks, strict=True)
    ]


def _permutation_at(node: Node) -> list[int] | None:
    rank = example(node).dim()
    axes: Any = (-1, -2) if node.target is getattr and node.args[1] == "mT" else node.args[1:]
    axes = axes[0] if len(axes) == 1 and isinstance(axes[0], list | tuple) else axes
    if node.kwargs or not axes or not all(isinstance(axis, int) for axis in axes):
        return None
    if step_of(node) == "permute":
        return [axis % rank for axis in axes]
    if step_of(node) != "transpose" and node.target is not getattr:
        return None
    first, second = (axis % rank for axis in axes)
    return [{first: second, second: first}.get(axis, axis) for axis in range(rank)]


def _looked_up(lines: Lines, reader: Node) -> tuple[Lines, list[Node]]:
    """The lines before their casts and permutations, and all those steps."""
    steps, letters = [as_read(lines.node, reader)], lines.letters
    while steps[-1].args and ((order := _permutation_at(steps[-1])) or kind_of(steps[-1]) == "cast"):
        letters = "".join(letters[order.index(axis)] for axis in range(len(letters))) if order else letters
        steps.append(as_read(steps[-1].args[0], steps[-1]))
    found, result = table_and_index(steps[-1]), example(reader)
    dtypes = result.dtype, torch.float32, torch.float64
    is_plain = all(example(x).device == result.device and example(x).dtype in dtypes for x in steps)
    return Lines(steps[-1], letters, steps[-1] if found and is_plain and follows_distance(found[1]) else None), steps
