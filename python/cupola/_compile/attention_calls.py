"""Adjusts calls of scaled_dot_product_attention, so that they reach a fused kernel with no needless copy.

These changes must come before AOTAutograd, so they work on Dynamo's graph. It chooses the library's kernel, for which
the mask must be fit already. It also derives the backward pass, which would be the library's, and would save and read
the repeated heads. Where there is no backward pass, backend/passes/share_heads.cpp shares them.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.backends import cuda
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention import SDPBackend

from cupola import _C
from cupola._compile.dynamo_graph import (
    argument,
    differentiates_itself,
    example,
    graphs_in,
    has_shape,
    inserting_before,
    replace_by,
    under_autocast,
)
from cupola._compile.repeated_heads import WHOLE, can_share, repetition, unrepeated
from cupola._compile.side_products import side_products_in, with_side_products
from cupola._compile.whole_attention import Scoring, attend, copied_if_updated, is_ours, learned_summand, unexpanded
from cupola._torch_compat import FakeTensor, attention_priorities, choose_attention_kernels

PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"


def adjust_attention_calls(module: GraphModule, settings: _C.Options) -> None:
    @functools.cache
    def autocast(device_type: str) -> set[Node]:
        return set(under_autocast(module, device_type, torch.is_autocast_enabled(device_type)))

    for part in graphs_in(module):
        calls = part.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
        may_replace = bool(calls) and not differentiates_itself(module)
        # Under torch.func, or with a tensor subclass, it is not the call that reaches a kernel.
        for node in (node for node in calls if isinstance(example(node), FakeTensor)):
            if may_replace and suits_our_operator(node, settings, picks_kernels(module)):
                call_our_operator(node, settings, picks_kernels(module), node in autocast(example(node).device.type))
                continue
            if is_filled_in(node):
                fill_in_mask(node)
            if example(node).requires_grad:
                share_heads(node, picks_kernels(module))
        if calls:
            part.recompile()


def picks_kernels(module: GraphModule) -> bool:
    """Which of the library's kernels such a graph allows is not known until it runs."""
    return any(part.graph.find_nodes(op="call_function", target=choose_attention_kernels) for part in graphs_in(module))


def suits_our_operator(node: Node, settings: _C.Options, has_own_choice: bool) -> bool:
    query, key, value, mask, dropout, is_causal, _, _ = map(example, arguments_of(node))
    result = example(node)
    if result.dim() not in (3, 4) or any(x.dim() != result.dim() for x in (query, key, value)):
        return False
    is_aligned = has_shape(query.shape[:-1], result.shape[:-1]) and has_shape(key.shape[:-1], value.shape[:-1])
    if not is_aligned or not isinstance(is_causal, bool | None) or not 0 <= (dropout or 0) < 1:
        return False
    has_choice = has_own_choice or not cuda.flash_sdp_enabled() or not cuda.mem_efficient_sdp_enabled()
    unfused = not has_choice and library_writes_it_out(node)
    # Lowering can take the library's forward pass as it is, unless torch is told or forced to write that out.
    # A reentrant checkpoint runs it without gradients first, and needs the same dropout then.
    is_needed = result.requires_grad or dropout or unfused or dict(settings.items())["batch_invariant"]
    if not is_needed and not has_side_products(node, settings):
        return False
    return is_ours(settings, result, key, masks=mask is not None, unfused=unfused)


def has_side_products(node: Node, settings: _C.Options) -> bool:
    _, key, _, mask, *_ = arguments_of(node)
    return side_products_in(mask, settings, example(node), example(key), node) is not None


def library_writes_it_out(node: Node) -> bool:
    """Whether torch has no fused kernel for the call."""
    query, key, value, mask, dropout, is_causal, _, is_grouped = map(example, arguments_of(node))
    if query.is_cpu:
        is_plain_mask = mask is None or (mask.dim() in (2, 4) and not mask.requires_grad)
        are_alike = has_shape(query.shape[::3], value.shape[::3]) and query.dim() == 4
        return bool(dropout) or not is_plain_mask or not are_alike or not cuda.flash_sdp_enabled()
    with query.fake_mode:
        q, k, v = (x.to(example(node).dtype) for x in (query, key, value))
        mask = mask.contiguous() if is_filled_in(node) else mask
    call = cuda.SDPAParams(q, k, v, mask, float(dropout or 0), bool(is_causal), bool(is_grouped))
    return not cuda.can_use_efficient_attention(call) and not has_kernel(call)


def call_our_operator(node: Node, settings: _C.Options, has_own_choice: bool, is_autocast: bool) -> None:
    query, key, value, mask, dropout, is_causal, scale, _ = arguments_of(node)
    result = example(node)
    is_written_out = has_own_choice or library_writes_it_out(node)
    with inserting_before(node) as proxy:
        term = learned = None
        if mask is not None:
            term = unexpanded(proxy(mask))
            term = term.to(result.dtype) if is_autocast and example(mask).is_floating_point() else term
            learned = proxy(learned_summand(mask, node)) if example(mask).requires_grad else None
        scoring = Scoring(term, None, learned, proxy(scale), 0.0, float(example(dropout) or 0), bool(is_causal))
        if has_side_products(node, settings):
            scoring = with_side_products(scoring, settings, result, example(key), node)
        q, k, v = proxy(query), *unrepeated(proxy, node, query, key, value)
        if is_written_out and result.requires_grad:
            q, k, v = map(copied_if_updated, (q, k, v))
        attended, _ = attend(result, q, k, v, scoring)
        # Unlike a fused kernel, torch's own steps save neither their operands nor their result.
        attended = attended.clone() if is_written_out else attended
    replace_by(node, attended)


