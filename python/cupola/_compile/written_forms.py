"""Finds a softmax between two products in Dynamo's graph, and the steps that its scores go through."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cupola._compile.dynamo_graph import (
    MODULES,
    argument,
    example,
    has_shape,
    may_write,
    name_of,
    nodes_between,
    reads_reshaped,
    step_of,
    updated_memory,
    writes_between,
)
from cupola._compile.fx_edits import likely_sizes
from cupola._torch_compat import FakeTensor, memory_of

# Torch's functions, Python's operators and methods go by one name, whether or not they work in place.
CANONICAL_NAMES = {
    **dict.fromkeys(["matmul", "bmm"], "matmul"),
    **dict.fromkeys(["mul", "imul", "mul_"], "mul"),
    **dict.fromkeys(["div", "truediv", "itruediv", "div_"], "div"),
    **dict.fromkeys(["add", "iadd", "add_"], "add"),
    **dict.fromkeys(["sub", "isub", "sub_"], "sub"),
    **dict.fromkeys(["masked_fill", "masked_fill_"], "masked_fill"),
    **dict.fromkeys(["to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone"], "cast"),
    **dict.fromkeys(["view", "reshape", "flatten", "unflatten"], "view"),
    **dict.fromkeys(["cat", "concat"], "cat"),
    **{name: name for name in ("softmax", "dropout", "einsum", "tanh", "where", "baddbmm", "logsumexp")},
}
MASKING = "add", "fill"
MOST_STEPS = 12
HIDING_FILL = -1e4  # Beside usual scores, it leaves no weight in F32.


@dataclass(frozen=True)
class Product:
    left: Node
    right: Node
    right_is_transposed: bool  # Its last axis is the one that is summed over.


@dataclass(frozen=True)
class Step:
    """One thing that happens to the scores before the softmax."""

    kind: str  # "mul", "div", "tanh", "add" or "fill".
    node: Node
    operand: Any = None
    weight: float = 1  # Of what is added.
    condition: Any = None  # A fill puts its operand where this is `fills_at`.
    fills_at: bool = True

    @property
    def varies_by_key(self) -> bool:
        values = example(self.operand)
        return getattr(values, "ndim", 0) > 0 and not statically_known_true(values.shape[-1] == 1)


@dataclass(frozen=True)
class Attention:
    scores: Product
    steps: list[Step]
    sinks: Node | None  # A further score in each row, which has no value.
    dropout: float
    value: Node
    nodes: list[Node]  # From the second product back to the first.
    maxima: list[Node]  # The work on a row's maximum, whose subtraction changes no weight.
    normaliser: Node | None  # Takes each row's log-sum-exp.
    zeroes_hidden: bool  # The weights are filled with zeros where the last step hides keys, even if that is all keys.

    @property
    def split(self) -> Sequence[Any]:
        """The batch and the heads, or the one axis that stands for both."""
        shapes: list[Sequence[Any]] = [example(x).shape[:-2] for x in (self.nodes[-1], self.nodes[0])]
        by_masks = (
            example(x.node).shape[:-2] for x in self.steps if x.kind in MASKING and not self.is_reshaped(x.node)
        )
        shapes += (shape for shape in by_masks if shape and isinstance(shape[-1], int))
        return next((shape for shape in shapes if len(shape) == 2), shapes[0])

    def is_reshaped(self, node: Node) -> bool:
        """Whether its axes end in others than the queries and the keys, such as a picture's rows and columns."""
        return not has_shape(example(node).shape[-2:], example(self.nodes[-1]).shape[-2:])


def kind_of(node: Any) -> str | None:
    if not isinstance(node, Node) or not isinstance(example(node), FakeTensor) or "out" in node.kwargs:
        return None
    if node.op == "call_function" and getattr(node.target, "__module__", None) in MODULES:
        return CANONICAL_NAMES.get(name_of(node))
    return CANONICAL_NAMES.get(name_of(node)) if node.op == "call_method" else None


