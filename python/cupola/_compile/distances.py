"""Tells whether integers in Dynamo's graph, by query and key, follow only the distance from one to the other."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cupola._compile.dynamo_graph import example, has_shape, is_torchs_or_transpose, is_updated, name_of
from cupola._compile.written_forms import kind_of
from cupola._torch_compat import memory_of

Move = tuple[int, ...]  # How far each coordinate goes.

# Each axis of their result runs along one of their operand's.
AXIS_VIEWS = {"getitem", "getattr", "unsqueeze", "squeeze", "expand", "expand_as", "broadcast_to", "narrow", "select"}
AXIS_VIEWS |= {"t", "transpose", "permute", "numpy_T", "mT", "detach"}
CASTS = {"long", "int", "double", "bool", "detach"}
CONSTANTS = {"zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
OPERATORS = operator.truediv, operator.floordiv, operator.mod, operator.and_, operator.or_, operator.invert
WIDE_INTEGERS = torch.int32, torch.int64


def follows_distance(index: Node) -> bool:
    """Its last two axes are the queries and the keys. It must be the same along the others."""
    values = example(index)
    if values.dim() < 2 or not all(_repeats(values, axis) for axis in range(values.dim() - 2)):
        return False
    return Growths().of(index, (0,) * (values.dim() - 2) + (1, 1)) == 0


def by_distance(index: Any, rank: int) -> Any:
    """One entry of each diagonal of such a proxy, from the last query's first key to the first query's last."""
    square = index[(0,) * (rank - 2)]
    return torch.cat([square[:, 0].flip(0), square[0, 1:]])


def _repeats(values: Tensor, axis: int) -> bool:
    return bool(statically_known_true(values.shape[axis] == 1) or statically_known_true(values.stride(axis) == 0))


def _viewed_by(node: Node) -> Node | None:
    operands = node.all_input_nodes[:1]
    if operands and operands[0].target is torch.meshgrid:
        operands = operands[0].all_input_nodes
    return next((x for x in operands if memory_of(example(x)) == memory_of(example(node))), None)


def _is_pointwise(node: Node) -> bool:
    packet = getattr(torch.ops.aten, name_of(node), None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    is_cast = kind_of(node) == "cast" or name_of(node) in CASTS
    return is_cast or node.target in OPERATORS or any(torch.Tag.pointwise in each.tags for each in overloads)


class Growths:
    """By how much a tensor grows with a move, if that is the same everywhere. Only integers grow by other than 0."""

    def __init__(self) -> None:
        self.of = functools.cache(self._find)

    def _find(self, node: Node, move: Move) -> int | None:
        values = example(node)
        move = tuple(0 if _repeats(values, axis) else step for axis, step in enumerate(move))
        if not any(move):
            return 0
        if not is_torchs_or_transpose(node) or is_updated(node):
            return None
        if name_of(node) in CONSTANTS:
            return 0
        if name_of(node) == "arange":
            step = node.args[2] if len(node.args) > 2 else node.kwargs.get("step", 1)
            return move[0] * step if isinstance(step, int) and values.dtype in WIDE_INTEGERS else None
        if (source := _viewed_by(node)) is not None:
            return self._of_view(node, source, move)
        if name_of(node) == "repeat":
            return self._of_repetition(node, move)
        return self._of_pointwise(node, move) if _is_pointwise(node) else None

    def _of_repetition(self, node: Node, move: Move) -> int | None:
        """If it only broadcasts."""
        source: Any = node.args[0]
        sizes = zip(reversed(example(source).shape), reversed(example(node).shape), strict=False)
        broadcasts = all(has_shape([own], [1]) or has_shape([own], [size]) for own, size in sizes)
        return self.of(source, move[len(move) - example(source).dim() :]) if broadcasts else None

    def _of_view(self, node: Node, source: Node, move: Move) -> int | None:
        values, whole = example(node), example(source)
        inner = [0] * whole.dim()
        for axis in (axis for axis, step in enumerate(move) if step):
            axes = [k for k in range(whole.dim()) if has_shape([whole.stride(k)], [values.stride(axis)])]
            axes = [k for k in axes if not _repeats(whole, k)]
            is_kept = len(axes) == 1 and has_shape([whole.shape[axes[0]]], [values.shape[axis]])
            if len(axes) != 1 or not (name_of(node) in AXIS_VIEWS or (kind_of(node) in ("view", "cast") and is_kept)):
                return None
            inner[axes[0]] += move[axis]
        return self.of(source, tuple(inner)) if whole.dtype == values.dtype else None

    def _of_pointwise(self, node: Node, move: Move) -> int | None:
        def growth_of(operand: Any) -> int | None:
            values = example(operand)
            return self.of(operand, move[len(move) - values.dim() :]) if isinstance(values, Tensor) else 0

        is_cast = kind_of(node) == "cast" or name_of(node) in CASTS
        operands: Any = node.args[:1] if is_cast else [*node.args, *node.kwargs.values()]
        # With lists, such as sizes or axes, it is another overload than the pointwise one.
        if any(isinstance(x, list | tuple) for x in operands):
            return None
        growths: Any = list(map(growth_of, operands))
        if None in growths or not any(growths):
            return None if None in growths else 0
        if example(node).dtype not in WIDE_INTEGERS or (node.kwargs and not is_cast):
            return None
        if kind_of(node) == "mul":
            return next((x * growth for x, growth in zip(operands, growths[::-1], strict=True) if type(x) is int), None)
        signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(name_of(node), (1,) if is_cast else ())
        return int(sum(map(operator.mul, signs, growths))) if len(signs) == len(growths) else None