def arguments_of(node: Node) -> list[Any]:
    return [argument(node, position, name) for position, name in enumerate(PARAMETERS)]


def set_argument(node: Node, name: str, value: Any) -> None:
    position = PARAMETERS.index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def is_filled_in(node: Node) -> bool:
    """Torch fuses no mask whose keys are not neighbours in memory. Transformers expands masks along them, but only when
    traced, and T5's bias has its heads innermost."""
    values = example(arguments_of(node)[3])
    if values is None or not values.is_cuda or values.dim() == 0:
        return False
    is_strided = statically_known_true(values.stride(-1) > 1) and not example(node).requires_grad
    return is_strided or statically_known_true(values.stride(-1) == 0)


def fill_in_mask(node: Node) -> None:
    mask = arguments_of(node)[3]
    values = example(mask)
    # Other axes stay expanded.
    kept = tuple(slice(1) if statically_known_true(stride == 0) else WHOLE for stride in values.stride()[:-1])
    with inserting_before(node) as proxy:
        filled = proxy(mask)[kept].contiguous().node
    with values.fake_mode:
        filled.meta["example_value"] = values[kept].contiguous()
    set_argument(node, "attn_mask", filled)


def share_heads(node: Node, has_own_choice: bool) -> None:
    """Removes the copies that repeat the heads of keys and values for grouped-query attention."""
    query, key, value, mask, dropout, is_causal, scale, _ = arguments_of(node)
    keys, values = repetition(key), repetition(value)
    if not keys or not values or not can_share(node, query, keys, values):
        return
    q, k, v, m = map(example, (query, keys[-1], values[-1], mask))
    is_plain = not isinstance(dropout, Node) and not isinstance(is_causal, Node) and not has_own_choice
    if q.is_cuda and is_plain and has_kernel(cuda.SDPAParams(q, k, v, m, dropout or 0.0, bool(is_causal), True)):
        key, value = (to_be_saved(chain[-1], node) for chain in (keys, values))
        for name, shared in (("key", key), ("value", value), ("enable_gqa", True)):
            set_argument(node, name, shared)
    # With many queries, the time goes into arithmetic, and a mask for all of them would be the larger copy.
    elif (
        not dropout and not is_causal and statically_known_true(q.shape[2] <= k.shape[3]) and (m is None or m.dim() > 1)
    ):
        fold_groups(node, query, to_be_saved(keys[-1], node), to_be_saved(values[-1], node), mask, scale)
    for repeated in dict.fromkeys([*keys[:-1], *values[:-1]]):
        if not repeated.users:
            node.graph.erase_node(repeated)


def to_be_saved(source: Node, call: Node) -> Node:
    """The backward pass would have read the repeated copy, so the program is free to update the source."""
    with inserting_before(call) as proxy:
        copy: Node = proxy(source).clone().node
    return copy


def has_kernel(call: Any) -> bool:
    """Whether torch would run it in a fused kernel. The memory-efficient one knows no groups."""
    tests = {
        SDPBackend.FLASH_ATTENTION: cuda.can_use_flash_attention,
        SDPBackend.CUDNN_ATTENTION: cuda.can_use_cudnn_attention,
    }
    order = [SDPBackend(number) for number in attention_priorities()]
    return any(tests[backend](call) for backend in order[: order.index(SDPBackend.MATH)] if backend in tests)


def fold_groups(node: Node, query: Node, key: Node, value: Node, mask: Node | None, scale: Any) -> None:
    """The queries of a group become further queries of one head."""
    with inserting_before(node) as proxy:
        q, k, v, folded = map(proxy, (query, key, value, mask))
        batch, heads, length, groups = q.size(0), q.size(1), q.size(2), k.size(1)
        if mask is not None and not all(statically_known_true(size == 1) for size in example(mask).shape[-3:-1]):
            folded = folded[(None,) * (4 - example(mask).dim())].expand(-1, heads, length, -1)
            folded = folded.unflatten(1, (groups, -1))
            if example(mask).dim() == 2 or statically_known_true(example(mask).shape[-3] == 1):
                folded = folded[:, :1]
            folded = folded.flatten(2, 3)
        q = q.reshape(batch, groups, heads // groups * length, q.size(3))
        attended: Any = F.scaled_dot_product_attention(q, k, v, folded, scale=proxy(scale))
        attended = attended.reshape(batch, heads, length, v.size(3))
        # What follows may view the result in a way that only its own strides allow.
        order = example(node).dim_order()
        attended = attended.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])
    replace_by(node, attended)
