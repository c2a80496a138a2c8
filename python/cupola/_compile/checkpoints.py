"""Prepares checkpoints for the partitioner, which would wrap their random calls in calls of Python.

Dropout draws from a seed that is saved, so the backward pass fuses the same draw. What only the library can draw is
saved instead, and so is what one checkpoint hands to the next.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from cupola._compile.draws import Draws, LoneDraw, WeightDraw, is_random
from cupola._compile.dynamo_graph import Nesting
from cupola._compile.fx_edits import example, replace
from cupola._torch_compat import OpOverload
from cupola._torch_compat.aot_autograd import is_backward, is_forward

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


def save_between_checkpoints(joint: Graph) -> None:
    """The partitioner recomputes through any view or getitem, and through most cheap calls. So the backward pass would
    start by recomputing all the checkpoints, and hold all their activations at once."""
    stems_from: dict[Node, set[int]] = defaultdict(set)
    for node in [x for x in joint.nodes if is_forward(x) and isinstance(example(x), torch.Tensor | tuple | list)]:
        policy, own = node.meta.get("recompute"), _checkpoint_of(node)
        if policy not in (None, *RECOMPUTED):
            continue
        stems_from[node] = own or set().union(*(stems_from[x] for x in node.all_input_nodes))
        is_ours_to_recompute = policy and not own  # As a mask is, which several checkpoints may share.
        may_be_saved = isinstance(example(node), torch.Tensor) and not is_ours_to_recompute
        if may_be_saved and any(other and stems_from[node] - other for other in map(_checkpoint_of, node.users)):
            _save_alias_of(node)


def _checkpoint_of(node: Node) -> set[int]:
    is_inside = node.meta.get("recompute") in RECOMPUTED and "ac_graph_id" in node.meta
    return {node.meta["ac_graph_id"]} if is_inside else set()


def _save_alias_of(node: Node) -> None:
    with node.graph.inserting_after(node):
        alias = node.graph.call_function(aten.alias_copy.default, (node,))
    alias.meta = node.meta | {"recompute": CheckpointPolicy.MUST_SAVE, HIDDEN: aten.alias.default}
    node.replace_all_uses_with(alias, delete_user_cb=lambda user: user is not alias and user.op != "output")


def reveal_operators(graph: Graph) -> None:
    """After partitioning."""
    for node in list(graph.nodes):
        if HIDDEN in node.meta and node.op == "call_function":
            with graph.inserting_before(node):  # The graph indexes its nodes by their first targets.
                call = graph.call_function(node.meta[HIDDEN], node.args, dict(node.kwargs))
            call.meta = {key: value for key, value in node.meta.items() if key != HIDDEN}
            replace(node, call)
            call.name = node.name  # The backward graph knows what is saved by that.


@functools.cache
def _without_tags(op: OpOverload) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    return call
