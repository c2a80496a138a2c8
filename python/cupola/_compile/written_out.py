"""Turns attention that is written out by hand, and needs gradients or has a product in its bias, into fused attention.

This must come before autograd, which would derive a backward pass that reads the whole matrix of weights. So it works
on Dynamo's graph, which has no ATen calls yet. backend/passes/fuse_attention.cpp fuses all other attention.
"""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cupola import _C
from cupola._compile.bias_products import making_of
from cupola._compile.dynamo_graph import (
    argument,
    differentiates_itself,
    example,
    graphs_in,
    has_shape,
    inserting_before,
    replace_by,
    sizes_of,
    step_of,
    writes_between,
)
from cupola._compile.einsums import put_batches_first
from cupola._compile.fx_edits import hint_of
from cupola._compile.repeated_heads import unrepeated
from cupola._compile.side_products import side_products_in, with_side_products
from cupola._compile.whole_attention import (
    Scoring,
    attend,
    copied_if_updated,
    is_copied_by_matmul,
    is_ours,
    learned_summand,
    log_sum_exp_of,
    unexpanded,
)
from cupola._compile.written_forms import (
    MASKING,
    Attention,
    Step,
    can_wait,
    early_readers_of_normaliser,
    is_positive,
    match,
)
from cupola._torch_compat import memory_of

LEAST_GAIN = 1 / 64  # backend/fallback/attention.h explains gains.


def fuse_attention(module: GraphModule, settings: _C.Options) -> None:
    for part in graphs_in(module):
        put_batches_first(part)
        found = [
            node for node in part.graph.nodes if cannot_be_left(match(node), settings) or returns_unread_weights(node)
        ]
        if not found or differentiates_itself(module):
            continue
        for last in found:
            if returns_unread_weights(last):
                ask_for_no_weights(last)
            # An earlier one's result may be among its operands.
            elif (attention := match(last)) and can_wait(attention) and zeroes_all_that_is_hidden(attention):
                replace(attention, settings)
        part.recompile()


def cannot_be_left(attention: Attention | None, settings: _C.Options) -> bool:
    """To the passes. A reentrant checkpoint needs the same dropout with and without gradients."""
    if attention is None:
        return False
    trains = example(attention.nodes[0]).requires_grad or attention.dropout
    return bool(trains or attention.zeroes_hidden or adds_products(attention, settings))


def adds_products(attention: Attention, settings: _C.Options) -> bool:
    heads = example(attention.nodes[0]), key_of(attention)
    return any(x.kind == "add" and side_products_in(x.operand, settings, *heads, x.node) for x in attention.steps)


def zeroes_all_that_is_hidden(attention: Attention) -> bool:
    """Where a further mask hides the rest of a row, the zeroed keys would have had weight. A product is no mask."""
    result, keys = example(attention.nodes[0]), key_of(attention).shape[-2]

    def is_product(step: Step) -> bool:
        making = making_of(step.operand, result, keys, step.node) if step.kind == "add" else None
        return making is not None and not any(each.kind in MASKING for each in making.walk())

    return not attention.zeroes_hidden or all(is_product(x) for x in attention.steps[:-1] if x.kind in MASKING)


def key_of(attention: Attention) -> torch.Tensor:
    key: torch.Tensor = example(attention.scores.right)
    return key if attention.scores.right_is_transposed else key.transpose(-1, -2)


def returns_unread_weights(node: Node) -> bool:
    """nn.MultiheadAttention writes attention out by default. With no mask, its fused form has the same results."""
    if node.target is not F.multi_head_attention_forward or not argument(node, 15, "need_weights", True):
        return False
    has_mask = any(argument(node, *x) for x in ((14, "key_padding_mask"), (16, "attn_mask"), (24, "is_causal")))
    return not has_mask and all(
        step.args[1:] == (0,) or (step.args[1:] == (1,) and not step.users) for step in node.users
    )


def ask_for_no_weights(node: Node) -> None:
    if len(node.args) > 15:
        node.update_arg(15, False)
    else:
        node.update_kwarg("need_weights", False)


