"""Has the backward pass compute again what the partitioner would save, but a kernel never needs stored."""

import operator
from collections.abc import Set
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from cupola._compile import whole_attention
from cupola._compile.fx_edits import example, hint_of
from cupola._compile.saved_tensors import PACKED_DTYPES, SavedTensors, bytes_of
from cupola._torch_compat import OpOverload
from cupola._torch_compat.aot_autograd import inputs_updated_afterwards, is_tangent

aten = torch.ops.aten
MATMULS = aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default
# What a kernel can compute element by element, apart from views and the ops that torch tags as pointwise.
INLINED = {
    *(aten._to_copy, aten._unsafe_view, aten.__lshift__, aten.__rshift__, aten.floor_divide, aten.arange),
    *(aten.cat, aten.stack, aten.index, aten.embedding, aten.constant_pad_nd, aten.lift_fresh_copy),
    *(aten.slice_scatter, aten.copy, aten.empty, aten.new_empty, aten.zeros, aten.new_zeros, aten.repeat),
    *(aten.ones, aten.new_ones, aten.full, aten.full_like, aten.zeros_like, aten.tril, aten.triu),
    *(aten.index_select, aten.gather, aten.flip, aten.select_scatter, aten.fill),
}
# As backend/lowering/reduction.cpp does with those of a mask, if they take few elements.
UNROLLED = aten.sum, aten.mean, aten.any, aten.all, aten.amax, aten.amin, aten.linalg_vector_norm
MOST_UNROLLED = 8
UPDATES = aten.slice_scatter.default, aten.select_scatter.default, aten.fill.Tensor, aten.fill.Scalar, aten.copy.default
MOST_INLINED = 400
CONSTANTS = aten.full.default, aten.new_full.default, aten.new_zeros.default  # Saved, each would cost a load.


def recompute_unpacked_weights(graph: Graph) -> None:
    """The partitioner saves a matmul's operand, though a quantised weight is smaller and unpacks inside the matmul."""
    for op in MATMULS:
        for matmul in graph.find_nodes(op="call_function", target=op):
            operand: Any = matmul.args[-1]
            work, sources = _making_of(operand)
            are_inputs = all(x.op == "get_attr" or (x.op == "placeholder" and not is_tangent(x)) for x in sources)
            is_packed = are_inputs and any(example(source).dtype in PACKED_DTYPES for source in sources)
            if is_packed and sum(map(bytes_of, sources)) < bytes_of(operand):
                recompute(graph, work)


def recompute_masks(graph: Graph, saved: SavedTensors | None) -> None:
    """It also saves attention's mask, though that is computed inside the kernel from far less."""
    passes = whole_attention.BACKWARD, whole_attention.SIDE_GRADIENT
    for call in (x for op in passes for x in graph.find_nodes(op="call_function", target=op)):
        arguments: Any = call.args
        scores = hint_of(example(arguments[0]).shape[2] * example(arguments[1]).shape[2])
        for mask in whole_attention.masks_of(call):
            recompute_mask(graph, mask, scores, saved)
            if mask.target in CONSTANTS:
                recompute(graph, {mask})


def recompute_mask(
    graph: Graph, mask: Node, scores: int, saved: SavedTensors | None, products: Set[Node] = frozenset()
) -> None:
    """From what is smaller than one head's `scores`, or `products` read, unless more would be saved for that."""
    work, sources = _making_of(mask, scores)
    work, sources = work | (sources & products), sources - products
    kept_for_it = (x for x in sources if _elements_of(x) >= scores and not (saved and saved.is_free(x)))
    if sum(map(bytes_of, kept_for_it)) <= bytes_of(mask):
        recompute(graph, work)


def _making_of(result: Node, fewest_elements: int = 0) -> tuple[set[Node], set[Node]]:
    """The work that makes it element by element, as far back as tensors are that large, and what that reads."""
    work: set[Node] = set()
    sources: set[Node] = set()
    pending = [result]
    while pending:
        node = pending.pop()
        if node in work or not isinstance(example(node), torch.Tensor | list | tuple):
            continue
        is_large = _has_parts(node) or 2 * _elements_of(node) > fewest_elements or _is_part_of_update(node)
        if _is_inlined(node) and len(work) < MOST_INLINED and is_large:
            work.add(node)
            pending += node.all_input_nodes
        else:
            sources.add(node)
    return work, sources


def _is_inlined(node: Node) -> bool:
    op = node.target
    if op is operator.getitem:
        return _is_inlined(node.all_input_nodes[0])
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    if op is aten.index_put.default:
        *operands, value = map(example, node.all_input_nodes)
        return len(operands) == 2 and operands[1].dtype == torch.bool and value.dim() == 0
    if op.overloadpacket in UNROLLED:
        return _elements_of(node.all_input_nodes[0]) <= MOST_UNROLLED * _elements_of(node)
    return op.is_view or torch.Tag.pointwise in op.tags or op.overloadpacket in INLINED


def _is_part_of_update(node: Node) -> bool:
    """An assignment to a box of a tensor becomes one update for each axis, and the inner ones may be small."""
    is_view = isinstance(node.target, OpOverload) and node.target.is_view
    is_updated = is_view and any(user.args[0] is node and _is_part_of_update(user) for user in node.users)
    return node.target in UPDATES or is_updated


def _has_parts(node: Node) -> bool:
    return not isinstance(example(node), torch.Tensor)


def _elements_of(node: Node) -> int:
    return 0 if _has_parts(node) else hint_of(example(node).numel())


def recompute(graph: Graph, nodes: set[Node]) -> None:
    """An input that is overwritten afterwards cannot be saved, so what reads it may have to be."""
    for node in nodes.difference(*(x.users for x in inputs_updated_afterwards(graph))):
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        # The partitioner saves what one checkpoint makes for a later one, as it does of a mask that layers share.
        node.meta.pop("ac_graph_id", None)