def is_positive(operand: Any) -> bool:
    """The kernels find a row's maximum before they scale it, so only such a number can join the scale."""
    return isinstance(operand, int | float) and 0 < operand < math.inf


def fits_dtype(fill: Any, dtype: torch.dtype) -> bool:
    is_known = isinstance(fill, int | float) and dtype.is_floating_point
    return is_known and (fill == -math.inf or abs(fill) <= torch.finfo(dtype).max)


def is_made_by_product(scores: Node) -> bool:
    return _path_to_scores(scores) is not None


def match(last: Node) -> Attention | None:
    mixing = _product_of(last)
    if mixing is None or mixing.right_is_transposed:
        return None
    nodes, dropouts, cuts, zeroings = [last], [], 0, []
    node = as_read(mixing.left, last)
    while (kind_of(node) in ("cast", "dropout", "view") and node.args) or _drops_last_key(node) or _fills_zeros(node):
        if kind_of(node) == "dropout" and argument(node, 2, "training", node.kwargs.get("train", True)):
            dropouts.append(argument(node, 1, "p", 0.5))
        cuts += _drops_last_key(node)
        zeroings += [node] if _fills_zeros(node) else []
        nodes.append(node)
        node = as_read(node.args[0], node)
    if kind_of(node) != "softmax" or not node.args or not _is_last_axis(argument(node, 1, "dim"), node):
        return None
    maxima: list[Node] = []
    sinks = None
    nodes.append(node)
    softmax = len(nodes)
    node = as_read(node.args[0], node)
    while (kind_of(node) == "cast" and node.args) or (not maxima and (maxima := _maximum_taken_by(node))):
        nodes.append(node)
        node = as_read(node.args[0], node)
    if cuts == 1 and (parts := _scores_and_sinks(node)):
        nodes.append(node)
        node, sinks = as_read(parts[0], node), parts[1]
    found = _path_to_scores(node) if cuts == (sinks is not None) else None
    if found is None or len(dropouts) > 1 or not all(isinstance(p, int | float) and 0 <= p < 1 for p in dropouts):
        return None
    scores, steps, path = found
    normaliser = None if maxima or sinks else _normaliser_of([*nodes[softmax:], node], nodes + path)
    if zeroings:
        if sinks or normaliser or not steps or not all(_zeroes_what_is_hidden(x, steps[-1]) for x in zeroings):
            return None
        steps[-1] = replace(steps[-1], operand=-math.inf)
    attention = Attention(
        scores, steps, sinks, sum(dropouts), mixing.right, nodes + path, maxima, normaliser, bool(zeroings)
    )
    is_plain = _is_read_by_nothing_else(attention) and not reads_reshaped(attention.nodes)
    return attention if is_plain and _has_plain_shapes(attention, path[1:]) else None


def as_read(operand: Any, reader: Node) -> Any:
    """A statement that updates a tensor leaves its later readers with the node from before."""
    users = [x for x in getattr(operand, "users", ()) if x < reader and x.args[:1] == (operand,) and may_write(x)]
    users = [x for x in users if memory_of(example(x)) == memory_of(example(operand))]
    return as_read(max(users), reader) if users else operand


def _is_last_axis(axis: Any, node: Node) -> bool:
    return axis in (-1, example(node).dim() - 1)


def _product_of(node: Any) -> Product | None:
    operands: Any = node.args if kind_of(node) and not node.kwargs else ()
    if kind_of(node) == "matmul" and len(operands) == 2:
        return Product(operands[0], operands[1], right_is_transposed=False)
    if kind_of(node) != "einsum" or len(operands) != 3 or not isinstance(operands[0], str):
        return None
    inputs, _, result = operands[0].replace(" ", "").partition("->")
    left, right = inputs.split(",")
    batch, row, column, summed = result[:-2], result[-2:-1], result[-1:], left[-1:]
    letters = (result + summed).replace("...", "")
    if len(result) < 2 or not letters.isalpha() or len(set(letters)) != len(letters) or left != batch + row + summed:
        return None
    if right not in (batch + summed + column, batch + column + summed):
        return None
    return Product(operands[1], operands[2], right_is_transposed=right[-1] == summed)


