"""The function that Dynamo calls with each graph."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from cupola import _C, _build
from cupola._attention import fuse_attention
from cupola._attention_calls import adjust_attention_calls
from cupola._compiled import CompiledGraph
from cupola._decompositions import decomposition_table
from cupola._logging import logger
from cupola._options import parse_options, wants
from cupola._partition import partition
from cupola._quant import unpack_options
from cupola._reproducer import reproducible
from cupola._trace import translate


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What torch.compile finds under the name "cupola"."""
    settings = parse_options({**({"mode": mode} if mode else {}), **(options or {})})
    compiled = compile_graph(graph, example_inputs, settings)
    # aot_compile sets this, and needs a result that it can save.
    return BundledAOTAutogradSerializableCallable(compiled) if functorch_config.force_autograd_cache else compiled


def compile_graph(
    graph: GraphModule, example_inputs: Sequence[Any], settings: _C.Options, **aot_options: Any
) -> Callable[..., Any]:
    was_traced, replays = False, wants(settings, "cuda_graphs")

    def compile_forward(module: GraphModule, _inputs: Sequence[Any]) -> CompiledGraph:
        nonlocal was_traced
        was_traced = True
        compiled = translate(module, settings)
        if replays:
            compiled.replay_lending_from(first_saved_result(module))
        compiled.load()
        return compiled

    def compile_backward(module: GraphModule, _inputs: Sequence[Any]) -> CompiledGraph:
        compiled = translate(module, settings)
        if replays:
            compiled.replay_lending_from(0)
        return compiled

    config: Any = torch.compiler.config
    start = time.perf_counter()
    with (
        reproducible(graph, example_inputs, settings),
        _C.Progress("tracing a graph"),
        config.patch(cache_key_tag=config.cache_key_tag + cache_tag(settings) + attention_order(graph, settings)),
    ):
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
    unpack_options(graph)
    if wants(settings, "fuse_attention"):
        fuse_attention(graph)
    adjust_attention_calls(graph)
    training = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in example_inputs)
    compiler = aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        partition_fn=partition,
        decompositions=decomposition_table(training),
        keep_inference_input_mutations=True,
        **aot_options,
    )
    # A cache entry holds both graphs, and is only written while these settings last.
    with (
        functorch_config.patch(bundled_autograd_cache=True, force_non_lazy_backward_lowering=True, donated_buffer=True),
        saving_outside_fake_mode(),
    ):
        return compiler(graph, example_inputs)


def saving_outside_fake_mode() -> AbstractContextManager[Any]:
    """An entry holds the backward graph's constants, and those on a GPU cannot be copied to the host in that mode."""
    save = _disable_current_modes()(AOTAutogradCache.save)
    return mock.patch.object(AOTAutogradCache, "save", staticmethod(save))


def first_saved_result(forward: GraphModule) -> int | None:
    metadata = TracingContext.get().fw_metadata
    results: Any = forward.graph.output_node().args[0]
    first = metadata.num_forward if metadata else None
    return first if first is not None and first < len(results) else None


def without_donation(compiler: Callable[..., CompiledGraph]) -> Callable[..., CompiledGraph]:
    """AOTAutograd refuses retain_graph=True if saved tensors may be overwritten. Cupola only frees them."""

    def compile_backward(module: GraphModule, inputs: Sequence[Any]) -> CompiledGraph:
        context = TracingContext.try_get()
        if context and context.fw_metadata and context.fw_metadata.bw_donated_idxs:
            context.fw_metadata.bw_donated_idxs.clear()  # In place: tensor subclasses have a second owner of the list.
        return compiler(module, inputs)

    return compile_backward


def cache_tag(settings: _C.Options) -> str:
    """What shapes a Trace but is missing from AOTAutograd's own cache key."""
    autocast = [torch.get_autocast_dtype(d) if torch.is_autocast_enabled(d) else None for d in ("cpu", "cuda")]
    cuda = torch.backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    libraries = attention, torch.backends.cudnn.enabled
    return repr(("cupola", _build.identity(), settings.items(), torch.get_default_dtype(), autocast, libraries))


def attention_order(graph: GraphModule, settings: _C.Options) -> str:
    """A process's first attention on a GPU may change it, which is no reason for other graphs to miss the cache."""
    graphs = (module.graph for module in graph.modules() if isinstance(module, GraphModule))
    has_attention = any("attention" in str(node.target) for each in graphs for node in each.nodes)
    return repr(torch._C._get_sdp_priority_order()) if has_attention or wants(settings, "fuse_attention") else ""
