"""Turns attention that is written out by hand, and needs gradients, into fused attention.

This must come before autograd, which would derive a backward pass that reads the whole matrix of weights. So it works
on Dynamo's graph, which has no ATen calls yet. backend/passes/fuse_attention.cpp fuses all other attention.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cupola import _C
from cupola._compile.dynamo_graph import (
    MODULES,
    argument,
    differentiates_itself,
    example,
    graphs_in,
    has_shape,
    inserting_before,
    may_write,
    name_of,
    nodes_between,
    replace_by,
    step_of,
    updated_memory,
    writes_between,
)
from cupola._compile.fx_edits import hint_of, likely_sizes
from cupola._compile.repeated_heads import unrepeated
from cupola._compile.whole_attention import (
    Scoring,
    attend,
    copied_if_updated,
    is_copied_by_matmul,
    is_ours,
    learned_summand,
    unexpanded,
)
from cupola._torch_compat import FakeTensor, memory_of

# Torch's functions, Python's operators and methods go by one name, whether or not they work in place.
CANONICAL_NAMES = {
    **dict.fromkeys(["matmul", "bmm"], "matmul"),
    **dict.fromkeys(["mul", "imul", "mul_"], "mul"),
    **dict.fromkeys(["div", "truediv", "itruediv", "div_"], "div"),
    **dict.fromkeys(["add", "iadd", "add_"], "add"),
    **dict.fromkeys(["masked_fill", "masked_fill_"], "masked_fill"),
    **dict.fromkeys(["to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone"], "cast"),
    **dict.fromkeys(["view", "reshape"], "view"),
    **{name: name for name in ("softmax", "dropout", "einsum", "tanh")},
}
# A score that is filled with this or less counts as masked out.
HIDDEN = -1e4
MASKING = "add", "masked_fill"
LEAST_GAIN = 1 / 64  # backend/fallback/attention.h explains gains.


@dataclass(frozen=True)
class Product:
    left: Node
    right: Node
    right_is_transposed: bool  # Its last axis is the one that is summed over.


@dataclass(frozen=True)
class Step:
    """One thing that happens to the scores before the softmax."""

    kind: str
    operands: Sequence[Any]  # The others.
    dtype: torch.dtype
    shape: torch.Size  # The product's, or with its first axis taken apart, as for a mask that goes by the window.


@dataclass(frozen=True)
class Attention:
    scores: Product
    steps: list[Step]
    dropout: float
    value: Node
    nodes: list[Node]  # From the second product back to the first.


def fuse_attention(module: GraphModule, settings: _C.Options) -> None:
    for part in graphs_in(module):
        found = [x for x in map(match, part.graph.nodes) if x and is_worth_fusing(x)]
        if not found or differentiates_itself(module):
            continue
        for last in (attention.nodes[0] for attention in found):
            # An earlier one's result may be among its operands.
            attention = match(last)
            if attention and can_wait(attention):
                replace(attention, settings)
        part.recompile()


def kind_of(node: Any) -> str | None:
    if not isinstance(node, Node) or not isinstance(example(node), FakeTensor) or "out" in node.kwargs:
        return None
    if node.op == "call_function" and getattr(node.target, "__module__", None) in MODULES:
        return CANONICAL_NAMES.get(name_of(node))
    return CANONICAL_NAMES.get(name_of(node)) if node.op == "call_method" else None


def product_of(node: Any) -> Product | None:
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


def match(last: Node) -> Attention | None:
    mixing = product_of(last)
    if mixing is None or mixing.right_is_transposed or not example(last).requires_grad:
        return None
    nodes = [last]
    node: Any = mixing.left
    dropouts = []
    while kind_of(node) in ("cast", "dropout") and node.args:
        if kind_of(node) == "dropout" and argument(node, 2, "training", node.kwargs.get("train", True)):
            dropouts.append(argument(node, 1, "p", 0.5))
        nodes.append(node)
        node = node.args[0]
    if kind_of(node) != "softmax" or not node.args or argument(node, 1, "dim") not in (-1, example(node).dim() - 1):
        return None
    nodes.append(node)
    found = path_to_scores(node.args[0])
    if found is None or len(dropouts) > 1 or not all(isinstance(p, int | float) and 0 <= p < 1 for p in dropouts):
        return None
    scores, steps, path = found
    return Attention(scores, steps, sum(dropouts), mixing.right, nodes + path)


def path_to_scores(node: Any, depth: int = 10) -> tuple[Product, list[Step], list[Node]] | None:
    if scores := product_of(node):
        return scores, [], [node]
    kind = kind_of(node)
    if depth > 0 and kind == "view" and node.args and example(node).dtype == example(node.args[0]).dtype:
        found = path_to_scores(node.args[0], depth - 1)
        return found and (found[0], found[1], [node, *found[2]])
    if depth == 0 or kind not in ("cast", "mul", "div", "tanh", *MASKING) or (node.kwargs and kind != "cast"):
        return None
    for side in range(min(len(node.args), 2 if kind in ("mul", "add") else 1)):
        step = Step(kind, node.args[:side] + node.args[side + 1 :], example(node).dtype, example(node).shape)
        if (found := path_to_scores(node.args[side], depth - 1)) and fits(step, [x.kind for x in found[1]]):
            return found[0], found[1] + ([] if kind == "cast" else [step]), [node, *found[2]]
    return None


def fits(step: Step, earlier: list[str]) -> bool:
    """Whether the step can become part of the scale, the cap or the mask, which come in that order."""
    kind, operands, dtype = step.kind, step.operands, step.dtype
    if kind == "cast":
        return True
    if kind not in MASKING and any(other in MASKING for other in earlier):
        return False
    if kind == "tanh":
        return "tanh" not in earlier
    if kind == "masked_fill":
        # Eager raises for a fill that the dtype cannot hold, so that call must stay.
        fill = operands[1]
        is_known = isinstance(fill, int | float) and dtype.is_floating_point
        return is_known and (fill == -math.inf or torch.finfo(dtype).min <= fill <= HIDDEN)
    if len(operands) != 1:
        return False
    operand = example(operands[0])
    if kind == "add":
        return isinstance(operand, torch.Tensor) and operand.is_floating_point()
    if "tanh" in earlier:
        return is_positive(operands[0])
    if isinstance(operand, torch.Tensor):
        return operand.dim() == 0 or statically_known_true(operand.shape[-1] == 1)
    return bool(operands[0] != 0)


def is_positive(operand: Any) -> bool:
    """The kernels find a row's maximum before they scale it, so only such a number can join the scale."""
    return isinstance(operand, int | float) and 0 < operand < math.inf


