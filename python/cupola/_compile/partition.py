"""Splits the joint graph into a forward and a backward graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from cupola import _C
from cupola._compile.bias_gradients import sum_inside_attention
from cupola._compile.checkpoints import replay_random_calls, reveal_operators, save_between_checkpoints, seed_draws
from cupola._compile.cudnn_attention import settle_gradient_layouts
from cupola._compile.dynamo_graph import Nesting
from cupola._compile.functionalized import wrappers_in
from cupola._compile.heads import keep_no_large_logits
from cupola._compile.losses import select_instead_of_scattering, skip_one_hot_sums
from cupola._compile.quant import inline_regions
from cupola._compile.recomputation import recompute_masks, recompute_unpacked_weights
from cupola._compile.saved_layouts import save_in_chosen_layouts
from cupola._compile.saved_tensors import SavedTensors
from cupola._compile.strided_gradients import pad_instead_of_scattering
from cupola._compile.strips import keep_no_products_in_masks, keep_no_scores
from cupola._compile.whole_attention import drop_copies_of_outputs
from cupola._torch_compat.aot_autograd import aot_config, min_cut_rematerialization_partition
from cupola._torch_compat.this_thread import configured

aten = torch.ops.aten
WEIGHTS = "static_lifetime_input_indices"


def partition(
    joint: GraphModule, inputs: Sequence[Any], *, options: _C.Options, nesting: Nesting, **kwargs: Any
) -> tuple[GraphModule, GraphModule]:
    inline_regions(joint)
    # A nested_compile_region comes with no inputs. Autograd has saved all its operands, as for a checkpoint.
    saved = SavedTensors(joint.graph, kwargs["num_fwd_outputs"], kwargs.get(WEIGHTS) or []) if inputs else None
    if saved:
        kwargs[WEIGHTS] = saved.free_weights
    remove_aliases(joint.graph)
    seed_draws(joint.graph, nesting)
    drop_copies_of_outputs(joint.graph)
    permute_instead_of_transposing(joint.graph)
    sum_inside_attention(joint.graph)
    pad_instead_of_scattering(joint.graph)
    select_instead_of_scattering(joint.graph)
    skip_one_hot_sums(joint.graph)
    drop_unread_running_statistics(joint.graph)
    keep_no_scores(joint.graph, saved)
    replay_random_calls(joint.graph)
    if saved:
        saved.add_barriers(joint.graph)
    keep_no_large_logits(joint.graph, batch_invariant=bool(dict(options.items())["batch_invariant"]))
    recompute_unpacked_weights(joint.graph)
    recompute_masks(joint.graph, saved)
    keep_no_products_in_masks(joint.graph, saved)
    narrow_pooling_indices(joint.graph)
    save_between_checkpoints(joint.graph)
    joint.recompile()
    # With no budget at all it would recompute everything from the inputs, and so draw other random numbers.
    budget = aot_config.activation_memory_budget or 1e-9
    # Merging equal tensors would make aliases of the arguments of an operator that then writes to one in place.
    merges = aot_config.cse and not wrappers_in(joint.graph)
    with configured(aot_config, activation_memory_budget=budget, cse=merges):
        forward, backward = min_cut_rematerialization_partition(joint, inputs, **kwargs)
    if saved:
        saved.copy_what_may_change(forward.graph)
    settle_gradient_layouts(backward.graph)
    for module in (forward, backward):
        reveal_operators(module.graph)
    if saved:
        save_in_chosen_layouts(forward, backward, kwargs["num_fwd_outputs"], options)
    for module in (forward, backward):
        module.recompile()
    return forward, backward


def prepare_forward(module: GraphModule, nesting: Nesting) -> None:
    """Has a graph that was never partitioned draw as one that was. The bodies of branches and loops never are."""
    inline_regions(module)
    seed_draws(module.graph, nesting)
    calls = module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph)
    for region in {getattr(module, call.args[0].target) for call in calls}:
        prepare_forward(region, nesting)


def remove_aliases(graph: Graph) -> None:
    """Autograd detaches each result that it saves, and the partitioner recomputes nothing across a detach."""
    for op in (aten.detach.default, aten.alias.default):
        for node in graph.find_nodes(op="call_function", target=op):
            # An output must stay a tensor of its own.
            node.replace_all_uses_with(node.args[0], delete_user_cb=lambda user: user.op != "output")
            if not node.users:
                graph.erase_node(node)


def permute_instead_of_transposing(graph: Graph) -> None:
    """The partitioner knows that permute is a view, but takes transpose for a kernel."""
    for node in graph.find_nodes(op="call_function", target=aten.transpose.int):
        tensor, first, second = node.args
        if axes := list(range(node.meta["val"].dim())):
            axes[first], axes[second] = axes[second], axes[first]
            with graph.inserting_before(node):
                permute = graph.call_function(aten.permute.default, (tensor, axes))
            node.replace_all_uses_with(permute, propagate_meta=True)
            graph.erase_node(node)


def drop_unread_running_statistics(graph: Graph) -> None:
    """In training, batch norm's backward takes them but does not read them. Saving them costs a kernel a layer."""
    for node in graph.find_nodes(op="call_function", target=aten.native_batch_norm_backward.default):
        if node.args[7] is True:
            node.args = (*node.args[:3], None, None, *node.args[5:])
    for node in graph.find_nodes(op="call_function", target=aten.cudnn_batch_norm_backward.default):
        node.args = (*node.args[:3], None, None, *node.args[5:])


def narrow_pooling_indices(graph: Graph) -> None:
    """Max pooling's backward takes positions in a plane as int64, which is four times the size of a bf16 result."""
    for node in graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices_backward.default):
        arguments: Any = node.args
        indices, (height, width) = arguments[-1], arguments[1].meta["val"].shape[-2:]
        fitting = (t for t in (torch.int16, torch.int32) if statically_known_true(height * width <= torch.iinfo(t).max))
        if len(indices.users) > 1 or (narrow := next(fitting, None)) is None:
            continue
        for dtype, place in ((narrow, indices.next), (torch.int64, node)):
            with graph.inserting_before(place), indices.meta["val"].fake_mode:
                source, indices = indices, graph.call_function(aten._to_copy.default, (indices,), {"dtype": dtype})
                indices.meta = (node if place is node else source).meta | {"val": source.meta["val"].to(dtype)}
        indices.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        node.update_arg(len(arguments) - 1, indices)
