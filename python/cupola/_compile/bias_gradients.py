"""Has attention's backward pass add up the gradients of what a learned bias is made from.

Autograd takes the bias's gradient, which has an entry for each query and key, through linear steps to a table or a
slope. Here those steps run in reverse, and give each entry its place in that tensor and its factor. The kernels compute
both for each score, so the large gradient is never stored.
"""

import functools
import operator
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch
from torch.fx import Graph, Node

from cupola._compile.fx_edits import axis_order, call_before, example, hint_of, replace
from cupola._compile.linear_steps import (
    REDUCTIONS,
    SCATTERS,
    SUMS,
    Transposer,
    is_linear,
    lie_alike,
    operands_for_transpose,
)
from cupola._compile.whole_attention import BACKWARD, VECTORS, WANTED_SUMS
from cupola._torch_compat import OpOverload

aten = torch.ops.aten
MOST_SUMS = 4  # Each takes registers in the kernels.
MOST_STEPS = 200  # Each layer that shares the bias adds one.

Path = list[Node]  # From a bias's gradient to a reduction.


def sum_inside_attention(joint: Graph) -> None:
    vectors: dict[Node, list[Node]] = defaultdict(list)
    gradients = []
    for call in joint.find_nodes(op="call_function", target=BACKWARD):
        if (gradient := _gradient_of_bias(call)) is None:
            continue
        query, key = map(example, call.args[:2])
        pairs = hint_of(query.shape[2] * key.shape[2])
        paths = _paths_from([gradient], pairs)
        # A sum that is larger than all the scores saves nothing, and could not be cut into strips.
        if any(hint_of(example(path[-1]).numel()) > pairs * hint_of(query.shape[0] * query.shape[1]) for path in paths):
            continue
        if paths and _bring_operands_before(call, paths) and (sizes := _sizes_before(call, paths)) is not None:
            gradients.append(gradient)
            for path, vector in zip(paths, _ask_for_sums(Transposer(call, sizes), paths), strict=True):
                vectors[path[-1]].append(vector)
    for reduction, summands in vectors.items():
        _add_to(reduction, summands)
    for gradient in gradients:
        vector = gradient.all_input_nodes[0]
        _vanish(gradient)
        joint.erase_node(vector)


def _gradient_of_bias(call: Node) -> Node | None:
    """The call's only vector, in the bias's shape."""
    views = [view for part in call.users if part.args[1] == VECTORS for vector in part.users for view in vector.users]
    return views[0] if len(views) == 1 and views[0].target is aten.view.default else None


def _paths_from(path: Path, pairs: int) -> list[Path]:
    """Gives none unless all that reads the path's last node ends in a reduction."""
    paths: list[Path] = []
    for step in (user for user in path[-1].users if user.target is not aten.new_zeros.default):
        if len(path) > MOST_STEPS or not is_linear(step, path[-1]):
            return []
        may_end = step.target in REDUCTIONS
        goes_on = not may_end or (step.target in SUMS and hint_of(example(step).numel()) >= pairs)
        further = _paths_from([*path, step], pairs) if goes_on else []
        paths += further or [[*path, step]]
        if not (further or may_end) or len(paths) > MOST_SUMS:
            return []
    return paths


def _bring_operands_before(call: Node, paths: list[Path]) -> bool:
    pending = [x for path in paths for gradient, step in pairwise(path) for x in operands_for_transpose(step, gradient)]
    later = set()
    while pending:
        if (node := pending.pop()) >= call and node not in later:
            later.add(node)
            pending += node.all_input_nodes
    if not all(map(_may_move, later)):
        return False
    for node in sorted(later):
        call.prepend(node)
    return True


def _may_move(node: Node) -> bool:
    if not isinstance(op := node.target, OpOverload):
        return node.op == "get_attr" or isinstance(example(node), torch.SymInt | torch.SymFloat)
    return (
        op.namespace in ("aten", "prims") and not node.is_impure() and torch.Tag.nondeterministic_seeded not in op.tags
    )


def _sizes_before(call: Node, paths: list[Path]) -> dict[Any, Any] | None:
    """A gradient has the shape of a value in the forward pass, which gives the symbolic sizes their nodes."""
    wanted = {
        x.node.expr for path in paths for node in path for x in example(node).shape if isinstance(x, torch.SymInt)
    }
    sizes: dict[Any, Any] = {expression: int(expression) for expression in wanted if expression.is_number}
    for node in call.graph.nodes:
        if node is call or len(sizes) == len(wanted):
            break
        value = example(node)
        for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else [value]):
            if isinstance(size, torch.SymInt) and size.node.expr in wanted and size.node.expr not in sizes:
                sizes[size.node.expr] = node if size is value else call_before(call, aten.sym_size.int, node, axis)
    return sizes if len(sizes) == len(wanted) else None


def _ask_for_sums(transposer: Transposer, paths: list[Path]) -> list[Node]:
    """Gives each path's, in the shape of its reduction."""
    call, wanted = transposer.before, []
    for path in paths:
        found = transposer.of_result(path[-1])
        for gradient, step in reversed(list(pairwise(path))):
            found = transposer.pulled_back(step, gradient, found)
        wanted.append((found.places, transposer.gated_factors(found), transposer.count_of(path[-1])))
    call.args = *call.args[: WANTED_SUMS.start], *map(list, zip(*wanted, strict=True))
    vectors = paths[0][0].all_input_nodes[0].all_input_nodes[0]
    vectors.meta["val"] = [
        example(path[-1]).new_empty(example(path[-1]).numel(), dtype=torch.float32) for path in paths
    ]
    call.meta["val"] = *example(call)[:VECTORS], example(vectors)
    flat = [call_before(paths[0][0], operator.getitem, vectors, number) for number in range(len(paths))]
    shapes = [transposer.shape_of(path[-1]) for path in paths]
    return [call_before(paths[0][0], aten.view.default, *operands) for operands in zip(flat, shapes, strict=True)]


def _add_to(reduction: Node, summands: list[Node]) -> None:
    """The layers' shares are added before they are rounded."""
    total = functools.reduce(functools.partial(call_before, reduction, aten.add.Tensor), summands)
    total = call_before(reduction, aten._to_copy.default, total, dtype=example(reduction).dtype)
    total = call_before(reduction, aten.add.Tensor, reduction, total)
    reduction.append(total)
    reduction.replace_all_uses_with(total, delete_user_cb=lambda user: user is not total)


def _vanish(node: Node) -> None:
    """Removes a node that now stands for zeros, with all that linear steps make of it alone."""
    while user := next(iter(node.users), None):
        arguments: Any = user.args
        if user.target is aten.new_zeros.default:
            options = {"dtype": example(user).dtype, "device": example(user).device}
            replace(user, call_before(user, aten.zeros.default, arguments[1], **options))
        elif user.target in SCATTERS:
            replace(user, arguments[0])
        elif user.target is aten.add.Tensor and arguments[0] is not arguments[1]:
            replace(user, _laid_out_as(user, arguments[1] if arguments[0] is node else arguments[0]))
        else:
            _vanish(user)
    node.graph.erase_node(node)


def _laid_out_as(dense: Node, node: Node) -> Node:
    if lie_alike(example(node), example(dense)):
        return node
    order = axis_order(example(dense))
    node = call_before(dense, aten.permute.default, node, order)
    node = call_before(dense, aten.clone.default, node, memory_format=torch.contiguous_format)
    return call_before(dense, aten.permute.default, node, [order.index(axis) for axis in range(len(order))])