def _drops_last_key(node: Any) -> bool:
    if step_of(node) != "getitem" or not isinstance(node.args[1], tuple) or not node.args[1]:
        return False
    *others, last = node.args[1]
    reaches_keys = Ellipsis in others or len(others) == example(node).dim() - 1
    return reaches_keys and all(x in (..., slice(None)) for x in others) and last in (slice(-1), slice(0, -1))


def _fills_zeros(node: Any) -> bool:
    return kind_of(node) == "masked_fill" and len(node.args) == 3 and node.args[2] == 0


def _zeroes_what_is_hidden(zeroing: Node, step: Step) -> bool:
    is_hiding = step.kind == "fill" and isinstance(step.operand, int | float) and step.operand <= HIDING_FILL
    is_same = step.fills_at and _are_equal(step.condition, zeroing.args[1])
    return is_hiding and is_same and has_shape(example(zeroing).shape, example(step.node).shape)


def _are_equal(first: Any, second: Any) -> bool:
    """One tensor, or the same view of it."""
    if first is second or not (isinstance(first, Node) and isinstance(second, Node)):
        return bool(first == second)
    is_view = kind_of(first) == "view" or step_of(first) == "unsqueeze"
    is_shared = memory_of(example(first)) == memory_of(example(second))
    return (
        is_view
        and is_shared
        and (first.target, first.args, first.kwargs) == (second.target, second.args, second.kwargs)
    )


def _scores_and_sinks(node: Any) -> Any:
    parts: Any = node.args[0] if kind_of(node) == "cat" and node.args else ()
    is_pair = len(parts) == 2 and _is_last_axis(argument(node, 1, "dim"), node)
    return parts if is_pair and has_shape(example(parts[1]).shape, (*example(node).shape[:-1], 1)) else None


def _maximum_taken_by(node: Any) -> list[Node]:
    """The work on each row's maximum, if the node subtracts that."""
    if kind_of(node) != "sub" or len(node.args) != 2 or node.kwargs:
        return []
    work: list[Any] = [node.args[1]]
    while step_of(work[-1]) == "detach" or _takes_values(work[-1]):
        work.append(work[-1].args[0])
    top = work[-1]
    if step_of(top) not in ("max", "amax") or not argument(top, 2, "keepdim"):
        return []
    if step_of(top.args[0]) == "detach":
        work.append(top.args[0])
    is_of_scores = as_read(work[-1].args[0], top) is as_read(node.args[0], node)
    return work if is_of_scores and _is_last_axis(argument(top, 1, "dim"), node) else []


def _normaliser_of(final_scores: list[Node], nodes: list[Node]) -> Node | None:
    for user in (x for node in nodes for x in node.users if kind_of(x) == "logsumexp" and x.args):
        axes = argument(user, 1, "dim")
        axis = axes[0] if isinstance(axes, list | tuple) and len(axes) == 1 else axes
        if (scores := as_read(user.args[0], user)) in final_scores and _is_last_axis(axis, scores):
            return user
    return None


def _takes_values(node: Any) -> bool:
    is_part = getattr(node, "target", None) in (operator.getitem, getattr)
    return is_part and node.args[1] in (0, "values") and step_of(node.args[0]) == "max"


