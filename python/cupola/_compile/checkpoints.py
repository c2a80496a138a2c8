"""Rewrites the random calls that a checkpoint recomputes, which the partitioner would wrap in calls of Python.

Dropout draws from a seed that is saved, so the backward pass fuses the same draw. What only the library can draw is
saved instead.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from cupola._compile.draws import Draws, LoneDraw, WeightDraw, is_random
from cupola._compile.dynamo_graph import Nesting
from cupola._compile.fx_edits import example, replace
from cupola._torch_compat import OpOverload
from cupola._torch_compat.aot_autograd import is_backward

aten = torch.ops.aten
RECOMPUTED = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE
SOFTMAXES = aten._softmax.default, aten._safe_softmax.default
WEIGHINGS = *SOFTMAXES, aten.exp.default, aten.exp2.default
COPIES = aten._to_copy.default, aten._unsafe_view.default, aten.native_dropout.default
MOST_STEPS_AFTER_WEIGHING = 16
HIDDEN = "cupola_hidden_operator"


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
    calls, shared = list(filter(is_random, graph.nodes)), Draws()
    replays = nesting.has_checkpoints or any(node.meta.get("recompute") in RECOMPUTED for node in calls)
    for node in calls:
        if node.target is aten.native_dropout.default and _follows_weighing(node, MOST_STEPS_AFTER_WEIGHING):
            WeightDraw().rewrite(node)
        elif replays and (not is_backward(node) or node.meta.get("recompute") in RECOMPUTED):
            (LoneDraw() if nesting.has_regions else shared).rewrite(node)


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


@functools.cache
def _without_tags(op: OpOverload) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    return call
