"""Keeps the logits of a large linear layer before a loss out of what is saved for the backward pass.

The layer's gradients are linear in the one number that reaches the loss. So the forward pass computes them for a number
of its own, in float32, and the backward pass only scales them. Where each token gets a number, float32 logits are
computed again instead. Either way one graph both makes and uses up the logits, and backend/passes/chunk_logits.cpp
cuts it into chunks of tokens.
"""

import functools
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from cupola import _C
from cupola._compile.draws import is_random
from cupola._compile.fx_edits import call_before, example, hint_of, replace
from cupola._torch_compat import OpOverload
from cupola._torch_compat.aot_autograd import is_forward, is_tangent

aten = torch.ops.aten
PRODUCTS = aten.mm.default, aten.addmm.default, aten.bmm.default
SUMS = aten.sum.default, aten.sum.dim_IntList
SCALINGS = aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar
# These are linear in their first argument, and so are views.
LINEAR = {
    *(*SUMS, *SCALINGS, aten.neg.default, aten._to_copy.default, aten.clone.default, aten._unsafe_view.default),
    *(aten.tanh_backward.default, aten.slice_backward.default),
}
# The greatest float16 gradient of a logit. That of a probability of 1e-8 then still has all its digits.
FLOAT16_EXPONENT = 12


@dataclass(frozen=True)
class Head:
    product: Node
    logits: set[Node]  # The product, and all of its size that is computed from it with no gradient.
    ends: list[Node]  # The first smaller results of the logits' gradient.


def facts_for_cache() -> Any:
    return os.environ.get("CUPOLA_LOGITS_SIZE"), _blas_settings()


def keep_no_large_logits(joint: Graph, *, batch_invariant: bool) -> None:
    products = [x for op in PRODUCTS for x in joint.find_nodes(op="call_function", target=op) if is_forward(x)]
    products = [x for x in products if "recompute" not in x.meta and _is_large(x, accumulates=False)]
    gradients = _gradients_in(joint) if products else set()
    for product in products:
        head = _head_of(product, gradients)
        if head is None:
            continue
        # Such gradients come from the library's matmul, whose order of summation depends on the batch.
        path = None if batch_invariant else _linear_path(head, gradients)
        if path and _has_float32_products(example(product)) and (seed := _seed_for(head, path)):
            _differentiate_early(head, path, seed)
            gradients = _gradients_in(joint)
        # Logits that are computed again may differ in their last bits, and a maximum's gradient looks for equal ones.
        elif example(product).element_size() > 2 and not any(x.target is aten.eq.Tensor for x in head.logits):
            for node in head.logits:
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def _is_large(product: Node, *, accumulates: bool) -> bool:
    operand: Any = product.args[-1]
    depth, classes = map(hint_of, example(operand).shape[-2:])
    most = _C.most_tokens_in_chunk(depth, classes, example(product).element_size(), accumulates)
    return example(product).is_floating_point() and _count(product) > most * classes > 0


def _count(node: Node) -> int:
    return hint_of(example(node).numel()) if isinstance(example(node), torch.Tensor) else 0


def _gradients_in(joint: Graph) -> set[Node]:
    return _descendants(filter(is_tangent, joint.find_nodes(op="placeholder")))


def _descendants(roots: Iterable[Node]) -> set[Node]:
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found and not isinstance(example(node), torch.SymInt):
            found.add(node)
            pending += node.users
    return found


def _is_wide(node: Node, product: Node) -> bool:
    """A slice may have dropped some tokens or classes."""
    return node is product or (2 * _count(node) >= _count(product) and node.target not in (*PRODUCTS, *SUMS))


def _head_of(product: Node, gradients: set[Node]) -> Head | None:
    """None unless the logits go into a softmax, are not returned, and are large for the gradients that are wanted."""
    wide, ends, pending = set(), set(), [product]
    while pending:
        node = pending.pop()
        if node.op == "output" or is_random(node):
            return None
        if not _is_wide(node, product):
            ends.add(node)
        elif node not in wide:
            wide.add(node)
            pending += node.users
    logits, ends = wide - gradients, ends & gradients
    depth = hint_of(example(product.args[-1]).shape[-2])
    weights = depth * hint_of(example(product).shape[-1])
    accumulates = any(end.target in PRODUCTS and _count(end) == weights for end in ends)
    has_softmax = any(node.target is aten.exp.default for node in logits) or any(
        user.target is aten.logsumexp.default for node in logits for user in node.users
    )
    is_head = ends and has_softmax and _is_large(product, accumulates=accumulates)
    return Head(product, logits, sorted(ends)) if is_head else None


def _linear_path(head: Head, gradients: set[Node]) -> list[Node] | None:
    """The gradient's way from one number, which comes first, to the head's ends."""
    if any(end.target not in (*PRODUCTS, *SUMS) for end in head.ends):
        return None
    path, frontier = [], set(head.ends)
    from_logits = _descendants([head.product]) - gradients
    while True:
        path.append(node := max(frontier))
        frontier.remove(node)
        is_linear = _is_linear(node, gradients)
        sources = gradients.intersection(node.all_input_nodes)
        # A factor such as one over the number of tokens must come first, as in eager: it may be infinite.
        is_factor = [example(x).dim() for x in sources] == [0] if is_linear else False
        is_factor &= from_logits.isdisjoint(node.all_input_nodes)
        if not frontier and example(node).dim() == 0 and node not in head.ends and not is_factor:
            return path[::-1]
        if not is_linear:
            return None
        frontier |= sources


