"""The calls of a backward graph that are linear in a gradient, and their transposes."""

import dataclasses
import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cupola._compile.dynamo_graph import argument, has_shape
from cupola._compile.fx_edits import call_before, example, hint_of

aten = torch.ops.aten
DTYPES = torch.float16, torch.bfloat16, torch.float32

RESHAPES = aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims
COPIES = aten._to_copy.default, aten.clone.default, aten.alias.default, aten.add.Tensor
MOVES = (
    aten.permute.default,
    aten.t.default,
    aten.flip.default,
    aten.slice_backward.default,
    aten.select_backward.default,
)
CUTS = aten.slice.Tensor, aten.select.int, aten.constant_pad_nd.default  # They may drop a part.
SCALINGS = (
    *(aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar, aten.neg.default),
    *(aten.sigmoid_backward.default, aten.tanh_backward.default),
)
GATES = aten.where.self, aten.masked_fill.Scalar, aten.threshold_backward.default, aten.tril.default, aten.triu.default
SUMS = aten.sum.default, aten.sum.dim_IntList
SCATTERS = aten.index_put.default, aten.index_add.default, aten.scatter_add.default  # They add to their first argument.
REDUCTIONS = *SUMS, *SCATTERS, aten.embedding_dense_backward.default, aten.unfold_backward.default
# Where the gradient may stand among the arguments.
POSITIONS: dict[Any, tuple[int, ...]] = dict.fromkeys(
    (*RESHAPES, *COPIES, *MOVES, *CUTS, *SCALINGS, *GATES, *REDUCTIONS), (0,)
) | {
    aten.add.Tensor: (0, 1),
    aten.mul.Tensor: (0, 1),
    aten.where.self: (1, 2),
    aten.index_put.default: (2,),
    aten.index_add.default: (3,),
    aten.scatter_add.default: (3,),
}


def is_linear(step: Node, gradient: Node) -> bool:
    """And is one that Transposer knows."""
    positions = [position for position, x in enumerate(step.args) if x is gradient]
    if len(positions) != 1 or positions[0] not in POSITIONS.get(step.target, ()):
        return False
    given, result = example(gradient), example(step)
    if result.dtype not in DTYPES or result.device != given.device or step.kwargs.get("alpha", 1) != 1:
        return False
    arguments: Any = step.args
    if step.target in REDUCTIONS:
        is_dense = lie_alike(result, result.new_empty(result.shape))
        return (
            is_dense and (step.target not in SCATTERS or lie_alike(example(arguments[0]), result)) and _reads_all(step)
        )
    if step.target is aten.add.Tensor:
        operands = [example(x) if isinstance(x, Node) else x for x in arguments]
        return all(getattr(x, "dtype", None) == result.dtype and _needs_no_broadcast(x, result) for x in operands)
    if step.target is aten.where.self and not _is_zero(arguments[3 - positions[0]]):
        return False
    if step.target in (aten.masked_fill.Scalar, aten.constant_pad_nd.default) and argument(step, 2, "value", 0) != 0:
        return False
    return step.target not in (*SCALINGS, *GATES) or _needs_no_broadcast(given, result)


def _reads_all(reduction: Node) -> bool:
    """Whether it adds each element of the gradient, as it is, to one place."""
    arguments: Any = reduction.args
    if reduction.target is aten.index_put.default:
        indices = [x and example(x) for x in arguments[1]]
        if not argument(reduction, 3, "accumulate") or any(x is not None and x.element_size() == 1 for x in indices):
            return False
        return _needs_no_broadcast(example(arguments[2]), aten.index.Tensor(example(reduction), indices))
    if reduction.target is aten.scatter_add.default:
        return has_shape(example(arguments[2]).shape, example(arguments[3]).shape)
    return reduction.target is not aten.embedding_dense_backward.default or not arguments[4]


def _needs_no_broadcast(operand: Tensor, result: Tensor) -> bool:
    """Of one that would be broadcast. A symbolic size is never 1, but equal ones may be written differently."""
    return list(map(hint_of, operand.shape)) == list(map(hint_of, result.shape))


def lie_alike(first: Tensor, second: Tensor) -> bool:
    """Then the views of one are valid for the other."""
    if not has_shape(first.shape, second.shape):
        return False
    axes = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(statically_known_true(size == 1) or statically_known_true(a == b) for size, a, b in axes)


def _is_zero(node: Node) -> bool:
    return node.target is aten.scalar_tensor.default and node.args[:1] == (0,)


def operands_for_transpose(step: Node, gradient: Node) -> list[Node]:
    if step.target in (*RESHAPES, *COPIES):
        return []
    return [
        x for x in step.all_input_nodes if x is not gradient and not (step.target in SCATTERS and x is step.args[0])
    ]


@dataclass(frozen=True)
class Destinations:
    """For each element of a gradient: its place in a reduction's flat result, and what multiplies it on the way."""

    places: Node
    factors: Node | None = None
    gates: Node | None = None  # Zero where it is dropped, even if its factor is infinite, and otherwise one.


