"""Rewrites the random calls that a checkpoint recomputes, which the partitioner would wrap in calls of Python.

Dropout draws from a seed that is saved, so the backward pass fuses the same draw. What only the library can draw is
saved instead.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from cupola._compile.dynamo_graph import Nesting
from cupola._compile.fx_edits import call_before, example, replace
from cupola._torch_compat import OpOverload, schema_of
from cupola._torch_compat.aot_autograd import is_backward

aten = torch.ops.aten
RECOMPUTED = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE
# Operators that say that they draw random numbers do not if one of these arguments is zero or False.
RANDOM_ONLY_WITH = "dropout_p", "train", "training"
# SplitMix64, from Steele, Lea and Flood, "Fast splittable pseudorandom number generators". It is short enough to write
# in ATen's operators, so that a call which runs through ATen draws the same numbers as a kernel.
STEP = 0x9E3779B97F4A7C15 - 2**64
MIXING = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)
LARGEST_DRAW = 2**44
SOFTMAXES = aten._softmax.default, aten._safe_softmax.default
WEIGHINGS = *SOFTMAXES, aten.exp.default, aten.exp2.default
COPIES = aten._to_copy.default, aten._unsafe_view.default, aten.native_dropout.default
MOST_STEPS_AFTER_WEIGHING = 16
HIDDEN = "cupola_hidden_operator"


def is_random(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    arguments = _arguments_of(node)
    return all(arguments.get(name) not in (0, False) for name in RANDOM_ONLY_WITH)


def replay_random_calls(joint: Graph) -> None:
    """For those that `seed_draws` has left."""
    for node in joint.nodes:
        tags = node.target.tags if isinstance(node.target, OpOverload) else ()
        if node.meta.get("recompute") not in RECOMPUTED or torch.Tag.nondeterministic_seeded not in tags:
            continue
        if not is_random(node):
            node.meta[HIDDEN], node.target = node.target, _without_tags(node.target)
        else:
            for saved in (node, *(user for user in node.users if user.target is operator.getitem)):
                saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def seed_draws(graph: Graph, nesting: Nesting) -> None:
    """A reentrant checkpoint runs a graph without gradients and then one with them, and both must draw alike. So this
    is done in either, and to all of a function with checkpoints, since the first graph need not show where they are.

    It also takes the dropout of attention which is still written out, whose backward pass may draw again in order to
    save no mask. That keeps the passes from fusing what only the first graph would.
    """
    shared = Draws()
    for node in list(filter(is_random, graph.nodes)):
        drops_weights = node.target is aten.native_dropout.default and _follows_weighing(
            node, MOST_STEPS_AFTER_WEIGHING
        )
        may_be_checkpointed = nesting.has_checkpoints and not is_backward(node)
        if drops_weights or may_be_checkpointed or node.meta.get("recompute") in RECOMPUTED:
            (Draws() if drops_weights or nesting.has_regions else shared).rewrite(node)


def _follows_weighing(node: Node, steps: int) -> bool:
    if node.target in WEIGHINGS:
        return len(example(node).shape) > 1
    op = node.target
    passes_on = isinstance(op, OpOverload) and (op.is_view or torch.Tag.pointwise in op.tags or op in COPIES)
    return passes_on and steps > 0 and any(_follows_weighing(x, steps - 1) for x in node.all_input_nodes[:1])


def reveal_operators(graph: Graph) -> None:
    """After partitioning."""
    for node in list(graph.nodes):
        if HIDDEN in node.meta and node.op == "call_function":
            with graph.inserting_before(node):  # The graph indexes its nodes by their first targets.
                call = graph.call_function(node.meta[HIDDEN], node.args, dict(node.kwargs))
            call.meta = {key: value for key, value in node.meta.items() if key != HIDDEN}
            replace(node, call)


class Draws:
    def __init__(self) -> None:
        self._seeds: dict[torch.device, Node] = {}
        self._numbers = itertools.count()

    def rewrite(self, node: Node) -> bool:
        arguments, call = _arguments_of(node), functools.partial(call_before, node)
        p = arguments.get("p")
        has_probability = isinstance(p, float) and 0 <= p <= 1 and arguments.get("generator") is None
        if node.target is aten.native_dropout.default and has_probability:
            x = arguments["input"]
            if not example(x).is_floating_point():
                return False
            kept = call(aten.ge.Scalar, self._uniform(node, like=x), p)
            dropped = call(aten.native_dropout_backward.default, x, kept, 0.0 if p == 1 else 1 / (1 - p))  # type: ignore[operator]
            for user in list(node.users):
                _take_place_of(user, (dropped, kept)[user.args[1]])  # type: ignore[index]
            node.graph.erase_node(node)
        elif node.target is aten.bernoulli.p and has_probability:
            chosen = call(aten.lt.Scalar, self._uniform(node, like=arguments["self"]), p)
            _take_place_of(node, call(aten._to_copy.default, chosen, dtype=example(node).dtype))
        elif node.target is aten.rand_like.default and _is_float32_beside(node, arguments["self"]):
            _take_place_of(node, self._uniform(node, like=arguments["self"]))
        else:
            return False
        return True

    def _uniform(self, place: Node, like: Node) -> Node:
        device = example(like).device
        if device not in self._seeds:
            bounds = 0, torch.iinfo(torch.int64).max
            self._seeds[device] = call_before(place, aten.randint.low, *bounds, [1], dtype=torch.int64, device=device)
            self._seeds[device].meta["recompute"] = CheckpointPolicy.MUST_SAVE
        # The sizes alone are saved, so that the backward pass need not recompute the tensor to find its mask.
        sizes = [_number(size, place, aten.sym_size.int, like, axis) for axis, size in enumerate(example(like).shape)]
        count = _number(example(like).numel(), place, aten.sym_numel.default, like)
        call = functools.partial(call_before, place)
        position = call(aten.view.default, call(aten.arange.default, count, dtype=torch.int64, device=device), sizes)
        position = call(aten.add.Tensor, position, next(self._numbers) * LARGEST_DRAW)
        seed = call(aten.view.default, self._seeds[device], [])
        state = call(aten.add.Tensor, call(aten.mul.Tensor, position, STEP), seed)
        for shift, factor in MIXING:
            state = call(aten.mul.Tensor, call(aten.bitwise_xor.Tensor, state, _high_bits(state, shift, place)), factor)
        whole = call(aten._to_copy.default, _high_bits(state, 40, place), dtype=torch.float32)
        return call(aten.mul.Tensor, whole, 2**-24)


def _high_bits(state: Node, shift: int, place: Node) -> Node:
    shifted = call_before(place, aten.bitwise_right_shift.Tensor_Scalar, state, shift)
    return call_before(place, aten.bitwise_and.Scalar, shifted, (1 << 64 - shift) - 1)


def _number(value: Any, place: Node, query: OpOverload, *args: Any) -> Any:
    if not isinstance(value, torch.SymInt):
        return value
    node = call_before(place, query, *args)
    node.meta.pop("recompute", None)
    return node


def _take_place_of(node: Node, by: Node) -> None:
    """With its layout, which the views that follow were traced for."""
    by.meta = dict(node.meta)
    replace(node, by)


def _is_float32_beside(node: Node, operand: Node) -> bool:
    return bool(example(node).dtype == torch.float32 and example(node).device == example(operand).device)


def _arguments_of(node: Node) -> dict[str, Any]:
    parameters = schema_of(node.target).arguments  # type: ignore[arg-type]
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


@functools.cache
def _without_tags(op: OpOverload) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    return call