def is_worth_fusing(attention: Attention) -> bool:
    """Nothing else reads the scores, and nothing is broadcast that the fused kernels would have to copy."""
    result, *inside = attention.nodes
    scores = example(inside[-1])
    operands = [example(x) for x in (attention.scores.left, attention.scores.right, attention.value)]
    masks = [example(step.operands[0]) for step in attention.steps if step.kind in MASKING]
    operand_nodes = [attention.value, *(x for step in attention.steps for x in step.operands)]
    return (
        scores.dim() in (3, 4)
        and all(size > 0 for size in likely_sizes(scores.shape))
        and scores.dtype == example(result).dtype
        and all(len(node.users) == 1 and node not in operand_nodes for node in inside)
        and all(x.is_floating_point() and x.device == scores.device for x in [*map(example, inside), *operands])
        and all(mask.device == scores.device for mask in masks)
        and has_shape(example(inside[0]).shape, scores.shape)
        and all(has_shape(with_axes(scores.dim(), example(node).shape), scores.shape) for node in inside)
        and all(has_shape(x.shape[:-2], scores.shape[:-2]) for x in operands)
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
    return True


def with_axes(count: int, shape: Sequence[Any]) -> tuple[Any, ...]:
    """Merges the first two, if it has one more."""
    return (shape[0] * shape[1], *shape[2:]) if len(shape) == count + 1 else tuple(shape)


def replace(attention: Attention, settings: _C.Options) -> None:
    last, *inside = attention.nodes
    result, product = example(last), attention.scores
    kinds = {step.kind for step in attention.steps}
    key = example(product.right)
    key = key if product.right_is_transposed else key.transpose(-1, -2)
    # With a mask, the library's kernels would treat a row whose keys are all hidden in a way of their own.
    unfused = bool(kinds - {"mul", "div"}) or not library_fuses(result, key, attention.dropout)
    unfused = unfused or (result.dtype == torch.half and not all(is_positive(x.operands[0]) for x in attention.steps))
    # Nor do they take every length that data may give.
    unfused = unfused or not hint_of(example(inside[-1]).numel())
    ours = is_ours(settings, result, key, masks=bool(kinds & {*MASKING}), unfused=unfused)
    if unfused and not ours:
        return
    with inserting_before(last) as proxy:
        query, scoring = scoring_of(attention, proxy)
        key, value = keys_and_values(attention, proxy, shares_heads=ours)
        key, value = to_be_saved(key, product.right, product.left), to_be_saved(value, attention.value, inside[0])
        if ours and is_only_copied_transposed(last):
            with result.fake_mode:
                result = result.transpose(1, 2).contiguous().transpose(1, 2)
        fused = attend(result, query, key, value, scoring) if ours else by_library(result, query, key, value, scoring)
        # Unlike a matmul, they save their result for the backward pass, and the program may go on to update it.
        fused = fused.clone(memory_format=torch.preserve_format if ours else torch.contiguous_format)
    replace_by(last, fused)
    for node in inside:
        node.graph.erase_node(node)


def is_only_copied_transposed(node: Node) -> bool:
    """Models go on to put the heads inside the positions, which the kernel can do as it stores."""
    if example(node).dim() != 4 or len(node.users) != 1:
        return False
    (user,) = node.users
    swaps = (step_of(user), user.args[1:]) in (("transpose", (1, 2)), ("transpose", (2, 1)), ("permute", (0, 2, 1, 3)))
    # A reshape that gives a view keeps the strides, on which further views may depend.
    copies = (x for x in user.users if memory_of(example(x)) != memory_of(example(user)))
    return swaps and sum(step_of(x) in ("contiguous", "reshape") and not x.kwargs for x in copies) == len(user.users)


def library_fuses(result: torch.Tensor, key: torch.Tensor, dropout: float) -> bool:
    if result.is_cpu:
        return not dropout and has_shape(key.shape[-1:], result.shape[-1:])
    is_aligned = all(statically_known_true(x.shape[-1] % 8 == 0) for x in (result, key))
    return result.is_cuda and result.dtype != torch.float64 and is_aligned


def scoring_of(attention: Attention, proxy: Any) -> tuple[Any, Scoring]:
    """Also gives the queries, times any factor that cannot join the scale."""
    query = to_be_saved(proxy(attention.scores.left), attention.scores.left, attention.scores.right)
    scale, cap, mask, filled, factor, gains = 1.0, 0.0, None, None, None, None
    dtype = example(attention.nodes[0]).dtype
    wide = torch.promote_types(dtype, torch.float32)
    axes = example(attention.scores.left).dim()
    for step in attention.steps:
        operand: Any = step.operands[0] if step.operands else None
        if step.kind == "add":
            term = step_tensor(step, proxy, attention.scores.left)
            mask = (term if mask is None else mask + term).to(step.dtype)
        elif step.kind == "masked_fill":
            hidden = step_tensor(step, proxy, attention.scores.left)
            elsewhere = query.new_zeros((), dtype=step.dtype) if mask is None else mask.to(step.dtype)
            mask = torch.where(hidden, step.operands[1], elsewhere)
            filled = hidden if filled is None else filled | hidden
        elif step.kind == "tanh":
            cap = 1.0
        elif not is_positive(operand):
            by = (
                step_tensor(step, proxy, attention.scores.left)
                if getattr(example(operand), "ndim", 0)
                else proxy(operand)
            )
            by = by.to(wide) if isinstance(example(operand), torch.Tensor) else by
            factor = query.new_ones((), dtype=wide) if factor is None else factor
            factor = factor * by if step.kind == "mul" else factor / by
        else:
            known = operand if step.kind == "mul" else 1 / operand
            scale, cap = (scale, cap * known) if cap else (scale * known, cap)
    if factor is not None:
        if dtype == torch.half or cap:
            gains = factor.detach().abs().clamp_min(LEAST_GAIN)
            largest = torch.finfo(wide).max  # An infinite factor leaves its sign.
            factor = factor.clamp(-largest, largest) / gains.clamp_max(largest)
        query = query.to(wide) * factor
    learned = [x for x in attention.steps if x.kind == "add" and example(x.operands[0]).requires_grad]
    if len(learned) == 1 and filled is None and len(learned[0].shape) == axes:
        summand = proxy(learned_summand(learned[0].operands[0], attention.nodes[0], attention.nodes))
    else:
        summand = mask if learned else None
    return query, Scoring(mask, filled, summand, scale, cap, attention.dropout, as_written=True, gains=gains)


def step_tensor(step: Step, proxy: Any, query: Node) -> Any:
    """Its first operand, as it broadcasts to the product."""
    given, values = proxy(step.operands[0]), example(step.operands[0])
    tensor = given if values.requires_grad else unexpanded(given)
    axes = example(query).dim()
    if len(step.shape) == axes or values.dim() < axes:
        return tensor
    tensor = tensor[(None,) * (axes + 1 - values.dim())]
    if all(statically_known_true(size == 1) for size in values.shape[: 1 - axes]):
        return tensor[0]
    whole = proxy(query).size(0)
    inner = whole // given.size(0) if statically_known_true(values.shape[-axes] == 1) else given.size(-axes)
    return tensor.expand(whole // inner, inner, *[-1] * (axes - 1)).flatten(0, 1)


def keys_and_values(attention: Attention, proxy: Any, *, shares_heads: bool) -> tuple[Any, Any]:
    product, first = attention.scores, attention.nodes[-1]
    key: Any = product.right
    if not product.right_is_transposed:
        swaps_last = step_of(key) == "transpose" and sorted(key.args[1:]) in ([-2, -1], [2, 3])
        if not swaps_last or example(key).dim() != 4 or writes_between(key, first):
            transposed = proxy(key).transpose(-1, -2)
            with example(key).fake_mode:
                transposed.node.meta["example_value"] = example(key).transpose(-1, -2)
            return transposed, proxy(attention.value)
        key = key.args[0]
    if shares_heads and not writes_between(first, attention.nodes[0]):
        return unrepeated(proxy, first, product.left, key, attention.value)
    return proxy(key), proxy(attention.value)


def to_be_saved(operand: Any, factor: Node, other: Node) -> Any:
    """A matmul saves a factor only for the gradient of the other one, and then perhaps a copy."""
    is_saved = example(other).requires_grad and not is_copied_by_matmul(example(factor))
    return operand if is_saved else copied_if_updated(operand)


def by_library(result: torch.Tensor, query: Any, key: Any, value: Any, scoring: Scoring) -> Any:
    # The fused kernels need an axis of heads.
    is_flat = result.dim() == 3
    query, key, value = (
        x.to(result.dtype).unsqueeze(0) if is_flat else x.to(result.dtype) for x in (query, key, value)
    )
    fused: Any = F.scaled_dot_product_attention(query, key, value, None, scoring.dropout, scale=scoring.scale)
    return fused.squeeze(0) if is_flat else fused