def _path_to_scores(node: Any, depth: int = MOST_STEPS) -> tuple[Product, list[Step], list[Node]] | None:
    if scores := _product_of(node):
        return scores, [], [node]
    kind = kind_of(node)
    if kind == "baddbmm" and node.args:
        beta, alpha = (node.kwargs.get(name, 1) for name in ("beta", "alpha"))
        steps = [Step("mul", node, alpha), *([Step("add", node, node.args[0], beta)] if beta != 0 else [])]
        product = Product(argument(node, 1, "batch1"), argument(node, 2, "batch2"), right_is_transposed=False)
        are_tensors = all(isinstance(example(x), torch.Tensor) for x in (node.args[0], product.left, product.right))
        # Eager gives even an addend that it ignores a gradient.
        is_plain = (
            are_tensors and isinstance(beta, int | float) and (beta != 0 or not example(node.args[0]).requires_grad)
        )
        return (product, steps, [node]) if is_plain and _fits(steps[0], []) else None
    for scores, step in readings_of(node) if kind and depth > 0 else ():
        found = _path_to_scores(as_read(scores, node), depth - 1)
        if found and (step is None or (step.kind == "add" and step.operand == 0)):
            return found[0], found[1], [node, *found[2]]
        if found and step and _fits(step, found[1]):
            return found[0], [*found[1], step], [node, *found[2]]
    return None


def readings_of(node: Node) -> list[tuple[Any, Step | None]]:
    """Each argument that may be the scores, and what the node would then do to them."""
    kind, given = kind_of(node), node.args
    if kind == "cast" or (kind == "view" and given and example(node).dtype == example(given[0]).dtype):
        return [(x, None) for x in given[:1]]
    if kind == "where" and node.op == "call_method":
        given = (*given[1::-1], *given[2:])
    match kind, given if not node.kwargs else ():
        case "tanh", (scores,):
            return [(scores, Step("tanh", node))]
        case "div", (scores, other):
            return [(scores, Step("div", node, other))]
        case "sub", (scores, other) if getattr(example(other), "dtype", None) != torch.bool:
            return [(scores, Step("add", node, other, -1))]
        case "mul" | "add", (first, second):
            return [(first, Step(str(kind), node, second)), (second, Step(str(kind), node, first))]
        case "masked_fill", (scores, hidden, fill) if getattr(example(fill), "dtype", None) in (
            None,
            example(node).dtype,
        ):
            return [(scores, Step("fill", node, fill, condition=hidden))]
        case "where", (condition, first, second):
            return [
                (first, Step("fill", node, second, condition=condition, fills_at=False)),
                (second, Step("fill", node, first, condition=condition)),
            ]
    return []


def _fits(step: Step, earlier: list[Step]) -> bool:
    """Whether the step can become part of the scale, the cap or the mask."""
    operand, dtype = example(step.operand), example(step.node).dtype
    kinds = {x.kind for x in earlier}
    if step.kind == "tanh":
        return not {"tanh", *MASKING} & kinds
    if step.kind == "fill" and not isinstance(operand, torch.Tensor):
        # Eager raises for a fill that the dtype cannot hold, so that call must stay.
        return fits_dtype(operand, dtype)
    if step.kind in MASKING:
        return isinstance(operand, torch.Tensor)
    # In a wider dtype, a large mask would no longer swallow the scores.
    if any(x.kind == "add" and example(x.node).dtype != dtype for x in earlier):
        return False
    if "tanh" in kinds:
        return is_positive(step.operand)
    if isinstance(operand, torch.Tensor):
        return not (step.varies_by_key and (operand.requires_grad or step.kind == "div"))
    return bool(step.operand != 0)


def _reads_only_type(user: Node, node: Node) -> bool:
    if step_of(user) in ("type_as", "expand_as", "to", "view_as"):
        return user.args[0] is not node
    return step_of(user) in ("size", "ones_like", "zeros_like", "full_like", "new_ones", "new_zeros", "new_full")


