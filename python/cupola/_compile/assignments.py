"""Turns assignments to a part of attention's scores into masks, biases and factors for all of them.

Kernels and strips take those. This works on Dynamo's graph, since autograd differentiates an assignment through copies
of the whole.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from cupola._compile.dynamo_graph import (
    argument,
    computing_before,
    example,
    graphs_in,
    has_shape,
    nodes_between,
    reads_reshaped,
    sizes_of,
    step_of,
    writes_between,
)
from cupola._compile.written_forms import MOST_STEPS, as_read, fits_dtype, is_made_by_product, kind_of
from cupola._torch_compat import memory_of

WHOLE = slice(None)
MASK_DTYPES = torch.bool, torch.uint8

Box = list[tuple[int, Any]]  # An integer or a slice for some axes, from the last.


def spread_assignments(module: GraphModule) -> None:
    for part in graphs_in(module):
        assignments = part.graph.find_nodes(op="call_function", target=operator.setitem)
        fills = part.graph.find_nodes(op="call_method", target="fill_")
        done = [_spread(node, *node.args) for node in assignments] + [_spread_fill(node) for node in fills]
        if any(done):
            part.recompile()


def _spread_fill(node: Node) -> bool:
    view, *values = node.args
    if node.users or len(values) != 1 or not isinstance(view, Node) or not fits_dtype(values[0], example(view).dtype):
        return False
    if step_of(view) == "getitem" and _box_of(*view.args) is not None:
        is_spread = _spread(node, view.args[0], view.args[1], values[0])
        _erase_unused([view])
        return is_spread
    if step_of(view) != "diagonal" or not _are_scores(scores := view.all_input_nodes[0], node):
        return False
    offset, *axes = (argument(view, *x) for x in ((1, "offset", 0), (2, "dim1", 0), (3, "dim2", 1)))
    rank = example(scores).dim()
    if axes[0] not in (-2, rank - 2) or axes[1] not in (-1, rank - 1) or reads_reshaped([view]):
        return False
    with computing_before(node) as proxy:
        rows, columns = (_new(scores, proxy, torch.arange, n) for n in sizes_of(scores, proxy)[-2:])
        proxy(scores).masked_fill_(columns - rows[:, None] == proxy(offset), values[0])
    _erase_unused([view, node])
    return True


def _spread(node: Node, scores: Any, index: Any, value: Any) -> bool:
    if not _are_scores(scores, node) or reads_reshaped([node, *scores.users]):
        return False
    box = _box_of(scores, index)
    if fits_dtype(value, example(scores).dtype):
        with computing_before(node) as proxy:
            proxy(scores).masked_fill_(_marks(scores, index, proxy), value)
        _erase_unused([node])
        return True
    if box is None or not (path := _changes_of_part(value, scores, index, node)):
        return False
    neutral, method = (1, "mul_") if "mul" in map(kind_of, path) else (0, "add_")
    wide = torch.promote_types(example(scores).dtype, torch.float32)  # A factor alone may overflow 16 bits.
    with computing_before(node) as proxy:
        whole = _new(scores, proxy, torch.full, sizes_of(scores, proxy), neutral, dtype=wide)
        copies = {path[0]: whole[proxy(index)].clone(memory_format=torch.contiguous_format).node}
        for step in path[1:]:
            copies[step] = node.graph.node_copy(step, lambda x: copies.get(x, x))
        getattr(proxy(scores), method)(_placed(whole, proxy(box), proxy(copies[value])))
    _erase_unused([*path, node])
    return True


def _are_scores(node: Any, assignment: Node) -> bool:
    is_matrix = kind_of(node) is not None and example(node).dim() > 1
    return is_matrix and is_made_by_product(as_read(node, assignment)) and _is_weighed(node, MOST_STEPS)


def _is_weighed(node: Node, steps: int, was_weighed: bool = False) -> bool:
    """By a softmax, and then multiplied by values."""
    for user in filter(kind_of, node.users if steps else ()):
        if kind_of(user) in ("matmul", "einsum"):
            if was_weighed:
                return True
        elif _is_weighed(user, steps - 1, was_weighed or kind_of(user) == "softmax"):
            return True
    return False


def _box_of(tensor: Any, index: Any) -> Box | None:
    entries = list(index) if isinstance(index, tuple) else [index]
    if Ellipsis in entries:
        at = entries.index(Ellipsis)
        entries[at : at + 1] = [WHOLE] * (example(tensor).dim() - len(entries) + 1)
    bounds = (x for entry in entries if isinstance(entry, slice) for x in (entry.start, entry.stop, entry.step))
    numbers = [*(x for x in bounds if x is not None), *(x for x in entries if not isinstance(x, slice))]
    if not all(map(_is_known, numbers)):
        return None
    return [(axis, entry) for axis, entry in reversed(list(enumerate(entries))) if entry != WHOLE]


def _is_known(bound: Any) -> bool:
    """A slice by one that data gives has a size of its own, which a second slice would not share."""
    value = example(bound)
    return type(value) is int or (isinstance(value, torch.SymInt) and value.node.hint is not None)


def _new(like: Node, proxy: Any, factory: Any, *args: Any, **options: Any) -> Any:
    """A method such as new_full would count as a reader of the scores."""
    return proxy(like).tracer.create_proxy("call_function", factory, args, options | {"device": example(like).device})


def _marks(scores: Node, index: Any, proxy: Any) -> Any:
    """With size 1 along the axes that the index starts by taking whole, since a scatter is stored."""
    entries, sizes = list(index) if isinstance(index, tuple) else [index], sizes_of(scores, proxy)
    shared = next((axis for axis, entry in enumerate(entries) if entry != WHOLE), 0)
    if entries[shared : shared + 1] == [Ellipsis]:
        shared = max(len(sizes) - sum(map(_axes_taken_by, entries[shared + 1 :])), 0)
    marks = _new(scores, proxy, torch.zeros, [1] * shared + sizes[shared:], dtype=torch.bool)
    marks.tracer.create_proxy("call_function", operator.setitem, (marks, proxy(index), True), {})
    return marks


def _axes_taken_by(entry: Any) -> int:
    """At most."""
    if isinstance(entry, list | tuple):
        return 1 + max(map(_axes_taken_by, entry), default=0)
    return max(getattr(example(entry), "ndim", 1), 1) if getattr(example(entry), "dtype", None) in MASK_DTYPES else 1


def _changes_of_part(value: Any, scores: Node, index: Any, assignment: Node) -> list[Node]:
    """From reading that part to the value, if the steps all add or all multiply, and have no other readers."""
    parts = (x for x in scores.users if step_of(x) == "getitem" and x.args == (scores, index) and x < assignment)
    path = list(parts)[-1:]
    while path and path[-1] is not value:
        steps = list(path[-1].users)
        if len(steps) != 1 or not _takes_first(steps[0], path[-1]):
            return []
        path += steps
    kinds = set(map(kind_of, path[1:])) - {"view"}
    if not kinds or ("mul" in kinds and len(kinds) > 1) or reads_reshaped(path):
        return []
    if len(value.users) != 1 or not has_shape(example(value).shape, example(path[0]).shape):
        return []
    others = {x for step in nodes_between(path[0].next, assignment) for x in step.all_input_nodes} - {*path}
    is_apart = all(memory_of(example(x)) != memory_of(example(scores)) for x in others)
    return path if is_apart and not writes_between(path[0], assignment, path) else []


def _takes_first(step: Node, part: Node) -> bool:
    is_plain = step.args[:1] == (part,) and part not in step.args[1:] and not step.kwargs
    return is_plain and kind_of(step) in ("view", "add", "sub", "mul") and example(step).dtype == example(part).dtype


def _placed(whole: Any, box: Box, part: Any) -> Any:
    if not box:
        return part
    (axis, entry), *others = box
    inner = _placed(whole[(*[WHOLE] * axis, entry)], others, part)
    if isinstance(entry, slice):
        return whole.slice_scatter(inner, axis, entry.start, entry.stop, 1 if entry.step is None else entry.step)
    return whole.select_scatter(inner, axis, entry)


def _erase_unused(nodes: list[Node]) -> None:
    for node in reversed(nodes):
        if not node.users:
            node.graph.erase_node(node)
