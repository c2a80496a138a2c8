"""Keeps the backward pass from reading memory that may have changed since the forward pass.

The partitioner saves whatever is cheapest to recompute from, which may be an input or a result where eager saves a
tensor of its own. The forward pass or the caller may then update it, so a copy is saved in its place.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from cupola._compile.fx_edits import example, hint_of, replace
from cupola._torch_compat import memory_of, pytree
from cupola._torch_compat.aot_autograd import (
    aot_config,
    differentiated_inputs,
    inputs_updated_afterwards,
    is_backward,
    is_forward,
    is_tangent,
    skips_version_check,
)

aten = torch.ops.aten
PACKED_DTYPES = torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float8_e4m3fn, torch.float8_e5m2
BARRIER = "cupola_barrier"


class SavedTensors:
    """Is made from the joint graph as autograd left it, whose backward part reads just what eager saves."""

    def __init__(self, joint: Graph, result_count: int, weight_positions: Sequence[int]) -> None:
        inputs = [node for node in joint.find_nodes(op="placeholder") if not is_tangent(node)]
        results = pytree.tree_leaves(joint.output_node().args)[:result_count]
        saved_by_eager = memories(x for node in joint.nodes if _reads_later(node) for x in node.all_input_nodes)
        weights = [inputs[position] for position in weight_positions]
        # No optimizer steps these, and copies would double the memory that a quantised model takes.
        packed = memories(x for x in weights if getattr(example(x), "dtype", None) in PACKED_DTYPES)
        # A memory budget asks for recomputation, as a checkpoint does.
        has_budget = aot_config.activation_memory_budget < 1

        self._result_count = result_count
        self._weights = memories(weights)
        copies: list[Any] = joint.find_nodes(op="call_function", target=aten.copy_.default)
        overwritten = memories([*inputs_updated_afterwards(joint), *(x.args[0] for x in copies if not is_backward(x))])
        self._inputs = overwritten | (set() if has_budget else memories(inputs) - saved_by_eager - packed)
        # By position, since the partitioner merges equal nodes.
        settled = saved_by_eager | memories(inputs)
        self._results = [] if has_budget else [i for i, x in enumerate(results) if _memory(x) not in settled]
        cloned = memories(node.args[0] for node in joint.find_nodes(op="call_function", target=aten.clone.default))
        differentiated = memories(differentiated_inputs(joint))
        self._activations = differentiated - self._weights - overwritten - cloned
        self.free_weights = [i for i in weight_positions if _memory(inputs[i]) not in self._inputs]
        self._lasting = (memories(inputs) & saved_by_eager | packed) - overwritten
        self._updated_later = {copy.args[0].name for copy in copies if is_backward(copy)}

    def is_free(self, node: Node) -> bool:
        """Whether it is an input that lasts until the backward pass in any case, and is saved with no copy."""
        return _memory(node) in self._lasting

    def add_barriers(self, joint: Graph) -> None:
        """Where no copy of the input itself would serve, the partitioner must save something that comes after it."""
        for node in joint.find_nodes(op="placeholder"):
            if _memory(node) and self._is_itself_needed(node):
                _add_barrier(node)
        for node in joint.find_nodes(op="call_function", target=aten.as_strided.default):
            # It may read around its operand.
            if _memory(node) in self._inputs and not is_backward(node):
                _add_barrier(node)

    def copy_what_may_change(self, forward: Graph) -> None:
        output = forward.output_node()
        results = list(pytree.tree_leaves(output.args[0]))
        saved = results[self._result_count :]
        exposed = self._inputs | memories(results[position] for position in self._results)
        exposed -= self._largest_activations(saved)
        barriers = [node for node in forward.nodes if BARRIER in node.meta]
        exposed |= memories(barriers)
        for position, node in enumerate(saved, self._result_count):
            if _memory(node) in exposed and not self._is_itself_needed(node):
                results[position] = _copy_of(node)
        output.args = (tuple(results),)
        for node in barriers:
            replace(node, node.args[0])

    def _is_itself_needed(self, node: Node) -> bool:
        """No version check guards what the backward pass recomputes from such an input."""
        return node.op == "placeholder" and (node.name in self._updated_later or skips_version_check(node))

    def _largest_activations(self, saved: list[Node]) -> set[int]:
        """An argument that gets a gradient is not copied if nothing larger is saved: that would cost as much as all the
        recomputation gains. If it is updated, autograd raises."""
        sizes = {node: bytes_of(node) for node in saved if _memory(node) and _memory(node) not in self._weights}
        largest = max(sizes.values(), default=0)
        return memories(node for node, size in sizes.items() if size == largest) & self._activations


def memories(nodes: Iterable[Any]) -> set[int]:
    return {memory for node in nodes if (memory := _memory(node))}


def bytes_of(node: Node) -> int:
    """At the sizes that were traced."""
    return int(example(node).element_size()) * hint_of(example(node).numel())


def _memory(node: Any) -> int:
    return memory_of(example(node)) if isinstance(node, Node) else 0


def _reads_later(node: Node) -> bool:
    """Eager's checkpoints keep their inputs."""
    is_checkpointed = node.meta.get("recompute") in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
    reads_layout = isinstance(example(node), torch.SymInt) and str(node.target).startswith("aten.sym_")
    return (is_backward(node) or is_checkpointed) and not reads_layout


def _add_barrier(node: Node) -> None:
    """To the partitioner it is a call that cannot be recomputed. Its value stays an alias."""
    with node.graph.inserting_before(_call_after(node)):
        barrier = node.graph.call_function(aten.alias_copy.default, (node,))
    barrier.meta = {"val": example(node), "recompute": CheckpointPolicy.MUST_SAVE, BARRIER: True}

    def computes_from_it(user: Node) -> bool:
        is_update = user.target is aten.copy_.default and user.args[0] is node
        return is_forward(user) and not is_update

    node.replace_all_uses_with(barrier, delete_user_cb=computes_from_it)


def _call_after(node: Node) -> Node:
    node = node.next
    while node.op == "placeholder":
        node = node.next
    return node


def _copy_of(node: Node) -> Node:
    with node.graph.inserting_before(_call_after(node)):
        copy = node.graph.call_function(aten.clone.default, (node,))
    with example(node).fake_mode, torch.no_grad():
        copy.meta["val"] = example(node).clone()
    copy.stack_trace = node.stack_trace
    return copy