@dataclass(frozen=True)
class Transposer:
    before: Node  # Where its nodes go.
    sizes: dict[Any, Node]  # By their symbolic expressions.

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        return call_before(self.before, op, *args, **kwargs)

    def shape_of(self, node: Node) -> list[Any]:
        return [self.sizes[x.node.expr] if isinstance(x, torch.SymInt) else x for x in example(node).shape]

    def count_of(self, node: Node) -> Any:
        def times(a: Any, b: Any) -> Any:
            return a * b if isinstance(a, int) and isinstance(b, int) else self.call(operator.mul, a, b)

        return functools.reduce(times, self.shape_of(node), 1)

    def of_result(self, reduction: Node) -> Destinations:
        places = self.call(aten.arange.default, self.count_of(reduction), device=example(reduction).device)
        return Destinations(self.call(aten.view.default, places, self.shape_of(reduction)))

    def pulled_back(self, step: Node, gradient: Node, of_step: Destinations) -> Destinations:
        if step.target in COPIES:
            return of_step
        if step.target in SCALINGS:
            return dataclasses.replace(of_step, factors=self._applied(step, gradient, of_step.factors))
        if step.target in GATES:
            return dataclasses.replace(of_step, gates=self._applied(step, gradient, of_step.gates))
        places = self._moved_back(step, gradient, of_step.places)
        arguments: Any = step.args
        if step.target is aten.embedding_dense_backward.default and arguments[3] != -1:
            counts = self.call(aten.unsqueeze.default, self.call(aten.ne.Scalar, arguments[1], arguments[3]), -1)
            return Destinations(places, gates=self.call(aten.mul.Tensor, self._ones_like(gradient), counts))
        gates = of_step.gates or (self._ones_like(step) if step.target in CUTS else None)
        factors, gates = (x and self._moved_back(step, gradient, x) for x in (of_step.factors, gates))
        return Destinations(places, factors, gates)

    def gated_factors(self, found: Destinations) -> Node | None:
        if not found.factors or not found.gates:
            return found.factors or found.gates
        return self.call(aten.masked_fill.Scalar, found.factors, self.call(aten.eq.Scalar, found.gates, 0), 0)

    def _applied(self, step: Node, gradient: Node, instead: Node | None) -> Node:
        """Such a step is its own transpose."""
        instead = instead or self._ones_like(gradient)
        return self.call(step.target, *(instead if x is gradient else self._as_operand(x, step) for x in step.args))

    def _ones_like(self, gradient: Node) -> Node:
        return self.call(
            aten.ones.default, self.shape_of(gradient), dtype=torch.float32, device=example(gradient).device
        )

    def _as_operand(self, x: Any, step: Node) -> Any:
        """As the step reads it, and then widened, since a factor alone may overflow 16 bits."""
        if not isinstance(x, Node) or not getattr(example(x), "ndim", 0) or example(x).dtype == torch.bool:
            return x
        for dtype in example(step).dtype, torch.float32:
            x = x if example(x).dtype == dtype else self.call(aten._to_copy.default, x, dtype=dtype)
        return x

    def _reshaped(self, x: Node, shape: list[Any]) -> Node:
        return self.call(
            aten.view.default, self.call(aten.clone.default, x, memory_format=torch.contiguous_format), shape
        )

    def _moved_back(self, step: Node, gradient: Node, x: Node) -> Node:
        """Gives each element of the gradient the element of `x` at the place that the step takes it to, or zero."""
        arguments: Any = step.args
        shape = self.shape_of(gradient)
        if step.target in RESHAPES:
            return self._reshaped(x, shape)
        if step.target in SUMS:
            axes = {axis % len(shape) for axis in argument(step, 1, "dim") or range(len(shape))}
            kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
            return self.call(aten.expand.default, self._reshaped(x, kept), shape)
        if step.target is aten.permute.default:
            order = [axis % len(shape) for axis in arguments[1]]
            return self.call(aten.permute.default, x, [order.index(axis) for axis in range(len(shape))])
        if step.target is aten.constant_pad_nd.default:
            widths = [-n if isinstance(n, int) else self.call(operator.neg, n) for n in arguments[1]]
            return self.call(step.target, x, widths)
        if step.target in CUTS:
            zeros = self.call(aten.zeros.default, shape, dtype=example(x).dtype, device=example(x).device)
            place = aten.slice_scatter.default if step.target is aten.slice.Tensor else aten.select_scatter.default
            return self.call(place, zeros, x, *arguments[1:])
        reads: dict[Any, tuple[Any, slice]] = {
            aten.t.default: (aten.t.default, slice(0)),
            aten.flip.default: (aten.flip.default, slice(1, 2)),
            aten.slice_backward.default: (aten.slice.Tensor, slice(2, 6)),
            aten.select_backward.default: (aten.select.int, slice(2, 4)),
            aten.unfold_backward.default: (aten.unfold.default, slice(2, 5)),
            aten.embedding_dense_backward.default: (aten.embedding.default, slice(1, 2)),
            aten.index_put.default: (aten.index.Tensor, slice(1, 2)),
            aten.index_add.default: (aten.index_select.default, slice(1, 3)),
            aten.scatter_add.default: (aten.gather.default, slice(1, 3)),
        }
        op, operands = reads[step.target]
        return self.call(op, x, *arguments[operands])
