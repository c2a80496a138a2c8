"""Expects the gradient of an attention that the graph returns in its result's layout, as it mostly comes.

Other gradients stay contiguous: they may reach the user's backward formulas, which often count on that.
"""

import contextlib
import operator
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cupola._compile.dynamo_graph import example, has_shape, name_of
from cupola._compile.fx_edits import axis_order
from cupola._torch_compat import FakeTensor
from cupola._torch_compat.tangents import tangents_in_order


def tangent_layouts(module: GraphModule) -> contextlib.AbstractContextManager[None]:
    """Takes Dynamo's graph before its attention is rewritten."""
    results = [x for x in module.graph.output_node().all_input_nodes if getattr(example(x), "requires_grad", False)]
    attended = [example(x) for x in results if _is_attention(x)]
    # AOTAutograd does not say which result it asks about.
    others = [example(x) for x in results if not _is_attention(x)]

    def order_of(result: Tensor) -> tuple[int, ...] | None:
        ours, theirs = (any(has_shape(x.shape, result.shape) for x in each) for each in (attended, others))
        return _permutation_of(result) if ours and not theirs and isinstance(result, FakeTensor) else None

    return tangents_in_order(order_of)


def _is_attention(node: Node) -> bool:
    if not isinstance(example(node), FakeTensor):
        return False
    if node.target is operator.getitem:
        return name_of(node.all_input_nodes[0]) == "flex_attention"
    return node.target is F.scaled_dot_product_attention


def _permutation_of(result: Tensor) -> tuple[int, ...] | None:
    axes = range(result.dim())
    order = tuple(axis_order(result))
    return order if _is_dense(result, order) and not _is_dense(result, axes) else None


def _is_dense(x: Tensor, order: Sequence[int]) -> bool:
    """Adds no guard."""
    step = 1
    for axis in reversed(order):
        if not statically_known_true(x.shape[axis] == 1) and not statically_known_true(x.stride(axis) == step):
            return False
        step *= x.shape[axis]
    return True
