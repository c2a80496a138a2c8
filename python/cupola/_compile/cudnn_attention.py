"""Keeps cuDNN's attention backward from misreading its incoming gradient.

Torch caches cuDNN's plan under the layouts of the queries, keys and values, and builds into it the layout of the first
gradient that it sees. Inside a graph that layout is eager's. But one that follows from a tangent's is only known at run
time, where eager hands it on as it comes. Such a call gets a plan of its own, by values in a layout that eager does not
make, and always a gradient that is laid out like the result.
"""

import functools
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from cupola._compile.fx_edits import call_before, example, hint_of
from cupola._torch_compat.aot_autograd import is_tangent

aten = torch.ops.aten
BACKWARD = aten._scaled_dot_product_cudnn_attention_backward.default
GRADIENT, VALUE, RESULT = 0, 3, 4  # Among its arguments.
ALWAYS_CONTIGUOUS = aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default


def settle_gradient_layouts(backward: Graph) -> None:
    calls: list[Any] = backward.find_nodes(op="call_function", target=BACKWARD)
    if not calls:
        return
    unsettled: set[Node] = set()
    for node in backward.nodes:
        if is_tangent(node) or (node.target not in ALWAYS_CONTIGUOUS and unsettled.intersection(node.all_input_nodes)):
            unsettled.add(node)
    for call in calls:
        gradient, result = call.args[GRADIENT], call.args[RESULT]
        if gradient not in unsettled:
            continue
        if not statically_known_true(sym_eq(example(gradient).stride(), example(result).stride())):
            call.update_arg(GRADIENT, call_before(call, aten.copy.default, result, gradient))
        call.update_arg(VALUE, _with_a_gap(call.args[VALUE], call))


def _with_a_gap(value: Node, place: Node) -> Node:
    """The same elements, with their axes in the same order in memory, and a longer outermost stride."""
    call = functools.partial(call_before, place)
    strides = [hint_of(step) for step in example(value).stride()]
    order = [*sorted(range(3), key=lambda axis: -strides[axis]), 3]
    padded = call(aten.constant_pad_nd.default, call(aten.permute.default, value, order), [0, 0, 0, 0, 0, 1])
    return call(aten.permute.default, call(aten.slice.Tensor, padded, 1, 0, -1), [order.index(i) for i in range(4)])