def _is_read_by_nothing_else(attention: Attention) -> bool:
    own = {*attention.nodes, *attention.maxima}
    operands = [attention.value, attention.sinks, *(x for s in attention.steps for x in (s.operand, s.condition))]
    return not any(isinstance(x, Node) and x in own for x in operands) and all(
        user in own
        or user is attention.normaliser
        or _reads_only_type(user, node)
        or not (user.users or may_write(user) or user.op == "output")
        for node in own - {attention.nodes[0]}
        for user in node.users
    )


def _has_plain_shapes(attention: Attention, may_be_reshaped: list[Node]) -> bool:
    """Nothing is broadcast that the kernels would have to copy."""
    result, *inside = map(example, attention.nodes)
    scores, split = inside[-1], attention.split
    query, key, value = (example(x) for x in (attention.scores.left, attention.scores.right, attention.value))
    summed = -1 if attention.scores.right_is_transposed else -2
    others = [example(x) for step in attention.steps for x in (step.operand, step.condition)]

    def holds_scores(x: torch.Tensor) -> bool:
        keys = [scores.shape[-1], *([scores.shape[-1] + 1] if attention.sinks else [])]
        rows = math.prod(scores.shape[:-2]), scores.shape[-2]
        return x.dim() > 2 and any(has_shape((math.prod(x.shape[:-2]), *x.shape[-2:]), (*rows, n)) for n in keys)

    def has_all_scores(node: Node) -> bool:
        scales = (x for x in attention.steps if x.node is node and x.kind not in MASKING)
        is_free = node in may_be_reshaped and not any(getattr(example(x.operand), "ndim", 0) for x in scales)
        return holds_scores(example(node)) or (is_free and has_shape([example(node).numel()], [scores.numel()]))

    def is_split(x: torch.Tensor) -> bool:
        return has_shape(x.shape[:-2], split) or (x.dim() == 3 and isinstance(split[-1], int))

    return (
        all(x.dim() in (3, 4) and is_split(x) for x in (scores, result))
        and all(size > 0 for size in likely_sizes(scores.shape))
        and scores.dtype == result.dtype
        and all(x.is_floating_point() and x.device == scores.device for x in [*inside, query, key, value])
        and all(x.device == scores.device or x.dim() == 0 for x in others if isinstance(x, torch.Tensor))
        and all(map(has_all_scores, attention.nodes[1:]))
        and has_shape(inside[0].shape, (*result.shape[:-1], scores.shape[-1]))
        and has_shape(query.shape[:-2], scores.shape[:-2])
        and (key.dim(), value.dim()) == (scores.dim(), result.dim())
        and has_shape([value.shape[-2], key.shape[summed]], [scores.shape[-1], query.shape[-1]])
        and (
            has_shape(key.shape[:-2], value.shape[:-2])
            or all(has_shape(x.shape[:-2], y.shape[:-2]) for x, y in ((key, scores), (value, result)))
        )
    )


def can_wait(attention: Attention) -> bool:
    """Whether all its steps may run where the last does. What they have not read yet may be updated meanwhile."""
    last, first = attention.nodes[0], attention.nodes[-1]
    # Arguments may share memory in a later call.
    read = {0, *(memory_of(example(x)) for x in last.graph.find_nodes(op="placeholder"))}
    for node in nodes_between(first, last):
        if node in attention.nodes:
            if may_write(node) and node.args[0] not in attention.nodes:
                return False
            read.update(memory_of(example(x)) for x in node.all_input_nodes)
        elif may_write(node) and updated_memory(node) in read:
            return False
    if not (early := early_readers_of_normaliser(attention)):
        return True
    return last not in early and not writes_between(early[0], last, attention.nodes)


def early_readers_of_normaliser(attention: Attention) -> list[Node]:
    """It, and all that needs it up to the second product, in order."""
    last, normaliser = attention.nodes[0], attention.normaliser
    if normaliser is None or normaliser > last:
        return []
    readers = [normaliser]
    for node in nodes_between(normaliser, last.next):
        readers += [node] if any(x in readers for x in node.all_input_nodes) else []
    return readers