def _is_linear(node: Node, gradients: set[Node]) -> bool:
    op = node.target
    positions = [k for k, x in enumerate(node.args) if isinstance(x, Node) and x in gradients]
    if op in (aten.add.Tensor, aten.sub.Tensor):
        return positions == [0, 1]
    if op in (aten.mul.Tensor, aten.mm.default, aten.bmm.default):
        return len(positions) == 1
    if op is aten.where.self:
        return all(k in positions or _is_zero(node.args[k]) for k in (1, 2))
    if op is aten.masked_fill.Scalar:
        return positions == [0] and _is_zero(node.args[2])
    is_view = isinstance(op, OpOverload) and op.is_view and op is not aten.view.dtype
    return positions == [0] and (op in LINEAR or is_view) and isinstance(example(node), torch.Tensor)


def _is_zero(x: Any) -> bool:
    number = x.args[0] if isinstance(x, Node) and x.target is aten.scalar_tensor.default else x
    return isinstance(number, int | float) and number == 0


def _blas_settings() -> tuple[bool, bool]:
    is_tuned = torch.backends.cuda.is_built() and torch.cuda.is_initialized() and torch.cuda.tunable.is_enabled()
    return is_tuned, torch.backends.cuda.matmul.allow_fp16_accumulation


def _has_float32_products(x: torch.Tensor) -> bool:
    """Whether ATen can multiply such matrices without rounding the result to 16 bits."""
    if x.element_size() > 2:
        return True
    is_tuned, adds_in_float16 = _blas_settings()
    if not x.is_cuda or is_tuned:
        return False
    return not adds_in_float16 if x.dtype == torch.float16 else torch.cuda.get_device_capability(x.device) >= (8, 0)


def _seed_for(head: Head, path: list[Node]) -> Node | None:
    """The number that stands in for the path's first. In float16 it does the job of the caller's loss scale."""
    source = example(path[0])
    call = functools.partial(call_before, path[-1])
    one = call(aten.ones.default, [], dtype=source.dtype, device=source.device)
    if all(example(node).dtype != torch.float16 for node in path):
        return one
    wide = [node for node in path if _is_wide(node, head.product)]
    gain = _gain_of(wide)
    if gain is None or source.dtype == torch.float16 or any(x in path for end in head.ends for x in end.users):
        return None
    narrow = [node for node in path if node not in wide and node not in head.ends]
    copies = _copies_of(narrow, one, path[-1])
    entries = [copies[node] for node in narrow if not set(wide).isdisjoint(node.users)]
    sizes = [call(aten.linalg_vector_norm.default, x, torch.inf, dtype=source.dtype) for x in entries]
    bound = call(aten.mul.Tensor, functools.reduce(functools.partial(call, aten.add.Tensor), sizes), gain)
    exponent = call(aten.clamp.default, call(aten.ceil.default, call(aten.log2.default, bound)), -64, 64)
    return call(aten.exp2.default, call(aten.rsub.Scalar, exponent, FLOAT16_EXPONENT))


def _gain_of(wide: list[Node]) -> float | None:
    """A bound on how much they enlarge a gradient."""
    gain = 1.0
    for node in wide:
        if node.target not in SCALINGS or any(x.target is aten.exp.default for x in node.all_input_nodes):
            continue
        factor = node.args[1]
        if not isinstance(factor, int | float) or factor == 0:
            return None
        gain *= max(1, abs(factor if node.target.overloadpacket is aten.mul else 1 / factor))
    return gain


def _copies_of(path: list[Node], seed: Node, place: Node) -> dict[Node, Node]:
    copies = {path[0]: seed}
    with place.graph.inserting_before(place):
        for node in path[1:]:
            copies[node] = node.graph.node_copy(node, lambda x: copies.get(x, x))
    return copies


def _differentiate_early(head: Head, path: list[Node], seed: Node) -> None:
    copies = _copies_of(path, seed, path[-1])
    results = [_unrounded(copies[end]) for end in head.ends]
    _move_into_forward(results)
    for end, result in zip(head.ends, results, strict=True):
        call = functools.partial(call_before, end)
        scale = call(aten.div.Tensor, call(aten._to_copy.default, path[0], dtype=example(result).dtype), seed)
        for operand in filter(_is_input, map(_viewed, end.all_input_nodes)):
            # It stays saved, so that autograd raises as in eager if it is updated before the backward pass.
            one = call(aten.new_ones.default, operand, [], dtype=example(result).dtype)
            one.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            scale = call(aten.mul.Tensor, scale, one)
        replace(end, call(aten._to_copy.default, call(aten.mul.Tensor, result, scale), dtype=example(end).dtype))


def _viewed(node: Node) -> Node:
    is_view = isinstance(node.target, OpOverload) and node.target.is_view
    return _viewed(node.all_input_nodes[0]) if is_view else node


def _is_input(node: Node) -> bool:
    return node.op == "placeholder" and isinstance(example(node), torch.Tensor) and not is_tangent(node)


def _unrounded(end: Node) -> Node:
    op: Any = end.target
    if example(end).element_size() > 2:
        return end
    if op in SUMS:
        return call_before(end, op, *end.args, dtype=torch.float32)
    return call_before(end, op.overloadpacket.dtype, *end.args, torch.float32)


def _move_into_forward(results: Collection[Node]) -> None:
    """As near to the logits as may be, so that no update of an input comes between."""
    moved, anchors, pending = set(), set(), list(results)
    while pending:
        node = pending.pop()
        if is_forward(node) or node.op == "placeholder":
            anchors.add(node)
        elif node not in moved:
            moved.add(node)
            pending += node.all_input_nodes
    last = max(anchors)
    for node in sorted(moved):
        if node > last:
            last.append(node)
            last = node
        node.meta["partitioner_tag"] = "is_forward"