def replace(attention: Attention, settings: _C.Options) -> None:
    last, *inside = attention.nodes
    product, steps = attention.scores, attention.steps
    with example(last).fake_mode:
        result = with_split(example(last), example(last), attention.split)
    key: Any = key_of(attention)
    # With a mask, the library's kernels would treat a row whose keys are all hidden in a way of their own.
    unfused = any(x.kind not in ("mul", "div") or x.varies_by_key for x in steps)
    unfused = unfused or attention.sinks is not None or attention.normaliser is not None
    unfused = unfused or not library_fuses(result, key, attention.dropout)
    unfused = unfused or not has_shape(key.shape[:-2], example(inside[-1]).shape[:-2])
    unfused = unfused or (result.dtype == torch.half and not all(is_positive(x.operand) for x in steps))
    # Nor do they take every length that data may give.
    unfused = unfused or not hint_of(example(inside[-1]).numel())
    ours = is_ours(settings, result, key, masks=any(x.kind in MASKING for x in steps), unfused=unfused)
    if unfused and not ours:
        return
    for node in reversed(early_readers_of_normaliser(attention)):
        last.append(node)
    with inserting_before(last) as proxy:
        query, scoring = ScoringBuilder(attention, proxy).build()
        if adds_products(attention, settings):
            scoring = with_side_products(scoring, settings, result, key, last)
        key, value = keys_and_values(attention, proxy, shares_heads=ours)
        key, value = to_be_saved(key, product.right, product.left), to_be_saved(value, attention.value, inside[0])
        key = with_split(key, example(product.right), attention.split)
        value = with_split(value, example(attention.value), attention.split)
        if ours and is_only_copied_transposed(last):
            with result.fake_mode:
                result = result.transpose(1, 2).contiguous().transpose(1, 2)
        if ours:
            fused, call = attend(result, query, key, value, scoring)
        else:
            fused = by_library(result, query, key, value, scoring)
        # Unlike a matmul, they save their result for the backward pass, and the program may go on to update it.
        if example(last).requires_grad or not ours:
            fused = fused.clone(memory_format=torch.preserve_format if ours else torch.contiguous_format)
        fused = fused.flatten(0, 1) if result.dim() > example(last).dim() else fused
    replace_by(last, fused)
    if attention.normaliser:
        replace_normaliser(attention.normaliser, call)
    parts = (user for node in attention.maxima for user in node.users if not user.users)
    # One that stays is read for its shape or its dtype, and is never computed.
    for node in sorted({*inside, *attention.maxima, *parts}, reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def replace_normaliser(node: Node, call: Any) -> None:
    with inserting_before(node) as proxy:
        sizes = [*sizes_of(node.all_input_nodes[0], proxy)[:-1], 1][: example(node).dim()]
        totals = log_sum_exp_of(call).to(example(node).dtype).reshape(sizes)
        totals = totals if example(node).requires_grad else totals.detach()
    replace_by(node, totals)


def with_split(x: Any, values: torch.Tensor, split: Sequence[Any]) -> Any:
    """Takes the heads of `x`, which is like `values`, out of its batch if they belong apart."""
    if values.dim() == len(split) + 2:
        return x
    return x.unsqueeze(0) if statically_known_true(values.shape[0] == 1) else x.unflatten(0, (-1, split[1]))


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


@dataclass
class ScoringBuilder:
    """Gathers the steps into the operator's arguments."""

    attention: Attention
    proxy: Any
    scale: float = 1.0
    cap: float = 0.0
    mask: Any = None
    filled: Any = None
    factor: Any = None  # For each row: what cannot join the scale.
    gains: Any = None

    def __post_init__(self) -> None:
        left, right = self.attention.scores.left, self.attention.scores.right
        self.query = with_split(to_be_saved(self.proxy(left), left, right), example(left), self.attention.split)
        self.dtype = example(self.attention.nodes[0]).dtype
        self.wide = torch.promote_types(self.dtype, torch.float32)

    def build(self) -> tuple[Any, Scoring]:
        """Also gives the queries, times any factor that cannot join the scale."""
        attention, query = self.attention, self.query
        for step in attention.steps:
            if step.kind in MASKING:
                self._add_to_mask(step)
            elif step.kind == "tanh":
                self.cap = 1.0
            else:
                self._add_to_scale(step)
        if (factor := self.factor) is not None:
            if self.dtype == torch.half or self.cap:
                gains = factor.detach().abs().clamp_min(LEAST_GAIN)
                largest = torch.finfo(self.wide).max  # An infinite factor leaves its sign.
                factor = factor.clamp(-largest, largest) / gains.clamp_max(largest)
                self.gains = gains if self.gains is None else self.gains * gains
            query = query.to(self.wide) * factor
        sinks = attention.sinks and self._tensor(attention.sinks, attention.sinks)
        numbers = self.scale, self.cap, attention.dropout
        return query, Scoring(
            self.mask,
            self.filled,
            self._learned(),
            *numbers,
            as_written=not (attention.sinks or attention.zeroes_hidden),
            gains=self.gains,
            sinks=sinks,
        )

    def _add_to_mask(self, step: Step) -> None:
        dtype, term = example(step.node).dtype, self._tensor(step.operand, step.node)
        if isinstance(step.operand, Node):
            is_apart = example(step.operand).device != example(step.node).device
            term = self.query.new_zeros((), dtype=dtype) + term if is_apart else term
            term = term if example(step.operand).is_floating_point() else term.to(dtype)
        if step.kind == "add":
            term = term if step.weight == 1 else term.to(dtype) * step.weight
            self.mask = (term if self.mask is None else self.mask + term).to(dtype)
            return
        hidden = self._tensor(step.condition, step.node).bool()
        hidden = hidden if step.fills_at else ~hidden
        elsewhere = self.query.new_zeros((), dtype=dtype) if self.mask is None else self.mask.to(dtype)
        self.mask = torch.where(hidden, term.to(dtype) if isinstance(step.operand, Node) else term, elsewhere)
        self.filled = hidden if self.filled is None else self.filled | hidden

    def _add_to_scale(self, step: Step) -> None:
        apply = operator.mul if step.kind == "mul" else operator.truediv
        by = self._tensor(step.operand, step.node)
        by = by.to(self.wide) if isinstance(example(step.operand), torch.Tensor) else by
        if self.mask is not None:
            # The product saves it for the factor's gradient, where eager saves the scores.
            self.mask = apply(self.mask.to(self.wide, copy=True), by).to(example(step.node).dtype)
        if step.varies_by_key:
            self.gains = by.clone() if self.gains is None else self.gains * by
        elif not is_positive(step.operand):
            self.factor = apply(self.query.new_ones((), dtype=self.wide) if self.factor is None else self.factor, by)
        elif self.cap:
            self.cap *= apply(1, by)
        else:
            self.scale *= apply(1, by)

    def _learned(self) -> Any:
        """What gets the mask's gradient."""
        steps, nodes = self.attention.steps, self.attention.nodes
        steps = list(itertools.dropwhile(lambda step: step.kind not in MASKING, steps))
        learned = [x for x in steps if getattr(example(x.operand), "requires_grad", False)]
        are_sums = all(x.kind == "add" and x.weight == 1 for x in steps)
        is_one_summand = len(learned) == 1 and are_sums and example(learned[0].operand).dim() > 0
        is_one_summand = is_one_summand and not self.attention.is_reshaped(learned[0].node)
        if is_one_summand and has_shape(example(learned[0].node).shape[:-2], self.attention.split):
            return self.proxy(learned_summand(learned[0].operand, nodes[0], nodes))
        return self.mask if learned else None

    def _tensor(self, operand: Any, reader: Node) -> Any:
        """The operand, which broadcasts to the reader's result, as it does to the operator's scores."""
        values, shape, split = example(operand), example(reader).shape, self.attention.split
        if not getattr(values, "ndim", 0):
            return self.proxy(operand)
        tensor = self.proxy(operand) if values.requires_grad else unexpanded(self.proxy(operand))
        if self.attention.is_reshaped(reader) and reader is not self.attention.sinks:
            rows = (self.query.size(axis) for axis in range(len(split) + 1))
            return tensor.expand(sizes_of(reader, self.proxy)).reshape(*rows, -1)
        # The heads stay as they are, if they have an axis in both.
        kept = 3 if len(shape) > 3 and has_shape(shape[-3:-2], split[-1:]) else 2
        if has_shape(shape[:-2], split) or values.dim() <= kept:
            return tensor
        if all(statically_known_true(size == 1) for size in values.shape[:-kept]):
            return tensor[(0,) * (values.dim() - kept)]
        sizes = sizes_of(reader, self.proxy)[:-kept]
        merged = tensor.expand(*sizes, *[-1] * kept).flatten(0, len(sizes) - 1)
        return merged.unflatten(0, (-1, self.query.size(1))) if len(split) + 1 > kept else merged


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
