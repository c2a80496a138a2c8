"""Adds calls to AOTAutograd's graphs, each with the example value that later stages read."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from cupola._torch_compat.aot_autograd import detect_fake_mode

LARGE = 1024


def example(node: Any) -> Any:
    return node.meta.get("val")


def hint_of(size: int | torch.SymInt) -> int:
    """Its value when the graph was traced, or 0 if it depends on data."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def likely_sizes(sizes: Sequence[Any]) -> list[int]:
    """As hint_of(), unless one depends on data. Then every symbol counts as large."""
    symbolic = [size for size in sizes if isinstance(size, torch.SymInt)]
    if all(size.node.hint is not None for size in symbolic):
        return list(map(hint_of, sizes))
    large = {symbol: LARGE for size in symbolic for symbol in size.node.expr.free_symbols}
    return [int(size.node.expr.subs(large)) if isinstance(size, torch.SymInt) else size for size in sizes]


def axis_order(tensor: torch.Tensor) -> list[int]:
    """In memory, from the outermost."""
    strides = likely_sizes(tensor.stride())
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])


def call_before(place: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """The new node has the source lines, the pass and the checkpoint of `place`."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(op, args, kwargs)
    mode: Any = detect_fake_mode(example(place))
    with mode:
        value = op(*map_arg(args, example), **map_arg(kwargs, example))
    kept = "stack_trace", "nn_module_stack", "partitioner_tag", "recompute", "ac_graph_id"
    node.meta = {key: place.meta[key] for key in kept if key in place.meta} | {"val": value}
    return node


def replace(node: Node, by: Node) -> None:
    node.replace_all_uses_with(by)
    node.graph.erase_node(node)
