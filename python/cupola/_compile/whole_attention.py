"""Attention whose forward and backward passes are both Cupola's: the operators of backend/fallback/attention.h."""

import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cupola import _C
from cupola._compile.dynamo_graph import example, has_shape, may_be_updated, name_of, step_of, writes_between
from cupola._compile.functionalized import wrappers_in
from cupola._compile.fx_edits import axis_order, hint_of, likely_sizes, replace
from cupola._compile.fx_edits import example as example_of
from cupola._compile.saved_tensors import memories

FORWARD, BACKWARD = torch.ops.cupola.attention.default, torch.ops.cupola.attention_backward.default
SIDE_GRADIENT = torch.ops.cupola.side_gradient.default
MASKS = 3, 4, 6  # With the gains, among the arguments of all three.
SIDES = 12
TENSORS_IN_SIDE, LINES_IN_SIDE = 4, 2
DIRECT, BY_QUERY, BY_KEY = range(3)  # The kinds of side product.
WANTED_SUMS = slice(19, 22)  # The places, the factors and the sizes, among the arguments of the second.
VECTORS = 3  # Among its results.
# They pass a gradient on as it is, apart from adding up what they broadcast.
KEEPING_GRADIENTS = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone", "expand", "expand_as"}


@dataclass(frozen=True)
class Side:
    """A side product, of proxies."""

    kind: int
    first: Any
    second: Any
    scale: float = 1.0
    factor: Any = None
    dropped: Any = None

    def tensors(self) -> list[Any]:
        scale = self.first.new_full((), self.scale, dtype=torch.float32)
        dropped = self.first.new_zeros((), dtype=torch.bool) if self.dropped is None else self.dropped.clone()
        return [self.first, self.second, scale if self.factor is None else scale * self.factor.detach(), dropped]


@dataclass(frozen=True)
class Scoring:
    """The operator's arguments of these names, as proxies where they are tensors."""

    mask: Any = None
    filled: Any = None
    learned: Any = None
    scale: Any = None
    cap: float = 0.0
    dropout: float = 0.0
    is_causal: bool = False
    as_written: bool = False
    gains: Any = None
    sinks: Any = None  # No argument: a further score in each row, which has no value.
    sides: Sequence[Side] = ()


def is_ours(settings: _C.Options, result: Tensor, key: Tensor, *, masks: bool, unfused: bool) -> bool:
    """By the rule in backend/lowering/attention/choice.cpp."""
    widths = hint_of(key.shape[-1]), hint_of(result.shape[-1])
    scores = math.prod(likely_sizes((*result.shape[:-1], key.shape[-2])))
    return _C.takes_whole_attention(settings, result.device, result.dtype, *widths, masks, unfused, scores)


def attend(result: Tensor, query: Any, key: Any, value: Any, scoring: Scoring) -> tuple[Any, Any]:
    """Adds the call to Dynamo's graph. Gives a tensor like `result`, which has three or four axes, and the call."""
    is_flat = result.dim() == 3
    operands = [x.to(result.dtype).unsqueeze(0) if is_flat else x.to(result.dtype) for x in (query, key, value)]
    order = [axis for axis in axis_order(result) if axis < result.dim() - 1]
    order = [0, *(axis + 1 for axis in order), 3] if is_flat else [*order, 3]
    # Eager does not keep these for the backward pass, so the program may go on to update them. The copies are free.
    masks = [None if x is None else x.detach().clone() for x in (scoring.mask, scoring.filled)]
    seed = torch.rand_like(query.new_empty(2, dtype=torch.float32)) if scoring.dropout else None
    numbers = scoring.scale, scoring.cap, scoring.dropout, scoring.is_causal, scoring.as_written
    if scoring.sides:
        operands[1:] = (_for_each_head(x, operands[0]) for x in operands[1:])
    sides = [x for side in scoring.sides for x in side.tensors()], [side.kind for side in scoring.sides]
    results = FORWARD(*operands, *masks, seed, scoring.gains, *numbers, *sides, scoring.learned, order)
    output = results[0]
    if scoring.sinks is not None:
        above_keys = scoring.sinks - results[1].unsqueeze(3) - results[2].unsqueeze(3) * math.log(2)
        # A sigmoid's derivative would lose its digits where the sinks take little.
        output = (output * F.softplus(above_keys).neg().exp()).to(result.dtype)
    return output.squeeze(0) if is_flat else output, results


