"""The function that Dynamo calls with each graph."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from cupola import _C
from cupola._compile.arguments import addressed_arguments, screened, updates_of
from cupola._compile.assignments import spread_assignments
from cupola._compile.attention_calls import adjust_attention_calls
from cupola._compile.autograd_cache import caching
from cupola._compile.decompositions import decomposition_table
from cupola._compile.dynamo_graph import nesting_of
from cupola._compile.hidden_effects import expose_hidden_effects
from cupola._compile.layouts import eager_layouts
from cupola._compile.partition import partition, prepare_forward
from cupola._compile.quant import unpack_options
from cupola._compile.reproducer import reproducible
from cupola._compile.tangent_layouts import tangent_layouts
from cupola._compile.trace import translate
from cupola._compile.written_out import fuse_attention
from cupola._compiled import CompiledGraph, SaveableFunction, noting_updates
from cupola._logging import logger
from cupola._options import parse_options, wants_cuda_graphs
from cupola._replay.boundary import boundary_of
from cupola._torch_compat.aot_autograd import (
    SerializableAOTDispatchCompiler,
    aot_autograd,
    aot_config,
    count_forward_results,
    donate_nothing,
    keep_version_counters,
    weight_positions,
)
from cupola._torch_compat.dynamo import inductor_freezes
from cupola._torch_compat.this_thread import configured


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What torch.compile finds under the name "cupola"."""
    settings = parse_options({**({"mode": mode} if mode else {}), **(options or {})})
    if inductor_freezes() and dict(settings.items())["freezing"] is None:
        settings = parse_options({**dict(settings.items()), "freezing": True})
    with noting_updates() as updates:
        compiled = compile_graph(graph, example_inputs, settings)
    # Compiled autograd passes a list, whose tensors only the call may hold.
    if updates and not any(isinstance(x, list) for x in example_inputs):
        compiled = screened(compiled, updates[-1], graph.forward)
    # aot_compile sets this, and needs a result that it can save.
    return SaveableFunction(compiled) if aot_config.force_autograd_cache else compiled


def compile_graph(
    graph: GraphModule, example_inputs: Sequence[Any], settings: _C.Options, **aot_options: Any
) -> Callable[..., Any]:
    freezes = dict(settings.items())["freezing"] and not torch.is_grad_enabled()
    was_traced, replays = False, wants_cuda_graphs(settings)

    def compile_forward(module: GraphModule, _inputs: Sequence[Any]) -> CompiledGraph:
        nonlocal was_traced
        was_traced = True
        keep_version_counters()
        nesting = nesting_of(graph)
        prepare_forward(module, nesting)
        updates = updates_of(module.graph, example_inputs, addressed_arguments(graph))
        compiled = translate(module, settings, seeds_each_call=nesting.has_regions)
        compiled.updates = updates
        compiled.weights = weight_positions(module.graph, example_inputs) if freezes else None
        compiled.post_compile()
        if replays:
            compiled.boundary = boundary_of(module, first_saved_result(module))
        compiled.load()
        return compiled

    def compile_backward(module: GraphModule, _inputs: Sequence[Any]) -> CompiledGraph:
        compiled = translate(module, settings)
        if replays:
            compiled.boundary = boundary_of(module, first_lent=0)
        return compiled

    start = time.perf_counter()
    with reproducible(graph, example_inputs, settings), _C.Progress("tracing a graph"):
        compiled = run_aot_autograd(
            graph,
            example_inputs,
            settings,
            SerializableAOTDispatchCompiler(CompiledGraph, compile_forward),
            SerializableAOTDispatchCompiler(CompiledGraph, without_donation(compile_backward)),
            **aot_options,
        )
    how = "traced" if was_traced else "found in AOTAutograd's cache"
    logger.info("a graph of %d nodes was %s in %.2f s", len(graph.graph.nodes), how, time.perf_counter() - start)
    return compiled


def run_aot_autograd(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    settings: _C.Options,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    **aot_options: Any,
) -> Callable[..., Any]:
    tangents = tangent_layouts(graph)
    unpack_options(graph)
    expose_hidden_effects(graph)
    adjust_attention_calls(graph, settings)
    if dict(settings.items())["fuse_attention"] is not False:
        spread_assignments(graph)
        fuse_attention(graph, settings)
    training = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in example_inputs)
    compiler = aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        partition_fn=functools.partial(partition, options=settings, nesting=nesting_of(graph)),
        decompositions=decomposition_table(training),
        keep_inference_input_mutations=True,
        **aot_options,
    )
    with (
        caching(graph, example_inputs, settings),
        configured(aot_config, donated_buffer=True),
        eager_layouts(graph),
        tangents,
    ):
        return compiler(graph, example_inputs)


def first_saved_result(forward: GraphModule) -> int | None:
    results: Any = forward.graph.output_node().args[0]
    first = count_forward_results()
    return first if first is not None and first < len(results) else None


def without_donation(compiler: Callable[..., CompiledGraph]) -> Callable[..., CompiledGraph]:
    def compile_backward(module: GraphModule, inputs: Sequence[Any]) -> CompiledGraph:
        donate_nothing()
        return compiler(module, inputs)

    return compile_backward
