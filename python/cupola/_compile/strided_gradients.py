"""Writes the gradient of a strided window on each of some matrices, such as Zipformer's shift, as padding.

Autograd scatters it into flat memory, which no kernel fuses, and which cannot be cut into strips of matrices.
"""

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.fx.node import map_arg

from cupola._compile.fx_edits import call_before, example, replace

aten = torch.ops.aten


def pad_instead_of_scattering(joint: Graph) -> None:
    for scatter in joint.find_nodes(op="call_function", target=aten.as_strided_scatter.default):
        if _fills_windows_of_zeros(scatter):
            replace(scatter, _padded(scatter))


def _fills_windows_of_zeros(scatter: Node) -> bool:
    arguments: Any = scatter.args
    if len(arguments) != 5 or arguments[0].target is not aten.new_zeros.default or example(scatter).dim() != 1:
        return False
    values: Any = map_arg(arguments[2:], example)
    sizes, strides, offset = values
    if len(sizes) < 3 or offset is None or arguments[1].target is not aten.copy.default:
        return False
    *matrices, rows, columns = sizes
    facts = [strides[axis] == math.prod(matrices[axis + 1 :]) * strides[-3] for axis in range(len(matrices))]
    facts += [example(scatter).numel() == math.prod(matrices) * strides[-3], strides[-1] == 1, strides[-2] >= columns]
    facts.append(offset + (rows - 1) * strides[-2] + columns <= strides[-3])
    # Autograd has guarded on these strides already, but torch cannot prove what follows from that.
    return all(map(guard_or_false, facts))


def _padded(scatter: Node) -> Node:
    def call(op: Any, *args: Any, **kwargs: Any) -> Any:
        return call_before(scatter, op, *args, **kwargs) if any(isinstance(x, Node) for x in args) else op(*args)

    arguments: Any = scatter.args
    _, copy, sizes, strides, offset = arguments
    gradient = call(aten.expand.default, call(aten._to_copy.default, copy.args[1], dtype=example(copy).dtype), sizes)
    rows = call(aten.constant_pad_nd.default, gradient, [0, call(operator.sub, strides[-2], sizes[-1])])
    length = call(operator.mul, sizes[-2], strides[-2])
    rows = call(aten.clone.default, rows, memory_format=torch.contiguous_format)
    matrices = call(aten.view.default, rows, [*sizes[:-2], length])
    rest = call(operator.sub, call(operator.sub, strides[-3], length), offset)
    matrices = call(aten.constant_pad_nd.default, matrices, [offset, rest])
    flat: Node = call(
        aten.view.default, call(aten.clone.default, matrices, memory_format=torch.contiguous_format), [-1]
    )
    return flat