def _for_each_head(shared: Any, query: Any) -> Any:
    return shared.unsqueeze(2).expand(-1, -1, query.size(1) // shared.size(1), -1, -1).flatten(1, 2)


def masks_of(call: Node) -> list[Node]:
    """Those arguments of a backward operator that its kernels read for each score."""
    arguments: Any = call.args
    places, factors, _ = arguments[WANTED_SUMS] if call.target is BACKWARD else ((), (), ())
    of_sides = (x for k, x in enumerate(arguments[SIDES]) if k % TENSORS_IN_SIDE >= LINES_IN_SIDE)
    return [x for x in (*(arguments[k] for k in MASKS), *places, *factors, *of_sides) if x is not None]


def log_sum_exp_of(call: Any) -> Any:
    return call[1] + call[2] * math.log(2)


def copied_if_updated(operand: Any) -> Any:
    """For an operand of which eager saves only a copy, or nothing, so that the program is free to update it."""
    is_exposed = example(operand.node) is not None and may_be_updated(operand.node)
    return operand.clone() if is_exposed else operand


def is_copied_by_matmul(operand: Tensor) -> bool:
    """It makes one axis of the batch and the heads."""
    if operand.dim() == 3 or any(statically_known_true(size == 1) for size in operand.shape[:2]):
        return False
    return not statically_known_true(operand.stride(0) == operand.stride(1) * operand.shape[1])


def unexpanded(mask: Any) -> Any:
    """A proxy of a node that has an example, with one element along each axis that repeats."""
    strides = example(mask.node).stride()
    return mask[tuple(slice(1 if statically_known_true(stride == 0) else None) for stride in strides)]


def learned_summand(mask: Node, reader: Node, doomed: Collection[Node] = ()) -> Node:
    """The earliest tensor that alone gets all of the mask's gradient. It is often far smaller.

    The `doomed` nodes write only to each other.
    """
    operands: Any = [x for x in mask.all_input_nodes if getattr(example(x), "requires_grad", False)]
    if len(operands) != 1 or mask.args.count(operands[0]) != 1 or example(operands[0]).device != example(mask).device:
        return mask
    is_sum = name_of(mask) == "add" and (mask.target is operator.add or step_of(mask)) and not mask.kwargs
    is_whole = step_of(mask) == "getitem" and has_shape(example(mask).shape, example(operands[0]).shape)
    is_slice = is_whole and isinstance(mask.args[1], tuple) and all(isinstance(x, slice) for x in mask.args[1])
    keeps = operands[0] is mask.args[0] and (is_slice or step_of(mask) in KEEPING_GRADIENTS)
    if not (keeps or (is_sum and len(mask.args) == 2)) or writes_between(mask, reader, doomed):
        return mask
    return learned_summand(operands[0], reader, doomed)


def drop_copies_of_outputs(joint: Graph) -> None:
    """They let a program update an output that is saved. Now that it is functional, only its caller still could."""
    returned = memories(joint.output_node().all_input_nodes)
    calls = joint.find_nodes(op="call_function", target=FORWARD) if not wrappers_in(joint) else []
    for output in (user for call in calls for user in call.users):
        for copy in [user for user in output.users if user.target is torch.ops.aten.clone.default]:
            if has_shape(example_of(copy).stride(), example_of(output).stride()) and not memories([copy]) & returned:
                replace(copy, output)


def _fake_forward(query: Tensor, _key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows = query.shape[:3]
    output = torch.empty_permuted((*rows, value.shape[3]), others[-1], dtype=query.dtype, device=query.device)
    return output, query.new_empty(rows, dtype=torch.float32), query.new_empty(rows, dtype=torch.float32)


def _fake_backward(*arguments: Any) -> tuple[Any, ...]:
    sums = [arguments[0].new_empty(size, dtype=torch.float32) for size in arguments[-1]]
    return *map(torch.empty_like, arguments[:3]), sums


def _fake_side_gradient(*arguments: Any) -> Tensor:
    return torch.empty_like(arguments[SIDES][arguments[-1]])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    query, key, value, mask, filled, seed, gains, *ctx.numbers, sides, ctx.kinds, learned, _ = inputs
    ctx.learned = None if learned is None else (learned.shape, learned.dtype)
    ctx.learned_sides = [x.requires_grad for x in sides]
    ctx.save_for_backward(query, key, value, mask, filled, seed, gains, *output, *sides)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradient: Tensor | None, _: None, of_log_total: Tensor | None) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    (*operands, output, peak, log_total), sides = saved[:10], list(saved[10:])
    gradient = torch.zeros_like(output) if gradient is None else gradient
    shared = *operands, *ctx.numbers, sides, ctx.kinds, gradient, output, peak, log_total, of_log_total
    wanted: tuple[list[Any], ...] = [], [], []
    if ctx.learned:
        shape, dtype = ctx.learned
        wanted = [torch.arange(math.prod(shape), device=gradient.device).view(shape)], [None], [math.prod(shape)]
    *of_operands, sums = BACKWARD(*shared, *wanted)
    of_sides = [SIDE_GRADIENT(*shared, k) if is_learned else None for k, is_learned in enumerate(ctx.learned_sides)]
    of_learned = sums[0].view(shape).to(dtype) if sums else None
    # Torch takes an empty list of integers for one of tensors.
    return *of_operands, *[None] * (4 + len(ctx.numbers)), of_sides, None if sides else [], of_learned, None


torch.library.register_fake(FORWARD, _fake_forward)
torch.library.register_fake(BACKWARD, _fake_backward)
torch.library.register_fake(SIDE_GRADIENT, _fake_side_gradient)
torch.library.register_autograd(FORWARD, _differentiate, setup_context=_save)
