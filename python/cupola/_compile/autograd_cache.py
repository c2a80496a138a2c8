"""Decides when a graph that AOTAutograd has traced may serve another compile.

Torch's key describes Dynamo's graph, but not the code that tracing it runs, nor the floats that it makes constants of.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from cupola import _C, _build
from cupola._compile import heads, strips
from cupola._compile.arguments import sharing_of
from cupola._logging import logger
from cupola._torch_compat import (
    OpOverload,
    OpOverloadPacket,
    attention_priorities,
    autograd_cache,
    is_functorch_wrapped_tensor,
    pytree,
    schema_of,
)

# Their code changes only with torch's version, or with Cupola's build.
KNOWN_NAMESPACES = {"aten", "prims", "profiler", "c10d", "_c10d_functional", "_c10d_functional_autograd", "cupola"}


class Uncacheable(Exception):
    """Says which code the graph depends on. Its source is no key: it may call, or read, anything."""


def cache_tag(settings: _C.Options) -> str:
    """What shapes any Trace but is missing from AOTAutograd's own cache key."""
    autocast = [torch.get_autocast_dtype(d) if torch.is_autocast_enabled(d) else None for d in ("cpu", "cuda")]
    cuda = torch.backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    unfused = cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()
    libraries = attention, unfused, torch.backends.cudnn.enabled, heads.facts_for_cache(), strips.facts_for_cache()
    return repr(("cupola", _build.identity(), settings.items(), torch.get_default_dtype(), autocast, libraries))


@contextlib.contextmanager
def caching(graph: GraphModule, inputs: Sequence[Any], settings: _C.Options) -> Iterator[None]:
    nodes = [node for module in graph.modules() if isinstance(module, GraphModule) for node in module.graph.nodes]
    floats = {s for x in map(_example, nodes) if isinstance(x, torch.SymFloat) for s in autograd_cache.symbols_of(x)}
    facts, obstacle = [], ""
    try:
        facts = list(_facts_of(graph, nodes))
    except Uncacheable as error:
        obstacle = str(error)

    def may_keep() -> bool:
        # A hit would put back only the guards on integers.
        reason = obstacle or ("the value of a Python float" if floats and autograd_cache.is_guarded(floats) else "")
        if reason:
            logger.info("a graph stays out of AOTAutograd's cache, since it depends on %s", reason)
        return not reason

    key = repr((cache_tag(settings), _gpu_name(), sharing_of(inputs), facts, obstacle))
    with autograd_cache.caching(graph, key, may_keep):
        yield


def _facts_of(graph: GraphModule, nodes: list[Node]) -> Iterator[Any]:
    for op in autograd_cache.redefined_operators():
        raise Uncacheable(f"a new definition of {op}")
    # A process's first attention on a GPU may change the order, which is no reason for other graphs to miss the cache.
    if any("attention" in str(node.target) for node in nodes):
        yield attention_priorities()
    if torch.cuda.is_initialized() and not any(node.op == "placeholder" and _tensors(node) for node in nodes):
        yield torch.cuda.current_device()
    yield from map(_release_of, dict.fromkeys(type(tensor) for node in nodes for tensor in _tensors(node)))
    for node in nodes:
        if node.op == "get_attr" and isinstance(vars(node.graph.owning_module).get(str(node.target)), torch.Tensor):
            raise Uncacheable(f"the contents of {node.target}")
        if node.graph is not graph.graph and node.op == "call_function" and not autograd_cache.is_cacheable(node):
            raise Uncacheable(f"the code of {getattr(node.target, '__name__', node.target)}")
        if isinstance(node.target, OpOverload | OpOverloadPacket):
            yield from _facts_of_operator(node)


def _facts_of_operator(node: Node) -> Iterator[Any]:
    op: Any = node.target
    if str(op).partition(".")[0] in KNOWN_NAMESPACES:
        return
    overloads = [op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()]
    if any(tensor.requires_grad for tensor in _tensors(node)):
        raise Uncacheable(f"the backward formula of {op}")
    is_transformed = any(is_functorch_wrapped_tensor(x) for each in node.all_input_nodes for x in _tensors(each))
    if is_transformed or any(map(autograd_cache.is_traced_into, overloads)):
        raise Uncacheable(f"the code of {op}")
    yield [(str(schema_of(each)), each.tags) for each in overloads]
    # Dynamo has just run the fake kernel.
    yield [_layout_of(x) if isinstance(x, torch.Tensor) else x for x in pytree.tree_leaves(_example(node))]


def _release_of(kind: type[torch.Tensor]) -> Any:
    """Tracing runs a tensor subclass's code. Like torch, an installed package is taken not to be edited."""
    name = kind.__module__.partition(".")[0]
    package = sys.modules.get(name)
    is_installed = {"site-packages", "dist-packages"} & set(Path(getattr(package, "__file__", None) or "").parts)
    version = getattr(package, "__version__", None)
    if name != "torch" and not (is_installed and version):
        raise Uncacheable(f"the code of {kind.__name__}")
    return name, version


def _layout_of(tensor: torch.Tensor) -> Any:
    strides = (tensor.stride(), tensor.storage_offset()) if tensor.layout == torch.strided else tensor.layout
    return tensor.dtype, tensor.device, tensor.shape, strides


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _tensors(node: Node) -> list[torch.Tensor]:
    example = _example(node)
    return [x for x in (example if isinstance(example, list | tuple) else (example,)) if isinstance(x, torch.Tensor)]


@functools.cache
def _gpu_name() -> str:
    """The GPU decides which of torch's kernels a graph calls."""
    try:
        return torch.cuda.get_device_name()
    except (AssertionError, RuntimeError):
        return ""
