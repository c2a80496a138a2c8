"""Keeps the scores of attention that no kernel takes out of what is saved for the backward pass.

That pass computes them again. So each graph both makes and uses them up, and backend/passes/strip_attention.cpp cuts it
into strips of queries.
"""

import math
import operator
import os
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cupola import _C
from cupola._compile import whole_attention
from cupola._compile.checkpoints import SOFTMAXES, WEIGHINGS
from cupola._compile.draws import is_random
from cupola._compile.fx_edits import example, hint_of
from cupola._compile.recomputation import MATMULS, recompute, recompute_mask
from cupola._compile.saved_tensors import SavedTensors
from cupola._torch_compat.aot_autograd import is_forward

aten = torch.ops.aten
MOST_PARTS = 8  # Several products may each make a part of the keys.
LONG = 1 << 14
MOST_PRODUCTS = 8  # Scores that pass from layer to layer would be computed again for each later one.


@dataclass
class Scores:
    products: list[Node] = field(default_factory=list)  # Those that make them.
    work: set[Node] = field(default_factory=set)  # All that follows from those, up to the products that use them up.


class Weights:
    """Nothing is traced again for a longer sequence, so a symbolic length counts as long."""

    def __init__(self, node: Node) -> None:
        self.node = node
        lengths = [size for size in example(node).shape[-2:] if isinstance(size, torch.SymInt)]
        self._long = {symbol for size in lengths for symbol in size.node.expr.free_symbols}

    def count(self, node: Node) -> int:
        """The elements of its largest result."""
        results = example(node) if isinstance(example(node), list | tuple) else [example(node)]
        return max((self._value(x.numel()) for x in results if isinstance(x, torch.Tensor)), default=0)

    def is_wide(self, node: Node) -> bool:
        return 2 * self.count(node) > self.count(self.node)

    def may_be_part(self, node: Node) -> bool:
        return MOST_PARTS * self.count(node) >= self.count(self.node)

    def depth_of(self, product: Node) -> int:
        return self._value(example(product.args[-1]).shape[-2])

    def are_made_by(self, node: Node) -> bool:
        if node.target not in MATMULS or self.count(node) <= 2 * max(map(self.count, node.all_input_nodes[-2:])):
            return False
        right = example(node.args[-1])
        is_linear = right.dim() == 2 or hint_of(right.shape[0]) == 1 or statically_known_true(right.stride(0) == 0)
        is_exponential = self.node.target in WEIGHINGS and self.node.target not in SOFTMAXES
        return not is_linear or (not is_exponential and self.depth_of(node) <= _C.WIDEST_LINEAR_HEAD)

    def are_mixed_by(self, product: Node) -> bool:
        """Among the heads. A product that is as deep as the keys are many is a layer of some other network."""
        return self.is_wide(product) and 2 * self.depth_of(product) <= self._value(example(self.node).shape[-1])

    def are_large(self, width: int, accumulates: bool = True) -> bool:
        values = example(self.node)
        size = self.count(self.node) * values.element_size()
        return _C.count_of_strips(self._value(values.shape[-2]), width, size, values.is_cuda, accumulates) > 1

    def _value(self, size: int | torch.SymInt) -> int:
        if not isinstance(size, torch.SymInt):
            return size
        expression = size.node.expr.xreplace(dict.fromkeys(self._long, sympy.Integer(LONG)))
        return int(size.node.shape_env.size_hint(expression, allow_none=True) or 0)


def facts_for_cache() -> Any:
    return os.environ.get("CUPOLA_STRIP_SIZE")


def keep_no_scores(joint: Graph, saved: SavedTensors | None) -> None:
    weighings = [x for op in WEIGHINGS for x in joint.find_nodes(op="call_function", target=op) if is_forward(x)]
    for weights in (Weights(node) for node in weighings if example(node).dim() > 1):
        scores = _scores_around(weights) if weights.are_large(width=0) else None
        if not scores or not weights.are_large(weights.depth_of(scores.products[0])):
            continue
        recompute(joint, scores.work)
        pairs = hint_of(math.prod(example(scores.products[0]).shape[-2:])) // 2
        for mask in {x for node in scores.work - {*scores.products} for x in node.all_input_nodes} - scores.work:
            if isinstance(example(mask), torch.Tensor) and hint_of(example(mask).numel()) >= pairs:
                recompute_mask(joint, mask, pairs, saved)


def keep_no_products_in_masks(joint: Graph, saved: SavedTensors | None) -> None:
    """Those of a fused attention, if they are as large as its scores."""
    for call in joint.find_nodes(op="call_function", target=whole_attention.BACKWARD):
        arguments: Any = call.args
        query, key, mask = example(arguments[0]), example(arguments[1]), arguments[whole_attention.MASKS[0]]
        pairs = hint_of(query.shape[2] * key.shape[2])
        if mask is None or hint_of(example(mask).numel()) != pairs * hint_of(query.shape[0] * query.shape[1]):
            continue
        weights = Weights(mask)
        if weights.are_large(hint_of(query.shape[3]), accumulates=False):
            recompute_mask(joint, mask, pairs, saved, {*filter(weights.is_wide, _products_before(weights))})


def _scores_around(weights: Weights) -> Scores | None:
    """None unless products make them and use them up, and the graph does not return them."""
    scores = Scores(_products_before(weights))
    pending, is_used_up = list(scores.products), False
    while pending:
        if (node := pending.pop()) in scores.work:
            continue
        if node.target in MATMULS and node not in scores.products and not weights.are_mixed_by(node):
            if weights.is_wide(node):
                return None
            is_used_up = True
            continue
        if (getattr(node.target, "namespace", None) != "aten" and node.target is not operator.getitem) or is_random(
            node
        ):
            return None
        # With a row's maximum too, since its gradient looks for scores that equal it.
        scores.work.add(node)
        users = (x for x in node.users if x.op == "output" or (is_forward(x) and weights.count(x)))
        pending += (x for x in users if weights.may_be_part(node) or x.target is operator.getitem)
    return scores if is_used_up and len(scores.products) <= MOST_PRODUCTS else None


def _products_before(weights: Weights) -> list[Node]:
    products: list[Node] = []
    pending, seen = [weights.node], set()
    while pending:
        for node in filter(weights.may_be_part, pending.pop().all_input_nodes):
            if node in seen:
                continue
            seen.add(node)
            if weights.are_made_by(node):
                products.append(node)
            elif node.target not in MATMULS or weights.are_mixed_by(node):
                pending.append(node)
    return products
